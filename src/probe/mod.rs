//! Measures an upstream's rules with requests of its own, and compares them with a profile.
//!
//! Each check sends a few requests that differ in one respect, and reads only their statuses and token counts, so it
//! does not depend on what the model answers. A check that gets no clear evidence leaves the profile's rule as it is.

mod cache;
mod client;
mod dialects;
mod late_system;
mod reasoning;
mod report;
mod request;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use self::client::ProbeClient;
pub use self::client::{MAX_INPUT_TOKENS, MAX_REQUEST_COUNT};
pub use self::report::ProbeReport;
pub use self::request::OUTPUT_TOKEN_LIMIT;
use crate::config::{Route, Secret};
use crate::profile::ModelRules;
use crate::transcript::Dialect;

pub struct ProbeOptions {
    pub route: Arc<Route>,
    pub model: String,
    pub key: Option<Secret>,
    /// How long to wait before a request that missed the cache is sent again.
    pub cache_delay: Duration,
}

/// The state of one run.
struct Probe {
    client: ProbeClient,
    /// The profile's rules, which the checks correct.
    rules: ModelRules,
    /// The dialect in which the checks run.
    dialect: Dialect,
    cache_delay: Duration,
    observations: Vec<String>,
}

impl ProbeOptions {
    pub fn resolve_rules(&self) -> Arc<ModelRules> {
        self.route.profile.resolve_rules(&self.model, &BTreeSet::new())
    }
}

/// Runs every check. It fails only if the upstream accepts a minimal request in no dialect.
pub async fn probe_upstream(options: &ProbeOptions) -> anyhow::Result<ProbeReport> {
    let expected_rules = options.resolve_rules();
    let mut probe = Probe {
        client: ProbeClient::new(options),
        rules: (*expected_rules).clone(),
        dialect: expected_rules.select_dialect(Dialect::DEFAULT, false),
        cache_delay: options.cache_delay,
        observations: Vec::new(),
    };
    let unlisted_dialects = probe.check_dialects().await?;
    let cached_word_count = probe.check_cache().await;
    probe.check_unlisted_dialects(unlisted_dialects, cached_word_count).await;
    probe.check_stream_usage().await;
    probe.check_late_system(cached_word_count).await;
    probe.check_developer_role().await;
    probe.check_reasoning().await;
    Ok(ProbeReport::new(options, &expected_rules, probe))
}

impl Probe {
    fn record_observation(&mut self, topic: &str, text: impl std::fmt::Display) {
        self.observations.push(format!("{topic}: {text}"));
    }
}
