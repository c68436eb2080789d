//! The proxy's HTTP side: the listener, the access checks, dispatch by path, and the response relay.

mod base_urls;
mod caller;
mod conversation;
mod deletion;
mod dispatch;
mod keep_warm;
pub mod listener;
mod login;
mod models;
pub mod origin;
mod passthrough;
mod relay;
mod request_body;
mod request_path;
mod response;

use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio_util::sync::CancellationToken;

pub use self::base_urls::BaseUrlDescription;
pub use self::caller::Identity;
pub use self::conversation::SESSION_HEADER;
pub use self::dispatch::dispatch_request;
use self::keep_warm::PingTimer;
pub use self::request_body::InFlightBytes;
pub use self::response::build_error_response;
use crate::config::ServerSettings;
use crate::pipeline::{Pipeline, SystemClock};
use crate::store::Store;
use crate::telemetry::{EndpointSample, Telemetry};
use crate::upstream::{PROBE_POLL_INTERVAL, UpstreamClient, list_due_probes};

/// The state that both listeners share.
pub struct App {
    pub settings: ArcSwap<ServerSettings>,
    pub store: Arc<Store>,
    pub telemetry: Arc<Telemetry>,
    /// The URL of the proxy listener, without a path.
    proxy_url: String,
    pipeline: Pipeline,
    pings: PingTimer,
    upstream: UpstreamClient,
    pub in_flight: InFlightBytes,
    /// Cancelled when shutdown begins.
    pub draining: CancellationToken,
}

impl App {
    pub fn new(settings: ServerSettings, store: Arc<Store>, proxy_url: String) -> Self {
        let telemetry = Arc::new(Telemetry::new(settings.log_format));
        Self {
            pipeline: Pipeline::new(store.clone(), telemetry.clone(), Arc::new(SystemClock)),
            store,
            telemetry,
            proxy_url,
            upstream: UpstreamClient::from_env(),
            in_flight: InFlightBytes::new(settings.limits.max_in_flight_bytes),
            pings: Default::default(),
            draining: CancellationToken::new(),
            settings: ArcSwap::from_pointee(settings),
        }
    }

    /// Applies `settings` to new requests. Endpoints that remain keep their health, load and account.
    /// Pending pings are dropped with their credentials, which `settings` may have revoked.
    pub fn replace_settings(&self, mut settings: ServerSettings) {
        settings.routes.inherit_account_ids(&self.settings.load().routes);
        self.pipeline.endpoints.apply_routes(&settings.routes);
        self.settings.store(settings.into());
        self.pings.queue.cancel_pings();
    }

    pub fn sample_endpoints(&self) -> Vec<EndpointSample> {
        self.pipeline.endpoints.sample_endpoints(&self.settings.load().routes)
    }

    /// Probes ejected endpoints until the future is dropped.
    pub async fn run_probes(self: Arc<Self>) {
        let (mut interval, mut probes) = (tokio::time::interval(PROBE_POLL_INTERVAL), FuturesUnordered::new());
        let list_probes = || list_due_probes(&self.upstream, &self.pipeline.endpoints, &self.settings.load().routes);
        loop {
            tokio::select! {
                _ = interval.tick() => probes.extend(list_probes()),
                Some(()) = probes.next() => {}
            }
        }
    }
}
