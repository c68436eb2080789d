//! The [`Json`] type, with the operations that need no structural parsing.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// One valid JSON value without surrounding whitespace. Two values are equal if their bytes are.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Json(pub(super) Bytes);

impl Json {
    pub const NULL: Self = Self::from_static("null");

    /// Wraps `bytes` without validation. The caller must have validated or generated them.
    pub fn from_validated(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    pub const fn from_static(json: &'static str) -> Self {
        Self(Bytes::from_static(json.as_bytes()))
    }

    /// Serializes `value`. Panics if it contains a map whose keys are not strings.
    pub fn from_value(value: &(impl Serialize + ?Sized)) -> Self {
        Self(serde_json::to_vec(value).expect("map keys are strings").into())
    }

    pub fn from_elements(elements: impl IntoIterator<Item = Json>) -> Self {
        let mut buffer = vec![b'['];
        for element in elements {
            if buffer.len() > 1 {
                buffer.push(b',');
            }
            buffer.extend_from_slice(&element.0);
        }
        buffer.push(b']');
        Self(buffer.into())
    }

    /// Concatenates JSON `strings` without decoding them, and skips values of other types. `separator`
    /// is plain text.
    pub fn join_strings<'a>(strings: impl IntoIterator<Item = &'a Json>, separator: &str) -> Self {
        let separator = Self::from_value(separator);
        let mut buffer = vec![b'"'];
        for (index, string) in strings.into_iter().filter(|value| value.is_string()).enumerate() {
            if index > 0 {
                buffer.extend_from_slice(separator.inner_bytes());
            }
            buffer.extend_from_slice(string.inner_bytes());
        }
        buffer.push(b'"');
        Self(buffer.into())
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Returns the bytes between the quotes, brackets or braces, or an empty slice for any other value.
    pub fn inner_bytes(&self) -> &[u8] {
        match &self.0[..] {
            [b'"' | b'[' | b'{', inner @ .., _] => inner,
            _ => &[],
        }
    }

    /// Copies the value into its own buffer, so that it does not keep the buffer of its source
    /// allocated.
    pub fn to_unshared(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }

    pub fn is_null(&self) -> bool {
        self.0.starts_with(b"n")
    }

    pub fn is_string(&self) -> bool {
        self.0.starts_with(b"\"")
    }

    pub fn is_array(&self) -> bool {
        self.0.starts_with(b"[")
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with(b"{")
    }

    /// Whether the value is null, or an empty string, array or object.
    pub fn is_null_or_empty(&self) -> bool {
        match self.0.first() {
            Some(b'"') => self.inner_bytes().is_empty(),
            Some(b'[' | b'{') => self.inner_bytes().trim_ascii().is_empty(),
            _ => self.is_null(),
        }
    }

    /// Decodes a string to UTF-8. Lone surrogates are preserved as WTF-8.
    pub fn to_text_bytes(&self) -> Option<Cow<'_, [u8]>> {
        decode_string(&self.0)
    }

    /// Decodes a string, with U+FFFD in place of each lone surrogate.
    pub fn to_text(&self) -> Option<Cow<'_, str>> {
        Some(match self.to_text_bytes()? {
            Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
            Cow::Owned(bytes) => Cow::Owned(
                String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
            ),
        })
    }

    /// Whether the value is a string that decodes to `text`.
    pub fn equals_str(&self, text: &str) -> bool {
        let inner = self.inner_bytes();
        if inner.contains(&b'\\') {
            return self.to_text_bytes().is_some_and(|decoded| *decoded == *text.as_bytes());
        }
        self.is_string() && inner == text.as_bytes()
    }

    pub fn deserialize_as<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_slice(&self.0).ok()
    }

    /// Returns the JSON source text.
    pub fn to_source(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::from_value(text)
    }
}

impl From<&Json> for Json {
    fn from(json: &Json) -> Self {
        json.clone()
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_source())
    }
}

/// Writes the source bytes unchanged. This works only with the text serializers of `serde_json`.
impl Serialize for Json {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_slice::<&serde_json::value::RawValue>(&self.0)
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}

/// Decodes the JSON string `source` to WTF-8. Returns `None` for any other value.
pub(super) fn decode_string(source: &[u8]) -> Option<Cow<'_, [u8]>> {
    #[derive(Deserialize)]
    struct DecodedString<'a>(#[serde(borrow)] Cow<'a, [u8]>);

    if !source.starts_with(b"\"") {
        return None;
    }
    serde_json::from_slice::<DecodedString>(source).ok().map(|decoded| decoded.0)
}
