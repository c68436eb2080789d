//! Gives every tool call a result and every result a call, for [`Requirement::PairedCalls`].
//!
//! A call is decided by the messages up to the next assistant message, so appending to the history after a reply
//! leaves the earlier projection unchanged. The exception is a dialect in which a result may come at any later
//! position: there, a result that arrives late replaces its placeholder.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::context::{CallIndex, CallKind, IndexedCall, RenderContext, RenderedMessage};
use super::history::is_blank_block;
use super::item::{Deferral, HistoryItem};
use super::media::get_media_type;
use crate::dialect::edit::{TEXT_TYPES, edit_list, get_content_key, has_type, object_has_type};
use crate::dialect::write::{self, BLANK_LINE, MessageWriter};
use crate::dialect::{ContentPart, MessageContent, ToolResult, ToolResultForm, UnsupportedFeatureError};
use crate::json::{Json, Object};
use crate::transcript::{Repair, Requirement, Role};

const TEXT_RESULT_TYPES: [&str; 3] = ["tool_result", "function_call_output", "custom_tool_call_output"];
const MISSING_RESULT_TEXT: &str = "[no result: the call was interrupted, or its result was removed]";
const ORPHAN_RESULT_HEADER: &str = "[Returned by an earlier tool call, not sent by the user:]";

#[derive(Default)]
struct MessageEdit<'a> {
    /// The indexes in `result_hashes` of the results that have no call.
    orphan_indexes: Vec<usize>,
    /// The calls whose placeholder results follow this message.
    unanswered_calls: Vec<&'a IndexedCall>,
    /// The message's other content must move after a later result.
    defers_other_content: bool,
}

/// Indexes the calls and results of `output`, and moves results ahead of the other blocks of their message.
pub(super) fn index_calls(output: &mut RenderedMessage, context: &RenderContext) {
    let mut index = CallIndex::default();
    let has_result_blocks = context.dialect.spec().tool_result_form == ToolResultForm::ContentBlock;
    let mut is_reordered = false;
    for item in &mut output.items {
        if item.role == Role::Tool && has_result_blocks {
            is_reordered |= edit_blocks(item, context, |blocks| {
                blocks.sort_by_cached_key(|block| !is_result_block(block));
                index.has_other_content |= blocks.last().is_some_and(|block| !is_result_block(block));
            });
        }
        index.has_other_content |= item.role != Role::Tool && item.deferral.is_none();
        let mut object = item.json.to_object();
        index.has_item_reference |= item.role == Role::Other
            && object.get("id").is_some()
            && (object.get_non_empty("type").is_none() || object_has_type(&object, &["item_reference"]));
        context.dialect.format().visit_call_ids(&mut object, &mut |holder, key| {
            let Some(id) = holder.get(key) else { return };
            let Some(id_hash) = id.to_text_bytes().map(|text| xxh3_64(&text)) else { return };
            match item.role {
                Role::Assistant => {
                    index.calls.push(IndexedCall { id: id.clone(), id_hash, kind: classify_call(holder) })
                }
                Role::Tool => {
                    index.result_hashes.push(id_hash);
                    index.has_built_in_result |=
                        holder.get("role").is_none() && !object_has_type(holder, &TEXT_RESULT_TYPES);
                }
                Role::System | Role::User | Role::Other => {}
            }
        });
    }
    output.preserves_indexes &= !is_reordered;
    output.record_repair(Repair::CallsPaired, is_reordered);
    output.call_index = index;
}

fn classify_call(call: &Object) -> CallKind {
    match call.get_text("type").as_deref() {
        None | Some("function" | "custom" | "function_call" | "tool_use") => CallKind::Function,
        Some("custom_tool_call") => CallKind::FreeForm,
        Some(_) => CallKind::BuiltIn,
    }
}

fn is_result_block(block: &Json) -> bool {
    has_type(block, &["tool_result"])
}

/// Applies `change` to the content blocks of `item`. Returns whether they changed.
fn edit_blocks(item: &mut HistoryItem, context: &RenderContext, change: impl FnOnce(&mut Vec<Json>)) -> bool {
    let has_changed = item.edit(|message| edit_list(message, "content", change));
    if has_changed && item.blocks.is_some() {
        item.blocks = Some(item.to_block_array(context.dialect));
    }
    has_changed
}

