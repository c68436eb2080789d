//! The Prometheus registry. Each label set is resolved once, so recording a request only updates atomics.

use std::sync::Arc;

use parking_lot::RwLock;
use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, Opts, Registry, TextEncoder,
};
use strum::IntoEnumIterator;

use super::counters::{ESTIMATED_COUNTERS, REPORTED_COUNTERS};
use super::endpoints::{EndpointSample, collect_endpoint_metrics};
use super::losses::{LossFamilies, LossSeries};
use super::{CLIENT_CLOSED_REQUEST, FallbackReason, MAX_MODEL_NAME_BYTES, RequestOutcome, RetryReason};
use crate::accounting::{PingOutcome, RequestCost};
use crate::store::StoreHealth;
use crate::transcript::{Cause, FinishStatus, Repair, SectionKind};

/// The maximum number of models, over all routes, that get their own label. Further models share [`OTHER_MODEL`].
pub(super) const MAX_MODEL_LABELS: usize = 50;
const OTHER_MODEL: &str = "other";

pub(super) const LABELS: [&str; 3] = ["route", "profile", "model"];
const STATUS_LABELS: [&str; 6] = ["2xx", "3xx", "4xx", "429", "499", "5xx"];
const MISS_REASON_LABELS: [&str; 3] = ["changed", "expired", "provider"];

const UPSTREAM_BUCKETS_SECONDS: [f64; 13] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 180.0, 600.0];
const OVERHEAD_BUCKETS_SECONDS: [f64; 12] =
    [5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5];

const VALID_DECLARATION: &str = "metrics are declared once, with valid names and buckets";

pub(super) struct Metrics {
    registry: Registry,
    families: MetricFamilies,
    /// A linear search is fast enough: there are at most [`MAX_MODEL_LABELS`] entries, plus one for each route.
    series: RwLock<Vec<Arc<ModelSeries>>>,
    retries: CounterVec,
    pings: CounterVec,
    fallbacks: CounterVec,
    failures: CounterVec,
    usage_hints: GaugeVec,
}

/// The metric families that have [`LABELS`] and at most one additional label.
struct MetricFamilies {
    requests: CounterVec,
    partial_replies: CounterVec,
    duration: HistogramVec,
    first_byte: HistogramVec,
    overhead: HistogramVec,
    reported: [CounterVec; REPORTED_COUNTERS.len()],
    estimated: [CounterVec; ESTIMATED_COUNTERS.len()],
    saving: [GaugeVec; 2],
    changes: CounterVec,
    repairs: CounterVec,
    relocated_sections: CounterVec,
    breaks: CounterVec,
    lost_tokens: CounterVec,
    missed_tokens: CounterVec,
    losses: LossFamilies,
}

