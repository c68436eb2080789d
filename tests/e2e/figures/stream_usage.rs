//! Tests of upstreams whose Chat stream has usage only on request.

use serde_json::{Value, json};

use super::get_stats;
use crate::support::{MockResponse, MockUpstream, Proxy, build_request};

const TEXT_EVENT: &str = r#"data: {"choices":[{"index":0,"delta":{"content":"Hello."},"finish_reason":"stop"}]}"#;
const USAGE: &str = r#""usage":{"prompt_tokens":70,"completion_tokens":3}"#;

fn build_streaming_request(options: Option<Value>) -> Value {
    let mut request = build_request("Hello?");
    request["stream"] = true.into();
    if let Some(options) = options {
        request["stream_options"] = options;
    }
    request
}

#[test]
fn usage_is_requested_and_relayed_only_to_a_client_that_asked() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "vllm"]).start();
    for (options, choices, separator) in [
        (None, "[]", "\n\n"),
        (Some(json!({"include_usage": false, "other": 1})), r#"[{"index":0,"delta":{"content":null}}]"#, "\r\n\r\n"),
        (Some(json!({"include_usage": true})), "[]", "\n\n"),
    ] {
        let usage_event = format!(r#"data: {{"choices":{choices},{USAGE}}}{separator}"#);
        let stream = format!("{TEXT_EVENT}{separator}{usage_event}data: [DONE]{separator}");
        upstream.enqueue(MockResponse::bytes(200, "text/event-stream", stream.clone()));
        let request = build_streaming_request(options);
        let has_asked = request["stream_options"]["include_usage"] == true;
        let expected = if has_asked { stream } else { stream.replace(&usage_event, "") };
        assert_eq!(proxy.send_chat(&request).assert_ok().text(), expected);
        let sent_options = &upstream.last_request().json()["stream_options"];
        assert_eq!(
            (&sent_options["include_usage"], &sent_options["other"]),
            (&json!(true), &request["stream_options"]["other"])
        );
    }
    assert_eq!(get_stats(&proxy, &[])["total"]["prompt_tokens"], 210);
}

#[test]
fn usage_is_not_requested_without_a_stream_or_a_profile_rule_or_in_observe_mode() {
    for (flags, request) in [
        (["--profile", "vllm", "--mode", "faithful"], build_request("Hello?")),
        (["--profile", "generic", "--mode", "faithful"], build_streaming_request(None)),
        (["--profile", "vllm", "--mode", "observe"], build_streaming_request(None)),
    ] {
        let upstream = MockUpstream::start();
        upstream.enqueue(MockResponse::chat("Hello."));
        Proxy::with_upstream(&upstream.url()).args(flags).start().send_chat(&request).assert_ok();
        assert_eq!(upstream.last_request().json().get("stream_options"), None, "{flags:?}");
    }
}

#[test]
fn upstream_that_refuses_the_option_gets_the_request_without_it() {
    let upstream = MockUpstream::start();
    upstream.enqueue(MockResponse::error(400, "Unrecognized request argument supplied: stream_options"));
    upstream.enqueue(MockResponse::bytes(200, "text/event-stream", format!("{TEXT_EVENT}\n\ndata: [DONE]\n\n")));
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "vllm"]).start();
    proxy.send_chat(&build_streaming_request(None)).assert_ok();
    assert_eq!(upstream.last_request().json().get("stream_options"), None);
}
