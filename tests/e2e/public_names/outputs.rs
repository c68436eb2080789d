//! The text that programs and models read: JSON keys and values, metrics, error codes, summary prompts and updates.

use refrain::pipeline::ProxyError;
use refrain::text::{VolatilePatterns, compare_texts, format_prompt_update};
use refrain::upstream::UpstreamError;
use refrain::{explain, session, telemetry, transcript};
use regex::Regex;
use serde::Serialize;
use serde_json::{Value, json};
use strum::{IntoEnumIterator, VariantNames};

use super::assert_names;
use crate::providers::{self, MockProvider};
use crate::support::agent::{Agent, Dialect, build_system_prompt};
use crate::support::{Proxy, refrain_command, run_command};

/// Labels whose values come from the user's settings and traffic, or from the build.
const UNPINNED_LABELS: [&str; 7] = ["endpoint", "route", "profile", "model", "le", "version", "hint"];

/// Adds the path of every key in `value`, such as `{path}.messages[].id`.
fn collect_key_paths(path: &str, value: &Value, paths: &mut Vec<String>) {
    for element in value.as_array().into_iter().flatten() {
        collect_key_paths(&format!("{path}[]"), element, paths);
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        let key_path = format!("{path}.{key}");
        collect_key_paths(&key_path, member, paths);
        paths.push(key_path);
    }
}

