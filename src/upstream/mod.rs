//! The HTTP client for upstreams, the state of their endpoints, and the HTTP types that it shares with the server.

mod bodies;
mod client;
pub mod codec;
mod connect;
mod connections;
pub mod credentials;
mod error;
mod headers;
mod health;
mod peer;
mod probe;
mod redaction;
mod registry;
mod selector;
pub mod subscription;
pub mod tls;

use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http_body_util::{BodyExt, Full};

pub use self::bodies::{RequestBody, collect_body};
pub use self::client::UpstreamClient;
pub use self::error::UpstreamError;
pub use self::peer::Peer;
pub use self::probe::{PROBE_POLL_INTERVAL, list_due_probes};
pub use self::redaction::ClientKeys;
pub use self::registry::EndpointRegistry;
pub use self::selector::{AttemptResult, EndpointLease, EndpointSelector};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, BoxError>;

/// The interval of TCP keepalive probes. They stop routers from dropping a connection while a model
/// generates, and detect dead peers.
pub const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// The size of hyper's HTTP/1 buffer, which also limits a message's headers. With the default of
/// 400 KB, a large body leaves the CPU cache between one copy and the next.
pub const HTTP1_BUFFER_BYTES: usize = 128 << 10;

/// A request body as the client sent it, before any decompression.
#[derive(Clone)]
pub struct OriginalBody {
    pub bytes: Bytes,
    pub encoding: Option<HeaderValue>,
}

/// A request path, relative to a route's base URL. As an extension of a request's head, it replaces
/// the usual endpoint path of a dialect that allows a nested one.
#[derive(Clone, Debug)]
pub struct RelativePath {
    /// What follows the route's name and `/v1`, without a leading slash.
    pub path: String,
    /// The path is under the API's version, unlike a server's own `/health`.
    pub is_versioned: bool,
}

/// Wraps bytes that are already in memory as a body.
pub fn full_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}
