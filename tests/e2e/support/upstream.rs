//! A mock upstream that records each request and sends the responses that the test provides.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, Method, Request, Response, Version};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use refrain::upstream::{Body, BoxError, full_body};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::tls::Pki;
use super::{RUNTIME, block_on, wait_for, wait_until};

/// The running server. Dropping it stops the server and closes its connections.
pub struct MockUpstream {
    pub address: SocketAddr,
    is_tls: bool,
    state: Arc<Mutex<ServerState>>,
    _server: AbortOnDropHandle<()>,
}

struct ServerState {
    requests: Vec<ReceivedRequest>,
    queued: VecDeque<MockResponse>,
    handler: Box<dyn FnMut(&ReceivedRequest) -> MockResponse + Send>,
    connections: JoinSet<Option<()>>,
}

/// A request as the upstream received it.
#[derive(Clone)]
pub struct ReceivedRequest {
    pub method: Method,
    /// The request target: the path and query string.
    pub target: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The client's socket address, which identifies the connection.
    pub peer: SocketAddr,
}

impl MockUpstream {
    /// Starts a server whose default handler responds to every request with a unique Chat response.
    pub fn start() -> Self {
        Self::listen(None)
    }

    /// Starts a server with TLS that offers HTTP/2 through ALPN.
    pub fn start_tls(pki: &Pki) -> Self {
        Self::listen(Some(pki.server_config().into()))
    }

    fn listen(tls: Option<TlsAcceptor>) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, is_tls) = (listener.local_addr().unwrap(), tls.is_some());
        let handler = Box::new(|_: &ReceivedRequest| {
            MockResponse::chat(&format!("This is the answer numbered {}.", uuid::Uuid::new_v4()))
        });
        let state = ServerState { requests: Vec::new(), queued: VecDeque::new(), handler, connections: JoinSet::new() };
        let state = Arc::new(Mutex::new(state));
        let server = RUNTIME.spawn(accept_connections(listener, tls, state.clone()));
        Self { address, is_tls, state, _server: AbortOnDropHandle::new(server) }
    }

    /// Returns the base URL, ending in `/v1`.
    pub fn url(&self) -> String {
        format!("{}://{}/v1", if self.is_tls { "https" } else { "http" }, self.address)
    }

    /// Queues `response` for one request.
    pub fn enqueue(&self, response: MockResponse) -> &Self {
        self.state.lock().queued.push_back(response);
        self
    }

    /// Queues an event stream response, and returns the writer for its body.
    pub fn enqueue_stream(&self) -> StreamWriter {
        let (sender, mut receiver) = mpsc::channel(1);
        let body = StreamBody::new(stream::poll_fn(move |cx| receiver.poll_recv(cx))).boxed_unsync();
        self.enqueue(MockResponse::new(200, "text/event-stream", body));
        StreamWriter(sender)
    }

    /// Queues a response whose headers are never sent. The returned writer detects when the proxy cancels the
    /// request.
    pub fn enqueue_stall(&self) -> StreamWriter {
        let writer = self.enqueue_stream();
        self.state.lock().queued.back_mut().unwrap().delivery = Delivery::Stall;
        writer
    }

    /// Sets the `handler` that responds when the queue is empty.
    pub fn set_default_handler(&self, handler: impl FnMut(&ReceivedRequest) -> MockResponse + Send + 'static) {
        self.state.lock().handler = Box::new(handler);
    }

    pub fn requests(&self) -> Vec<ReceivedRequest> {
        self.state.lock().requests.clone()
    }

    /// Returns the most recent request, waiting until there is at least one.
    #[track_caller]
    pub fn last_request(&self) -> ReceivedRequest {
        wait_for("a request to reach the upstream", || self.state.lock().requests.last().cloned())
    }

    /// Closes all open connections. The server keeps listening.
    pub fn close_connections(&self) {
        let mut connections = std::mem::take(&mut self.state.lock().connections);
        block_on(async move { connections.shutdown().await });
    }
}

impl Drop for MockUpstream {
    fn drop(&mut self) {
        self.state.lock().connections.abort_all();
    }
}

async fn accept_connections(listener: TcpListener, tls: Option<TlsAcceptor>, state: Arc<Mutex<ServerState>>) {
    while let Ok((socket, peer)) = listener.accept().await {
        let (tls, shared) = (tls.clone(), state.clone());
        state.lock().connections.spawn(async move {
            socket.set_nodelay(true).ok()?;
            let io = match tls {
                Some(tls) => Either::Left(tls.accept(socket).await.ok()?),
                None => Either::Right(socket),
            };
            let service = service_fn(move |request| handle_request(shared.clone(), peer, request));
            auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(io), service).await.ok()
        });
    }
}

