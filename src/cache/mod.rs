//! Models of providers' prompt caches, which estimate how many tokens of a prompt are read from and
//! written to a cache.

mod boundaries;
mod index;
mod lifetime;
mod pauses;
mod preamble_set;
mod prompt;
mod prompt_set;
mod read_rates;
mod templates;

use jiff::Timestamp;

pub use boundaries::{PromptBoundaries, extend_hash, iter_line_ends};
pub use index::{DirectRecord, PrefixIndex, PrefixObservation};
pub use lifetime::EntryAge;
pub use pauses::{MAX_PAUSE_LIFETIMES, Pause, PauseClass, PauseObservation, PauseSample, PauseStatistics, ReturnCurve};
pub use preamble_set::{PreambleSample, PreambleSegments, PreambleSet};
pub use prompt::{Divergence, MeasuredPrompt, PromptView, count_update_bytes, get_reasoning_source};
pub use prompt_set::{PrefixMatch, PromptRecord, PromptSet, SavedPrefixes};
pub use read_rates::{ReadCounts, ReadRates, WriteOutcomes};
pub use templates::{LineStreaks, TemplateObservation, Templates};

use crate::profile::{CacheModel, CacheRules};
use crate::transcript::{CacheEstimate, Mode, PromptPosition, Turn, Usage};

/// The prompt bytes per token that are assumed until the upstream has reported usage.
pub const DEFAULT_BYTES_PER_TOKEN: f32 = 4.0;

/// A shorter prompt is not used for calibration, because it consists mostly of chat template tokens.
const MIN_CALIBRATION_TOKENS: u64 = 200;
/// A calibrated ratio is clamped to these bounds, in case the upstream reports an implausible count.
const MIN_BYTES_PER_TOKEN: f32 = 1.5;
const MAX_BYTES_PER_TOKEN: f32 = 6.0;

/// Estimates the behavior of one upstream's cache at the time `now`.
#[derive(Clone, Copy)]
pub struct CacheEstimator<'a> {
    pub rules: &'a CacheRules,
    pub now: Timestamp,
    pub bytes_per_token: f32,
}

/// A prompt that the upstream has already processed, and the age of its cache entry.
#[derive(Clone, Copy)]
pub struct CachedPrompt<'a> {
    pub prompt: PromptView<'a>,
    pub age: EntryAge,
}

impl CacheEstimator<'_> {
    pub fn estimate_tokens(&self, byte_count: u64) -> u64 {
        (byte_count as f64 / f64::from(self.bytes_per_token)).round() as u64
    }

    /// Estimates the cache usage of `prompt`, given the `cached_prompts` that preceded it.
    /// `has_breakpoints` says whether the request has cache breakpoints, without which some providers
    /// cache nothing.
    pub fn estimate_usage(
        &self,
        prompt: &MeasuredPrompt,
        cached_prompts: &[CachedPrompt],
        has_breakpoints: bool,
    ) -> CacheEstimate {
        let prompt_tokens = self.estimate_tokens(prompt.get_total_bytes());
        let is_cacheable = self.rules.model != CacheModel::None
            && (has_breakpoints || !self.rules.requires_breakpoints())
            && prompt_tokens >= self.rules.min_tokens;
        let mut estimate = CacheEstimate { prompt_tokens, ..CacheEstimate::default() };
        for cached_prompt in cached_prompts {
            let divergence = prompt.prompt.find_divergence(&cached_prompt.prompt);
            let hit_tokens = if is_cacheable { self.estimate_hit_tokens(prompt, divergence) } else { 0 };
            estimate.matched_tokens =
                estimate.matched_tokens.max(self.estimate_tokens(prompt.count_matched_bytes(divergence)));
            estimate.cacheable_tokens = estimate.cacheable_tokens.max(hit_tokens);
            estimate.cached_tokens = estimate.cached_tokens.max(self.count_live_tokens(cached_prompt.age, hit_tokens));
        }
        if is_cacheable {
            estimate.cache_write_tokens = prompt_tokens - estimate.cached_tokens;
        }
        estimate
    }

    /// Adds to `estimate` the hits of `prompt` on the earlier prompts in `matches`.
    pub fn add_index_hits<'m>(
        &self,
        estimate: &mut CacheEstimate,
        prompt: &MeasuredPrompt,
        boundaries: &PromptBoundaries,
        matches: impl IntoIterator<Item = PrefixMatch<'m>>,
    ) {
        let is_cacheable = estimate.cached_tokens + estimate.cache_write_tokens > 0;
        for found in matches {
            let hit_tokens = match &found.entry.saved {
                _ if !is_cacheable => 0,
                Some(saved) => saved.find_longest(boundaries).map_or(0, |end| self.estimate_entry_tokens(end.offset)),
                None => {
                    self.estimate_hit_tokens(prompt, prompt.locate_divergence(found.boundary, found.is_whole_prompt()))
                }
            };
            estimate.matched_tokens = estimate.matched_tokens.max(self.estimate_tokens(found.boundary.offset));
            estimate.cacheable_tokens = estimate.cacheable_tokens.max(hit_tokens);
            estimate.cached_tokens = estimate.cached_tokens.max(self.count_live_tokens(found.entry.age, hit_tokens));
        }
        if is_cacheable {
            estimate.cache_write_tokens = estimate.prompt_tokens.saturating_sub(estimate.cached_tokens);
        }
    }

    /// Returns the tokens that a cache entry for a prefix of `byte_count` bytes holds: 0 below the cache's minimum.
    pub fn estimate_entry_tokens(&self, byte_count: u64) -> u64 {
        let block_size = self.rules.block_tokens.max(1);
        let token_count = self.estimate_tokens(byte_count) / block_size * block_size;
        if token_count >= self.rules.min_tokens { token_count } else { 0 }
    }

    fn estimate_hit_tokens(&self, prompt: &MeasuredPrompt, divergence: Divergence) -> u64 {
        let block_size = self.rules.block_tokens.max(1);
        // A cache of entries stores one at the end of each request. It also stores one at each block
        // boundary if it has blocks, and otherwise after the tools and after the system prompt.
        let byte_count = match divergence.position {
            _ if self.rules.model == CacheModel::Prefix || divergence.is_extension || block_size > 1 => {
                prompt.count_matched_bytes(divergence)
            }
            PromptPosition::Tool(_) => 0,
            PromptPosition::System(_) => prompt.get_start_offset(PromptPosition::System(0)),
            PromptPosition::Message(_) => prompt.get_start_offset(PromptPosition::Message(0)),
        };
        self.estimate_entry_tokens(byte_count)
    }
}

/// Returns the cache estimate for the body that was actually sent upstream.
pub fn get_sent_estimate(turn: &Turn) -> CacheEstimate {
    if turn.target.mode == Mode::Observe { turn.report.direct } else { turn.report.projected }
}

/// Returns the bytes per token of `turn`, corrected by the prompt token count in `usage`.
pub fn calibrate_bytes_per_token(turn: &Turn, usage: &Usage) -> f32 {
    let previous_ratio =
        if turn.report.bytes_per_token > 0.0 { turn.report.bytes_per_token } else { DEFAULT_BYTES_PER_TOKEN };
    let estimated_tokens = get_sent_estimate(turn).prompt_tokens;
    match usage.prompt_tokens {
        Some(reported_tokens) if reported_tokens > 0 && estimated_tokens >= MIN_CALIBRATION_TOKENS => {
            (previous_ratio * estimated_tokens as f32 / reported_tokens as f32)
                .clamp(MIN_BYTES_PER_TOKEN, MAX_BYTES_PER_TOKEN)
        }
        _ => previous_ratio,
    }
}
