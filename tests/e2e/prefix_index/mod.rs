//! Tests of what refrain learns across conversations: breakpoints, cache keys, estimates and misses.

mod breakpoints;
mod cache_keys;
mod persistence;

use serde_json::{Value, json};

use crate::dialects::configure_proxy_with_mock;
use crate::providers::{MockProvider, ModelReply, RequestRecord};
use crate::support::agent::{Agent, Dialect};
use crate::support::{Proxy, ProxyBuilder, TestResponse};

const CLAUDE_MODEL: &str = "claude-sonnet-4-6";

/// Generates `line_count` lines of about 60 bytes that occur under no other `topic`.
fn generate_text(topic: impl std::fmt::Display, line_count: usize) -> String {
    (0..line_count)
        .map(|index| format!("The ledger was checked against entry {index} of register {topic}.\n"))
        .collect()
}

/// Starts a mock of `provider` that gives a distinctive text reply to every request.
fn configure_provider(provider: &str) -> (MockProvider, ProxyBuilder) {
    let (mock, builder) = configure_proxy_with_mock(provider);
    let mut reply_count = 0;
    let mock = mock.with_script(move |_| {
        reply_count += 1;
        ModelReply::text(generate_text(format!("reply-{reply_count}"), 4))
    });
    (mock, builder)
}

fn start_provider(provider: &str) -> (MockProvider, Proxy) {
    let (mock, builder) = configure_provider(provider);
    (mock, builder.start())
}

/// Creates a client of `model` that has no tools.
fn create_client(dialect: Dialect, model: &str, system: &str) -> Agent {
    let fields: Value = json!({"model": model, "max_tokens": 1000});
    Agent { system: json!(system), tools: Vec::new(), fields, ..Agent::new(dialect, model) }
}

fn send_message(proxy: &Proxy, client: &mut Agent, text: &str) -> TestResponse {
    client.add_user_message(text);
    let response = client.build_request(proxy).send().assert_ok();
    client.append_response(&response);
    response
}

/// Sends a conversation of one request to Claude.
fn send_one_shot(proxy: &Proxy, system: &str, text: &str) -> TestResponse {
    send_message(proxy, &mut create_client(Dialect::Messages, CLAUDE_MODEL, system), text)
}

/// Returns the cost of `records` at Anthropic's prices, divided by their cost without breakpoints.
fn compute_cost_ratio(records: &[RequestRecord]) -> f64 {
    let usages = records.iter().map(|record| record.usage);
    let cost: f64 = (usages.clone())
        .map(|usage| usage.prompt as f64 - 0.9 * usage.cached as f64 + 0.25 * usage.written as f64)
        .sum();
    cost / usages.map(|usage| usage.prompt as f64).sum::<f64>()
}
