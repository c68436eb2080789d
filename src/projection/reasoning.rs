//! Restores, strips or adapts the reasoning of assistant messages.

use super::context::{RenderContext, RenderedMessage};
use super::item::HistoryItem;
use super::message_keys::{has_key_rules, remove_unsupported_keys};
use crate::dialect::edit::{THINKING_TYPES, edit_list, edit_object, has_type};
use crate::dialect::read::CHAT_REASONING_KEYS;
use crate::dialect::write::BLANK_LINE;
use crate::dialect::{ContentPart, read};
use crate::json::{Json, Object};
use crate::profile::{ReasoningPolicy, ReasoningRequirement, ReasoningRules};
use crate::transcript::{PlannedMessage, ReasoningSource, Repair, Role, WireMessage};

/// The keys of a Chat message that hold plain-text reasoning. The first is the most common.
const TEXT_KEYS: [&str; 2] = [CHAT_REASONING_KEYS[0], CHAT_REASONING_KEYS[1]];
/// The key of a Chat message or call that holds a thought signature.
const SIGNATURE_KEY: &str = "extra_content";

/// Selects the wire message to send. In a dialect with signed reasoning, a restored reply is sent in full, since
/// its block order, ids and signatures are all validated.
pub(super) fn select_source<'a>(planned: &'a PlannedMessage, context: &RenderContext) -> &'a WireMessage {
    match &planned.reasoning {
        ReasoningSource::Restored(reply)
            if !context.dialect.spec().has_plain_reasoning && reply.message.wire_message.dialect == context.dialect =>
        {
            &reply.message.wire_message
        }
        _ => &planned.message.wire_message,
    }
}

/// Applies the planned reasoning decision to `items`, which were rendered from `wire_message`.
pub(super) fn apply_reasoning(
    planned: &PlannedMessage,
    wire_message: &WireMessage,
    items: &mut Vec<HistoryItem>,
    context: &RenderContext,
    output: &mut RenderedMessage,
) {
    let is_withheld = matches!(planned.reasoning, ReasoningSource::Withheld);
    let is_native = wire_message.dialect == context.dialect;
    let stripped = if context.dialect.spec().has_plain_reasoning {
        apply_plain_reasoning(planned, is_native, items, context, output)
    } else if is_native && is_withheld {
        items.retain_mut(|item| context.dialect.format().strip_reasoning(&mut item.json));
        true
    } else {
        !is_native
    };
    let is_lost = stripped && wire_message.metadata.reasoning.is_some();
    output.preserves_indexes &= !is_lost;
    output.record_repair(Repair::ReasoningStripped, is_lost);
}

/// Applies the profile's policy for plain reasoning. Returns whether the message's reasoning was removed without
/// being replaced by the reply's.
fn apply_plain_reasoning(
    planned: &PlannedMessage,
    is_native: bool,
    items: &mut [HistoryItem],
    context: &RenderContext,
    output: &mut RenderedMessage,
) -> bool {
    let rules = &context.rules.reasoning;
    let allows_translation = rules.chat == ReasoningPolicy::Restore;
    let reply = match &planned.reasoning {
        ReasoningSource::Restored(reply) if rules.chat != ReasoningPolicy::Strip => Some(&*reply.message.wire_message),
        _ => None,
    };
    let reply = reply.filter(|reply| reply.dialect.spec().has_plain_reasoning || allows_translation);
    let should_strip = rules.chat == ReasoningPolicy::Strip
        || matches!(planned.reasoning, ReasoningSource::Withheld)
        || (!is_native && !allows_translation);
    for item in items.iter_mut().filter(|item| item.role == Role::Assistant) {
        if should_strip {
            context.dialect.format().strip_reasoning(&mut item.json);
        }
        item.edit(|message| {
            if let Some(reply) = reply {
                copy_reasoning(message, reply);
            }
            if rules.chat != ReasoningPolicy::Strip {
                apply_field_rules(message, rules);
            }
        });
        if has_key_rules(context) {
            item.edit(|message| remove_unsupported_keys(message, false, context, &mut output.omissions));
        }
    }
    should_strip && reply.is_none()
}

/// Copies the reasoning of `reply` to `message`, which is the client's copy of that reply.
fn copy_reasoning(message: &mut Object, reply: &WireMessage) {
    if !reply.dialect.spec().has_plain_reasoning {
        let parts = read::read_neutral_content(reply).parts;
        let texts = parts.iter().filter_map(|part| match part {
            ContentPart::Reasoning(reasoning) => reasoning.text.as_ref(),
            _ => None,
        });
        let text = Json::join_strings(texts, BLANK_LINE);
        if !text.is_null_or_empty() {
            message.remove(TEXT_KEYS[1]);
            message.set(TEXT_KEYS[0], text);
        }
        return;
    }
    let reply = reply.to_json().to_object();
    let has_text = TEXT_KEYS.iter().any(|key| reply.get_non_empty(key).is_some());
    for key in CHAT_REASONING_KEYS.into_iter().chain([SIGNATURE_KEY]) {
        match reply.get_non_empty(key) {
            Some(value) => message.set(key, value),
            // The client stored the same text under the other key.
            None if has_text && TEXT_KEYS.contains(&key) => drop(message.remove(key)),
            None => {}
        }
    }
    if let Some(content) = reply
        .get("content")
        .filter(|content| content.to_elements().iter().any(|block| has_type(block, &THINKING_TYPES)))
    {
        message.set("content", content);
    }
    let issued = reply.get("tool_calls").map(Json::to_elements).unwrap_or_default();
    edit_list(message, "tool_calls", |calls| {
        for (call, issued) in calls.iter_mut().zip(&issued) {
            if let Some(signature) = issued.to_object().get_non_empty(SIGNATURE_KEY) {
                edit_object(call, |call| call.set(SIGNATURE_KEY, signature));
            }
        }
    });
}

/// Moves plain-text reasoning to the key that the upstream reads, and adds any filler that it requires.
fn apply_field_rules(message: &mut Object, rules: &ReasoningRules) {
    if let Some(field) = &rules.field {
        for key in TEXT_KEYS.into_iter().filter(|key| key != field) {
            if message.get_non_empty(field).is_none() && message.get_non_empty(key).is_some() {
                message.remove(field);
                message.rename(key, field);
            }
            message.remove(key);
        }
    }
    let field = rules.field.as_deref().unwrap_or(TEXT_KEYS[0]);
    let required = match rules.required {
        ReasoningRequirement::Never => false,
        ReasoningRequirement::ToolCalls => message.get_non_empty("tool_calls").is_some(),
        ReasoningRequirement::Always => true,
    };
    if required && message.get_non_empty(field).is_none() {
        // The upstream ignores reasoning under any other key.
        let other_text = TEXT_KEYS.iter().find_map(|key| message.get_non_empty(key)).cloned();
        message.set(field, other_text.unwrap_or_else(|| rules.filler.as_str().into()));
    }
    if let Some(filler) = &rules.signature_filler {
        edit_list(message, "tool_calls", |calls| {
            if let Some(first) =
                calls.first_mut().filter(|call| call.to_object().get_non_empty(SIGNATURE_KEY).is_none())
            {
                let signature = Object::new().with("google", Object::new().with("thought_signature", filler.as_str()));
                edit_object(first, |call| call.set(SIGNATURE_KEY, signature));
            }
        });
    }
}
