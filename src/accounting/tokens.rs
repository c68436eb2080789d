//! Divides a prompt's tokens into cache hits and cache misses.

use std::ops::AddAssign;

use serde::Serialize;

use super::delivery::CacheDelivery;
use crate::transcript::{CacheBreak, CacheEstimate};

/// A reported cache hit counts as expected if it is short of the estimate by no more than this many tokens plus the
/// estimate divided by [`ESTIMATE_ERROR_DIVISOR`].
const ESTIMATE_ERROR_TOKENS: u64 = 256;
const ESTIMATE_ERROR_DIVISOR: u64 = 10;

/// The tokens that an earlier request had already sent and that missed the cache, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct CacheMisses {
    /// The prefix changed.
    pub changed: u64,
    /// The prefix was unchanged, but its cache entry had expired.
    pub expired: u64,
    /// The prefix was unchanged and had not expired, but the provider reported no hit for it.
    pub provider: u64,
}

/// The estimated tokens of a prompt, in four disjoint parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TokenBreakdown {
    /// Cache hits that the client's unmodified request would also have had.
    pub cached: u64,
    /// Cache hits that are due to a repair.
    pub repaired: u64,
    /// Cache misses on tokens that were sent before. [`CacheMisses`] has the reasons.
    pub lost: u64,
    /// Tokens that are sent for the first time.
    pub new: u64,
}

impl CacheMisses {
    pub(super) fn new(delivery: &CacheDelivery, cache_break: Option<CacheBreak>) -> Self {
        let (expected_cached, billed_cached) = (delivery.expected.cached_tokens, delivery.billed.cached_tokens);
        let shortfall = expected_cached.saturating_sub(billed_cached);
        let tolerance = ESTIMATE_ERROR_TOKENS + expected_cached / ESTIMATE_ERROR_DIVISOR;
        Self {
            changed: cache_break.map_or(0, |cache_break| cache_break.tokens_lost),
            expired: delivery.expected.cacheable_tokens.saturating_sub(expected_cached.max(billed_cached)),
            provider: if shortfall > tolerance { shortfall } else { 0 },
        }
    }

    fn total(&self) -> u64 {
        self.changed.saturating_add(self.expired).saturating_add(self.provider)
    }
}

impl AddAssign for CacheMisses {
    /// Saturates, because the counts derive from usage, and an upstream can report any number.
    fn add_assign(&mut self, other: Self) {
        self.changed = self.changed.saturating_add(other.changed);
        self.expired = self.expired.saturating_add(other.expired);
        self.provider = self.provider.saturating_add(other.provider);
    }
}

impl TokenBreakdown {
    /// `gain_tokens` is the part of `estimate.cached` that is due to repairs.
    pub(super) fn new(estimate: &CacheEstimate, gain_tokens: u64, misses: CacheMisses) -> Self {
        let hit_tokens = estimate.cached_tokens.saturating_sub(misses.provider);
        let missed_tokens = estimate.prompt_tokens.saturating_sub(hit_tokens);
        // A cache hit is a prefix, so a provider miss removes its end first, which is the part that repairs added.
        let repaired = gain_tokens.saturating_sub(misses.provider).min(hit_tokens);
        let lost = misses.total().min(missed_tokens);
        Self { cached: hit_tokens - repaired, repaired, lost, new: missed_tokens - lost }
    }

    pub fn total(&self) -> u64 {
        self.cached + self.repaired + self.lost + self.new
    }

    /// The fraction of the tokens that was read from the cache.
    pub fn reuse(&self) -> f64 {
        (self.cached + self.repaired) as f64 / self.total().max(1) as f64
    }
}

impl AddAssign for TokenBreakdown {
    fn add_assign(&mut self, other: Self) {
        self.cached += other.cached;
        self.repaired += other.repaired;
        self.lost += other.lost;
        self.new += other.new;
    }
}
