//! Checks how the upstream reports token counts.

use serde_json::{Value, json};

use super::Probe;
use super::cache::CacheSample;
use super::request::{ProbeRequest, QUESTION, build_message};

impl Probe {
    /// If the rules find no count of cached tokens in `sample`, looks for a field with `cache` in its path that grew
    /// by more than half of the prompt. Adds that path to the rules, and its values to `sample`.
    pub(super) fn discover_cached_path(&mut self, sample: &mut CacheSample) {
        let (None, Some(prompt_tokens)) = (sample.warm.usage.cached_tokens, sample.warm.usage.prompt_tokens) else {
            return;
        };
        let cold_counts = list_counts(&sample.cold.body);
        let find_cold_count = |path: &str| cold_counts.iter().find(|(other, _)| other == path).map(|(_, count)| *count);
        let is_cached_count = |(path, count): &(String, u64)| {
            let growth = count.saturating_sub(find_cold_count(path).unwrap_or(0));
            path.to_ascii_lowercase().contains("cache") && growth > prompt_tokens / 2 && *count <= prompt_tokens
        };
        if let Some((path, count)) = list_counts(&sample.warm.body).into_iter().find(is_cached_count) {
            (sample.cold.usage.cached_tokens, sample.warm.usage.cached_tokens) = (find_cold_count(&path), Some(count));
            self.rules.usage.cached.push(path);
        }
    }

    /// Records what `sample`, which is a hit, shows about the count of cached tokens.
    pub(super) fn record_cache_usage(&mut self, sample: &CacheSample) {
        let is_omitted_on_miss = sample.cold.usage.cached_tokens.is_none();
        self.rules.usage.absent_is_zero |= is_omitted_on_miss;
        self.record_observation(
            "usage",
            if is_omitted_on_miss { "cached tokens are reported only on a hit" } else { "cached tokens are reported" },
        );
    }

    pub(super) async fn check_stream_usage(&mut self) {
        let mut request = ProbeRequest::new(self.dialect, [build_message("user", QUESTION)]);
        let variants = [
            (json!({"stream": true}), "reported"),
            (json!({"stream": true, "stream_options": {"include_usage": true}}), "reported only on request"),
        ];
        for (fields, text) in variants {
            request.fields = fields;
            match self.send_request(&request).await {
                Ok(reply) if reply.usage.prompt_tokens.is_none() => {}
                Ok(_) => return self.record_observation("usage in a stream", text),
                Err(failure) => {
                    return self.record_observation("usage in a stream", format_args!("not measured ({failure})"));
                }
            }
        }
        self.record_observation("usage in a stream", "not reported");
    }
}

/// Lists the dotted path and the value of each non-negative integer in the nested objects of `value`.
fn list_counts(value: &Value) -> Vec<(String, u64)> {
    let mut counts = Vec::new();
    for (key, member) in value.as_object().into_iter().flatten() {
        counts.extend(member.as_u64().map(|count| (key.clone(), count)));
        counts.extend(list_counts(member).into_iter().map(|(path, count)| (format!("{key}.{path}"), count)));
    }
    counts
}
