//! Tests that each limit rejects a request with an error that names its flag, and that the proxy keeps serving.

use std::io::{Read, Write};

use super::{compress_gzip, compress_zstd, send_raw_request, send_raw_target};
use crate::support::{CHAT_PATH, MockUpstream, Proxy, build_request, wait_for, wait_until};

fn start_with_limit(flag: &str, value: &str) -> (MockUpstream, Proxy) {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args([flag, value]).start();
    (upstream, proxy)
}

fn format_request_head(framing: &str) -> String {
    format!("POST {CHAT_PATH} HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n\r\n")
}

#[test]
fn a_large_image_passes_by_default() {
    let upstream = MockUpstream::start();
    let image =
        format!(r#"{{"type":"image_url","image_url":{{"url":"data:image/png;base64,{}"}}}}"#, "A".repeat(27 << 20));
    let body = format!(r#"{{"model":"test-model","messages":[{{"role":"user","content":[{image}]}}]}}"#);
    Proxy::with_upstream(&upstream.url()).args(["--store", "memory"]).start().send_chat(&body).assert_ok();
    assert!(upstream.last_request().body.len() >= image.len());
}

#[test]
fn oversized_body_gets_413_even_if_the_client_writes_it_all_before_reading() {
    let (upstream, proxy) = start_with_limit("--max-body", "1KB");
    let body = "x".repeat(20 << 20);
    let declared = format_request_head(&format!("content-length: {}", body.len()));
    let chunked =
        format!("{}{:x}\r\n{body}\r\n0\r\n\r\n", format_request_head("transfer-encoding: chunked"), body.len());
    let closing = format_request_head(&format!("connection: close\r\ncontent-length: {}", body.len())) + &body;
    for request in [format!("{declared}{body}"), declared, chunked, closing] {
        let reply = send_raw_request(&mut proxy.connect(), &request);
        assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("1.0 kB (--max-body)"), "{reply}");
    }
    proxy.post(CHAT_PATH).body(body).http2().send().assert_error(413, "--max-body");
    assert!(upstream.requests().is_empty());
    proxy.send_chat(&build_request("Small?")).assert_ok();
}

#[test]
fn a_body_is_bounded_after_decompression_too() {
    let (_upstream, proxy) = start_with_limit("--max-body", "1MB");
    let spaces = vec![b' '; 1 << 20];
    // gzip and zstd frames can be concatenated. The zstd body would decompress to 4 GiB.
    for (encoding, compressed) in
        [("gzip", compress_gzip(&spaces).repeat(100)), ("zstd", compress_zstd(&spaces).repeat(4096))]
    {
        assert!(compressed.len() < 1_000_000);
        proxy
            .post(CHAT_PATH)
            .header("content-encoding", encoding)
            .body(compressed)
            .send()
            .assert_error(413, "--max-body");
    }
}

#[test]
fn too_many_messages_are_refused() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--max-messages", "2", "--profile", "deepseek"]).start();
    let mut request = build_request("One");
    request["messages"] = vec![request["messages"][0].clone(); 3].into();
    proxy.post("/v1/messages/count_tokens").json(&request).send().assert_error(413, "--max-messages");
}

#[test]
fn in_flight_bytes_are_limited_and_released() {
    let (_upstream, proxy) = start_with_limit("--max-in-flight", "100KB");
    let request = build_request(&"x".repeat(60_000));
    let (partial_request, reply) = wait_for("a partial body to count against --max-in-flight", || {
        let mut partial_request = proxy.connect();
        write!(partial_request, "{}{}", format_request_head("content-length: 90000"), "x".repeat(60_000)).unwrap();
        proxy.get_admin("/healthz").send().assert_ok();
        Some((partial_request, proxy.send_chat(&request))).filter(|(_, reply)| reply.status != 200)
    });
    assert_eq!(reply.assert_error(503, "--max-in-flight").header("retry-after"), Some("1"));
    drop(partial_request);
    wait_until("the in-flight bytes to be released", || proxy.send_chat(&request).status == 200);
    proxy.send_chat(&build_request(&"x".repeat(200_000))).assert_error(413, "--max-in-flight");
}

#[test]
fn connection_over_the_limit_gets_503_and_probes_still_work() {
    let (_upstream, proxy) = start_with_limit("--max-connections", "2");
    let open_connections = [proxy.connect(), proxy.connect()];
    let body = "x".repeat(5 << 20);
    let reply = send_raw_request(
        &mut proxy.connect(),
        &(format_request_head(&format!("content-length: {}", body.len())) + &body),
    );
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("--max-connections"), "{reply}");
    proxy.send_chat(&build_request("Room?")).assert_error(503, "--max-connections");
    proxy.get_admin("/readyz").send().assert_ok();
    drop(open_connections);
    wait_until("a connection slot to be released", || {
        send_raw_target(&proxy, "GET /v1/models").starts_with("HTTP/1.1 200")
    });
}

#[test]
fn header_timeout_closes_incomplete_requests_but_not_slow_responses() {
    let (upstream, proxy) = start_with_limit("--header-timeout", "1s");
    let writer = upstream.enqueue_stream();
    let stream = proxy.get("/v1/files/f/content").open();
    let sockets = ["", "GET /v1/models HTTP/1.1\r\nhost: loc", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"].map(|sent| {
        let mut socket = proxy.connect();
        socket.write_all(sent.as_bytes()).unwrap();
        socket
    });
    for mut socket in sockets {
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    proxy.wait_for_output("--header-timeout");
    writer.write("late");
    drop(writer);
    assert_eq!(stream.read_to_end().unwrap().text(), "late");
}

#[test]
fn body_timeout_returns_408() {
    let (_upstream, proxy) = start_with_limit("--body-timeout", "200ms");
    let reply = send_raw_request(&mut proxy.connect(), &(format_request_head("content-length: 10") + "{"));
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("--body-timeout"), "{reply}");
}
