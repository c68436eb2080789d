//! Removes the message keys that an upstream refuses.

use super::context::RenderContext;
use super::omission::Omission;
use crate::json::Object;

/// The keys of a Chat message that every provider accepts.
const STANDARD_KEYS: [&str; 8] =
    ["role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", "audio"];

/// The keys in which some APIs put a message's attachments or tools, as Ollama does with `images`.
const INPUT_KEYS: [&str; 12] = [
    "attachments",
    "audio",
    "audios",
    "documents",
    "experimental_attachments",
    "file",
    "files",
    "image",
    "images",
    "tools",
    "video",
    "videos",
];

pub(super) fn has_key_rules(context: &RenderContext) -> bool {
    let wire = &context.rules.wire;
    context.dialect.spec().uses_profile_key_rules
        && (wire.standard_message_keys_only || !wire.strip_message_keys.is_empty())
}

/// Removes the keys of `message` that the upstream refuses, and appends them to `omissions`. With
/// `keeps_input`, the answer depends on the message, so its attachments stay and the upstream's refusal is relayed.
pub(super) fn remove_unsupported_keys(
    message: &mut Object,
    keeps_input: bool,
    context: &RenderContext,
    omissions: &mut Vec<Omission>,
) {
    let wire = &context.rules.wire;
    let accepted_keys = || STANDARD_KEYS.into_iter().chain(context.rules.reasoning.field.as_deref());
    message.retain(|key, value| {
        if keeps_input && !value.is_null_or_empty() && INPUT_KEYS.iter().any(|input_key| key.equals_str(input_key)) {
            return true;
        }
        let is_accepted = !wire.strip_message_keys.iter().any(|refused| key.equals_str(refused))
            && (!wire.standard_message_keys_only || accepted_keys().any(|accepted_key| key.equals_str(accepted_key)));
        if !is_accepted {
            omissions.push(Omission::for_message_key(&key.to_text().unwrap_or_default()));
        }
        is_accepted
    });
}
