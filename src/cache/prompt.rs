//! A request as the model reads it, and the length of the common prefix of two requests.

use std::sync::Arc;

use crate::dialect::{AttachmentSource, ContentPart, read};
use crate::text::common_prefix_length;
use crate::transcript::{
    ClientRequest, Message, PersistentList, Plan, PlannedMessage, PromptBoundary, PromptPosition, PromptPreamble,
    PromptUpdate, ReasoningMetadata, ReasoningSource, Role, Tool, WireMessage,
};

/// A prompt in cache order: tools, then system messages, then the other messages. All sizes are in
/// prompt bytes.
#[derive(Clone, Copy)]
pub struct PromptView<'a> {
    pub(super) preamble: &'a PromptPreamble,
    messages: MessageList<'a>,
    /// False if reasoning is not sent to the upstream.
    includes_reasoning: bool,
}

#[derive(Clone, Copy)]
enum MessageList<'a> {
    Requested(&'a PersistentList<Message>),
    Planned(&'a PersistentList<PlannedMessage>),
}

#[derive(Clone, Copy)]
pub(super) struct PromptMessage<'a> {
    pub wire_message: &'a Arc<WireMessage>,
    /// The message whose reasoning is sent with this one.
    reasoning_source: Option<&'a WireMessage>,
    update: Option<&'a PromptUpdate>,
}

/// The position of the first difference between a prompt and an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Divergence {
    pub position: PromptPosition,
    /// The length of the common prefix inside the tool or message at that position.
    pub byte_offset: u64,
    /// Set if the earlier prompt ends at that position, so that the later prompt extends it.
    pub is_extension: bool,
}

/// A prompt with the byte offset of each of its tools and messages.
pub struct MeasuredPrompt<'a> {
    pub prompt: PromptView<'a>,
    /// The start offset of each tool, system message and message, followed by the total length.
    offsets: Vec<u64>,
}

impl<'a> PromptView<'a> {
    pub fn from_request(request: &'a ClientRequest, includes_reasoning: bool) -> Self {
        Self { preamble: &request.preamble, messages: MessageList::Requested(&request.messages), includes_reasoning }
    }

    pub fn from_plan(plan: &'a Plan, includes_reasoning: bool) -> Self {
        Self { preamble: &plan.preamble, messages: MessageList::Planned(&plan.messages), includes_reasoning }
    }

    pub fn measure_offsets(self) -> MeasuredPrompt<'a> {
        let tools = self.preamble.tools.iter().map(|tool| tool.json.bytes().len() as u64);
        let system = self.preamble.system.iter().map(|wire_message| u64::from(wire_message.metadata.prompt_bytes));
        let messages = (0..self.count_messages()).map(|index| self.get_message(index).count_prompt_bytes());
        let mut offsets = Vec::with_capacity(tools.len() + system.len() + messages.len() + 1);
        let mut offset = 0;
        for length in tools.chain(system).chain(messages) {
            offsets.push(offset);
            offset += length;
        }
        offsets.push(offset);
        MeasuredPrompt { prompt: self, offsets }
    }

    /// Returns the first `max_bytes` bytes of the tools, the system prompt and the messages before the first reply.
    pub fn render_opening(&self, max_bytes: usize) -> Vec<u8> {
        let tools = list_loaded_tools(&self.preamble.tools).into_iter().map(|(_, json)| json.to_vec());
        let system = self.preamble.system.iter().map(PromptMessage::without_reasoning);
        let messages = (0..self.count_messages()).map(|index| self.get_message(index));
        let opening = system.chain(messages.take_while(|message| message.wire_message.role() != Role::Assistant));
        tools.chain(opening.map(|message| message.render_bytes())).flatten().take(max_bytes).collect()
    }

    pub fn find_divergence(&self, earlier: &PromptView) -> Divergence {
        self.find_preamble_divergence(earlier.preamble).unwrap_or_else(|| {
            let shared_count = match (self.messages, earlier.messages) {
                (MessageList::Requested(left), MessageList::Requested(right)) => left.shared_prefix_len(right),
                (MessageList::Planned(left), MessageList::Planned(right)) => left.shared_prefix_len(right),
                _ => 0,
            };
            let common_count = self.count_messages().min(earlier.count_messages());
            let first_difference = (shared_count..common_count).find_map(|index| {
                Some((index, self.get_message(index).find_difference_offset(earlier.get_message(index))?))
            });
            let (index, byte_offset) = first_difference.unwrap_or((common_count, 0));
            Divergence {
                position: PromptPosition::Message(index),
                byte_offset,
                is_extension: index == earlier.count_messages(),
            }
        })
    }

    fn find_preamble_divergence(&self, earlier: &PromptPreamble) -> Option<Divergence> {
        if std::ptr::eq(self.preamble, earlier) {
            return None;
        }
        let tools = find_tool_difference(&self.preamble.tools, &earlier.tools);
        let find_system_difference = || {
            find_first_difference(&self.preamble.system, &earlier.system, |left, right| {
                PromptMessage::without_reasoning(left).find_difference_offset(PromptMessage::without_reasoning(right))
            })
        };
        let (position, byte_offset) = match tools {
            Some((index, byte_offset)) => (PromptPosition::Tool(index), byte_offset),
            None => {
                find_system_difference().map(|(index, byte_offset)| (PromptPosition::System(index), byte_offset))?
            }
        };
        Some(Divergence { position, byte_offset, is_extension: false })
    }

    pub fn count_messages(&self) -> usize {
        match self.messages {
            MessageList::Requested(messages) => messages.len(),
            MessageList::Planned(planned_messages) => planned_messages.len(),
        }
    }

    pub(super) fn get_message(&self, index: usize) -> PromptMessage<'a> {
        let (wire_message, reasoning_source, update) = match self.messages {
            MessageList::Requested(messages) => {
                (&messages[index].wire_message, Some(&*messages[index].wire_message), None)
            }
            MessageList::Planned(planned_messages) => {
                let planned = &planned_messages[index];
                (&planned.message.wire_message, get_reasoning_source(planned), planned.update.as_ref())
            }
        };
        PromptMessage { wire_message, reasoning_source: reasoning_source.filter(|_| self.includes_reasoning), update }
    }
}

