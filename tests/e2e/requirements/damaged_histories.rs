//! A seeded property test: every strict mock accepts the projection of a cut, interrupted or corrupted history, no
//! text is lost, and the next request extends it.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{PATHS, build_chat_call, build_tool_request, send_request};
use crate::dialects::start_proxy_with_mock;
use crate::providers::{MockProvider, ModelReply, provider_names};
use crate::support::{CHAT_PATH, MESSAGES_PATH, Proxy, RESPONSES_PATH};

const SEEDS_PER_PROVIDER: u64 = 12;
const LONG_TOOL_NAME: &str = "mcp__harbour_operations_service__list_vessels_that_wait_for_the_next_high_tide";

#[derive(Clone, Debug)]
enum HistoryEntry {
    User(String),
    Assistant { text: String, calls: Vec<(String, String)> },
    ToolResult { call_id: String, text: String },
}

/// Generates a damaged history. Every text in it contains a marker of the form `line-N.`.
fn generate_history(rng: &mut Rng) -> Vec<HistoryEntry> {
    let mut line_count = 0;
    let mut generate_line = || {
        line_count += 1;
        format!("line-{line_count}.")
    };
    let mut history = vec![HistoryEntry::User(generate_line())];
    for step in 0..rng.usize(1..5) {
        let mut calls = Vec::new();
        for index in 0..rng.usize(..4) {
            // Some servers number the calls of each step from zero.
            let id = format!("call_{}_{index}", if rng.u8(..4) == 0 { 0 } else { step });
            let closing = if rng.u8(..4) == 0 { "" } else { "\"}" };
            calls.push((id, format!("{{\"port\":\"{}{closing}", generate_line())));
        }
        let text = if calls.is_empty() || rng.bool() { generate_line() } else { ["", " \n"][rng.usize(..2)].into() };
        history.push(HistoryEntry::Assistant { text, calls: calls.clone() });
        history
            .extend(calls.into_iter().map(|(call_id, _)| HistoryEntry::ToolResult { call_id, text: generate_line() }));
        if rng.bool() {
            history.push(HistoryEntry::User(generate_line()));
        }
    }
    for _ in 0..rng.usize(1..4) {
        let (index, other_index) = (rng.usize(..history.len()), rng.usize(..history.len()));
        match rng.u8(..6) {
            0 => drop(history.drain(..index)),
            1 => history.truncate(index + 1),
            2 if history.len() > 1 => drop(history.remove(index)),
            3 => history.insert(index, history[index].clone()),
            4 => history.swap(index, other_index),
            _ => history.insert(index, HistoryEntry::User(if rng.bool() { generate_line() } else { String::new() })),
        }
    }
    history.push(HistoryEntry::User(generate_line()));
    history
}

fn write_entry(path: &str, entry: &HistoryEntry, tool_name: &str) -> Vec<Value> {
    match (entry, path) {
        (HistoryEntry::User(text), _) => vec![json!({"role": "user", "content": text})],
        (HistoryEntry::Assistant { text, calls }, CHAT_PATH) => {
            let calls: Vec<_> = calls.iter().map(|(id, arguments)| build_chat_call(id, tool_name, arguments)).collect();
            vec![json!({"role": "assistant", "content": text, "tool_calls": calls})]
        }
        (HistoryEntry::Assistant { text, calls }, MESSAGES_PATH) => {
            let calls = calls.iter().map(|(id, arguments)| json!({"type": "tool_use", "id": id, "name": tool_name, "input": {"text": arguments}}));
            let blocks: Vec<_> = [json!({"type": "text", "text": text})].into_iter().chain(calls).collect();
            vec![json!({"role": "assistant", "content": blocks})]
        }
        (HistoryEntry::Assistant { text, calls }, _) => {
            let calls = calls.iter().map(|(id, arguments)| json!({"type": "function_call", "call_id": id, "name": tool_name, "arguments": arguments}));
            [json!({"role": "assistant", "content": text})].into_iter().chain(calls).collect()
        }
        (HistoryEntry::ToolResult { call_id, text }, CHAT_PATH) => {
            vec![json!({"role": "tool", "tool_call_id": call_id, "content": text})]
        }
        (HistoryEntry::ToolResult { call_id, text }, MESSAGES_PATH) => {
            vec![json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]})]
        }
        (HistoryEntry::ToolResult { call_id, text }, _) => {
            vec![json!({"type": "function_call_output", "call_id": call_id, "output": text})]
        }
    }
}

