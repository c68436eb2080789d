//! The `select_endpoint` phase: tells the selection policy where a conversation is cached, and turns its
//! choice into a destination.

use std::ops::Range;
use std::sync::Arc;

use http::StatusCode;

use super::conversation::Conversation;
use super::response_ids::find_response_cache_id;
use super::{Pipeline, ProxyError, RequestContext, UpstreamReply, catch_panic};
use crate::config::Route;
use crate::dialect::read::ParsedRequest;
use crate::ingest::resume;
use crate::planner::Destination;
use crate::planner::failover::{EndpointFailure, EndpointPosition};
use crate::planner::prefix_affinity::PrefixAffinity;
use crate::planner::routing::{EndpointStatus, find_sticky_endpoint, place_conversation};
use crate::planner::upstream_state::{StateOrigin, find_state_reference};
use crate::transcript::{Digest, Mode, TenantId, Turn};
use crate::upstream::{AttemptResult, EndpointLease, EndpointSelector};

/// The number of ancestors that are searched for the conversation's endpoint.
const MAX_ANCESTOR_LOOKBACK: usize = 512;

/// Selects the endpoints for the attempts of one request.
pub(super) struct Router<'a> {
    /// The request's own route and then its fallback routes, each with the model that is sent to it.
    routes: Vec<(&'a Arc<Route>, &'a str)>,
    selector: EndpointSelector,
    pipeline: &'a Pipeline,
    tenant: TenantId,
    /// The request's history came from the store.
    is_history_expanded: bool,
}

/// Where an attempt goes.
pub(super) struct Selection<'a> {
    pub route: &'a Arc<Route>,
    /// The model name in the request body.
    pub model: &'a str,
    pub destination: Destination<'a>,
    pub lease: Arc<EndpointLease>,
}

/// Where a conversation was last answered.
#[derive(Clone, Copy)]
struct LatestTarget {
    account_id: Digest,
    cache_id: Digest,
}

impl<'a> Router<'a> {
    pub async fn new(
        pipeline: &'a Pipeline,
        context: &'a RequestContext,
        route: &'a Arc<Route>,
        request: &'a ParsedRequest,
        is_history_expanded: bool,
    ) -> Self {
        let mut routes = vec![(route, request.model.as_str())];
        // The result of a background request would be fetched from the request's own route.
        if request.get_field("background").is_none_or(|value| value.bytes() != "true") {
            routes.extend(context.routes.iter_fallbacks(route, &request.model));
        }
        let selector = EndpointSelector::new(&pipeline.endpoints, context.tenant, routes.iter().copied());
        let mut router = Self { routes, selector, pipeline, tenant: context.tenant, is_history_expanded };
        if route.has_alternatives()
            && !is_history_expanded
            && let Some(response_id) = resume::get_previous_response_id(request)
        {
            let cache_id = find_response_cache_id(&pipeline.store, context.tenant, &response_id).await;
            router.pin_to_cache(cache_id);
        }
        router
    }

    /// Selects the endpoint for the first attempt, or after a failure. Returns `None` if none is left.
    pub async fn select_endpoint(&mut self, conversation: &Conversation<'_>) -> Option<Selection<'a>> {
        self.select_among(0..self.routes.len(), None, conversation).await
    }

    /// Selects the endpoint for a retry with another body. That body was derived for the route of
    /// `previous`, so the route stays the same.
    pub async fn reselect_endpoint(
        &mut self,
        previous: &Selection<'a>,
        conversation: &Conversation<'_>,
    ) -> Option<Selection<'a>> {
        let route_index = previous.lease.position.route_index;
        self.select_among(route_index..route_index + 1, Some(previous.destination.cache_id), conversation).await
    }

    /// Records the result of the attempt at `lease`, and returns whether it allows another endpoint to be tried.
    pub fn record_result<R>(&mut self, lease: &EndpointLease, result: &Result<UpstreamReply<R>, ProxyError>) -> bool {
        // Some servers refuse a request's content with a 500, which says nothing about their health.
        if let Ok(UpstreamReply::Refused(error)) = result
            && EndpointFailure::from_status(error.head.status.as_u16()).is_some()
            && error.classify(&lease.peer.route).is_some()
        {
            return self.selector.record_result(lease, Ok((StatusCode::BAD_REQUEST, None)));
        }
        to_attempt_result(result).is_some_and(|result| self.selector.record_result(lease, result))
    }

    /// Excludes the fallback route of `lease` for this request. `reason` is logged.
    pub fn skip_fallback(&mut self, lease: &EndpointLease, reason: &str) {
        tracing::warn!("skipped the fallback route {:?}: {reason}", lease.peer.route.name);
        self.selector.failover.exclude_route(lease.position.route_index);
    }

