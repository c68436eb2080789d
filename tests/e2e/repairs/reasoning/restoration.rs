//! The conditions under which reasoning from the transcript is added to a request.

use super::*;
use crate::support::RESPONSES_PATH;

const OVERFLOW_ERROR: &str = "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens.";

/// Builds a Responses reply with one reasoning item and one function call.
fn build_response(ciphertext: Option<&str>) -> (MockResponse, Value) {
    let call_id = format!("call_{}", Uuid::new_v4().simple());
    let call = json!({"type": "function_call", "call_id": call_id, "name": "water", "arguments": "{}"});
    let summary = [json!({"type": "summary_text", "text": "The fern looks dry."})];
    let reasoning = json!({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": ciphertext});
    let body = json!({"id": "resp_1", "object": "response", "status": "completed", "output": [reasoning, call]});
    (MockResponse::json(200, &body), call)
}

#[test]
fn optional_reasoning_is_restored_only_on_tool_calls_or_if_the_server_caches_it() {
    for (profile, is_text_reasoning_expected) in [("openrouter", false), ("kimi", false), ("llama-cpp", true)] {
        let (fixture, mut agent) = (RepairFixture::new(profile, &[]), ToolLoopAgent::dropping_reasoning(""));
        let (call_reasoning, text_reasoning) =
            (fixture.send_tool_step(&mut agent).reasoning, fixture.send_text_step(&mut agent).reasoning);
        let step = fixture.send_tool_step(&mut agent);
        assert!(step.upstream_contains(&call_reasoning), "{profile}");
        assert_eq!(step.upstream_contains(&text_reasoning), is_text_reasoning_expected, "{profile}");
    }
}

#[test]
fn optional_reasoning_is_not_restored_after_the_server_cache_has_lost_it() {
    let (fixture, mut agent) = (RepairFixture::new("llama-cpp", &[]), ToolLoopAgent::dropping_reasoning(""));
    let reasoning = fixture.send_text_step(&mut agent).reasoning;
    agent.tools.push(build_tool("harvest"));
    assert!(!fixture.send_text_step(&mut agent).upstream_contains(&reasoning));
}

#[test]
fn optional_reasoning_does_not_accumulate_if_the_client_keeps_only_the_latest() {
    let (fixture, mut agent) = (RepairFixture::new("openrouter", &[]), ToolLoopAgent::new(""));
    let reasoning = fixture.send_text_step(&mut agent).reasoning;
    assert!(fixture.send_text_step(&mut agent).upstream_contains(&reasoning));
    agent.messages[1].as_object_mut().unwrap().remove("reasoning_content");
    fixture.send_text_step(&mut agent).assert_unmodified();
}

#[test]
fn the_last_retry_sends_the_client_history_with_only_required_fillers() {
    for (profile, expected_filler) in [("deepseek", json!("")), ("kimi", json!(" ")), ("vllm", Value::Null)] {
        let (fixture, mut agent) = (RepairFixture::new(profile, &[]), ToolLoopAgent::dropping_reasoning(""));
        let reasoning = fixture.send_tool_step(&mut agent).reasoning;
        assert!(fixture.send_tool_step(&mut agent).upstream_contains(&reasoning), "{profile}");
        fixture.upstream.enqueue(MockResponse::error(400, OVERFLOW_ERROR));
        let retry = fixture.send_tool_step(&mut agent);
        assert_eq!([2, 4].map(|index| &retry.messages()[index]["reasoning_content"]), [&expected_filler; 2]);
        assert!(
            !fixture.send_tool_step(&mut agent).upstream_contains(&reasoning),
            "{profile}: the next request would overflow again"
        );
    }
}

#[test]
fn reasoning_is_dropped_with_a_top_level_field_that_it_may_quote() {
    let documents = json!([{"title": "Payroll", "text": "Dana earns 91000."}]);
    let cases = [
        (json!({"documents": documents}), json!({}), false),
        (json!({"chat_template_kwargs": {"name": "Dana"}}), json!({"chat_template_kwargs": {"name": "***"}}), false),
        (
            json!({"documents": [{"url": "https://a.example?d=1"}]}),
            json!({"documents": [{"url": "https://a.example?d=2"}]}),
            false,
        ),
        (
            json!({"chat_template_kwargs": {"answer_key": "B"}}),
            json!({"chat_template_kwargs": {"answer_key": "*"}}),
            false,
        ),
        (json!({"unknown_field": "Dana"}), json!({"unknown_field": null}), false),
        (json!({"unknown_field": {"a": 1, "b": 2}}), json!({"unknown_field": {"b": 2, "a": 1}}), true),
        (json!({"temperature": 0.1, "metadata": {"step": 1}}), json!({"metadata": {"step": 2}}), true),
        (json!({}), json!({"documents": documents}), true),
    ];
    for mode in ["faithful", "economy"] {
        let fixture = RepairFixture::new("deepseek", &["--mode", mode]);
        for (fields_before, fields_after, is_restored) in cases.clone() {
            let mut agent = ToolLoopAgent { fields: fields_before, ..ToolLoopAgent::dropping_reasoning("") };
            let reasoning = [(); 2].map(|()| fixture.send_tool_step(&mut agent).reasoning);
            agent.fields = fields_after;
            for step in [(); 2].map(|()| fixture.send_tool_step(&mut agent)) {
                let actual = reasoning.each_ref().map(|text| step.upstream_contains(text));
                assert_eq!(actual, [is_restored; 2], "{mode}: {}", agent.fields);
            }
        }
    }
}

#[test]
fn a_reasoning_item_is_restored_only_if_the_target_can_read_it() {
    let fixture = RepairFixture::new("generic", &[]);
    let cases = [
        (Some("CIPHERTEXT"), [false, false], "first-model", true),
        (Some("CIPHERTEXT"), [false, false], "second-model", false),
        (None, [true, true], "first-model", true),
        (None, [false, false], "first-model", false),
        (None, [false, true], "first-model", false),
        (None, [true, false], "first-model", false),
    ];
    for (ciphertext, store_flags, second_model, is_restored) in cases {
        let mut input = vec![build_user_message(&generate_unique_text(1))];
        for (model, store) in ["first-model", second_model].into_iter().zip(store_flags) {
            let (response, call) = build_response(ciphertext);
            fixture.upstream.enqueue(response);
            let body = json!({"model": model, "store": store, "input": input});
            fixture.proxy.post(RESPONSES_PATH).bearer_token(API_KEY).json(&body).send().assert_ok();
            let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Done."});
            input.extend([call, result]);
        }
        let case = (ciphertext, store_flags, second_model);
        assert_eq!(fixture.upstream.last_request().text().contains("rs_1"), is_restored, "{case:?}");
    }
}

#[test]
fn stored_reasoning_is_dropped_when_a_request_by_id_replaces_the_system_text() {
    let (fixture, mut agent) = (RepairFixture::new("deepseek", &[]), ToolLoopAgent::new("The gate code is 4711."));
    let first_step = fixture.send_text_step(&mut agent);
    let continue_with = |messages: Value| {
        fixture.upstream.enqueue(MockResponse::chat(&generate_unique_text(2)));
        let request =
            fixture.proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", first_step.session());
        request.json(&json!({"model": "test-model", "messages": messages})).send().assert_ok();
        fixture.upstream.last_request().text()
    };
    assert!(continue_with(json!([build_user_message("Go on.")])).contains(&first_step.reasoning));
    let new_system = json!({"role": "system", "content": "You answer visitors."});
    assert!(!continue_with(json!([new_system, build_user_message("Hello.")])).contains(&first_step.reasoning));
    assert!(!continue_with(json!([build_user_message("And then?")])).contains(&first_step.reasoning));
}
