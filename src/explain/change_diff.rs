//! Finds the old and the new version of what a change affected, and diffs them as text.

use std::collections::HashSet;
use std::sync::Arc;

use super::diff::{DiffLimits, build_remark};
use super::model::{DiffLine, DiffLineKind};
use crate::dialect::{ContentPart, read};
use crate::ingest::compare_tools;
use crate::json::Json;
use crate::transcript::{Cause, Change, Message, PersistentList, PromptPosition, Tool, Turn, WireMessage};

/// How many messages before and after a change are searched for the point where the two histories agree again.
const RESYNC_DISTANCE: usize = 128;

/// Builds the diff for `changes`, which all have the same cause.
pub fn diff_changes(changes: &[Change], old: &Turn, new: &Turn, limits: DiffLimits) -> Vec<DiffLine> {
    let (old_preamble, new_preamble) = (&old.request.preamble, &new.request.preamble);
    let Some(first_change) = changes.first() else { return Vec::new() };
    let lines = match (first_change.cause, first_change.position) {
        (Cause::ModelChanged | Cause::EndpointChanged, _) => {
            limits.diff_lines(&describe_target(old), &describe_target(new))
        }
        (Cause::Compaction | Cause::Scheduled | Cause::Refusal, _) => Vec::new(),
        (cause, PromptPosition::Tool(index)) => {
            diff_tools(limits, cause, index, &old_preamble.tools, &new_preamble.tools)
        }
        (cause, PromptPosition::System(index)) => {
            let format_system = |messages: &[Arc<WireMessage>]| {
                messages.iter().skip(index).map(|message| format_message(cause, message)).collect::<Vec<_>>().join("\n")
            };
            limits.diff_lines(&format_system(&old_preamble.system), &format_system(&new_preamble.system))
        }
        (_, PromptPosition::Message(_)) => {
            let mut lines = Vec::new();
            for change in changes.iter().take(limits.max_items) {
                if changes.len() > 1 {
                    lines.push(build_remark(change.position.to_string()));
                }
                lines.extend(diff_messages(limits, change, &old.request.messages, &new.request.messages));
            }
            lines.extend(describe_omitted(limits, changes.len(), "message"));
            lines
        }
    };
    limits.truncate_diff(lines)
}

fn describe_target(turn: &Turn) -> String {
    let endpoint = turn.target.endpoint.as_ref().map(|url| format!(" at {url}")).unwrap_or_default();
    format!("{} on route {}{endpoint}, as {}", turn.target.model, turn.target.route, turn.target.dialect)
}

/// Returns a remark with the number of items beyond `limits.max_items`, if there are any.
fn describe_omitted(limits: DiffLimits, item_count: usize, noun: &str) -> Option<DiffLine> {
    let omitted_count = item_count.saturating_sub(limits.max_items);
    let plural_suffix = if omitted_count == 1 { "" } else { "s" };
    (omitted_count > 0).then(|| build_remark(format!("… {omitted_count} more {noun}{plural_suffix}")))
}

fn diff_tools(limits: DiffLimits, cause: Cause, index: usize, old: &[Arc<Tool>], new: &[Arc<Tool>]) -> Vec<DiffLine> {
    let changes = compare_tools(old, new);
    let list_tools = |kind, tools: &[Arc<Tool>], indexes: &[usize]| {
        indexes
            .iter()
            .filter_map(|&index| Some(limits.build_line(kind, &format!("tool {}", tools.get(index)?.name))))
            .collect()
    };
    match cause {
        Cause::ToolAdded => list_tools(DiffLineKind::Added, new, &changes.added),
        Cause::ToolWithdrawn => list_tools(DiffLineKind::Removed, old, &changes.withdrawn),
        Cause::ToolChanged => {
            let mut lines = Vec::new();
            for &(old_index, new_index) in changes.changed.iter().take(limits.max_items) {
                let (Some(old_tool), Some(new_tool)) = (old.get(old_index), new.get(new_index)) else { continue };
                lines.push(limits.build_line(DiffLineKind::Remark, &format!("tool {}", new_tool.name)));
                lines.extend(limits.diff_lines(&format_json(&old_tool.json), &format_json(&new_tool.json)));
            }
            lines.extend(describe_omitted(limits, changes.changed.len(), "tool"));
            lines
        }
        _ => match old.get(index).zip(new.get(index)) {
            Some((old, new)) if old.name == new.name => limits.diff_lines(&old.json.to_source(), &new.json.to_source()),
            _ => {
                let join_names =
                    |tools: &[Arc<Tool>]| tools.iter().map(|tool| &*tool.name).collect::<Vec<_>>().join(", ");
                limits.diff_lines(&join_names(old), &join_names(new))
            }
        },
    }
}

/// Formats `json` with a line for each object member, and with strings unescaped.
fn format_json(json: &Json) -> String {
    if !json.is_object() || json.is_null_or_empty() {
        return json.to_text().unwrap_or_else(|| json.to_source()).into_owned();
    }
    let format_member = |(key, value): (&Json, &Json)| match value.is_object() {
        true => format!("{}:\n{}", format_json(key), format_json(value)),
        false => format!("{}: {}", format_json(key), format_json(value)),
    };
    json.to_object().iter().map(format_member).collect::<Vec<_>>().join("\n")
}

