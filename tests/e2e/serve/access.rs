//! Tests of access control by `Host`, `Origin` and token.

use http::Method;

use crate::support::{CHAT_PATH, MockUpstream, Proxy, ProxyBuilder, build_request};

const LISTEN_ON_ALL_ADDRESSES: [&str; 4] = ["--listen", "0.0.0.0:0", "--admin-listen", "0.0.0.0:0"];
const USER_CONFIG: &str = "[[user]]\nname = 'first'\ntoken_env = 'FIRST_TOKEN'\n";

/// Configures the route `paid`, which adds the operator's key, and the route `listener_origin`, which does not.
fn configure_team_routes(upstream: &MockUpstream, extra_config: &str) -> ProxyBuilder {
    let url = upstream.url();
    let routes =
        format!("[[route]]\nname = 'paid'\nurl = '{url}'\nkey_env = 'PAID'\n[[route]]\nname = 'own'\nurl = '{url}'\n");
    Proxy::launch().config(&(routes + extra_config)).env("PAID", "sk-operator").env("FIRST_TOKEN", "first-token")
}

#[test]
fn on_loopback_a_foreign_host_or_origin_is_refused_on_both_listeners() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    for (call, listener_origin) in
        [(proxy.get("/v1/models"), &proxy.url), (proxy.get_admin("/healthz"), &proxy.admin_url)]
    {
        for host in ["site.example", "localhost.site.example:80", "127.0.0.1.site.example"] {
            call.clone().header("host", host).send().assert_error(403, "--allow-host");
        }
        for origin in ["https://site.example", "null", "http://localhost:3000"] {
            call.clone().header("origin", origin).send().assert_error(403, "--allow-origin");
        }
        for host in ["LOCALHOST:1", "[::1]:1", "127.0.0.1"] {
            call.clone().header("host", host).send().assert_ok();
        }
        call.header("origin", listener_origin).send().assert_ok();
    }
    assert_eq!(upstream.requests().len(), 4);
}

#[test]
fn an_allowed_host_passes_and_an_allowed_origin_gets_cors() {
    let upstream = MockUpstream::start();
    let allowed = ["--allow-host", "Box.example:8484", "--allow-origin", "https://App.example/"];
    let proxy = Proxy::with_upstream(&upstream.url()).args(allowed).start();
    for call in [proxy.get("/v1/models"), proxy.get_admin("/healthz")] {
        let reply = call.header("host", "box.example").header("origin", "https://app.example").send().assert_ok();
        assert_eq!(reply.header("access-control-allow-origin"), Some("https://app.example"));
    }
    let preflight = proxy.request(Method::OPTIONS, CHAT_PATH).header("origin", "https://app.example");
    let reply =
        preflight.header("access-control-request-method", "POST").header("access-control-request-headers", "a").send();
    assert_eq!((reply.status, reply.header("access-control-allow-headers")), (204, Some("a")));
    assert_eq!(upstream.requests().len(), 1);
}

#[test]
fn off_loopback_the_operator_s_key_and_the_admin_pages_are_not_served_without_a_token() {
    let upstream = MockUpstream::start();
    let proxy = configure_team_routes(&upstream, "").args(LISTEN_ON_ALL_ADDRESSES).start();
    proxy
        .post("/paid/v1/chat/completions")
        .bearer_token("any")
        .json(&build_request("Free?"))
        .send()
        .assert_error(401, "[[user]]");
    proxy.get("/paid/v1/models").send().assert_error(401, "[[user]]");
    assert!(upstream.requests().is_empty());
    proxy.get("/own/v1/models").header("host", "team.example").send().assert_ok();

    for path in ["/", "/api/sessions"] {
        proxy.get_admin(path).bearer_token("").send().assert_error(401, "--admin-token");
    }
    for probe in ["/healthz", "/readyz"] {
        proxy.get_admin(probe).header("host", "team.example").send().assert_ok();
    }
}

