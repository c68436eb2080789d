//! Converts token counts to amounts. No other file multiplies tokens by a price to report a cost.

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

use crate::transcript::{CacheEstimate, Prices};

/// The number of tokens that a price in dollars is quoted for.
const TOKENS_PER_PRICE_UNIT: f64 = 1e6;

/// An amount in two units. A difference of two amounts can be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    /// The number of uncached input tokens that cost the same.
    pub tokens: f64,
    /// Zero if the model has no price in dollars.
    pub dollars: f64,
}

impl Cost {
    /// Prices a prompt whose tokens are uncached, read from the cache or written to it, as `estimate` divides them.
    pub fn from_prompt(estimate: &CacheEstimate, prices: &Prices) -> Self {
        let uncached_tokens =
            estimate.prompt_tokens.saturating_sub(estimate.cached_tokens + estimate.cache_write_tokens);
        let read_cost = estimate.cached_tokens as f64 * prices.read;
        let write_cost = estimate.cache_write_tokens as f64 * prices.write;
        Self::from_input_tokens(uncached_tokens as f64 + read_cost + write_cost, prices)
    }

    /// Prices generated tokens. If `prices` has no output price, an output token costs as much as an input token.
    pub fn from_output(output_tokens: u64, prices: &Prices) -> Self {
        let price_ratio = match (prices.output, prices.input) {
            (Some(output_price), Some(input_price)) if input_price > 0.0 => output_price / input_price,
            _ => 1.0,
        };
        let output_price = prices.input.map_or(0.0, |input_price| prices.output.unwrap_or(input_price));
        let dollars = output_tokens as f64 * output_price / TOKENS_PER_PRICE_UNIT;
        Self { tokens: output_tokens as f64 * price_ratio, dollars }
    }

    /// Returns how much more `token_count` tokens cost as a cache miss than as a cache hit.
    pub fn from_cache_miss(token_count: u64, prices: &Prices) -> Self {
        let prompt = CacheEstimate { prompt_tokens: token_count, ..CacheEstimate::default() };
        let miss_cost = Self::from_prompt(&CacheEstimate { cache_write_tokens: token_count, ..prompt }, prices);
        let hit_cost = Self::from_prompt(&CacheEstimate { cached_tokens: token_count, ..prompt }, prices);
        miss_cost - hit_cost
    }

    /// Orders amounts by dollars, and those with equal dollars, such as the unpriced ones, by tokens.
    pub fn compare(&self, other: &Self) -> Ordering {
        self.dollars.total_cmp(&other.dollars).then(self.tokens.total_cmp(&other.tokens))
    }

    /// Returns `self` as a fraction of `whole`: by dollars if `whole` has any, and otherwise by tokens.
    pub fn get_fraction_of(&self, whole: Self) -> f64 {
        if whole.dollars > 0.0 { self.dollars / whole.dollars } else { self.tokens / whole.tokens.max(1.0) }
    }

    /// Replaces a negative amount by zero.
    pub fn clamp_to_zero(self) -> Self {
        Self { tokens: self.tokens.max(0.0), dollars: self.dollars.max(0.0) }
    }

    pub(super) fn from_input_tokens(tokens: f64, prices: &Prices) -> Self {
        Self { tokens, dollars: tokens * prices.input.unwrap_or(0.0) / TOKENS_PER_PRICE_UNIT }
    }
}

impl CacheEstimate {
    /// Returns the cost of the prompt in uncached input tokens, for comparing candidate plans.
    pub fn cost(&self, prices: &Prices) -> f64 {
        Cost::from_prompt(self, prices).tokens
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, dollars: self.dollars + other.dollars }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { tokens: self.tokens - other.tokens, dollars: self.dollars - other.dollars }
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { tokens: self.tokens * factor, dollars: self.dollars * factor }
    }
}
