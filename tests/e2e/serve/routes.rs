//! Tests of routing: the upstream, path and API key with which a request is forwarded.

use serde_json::json;

use super::send_raw_target;
use crate::support::{CHAT_PATH, MockResponse, MockUpstream, Proxy, build_request};

const COUNT_TOKENS_PATH: &str = "/v1/messages/count_tokens";

#[test]
fn every_base_url_variant_reaches_the_endpoint() {
    let upstream = MockUpstream::start();
    let base = format!("http://{}/api/v4/", upstream.address);
    let proxy = Proxy::with_upstream(&base).args(["--upstream", &format!("Mine={base}")]).start();
    for base in ["", "/v1", "/v1/", "/v1/v1", "/mine", "/mine/v1", "/MINE/V1/v1"] {
        for end in ["", "/"] {
            proxy.post(&format!("{base}/chat/completions{end}")).json(&build_request("Here?")).send().assert_ok();
            assert_eq!(upstream.last_request().target, "/api/v4/chat/completions", "{base}");
        }
        proxy.get(&format!("{base}/models/a%2Fb")).send().assert_ok();
        assert_eq!(upstream.last_request().target, "/api/v4/models/a%2Fb", "{base}");
    }
}

#[test]
fn upstream_without_a_path_serves_both_api_and_root_paths() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.address.to_string()).start();
    for (client_path, upstream_path) in [("/models", "/v1/models"), ("/v1/files", "/v1/files"), ("/props", "/props")] {
        proxy.get(client_path).send().assert_ok();
        assert_eq!(upstream.last_request().target, upstream_path);
    }
    let deployment = "/openai/deployments/d1/chat/completions?api-version=1";
    proxy.post(deployment).json(&build_request("Here?")).send().assert_ok();
    assert_eq!(upstream.last_request().target, deployment);
}

#[test]
fn request_cannot_escape_the_base_path_or_choose_the_host() {
    let (upstream, other) = (MockUpstream::start(), MockUpstream::start());
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    for path in ["/v1/../admin", "/v1/%2e%2E/admin", "/v1/a/..%2f..%2fadmin", "/v1/..%5cadmin", "/v1/..;/admin"] {
        assert!(send_raw_target(&proxy, &format!("GET {path}")).starts_with("HTTP/1.1 400"), "{path}");
    }
    assert!(send_raw_target(&proxy, &format!("CONNECT {}", other.address)).starts_with("HTTP/1.1 400"));
    assert!(upstream.requests().is_empty());

    send_raw_target(&proxy, &format!("GET {}/models", other.url()));
    send_raw_target(&proxy, &format!("GET //{}/models", other.address));
    proxy.get("/v1/models").header("host", &other.address.to_string()).send().assert_ok();
    assert_eq!((upstream.requests().len(), other.requests().len()), (3, 0));
}

#[test]
fn model_selects_the_route_and_each_key_goes_only_to_its_upstream() {
    let (big, small) = (MockUpstream::start(), MockUpstream::start());
    let config = format!(
        "[[route]]\nname = 'big'\nurl = '{}'\nkey_env = 'BIG_KEY'\nmodels = ['big-*']\n\
         [[route]]\nname = 'small'\nurl = '{}'\nmodels = 'small'\n",
        big.url(),
        small.url()
    );
    let proxy = Proxy::launch().config(&config).env("BIG_KEY", "sk-operator\n").start();
    let send = |path: &str, model: &str| {
        let body = json!({"model": model, "messages": build_request("Which?")["messages"]});
        proxy.post(&format!("{path}?key=sk-own")).bearer_token("sk-own").header("api-key", "sk-own").json(&body).send()
    };
    for path in [CHAT_PATH, "/v1/embeddings"] {
        send(path, "BIG-2").assert_ok();
        let received = big.last_request();
        assert_eq!((&*received.target, received.header("authorization")), (path, Some("Bearer sk-operator")));
        assert!(!format!("{received:?}").contains("sk-own") && received.header("api-key").is_none());
        send(path, "small").assert_ok();
        assert_eq!(small.last_request().header("authorization"), Some("Bearer sk-own"));
        send(path, "other").assert_error(404, "big, small");
    }
    send("/small/v1/chat/completions", "big-2").assert_ok();
    assert_eq!((big.requests().len(), small.requests().len()), (2, 3));
    assert!(!proxy.output().contains("sk-o"));
}

#[test]
fn unknown_route_error_lists_the_configured_routes() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&format!("mine={}", upstream.url())).start();
    proxy.send_chat(&build_request("Where?")).assert_error(404, "/NAME/v1, where NAME is one of: mine");
    proxy.get("/mien/v1/models").send().assert_error(404, "mine");
}

#[test]
fn listing_models_works_across_dialects() {
    let upstream = MockUpstream::start();
    Proxy::with_upstream(&upstream.url())
        .args(["--profile", "anthropic"])
        .start()
        .get("/v1/models")
        .bearer_token("sk-1")
        .send()
        .assert_ok();
    let received = upstream.last_request();
    assert_eq!((received.header("x-api-key"), received.header("authorization")), (Some("sk-1"), None));
    assert!(received.header("anthropic-version").is_some());
}

#[test]
fn count_tokens_is_forwarded_if_supported_and_estimated_otherwise() {
    let upstream = MockUpstream::start();
    let request = build_request(&"word ".repeat(800));
    let count = |proxy: &Proxy| {
        proxy.post(COUNT_TOKENS_PATH).json(&request).send().assert_ok().json()["input_tokens"].as_u64().unwrap()
    };

    let chat_only = Proxy::with_upstream(&upstream.url()).args(["--profile", "deepseek"]).start();
    let estimate = count(&chat_only);
    assert!((1000..1050).contains(&estimate) && upstream.requests().is_empty(), "{estimate}");
    assert_eq!(chat_only.post(COUNT_TOKENS_PATH).json("{").send().assert_error(400, "JSON").json()["type"], "error");

    let native = Proxy::with_upstream(&upstream.url()).args(["--profile", "anthropic"]).start();
    upstream
        .enqueue(MockResponse::json(200, &json!({"input_tokens": 7})))
        .enqueue(MockResponse::error(404, "No such path."));
    assert_eq!((count(&native), count(&native)), (7, estimate));
    assert_eq!((&*upstream.last_request().target, upstream.last_request().json()), (COUNT_TOKENS_PATH, request));
}