/// Lists the prompt of an upstream `body`: its tools, then its messages. A cache breakpoint moves between requests
/// and turns a string into a block, so messages are split into blocks without breakpoints.
fn list_prompt_elements(body: &Value) -> Vec<Value> {
    let mut elements = Vec::new();
    for mut element in ["tools", "messages", "input"].iter().filter_map(|key| body[key].as_array()).flatten().cloned() {
        let members = element.as_object_mut().unwrap();
        members.shift_remove("cache_control");
        let content = members.shift_remove("content").or_else(|| members.shift_remove("output")).unwrap_or_default();
        let blocks = content.as_array().cloned().unwrap_or_else(|| vec![content]);
        for mut block in blocks {
            if let Some(members) = block.as_object_mut() {
                members.shift_remove("cache_control");
            }
            elements.push(json!([element, block.get("text").unwrap_or(&block)]));
        }
    }
    elements
}

fn check_seed(mock: &MockProvider, proxy: &Proxy, (provider, model): (&str, &str), seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (path, mut history) = (PATHS[seed as usize % PATHS.len()], generate_history(rng));
    // xAI serves Responses, so refrain does not translate it, but its mock serves only Chat.
    let path = if provider == "xai" && path == RESPONSES_PATH { CHAT_PATH } else { path };
    let tool_name = if rng.u8(..4) == 0 { LONG_TOOL_NAME } else { "get_tide" };
    let mut body = build_tool_request(path, tool_name, &json!({"type": "object"}));
    body["model"] = model.into();
    let mut previous_elements = Vec::new();
    for _ in 0..2 {
        let items = history.iter().flat_map(|entry| write_entry(path, entry, tool_name));
        body[if path == RESPONSES_PATH { "input" } else { "messages" }] = items.collect();
        let reply_text = format!("Reply for seed {seed}.");
        mock.set_next_reply(ModelReply::text(&reply_text));
        let response = send_request(proxy, path, &body);
        let sent = mock.log().pop().unwrap();
        let description = format!("{provider}, seed {seed}:\n{body}\n{}", sent.body);
        assert_eq!(response.status, 200, "{}\n{description}", response.text());

        let client_text = body.to_string();
        for (offset, _) in client_text.match_indices("line-") {
            let marker = client_text[offset..].split_inclusive('.').next().unwrap();
            assert!(sent.body.matches(marker).count() >= client_text.matches(marker).count(), "{marker} {description}");
        }
        let elements = list_prompt_elements(&sent.json());
        assert!(elements.starts_with(&previous_elements), "{description}\n{}", json!(previous_elements));
        previous_elements = elements;
        let call = (format!("call_next_{seed}"), "{}".to_owned());
        let calls = Vec::from_iter(rng.bool().then_some(call));
        let text = if calls.is_empty() && path == CHAT_PATH { None } else { Some(reply_text) };
        // A Chat message without calls would have an empty `tool_calls`, which is a new kind of damage.
        history.extend(text.map(|text| HistoryEntry::Assistant { text, calls }));
        history.push(HistoryEntry::User("Continue.".into()));
    }
}

#[test]
fn every_strict_mock_accepts_a_damaged_history_without_loss_and_with_a_stable_prefix() {
    let other_models = [("openai", "gpt-4.1"), ("anthropic", "claude-sonnet-4-5"), ("mistral", "open-mistral-7b")];
    let default_models = provider_names().map(|provider| match provider {
        "anthropic" => (provider, "claude-opus-5-5"),
        "openai" | "azure" => (provider, "gpt-6-sol"),
        _ => (provider, "test-model"),
    });
    let has_profile = |(provider, _): &(&str, &str)| refrain::profile::Profile::find_builtin(provider).is_some();
    for (index, target) in (0..).zip(default_models.filter(has_profile).chain(other_models)) {
        let (mock, proxy) = start_proxy_with_mock(target.0);
        for seed in index * SEEDS_PER_PROVIDER..(index + 1) * SEEDS_PER_PROVIDER {
            check_seed(&mock, &proxy, target, seed);
        }
    }
}
