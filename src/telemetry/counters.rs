//! The counters whose only labels are route, profile and model. `docs/metrics.md` documents them.

use super::RequestOutcome;
use crate::accounting::RequestCost;
use crate::transcript::TurnReport;

/// A counter's name without `refrain_` and `_total`, its help text, and a function that returns a request's increment.
type CounterDefinition<GetIncrement> = (&'static str, &'static str, GetIncrement);

type FromOutcome = fn(&RequestOutcome) -> Option<u64>;
type FromCost = fn(&RequestCost) -> f64;

/// The counters of usage that the upstream reported.
pub(super) const REPORTED_COUNTERS: [CounterDefinition<FromOutcome>; 6] = [
    ("prompt_tokens", "Prompt tokens, as reported.", |outcome| outcome.usage.prompt_tokens),
    ("measured_prompt_tokens", "Prompt tokens whose cached share was reported too.", |outcome| {
        outcome.usage.cached_tokens.and(outcome.usage.prompt_tokens)
    }),
    ("cached_tokens", "Prompt tokens read from the cache, as reported.", |outcome| {
        outcome.usage.prompt_tokens.and(outcome.usage.cached_tokens)
    }),
    ("cache_write_tokens", "Prompt tokens written to the cache, as reported.", |outcome| {
        outcome.usage.cache_write_tokens
    }),
    ("output_tokens", "Output tokens, as reported.", |outcome| outcome.usage.output_tokens),
    ("unknown_usage_requests", "Answered requests whose cached tokens were not reported.", |outcome| {
        Some(outcome.is_usage_unknown().into())
    }),
];

/// The counters of costs, and of the cache model's estimates.
pub(super) const ESTIMATED_COUNTERS: [CounterDefinition<FromCost>; 22] = [
    ("estimated_client_tokens", "Prompt tokens as the client sent them.", |cost| {
        count_client_tokens(cost, |report| report.direct.prompt_tokens)
    }),
    ("estimated_client_matched_tokens", "Of the client's tokens, those in a prefix seen before.", |cost| {
        count_client_tokens(cost, |report| report.direct.matched_tokens)
    }),
    ("estimated_client_cached_tokens", "Of the client's tokens, those that the cache would have held.", |cost| {
        count_client_tokens(cost, |report| report.direct.cached_tokens)
    }),
    ("estimated_projected_tokens", "Prompt tokens as projected.", |cost| {
        count_client_tokens(cost, |report| report.projected.prompt_tokens)
    }),
    ("estimated_projected_matched_tokens", "Of the projected tokens, those in a prefix seen before.", |cost| {
        count_client_tokens(cost, |report| report.projected.matched_tokens)
    }),
    ("estimated_projected_cached_tokens", "Of the projected tokens, those that the cache should hold.", |cost| {
        count_client_tokens(cost, |report| report.projected.cached_tokens)
    }),
    ("expected_cached_tokens", "Of the measured prompt tokens, those that the cache should have held.", |cost| {
        cost.expected_cached_tokens()
    }),
    ("priced_requests", "Answered requests whose model has a price in dollars.", |cost| {
        f64::from(cost.is_priced() && !cost.is_ping())
    }),
    ("estimated_direct_cost_tokens", "What going direct would have cost, in uncached input tokens.", |cost| {
        cost.direct.tokens
    }),
    ("estimated_direct_cost_dollars", "What going direct would have cost, where priced.", |cost| cost.direct.dollars),
    ("estimated_cost_tokens", "What the prompts cost as sent, in uncached input tokens.", |cost| cost.total().tokens),
    ("estimated_cost_dollars", "What the prompts cost as sent, where priced.", |cost| cost.total().dollars),
    ("output_cost_tokens", "What the output for clients cost, in uncached input tokens.", |cost| {
        cost.client_output().tokens
    }),
    ("output_cost_dollars", "What the output for clients cost, where priced.", |cost| cost.client_output().dollars),
    ("estimated_repaired_cost_tokens", "The cost in tokens, had faithful stood in for observe.", |cost| {
        cost.repaired_total().tokens
    }),
    ("estimated_repaired_cost_dollars", "The cost in dollars, had faithful stood in for observe.", |cost| {
        cost.repaired_total().dollars
    }),
    ("estimated_reasoning_cost_tokens", "The part of the cost in tokens that is restored reasoning.", |cost| {
        cost.restored_reasoning.tokens
    }),
    ("estimated_reasoning_cost_dollars", "The part of the cost in dollars that is restored reasoning.", |cost| {
        cost.restored_reasoning.dollars
    }),
    ("estimated_compaction_cost_tokens", "The part of the cost in tokens that is summaries.", |cost| {
        cost.summary_cost().tokens
    }),
    ("estimated_compaction_cost_dollars", "The part of the cost in dollars that is summaries.", |cost| {
        cost.summary_cost().dollars
    }),
    ("estimated_ping_cost_tokens", "The part of the cost in tokens that is keep-warm pings.", |cost| {
        cost.ping_cost().tokens
    }),
    ("estimated_ping_cost_dollars", "The part of the cost in dollars that is keep-warm pings.", |cost| {
        cost.ping_cost().dollars
    }),
];

/// Returns the token count that `select` reads from the request's report, or zero for an internal request.
fn count_client_tokens(cost: &RequestCost, select: fn(&TurnReport) -> u64) -> f64 {
    if cost.is_internal() { 0.0 } else { select(&cost.turn.report) as f64 }
}