/// Returns the message whose reasoning is sent upstream with `planned`.
pub fn get_reasoning_source(planned: &PlannedMessage) -> Option<&WireMessage> {
    match &planned.reasoning {
        ReasoningSource::AsSent => Some(&planned.message.wire_message),
        ReasoningSource::Restored(reply) => Some(&reply.message.wire_message),
        ReasoningSource::Withheld => None,
    }
}

/// Returns the prompt bytes that `update` adds. Its tools are not counted, because the client sent them
/// too.
pub fn count_update_bytes(update: &PromptUpdate) -> u64 {
    update.inline_text.iter().chain(&update.system_text).map(|text| text.len() as u64).sum()
}

impl MeasuredPrompt<'_> {
    pub fn get_total_bytes(&self) -> u64 {
        self.offsets.last().copied().unwrap_or(0)
    }

    /// Returns the start offset of the tool or message at `position`, or the total length if there is
    /// none.
    pub fn get_start_offset(&self, position: PromptPosition) -> u64 {
        self.offsets.get(self.get_offset_index(position)).copied().unwrap_or(self.get_total_bytes())
    }

    pub fn get_end_offset(&self, position: PromptPosition) -> u64 {
        self.offsets.get(self.get_offset_index(position) + 1).copied().unwrap_or(self.get_total_bytes())
    }

    /// Returns the number of prompt bytes before `divergence`.
    pub fn count_matched_bytes(&self, divergence: Divergence) -> u64 {
        let start = self.get_start_offset(divergence.position);
        self.get_end_offset(divergence.position).min(start + divergence.byte_offset)
    }

    /// Returns the divergence from an earlier prompt that agrees with this one up to `boundary`.
    pub(super) fn locate_divergence(&self, boundary: PromptBoundary, is_extension: bool) -> Divergence {
        let PromptPreamble { tools, system, .. } = self.prompt.preamble;
        let index = self.get_offset_index(boundary.position) + usize::from(boundary.block_index.is_none());
        let position = match index.checked_sub(tools.len()) {
            None => PromptPosition::Tool(index),
            Some(index) if index < system.len() => PromptPosition::System(index),
            Some(index) => PromptPosition::Message(index - system.len()),
        };
        Divergence { position, byte_offset: boundary.offset - self.get_start_offset(position), is_extension }
    }

    fn get_offset_index(&self, position: PromptPosition) -> usize {
        let PromptPreamble { tools, system, .. } = self.prompt.preamble;
        match position {
            PromptPosition::Tool(index) => index,
            PromptPosition::System(index) => tools.len() + index,
            PromptPosition::Message(index) => tools.len() + system.len() + index,
        }
    }
}

impl<'a> PromptMessage<'a> {
    pub fn without_reasoning(wire_message: &'a Arc<WireMessage>) -> Self {
        Self { wire_message, reasoning_source: None, update: None }
    }

    pub fn get_reasoning_metadata(&self) -> Option<ReasoningMetadata> {
        self.reasoning_source?.metadata.reasoning
    }

    fn count_prompt_bytes(&self) -> u64 {
        let late_tools =
            self.update.iter().flat_map(|update| &update.added_tools).map(|tool| tool.json.bytes().len() as u64);
        u64::from(self.wire_message.metadata.prompt_bytes)
            + self.get_reasoning_metadata().map_or(0, |metadata| u64::from(metadata.prompt_bytes))
            + self.update.map_or(0, count_update_bytes)
            + late_tools.sum::<u64>()
    }

