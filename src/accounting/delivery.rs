//! Corrects the cache model's estimates by the usage that the upstream reported.

use crate::transcript::{CacheEstimate, Usage};

/// The estimate for a prompt that was sent, and the tokens that the upstream billed for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheDelivery {
    sent_estimate: CacheEstimate,
    /// `sent_estimate` in the upstream's tokens.
    pub expected: CacheEstimate,
    /// The reported counts. A count that was not reported is derived from `expected`.
    pub billed: CacheEstimate,
    /// The upstream's token count as a multiple of the estimated one.
    pub token_scale: f64,
}

impl CacheDelivery {
    pub fn new(sent_estimate: CacheEstimate, usage: &Usage) -> Self {
        // Some gateways send zeros in place of counts that they do not know.
        let Some(prompt_tokens) = usage.prompt_tokens.filter(|&token_count| token_count > 0) else {
            return Self { sent_estimate, expected: sent_estimate, billed: sent_estimate, token_scale: 1.0 };
        };
        let token_scale = prompt_tokens as f64 / sent_estimate.prompt_tokens.max(1) as f64;
        let expected = CacheEstimate { prompt_tokens, ..scale_estimate(&sent_estimate, token_scale) };
        let cached_tokens = usage.cached_tokens.unwrap_or(expected.cached_tokens);
        let mut billed = replace_cache_use(&expected, cached_tokens, get_write_fraction(&sent_estimate));
        if let Some(written_tokens) = usage.cache_write_tokens {
            billed.cache_write_tokens = written_tokens.min(prompt_tokens - billed.cached_tokens);
        }
        Self { sent_estimate, expected, billed, token_scale }
    }

    /// Converts `estimate` to the upstream's tokens.
    pub fn scale(&self, estimate: &CacheEstimate) -> CacheEstimate {
        scale_estimate(estimate, self.token_scale)
    }

    /// Returns what the upstream would have billed for another prompt, sent in place of this one, for which the cache
    /// model gives `estimate`.
    pub fn correct_alternative(&self, estimate: &CacheEstimate) -> CacheEstimate {
        if *estimate == self.sent_estimate {
            return self.billed;
        }
        let alternative = self.scale(estimate);
        let (expected_hits, actual_hits) = (self.expected.cached_tokens, self.billed.cached_tokens);
        let diverges_earlier = count_unmatched_tokens(estimate) > count_unmatched_tokens(&self.sent_estimate);
        let cached_tokens = match actual_hits.checked_sub(expected_hits) {
            _ if !is_cacheable(estimate) && is_cacheable(&self.sent_estimate) => 0,
            // The upstream had more than the model knew of. That helps a prompt only as far as its prefix is intact.
            Some(extra_hits) if diverges_earlier => {
                alternative.cached_tokens.saturating_add(extra_hits).min(alternative.cacheable_tokens)
            }
            Some(extra_hits) => alternative.cached_tokens.saturating_add(extra_hits),
            // A hit is a prefix, so a shorter prefix survives a partial miss.
            None if diverges_earlier && alternative.cached_tokens <= expected_hits => {
                alternative.cached_tokens.min(actual_hits)
            }
            None => scale_count(alternative.cached_tokens, actual_hits as f64 / expected_hits as f64),
        };
        let expected_write_fraction = get_write_fraction(&self.sent_estimate);
        let write_scale = if expected_write_fraction > 0.0 {
            get_write_fraction(&self.billed) / expected_write_fraction
        } else {
            1.0
        };
        replace_cache_use(&alternative, cached_tokens, get_write_fraction(estimate) * write_scale)
    }
}

/// Returns the fraction of the tokens that miss the cache that is written to it.
pub(super) fn get_write_fraction(estimate: &CacheEstimate) -> f64 {
    match estimate.prompt_tokens.saturating_sub(estimate.cached_tokens) {
        0 => 1.0,
        missed_tokens => (estimate.cache_write_tokens as f64 / missed_tokens as f64).min(1.0),
    }
}

