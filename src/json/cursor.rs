//! A validating pull parser for JSON that lets the caller skip bytes it has already parsed.
//!
//! The cursor parses structure and strings itself, and `serde_json` validates numbers and literals.

use bytes::Bytes;
use serde::de::IgnoredAny;

use super::node::{EscapeStyle, Node};
use super::value::Json;

/// The maximum nesting depth of arrays and objects.
pub const MAX_DEPTH: usize = 256;

/// A byte of JSON syntax, and its description in an error message.
type Delimiter = (u8, &'static str);
/// The opening and closing delimiters of each container.
const OBJECT_DELIMITERS: [Delimiter; 2] = [(b'{', "an object"), (b'}', "`,` or `}`")];
const ARRAY_DELIMITERS: [Delimiter; 2] = [(b'[', "an array"), (b']', "`,` or `]`")];
const SHORT_ESCAPE_LENGTH: usize = 2;
const UNICODE_ESCAPE_LENGTH: usize = 6;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum JsonSyntaxError {
    #[error("invalid JSON at byte {offset}: expected {expected}")]
    Syntax { offset: usize, expected: &'static str },
    #[error("invalid UTF-8 in the string at byte {offset}")]
    Encoding { offset: usize },
    #[error("the JSON is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the JSON has more than the limit of {0} values")]
    TooManyValues(usize),
}

#[derive(Clone)]
pub struct Cursor<'a> {
    source: &'a Bytes,
    offset: usize,
    depth: usize,
    /// The number of elements and members parsed so far. A skipped run of known bytes counts as one.
    value_count: usize,
    max_values: usize,
    /// Set if `source` was validated earlier, so that only the end of each string has to be found.
    is_validated: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a Bytes) -> Self {
        Self { source, offset: 0, depth: 0, value_count: 0, max_values: usize::MAX, is_validated: false }
    }

    pub fn with_max_values(self, max_values: usize) -> Self {
        Self { max_values, ..self }
    }

    pub(super) fn from_validated(source: &'a Bytes) -> Self {
        Self { is_validated: true, ..Self::new(source) }
    }

    /// Returns a cursor over `json` that skips validation.
    pub fn from_json(json: &'a Json) -> Self {
        Self::from_validated(json.bytes())
    }

    /// Skips whitespace and returns the unparsed bytes.
    pub fn peek_remaining(&mut self) -> &'a [u8] {
        let rest = &self.source[self.offset..];
        let whitespace_length = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t')).count();
        self.offset += whitespace_length;
        &rest[whitespace_length..]
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Skips `expected` if the unparsed bytes start with it. `expected` must end with a complete string,
    /// array or object, because the source could continue a number.
    pub fn skip_known_bytes(&mut self, expected: &[u8]) -> bool {
        let is_match = self.peek_remaining().starts_with(expected);
        if is_match {
            self.offset += expected.len();
        }
        is_match
    }

    /// Validates the next value and returns it as a slice of the source.
    pub fn parse_value(&mut self) -> Result<Json, JsonSyntaxError> {
        self.peek_remaining();
        let start = self.offset;
        self.skip_value()?;
        Ok(Json(self.source.slice(start..self.offset)))
    }

    /// Validates the next value and builds its complete tree in the same pass.
    pub fn parse_node(&mut self) -> Result<Node<'a>, JsonSyntaxError> {
        let rest = self.peek_remaining();
        let start = self.offset;
        let mut node = Node::default();
        match rest.first() {
            Some(b'{') => self.parse_container(OBJECT_DELIMITERS, |cursor| {
                let (key, key_escapes) = cursor.parse_key()?;
                node.children.push(Node { key: &cursor.source[key], key_escapes, ..cursor.parse_node()? });
                Ok::<_, JsonSyntaxError>(())
            })?,
            Some(b'[') => self.parse_array(|cursor| cursor.parse_node().map(|child| node.children.push(child)))?,
            Some(b'"') => node.escapes = self.parse_string()?,
            _ => self.skip_scalar()?,
        }
        node.raw = &rest[..self.offset - start];
        Ok(node)
    }

    /// Consumes the next token if it is a comma, and returns whether it was.
    pub fn consume_comma(&mut self) -> bool {
        let is_match = self.peek_remaining().first() == Some(&b',');
        self.offset += usize::from(is_match);
        is_match
    }

    /// Parses an object. `parse_member` is called with each key and must consume that key's value.
    pub fn parse_object<E: From<JsonSyntaxError>>(
        &mut self,
        mut parse_member: impl FnMut(Json, &mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.parse_container(OBJECT_DELIMITERS, |cursor| {
            let (key, _) = cursor.parse_key()?;
            parse_member(Json(cursor.source.slice(key)), cursor)
        })
    }

    /// Parses an array. `parse_element` must consume one element, or several with the commas between
    /// them.
    pub fn parse_array<E: From<JsonSyntaxError>>(
        &mut self,
        parse_element: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.parse_container(ARRAY_DELIMITERS, parse_element)
    }

    /// Returns an error unless only whitespace remains.
    pub fn expect_end(&mut self) -> Result<(), JsonSyntaxError> {
        match self.peek_remaining() {
            [] => Ok(()),
            _ => Err(self.build_syntax_error("the end of the input")),
        }
    }

    fn skip_value(&mut self) -> Result<(), JsonSyntaxError> {
        match self.peek_remaining().first() {
            Some(b'{') => self.parse_container(OBJECT_DELIMITERS, |cursor| {
                cursor.parse_key()?;
                cursor.skip_value()
            }),
            Some(b'[') => self.parse_array(Self::skip_value),
            _ => self.skip_scalar(),
        }
    }

    fn parse_key(&mut self) -> Result<(std::ops::Range<usize>, EscapeStyle), JsonSyntaxError> {
        if !self.peek_remaining().starts_with(b"\"") {
            return Err(self.build_syntax_error("a key in double quotes"));
        }
        let start = self.offset;
        let escapes = self.parse_string()?;
        let key = start..self.offset;
        self.expect_delimiter((b':', "`:`"))?;
        Ok((key, escapes))
    }

    fn skip_scalar(&mut self) -> Result<(), JsonSyntaxError> {
        let rest = self.peek_remaining();
        if self.is_validated && rest.starts_with(b"\"") {
            let count_backslashes_before =
                |offset: usize| rest[..offset].iter().rev().take_while(|&&byte| byte == b'\\').count();
            let end = memchr::memchr_iter(b'"', rest).skip(1).find(|&quote| count_backslashes_before(quote) % 2 == 0);
            self.offset += end.ok_or_else(|| self.build_syntax_error("a closing quote"))? + 1;
            return Ok(());
        }
        if rest.starts_with(b"\"") {
            return self.parse_string().map(drop);
        }
        let mut stream = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
        if !matches!(stream.next(), Some(Ok(_))) {
            return Err(self.build_syntax_error("a value"));
        }
        self.offset += stream.byte_offset();
        Ok(())
    }

    /// Validates the next string and reports which escapes it uses. Strings make up most of a body, and
    /// knowing their escapes avoids decoding most of them later.
    fn parse_string(&mut self) -> Result<EscapeStyle, JsonSyntaxError> {
        let rest = &self.source[self.offset..];
        let build_string_error = || self.build_syntax_error("a well-formed string");
        let (mut end, mut escapes) = (1, EscapeStyle::Canonical);
        loop {
            end += memchr::memchr2(b'"', b'\\', &rest[end..]).ok_or_else(build_string_error)?;
            let (escape_length, updated_escapes) = match &rest[end..] {
                [b'"', ..] => break,
                [_, b'"' | b'\\' | b'n' | b't' | b'r' | b'b' | b'f', ..] => (SHORT_ESCAPE_LENGTH, escapes),
                [_, b'/', ..] => (SHORT_ESCAPE_LENGTH, EscapeStyle::NonCanonical),
                [_, b'u', digits @ ..]
                    if digits.first_chunk::<4>().is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit)) =>
                {
                    (UNICODE_ESCAPE_LENGTH, EscapeStyle::NonCanonical)
                }
                _ => return Err(build_string_error()),
            };
            end += escape_length;
            escapes = updated_escapes;
        }
        if !self.is_validated {
            let text = &rest[1..end];
            // The fold has no early exit, so that the compiler vectorizes it.
            let (min_byte, max_byte) =
                text.iter().fold((u8::MAX, 0), |(min_byte, max_byte), &byte| (byte.min(min_byte), byte.max(max_byte)));
            if min_byte < b' ' {
                return Err(build_string_error());
            }
            if !max_byte.is_ascii() && simdutf8::basic::from_utf8(text).is_err() {
                return Err(JsonSyntaxError::Encoding { offset: self.offset });
            }
        }
        self.offset += end + 1;
        Ok(escapes)
    }

    fn parse_container<E: From<JsonSyntaxError>>(
        &mut self,
        [open, close]: [Delimiter; 2],
        mut parse_entry: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.expect_delimiter(open)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH && !self.is_validated {
            return Err(JsonSyntaxError::TooDeep.into());
        }
        let mut has_next_entry = self.peek_remaining().first() != Some(&close.0);
        while has_next_entry {
            self.value_count += 1;
            if self.value_count > self.max_values {
                return Err(JsonSyntaxError::TooManyValues(self.max_values).into());
            }
            parse_entry(self)?;
            has_next_entry = self.consume_comma();
        }
        self.depth -= 1;
        Ok(self.expect_delimiter(close)?)
    }

    fn expect_delimiter(&mut self, (byte, description): Delimiter) -> Result<(), JsonSyntaxError> {
        if self.peek_remaining().first() != Some(&byte) {
            return Err(self.build_syntax_error(description));
        }
        self.offset += 1;
        Ok(())
    }

    fn build_syntax_error(&self, expected: &'static str) -> JsonSyntaxError {
        JsonSyntaxError::Syntax { offset: self.offset, expected }
    }
}
