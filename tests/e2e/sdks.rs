//! Runs a streamed tool loop with reasoning in each official Python SDK, against an upstream of each dialect.
//!
//! Set `REFRAIN_TEST_PYTHON` to a Python interpreter that has `tests/sdk/requirements.txt` installed.

use std::process::Command;

use crate::dialects::{assert_all_accepted, contains_reasoning_of, start_proxy_with_mock};
use crate::providers::ModelReply;
use crate::support::programs::skip_test;
use crate::support::run_command;

fn assert_tool_loop_completes(client: &str) {
    let Some(python) = std::env::var_os("REFRAIN_TEST_PYTHON") else {
        return skip_test("REFRAIN_TEST_PYTHON is not set");
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sdk/tool_loop.py");
    let upstreams = [("deepseek", "deepseek-flash"), ("anthropic", "claude-opus-5-5"), ("openai", "gpt-6-sol")];
    for (provider, model) in upstreams {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mock = mock.with_script(|input| match input.results {
            [] => ModelReply::call("read", r#"{"path": "index"}"#),
            [_] => ModelReply::call("read", r#"{"path": "shelf 3"}"#),
            results => ModelReply::text(results.join(" ")),
        });
        let stdout =
            run_command(Command::new(&python).env_clear().args([script, client, &proxy.url, model])).assert_success();

        let log = assert_all_accepted(&mock);
        assert!(stdout.ends_with("answer: Text of index. Text of shelf 3.\n"), "{provider}: {stdout}");
        // OpenAI shows reasoning only as a summary, which the Chat client does not request.
        let is_reasoning_visible = client != "chat" || provider != "openai";
        let reasoning = log[0].reply.as_ref().unwrap().reasoning.as_ref().unwrap();
        assert_eq!(stdout.contains(reasoning), is_reasoning_visible, "{provider}: {stdout}");
        assert!(log.len() == 3 && log[..2].iter().all(|earlier| contains_reasoning_of(&log[2], earlier)), "{provider}");
    }
}

#[test]
fn openai_sdk_completes_a_tool_loop_over_chat() {
    assert_tool_loop_completes("chat");
}

#[test]
fn openai_sdk_completes_a_tool_loop_over_responses() {
    assert_tool_loop_completes("responses");
}

#[test]
fn anthropic_sdk_completes_a_tool_loop() {
    assert_tool_loop_completes("messages");
}
