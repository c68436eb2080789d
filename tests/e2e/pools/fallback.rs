//! Fallback routes.

use std::process::Command;

use serde_json::json;

use super::{count_posts, create_agent, send_step, stop_endpoint};
use crate::dialects::assert_all_accepted;
use crate::providers::{MockProvider, ModelReply};
use crate::support::agent::{Agent, Dialect};
use crate::support::programs::skip_test;
use crate::support::{CHAT_PATH, MockResponse, MockUpstream, Proxy, ProxyBuilder, build_request, run_command};

const FALLBACK_MODEL: &str = "claude-opus-5-5";
const OPERATOR_KEY: &str = "sk-operator-key";

/// Configures a route at `/v1` for `primary_url`, whose fallback has the further keys `fallback_keys`.
fn configure_fallback(primary_url: &str, fallback_url: &str, fallback_keys: &str) -> ProxyBuilder {
    let config = format!(
        "builtin_routes = false
         [[route]]
         name = 'primary'
         url = '{primary_url}'
         models = '*'
         fallback = {{ route = 'spare', model = '{FALLBACK_MODEL}' }}
         [[route]]
         name = 'spare'
         url = '{fallback_url}'
         {fallback_keys}"
    );
    Proxy::launch().config(&config).env("SPARE_KEY", OPERATOR_KEY)
}

fn configure_messages_fallback(primary: &MockUpstream, fallback: &MockProvider) -> ProxyBuilder {
    configure_fallback(&primary.url(), &fallback.url(), "profile = 'anthropic'\nkey_env = 'SPARE_KEY'")
}