fn is_cacheable(estimate: &CacheEstimate) -> bool {
    estimate.cached_tokens > 0 || estimate.cache_write_tokens > 0
}

fn count_unmatched_tokens(estimate: &CacheEstimate) -> u64 {
    estimate.prompt_tokens.saturating_sub(estimate.matched_tokens)
}

fn replace_cache_use(estimate: &CacheEstimate, cached_tokens: u64, write_fraction: f64) -> CacheEstimate {
    let cached_tokens = cached_tokens.min(estimate.prompt_tokens);
    let missed_tokens = estimate.prompt_tokens - cached_tokens;
    let cache_write_tokens = scale_count(missed_tokens, write_fraction).min(missed_tokens);
    CacheEstimate { cached_tokens, cache_write_tokens, ..*estimate }
}

fn scale_estimate(estimate: &CacheEstimate, factor: f64) -> CacheEstimate {
    let scaled = CacheEstimate {
        prompt_tokens: scale_count(estimate.prompt_tokens, factor),
        matched_tokens: scale_count(estimate.matched_tokens, factor),
        cacheable_tokens: scale_count(estimate.cacheable_tokens.max(estimate.cached_tokens), factor),
        ..CacheEstimate::default()
    };
    replace_cache_use(&scaled, scale_count(estimate.cached_tokens, factor), get_write_fraction(estimate))
}

pub(super) fn scale_count(token_count: u64, factor: f64) -> u64 {
    (token_count as f64 * factor).round() as u64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Builds the estimate of a prompt of 10,000 tokens whose misses are all written.
    fn build_estimate(matched_tokens: u64, cached_tokens: u64) -> CacheEstimate {
        CacheEstimate {
            prompt_tokens: 10_000,
            matched_tokens,
            cacheable_tokens: matched_tokens,
            cached_tokens,
            cache_write_tokens: 10_000 - cached_tokens,
        }
    }

    fn count_direct_hits(sent: CacheEstimate, reported_hits: u64, direct: CacheEstimate) -> u64 {
        let usage = Usage { prompt_tokens: Some(20_000), cached_tokens: Some(reported_hits), ..Usage::default() };
        CacheDelivery::new(sent, &usage).correct_alternative(&direct).cached_tokens
    }

    #[test]
    fn a_provider_miss_also_limits_the_direct_request() {
        let (repaired, broken) = (build_estimate(9_000, 9_000), build_estimate(2_000, 2_000));
        let hits = [18_000, 6_000, 1_000, 0].map(|reported_hits| count_direct_hits(repaired, reported_hits, broken));
        assert_eq!(hits, [4_000, 4_000, 1_000, 0]);
    }

    #[test]
    fn an_unexpected_hit_helps_the_direct_request_up_to_its_break() {
        assert_eq!(count_direct_hits(build_estimate(9_000, 0), 18_000, build_estimate(2_000, 0)), 4_000);
    }

    #[test]
    fn a_direct_request_without_breakpoints_is_never_cached() {
        let uncacheable = CacheEstimate { prompt_tokens: 10_000, matched_tokens: 9_000, ..CacheEstimate::default() };
        assert_eq!(count_direct_hits(build_estimate(9_000, 9_000), 19_000, uncacheable), 0);
    }

    proptest! {
        #[test]
        fn reads_and_writes_never_exceed_the_prompt(counts: [Option<u64>; 3], hits in [0..=10_000u64, 0..=10_000]) {
            let [prompt_tokens, cached_tokens, cache_write_tokens] = counts;
            let usage = Usage { prompt_tokens, cached_tokens, cache_write_tokens, ..Usage::default() };
            let [sent, direct] = hits.map(|hit_count| build_estimate(hit_count, hit_count));
            let delivery = CacheDelivery::new(sent, &usage);
            for tokens in [delivery.billed, delivery.correct_alternative(&direct)] {
                prop_assert!(tokens.cached_tokens + tokens.cache_write_tokens <= tokens.prompt_tokens);
            }
        }
    }
}
