//! Replies with a provider's defects reach the client with their meaning.

use serde_json::{Value, json};

use super::{PATHS, build_chat_call, build_tool_request, send_request, start_proxy};
use crate::support::{CHAT_PATH, MESSAGES_PATH, MockResponse, Proxy, RESPONSES_PATH, TestResponse};

const CHAT_ONLY: &str = "dialects = ['chat']";

fn build_chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})
}

fn build_call_chunk(index: usize, id: &str, arguments: &str) -> Value {
    let mut call = build_chat_call(id, "get_tide", arguments);
    call["index"] = index.into();
    build_chunk(json!({"tool_calls": [call]}), None)
}

fn encode_stream(chunks: &[Value]) -> String {
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>() + "data: [DONE]\n\n"
}

fn build_stream_response(chunks: &[Value]) -> MockResponse {
    MockResponse::bytes(200, "text/event-stream", encode_stream(chunks))
}

fn request_reply(proxy: &Proxy, path: &str, is_streaming: bool) -> TestResponse {
    let mut request = build_tool_request(path, "get_tide", &json!({"type": "object"}));
    request["stream"] = is_streaming.into();
    send_request(proxy, path, &request)
}

#[test]
fn chat_defects_are_translated_with_their_meaning() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    let text = build_chunk(json!({"content": "Low."}), None);
    let finish = |reason| build_chunk(json!({}), Some(reason));
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3}});
    let truncation = json!({"choices": [{"finish_reason": "tool_calls", "native_finish_reason": "length"}]});
    let call = |index, arguments| build_call_chunk(index, "a", arguments);
    let count_tokens = |mut chunk: Value, count: u64| {
        chunk["usage"] = json!({"prompt_tokens": 9, "completion_tokens": count});
        chunk
    };
    let counted_text = |count| count_tokens(text.clone(), count);
    for (chunks, stop_reason, inputs) in [
        (vec![counted_text(1), counted_text(2)], None, json!([])),
        (vec![counted_text(1), counted_text(2), usage.clone()], Some("end_turn"), json!([])),
        (vec![text.clone(), counted_text(2)], Some("end_turn"), json!([])),
        (vec![text.clone(), counted_text(4096)], Some("max_tokens"), json!([])),
        (vec![text.clone(), finish("SAFETY")], Some("refusal"), json!([])),
        (vec![text.clone(), finish("pause_turn")], Some("pause_turn"), json!([])),
        (vec![text.clone(), usage.clone()], Some("end_turn"), json!([])),
        (vec![call(0, "{}"), usage.clone()], Some("tool_use"), json!([{}])),
        (vec![call(0, "{\"a"), usage], Some("max_tokens"), json!([{"INVALID_JSON": "{\"a"}])),
        (vec![text.clone()], None, json!([])),
        (vec![call(0, ""), truncation], Some("max_tokens"), json!([{}])),
        (vec![text.clone(), finish("content_filter: RECITATION")], Some("refusal"), json!([])),
        (vec![text.clone(), finish("function_call_filter: MALFORMED_FUNCTION_CALL")], Some("refusal"), json!([])),
        (vec![call(0, "nu"), call(0, "ll"), finish("tool_calls")], Some("tool_use"), json!([{}])),
        (vec![call(0, "{}"), call(1, "{}"), finish("tool_calls")], Some("tool_use"), json!([{}])),
        (vec![call(0, "{}"), call(1, "{\"a\":1}"), finish("tool_calls")], Some("tool_use"), json!([{}, {"a": 1}])),
    ] {
        upstream.enqueue(build_stream_response(&chunks));
        let reply = request_reply(&proxy, MESSAGES_PATH, false).json();
        let actual_inputs = reply["content"].as_array().into_iter().flatten().filter_map(|block| block.get("input"));
        let actual = (reply["stop_reason"].as_str(), actual_inputs.cloned().collect::<Value>());
        assert_eq!(actual, (stop_reason, inputs), "{chunks:?}");
    }
}

