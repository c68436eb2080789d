//! Writes JSON in a canonical form for hashing.

use std::borrow::Cow;

use bstr::ByteSlice;
use bytes::Bytes;

use crate::json::{Cursor, Node};
use crate::transcript::Digest;

/// Longer arguments are hashed as text. This exceeds any real call, and parsing can take 64 times the input's size.
const MAX_PARSED_ARGUMENT_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NumberMode {
    /// Numbers are compared as written, so `1.0` differs from `1`.
    AsWritten,
    /// Numbers are normalized, as by a client that parses and serializes them again.
    Normalized,
}

/// A buffer of canonical bytes. Every value is self-delimiting, so different sequences of values give different
/// bytes.
pub struct CanonicalWriter {
    buffer: Vec<u8>,
    number_mode: NumberMode,
    /// The keys whose arrays are unordered.
    unordered_keys: &'static [&'static [u8]],
}

impl CanonicalWriter {
    pub fn new(number_mode: NumberMode, capacity: usize) -> Self {
        Self { buffer: Vec::with_capacity(capacity), number_mode, unordered_keys: &[] }
    }

    /// Creates a writer for tool definitions, where arrays generated from sets can have any order.
    pub fn for_schemas(capacity: usize) -> Self {
        Self { unordered_keys: &[b"required", b"enum"], ..Self::new(NumberMode::AsWritten, capacity) }
    }

    pub fn digest(&self) -> Digest {
        blake3::hash(&self.buffer).into()
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.buffer.truncate(len);
    }

    pub fn write_raw(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Writes a string. `escaped` must be in the form that [`Node::to_canonical_text`] returns.
    pub fn write_string(&mut self, escaped: &[u8]) {
        self.buffer.push(b'"');
        self.buffer.extend_from_slice(escaped);
        self.buffer.push(b'"');
    }

    /// Writes `value`, normalizing only key order, escapes and white space.
    pub fn write_value(&mut self, value: &Node) {
        match value.raw() {
            [b'"', ..] => self.write_string(&value.to_canonical_text()),
            [b'{', ..] => self.write_object(&sort_members(value)),
            [b'[', ..] => self.write_array(value.elements()),
            raw => {
                let is_float = self.number_mode == NumberMode::Normalized
                    && raw.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E'));
                match is_float.then(|| serde_json::from_slice::<f64>(raw).ok()).flatten() {
                    Some(number) => self.buffer.extend(format!("{number:?}").trim_end_matches(".0").bytes()),
                    None => self.buffer.extend_from_slice(raw),
                }
                self.buffer.push(b',');
            }
        }
    }

    pub fn write_object(&mut self, members: &[&Node]) {
        self.buffer.push(b'{');
        for member in members {
            self.write_string(&member.key());
            // Order matters if a parallel list such as `enumDescriptions` refers to the values by index.
            let has_parallel_list =
                || members.iter().any(|other| other.key().len() > "enum".len() && other.key().contains_str("enum"));
            if member.is_array() && self.unordered_keys.contains(&&*member.key()) && !has_parallel_list() {
                let mut elements: Vec<_> = member.elements().iter().collect();
                elements.sort_by_key(|element| element.raw());
                self.write_array(elements);
            } else {
                self.write_value(member);
            }
        }
        self.buffer.push(b'}');
    }

    fn write_array<'n>(&mut self, elements: impl IntoIterator<Item = &'n Node<'n>>) {
        self.buffer.push(b'[');
        elements.into_iter().for_each(|element| self.write_value(element));
        self.buffer.push(b']');
    }

    /// Writes the JSON that the string `source` contains, or the string itself if that is not valid JSON.
    pub fn write_arguments(&mut self, source: &Node) {
        let decoded = Bytes::from(source.to_text_bytes().unwrap_or_default().into_owned());
        let mut cursor = Cursor::new(&decoded);
        match (decoded.len() <= MAX_PARSED_ARGUMENT_BYTES).then(|| cursor.parse_node()) {
            Some(Ok(value)) if cursor.expect_end().is_ok() => self.write_value(&value),
            _ => {
                self.buffer.push(b'!');
                self.write_value(source);
            }
        }
    }
}

/// Returns the members of `object` sorted by key. The sort is stable.
pub fn sort_members<'n, 'a>(object: &'n Node<'a>) -> Vec<&'n Node<'a>> {
    let mut members: Vec<_> = object.members().iter().collect();
    // Caching the keys allocates, which pays off only if some key has escapes to decode.
    if members.iter().any(|member| matches!(member.key(), Cow::Owned(_))) {
        members.sort_by_cached_key(|member| member.key());
    } else {
        members.sort_by_key(|member| member.key());
    }
    members
}

/// Removes leading white space from escaped text.
pub fn trim_start(mut text: &[u8]) -> &[u8] {
    while let [b' ', rest @ ..] | [b'\\', b'n' | b'r' | b't', rest @ ..] = text {
        text = rest;
    }
    text
}

/// Removes trailing white space from escaped text.
pub fn trim_end(mut text: &[u8]) -> &[u8] {
    let escapes_next = |before: &[u8]| before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
    loop {
        text = match text {
            [rest @ .., b' '] => rest,
            [rest @ .., b'\\', b'n' | b'r' | b't'] if !escapes_next(rest) => rest,
            _ => return text,
        };
    }
}
