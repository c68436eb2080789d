//! Writes a log line for each request, and updates the Prometheus metrics.

mod activity;
mod counters;
mod endpoints;
mod losses;
mod metrics;
mod request_log;
mod savings;
#[cfg(test)]
mod tests;
pub(crate) mod text;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use parking_lot::Mutex;

pub use self::activity::{Activity, InFlightGuard, InFlightRequest, Refusals};
pub use self::endpoints::{EndpointCounters, EndpointSample};
use self::metrics::Metrics;
use self::text::Escaped;
use crate::accounting::{RequestCost, SavingsTotals};
use crate::config::LogFormat;
use crate::store::StoreHealth;
use crate::transcript::{Dialect, FinishStatus, Issuer, SessionId, Turn, Usage};

/// The status that is recorded if the client disconnects before the response starts, as in nginx.
const CLIENT_CLOSED_REQUEST: u16 = 499;
/// A longer model name is truncated in the log, and is not used as a metric label.
const MAX_MODEL_NAME_BYTES: usize = 96;

#[derive(Default)]
pub struct Telemetry {
    pub activity: Arc<Activity>,
    format: LogFormat,
    metrics: Metrics,
    savings: Mutex<SavingsTotals>,
    /// The names of the routes for which the usage hint has been logged.
    hinted_routes: Mutex<HashSet<String>>,
    /// The last UTC date on which an exhausted keep-warm budget was logged.
    over_budget_date: Mutex<Option<Date>>,
}

/// The result of one conversation request.
#[derive(Debug)]
pub struct RequestOutcome {
    pub route: String,
    pub profile: String,
    pub dialect: Dialect,
    /// The model name from the client's request. It is untrusted input.
    pub model: String,
    /// The status sent to the client, or 499 if the client disconnected first.
    pub status: u16,
    /// The session and turn of the request. `None` if the request was rejected or forwarded without being parsed.
    pub recorded_turn: Option<(SessionId, Arc<Turn>)>,
    /// How the reply ended. `None` if there was no reply.
    pub finish_status: Option<FinishStatus>,
    pub usage: Usage,
    /// The upstream setting that enables the reporting of cached tokens.
    pub usage_hint: Option<String>,
    /// The time from the last byte of the request until it was sent upstream. Zero if it was never sent.
    pub overhead: Duration,
    /// The time until the upstream's response started.
    pub time_to_first_byte: Option<Duration>,
    /// The time until the response ended.
    pub duration: Duration,
}

/// The reason that a request was retried. The serialized names are metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumIter)]
pub enum RetryReason {
    /// The upstream's error matched a pattern of the profile, which changed the projection options.
    #[strum(serialize = "lesson")]
    LearnedConstraint,
    /// The upstream rejected a repaired request, so the retry omits the optional repairs.
    #[strum(serialize = "unrepaired")]
    RepairsRefused,
    /// The prompt exceeded the context window, and was compacted.
    #[strum(serialize = "overflow")]
    ContextOverflow,
    /// An endpoint was unreachable or busy, so the retry goes to another of the same route.
    #[strum(serialize = "failover")]
    Failover,
    /// The retry goes to another route.
    #[strum(serialize = "fallback")]
    FallbackRoute,
}

/// The reason that a request was sent upstream without its stored history. The serialized names are metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum FallbackReason {
    Store,
    Panic,
}

impl Telemetry {
    pub fn new(format: LogFormat) -> Self {
        Self { format, ..Self::default() }
    }

    /// Logs and counts a finished request. Call it once for each client request, summary request and ping.
    pub fn record_request(&self, outcome: &RequestOutcome) {
        let cost = outcome.compute_cost();
        self.metrics.record_request(outcome, cost.as_ref());
        if let Some(cost) = &cost {
            self.savings.lock().add_request(cost);
        }
        request_log::log_request(self.format, outcome, cost.as_ref());
        if let Some(hint) = &outcome.usage_hint
            && outcome.is_usage_unknown()
        {
            self.log_usage_hint_once(outcome, hint);
        }
    }

    /// Counts a ping that the budget did not allow at `time`, and logs the first one of each day.
    pub fn record_ping_over_budget(&self, route: &str, time: Timestamp) {
        self.metrics.record_ping(route, "over_budget");
        let date = Offset::UTC.to_datetime(time).date();
        if self.over_budget_date.lock().replace(date) != Some(date) {
            tracing::warn!("skipping the keep-warm pings that would exceed --keep-warm-budget for {date} (UTC)");
        }
    }

    pub fn record_retry(&self, route: &str, reason: RetryReason) {
        self.metrics.record_retry(route, reason);
    }

    /// Logs and counts a fallback. `detail` is logged, so it must not contain prompt text.
    pub fn record_fallback(&self, reason: FallbackReason, detail: &dyn Display) {
        self.metrics.record_fallback(reason);
        let reason: &str = reason.into();
        tracing::warn!(reason, "sent a request on without its history: {}", Escaped(&detail.to_string()));
    }

    /// Counts an error response that refrain generated, such as for an exceeded limit or an unreachable upstream.
    pub fn record_failure(&self, code: &'static str) {
        self.metrics.record_failure(code);
    }

    /// Formats the savings since the process started as one log line, without a line terminator.
    pub fn format_savings(&self) -> String {
        savings::format_savings(&self.savings.lock(), self.format)
    }

    /// Encodes all metrics in the Prometheus text format.
    pub fn encode_metrics(
        &self,
        store_health: &StoreHealth,
        endpoints: &[EndpointSample],
    ) -> prometheus::Result<String> {
        self.metrics.encode(store_health, endpoints)
    }

    fn log_usage_hint_once(&self, outcome: &RequestOutcome, hint: &str) {
        let mut hinted_routes = self.hinted_routes.lock();
        if !hinted_routes.contains(&outcome.route) {
            hinted_routes.insert(outcome.route.clone());
            self.metrics.record_usage_hint(outcome, hint);
            tracing::info!(
                route = outcome.route,
                "the upstream reports no cached tokens; it would with {}",
                Escaped(hint)
            );
        }
    }
}

impl RequestOutcome {
    fn is_ping(&self) -> bool {
        self.recorded_turn.as_ref().is_some_and(|(_, turn)| turn.lineage.issuer == Issuer::Ping)
    }

    fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Returns `None` if the request was not parsed, or if it failed and so was not billed.
    fn compute_cost(&self) -> Option<RequestCost<'_>> {
        let (_, turn) = self.recorded_turn.as_ref()?;
        let is_billed =
            self.is_success() && (self.finish_status.is_some() || self.usage.prompt_tokens.is_some() || self.is_ping());
        is_billed.then(|| RequestCost::new(turn, &self.usage))
    }

    /// Whether a complete reply lacks prompt or cached token counts. A partial reply is excluded, because upstreams
    /// send usage at the end of a stream.
    fn is_usage_unknown(&self) -> bool {
        self.is_success()
            && self.finish_status != Some(FinishStatus::Partial)
            && self.usage.prompt_tokens.zip(self.usage.cached_tokens).is_none()
    }
}
