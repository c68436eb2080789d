//! Tests that the mocks reject invalid requests, verify signatures and cache prefixes.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::prompt::merge_fields;
use super::{MockProvider, ModelReply, Usage, as_array, as_str, provider_names};

const CHAT_ENDPOINT: &str = "chat/completions";

/// Posts `body` over HTTP/1.0, so that a streamed response has no chunked encoding, and returns the response
/// body.
fn post_raw(mock: &MockProvider, endpoint: &str, body: &Value) -> String {
    let body = merge_fields(&json!({"model": "m"}), body.clone()).to_string();
    let headers = format!("x-api-key: k\r\nanthropic-version: 2023-06-01\r\ncontent-length: {}", body.len());
    let (mut socket, mut response) = (TcpStream::connect(mock.address()).unwrap(), String::new());
    socket.write_all(format!("POST /v1/{endpoint} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
    socket.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

#[track_caller]
fn assert_accepted(mock: &MockProvider, endpoint: &str, body: &Value) -> Value {
    let reply = post_raw(mock, endpoint, body);
    assert_eq!(mock.log().pop().unwrap().status, 200, "{reply}");
    reply.parse().unwrap()
}

#[track_caller]
fn assert_rejected(mock: &MockProvider, endpoint: &str, body: &Value, expected_error: &str) {
    let reply = post_raw(mock, endpoint, body);
    assert!(
        mock.log().pop().unwrap().status >= 400 && reply.contains(expected_error),
        "expected {expected_error:?} in {reply}"
    );
}

fn get_last_usage(mock: &MockProvider) -> Usage {
    mock.log().pop().unwrap().usage
}

fn build_user_message(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn build_chat_request(messages: &[Value]) -> Value {
    json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "look"}}]})
}

fn build_tool_step(assistant: &Value) -> Value {
    let result = json!({"role": "tool", "tool_call_id": assistant["tool_calls"][0]["id"], "content": "seen"});
    build_chat_request(&[build_user_message("Go."), assistant.clone(), result])
}

