//! How pools are configured, who may use a route, and the merged list of models.

use serde_json::json;

use super::{count_posts, stop_endpoint};
use crate::support::{MockResponse, MockUpstream, Proxy, build_request};

#[test]
fn each_notation_makes_a_pool() {
    let endpoints = [MockUpstream::start(), MockUpstream::start()];
    let [first, second] = endpoints.each_ref().map(MockUpstream::url);
    let named_flags = [format!("--upstream=gpu={first}"), format!("--upstream=GPU={second}")];
    let notations = [
        ("", Proxy::with_upstream(&first).args(["--upstream", &second, "--upstream", &first])),
        ("", Proxy::launch().env("REFRAIN_UPSTREAM", &format!("{first},{second}"))),
        ("/gpu", Proxy::launch().args(named_flags)),
        ("/gpu", Proxy::launch().config(&format!("[[route]]\nname = 'gpu'\nurl = ['{first}', '{second}']"))),
    ];
    for (expected_count, (prefix, launch)) in (1..).zip(notations) {
        let proxy = launch.start();
        for question in ["One?", "Two?"] {
            proxy.post(&format!("{prefix}/v1/chat/completions")).json(&build_request(question)).send().assert_ok();
        }
        assert_eq!(endpoints.each_ref().map(count_posts), [expected_count; 2]);
    }
}

#[test]
fn invalid_pools_and_fallbacks_are_rejected() {
    let joined = "http://localhost:1/v1,http://localhost:2/v1";
    Proxy::with_upstream(joined).assert_startup_failure("contains a comma");
    Proxy::with_upstream(&format!("gpu={joined}")).assert_startup_failure("contains a comma");
    for (keys, expected) in [
        (format!("url = '{joined}'"), "contains a comma"),
        ("url = ['http://localhost:1', 'https://api.openai.com']".into(), "different providers"),
        ("url = ['http://localhost:1?key=a', 'http://localhost:1?key=b']".into(), "listed twice"),
        ("url = ['http://localhost:1?replica=1', 'http://localhost:1?replica=2']".into(), "listed twice"),
        ("url = 'localhost:1'\nfallback = 'missing'".into(), "is not a route"),
        ("url = 'localhost:1'\nfallback = 'gpu'".into(), "another `model`"),
        ("url = 'localhost:1'\nfallback = ['anthropic']\n[[route]]\nname = 'anthropic'".into(), "needs `key_env`"),
        ("url = 'localhost:1'\nfallback = { route = 'gpu', modle = 'm' }".into(), "modle"),
    ] {
        Proxy::launch().config(&format!("[[route]]\nname = 'gpu'\n{keys}")).assert_startup_failure(expected);
    }
}

#[test]
fn shadowed_route_causes_a_warning() {
    let format_route = |name, models| format!("[[route]]\nname = '{name}'\nurl = 'localhost:1'\nmodels = '{models}'\n");
    let routes = [format_route("exact", "qwen3-8b"), format_route("broad", "qwen*"), format_route("hidden", "qwen3-*")];
    let proxy = Proxy::launch().config(&routes.concat()).start();
    proxy.wait_for_output(r#"the route "broad" shadows the route "hidden""#);
    assert_eq!(proxy.output().matches("shadows").count(), 1);
}

#[test]
fn configured_users_make_every_route_require_a_token_unless_it_opts_out() {
    let upstream = MockUpstream::start();
    let config = format!(
        "user = [{{ name = 'one', token_env = 'USER_TOKEN' }}]
         route = [{{ name = 'closed', url = '{0}' }}, {{ name = 'open', url = '{0}', require_token = false }}]",
        upstream.url()
    );
    let proxy = Proxy::launch().config(&config).env("USER_TOKEN", "a-long-user-token").start();
    let post = |route: &str| proxy.post(&format!("/{route}/v1/chat/completions")).json(&build_request("Hello?"));
    post("closed").bearer_token("sk-own-key").send().assert_error(401, "needs a user's token");
    proxy.get("/closed/v1/models").send().assert_error(401, "needs a user's token");
    assert!(upstream.requests().is_empty());
    post("closed").bearer_token("a-long-user-token").send().assert_ok();
    post("open").send().assert_ok();
}

#[test]
fn model_list_merges_the_routes_and_sends_the_client_key_only_to_the_default() {
    let (default, paged) = (MockUpstream::start(), MockUpstream::start());
    default.enqueue(MockResponse::json(200, &json!({"data": [{"id": "llama", "max_model_len": 8}, {"id": "qwen-a"}]})));
    paged.enqueue(MockResponse::json(200, &json!({"data": [{"id": "qwen-b"}], "has_more": true, "last_id": "qwen-b"})));
    paged.enqueue(MockResponse::json(200, &json!({"data": [{"id": "qwen-c"}, {"id": "unrouted"}]})));
    let config = format!(
        "upstream = '{}'
         route = [{{ name = 'a', url = '{}', models = 'qwen*' }}, {{ name = 'b', url = '{}', models = ['x*', 'house'] }}]",
        default.url(),
        paged.url(),
        stop_endpoint(MockUpstream::start())
    );
    let proxy = Proxy::launch().config(&config).start();
    let list = proxy.get("/v1/models").bearer_token("sk-own-key").send().assert_ok().json();
    let ids: Vec<_> = list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).collect();
    assert_eq!(ids, ["qwen-b", "qwen-c", "house", "llama"]);
    assert_eq!((&list["data"][3]["max_model_len"], &list["data"][3]["object"]), (&json!(8), &json!("model")));
    assert_eq!(default.last_request().header("authorization"), Some("Bearer sk-own-key"));
    let last_page = paged.last_request();
    assert_eq!((last_page.target.as_str(), last_page.header("authorization")), ("/v1/models?after_id=qwen-b", None));

    proxy.get("/v1/models/qwen-b").send().assert_ok();
    assert_eq!(paged.last_request().target, "/v1/models/qwen-b");
}

#[test]
fn model_list_sends_the_client_key_only_to_the_route_that_serves_every_model() {
    let (shadowed, catch_all) = (MockUpstream::start(), MockUpstream::start());
    for upstream in [&shadowed, &catch_all] {
        upstream.enqueue(MockResponse::json(200, &json!({"data": [{"id": "llama"}]})));
    }
    let config = format!(
        "upstream = '{}'\nroute = [{{ name = 'a', url = '{}', models = '*' }}]",
        shadowed.url(),
        catch_all.url()
    );
    let proxy = Proxy::launch().config(&config).start();
    proxy.get("/v1/models").bearer_token("sk-own-key").send().assert_ok();
    assert_eq!(catch_all.last_request().header("authorization"), Some("Bearer sk-own-key"));
    assert_eq!(shadowed.last_request().header("authorization"), None);
}