async fn handle_request(
    state: Arc<Mutex<ServerState>>,
    peer: SocketAddr,
    request: Request<Incoming>,
) -> io::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let received =
        ReceivedRequest { method: head.method, target, version: head.version, headers: head.headers, body, peer };
    let mock_response = {
        let mut state = state.lock();
        state.requests.push(received.clone());
        state.queued.pop_front().unwrap_or_else(|| (state.handler)(&received))
    };
    match mock_response.delivery {
        Delivery::Immediate => Ok(mock_response.response),
        Delivery::Reset => Err(io::ErrorKind::ConnectionReset.into()),
        Delivery::Stall => {
            let _held_until_cancelled = mock_response;
            std::future::pending().await
        }
    }
}

impl ReceivedRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl fmt::Debug for ReceivedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?} {:.2000}", self.method, self.target, self.headers, self.text())
    }
}

/// The mock upstream's response to one request.
pub struct MockResponse {
    response: Response<Body>,
    delivery: Delivery,
}

enum Delivery {
    Immediate,
    Reset,
    Stall,
}

impl MockResponse {
    fn new(status: u16, content_type: &str, body: Body) -> Self {
        let response = Response::builder().status(status).header("content-type", content_type).body(body).unwrap();
        Self { response, delivery: Delivery::Immediate }
    }

    pub fn bytes(status: u16, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self::new(status, content_type, full_body(body))
    }

    /// Builds a response from `json`, which is a `Value` or JSON text to send verbatim.
    pub fn json(status: u16, json: &(impl ToString + ?Sized)) -> Self {
        Self::bytes(status, "application/json", json.to_string())
    }

    /// Builds a Chat response with the content `text`.
    pub fn chat(text: &str) -> Self {
        Self::chat_message(&json!({"role": "assistant", "content": text}))
    }

    /// Builds a Chat response from an assistant `message`, which may have tool calls or reasoning.
    pub fn chat_message(message: &Value) -> Self {
        let finish = if message.get("tool_calls").is_some() { "tool_calls" } else { "stop" };
        let reply = json!({
            "id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "test-model",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25},
        });
        Self::json(200, &reply)
    }

    /// Builds an error response in OpenAI's format.
    pub fn error(status: u16, message: &str) -> Self {
        Self::json(status, &json!({"error": {"message": message, "type": "invalid_request_error"}}))
    }

    /// Builds a complete event stream with one event for each item of `data`.
    pub fn events(data: impl IntoIterator<Item = impl fmt::Display>) -> Self {
        Self::bytes(200, "text/event-stream", data.into_iter().map(format_event).collect::<String>())
    }

    /// Closes the connection without sending a response.
    pub fn reset() -> Self {
        Self { delivery: Delivery::Reset, ..Self::bytes(200, "text/plain", "") }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.response.headers_mut().append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        self
    }
}

/// Writes the body of a streamed response. Dropping it ends the body normally.
pub struct StreamWriter(mpsc::Sender<Result<Frame<Bytes>, BoxError>>);

impl StreamWriter {
    /// Writes `bytes` to the body. One write is buffered; a second blocks until the server has consumed the first.
    #[track_caller]
    pub fn write(&self, bytes: impl Into<Bytes>) {
        self.send_frame(Ok(Frame::data(bytes.into())));
    }

    /// Writes `bytes` unless the buffer is full or the stream is closed. Returns whether they were written.
    pub fn try_write(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.try_send(Ok(Frame::data(bytes.into()))).is_ok()
    }

    /// Writes a Chat chunk whose content delta is `text`.
    #[track_caller]
    pub fn write_text_delta(&self, text: &str) {
        self.write(format_chat_chunk(&json!({"role": "assistant", "content": text}), None));
    }

    /// Writes the final Chat chunk and `[DONE]`, and ends the body.
    #[track_caller]
    pub fn finish(self) {
        self.write(format_chat_chunk(&json!({}), Some("stop")) + &format_event("[DONE]"));
    }

    /// Closes the connection before the body is complete.
    #[track_caller]
    pub fn abort(self) {
        self.send_frame(Err("the test aborted the response body".into()));
    }

    #[track_caller]
    pub fn wait_until_cancelled(&self) {
        wait_until("the proxy to cancel its request", || self.0.is_closed());
    }

    #[track_caller]
    fn send_frame(&self, item: Result<Frame<Bytes>, BoxError>) {
        let sender = self.0.clone();
        assert!(
            block_on(async move { sender.send(item).await.is_ok() }),
            "failed to write the response body: the proxy closed the connection"
        );
    }
}

fn format_event(data: impl fmt::Display) -> String {
    format!("data: {data}\n\n")
}

fn format_chat_chunk(delta: &Value, finish: Option<&str>) -> String {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
    format_event(
        json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "test-model", "choices": [choice]}),
    )
}
