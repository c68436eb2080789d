//! Histories and parameters are adapted only where the upstream refuses them, and each change is reported.

use serde_json::{Value, json};

use super::{build_chat_call, send_request, start_proxy};
use crate::dialects::{assert_all_accepted, start_proxy_with_mock};
use crate::support::{CHAT_PATH, MESSAGES_PATH, MockResponse, RESPONSES_PATH, build_request};

fn build_interrupted_request() -> Value {
    let calls = ["a", "b", "c"].map(|id| build_chat_call(id, "get_tide", "{\"port\": \"Bre"));
    json!({"model": "test-model", "messages": [
        {"role": "system", "content": "Plan routes."},
        {"role": "system", "content": [{"type": "text", "text": "Use metres."}]},
        {"role": "tool", "tool_call_id": "trimmed", "content": "4.2"},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "5.1"},
        {"role": "user", "content": "Stop."},
        {"role": "tool", "tool_call_id": "c", "content": "6.0"},
    ]})
}

#[test]
fn a_history_is_adapted_only_for_the_request_that_was_refused() {
    let (upstream, proxy) = start_proxy("");
    let request = build_interrupted_request();
    upstream
        .enqueue(MockResponse::error(400, "Not the same number of function calls and responses"))
        .enqueue(MockResponse::error(400, "Unterminated string starting at: line 1 column 10 (char 9)"))
        .enqueue(MockResponse::error(500, "System message must be at the beginning."))
        .enqueue(MockResponse::chat("Stopped."));
    send_request(&proxy, CHAT_PATH, &request).assert_ok();

    let wrapped = json!({"arguments": "{\"port\": \"Bre"}).to_string();
    let calls = ["a", "b", "c"].map(|id| build_chat_call(id, "get_tide", &wrapped));
    let expected = json!([
        {"role": "system", "content": "Plan routes.\n\nUse metres."},
        {"role": "user", "content": "[Returned by an earlier tool call, not sent by the user:]\n\n4.2"},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "5.1"},
        {"role": "tool", "tool_call_id": "b", "content": "[no result: the call was interrupted, or its result was removed]"},
        {"role": "tool", "tool_call_id": "c", "content": "6.0"},
        {"role": "user", "content": "Stop."},
    ]);
    assert_eq!(upstream.last_request().json()["messages"], expected);
    for repair in ["calls-paired", "arguments-wrapped", "system-joined"] {
        proxy.wait_for_output(repair);
    }

    upstream.enqueue(MockResponse::chat("Stopped again."));
    send_request(&proxy, CHAT_PATH, &request).assert_ok();
    assert_eq!(upstream.last_request().json(), request);
}

#[test]
fn responses_keeps_late_results_long_ids_and_the_results_of_stored_calls() {
    let (upstream, proxy) = start_proxy("extends = 'openai'");
    upstream.set_default_handler(|_| MockResponse::json(200, &json!({"status": "completed", "output": []})));
    let call_id = "c".repeat(51);
    let call = json!({"type": "function_call", "call_id": call_id, "name": "get_tide", "arguments": "{}"});
    let result = json!({"type": "function_call_output", "call_id": call_id, "output": "5.1"});
    let (question, answer) =
        (json!({"role": "user", "content": "Done?"}), json!({"role": "assistant", "content": "No."}));
    for (input, previous_id) in [
        (json!([call, question, answer, result]), None),
        (json!([{"type": "item_reference", "id": "fc_1"}, result]), None),
        (json!([result]), Some("resp_unknown")),
    ] {
        let request = json!({"model": "gpt-5", "input": input, "previous_response_id": previous_id});
        send_request(&proxy, RESPONSES_PATH, &request).assert_ok();
        assert_eq!(upstream.last_request().json()["input"], input);
    }
}

#[test]
fn an_empty_text_block_is_omitted_and_reported() {
    let (mock, proxy) = start_proxy_with_mock("anthropic");
    let mut request = build_request("");
    request["messages"][0]["content"] = json!([{"type": "text", "text": ""}, {"type": "text", "text": "Hello."}]);
    let response = send_request(&proxy, MESSAGES_PATH, &request).assert_ok();
    assert_eq!(response.header("x-refrain-omitted"), Some("empty-content"));
    assert_eq!(
        assert_all_accepted(&mock)[0].json()["messages"][0]["content"],
        json!([{"type": "text", "text": "Hello."}])
    );
}

#[test]
fn a_refused_effort_is_replaced_by_the_next_one_and_remembered() {
    let (upstream, proxy) = start_proxy("");
    upstream.set_default_handler(|request| match request.json()["reasoning_effort"].as_str().unwrap() {
        "high" => MockResponse::chat("Done."),
        level => MockResponse::error(400, &format!("This model does not support effort level '{level}'.")),
    });
    let mut request = build_request("Think.");
    request["reasoning_effort"] = "max".into();
    for _ in 0..2 {
        send_request(&proxy, CHAT_PATH, &request).assert_ok();
    }
    let efforts: Vec<_> = upstream.requests().iter().map(|sent| sent.json()["reasoning_effort"].clone()).collect();
    assert_eq!(efforts, ["max", "xhigh", "high", "high"]);
    proxy.wait_for_output("effort-replaced");
}

#[test]
fn a_forced_tool_disables_thinking_only_if_the_client_did_not_ask_for_it() {
    let (_mock, proxy) = start_proxy_with_mock("deepseek");
    let mut request = super::build_tool_request(CHAT_PATH, "get_tide", &json!({"type": "object"}));
    request["tool_choice"] = "required".into();
    let response = send_request(&proxy, CHAT_PATH, &request).assert_ok();
    assert_eq!(response.header("x-refrain-omitted"), Some("parameter=thinking"));
    request["thinking"] = json!({"type": "enabled"});
    send_request(&proxy, CHAT_PATH, &request).assert_error(400, "does not support this tool_choice");
}