/// Replaces each of `messages` that has a pairing error with a corrected copy.
pub(super) fn pair_calls(
    messages: &mut [Arc<RenderedMessage>],
    context: &RenderContext,
) -> Result<(), UnsupportedFeatureError> {
    if messages.iter().any(|message| message.call_index.has_item_reference) {
        return Ok(());
    }
    let edits = plan_edits(messages, context).into_iter();
    let edited = edits.map(|(index, edit)| Ok((index, apply_edit(&messages[index], &edit, context)?)));
    for (index, message) in edited.collect::<Result<Vec<_>, UnsupportedFeatureError>>()? {
        messages[index] = Arc::new(message);
    }
    Ok(())
}

fn plan_edits<'a>(messages: &'a [Arc<RenderedMessage>], context: &RenderContext) -> BTreeMap<usize, MessageEdit<'a>> {
    let spec = context.dialect.spec();
    let allows_late_results =
        spec.tool_result_form == ToolResultForm::Item && !context.has_learned(Requirement::PairedCalls);
    let mut edits = BTreeMap::<usize, MessageEdit>::new();
    // Each call, with the index of its message and the index of its result's message.
    let mut calls: Vec<(&IndexedCall, usize, Option<usize>)> = Vec::new();
    let mut pending_calls = HashMap::<u64, Vec<usize>>::new();
    let (mut interrupting_indexes, mut follows_assistant) = (Vec::new(), false);
    for (index, message) in messages.iter().enumerate().filter(|(_, message)| !message.items.is_empty()) {
        let is_assistant = message.items.iter().any(|item| item.role == Role::Assistant);
        // Where roles alternate, consecutive assistant messages form one turn.
        if is_assistant && !allows_late_results && !(follows_assistant && spec.requires_alternating_roles) {
            pending_calls.clear();
            interrupting_indexes.clear();
        }
        follows_assistant = is_assistant;
        for call in &message.call_index.calls {
            pending_calls.entry(call.id_hash).or_default().push(calls.len());
            calls.push((call, index, None));
        }
        for (result_index, id_hash) in message.call_index.result_hashes.iter().enumerate() {
            let Some(call_index) = pending_calls.get_mut(id_hash).and_then(Vec::pop) else {
                if !message.call_index.has_built_in_result {
                    edits.entry(index).or_default().orphan_indexes.push(result_index);
                }
                continue;
            };
            calls[call_index].2 = Some(index);
            for interrupting_index in interrupting_indexes.drain(..) {
                edits.entry(interrupting_index).or_default().defers_other_content = true;
            }
        }
        if message.call_index.has_other_content && !is_assistant && !allows_late_results {
            interrupting_indexes.push(index);
        }
    }
    for step in calls.chunk_by(|first, second| first.1 == second.1) {
        let mut anchor_index = step[0].1;
        for &(call, _, result_index) in step {
            match result_index {
                // Chat templates that render no ids pair tool messages with calls by their order.
                Some(result_index) if spec.has_tool_role() => anchor_index = result_index,
                None if call.kind != CallKind::BuiltIn => {
                    edits.entry(anchor_index).or_default().unanswered_calls.push(call);
                }
                _ => {}
            }
        }
    }
    if spec.requires_alternating_roles {
        move_placeholders_to_turn_end(messages, &mut edits);
    }
    edits
}

/// Moves each placeholder past the assistant messages that continue the turn of its call.
fn move_placeholders_to_turn_end(messages: &[Arc<RenderedMessage>], edits: &mut BTreeMap<usize, MessageEdit>) {
    let mut turn_end = 0;
    for index in Vec::from_iter(edits.keys().copied()) {
        let calls = std::mem::take(&mut edits.entry(index).or_default().unanswered_calls);
        if calls.is_empty() {
            continue;
        }
        turn_end = turn_end.max(index);
        let continues_turn = |next: &Arc<RenderedMessage>| next.items.iter().all(|item| item.role == Role::Assistant);
        while messages.get(turn_end + 1).is_some_and(continues_turn) {
            turn_end += 1;
        }
        edits.entry(turn_end).or_default().unanswered_calls.extend(calls);
    }
}

