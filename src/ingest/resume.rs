//! Expands a request that sends only its new messages, and names the earlier history by id.
//!
//! A client can do so with the `x-refrain-continue` header, or with `previous_response_id`.

use std::collections::HashSet;
use std::sync::Arc;

use super::query::ParentMatch;
use crate::dialect::read::ParsedRequest;
use crate::json::Json;
use crate::transcript::{
    Branch, CacheBreakpoint, Digest, MIN_DISTINCTIVE_BYTES, PromptPosition, RequestField, RequestFieldValue,
    Transcript, WireMessage, redaction,
};

const PREVIOUS_RESPONSE_FIELD: &str = "previous_response_id";

/// Expands a request with `x-refrain-continue`. The system text and the tools are those of `branch`,
/// unless the request has its own.
pub fn expand_continued_request(
    transcript: &Transcript,
    branch: &Branch,
    request: &ParsedRequest,
) -> (ParsedRequest, ParentMatch) {
    let stored_preamble = &branch.turn.request.preamble;
    let mut expanded = prepend_history(branch, &[], request);
    if request.system.is_empty() {
        expanded.system = stored_preamble.system.clone();
        expanded.is_system_top_level = stored_preamble.is_system_top_level;
    }
    if !has_tools_field(request) && !stored_preamble.tools.is_empty() {
        expanded.tools = stored_preamble.tools.clone();
        let tools_field = RequestField { key: Json::from("tools"), value: RequestFieldValue::Tools };
        expanded.fields = request.fields.iter().cloned().chain([tools_field]).collect();
    }
    (expanded, build_parent_match(transcript, branch))
}

/// Expands a request with `previous_response_id`. As in the Responses API, the earlier items carry over,
/// but `instructions` and tools do not.
///
/// Returns `None` if only the upstream has the whole history: `branch` itself refers to upstream state,
/// it has an item whose credential was not stored, or the upstream may have finished its last reply
/// after the client disconnected.
pub fn expand_chained_request(
    transcript: &Transcript,
    branch: &Branch,
    request: &ParsedRequest,
) -> Option<(ParsedRequest, ParentMatch)> {
    let turn = &branch.turn;
    let may_have_finished_upstream =
        turn.target.dialect.spec().stores_responses && !transcript.has_complete_reply(turn);
    if may_have_finished_upstream || turn.request.references_upstream_state() || has_redacted_item(branch) {
        return None;
    }
    // System messages at the start of the request's `input` belong after the stored history.
    let (instructions, new_system_messages) = request.system.split_at(usize::from(request.is_system_top_level));
    let stored_preamble = &turn.request.preamble;
    let stored_system_messages = &stored_preamble.system[usize::from(stored_preamble.is_system_top_level)..];

    let mut expanded = prepend_history(branch, new_system_messages, request);
    expanded.system = [instructions, stored_system_messages].concat();
    expanded.fields =
        request.fields.iter().filter(|field| !field.key.equals_str(PREVIOUS_RESPONSE_FIELD)).cloned().collect();
    Some((expanded, build_parent_match(transcript, branch)))
}

/// Returns the request's `previous_response_id`, unless it is missing or empty.
pub fn get_previous_response_id(request: &ParsedRequest) -> Option<String> {
    let response_id = request.get_field(PREVIOUS_RESPONSE_FIELD)?.to_text()?;
    (!response_id.is_empty()).then(|| response_id.into_owned())
}

/// Whether `request` already contains its history, as when a client sets `x-refrain-continue` on every
/// request. It then starts with all of `branch`, or has one of its replies after the first message.
pub fn has_own_history(branch: &Branch, request: &ParsedRequest) -> bool {
    let stored_messages = branch.messages.iter().map(|message| &message.wire_message);
    let is_same = |(stored, sent): (&Arc<WireMessage>, &Arc<WireMessage>)| match stored.metadata.response_fingerprint {
        Some(fingerprint) => Some(fingerprint) == sent.metadata.response_fingerprint,
        None => stored.is_equivalent_to(sent),
    };
    if request.messages.len() >= branch.messages.len() && stored_messages.clone().zip(&request.messages).all(is_same) {
        return true;
    }
    let sent_replies: HashSet<_> = request.messages.iter().skip(1).filter_map(get_distinctive_fingerprint).collect();
    stored_messages.filter_map(get_distinctive_fingerprint).any(|fingerprint| sent_replies.contains(&fingerprint))
}

