//! The pools of upstream connections, and which failures prove that a request was not processed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::RwLock;

use super::connect::Connector;
use super::headers::split_list_header;
use super::{Body, HTTP1_BUFFER_BYTES};
use crate::config::Endpoint;
use crate::transcript::Digest;

/// Shorter than the minute after which load balancers commonly drop an idle connection.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// A connection is retired this long before its advertised timeout, or after half of a shorter timeout.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_secs(1);

/// A pool puts all its requests to an HTTP/2 host on one connection, where those beyond the host's
/// stream limit, commonly 100, would wait. So once a pool has this many open requests, the next pool is used.
const MAX_REQUESTS_PER_POOL: usize = 80;
const POOL_COUNT: usize = 128;

/// The connection window is so much larger than a stream's that a slow reader fills only its own window.
const HTTP2_STREAM_WINDOW_BYTES: u32 = 256 << 10;
const HTTP2_CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// A connection pool. Each open request holds an `Arc` of its pool, so the reference count is the load.
pub(super) type ClientPool = Client<Connector, Body>;

pub(super) struct ConnectionPools {
    connector: Connector,
    shared: [Arc<ClientPool>; POOL_COUNT],
    /// hyper has one idle timeout for a whole pool, so an HTTP/1 endpoint that advertises a shorter one
    /// gets a pool of its own. The key is the endpoint's cache id.
    dedicated: RwLock<HashMap<Digest, (Duration, Arc<ClientPool>)>>,
}

impl ConnectionPools {
    pub fn new(connector: Connector) -> Self {
        let shared = std::array::from_fn(|_| build_pool(&connector, DEFAULT_IDLE_TIMEOUT));
        Self { connector, shared, dedicated: RwLock::default() }
    }

    pub fn select_pool(&self, endpoint: &Endpoint) -> Arc<ClientPool> {
        if let Some((_, pool)) = self.dedicated.read().get(&endpoint.cache_id) {
            return pool.clone();
        }
        let [others @ .., last] = &self.shared;
        others.iter().find(|pool| Arc::strong_count(pool) <= MAX_REQUESTS_PER_POOL).unwrap_or(last).clone()
    }

    /// Applies the `Keep-Alive` timeout in `response_headers`, if it is the shortest that `endpoint` has advertised.
    pub fn apply_keep_alive(&self, endpoint: &Endpoint, response_headers: &HeaderMap) {
        let Some(advertised) = parse_keep_alive_timeout(response_headers) else { return };
        let timeout = advertised - KEEP_ALIVE_MARGIN.min(advertised / 2);
        let current = self.dedicated.read().get(&endpoint.cache_id).map(|(timeout, _)| *timeout);
        if timeout < current.unwrap_or(DEFAULT_IDLE_TIMEOUT) {
            self.dedicated.write().insert(endpoint.cache_id, (timeout, build_pool(&self.connector, timeout)));
        }
    }
}

fn build_pool(connector: &Connector, idle_timeout: Duration) -> Arc<ClientPool> {
    Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(idle_timeout)
        .pool_max_idle_per_host(if idle_timeout.is_zero() { 0 } else { usize::MAX })
        .http1_max_buf_size(HTTP1_BUFFER_BYTES)
        .http2_initial_stream_window_size(HTTP2_STREAM_WINDOW_BYTES)
        .http2_initial_connection_window_size(HTTP2_CONNECTION_WINDOW_BYTES)
        .build(connector.clone())
        .into()
}

fn parse_keep_alive_timeout(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = split_list_header(headers, &KEEP_ALIVE).filter_map(|parameter| parameter.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    seconds.trim().parse().ok().map(Duration::from_secs)
}

/// Whether `error` proves that the upstream did not process the request: hyper never started to write
/// it, or its HTTP/2 stream was refused or lies beyond a graceful GOAWAY (RFC 9113, section 8.7).
pub(super) fn is_unprocessed(error: &Error) -> bool {
    anyhow::Chain::new(error).any(|cause| {
        let is_refused = |error: &h2::Error| match error.reason() {
            Some(h2::Reason::NO_ERROR) => error.is_remote() && error.is_go_away(),
            Some(h2::Reason::REFUSED_STREAM) => error.is_remote() && error.is_reset(),
            _ => false,
        };
        cause.downcast_ref().is_some_and(is_refused) || cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
    })
}
