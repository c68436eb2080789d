//! The metrics of each endpoint, which are sampled at each scrape so that a removed endpoint disappears.

use prometheus::Registry;

use super::metrics::Registrar;

/// The state of one endpoint at one time.
#[derive(Clone, Debug)]
pub struct EndpointSample {
    pub route: String,
    pub endpoint: String,
    /// The endpoint is in a pool, or its route has or is a fallback.
    pub is_selectable: bool,
    /// The endpoint's share of a normal load: 0 if it is ejected, and below 1 while it recovers.
    pub weight: f32,
    pub in_flight_count: usize,
    pub counters: EndpointCounters,
}

impl EndpointSample {
    pub fn describe_health(&self) -> &'static str {
        match self.weight {
            ..=0.0 => "Ejected",
            1.0.. => "Healthy",
            _ => "Recovering",
        }
    }

    /// Returns the cached share of the prompt tokens, rounded down, or `None` if the endpoint reported none.
    pub fn get_hit_percent(&self) -> Option<u64> {
        self.counters.cached_tokens.saturating_mul(100).checked_div(self.counters.prompt_tokens)
    }
}

/// The totals of one endpoint since the process started.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointCounters {
    pub request_count: u64,
    pub failure_count: u64,
    pub ejection_count: u64,
    /// The prompt tokens of the replies that also reported cached tokens.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

/// A metric's name, its help text, and the function that reads its value.
type MetricDefinition = (&'static str, &'static str, fn(&EndpointSample) -> f64);

const LABELS: [&str; 2] = ["route", "endpoint"];

const GAUGES: [MetricDefinition; 3] = [
    ("endpoint_up", "Whether the endpoint is not ejected.", |sample| f64::from(sample.weight > 0.0)),
    ("endpoint_weight", "The endpoint's share of a normal load.", |sample| sample.weight.into()),
    ("endpoint_open_requests", "Requests in progress at the endpoint.", |sample| sample.in_flight_count as f64),
];

const COUNTERS: [MetricDefinition; 5] = [
    ("endpoint_requests", "Attempts sent to the endpoint.", |sample| sample.counters.request_count as f64),
    ("endpoint_failures", "Attempts that got no response, a 429 or a server error.", |sample| {
        sample.counters.failure_count as f64
    }),
    ("endpoint_ejections", "Times that the endpoint was ejected.", |sample| sample.counters.ejection_count as f64),
    ("endpoint_prompt_tokens", "Prompt tokens of replies that reported cached tokens.", |sample| {
        sample.counters.prompt_tokens as f64
    }),
    ("endpoint_cached_tokens", "Cached tokens that the endpoint reported.", |sample| {
        sample.counters.cached_tokens as f64
    }),
];

pub(super) fn collect_endpoint_metrics(samples: &[EndpointSample]) -> Registry {
    let registry = Registry::new();
    let registrar = Registrar(&registry);
    for (name, help, get_value) in GAUGES {
        let family = registrar.gauge(name, help, &LABELS);
        for sample in samples {
            family.with_label_values(&[&sample.route, &sample.endpoint]).set(get_value(sample));
        }
    }
    for (name, help, get_value) in COUNTERS {
        let family = registrar.counter(name, help, &LABELS);
        for sample in samples {
            family.with_label_values(&[&sample.route, &sample.endpoint]).inc_by(get_value(sample));
        }
    }
    registry
}
