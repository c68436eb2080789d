//! Writes the breakpoints and block splits that the planner chose.

use super::body::UpstreamPrompt;
use super::breakpoint_marker::{BreakpointMarker, BreakpointTarget};
use super::context::RenderedMessage;
use super::sequence::find_entry;
use crate::dialect::edit::{TEXT_TYPES, get_content_key, object_has_type};
use crate::json::{Json, Object};
use crate::transcript::{BreakpointKind, BreakpointLayout, PromptBoundary, PromptPosition};

pub(super) fn apply_layout(
    layout: &BreakpointLayout,
    marker: &BreakpointMarker,
    system_message: &RenderedMessage,
    prompt: &mut UpstreamPrompt,
) {
    let explicit = layout.breakpoints.iter().filter(|breakpoint| breakpoint.kind != BreakpointKind::Implicit);
    let marked: Vec<_> = explicit.map(|breakpoint| breakpoint.boundary).collect();
    for boundary in marked.iter().filter(|boundary| boundary.line_end.is_none()) {
        let target = marker.find_nearest_target(boundary.position, boundary.block_index, system_message, prompt);
        let exact = locate_block(boundary, marker, system_message, prompt);
        marker.apply_to(exact.map(|(entry, block)| BreakpointTarget::Block { entry, block }).or(target), prompt);
    }
    // A split shifts the blocks after it, so the last one is applied first.
    for split in layout.splits.iter().rev() {
        let is_marked = marked.iter().any(|boundary| boundary.hash == split.hash);
        if let Some((entry, block)) = locate_block(split, marker, system_message, prompt)
            && let Some(line_end) = split.line_end
            && split_block(entry, block, line_end, prompt)
            && is_marked
        {
            marker.apply_to(Some(BreakpointTarget::Block { entry, block }), prompt);
        }
    }
}

/// Returns the entry and block in which `boundary` lies, if that block can hold a breakpoint.
fn locate_block(
    boundary: &PromptBoundary,
    marker: &BreakpointMarker,
    system_message: &RenderedMessage,
    prompt: &UpstreamPrompt,
) -> Option<(usize, usize)> {
    let block_index = boundary.block_index?;
    let (entry, block) = match boundary.position {
        // A translation merges the system messages into the first entry.
        PromptPosition::System(index) if !system_message.preserves_indexes && !system_message.items.is_empty() => {
            (0, system_message.start_indexes.get(index)? + block_index)
        }
        position => (find_entry(&prompt.entries, (position, 0))?, block_index),
    };
    let target = marker.find_target_in_entry(entry, block, prompt)?;
    (target == BreakpointTarget::Block { entry, block }).then_some((entry, block))
}

/// Replaces a text block by two whose texts concatenate to the original. Returns `false`, and changes nothing, unless
/// `line_end` is the end of a line with visible text on both sides.
fn split_block(entry: usize, block: usize, line_end: usize, prompt: &mut UpstreamPrompt) -> bool {
    let item = &prompt.entries[entry].item;
    let mut blocks = item.to_content_blocks(prompt.dialect);
    let original = blocks[block].to_object();
    let text = original.get("text").filter(|text| text.is_string());
    // Citations refer to the whole text.
    let is_plain_text = object_has_type(&original, &TEXT_TYPES) && original.get_non_empty("citations").is_none();
    let parts = text.filter(|_| is_plain_text).and_then(|text| text.inner_bytes().split_at_checked(line_end));
    let Some((Some(head), Some(tail))) = parts
        .filter(|(head, _)| head.ends_with(br"\n"))
        .map(|(head, tail)| (to_visible_text(head), to_visible_text(tail)))
    else {
        return false;
    };
    let first = Object::new().with_optional("type", original.get("type")).with("text", head);
    blocks.splice(block..=block, [first.into(), original.with("text", tail).into()]);
    let message = item.json.to_object();
    let key = get_content_key(&message);
    prompt.replace_entry(entry, message.with(key, Json::from_elements(blocks)).into());
    true
}

/// Returns the JSON string with the content `escaped_text`, unless it is invalid or blank.
fn to_visible_text(escaped_text: &[u8]) -> Option<Json> {
    let json = Json::parse([b"\"", escaped_text, b"\""].concat()).ok()?;
    let is_visible = json.to_text().is_some_and(|text| !text.trim().is_empty());
    is_visible.then_some(json)
}