fn build_tool_call(id: &str) -> Value {
    let call = json!({"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

fn build_messages_request(messages: &[Value]) -> Value {
    json!({"max_tokens": 99, "messages": messages})
}

fn build_breakpoint_message(text: &str, ttl: &str) -> Value {
    build_user_message(json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": ttl}}]))
}

#[test]
fn every_chat_provider_accepts_its_own_reply_as_history() {
    for name in provider_names().filter(|name| !["anthropic", "chatgpt"].contains(name)) {
        let mock = MockProvider::start(name);
        let reply = assert_accepted(&mock, CHAT_ENDPOINT, &build_chat_request(&[build_user_message("Go.")]));
        assert_accepted(&mock, CHAT_ENDPOINT, &build_tool_step(&reply["choices"][0]["message"]));
        assert_rejected(&mock, "messages", &build_messages_request(&[build_user_message("Go.")]), "Invalid URL");
    }
}

#[test]
fn chat_providers_reject_with_their_documented_errors() {
    let (base_request, system) =
        (build_chat_request(&[build_user_message("Go.")]), json!({"role": "system", "content": "Be brief."}));
    let call_with_reasoning = merge_fields(&build_tool_call("a"), json!({"reasoning_content": "Hm."}));
    let untyped = json!([{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {}}}}}]);
    let cases = [
        ("openai", merge_fields(&base_request, json!({"max_tokens": 9})), "Use 'max_completion_tokens'"),
        ("openai", merge_fields(&base_request, json!({"model": "gpt-5.6-sol"})), "use /v1/responses"),
        ("openai", build_tool_step(&build_tool_call(&"x".repeat(41))), "with length 41"),
        (
            "openai",
            build_chat_request(&[build_user_message("Go."), build_tool_call("a"), build_user_message("Stop.")]),
            "must be followed by tool messages",
        ),
        ("gemini", merge_fields(&base_request, json!({"store": false})), r#"[{"error":{"code":400"#),
        ("gemini", build_tool_step(&build_tool_call("a")), "missing a thought_signature"),
        ("deepseek", build_tool_step(&build_tool_call("a")), "must be passed back"),
        (
            "deepseek",
            build_chat_request(&[json!({"role": "developer", "content": "x"})]),
            "unknown variant `developer`",
        ),
        ("deepseek", merge_fields(&base_request, json!({"tool_choice": "required"})), "Thinking mode does not support"),
        ("kimi", build_tool_step(&build_tool_call("a")), "tool call message at index 1"),
        ("kimi", merge_fields(&base_request, json!({"tools": untyped})), "'root.properties.x': type is not defined"),
        ("groq", build_tool_step(&call_with_reasoning), "property 'reasoning_content' is unsupported"),
        ("cerebras", build_tool_step(&call_with_reasoning), "wrong_api_format"),
        (
            "mistral",
            build_tool_step(&call_with_reasoning),
            r#""loc":["body","messages",1,"assistant","reasoning_content"]"#,
        ),
        ("mistral", build_tool_step(&build_tool_call("call_1")), "with a length of 9"),
        ("minimax", build_chat_request(&[build_user_message("Go."), system]), "invalid message role: system"),
    ];
    for (provider, body, expected_error) in cases {
        assert_rejected(&MockProvider::start(provider), CHAT_ENDPOINT, &body, expected_error);
    }
    assert_rejected(
        &MockProvider::start("llama-cpp").with_context_window(100),
        CHAT_ENDPOINT,
        &build_chat_request(&[build_user_message("x".repeat(800))]),
        "size (100 tokens)",
    );
}

#[test]
fn signature_is_accepted_only_by_its_issuer() {
    for (provider, expected_error) in [("gemini", "Corrupted thought signature"), ("openrouter", "Invalid `signature`")]
    {
        let reply = assert_accepted(
            &MockProvider::start(provider),
            CHAT_ENDPOINT,
            &build_chat_request(&[build_user_message("Go.")]),
        );
        assert_rejected(
            &MockProvider::start(provider),
            CHAT_ENDPOINT,
            &build_tool_step(&reply["choices"][0]["message"]),
            expected_error,
        );
    }
}

#[test]
fn streamed_chat_response_matches_the_queued_reply() {
    let mock = MockProvider::start("deepseek");
    mock.set_next_reply(ModelReply {
        text: "Naïvely, I would look first.".into(),
        ..ModelReply::call("look", r#"{"at": "the garden"}"#)
    });
    let stream = post_raw(
        &mock,
        CHAT_ENDPOINT,
        &merge_fields(&build_chat_request(&[build_user_message("Go.")]), json!({"stream": true})),
    );
    let decoded = ModelReply::from_chat_response(&stream);
    assert_eq!(decoded.calls[0].arguments, r#"{"at": "the garden"}"#);
    assert_eq!(Some(decoded), mock.log().pop().unwrap().reply);
}

#[test]
fn longest_prefix_is_cached_in_whole_blocks() {
    let (mock, long) = (MockProvider::start("deepseek"), "word ".repeat(1000));
    let hits = |text: String| {
        let response = assert_accepted(&mock, CHAT_ENDPOINT, &json!({"messages": [build_user_message(text)]}));
        response["usage"]["prompt_cache_hit_tokens"].clone()
    };
    assert_eq!([hits(format!("{long}a")), hits(format!("{long}b")), hits(format!("c{long}"))], [0, 1216, 0]);
}

#[test]
fn anthropic_rejects_with_its_documented_errors() {
    let (system, assistant) = (json!({"role": "system", "content": "x"}), json!({"role": "assistant", "content": "x"}));
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]});
    let base_request = build_messages_request(&[build_user_message("Go.")]);
    let cases = [
        (merge_fields(&base_request, json!({"store": false})), "store: Extra inputs are not permitted"),
        (merge_fields(&base_request, json!({"tool_choice": {"type": "any"}})), "are not supported for this model"),
        (build_messages_request(&[build_user_message("Go."), assistant]), "assistant message prefill"),
        (
            build_messages_request(&[build_user_message("Go."), system.clone(), build_user_message("On.")]),
            "messages.1: role 'system' must precede",
        ),
        (
            merge_fields(
                &build_messages_request(&[build_user_message("Go."), system]),
                json!({"model": "claude-haiku-4-5"}),
            ),
            "'system' is not supported",
        ),
        (
            build_messages_request(&[build_user_message("Go."), call, build_user_message("On.")]),
            "messages.1: `tool_use` ids were found without",
        ),
        (build_messages_request(&vec![build_breakpoint_message("x", "5m"); 5]), "Found 5."),
        (
            build_messages_request(&[build_breakpoint_message("x", "5m"), build_breakpoint_message("x", "1h")]),
            "must not come after",
        ),
    ];
    let mock = MockProvider::start("anthropic");
    for (body, expected_error) in cases {
        assert_rejected(&mock, "messages", &body, expected_error);
    }
}

#[test]
fn anthropic_caches_at_breakpoints_within_the_lookback() {
    let (mock, long) = (MockProvider::start("anthropic"), "word ".repeat(1000));
    let send = |history: &[Value]| {
        assert_accepted(&mock, "messages", &build_messages_request(history));
        (get_last_usage(&mock).cached > 0, get_last_usage(&mock).written > 0)
    };
    let build_history = |blocks: usize| {
        [
            vec![build_user_message(&*long)],
            vec![build_user_message("more"); blocks - 1],
            vec![build_breakpoint_message("end", "5m")],
        ]
        .concat()
    };
    assert_eq!(send(&[build_breakpoint_message("short", "5m")]), (false, false));
    assert_eq!(send(&[build_user_message(&*long)]), (false, false));
    assert_eq!(send(&[build_breakpoint_message(&long, "5m")]), (false, true));
    assert_eq!(send(&[build_user_message(&*long)]), (false, false));
    assert_eq!(send(&build_history(20)), (false, true));
    assert_eq!(send(&build_history(19)), (true, true));
}

#[test]
fn anthropic_binds_thinking_to_its_prefix() {
    let (mock, mut history) = (MockProvider::start("anthropic"), vec![build_user_message("Go.")]);
    for _ in 0..3 {
        let reply = assert_accepted(&mock, "messages", &build_messages_request(&history));
        history.extend([json!({"role": "assistant", "content": reply["content"]}), build_user_message("On.")]);
    }
    let without_thinking = |index: usize| {
        let mut history = history.clone();
        history[index]["content"].as_array_mut().unwrap().remove(0);
        history
    };
    assert_rejected(
        &mock,
        "messages",
        &build_messages_request(&without_thinking(3)),
        "messages.5.content.0: Invalid `signature`",
    );
    let reply = assert_accepted(&mock, "messages", &build_messages_request(&without_thinking(1)));
    let restored =
        [history.clone(), vec![json!({"role": "assistant", "content": reply["content"]}), build_user_message("On.")]];
    assert_rejected(
        &mock,
        "messages",
        &build_messages_request(&restored.concat()),
        "messages.7.content.0: Invalid `signature`",
    );

    let with_system = merge_fields(&build_messages_request(&history), json!({"system": "Be brief."}));
    assert_rejected(&mock, "messages", &with_system, "bound to a different conversation");
    assert_accepted(&mock, "messages", &merge_fields(&with_system, json!({"model": "claude-opus-4-8"})));
    history[5]["content"][0]["thinking"] = json!("Other.");
    assert_rejected(&mock, "messages", &build_messages_request(&history), "cannot be modified");
}

#[test]
fn responses_requires_unmodified_reasoning_paired_with_its_output() {
    let mock = MockProvider::start("openai");
    let request = |input: &[&Value]| json!({"input": input, "tools": [{"type": "function", "name": "look"}]});
    let question = &build_user_message("Go.");
    let reply = assert_accepted(&mock, "responses", &request(&[question]));
    let [reasoning, call] = as_array(&reply["output"]) else { panic!("{reply}") };
    let output = &json!({"type": "function_call_output", "call_id": call["call_id"], "output": "seen"});
    let altered = &merge_fields(reasoning, json!({"encrypted_content": &as_str(&reasoning["encrypted_content"])[..8]}));
    assert_accepted(&mock, "responses", &request(&[question, reasoning, call, output]));
    assert_rejected(&mock, "responses", &request(&[question, altered, call, output]), "invalid_encrypted_content");
    assert_rejected(&mock, "responses", &request(&[question, call, output]), "without its required 'reasoning' item");
    assert_rejected(
        &mock,
        "responses",
        &request(&[question, reasoning, question]),
        "without its required following item",
    );
    assert_rejected(&mock, "responses", &request(&[question, reasoning, call]), "No tool output found");
}
