//! Applies the selection and failover policies of `planner` to the live state of endpoints.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use parking_lot::Mutex;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::health::{DEFAULT_COOLDOWN, parse_retry_after};
use super::registry::{EndpointState, Pool};
use super::{EndpointRegistry, Peer, UpstreamError};
use crate::config::Route;
use crate::planner::failover::{EndpointFailure, EndpointPosition, FailoverState};
use crate::planner::routing::{Availability, EndpointStatus, get_placement_decay, place_conversation};
use crate::transcript::{Digest, TenantId, Usage};

/// The head of an endpoint's response, or the reason that there is none. A successful response needs no headers.
pub type AttemptResult<'a> = Result<(StatusCode, Option<&'a HeaderMap>), &'a UpstreamError>;

/// Tracks the attempts of one request across the endpoints of its route and of its fallback routes.
pub struct EndpointSelector {
    routes: Vec<SelectableRoute>,
    pub failover: FailoverState,
}

struct SelectableRoute {
    route: Arc<Route>,
    pool: Arc<Pool>,
    /// The scope of an overload's cooldown: all requests for the model.
    model_scope: u64,
    /// The scope of a rate limit's cooldown: the requests for the model that use the same key.
    key_scope: u64,
}

/// Counts one request as open at an endpoint until it is dropped.
pub struct EndpointLease {
    pub peer: Peer,
    pub position: EndpointPosition,
    state: Arc<Mutex<EndpointState>>,
    /// The endpoint was selected as a last resort, so a response shows that it has recovered.
    was_ejected: bool,
}

impl EndpointSelector {
    /// Why the selection for a request's first attempt cannot fail.
    pub const HAS_FIRST_ENDPOINT: &'static str = "a route has an endpoint, and none is excluded before a failure";

