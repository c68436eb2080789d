//! Builds the request that asks the upstream's model for a summary.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::schedule::CompactionParams;
use crate::dialect::read;
use crate::dialect::write::{OUTPUT_LIMIT_FIELDS, ToolChoice};
use crate::ingest::{self, AlignedRequest};
use crate::json::Json;
use crate::planner::prompt_fields::OUTPUT_SETTINGS_FIELDS;
use crate::transcript::{
    ClientRequest, Dialect, Event, IdGenerator, Issuer, Lineage, Message, PromptPosition, Relation, RequestField,
    RequestFieldValue, Role,
};

const SUMMARY_INSTRUCTION: &str = "Stop working for a moment. The conversation above is about to be replaced by a summary \
    that you write now, and you will have to go on from that summary alone. Set down the user's requests and \
    constraints in their own words, the decisions made, what has been done and found, exact names, paths, ids and \
    values that will be needed again, and what remains to do. Call no tool. Reply with the summary only.";

/// The client's fields that would constrain or truncate a summary. They are omitted.
const OMITTED_FIELDS: [&str; 8] =
    ["n", "stop", "stop_sequences", "response_format", "logprobs", "top_logprobs", "prediction", "grammar"];
/// An output limit is raised to the budget divided by this, clamped to `SUMMARY_TOKENS_RANGE`.
const SUMMARY_BUDGET_DIVISOR: u64 = 8;
const SUMMARY_TOKENS_RANGE: RangeInclusive<u64> = 256..=8192;

/// Builds the request for a summary of the messages before `end_index`.
///
/// The tools stay in the request, because they are part of the cached prefix. Set `forbid_tools` to retry
/// after the model called one instead of writing the summary.
pub fn build_summary_request<'a>(
    aligned: &AlignedRequest<'a>,
    end_index: usize,
    params: CompactionParams,
    forbid_tools: bool,
    generate_id: IdGenerator,
) -> AlignedRequest<'a> {
    let request = &aligned.request;
    // Some upstreams require an assistant message after a system message, so trailing ones are left out.
    let last_index = (0..end_index).rfind(|&index| request.messages[index].wire_message.role() != Role::System);
    let end_index = last_index.map_or(0, |index| index + 1);

    let instruction = build_user_message(request.dialect, SUMMARY_INSTRUCTION, generate_id);
    let mut prefix_hashes = aligned.prefix_hashes[..=end_index].to_vec();
    let prefix_hash = prefix_hashes[end_index].chain_with(instruction.wire_message.metadata.canonical_hash);
    prefix_hashes.push(prefix_hash);
    AlignedRequest {
        request: ClientRequest {
            fields: build_summary_fields(request, params, forbid_tools),
            messages: request.messages.with_tail(end_index, [instruction.clone()]),
            prefix_hash,
            breakpoints: Vec::new(),
            ..request.clone()
        },
        pending_events: vec![Event::Message(instruction)],
        parent: aligned.parent.clone(),
        lineage: Lineage { issuer: Issuer::Summary, relation: Relation::Aside, ..aligned.lineage },
        config: aligned.config,
        prefix_hashes,
        first_new_index: aligned.first_new_index.filter(|&index| index <= end_index),
        stored_message_count: aligned.stored_message_count.min(end_index),
        preamble_diff: aligned.preamble_diff.clone(),
        changes: aligned
            .changes
            .iter()
            .copied()
            .filter(|change| change.position < PromptPosition::Message(end_index))
            .collect(),
        history_differences: aligned.history_differences.clone(),
        first_turn_id: None,
    }
}

pub(super) fn build_user_message(dialect: Dialect, text: &str, generate_id: IdGenerator) -> Arc<Message> {
    ingest::build_message(Arc::new(read::build_text_message(dialect, Role::User, text)), None, generate_id)
}

/// Returns the client's top-level fields, adjusted so that the model can write a complete summary.
fn build_summary_fields(request: &ClientRequest, params: CompactionParams, forbid_tools: bool) -> Arc<[RequestField]> {
    let min_output_tokens = (params.budget_tokens / SUMMARY_BUDGET_DIVISOR)
        .clamp(*SUMMARY_TOKENS_RANGE.start(), *SUMMARY_TOKENS_RANGE.end());
    let mut fields: Vec<_> = request.fields.iter().filter_map(|field| adjust_field(field, min_output_tokens)).collect();
    if forbid_tools && !request.preamble.tools.is_empty() {
        fields.retain(|field| !field.key.equals_str("tool_choice"));
        let tool_choice = request.dialect.format().write_tool_choice(&ToolChoice::None);
        fields.push(RequestField { key: Json::from("tool_choice"), value: RequestFieldValue::Json(tool_choice) });
    }
    fields.into()
}

/// Returns `field` as the summary request sends it, or `None` if it is omitted.
fn adjust_field(field: &RequestField, min_output_tokens: u64) -> Option<RequestField> {
    let RequestFieldValue::Json(value) = &field.value else { return Some(field.clone()) };
    let is_one_of = |keys: &[&str]| keys.iter().any(|key| field.key.equals_str(key));
    if is_one_of(&OMITTED_FIELDS) || (field.key.equals_str("tool_choice") && !is_automatic_tool_choice(value)) {
        return None;
    }
    let value = if is_one_of(&OUTPUT_LIMIT_FIELDS) {
        Json::from_value(&value.deserialize_as::<u64>().unwrap_or(0).max(min_output_tokens))
    } else if is_one_of(&OUTPUT_SETTINGS_FIELDS) && value.is_object() {
        let mut settings = value.to_object();
        settings.remove("format");
        settings.into()
    } else {
        value.clone()
    };
    Some(RequestField { key: field.key.clone(), value: RequestFieldValue::Json(value) })
}

fn is_automatic_tool_choice(tool_choice: &Json) -> bool {
    tool_choice.equals_str("auto") || tool_choice.get_path("type").is_some_and(|kind| kind.equals_str("auto"))
}
