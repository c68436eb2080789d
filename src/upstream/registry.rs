//! The health, load and counters of all endpoints, which all requests share and which outlive a reload.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::Peer;
use super::health::Health;
use crate::config::{Route, Routes};
use crate::planner::failover::RetryBudget;
use crate::telemetry::{EndpointCounters, EndpointSample};
use crate::transcript::Digest;

#[derive(Default)]
pub struct EndpointRegistry {
    pools_by_route: RwLock<HashMap<String, Arc<Pool>>>,
}

/// The state of one route's endpoints, in the route's order.
pub(super) struct Pool {
    pub endpoints: Vec<(Digest, Arc<Mutex<EndpointState>>)>,
    pub retry_budget: Mutex<RetryBudget>,
}

#[derive(Default)]
pub(super) struct EndpointState {
    pub health: Health,
    pub in_flight_count: usize,
    pub recent_placements: f32,
    pub counters: EndpointCounters,
}

impl EndpointRegistry {
    /// Keeps the state of the endpoints that are still in `routes`, and discards the rest.
    pub fn apply_routes(&self, routes: &Routes) {
        let mut pools = self.pools_by_route.write();
        let rebuild_pool = |route: &Arc<Route>| {
            Some((route.name.clone(), Arc::new(Pool::new(route, Some(pools.get(&route.name)?.as_ref())))))
        };
        *pools = routes.iter().filter_map(rebuild_pool).collect();
    }

    /// Returns the state of each endpoint in `routes`, except for built-in routes that were never used.
    pub fn sample_endpoints(&self, routes: &Routes) -> Vec<EndpointSample> {
        let is_listed =
            |route: &&Arc<Route>| !route.is_built_in || self.pools_by_route.read().contains_key(&route.name);
        let (mut samples, now) = (Vec::new(), Instant::now());
        for route in routes.iter().filter(is_listed) {
            for (endpoint, (_, state)) in route.endpoints.iter().zip(&self.get_pool(route).endpoints) {
                let state = state.lock();
                samples.push(EndpointSample {
                    route: route.name.clone(),
                    endpoint: endpoint.label.clone(),
                    is_selectable: route.has_alternatives() || routes.is_fallback(route),
                    weight: if state.health.is_ejected() { 0.0 } else { state.health.get_weight(now) },
                    in_flight_count: state.in_flight_count,
                    counters: state.counters,
                });
            }
        }
        samples
    }

    pub(super) fn get_pool(&self, route: &Route) -> Arc<Pool> {
        let registered = self.pools_by_route.read().get(&route.name).cloned();
        let pool = registered.unwrap_or_else(|| {
            let mut pools = self.pools_by_route.write();
            pools.entry(route.name.clone()).or_insert_with(|| Pool::new(route, None).into()).clone()
        });
        let cache_ids = route.endpoints.iter().map(|endpoint| &endpoint.cache_id);
        // The lists differ for a request that started before a reload.
        if cache_ids.eq(pool.endpoints.iter().map(|(cache_id, _)| cache_id)) {
            pool
        } else {
            Pool::new(route, Some(&pool)).into()
        }
    }
}

impl Pool {
    fn new(route: &Route, previous: Option<&Self>) -> Self {
        let mut previous_states: HashMap<_, _> = previous.iter().flat_map(|pool| pool.endpoints.clone()).collect();
        let cache_ids = route.endpoints.iter().map(|endpoint| endpoint.cache_id);
        Self {
            endpoints: cache_ids.map(|id| (id, previous_states.remove(&id).unwrap_or_default())).collect(),
            retry_budget: Mutex::default(),
        }
    }
}

impl EndpointState {
    /// Ends the ejection of `peer`, whose state this is.
    pub fn start_recovery(&mut self, peer: &Peer) {
        if self.health.start_recovery(Instant::now()) && peer.route.has_alternatives() {
            tracing::info!(route = peer.route.name, endpoint = peer.endpoint.label, "restored an endpoint");
        }
    }
}