#[test]
fn a_body_without_a_finish_reason_is_truncated_at_the_output_limit() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    for (output_tokens, stop_reason) in [(4095, "end_turn"), (4096, "max_tokens")] {
        let choice = json!({"message": {"content": "Low."}, "finish_reason": ""});
        let usage = json!({"prompt_tokens": 9, "completion_tokens": output_tokens});
        upstream.enqueue(MockResponse::json(200, &json!({"choices": [choice], "usage": usage})));
        assert_eq!(request_reply(&proxy, MESSAGES_PATH, false).json()["stop_reason"], stop_reason);
    }
}

#[test]
fn truncated_arguments_are_not_streamed_as_a_complete_tool_use() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    for (arguments, stop_reason) in [("{\"port\":\"Do", "max_tokens"), ("", "tool_use"), ("{}", "tool_use")] {
        let chunks = [build_call_chunk(0, "a", arguments), build_chunk(json!({}), Some("tool_calls"))];
        upstream.enqueue(build_stream_response(&chunks));
        let events = request_reply(&proxy, MESSAGES_PATH, true).events();
        assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], stop_reason);
    }
}

#[test]
fn a_call_that_ends_before_the_stop_reason_is_incomplete_at_the_output_limit() {
    let (upstream, proxy) = start_proxy("dialects = ['messages']");
    let build_call = |id| json!({"type": "tool_use", "id": id, "name": "get_tide", "input": {}});
    for (stop_reason, last_status) in [("max_tokens", "incomplete"), ("tool_use", "completed")] {
        let mut events = vec![json!({"type": "message_start", "message": {"content": []}})];
        for (index, id) in ["a", "b"].into_iter().enumerate() {
            events.push(json!({"type": "content_block_start", "index": index, "content_block": build_call(id)}));
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        events.push(json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}}));
        events.push(json!({"type": "message_stop"}));
        let body = json!({"content": [build_call("a"), build_call("b")], "stop_reason": stop_reason});
        upstream.enqueue(MockResponse::events(&events)).enqueue(MockResponse::json(200, &body));
        let streamed = request_reply(&proxy, RESPONSES_PATH, true).events().last().unwrap()["response"].clone();
        for response in [streamed, request_reply(&proxy, RESPONSES_PATH, false).json()] {
            let output = &response["output"];
            assert_eq!(json!([output[0]["status"], output[1]["status"]]), json!(["completed", last_status]));
        }
    }
}

#[test]
fn a_paused_turn_is_not_translated_as_finished() {
    let (upstream, proxy) = start_proxy("dialects = ['messages']");
    upstream.set_default_handler(|_| {
        MockResponse::json(
            200,
            &json!({"content": [{"type": "text", "text": "Searching."}], "stop_reason": "pause_turn"}),
        )
    });
    assert_eq!(request_reply(&proxy, CHAT_PATH, false).json()["choices"][0]["finish_reason"], "pause_turn");
    let response = request_reply(&proxy, RESPONSES_PATH, false).json();
    assert_eq!(
        json!([response["status"], response["incomplete_details"]["reason"]]),
        json!(["incomplete", "pause_turn"])
    );
}

#[test]
fn a_signature_is_restored_once_a_chat_gateway_asks_for_thinking() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    let call = build_chat_call("toolu_01Hq7mZk3vXw9RbT5nLc2YdE", "get_tide", "{}");
    let echo = json!({"role": "assistant", "content": "I will look up the tide table first.", "tool_calls": [call]});
    let mut message = echo.clone();
    message["reasoning_details"] = json!([{"type": "reasoning.text", "text": "Use the tool.", "signature": "c2ln"}]);
    upstream
        .enqueue(MockResponse::json(200, &json!({"choices": [{"message": message, "finish_reason": "tool_calls"}]})))
        .enqueue(MockResponse::error(400, "Expected `thinking` or `redacted_thinking`, but found `text`."))
        .enqueue(MockResponse::chat("Low."));
    let mut request = build_tool_request(CHAT_PATH, "get_tide", &json!({"type": "object"}));
    send_request(&proxy, CHAT_PATH, &request).assert_ok();
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "1.2 m"});
    request["messages"].as_array_mut().unwrap().extend([echo, result]);
    send_request(&proxy, CHAT_PATH, &request).assert_ok();
    assert_eq!(upstream.last_request().json()["messages"][1]["reasoning_details"], message["reasoning_details"]);
}

