//! A mock upstream that responds immediately, always with a tool call.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Method, Request, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::dialect::{Dialect, MODEL};
use crate::text;

/// The reasoning text that each stream event adds.
pub const REASONING_DELTA: &str = "ponder ";
const LISTEN_BACKLOG: u32 = 4096;
const BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct UpstreamConfig {
    /// Requests in any other dialect get a 404, so that a case cannot measure the wrong dialect pair.
    pub dialect: Dialect,
    /// How to respond to a streaming Chat request. If `None`, request bodies are discarded without being parsed.
    pub streams: Option<StreamConfig>,
}

#[derive(Clone, Copy)]
pub struct StreamConfig {
    pub event_count: usize,
    pub event_interval: Duration,
}

/// The running server. It has its own thread and stops when dropped.
pub struct MockUpstream {
    pub port: u16,
    runtime: Option<Runtime>,
}

impl MockUpstream {
    pub fn start(upstream: UpstreamConfig) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let _runtime_guard = runtime.enter();
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(LISTEN_BACKLOG)?;
        let port = listener.local_addr()?.port();
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).expect("failed to set TCP_NODELAY");
                let service = service_fn(move |request| handle_request(upstream, request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Ok(Self { port, runtime: Some(runtime) })
    }
}

impl Drop for MockUpstream {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn handle_request(upstream: UpstreamConfig, request: Request<Incoming>) -> hyper::Result<Response> {
    let (head, mut body) = request.into_parts();
    let (mut length, mut buffered_body) = (0, Vec::new());
    while let Some(frame) = body.frame().await {
        let data = frame?.into_data().unwrap_or_default();
        length += data.len();
        if upstream.streams.is_some() {
            buffered_body.extend_from_slice(&data);
        }
    }
    // Some proxies check their upstream's health and list its models.
    if head.method == Method::GET {
        return Ok(axum::Json(json!({"object": "list", "data": [{"id": MODEL, "object": "model"}]})).into_response());
    }
    if !head.uri.path().ends_with(upstream.dialect.endpoint()) {
        return Ok(StatusCode::NOT_FOUND.into_response());
    }
    let is_streaming = [r#""stream":true"#, r#""stream": true"#]
        .iter()
        .any(|flag| memchr::memmem::find(&buffered_body, flag.as_bytes()).is_some());
    let (id, call) = (text::generate_id("reply_"), text::generate_id("call_"));
    let reasoning = format!("The file may explain it, so I will open it as {call}. {}", REASONING_DELTA.repeat(40));
    let response = upstream.dialect.build_response(
        &id,
        &upstream.dialect.build_turn(&call, Some(&reasoning)),
        length / BYTES_PER_TOKEN,
    );
    Ok(match upstream.streams.filter(|_| is_streaming) {
        Some(config) => {
            ([(header::CONTENT_TYPE, "text/event-stream")], build_event_stream(&response, config)).into_response()
        }
        None => axum::Json(response).into_response(),
    })
}

/// Streams `config.event_count` reasoning deltas, followed by the tool call of the Chat `response`.
fn build_event_stream(response: &Value, config: StreamConfig) -> Body {
    let event = |delta: Value, finish_reason: Option<&str>| {
        let chunk = json!({
            "id": response["id"], "object": "chat.completion.chunk", "created": 1, "model": MODEL,
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            "usage": finish_reason.map(|_| &response["usage"]),
        });
        Bytes::from(format!("data: {chunk}\n\n"))
    };
    let mut call = response["choices"][0]["message"]["tool_calls"][0].clone();
    call["index"] = json!(0);
    let reasoning_event = event(json!({"role": "assistant", "reasoning_content": REASONING_DELTA}), None);
    let final_events =
        [event(json!({"tool_calls": [call]}), None), event(json!({}), Some("tool_calls")), "data: [DONE]\n\n".into()];
    Body::from_stream(stream::iter(std::iter::repeat_n(reasoning_event, config.event_count).chain(final_events)).then(
        move |event| async move {
            // Both branches yield to the runtime, so that each event is a separate socket write.
            if config.event_interval.is_zero() {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(config.event_interval).await;
            }
            Ok::<_, Infallible>(event)
        },
    ))
}
