//! Collects the outcome and the timings of one request for the log and the metrics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;

use crate::config::Route;
use crate::dialect::reply::DecodedResponse;
use crate::telemetry::{InFlightGuard, InFlightRequest, RequestOutcome, Telemetry};
use crate::transcript::{Dialect, SessionId, Turn, Usage};
use crate::upstream::EndpointLease;

/// nginx's status for a client that disconnected before any response.
const CLIENT_CLOSED_STATUS: u16 = 499;

/// Reports its request once, when it is dropped, however the request ended.
pub(super) struct RequestObserver {
    telemetry: Arc<Telemetry>,
    started_at: Instant,
    /// `None` after [`take`](Self::take).
    outcome: Option<RequestOutcome>,
    /// Keeps the request open at the endpoint of its latest attempt.
    lease: Option<Arc<EndpointLease>>,
    /// Lists the latest attempt on the admin pages.
    in_flight: Option<InFlightGuard>,
}

impl RequestObserver {
    pub fn new(telemetry: Arc<Telemetry>, dialect: Dialect) -> Self {
        let outcome = RequestOutcome {
            route: String::new(),
            profile: String::new(),
            dialect,
            model: String::new(),
            status: CLIENT_CLOSED_STATUS,
            recorded_turn: None,
            finish_status: None,
            usage: Usage::default(),
            usage_hint: None,
            overhead: Duration::ZERO,
            time_to_first_byte: None,
            duration: Duration::ZERO,
        };
        Self { telemetry, started_at: Instant::now(), outcome: Some(outcome), lease: None, in_flight: None }
    }

    pub fn set_route(&mut self, route: &Route, model: &str) {
        tracing::Span::current().record("route", tracing::field::display(&route.name));
        self.update_outcome(|outcome, _| {
            outcome.route.clone_from(&route.name);
            outcome.profile.clone_from(&route.profile.name);
            outcome.model = model.into();
        });
    }

    /// `model` is the name that is sent to the endpoint of `lease`.
    pub fn set_endpoint(&mut self, lease: &Arc<EndpointLease>, model: &str) {
        let previous_route_index = self.lease.replace(lease.clone()).map_or(0, |lease| lease.position.route_index);
        if previous_route_index != lease.position.route_index {
            self.set_route(&lease.peer.route, model);
        }
    }

    pub fn record_attempt(&mut self, session_id: Option<SessionId>, turn: &Arc<Turn>) {
        let request = InFlightRequest { session: session_id, turn: turn.clone() };
        self.in_flight = Some(self.telemetry.activity.track_request(request));
        self.update_outcome(|outcome, elapsed| {
            outcome.recorded_turn = session_id.map(|session_id| (session_id, turn.clone()));
            if outcome.overhead.is_zero() {
                outcome.overhead = elapsed;
                tracing::Span::current().record("session", session_id.map(tracing::field::display));
            }
        });
    }

    pub fn record_first_byte(&mut self) {
        self.update_outcome(|outcome, elapsed| outcome.time_to_first_byte = Some(elapsed));
    }

    pub fn set_status(&mut self, status: StatusCode) {
        self.update_outcome(|outcome, _| outcome.status = status.as_u16());
    }

    /// `usage_hint` names the setting that would make the upstream report cached tokens.
    pub fn record_reply(&mut self, response: &DecodedResponse, usage_hint: Option<&String>) {
        self.update_outcome(|outcome, _| {
            outcome.finish_status = response.choices.first().map(|(_, finish_status)| *finish_status);
            outcome.usage = response.usage;
            outcome.usage_hint = usage_hint.filter(|_| response.usage.cached_tokens.is_none()).cloned();
        });
    }

    /// Moves the report to a new observer, for a response body that outlives the request handler.
    pub fn take(&mut self) -> Self {
        Self {
            telemetry: self.telemetry.clone(),
            started_at: self.started_at,
            outcome: self.outcome.take(),
            lease: self.lease.take(),
            in_flight: self.in_flight.take(),
        }
    }

    fn update_outcome(&mut self, update: impl FnOnce(&mut RequestOutcome, Duration)) {
        if let Some(outcome) = &mut self.outcome {
            update(outcome, self.started_at.elapsed());
        }
    }
}

impl Drop for RequestObserver {
    fn drop(&mut self) {
        if let Some(mut outcome) = self.outcome.take() {
            if let Some(lease) = self.lease.take() {
                lease.record_usage(&outcome.usage);
            }
            outcome.duration = self.started_at.elapsed();
            self.telemetry.record_request(&outcome);
        }
    }
}
