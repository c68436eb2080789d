//! Checks whether the upstream caches, from which size, and at which granularity.

use super::Probe;
use super::client::{ProbeReply, ProbeResult, allow_refusal};
use super::request::{ProbeRequest, generate_text, generate_words};
use crate::profile::{BreakpointRules, BreakpointStyle, CacheModel};

/// The prompt sizes in words. Each is a quarter above a power of two, which providers choose as their minimum.
const PROMPT_SIZES: [usize; 7] = [80, 160, 320, 640, 1280, 2560, 5120];
/// The words by which each prompt of the granularity check is shorter than the first. The gaps double, so that two
/// consecutive hits are one block apart for any block size up to the last offset.
const PREFIX_OFFSETS: [usize; 6] = [0, 11, 31, 70, 150, 310];
/// The words after the common prefix. A server may process a prompt's last tokens again.
const SUFFIX_WORD_COUNT: usize = 24;
/// A smaller common divisor of the hits may be chance.
const MIN_BLOCK_TOKENS: u64 = 8;
/// The rules that `cache_control` has at Anthropic. The probe measures only that a breakpoint is needed.
const DEFAULT_BREAKPOINT_RULES: BreakpointRules =
    BreakpointRules { style: BreakpointStyle::CacheControl, limit: 4, look_back: 20, implicit: false };

/// The replies to a new prompt and to its repetition.
pub(super) struct CacheSample {
    pub cold: ProbeReply,
    pub warm: ProbeReply,
}

/// The range in which the upstream's minimum lies.
struct MinimumRange {
    largest_miss_tokens: u64,
    smallest_hit_tokens: u64,
    hit_word_count: usize,
}

impl CacheSample {
    /// A chat template's own text may be a hit in both replies.
    pub fn is_hit(&self) -> bool {
        self.warm.get_cached_tokens() > self.cold.get_cached_tokens() + SUFFIX_WORD_COUNT as u64
    }
}

impl Probe {
    /// Returns the size in words of a prompt that the upstream caches, if it reported a hit.
    pub(super) async fn check_cache(&mut self) -> Option<usize> {
        self.measure_cache().await.unwrap_or_else(|failure| {
            self.record_observation("cache", format_args!("not measured ({failure})"));
            None
        })
    }

    async fn measure_cache(&mut self) -> ProbeResult<Option<usize>> {
        let breakpoint_request = ProbeRequest::from_text(self.dialect, "");
        if self.rules.cache.breakpoints.is_some()
            && allow_refusal(self.send_request(&breakpoint_request).await)?.is_none()
        {
            self.rules.cache.breakpoints = None;
            self.record_observation("cache breakpoints", "refused");
        }
        let mut range = self.find_minimum().await?;
        if range.is_err() && self.check_explicit_breakpoints().await? {
            range = self.find_minimum().await?;
        }
        let range = match range {
            Ok(range) => range,
            Err(largest_sample) => {
                self.record_missing_hit(&largest_sample);
                return Ok(None);
            }
        };
        self.check_granularity(range.hit_word_count).await?;

        let MinimumRange { largest_miss_tokens, smallest_hit_tokens, hit_word_count } = range;
        let cache = &mut self.rules.cache;
        let expected_minimum = cache.min_tokens.max(cache.block_tokens);
        if expected_minimum <= largest_miss_tokens || cache.min_tokens > smallest_hit_tokens {
            let minimum = (largest_miss_tokens + 1).next_power_of_two().min(smallest_hit_tokens);
            cache.min_tokens = if minimum > cache.block_tokens { minimum } else { 0 };
        }
        let miss =
            if largest_miss_tokens > 0 { format!(", and none for {largest_miss_tokens}") } else { String::new() };
        self.record_observation("cache", format_args!("a hit for a prompt of {smallest_hit_tokens} tokens{miss}"));
        Ok(Some(hit_word_count))
    }

    /// Repeats ever longer prompts until one is a hit. The inner error is the sample of the longest prompt.
    async fn find_minimum(&mut self) -> ProbeResult<Result<MinimumRange, CacheSample>> {
        let (mut largest_miss_tokens, mut index) = (0, 0);
        loop {
            let word_count = PROMPT_SIZES[index];
            let sample = self.send_twice(&ProbeRequest::from_text(self.dialect, &generate_text(word_count))).await?;
            let prompt_tokens = sample.warm.usage.prompt_tokens.unwrap_or(word_count as u64);
            if sample.is_hit() {
                self.record_cache_usage(&sample);
                let range = MinimumRange {
                    largest_miss_tokens,
                    smallest_hit_tokens: prompt_tokens,
                    hit_word_count: word_count,
                };
                return Ok(Ok(range));
            }
            (largest_miss_tokens, index) = (prompt_tokens, index + 1);
            if index == PROMPT_SIZES.len() {
                return Ok(Err(sample));
            }
        }
    }

