//! Automatic and breakpoint-based prefix caching. Entries last until `MockProvider::expire_cache` is called.

use std::collections::HashSet;

use serde::Serialize;

use super::prompt::{CacheTtl, RenderedPrompt, chain_hash};
use super::rules::CacheRules;

pub const BYTES_PER_TOKEN: usize = 4;
/// The number of block positions that a cache breakpoint searches backwards, including its own.
const LOOKBACK_POSITIONS: usize = 20;

/// Token counts. `prompt` includes `cached` and `written`, and `written` includes `written_one_hour`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub written: usize,
    pub written_one_hour: usize,
    pub output: usize,
}

/// Hashes of the cached prefixes. Each hash is seeded with a scope that covers the API key and the model.
#[derive(Default)]
pub struct Cache(HashSet<u64>);

impl Cache {
    /// Automatic caching: any previously seen prefix is a hit, rounded down to whole blocks.
    pub fn lookup_automatic(&mut self, scope: u64, prompt: &RenderedPrompt, rules: &CacheRules) -> Usage {
        let rendered: String = prompt.segments.iter().map(|segment| segment.rendered.as_str()).collect();
        let (mut hash, mut cached) = (scope, 0);
        for block in rendered.as_bytes().chunks_exact(rules.block * BYTES_PER_TOKEN) {
            hash = chain_hash(hash, block);
            cached += if self.0.insert(hash) { 0 } else { rules.block };
        }
        Usage {
            prompt: prompt.token_count(),
            cached: if cached < rules.minimum { 0 } else { cached },
            ..Usage::default()
        }
    }

    /// Explicit caching: entries are written only at breakpoints, and an entry is a hit only if a breakpoint
    /// follows it within `LOOKBACK_POSITIONS`.
    pub fn lookup_at_breakpoints(&mut self, scope: u64, prompt: &RenderedPrompt, rules: &CacheRules) -> Usage {
        struct Prefix {
            hash: u64,
            tokens: usize,
            position: usize,
            breakpoint: Option<CacheTtl>,
        }
        let (mut hash, mut bytes, mut position) = (scope, 0, 0);
        let mut prefixes = Vec::new();
        for segment in &prompt.segments {
            hash = chain_hash(hash, &segment.rendered);
            bytes += segment.rendered.len();
            position += usize::from(!segment.continues_run);
            prefixes.push(Prefix { hash, tokens: bytes / BYTES_PER_TOKEN, position, breakpoint: segment.breakpoint });
        }
        let breakpoints: Vec<&Prefix> =
            prefixes.iter().filter(|prefix| prefix.breakpoint.is_some() && prefix.tokens >= rules.minimum).collect();
        let is_within_lookback = |prefix: &Prefix| {
            breakpoints.iter().any(|breakpoint| {
                prefix.tokens <= breakpoint.tokens && breakpoint.position < prefix.position + LOOKBACK_POSITIONS
            })
        };
        let cached = prefixes
            .iter()
            .rfind(|prefix| self.0.contains(&prefix.hash) && is_within_lookback(prefix))
            .map_or(0, |prefix| prefix.tokens);
        let written_for = |ttl| {
            breakpoints
                .iter()
                .rfind(|prefix| prefix.breakpoint >= Some(ttl))
                .map_or(0, |prefix| prefix.tokens.saturating_sub(cached))
        };
        self.0.extend(breakpoints.iter().map(|prefix| prefix.hash));
        Usage {
            prompt: prompt.token_count(),
            cached,
            written: written_for(CacheTtl::FiveMinutes),
            written_one_hour: written_for(CacheTtl::OneHour),
            output: 0,
        }
    }
}
