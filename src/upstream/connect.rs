//! Opens connections: TCP, through an HTTP proxy if the environment names one, then TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::uri::Scheme;
use http::{HeaderValue, Uri};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tower_service::Service;

use super::error::describe_causes;
use super::tls::{build_crypto_provider, list_alpn_protocols};
use super::{BoxError, TCP_KEEPALIVE_INTERVAL};
use crate::config::BaseUrl;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct ProxyMatcher(Matcher);

impl ProxyMatcher {
    pub fn from_env() -> Self {
        Self(Matcher::from_env())
    }

    fn find_proxy(&self, target: &Uri) -> Option<Intercept> {
        self.0.intercept(target).filter(|_| !target.host().is_some_and(BaseUrl::is_loopback_host))
    }

    /// Returns the `Proxy-Authorization` for a plain HTTP request. Inside a TLS tunnel the header would
    /// reach the upstream, so `target` then gets none.
    pub fn get_authorization(&self, target: &Uri) -> Option<HeaderValue> {
        if is_tls(target) { None } else { self.find_proxy(target)?.basic_auth().cloned() }
    }
}

fn is_tls(target: &Uri) -> bool {
    target.scheme() == Some(&Scheme::HTTPS)
}

#[derive(Clone)]
pub(super) struct Connector {
    tcp_connector: TcpConnector,
    /// Built on first use: loading the trust store takes time and memory that a local upstream never needs.
    tls: Arc<OnceCell<Arc<ClientConfig>>>,
}

impl Connector {
    pub fn new(proxies: Arc<ProxyMatcher>) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // hyper divides the timeout among a host's addresses, so that a dead one leaves time for the next.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(TCP_KEEPALIVE_INTERVAL));
        tcp.set_keepalive_interval(Some(TCP_KEEPALIVE_INTERVAL));
        Self { tcp_connector: TcpConnector { tcp, proxies }, tls: Arc::default() }
    }

    async fn connect(mut self, target: Uri) -> Result<MaybeHttpsStream<TcpConnection>, BoxError> {
        if !is_tls(&target) {
            return self.tcp_connector.call(target).await.map(MaybeHttpsStream::Http);
        }
        let tls = self.tls.get_or_try_init(|| async { tokio::task::spawn_blocking(build_tls_config).await? }).await?;
        HttpsConnector::from((self.tcp_connector, tls.clone())).call(target).await
    }
}

fn build_tls_config() -> Result<Arc<ClientConfig>, BoxError> {
    let builder = ClientConfig::builder_with_provider(build_crypto_provider());
    let mut config = builder.with_safe_default_protocol_versions()?.with_platform_verifier()?.with_no_client_auth();
    config.alpn_protocols = list_alpn_protocols();
    Ok(config.into())
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<TcpConnection>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.clone().connect(target));
        Box::pin(async { connecting.await.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))? })
    }
}

/// Opens the TCP connection beneath TLS, through a proxy if there is one.
#[derive(Clone)]
struct TcpConnector {
    tcp: HttpConnector,
    proxies: Arc<ProxyMatcher>,
}

impl TcpConnector {
    async fn connect(mut self, target: Uri) -> Result<TcpConnection, BoxError> {
        let Some(proxy) = self.proxies.find_proxy(&target) else {
            return Ok(TcpConnection { io: self.tcp.call(target).await?, is_proxied: false });
        };
        let address = proxy.uri().clone();
        let describe_error =
            |error: &(dyn std::error::Error + 'static)| format!("the proxy {address}: {}", describe_causes(error));
        if address.scheme() != Some(&Scheme::HTTP) {
            return Err(format!("the proxy {address} is not an http:// one, the only kind supported").into());
        }
        if !is_tls(&target) {
            return Ok(TcpConnection {
                io: self.tcp.call(address.clone()).await.map_err(|error| describe_error(&error))?,
                is_proxied: true,
            });
        }
        let mut tunnel = Tunnel::new(address.clone(), self.tcp);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        Ok(TcpConnection { io: tunnel.call(target).await.map_err(|error| describe_error(&error))?, is_proxied: false })
    }
}

impl Service<Uri> for TcpConnector {
    type Response = TcpConnection;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<TcpConnection, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(self.clone().connect(target))
    }
}

/// A socket that tells hyper whether a proxy reads its requests, which then carry absolute URLs.
pub(super) struct TcpConnection {
    io: TokioIo<TcpStream>,
    is_proxied: bool,
}

impl Connection for TcpConnection {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxied)
    }
}

impl Read for TcpConnection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buf: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buf)
    }
}

impl Write for TcpConnection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_exempt_hosts_are_never_proxied() {
        let proxies =
            ProxyMatcher(Matcher::builder().all("http://me:pw@proxy.example:3128").no(".inside.example").build_lossy());
        let is_proxied = |url| proxies.find_proxy(&Uri::from_static(url)).is_some();
        assert!(is_proxied("https://api.example/") && is_proxied("http://api.example/"));
        for url in ["https://gpu.inside.example/", "http://localhost:1/", "http://127.0.0.2/", "http://[::1]:1/"] {
            assert!(!is_proxied(url), "{url}");
        }
    }
}