    async fn select_among(
        &mut self,
        route_indexes: Range<usize>,
        preferred_cache_id: Option<Digest>,
        conversation: &Conversation<'_>,
    ) -> Option<Selection<'a>> {
        let mut position = self.apply_policy(route_indexes.clone(), preferred_cache_id, conversation).await?;
        if self.pin_to_named_state(position, conversation) {
            position = self.apply_policy(route_indexes, preferred_cache_id, conversation).await?;
        }
        let (route, model) = self.routes[position.route_index];
        let latest = find_latest_target(conversation, route);
        let destination = self.build_destination(position, latest);
        if preferred_cache_id.or(latest.map(|latest| latest.cache_id)) != Some(destination.cache_id) {
            self.selector.record_placement(position);
        }
        Some(Selection { route, model, destination, lease: self.selector.lease_endpoint(position).into() })
    }

    async fn apply_policy(
        &self,
        route_indexes: Range<usize>,
        preferred_cache_id: Option<Digest>,
        conversation: &Conversation<'_>,
    ) -> Option<EndpointPosition> {
        let (route_index, candidates) = self.selector.list_candidates(route_indexes)?;
        let to_position = |status: &EndpointStatus| EndpointPosition { route_index, endpoint_index: status.index };
        if let [only] = &candidates[..] {
            return Some(to_position(only));
        }
        let latest = find_latest_target(conversation, self.routes[route_index].0);
        let sticky_cache_id = preferred_cache_id.or(latest.map(|latest| latest.cache_id));
        if let Some(sticky) = sticky_cache_id.and_then(|cache_id| find_sticky_endpoint(&candidates, cache_id)) {
            return Some(to_position(sticky));
        }

        // The endpoints of a route differ in nothing that selects an index or cache rules.
        let destination = self.build_destination(to_position(candidates.first()?), latest);
        let index = match conversation.get_session() {
            Some(_) => self.pipeline.store.load_prefix_index(self.tenant, destination.get_constraint_key()).await.ok(),
            None => None,
        };
        let index = index.map(|index| index.take_snapshot()).unwrap_or_default();
        let (request, now) = (&conversation.aligned.request, self.pipeline.clock.now());
        let estimate = catch_panic(|| PrefixAffinity::new(&index, request, &destination, now)).ok();
        let get_cached_fraction =
            |cache_id| estimate.as_ref().map_or(0.0, |affinity| affinity.get_cached_fraction(cache_id));
        place_conversation(&candidates, request.prefix_hash, get_cached_fraction).map(to_position)
    }

    fn build_destination(&self, position: EndpointPosition, latest: Option<LatestTarget>) -> Destination<'a> {
        let (route, model) = self.routes[position.route_index];
        let (endpoint, is_fallback) = (&route.endpoints[position.endpoint_index], position.route_index > 0);
        // `observe` would send the client's bytes, which lack a stored history and name the client's model.
        let needs_projection = self.is_history_expanded || is_fallback;
        Destination {
            route_name: &route.name,
            // A conversation keeps its account id when the route's list of endpoints changes.
            account_id: latest.map_or(route.account_id, |latest| latest.account_id),
            cache_id: endpoint.cache_id,
            endpoint_label: (is_fallback || route.has_alternatives()).then_some(endpoint.label.as_str()),
            fallback_model: is_fallback.then_some(model),
            profile: &route.profile,
            model: route.resolve_alias(model).into(),
            mode: if needs_projection && route.mode == Mode::Observe { Mode::Faithful } else { route.mode },
            is_provider_host: route.is_provider_host,
            compaction: route.compaction,
            may_relocate: route.may_relocate,
        }
    }

    /// Pins a request that names state at one endpoint, and that would otherwise go to `selected`. Returns
    /// whether it did.
    fn pin_to_named_state(&mut self, selected: EndpointPosition, conversation: &Conversation) -> bool {
        let (route, aligned) = (self.routes[0].0, &conversation.aligned);
        if !route.has_alternatives() || self.selector.failover.pinned.is_some() {
            return false;
        }
        let latest_cache_id = find_latest_target(conversation, route).map(|latest| latest.cache_id);
        // While a conversation stays at its endpoint, only the new messages can name state elsewhere.
        let is_staying =
            selected.route_index == 0 && Some(route.endpoints[selected.endpoint_index].cache_id) == latest_cache_id;
        let first_index = aligned.first_new_index.filter(|_| is_staying).unwrap_or(0);
        let Some(origin) = find_state_reference(&aligned.request, first_index) else { return false };
        self.pin_to_cache(latest_cache_id.filter(|_| origin == StateOrigin::Reply));
        true
    }

    /// Restricts the request to the endpoint with `cache_id`, or else to the first endpoint of its own route.
    fn pin_to_cache(&mut self, cache_id: Option<Digest>) {
        let position = self.routes.iter().enumerate().find_map(|(route_index, (route, _))| {
            Some(EndpointPosition { route_index, endpoint_index: route.find_endpoint_index(cache_id?)? })
        });
        self.selector.failover.pinned = position.or(Some(EndpointPosition::FIRST));
    }
}

/// Returns `None` for an error that says nothing about the endpoint.
pub(super) fn to_attempt_result<R>(result: &Result<UpstreamReply<R>, ProxyError>) -> Option<AttemptResult<'_>> {
    match result {
        Ok(UpstreamReply::Accepted { status, .. }) => Some(Ok((*status, None))),
        Ok(UpstreamReply::Refused(error)) => Some(Ok((error.head.status, Some(&error.head.headers)))),
        Err(ProxyError::Upstream(error)) => Some(Err(error)),
        Err(_) => None,
    }
}

/// Finds the conversation's latest answered turn on the account of `route`. It is in the transcript, so all
/// processes that share a store agree on it.
fn find_latest_target(conversation: &Conversation, route: &Route) -> Option<LatestTarget> {
    let aligned = &conversation.aligned;
    conversation.read_transcript(|transcript| {
        let is_usable =
            |turn: &&Arc<Turn>| route.has_served(&turn.target) && !transcript.replies_to(turn.id).is_empty();
        let turn = transcript.iter_ancestors(aligned.parent.as_ref()?).take(MAX_ANCESTOR_LOOKBACK).find(is_usable)?;
        Some(LatestTarget { account_id: turn.target.account_id, cache_id: turn.target.get_cache_id() })
    })
}
