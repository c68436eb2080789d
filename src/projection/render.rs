//! Renders each message for the upstream, and caches the result.

use std::sync::Arc;

use super::call_ids::{self, DuplicateIdTracker, IdScope};
use super::context::{RenderContext, RenderedMessage};
use super::item::{Deferral, HistoryItem};
use super::message_keys::{has_key_rules, remove_unsupported_keys};
use super::{history, media, pairing, reasoning, updates};
use crate::dialect::write::MessageWriter;
use crate::dialect::{MessageContent, UnsupportedFeatureError, read};
use crate::json::Json;
use crate::transcript::{
    Dialect, LearnedConstraint, PersistentList, PlannedMessage, PromptPreamble, Requirement, Role, WireMessage,
};

/// Writes `content`, which was read from the dialect `from`, in the upstream's dialect.
fn translate_content(
    from: Dialect,
    mut content: MessageContent,
    context: &RenderContext,
    output: &mut RenderedMessage,
) -> Result<Vec<HistoryItem>, UnsupportedFeatureError> {
    let keeps_parts = output.is_newest_input || content.role == Role::System;
    media::replace_attachments(&mut content.parts, keeps_parts, context, &mut output.omissions)?;
    let writer = MessageWriter { from, to: context.dialect, prefers_blocks: context.rules.cache.breakpoints.is_some() };
    Ok(writer.write_message(&content)?.into_iter().map(|(role, json)| HistoryItem::new(role, json)).collect())
}

/// Renders the leading system text. A translation merges it into one message, since many chat templates accept only
/// one.
pub(super) fn render_system(
    preamble: &PromptPreamble,
    context: &RenderContext,
) -> Result<Arc<RenderedMessage>, UnsupportedFeatureError> {
    preamble.render_cache.get_or_try_insert_with(context.cache_key, || {
        let mut output = RenderedMessage::default();
        let mut items = Vec::new();
        match preamble.system.iter().find(|wire_message| wire_message.dialect != context.dialect) {
            None => {
                (output.preserves_indexes, output.is_system_top_level) =
                    (true, preamble.is_system_top_level && !preamble.system.is_empty());
                for wire_message in &preamble.system {
                    output.start_indexes.push(items.len());
                    items.extend(HistoryItem::from_wire_message(wire_message));
                }
            }
            Some(foreign) => {
                let mut parts = Vec::new();
                for wire_message in &preamble.system {
                    output.start_indexes.push(parts.len());
                    parts.extend(read::read_neutral_content(wire_message).parts);
                }
                items = translate_content(
                    foreign.dialect,
                    MessageContent { role: Role::System, name: None, parts },
                    context,
                    &mut output,
                )?;
                output.is_system_top_level = !context.dialect.spec().has_system_role && !items.is_empty();
            }
        }
        for item in &mut items {
            apply_message_rules(item, context, &mut output);
        }
        let had_own_indexes = output.preserves_indexes;
        history::adapt_items(&mut items, context, &mut output);
        if context.requires(Requirement::SingleSystemMessage) {
            history::join_system_messages(&mut items, context, &mut output);
        }
        if had_own_indexes && !output.preserves_indexes {
            output.start_indexes.fill(0);
        }
        output.is_system_top_level &= !items.is_empty();
        Ok(RenderedMessage { items, ..output })
    })
}

pub(super) fn render_messages(
    planned_messages: &PersistentList<PlannedMessage>,
    context: &RenderContext,
) -> Result<Vec<Arc<RenderedMessage>>, UnsupportedFeatureError> {
    let mut tracker = DuplicateIdTracker::default();
    let mut rendered_messages = Vec::with_capacity(planned_messages.len());
    let may_replace_parts =
        context.is_translated() || !context.rules.wire.unsupported_parts.is_empty() || has_key_rules(context);
    let newest_input =
        if may_replace_parts { media::find_newest_input(planned_messages) } else { planned_messages.len() };
    for (index, planned) in planned_messages.iter().enumerate() {
        let is_newest_input =
            index >= newest_input && matches!(planned.message.wire_message.role(), Role::User | Role::Tool);
        let id_scope = if context.call_ids.unique {
            tracker.next_scope(&planned.message.wire_message)
        } else {
            IdScope::default()
        };
        let key = id_scope.mix_into_key(context.cache_key) ^ u64::from(is_newest_input);
        let rendered = planned
            .render_cache
            .get_or_try_insert_with(key, || render_message(planned, id_scope, is_newest_input, context))?;
        tracker.count_results(rendered.result_count);
        rendered_messages.push(rendered);
    }
    if context.pairs_calls {
        pairing::pair_calls(&mut rendered_messages, context)?;
    }
    Ok(rendered_messages)
}

