//! Tests of clients that manage caching themselves: their requests are forwarded unchanged, except for known
//! faults.

use serde_json::{Value, json};

use super::*;
use crate::providers;
use crate::support::agent::{Agent, Dialect, build_system_prompt};

fn build_breakpoint_block(text: &str) -> Value {
    json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}})
}

#[test]
fn cache_aware_client_request_is_forwarded_byte_for_byte() {
    let mut messages = Agent::new(Dialect::Messages, CLAUDE_MODEL);
    messages.system = json!([build_breakpoint_block(&build_system_prompt())]);
    messages.fields["context_management"] = json!({"edits": []});
    let mut responses = Agent::new(Dialect::Responses, GPT_MODEL);
    responses.fields["prompt_cache_key"] = json!("the-clients-own");
    responses.fields["client_metadata"] = json!({"window": "1"});

    for (provider, mut agent) in [("anthropic", messages), ("openai", responses)] {
        let (mock, proxy) = start_proxy_with_mock(provider);
        agent.add_user_message("What is on shelf 3?");
        for _ in 0..3 {
            let reply = agent.build_request(&proxy).header("anthropic-beta", "some-beta-2026").send().assert_ok();
            let record = assert_all_accepted(&mock).pop().unwrap();
            assert_eq!(record.body, agent.build_body().to_string());
            assert_eq!(record.headers["anthropic-beta"], "some-beta-2026");
            assert!(reply.text().contains(&record.signature.unwrap()));
            agent.append_response(&reply);
        }
    }
}

#[test]
fn billing_nonce_does_not_break_the_cached_prefix() {
    for (provider, model) in [("deepseek", DEEPSEEK_MODEL), ("anthropic", CLAUDE_MODEL)] {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent::new(Dialect::Messages, model);
        agent.add_user_message("What is on shelf 3?");
        for nonce in ["0a1b2", "9f8e7", "c4d5e"] {
            let line = format!("x-anthropic-billing-header: cc_version=2.1.9.4c1; cc_entrypoint=cli; cch={nonce};");
            agent.system = json!([{"type": "text", "text": line}, build_breakpoint_block(&build_system_prompt())]);
            agent.append_response(&agent.build_request(&proxy).send().assert_ok());
        }
        let log = assert_all_accepted(&mock);
        assert!(log[2].body.contains("cch=0a1b2") && log[2].body.matches("cch=").count() == 1, "{provider}");
        assert!(log[2].usage.cached > 1024 && contains_reasoning_of(&log[2], &log[0]), "{provider}");
    }
}

#[test]
fn single_block_content_resent_as_a_string_keeps_its_first_serialization() {
    let (mock, proxy) = start_proxy_with_mock("anthropic");
    let mut agent = Agent::new(Dialect::Messages, CLAUDE_MODEL);
    agent.history.push(json!({"role": "user", "content": [build_breakpoint_block("What is on shelf 3?")]}));
    mock.set_next_reply(providers::ModelReply::text(
        "Maps of the northern coast, in eleven folders, and the diaries of the surveyor who drew them.",
    ));
    agent.append_response(&agent.build_request(&proxy).send().assert_ok());

    agent.history[0]["content"] = json!("What is on shelf 3?");
    agent.history.push(json!({"role": "user", "content": [build_breakpoint_block("And on shelf 4?")]}));
    let reply = agent.build_request(&proxy).send().assert_ok();
    assert_eq!(reply.header("x-refrain-break"), None);

    let log = assert_all_accepted(&mock);
    let sent = log[1].json()["messages"].take();
    assert_eq!(sent[0]["content"], json!([{"type": "text", "text": "What is on shelf 3?"}]));
    assert_eq!(sent[2], agent.history[2]);
    assert_extends(&log[1], &log[0]);
}

#[test]
fn economy_keeps_the_tools_of_a_summary_request_and_forbids_them() {
    for (provider, model) in [("openai", GPT_MODEL), ("deepseek", DEEPSEEK_MODEL)] {
        for mode in ["faithful", "economy"] {
            let (mock, launch) = configure_proxy_with_mock(provider);
            let proxy = launch.args(["--mode", mode]).start();
            let mut agent = Agent::new(Dialect::Responses, model);
            agent.fields["tool_choice"] = json!("auto");
            agent.run_tool_loop(&proxy, "What is on shelf 3?");
            agent.tools.clear();
            mock.set_next_reply(providers::ModelReply::text("We read shelf 3."));
            agent.run_tool_loop(&proxy, "Sum up the work so far, for whoever takes over.");

            let log = assert_all_accepted(&mock);
            let summary = log[3].json();
            if mode == "economy" {
                assert_eq!((&summary["tools"], &summary["tool_choice"]), (&log[2].json()["tools"], &json!("none")));
                assert_extends(&log[3], &log[2]);
            } else {
                assert_eq!(summary.get("tools"), None, "{provider}");
            }
        }
    }
}
