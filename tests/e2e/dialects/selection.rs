//! When a request stays in its dialect, and what stays in it.

use serde_json::{Value, json};

use super::*;
use crate::support::agent::{Agent, Dialect};
use crate::support::{CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH};

/// Sends `body` under `profile` to a mock that serves Chat alone, and returns the requests that the mock got.
fn record_attempts(profile: &str, client: Dialect, body: &Value) -> Vec<RequestRecord> {
    let mock = MockProvider::start("together");
    let proxy = Proxy::with_upstream(&mock.url()).args(["--profile", profile]).start();
    Agent::new(client, "m").build_request(&proxy).json(body).send();
    mock.log()
}

fn list_attempted_paths(profile: &str, client: Dialect, body: &Value) -> Vec<String> {
    record_attempts(profile, client, body).into_iter().map(|record| record.path).collect()
}

#[test]
fn a_served_dialect_is_tried_first_and_an_older_server_gets_chat() {
    let body = json!({"model": "m", "input": "List three colours."});
    for profile in ["deepseek", "groq", "kimi", "llama-cpp", "minimax", "qwen"] {
        assert_eq!(list_attempted_paths(profile, Dialect::Responses, &body), [RESPONSES_PATH, CHAT_PATH], "{profile}");
    }
}

#[test]
fn a_messages_prefill_is_sent_to_llama_cpp_unchanged() {
    let messages = json!([{"role": "user", "content": "List three colours."}, {"role": "assistant", "content": "["}]);
    let body = json!({"model": "m", "max_tokens": 99, "top_k": 1, "messages": messages});
    let attempts = record_attempts("llama-cpp", Dialect::Messages, &body);
    assert_eq!((&*attempts[0].path, attempts[0].json()), (MESSAGES_PATH, body));
}

#[test]
fn tools_that_responses_would_lose_are_translated_unless_chat_would_refuse_the_request() {
    let namespace = json!({"type": "namespace", "name": "files", "tools": [Dialect::Responses.build_tool("read")]});
    for (tools, expected) in
        [(json!([namespace]), CHAT_PATH), (json!([namespace, {"type": "web_search"}]), RESPONSES_PATH)]
    {
        let body = json!({"model": "m", "input": "Read it.", "tools": tools});
        assert_eq!(list_attempted_paths("llama-cpp", Dialect::Responses, &body), [expected]);
    }
}

#[test]
fn a_history_with_a_namespaced_call_is_translated_even_without_tools() {
    let input = json!([
        {"role": "user", "content": "Read it."},
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Summer."},
    ]);
    assert_eq!(
        list_attempted_paths("llama-cpp", Dialect::Responses, &json!({"model": "m", "input": input})),
        [CHAT_PATH]
    );
}

#[test]
fn an_added_deferred_tool_stays_in_tools_and_keeps_the_prefix_and_the_reasoning() {
    for has_clock in [false, true] {
        let (mock, proxy) = start_proxy_with_mock("anthropic");
        let mut agent = Agent::new(Dialect::Messages, CLAUDE_MODEL);
        let rules = agent.system.as_str().unwrap().to_owned();
        let build_system = |time: &str| json!(format!("Current time: 2026-03-02 {time}\n{rules}"));
        agent.system = build_system("09:00");
        agent.run_tool_loop(&proxy, "What is on shelf 3?");

        let mut deferred_tool = Dialect::Messages.build_tool("shelve");
        deferred_tool["defer_loading"] = json!(true);
        agent.tools.insert(0, deferred_tool);
        agent.system = build_system(if has_clock { "09:05" } else { "09:00" });
        let replies = agent.run_tool_loop(&proxy, "Put it back.");

        let log = assert_all_accepted(&mock);
        let names: Vec<_> =
            log[5].json()["tools"].as_array().unwrap().iter().map(|tool| tool["name"].clone()).collect();
        assert_eq!(names, ["shelve", "read"]);
        assert!(!log[5].body.contains("tool_addition") && contains_reasoning_of(&log[5], &log[0]), "{}", log[5].body);
        assert_extends(&log[3], &log[2]);
        assert_eq!(replies[0].header("x-refrain-break"), None);
    }
}
