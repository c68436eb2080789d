//! Tests of HTTP transport behaviour towards the client and the upstream.

use std::io::{BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread::JoinHandle;
use std::time::Duration;

use http::Version;

use super::{build_streaming_request, compress_gzip, compress_zstd, read_head, send_raw_request};
use crate::support::tls::{Pki, REMOTE_NAME};
use crate::support::{CHAT_PATH, MESSAGES_PATH, MockResponse, MockUpstream, Proxy, build_request, wait_until};

/// The consecutive failed writes, `WRITE_RETRY_INTERVAL` apart, that outlast a `--stall-timeout` of 2 s.
const BLOCKED_WRITE_COUNT: usize = 250;
const WRITE_RETRY_INTERVAL: Duration = Duration::from_millis(10);
const MAX_BUFFERED_MEGABYTES: usize = 100;

fn start_proxy() -> (MockUpstream, Proxy) {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    (upstream, proxy)
}

#[test]
fn end_to_end_headers_are_forwarded_and_hop_by_hop_headers_are_not() {
    let (upstream, proxy) = start_proxy();
    upstream.enqueue(
        MockResponse::chat("Hello.").header("x-request-id", "r1").header("connection", "x-hop").header("x-hop", "1"),
    );
    let sent = [
        ("x-mine", "kept"),
        ("connection", "x-ours"),
        ("x-ours", "1"),
        ("proxy-authorization", "Basic eA=="),
        ("x-refrain-anything", "1"),
        ("accept-encoding", "gzip"),
    ];
    let call =
        proxy.post(&format!("{CHAT_PATH}?api-version=a%20b")).bearer_token("sk-1").json(&build_request("Hello?"));
    let mut call = call;
    for (name, value) in sent {
        call = call.header(name, value);
    }
    let reply = call.send().assert_ok();
    assert_eq!((reply.header("x-request-id"), reply.header("x-hop")), (Some("r1"), None));

    let received = upstream.last_request();
    assert_eq!(received.target, "/v1/chat/completions?api-version=a%20b");
    assert_eq!(received.json()["messages"], build_request("Hello?")["messages"]);
    assert_eq!(received.header("content-length"), Some(&*received.body.len().to_string()));
    assert_eq!(received.header("host"), Some(&*upstream.address.to_string()));
    assert_eq!(received.header("authorization"), Some("Bearer sk-1"));
    assert_eq!(sent.map(|(name, _)| received.header(name)), [Some("kept"), None, None, None, None, Some("identity")]);
}

#[test]
fn upstream_errors_and_redirects_are_relayed_to_the_client() {
    let ((upstream, proxy), redirect_target) = (start_proxy(), MockUpstream::start());
    upstream.enqueue(MockResponse::error(429, "Slow down.").header("retry-after", "7"));
    assert_eq!(
        proxy.send_chat(&build_request("One?")).assert_error(429, "Slow down.").header("retry-after"),
        Some("7")
    );

    upstream.enqueue(MockResponse::bytes(307, "text/plain", "").header("location", &redirect_target.url()));
    let reply = proxy.send_chat(&build_request("Two?"));
    assert_eq!((reply.status, reply.header("location")), (307, Some(&*redirect_target.url())));
    assert!(redirect_target.requests().is_empty());
}

#[test]
fn other_paths_are_streamed_unmodified_and_ignore_the_body_limit() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--max-body", "1KB"]).start();
    upstream
        .enqueue(MockResponse::bytes(200, "application/json", compress_gzip(b"{}")).header("content-encoding", "gzip"));
    assert_eq!(
        proxy.get("/v1/models?limit=1").header("accept-encoding", "gzip").send().assert_ok().body,
        compress_gzip(b"{}")
    );
    let received = upstream.last_request();
    assert_eq!((&*received.target, received.header("accept-encoding")), ("/v1/models?limit=1", Some("gzip")));
    assert_eq!((received.header("content-length"), received.header("transfer-encoding")), (None, None));

    let upload: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    for path in ["/v1/files", "/v1/threads/t1/messages"] {
        proxy.post(path).body(upload.clone()).send().assert_ok();
        assert!(upstream.last_request().target == path && upstream.last_request().body == upload);
    }
}

