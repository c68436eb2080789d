//! Tests of message ids, checkpoints, rewinds and forks, across compaction and restarts.

use std::process::Command;

use serde_json::json;

use super::{MODEL, SessionFixture, collect_field, continue_session, expect_single_line, run_sessions};
use crate::providers::MockProvider;
use crate::support::programs::skip_test;
use crate::support::{Proxy, run_command};

#[test]
fn compaction_preserves_the_exported_history_and_checkpoint_targets() {
    let mut fixture = SessionFixture::with_steps(4);
    let (early, late) = (fixture.reply_ids[0].clone(), fixture.reply_ids[3].clone());
    fixture.run_on_session("checkpoint", &["--at", &early[..8], "--label", "c0ffee"]).assert_success();
    let checkpoint = fixture.run_on_session("checkpoint", &["--json"]).json();
    assert_eq!((&checkpoint["message"], &checkpoint["position"]), (&json!(late), &json!(8)));
    let before = fixture.run_on_session("export", &[]).json();
    fixture.compact();

    let after = fixture.run_on_session("export", &[]).json();
    assert_eq!(after["messages"].as_array().unwrap()[..9], before["messages"].as_array().unwrap()[..]);
    assert!(after["compactions"][0]["summary"].as_str().unwrap().contains("all was well"));

    let checkpoints = fixture.run_on_session("checkpoint", &["--list", "--json"]).json();
    assert_eq!(collect_field(&checkpoints, "message"), [early.clone(), late]);
    assert_eq!((&checkpoints[0]["standing"], &checkpoints[0]["position"]), (&json!("summarised"), &json!(null)));
    let position = checkpoints[1]["position"].as_u64().unwrap() as usize;
    assert!(position < 8);
    let projected = fixture.run_on_session("project", &[]).json();
    assert_eq!(projected["messages"][position]["tool_calls"][0]["id"], fixture.messages[8]["tool_calls"][0]["id"]);
    assert!(fixture.run_on_session("show", &[]).assert_success().contains("summarised away"));

    assert_eq!(
        expect_single_line(fixture.run_on_session("rewind", &[checkpoints[0]["id"].as_str().unwrap()])),
        "c0ffee"
    );
    assert_eq!(collect_field(&fixture.run_on_session("export", &[]).json()["messages"], "id").last(), Some(&early));
    continue_session(&fixture.proxy, &fixture.session, &fixture.messages[3]).assert_ok();
    let sent = fixture.mock.log().pop().unwrap();
    assert!(
        sent.body.contains("glaze crack") && !sent.body.contains("all was well") && !sent.body.contains("firing 2")
    );
    assert_eq!(fixture.run_on_session("show", &["--json"]).json()["branches"][0]["last"]["id"], fixture.reply_ids[4]);
}

#[test]
fn message_ids_survive_edits_and_are_never_sent_upstream() {
    let mut fixture = SessionFixture::with_steps(2);
    let before = collect_field(&fixture.run_on_session("export", &[]).json()["messages"], "id");
    fixture.messages[0]["content"] = "You look after a pottery's kilns.\nToday is 2027-02-03.".into();
    fixture.messages[3]["content"] = "firing 1 [truncated]".into();
    fixture.send_step();

    let exported = fixture.run_on_session("export", &[]).json();
    assert_eq!(exported["messages"][3]["content"], "firing 1 [truncated]");
    let after = collect_field(&exported["messages"], "id");
    assert_eq!(after[..before.len()], before);
    let upstream_log = serde_json::to_string(&fixture.mock.log()).unwrap();
    assert!(after.iter().chain([&fixture.session]).all(|id| !upstream_log.contains(&id[..13])));
}

