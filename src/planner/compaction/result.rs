//! Turns the model's summary into a compaction event.

use std::sync::Arc;

use jiff::Timestamp;

use super::history::find_tail_start;
use super::request::build_user_message;
use super::schedule::CompactionParams;
use super::truncation::truncate_tool_results;
use crate::ingest::{self, AlignedRequest, extract_text};
use crate::transcript::{Compaction, Event, EventId, IdGenerator, Message, Role, Turn, WireMessage};

const SUMMARY_INTRODUCTION: &str = "The earlier part of this conversation was replaced by this summary of it:";
/// The recent messages that are kept after the summary may use this fraction of the budget.
const MAX_TAIL_BUDGET_FRACTION: f64 = 0.25;
/// A kept tool result is truncated to this fraction of the budget.
const MAX_RESULT_BUDGET_FRACTION: f64 = 0.125;

/// Returns the events that replace the messages before `end_index` with the summary in `reply`. Returns
/// `None` if `reply` has no text or calls a tool.
pub fn build_compaction_events(
    aligned: &AlignedRequest,
    turn: &Turn,
    end_index: usize,
    params: CompactionParams,
    reply: &WireMessage,
    timestamp: Timestamp,
    generate_id: IdGenerator,
) -> Option<Vec<Event>> {
    let reply_text = extract_text(reply);
    if reply_text.trim().is_empty() || !reply.metadata.call_id_hashes.is_empty() {
        return None;
    }
    let summary_text = format!("{SUMMARY_INTRODUCTION}\n\n<summary>\n{}\n</summary>", reply_text.trim());
    let summary = build_user_message(aligned.request.dialect, &summary_text, generate_id);

    let messages = &aligned.request.messages;
    let budget_bytes = params.get_budget_bytes(turn);
    let max_tail_bytes = (MAX_TAIL_BUDGET_FRACTION * budget_bytes) as usize;
    let max_result_bytes = (MAX_RESULT_BUDGET_FRACTION * budget_bytes) as usize;
    let iter_tail =
        |keep_count| (find_tail_start(messages, end_index, keep_count)..end_index).map(|index| &messages[index]);
    let get_truncated_bytes = |message: &Arc<Message>| match message.wire_message.role() {
        Role::Tool => max_result_bytes.min(message.wire_message.metadata.prompt_bytes as usize),
        _ => message.wire_message.metadata.prompt_bytes as usize,
    };

    let requested_keep_count = params.keep_recent.unwrap_or(turn.options.keep_recent);
    let mut keep_count = requested_keep_count;
    while keep_count > 0 && iter_tail(keep_count).map(get_truncated_bytes).sum::<usize>() > max_tail_bytes {
        keep_count /= 2;
    }
    let mut truncated_results = Vec::new();
    for message in iter_tail(keep_count) {
        if get_truncated_bytes(message) < message.wire_message.metadata.prompt_bytes as usize {
            let truncated = truncate_tool_results(&message.wire_message, max_result_bytes);
            truncated_results.push(ingest::build_message(Arc::new(truncated), Some(message.id), generate_id));
        }
    }

    let mut events: Vec<_> = truncated_results.iter().chain([&summary]).cloned().map(Event::Message).collect();
    events.push(Event::Compaction(Arc::new(Compaction {
        id: EventId(generate_id()),
        timestamp,
        summary,
        first_message_id: messages.get(0)?.id,
        last_message_id: messages.get(end_index.checked_sub(1)?)?.id,
        prefix_hash: aligned.prefix_hashes[end_index],
        keep_recent: if keep_count < requested_keep_count { Some(keep_count) } else { params.keep_recent },
        truncated_results,
    })));
    Some(events)
}
