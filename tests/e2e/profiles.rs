//! Tests every built-in profile against its provider's strict mock.

use refrain::profile::Profile;
use regex::Regex;
use serde_json::{Value, json};

use crate::dialects::{assert_all_accepted, contains_reasoning_of, start_proxy_with_mock};
use crate::providers::{ModelReply, ToolCall};
use crate::support::agent::{Agent, Dialect};

/// Returns a model name to which the current rules of `profile`'s provider apply.
fn get_current_model(profile: &str) -> &'static str {
    match profile {
        "anthropic" | "anthropic-compat" | "litellm" => "claude-opus-5-5",
        "openrouter" => "anthropic/claude-opus-5.5",
        "openai" | "azure" | "chatgpt" => "gpt-6-sol",
        "gemini" => "gemini-3.5-flash",
        "deepseek" => "deepseek-flash",
        "kimi" => "kimi-k3",
        "groq" => "openai/gpt-oss-120b",
        _ => "some-model",
    }
}

/// Creates an agent whose first request uses most of the features on which providers differ.
fn create_complex_agent(model: &str) -> Agent {
    let mut agent = Agent::new(Dialect::Chat, model);
    agent.keeps_reasoning = false;
    agent.fields = json!({
        "model": model, "max_completion_tokens": 2000, "temperature": 0.5, "reasoning_effort": "medium",
        "store": false, "tool_choice": "auto",
    });
    agent.tools.push(json!({"type": "function", "function": {
        "name": "shelve", "description": "Puts a book back.", "strict": false,
        "parameters": {"type": "object", "properties": {"title": {"type": "string"}, "side": {"enum": ["left", "right"]}}},
    }}));
    let foreign_call = "functions.read:0/from-another-provider-with-long-ids";
    agent.history = vec![
        json!({"role": "developer", "content": "Answer in few words."}),
        json!({"role": "user", "name": "reader", "content": [
            {"type": "text", "text": "Which book is this? It says «été»."},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}},
            {"type": "file", "file": {"filename": "card.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}},
        ]}),
        json!({"role": "assistant", "content": null, "reasoning_content": "Another model's thought.", "tool_calls": [
            {"id": foreign_call, "type": "function", "function": {"name": "read", "arguments": "{\"path\": \"index\"}"}},
        ]}),
        json!({"role": "tool", "tool_call_id": foreign_call, "content": "Summer, shelf 3."}),
        json!({"role": "user", "content": "Look at both copies."}),
    ];
    agent
}

fn build_replies() -> [ModelReply; 3] {
    let call = |id: &str, path: &str| ToolCall {
        id: id.into(),
        name: "read".into(),
        arguments: json!({"path": path}).to_string(),
    };
    let calls = vec![call("firstCopy", "3/a"), call("otherCopy", "3/b")];
    let build_reply =
        |reasoning: &str, text: &str| ModelReply { reasoning: Some(reasoning.into()), ..ModelReply::text(text) };
    [
        ModelReply { calls, ..build_reply("Both can be read at once.", "Fetching the two copies from shelf 3.") },
        build_reply("They differ only in their covers.", "Both are the 1921 printing of Summer, in different covers."),
        ModelReply::text("Done."),
    ]
}

fn build_system_prompt(time: &str) -> Value {
    let rules: String =
        (1..=40).map(|number| format!("Shelf {number} of the archive is sorted by title, and stays so. ")).collect();
    json!(format!("You keep an archive.\nCurrent time: 2026-03-02 {time}\n{rules}"))
}