    /// `routes` has the request's own route and then its fallbacks, each with the model that is sent to it.
    pub fn new<'a>(
        registry: &EndpointRegistry,
        tenant: TenantId,
        routes: impl IntoIterator<Item = (&'a Arc<Route>, &'a str)>,
    ) -> Self {
        let build_route = |(route, model): (&Arc<Route>, &str)| {
            let (pool, model_scope) = (registry.get_pool(route), xxh3_64_with_seed(model.as_bytes(), 0));
            let key_scope = if route.key.is_some() { model_scope } else { xxh3_64_with_seed(&tenant.0.0, model_scope) };
            pool.retry_budget.lock().record_request();
            SelectableRoute { route: route.clone(), pool, model_scope, key_scope }
        };
        Self { routes: routes.into_iter().map(build_route).collect(), failover: FailoverState::default() }
    }

    /// Returns the index of the route for the next attempt, among `route_indexes`, and its usable endpoints.
    pub fn list_candidates(&self, route_indexes: Range<usize>) -> Option<(usize, Vec<EndpointStatus>)> {
        self.failover.list_candidates(route_indexes, |route_index| self.routes[route_index].list_statuses())
    }

    /// Selects the endpoint of the request's own route that has the fewest open requests, with random tie-breaking.
    /// The request is not a placement: one that precedes each conversation would send them all to the same endpoint.
    pub fn lease_least_loaded(&self) -> Option<EndpointLease> {
        let (route_index, mut candidates) = self.list_candidates(0..1)?;
        for candidate in &mut candidates {
            candidate.recent_placements = 0.0;
        }
        let random_hash = Digest::from_parts(&[&Uuid::new_v4().as_bytes()[..]]);
        let endpoint_index = place_conversation(&candidates, random_hash, |_| 0.0)?.index;
        Some(self.lease_endpoint(EndpointPosition { route_index, endpoint_index }))
    }

    pub fn lease_endpoint(&self, position: EndpointPosition) -> EndpointLease {
        let SelectableRoute { route, pool, .. } = &self.routes[position.route_index];
        let mut peer = Peer::new(route, position.endpoint_index);
        peer.is_foreign = position.route_index > 0 && !self.routes[0].route.has_same_url(&peer.endpoint);
        let state = pool.endpoints[position.endpoint_index].1.clone();
        let was_ejected = {
            let mut state = state.lock();
            state.in_flight_count += 1;
            state.health.is_ejected()
        };
        EndpointLease { peer, position, state, was_ejected }
    }

    /// Counts a conversation that is new to the endpoint at `position`.
    pub fn record_placement(&self, position: EndpointPosition) {
        let endpoints = &self.routes[position.route_index].pool.endpoints;
        let decay = get_placement_decay(endpoints.len());
        for (index, (_, state)) in endpoints.iter().enumerate() {
            let mut state = state.lock();
            state.recent_placements = state.recent_placements * decay + f32::from(index == position.endpoint_index);
        }
    }

    /// Updates the health of the endpoint of `lease`. Returns whether the attempt failed in a way that
    /// allows another endpoint to be tried.
    pub fn record_result(&mut self, lease: &EndpointLease, result: AttemptResult) -> bool {
        let failure = match result {
            Ok((status, _)) => EndpointFailure::from_status(status.as_u16()),
            Err(UpstreamError::InvalidPath(_)) => return false,
            Err(UpstreamError::Unreachable { .. }) => Some(EndpointFailure::Unreachable),
            Err(UpstreamError::Interrupted { .. } | UpstreamError::Stalled { .. }) => {
                Some(EndpointFailure::Indeterminate)
            }
        };
        let (mut state, now) = (lease.state.lock(), Instant::now());
        state.counters.request_count += 1;
        let Some(failure) = failure else {
            if lease.was_ejected {
                state.start_recovery(&lease.peer);
            }
            state.health.record_success(now);
            return false;
        };

        let selected = &self.routes[lease.position.route_index];
        let retry_after = result.ok().and_then(|(_, headers)| parse_retry_after(headers?, Timestamp::now()));
        match (failure, retry_after) {
            (EndpointFailure::RateLimited, _) => {
                state.health.start_cooldown(selected.key_scope, retry_after.unwrap_or(DEFAULT_COOLDOWN), now);
            }
            (EndpointFailure::Overloaded, Some(delay)) => state.health.start_cooldown(selected.model_scope, delay, now),
            _ => {}
        }
        let is_newly_ejected = state.health.record_failure(failure, now);
        state.counters.failure_count += 1;
        state.counters.ejection_count += u64::from(is_newly_ejected);
        drop(state);
        if is_newly_ejected && selected.route.has_alternatives() {
            let cause = result.map_or_else(ToString::to_string, |(status, _)| format!("status {}", status.as_u16()));
            tracing::warn!(endpoint = lease.peer.endpoint.label, "ejected an endpoint: {cause}");
        }
        self.failover.record_failure(lease.position, failure, &mut selected.pool.retry_budget.lock())
    }
}

impl SelectableRoute {
    fn list_statuses(&self) -> Vec<EndpointStatus> {
        let now = Instant::now();
        let get_status = |(index, (cache_id, state)): (usize, &(Digest, Arc<Mutex<EndpointState>>))| {
            let EndpointState { health, in_flight_count, recent_placements, .. } = &*state.lock();
            let is_cooling_down =
                health.is_cooling_down(self.model_scope, now) || health.is_cooling_down(self.key_scope, now);
            EndpointStatus {
                index,
                cache_id: *cache_id,
                availability: match (is_cooling_down, health.is_ejected()) {
                    (true, _) => Availability::CoolingDown,
                    (false, true) => Availability::Ejected,
                    (false, false) => Availability::Ready,
                },
                weight: health.get_weight(now),
                in_flight_count: *in_flight_count,
                recent_placements: *recent_placements,
            }
        };
        self.pool.endpoints.iter().enumerate().map(get_status).collect()
    }
}

impl EndpointLease {
    /// Adds a reply to the endpoint's hit rate, if `usage` has both token counts.
    pub fn record_usage(&self, usage: &Usage) {
        if let Some((prompt_tokens, cached_tokens)) = usage.prompt_tokens.zip(usage.cached_tokens) {
            let counters = &mut self.state.lock().counters;
            counters.prompt_tokens = counters.prompt_tokens.saturating_add(prompt_tokens);
            counters.cached_tokens = counters.cached_tokens.saturating_add(cached_tokens);
        }
    }
}

impl Drop for EndpointLease {
    fn drop(&mut self) {
        self.state.lock().in_flight_count -= 1;
    }
}
