//! Tests that signed reasoning is sent back only to its issuer, and only under the prefix to which it is bound.

use serde_json::json;

use super::*;
use crate::support::agent::{Agent, Dialect, build_system_prompt};

/// Starts one proxy with a route for each provider. Each route adds the operator's key and serves one model.
fn start_proxy_with_routes<const N: usize>(providers: [(&str, &str); N]) -> ([MockProvider; N], Proxy) {
    let mocks = providers.map(|(name, _)| MockProvider::start(name));
    let (mut launch, mut config) = (Proxy::launch(), String::new());
    for ((name, model), mock) in providers.iter().zip(&mocks) {
        let (url, variable) = (mock.url(), format!("KEY_OF_{}", name.to_uppercase()));
        config += &format!("[[route]]\nname = '{name}'\nurl = '{url}'\nkey_env = '{variable}'\nmodels = '{model}'\n");
        launch = launch.env(&variable, &format!("operator-{name}"));
    }
    (mocks, launch.config(&config).start())
}

fn create_agent_without_reasoning(model: &str) -> Agent {
    Agent { keeps_reasoning: false, ..Agent::new(Dialect::Chat, model) }
}

#[test]
fn session_switches_between_three_providers_and_reuses_the_first_prefix() {
    let providers = [("deepseek", DEEPSEEK_MODEL), ("anthropic", CLAUDE_MODEL), ("groq", "openai/gpt-oss-120b")];
    for keeps_reasoning in [false, true] {
        let (mocks, proxy) = start_proxy_with_routes(providers);
        let (mut agent, mut sessions) = (Agent { keeps_reasoning, ..create_agent_without_reasoning("") }, Vec::new());
        for (provider, model) in providers.iter().chain(&providers[..1]) {
            agent.fields["model"] = json!(model);
            let replies = agent.run_tool_loop(&proxy, &format!("What does {provider} make of it?"));
            sessions.extend(replies.iter().map(|reply| reply.header("x-refrain-session").unwrap().to_owned()));
        }
        assert!(sessions.len() == 12 && sessions.iter().all(|id| *id == sessions[0]), "{sessions:?}");

        for ((provider, _), mock) in providers.iter().zip(&mocks) {
            for record in assert_all_accepted(mock) {
                let keys: Vec<_> =
                    ["authorization", "x-api-key"].iter().flat_map(|name| record.headers.get(*name)).collect();
                assert!(matches!(keys[..], [key] if key.ends_with(&format!("operator-{provider}"))), "{keys:?}");
            }
        }
        let log = mocks[0].log();
        let [left, last] = [2, 5].map(|index| log[index].json()["messages"].as_array().unwrap().clone());
        assert!(last.starts_with(&left));
        assert_extends(&log[3], &log[2]);
    }
}

#[test]
fn each_signature_is_sent_back_only_to_its_issuer() {
    let providers =
        [("anthropic", CLAUDE_MODEL), ("openai", GPT_MODEL), ("gemini", "gemini-3.5-flash"), ("openrouter", "x/y")];
    for (keeps_reasoning, stream) in [(false, false), (false, true), (true, false)] {
        let (mocks, proxy) = start_proxy_with_routes(providers);
        let mut agent = Agent { keeps_reasoning, ..create_agent_without_reasoning("") };
        agent.fields["stream"] = json!(stream);
        for (_, model) in providers.iter().chain(&providers) {
            agent.fields["model"] = json!(model);
            agent.run_tool_loop(&proxy, "Go on with the next shelf.");
        }
        let logs = mocks.each_ref().map(assert_all_accepted);
        for (issuer, issued) in logs.iter().enumerate() {
            for record in issued[..5].iter().filter(|record| !record.reply.as_ref().unwrap().calls.is_empty()) {
                let signature = record.signature.as_ref().unwrap();
                let has_signature = logs.each_ref().map(|log| log.last().unwrap().body.contains(signature));
                let case = (providers[issuer].0, keeps_reasoning, stream);
                assert_eq!(has_signature, std::array::from_fn(|index| index == issuer), "{case:?}");
            }
        }
    }
}

