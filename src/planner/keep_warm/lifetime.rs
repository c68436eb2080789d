//! Determines the lifetime and the write price of a request's cache entry.

use super::KeepWarmStatus;
use super::observation::classify_pause;
use super::ping::MIN_PINGED_TOKENS;
use super::policy::{BreakpointLifetime, PausePolicy};
use crate::cache::{self, CacheEstimator, PauseClass, PromptView};
use crate::planner::context::PlanningContext;
use crate::profile::{CacheRules, ModelRules, NamedLifetime};
use crate::projection::supports_ping;
use crate::transcript::{CacheBreakpoint, ClientRequest, EntryLifetime, LongLivedPrefix, PromptPosition, Turn};

/// The number of a conversation's own latest pauses that are added to the tenant's statistics.
const RECENT_PAUSE_COUNT: usize = 2;

/// Returns the price of a cache write with the lifetime that `request` selects.
pub fn get_client_write_price(request: &ClientRequest, rules: &ModelRules) -> f64 {
    find_final_lifetime(request, &rules.cache).and_then(|lifetime| lifetime.write).unwrap_or(rules.prices.write)
}

/// The lifetimes for the breakpoints that refrain places in one request.
pub struct OwnLifetimes<'a> {
    /// For a request that writes its conversation's history.
    pub history: BreakpointLifetime<'a>,
    /// For a request that writes only a prefix that conversations share.
    pub shared: BreakpointLifetime<'a>,
}

/// Chooses the lifetimes for a prompt of `prompt_tokens`, from the tenant's pauses.
pub fn select_own_lifetimes<'a>(context: &PlanningContext<'a>, prompt_tokens: u64) -> OwnLifetimes<'a> {
    let (attempt, aligned) = (context.attempt, context.aligned);
    let rules = &*attempt.rules;
    // Only a `cache_control` breakpoint has a lifetime of its own.
    let params = attempt.keep_warm.as_ref().filter(|_| rules.cache.requires_breakpoints());
    let Some((params, default_ttl_seconds)) = params.zip(rules.cache.ttl_seconds) else {
        return OwnLifetimes { history: BreakpointLifetime::Default, shared: BreakpointLifetime::Default };
    };
    let policy = PausePolicy {
        statistics: &params.statistics,
        class: classify_pause(aligned.parent.is_some(), &aligned.request),
        default_ttl_seconds: default_ttl_seconds as f64,
        now: attempt.now,
    };
    let ancestors = aligned.parent.iter().flat_map(|parent| context.transcript.iter_ancestors(parent));
    let request_times: Vec<_> =
        [attempt.now].into_iter().chain(ancestors.take(RECENT_PAUSE_COUNT).map(|turn| turn.timestamp)).collect();
    let recent_pause_seconds: Vec<_> =
        request_times.windows(2).map(|times| times[0].duration_since(times[1]).as_secs_f64()).collect();
    let sends_pings = params.status == KeepWarmStatus::On
        && !params.has_recent_ping_failure
        && prompt_tokens >= MIN_PINGED_TOKENS
        && supports_ping(&aligned.request, attempt.target.dialect, rules);
    OwnLifetimes {
        history: policy.select_lifetime(rules, &recent_pause_seconds, sends_pings),
        shared: PausePolicy { class: PauseClass::Preamble, ..policy }.select_lifetime(rules, &[], false),
    }
}

/// Records in the report of `turn` the lifetimes that refrain or the client selected. If the client's breakpoints
/// have different lifetimes, the report's write price becomes the mean over the written tokens.
pub fn record_lifetime(turn: &mut Turn, estimator: &CacheEstimator) {
    let (request, rules) = (&turn.request, estimator.rules);
    if let Some(lifetime) = turn.plan.cache.layout.as_ref().and_then(|layout| rules.lifetimes.get(layout.ttl.as_ref()?))
    {
        turn.report.lifetime.ttl_seconds = Some(lifetime.seconds);
        turn.report.prices.write = lifetime.write.unwrap_or(turn.report.prices.write);
        return;
    }
    let ttl_seconds = find_final_lifetime(request, rules).map(|lifetime| lifetime.seconds);
    let long_lived_breakpoints = request.breakpoints.iter().filter_map(|breakpoint| {
        let lifetime = find_breakpoint_lifetime(breakpoint, rules)?;
        (lifetime.seconds > ttl_seconds.or(rules.ttl_seconds)?).then_some((breakpoint.position, lifetime))
    });
    let Some((position, lifetime)) = long_lived_breakpoints.max_by_key(|(position, _)| *position) else {
        turn.report.lifetime = EntryLifetime { ttl_seconds, long_prefix: None };
        return;
    };
    let end_offset =
        PromptView::from_request(request, true).measure_offsets().get_start_offset(get_successor(position));
    let long_prefix = LongLivedPrefix { tokens: estimator.estimate_tokens(end_offset), ttl_seconds: lifetime.seconds };
    turn.report.lifetime = EntryLifetime { ttl_seconds, long_prefix: Some(long_prefix) };

    let estimate = cache::get_sent_estimate(turn);
    let long_lived_tokens = long_prefix.tokens.saturating_sub(estimate.cached_tokens).min(estimate.cache_write_tokens);
    let long_lived_fraction = long_lived_tokens as f64 / estimate.cache_write_tokens.max(1) as f64;
    let write_price = &mut turn.report.prices.write;
    *write_price += long_lived_fraction * (lifetime.write.unwrap_or(*write_price) - *write_price);
}

/// Returns the lifetime of the entry at the end of `request`, or `None` for the default lifetime.
fn find_final_lifetime(request: &ClientRequest, rules: &CacheRules) -> Option<NamedLifetime> {
    if rules.lifetimes.is_empty() {
        return None;
    }
    // A top-level `cache_control` field stands for a breakpoint on the last block.
    if let Some(marker) = request.get_field("cache_control").filter(|marker| marker.is_object())
        && rules.requires_breakpoints()
    {
        return rules.find_lifetime(&marker.get_path("ttl")?);
    }
    let last_breakpoint = request.breakpoints.iter().max_by_key(|breakpoint| breakpoint.position);
    (rules.find_parameter_lifetime(|key| request.get_field(key)))
        .or_else(|| find_breakpoint_lifetime(last_breakpoint?, rules))
}

fn find_breakpoint_lifetime(breakpoint: &CacheBreakpoint, rules: &CacheRules) -> Option<NamedLifetime> {
    rules.find_lifetime(&breakpoint.value.get_path("ttl").filter(|_| rules.requires_breakpoints())?)
}

fn get_successor(position: PromptPosition) -> PromptPosition {
    match position {
        PromptPosition::Tool(index) => PromptPosition::Tool(index + 1),
        PromptPosition::System(index) => PromptPosition::System(index + 1),
        PromptPosition::Message(index) => PromptPosition::Message(index + 1),
    }
}
