use std::io::Write;

use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::BodyExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::dialect::reply::samples::{self, DIALECTS, build_target};
use crate::dialect::reply::{MAX_REPLY_BYTES, extract_error_message};
use crate::transcript::Dialect::{Chat, Messages, Responses};
use crate::transcript::FinishStatus;

type Chunk = Result<Bytes, BoxError>;

fn build_upstream_response(
    content_type: &str,
    chunks: impl stream::Stream<Item = Chunk> + Send + 'static,
) -> Response<Body> {
    let body = StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync();
    Response::builder().header(CONTENT_TYPE, content_type).body(body).unwrap()
}

/// Returns a streaming upstream response, and the sender through which the test supplies its chunks.
fn open_live_upstream() -> (mpsc::UnboundedSender<Chunk>, Response<Body>) {
    let (send, mut receive) = mpsc::unbounded_channel();
    (send, build_upstream_response(EVENT_STREAM, stream::poll_fn(move |context| receive.poll_recv(context))))
}

/// Relays `upstream` with a simulated store, whose commit completes when `durable` does.
async fn relay_with_store(
    upstream: Response<Body>,
    (from, to): (Dialect, Dialect),
    durable: impl Future<Output = ()> + Send + 'static,
) -> (Response<Body>, oneshot::Receiver<DecodedResponse>) {
    let (send, recorded) = oneshot::channel();
    let record = Box::new(move |response| {
        let _unread = send.send(response);
        durable.boxed()
    });
    (relay_response(upstream, from, build_target(to, true, &[]), UsageRules::default(), record).await, recorded)
}

async fn relay_to_client(
    upstream: Response<Body>,
    pair: (Dialect, Dialect),
) -> (Response<Body>, oneshot::Receiver<DecodedResponse>) {
    relay_with_store(upstream, pair, async {}).await
}

async fn read_body(response: Response<Body>) -> Bytes {
    response.into_body().collect().await.unwrap().to_bytes()
}

/// Returns the bytes of `response` that can be read without waiting.
fn read_available(response: &mut Response<Body>) -> Vec<u8> {
    let frames = (0..16).filter_map(|_| response.frame().now_or_never().flatten());
    frames.flat_map(|frame| frame.unwrap().into_data().unwrap()).collect()
}

async fn get_finish_statuses(recorded: oneshot::Receiver<DecodedResponse>) -> Vec<FinishStatus> {
    recorded.await.unwrap().choices.iter().map(|(_, status)| *status).collect()
}

#[tokio::test]
async fn an_untranslated_stream_is_relayed_without_buffering() {
    for (dialect, line_ending) in DIALECTS.into_iter().zip(["\r\n", "\n", "\r"]) {
        let stream = format!(": hello\n\n{}", str::from_utf8(&samples::build_stream_body(dialect)).unwrap())
            .replace('\n', line_ending);
        let (send, upstream) = open_live_upstream();
        let (mut response, recorded) = relay_to_client(upstream, (dialect, dialect)).await;
        for byte in stream.bytes() {
            send.send(Ok(vec![byte].into())).unwrap();
            assert_eq!(tokio::task::unconstrained(async { read_available(&mut response) }).await, [byte]);
        }
        assert_eq!(recorded.await.unwrap().choices[0].0.to_json().to_source(), samples::build_message_json(dialect));
    }
}

#[tokio::test]
async fn only_the_last_event_waits_for_the_store() {
    for dialect in DIALECTS {
        let (events, (commit, durable)) = (samples::list_events(dialect), oneshot::channel::<()>());
        let upstream = build_upstream_response(EVENT_STREAM, stream::iter([Ok(samples::build_stream_body(dialect))]));
        let (mut response, recorded) = relay_with_store(upstream, (dialect, dialect), durable.map(drop)).await;
        assert_eq!(read_available(&mut response), samples::encode_sse(&events[..events.len() - 1]));
        assert_eq!(get_finish_statuses(recorded).await, [FinishStatus::Finished]);
        drop(commit);
        assert_eq!(read_body(response).await, samples::encode_sse(events.last()));
    }
}

#[tokio::test]
async fn a_reply_is_relayed_if_the_commit_never_completes() {
    let upstream = build_upstream_response(JSON, stream::iter([Ok(samples::build_json_body(Chat))]));
    let (response, _) = relay_with_store(upstream, (Chat, Chat), std::future::pending()).await;
    assert_eq!(read_body(response).await, samples::build_json_body(Chat));
}

#[tokio::test]
async fn a_disconnect_records_a_partial_reply_and_cancels_the_upstream() {
    let (send, upstream) = open_live_upstream();
    let (mut response, recorded) = relay_to_client(upstream, (Chat, Messages)).await;
    send.send(Ok(samples::encode_sse(&samples::list_events(Chat)[..3]))).unwrap();
    assert!(!read_available(&mut response).is_empty());
    drop(response);
    assert!(send.is_closed());
    assert_eq!(get_finish_statuses(recorded).await, [FinishStatus::Partial]);
}

