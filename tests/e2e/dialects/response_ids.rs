//! Continuing by response id never sends another user's history, a deleted one, or one that must not be stored.

use http::Method;
use serde_json::{Value, json};

use super::*;
use crate::support::{MockResponse, MockUpstream, RESPONSES_PATH, TestResponse};

fn build_response(response_id: &str) -> MockResponse {
    let content = json!([{"type": "output_text", "text": "Noted."}]);
    let output = json!([{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]);
    MockResponse::json(200, &json!({"id": response_id, "object": "response", "status": "completed", "output": output}))
}

/// Starts an upstream that answers with `response_ids` in order, and a proxy for it.
fn start_with_ids(response_ids: &[&str]) -> (MockUpstream, Proxy) {
    start_with_profile("openai", response_ids)
}

fn start_with_profile(profile: &str, response_ids: &[&str]) -> (MockUpstream, Proxy) {
    let upstream = MockUpstream::start();
    for response_id in response_ids {
        upstream.enqueue(build_response(response_id));
    }
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", profile]).start();
    (upstream, proxy)
}

fn create_response(proxy: &Proxy, mut body: Value) -> TestResponse {
    body["model"] = GPT_MODEL.into();
    proxy.post(RESPONSES_PATH).json(&body).send()
}

fn count_sessions(proxy: &Proxy) -> usize {
    proxy.run(["sessions", "list", "--json"]).json().as_array().unwrap().len()
}

#[test]
fn a_colliding_id_expands_only_the_history_of_the_same_end_user() {
    let (upstream, proxy) = start_with_ids(&["resp_7", "resp_7", "resp_8", "resp_9", "resp_10"]);
    for user in ["alice", "bob"] {
        create_response(&proxy, json!({"user": user, "input": format!("Secret of {user}.")})).assert_ok();
    }
    for user in ["alice", "bob", "carol"] {
        create_response(&proxy, json!({"user": user, "input": "Repeat it.", "previous_response_id": "resp_7"}))
            .assert_ok();
        for owner in ["alice", "bob"] {
            assert_eq!(upstream.last_request().text().contains(&format!("Secret of {owner}")), owner == user);
        }
    }
}

#[test]
fn an_id_with_two_histories_is_refused_and_a_fork_is_not_a_second_history() {
    let (upstream, proxy) = start_with_ids(&["resp_7", "resp_8", "resp_7"]);
    let follow_up = json!({"input": "Repeat it.", "previous_response_id": "resp_7"});
    create_response(&proxy, json!({"input": "First secret."})).assert_ok();
    proxy.run(["sessions", "fork", "last"]).assert_success();
    create_response(&proxy, follow_up.clone()).assert_ok();
    assert!(upstream.last_request().text().contains("First secret."));

    create_response(&proxy, json!({"input": "Second secret."})).assert_ok();
    create_response(&proxy, follow_up).assert_error(400, "ambiguous");
    assert_eq!(upstream.requests().len(), 3);
}

#[test]
fn a_response_is_deleted_from_the_store_only_if_the_upstream_deletes_it() {
    let (upstream, proxy) = start_with_ids(&["resp_1", "resp_2", "resp_other"]);
    create_response(&proxy, json!({"input": "My diagnosis."})).assert_ok();
    create_response(&proxy, json!({"input": "Go on.", "previous_response_id": "resp_1"})).assert_ok();
    proxy.run(["sessions", "fork", "last"]).assert_success();
    create_response(&proxy, json!({"input": "Another topic."})).assert_ok();
    let deletion = proxy.request(Method::DELETE, "/v1/responses/resp%5F1/");

    upstream.enqueue(MockResponse::error(500, "Try again."));
    assert_eq!(deletion.clone().send().status, 500);
    upstream.set_default_handler(|_| MockResponse::json(200, &json!({"deleted": true})));
    deletion.clone().bearer_token("sk-another-tenant").send().assert_ok();
    assert_eq!(count_sessions(&proxy), 3);

    deletion.send().assert_ok();
    assert_eq!(count_sessions(&proxy), 1);
    for response_id in ["resp_1", "resp_2"] {
        upstream.enqueue(build_response("resp_3"));
        create_response(&proxy, json!({"input": "Repeat it.", "previous_response_id": response_id})).assert_ok();
        assert_eq!(upstream.last_request().json()["previous_response_id"], response_id);
        assert!(!upstream.last_request().text().contains("diagnosis"));
    }
}

#[test]
fn a_translated_response_is_deleted_without_the_upstream() {
    let (mock, proxy) = start_proxy_with_mock("anthropic");
    let create = |body: Value| proxy.post(RESPONSES_PATH).bearer_token("sk-test").json(&body).send();
    let response_id = create(json!({"model": CLAUDE_MODEL, "input": "My diagnosis."})).assert_ok().json()["id"].clone();
    let path = format!("{RESPONSES_PATH}/{}", response_id.as_str().unwrap());
    assert_eq!(proxy.request(Method::DELETE, &path).bearer_token("sk-test").send().assert_ok().json()["deleted"], true);
    create(json!({"model": CLAUDE_MODEL, "input": "Repeat it.", "previous_response_id": response_id}))
        .assert_error(404, "previous_response_id");
    assert_eq!((mock.log().len(), count_sessions(&proxy)), (1, 0));
}

#[test]
fn store_false_carries_into_every_request_that_expands_the_history() {
    let (upstream, mut proxy) = start_with_ids(&["resp_1", "resp_2", "resp_3", "resp_4", "resp_5", "resp_6"]);
    let first = create_response(&proxy, json!({"input": "My diagnosis.", "store": false})).assert_ok();
    proxy.restart();
    let assert_not_stored = || {
        assert!(upstream.last_request().text().contains("My diagnosis."));
        assert_eq!(upstream.last_request().json()["store"], false);
    };
    create_response(&proxy, json!({"input": "Go on.", "previous_response_id": "resp_1"})).assert_ok();
    assert_not_stored();
    create_response(&proxy, json!({"input": "And then?", "previous_response_id": "resp_2", "store": true})).assert_ok();
    assert_not_stored();
    let by_session_id =
        proxy.post(RESPONSES_PATH).header("x-refrain-continue", first.header("x-refrain-session").unwrap());
    by_session_id.json(&json!({"model": GPT_MODEL, "input": "Finally?"})).send().assert_ok();
    assert_not_stored();

    create_response(&proxy, json!({"input": "Public."})).assert_ok();
    create_response(&proxy, json!({"input": "More.", "previous_response_id": "resp_5"})).assert_ok();
    assert_eq!(upstream.last_request().json().get("store"), None);
}

#[test]
fn an_unknown_id_is_not_sent_to_a_stateless_upstream() {
    for profile in ["deepseek", "ollama"] {
        let (upstream, proxy) = start_with_profile(profile, &["resp_1"]);
        create_response(&proxy, json!({"input": "My diagnosis."})).assert_ok();
        proxy.request(Method::DELETE, "/v1/responses/resp_1").send().assert_ok();
        create_response(&proxy, json!({"input": "Repeat it.", "previous_response_id": "resp_1"}))
            .assert_error(404, "previous_response_id");
        assert_eq!((upstream.requests().len(), count_sessions(&proxy)), (1, 0), "{profile}");
    }
}

#[test]
fn a_colliding_id_of_a_stateless_upstream_deletes_nothing() {
    let (_upstream, proxy) = start_with_profile("ollama", &["resp_7", "resp_7"]);
    for user in ["alice", "bob"] {
        create_response(&proxy, json!({"user": user, "input": format!("Secret of {user}.")})).assert_ok();
    }
    proxy.request(Method::DELETE, "/v1/responses/resp_7").send().assert_error(400, "ambiguous");
    assert_eq!(count_sessions(&proxy), 2);
}

#[test]
fn without_the_store_an_id_is_sent_only_to_an_upstream_that_stores_responses() {
    for (profile, expected_status) in [("openai", 200), ("generic", 503), ("ollama", 503)] {
        let (_upstream, mut proxy) = start_with_profile(profile, &["resp_1", "resp_2"]);
        create_response(&proxy, json!({"input": "My diagnosis."})).assert_ok();
        proxy.stop();
        let lock_owner = rusqlite::Connection::open(proxy.data_dir().join("refrain.db")).unwrap();
        lock_owner.execute_batch("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE").unwrap();
        proxy.restart();
        let reply = create_response(&proxy, json!({"input": "Repeat it.", "previous_response_id": "resp_1"}));
        assert_eq!(reply.status, expected_status, "{profile}");
    }
}

#[test]
fn a_credential_in_an_input_item_is_not_stored_and_its_redacted_copy_is_never_sent() {
    let tools = json!([{"type": "mcp", "server_label": "wiki", "authorization": "hush-hush"}]);
    let declaration = json!({"type": "additional_tools", "role": "developer", "tools": tools});
    let search_output = json!({"type": "tool_search_output", "call_id": "call_1", "tools": tools});
    let question = json!({"role": "user", "content": "What is on the wiki?"});
    for input in [json!([declaration, question]), json!([question, declaration]), json!([question, search_output])] {
        let (upstream, mut proxy) = start_with_ids(&["resp_1", "resp_2", "resp_3", "resp_4"]);
        let follow_up = json!({"input": "Go on.", "previous_response_id": "resp_1"});
        let first = create_response(&proxy, json!({"input": input})).assert_ok();
        create_response(&proxy, follow_up.clone()).assert_ok();
        assert!(upstream.last_request().text().contains("hush-hush"));
        let mut output = String::new();
        for operation in ["", "/export", "/project", "/explain"] {
            output +=
                &proxy.call_admin(Method::GET, &format!("/api/sessions/last{operation}")).send().assert_ok().text();
        }

        proxy.restart();
        create_response(&proxy, follow_up).assert_ok();
        assert_eq!(upstream.last_request().json()["previous_response_id"], "resp_1");
        let mut history = input.as_array().unwrap().clone();
        history.extend([first.json()["output"][0].clone(), json!({"role": "user", "content": "And then?"})]);
        create_response(&proxy, json!({"input": history})).assert_ok();
        assert_eq!(upstream.last_request().json()["input"], json!(history));

        for entry in proxy.data_dir().read_dir().unwrap() {
            output += &String::from_utf8_lossy(&std::fs::read(entry.unwrap().path()).unwrap());
        }
        assert!(output.contains("What is on the wiki?") && !output.contains("hush-hush"), "{input}");
    }
}
