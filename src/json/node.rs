//! A fully parsed JSON tree, for code that has to inspect all of one message.

use std::borrow::Cow;

use super::value::decode_string;

const BACKSPACE: u8 = 0x08;
const FORM_FEED: u8 = 0x0c;
/// Sizes the output buffer when a string is escaped.
const EXPECTED_BYTES_PER_ESCAPE: usize = 8;

/// A JSON value and its descendants, borrowed from the source bytes.
#[derive(Debug, Default)]
pub struct Node<'a> {
    /// The key including its quotes if the node is a member of an object, and otherwise empty.
    pub(super) key: &'a [u8],
    pub(super) raw: &'a [u8],
    pub(super) children: Vec<Node<'a>>,
    pub(super) key_escapes: EscapeStyle,
    pub(super) escapes: EscapeStyle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum EscapeStyle {
    /// The string has only the short escapes that JSON requires, so it is already in canonical form.
    #[default]
    Canonical,
    /// The string contains `\u` or `\/`.
    NonCanonical,
}

impl<'a> Node<'a> {
    /// Returns the source bytes of the value.
    pub fn raw(&self) -> &'a [u8] {
        self.raw
    }

    /// Returns the source bytes of a member's key, including the quotes.
    pub fn raw_key(&self) -> &'a [u8] {
        self.key
    }

    pub fn is_null(&self) -> bool {
        self.raw.first() == Some(&b'n')
    }

    pub fn is_string(&self) -> bool {
        self.raw.first() == Some(&b'"')
    }

    pub fn is_array(&self) -> bool {
        self.raw.first() == Some(&b'[')
    }

    pub fn is_object(&self) -> bool {
        self.raw.first() == Some(&b'{')
    }

    /// Whether the value is null, or an empty string, array or object.
    pub fn is_null_or_empty(&self) -> bool {
        match self.raw {
            [b'[' | b'{', ..] => self.children.is_empty(),
            raw => matches!(raw, b"null" | b"\"\""),
        }
    }

    pub fn members(&self) -> &[Self] {
        if self.is_object() { &self.children } else { &[] }
    }

    pub fn elements(&self) -> &[Self] {
        if self.is_array() { &self.children } else { &[] }
    }

    /// Returns the member named `key`. If the key is duplicated, the last one wins.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.members().iter().rfind(|member| member.has_key(key))
    }

    /// Returns the member named `key`, unless its value is null or empty.
    pub fn get_non_empty(&self, key: &str) -> Option<&Self> {
        self.get(key).filter(|value| !value.is_null_or_empty())
    }

    /// Returns the member named `key` if its value is a non-empty string.
    pub fn get_non_empty_string(&self, key: &str) -> Option<&Self> {
        self.get_non_empty(key).filter(|value| value.is_string())
    }

    /// Returns the canonical text of the string member named `key`, or an empty slice if there is none.
    pub fn get_canonical_text(&self, key: &str) -> Cow<'a, [u8]> {
        self.get(key).map(Self::to_canonical_text).unwrap_or_default()
    }

    pub fn has_key(&self, key: &str) -> bool {
        *self.key() == *key.as_bytes()
    }

    /// Returns the canonical text of a member's key.
    pub fn key(&self) -> Cow<'a, [u8]> {
        canonicalize_string(self.key, self.key_escapes)
    }

    /// Returns the canonical text of a string: it has only the escapes that JSON requires, so equal
    /// strings have equal bytes. The result is empty for any other value.
    pub fn to_canonical_text(&self) -> Cow<'a, [u8]> {
        canonicalize_string(self.raw, self.escapes)
    }

    /// Decodes a string to UTF-8. Lone surrogates are preserved as WTF-8.
    pub fn to_text_bytes(&self) -> Option<Cow<'a, [u8]>> {
        decode_string(self.raw)
    }
}

#[inline]
fn canonicalize_string(raw: &[u8], escapes: EscapeStyle) -> Cow<'_, [u8]> {
    match (raw, escapes) {
        ([b'"', inner @ .., _], EscapeStyle::Canonical) => Cow::Borrowed(inner),
        (_, EscapeStyle::Canonical) => Cow::Borrowed(&[]),
        (_, EscapeStyle::NonCanonical) => Cow::Owned(escape_bytes(&decode_string(raw).unwrap_or_default())),
    }
}

/// Escapes `text` for JSON. `serde_json` can escape only a `str`, which cannot contain a lone surrogate.
fn escape_bytes(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len() + text.len() / EXPECTED_BYTES_PER_ESCAPE);
    for &byte in text {
        match byte {
            b'"' | b'\\' | b'\n' | b'\r' | b'\t' => escaped.extend(byte.escape_ascii()),
            BACKSPACE => escaped.extend(b"\\b"),
            FORM_FEED => escaped.extend(b"\\f"),
            ..b' ' => escaped.extend(format!("\\u{byte:04x}").bytes()),
            _ => escaped.push(byte),
        }
    }
    escaped
}
