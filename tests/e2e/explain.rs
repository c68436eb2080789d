//! Tests of `sessions explain`, `sessions export --trace` and `replay`.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::proxy::API_KEY;
use crate::support::{CommandOutput, MockResponse, MockUpstream, Proxy, refrain_command, run_command};

fn build_rules() -> String {
    (0..120).map(|index| format!("Rule {index}: water bed {index} only when its soil is dry.\n")).collect()
}

fn build_reply_text(step: usize) -> String {
    format!("Bed {step} is damp enough, so I left it alone and closed its valve.")
}

fn build_clock_prompt(step: usize) -> String {
    format!("Current time: 2031-05-06T09:{step:02}:00Z\n{}", build_rules())
}

/// Builds the request of a conversation whose history has `step` completed exchanges.
fn build_chat_body(system: &str, step: usize) -> Value {
    let question = |index| json!({"role": "user", "content": format!("How is bed {index}?")});
    let earlier =
        (0..step).flat_map(|index| [question(index), json!({"role": "assistant", "content": build_reply_text(index)})]);
    let system = json!({"role": "system", "content": system});
    let messages: Vec<_> = [system].into_iter().chain(earlier).chain([question(step)]).collect();
    json!({"model": "m", "messages": messages})
}

fn to_json_lines(bodies: impl IntoIterator<Item = Value>) -> String {
    bodies.into_iter().map(|body| format!("{body}\n")).collect()
}

fn run_replay(name: &str, bytes: impl AsRef<[u8]>, args: &[&str]) -> CommandOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), bytes).unwrap();
    run_command(refrain_command().current_dir(directory.path()).args(["replay", name]).args(args))
}

fn get_changes(request: &Value) -> Vec<String> {
    let get_field = |change: &Value, key: &str| change[key].as_str().unwrap().to_owned();
    request["changes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|change| get_field(change, "cause") + " " + &get_field(change, "effect"))
        .collect()
}

fn run_conversation(proxy: &Proxy, upstream: &MockUpstream, systems: &[String]) {
    for (step, system) in systems.iter().enumerate() {
        upstream.enqueue(MockResponse::chat(&build_reply_text(step)));
        proxy.send_chat(&build_chat_body(system, step)).assert_ok();
    }
}

#[test]
fn explain_and_replay_of_the_exported_trace_report_the_same_changes() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    let withdrawn = build_clock_prompt(1).replace("Rule 3: water", "Rule 3: \u{1b}[2Jnever water");
    run_conversation(&proxy, &upstream, &[build_clock_prompt(0), build_clock_prompt(1), withdrawn]);

    let explained = proxy.run(["sessions", "explain", "last", "--json"]).json();
    let requests = &explained["requests"];
    assert_eq!(get_changes(&requests[1]), ["clock repaired"]);
    assert!(requests[1]["bar"]["repaired"].as_u64() > Some(1000));
    assert!(requests[1]["notes"][0].as_str().unwrap().contains("09:01:00"));
    assert_eq!(get_changes(&requests[2]), ["system-rewritten broke"]);
    assert_eq!(explained["causes"][0]["cause"], "system-rewritten");

    let text = proxy.run(["sessions", "explain", "last"]).assert_success();
    assert!(text.contains(r"+ Rule 3: \u{1b}[2Jnever water") && !text.contains('\u{1b}'), "{text}");

    let windowed = proxy.get_admin("/api/sessions/last/explain?from=3").send().assert_ok().json();
    assert_eq!(windowed["requests"][1]["changes"][0]["diff"], json!([]));
    assert_eq!(windowed["requests"][2], requests[2]);

    let trace = proxy.run(["sessions", "export", "last", "--trace"]).assert_success();
    assert!(!trace.contains(API_KEY));
    let replayed = run_replay("t.jsonl", trace, &["--mode", "faithful", "--json"]).json();
    (0..3).for_each(|index| {
        assert_eq!(get_changes(&replayed["explanation"]["requests"][index]), get_changes(&requests[index]))
    });
}

#[test]
fn system_prompt_that_differs_between_sessions_is_reported_as_a_miss() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    for garden in ["north", "south"] {
        run_conversation(&proxy, &upstream, &[format!("You tend the {garden} garden.\n{}", build_rules())]);
    }
    let first = &proxy.run(["sessions", "explain", "last", "--json"]).json()["requests"][0];
    assert_eq!(get_changes(first), ["system-rewritten broke"]);
    assert_eq!(first["changes"][0]["diff"][1], json!({"sign": "added", "text": "You tend the south garden."}));
    assert!(first["nearest"]["session"].is_string() && first["bar"]["lost"].as_u64() > Some(1000));
}

