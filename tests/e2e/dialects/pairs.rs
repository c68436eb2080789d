//! Tests of every pair of client dialect and upstream dialect.

use serde_json::{Value, json};

use super::*;
use crate::providers::{self, ScriptInput};
use crate::support::agent::{Agent, Dialect};

const UPSTREAMS: [(Dialect, &str, &str); 3] = [
    (Dialect::Chat, "deepseek", DEEPSEEK_MODEL),
    (Dialect::Messages, "anthropic", CLAUDE_MODEL),
    (Dialect::Responses, "openai", GPT_MODEL),
];

/// A script that makes two parallel tool calls with some text, then replies with both results.
fn reply_with_parallel_calls(input: &ScriptInput) -> providers::ModelReply {
    if !input.results.is_empty() {
        return providers::ModelReply::text(input.results.join(" "));
    }
    let calls = [r#"{"path":"año.txt"}"#, "{}"].map(|arguments| providers::ModelReply::call("read", arguments).calls);
    providers::ModelReply { calls: calls.concat(), ..providers::ModelReply::text("Two pages to read.") }
}

#[test]
fn all_nine_pairs_finish_a_tool_loop_with_reasoning() {
    for (upstream, provider, model) in UPSTREAMS {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mock = mock.with_script(reply_with_parallel_calls);
        for (client, stream) in Dialect::ALL.into_iter().flat_map(|client| [(client, false), (client, true)]) {
            let case = format!("{client:?} to {upstream:?}, stream {stream}");
            let (mut agent, before) = (Agent::new(client, model), mock.log().len());
            agent.fields["stream"] = json!(stream);
            // Signatures do not cross dialects, and many Chat clients drop reasoning too.
            agent.keeps_reasoning = client != Dialect::Chat;
            agent.run_tool_loop(&proxy, &format!("What do the pages say? ({case})"));
            agent.run_tool_loop(&proxy, "And the next two?");

            let log = &assert_all_accepted(&mock)[before..];
            assert_eq!(log.len(), 4, "{case}");
            assert!(log.iter().all(|record| record.path == upstream.path()), "{case}");
            for (earlier, later) in log.iter().zip(&log[1..]) {
                // Reasoning that the client drops from a text reply is restored only if the upstream requires it.
                let has_calls = !earlier.reply.as_ref().unwrap().calls.is_empty();
                // A Messages client that asks for no summary receives no reasoning from Responses.
                let is_echoed = agent.keeps_reasoning && (client, upstream) != (Dialect::Messages, Dialect::Responses);
                let is_expected = has_calls || is_echoed || provider == "deepseek";
                assert_eq!(
                    [later, &log[3]].map(|record| contains_reasoning_of(record, earlier)),
                    [is_expected; 2],
                    "{case}"
                );
                assert_extends(later, earlier);
            }
            let history = json!(agent.history).to_string();
            assert!(history.contains("año.txt") && history.contains(&log[3].reply.as_ref().unwrap().text), "{case}");
            let has_signature =
                log.iter().flat_map(|record| &record.signature).any(|signature| history.contains(signature));
            assert_eq!(has_signature, client == upstream && client != Dialect::Chat, "{case}");
        }
    }
}

#[test]
fn cache_reads_and_writes_are_reported_in_the_client_dialect() {
    let (mock, proxy) = start_proxy_with_mock("anthropic");
    for client in Dialect::ALL {
        let reply =
            Agent::new(client, CLAUDE_MODEL).run_tool_loop(&proxy, &format!("Count for {client:?}.")).remove(2).json();
        let providers::Usage { prompt, cached, written, .. } = mock.log().last().unwrap().usage;
        let (paths, total) = match client {
            Dialect::Chat => (
                ["prompt_tokens", "prompt_tokens_details/cached_tokens", "prompt_tokens_details/cache_write_tokens"],
                prompt,
            ),
            Dialect::Responses => (
                ["input_tokens", "input_tokens_details/cached_tokens", "input_tokens_details/cache_write_tokens"],
                prompt,
            ),
            Dialect::Messages => {
                (["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"], prompt - cached - written)
            }
        };
        let reported: Value = paths.iter().map(|path| reply.pointer(&format!("/usage/{path}")).cloned()).collect();
        assert_eq!(reported, json!([total, cached, written]), "{client:?}");
        assert!(cached > 1024 && written > 0);
    }
}

#[test]
fn truncated_stream_is_translated_without_a_terminal_event() {
    for (upstream, provider, model) in UPSTREAMS {
        let (mock, proxy) = start_proxy_with_mock(provider);
        for client in Dialect::ALL.into_iter().filter(|&client| client != upstream) {
            let mut agent = Agent::new(client, model);
            agent.fields["stream"] = json!(true);
            agent.add_user_message("Tell me a long story.");
            mock.set_next_reply(providers::ModelReply {
                truncate_after: Some(5),
                ..providers::ModelReply::text("Once upon a time.")
            });
            let mut stream = agent.build_request(&proxy).open();
            stream.read_until(r#""error""#);
            while stream.read_frame() == Ok(true) {}
            let terminal_markers = ["[DONE]", "message_stop", "response.completed", r#""finish_reason":""#];
            assert!(
                !terminal_markers.iter().any(|marker| stream.response.text().contains(marker)),
                "{:?}",
                stream.response
            );
        }
    }
}

#[test]
fn unsupported_feature_is_rejected_by_name_and_never_sent_upstream() {
    let cases = [
        (Dialect::Chat, "anthropic", CLAUDE_MODEL, json!({"n": 2}), "`n` of 2"),
        (Dialect::Chat, "anthropic", CLAUDE_MODEL, json!({"tool_choice": "required"}), "`tool_choice`"),
        (Dialect::Chat, "openai", GPT_MODEL, json!({"stop": "END"}), "`stop`"),
        (Dialect::Responses, "deepseek", DEEPSEEK_MODEL, json!({"tools": [{"type": "web_search"}]}), "`web_search`"),
        (Dialect::Messages, "deepseek", DEEPSEEK_MODEL, json!({"mcp_servers": [{"name": "wiki"}]}), "`mcp_servers`"),
    ];
    for (client, provider, model, fields, name) in cases {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent::new(client, model);
        agent.add_user_message("Can you?");
        let mut body = agent.build_body();
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let error = agent.build_request(&proxy).json(&body).send().assert_error(400, name).json();
        assert_eq!(error["type"] == "error", client == Dialect::Messages, "{error}");
        assert!(mock.log().is_empty());
    }
}

#[test]
fn reasoning_effort_is_translated_to_a_form_that_the_upstream_accepts() {
    let (off, none) = (json!({"thinking": {"type": "disabled"}}), json!({"reasoning_effort": "none"}));
    let cases = [
        (Dialect::Chat, "anthropic", CLAUDE_MODEL, &none, "/output_config/effort", Some("low")),
        (Dialect::Chat, "anthropic", "claude-opus-5", &none, "/thinking/type", Some("disabled")),
        (Dialect::Messages, "deepseek", DEEPSEEK_MODEL, &off, "/thinking/type", Some("disabled")),
        (
            Dialect::Responses,
            "deepseek",
            DEEPSEEK_MODEL,
            &json!({"tool_choice": "required"}),
            "/thinking/type",
            Some("disabled"),
        ),
        (
            Dialect::Responses,
            "mistral",
            "m",
            &json!({"reasoning": {"effort": "medium"}}),
            "/reasoning_effort",
            Some("high"),
        ),
        (Dialect::Messages, "mistral", "codestral-2508", &json!({}), "/reasoning_effort", None),
    ];
    for (client, provider, model, fields, path, expected) in cases {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent::new(client, model);
        agent.fields.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        agent.run_tool_loop(&proxy, "Quickly, now.");
        let sent = mock.log().last().unwrap().json();
        assert_eq!(sent.pointer(path).and_then(Value::as_str), expected, "{provider}, {model}");
    }
}

#[test]
fn a_free_form_tool_is_a_function_upstream_and_free_form_again_for_the_client() {
    for (_, provider, model) in &UPSTREAMS[..2] {
        let (mock, proxy) = start_proxy_with_mock(provider);
        let mut agent = Agent::new(Dialect::Responses, model);
        agent.tools = vec![json!({"type": "custom", "name": "patch", "description": "Edits a page."})];
        agent.add_user_message("Mend the title.");
        mock.set_next_reply(providers::ModelReply::call("patch", r#"{"input":"-Teh\n+The"}"#));
        agent.append_response(&agent.build_request(&proxy).send().assert_ok());
        let call = &agent.history[agent.history.len() - 2];
        assert_eq!((&call["type"], &call["input"]), (&json!("custom_tool_call"), &json!("-Teh\n+The")));

        agent.history.last_mut().unwrap()["type"] = json!("custom_tool_call_output");
        agent.build_request(&proxy).send().assert_ok();
        let log = assert_all_accepted(&mock);
        assert!(contains_reasoning_of(&log[1], &log[0]), "{provider}");
    }
}

#[test]
fn the_generic_profile_falls_back_to_chat_on_each_request() {
    for client in [Dialect::Messages, Dialect::Responses] {
        let mock = MockProvider::start("deepseek");
        let proxy = Proxy::with_upstream(&mock.url()).start();
        let mut agent = Agent::new(client, DEEPSEEK_MODEL);
        agent.run_tool_loop(&proxy, "What is on shelf 3?");
        agent.run_tool_loop(&proxy, "And on shelf 4?");
        let statuses: Vec<_> = mock.log().iter().map(|record| record.status).collect();
        assert_eq!(statuses, [404, 200, 404, 400, 200, 404, 200, 404, 200, 404, 200, 404, 200], "{client:?}");
    }
}
