//! Tests of compaction, with a client that never shortens its history and an upstream with a limited context
//! window.

use serde_json::{Value, json};

use crate::providers::{self, MockProvider, RequestRecord, ScriptInput};
use crate::support::agent::append_tool_step;
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, Proxy, TestResponse};

const CONTEXT_WINDOW: usize = 32_000;
const MAX_STEPS_TO_COMPACTION: usize = 60;
const SUMMARY: &str = "SUMMARY: the ledger files were read one by one, and no total is wrong so far.";

fn is_summary_request(body: &Value) -> bool {
    let last = body["messages"].as_array().or(body["input"].as_array()).and_then(|messages| messages.last());
    last.is_some_and(|message| message.to_string().contains("Reply with the summary only"))
}

fn start_mock(name: &str, mut summarise: impl FnMut(&Value) -> providers::ModelReply + Send + 'static) -> MockProvider {
    MockProvider::start(name).with_context_window(CONTEXT_WINDOW).with_script(move |input: &ScriptInput| {
        match is_summary_request(input.body) {
            true => summarise(input.body),
            false => providers::ModelReply::call("read", r#"{"path":"next"}"#),
        }
    })
}

fn start_summarising_mock(name: &str) -> MockProvider {
    start_mock(name, |_| providers::ModelReply::text(SUMMARY))
}

fn start_proxy(mock: &MockProvider, args: &[&str]) -> Proxy {
    Proxy::with_upstream(&mock.url()).args(args.iter().copied()).start()
}

/// An agent that reads one file per step and always sends its full history.
struct FileReadingAgent {
    messages: Vec<Value>,
    model: &'static str,
    result_lines: usize,
}

impl FileReadingAgent {
    fn new() -> Self {
        let system = "Audit the ledger, and report each total that is wrong.\n".repeat(100);
        let messages = vec![json!({"role": "system", "content": system}), json!({"role": "user", "content": "Begin."})];
        Self { messages, model: "demo", result_lines: 40 }
    }

    fn send(&self, proxy: &Proxy) -> TestResponse {
        let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
        let tools = json!([{"type": "function", "function": {"name": "read", "parameters": parameters}}]);
        proxy.send_chat(&json!({"model": self.model, "messages": self.messages, "tools": tools}))
    }

    fn send_step(&mut self, proxy: &Proxy) -> TestResponse {
        let reply = self.send(proxy).assert_ok();
        let file = self.messages.len() / 2;
        let lines: String =
            (0..self.result_lines).map(|index| format!("file {file}, entry {index}: total agrees\n")).collect();
        append_tool_step(&mut self.messages, &reply, &lines);
        reply
    }

    fn run(&mut self, proxy: &Proxy, steps: usize) {
        (0..steps).for_each(|_| drop(self.send_step(proxy)));
    }

    /// Sends steps until a response has `x-refrain-break: compaction`.
    fn run_to_compaction(&mut self, proxy: &Proxy) {
        assert!(
            (0..MAX_STEPS_TO_COMPACTION).any(|_| self.send_step(proxy).header("x-refrain-break") == Some("compaction"))
        );
    }
}

fn get_summary_requests(mock: &MockProvider) -> Vec<RequestRecord> {
    mock.log().into_iter().filter(|record| record.status == 200 && is_summary_request(&record.json())).collect()
}

fn get_last_request(mock: &MockProvider) -> RequestRecord {
    mock.log().pop().unwrap()
}

fn compute_cache_hit_ratio(records: &[RequestRecord]) -> f64 {
    let sum = |get_tokens: fn(&RequestRecord) -> usize| records.iter().map(get_tokens).sum::<usize>() as f64;
    sum(|record| record.usage.cached) / sum(|record| record.usage.prompt)
}

#[test]
fn three_hundred_steps_fit_a_small_window_and_stay_cached() {
    let mock = start_summarising_mock("deepseek");
    let proxy = start_proxy(&mock, &["--profile", "deepseek", "--compact-at", "24000"]);
    FileReadingAgent::new().run(&proxy, 300);

    let summaries = get_summary_requests(&mock);
    println!(
        "reuse {:.3}; {} summaries, reuse {:.3}",
        mock.cache_hit_ratio(),
        summaries.len(),
        compute_cache_hit_ratio(&summaries)
    );
    assert_eq!(mock.error_responses(), [] as [Value; 0]);
    assert!(summaries.len() >= 3 && compute_cache_hit_ratio(&summaries) >= 0.9);
    assert!(mock.cache_hit_ratio() >= 0.85);
}

#[test]
fn every_dialect_is_compacted_at_the_threshold_using_the_cached_prefix() {
    for (name, model) in
        [("anthropic", "claude-opus-5-5"), ("openai", "gpt-5.6"), ("mistral", "demo"), ("gemini", "demo")]
    {
        let mock = start_summarising_mock(name);
        let proxy = start_proxy(&mock, &["--profile", name, "--compact-at", "12000"]);
        FileReadingAgent { model, ..FileReadingAgent::new() }.run(&proxy, 70);

        assert_eq!(mock.error_responses(), [] as [Value; 0], "{name}");
        assert!(
            get_summary_requests(&mock).len() >= 2 && compute_cache_hit_ratio(&get_summary_requests(&mock)) >= 0.9,
            "{name}"
        );
        assert!(get_last_request(&mock).body.contains(SUMMARY), "{name}");
    }
}

#[test]
fn context_overflow_is_compacted_if_enabled_and_relayed_otherwise() {
    let mock = start_summarising_mock("deepseek");
    let mut agent = FileReadingAgent { result_lines: 400, ..FileReadingAgent::new() };
    agent.run(&start_proxy(&mock, &["--compact-on-overflow"]), 30);
    assert!(get_summary_requests(&mock).len() >= 2);

    agent.send(&start_proxy(&mock, &[])).assert_error(400, "maximum context length");
}

#[test]
fn a_history_that_is_too_long_when_first_seen_is_summarised_in_parts() {
    let unlimited_mock = MockProvider::start("vllm").with_script(|_| providers::ModelReply::call("read", "{}"));
    let mut agent = FileReadingAgent { result_lines: 200, ..FileReadingAgent::new() };
    agent.run(&start_proxy(&unlimited_mock, &[]), 40);

    let mock = start_summarising_mock("vllm");
    agent.run(&start_proxy(&mock, &["--compact-on-overflow"]), 2);
    assert!(get_summary_requests(&mock).len() >= 2);
}

#[test]
fn the_prefix_is_stable_from_the_next_request_and_across_a_restart() {
    let mock = start_summarising_mock("deepseek");
    let mut proxy = start_proxy(&mock, &["--profile", "deepseek", "--compact-at", "12000", "--keep-recent", "4"]);
    let mut agent = FileReadingAgent::new();
    agent.run_to_compaction(&proxy);
    let compacted = get_last_request(&mock).json()["messages"].as_array().unwrap().clone();
    let roles: Vec<_> = compacted.iter().map(|message| message["role"].as_str().unwrap()).collect();
    assert_eq!(roles, ["system", "user", "assistant", "tool", "assistant", "tool", "assistant", "tool"]);

    proxy.restart();
    assert_eq!(agent.send_step(&proxy).header("x-refrain-break"), None);
    assert!(get_last_request(&mock).json()["messages"].as_array().unwrap().starts_with(&compacted));
}

#[test]
fn changing_keep_recent_rebuilds_the_projection_from_the_same_summary() {
    let mock = start_summarising_mock("deepseek");
    let mut proxy = start_proxy(&mock, &["--compact-at", "12000"]);
    let mut agent = FileReadingAgent { result_lines: 25, ..FileReadingAgent::new() };
    agent.run_to_compaction(&proxy);
    let before = get_last_request(&mock).json()["messages"].as_array().unwrap().len();

    proxy.launch = proxy.launch.clone().args(["--keep-recent", "1"]);
    proxy.restart();
    agent.send_step(&proxy);
    // The step adds two messages. A tool result is always kept with its call, so two of the eight recent messages
    // remain.
    assert_eq!(get_last_request(&mock).json()["messages"].as_array().unwrap().len(), before + 2 - 6);
    assert_eq!(get_summary_requests(&mock).len(), 1);
}

#[test]
fn an_empty_summary_changes_nothing() {
    let mock = start_mock("deepseek", |_| providers::ModelReply::text(" "));
    let mut agent = FileReadingAgent::new();
    agent.run(&start_proxy(&mock, &["--compact-at", "8000"]), 30);

    assert!(!get_summary_requests(&mock).is_empty());
    assert_eq!(get_last_request(&mock).json()["messages"].as_array().unwrap().len(), agent.messages.len() - 2);
    // Each failed summary request costs tokens, so retries back off.
    assert!(get_summary_requests(&mock).len() <= 3, "{}", get_summary_requests(&mock).len());
}

#[test]
fn summary_request_is_retried_with_tools_disabled_after_a_tool_call() {
    let mock = start_mock("deepseek", |body| match body["tool_choice"] == "none" {
        true => providers::ModelReply::text(SUMMARY),
        false => providers::ModelReply::call("read", "{}"),
    });
    FileReadingAgent::new().run_to_compaction(&start_proxy(&mock, &["--compact-at", "8000"]));
    assert!(get_last_request(&mock).body.contains(SUMMARY));
}

#[test]
fn redacting_a_summarised_message_invalidates_the_summary() {
    let mock = start_mock("deepseek", |body| match body.to_string().contains("hunter2") {
        true => providers::ModelReply::text("The password is hunter2."),
        false => providers::ModelReply::text(SUMMARY),
    });
    let proxy = start_proxy(&mock, &["--compact-at", "8000"]);
    let mut agent = FileReadingAgent::new();
    agent.run(&proxy, 1);
    agent.messages[3]["content"] = "password: hunter2".into();
    agent.run_to_compaction(&proxy);
    assert!(get_last_request(&mock).body.contains("hunter2"));

    let before = mock.log().len();
    agent.messages[3]["content"] = "password: ***".into();
    agent.run(&proxy, 8);
    assert!(mock.log()[before..].iter().all(|record| !record.body.contains("hunter2")));
    assert!(get_last_request(&mock).body.contains(SUMMARY));
}

#[test]
fn a_huge_old_result_is_truncated_until_the_client_changes_it() {
    let mock = start_summarising_mock("deepseek");
    let proxy = start_proxy(&mock, &["--compact-at", "12000"]);
    let mut agent = FileReadingAgent::new();
    agent.run(&proxy, 12);
    agent.result_lines = 450;
    agent.run(&proxy, 1);
    let large_result_index = agent.messages.len() - 1;
    agent.run_to_compaction(&proxy);
    let sent = get_last_request(&mock).body;
    assert!(
        sent.contains("bytes left out") && sent.contains("file 13, entry 0:") && !sent.contains("file 13, entry 300:")
    );

    let text = agent.messages[large_result_index]["content"].as_str().unwrap().replace("entry 0:", "entry ?:");
    agent.messages[large_result_index]["content"] = text.into();
    agent.send_step(&proxy);
    assert!(!get_last_request(&mock).body.contains("file 13, entry 0:"));
}

#[test]
fn removing_summarised_content_invalidates_the_summary_only_in_faithful_mode() {
    type HistoryEdit = fn(&mut Vec<Value>);
    let edits: [HistoryEdit; 3] = [
        |messages| drop(messages.drain(1..4)),
        |messages| messages[3]["content"] = "[Old result cleared]".into(),
        |messages| {
            messages[0]["content"] = "Audit the ledger, and report each total that is wrong.\n".repeat(99).into()
        },
    ];
    let mock = start_summarising_mock("kimi");
    for (mode, keeps_summary) in [("faithful", false), ("economy", true)] {
        let proxy = start_proxy(&mock, &["--profile", "kimi", "--mode", mode]);
        for edit in edits {
            let mut agent = FileReadingAgent::new();
            agent.run(&proxy, 10);
            proxy.run(["sessions", "compact", "last"]).assert_success();
            agent.run_to_compaction(&proxy);
            edit(&mut agent.messages);
            agent.run(&proxy, 2);
            assert_eq!(get_last_request(&mock).body.contains(SUMMARY), keeps_summary, "{mode}");
        }
    }
}

#[test]
fn withdrawing_a_tool_invalidates_the_summary() {
    let mock = start_summarising_mock("kimi");
    let proxy = start_proxy(&mock, &["--profile", "kimi"]);
    let mut agent = FileReadingAgent::new();
    agent.run(&proxy, 10);
    proxy.run(["sessions", "compact", "last"]).assert_success();
    agent.run_to_compaction(&proxy);
    assert!(get_last_request(&mock).body.contains(SUMMARY));

    let tools = json!([{"type": "function", "function": {"name": "list", "parameters": {"type": "object"}}}]);
    proxy.send_chat(&json!({"model": agent.model, "messages": agent.messages, "tools": tools})).assert_ok();
    assert!(!get_last_request(&mock).body.contains(SUMMARY));
}

#[test]
fn compaction_backs_off_if_the_client_keeps_invalidating_summaries() {
    for steps_between_edits in [1, 3] {
        let mock = start_summarising_mock("deepseek");
        let (proxy, mut agent) = (start_proxy(&mock, &["--compact-at", "5000"]), FileReadingAgent::new());
        for step in 0..50 {
            agent.messages[1]["content"] = format!("Begin. Rounds left: {}", 50 - step / steps_between_edits).into();
            agent.send_step(&proxy);
        }
        assert!((1..=5).contains(&get_summary_requests(&mock).len()), "{}", get_summary_requests(&mock).len());
    }
}

#[test]
fn imported_summary_is_invalidated_when_the_system_prompt_is_redacted() {
    let mock = start_summarising_mock("deepseek");
    let proxy = start_proxy(&mock, &["--compact-at", "8000"]);
    FileReadingAgent::new().run_to_compaction(&proxy);
    proxy.launch.write_file("session.json", &proxy.run(["sessions", "export", "last"]).assert_success());
    let id = proxy.run(["sessions", "import", "session.json", "--tenant-of", "last"]).assert_success();
    let project = || proxy.run(["sessions", "project", id.trim()]).assert_success();
    assert!(project().contains(SUMMARY));

    let call = &get_last_request(&mock).reply.unwrap().calls[0];
    let result = json!({"role": "tool", "tool_call_id": call.id, "content": "Agrees."});
    let body = json!({"model": "demo", "messages": [{"role": "system", "content": "[REDACTED]"}, result]});
    let before = mock.log().len();
    proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", id.trim()).json(&body).send().assert_ok();
    assert!(!mock.log()[before].body.contains(SUMMARY));
}
