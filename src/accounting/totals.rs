//! Sums of usage and cost over requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cost, LossTotals, RequestCost};
use crate::transcript::Cause;

/// Sums over the requests of a session or of an hour. The serialized names are stored, and the API returns them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UsageTotals {
    /// The number of requests sent upstream, including refused ones.
    pub requests: u64,
    /// The part of `requests` that the upstream refused or did not answer. They have no cost.
    #[serde(rename = "failed")]
    pub failed_requests: u64,
    /// The number of requests that needed a new repair.
    #[serde(rename = "repaired")]
    pub repaired_requests: u64,
    /// The number of requests whose prompt tokens the upstream reported.
    #[serde(rename = "reported")]
    pub reported_requests: u64,
    #[serde(rename = "prompt")]
    pub prompt_tokens: u64,
    /// The part of `prompt_tokens` for which the upstream also reported cached tokens. If it is zero, `cached_tokens`
    /// is unknown.
    #[serde(rename = "measured")]
    pub measured_prompt_tokens: u64,
    #[serde(rename = "cached")]
    pub cached_tokens: u64,
    #[serde(rename = "output")]
    pub output_tokens: u64,
    /// The cache model's estimate of the size of the prompts that were sent.
    #[serde(rename = "estimated_prompt")]
    pub estimated_prompt_tokens: u64,
    #[serde(rename = "estimated_cached")]
    pub estimated_cached_tokens: u64,
    /// The sum of [`RequestCost::direct`].
    #[serde(rename = "direct")]
    pub direct_cost: Cost,
    /// The sum of [`RequestCost::total`].
    #[serde(rename = "projected")]
    pub sent_cost: Cost,
    /// The sum of [`RequestCost::client_output`].
    pub output_cost: Cost,
    /// The sum of [`RequestCost::potential_saving`].
    #[serde(rename = "potential")]
    pub potential_saving: Cost,
    /// The number of keep-warm pings. They count toward `sent_cost`, and toward none of the other sums.
    pub pings: u64,
    /// The part of `sent_cost` that is pings.
    pub ping_cost: Cost,
    /// The sum of [`RequestCost::potential_keep_warm_saving`]. Negative if pings would have cost more than they saved.
    pub potential_keep_warm_saving: Cost,
    /// The number of billed requests with a price in dollars.
    #[serde(rename = "priced")]
    pub priced_requests: u64,
    /// The number of billed requests without one. They add only to [`Cost::tokens`].
    #[serde(rename = "unpriced")]
    pub unpriced_requests: u64,
    /// The cache misses. [`list_losses`](Self::list_losses) adds the unread cache writes.
    #[serde(rename = "lost")]
    pub misses_by_cause: BTreeMap<Cause, LossTotals>,
    /// The sum of [`RequestCost::get_new_write`].
    #[serde(skip_serializing_if = "is_zero")]
    pub new_writes: LossTotals,
    /// The part of `new_writes` whose request was continued.
    #[serde(skip_serializing_if = "is_zero")]
    pub continued_writes: LossTotals,
}

fn is_zero(totals: &LossTotals) -> bool {
    totals.request_count == 0
}

impl UsageTotals {
    pub fn add(&mut self, other: &Self) {
        for (sum, addend) in [
            (&mut self.requests, other.requests),
            (&mut self.failed_requests, other.failed_requests),
            (&mut self.unpriced_requests, other.unpriced_requests),
            (&mut self.pings, other.pings),
            (&mut self.repaired_requests, other.repaired_requests),
            (&mut self.reported_requests, other.reported_requests),
            (&mut self.prompt_tokens, other.prompt_tokens),
            (&mut self.measured_prompt_tokens, other.measured_prompt_tokens),
            (&mut self.cached_tokens, other.cached_tokens),
            (&mut self.output_tokens, other.output_tokens),
            (&mut self.estimated_prompt_tokens, other.estimated_prompt_tokens),
            (&mut self.estimated_cached_tokens, other.estimated_cached_tokens),
            (&mut self.priced_requests, other.priced_requests),
        ] {
            // Saturates because an upstream can report any token count.
            *sum = sum.saturating_add(addend);
        }
        self.direct_cost += other.direct_cost;
        self.sent_cost += other.sent_cost;
        self.potential_saving += other.potential_saving;
        self.ping_cost += other.ping_cost;
        self.potential_keep_warm_saving += other.potential_keep_warm_saving;
        self.output_cost += other.output_cost;
        self.new_writes += other.new_writes;
        self.continued_writes += other.continued_writes;
        for (cause, addend) in &other.misses_by_cause {
            *self.misses_by_cause.entry(*cause).or_default() += *addend;
        }
    }