fn get_message(position: Option<PromptPosition>, messages: &PersistentList<Message>) -> Option<&Arc<Message>> {
    match position? {
        PromptPosition::Message(index) => messages.get(index),
        _ => None,
    }
}

fn diff_messages(
    limits: DiffLimits,
    change: &Change,
    old: &PersistentList<Message>,
    new: &PersistentList<Message>,
) -> Vec<DiffLine> {
    let revision = get_message(change.previous_position, old).zip(get_message(Some(change.position), new));
    if let Some((before, after)) = revision.filter(|(before, after)| before.id == after.id) {
        return diff_revision(limits, change.cause, &before.wire_message, &after.wire_message);
    }
    let is_removal = matches!(change.cause, Cause::WindowSlid | Cause::MessageRemoved);
    let added = list_unmatched_messages(Some(change.position).filter(|_| !is_removal), new, old);
    match (&list_unmatched_messages(change.previous_position, old, new)[..], &added[..]) {
        ([before], [after]) => diff_revision(limits, change.cause, before, after),
        (removed, added) => preview_messages(limits, DiffLineKind::Removed, removed)
            .chain(preview_messages(limits, DiffLineKind::Added, added))
            .collect(),
    }
}

fn diff_revision(limits: DiffLimits, cause: Cause, before: &WireMessage, after: &WireMessage) -> Vec<DiffLine> {
    let lines = limits.diff_lines(&format_message(cause, before), &format_message(cause, after));
    // If the text is unchanged, the change is in a name, a signature or an unknown field, so diff the JSON.
    if lines.is_empty() {
        limits.diff_lines(&before.to_json().to_source(), &after.to_json().to_source())
    } else {
        lines
    }
}

/// Returns the message of `history` at `start`, and those after it up to the first that `other_history` has nearby.
fn list_unmatched_messages<'a>(
    start: Option<PromptPosition>,
    history: &'a PersistentList<Message>,
    other_history: &PersistentList<Message>,
) -> Vec<&'a WireMessage> {
    let Some(PromptPosition::Message(start)) = start else { return Vec::new() };
    let nearby = other_history.iter_from(start.saturating_sub(RESYNC_DISTANCE)).take(2 * RESYNC_DISTANCE);
    let nearby: HashSet<_> = nearby.map(|message| message.wire_message.metadata.canonical_hash).collect();
    let mut wire_messages = history.iter_from(start).map(|message| &*message.wire_message);
    wire_messages
        .next()
        .into_iter()
        .chain(wire_messages.take_while(|wire_message| !nearby.contains(&wire_message.metadata.canonical_hash)))
        .collect()
}

/// Returns a one-line preview for each of the first `limits.max_items` messages.
fn preview_messages(
    limits: DiffLimits,
    kind: DiffLineKind,
    wire_messages: &[&WireMessage],
) -> impl Iterator<Item = DiffLine> {
    let preview_message = move |wire_message: &&WireMessage| {
        let text = format_message(Cause::MessageEdited, wire_message);
        let mut all_words = text.split_whitespace();
        let mut words: Vec<_> = all_words.by_ref().take(limits.max_message_words).collect();
        words.extend(all_words.next().map(|_| "…"));
        limits.build_line(kind, &format!("{}: {}", wire_message.role(), words.join(" ")))
    };
    wire_messages.iter().take(limits.max_items).map(preview_message).chain(describe_omitted(
        limits,
        wire_messages.len(),
        "message",
    ))
}

/// Returns the text to diff for `cause`: the raw JSON for a reserialization, and otherwise the decoded content.
fn format_message(cause: Cause, wire_message: &WireMessage) -> String {
    if cause == Cause::Respelled {
        return wire_message.to_json().to_source().into_owned();
    }
    let mut lines = Vec::new();
    append_part_lines(&read::read_neutral_content(wire_message).parts, &mut lines);
    lines.join("\n")
}

fn append_part_lines(parts: &[ContentPart], lines: &mut Vec<String>) {
    let decode_string = |json: &Json| json.to_text().unwrap_or_default().into_owned();
    for part in parts {
        match part {
            ContentPart::Text(json) | ContentPart::Refusal(json) => lines.push(decode_string(json)),
            ContentPart::Attachment(attachment) => lines.push(format!("[{}]", attachment.media)),
            ContentPart::Reasoning(block) => {
                lines.push(format!("[reasoning] {}", block.text.as_ref().map(decode_string).unwrap_or_default()));
            }
            ContentPart::Call(call) => {
                lines.push(format!("{}({})", decode_string(&call.name), decode_string(&call.arguments)))
            }
            ContentPart::Result(result) => append_part_lines(&result.parts, lines),
            ContentPart::Foreign { json, .. } => lines.push(json.to_source().into_owned()),
        }
    }
}
