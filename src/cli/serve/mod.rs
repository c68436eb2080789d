//! `refrain serve`, and an entry point that runs the same server inside another command or a test.

mod banner;
mod log;
mod signals;

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use tokio_util::task::AbortOnDropHandle;
use tower_service::Service;

pub(super) use self::banner::describe_storage;
pub(super) use self::log::init_logging;
use self::signals::{Signal, SignalListener};
use crate::admin::{self, GeneratedToken};
use crate::config::{ServeArgs, ServerSettings};
use crate::server::listener::{Certificate, Listener, ListenerHandle, read_certificate};
use crate::server::{App, dispatch_request};
use crate::store::Store;
use crate::upstream::BoxError;

pub(super) const EXAMPLES: &str = "\
Examples:
  refrain serve                                    Every hosted provider, at /NAME/v1
  refrain serve --upstream http://localhost:8000   One upstream, at /v1
  refrain serve --upstream vllm=http://gpu:8000    One more beside the hosted ones, at /vllm/v1
  refrain serve --mode observe                     Change nothing, and report what would be saved
  refrain serve --config refrain.toml              A team's routes, keys and users

Each flag is also a key in the config file, with _ for -. SIGHUP reloads the file and the profiles.";

/// The admin listener's connection limit. It is separate from the proxy's, so that health checks succeed under full
/// load.
const MAX_ADMIN_CONNECTIONS: usize = 1024;
/// Each client needs one file descriptor for its connection and one for the upstream connection.
const DESCRIPTORS_PER_CLIENT: u64 = 2;
/// The file descriptors that are reserved for admin connections, the store and the runtime.
const RESERVED_DESCRIPTORS: u64 = 4 * MAX_ADMIN_CONNECTIONS as u64;

pub(super) async fn run(args: &ServeArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    let settings = ServerSettings::load(args)?;
    let log_guard = init_logging(settings.log_format, settings.quiet, io::stderr(), io::stderr().is_terminal());
    raise_file_limit(settings.limits.max_connections);
    let mut signals = SignalListener::listen()?;
    let server = start_server(settings).await?;
    // A closed standard output must not stop the proxy.
    let _ignored_write_error = banner::print_banner(&server, out);

    while signals.next().await == Signal::Reload {
        match ServerSettings::load(args).map_err(Into::into).and_then(|settings| server.reload(settings)) {
            Ok(()) => tracing::info!("reloaded the settings"),
            Err(error) => tracing::error!("kept the old settings: {error:#}"),
        }
    }
    tracing::info!("finishing the open requests; a second signal stops at once");
    let telemetry = server.app.telemetry.clone();
    server.shutdown_or_force(async { while signals.next().await != Signal::Stop {} }).await;
    drop(log_guard);
    let _ignored_write_error = writeln!(out, "{}", telemetry.format_savings());
    Ok(())
}

/// A running proxy and its admin listener.
pub struct RunningServer {
    pub app: Arc<App>,
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    certificate: Certificate,
    proxy: ListenerHandle,
    admin: ListenerHandle,
    /// Runs retention and builds the search index.
    maintenance_task: AbortOnDropHandle<()>,
    _probe_task: AbortOnDropHandle<()>,
    /// `None` if `--admin-token` was set at start-up.
    generated_token: Option<GeneratedToken>,
    _token_file_task: Option<AbortOnDropHandle<()>>,
}