#[test]
fn a_user_s_token_opens_the_route_and_never_goes_upstream() {
    let upstream = MockUpstream::start();
    for listen in ["127.0.0.1:0", "0.0.0.0:0"] {
        let proxy = configure_team_routes(&upstream, USER_CONFIG)
            .args(["--listen", listen, "--tenant-header", "X-Who"])
            .start();
        let paid = proxy.post("/paid/v1/chat/completions").header("x-who", "someone").json(&build_request("Paid?"));
        paid.clone().bearer_token("wrong").send().assert_error(401, "token");
        paid.clone().header("x-refrain-token", "wrong").send().assert_error(401, "token");
        for call in [paid.clone().bearer_token("first-token"), paid.header("x-api-key", "first-token")] {
            call.send().assert_ok();
            assert_eq!(upstream.last_request().header("authorization"), Some("Bearer sk-operator"));
        }
        proxy.get("/own/v1/models?key=first-token&a=1").bearer_token("first-token").send().assert_ok();
        assert_eq!(
            (&*upstream.last_request().target, upstream.last_request().header("authorization")),
            ("/v1/models?a=1", None)
        );
        proxy.get("/own/v1/models").header("x-refrain-token", "first-token").bearer_token("sk-own").send().assert_ok();
        assert_eq!(upstream.last_request().header("authorization"), Some("Bearer sk-own"));
        assert!(!proxy.output().contains("first-token"));
    }
    let upstream_log = format!("{:?}", upstream.requests());
    assert!(!upstream_log.contains("first-token") && !upstream_log.contains("someone"), "{upstream_log}");
}

#[test]
fn the_admin_token_is_a_bearer_token_or_a_password_and_probes_need_none() {
    let upstream = MockUpstream::start();
    let proxy =
        Proxy::with_upstream(&upstream.url()).args(LISTEN_ON_ALL_ADDRESSES).env("REFRAIN_ADMIN_TOKEN", "a:b").start();
    let page = proxy.get_admin("/no-such-page");
    assert!(
        page.clone().send().assert_error(401, "admin token").header("www-authenticate").unwrap().starts_with("Basic")
    );
    page.clone().bearer_token("wrong").send().assert_error(401, "admin token");
    assert_eq!(page.clone().bearer_token("a:b").send().status, 404);
    assert_eq!(page.header("authorization", "Basic bWU6YTpi").send().status, 404);
    proxy.get_admin("/readyz").send().assert_ok();
    assert!(!proxy.run(["serve", "--help"]).assert_success().contains("a:b"));
}

#[test]
fn a_key_in_a_route_s_url_needs_a_token_too() {
    let upstream = MockUpstream::start();
    let route = format!("{USER_CONFIG}[[route]]\nname = 'keyed'\nurl = '{}?key=sk-operator'\n", upstream.url());
    let proxy = configure_team_routes(&upstream, &route).start();
    proxy.get("/keyed/v1/models").send().assert_error(401, "token");
    proxy.get("/keyed/v1/models").bearer_token("first-token").send().assert_ok();
}

#[test]
fn users_of_the_operator_key_cannot_reach_provider_state_of_other_users() {
    let upstream = MockUpstream::start();
    let open =
        format!("[[route]]\nname = 'open'\nurl = '{}'\nkey_env = 'PAID'\nshare_account = true\n", upstream.url());
    let proxy = configure_team_routes(&upstream, &(open + USER_CONFIG)).start();
    let chained = serde_json::json!({"model": "m", "input": "And the code?", "previous_response_id": "resp_theirs"});
    let calls = |route| {
        let (files, responses) = (format!("/{route}/v1/files"), format!("/{route}/v1/responses"));
        [proxy.get(&files), proxy.post(&responses).json(&chained)].map(|call| call.bearer_token("first-token").send())
    };
    let [files, responses] = calls("paid");
    files.assert_error(403, "share_account");
    responses.assert_error(404, "previous_response_id");
    let post =
        |path: &str, body| proxy.post(&format!("/paid/v1/{path}")).bearer_token("first-token").json(&body).send();
    post("responses/compact", chained.clone()).assert_error(403, "share_account");
    post("responses", serde_json::json!({"input": "Later.", "background": true})).assert_error(403, "share_account");
    assert!(upstream.requests().is_empty());

    post("embeddings", build_request("Near?"));
    post("responses/compact", serde_json::json!({"input": "All of it."}));
    calls("open");
    assert_eq!(upstream.requests().len(), 4);
}
