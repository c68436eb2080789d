//! Serves the requests that are not part of a conversation. None of them is recorded.

use std::collections::BTreeSet;
use std::sync::Arc;

use bstr::ByteSlice;
use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::App;
use super::request_body::{ReceivedBody, UnreadBody};
use super::request_path::RequestPath;
use super::response::build_json_response;
use crate::cache::DEFAULT_BYTES_PER_TOKEN;
use crate::config::Route;
use crate::dialect::read;
use crate::json::Json;
use crate::pipeline::{ProxyError, RouteAccess, find_response_cache_id, read_model_name};
use crate::planner::failover::EndpointPosition;
use crate::transcript::{ClientRequest, Dialect, TenantId};
use crate::upstream::{Body, BoxError, EndpointSelector, Peer, RequestBody, collect_body, full_body};

/// The statuses with which an upstream says that it lacks an endpoint.
const MISSING_ENDPOINT_STATUSES: [StatusCode; 3] =
    [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED, StatusCode::NOT_IMPLEMENTED];

/// A JSON body up to this size is buffered, so that it can be sent again.
const MAX_REPLAYED_BODY_BYTES: usize = 1 << 20;

/// Sends one client request to an endpoint of a route, unchanged.
#[derive(Clone, Copy)]
pub(super) struct Forwarder<'a> {
    pub app: &'a App,
    pub tenant: TenantId,
    pub head: &'a Parts,
    pub dialect: Dialect,
    pub path: &'a RequestPath,
    /// The client's credentials are not for this route.
    pub is_foreign: bool,
}

impl<'a> Forwarder<'a> {
    pub fn new(app: &'a App, tenant: TenantId, head: &'a Parts, dialect: Dialect, path: &'a RequestPath) -> Self {
        Self { app, tenant, head, dialect, path, is_foreign: false }
    }

    /// Sends the request to the endpoint `pinned_index`, or else to the least loaded one, with failover
    /// if `body` is buffered. Returns the response and the endpoint that sent it, which is the first error
    /// response if every attempt fails.
    pub async fn send_request(
        self,
        route: &Arc<Route>,
        model: &str,
        pinned_index: Option<usize>,
        mut body: RequestBody,
    ) -> Result<(Response<Body>, Peer), ProxyError> {
        let Self { app, tenant, head, dialect, path, is_foreign } = self;
        let mut selector = EndpointSelector::new(&app.pipeline.endpoints, tenant, [(route, model)]);
        selector.failover.pinned =
            pinned_index.map(|endpoint_index| EndpointPosition { route_index: 0, endpoint_index });
        let mut lease = selector.lease_least_loaded().expect(EndpointSelector::HAS_FIRST_ENDPOINT);
        let mut first_response: Option<(Response<Body>, Peer)> = None;
        loop {
            let (peer, body_copy) = (Peer { is_foreign, ..lease.peer.clone() }, body.try_clone());
            let result = app.upstream.forward_request(&peer, head, dialect, &path.relative, body).await;
            let response_head = result.as_ref().map(|response| (response.status(), Some(response.headers())));
            let may_fail_over = selector.record_result(&lease, response_head);
            if may_fail_over
                && let Some(body_copy) = body_copy
                && let Some(next_lease) = selector.lease_least_loaded()
            {
                first_response = first_response.or(result.ok().map(|response| (response, peer)));
                (lease, body) = (next_lease, body_copy);
                continue;
            }
            if let Some(first_response) = first_response.filter(|_| may_fail_over) {
                return Ok(first_response);
            }
            // The body owns the lease, so that the request counts as open until its response ends.
            let hold_lease = move |error: BoxError| {
                let _lease = &lease;
                error
            };
            return Ok((result?.map(|body| body.map_err(hold_lease).boxed_unsync()), peer));
        }
    }

    /// Returns the index of the endpoint that stores the response which the path or `json` names. All
    /// other state is stored at the first endpoint.
    async fn locate_state(self, route: &Route, json: &Bytes) -> usize {
        if route.endpoints.len() == 1 {
            return 0;
        }
        let previous_id = Json::parse(json.clone())
            .ok()
            .and_then(|body| body.to_object().get_text("previous_response_id").map(String::from));
        let Some(response_id) = previous_id.or_else(|| self.path.parse_response_id()) else { return 0 };
        let cache_id = find_response_cache_id(&self.app.store, self.tenant, &response_id).await;
        cache_id.and_then(|cache_id| route.find_endpoint_index(cache_id)).unwrap_or(0)
    }
}

