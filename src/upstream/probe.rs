//! Probes ejected endpoints until they respond.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Request;

use super::{EndpointRegistry, Peer, RelativePath, RequestBody, UpstreamClient};
use crate::config::{Route, Routes};
use crate::planner::failover::EndpointFailure;
use crate::transcript::Dialect;

/// How often [`list_due_probes`] should be called.
pub const PROBE_POLL_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns a future for each probe that is due. The only endpoint of a route is not probed unless it has
/// or is a fallback, because it receives every request anyway.
pub fn list_due_probes<'a>(
    client: &'a UpstreamClient,
    registry: &EndpointRegistry,
    routes: &Routes,
) -> Vec<impl Future<Output = ()> + Send + use<'a>> {
    let is_probed = |route: &&Arc<Route>| routes.is_fallback(route) || route.has_alternatives();
    let mut probes = Vec::new();
    for route in routes.iter().filter(is_probed) {
        for (index, (_, state)) in registry.get_pool(route).endpoints.iter().enumerate() {
            if state.lock().health.take_due_probe(Instant::now()) {
                let (peer, state) = (Peer::new(route, index), state.clone());
                probes.push(async move {
                    if is_responsive(client, &peer).await {
                        state.lock().start_recovery(&peer);
                    }
                });
            }
        }
    }
    probes
}

/// Requests the list of models, which costs nothing. A probe has no client's key, so a 401 counts as a response.
async fn is_responsive(client: &UpstreamClient, peer: &Peer) -> bool {
    let (head, ()) = Request::new(()).into_parts();
    let path = RelativePath { path: "models".into(), is_versioned: true };
    let request = client.forward_request(peer, &head, Dialect::DEFAULT, &path, RequestBody::default());
    let Ok(Ok(response)) = tokio::time::timeout(PROBE_TIMEOUT, request).await else { return false };
    matches!(EndpointFailure::from_status(response.status().as_u16()), None | Some(EndpointFailure::RateLimited))
}