fn apply_edit(
    message: &RenderedMessage,
    edit: &MessageEdit,
    context: &RenderContext,
) -> Result<RenderedMessage, UnsupportedFeatureError> {
    let mut output = RenderedMessage { items: Vec::new(), ..message.clone() };
    let mut result_count = 0;
    let mut is_next_result_orphan = || {
        result_count += 1;
        edit.orphan_indexes.binary_search(&(result_count - 1)).is_ok()
    };
    for mut item in message.items.iter().cloned() {
        let mut moved_blocks = Vec::new();
        if item.role != Role::Tool {
            if edit.defers_other_content {
                item.deferral.get_or_insert(Deferral::AfterToolResults);
            }
            output.items.push(item);
        } else if context.dialect.spec().tool_result_form == ToolResultForm::ContentBlock {
            edit_blocks(&mut item, context, |blocks| {
                for block in std::mem::take(blocks) {
                    match is_result_block(&block) {
                        true if is_next_result_orphan() => moved_blocks.extend(convert_result(&block, context)),
                        false if edit.defers_other_content || !moved_blocks.is_empty() => moved_blocks.push(block),
                        _ => blocks.push(block),
                    }
                }
            });
            output.items.extend(Some(item).filter(|item| !item.to_block_array(context.dialect).is_null_or_empty()));
        } else if is_next_result_orphan() {
            moved_blocks = convert_result(&item.json, context);
        } else {
            output.items.push(item);
        }
        if !moved_blocks.is_empty() {
            output.preserves_indexes = false;
            output.items.push(build_user_message(moved_blocks, context).with_deferral(Deferral::AfterToolResults));
        }
    }
    for call in &edit.unanswered_calls {
        output.items.extend(build_placeholder_result(call, context)?);
    }
    let placeholder_count = edit.unanswered_calls.len();
    output.call_count = output.call_count.saturating_sub(placeholder_count);
    output.result_count = (output.result_count + placeholder_count).saturating_sub(edit.orphan_indexes.len());
    output.repairs.push(Repair::CallsPaired);
    Ok(output)
}

/// Converts `result` to content blocks that are valid in a user message.
fn convert_result(result: &Json, context: &RenderContext) -> Vec<Json> {
    let build_text = |text: Json| write::build_text_block(context.dialect, Role::User, text);
    let result = result.to_object();
    let content = result.get(get_content_key(&result)).cloned().unwrap_or(Json::NULL);
    let parts = if content.is_array() { content.to_elements() } else { vec![content] };
    let blocks = parts.into_iter().filter(|part| !part.is_null()).map(|part| match part {
        _ if part.is_string() => build_text(part),
        _ if has_type(&part, &TEXT_TYPES) || get_media_type(&part).is_some() => part,
        _ => build_text(Json::from_value(&part.to_source())),
    });
    let is_error = result.get("is_error").and_then(Json::deserialize_as) == Some(true);
    let headers = [ORPHAN_RESULT_HEADER].into_iter().chain(is_error.then_some(write::TOOL_FAILURE_TEXT));
    headers.map(|text| build_text(text.into())).chain(blocks.filter(|block| !is_blank_block(block))).collect()
}

fn build_user_message(blocks: Vec<Json>, context: &RenderContext) -> HistoryItem {
    let texts: Option<Vec<_>> = blocks.iter().map(|block| block.get_path("text")).collect();
    let content = match texts.filter(|_| context.rules.cache.breakpoints.is_none()) {
        Some(texts) => Json::join_strings(&texts, BLANK_LINE),
        None => Json::from_elements(blocks),
    };
    HistoryItem::new_message(context.dialect, Role::User, content)
}

fn build_placeholder_result(
    call: &IndexedCall,
    context: &RenderContext,
) -> Result<Vec<HistoryItem>, UnsupportedFeatureError> {
    let dialect = context.dialect;
    let parts = vec![ContentPart::Text(MISSING_RESULT_TEXT.into())];
    let result = ContentPart::Result(ToolResult { call_id: call.id.clone(), parts, is_error: false });
    let writer =
        MessageWriter { from: dialect, to: dialect, prefers_blocks: context.rules.cache.breakpoints.is_some() };
    let written = writer.write_message(&MessageContent { role: Role::Tool, name: None, parts: vec![result] })?;
    let to_item = |(role, json): (Role, Json)| {
        let mut item = HistoryItem::new(role, json);
        if call.kind == CallKind::FreeForm {
            item.edit(|result| result.set("type", "custom_tool_call_output"));
        }
        item.into_mergeable(dialect)
    };
    Ok(written.into_iter().map(to_item).collect())
}