/// Sends three requests with an advancing clock. The snapshot is the last upstream body, with a line break
/// inserted before each message.
#[test]
fn each_profile_projects_a_complex_conversation_that_its_provider_accepts() {
    let random_ids = Regex::new(r"\b[0-9a-f]{32}\b|\b(rs|msg|fc)_[[:alnum:]]{24}").unwrap();
    let message_starts = Regex::new(r#"\{"role":|\{"type":"(message|reasoning|function\w*)",|"tools":"#).unwrap();
    let filler_rules = Regex::new(r"Shelf 2 of.*Shelf 40 of").unwrap();
    for profile in Profile::list_builtins() {
        let (mock, proxy) = start_proxy_with_mock(&profile.name);
        let mut agent = create_complex_agent(get_current_model(&profile.name));
        for (reply, time) in build_replies().into_iter().zip(["09:00", "09:01", "09:05"]) {
            agent.system = build_system_prompt(time);
            mock.set_next_reply(reply);
            if !agent.append_response(&agent.build_request(&proxy).send().assert_ok()) {
                agent.add_user_message("Put one back.");
            }
        }
        let log = assert_all_accepted(&mock);
        let last = log.last().unwrap();
        let mut body = last.body.clone();
        for signature in log.iter().flat_map(|record| &record.signature) {
            body = body.replace(signature, "SEAL");
        }
        let is_snapshot_header =
            |name: &&String| name.starts_with("x-") || name.contains("api-key") || name.starts_with("a");
        let headers =
            last.headers.keys().filter(is_snapshot_header).map(|name| format!("{name}: {}\n", last.headers[name]));
        let text = format!(
            "POST {}\n{}\n{}",
            last.path,
            headers.collect::<String>(),
            message_starts.replace_all(&body, "\n$0")
        );
        let text = filler_rules.replace(&text, "Shelf 2 […] Shelf 40 of");
        insta::assert_snapshot!(profile.name.as_str(), random_ids.replace_all(&text, "RANDOM"));
    }
}

#[test]
fn reasoning_is_restored_for_each_provider_that_reads_it() {
    let providers = ["deepseek", "fireworks", "kimi", "mistral", "xai", "zai", "vllm", "sglang", "llama-cpp", "ollama"];
    for (provider, stream) in providers.into_iter().flat_map(|provider| [(provider, false), (provider, true)]) {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent { keeps_reasoning: false, ..Agent::new(Dialect::Chat, get_current_model(provider)) };
        agent.fields["stream"] = json!(stream);
        agent.run_tool_loop(&proxy, "What is on shelf 3?");
        let log = assert_all_accepted(&mock);
        assert!(log[..2].iter().all(|earlier| contains_reasoning_of(&log[2], earlier)), "{provider}: {}", log[2].body);
    }
}

#[test]
fn tool_requests_switch_to_responses_only_if_openai_rejects_them_on_chat() {
    let (mock, proxy) = start_proxy_with_mock("openai");
    // Each case has a model, request fields, the expected upstream path, and whether `temperature` is forwarded.
    let cases = [
        ("gpt-5.4", json!({"n": 2}), "chat/completions", true),
        ("gpt-5.4-mini", json!({"stop": ["END"], "reasoning_effort": null}), "chat/completions", true),
        ("gpt-5.4", json!({"reasoning_effort": "low"}), "responses", false),
        ("gpt-5.5", json!({"n": 2}), "chat/completions", false),
        ("gpt-5.5", json!({"reasoning_effort": "high"}), "responses", false),
        ("gpt-5.6", json!({}), "responses", false),
        ("gpt-5.6", json!({"n": 2, "reasoning_effort": "none"}), "chat/completions", true),
        ("gpt-6-astra", json!({"reasoning_effort": "none"}), "responses", false),
    ];
    for (model, fields, path, has_temperature) in cases {
        let mut agent = Agent::new(Dialect::Chat, model);
        agent.fields = fields.clone();
        (agent.fields["model"], agent.fields["temperature"]) = (json!(model), json!(0.5));
        agent.add_user_message("What is on shelf 3?");
        agent.build_request(&proxy).send().assert_ok();
        let sent = assert_all_accepted(&mock).pop().unwrap();
        assert!(sent.path.ends_with(path), "{model} {fields}: {}", sent.path);
        assert_eq!(sent.json().get("temperature").is_some(), has_temperature, "{model} {fields}");
    }
}