#[tokio::test]
async fn a_slow_client_applies_backpressure_to_the_upstream() {
    let endless = stream::repeat(samples::encode_sse([samples::build_chunk(r#"{"content":"la"}"#)])).map(Ok);
    let (mut response, recorded) = relay_to_client(build_upstream_response(EVENT_STREAM, endless), (Chat, Chat)).await;
    let frame = response.frame().await.unwrap().unwrap().into_data().unwrap();
    drop(response);
    let recorded = recorded.await.unwrap().choices[0].0.to_json().to_source().matches("la").count();
    assert_eq!(recorded, str::from_utf8(&frame).unwrap().matches("\"la\"").count());
    assert!(recorded > 1, "frames that are ready are joined");
}

#[tokio::test]
async fn an_invalid_or_oversized_reply_is_still_relayed() {
    let start = samples::encode_sse(&samples::list_events(Chat)[..2]);
    for (content_type, invalid_chunk, expected_statuses) in [
        (EVENT_STREAM, Bytes::from("data: {oops\n\n"), vec![FinishStatus::Partial]),
        (EVENT_STREAM, vec![b'x'; MAX_REPLY_BYTES + 1].into(), vec![FinishStatus::Partial]),
        (JSON, vec![b'x'; MAX_REPLY_BYTES + 1].into(), vec![]),
    ] {
        let chunks = [start.clone(), invalid_chunk, samples::build_stream_body(Chat)];
        let upstream = build_upstream_response(content_type, stream::iter(chunks.clone().map(Ok)));
        let (response, recorded) = relay_to_client(upstream, (Chat, Chat)).await;
        assert!(read_body(response).await == chunks.concat());
        assert_eq!(get_finish_statuses(recorded).await, expected_statuses);
    }
}

#[tokio::test]
async fn a_compressed_reply_is_recorded_and_relayed_unchanged() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&samples::build_json_body(Chat)).unwrap();
    let zstd = zstd::encode_all(&samples::build_json_body(Chat)[..], 1).unwrap();
    for (encoding, body) in [("GZIP", gzip.finish().unwrap()), ("zstd", zstd)] {
        for to in [Chat, Responses] {
            let mut upstream = build_upstream_response(JSON, stream::iter([Ok(body.clone().into())]));
            upstream.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static(encoding));
            let (response, recorded) = relay_to_client(upstream, (Chat, to)).await;
            assert_eq!(get_finish_statuses(recorded).await, [FinishStatus::Finished]);
            assert_eq!(response.headers().contains_key(CONTENT_ENCODING), to == Chat);
            assert_eq!(get_content_type(response.headers()), if to == Chat { JSON } else { EVENT_STREAM });
            let sent = read_body(response).await;
            assert!(if to == Chat { sent == body } else { sent.starts_with(b"event: response.created\n") });
        }
    }
}

#[tokio::test]
async fn a_connection_reset_is_an_error_in_the_clients_dialect() {
    let reset = |first| stream::iter([Ok(first), Err("reset".into())]);
    let (response, recorded) =
        relay_to_client(build_upstream_response(JSON, reset("{".into())), (Messages, Messages)).await;
    assert_eq!((response.status(), get_finish_statuses(recorded).await), (StatusCode::BAD_GATEWAY, vec![]));
    assert_eq!(extract_error_message(&read_body(response).await), "the reply is incomplete: reset");

    let start = samples::encode_sse(&samples::list_events(Chat)[..2]);
    let (response, recorded) =
        relay_to_client(build_upstream_response(EVENT_STREAM, reset(start)), (Chat, Messages)).await;
    let sent = String::from_utf8(read_body(response).await.into()).unwrap();
    assert!(sent.contains("Check") && sent.contains("event: error\n"), "{sent}");
    assert_eq!(get_finish_statuses(recorded).await, [FinishStatus::Partial]);
}

#[tokio::test]
async fn a_refusal_keeps_its_status_and_retry_headers() {
    let body = Bytes::from(r#"[{"error":{"message":"slow down"}}]"#);
    let head = || Response::builder().status(429).header("retry-after", "3").body(()).unwrap().into_parts().0;
    assert_eq!(read_body(relay_error(head(), body.clone(), Chat, Chat)).await, body);
    let response = relay_error(head(), body, Chat, Messages);
    assert_eq!((response.status().as_u16(), response.headers()["retry-after"].as_bytes()), (429, &b"3"[..]));
    let expected = r#"{"type":"error","error":{"message":"slow down","type":"rate_limit_error","code":null}}"#;
    assert_eq!(read_body(response).await, expected);
}

async fn connect_socket_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), listener.accept().await.unwrap().0)
}

#[tokio::test]
async fn buffered_events_reach_the_client_socket_before_a_disconnect() {
    let (to_upstream, mut provider) = connect_socket_pair().await;
    let (mut agent, from_agent) = connect_socket_pair().await;
    let event = String::from_utf8(samples::encode_sse([samples::build_chunk(r#"{"content":"la"}"#)]).into()).unwrap();
    let burst = format!("{:x}\r\n{event}\r\n", event.len()).repeat(40);
    tokio::spawn(async move {
        assert!(provider.read(&mut [0; 1024]).await.unwrap() > 0);
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
        provider.write_all(format!("{head}{burst}").as_bytes()).await.unwrap();
    });
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(to_upstream)).await.unwrap();
    tokio::spawn(connection);
    let upstream = sender.send_request(http::Request::new(String::new())).await.unwrap();
    let upstream = upstream.map(|body| body.map_err(BoxError::from).boxed_unsync());
    let (response, recorded) = relay_to_client(upstream, (Chat, Chat)).await;
    let response = parking_lot::Mutex::new(Some(response));
    let service = hyper::service::service_fn(move |_| {
        std::future::ready(response.lock().take().ok_or("unexpected second request"))
    });
    tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(from_agent), service));

    let mut received = String::new();
    agent.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    agent.read_to_string(&mut received).await.unwrap();
    assert!(received.ends_with(&format!("{}\r\n", event.repeat(40))), "one chunk, and no last one: {received}");
    assert_eq!(get_finish_statuses(recorded).await, [FinishStatus::Partial]);
}
