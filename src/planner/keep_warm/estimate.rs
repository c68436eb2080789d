//! Estimates what `--keep-warm` would have saved, from the same policy that it would have followed.

use super::KeepWarmStatus;
use super::observation::{build_pause, find_previous_step, is_conversation_step};
use super::ping::get_ping_terms;
use super::policy::{EntryTerms, PausePolicy};
use crate::accounting::Cost;
use crate::planner::AttemptParams;
use crate::transcript::{CacheEstimate, KeepWarmEstimate, Transcript, Turn};

/// Returns `None` unless keep-warm is off and would have changed the cost.
pub fn estimate_keep_warm(transcript: &Transcript, turn: &Turn, attempt: &AttemptParams) -> Option<KeepWarmEstimate> {
    let (rules, params) = (&*attempt.rules, attempt.keep_warm.as_ref()?);
    if params.status != KeepWarmStatus::Off || rules.cache.pings.is_empty() || !is_conversation_step(turn) {
        return None;
    }
    let policy = PausePolicy {
        statistics: &params.statistics,
        class: build_pause(turn).class,
        default_ttl_seconds: rules.cache.ttl_seconds? as f64,
        now: turn.timestamp,
    };
    let ping_limit = get_ping_terms(turn, rules).map_or(0, |terms| policy.select_ping_limit(terms, terms.read_price));
    let previous_pause_saving = find_previous_step(transcript, turn)
        .and_then(|previous_turn| estimate_pause_saving(previous_turn, turn, get_ping_terms(previous_turn, rules)?));
    let saving_tokens = previous_pause_saving.unwrap_or(0.0) - f64::from(ping_limit) * estimate_ping_cost(turn);
    (ping_limit > 0 || previous_pause_saving.is_some()).then_some(KeepWarmEstimate { ping_limit, saving_tokens })
}

/// Returns the cost of the pings that `previous_turn` was charged for and that `turn` made unnecessary, plus the cost
/// of the cache miss that the other pings would have prevented.
fn estimate_pause_saving(previous_turn: &Turn, turn: &Turn, terms: EntryTerms) -> Option<f64> {
    let ping_limit = previous_turn.report.keep_warm?.ping_limit;
    let pause_seconds = turn.timestamp.duration_since(previous_turn.timestamp).as_secs_f64();
    let unsent_count = ping_limit.saturating_sub((pause_seconds / terms.get_ping_interval()) as u32);
    let is_miss_prevented = pause_seconds > terms.ttl_seconds && pause_seconds <= terms.get_covered_seconds(ping_limit);
    let estimate = turn.report.projected;
    let renewed_tokens =
        if is_miss_prevented { estimate.cacheable_tokens.saturating_sub(estimate.cached_tokens) } else { 0 };
    let unsent_cost = f64::from(unsent_count) * estimate_ping_cost(previous_turn);
    Some(unsent_cost + Cost::from_cache_miss(renewed_tokens, &turn.report.prices).tokens)
}

fn estimate_ping_cost(turn: &Turn) -> f64 {
    let estimate = turn.report.projected;
    let cached_tokens = estimate.cached_tokens + estimate.cache_write_tokens;
    CacheEstimate { cached_tokens, cache_write_tokens: 0, ..estimate }.cost(&turn.report.prices)
}
