//! How long a tenant's conversations pause between requests.
//!
//! Every accepted request starts a pause, and the conversation's next request ends it. The statistics are a fold of
//! one [`PauseObservation`] per request, so they are the same whether or not pings are sent.

mod curve;
mod histogram;

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::curve::{PauseSample, ReturnCurve};
use self::histogram::PauseHistogram;
use crate::transcript::{Digest, EventId};

/// A pause that lasts this many default lifetimes counts as one that never ends.
pub const MAX_PAUSE_LIFETIMES: f64 = 64.0;
const MAX_TRACKED_PREAMBLES: usize = 64;
const MAX_TRACKED_DISPLACED_TURNS: usize = 256;

/// Pauses of different classes have separate statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PauseClass {
    /// The pause after a conversation's first request, if that has no tools. Many such requests get no successor.
    FirstRequest,
    /// The pause after any other request.
    Conversation,
    /// A pause in whose first lifetime the next request with the same preamble opened a new conversation. For one
    /// agent this means that it has cleared or rewritten its history; for many users it means little.
    Displaced,
    /// The time between two requests with the same preamble, in any conversations.
    Preamble,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// The turn that the pause follows.
    pub turn_id: EventId,
    pub started_at: Timestamp,
    pub class: PauseClass,
    /// The size of the turn's prompt, which is the weight of the pause.
    pub prompt_tokens: u64,
}

/// What one accepted request adds to the statistics.
#[derive(Clone, Copy, Debug)]
pub struct PauseObservation {
    /// The upstream's default lifetime, which sets the time scale of the statistics.
    pub default_ttl_seconds: f64,
    pub started: Pause,
    /// The conversation's previous pause, and the fraction of its prompt that this request can reuse.
    pub ended: Option<(Pause, f64)>,
    pub opens_conversation: bool,
    /// Equal for requests of one application. `None` if the request has neither tools nor system text.
    pub preamble_key: Option<Digest>,
}

/// The pauses of one tenant at one price. It is stored as JSON, and holds no text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PauseStatistics {
    histograms: BTreeMap<PauseClass, PauseHistogram>,
    /// The latest request for each recent preamble, oldest first.
    latest_requests: VecDeque<LatestRequest>,
    /// The turns whose pauses were moved to [`PauseClass::Displaced`], oldest first.
    displaced_turn_ids: VecDeque<EventId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct LatestRequest {
    preamble_key: Digest,
    pause: Pause,
    has_ended: bool,
}

impl PauseStatistics {
    pub fn record_observation(&mut self, observation: &PauseObservation) {
        let PauseObservation { default_ttl_seconds, started, .. } = *observation;
        if let Some((pause, reused_fraction)) = observation.ended {
            let class = self.resolve_class(&pause);
            self.get_histogram(class).end_pause(&pause, started.started_at, reused_fraction, default_ttl_seconds);
            for latest in &mut self.latest_requests {
                latest.has_ended |= latest.pause.turn_id == pause.turn_id;
            }
        }
        self.get_histogram(started.class).start_pause(&started, default_ttl_seconds);
        if let Some(preamble_key) = observation.preamble_key {
            self.record_preamble_use(preamble_key, observation);
        }
    }

    /// Returns the class that `pause` has now, which differs from its initial class if it was displaced.
    pub fn resolve_class(&self, pause: &Pause) -> PauseClass {
        if self.displaced_turn_ids.contains(&pause.turn_id) { PauseClass::Displaced } else { pause.class }
    }

    /// Estimates when pauses of `class` end. The weights in `prior` are multiples of the mean weight of a pause.
    pub fn estimate_curve(
        &self,
        class: PauseClass,
        prior: impl IntoIterator<Item = PauseSample>,
        now: Timestamp,
    ) -> ReturnCurve {
        let histogram = self.histograms.get(&class);
        let mean_weight = histogram.and_then(PauseHistogram::get_mean_weight).unwrap_or(1.0);
        let prior = prior.into_iter().map(|sample| PauseSample { weight: sample.weight * mean_weight, ..sample });
        ReturnCurve::new(prior.chain(histogram.into_iter().flat_map(|histogram| histogram.iter_samples(now))).collect())
    }

    fn record_preamble_use(&mut self, preamble_key: Digest, observation: &PauseObservation) {
        let PauseObservation { default_ttl_seconds, started, .. } = *observation;
        // A preamble has the same size in every request, so all of its pauses have the same weight.
        let with_unit_weight = |pause: Pause| Pause { prompt_tokens: 1, ..pause };
        let index = self.latest_requests.iter().position(|latest| latest.preamble_key == preamble_key);
        if let Some(LatestRequest { pause, has_ended, .. }) = index.and_then(|index| self.latest_requests.remove(index))
        {
            let histogram = self.get_histogram(PauseClass::Preamble);
            histogram.end_pause(&with_unit_weight(pause), started.started_at, 1.0, default_ttl_seconds);
            let is_recent = started.started_at.duration_since(pause.started_at).as_secs_f64() < default_ttl_seconds;
            if observation.opens_conversation && is_recent && !has_ended {
                self.get_histogram(pause.class).remove_pause(&pause, default_ttl_seconds);
                self.get_histogram(PauseClass::Displaced).start_pause(&pause, default_ttl_seconds);
                push_bounded(&mut self.displaced_turn_ids, pause.turn_id, MAX_TRACKED_DISPLACED_TURNS);
            }
        }
        self.get_histogram(PauseClass::Preamble).start_pause(&with_unit_weight(started), default_ttl_seconds);
        let latest = LatestRequest { preamble_key, pause: started, has_ended: false };
        push_bounded(&mut self.latest_requests, latest, MAX_TRACKED_PREAMBLES);
    }

    fn get_histogram(&mut self, class: PauseClass) -> &mut PauseHistogram {
        self.histograms.entry(class).or_default()
    }
}

/// Appends `element` to `queue`, and removes the first element if the queue then exceeds `capacity`.
fn push_bounded<T>(queue: &mut VecDeque<T>, element: T, capacity: usize) {
    queue.push_back(element);
    if queue.len() > capacity {
        queue.pop_front();
    }
}
