//! Tests of `refrain profiles probe`, against a Chat upstream whose rules a test changes, and the strict provider mocks.

use serde_json::{Value, json};

use crate::providers::MockProvider;
use crate::support::{CHAT_PATH, CommandOutput, MockResponse, MockUpstream, Proxy, ReceivedRequest, run_command};

/// The rules of `SimulatedUpstream::default`.
const BASE_PROFILE: &str = "dialects = ['chat']\nlate_system = 'in-place'\nusage.cached = []\n";

/// A Chat upstream in which each word is one token.
#[derive(Default)]
struct SimulatedUpstream {
    /// The name of the one rule that differs from `BASE_PROFILE`.
    change: &'static str,
    cached_prompts: Vec<Vec<String>>,
}

impl SimulatedUpstream {
    fn start(change: &'static str) -> MockUpstream {
        let (upstream, mut state) = (MockUpstream::start(), Self { change, ..Self::default() });
        upstream.set_default_handler(move |request| state.respond(request));
        upstream
    }

    fn respond(&mut self, request: &ReceivedRequest) -> MockResponse {
        if request.target != CHAT_PATH {
            return MockResponse::error(404, "Not found");
        }
        let body = request.json();
        if let Some(message) = self.find_violation(&body) {
            return MockResponse::error(400, message);
        }
        let prompt = self.render_prompt(body["messages"].as_array().unwrap());
        let cached_tokens = self.look_up_prompt(&prompt, request.text().contains("cache_control"));
        let mut usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": 1});
        match self.change {
            "usage path" => {
                usage["kv"] = json!({"cache_misses": prompt.len() - cached_tokens, "cache_hits": cached_tokens})
            }
            "no cached count" => {}
            "count only on a hit" if cached_tokens < 16 => {}
            _ => usage["prompt_tokens_details"] = json!({"cached_tokens": cached_tokens}),
        }
        let message = json!({"role": "assistant", "content": "OK"});
        if body["stream"] == true {
            let usage = body.get("stream_options").map(|_| usage);
            let chunk = json!({"choices": [{"index": 0, "delta": message, "finish_reason": "stop"}], "usage": usage});
            return MockResponse::events([chunk.to_string(), "[DONE]".into()]);
        }
        MockResponse::json(
            200,
            &json!({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}),
        )
    }

    fn find_violation(&self, body: &Value) -> Option<&'static str> {
        let messages = body["messages"].as_array().unwrap();
        let has_message = |predicate: fn(&Value) -> bool| messages.iter().any(predicate);
        let follows_role =
            |role: &str| messages.windows(2).any(|pair| pair[0]["role"] == role && pair[1]["role"] == "system");
        let is_violated = match self.change {
            "output limit" if body.get("max_tokens").is_some() => {
                return Some(
                    "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
                );
            }
            "no developer role" => has_message(|message| message["role"] == "developer"),
            "late system refused" => follows_role("user") || follows_role("assistant"),
            "late system after user" => follows_role("assistant"),
            "reasoning refused" => {
                has_message(|message| message.get("reasoning").or(message.get("reasoning_content")).is_some())
            }
            "reasoning with calls" => {
                has_message(|message| message["tool_calls"].is_array() && message["reasoning_content"].is_null())
            }
            "reasoning always" => {
                has_message(|message| message["role"] == "assistant" && message["reasoning"].is_null())
                    && body["tools"].is_array()
            }
            _ => false,
        };
        is_violated.then_some("Invalid request")
    }

    fn render_prompt(&self, messages: &[Value]) -> Vec<String> {
        let mut messages = messages.to_vec();
        if let Some(index) = messages.iter().rposition(|message| message["role"] == "system").filter(|index| *index > 0)
        {
            match self.change {
                "late system hoisted" => messages[1..=index].rotate_right(1),
                "late system ignored" => drop(messages.remove(index)),
                "late system replaces" => messages[0] = messages.remove(index),
                _ => {}
            }
        }
        let reasoning_key = if self.change == "reasoning field" { "reasoning" } else { "" };
        let texts = messages.iter().flat_map(|message| {
            [&message["role"], &message[reasoning_key], &message["content"], &message["content"][0]["text"]]
        });
        texts.filter_map(Value::as_str).flat_map(str::split_whitespace).map(String::from).collect()
    }

    fn look_up_prompt(&mut self, prompt: &[String], has_breakpoint: bool) -> usize {
        let count_common =
            |cached: &Vec<String>| match cached.iter().zip(prompt).take_while(|(old, new)| old == new).count() {
                count if self.change == "entries" && count < cached.len() => 0,
                count => count,
            };
        let hit = self.cached_prompts.iter().map(count_common).max().unwrap_or(0);
        self.cached_prompts.push(prompt.to_vec());
        match self.change {
            "no cache" => 0,
            "breakpoints" if !has_breakpoint => 0,
            "minimum" if hit < 1024 => 0,
            "block" => hit / 128 * 128,
            _ => hit,
        }
    }
}