#[test]
fn compressed_bodies_are_decoded_and_observe_forwards_them_unchanged() {
    let body = build_request("Packed?").to_string();
    for mode in ["faithful", "observe"] {
        let upstream = MockUpstream::start();
        let proxy = Proxy::with_upstream(&upstream.url()).args(["--mode", mode]).start();
        for (encoding, compressed) in
            [("gzip", compress_gzip(body.as_bytes())), ("ZSTD", compress_zstd(body.as_bytes()))]
        {
            proxy.post(CHAT_PATH).header("content-encoding", encoding).body(compressed.clone()).send().assert_ok();
            let received = upstream.last_request();
            match received.header("content-encoding") {
                Some(sent) => assert!(sent == encoding && received.body == compressed),
                None => {
                    assert!(mode != "observe" && received.json()["messages"] == build_request("Packed?")["messages"])
                }
            }
        }
        proxy.post(CHAT_PATH).header("content-encoding", "gzip").json(&body).send().assert_error(400, "not valid gzip");
        proxy.post(CHAT_PATH).header("content-encoding", "br").json(&body).send().assert_error(415, "\"br\"");
    }
}

#[test]
fn chunked_bodies_and_expect_continue_work() {
    let (upstream, proxy) = start_proxy();
    let body = build_request("In pieces?").to_string();
    let mut socket = proxy.connect();
    let head = format!(
        "POST {CHAT_PATH} HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n"
    );
    assert!(send_raw_request(&mut socket, &head).starts_with("HTTP/1.1 100"));
    let chunks: String = body.chars().map(|char| format!("1\r\n{char}\r\n")).collect();
    assert!(send_raw_request(&mut socket, &format!("{chunks}0\r\n\r\n")).starts_with("HTTP/1.1 200"));
    let received = upstream.last_request();
    assert_eq!((received.header("expect"), received.header("transfer-encoding")), (None, None));
    assert_eq!(received.json()["messages"], build_request("In pieces?")["messages"]);
}

#[test]
fn stream_is_relayed_incrementally_and_client_disconnect_cancels_it() {
    let (upstream, proxy) = start_proxy();
    for http2 in [false, true] {
        let writer = upstream.enqueue_stream();
        let call = proxy.post(CHAT_PATH).json(&build_streaming_request("Go on?"));
        writer.write_text_delta("first");
        let mut stream = if http2 { call.http2() } else { call }.open();
        assert_eq!(stream.response.version == Version::HTTP_2, http2);
        stream.read_until("first");
        writer.write_text_delta("second");
        stream.read_until("second");
        drop(stream);
        writer.wait_until_cancelled();
    }
}

#[test]
fn client_disconnect_before_the_response_cancels_the_request() {
    let (upstream, proxy) = start_proxy();
    let writer = upstream.enqueue_stall();
    let body = build_request("Anyone?").to_string();
    let mut socket = proxy.connect();
    write!(socket, "POST {CHAT_PATH} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    upstream.last_request();
    drop(socket);
    writer.wait_until_cancelled();
}

#[test]
fn slow_reader_applies_backpressure_without_triggering_the_stall_timeout() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--stall-timeout", "2s"]).start();
    let writer = upstream.enqueue_stream();
    let stream = proxy.get("/v1/files/big/content").open();
    let (mut written, mut blocked_writes) = (0, 0);
    while blocked_writes < BLOCKED_WRITE_COUNT {
        if writer.try_write(vec![b'x'; 1 << 20]) {
            (written, blocked_writes) = (written + 1, 0);
        } else {
            blocked_writes += 1;
            std::thread::sleep(WRITE_RETRY_INTERVAL);
        }
        assert!(written < MAX_BUFFERED_MEGABYTES, "the proxy buffered {written} MB without backpressure");
    }
    drop(writer);
    assert_eq!(stream.read_to_end().unwrap().body.len(), written << 20);
}

#[test]
fn connections_are_reused_and_a_sent_request_is_never_resent() {
    let (upstream, proxy) = start_proxy();
    wait_until("a connection to be used twice", || {
        proxy.send_chat(&build_request("Again?")).assert_ok();
        upstream.requests().windows(2).any(|pair| pair[0].peer == pair[1].peer)
    });
    let before = upstream.requests().len();
    upstream.enqueue(MockResponse::reset());
    proxy.send_chat(&build_request("Lost?")).assert_error(502, "failed before the response was complete");
    assert_eq!(upstream.requests().len(), before + 1);

    proxy.send_chat(&build_request("Back?")).assert_ok();
    upstream.close_connections();
    proxy.get_admin("/healthz").send().assert_ok();
    proxy.send_chat(&build_request("After the pool went stale?")).assert_ok();
}