#[test]
fn declared_value_has_the_same_cause_within_and_between_sessions() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--volatile", r"req-\w+"]).start();
    let build_system = |request_id: &str| format!("Request id: req-{request_id}\n{}", build_rules());
    upstream.enqueue(MockResponse::chat("Hello."));
    let messages = json!([{"role": "system", "content": build_system("a")}, {"role": "user", "content": "Hello."}]);
    proxy.send_chat(&json!({"model": "m", "messages": messages})).assert_ok();
    upstream.enqueue(MockResponse::chat_message(
        &json!({"role": "assistant", "content": null, "tool_calls": [build_call()]}),
    ));
    let mut body = build_chat_body(&build_system("b"), 0);
    proxy.send_chat(&body).assert_ok();
    body["messages"][0]["content"] = json!(build_system("c"));
    body["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": null, "tool_calls": [build_call()]}),
        json!({"role": "tool", "tool_call_id": build_call()["id"], "content": "Dry."}),
    ]);
    upstream.enqueue(MockResponse::chat("The bed is dry."));
    proxy.send_chat(&body).assert_ok();

    // The command has no `--volatile` flag, so it must use the patterns that the server recorded.
    let requests = &proxy.run(["sessions", "explain", "last", "--json"]).json()["requests"];
    assert_eq!(get_changes(&requests[0]), ["volatile-value broke"]);
    assert_eq!(get_changes(&requests[1]), ["volatile-value repaired"]);
}

fn build_call() -> Value {
    json!({"id": "call_7fQ2xLm9Kd3VbT8sWc1Zr5Hy", "type": "function", "function": {"name": "probe", "arguments": "{}"}})
}

#[test]
fn replaced_system_prompt_is_reported_as_one_change() {
    let kept_lines = ["Answer in English, in plain sentences.", "Use metric units for every quantity."];
    let old_system = format!("{}{}\nNever open the vents.\n{}", build_rules(), kept_lines[0], kept_lines[1]);
    let new_system = format!("You extract memories.\n{}\n{}\nStore only lasting facts.", kept_lines[0], kept_lines[1]);
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    run_conversation(&proxy, &upstream, &[old_system.clone(), old_system, new_system]);
    let requests = &proxy.run(["sessions", "explain", "last", "--json"]).json()["requests"];
    assert_eq!(get_changes(&requests[2]), ["system-rewritten broke"]);
}

#[test]
fn min_reuse_applies_to_the_unrepaired_bodies_unless_mode_is_set() {
    let trace = to_json_lines((0..10).map(|step| build_chat_body(&build_clock_prompt(step), step)));
    let replayed = run_replay("t.jsonl", &trace, &["--json"]).json();
    assert!(replayed["direct"]["reuse"].as_f64() < Some(0.05) && replayed["faithful"]["reuse"].as_f64() > Some(0.85));
    run_replay("t.jsonl", &trace, &["--min-reuse", "0.8"]).assert_failure("less than 0.8");
    let text = run_replay("t.jsonl", &trace, &["--min-reuse", "80%", "--mode", "faithful"]).assert_success();
    assert!(text.contains("7 more like it"), "{text}");
}

#[test]
fn replay_detects_the_dialect_of_bare_request_bodies() {
    for (system, history) in [("system", "messages"), ("instructions", "input")] {
        let body = |step| {
            let messages = build_chat_body("", step)["messages"].as_array().unwrap()[1..].to_vec();
            json!({"model": "m", system: build_clock_prompt(step), history: messages})
        };
        let replayed = run_replay("t.jsonl", to_json_lines((0..3).map(body)), &["--mode", "faithful", "--json"]).json();
        assert_eq!(get_changes(&replayed["explanation"]["requests"][2]), ["clock repaired"], "{system}");
    }
}

#[test]
fn moved_untagged_reminder_is_reported_as_reminder_moved() {
    let body = |step| {
        let mut body = build_chat_body(&build_rules(), step);
        body["messages"][2 * step + 1]["content"] = format!("How is bed {step}?\n\nAnswer in one line.").into();
        body
    };
    let replayed = run_replay("t.jsonl", to_json_lines((0..3).map(body)), &["--json"]).json();
    assert_eq!(get_changes(&replayed["explanation"]["requests"][2]), ["reminder-moved broke"]);
}

