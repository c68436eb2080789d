//! Tests of `refrain sessions` and the admin API, on sessions recorded by a real proxy.

mod api;
mod history;
mod transfer;

use serde_json::{Value, json};

use crate::providers::MockProvider;
use crate::support::agent::append_tool_step;
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, CommandOutput, Proxy, TestResponse, run_command};

/// A proxy, an upstream that requires reasoning in the history, and a tool loop whose client drops that
/// reasoning.
struct SessionFixture {
    mock: MockProvider,
    proxy: Proxy,
    messages: Vec<Value>,
    session: String,
    /// The `x-refrain-message` id of each response.
    reply_ids: Vec<String>,
}

impl SessionFixture {
    fn with_steps(steps: usize) -> Self {
        let mock = MockProvider::start("deepseek").with_script(|input| {
            match input.body.to_string().contains("Stop working") {
                true => crate::providers::ModelReply::text("The kiln logs were read, and all was well."),
                false => crate::providers::ModelReply::call("read_log", json!({"path": "kiln \"A\".log"}).to_string()),
            }
        });
        let proxy = Proxy::with_upstream(&mock.url()).args(["--profile", "deepseek", "--keep-recent", "2"]).start();
        let messages = vec![
            json!({"role": "system", "content": "You look after a pottery's kilns."}),
            json!({"role": "user", "content": "Why did the glaze crack?"}),
        ];
        let mut fixture = Self { mock, proxy, messages, session: String::new(), reply_ids: Vec::new() };
        (0..steps).for_each(|_| fixture.send_step());
        fixture
    }

    fn send_step(&mut self) {
        let tools = json!([{"type": "function", "function": {"name": "read_log", "parameters": {"type": "object"}}}]);
        let reply =
            self.proxy.send_chat(&json!({"model": MODEL, "messages": self.messages, "tools": tools})).assert_ok();
        self.session = reply.header("x-refrain-session").unwrap().into();
        self.reply_ids.push(reply.header("x-refrain-message").unwrap().into());
        let log = format!("firing {}\npeak 1220 °C\n{}\ncooled", self.reply_ids.len(), "steady ".repeat(60));
        append_tool_step(&mut self.messages, &reply, &log);
    }

    /// Schedules a compaction, and sends the request that triggers it.
    fn compact(&mut self) {
        self.run_on_session("compact", &[]).assert_success();
        self.send_step();
        assert!(self.mock.log().last().unwrap().body.contains("all was well"));
    }

    /// Runs `refrain sessions COMMAND SESSION ARGS…`.
    fn run_on_session(&self, command: &str, args: &[&str]) -> CommandOutput {
        run_sessions(&self.proxy, &[&[command, &self.session], args].concat())
    }
}

const MODEL: &str = "deepseek-reasoner";

fn run_sessions(proxy: &Proxy, args: &[&str]) -> CommandOutput {
    proxy.run(["sessions"].into_iter().chain(args.iter().copied()))
}

/// Asserts that the command succeeded and printed exactly one line, and returns that line.
#[track_caller]
fn expect_single_line(result: CommandOutput) -> String {
    let output = result.assert_success();
    assert_eq!(output.lines().count(), 1, "{output}");
    output.trim_end().into()
}

fn continue_session(proxy: &Proxy, session: &str, new: &Value) -> TestResponse {
    let body = json!({"model": MODEL, "messages": [new]});
    proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", session).json(&body).send()
}

/// Returns the string at `key` in each element of `list`.
fn collect_field(list: &Value, key: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|element| element[key].as_str().unwrap_or_default().into()).collect()
}

#[test]
fn list_and_show_work_with_the_proxy_running_or_stopped() {
    let mut fixture = SessionFixture::with_steps(2);
    let listed = run_sessions(&fixture.proxy, &["list", "--json"]).json();
    assert_eq!(collect_field(&listed, "id"), [fixture.session.clone()]);
    fixture.proxy.stop();

    let table = run_sessions(&fixture.proxy, &["list"]).assert_success();
    assert!(table.contains(&fixture.session[..8]) && table.contains("Why did the glaze crack?"), "{table}");
    let output = run_sessions(&fixture.proxy, &["show", "last"]).assert_success();
    assert_eq!(output, run_sessions(&fixture.proxy, &["show", &fixture.session[..5].to_uppercase()]).assert_success());
    let reasoning = fixture.mock.log()[0].reply.clone().unwrap().reasoning.unwrap();
    for expected in
        ["pottery's kilns", "→ read_log", "peak 1220 °C", "tokens: ", &reasoning, &fixture.reply_ids[0][..8]]
    {
        assert!(output.contains(expected), "expected {expected:?} in {output}");
    }
    assert!(!output.contains("Other branches"), "{output}");
    run_sessions(&fixture.proxy, &["show", "zebra"]).assert_failure("not a session id");
}

#[test]
fn listing_a_missing_store_returns_nothing_and_creates_no_directory() {
    let launch = Proxy::launch();
    assert_eq!(run_command(launch.command().args(["sessions", "list", "--json"])).json(), json!([]));
    assert!(!launch.path("data").exists());
}

#[test]
fn output_escapes_terminal_control_characters() {
    let mut fixture = SessionFixture::with_steps(0);
    fixture.messages[1]["content"] = "\u{1b}]0;title\u{7}\u{9b}2J over\rwrite \u{202e}txet".into();
    fixture.send_step();
    fixture.run_on_session("checkpoint", &["--label", "\u{1b}[31mred"]).assert_success();
    for args in [&["list"][..], &["show", "last"], &["grep", "over"], &["rewind", "last", "last"]] {
        let output = run_sessions(&fixture.proxy, args).assert_success();
        assert!(!output.contains(['\u{1b}', '\u{7}', '\u{9b}', '\r', '\u{202e}']), "{args:?}: {output:?}");
    }
}

