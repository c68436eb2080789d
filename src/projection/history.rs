//! Adapts single messages to an upstream's requirements: tool names, call arguments, empty content and the number
//! of leading system messages.
//!
//! A requirement from a profile changes only what every such upstream refuses. One that was learned from a refusal
//! of this request also changes the forms that some versions accept.

use super::context::{RenderContext, RenderedMessage};
use super::item::HistoryItem;
use super::omission::Omission;
use super::tool_names;
use crate::dialect::edit::{TEXT_TYPES, edit_each, edit_list, edit_member, has_type, object_has_type};
use crate::dialect::write::{self, BLANK_LINE, EMPTY_MESSAGE_TEXT};
use crate::json::{Json, Object};
use crate::transcript::{Repair, Requirement, Role};

/// Applies the requirements that concern one message to its `items`.
pub(super) fn adapt_items(items: &mut Vec<HistoryItem>, context: &RenderContext, output: &mut RenderedMessage) {
    if context.requires(Requirement::PortableToolNames) {
        for item in items.iter_mut() {
            output.record_repair(Repair::ToolRenamed, item.edit(tool_names::shorten_names));
        }
    }
    if context.requires(Requirement::JsonArguments) {
        let is_learned = context.has_learned(Requirement::JsonArguments);
        for item in items.iter_mut().filter(|item| item.role == Role::Assistant) {
            output.record_repair(Repair::ArgumentsWrapped, item.edit(|item| wrap_invalid_arguments(item, is_learned)));
        }
    }
    if context.requires(Requirement::NoEmptyContent) {
        items.retain_mut(|item| {
            let original = item.json.clone();
            let is_kept = remove_empty_content(item, context);
            if !is_kept || item.json != original {
                output.preserves_indexes = false;
                output.omissions.push(Omission::EmptyContent);
            }
            is_kept
        });
    }
}

fn wrap_invalid_arguments(item: &mut Object, is_learned: bool) {
    let wrap_arguments = |function: &mut Object| {
        let Some(arguments) = function.get("arguments").filter(|arguments| arguments.is_string()) else { return };
        let source = arguments.to_text().unwrap_or_default().into_owned();
        let is_accepted = match Json::parse(source.clone()) {
            Ok(value) => value.is_object() || !is_learned,
            Err(_) => source.is_empty() && !is_learned,
        };
        if !is_accepted {
            function.set("arguments", Json::from_value(&write::to_argument_object(arguments).to_source()));
        }
    };
    edit_each(item, "tool_calls", |call| edit_member(call, "function", wrap_arguments));
    if object_has_type(item, &["function_call"]) {
        wrap_arguments(item);
    }
}

fn is_blank_text(text: &Json) -> bool {
    text.is_null() || text.to_text().is_some_and(|text| text.trim().is_empty())
}

pub(super) fn is_blank_block(block: &Json) -> bool {
    has_type(block, &TEXT_TYPES) && block.get_path("text").is_none_or(|text| is_blank_text(&text))
}

/// Removes the empty text blocks and call lists of `item`. Returns false if the whole item must be dropped.
fn remove_empty_content(item: &mut HistoryItem, context: &RenderContext) -> bool {
    let is_learned = context.has_learned(Requirement::NoEmptyContent);
    let is_refused = |block: &Json| {
        is_blank_block(block) && (is_learned || block.get_path("text").is_none_or(|text| text.is_null_or_empty()))
    };
    let remove_blocks =
        |parent: &mut Object| edit_list(parent, "content", |blocks| blocks.retain(|block| !is_refused(block)));
    let has_changed = item.edit(|message| {
        remove_blocks(message);
        edit_each(message, "content", |block| {
            if object_has_type(block, &["tool_result"]) {
                remove_blocks(block);
            }
        });
        message.retain(|key, calls| !(key.equals_str("tool_calls") && calls.is_array() && calls.is_null_or_empty()));
    });
    let message = item.json.to_object();
    let is_empty = message.get("content").is_none_or(|content| content.is_null_or_empty() || is_blank_text(content));
    if !is_empty || !(has_changed || is_learned) || message.get("role").is_none() {
        return true;
    }
    let has_other_content = ["tool_calls", "function_call", "refusal", "audio", "tools", "output_config"]
        .iter()
        .any(|key| message.get_non_empty(key).is_some());
    match item.role {
        // Dropping the message could turn the preceding assistant message into a prefill.
        Role::User | Role::Tool => _ = item.edit(|message| message.set("content", EMPTY_MESSAGE_TEXT)),
        Role::Assistant if has_other_content => _ = item.edit(|message| message.set("content", Json::NULL)),
        Role::Assistant | Role::System => return has_other_content,
        Role::Other => {}
    }
    true
}

/// Joins those of the leading system `items` that hold only text into the first of them.
pub(super) fn join_system_messages(
    items: &mut Vec<HistoryItem>,
    context: &RenderContext,
    output: &mut RenderedMessage,
) {
    let read_texts = |item: &HistoryItem| -> Option<Vec<Json>> {
        let blocks = item.json.get_path("tools").is_none().then(|| item.to_content_blocks(context.dialect))?;
        blocks.iter().map(|block| block.get_path("text").filter(Json::is_string)).collect()
    };
    let texts: Vec<_> = items.iter().filter_map(read_texts).collect();
    if texts.len() < 2 {
        return;
    }
    let mut joined_text = Some(Json::join_strings(texts.iter().flatten(), BLANK_LINE));
    items.retain_mut(|item| {
        read_texts(item).is_none()
            || joined_text.take().map(|text| item.edit(|message| message.set("content", text))).is_some()
    });
    output.preserves_indexes = false;
    output.repairs.push(Repair::SystemJoined);
}
