//! Sends requests to upstreams. The client follows no redirect. It repeats a request only if the
//! upstream provably did not process it.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, ALT_SVC, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, Version};
use http_body_util::BodyExt;

use super::bodies::IdleTimeoutBody;
use super::connect::{Connector, ProxyMatcher};
use super::connections::{ConnectionPools, is_unprocessed};
use super::headers::{ForwardedHead, strip_hop_by_hop};
use super::redaction::redact_operator_keys;
use super::{Body, OriginalBody, Peer, RelativePath, RequestBody, UpstreamError};
use crate::projection::Projection;
use crate::transcript::Dialect;

/// The most times that a request which was not processed is sent again to the same endpoint.
const MAX_RESEND_COUNT: usize = 8;

/// These headers describe the client's body, and are wrong for a projected one.
const BODY_HEADERS: [&str; 4] = ["content-encoding", "content-md5", "content-digest", "digest"];

/// Dropping one of this client's futures, or the body of its response, cancels the request.
pub struct UpstreamClient {
    pools: ConnectionPools,
    proxies: Arc<ProxyMatcher>,
}

impl UpstreamClient {
    /// Reads `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    pub fn from_env() -> Self {
        let proxies = Arc::new(ProxyMatcher::from_env());
        Self { pools: ConnectionPools::new(Connector::new(proxies.clone())), proxies }
    }

    /// Sends `projection`, which is in `upstream_dialect`, with the headers of the client's `head`.
    pub async fn send_projection(
        &self,
        peer: &Peer,
        head: &Parts,
        client_dialect: Dialect,
        upstream_dialect: Dialect,
        projection: &Projection,
    ) -> Result<Response<Body>, UpstreamError> {
        let mut forwarded = ForwardedHead::new(peer, head, client_dialect, upstream_dialect);
        let parse_header = |(name, value): &(String, String)| Some((name.parse().ok()?, value.parse().ok()?));
        forwarded.add_headers(&projection.headers.iter().filter_map(parse_header).collect());
        for name in BODY_HEADERS {
            forwarded.headers.remove(name);
        }
        forwarded.headers.entry(CONTENT_TYPE).or_insert(const { HeaderValue::from_static("application/json") });
        let body = RequestBody::Buffered(projection.segments.clone());
        self.post_to_endpoint(peer, head, upstream_dialect, forwarded, body).await
    }

    /// Sends the client's own bytes, still compressed if they were.
    pub async fn send_original(
        &self,
        peer: &Peer,
        head: &Parts,
        dialect: Dialect,
        original: &OriginalBody,
    ) -> Result<Response<Body>, UpstreamError> {
        let mut forwarded = ForwardedHead::new(peer, head, dialect, dialect);
        if let Some(encoding) = &original.encoding {
            forwarded.headers.insert(CONTENT_ENCODING, encoding.clone());
        }
        self.post_to_endpoint(peer, head, dialect, forwarded, original.bytes.clone().into()).await
    }

    /// Forwards a request for any other `path`. Only its key and its hop-by-hop headers are changed.
    pub async fn forward_request(
        &self,
        peer: &Peer,
        head: &Parts,
        client_dialect: Dialect,
        path: &RelativePath,
        body: RequestBody,
    ) -> Result<Response<Body>, UpstreamError> {
        let route_dialect =
            peer.route.profile.resolve_rules("", &BTreeSet::new()).select_dialect(client_dialect, false);
        // The dialect only selects a vendor's header conventions. A path under `messages` keeps the client's.
        let keeps_conventions = route_dialect.shares_vendor_with(client_dialect) || path.path.starts_with("messages");
        let upstream_dialect = if keeps_conventions { client_dialect } else { route_dialect };
        let ForwardedHead { headers, query } = ForwardedHead::new(peer, head, client_dialect, upstream_dialect);
        let uri = build_uri(peer, upstream_dialect, &path.path, path.is_versioned, &query)?;
        self.send_request(peer, head.method.clone(), uri, headers, body).await
    }

    async fn post_to_endpoint(
        &self,
        peer: &Peer,
        head: &Parts,
        dialect: Dialect,
        ForwardedHead { mut headers, query }: ForwardedHead,
        body: RequestBody,
    ) -> Result<Response<Body>, UpstreamError> {
        // The response is decoded while it is relayed, so it must not be compressed.
        headers.insert(ACCEPT_ENCODING, const { HeaderValue::from_static("identity") });
        // hyper sets the length from the body.
        headers.remove(CONTENT_LENGTH);
        let uri = match head
            .extensions
            .get::<RelativePath>()
            .filter(|_| dialect.spec().allows_nested_endpoint && !peer.is_foreign)
        {
            Some(nested) => build_uri(peer, dialect, &nested.path, nested.is_versioned, &query)?,
            None => build_uri(peer, dialect, dialect.endpoint_path(), true, &query)?,
        };
        self.send_request(peer, Method::POST, uri, headers, body).await
    }

    async fn send_request(
        &self,
        peer: &Peer,
        method: Method,
        uri: Uri,
        mut headers: HeaderMap,
        mut body: RequestBody,
    ) -> Result<Response<Body>, UpstreamError> {
        if let Some(credentials) = self.proxies.get_authorization(&uri) {
            headers.insert(PROXY_AUTHORIZATION, credentials);
        }
        let (mut request_head, ()) = Request::new(()).into_parts();
        (request_head.method, request_head.uri, request_head.headers) = (method, uri, headers);

        let mut resend_count = 0;
        let (response, pool) = loop {
            let body_copy = body.try_clone();
            let pool = self.pools.select_pool(&peer.endpoint);
            let sending = pool.request(Request::from_parts(request_head.clone(), body.into_body()));
            let error = match tokio::time::timeout(peer.route.stall_timeout, sending).await {
                Ok(Ok(response)) => break (response, pool),
                Ok(Err(error)) => error,
                Err(_elapsed) => return Err(UpstreamError::stalled(peer)),
            };
            if !error.is_connect() && !is_unprocessed(&error) {
                return Err(UpstreamError::interrupted(peer, &error));
            }
            body = match body_copy {
                Some(copy) if !error.is_connect() && resend_count < MAX_RESEND_COUNT => copy,
                _ => return Err(UpstreamError::unreachable(peer, &error)),
            };
            resend_count += 1;
        };
        let (mut head, body) = response.into_parts();
        self.pools.apply_keep_alive(&peer.endpoint, &head.headers);
        strip_hop_by_hop(&mut head.headers);
        // `Alt-Svc` would send the client to a port of this host for the upstream's other protocols.
        head.headers.remove(ALT_SVC);
        head.version = Version::default();
        let body = IdleTimeoutBody::new(body, peer.clone(), pool).boxed_unsync();
        redact_operator_keys(peer, Response::from_parts(head, body)).await
    }
}

fn build_uri(peer: &Peer, dialect: Dialect, path: &str, is_versioned: bool, query: &str) -> Result<Uri, UpstreamError> {
    let version = if is_versioned { peer.endpoint.base_url.version_prefix(dialect) } else { "" };
    peer.endpoint.base_url.join(version, path, query).map_err(UpstreamError::InvalidPath)
}