    pub fn iter_update_texts(&self) -> impl Iterator<Item = &'a String> {
        self.update.into_iter().flat_map(|update| update.system_text.iter().chain(&update.inline_text))
    }

    /// Returns the length of the common prefix of the two rendered messages, or `None` if they are
    /// equivalent.
    fn find_difference_offset(self, other: PromptMessage) -> Option<u64> {
        let is_equivalent = self.wire_message.is_equivalent_to(other.wire_message)
            && self.get_reasoning_metadata() == other.get_reasoning_metadata()
            && self.iter_update_texts().eq(other.iter_update_texts());
        // Differences in serialization reach the model only in the arguments of a tool call.
        if is_equivalent
            && (self.wire_message.metadata.call_id_hashes.is_empty()
                || self.wire_message.is_identical_to(other.wire_message))
        {
            return None;
        }
        let (left, right) = (self.render_bytes(), other.render_bytes());
        (!is_equivalent || left != right).then(|| common_prefix_length(&left, &right) as u64)
    }

    fn render_bytes(&self) -> Vec<u8> {
        let mut buffer = format!("<{}>", self.wire_message.role()).into_bytes();
        if let Some(source) = self.reasoning_source.filter(|source| source.metadata.reasoning.is_some()) {
            for part in read::read_neutral_content(source).parts {
                let ContentPart::Reasoning(reasoning) = part else { continue };
                if let Some(text) = reasoning.text.or(reasoning.signature) {
                    buffer.extend_from_slice(text.inner_bytes());
                }
            }
        }
        render_parts(&read::read_neutral_content(self.wire_message).parts, &mut buffer);
        self.iter_update_texts().for_each(|text| buffer.extend_from_slice(text.as_bytes()));
        buffer
    }
}

/// Appends `parts` to `buffer`. Text stays JSON-escaped, because decoding it would cost more than it
/// improves the estimate.
pub(super) fn render_parts(parts: &[ContentPart], buffer: &mut Vec<u8>) {
    for part in parts {
        match part {
            ContentPart::Text(text) | ContentPart::Refusal(text) => buffer.extend_from_slice(text.inner_bytes()),
            ContentPart::Attachment(attachment) => {
                let (AttachmentSource::Url(data)
                | AttachmentSource::Base64 { data, .. }
                | AttachmentSource::FileId(data)) = &attachment.source;
                buffer.extend_from_slice(&xxhash_rust::xxh3::xxh3_64(data.bytes()).to_le_bytes());
            }
            ContentPart::Reasoning(_) => continue,
            ContentPart::Call(call) => {
                [&call.name, &call.arguments, &call.id]
                    .iter()
                    .for_each(|text| buffer.extend_from_slice(text.inner_bytes()));
            }
            ContentPart::Result(result) => {
                render_parts(&result.parts, buffer);
                buffer.extend_from_slice(result.call_id.inner_bytes());
            }
            ContentPart::Foreign { json, .. } => buffer.extend_from_slice(json.bytes()),
        }
        buffer.push(b'\n');
    }
}

/// Returns the index and the bytes of each tool that is part of the cached prefix.
fn list_loaded_tools(tools: &[Arc<Tool>]) -> Vec<(usize, &[u8])> {
    let loaded = tools.iter().enumerate().filter(|(_, tool)| !tool.is_deferred());
    loaded.map(|(index, tool)| (index, &tool.json.bytes()[..])).collect()
}

/// Returns the index in `left` of the first loaded tool that differs from `right`, and the length of its
/// common prefix.
fn find_tool_difference(left: &[Arc<Tool>], right: &[Arc<Tool>]) -> Option<(usize, u64)> {
    // Equal lists are the common case, and need no allocation.
    find_first_difference(left, right, |left, right| (left.json != right.json).then_some(0))?;
    let loaded = list_loaded_tools(left);
    let (loaded_index, within) = find_first_difference(&loaded, &list_loaded_tools(right), |(_, left), (_, right)| {
        (left != right).then(|| common_prefix_length(left, right) as u64)
    })?;
    Some((loaded.get(loaded_index).map_or(left.len(), |(index, _)| *index), within))
}

/// Returns the first index at which two lists differ, and the length of the common prefix of the two
/// elements there. `compare` returns that length, or `None` for equal elements.
fn find_first_difference<T>(left: &[T], right: &[T], compare: impl Fn(&T, &T) -> Option<u64>) -> Option<(usize, u64)> {
    for (index, (left_element, right_element)) in left.iter().zip(right).enumerate() {
        if let Some(prefix_length) = compare(left_element, right_element) {
            return Some((index, prefix_length));
        }
    }
    (left.len() != right.len()).then_some((left.len().min(right.len()), 0))
}