#[test]
fn grep_finds_tool_output_after_pruning_and_compaction() {
    let mut fixture = SessionFixture::with_steps(3);
    fixture.messages[3]["content"] = "[cleared]".into();
    fixture.send_step();
    fixture.compact();

    let hits = run_sessions(&fixture.proxy, &["grep", "-i", "^FIRING 1$", "-A", "1", "--since", "2h", "--json"]).json();
    assert_eq!(collect_field(&hits, "session"), [fixture.session.clone()]);
    assert_eq!(collect_field(&hits[0]["lines"], "text"), ["firing 1", "peak 1220 °C"]);
    assert_eq!(hits[0]["call"]["id"], fixture.messages[2]["tool_calls"][0]["id"]);
    let text = run_sessions(&fixture.proxy, &["grep", "firing 1", "last"]).assert_success();
    assert!(text.contains("result of read_log") && text.contains("1: firing 1"), "{text}");

    let calls = run_sessions(&fixture.proxy, &["grep", "-F", "kiln \"A\".log", "--json"]).json();
    assert_eq!(collect_field(&calls, "message"), fixture.reply_ids);
    run_sessions(&fixture.proxy, &["grep", "Stop working"]).assert_failure("nothing matches");
    run_sessions(&fixture.proxy, &["grep", "firing", "--since", "2999-01-01T00:00Z"]).assert_failure("nothing matches");
    run_sessions(&fixture.proxy, &["grep", "firing", "--since", "lately"]).assert_failure("neither a span");
    run_sessions(&fixture.proxy, &["grep", "("]).assert_failure("unclosed group");
}

#[test]
fn project_rebuilds_past_requests_and_shows_the_next_under_any_profile() {
    let mut fixture = SessionFixture::with_steps(3);
    fixture.compact();
    for (number, sent) in (1..).zip(fixture.mock.log()) {
        assert_eq!(expect_single_line(fixture.run_on_session("project", &["--turn", &format!("{number}")])), sent.body);
    }
    fixture.run_on_session("project", &["--turn", "9"]).assert_failure("no turn 9");

    let next = fixture.run_on_session("project", &["--profile", "deepseek"]).assert_success();
    assert_eq!(next, fixture.run_on_session("project", &[]).assert_success());
    assert!(next.contains("all was well") && next.contains("reasoning_content") && !next.contains("firing 1"));
    assert!(fixture.run_on_session("project", &["--keep-recent", "20"]).assert_success().contains("firing 1"));
    assert!(!fixture.run_on_session("project", &["--profile", "groq"]).assert_success().contains("reasoning_content"));
    let translated =
        fixture.run_on_session("project", &["--profile", "anthropic", "--model", "claude-opus-4-7"]).json();
    assert_eq!(
        (&translated["model"], &translated["tools"][0]["name"]),
        (&json!("claude-opus-4-7"), &json!("read_log"))
    );
    assert!(fixture.run_on_session("project", &["--mode", "observe"]).assert_success().contains("firing 1"));
}

#[test]
fn project_keep_recent_overrides_the_value_stored_with_the_compaction() {
    let mut fixture = SessionFixture::with_steps(3);
    fixture.run_on_session("compact", &["--keep-recent", "0"]).assert_success();
    assert_eq!(fixture.run_on_session("show", &["--json"]).json()["compaction_scheduled"], true);
    fixture.send_step();
    assert!(!fixture.run_on_session("project", &[]).assert_success().contains("firing 2"));
    assert!(fixture.run_on_session("project", &["--keep-recent", "2"]).assert_success().contains("firing 2"));
}

#[test]
fn deleting_a_tenant_removes_all_of_its_sessions_and_no_others() {
    let fixture = SessionFixture::with_steps(1);
    let fork = expect_single_line(fixture.run_on_session("fork", &[]));
    let other = fixture
        .proxy
        .post(CHAT_PATH)
        .bearer_token("sk-other")
        .json(&crate::support::build_request("Is the wheel free?"))
        .send()
        .assert_ok();
    run_sessions(&fixture.proxy, &["delete", &fork, "zebra"]).assert_failure("not a session id");
    assert_eq!(run_sessions(&fixture.proxy, &["delete", "--tenant-of", &fork, "--json"]).json()["deleted"], 2);
    let remaining = run_sessions(&fixture.proxy, &["list", "--json"]).json();
    assert_eq!(collect_field(&remaining, "id"), [other.header("x-refrain-session").unwrap()]);
}

#[test]
fn a_copied_store_serves_the_same_sessions_to_the_same_keys() {
    let mut fixture = SessionFixture::with_steps(2);
    fixture.proxy.stop();
    let (before, session) = (fixture.run_on_session("export", &[]).assert_success(), fixture.session.clone());
    assert_eq!(run_sessions(&fixture.proxy, &["copy", "--to", "moved", "--json"]).json()["copied"], 1);
    fixture.proxy = fixture.proxy.launch.clone().env("REFRAIN_DATA_DIR", "moved").start();
    assert_eq!(fixture.run_on_session("export", &[]).assert_success(), before);
    fixture.send_step();
    assert_eq!(fixture.session, session);
}