#[test]
fn an_empty_function_call_is_no_call_and_a_separate_cached_count_is_added() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    let message = json!({"content": "Low.", "function_call": {"name": "", "arguments": ""}});
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 3, "num_cached_tokens": 64});
    upstream.enqueue(MockResponse::json(200, &json!({"choices": [{"message": message}], "usage": usage})));
    let reply = request_reply(&proxy, MESSAGES_PATH, false).assert_ok().json();
    assert_eq!(reply["content"], json!([{"type": "text", "text": "Low."}]));
    assert_eq!(reply["usage"], json!({"input_tokens": 9, "cache_read_input_tokens": 64, "output_tokens": 3}));
}

#[test]
fn a_stream_without_a_content_type_is_relayed_and_translated() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    let stream = encode_stream(&[build_chunk(json!({"content": "Low."}), Some("stop"))]);
    upstream.enqueue(MockResponse::bytes(200, "", stream.clone())).enqueue(MockResponse::bytes(
        200,
        "",
        stream.clone(),
    ));
    assert_eq!(request_reply(&proxy, CHAT_PATH, true).text(), stream);
    let events = request_reply(&proxy, RESPONSES_PATH, true).assert_ok().events();
    assert_eq!(events.last().unwrap()["response"]["output"][0]["content"][0]["text"], "Low.");
}

#[test]
fn an_exhausted_quota_in_a_stream_keeps_its_type() {
    let (upstream, proxy) = start_proxy("dialects = ['responses']");
    let error = json!({"type": "error", "error": {"type": "insufficient_quota", "message": "No balance."}});
    for (path, error_type) in [(CHAT_PATH, "insufficient_quota"), (MESSAGES_PATH, "billing_error")] {
        upstream.enqueue(MockResponse::events([&error]));
        assert_eq!(request_reply(&proxy, path, true).events().last().unwrap()["error"]["type"], error_type);
    }
}

#[test]
fn calls_get_an_index_only_if_the_profile_names_that_defect() {
    let deltas = [
        build_chat_call("a", "get_tide", "{"),
        json!({"function": {"arguments": "}"}}),
        build_chat_call("b", "get_tide", "{}"),
    ];
    let mut chunks = Vec::from(deltas.map(|delta| build_chunk(json!({"tool_calls": [delta]}), None)));
    chunks.push(build_chunk(json!({}), Some("stop")));
    let relay_chunks = |profile| {
        let (upstream, proxy) = start_proxy(profile);
        upstream.enqueue(build_stream_response(&chunks));
        request_reply(&proxy, CHAT_PATH, true)
    };
    assert_eq!(relay_chunks(CHAT_ONLY).text(), encode_stream(&chunks));
    let events = relay_chunks("extends = 'gemini'").events();
    let indexes: Value =
        events.iter().map(|event| event["choices"][0]["delta"]["tool_calls"][0]["index"].clone()).collect();
    assert_eq!(indexes, json!([0, 0, 1, null]));
    assert_eq!(events[3]["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn a_shortened_tool_name_is_restored_in_every_dialect() {
    let name = "harbour.".repeat(10);
    let (_mock, proxy) = crate::dialects::start_proxy_with_mock("openai");
    let (_anthropic_mock, anthropic_proxy) = crate::dialects::start_proxy_with_mock("anthropic");
    for (path, proxy) in PATHS.into_iter().flat_map(|path| [(path, &proxy), (path, &anthropic_proxy)]) {
        for is_streaming in [false, true] {
            let mut request = build_tool_request(path, &name, &json!({"type": "object"}));
            request["stream"] = is_streaming.into();
            let text = send_request(proxy, path, &request).assert_ok().text();
            assert!(text.contains(&format!("\"name\":\"{name}\"")) && !text.contains("harbour_"), "{text}");
        }
    }
}

#[test]
fn tokens_that_are_reported_as_both_read_and_written_count_once() {
    let (upstream, proxy) = start_proxy(CHAT_ONLY);
    let usage = json!({"prompt_tokens": 70, "prompt_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 64}});
    upstream.enqueue(MockResponse::json(200, &json!({"choices": [{"message": {"content": "Low."}}], "usage": usage})));
    let usage = request_reply(&proxy, MESSAGES_PATH, false).assert_ok().json()["usage"].take();
    let counts = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"].map(|key| &usage[key]);
    assert_eq!(json!(counts), json!([0, 64, 6]));
}