/// The children of [`MetricFamilies`] for one route, profile and model. Each `Vec` is indexed by the additional label.
struct ModelSeries {
    labels: [String; 3],
    requests: Vec<Counter>,
    partial_replies: Counter,
    duration: Histogram,
    first_byte: Histogram,
    overhead: Histogram,
    reported: [Counter; REPORTED_COUNTERS.len()],
    estimated: [Counter; ESTIMATED_COUNTERS.len()],
    saving: [Gauge; 2],
    changes: Vec<Counter>,
    repairs: Vec<Counter>,
    relocated_sections: Vec<Counter>,
    breaks: Vec<Counter>,
    lost_tokens: Vec<Counter>,
    missed_tokens: Vec<Counter>,
    losses: LossSeries,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let registrar = Registrar(&registry);
        registrar
            .gauge("build_info", "The running version.", &["version"])
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .inc();
        let fallbacks = registrar.counter("fallbacks", "Requests sent on without their history.", &["reason"]);
        for reason in FallbackReason::iter() {
            fallbacks.with_label_values(&[<&str>::from(reason)]);
        }
        Self {
            families: MetricFamilies::new(&registrar),
            series: RwLock::default(),
            pings: registrar.counter("pings", "Keep-warm pings that were due.", &["route", "outcome"]),
            retries: registrar.counter("retries", "Requests sent again.", &["route", "reason"]),
            fallbacks,
            failures: registrar.counter("failures", "Errors that refrain itself answered with.", &["code"]),
            usage_hints: registrar.gauge(
                "usage_hint_info",
                "The setting that would make an upstream report cached tokens.",
                &["route", "profile", "hint"],
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn record_request(&self, outcome: &RequestOutcome, cost: Option<&RequestCost>) {
        let series = self.get_or_create_series(outcome);
        // A ping would distort the request counts, the latencies and the hit rate, so only its cost is shared.
        if outcome.is_ping() {
            self.record_ping(&outcome.route, PingOutcome::from_usage(cost.map(|cost| &cost.usage)).into());
        } else {
            series.record_outcome(outcome);
        }
        if let Some(cost) = cost {
            series.record_cost(cost);
        }
    }

    pub fn record_ping(&self, route: &str, outcome: &str) {
        self.pings.with_label_values(&[route, outcome]).inc();
    }

    pub fn record_retry(&self, route: &str, reason: RetryReason) {
        self.retries.with_label_values(&[route, reason.into()]).inc();
    }

    pub fn record_fallback(&self, reason: FallbackReason) {
        self.fallbacks.with_label_values(&[<&str>::from(reason)]).inc();
    }

    pub fn record_failure(&self, code: &'static str) {
        self.failures.with_label_values(&[code]).inc();
    }

    pub fn record_usage_hint(&self, outcome: &RequestOutcome, hint: &str) {
        self.usage_hints.with_label_values(&[&outcome.route, &outcome.profile, hint]).set(1.0);
    }

    pub fn encode(&self, store_health: &StoreHealth, endpoints: &[EndpointSample]) -> prometheus::Result<String> {
        let registries = [&self.registry, &collect_process_metrics(store_health), &collect_endpoint_metrics(endpoints)];
        TextEncoder::new().encode_to_string(&registries.map(Registry::gather).concat())
    }

    /// Returns the series for the labels of `outcome`. A client can send any model name, so a name becomes a label only
    /// after an upstream has accepted it.
    fn get_or_create_series(&self, outcome: &RequestOutcome) -> Arc<ModelSeries> {
        let own_labels = [outcome.route.as_str(), &outcome.profile, &outcome.model];
        let shared_labels = [outcome.route.as_str(), &outcome.profile, OTHER_MODEL];
        let select_labels = |all_series: &[Arc<ModelSeries>]| {
            let is_valid_name =
                (1..=MAX_MODEL_NAME_BYTES).contains(&outcome.model.len()) && !outcome.model.contains(char::is_control);
            let model_count = all_series.iter().filter(|series| series.labels[2] != OTHER_MODEL).count();
            let gets_own_label = outcome.is_success() && is_valid_name && model_count < MAX_MODEL_LABELS;
            if gets_own_label { own_labels } else { shared_labels }
        };
        let find_series = |all_series: &[Arc<ModelSeries>]| {
            let find_by_labels = |labels: [&str; 3]| all_series.iter().find(|series| series.labels == labels).cloned();
            find_by_labels(own_labels).or_else(|| find_by_labels(select_labels(all_series)))
        };
        if let Some(series) = find_series(&self.series.read()) {
            return series;
        }
        let mut all_series = self.series.write();
        if let Some(series) = find_series(&all_series) {
            return series;
        }
        for reason in RetryReason::iter() {
            self.retries.with_label_values(&[&outcome.route, <&str>::from(reason)]);
        }
        let series = Arc::new(self.families.create_series(select_labels(&all_series)));
        all_series.push(series.clone());
        series
    }
}

impl MetricFamilies {
    fn new(registrar: &Registrar) -> Self {
        let register_counter = |name, help| registrar.counter(name, help, &LABELS);
        let register_counter_by = |label, name, help| registrar.counter(name, help, &[&LABELS[..], &[label]].concat());
        Self {
            requests: register_counter_by("status", "requests", "Requests, by what the client was answered."),
            partial_replies: register_counter("partial_replies", "Replies that broke off, at either end."),
            duration: registrar.histogram("request_duration", "Time until a reply ended.", &UPSTREAM_BUCKETS_SECONDS),
            first_byte: registrar.histogram(
                "first_byte",
                "Time until the upstream's answer began.",
                &UPSTREAM_BUCKETS_SECONDS,
            ),
            overhead: registrar.histogram(
                "overhead",
                "Time from a request's last byte to its sending.",
                &OVERHEAD_BUCKETS_SECONDS,
            ),
            reported: REPORTED_COUNTERS.map(|(name, help, _)| register_counter(name, help)),
            estimated: ESTIMATED_COUNTERS.map(|(name, help, _)| register_counter(name, help)),
            saving: ["estimated_saving_tokens", "estimated_saving_dollars"]
                .map(|name| registrar.gauge(name, "Net saving against going direct. It can be negative.", &LABELS)),
            changes: register_counter_by(
                "cause",
                "client_changes",
                "Requests in which the client changed what it had sent before.",
            ),
            repairs: register_counter_by("kind", "repairs", "Requests that needed a new repair."),
            relocated_sections: register_counter_by(
                "kind",
                "relocated_sections",
                "Sections of data that were moved behind the shared text.",
            ),
            breaks: register_counter_by("cause", "breaks", "Requests that went upstream with a changed prefix."),
            lost_tokens: register_counter_by(
                "cause",
                "estimated_lost_tokens",
                "Tokens that breaks kept from being read from the cache.",
            ),
            missed_tokens: register_counter_by(
                "reason",
                "estimated_missed_tokens",
                "Tokens that were paid for in full a second time.",
            ),
            losses: LossFamilies::new(registrar),
        }
    }

    /// Creates every child at zero, so that `rate()` includes the first break or error.
    fn create_series(&self, labels: [&str; 3]) -> ModelSeries {
        let create_counters = |family: &CounterVec, values: &[&str]| {
            values.iter().map(|&value| family.with_label_values(&[&labels[..], &[value]].concat())).collect()
        };
        let causes: Vec<&str> = Cause::iter_changes().map(Into::into).collect();
        let repairs: Vec<&str> = Repair::iter().map(Into::into).collect();
        let section_kinds: Vec<&str> = SectionKind::iter().map(Into::into).collect();
        ModelSeries {
            labels: labels.map(String::from),
            requests: create_counters(&self.requests, &STATUS_LABELS),
            partial_replies: self.partial_replies.with_label_values(&labels),
            duration: self.duration.with_label_values(&labels),
            first_byte: self.first_byte.with_label_values(&labels),
            overhead: self.overhead.with_label_values(&labels),
            reported: self.reported.each_ref().map(|family| family.with_label_values(&labels)),
            estimated: self.estimated.each_ref().map(|family| family.with_label_values(&labels)),
            saving: self.saving.each_ref().map(|family| family.with_label_values(&labels)),
            changes: create_counters(&self.changes, &causes),
            repairs: create_counters(&self.repairs, &repairs),
            relocated_sections: create_counters(&self.relocated_sections, &section_kinds),
            breaks: create_counters(&self.breaks, &causes),
            lost_tokens: create_counters(&self.lost_tokens, &causes),
            missed_tokens: create_counters(&self.missed_tokens, &MISS_REASON_LABELS),
            losses: self.losses.create_series(labels),
        }
    }
}

impl ModelSeries {
    fn record_outcome(&self, outcome: &RequestOutcome) {
        // An index into `STATUS_LABELS`.
        let status_index = match outcome.status {
            ..300 => 0,
            300..400 => 1,
            429 => 3,
            CLIENT_CLOSED_REQUEST => 4,
            400..500 => 2,
            500.. => 5,
        };
        self.requests[status_index].inc();
        if outcome.finish_status == Some(FinishStatus::Partial) {
            self.partial_replies.inc();
        }
        // `overhead` is zero if the request was never sent.
        if !outcome.overhead.is_zero() {
            self.overhead.observe(outcome.overhead.as_secs_f64());
        }
        // Error responses are fast, and would bias the two latency histograms downward.
        if outcome.is_success() {
            self.duration.observe(outcome.duration.as_secs_f64());
            if let Some(time) = outcome.time_to_first_byte {
                self.first_byte.observe(time.as_secs_f64());
            }
        }
        for (counter, (.., get_increment)) in self.reported.iter().zip(&REPORTED_COUNTERS) {
            increment_counter(counter, get_increment(outcome).unwrap_or(0) as f64);
        }
    }

    fn record_cost(&self, cost: &RequestCost) {
        for (counter, (.., get_increment)) in self.estimated.iter().zip(&ESTIMATED_COUNTERS) {
            increment_counter(counter, get_increment(cost));
        }
        self.losses.record_cost(cost);
        let (saving, misses, report) = (cost.net_saving(), cost.misses, &cost.turn.report);
        for (gauge, amount) in self.saving.iter().zip([saving.tokens, saving.dollars]) {
            gauge.add(amount);
        }
        for (counter, tokens) in self.missed_tokens.iter().zip([misses.changed, misses.expired, misses.provider]) {
            increment_counter(counter, tokens as f64);
        }
        for cause in Cause::iter_changes().filter(|&cause| report.changes.iter().any(|change| change.cause == cause)) {
            self.changes[cause as usize].inc();
        }
        for &repair in cost.applied_repairs() {
            self.repairs[repair as usize].inc();
        }
        for moved in report.get_newly_moved_sections().iter().filter(|_| !cost.is_observed()) {
            self.relocated_sections[moved.section.kind as usize].inc();
        }
        if let Some(cache_break) = report.cache_break {
            self.breaks[cache_break.cause as usize].inc();
            increment_counter(&self.lost_tokens[cache_break.cause as usize], cache_break.tokens_lost as f64);
        }
    }
}

/// Skips zero amounts, which are the majority, to avoid contention on the counter's cache line.
pub(super) fn increment_counter(counter: &Counter, amount: f64) {
    if amount > 0.0 {
        counter.inc_by(amount);
    }
}

/// Returns the store and process metrics, which are sampled at each scrape.
fn collect_process_metrics(store_health: &StoreHealth) -> Registry {
    let registry = Registry::new();
    let registrar = Registrar(&registry);
    let errors = registrar.counter("store_errors", "Failures of the store.", &[]);
    errors.with_label_values::<&str>(&[]).inc_by(store_health.error_count as f64);
    for (name, help, value) in [
        ("store_up", "Whether the store's latest read and write worked.", Some(store_health.is_up.into())),
        ("store_size_bytes", "The size of the stored data.", Some(store_health.disk_bytes)),
        ("store_cache_bytes", "The size of the sessions held in memory.", Some(store_health.cached_bytes)),
        ("store_queued_writes", "Writes that wait for their turn.", Some(store_health.queue_length as u64)),
        ("resident_memory_bytes", "The process's resident memory.", read_resident_bytes()),
    ] {
        if let Some(value) = value {
            registrar.gauge(name, help, &[]).with_label_values::<&str>(&[]).set(value as f64);
        }
    }
    registry
}

/// Returns `None` on systems other than Linux.
fn read_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// Registers metrics under names that follow the Prometheus conventions.
pub(super) struct Registrar<'a>(pub &'a Registry);

impl Registrar<'_> {
    pub fn counter(&self, name: &str, help: &str, labels: &[&str]) -> CounterVec {
        self.register(CounterVec::new(Opts::new(format!("refrain_{name}_total"), help), labels))
    }

    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.register(GaugeVec::new(Opts::new(format!("refrain_{name}"), help), labels))
    }

    fn histogram(&self, name: &str, help: &str, buckets: &[f64]) -> HistogramVec {
        let options = HistogramOpts::new(format!("refrain_{name}_seconds"), help).buckets(buckets.into());
        self.register(HistogramVec::new(options, &LABELS))
    }

    fn register<C: Collector + Clone + 'static>(&self, family: prometheus::Result<C>) -> C {
        let family = family.expect(VALID_DECLARATION);
        self.0.register(Box::new(family.clone())).expect(VALID_DECLARATION);
        family
    }
}