fn render_message(
    planned: &PlannedMessage,
    id_scope: IdScope,
    is_newest_input: bool,
    context: &RenderContext,
) -> Result<RenderedMessage, UnsupportedFeatureError> {
    let wire_message = reasoning::select_source(planned, context);
    let is_native = wire_message.dialect == context.dialect;
    let mut output = RenderedMessage {
        preserves_indexes: is_native && wire_message.is_identical_to(&planned.message.wire_message),
        is_newest_input,
        ..RenderedMessage::default()
    };
    let mut items = match is_native {
        true => HistoryItem::from_wire_message(wire_message),
        false => {
            translate_content(wire_message.dialect, read::read_neutral_content(wire_message), context, &mut output)?
        }
    };
    // Only messages that refrain translates are adjusted to the dialect's rules. The client is responsible for the
    // rest.
    let is_translated = !is_native || context.is_translated();

    // If it were only renamed to `system`, a late developer message would be ignored or replace the system prompt.
    let is_developer = |item: &HistoryItem| item.json.get_path("role").is_some_and(|role| role.equals_str("developer"));
    let is_misread = wire_message.role() == Role::System
        && context.rules.wire.no_developer_role
        && context.rejects_late_system()
        && items.iter().any(is_developer);

    for item in &mut items {
        apply_message_rules(item, context, &mut output);
    }
    match wire_message.role() {
        Role::Assistant => {
            reasoning::apply_reasoning(planned, wire_message, &mut items, context, &mut output);
            output.call_count = wire_message.metadata.call_id_hashes.len();
            call_ids::replace_ids(&mut items, id_scope, context);
        }
        Role::Tool => output.result_count = call_ids::replace_ids(&mut items, id_scope, context),
        Role::System
            if is_translated || is_misread || context.constraints.contains(&LearnedConstraint::RefusesLateSystem) =>
        {
            output.effort = read_effort(wire_message);
            output.preserves_indexes = false;
            items = items.into_iter().filter_map(|item| updates::render_late_system(item, context)).collect();
        }
        Role::System | Role::User | Role::Other => {}
    }
    history::adapt_items(&mut items, context, &mut output);
    if let Some(update) = &planned.update {
        updates::write_inline(&mut items, update, context);
    }
    if context.dialect.spec().has_tool_role() && (!is_native || context.rules.wire.text_only_tool_results) {
        let moved: Vec<_> =
            items.iter_mut().filter_map(|item| media::extract_result_media(item, context.dialect)).collect();
        output.preserves_indexes &= moved.is_empty();
        items.extend(moved.into_iter().map(|item| item.with_deferral(Deferral::AfterToolResults)));
    }
    if is_translated {
        items = items.into_iter().map(|item| item.into_mergeable(context.dialect)).collect();
        // Claude can return an empty message, but refuses one in the history.
        items.retain(|item| item.role != Role::Assistant || !item.blocks.as_ref().is_some_and(Json::is_null_or_empty));
    }
    output.items = items;
    if let Some(update) = &planned.update {
        updates::add_messages(update, wire_message.role(), context, &mut output)?;
    }
    if context.pairs_calls {
        pairing::index_calls(&mut output, context);
    }
    Ok(output)
}

fn read_effort(wire_message: &WireMessage) -> Option<Json> {
    let path = wire_message.dialect.spec().message_effort_path?;
    wire_message.to_json().get_path(path)
}

/// Applies the profile's rules that hold for every message.
fn apply_message_rules(item: &mut HistoryItem, context: &RenderContext, output: &mut RenderedMessage) {
    let wire = &context.rules.wire;
    if wire.no_developer_role && item.role == Role::System {
        item.edit(|message| {
            if message.get("content").is_some() && message.get("role").is_some_and(|role| role.equals_str("developer"))
            {
                message.set("role", "system");
            }
        });
    }
    // System text applies to every answer, so a refusal of its parts is relayed.
    if !wire.unsupported_parts.is_empty() && item.role != Role::System {
        item.edit(|message| media::replace_blocks(message, output.is_newest_input, context, &mut output.omissions));
    }
    // The keys of an assistant message are filtered later, after its reasoning has been applied.
    if item.role != Role::Assistant && has_key_rules(context) {
        let keeps_input = item.role == Role::System || item.role == Role::User && output.is_newest_input;
        item.edit(|message| remove_unsupported_keys(message, keeps_input, context, &mut output.omissions));
    }
}