#[test]
fn expired_prefix_is_not_counted_as_a_break() {
    let record = |step: usize| json!({"t_ms": step * 7_200_000, "body": build_chat_body(&build_rules(), step)});
    let directory = tempfile::tempdir().unwrap();
    let profile = directory.path().join("brief.toml");
    std::fs::write(&profile, "[cache]\nlifetime = 300\n").unwrap();
    let args = ["--profile", profile.to_str().unwrap(), "--json"];
    let replayed = run_replay("t.jsonl", to_json_lines((0..2).map(record)), &args).json();
    assert_eq!(replayed["explanation"]["requests"][1]["outcome"], "expired");
    assert_eq!(replayed["direct"]["breaks"], 0);
}

#[test]
fn replay_accepts_bom_crlf_and_compression_and_reports_the_invalid_line() {
    let trace = to_json_lines((0..3).map(|step| build_chat_body(&build_rules(), step)));
    let get_direct_score = |name, bytes: &[u8]| run_replay(name, bytes, &["--json"]).json()["direct"].clone();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(trace.as_bytes()).unwrap();
    let expected = get_direct_score("t.jsonl", trace.as_bytes());
    assert_eq!(
        get_direct_score("t.jsonl", format!("\u{feff}{}", trace.replace('\n', "\r\n\r\n")).as_bytes()),
        expected
    );
    assert_eq!(get_direct_score("t.jsonl.GZ", &gzip.finish().unwrap()), expected);
    assert_eq!(get_direct_score("t.jsonl.zst", &zstd::encode_all(trace.as_bytes(), 1).unwrap()), expected);

    run_replay("t.jsonl", format!("{trace}{{\"messages\": ["), &[]).assert_failure("line 4");
    run_replay("t.jsonl", "", &[]).assert_failure("holds no answered");
}

#[test]
fn replay_takes_the_repair_flags_of_serve() {
    let build_system = |step: usize| format!("Request id: req-{step}x{step}\n{}", build_rules());
    let trace = to_json_lines((0..8).map(|step| build_chat_body(&build_system(step), step)));
    let get_reuse = |flags: &[&str]| {
        let report = run_replay("trace.jsonl", &trace, &[&["--json"], flags].concat()).json();
        report["faithful"]["reuse"].as_f64().unwrap()
    };
    assert!(get_reuse(&[]) < 0.05);
    assert!(get_reuse(&["--volatile", r"req-\w+"]) > 0.7);
}

#[test]
fn replay_does_not_price_a_request_that_the_proxy_would_refuse() {
    let mut body = build_chat_body(&build_rules(), 0);
    body["n"] = 2.into();
    let table = run_replay("trace.jsonl", to_json_lines([body.clone()]), &["--profile", "anthropic"]).assert_success();
    assert!(table.lines().any(|line| line.starts_with("faithful") && line.ends_with("n/a")), "{table}");
    let report = run_replay("trace.jsonl", to_json_lines([body]), &["--json", "--profile", "anthropic"]).json();
    assert_eq!((&report["refused"][0]["status"], &report["faithful"]["tokens"]), (&json!(400), &json!(0)));
}

#[test]
fn replay_simulates_compaction() {
    let trace = to_json_lines((0..60).map(|step| build_chat_body("Be brief.", step)));
    let flags = ["--json", "--mode", "faithful", "--compact-at", "1200", "--keep-recent", "2"];
    let report = run_replay("trace.jsonl", trace, &flags).json();
    assert!(
        report["explanation"]["requests"].as_array().unwrap().iter().any(|request| request["relation"] == "summary")
    );
}

#[test]
fn returning_to_the_system_prompt_of_an_earlier_session_is_no_saving() {
    let build_body = |system: &str, step: usize| {
        let mut body = build_chat_body(system, step);
        body["messages"][1]["content"] = json!(build_rules());
        body
    };
    // The second request has an unknown reply, so it starts another session with the same history.
    let trace = to_json_lines([
        build_body("You edit code.", 2),
        build_body("You answer questions.", 4),
        build_body("You edit code.", 5),
    ]);
    let report = run_replay("trace.jsonl", trace, &["--json"]).json();
    assert_eq!(report["faithful"]["cost"], report["direct"]["cost"]);
}