#[test]
fn openai_sdk_finishes_a_tool_loop_that_falls_back_from_chat_to_messages() {
    let Some(python) = std::env::var_os("REFRAIN_TEST_PYTHON") else {
        return skip_test("REFRAIN_TEST_PYTHON is not set");
    };
    let function = json!({"name": "read", "arguments": r#"{"path": "index"}"#});
    let call = json!({"index": 0, "id": "functions.read:0", "type": "function", "function": function});
    let delta = json!({"role": "assistant", "reasoning_content": "Read the index first.", "tool_calls": [call]});
    let choice = json!({"index": 0, "delta": delta, "finish_reason": "tool_calls"});
    let chunk = json!({"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]});
    let primary = MockUpstream::start();
    primary.enqueue(MockResponse::events([chunk.to_string(), "[DONE]".into()]));
    primary.set_default_handler(|_| MockResponse::error(503, "Overloaded."));
    let fallback = MockProvider::start("anthropic").with_script(|input| match input.results {
        [_] => ModelReply::call("read", r#"{"path": "shelf 3"}"#),
        results => ModelReply::text(results.join(" ")),
    });
    let proxy = configure_messages_fallback(&primary, &fallback).start();

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sdk/tool_loop.py");
    let stdout = run_command(Command::new(python).env_clear().args([script, "chat", &proxy.url, "m"])).assert_success();
    assert!(stdout.ends_with("answer: Text of index. Text of shelf 3.\n"), "{stdout}");
    let log = assert_all_accepted(&fallback);
    assert_eq!(log.len(), 2);
    assert!(
        log.iter()
            .all(|record| record.json()["model"] == FALLBACK_MODEL && record.headers["x-api-key"] == OPERATOR_KEY)
    );
    assert!(log[1].body.contains(log[0].signature.as_ref().unwrap()));
}

#[test]
fn conversation_returns_to_its_own_route_without_the_fallback_s_signatures() {
    let (primary, fallback) = (MockUpstream::start(), MockProvider::start("anthropic"));
    let launch = configure_messages_fallback(&primary, &fallback).file("chat.toml", "dialects = ['chat']");
    let proxy = launch.args(["--profile", "chat.toml"]).start();
    let mut agent = Agent::new(Dialect::Messages, "test-model");
    agent.tools.clear();
    send_step(&proxy, &mut agent);
    primary.enqueue(MockResponse::error(503, "Overloaded."));
    for _ in 0..2 {
        assert_eq!(send_step(&proxy, &mut agent).header("x-refrain-break"), Some("endpoint-changed"));
    }
    let [record] = &assert_all_accepted(&fallback)[..] else { panic!("expected one request at the fallback") };
    let returned = primary.last_request();
    assert_eq!((count_posts(&primary), &returned.json()["model"]), (3, &json!("test-model")));
    assert!(!returned.text().contains(record.signature.as_ref().unwrap()));
}

#[test]
fn fallback_without_a_key_gets_none_of_the_client_s_credentials() {
    let fallback = MockUpstream::start();
    let launch = configure_fallback(&stop_endpoint(MockUpstream::start()), &fallback.url(), "");
    let proxy = launch.args(["--mode", "observe"]).start();
    let request = proxy.post(&format!("{CHAT_PATH}?key=secret-1&token=secret-2")).bearer_token("secret-3");
    let request = request.header("x-api-key", "secret-4").header("x-gateway-auth", "secret-5");
    request.json(&build_request("Hello?")).send().assert_ok();
    let received = fallback.last_request();
    assert!(!format!("{} {:?}", received.target, received.headers).contains("secret"), "{received:?}");
    assert_eq!((received.header("authorization"), received.header("x-api-key")), (None, None));
    assert_eq!(received.json()["model"], FALLBACK_MODEL);
}

#[test]
fn client_gets_its_own_route_s_error_if_the_fallback_cannot_help() {
    let (primary, fallback) = (MockUpstream::start(), MockUpstream::start());
    primary.set_default_handler(|_| MockResponse::error(529, "Overloaded."));
    fallback.set_default_handler(|_| MockResponse::error(401, "The operator's key has expired."));
    let proxy = configure_fallback(&primary.url(), &fallback.url(), "profile = 'anthropic'").start();
    proxy.send_chat(&build_request("Hello?")).assert_error(529, "Overloaded.");
    proxy.wait_for_output("it returned status 401");

    let mut agent = create_agent();
    agent.fields["n"] = 2.into();
    agent.add_user_message("Give two answers.");
    agent.build_request(&proxy).send().assert_error(529, "Overloaded.");
    assert_eq!(count_posts(&fallback), 1);

    fallback.set_default_handler(|_| MockResponse::error(400, "Your credit balance is too low."));
    proxy.send_chat(&build_request("Hello?")).assert_error(529, "Overloaded.");
    proxy.wait_for_output("it returned status 400");
}

#[test]
fn fallback_without_the_client_s_dialect_gets_a_translation_and_no_account_headers() {
    let fallback = MockUpstream::start();
    fallback.enqueue(MockResponse::error(404, "Not Found"));
    let proxy = configure_fallback(&stop_endpoint(MockUpstream::start()), &fallback.url(), "").start();
    let body = json!({"model": "m", "max_tokens": 50, "messages": [{"role": "user", "content": "Hello?"}]});
    let request = proxy.post("/v1/messages").header("anthropic-version", "2023-06-01");
    request.header("anthropic-workspace-id", "workspace-1").json(&body).send().assert_ok();
    let [first, second] = &fallback.requests()[..] else { panic!("expected two requests at the fallback") };
    assert_eq!((first.target.as_str(), second.target.as_str()), ("/v1/messages", CHAT_PATH));
    assert_eq!((first.header("anthropic-version"), first.header("anthropic-workspace-id")), (Some("2023-06-01"), None));
}

#[test]
fn caller_without_a_token_cannot_spend_the_fallback_s_key() {
    let (primary, fallback) = (MockUpstream::start(), MockUpstream::start());
    primary.set_default_handler(|_| MockResponse::error(503, "Overloaded."));
    let keys = "key_env = 'SPARE_KEY'\n[[user]]\nname = 'one'\ntoken_env = 'USER_TOKEN'";
    let launch = configure_fallback(&primary.url(), &fallback.url(), keys).env("USER_TOKEN", "a-long-user-token");
    let proxy = launch.args(["--require-token", "false"]).start();
    proxy.send_chat(&build_request("Hello?")).assert_error(503, "Overloaded.");
    proxy.post(CHAT_PATH).bearer_token("a-long-user-token").json(&build_request("Hello?")).send().assert_ok();
    assert_eq!(count_posts(&fallback), 1);
}