#[test]
fn unreachable_upstream_is_reported_in_the_client_dialect() {
    // The socket is bound so that no other test takes its port, but it does not listen.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/v1", closed.local_addr().unwrap());
    let proxy = Proxy::with_upstream(&format!("{url}?code=hush")).start();
    let reply = proxy.send_chat(&build_request("Hello?")).assert_error(502, &url);
    assert_eq!(reply.json()["error"]["code"], "upstream_unreachable");
    assert_eq!(
        proxy.post(MESSAGES_PATH).json(&build_request("Hello?")).send().assert_error(502, &url).json()["type"],
        "error"
    );
    proxy.wait_for_output("can't be reached");
    assert!(!reply.text().contains("hush") && !proxy.output().contains("hush"));
}

#[test]
fn stalled_or_aborted_upstream_response_is_reported() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--stall-timeout", "1s"]).start();
    let writer = upstream.enqueue_stall();
    proxy.send_chat(&build_request("Anyone?")).assert_error(504, "--stall-timeout");
    writer.wait_until_cancelled();

    for aborts in [true, false] {
        let writer = upstream.enqueue_stream();
        writer.write("half");
        let mut stream = proxy.get("/v1/files/f/content").open();
        stream.read_until("half");
        if aborts {
            writer.abort();
        }
        assert!(stream.read_to_end().is_err());
    }
}

#[test]
fn websocket_and_sigv4_requests_are_rejected_with_the_reason() {
    let (upstream, proxy) = start_proxy();
    let upgrade = proxy.get("/v1/responses").header("connection", "Upgrade").header("upgrade", "WebSocket");
    upgrade.send().assert_error(426, "WebSocket");
    let signed = proxy.post(CHAT_PATH).header("authorization", "AWS4-HMAC-SHA256 Credential=a/b, Signature=c");
    signed.json(&build_request("Signed?")).send().assert_error(400, "SigV4");
    assert!(upstream.requests().is_empty());
    // Some clients offer an h2c upgrade on every request, and continue with HTTP/1.1 if it is ignored.
    proxy
        .post(CHAT_PATH)
        .header("connection", "Upgrade")
        .header("upgrade", "h2c")
        .json(&build_request("Plain?"))
        .send()
        .assert_ok();
}

#[test]
fn tls_upstream_is_verified_and_uses_http2() {
    let pki = Pki::generate();
    let upstream = MockUpstream::start_tls(&pki);
    let trusting =
        |pki: &Pki| Proxy::with_upstream(&upstream.url()).file("ca.pem", &pki.authority).env("SSL_CERT_FILE", "ca.pem");
    trusting(&Pki::generate()).start().send_chat(&build_request("Who are you?")).assert_error(502, "certificate");
    assert!(upstream.requests().is_empty());

    let question = "A long one. ".repeat(50_000);
    assert_eq!(trusting(&pki).start().send_chat(&build_request(&question)).assert_ok().version, Version::HTTP_11);
    let received = upstream.last_request();
    assert_eq!(
        (received.version, received.header("content-length")),
        (Version::HTTP_2, Some(&*received.body.len().to_string()))
    );
    assert!(received.json()["messages"][0]["content"] == *question);
}

#[test]
fn streams_over_the_http2_concurrency_limit_use_another_connection() {
    let pki = Pki::generate();
    let upstream = MockUpstream::start_tls(&pki);
    let proxy =
        Proxy::with_upstream(&upstream.url()).file("ca.pem", &pki.authority).env("SSL_CERT_FILE", "ca.pem").start();
    let _open: Vec<_> =
        (0..101).map(|_| (upstream.enqueue_stream(), proxy.get("/v1/files/f/content").open())).collect();
    let received = upstream.requests();
    assert!(received[0].peer == received[50].peer && received[0].peer != received[100].peer);
}

