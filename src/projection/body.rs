//! Serializes a prompt and its top-level fields to body segments.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

use super::item::HistoryItem;
use super::sequence::SequenceEntry;
use super::tools::UpstreamTool;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Role};

/// A longer value becomes a segment of its own that shares the transcript's bytes.
const MAX_COPIED_BYTES: usize = 512;
/// The estimated punctuation around each key, value or message.
const DELIMITER_BYTES: usize = 2;
const SPARE_CAPACITY: usize = 64;

/// The tools and messages of a request, in the upstream's dialect.
pub(super) struct UpstreamPrompt<'first> {
    pub dialect: Dialect,
    pub tools: Vec<UpstreamTool>,
    /// The first entry's content goes in a top-level field.
    pub is_system_top_level: bool,
    /// The client sent a string in place of a list of messages.
    pub has_string_history: bool,
    pub entries: Vec<SequenceEntry<'first>>,
}

/// Marks the position of a prompt section among the fields. It is empty, which no valid JSON value is.
pub(super) const SECTION_PLACEHOLDER: Json = Json::from_static("");

impl UpstreamPrompt<'_> {
    /// Replaces the JSON of the entry at `index`.
    pub fn replace_entry(&mut self, index: usize, json: Json) {
        let item = &mut self.entries[index].item;
        let edited = HistoryItem::new(item.role, json);
        *item = Cow::Owned(if item.blocks.is_some() { edited.into_mergeable(self.dialect) } else { edited });
    }

    pub fn into_body(self, mut fields: Object) -> Vec<Bytes> {
        let (dialect, messages_key) = (self.dialect, self.dialect.spec().history_key);
        let (system, messages) = self.entries.split_at(usize::from(self.is_system_top_level).min(self.entries.len()));
        if let Some(system_key) = dialect.spec().system_key {
            match system.first() {
                Some(entry) => fields.set(system_key, entry.item.json.get_path("content").unwrap_or(Json::NULL)),
                None => fields.retain(|key, value| !(key.equals_str(system_key) && *value == SECTION_PLACEHOLDER)),
            }
        }
        if let Some(text) = get_only_text(messages).filter(|_| self.has_string_history) {
            fields.set(messages_key, text);
        } else if !messages.is_empty() && fields.get_non_empty(messages_key).is_none_or(Json::is_array) {
            fields.set(messages_key, SECTION_PLACEHOLDER);
        }
        if !self.tools.is_empty() {
            fields.set("tools", SECTION_PLACEHOLDER);
        }

        let texts = messages.iter().map(|entry| &entry.item.json).chain(self.tools.iter().map(|tool| &tool.json));
        let lengths = texts.chain(fields.iter().flat_map(|(key, value)| [key, value])).map(|json| json.bytes().len());
        let copied_lengths = lengths.map(|length| if length > MAX_COPIED_BYTES { 0 } else { length });
        let capacity = copied_lengths.map(|length| length + DELIMITER_BYTES).sum::<usize>() + SPARE_CAPACITY;
        let mut body = BodyWriter { segments: Vec::new(), buffer: BytesMut::with_capacity(capacity) };
        body.write_list("{", fields.iter(), "}", |body, (key, value)| {
            body.write_json(key);
            body.write_str(":");
            if !value.bytes().is_empty() {
                body.write_json(value);
            } else if key.equals_str("tools") {
                body.write_list("[", &self.tools, "]", |body, tool| body.write_json(&tool.json));
            } else {
                let turns = messages.chunk_by(|first, second| should_merge(&first.item, &second.item));
                body.write_list("[", turns, "]", |body, entries| body.write_turn(entries, dialect));
            }
        });
        body.segments.push(body.buffer.freeze());
        body.segments
    }
}

fn get_only_text(messages: &[SequenceEntry]) -> Option<Json> {
    let [only] = messages else { return None };
    only.item.json.get_path("content").filter(Json::is_string)
}

/// Returns whether two adjacent items must merge, because the dialect requires alternating roles.
fn should_merge(first: &HistoryItem, second: &HistoryItem) -> bool {
    (first.blocks.is_some() || second.blocks.is_some())
        && matches!(
            (first.role, second.role),
            (Role::Assistant, Role::Assistant) | (Role::User | Role::Tool, Role::User | Role::Tool)
        )
}

struct BodyWriter {
    segments: Vec<Bytes>,
    buffer: BytesMut,
}

impl BodyWriter {
    fn write_str(&mut self, text: &str) {
        self.buffer.extend_from_slice(text.as_bytes());
    }

    fn write_json(&mut self, json: &Json) {
        self.write_slice(json, json.bytes());
    }

    fn write_slice(&mut self, json: &Json, part: &[u8]) {
        if part.len() > MAX_COPIED_BYTES {
            self.segments.extend([self.buffer.split().freeze(), json.bytes().slice_ref(part)]);
        } else {
            self.buffer.extend_from_slice(part);
        }
    }

    fn write_list<T>(
        &mut self,
        open: &str,
        elements: impl IntoIterator<Item = T>,
        close: &str,
        write_element: impl Fn(&mut Self, T),
    ) {
        self.write_str(open);
        for (index, element) in elements.into_iter().enumerate() {
            if index > 0 {
                self.write_str(",");
            }
            write_element(self, element);
        }
        self.write_str(close);
    }

    fn write_turn(&mut self, entries: &[SequenceEntry], dialect: Dialect) {
        let open = match entries {
            [only] => return self.write_json(&only.item.json),
            [first, ..] if first.item.role == Role::Assistant => r#"{"role":"assistant","content":["#,
            _ => r#"{"role":"user","content":["#,
        };
        let get_blocks = |item: &HistoryItem| item.blocks.clone().unwrap_or_else(|| item.to_block_array(dialect));
        let contents = entries.iter().map(|entry| get_blocks(&entry.item));
        self.write_list(open, contents.filter(|blocks| !blocks.is_null_or_empty()), "]}", |body, blocks| {
            body.write_slice(&blocks, blocks.inner_bytes());
        });
    }
}
