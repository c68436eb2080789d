//! Tests of logins: tokens that are refreshed, the ChatGPT backend's route, and paths that no route serves.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::support::{CHAT_PATH, MockResponse, MockUpstream, Proxy, RequestBuilder, TestResponse, build_request};

const SESSION_HEADER: &str = "x-refrain-session";
const PRIVATE_TEXT: &str = "The vault code is PLUM-42.";

fn create_token(subject: &str, signature: &str) -> String {
    let claims = json!({"iss": "https://login.example", "sub": subject, "jti": signature});
    ["{\"alg\":\"RS256\"}", &claims.to_string(), signature].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".")
}

/// Sends a first request with `first_token`, and returns its session id and the body that continues it.
fn start_conversation(proxy: &Proxy, first_token: &str) -> (String, Value) {
    let mut body = build_request(PRIVATE_TEXT);
    let response = proxy.post(CHAT_PATH).bearer_token(first_token).json(&body).send().assert_ok();
    let new_messages = [response.json()["choices"][0]["message"].clone(), json!({"role": "user", "content": "Go on."})];
    body["messages"].as_array_mut().unwrap().extend(new_messages);
    (response.header(SESSION_HEADER).unwrap().into(), body)
}

fn start_proxy(upstream: &MockUpstream, profile: &str) -> Proxy {
    Proxy::with_upstream(&upstream.url()).args(["--profile", profile]).start()
}

fn get_session_id(request: RequestBuilder) -> String {
    request.send().assert_ok().header(SESSION_HEADER).unwrap().into()
}

#[test]
fn a_refreshed_token_keeps_its_session_only_where_the_upstream_verifies_it() {
    for (profile, subject, is_same_session) in
        [("azure", "ann", true), ("azure", "bob", false), ("generic", "ann", false)]
    {
        let upstream = MockUpstream::start();
        let proxy = start_proxy(&upstream, profile);
        let (session_id, body) = start_conversation(&proxy, &create_token("ann", "first"));
        let request = proxy.post(CHAT_PATH).bearer_token(&create_token(subject, "second")).json(&body);
        assert_eq!(get_session_id(request) == session_id, is_same_session, "{profile} {subject}");
    }
}

#[test]
fn claims_are_ignored_if_another_key_could_authenticate_the_request() {
    let upstream = MockUpstream::start();
    let proxy = start_proxy(&upstream, "azure");
    let (session_id, body) = start_conversation(&proxy, &create_token("ann", "first"));
    let request = proxy.post(CHAT_PATH).bearer_token(&create_token("ann", "invalid")).header("api-key", "other-key");
    assert_ne!(get_session_id(request.json(&body)), session_id);

    let config = format!("[[route]]\nname = 'azure'\nurl = '{}'\nkey_env = 'OPERATOR_KEY'", upstream.url());
    let proxy =
        Proxy::launch().config(&format!("{config}\nmodels = ['*']")).env("OPERATOR_KEY", "operator-key").start();
    let (session_id, body) = start_conversation(&proxy, &create_token("ann", "first"));
    let request = proxy.post("/azure/v1/chat/completions").bearer_token(&create_token("ann", "invalid"));
    assert_ne!(get_session_id(request.json(&body)), session_id);
}

