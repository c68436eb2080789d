//! Classifies the content of a message without copying it.
//!
//! Part types do not collide between dialects, and some providers accept another dialect's parts, so all dialects
//! share the functions in this module.

use crate::json::Node;
use crate::transcript::{Dialect, MediaType, Role};

/// The keys of a Chat message that hold reasoning. Signatures can also be in `extra_content`, and thinking blocks
/// in `content`.
pub const CHAT_REASONING_KEYS: [&str; 4] = ["reasoning_content", "reasoning", "reasoning_details", "encrypted_content"];

type NodeRef<'a> = &'a Node<'a>;

/// The borrowed counterpart of [`Part`](crate::dialect::Part).
pub enum BlockRef<'a> {
    Text(NodeRef<'a>),
    Refusal(NodeRef<'a>),
    /// The node is the entire content part.
    Attachment(MediaType, NodeRef<'a>),
    Reasoning(ReasoningRef<'a>),
    Call(CallRef<'a>),
    Result {
        call_id: Option<NodeRef<'a>>,
        blocks: Vec<BlockRef<'a>>,
        is_error: bool,
    },
    Foreign(NodeRef<'a>),
}

#[derive(Clone, Copy)]
pub struct ReasoningRef<'a> {
    pub text: Option<NodeRef<'a>>,
    pub signature: Option<NodeRef<'a>>,
}

pub struct CallRef<'a> {
    pub id: Option<NodeRef<'a>>,
    pub namespace: Option<NodeRef<'a>>,
    pub name: Option<NodeRef<'a>>,
    pub input: CallInput<'a>,
}

#[derive(Clone, Copy)]
pub enum CallInput<'a> {
    None,
    /// A JSON string that should contain JSON.
    Serialized(NodeRef<'a>),
    Value(NodeRef<'a>),
    /// The text input of a free-form tool.
    FreeForm(Option<NodeRef<'a>>),
}

/// Returns the message objects or items in the JSON of a wire message.
pub fn get_items<'n, 'a>(dialect: Dialect, message: &'n Node<'a>) -> &'n [Node<'a>] {
    if dialect.spec().uses_item_lists && message.is_array() {
        message.elements()
    } else {
        std::slice::from_ref(message)
    }
}

/// Maps the `role` values that all dialects share.
pub fn read_standard_role(message: &Node) -> Role {
    match &*message.get_canonical_text("role") {
        b"system" | b"developer" => Role::System,
        b"user" => Role::User,
        b"assistant" => Role::Assistant,
        _ => Role::Other,
    }
}

/// Returns whether a list item belongs to an assistant message.
pub fn is_assistant_item(item: &Node) -> bool {
    match &*item.get_canonical_text("type") {
        b"" | b"message" => *item.get_canonical_text("role") == *b"assistant",
        part_type => part_type == b"reasoning" || part_type.ends_with(b"_call"),
    }
}

pub fn is_function_output(part_type: &[u8]) -> bool {
    matches!(part_type, b"function_call_output" | b"custom_tool_call_output")
}

pub fn is_thinking(part_type: &[u8]) -> bool {
    matches!(part_type, b"thinking" | b"redacted_thinking")
}

pub fn read_blocks<'a>(dialect: Dialect, role: Role, items: &'a [Node<'a>]) -> Vec<BlockRef<'a>> {
    let mut blocks = Vec::new();
    for item in items {
        if item.is_object() {
            dialect.format().read_blocks(role, item, &mut blocks);
        } else {
            blocks.push(BlockRef::Foreign(item));
        }
    }
    blocks
}

pub fn get_array<'n, 'a>(object: &'n Node<'a>, key: &str) -> &'n [Node<'a>] {
    object.get(key).map_or(&[], Node::elements)
}

pub fn build_function_call<'a>(id: Option<NodeRef<'a>>, function: NodeRef<'a>) -> BlockRef<'a> {
    let input = match function.get("arguments") {
        Some(source) if source.is_string() => CallInput::Serialized(source),
        value => to_value_input(value),
    };
    build_call(id, function, input)
}

fn to_value_input<'a>(value: Option<NodeRef<'a>>) -> CallInput<'a> {
    value.filter(|value| !value.is_null()).map_or(CallInput::None, CallInput::Value)
}

pub fn build_call<'a>(id: Option<NodeRef<'a>>, callee: NodeRef<'a>, input: CallInput<'a>) -> BlockRef<'a> {
    BlockRef::Call(CallRef {
        id,
        namespace: callee.get_non_empty_string("namespace"),
        name: callee.get_non_empty_string("name"),
        input,
    })
}