/// Opens the store and both listeners, without printing anything or installing signal handlers.
pub async fn start_server(mut settings: ServerSettings) -> anyhow::Result<RunningServer> {
    let tls = settings.tls.as_ref().map(read_certificate).transpose().map_err(|error| anyhow!(error))?;
    let certificate = Arc::new(ArcSwapOption::new(tls));
    let bind = |address, flag| Listener::bind(address).with_context(|| format!("can't listen on {address} ({flag})"));
    let (proxy_listener, admin_listener) =
        (bind(settings.listen, "--listen")?, bind(settings.admin_listen, "--admin-listen")?);
    let (address, admin_address) = (proxy_listener.address, admin_listener.address);

    let store = Store::open_with_retry(&settings.store).await?;
    let needs_token = settings.access.admin_token.is_none();
    let generated_token = needs_token.then(|| GeneratedToken::load_or_create(settings.data_directory.as_deref()));
    if let Some(token) = &generated_token {
        settings.access.admin_token = Some(token.to_hash());
    }
    let _token_file_task =
        generated_token.clone().map(|token| AbortOnDropHandle::new(tokio::spawn(token.maintain_file())));
    let max_connections = settings.limits.max_connections;
    warn_of_shadowed_routes(&settings);
    let app = Arc::new(App::new(settings, store.clone(), format_url(address, &certificate)));
    let _probe_task = AbortOnDropHandle::new(tokio::spawn(app.clone().run_probes()));
    // The timer ends when shutdown begins.
    tokio::spawn(app.clone().run_ping_timer());
    let maintenance_task = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::join!(store.run_retention_loop(), store.run_search_indexer());
    }));

    let (proxy_app, on_loopback) = (app.clone(), proxy_listener.is_loopback());
    let proxy = proxy_listener.serve(app.clone(), certificate.clone(), max_connections, move |request| {
        dispatch_request(proxy_app.clone(), on_loopback, request)
    });
    let router = admin::build_router(app.clone(), admin_listener.is_loopback());
    let admin = admin_listener.serve(app.clone(), certificate.clone(), MAX_ADMIN_CONNECTIONS, move |request| {
        router
            .clone()
            .call(request)
            .map(|Ok(response)| response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    });
    Ok(RunningServer {
        app,
        address,
        admin_address,
        certificate,
        proxy,
        admin,
        maintenance_task,
        _probe_task,
        generated_token,
        _token_file_task,
    })
}

impl RunningServer {
    /// The proxy's URL, without a path.
    pub fn url(&self) -> String {
        format_url(self.address, &self.certificate)
    }

    pub fn admin_url(&self) -> String {
        format_url(self.admin_address, &self.certificate)
    }

    /// Returns the admin URL with the generated token in it, or `None` if `--admin-token` is set.
    pub fn format_login_url(&self) -> Option<String> {
        Some(self.generated_token.as_ref()?.format_login_url(&self.admin_url()))
    }

    /// Applies `settings` to new requests. Requests in progress keep their settings, and an error changes nothing.
    pub fn reload(&self, mut settings: ServerSettings) -> anyhow::Result<()> {
        if let Some(files) = settings.tls.as_ref().filter(|_| self.certificate.load().is_some()) {
            self.certificate.store(Some(read_certificate(files).map_err(|error| anyhow!(error))?));
        }
        for setting in self.app.settings.load().list_changes_needing_restart(&settings) {
            tracing::warn!("a change to {setting} takes effect only after a restart");
        }
        // If the new settings have no admin token, the generated one applies, or else the previous one.
        let generated_token = self.generated_token.as_ref().map(GeneratedToken::to_hash);
        let previous_token = self.app.settings.load().access.admin_token;
        settings.access.admin_token = settings.access.admin_token.or(generated_token).or(previous_token);
        warn_of_shadowed_routes(&settings);
        self.app.replace_settings(settings);
        Ok(())
    }

    /// Waits up to the drain timeout for requests in progress, and closes the store.
    pub async fn shutdown(self) {
        self.shutdown_or_force(std::future::pending()).await;
    }

    /// Like [`shutdown`](Self::shutdown), but stops waiting when `force_stop` completes.
    pub(super) async fn shutdown_or_force(self, force_stop: impl Future<Output = ()>) {
        self.app.draining.cancel();
        let drain_timeout = self.app.settings.load().limits.drain_timeout;
        let closed_count = self.proxy.drain(tokio::time::timeout(drain_timeout, force_stop).map(drop)).await;
        if closed_count > 0 {
            tracing::warn!("cut {closed_count} connections that were still open (--drain-timeout)");
        }
        self.admin.drain(std::future::ready(())).await;
        drop(self.maintenance_task);
        self.app.store.close().await;
    }
}

fn warn_of_shadowed_routes(settings: &ServerSettings) {
    for warning in settings.routes.list_shadowed_routes() {
        tracing::warn!("{warning}");
    }
}

fn format_url(mut address: SocketAddr, certificate: &Certificate) -> String {
    if address.ip().is_unspecified() {
        let loopback = if address.is_ipv4() { [127, 0, 0, 1].into() } else { std::net::Ipv6Addr::LOCALHOST.into() };
        address.set_ip(loopback);
    }
    format!("{}://{address}", if certificate.load().is_some() { "https" } else { "http" })
}

/// Raises the soft limit on open files, which is usually 1,024, to what `max_connections` clients need.
fn raise_file_limit(max_connections: usize) {
    let required = (max_connections as u64).saturating_mul(DESCRIPTORS_PER_CLIENT).saturating_add(RESERVED_DESCRIPTORS);
    if let Err(error) = rlimit::increase_nofile_limit(required) {
        tracing::warn!("can't raise the limit on open files: {error}");
    }
}
