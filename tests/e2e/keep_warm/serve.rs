//! Tests of pings through the real binary.

use serde_json::{Value, json};

use super::provider::{ExpiringProvider, PausingClient};
use crate::support::postgres::Postgres;
use crate::support::{MESSAGES_PATH, MockResponse, MockUpstream, Proxy, ProxyBuilder, RESPONSES_PATH, wait_until};

const KEY: &str = "sk-ant-api03-keep-warm-test-key";

fn explain_session(proxy: &Proxy, session_id: &str) -> Value {
    proxy.run(["sessions", "explain", session_id, "--json"]).json()
}

fn sum_metric(proxy: &Proxy, name: &str) -> f64 {
    let text = proxy.get_admin("/metrics").send().text();
    let samples = text.lines().filter(|line| line.starts_with(&format!("refrain_{name}{{")));
    samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[test]
fn pausing_client_pays_less_than_direct_and_the_reported_cost_matches_the_bill() {
    let provider = ExpiringProvider::start();
    let mut proxy = provider.build_proxy().start();
    let (mut client, mut direct_client) = (PausingClient::new(KEY), PausingClient::new("direct"));
    let provider_origin = format!("http://{}", provider.upstream.address);
    let mut session_id = String::new();
    // Two ping intervals are longer than the lifetime.
    for request_index in 0..3 {
        provider.wait_for_pings(KEY, 2 * request_index);
        if request_index == 2 {
            // No ping follows this request, so the bill is final.
            client.body["thinking"] = json!({"type": "enabled", "budget_tokens": 500});
        }
        session_id = client.send_request(&proxy.url);
        direct_client.send_request(&provider_origin);
    }
    wait_until("the last request to be counted", || sum_metric(&proxy, "requests_total") == 3.0);
    let ping_count = provider.list_pings(KEY).len();
    wait_until("the pings to be counted", || sum_metric(&proxy, "pings_total") == ping_count as f64);
    let metric_cost = sum_metric(&proxy, "estimated_cost_tokens_total");
    assert!(proxy.get_admin(&format!("/sessions/{session_id}")).send().text().contains("keep-warm pings</span>"));
    proxy.stop();

    let (bill, direct_bill) = (provider.sum_bill(KEY), provider.sum_bill("direct"));
    assert!(bill < 0.55 * direct_bill, "{bill} against {direct_bill}");
    let explanation = explain_session(&proxy, &session_id);
    let get_total = |name: &str| explanation["totals"][name]["tokens"].as_f64().unwrap();
    for (reported, billed) in [(get_total("cost"), bill), (metric_cost, bill), (get_total("direct_cost"), direct_bill)]
    {
        assert!((reported / billed - 1.0).abs() < 0.03, "reported {reported}, billed {billed}");
    }
    assert_eq!((&explanation["totals"]["requests"], &explanation["totals"]["pings"]), (&json!(3), &json!(ping_count)));
    assert!(proxy.run(["sessions", "explain", &session_id]).assert_success().contains(" keep-warm pings; cost"));
    assert!(proxy.output().contains("keep-warm ping") && !proxy.output().contains(KEY), "{}", proxy.output());

    let mut expected_ping = provider.upstream.requests()[0].json();
    expected_ping.as_object_mut().unwrap().shift_remove("stream");
    expected_ping["max_tokens"] = json!(0);
    let ping = &provider.list_pings(KEY)[0];
    assert_eq!((ping.text(), ping.header("anthropic-beta")), (expected_ping.to_string(), Some("a-beta")));

    let export = proxy.run(["sessions", "export", &session_id]).json();
    let messages = export["messages"].as_array().unwrap();
    assert_eq!(messages.iter().filter(|message| message["role"] != "system").count(), 6);
    for entry in proxy.data_dir().read_dir().unwrap() {
        let bytes = std::fs::read(entry.unwrap().path()).unwrap();
        assert!(memchr::memmem::find(&bytes, KEY.as_bytes()).is_none());
    }
}

#[test]
fn abandoned_conversations_get_a_limited_number_of_pings_and_then_none_even_after_a_restart() {
    assert_pings_end_and_stay_off(None);
}

#[test]
fn pause_statistics_survive_a_restart_on_postgres() {
    if let Some(postgres) = Postgres::create_schema() {
        assert_pings_end_and_stay_off(Some(&postgres));
    }
}

/// Without `postgres`, proxies that are cloned from the builder share one SQLite file.
fn build_proxy_with_store(provider: &ExpiringProvider, postgres: Option<&Postgres>) -> ProxyBuilder {
    postgres.iter().fold(provider.build_proxy(), |builder, postgres| builder.env("REFRAIN_STORE", &postgres.url()))
}

fn assert_pings_end_and_stay_off(postgres: Option<&Postgres>) {
    let provider = ExpiringProvider::start();
    let mut proxy = build_proxy_with_store(&provider, postgres).start();
    for _ in 0..12 {
        PausingClient::new(KEY).send_request(&proxy.url);
    }
    (0..2).for_each(|_| provider.wait_for_intervals(&proxy, 2));
    proxy.restart();
    let ping_count = provider.list_pings(KEY).len();
    assert!((12..=12 * 4).contains(&ping_count), "{ping_count}");

    PausingClient::new(KEY).send_request(&proxy.url);
    provider.wait_for_intervals(&proxy, 2);
    assert_eq!(provider.list_pings(KEY).len(), ping_count);
}

#[test]
fn pings_stop_after_a_miss_a_refusal_or_a_deletion() {
    let provider = ExpiringProvider::start();
    let proxy = provider.build_proxy().start();
    let stopping_keys = ["evicted", "status-400", "status-401", "status-429", "status-529"];
    let session_ids = stopping_keys.map(|key| PausingClient::new(key).send_request(&proxy.url));
    let deleted_id = PausingClient::new("deleted").send_request(&proxy.url);
    proxy.call_admin(http::Method::DELETE, &format!("/api/sessions/{deleted_id}")).send();
    provider.wait_for_intervals(&proxy, 2);
    provider.wait_for_intervals(&proxy, 1);

    assert_eq!(stopping_keys.map(|key| provider.list_pings(key).len()), [1; 5]);
    assert!(provider.list_pings("deleted").is_empty());
    let get_ping = |index: usize| explain_session(&proxy, &session_ids[index])["requests"][0]["pings"][0].clone();
    assert_eq!((&get_ping(0)["outcome"], &get_ping(1)["outcome"]), (&json!("missed"), &json!("failed")));
    assert_eq!(get_ping(0)["cost"]["tokens"].as_f64().unwrap(), provider.sum_bill("evicted") / 2.0);
}

#[test]
fn prewarm_response_without_output_is_classified_by_its_usage() {
    let build_response = |output: Value, cached_tokens: u64| {
        let details = json!({"cached_tokens": cached_tokens, "cache_write_tokens": 5000 - cached_tokens});
        let usage = json!({"input_tokens": 5000, "input_tokens_details": details, "output_tokens": 0});
        json!({"id": "resp_1", "object": "response", "status": "completed", "output": output, "usage": usage})
    };
    let cases = [
        ("renewed", build_response(json!([]), 5000), 500.0),
        ("missed", build_response(json!([]), 0), 6250.0),
        ("failed", json!({"error": {"message": "an error with the status 200"}}), 0.0),
    ];
    let (upstream, ping_responses) = (MockUpstream::start(), cases.clone());
    upstream.set_default_handler(move |request| {
        let body = request.json();
        if body["prompt_cache_options"]["prewarm"] == true {
            let case = ping_responses.iter().find(|(outcome, ..)| body["input"] == *outcome);
            return MockResponse::json(200, &case.unwrap().1);
        }
        let content = json!([{"type": "output_text", "text": "Done."}]);
        let output = json!([{"type": "message", "role": "assistant", "content": content}]);
        MockResponse::json(200, &build_response(output, 0))
    });
    let proxy = Proxy::with_upstream(&upstream.url())
        .file("short.toml", "extends = 'openai'\ncache.lifetime = 3\n")
        .args(["--profile", "short.toml", "--keep-warm"])
        .start();
    let session_ids = cases.each_ref().map(|(outcome, ..)| {
        let instructions = format!("Report the outcome {outcome}. ").repeat(700);
        let body = json!({"model": "gpt-5.6", "instructions": instructions, "input": outcome});
        let request = proxy.post(RESPONSES_PATH).header("authorization", &format!("Bearer {outcome}"));
        request.json(&body).send().assert_ok().header("x-refrain-session").unwrap().to_owned()
    });
    wait_until("the second ping of the renewed entry", || sum_metric(&proxy, "pings_total") >= 4.0);

    for (session_id, (expected_outcome, _, expected_tokens)) in session_ids.iter().zip(cases) {
        let ping = &explain_session(&proxy, session_id)["requests"][0]["pings"][0];
        assert_eq!(ping["outcome"], expected_outcome);
        assert!((ping["cost"]["tokens"].as_f64().unwrap() - expected_tokens).abs() < 1.0, "{ping}");
    }
}

#[test]
fn three_consecutive_misses_suspend_the_tenants_pings() {
    let provider = ExpiringProvider::start();
    let proxy = provider.build_proxy().start();
    for _ in 0..3 {
        PausingClient::new("evicted").send_request(&proxy.url);
    }
    provider.wait_for_intervals(&proxy, 2);
    PausingClient::new("evicted").send_request(&proxy.url);
    provider.wait_for_intervals(&proxy, 2);
    assert_eq!(provider.list_pings("evicted").len(), 3);
}

#[test]
fn reload_cancels_pending_pings() {
    let provider = ExpiringProvider::start();
    let proxy = provider.build_proxy().start();
    proxy.wait_for_output("Keep-warm is on, with a budget of $5.00 a day.");
    PausingClient::new(KEY).send_request(&proxy.url);
    proxy.reload();
    provider.wait_for_intervals(&proxy, 2);
    assert!(provider.list_pings(KEY).is_empty());
}

#[test]
fn ineligible_requests_get_no_ping() {
    let provider = ExpiringProvider::start();
    let proxy = provider.build_proxy().start();
    let cases = [
        ("sk-ant-oat01-login", "stream", json!(false)),
        ("small", "system", json!("Be brief.")),
        ("thinking-budget", "thinking", json!({"type": "enabled", "budget_tokens": 500})),
    ];
    for (key, field, value) in &cases {
        let mut client = PausingClient::new(key);
        client.body[field] = value.clone();
        client.send_request(&proxy.url);
    }
    provider.wait_for_intervals(&proxy, 2);
    for (key, ..) in cases {
        let requests = provider.upstream.requests();
        assert_eq!(requests.iter().filter(|request| request.header("x-api-key") == Some(key)).count(), 1, "{key}");
    }
}

#[test]
fn only_the_latest_branch_is_pinged_and_never_a_side_request() {
    let provider = ExpiringProvider::start();
    let proxy = provider.build_proxy().start();
    let mut client = PausingClient::new(KEY);
    client.send_request(&proxy.url);
    client.clone().send_request(&proxy.url);
    client.send_request(&proxy.url);
    let latest_messages = provider.upstream.last_request().json()["messages"].clone();
    // A side request leaves out the last reply, and asks something else.
    client.body["messages"] = latest_messages.clone();
    client.send_request(&proxy.url);
    provider.wait_for_pings(KEY, 2);
    assert!(provider.list_pings(KEY).iter().all(|ping| ping.json()["messages"] == latest_messages));
}

#[test]
fn budget_caps_the_spending_of_a_day_across_restarts() {
    let provider = ExpiringProvider::start();
    // One ping costs about $0.0015.
    let mut proxy = provider.build_proxy().args(["--keep-warm-budget", "0.002"]).start();
    for _ in 0..2 {
        PausingClient::new(KEY).send_request(&proxy.url);
        proxy.wait_for_output("--keep-warm-budget");
        assert_eq!(provider.list_pings(KEY).len(), 1);
        proxy.restart();
    }
    provider.build_proxy().args(["--keep-warm-budget=-1"]).assert_startup_failure("zero or more");
}

#[test]
fn shutdown_cancels_pending_pings_while_requests_drain() {
    let provider = ExpiringProvider::start();
    let (mut stopping_proxy, other_proxy) = (provider.build_proxy().start(), provider.build_proxy().start());
    let open_stream = provider.upstream.enqueue_stream();
    let small_request = json!({"model": "claude-sonnet-4-6", "max_tokens": 9, "stream": true, "messages": [{"role": "user", "content": "Hi"}]});
    let open_response = stopping_proxy.post(MESSAGES_PATH).json(&small_request).open();
    PausingClient::new(KEY).send_request(&stopping_proxy.url);
    stopping_proxy.send_signal("TERM");
    provider.wait_for_intervals(&other_proxy, 2);
    drop((open_stream, open_response));
    assert!(stopping_proxy.wait().success());
    assert!(provider.list_pings(KEY).is_empty());
}

#[test]
fn only_one_of_two_replicas_pings_a_conversation() {
    let provider = ExpiringProvider::start();
    let postgres = Postgres::create_schema();
    let builder = build_proxy_with_store(&provider, postgres.as_ref());
    let replicas = [builder.clone().start(), builder.start()];
    for replica in &replicas {
        wait_until("the store to open", || replica.get_admin("/api/sessions").send().status == 200);
    }
    let mut client = PausingClient::new(KEY);
    for replica in &replicas {
        client.send_request(&replica.url);
    }
    wait_until("two pings", || sum_metric(&replicas[1], "pings_total") >= 2.0);
    assert_eq!(sum_metric(&replicas[0], "pings_total"), 0.0);
    assert!(provider.list_pings(KEY).iter().all(|ping| ping.json()["messages"].as_array().unwrap().len() == 3));
}
