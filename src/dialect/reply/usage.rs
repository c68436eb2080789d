//! Reads and writes token counts.

use crate::json::{Json, Object};
use crate::profile::UsageRules;
use crate::transcript::{Dialect, Usage};

/// The layout of a dialect's `usage` object. Paths are dotted and relative to that object.
pub struct UsageFormat {
    pub prompt_path: &'static str,
    pub cache_read_path: &'static str,
    pub cache_write_path: &'static str,
    pub output_path: &'static str,
    pub reasoning_path: &'static str,
    /// The prompt count does not include cache reads and writes.
    pub prompt_excludes_cache: bool,
    /// The object has `total_tokens`.
    pub has_total: bool,
    /// Clients require every count, so an unknown one is written as zero.
    pub requires_all_counts: bool,
    /// Some upstreams put `usage` inside the choice or inside a vendor object.
    pub may_be_nested: bool,
}

impl UsageFormat {
    fn paths(&self) -> [&'static str; 5] {
        [self.prompt_path, self.cache_read_path, self.cache_write_path, self.output_path, self.reasoning_path]
    }
}

/// Collects token counts from whichever events of a reply contain them.
pub struct UsageAccumulator {
    format: &'static UsageFormat,
    rules: UsageRules,
    /// The counts as the upstream reported them, before adjusting for `prompt_excludes_cache`.
    reported: Usage,
}

impl UsageAccumulator {
    pub fn new(dialect: Dialect, rules: UsageRules) -> Self {
        Self { format: dialect.format().usage_format(), rules, reported: Usage::default() }
    }

    /// Reads the counts in `event`, a stream event or a whole reply. They are cumulative, and replace earlier ones.
    pub fn read_counts(&mut self, event: &Object) {
        let usage = match event.get_non_empty("usage") {
            Some(usage) => usage.to_object(),
            None if self.format.may_be_nested => find_nested_usage(event).unwrap_or_default(),
            None => Object::new(),
        };
        let read_by_profile = |paths: &[String]| paths.iter().find_map(|path| read_count(event, path));
        let [prompt, cached, written, output, reasoning] = self.format.paths().map(|path| read_count(&usage, path));
        // Some upstreams include reasoning tokens only in the total.
        let compute_remainder = || read_count(&usage, "total_tokens")?.checked_sub(prompt?)?.checked_sub(output?);
        let separate_cached = cached.filter(|_| cached > prompt).unwrap_or(0);
        let remainder = compute_remainder().map(|count| count.checked_sub(separate_cached).unwrap_or(count));
        let remainder = remainder.filter(|count| *count > 0 && self.format.has_total);
        self.reported = Usage {
            prompt_tokens: prompt.or(self.reported.prompt_tokens),
            cached_tokens: cached.or_else(|| read_by_profile(&self.rules.cached)).or(self.reported.cached_tokens),
            cache_write_tokens: written
                .or_else(|| read_by_profile(&self.rules.written))
                .or(self.reported.cache_write_tokens),
            output_tokens: output.map(|count| count + remainder.unwrap_or(0)).or(self.reported.output_tokens),
            reasoning_tokens: reasoning.or(remainder).or(self.reported.reasoning_tokens),
        };
    }

    pub fn to_usage(&self) -> Usage {
        let Usage { mut prompt_tokens, mut cached_tokens, cache_write_tokens, .. } = self.reported;
        // A cached count above the prompt's shows that this upstream counts the two separately.
        if self.format.prompt_excludes_cache || cached_tokens > prompt_tokens {
            prompt_tokens = prompt_tokens.map(|count| {
                count.saturating_add(cached_tokens.unwrap_or(0)).saturating_add(cache_write_tokens.unwrap_or(0))
            });
        }
        if self.rules.absent_is_zero && prompt_tokens.is_some() {
            cached_tokens = cached_tokens.or(Some(0));
        }
        // OpenRouter can report the same tokens as both read and written.
        let uncached_tokens = prompt_tokens.unwrap_or(u64::MAX).saturating_sub(cached_tokens.unwrap_or(0));
        let cache_write_tokens = cache_write_tokens.map(|count| count.min(uncached_tokens));
        Usage { prompt_tokens, cached_tokens, cache_write_tokens, ..self.reported }
    }
}

fn find_nested_usage(event: &Object) -> Option<Object> {
    const QUOTED_KEY: &[u8] = b"\"usage\"";
    let mentions_usage = |value: &&Json| value.inner_bytes().windows(QUOTED_KEY.len()).any(|key| key == QUOTED_KEY);
    let get_usage = |value: &Json| value.get_path(if value.is_array() { "0.usage" } else { "usage" });
    Some(event.iter().map(|(_, value)| value).filter(mentions_usage).find_map(get_usage)?.to_object())
}

fn read_count(object: &Object, path: &str) -> Option<u64> {
    match path.split_once('.') {
        Some((key, rest)) => object.get(key)?.get_path(rest)?.deserialize_as(),
        None => object.get(path)?.deserialize_as(),
    }
}

/// Writes the `usage` object of `dialect`. Unknown counts are omitted unless clients require them.
pub fn write_usage(dialect: Dialect, usage: &Usage) -> Json {
    let format = dialect.format().usage_format();
    let (mut prompt, output) = (usage.prompt_tokens.unwrap_or(0), usage.output_tokens.unwrap_or(0));
    let total = format.has_total.then(|| Json::from_value(&prompt.saturating_add(output)));
    if format.prompt_excludes_cache {
        prompt = prompt
            .saturating_sub(usage.cached_tokens.unwrap_or(0))
            .saturating_sub(usage.cache_write_tokens.unwrap_or(0));
    }
    let counts = [Some(prompt), usage.cached_tokens, usage.cache_write_tokens, Some(output), usage.reasoning_tokens];
    let mut object = Object::new();
    for (path, count) in format.paths().into_iter().zip(counts) {
        let Some(count) = count.or(format.requires_all_counts.then_some(0)) else { continue };
        match path.split_once('.') {
            Some((outer_key, key)) => {
                let details = object.get(outer_key).map(Json::to_object).unwrap_or_default();
                object.set(outer_key, details.with(key, Json::from_value(&count)));
            }
            None => object.set(path, Json::from_value(&count)),
        }
    }
    object.with_optional("total_tokens", total).into()
}
