//! Accepts connections, with or without TLS, and serves HTTP/1.1 and HTTP/2 on them.

mod activity;
mod linger;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use futures_util::future::Either;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::activity::ConnectionActivity;
pub(super) use self::linger::LINGER_TIMEOUT;
use self::linger::LingeringSocket;
use super::App;
use super::dispatch::reject_request;
use crate::config::{Limits, TlsFiles};
use crate::pipeline::ProxyError;
use crate::upstream::tls::{build_crypto_provider, list_alpn_protocols};
use crate::upstream::{Body, HTTP1_BUFFER_BYTES, TCP_KEEPALIVE_INTERVAL};

const LISTEN_BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(250);
const HTTP2_MAX_HEADER_BYTES: u32 = 256 << 10;

/// How many connections beyond the limit are sent a 503 at one time. Any more are closed without a response.
const MAX_PENDING_REJECTIONS: usize = 512;
const REJECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The minimum time that an idle connection gets for a graceful shutdown.
const CLOSE_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The certificate for new connections. Without one, they use plain HTTP.
pub type Certificate = Arc<ArcSwapOption<ServerConfig>>;

pub fn read_certificate(files: &TlsFiles) -> Result<Arc<ServerConfig>, String> {
    let read = |path: &Path| match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(format!("can't read {}: {error}", path.display())),
    };
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(&files.certificate)?.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| format!("{} holds no PEM certificate", files.certificate.display()))?;
    let key = PrivateKeyDer::from_pem_slice(read(&files.key)?.as_bytes())
        .map_err(|_| format!("{} holds no unencrypted PEM private key", files.key.display()))?;
    let mut config = ServerConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| format!("{} does not match {}: {error}", files.key.display(), files.certificate.display()))?;
    config.alpn_protocols = list_alpn_protocols();
    Ok(config.into())
}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// Controls a running listener.
pub struct ListenerHandle {
    stop: CancellationToken,
    abort: CancellationToken,
    tasks: TaskTracker,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this would let a second process take over the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        Ok(Self { address: socket.local_addr()?, socket: socket.listen(LISTEN_BACKLOG)? })
    }

    pub fn is_loopback(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    /// Serves at most `limit` connections at a time.
    pub fn serve<H, F>(self, app: Arc<App>, certificate: Certificate, limit: usize, handler: H) -> ListenerHandle
    where
        H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let (stop, abort, tasks) = (CancellationToken::new(), CancellationToken::new(), TaskTracker::new());
        let handle = ListenerHandle { stop: stop.clone(), abort: abort.clone(), tasks: tasks.clone() };
        let connection_permits = Arc::new(Semaphore::new(limit.min(Semaphore::MAX_PERMITS)));
        let rejection_permits = Arc::new(Semaphore::new(MAX_PENDING_REJECTIONS));
        handle.tasks.spawn(async move {
            while let Some(stream) = stop.run_until_cancelled(self.accept()).await {
                let Limits { header_timeout: header_time, body_timeout: body_time, .. } = app.settings.load().limits;
                let client = ClientConnection {
                    stream,
                    tls: certificate.load_full(),
                    header_time,
                    body_time,
                    stop: stop.child_token(),
                };
                let (task, permit) = if let Ok(permit) = connection_permits.clone().try_acquire_owned() {
                    (Either::Left(client.serve(handler.clone())), permit)
                } else if let Ok(permit) = rejection_permits.clone().try_acquire_owned() {
                    (Either::Right(client.reject(limit)), permit)
                } else {
                    continue;
                };
                tasks.spawn(abort.child_token().run_until_cancelled_owned(task).map(move |_| drop(permit)));
            }
        });
        handle
    }

    async fn accept(&self) -> TcpStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // The usual cause is a lack of file descriptors, so an immediate retry would fail too.
                    tracing::warn!("can't accept a connection on {}: {error}", self.address);
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }
}

impl ListenerHandle {
    /// Stops accepting connections, and lets open requests finish until `deadline`. Returns the number
    /// of connections that were then aborted.
    pub async fn drain(self, deadline: impl Future<Output = ()>) -> usize {
        self.stop.cancel();
        self.tasks.close();
        tokio::select! {
            () = self.tasks.wait() => return 0,
            () = deadline => {}
        }
        let open_count = self.tasks.len();
        self.abort.cancel();
        self.tasks.wait().await;
        open_count
    }
}

/// One client's connection.
struct ClientConnection {
    stream: TcpStream,
    tls: Option<Arc<ServerConfig>>,
    header_time: Duration,
    body_time: Duration,
    /// Closes the connection once its open requests are answered.
    stop: CancellationToken,
}

impl ClientConnection {
    async fn reject(self, limit: usize) {
        let stop = self.stop.clone();
        let reject = move |request: Request<Incoming>| {
            // HTTP/2 has no `Connection: close` header, so the connection is shut down directly.
            if request.version() == Version::HTTP_2 {
                stop.cancel();
            }
            let mut response = reject_request(request, &ProxyError::TooManyConnections(limit));
            response.headers_mut().insert(http::header::CONNECTION, http::HeaderValue::from_static("close"));
            std::future::ready(response)
        };
        let _timed_out = tokio::time::timeout(REJECTION_TIMEOUT, self.serve(reject)).await;
    }

    async fn serve<F>(self, handler: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let Self { stream, tls, header_time, body_time, stop } = self;
        let keepalive =
            socket2::TcpKeepalive::new().with_time(TCP_KEEPALIVE_INTERVAL).with_interval(TCP_KEEPALIVE_INTERVAL);
        let _already_closed =
            stream.set_nodelay(true).and(socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive));
        let stream = LingeringSocket::new(stream, stop.clone());
        let Some(tls) = tls else { return serve_connection(stream, handler, header_time, body_time, stop).await };
        let handshake = tokio::time::timeout(header_time, TlsAcceptor::from(tls).accept(stream));
        if let Some(Ok(Ok(stream))) = stop.run_until_cancelled(Box::pin(handshake)).await {
            Box::pin(serve_connection(stream, handler, header_time, body_time, stop)).await;
        }
    }
}

async fn serve_connection<F>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handler: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    header_time: Duration,
    body_time: Duration,
    stop: CancellationToken,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(HTTP1_BUFFER_BYTES).timer(TokioTimer::new()).header_read_timeout(header_time);
    builder.http2().timer(TokioTimer::new()).max_header_list_size(HTTP2_MAX_HEADER_BYTES);
    let activity = ConnectionActivity::new();
    let service = hyper::service::service_fn({
        let activity = activity.clone();
        move |request| activity.track_response(handler(request)).map(Ok::<_, Infallible>)
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        // hyper's own timer starts only once it knows the protocol, and HTTP/2 has none.
        () = activity.wait_for_idle(header_time) => if !activity.has_received_request() {
            return tracing::info!("closed a connection that sent no request in {header_time:?} (--header-timeout)");
        },
        _ = &mut connection => return,
        () = stop.cancelled() => {}
    }
    // An idle connection closes now. One with an unfinished response stays open while the client reads it.
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        biased;
        _ = connection => {}
        () = activity.wait_for_idle(body_time.max(header_time.saturating_add(CLOSE_GRACE_PERIOD))) => {
            tracing::info!("closed a connection whose client had stopped reading (--body-timeout)");
        }
    }
}
