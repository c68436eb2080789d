//! Hashes a prompt at each boundary at which a prefix can end, so that prompts can be compared without their text.
//!
//! The hashes are stored. If the hashing changes, stored observations stop matching, and the index learns anew.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::prompt::{MeasuredPrompt, PromptMessage, render_parts};
use crate::dialect::{ContentPart, read};
use crate::transcript::{PrefixHash, PromptBoundary, PromptPosition, Role};

/// Hashes are truncated to keep observations small. A collision only misplaces a breakpoint or an estimate.
const HASH_BITS: u32 = 40;
/// Line boundaries are at least their offset divided by this apart, which bounds their number in a long text.
const LINE_SPACING_DIVISOR: usize = 512;
/// The size that is assumed for a block other than text, when the size of a message is divided among its blocks.
const NON_TEXT_BLOCK_BYTES: usize = 4000;
/// A sample has this many evenly spaced boundaries in the opening, and in the rest of the prompt.
const OPENING_SAMPLE_COUNT: u64 = 32;
const HISTORY_SAMPLE_COUNT: u64 = 8;
/// A sample has this many boundaries at the end of the system prompt and of the whole prompt, where changes are common.
const TRAILING_SAMPLE_COUNT: usize = 8;

/// Boundaries of one prompt, in prompt order.
///
/// The *opening* is the preamble and the messages before the first assistant message. Only it has boundaries inside
/// messages, because only it is likely to be shared between conversations.
#[derive(Debug, Default)]
pub struct PromptBoundaries {
    boundaries: Vec<PromptBoundary>,
    /// The hash and index of each boundary, sorted by hash.
    indexes_by_hash: Vec<(PrefixHash, usize)>,
    opening_bytes: u64,
}

impl PromptBoundaries {
    pub fn new(prompt: &MeasuredPrompt) -> Self {
        Self::from_leading_messages(prompt, prompt.prompt.count_messages())
    }

    /// Computes the boundaries of the preamble and of the first `message_count` messages.
    pub fn from_leading_messages(prompt: &MeasuredPrompt, message_count: usize) -> Self {
        let preamble = prompt.prompt.preamble;
        let mut hasher = BoundaryHasher { prompt, hash: PrefixHash::default(), boundaries: Vec::new() };
        for (index, tool) in preamble.tools.iter().enumerate().filter(|(_, tool)| !tool.is_deferred()) {
            hasher.hash = extend_hash(hasher.hash, tool.json.bytes());
            hasher.push_end(PromptPosition::Tool(index));
        }
        for (index, message) in preamble.system.iter().enumerate() {
            hasher.add_opening_message(PromptPosition::System(index), PromptMessage::without_reasoning(message));
        }
        let is_opening = |&index: &usize| prompt.prompt.get_message(index).wire_message.role() != Role::Assistant;
        let opening_count = (0..message_count).take_while(is_opening).count();
        for index in 0..opening_count {
            hasher.add_opening_message(PromptPosition::Message(index), prompt.prompt.get_message(index));
        }
        hasher.add_messages(opening_count..message_count);
        Self::from_boundaries(hasher.boundaries, prompt.get_start_offset(PromptPosition::Message(opening_count)))
    }

    /// Computes only the boundaries after the first `message_count` messages, whose prefix has the hash `hash`.
    pub fn from_extension(prompt: &MeasuredPrompt, message_count: usize, hash: PrefixHash) -> Self {
        let mut hasher = BoundaryHasher { prompt, hash, boundaries: Vec::new() };
        if let Some(last_index) = message_count.checked_sub(1) {
            hasher.push_end(PromptPosition::Message(last_index));
        }
        hasher.add_messages(message_count..prompt.prompt.count_messages());
        Self::from_boundaries(hasher.boundaries, 0)
    }

    fn from_boundaries(boundaries: Vec<PromptBoundary>, opening_bytes: u64) -> Self {
        let mut indexes_by_hash: Vec<_> = boundaries.iter().map(|boundary| boundary.hash).zip(0..).collect();
        indexes_by_hash.sort_unstable();
        Self { boundaries, indexes_by_hash, opening_bytes }
    }

    pub fn find_by_hash(&self, hash: PrefixHash) -> Option<PromptBoundary> {
        let found = self.indexes_by_hash.binary_search_by_key(&hash, |&(hash, _)| hash).ok()?;
        Some(self.boundaries[self.indexes_by_hash[found].1])
    }

    pub fn find_last(&self, predicate: impl Fn(&PromptBoundary) -> bool) -> Option<PromptBoundary> {
        self.boundaries.iter().copied().rfind(predicate)
    }

    /// Returns the end of the last tool or message before `position`.
    pub fn find_before(&self, position: PromptPosition) -> Option<PromptBoundary> {
        self.boundaries[..self.count_before(position)].last().copied()
    }

    pub fn get_end(&self) -> Option<PromptBoundary> {
        self.boundaries.last().copied()
    }

    /// Returns the hashes of a bounded sample of the boundaries, in prompt order. It includes those in `required`.
    pub fn sample_hashes(&self, required: &[PrefixHash]) -> Vec<PrefixHash> {
        let history_bytes = self.get_end().map_or(0, |end| end.offset).saturating_sub(self.opening_bytes);
        let tool_count = self.count_before(PromptPosition::System(0));
        let section_ends = [self.count_before(PromptPosition::Message(0)), self.boundaries.len()];
        let (mut hashes, mut sampled_offset) = (Vec::new(), 0);
        for (index, boundary) in self.boundaries.iter().enumerate() {
            let spacing = match boundary.offset <= self.opening_bytes {
                true => self.opening_bytes / OPENING_SAMPLE_COUNT,
                false => history_bytes / HISTORY_SAMPLE_COUNT,
            };
            let is_trailing = section_ends.iter().any(|&end| index < end && end <= index + TRAILING_SAMPLE_COUNT);
            let is_spaced = boundary.offset > sampled_offset + spacing;
            if is_trailing || is_spaced || index + 1 == tool_count || required.contains(&boundary.hash) {
                hashes.push(boundary.hash);
                sampled_offset = boundary.offset;
            }
        }
        hashes
    }

