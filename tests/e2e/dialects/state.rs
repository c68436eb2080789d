//! Tests of features that refrain emulates when the upstream is stateless or lacks the endpoint.

use serde_json::{Value, json};

use super::*;
use crate::support::agent::{Agent, Dialect};
use crate::support::{MockResponse, MockUpstream, RESPONSES_PATH};

/// Sets `previous_response_id` and keeps only the newest history item, as a stateful Responses client does.
fn chain_to_response(agent: &mut Agent, response: &Value) {
    agent.fields["previous_response_id"] = response["id"].clone();
    agent.history = agent.history.split_off(agent.history.len() - 1);
}

#[test]
fn previous_response_id_is_served_from_the_transcript() {
    for (provider, model) in [("deepseek", DEEPSEEK_MODEL), ("anthropic", CLAUDE_MODEL), ("openai", GPT_MODEL)] {
        let (mock, mut proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent::new(Dialect::Responses, model);
        agent.add_user_message("What is on shelf 3?");
        for _ in 0..3 {
            let reply = agent.build_request(&proxy).send().assert_ok();
            agent.append_response(&reply);
            chain_to_response(&mut agent, &reply.json());
            proxy.restart();
        }
        let mut body = agent.build_body();
        body["input"] = json!("And on shelf 4?");
        agent.build_request(&proxy).json(&body).send().assert_ok();

        let log = assert_all_accepted(&mock);
        assert!(["shelf 3?", "shelf 4?"].iter().all(|question| log[3].body.contains(question)), "{provider}");
        for (earlier, later) in log.iter().zip(&log[1..]) {
            assert!(contains_reasoning_of(&log[3], earlier), "{provider}");
            assert_extends(later, earlier);
        }
    }
}

#[test]
fn previous_response_id_is_not_served_to_another_tenant() {
    let (mock, proxy) = start_proxy_with_mock("deepseek");
    let mut agent = Agent::new(Dialect::Responses, DEEPSEEK_MODEL);
    agent.add_user_message("What is in my locker?");
    let reply = agent.build_request(&proxy).send().assert_ok();
    agent.append_response(&reply);
    chain_to_response(&mut agent, &reply.json());

    let other_tenant = Agent { key: "sk-another-key".into(), ..agent.clone() };
    other_tenant.build_request(&proxy).send().assert_error(404, "previous_response_id");
    assert_eq!(mock.log().len(), 1);
    agent.build_request(&proxy).send().assert_ok();
}

#[test]
fn tokens_are_counted_by_the_upstream_or_else_estimated() {
    let mut agent = Agent::new(Dialect::Messages, CLAUDE_MODEL);
    agent.add_user_message("How long is this?");
    let count = |provider| {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let call = proxy.post("/v1/messages/count_tokens?beta=true").header("anthropic-version", "2023-06-01");
        let reply = call.header("x-api-key", &agent.key).json(&agent.build_body()).send().assert_ok();
        (reply.json()["input_tokens"].as_u64().unwrap(), assert_all_accepted(&mock))
    };
    let ((counted, anthropic_log), (estimated, deepseek_log)) = (count("anthropic"), count("deepseek"));
    assert_eq!(
        (anthropic_log[0].path.as_str(), anthropic_log[0].json()),
        ("/v1/messages/count_tokens?beta=true", agent.build_body())
    );
    assert!(deepseek_log.is_empty() && estimated.abs_diff(counted) < counted / 10, "{estimated} for {counted}");
}

#[test]
fn affinity_key_is_shared_by_short_conversations_and_is_not_the_session_id() {
    let cases = [("openai", GPT_MODEL, "prompt_cache_key"), ("fireworks", "m", "x-session-affinity")];
    for (provider, model, key_name) in cases {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let first = Agent::new(Dialect::Chat, model).run_tool_loop(&proxy, "What is on shelf 3?");
        Agent::new(Dialect::Chat, model).run_tool_loop(&proxy, "Who wrote the catalogue?");
        let key = |record: &RequestRecord| {
            record.headers.get(key_name).cloned().or(record.json()[key_name].as_str().map(Into::into))
        };
        let keys: Vec<_> = assert_all_accepted(&mock).iter().map(|record| key(record).unwrap()).collect();
        assert!(keys.iter().all(|key| *key == keys[0]), "{keys:?}");
        assert_ne!(keys[0], first[0].header("x-refrain-session").unwrap().replace('-', ""));
    }
}

#[test]
fn id_of_a_response_that_continued_in_the_background_is_forwarded() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    let created =
        json!({"type": "response.created", "response": {"id": "resp_1", "status": "in_progress", "output": []}});
    let item = json!({"type": "message", "id": "msg_1", "role": "assistant", "content": []});
    upstream.enqueue(MockResponse::events([
        created,
        json!({"type": "response.output_item.added", "output_index": 0, "item": item}),
    ]));
    proxy
        .post(RESPONSES_PATH)
        .json(&json!({"model": "m", "input": "Go.", "background": true, "stream": true}))
        .send()
        .assert_ok();
    let next = json!({"model": "m", "input": "And then?", "previous_response_id": "resp_1"});
    proxy.post(RESPONSES_PATH).json(&next).send().assert_ok();
    assert_eq!(upstream.last_request().json(), next);
}

#[test]
fn an_empty_reply_from_claude_is_not_sent_back_to_it() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "anthropic"]).start();
    let empty =
        json!({"id": "msg_1", "type": "message", "role": "assistant", "content": [], "stop_reason": "end_turn"});
    upstream.set_default_handler(move |_| MockResponse::json(200, &empty));
    let first =
        proxy.post(RESPONSES_PATH).json(&json!({"model": CLAUDE_MODEL, "input": "Go."})).send().assert_ok().json();
    proxy
        .post(RESPONSES_PATH)
        .json(&json!({"model": CLAUDE_MODEL, "input": "Well?", "previous_response_id": first["id"]}))
        .send()
        .assert_ok();
    let sent = upstream.last_request().text();
    assert!(sent.contains("Go.") && sent.contains("Well?") && !sent.contains("assistant"), "{sent}");
}

#[test]
fn a_count_is_estimated_for_a_missing_endpoint_but_not_for_a_missing_model() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    for (status, message, expected) in
        [(405, "Method not allowed", 200), (404, "model: nope", 404), (429, "Wait.", 429)]
    {
        upstream.enqueue(MockResponse::error(status, message));
        let body = json!({"model": "nope", "messages": [{"role": "user", "content": "Hello."}]});
        assert_eq!(proxy.post("/v1/messages/count_tokens").json(&body).send().status, expected);
    }
}