#[test]
fn fork_reuses_the_cached_prefix_has_separate_totals_and_survives_source_deletion() {
    let mut fixture = SessionFixture::with_steps(4);
    fixture.compact();
    fixture.send_step();
    let source = fixture.run_on_session("export", &[]).json();
    let fork = expect_single_line(fixture.run_on_session("fork", &["--at", &fixture.reply_ids[4]]));
    fixture.run_on_session("delete", &[]).assert_success();
    fixture.proxy.restart();

    let listed = run_sessions(&fixture.proxy, &["list", "--json"]).json();
    assert_eq!((collect_field(&listed, "id"), &listed[0]["tally"]["requests"]), (vec![fork.clone()], &json!(0)));
    let copy = run_sessions(&fixture.proxy, &["export", &fork]).json();
    assert_eq!(collect_field(&copy["messages"], "id"), collect_field(&source["messages"], "id")[..11]);
    run_sessions(&fixture.proxy, &["grep", "firing 5"]).assert_failure("nothing matches");

    continue_session(&fixture.proxy, &fork, &fixture.messages[11]).assert_ok();
    let log = fixture.mock.log();
    let [.., original, forked] = &log[..] else { panic!("expected at least two upstream requests") };
    assert_eq!(forked.json()["messages"], original.json()["messages"]);
    assert!(fixture.mock.error_responses().is_empty());
}

#[test]
fn cut_between_parallel_tool_results_is_rejected_with_the_call_id() {
    let fixture = SessionFixture::with_steps(0);
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "weigh", "arguments": "{}"}});
    let history = json!([
        {"role": "system", "content": "Be exact."},
        {"role": "user", "content": "Weigh both pots."},
        {"role": "assistant", "tool_calls": [call("left"), call("right")]},
        {"role": "tool", "tool_call_id": "left", "content": "410 g"},
        {"role": "tool", "tool_call_id": "right", "content": "395 g"},
    ]);
    fixture.proxy.launch.write_file("pots.json", &history.to_string());
    let run_subcommand = |args: &[&str]| run_sessions(&fixture.proxy, args);
    let session = expect_single_line(run_subcommand(&["import", "pots.json"]));
    let ids = collect_field(&run_subcommand(&["export", &session]).json()["messages"], "id");
    for (command, flag) in [("rewind", "--to"), ("fork", "--at"), ("checkpoint", "--at")] {
        let stderr = run_subcommand(&[command, &session, flag, &ids[3]]).assert_failure("the call \"right\"");
        assert!(stderr.contains(&ids[4]), "{stderr}");
        run_subcommand(&[command, &session, flag, &ids[0]]).assert_failure("system text");
        run_subcommand(&[command, &session, flag, &ids[2]]).assert_success();
    }
    let fork = expect_single_line(run_subcommand(&["fork", &session]));
    assert_eq!(collect_field(&run_subcommand(&["export", &fork]).json()["messages"], "id"), ids[..3]);
}

#[test]
fn the_openai_sdk_checkpoints_forks_and_continues_both_across_a_restart() {
    let Some(python) = std::env::var_os("REFRAIN_TEST_PYTHON") else {
        return skip_test("REFRAIN_TEST_PYTHON is not set");
    };
    let mock = MockProvider::start("deepseek");
    let mut proxy = Proxy::with_upstream(&mock.url()).args(["--profile", "deepseek"]).start();
    let script = |step: &str, proxy: &Proxy, state: &[&str]| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sdk/checkpoint_and_fork.py");
        run_command(
            Command::new(&python)
                .env("no_proxy", "*")
                .env("REFRAIN_ADMIN_TOKEN", proxy.read_admin_token())
                .args([script, step, &proxy.url, &proxy.admin_url])
                .args(state),
        )
        .json()
    };
    let state = script("begin", &proxy, &[]);
    proxy.restart();
    let answers = script("resume", &proxy, &[&state.to_string()]);

    assert!(mock.error_responses().is_empty(), "{:?}", mock.error_responses());
    for (session_key, expected, unexpected) in
        [("source", "shelf B holds 40", "the cellar"), ("fork", "shelf A is empty", "holds 12")]
    {
        let exported = run_sessions(&proxy, &["export", state[session_key].as_str().unwrap()]).json();
        assert_eq!(exported["model"], MODEL);
        assert_eq!(collect_field(&exported["messages"], "content").last().unwrap(), &answers[session_key]);
        assert_eq!(exported["checkpoints"][0]["label"], "before-counting");
        assert!(exported.to_string().contains(expected) && !exported.to_string().contains(unexpected), "{exported}");
    }
}