    /// What the upstreams charge for the requests.
    pub fn total_cost(&self) -> Cost {
        self.sent_cost + self.output_cost
    }

    /// `direct_cost` minus `sent_cost`. Negative if the requests cost more through refrain.
    pub fn net_saving(&self) -> Cost {
        self.direct_cost - self.sent_cost
    }

    /// The net saving as a fraction of `direct_cost`.
    pub fn saving_fraction(&self) -> f64 {
        self.net_saving().get_fraction_of(self.direct_cost)
    }

    /// Whether amounts are shown in dollars, which they are if any request has a price.
    pub fn is_priced(&self) -> bool {
        self.priced_requests > 0
    }

    /// The fraction of prompt tokens that was read from the cache, as the upstream reported it.
    pub fn reported_reuse(&self) -> Option<f64> {
        (self.measured_prompt_tokens > 0).then(|| self.cached_tokens as f64 / self.measured_prompt_tokens as f64)
    }

    /// The fraction of prompt tokens that the cache model expected to be read from the cache.
    pub fn estimated_reuse(&self) -> Option<f64> {
        (self.estimated_prompt_tokens > 0)
            .then(|| self.estimated_cached_tokens as f64 / self.estimated_prompt_tokens as f64)
    }

    pub fn break_count(&self) -> u64 {
        self.misses_by_cause.iter().filter(|(cause, _)| cause.is_break()).map(|(_, loss)| loss.request_count).sum()
    }

    /// The number of tokens that were sent before and missed the cache, for any cause.
    pub fn tokens_lost(&self) -> u64 {
        self.misses_by_cause.values().fold(0, |sum, loss| sum.saturating_add(loss.tokens_lost))
    }

    /// Lists each cause that lost any token, in descending order of cost.
    pub fn list_losses(&self) -> Vec<(Cause, LossTotals)> {
        let unread_writes = self.new_writes.subtract(&self.continued_writes).map(|loss| (Cause::UnreadWrite, loss));
        let mut losses: Vec<_> = self.misses_by_cause.clone().into_iter().chain(unread_writes).collect();
        losses.retain(|(_, loss)| loss.tokens_lost > 0);
        losses.sort_by(|(_, left), (_, right)| {
            right.cost.compare(&left.cost).then(right.tokens_lost.cmp(&left.tokens_lost))
        });
        losses
    }

    /// Returns the amounts of one billed request. `requests` and `pings` are counted when a request is sent.
    pub fn from_cost(cost: &RequestCost) -> Self {
        if cost.is_ping() {
            return Self { ping_cost: cost.total(), sent_cost: cost.total(), ..Self::default() };
        }
        let usage = &cost.usage;
        let (measured_prompt_tokens, cached_tokens) = usage.prompt_tokens.zip(usage.cached_tokens).unwrap_or_default();
        let [new_writes, continued_writes] = [cost.get_new_write(), cost.turn.report.continued_write]
            .map(|write| write.as_ref().map(LossTotals::from_write).unwrap_or_default());
        Self {
            repaired_requests: u64::from(!cost.applied_repairs().is_empty()),
            reported_requests: usage.prompt_tokens.is_some().into(),
            prompt_tokens: usage.prompt_tokens.unwrap_or(0),
            measured_prompt_tokens,
            cached_tokens,
            output_tokens: usage.output_tokens.unwrap_or(0),
            estimated_prompt_tokens: cost.sent_estimate.prompt_tokens,
            estimated_cached_tokens: cost.sent_estimate.cached_tokens,
            direct_cost: cost.direct,
            sent_cost: cost.total(),
            output_cost: cost.client_output(),
            potential_saving: cost.potential_saving,
            potential_keep_warm_saving: cost.potential_keep_warm_saving(),
            priced_requests: cost.is_priced().into(),
            unpriced_requests: (!cost.is_priced()).into(),
            misses_by_cause: cost.iter_losses().collect(),
            new_writes,
            continued_writes,
            ..Self::default()
        }
    }
}
