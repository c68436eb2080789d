//! Decides when to compact a history, and how much of it to summarize.

use std::sync::Arc;

use super::history::{MAX_RECENT_COMPACTIONS, find_valid_compaction, iter_turns_using};
use crate::ingest::AlignedRequest;
use crate::transcript::{Compaction, Issuer, Relation, Role, SessionAction, Transcript, Turn};

/// After a failed summary, the budget triggers no other for this many turns. Each further failure doubles it.
const INITIAL_BACKOFF_TURNS: usize = 4;
/// The backoff stops growing after this many failures.
const MAX_COUNTED_FAILURES: usize = 5;
/// A summary must serve more than this many requests to repay its own request and the cache break.
const BREAK_EVEN_REQUEST_COUNT: usize = 8;
/// A `compact` command is abandoned after this many summary requests.
const MAX_COMMAND_ATTEMPTS: usize = 3;
/// The cache counts as cold if less than this fraction of the prompt is expected to hit.
const COLD_CACHE_FRACTION: f64 = 0.25;
/// With a cold cache, compaction starts at this fraction of the budget, because its cache break is free.
const COLD_BUDGET_FRACTION: f64 = 0.75;
/// The budget triggers no summary of a span that is smaller than this fraction of the budget.
const MIN_SPAN_BUDGET_FRACTION: f64 = 0.125;
/// The size limits of the spans to try, as fractions of the longest possible span and of the budget. The
/// smaller of the two applies.
const SPAN_LIMIT_FRACTIONS: [(f64, f64); 5] =
    [(1.0, f64::INFINITY), (0.875, f64::INFINITY), (0.5, 0.75), (0.25, 0.5), (1.0, 0.125)];

/// The parameters of a compaction that is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompactionParams {
    /// The size, in tokens, that the compacted prompt should stay well below.
    pub budget_tokens: u64,
    /// The number of recent messages to keep, if the user set one for this compaction.
    pub keep_recent: Option<usize>,
    pub trigger: CompactionTrigger,
}

/// What triggered a compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionTrigger {
    /// The user ran `sessions compact`.
    Command,
    /// The prompt exceeds `--compact-at`.
    Budget,
    /// The upstream refused the prompt as too long.
    Overflow,
}

impl CompactionParams {
    /// Converts the budget to bytes, at the ratio that was calibrated for `turn`.
    pub(super) fn get_budget_bytes(&self, turn: &Turn) -> f64 {
        self.budget_tokens as f64 * f64::from(turn.report.bytes_per_token)
    }
}

/// Returns the compaction to perform before `turn` is sent, if one is due.
pub fn find_due_compaction(
    transcript: &Transcript,
    turn: &Turn,
    budget_tokens: Option<u64>,
) -> Option<CompactionParams> {
    if turn.lineage.relation == Relation::Aside {
        return None;
    }
    if let Some(keep_recent) = find_pending_command(transcript)
        && transcript.find_head().is_some_and(|head| head.lineage.root_turn_id == turn.lineage.root_turn_id)
    {
        return Some(CompactionParams {
            budget_tokens: budget_tokens.unwrap_or(u64::MAX),
            keep_recent,
            trigger: CompactionTrigger::Command,
        });
    }
    let budget_tokens = budget_tokens?;
    let estimate = turn.report.projected;
    let prompt_tokens = estimate.prompt_tokens as f64;
    let is_cache_cold =
        turn.parent_id.is_some() && (estimate.cached_tokens as f64) < COLD_CACHE_FRACTION * prompt_tokens;
    let threshold_fraction = if is_cache_cold { COLD_BUDGET_FRACTION } else { 1.0 };
    let is_due = prompt_tokens > threshold_fraction * budget_tokens as f64 && !is_in_backoff(transcript, turn);
    is_due.then_some(CompactionParams { budget_tokens, keep_recent: None, trigger: CompactionTrigger::Budget })
}

/// Whether a summary failed too recently to request another. A summary also counts as failed if the
/// client's edits invalidated it before it broke even.
fn is_in_backoff(transcript: &Transcript, turn: &Turn) -> bool {
    let has_broken_even = |compaction: &&Arc<Compaction>| {
        iter_turns_using(transcript, compaction).nth(BREAK_EVEN_REQUEST_COUNT).is_some()
    };
    let mut recent_compactions = transcript.compactions().iter().rev().take(MAX_RECENT_COMPACTIONS);
    let turns_since_success = match turn.plan.compaction.as_ref().or_else(|| recent_compactions.find(has_broken_even)) {
        Some(compaction) => transcript.turns_after(compaction.id),
        None => transcript.turns(),
    };
    let mut newest_first = turns_since_success.iter().rev();
    let Some(turns_since_failure) = newest_first.position(is_summary_request) else { return false };
    let earlier_failure_count =
        newest_first.filter(|turn| is_summary_request(turn)).take(MAX_COUNTED_FAILURES - 1).count();
    turns_since_failure < INITIAL_BACKOFF_TURNS << earlier_failure_count
}

/// If a `compact` command is pending, returns its optional `keep_recent` argument.
pub fn find_pending_command(transcript: &Transcript) -> Option<Option<usize>> {
    let (command_id, keep_recent) = transcript.commands().iter().rev().find_map(|command| match command.action {
        SessionAction::Compact { keep_recent } => Some((command.id, keep_recent)),
        _ => None,
    })?;
    if transcript.compactions().last().is_some_and(|compaction| transcript.is_after(compaction.id, command_id)) {
        return None;
    }
    let mut attempts = transcript.turns_after(command_id).iter().filter(|turn| is_summary_request(turn));
    attempts.nth(MAX_COMMAND_ATTEMPTS - 1).is_none().then_some(keep_recent)
}

fn is_summary_request(turn: &Arc<Turn>) -> bool {
    turn.lineage.issuer == Issuer::Summary
}

/// Returns the indexes at which the summarized span may end, in descending order.
///
/// The first is where the previous request ended, so that the summary request is read from the cache. The
/// others are fallbacks for an upstream that refuses that request as too long.
pub fn list_span_end_indexes(
    transcript: &Transcript,
    aligned: &AlignedRequest,
    turn: &Turn,
    params: CompactionParams,
) -> Vec<usize> {
    let start = find_valid_compaction(transcript, aligned, turn.target.mode).map_or(0, |(_, span_end)| span_end);
    // A span ends before an assistant message. Each entry is that message's index and the span's size.
    let mut spans = Vec::new();
    let mut span_bytes = 0.0;
    for (index, message) in (start..).zip(aligned.request.messages.iter_from(start)) {
        if index > start && message.wire_message.role() == Role::Assistant {
            spans.push((index, span_bytes));
        }
        span_bytes += f64::from(message.wire_message.metadata.prompt_bytes);
    }
    let budget_bytes = params.get_budget_bytes(turn);
    let Some(&(_, max_span_bytes)) = spans.last() else { return Vec::new() };
    if params.trigger == CompactionTrigger::Budget && max_span_bytes < MIN_SPAN_BUDGET_FRACTION * budget_bytes {
        return Vec::new();
    }
    let mut end_indexes = Vec::new();
    for (span_fraction, budget_fraction) in SPAN_LIMIT_FRACTIONS {
        let limit_bytes = f64::min(span_fraction * max_span_bytes, budget_fraction * budget_bytes);
        end_indexes.extend(spans.iter().rfind(|&&(_, bytes)| bytes <= limit_bytes).map(|&(index, _)| index));
    }
    end_indexes.sort_unstable_by(|left, right| right.cmp(left));
    end_indexes.dedup();
    end_indexes
}