/// Streams the request and its response through. The body is buffered only if it is small JSON, or is
/// needed to select the route or to check whether it names state at the upstream.
pub(super) async fn forward_request(
    forwarder: Forwarder<'_>,
    routes: &RouteAccess,
    body: UnreadBody,
) -> Result<Response<Body>, ProxyError> {
    let Forwarder { app, head, path, .. } = forwarder;
    let is_json = head.headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    let may_reference_history = path.may_reference_history(&head.method);
    let limits = &routes.settings.limits;
    let length = head.headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    let is_small = !head.headers.contains_key(CONTENT_ENCODING)
        && length.is_some_and(|length| length <= MAX_REPLAYED_BODY_BYTES.min(limits.max_body_bytes));
    let (received, stream) = if may_reference_history || is_json && (is_small || routes.depends_on_model()) {
        (Some(body.receive(&head.headers, limits, &app.in_flight).await?), None)
    } else {
        (None, Some(body))
    };
    let json = received.as_ref().map(|received| received.decoded.clone()).unwrap_or_default();
    let model = path.parse_model_name().unwrap_or_else(|| read_model_name(&json));
    let route = routes.select_route(&model)?;
    let is_stateless =
        if may_reference_history { !names_upstream_state(&json) } else { path.is_stateless(&head.method) };
    if !is_stateless && routes.is_shared_account(&route) {
        return Err(ProxyError::SharedAccount(route.name.clone()));
    }
    let pinned_index = if is_stateless { None } else { Some(forwarder.locate_state(&route, &json).await) };
    let body = match stream.and_then(UnreadBody::into_stream).filter(|stream| !stream.is_end_stream()) {
        Some(stream) => RequestBody::Streaming(stream.map_err(BoxError::from).boxed_unsync()),
        None => received.as_ref().map(|received| received.original.bytes.clone()).unwrap_or_default().into(),
    };
    Ok(forwarder.send_request(&route, &model, pinned_index, body).await?.0)
}

/// Asks the upstream to count the request's tokens, and estimates them if it has no such endpoint.
pub(super) async fn count_tokens(
    forwarder: Forwarder<'_>,
    routes: &RouteAccess,
    body: ReceivedBody,
) -> Result<Response<Body>, ProxyError> {
    let (model, dialect) = (read_model_name(&body.decoded), forwarder.dialect);
    let route = routes.select_route(&model)?;
    if route.profile.resolve_rules(route.resolve_alias(&model), &BTreeSet::new()).dialects.contains(&dialect) {
        let (response, peer) = forwarder.send_request(&route, &model, None, body.original.bytes.clone().into()).await?;
        let (response_head, response_body) = response.into_parts();
        let response_body = collect_body(response_body, &peer).await?;
        // A 404 that names the model is about the model, and not about the endpoint.
        let names_model = !model.is_empty() && response_body.contains_str(format!(" {model}"));
        if !MISSING_ENDPOINT_STATUSES.contains(&response_head.status) || names_model {
            return Ok(Response::from_parts(response_head, full_body(response_body)));
        }
    }
    let request =
        read::parse_request(dialect, &body.decoded, routes.settings.limits.max_messages, None, &mut |_| None)?.request;
    let message_bytes =
        request.system.iter().chain(&request.messages).map(|message| u64::from(message.metadata.prompt_bytes));
    let tool_bytes = request.tools.iter().map(|tool| tool.json.bytes().len() as u64);
    let token_count = message_bytes.chain(tool_bytes).sum::<u64>().div_ceil(DEFAULT_BYTES_PER_TOKEN as u64);
    Ok(build_json_response(format!(r#"{{"input_tokens":{token_count}}}"#)))
}

/// Returns true for invalid JSON too, since the upstream might read an id from it.
fn names_upstream_state(body: &Bytes) -> bool {
    let Ok(body) = Json::parse(body.clone()) else { return true };
    let is_state_key = |key: &Json| ClientRequest::UPSTREAM_STATE_KEYS.iter().any(|name| key.equals_str(name));
    body.to_object().iter().any(|(key, value)| is_state_key(key) && !value.is_null_or_empty())
}