    /// Returns whether the upstream caches the longest prompt once it has a breakpoint, and if so updates the rules.
    async fn check_explicit_breakpoints(&mut self) -> ProbeResult<bool> {
        if self.rules.cache.breakpoints.is_some() {
            return Ok(false);
        }
        self.rules.cache.breakpoints = Some(DEFAULT_BREAKPOINT_RULES);
        let request = ProbeRequest::from_text(self.dialect, &generate_text(PROMPT_SIZES[PROMPT_SIZES.len() - 1]));
        let is_hit = self.send_twice(&request).await.is_ok_and(|sample| sample.is_hit());
        if is_hit {
            self.record_observation("cache breakpoints", "required; their limit and look-back were not measured");
        } else {
            self.rules.cache.breakpoints = None;
        }
        Ok(is_hit)
    }

    fn record_missing_hit(&mut self, sample: &CacheSample) {
        let usage = sample.warm.usage;
        let text = match (usage.prompt_tokens, usage.cached_tokens) {
            (Some(prompt_tokens), Some(_)) => {
                (self.rules.cache.model, self.rules.cache.breakpoints) = (CacheModel::None, None);
                format!("no hit for a prompt of up to {prompt_tokens} tokens")
            }
            _ => {
                let hint = self.rules.usage.hint.as_ref().map(|hint| format!("; it would with {hint}"));
                format!("not measured (the upstream reports no cached tokens{})", hint.unwrap_or_default())
            }
        };
        self.record_observation("cache", text);
    }

    /// Sends prompts that diverge from a cached one inside its message, after at least `word_count` words.
    async fn check_granularity(&mut self, word_count: usize) -> ProbeResult<()> {
        let longest_prefix = word_count + PREFIX_OFFSETS[PREFIX_OFFSETS.len() - 1];
        let (words, dialect) = (generate_words(longest_prefix), self.dialect);
        let build_request = |offset: usize| {
            let prefix = words[..longest_prefix - offset].join(" ");
            ProbeRequest::from_text(dialect, &format!("{prefix}\n{}", generate_text(SUFFIX_WORD_COUNT)))
        };
        let first_sample = self.send_twice(&build_request(0)).await?;
        if !first_sample.is_hit() {
            self.record_observation("cache granularity", "not measured (a repeated prompt was not a hit)");
            return Ok(());
        }
        // The prefixes get shorter, so a server that keeps only its last prompt has each of them.
        let mut hits = Vec::new();
        for offset in PREFIX_OFFSETS {
            let cached_tokens = self.send_request(&build_request(offset)).await?.get_cached_tokens();
            if cached_tokens > first_sample.cold.get_cached_tokens() + SUFFIX_WORD_COUNT as u64 {
                hits.push(cached_tokens);
            } else if hits.is_empty() && offset > 0 {
                self.rules.cache.model = CacheModel::Entries;
                self.record_observation("cache granularity", "a prompt that diverges inside a message is not a hit");
                return Ok(());
            }
        }
        self.rules.cache.model = CacheModel::Prefix;
        if hits.len() < PREFIX_OFFSETS.len() - 1 {
            self.record_observation("cache granularity", "a common prefix is a hit, but not every time");
            return Ok(());
        }
        let divisor = hits.into_iter().fold(0, compute_gcd);
        let block_tokens = if divisor >= MIN_BLOCK_TOKENS { divisor } else { 1 };
        self.rules.cache.block_tokens = block_tokens;
        self.record_observation(
            "cache granularity",
            format_args!("any common prefix is a hit, with a block size of {block_tokens}"),
        );
        Ok(())
    }

    /// Sends `request` twice, and after a miss a third time, because an upstream may write its cache asynchronously.
    pub(super) async fn send_twice(&mut self, request: &ProbeRequest) -> ProbeResult<CacheSample> {
        let mut sample =
            CacheSample { cold: self.send_request(request).await?, warm: self.send_request(request).await? };
        self.discover_cached_path(&mut sample);
        if !sample.is_hit() {
            tokio::time::sleep(self.cache_delay).await;
            sample.warm = self.send_request(request).await?;
            self.discover_cached_path(&mut sample);
        }
        Ok(sample)
    }
}

fn compute_gcd(first: u64, second: u64) -> u64 {
    if second == 0 { first } else { compute_gcd(second, first % second) }
}
