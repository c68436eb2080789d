//! Compares the top-level request fields that can reach the prompt, such as `documents`.
//!
//! Reasoning and summaries can quote these fields, just as they can quote messages.

use serde_json::Value;

use crate::json::Json;
use crate::transcript::{ClientRequest, RequestField, RequestFieldValue, redaction};

/// Fields that add no text to the prompt. Every other field, known or not, is assumed to add some.
const NON_PROMPT_FIELDS: &[&str] = &[
    // Transport, routing and billing.
    "background",
    "betas",
    "cache_control",
    "cache_prompt",
    "cache_salt",
    "client_metadata",
    "id_slot",
    "include",
    "inference_geo",
    "keep_alive",
    "litellm_session_id",
    "litellm_trace_id",
    "metadata",
    "model",
    "models",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "speed",
    "store",
    "stream",
    "stream_options",
    "usage",
    "user",
    "user_id",
    // Sampling and output limits.
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "max_tool_calls",
    "min_p",
    "n",
    "prediction",
    "presence_penalty",
    "repeat_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_sequences",
    "temperature",
    "top_k",
    "top_logprobs",
    "top_p",
    // Settings that select a behavior and contain no free text.
    "context_management",
    "enable_thinking",
    "function_call",
    "include_reasoning",
    "parallel_tool_calls",
    "reasoning",
    "reasoning_effort",
    "thinking",
    "thinking_budget",
    "tool_choice",
    "truncation",
    "verbosity",
    // The history that this id refers to is compared message by message.
    "previous_response_id",
];

/// Fields that hold text for the prompt. A member that only resembles a credential, such as `answer_key` or a signed
/// URL, can be quoted too, so these are compared without redaction.
const DOCUMENT_FIELDS: [&str; 3] = ["chat_template_kwargs", "documents", "prompt"];

/// Objects of settings in which only the member `format`, an output schema, reaches the prompt.
pub const OUTPUT_SETTINGS_FIELDS: [&str; 2] = ["text", "output_config"];

/// Whether every prompt field of `earlier` has the same value in `current`. Added fields are allowed,
/// because text that was generated earlier cannot quote them.
pub fn retains_prompt_fields(earlier: &ClientRequest, current: &ClientRequest) -> bool {
    earlier.fields.iter().all(|earlier_field| {
        if current.fields.contains(earlier_field) {
            return true;
        }
        let Some(earlier_value) = get_prompt_value(earlier_field) else { return true };
        let current_field = current.fields.iter().rfind(|field| field.key == earlier_field.key);
        current_field.and_then(get_prompt_value).is_some_and(|value| is_same_value(&earlier_value, &value))
    })
}

/// Returns the part of `field` that can reach the prompt. Credentials are redacted, so that a field
/// loaded from the store equals the same field in a new request.
fn get_prompt_value(field: &RequestField) -> Option<Json> {
    let is_one_of = |keys: &[&str]| keys.iter().any(|key| field.key.equals_str(key));
    if is_one_of(NON_PROMPT_FIELDS) {
        return None;
    }
    let field_value =
        if is_one_of(&DOCUMENT_FIELDS) { field.value.clone() } else { redaction::redact_field(field).value };
    let RequestFieldValue::Json(value) = field_value else { return None };
    let value = if is_one_of(&OUTPUT_SETTINGS_FIELDS) { value.get_path("format")? } else { value };
    (!value.is_null_or_empty()).then_some(value)
}

/// Compares two JSON values, ignoring key order and whitespace.
fn is_same_value(left: &Json, right: &Json) -> bool {
    left == right || left.deserialize_as::<Value>().is_some_and(|left| Some(left) == right.deserialize_as())
}