#[test]
fn bound_thinking_survives_clock_changes_and_a_restart() {
    for client in Dialect::ALL {
        let (mock, mut proxy) = start_proxy_with_mock("anthropic");
        let mut agent = Agent::new(client, CLAUDE_MODEL);
        for minute in 10..13 {
            agent.system = json!(format!("Current time: 2026-03-02 09:{minute}\n{}", build_system_prompt()));
            agent.run_tool_loop(&proxy, "Anything new?");
            proxy.restart();
        }
        let log = assert_all_accepted(&mock);
        let (last, earlier) = log.split_last().unwrap();
        assert!(
            last.body.contains("09:12") && earlier.iter().all(|step| contains_reasoning_of(last, step)),
            "{client:?}"
        );
        log.iter().zip(&log[1..]).for_each(|(earlier, later)| assert_extends(later, earlier));
    }
}

#[test]
fn edit_permanently_invalidates_the_thinking_after_it() {
    for client in Dialect::ALL {
        let (mock, proxy) = start_proxy_with_mock("anthropic");
        let mut agent = Agent::new(client, CLAUDE_MODEL);
        agent.run_tool_loop(&proxy, "What is on shelf 3?");
        let second = agent.history.len();
        agent.run_tool_loop(&proxy, "The code is 4711. And on shelf 4?");
        agent.history[second]["content"] = json!("And on shelf 4?");
        agent.run_tool_loop(&proxy, "And on shelf 5?");
        agent.run_tool_loop(&proxy, "And on shelf 6?");

        let log = assert_all_accepted(&mock);
        assert!(log[6..].iter().all(|record| !record.body.contains("4711.")), "{client:?}");
        let returned: Vec<_> = log[..9].iter().map(|earlier| contains_reasoning_of(&log[11], earlier)).collect();
        assert_eq!(returned[3..], [false, false, false, true, true, true], "{client:?}");
    }
}

#[test]
fn returning_to_an_earlier_system_prompt_restores_its_thinking_and_cache() {
    for client in Dialect::ALL {
        let (mock, proxy) = start_proxy_with_mock("anthropic");
        let mut agent = Agent::new(client, CLAUDE_MODEL);
        for mode in ["You may move books.", "Touch nothing."].repeat(2) {
            agent.system = json!(format!("{mode}\n{}", build_system_prompt()));
            agent.run_tool_loop(&proxy, "Carry on.");
        }
        let log = assert_all_accepted(&mock);
        assert!(!log[3].body.contains("may move") && !contains_reasoning_of(&log[3], &log[0]));
        assert!(contains_reasoning_of(&log[6], &log[0]) && !contains_reasoning_of(&log[6], &log[3]), "{client:?}");
        assert_extends(&log[6], &log[2]);
        assert_extends(&log[9], &log[5]);
    }
}

#[test]
fn added_tool_preserves_the_prefix_if_the_provider_supports_late_tools() {
    let cases = [
        ("anthropic", CLAUDE_MODEL, "tool_addition"),
        ("openai", GPT_MODEL, "additional_tools"),
        ("kimi", "kimi-k3", "system"),
    ];
    for (provider, model, mechanism) in cases {
        let (mock, proxy) = start_proxy_with_mock(provider);
        // Kimi takes late tools only in Chat, and its Responses clients are not translated.
        for client in Dialect::ALL.into_iter().filter(|&client| (provider, client) != ("kimi", Dialect::Responses)) {
            let (mut agent, before) = (Agent::new(client, model), mock.log().len());
            agent.run_tool_loop(&proxy, &format!("What is on shelf 3, {client:?}?"));
            agent.tools.push(client.build_tool("shelve"));
            agent.run_tool_loop(&proxy, "Put it back.");

            let log = &assert_all_accepted(&mock)[before..];
            assert_eq!(log[5].json()["tools"], log[0].json()["tools"], "{provider}, {client:?}");
            assert!(
                log[5].body.contains(mechanism)
                    && log[5].body.contains("shelve")
                    && contains_reasoning_of(&log[5], &log[0])
            );
            assert_extends(&log[3], &log[2]);
        }
    }
}
