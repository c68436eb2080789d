//! Buffers for the strings of a streamed reply. Text stays JSON-escaped, so a surrogate pair that is split across
//! two events is rejoined.

use super::delta::{DeltaKind, PartId, StreamDelta, quote_escaped};
use super::translator::Translator;
use crate::dialect::{ContentPart, read};
use crate::json::{Json, Object};
use crate::transcript::WireMessage;

/// Exceeds the key count of any real message or block. The limit keeps merging linear in the input.
const MAX_KEYS: usize = 64;

#[derive(Default)]
pub struct TextBuffers {
    /// Each buffer's escaped text and kind. A buffer without a kind is recorded but not translated.
    texts: Vec<(Vec<u8>, Option<DeltaKind>)>,
    /// The total length of `texts`.
    pub total_bytes: usize,
    /// The strings that the current event appended, each with its buffer.
    pub appended: Vec<(Json, PartId)>,
    /// The current event did more than append strings, so it cannot serve as an `EventTemplate`.
    pub has_structural_change: bool,
    pub translator: Option<Translator>,
}

impl TextBuffers {
    pub fn create(&mut self, kind: Option<DeltaKind>) -> PartId {
        self.has_structural_change = true;
        self.texts.push((Vec::new(), None));
        let part = PartId(self.texts.len() - 1);
        if let Some(kind) = kind {
            self.start_translating(part, kind);
        }
        part
    }

    /// Sets the kind of `part` and sends its text so far to the translator.
    pub fn start_translating(&mut self, part: PartId, kind: DeltaKind) {
        let (text, existing) = &mut self.texts[part.0];
        let kind = existing.insert(kind);
        if let Some(translator) = &mut self.translator {
            translator.push_delta(StreamDelta::Append { part, kind, text });
        }
    }

    /// Appends `string`, a value in the current event, to `part`.
    pub fn append(&mut self, part: PartId, string: &Json) {
        if string.is_string() && !string.is_null_or_empty() {
            self.extend(part, string.inner_bytes());
            self.appended.push((string.clone(), part));
        }
    }

    pub fn extend(&mut self, part: PartId, text: &[u8]) {
        let (buffer, kind) = &mut self.texts[part.0];
        buffer.extend_from_slice(text);
        self.total_bytes += text.len();
        if let (Some(translator), Some(kind)) = (&mut self.translator, kind) {
            translator.push_delta(StreamDelta::Append { part, kind, text });
        }
    }

    pub fn emit(&mut self, delta: StreamDelta) {
        if let Some(translator) = &mut self.translator {
            translator.push_delta(delta);
        }
    }

    /// Translates a message that arrived complete instead of in deltas.
    pub fn translate_message(&mut self, message: &WireMessage) {
        if self.translator.is_none() {
            return;
        }
        for part in read::read_neutral_content(message).parts {
            let (kind, text) = match part {
                ContentPart::Text(text) => (DeltaKind::Text, Some(text)),
                ContentPart::Refusal(text) => (DeltaKind::Refusal, Some(text)),
                ContentPart::Reasoning(reasoning) => (DeltaKind::Reasoning, reasoning.text),
                ContentPart::Call(call) => (DeltaKind::Call { id: call.id, name: call.name }, Some(call.arguments)),
                ContentPart::Attachment(_) | ContentPart::Result(_) | ContentPart::Foreign { .. } => continue,
            };
            let part = self.create(Some(kind));
            self.extend(part, text.as_ref().map_or(&[], Json::inner_bytes));
            self.emit(StreamDelta::Done(part));
        }
    }

    pub fn is_empty(&self, part: PartId) -> bool {
        self.texts[part.0].0.is_empty()
    }

    pub fn to_string_json(&self, part: PartId) -> Json {
        quote_escaped(&self.texts[part.0].0)
    }
}

/// A JSON object in which some string members are still being streamed.
#[derive(Default)]
pub struct PartialObject {
    pub members: Object,
    streamed_members: Vec<(&'static str, PartId)>,
}

impl PartialObject {
    pub fn new(members: Object) -> Self {
        Self { members, streamed_members: Vec::new() }
    }

    /// Appends `string` to the member `key`. `kind` is used only on the first call for that key.
    pub fn append_member(
        &mut self,
        key: &'static str,
        string: &Json,
        kind: Option<DeltaKind>,
        buffers: &mut TextBuffers,
    ) {
        let existing = self.streamed_members.iter().find(|(existing, _)| *existing == key).map(|(_, part)| *part);
        let part = existing.unwrap_or_else(|| {
            let part = buffers.create(kind);
            self.streamed_members.push((key, part));
            self.members.set(key, Json::NULL);
            part
        });
        buffers.append(part, string);
    }

    /// Copies the members of `delta`, except null or empty ones and those in `skipped_keys`.
    pub fn merge(&mut self, delta: &Object, skipped_keys: &[&str], buffers: &mut TextBuffers) {
        for (key, value) in delta.iter().filter(|(_, value)| !value.is_null_or_empty()) {
            let Some(key) = key.to_text().filter(|key| !skipped_keys.contains(&&**key)) else { continue };
            let existing = self.members.get(&key);
            if existing != Some(value) && (existing.is_some() || self.members.iter().count() < MAX_KEYS) {
                self.members.set(&key, value);
                buffers.has_structural_change = true;
            }
        }
    }

    pub fn to_object(&self, buffers: &TextBuffers) -> Object {
        self.streamed_members
            .iter()
            .fold(self.members.clone(), |object, (key, part)| object.with(key, buffers.to_string_json(*part)))
    }
}