/// Returns the fingerprint of an assistant message that has tool calls or enough text to be unique.
fn get_distinctive_fingerprint(message: &Arc<WireMessage>) -> Option<Digest> {
    let metadata = &message.metadata;
    let is_distinctive = !metadata.call_id_hashes.is_empty() || metadata.prompt_bytes >= MIN_DISTINCTIVE_BYTES;
    is_distinctive.then_some(metadata.response_fingerprint?.digest)
}

/// If `request` sends the last tool results of `branch` again, the client never received the reply to
/// them. Returns the branch without those results and that reply.
///
/// Only tool results are treated in this way, because a user may send the same text twice on purpose.
pub fn rewind_resent_results(branch: &Branch, request: &ParsedRequest) -> Option<Branch> {
    let history = &branch.turn.request.messages;
    let results_start = history.len().checked_sub(request.messages.len())?;
    let answered_calls = &history.get(results_start.checked_sub(1)?)?.wire_message.metadata.call_id_hashes;
    let newest_calls = &branch.messages.last()?.wire_message.metadata.call_id_hashes;
    let has_reply = branch.messages.len() > history.len();
    // Some servers use the same call ids in every reply. Equal results may then answer the newest calls.
    let is_resend = has_reply
        && !answered_calls.is_empty()
        && answered_calls != newest_calls
        && history
            .iter_from(results_start)
            .zip(&request.messages)
            .all(|(stored, sent)| stored.wire_message.is_equivalent_to(sent));
    is_resend.then(|| Branch { turn: branch.turn.clone(), messages: history.with_tail(results_start, []) })
}

/// Whether `request` relies on a stored tool whose credential was redacted before it was stored.
pub fn lacks_credentials(branch: &Branch, request: &ParsedRequest) -> bool {
    !has_tools_field(request) && branch.turn.request.preamble.tools.iter().any(|tool| tool.has_credential)
}

/// Whether `branch` has an input item that declares a tool, and was stored without that tool's credential.
pub fn has_redacted_item(branch: &Branch) -> bool {
    let history = branch.messages.iter().map(|message| &message.wire_message);
    branch.turn.request.preamble.system.iter().chain(history).any(|message| redaction::is_redacted_message(message))
}

fn has_tools_field(request: &ParsedRequest) -> bool {
    request.fields.iter().any(|field| field.value == RequestFieldValue::Tools)
}

/// Returns `request` with the messages of `branch`, then `inserted_messages`, before its own messages.
fn prepend_history(branch: &Branch, inserted_messages: &[Arc<WireMessage>], request: &ParsedRequest) -> ParsedRequest {
    let stored_messages = branch.messages.iter().map(|message| &message.wire_message);
    let offset = branch.messages.len() + inserted_messages.len();
    let shift_breakpoint = |breakpoint: &CacheBreakpoint| match breakpoint.position {
        PromptPosition::Message(index) => {
            CacheBreakpoint { position: PromptPosition::Message(offset + index), ..breakpoint.clone() }
        }
        _ => breakpoint.clone(),
    };
    ParsedRequest {
        messages: stored_messages.chain(inserted_messages).chain(&request.messages).cloned().collect(),
        breakpoints: request.breakpoints.iter().map(shift_breakpoint).collect(),
        ..request.clone()
    }
}

fn build_parent_match(transcript: &Transcript, branch: &Branch) -> ParentMatch {
    let last_reply = branch.messages.last().and_then(|message| transcript.find_reply_by_message(message.id));
    ParentMatch::ById {
        turn: branch.turn.clone(),
        message_count: branch.messages.len(),
        reply: last_reply.filter(|reply| reply.turn_id == branch.turn.id).cloned(),
    }
}