    fn count_before(&self, position: PromptPosition) -> usize {
        self.boundaries.partition_point(|boundary| boundary.position < position)
    }
}

struct BoundaryHasher<'a> {
    prompt: &'a MeasuredPrompt<'a>,
    /// The hash through the last whole tool or message.
    hash: PrefixHash,
    boundaries: Vec<PromptBoundary>,
}

impl BoundaryHasher<'_> {
    fn push_end(&mut self, position: PromptPosition) {
        let offset = self.prompt.get_end_offset(position);
        self.boundaries.push(PromptBoundary { hash: self.hash, offset, position, block_index: None, line_end: None });
    }

    fn add_messages(&mut self, indexes: std::ops::Range<usize>) {
        for index in indexes {
            self.add_message(PromptPosition::Message(index), self.prompt.prompt.get_message(index));
        }
    }

    fn add_message(&mut self, position: PromptPosition, message: PromptMessage) {
        let metadata = &message.wire_message.metadata;
        let mut hash = extend_hash(self.hash, &metadata.canonical_hash.0);
        // The serialization of a tool call's arguments reaches the model.
        if !metadata.call_id_hashes.is_empty() {
            hash = extend_hash(hash, message.wire_message.to_json().bytes());
        }
        if let Some(reasoning) = message.get_reasoning_metadata() {
            hash = extend_hash(hash, &reasoning.text_hash.or(reasoning.signature_hash).unwrap_or_default().0);
        }
        self.hash = message.iter_update_texts().fold(hash, |hash, text| extend_hash(hash, text.as_bytes()));
        self.push_end(position);
    }

    fn add_opening_message(&mut self, position: PromptPosition, message: PromptMessage) {
        let role = message.wire_message.role();
        if matches!(role, Role::System | Role::User) && message.iter_update_texts().next().is_none() {
            self.add_inner_boundaries(position, role, &read::read_neutral_content(message.wire_message).parts);
        }
        self.add_message(position, message);
    }

    /// Adds the boundaries between the `parts` of the message at `position`, and between their lines.
    fn add_inner_boundaries(&mut self, position: PromptPosition, role: Role, parts: &[ContentPart]) {
        let first_index = self.boundaries.len();
        let mut hash = extend_hash(self.hash, &[u8::from(role == Role::System)]);
        let mut content_bytes = 0;
        for (index, part) in parts.iter().enumerate() {
            let mut push_boundary = |hash, offset: usize, line_end| {
                let (offset, block_index) = (offset as u64, Some(index));
                self.boundaries.push(PromptBoundary { hash, offset, position, block_index, line_end });
            };
            if let ContentPart::Text(text) = part {
                let (text, mut hashed_len) = (text.inner_bytes(), 0);
                for line_end in iter_line_ends(text) {
                    let segment = &text[hashed_len..line_end];
                    // Providers refuse a blank text block, so both sides of a split need visible text.
                    let is_spaced = segment.len() >= line_end / LINE_SPACING_DIVISOR;
                    if is_spaced && !is_blank(segment) {
                        if is_blank(&text[line_end..]) {
                            break;
                        }
                        (hash, hashed_len) = (extend_hash(hash, segment), line_end);
                        push_boundary(hash, content_bytes + line_end, Some(line_end));
                    }
                }
                hash = extend_hash(extend_hash(hash, &text[hashed_len..]), &[]);
                content_bytes += text.len();
            } else {
                let mut rendered = Vec::new();
                render_parts(std::slice::from_ref(part), &mut rendered);
                hash = extend_hash(hash, &rendered);
                content_bytes += NON_TEXT_BLOCK_BYTES;
            }
            if index + 1 < parts.len() {
                push_boundary(hash, content_bytes, None);
            }
        }
        // The offsets so far count escaped bytes from the start of the message.
        let start = self.prompt.get_start_offset(position);
        let message_bytes = self.prompt.get_end_offset(position) - start;
        for boundary in &mut self.boundaries[first_index..] {
            boundary.offset = start + boundary.offset * message_bytes / (content_bytes as u64 + 1);
        }
    }
}

pub fn extend_hash(hash: PrefixHash, bytes: &[u8]) -> PrefixHash {
    PrefixHash(xxh3_64_with_seed(bytes, hash.0) >> (u64::BITS - HASH_BITS))
}

/// Iterates over the offset after each `\n` escape in `escaped_text`, which is the content of a JSON string.
pub fn iter_line_ends(escaped_text: &[u8]) -> impl Iterator<Item = usize> {
    let mut escape_end = 0;
    memchr::memchr_iter(b'\\', escaped_text).filter_map(move |start| {
        if start < escape_end {
            return None;
        }
        escape_end = start + 2;
        (escaped_text.get(start + 1) == Some(&b'n')).then_some(escape_end)
    })
}

/// Whether `escaped_text` consists of ASCII white space.
fn is_blank(mut escaped_text: &[u8]) -> bool {
    loop {
        match escaped_text {
            [b' ', rest @ ..] | [b'\\', b'n' | b'r' | b't', rest @ ..] => escaped_text = rest,
            rest => return rest.is_empty(),
        }
    }
}
