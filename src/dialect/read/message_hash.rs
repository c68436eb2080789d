//! Computes a hash that is equal for equivalent serializations of a message.
//!
//! A match allows an earlier serialization to be sent in place of the client's. Every difference therefore changes
//! the hash, except those that this module or the dialect's `hash_message` explicitly ignores.

use super::blocks;
use super::canonical::{CanonicalWriter, NumberMode, sort_members, trim_end};
use crate::json::Node;
use crate::transcript::{Dialect, Digest, Role};

/// Spare capacity for the dialect's name and delimiters.
const EXTRA_CAPACITY: usize = 32;

/// Hashes the message that consists of `items`, which have no breakpoints.
pub(super) fn compute_canonical_hash(dialect: Dialect, role: Role, items: &[Node]) -> Digest {
    let size = items.iter().map(|item| item.raw().len()).sum::<usize>();
    let mut hasher = MessageHasher {
        output: CanonicalWriter::new(NumberMode::AsWritten, size + EXTRA_CAPACITY),
        is_assistant: role == Role::Assistant,
        text_type: dialect.spec().get_text_type(role),
    };
    hasher.output.write_raw(<&str>::from(dialect).as_bytes());
    dialect.format().hash_message(items, &mut hasher);
    hasher.output.digest()
}

/// Writes the canonical form of the structures that all dialects share.
pub struct MessageHasher {
    pub output: CanonicalWriter,
    pub is_assistant: bool,
    /// The `type` of a plain text part in this message.
    text_type: &'static str,
}

impl MessageHasher {
    pub fn write_arguments(&mut self, arguments: &Node) {
        if arguments.is_string() {
            self.output.write_raw(b"$");
            self.output.write_arguments(arguments);
        } else {
            self.output.write_value(arguments);
        }
    }

    /// Writes message content. A string equals a list of one text part, and empty content writes nothing. If
    /// `is_last_text` is set, trailing white space of the last text is ignored.
    pub fn write_content(&mut self, content: &Node, is_last_text: bool) {
        let parts = match content {
            _ if content.is_array() => content.elements(),
            _ if content.is_string() => std::slice::from_ref(content),
            _ => return self.output.write_value(content),
        };
        let text_type = self.text_type.as_bytes();
        let is_text = |part: &Node| !content.is_array() || *part.get_canonical_text("type") == *text_type;
        let last_text = parts.iter().rposition(is_text).filter(|_| is_last_text);
        let start = self.output.len();
        self.output.write_raw(b"<");
        for (index, part) in parts.iter().enumerate() {
            let write_text = |hasher: &mut Self, text: &Node| {
                let text = text.to_canonical_text();
                let text = if last_text == Some(index) { trim_end(&text) } else { &text };
                if !text.is_empty() {
                    hasher.output.write_string(text);
                }
            };
            if !is_text(part) {
                self.write_block(part);
            } else if part.is_string() {
                self.write_unless_empty(b"{", b"}", |hasher| {
                    hasher.write_member(b"text", |hasher| write_text(hasher, part))
                });
            } else {
                self.write_object_unless_empty(part, |hasher, key, value| match key {
                    b"type" => {}
                    b"text" if value.is_string() => write_text(hasher, value),
                    _ => hasher.output.write_value(value),
                });
            }
        }
        self.close_or_discard(start, 1, b">");
    }

    fn write_block(&mut self, block: &Node) {
        let block_type = block.get_canonical_text("type");
        if self.is_assistant && blocks::is_thinking(&block_type) {
            return;
        }
        let is_result = *block_type == *b"tool_result";
        self.write_object(block, |hasher, key, value| match key {
            b"content" if is_result => hasher.write_content(value, true),
            b"is_error" if value.raw() == b"false" => {}
            _ => hasher.output.write_value(value),
        });
    }

    pub fn write_object(&mut self, object: &Node, write_value: impl FnMut(&mut Self, &[u8], &Node)) {
        self.output.write_raw(b"(");
        self.write_object_unless_empty(object, write_value);
        self.output.write_raw(b")");
    }

    /// Calls `write_value` for each member that is not null or empty, and omits members for which it writes
    /// nothing.
    pub fn write_object_unless_empty(&mut self, object: &Node, mut write_value: impl FnMut(&mut Self, &[u8], &Node)) {
        let members = sort_members(object);
        // Parsers disagree on duplicate keys, so such an object is hashed in full.
        if !object.is_object() || members.windows(2).any(|pair| pair[0].key() == pair[1].key()) {
            self.output.write_raw(b"=");
            return self.output.write_value(object);
        }
        self.write_unless_empty(b"{", b"}", |hasher| {
            for member in members.iter().filter(|member| !member.is_null_or_empty()) {
                let key = member.key();
                hasher.write_member(&key, |hasher| write_value(hasher, &key, member));
            }
        });
    }

    fn write_member(&mut self, key: &[u8], value: impl FnOnce(&mut Self)) {
        let start = self.output.len();
        self.output.write_string(key);
        let opening_len = self.output.len() - start;
        value(self);
        self.close_or_discard(start, opening_len, b"");
    }

    fn write_unless_empty(&mut self, open: &[u8], close: &[u8], write_inner: impl FnOnce(&mut Self)) {
        let start = self.output.len();
        self.output.write_raw(open);
        write_inner(self);
        self.close_or_discard(start, open.len(), close);
    }

    /// Writes `close`, or removes the opening bytes at `start` if nothing was written after them.
    fn close_or_discard(&mut self, start: usize, opening_len: usize, close: &[u8]) {
        if self.output.len() == start + opening_len {
            self.output.truncate(start)
        } else {
            self.output.write_raw(close)
        }
    }
}