pub fn build_result<'a>(call_id: Option<NodeRef<'a>>, output: Option<NodeRef<'a>>, is_error: bool) -> BlockRef<'a> {
    let mut blocks = Vec::new();
    read_content(Role::Tool, output, &mut blocks);
    BlockRef::Result { call_id, blocks, is_error }
}

/// Reads one element of a reasoning list in any dialect.
pub fn read_reasoning_detail<'a>(detail: NodeRef<'a>) -> ReasoningRef<'a> {
    let find_string = |keys: [&str; 3]| keys.into_iter().find_map(|key| detail.get_non_empty_string(key));
    ReasoningRef {
        text: find_string(["text", "summary", "thinking"]),
        signature: find_string(["signature", "data", "encrypted_content"]),
    }
}

/// Appends the reasoning from several `sources`, omitting text that only repeats an earlier source.
pub fn push_distinct_reasoning<'a, const N: usize>(
    sources: [Vec<ReasoningRef<'a>>; N],
    output: &mut Vec<BlockRef<'a>>,
) {
    let join_text = |source: &[ReasoningRef]| {
        source.iter().filter_map(|element| element.text).map(Node::to_canonical_text).collect::<Vec<_>>().concat()
    };
    for (index, source) in sources.iter().enumerate().filter(|(_, source)| !source.is_empty()) {
        let is_repeat =
            sources[..index].iter().any(|earlier| !earlier.is_empty() && join_text(earlier) == join_text(source));
        output.extend(
            source.iter().filter_map(|element| build_reasoning(element.text.filter(|_| !is_repeat), element.signature)),
        );
    }
}

pub fn build_reasoning<'a>(text: Option<NodeRef<'a>>, signature: Option<NodeRef<'a>>) -> Option<BlockRef<'a>> {
    text.or(signature).map(|_| BlockRef::Reasoning(ReasoningRef { text, signature }))
}

/// Reads `content`, which is a string or a list of parts.
pub fn read_content<'a>(role: Role, content: Option<NodeRef<'a>>, output: &mut Vec<BlockRef<'a>>) {
    let Some(content) = content else { return };
    let parts = if content.is_array() { content.elements() } else { std::slice::from_ref(content) };
    for element in parts.iter().filter(|element| !element.is_null_or_empty()) {
        read_part(role, element, output);
    }
}

fn read_part<'a>(role: Role, part: NodeRef<'a>, output: &mut Vec<BlockRef<'a>>) {
    let has_string_or_nothing = |key| part.get_non_empty(key).is_none_or(Node::is_string);
    match &*part.get_canonical_text("type") {
        _ if part.is_string() => output.push(BlockRef::Text(part)),
        b"text" | b"input_text" | b"output_text" if has_string_or_nothing("text") => {
            output.extend(part.get_non_empty_string("text").map(BlockRef::Text))
        }
        b"refusal" if has_string_or_nothing("refusal") => {
            output.extend(part.get_non_empty_string("refusal").map(BlockRef::Refusal))
        }
        b"image" | b"image_url" | b"input_image" => output.push(BlockRef::Attachment(MediaType::Image, part)),
        b"input_audio" | b"audio_url" => output.push(BlockRef::Attachment(MediaType::Audio, part)),
        b"video_url" => output.push(BlockRef::Attachment(MediaType::Video, part)),
        b"file" | b"input_file" => output.push(BlockRef::Attachment(MediaType::File, part)),
        b"document" => read_document(part, output),
        b"tool_use" => {
            output.push(build_call(part.get_non_empty_string("id"), part, to_value_input(part.get("input"))))
        }
        b"tool_result" => {
            let is_error = part.get("is_error").is_some_and(|flag| flag.raw() == b"true");
            output.push(build_result(part.get_non_empty_string("tool_use_id"), part.get("content"), is_error));
        }
        part_type if is_thinking(part_type) && role == Role::Assistant => {
            let details = get_array(part, "thinking").iter().chain([part]).map(read_reasoning_detail);
            output.extend(details.filter_map(|element| build_reasoning(element.text, element.signature)));
        }
        _ => output.push(BlockRef::Foreign(part)),
    }
}

/// Reads a document part. A document with a text source becomes text, which every model accepts.
fn read_document<'a>(document: NodeRef<'a>, output: &mut Vec<BlockRef<'a>>) {
    let text = document.get("source").and_then(|source| match &*source.get_canonical_text("type") {
        b"text" => source.get("data"),
        b"content" => source.get("content"),
        _ => None,
    });
    if text.is_none() {
        return output.push(BlockRef::Attachment(MediaType::File, document));
    }
    output.extend(
        ["title", "context"].into_iter().filter_map(|key| document.get_non_empty_string(key)).map(BlockRef::Text),
    );
    read_content(Role::User, text, output);
}
