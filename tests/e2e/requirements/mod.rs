//! Tests of requests and replies that a provider or a client would refuse unless refrain adapts them.

mod damaged_histories;
mod histories;
mod replies;
mod schemas;

use serde_json::{Value, json};

use crate::support::{CHAT_PATH, MESSAGES_PATH, MockUpstream, Proxy, RESPONSES_PATH, TestResponse};

const PATHS: [&str; 3] = [CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH];

/// Starts a mock upstream, and a proxy whose profile is the TOML `profile`.
fn start_proxy(profile: &str) -> (MockUpstream, Proxy) {
    let upstream = MockUpstream::start();
    let builder = Proxy::with_upstream(&upstream.url()).file("test.toml", profile);
    let profile_path = builder.path("test.toml").display().to_string();
    (upstream, builder.args(["--profile", &profile_path]).start())
}

fn send_request(proxy: &Proxy, path: &str, body: &Value) -> TestResponse {
    proxy.post(path).bearer_token("sk-test").header("anthropic-version", "2023-06-01").json(body).send()
}

/// Builds a first request for the endpoint `path`, with one function tool.
fn build_tool_request(path: &str, name: &str, schema: &Value) -> Value {
    let messages = json!([{"role": "user", "content": "Check the tide."}]);
    match path {
        CHAT_PATH => {
            let tool = json!({"type": "function", "function": {"name": name, "parameters": schema}});
            json!({"model": "test-model", "messages": messages, "tools": [tool]})
        }
        MESSAGES_PATH => {
            let tool = json!({"name": name, "input_schema": schema});
            json!({"model": "test-model", "max_tokens": 4096, "messages": messages, "tools": [tool]})
        }
        _ => {
            let tool = json!({"type": "function", "name": name, "parameters": schema});
            json!({"model": "test-model", "input": messages, "tools": [tool]})
        }
    }
}

fn build_chat_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