#[test]
fn nothing_is_stored_or_returned_for_a_token_that_the_upstream_has_not_accepted() {
    let upstream = MockUpstream::start();
    let mut proxy = start_proxy(&upstream, "azure");
    let (session_id, mut body) = start_conversation(&proxy, &create_token("ann", "first"));
    let export_before = proxy.run(["sessions", "export", &session_id]).assert_success();
    let send_unverified = |request: RequestBuilder, body: &Value| -> TestResponse {
        request.bearer_token(&create_token("ann", "invalid")).json(body).send()
    };

    // The new message is large enough that an authenticated request would be committed before the reply.
    body["messages"][2]["content"] = json!("unverified text ".repeat(4000));
    for status in [401, 429, 500, 400] {
        upstream.set_default_handler(move |_| MockResponse::error(status, "rejected"));
        let response = send_unverified(proxy.post(CHAT_PATH), &body).assert_error(status, "rejected");
        assert_eq!(response.header(SESSION_HEADER), None);
    }

    upstream.set_default_handler(|request| MockResponse::error(400, &request.text()));
    let unknown_id = uuid::Uuid::new_v4().to_string();
    let [known, unknown] = [&session_id, &unknown_id].map(|id| {
        let request = proxy.post(CHAT_PATH).header("x-refrain-continue", id);
        send_unverified(request, &build_request("Repeat that.")).assert_error(401, "has not accepted").text()
    });
    assert!(known == unknown && !known.contains(PRIVATE_TEXT));

    proxy.stop();
    assert_eq!(proxy.run(["sessions", "list", "--json"]).json().as_array().unwrap().len(), 1);
    assert_eq!(proxy.run(["sessions", "export", &session_id]).assert_success(), export_before);
}

#[test]
fn a_chatgpt_login_on_the_openai_route_goes_to_the_chatgpt_route() {
    let (openai, chatgpt) = (MockUpstream::start(), MockUpstream::start());
    let upstreams =
        [format!("openai={}", openai.url()), format!("chatgpt=http://{}/backend-api/codex", chatgpt.address)];
    let proxy = Proxy::launch().args(upstreams.iter().flat_map(|upstream| ["--upstream", upstream])).start();
    let body = json!({"model": "gpt-6-sol", "input": "Hello.", "store": false, "prompt_cache_options": {}});
    for path in ["/openai/v1/responses", "/chatgpt/v1/responses", "/chatgpt/backend-api/codex/responses"] {
        let request = proxy.post(path).bearer_token(&create_token("ann", "first")).header("session-id", "thread-1");
        request.header("chatgpt-account-id", "account-1").json(&body).send();
        let received = chatgpt.last_request();
        assert_eq!(received.target, "/backend-api/codex/responses", "{path}");
        assert_eq!(
            ["chatgpt-account-id", "session-id"].map(|name| received.header(name)),
            ["account-1", "thread-1"].map(Some)
        );
        assert!(!received.text().contains("prompt_cache_options"));
    }
    assert_eq!((chatgpt.requests().len(), openai.requests().len()), (3, 0));

    proxy.post("/openai/v1/responses").bearer_token("sk-key").json(&body).send();
    assert_eq!(openai.last_request().target, "/v1/responses");
}

#[test]
fn a_declined_websocket_is_not_logged() {
    let upstream = MockUpstream::start();
    let mut proxy = start_proxy(&upstream, "openai");
    let response = proxy.get("/v1/responses").header("connection", "upgrade").header("upgrade", "websocket").send();
    assert_eq!(response.status, 426);
    proxy.stop();
    assert!(!proxy.output().contains("WARN"), "{}", proxy.output());
}

#[test]
fn gemini_native_paths_get_an_error_and_its_compatible_paths_are_served() {
    let upstream = MockUpstream::start();
    let upstream_argument = format!("gemini=http://{}/v1beta/openai", upstream.address);
    let proxy = Proxy::launch().args(["--upstream", &upstream_argument]).start();
    for path in ["v1beta/models/m:streamGenerateContent?alt=sse", "v1/models/m:countTokens", "v1/v1beta/cachedContents"]
    {
        proxy.post(&format!("/gemini/{path}")).json("{}").send().assert_error(404, "native API of gemini");
    }
    assert!(upstream.requests().is_empty());
    for path in ["/gemini/v1/chat/completions", "/gemini/v1beta/openai/chat/completions"] {
        proxy.post(path).json(&build_request("Hello.")).send().assert_ok();
        assert_eq!(upstream.last_request().target, "/v1beta/openai/chat/completions");
    }
}
