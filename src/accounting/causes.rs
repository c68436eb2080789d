//! Attributes the avoidable part of a request's cost to causes.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::delivery::{get_write_fraction, scale_count};
use super::{Cost, RequestCost};
use crate::transcript::{CacheWrite, Cause, Prices};

/// What one cause cost, in one request or in many. The serialized names are stored, and the API returns them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossTotals {
    #[serde(rename = "breaks")]
    pub request_count: u64,
    #[serde(rename = "tokens")]
    pub tokens_lost: u64,
    /// How much more the tokens cost than without the cause. Zero for requests that were stored in format 1.
    pub cost: Cost,
}

impl LossTotals {
    /// Returns the premium that `write` cost over the input price.
    pub fn from_write(write: &CacheWrite) -> Self {
        let premium_tokens = write.token_count as f64 * (write.prices.write - 1.0);
        let cost = Cost::from_input_tokens(premium_tokens, &write.prices);
        Self { request_count: 1, tokens_lost: write.token_count, cost }
    }

    /// Returns `self` minus `other`, or `None` if no token is left.
    pub fn subtract(&self, other: &Self) -> Option<Self> {
        let tokens_lost = self.tokens_lost.checked_sub(other.tokens_lost).filter(|&token_count| token_count > 0)?;
        let request_count = self.request_count.saturating_sub(other.request_count).max(1);
        Some(Self { request_count, tokens_lost, cost: (self.cost - other.cost).clamp_to_zero() })
    }
}

impl AddAssign for LossTotals {
    fn add_assign(&mut self, other: Self) {
        self.request_count += other.request_count;
        self.tokens_lost = self.tokens_lost.saturating_add(other.tokens_lost);
        self.cost += other.cost;
    }
}

impl RequestCost<'_> {
    /// Iterates over the causes of the request's cache misses. A break is included even if it lost no token.
    pub fn iter_losses(&self) -> impl Iterator<Item = (Cause, LossTotals)> + use<> {
        let delivery = &self.delivery;
        let prices = &self.turn.report.prices;
        let miss_prices =
            Prices { write: 1.0 + get_write_fraction(&delivery.billed) * (prices.write - 1.0), ..*prices };
        let mut missed_tokens = delivery.billed.prompt_tokens - delivery.billed.cached_tokens;
        let mut build_loss = |tokens_lost: u64, billed_tokens: u64| {
            let billed_tokens = billed_tokens.min(missed_tokens);
            missed_tokens -= billed_tokens;
            LossTotals { request_count: 1, tokens_lost, cost: Cost::from_cache_miss(billed_tokens, &miss_prices) }
        };
        let [expired, provider] = [(Cause::Expired, self.misses.expired), (Cause::ProviderMiss, self.misses.provider)]
            .map(|(cause, tokens)| (tokens > 0).then(|| (cause, build_loss(tokens, tokens))));
        let changed = self.get_break_cause().map(|cause| {
            let extra_hits = delivery.billed.cached_tokens.saturating_sub(delivery.expected.cacheable_tokens);
            let billed_tokens = scale_count(self.misses.changed, delivery.token_scale).saturating_sub(extra_hits);
            (cause, build_loss(self.misses.changed, billed_tokens))
        });
        // What a ping misses is part of the cost of pings.
        let is_counted = !self.is_ping();
        [changed, expired, provider].into_iter().flatten().filter(move |_| is_counted)
    }

    /// The cause that the loss of the request's cache break is attributed to.
    pub fn get_break_cause(&self) -> Option<Cause> {
        let cause = self.cache_break?.cause;
        Some(if self.turn.parent_id.is_none() { Cause::BetweenConversations } else { cause })
    }

    /// The tokens that no earlier request had, if writing them to the cache cost a premium. They count as
    /// [`Cause::UnreadWrite`] until a request continues this one. From then on, a miss on them has another cause.
    pub fn get_new_write(&self) -> Option<CacheWrite> {
        let (billed, report) = (&self.delivery.billed, &self.turn.report);
        let changed_tokens = report.cache_break.map_or(0, |cache_break| cache_break.tokens_lost);
        let repeated_tokens =
            billed.matched_tokens.saturating_add(scale_count(changed_tokens, self.delivery.token_scale));
        let token_count = (billed.cached_tokens + billed.cache_write_tokens)
            .saturating_sub(repeated_tokens.max(billed.cached_tokens));
        (token_count > 0 && report.prices.write > 1.0 && !self.is_ping())
            .then_some(CacheWrite { token_count, prices: report.prices })
    }

    /// How much this request changes the cost of [`Cause::UnreadWrite`]. It can be negative.
    pub fn get_unread_write_change(&self) -> Cost {
        let [new_write, continued_write] = [self.get_new_write(), self.turn.report.continued_write]
            .map(|write| write.map(|write| LossTotals::from_write(&write).cost).unwrap_or_default());
        new_write - continued_write
    }
}
