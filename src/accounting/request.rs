//! The cost of one request that the upstream answered.

use super::delivery::{CacheDelivery, scale_count};
use super::{CacheMisses, Cost, TokenBreakdown};
use crate::cache;
use crate::transcript::{CacheBreak, CacheEstimate, Issuer, Mode, Repair, Turn, Usage};

/// The cost of one request, from its reported usage if there is any, and the estimated cost of its alternatives.
pub struct RequestCost<'a> {
    pub turn: &'a Turn,
    /// The token counts that the upstream reported.
    pub usage: Usage,
    /// The cache estimate for the prompt that was sent upstream.
    pub sent_estimate: CacheEstimate,
    /// The cost of the prompt that was sent upstream.
    pub prompt: Cost,
    /// The cost of the generated tokens.
    output: Cost,
    /// The cost of the client's unmodified prompt. Zero for an internal request.
    pub direct: Cost,
    /// The part of `prompt` that is restored reasoning.
    pub restored_reasoning: Cost,
    /// In `observe` mode, the amount that `faithful` mode would have saved. Zero in the other modes.
    pub potential_saving: Cost,
    pub cache_break: Option<CacheBreak>,
    pub misses: CacheMisses,
    pub(super) delivery: CacheDelivery,
}

impl<'a> RequestCost<'a> {
    pub fn new(turn: &'a Turn, usage: &Usage) -> Self {
        Self::with_cache_break(turn, usage, turn.report.cache_break)
    }

    /// As [`new`](Self::new), with `cache_break` in place of the one that `turn` recorded.
    pub fn with_cache_break(turn: &'a Turn, usage: &Usage, cache_break: Option<CacheBreak>) -> Self {
        let report = &turn.report;
        let sent_estimate = cache::get_sent_estimate(turn);
        let delivery = CacheDelivery::new(sent_estimate, usage);
        let price_prompt = |tokens: CacheEstimate| Cost::from_prompt(&tokens, &report.prices);
        let prompt = price_prompt(delivery.billed);
        let mut cost = Self {
            turn,
            usage: *usage,
            sent_estimate,
            prompt,
            output: Cost::from_output(usage.output_tokens.unwrap_or(0), &report.prices),
            direct: Cost::default(),
            restored_reasoning: Cost::default(),
            potential_saving: prompt - price_prompt(delivery.correct_alternative(&report.projected)),
            cache_break,
            misses: CacheMisses::new(&delivery, cache_break),
            delivery,
        };
        if !cost.is_internal() {
            cost.direct = price_prompt(delivery.correct_alternative(&report.direct));
            if !cost.is_observed() {
                cost.restored_reasoning = price_prompt(delivery.scale(&report.restored_reasoning));
            }
        }
        cost
    }

    /// Returns no tokens and no cost, for a request that the upstream refused or has not answered.
    pub fn unbilled(turn: &'a Turn) -> Self {
        let (sent_estimate, usage, no_cost) = (CacheEstimate::default(), Usage::default(), Cost::default());
        Self {
            turn,
            usage,
            sent_estimate,
            prompt: no_cost,
            output: no_cost,
            direct: no_cost,
            restored_reasoning: no_cost,
            potential_saving: no_cost,
            cache_break: None,
            misses: CacheMisses::default(),
            delivery: CacheDelivery::new(sent_estimate, &usage),
        }
    }

    /// Whether the request was forwarded unchanged, in `observe` mode.
    pub fn is_observed(&self) -> bool {
        self.turn.target.mode == Mode::Observe
    }

    /// Whether refrain issued the request itself, so that all of its cost counts against the saving.
    pub fn is_internal(&self) -> bool {
        self.is_summary() || self.is_ping()
    }

    /// Whether the request asked for a compaction summary.
    pub fn is_summary(&self) -> bool {
        self.turn.lineage.issuer == Issuer::Summary
    }

    /// Whether the model has a price in dollars.
    pub fn is_priced(&self) -> bool {
        self.turn.report.prices.input.is_some()
    }

    /// The amount to compare with `direct`: the prompt, and the output of an internal request.
    pub fn total(&self) -> Cost {
        if self.is_internal() { self.prompt + self.output } else { self.prompt }
    }

    /// The cost of the output for the client, which is the same with or without refrain.
    pub fn client_output(&self) -> Cost {
        if self.is_internal() { Cost::default() } else { self.output }
    }

    /// What the upstream charges for the request: [`total`](Self::total) plus [`client_output`](Self::client_output).
    pub fn billed_total(&self) -> Cost {
        self.prompt + self.output
    }

    /// `direct` minus [`total`](Self::total). Negative if the request cost more through refrain.
    pub fn net_saving(&self) -> Cost {
        self.direct - self.total()
    }

    /// The total that the request would have had if `faithful` mode had replaced `observe` mode.
    pub fn repaired_total(&self) -> Cost {
        self.total() - self.potential_saving
    }

    /// The total of a summary request, and zero for any other request.
    pub fn summary_cost(&self) -> Cost {
        if self.is_summary() { self.total() } else { Cost::default() }
    }

    /// The new repairs in the prompt that was sent. Empty in `observe` mode, which only reports repairs.
    pub fn applied_repairs(&self) -> &[Repair] {
        if self.is_observed() { &[] } else { &self.turn.report.repairs }
    }

    /// The estimated number of cached tokens, scaled to the reported prompt size. Zero unless the upstream reported
    /// both prompt tokens and cached tokens.
    pub fn expected_cached_tokens(&self) -> f64 {
        match (self.usage.prompt_tokens, self.usage.cached_tokens) {
            (Some(prompt_tokens), Some(_)) if self.sent_estimate.prompt_tokens > 0 && !self.is_ping() => {
                self.sent_estimate.cached_tokens as f64 / self.sent_estimate.prompt_tokens as f64 * prompt_tokens as f64
            }
            _ => 0.0,
        }
    }

    /// The number of the client's tokens that hit the cache in the projected prompt, and miss it in the unmodified one.
    pub fn repair_gain_tokens(&self) -> u64 {
        let report = &self.turn.report;
        let cached_client_tokens =
            report.projected.cached_tokens.saturating_sub(report.restored_reasoning.cached_tokens);
        cached_client_tokens.min(report.direct.prompt_tokens).saturating_sub(report.direct.cached_tokens)
    }

    /// Divides the tokens of the prompt that was sent into cache hits and misses.
    pub fn token_breakdown(&self) -> TokenBreakdown {
        let gain_tokens = if self.is_observed() { 0 } else { self.repair_gain_tokens() };
        // The breakdown is in estimated tokens, and these two misses are in the upstream's.
        let to_estimated = |token_count| scale_count(token_count, self.delivery.token_scale.recip());
        let (expired, provider) = (to_estimated(self.misses.expired), to_estimated(self.misses.provider));
        TokenBreakdown::new(&self.sent_estimate, gain_tokens, CacheMisses { expired, provider, ..self.misses })
    }
}