#[test]
fn both_listeners_serve_tls_and_a_reload_renews_the_certificate() {
    let (upstream, pki) = (MockUpstream::start(), Pki::generate());
    let launch = Proxy::with_upstream(&upstream.url()).args(["--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    let launch = launch.file("cert.pem", &format!("\u{feff}{}", pki.certificate.replace('\n', "\r\n")));
    launch.clone().file("key.pem", &Pki::generate().key).assert_startup_failure("key.pem does not match cert.pem");

    let proxy = launch.file("key.pem", &pki.key).start();
    assert!(proxy.url.starts_with("https://"));
    let call = proxy.post(CHAT_PATH).json(&build_request("Private?"));
    call.clone().trust_root(&pki).send().assert_ok();
    assert_eq!(call.clone().trust_root(&pki).http2().send().assert_ok().version, Version::HTTP_2);
    proxy.get_admin("/healthz").trust_root(&pki).send().assert_ok();

    let renewed = Pki::generate();
    proxy.launch.write_file("cert.pem", &renewed.certificate);
    proxy.launch.write_file("key.pem", &renewed.key);
    proxy.reload();
    call.trust_root(&renewed).send().assert_ok();
}

/// Starts an HTTP proxy that accepts one `CONNECT` and tunnels it to `target`, regardless of the requested
/// host. Returns the proxy's address, and a thread that returns the request head.
fn start_tunnel(target: SocketAddr) -> (SocketAddr, JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = move || {
        let (mut client, server) = (listener.accept().unwrap().0, TcpStream::connect(target).unwrap());
        let head = read_head(&mut BufReader::new(&client));
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        for (from, to) in [(&client, &server), (&server, &client)] {
            let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
        }
        head
    };
    (address, std::thread::spawn(serve))
}

#[test]
fn https_proxy_uses_connect_and_its_password_is_not_sent_upstream() {
    let pki = Pki::generate();
    let upstream = MockUpstream::start_tls(&pki);
    let (address, head) = start_tunnel(upstream.address);
    let launch =
        Proxy::with_upstream(&format!("https://{REMOTE_NAME}")).env("HTTPS_PROXY", &format!("http://a:b@{address}"));
    launch
        .file("ca.pem", &pki.authority)
        .env("SSL_CERT_FILE", "ca.pem")
        .start()
        .send_chat(&build_request("Far?"))
        .assert_ok();
    let head = head.join().unwrap();
    assert!(head.starts_with(&format!("CONNECT {REMOTE_NAME}:443 ")) && head.contains("Basic YTpi"), "{head}");
    assert_eq!(upstream.last_request().header("proxy-authorization"), None);
}

#[test]
fn http_proxy_gets_plain_requests_but_none_for_loopback() {
    let (forwarder, local) = (MockUpstream::start(), MockUpstream::start());
    let routes = [format!("--upstream=far=http://{REMOTE_NAME}"), format!("--upstream=near={}", local.url())];
    let proxy = Proxy::launch().args(routes).env("http_proxy", &format!("http://a:b@{}", forwarder.address)).start();
    proxy.get("/far/v1/models").send().assert_ok();
    proxy.get("/near/v1/models").send().assert_ok();
    let received = forwarder.last_request();
    assert_eq!(
        (received.header("host"), received.header("proxy-authorization")),
        (Some(REMOTE_NAME), Some("Basic YTpi"))
    );
    assert_eq!((forwarder.requests().len(), local.last_request().header("proxy-authorization")), (1, None));
}

#[cfg(target_os = "linux")]
#[test]
fn a_host_in_no_proxy_is_reached_directly() {
    let (forwarder, direct) = (MockUpstream::start(), MockUpstream::start());
    // 0.0.0.0 reaches the local machine, but is not treated as a loopback address.
    let launch = Proxy::with_upstream(&direct.url().replace("127.0.0.1", "0.0.0.0"));
    let launch = launch.env("HTTP_PROXY", &format!("http://{}", forwarder.address));
    launch.clone().start().get("/v1/models").send().assert_ok();
    assert_eq!((forwarder.requests().len(), direct.requests().len()), (1, 0));
    launch.env("NO_PROXY", "other.invalid, 0.0.0.0").start().get("/v1/models").send().assert_ok();
    assert_eq!((forwarder.requests().len(), direct.requests().len()), (1, 1));
}