/// Records one session with tool calls, a repair, a cache break, a branch, a checkpoint and a compaction.
fn record_session() -> (MockProvider, Proxy) {
    let mock = MockProvider::start("deepseek").with_script(|request: &providers::ScriptInput| {
        let messages = request.body["messages"].as_array().unwrap();
        if messages.last().unwrap()["content"].to_string().contains("Read the index.") {
            return providers::ModelReply::call("read", r#"{"path":"index"}"#);
        }
        providers::ModelReply::text(format!("This reply follows {} messages, and is long enough.", messages.len()))
    });
    let proxy = Proxy::with_upstream(&mock.url()).args(["--profile", "deepseek", "--log-format", "json"]).start();
    let mut agent = Agent::new(Dialect::Chat, "deepseek-v4-flash");
    let mut minute = 0;
    let mut send_question = |agent: &mut Agent, question: &str| {
        minute += 1;
        agent.system = json!(format!("Current time: 2031-03-04T10:{minute:02}:00Z\n{}", build_system_prompt()));
        agent.run_tool_loop(&proxy, &format!("{question} {}", "Be exact. ".repeat(100)));
    };
    send_question(&mut agent, "Read the index.");
    send_question(&mut agent.clone(), "Answer on another branch.");
    send_question(&mut agent, "Count the shelves.");
    agent.history[2]["content"] = json!("An edited tool result.");
    send_question(&mut agent, "Count the titles.");
    proxy.run(["sessions", "checkpoint", "last", "--label", "counted"]).assert_success();
    proxy.run(["sessions", "compact", "last", "--keep-recent", "2"]).assert_success();
    send_question(&mut agent, "Count the authors.");
    (mock, proxy)
}

/// The API serializes the same types as the `sessions` commands.
#[test]
fn json_keys_of_commands() {
    let (_mock, proxy) = record_session();
    proxy.launch.write_file("trace.jsonl", &proxy.run(["sessions", "export", "last", "--trace"]).assert_success());
    proxy.launch.write_file("export.json", &proxy.run(["sessions", "export", "last"]).assert_success());
    proxy.launch.write_file("valid.toml", "extends = 'openai'");
    let mut paths = Vec::new();
    for command in [
        "sessions list",
        "sessions show last",
        "sessions explain last",
        "sessions grep -C1 Shelf|shelves",
        "sessions export last",
        "sessions compact last",
        "sessions checkpoint last",
        "sessions rewind last counted",
        "sessions fork last",
        "sessions import export.json",
        "sessions delete last",
        "stats --by model",
        "replay trace.jsonl",
        "profiles list",
        "profiles check valid.toml",
    ] {
        let output = proxy.run(command.split(' ').chain(["--json"])).json();
        collect_key_paths(&format!("{command}: "), &output, &mut paths);
    }
    assert_names("command_json_keys", paths);
}

#[test]
fn json_keys_of_the_demo() {
    let mut paths = Vec::new();
    collect_key_paths("", &run_command(refrain_command().args(["demo", "--json"])).json(), &mut paths);
    assert_names("demo_json_keys", paths);
}

#[test]
fn metrics_log_keys_and_summary_prompt() {
    let (mock, mut proxy) = record_session();
    // Gives `refrain_failures_total` a sample.
    proxy.send_chat("not JSON");
    let metrics = proxy.get_admin("/metrics").send().assert_ok().text();
    let label_pattern = Regex::new(r#"(\w+)="([^"]*)""#).unwrap();
    let mut metric_names = Vec::new();
    for sample in metrics.lines().filter(|line| !line.starts_with('#')) {
        let name = sample.split(['{', ' ']).next().unwrap();
        metric_names.push(name.to_owned());
        for label in label_pattern.captures_iter(sample) {
            let pinned_text = if UNPINNED_LABELS.contains(&&label[1]) { &label[1] } else { &label[0] };
            metric_names.push(format!("{name} {pinned_text}"));
        }
    }
    // Only Linux reports this metric.
    metric_names.push("refrain_resident_memory_bytes".into());
    assert_names("metrics", metric_names);

    proxy.stop();
    let mut log_keys = Vec::new();
    for line in proxy.output().lines() {
        collect_key_paths("", &serde_json::from_str(line).unwrap(), &mut log_keys);
    }
    assert_names("log_keys", log_keys);

    // The last two upstream requests are the summary request and the first request that uses the summary.
    let requests = mock.log();
    let [.., summary_request, compacted_request] = &requests[..] else { panic!("too few upstream requests") };
    let last_content = summary_request.json()["messages"].as_array().unwrap().last().unwrap()["content"].clone();
    // A prompt update with the clock precedes the instruction.
    let instruction = json!(last_content.as_str().unwrap().rsplit("\n\n").next());
    let summary_message = &compacted_request.json()["messages"][1]["content"];
    assert_names("summary_prompt", [format!("instruction: {instruction}"), format!("summary: {summary_message}")]);
}

/// Returns `{field} = {value}` for the JSON of each of `values`.
fn format_values(field: &str, values: impl IntoIterator<Item = impl Serialize>) -> Vec<String> {
    values.into_iter().map(|value| format!("{field} = {}", json!(value))).collect()
}

#[test]
fn enum_values_and_error_codes() {
    use explain::{CacheOutcome, ChangeEffect, DiffLineKind};
    use session::{CheckpointStatus, MessageField};
    use transcript::{Cause, FinishStatus, Mode, Repair, Role, TurnKind};

    let outcomes = [
        CacheOutcome::Clean,
        CacheOutcome::Repaired,
        CacheOutcome::Break,
        CacheOutcome::Expired,
        CacheOutcome::ProviderMiss,
    ];
    let effects = [
        ChangeEffect::Harmless,
        ChangeEffect::Repaired,
        ChangeEffect::Repairable,
        ChangeEffect::Broke,
        ChangeEffect::Cold,
    ];
    let relations = [
        TurnKind::Opening,
        TurnKind::Subagent,
        TurnKind::Continuation,
        TurnKind::Repeat,
        TurnKind::Branch,
        TurnKind::Aside,
        TurnKind::Summary,
        TurnKind::Import,
        TurnKind::Ping,
    ];
    let finish_statuses = [FinishStatus::Finished, FinishStatus::Limited, FinishStatus::Partial];
    let values = [
        format_values("cause", Cause::iter()),
        format_values("x-refrain-break", Cause::iter_changes().map(|cause| cause.to_string())),
        format_values("repair", Repair::iter()),
        format_values("log.repairs", Repair::iter().map(|repair| repair.to_string())),
        format_values("relation", relations),
        format_values("log.relation", relations.map(|relation| relation.to_string())),
        format_values("ending", finish_statuses),
        format_values("log.ending", finish_statuses.map(|status| status.to_string())),
        format_values("mode", Mode::VARIANTS),
        format_values("role", [Role::System, Role::User, Role::Assistant, Role::Tool, Role::Other]),
        format_values("outcome", outcomes),
        format_values("effect", effects),
        format_values("sign", [DiffLineKind::Removed, DiffLineKind::Added, DiffLineKind::Remark]),
        format_values("field", [MessageField::Text, MessageField::Reasoning, MessageField::Call, MessageField::Result]),
        format_values(
            "standing",
            [CheckpointStatus::Projected, CheckpointStatus::Summarised, CheckpointStatus::OtherBranch],
        ),
        format_values("refrain_retries_total.reason", telemetry::RetryReason::iter().map(<&str>::from)),
        format_values("error.code", ProxyError::VARIANTS.iter().filter(|code| **code != "upstream")),
        format_values("error.code", UpstreamError::VARIANTS.iter().filter(|code| **code != "bad_request")),
    ];
    assert_names("enum_values", values.concat());
}

#[test]
fn prompt_update_wording() {
    let volatile_patterns = VolatilePatterns::new(&[], &[]).unwrap();
    let cases = [
        ("clock", "Current time: 2031-03-04T10:00:00Z", "Current time: 2031-03-04T10:05:00Z"),
        ("addition", "Be brief.\n", "Be brief.\nUse metric units.\n"),
        ("removal", "Be brief.\nUse metric units.\n", "Be brief.\n"),
        ("replacement", "Use metric units.\n", "Use imperial units.\n"),
        ("replacement in a block", "<rules>\nUse metric units.\n</rules>", "<rules>\nUse imperial units.\n</rules>"),
    ];
    let updates = cases.map(|(case_name, old_text, new_text)| {
        let differences = compare_texts(old_text, new_text, &volatile_patterns);
        format!("{case_name}: {}", json!(format_prompt_update(&differences).unwrap()))
    });
    assert_names("prompt_updates", updates);
}