fn run_probe(url: &str, profile_text: &str, arguments: &[&str]) -> CommandOutput {
    let launch = Proxy::launch().file("base.toml", profile_text).env("PROBE_KEY", "sk-probe-key");
    let common_arguments = ["profiles", "probe", url, "--cache-delay", "1ms", "--key-env", "PROBE_KEY"];
    run_command(launch.command().args(common_arguments).args(arguments))
}

fn find_differences(url: &str, profile_text: &str, model: &str) -> Value {
    let report = run_probe(url, profile_text, &["--profile", "base.toml", "--model", model, "--json"]).json();
    report["differences"].clone()
}

#[test]
fn each_changed_rule_is_found_and_nothing_else() {
    let breakpoints = json!({"style": "cache_control", "limit": 4, "look_back": 20, "implicit": false});
    for (change, expected) in [
        ("nothing", json!({})),
        ("no cached count", json!({})),
        ("no cache", json!({"cache.model": "none"})),
        ("entries", json!({"cache.model": "entries"})),
        ("minimum", json!({"cache.minimum": 1024})),
        ("block", json!({"cache.block": 128})),
        ("breakpoints", json!({"cache.marks": breakpoints})),
        ("usage path", json!({"usage.cached": ["usage.kv.cache_hits"]})),
        ("count only on a hit", json!({"usage.absent_is_zero": true})),
        ("output limit", json!({"wire.rename_parameters.max_tokens": "max_completion_tokens"})),
        ("no developer role", json!({"wire.no_developer_role": true})),
        ("late system refused", json!({"late_system": "refused"})),
        ("late system after user", json!({"late_system": "before-assistant"})),
        ("late system hoisted", json!({"late_system": "hoisted"})),
        ("late system ignored", json!({"late_system": "ignored"})),
        ("late system replaces", json!({"late_system": "replaces"})),
        ("reasoning refused", json!({"reasoning.chat": "strip"})),
        ("reasoning field", json!({"reasoning.field": "reasoning"})),
        (
            "reasoning with calls",
            json!({"reasoning.chat": "restore", "reasoning.field": "reasoning_content", "reasoning.required": "tool-calls"}),
        ),
        (
            "reasoning always",
            json!({"reasoning.chat": "restore", "reasoning.field": "reasoning", "reasoning.required": "always"}),
        ),
    ] {
        assert_eq!(find_differences(&SimulatedUpstream::start(change).url(), BASE_PROFILE, "m"), expected, "{change}");
    }
}

#[test]
fn the_printed_profile_leaves_no_difference() {
    for (change, profile) in [("breakpoints", "generic"), ("reasoning with calls", "groq"), ("block", "anthropic")] {
        let (upstream, model) = (SimulatedUpstream::start(change), "model[1]");
        let output = run_probe(&upstream.url(), "", &["--profile", profile, "--model", model]);
        assert!(output.stderr.starts_with("The probe sends up to"), "{output:?}");
        assert!(
            output.stdout.contains("dialects = [\"chat\"]") && output.stdout.contains("reported only on request"),
            "{output:?}"
        );
        assert_eq!(find_differences(&upstream.url(), &output.stdout, model), json!({}), "{output:?}");
    }
}

#[test]
fn the_anthropic_profile_matches_its_strict_mock() {
    let mock = MockProvider::start("anthropic");
    let differences = find_differences(&mock.url(), "extends = 'anthropic'\n", "claude-sonnet-4-5");
    assert_eq!(differences, json!({}));
}

#[test]
fn a_rejected_key_or_a_rate_limit_is_no_evidence_of_a_rule() {
    let upstream = MockUpstream::start();
    upstream.set_default_handler(|_| MockResponse::error(401, "Incorrect key sk-probe-key\u{1b}[2J"));
    let message =
        run_probe(&upstream.url(), "", &["--model", "m"]).assert_failure("status 401: Incorrect key [redacted]");
    assert!(!message.contains('\u{1b}'));
    assert_eq!(upstream.requests()[0].header("authorization"), Some("Bearer sk-probe-key"));

    upstream.enqueue(MockResponse::chat("OK")).set_default_handler(|_| MockResponse::error(429, "Slow down"));
    assert_eq!(find_differences(&upstream.url(), "extends = 'kimi'", "m"), json!({}));
}

#[test]
fn the_stated_cost_prices_output_as_input_if_it_has_no_price() {
    let profile = format!("{BASE_PROFILE}prices.input = 99.9\n");
    let output =
        run_probe(&SimulatedUpstream::start("nothing").url(), &profile, &["--profile", "base.toml", "--model", "m"]);
    // 120,000 input and 1,120 output tokens.
    assert!(output.stderr.contains("at most $12.10."), "{output:?}");
}
