//! What happens when an endpoint fails.

use serde_json::json;

use super::{PoolFixture, create_agent, read_endpoint_metric, send_step, stop_endpoint};
use crate::support::{MockResponse, MockUpstream, Proxy, build_request, wait_until};

#[test]
fn stopped_endpoint_fails_no_request_and_the_move_is_reported() {
    let (mut pool, mut agent) = (PoolFixture::start(2), create_agent());
    let index = pool.route_step(&mut agent);
    let stopped_url = stop_endpoint(pool.endpoints.remove(index));

    let response = send_step(&pool.proxy, &mut agent);
    assert_eq!(response.header("x-refrain-break"), Some("endpoint-changed"));
    assert_eq!(send_step(&pool.proxy, &mut agent).header("x-refrain-break"), None);
    pool.proxy.post("/v1/embeddings").json(&json!({"model": "m", "input": "text"})).send().assert_ok();

    let read_metric = |name| read_endpoint_metric(&pool.proxy, name, &stopped_url);
    assert_eq!(["up", "requests_total", "failures_total", "ejections_total"].map(read_metric), [0.0, 2.0, 1.0, 1.0]);
    pool.proxy.wait_for_output("ejected an endpoint");
    pool.proxy.wait_for_output(&format!("test-model at {}", pool.endpoints[0].url()));
    assert!(pool.proxy.get_admin("/").send().assert_ok().text().contains("<td>Ejected</td>"));
    let session_id = response.header("x-refrain-session").unwrap();
    let explanation = pool.proxy.run(["sessions", "explain", session_id]).assert_success();
    for expected in ["moved to another endpoint", &stopped_url, &pool.endpoints[0].url()] {
        assert!(explanation.contains(expected), "{expected} is not in {explanation}");
    }
}

#[test]
fn only_a_request_that_cannot_be_generating_is_repeated() {
    let pool = PoolFixture::start(2);
    let cases = [(500, 500), (502, 502), (504, 504), (400, 400), (503, 200), (529, 200), (429, 200)];
    let failures = cases.map(|(status, expected)| (MockResponse::error(status, "Failed."), expected));
    for (failure, expected_status) in [(MockResponse::reset(), 502)].into_iter().chain(failures) {
        let mut agent = create_agent();
        let index = pool.route_step(&mut agent);
        let count_before = pool.count_requests()[1 - index];
        pool.endpoints[index].enqueue(failure);
        agent.add_user_message("Continue.");
        assert_eq!(agent.build_request(&pool.proxy).send().status, expected_status);
        assert_eq!(pool.count_requests()[1 - index] - count_before, usize::from(expected_status == 200));
    }
}

#[test]
fn retry_after_diverts_only_the_limited_key() {
    let (pool, mut limited, mut other) = (PoolFixture::start(2), create_agent(), create_agent());
    other.key = "sk-another-key".into();
    let index = pool.route_step(&mut other);
    pool.endpoints[index].enqueue(MockResponse::error(429, "Slow down.").header("retry-after", "300"));
    limited.tools.clear();
    for number in 0..6 {
        limited.system = json!(format!("{number}: a prompt that is cached nowhere."));
        limited.history.clear();
        send_step(&pool.proxy, &mut limited);
    }
    assert_eq!(pool.count_requests()[index], 2);
    assert_eq!(pool.route_step(&mut other), index);
}

#[test]
fn busy_pool_relays_its_error_after_a_bounded_number_of_attempts() {
    let pool = PoolFixture::start(6);
    for endpoint in &pool.endpoints {
        endpoint.set_default_handler(|_| MockResponse::error(503, "Overloaded.").header("retry-after", "300"));
    }
    for expected_total in [4, 6, 7] {
        let response = pool.proxy.send_chat(&build_request("Hello?")).assert_error(503, "Overloaded.");
        assert_eq!(response.header("retry-after"), Some("300"));
        assert_eq!(pool.count_requests().iter().sum::<usize>(), expected_total);
    }
}

#[test]
fn ejected_endpoint_returns_gradually_after_a_probe_without_a_client_key() {
    let pool = PoolFixture::start(2);
    let (endpoint, url) = (&pool.endpoints[0], pool.endpoints[0].url());
    endpoint.set_default_handler(|_| MockResponse::error(503, "Loading."));
    wait_until("the endpoint to be ejected", || {
        send_step(&pool.proxy, &mut create_agent());
        read_endpoint_metric(&pool.proxy, "up", &url) == 0.0
    });
    assert_eq!(pool.count_requests()[0], 5);

    endpoint.set_default_handler(|_| MockResponse::chat("Ready."));
    pool.proxy.wait_for_output("restored an endpoint");
    let probe = endpoint.last_request();
    assert_eq!((probe.target.as_str(), probe.header("authorization")), ("/v1/models", None));
    assert!(read_endpoint_metric(&pool.proxy, "weight", &url) < 1.0);
    wait_until("the endpoint to get a conversation", || pool.route_step(&mut create_agent()) == 0);
}

#[test]
fn connection_is_not_reused_if_its_keep_alive_timeout_has_passed() {
    for (keep_alive, expected_reuse) in [("timeout=0", false), ("max=9, Timeout=40", true)] {
        let upstream = MockUpstream::start();
        upstream.set_default_handler(move |_| MockResponse::chat("Hello.").header("keep-alive", keep_alive));
        let proxy = Proxy::with_upstream(&upstream.url()).start();
        for _ in 0..6 {
            proxy.send_chat(&build_request("Hello?")).assert_ok();
        }
        let is_reused = upstream.requests().windows(2).any(|pair| pair[0].peer == pair[1].peer);
        assert_eq!(is_reused, expected_reuse, "{keep_alive}");
    }
}

#[test]
fn stateless_request_gets_the_first_error_response_if_every_endpoint_fails() {
    let mut pool = PoolFixture::start(2);
    stop_endpoint(pool.endpoints.remove(1));
    pool.endpoints[0].set_default_handler(|_| MockResponse::error(503, "Overloaded."));
    // The first request ejects the stopped endpoint, so the second tries it last.
    for _ in 0..2 {
        let request = pool.proxy.post("/v1/embeddings").json(&json!({"model": "m", "input": "text"}));
        request.send().assert_error(503, "Overloaded.");
    }
}

#[test]
fn refusal_with_status_500_does_not_eject_an_endpoint() {
    let pool = PoolFixture::start(2);
    for endpoint in &pool.endpoints {
        endpoint.set_default_handler(|_| MockResponse::error(500, "Failed to parse tool call arguments as JSON."));
    }
    for _ in 0..10 {
        assert_eq!(pool.proxy.send_chat(&build_request("Hello?")).status, 500);
    }
    for endpoint in &pool.endpoints {
        assert_eq!(read_endpoint_metric(&pool.proxy, "ejections_total", &endpoint.url()), 0.0);
    }
}
