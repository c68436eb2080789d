//! A Messages provider whose cache entries expire after a few seconds, and a client for it. The provider counts tokens
//! and keeps its bill independently of refrain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::support::{
    MESSAGES_PATH, MockResponse, MockUpstream, Proxy, ProxyBuilder, ReceivedRequest, RequestBuilder, wait_until,
};

/// refrain pings after two thirds of this.
pub const TTL: Duration = Duration::from_secs(3);
/// This differs from the ratio that refrain assumes.
const BYTES_PER_TOKEN: f64 = 3.5;
const READ_PRICE: f64 = 0.1;
const WRITE_PRICE: f64 = 1.25;

pub struct ExpiringProvider {
    pub upstream: MockUpstream,
    state: Arc<Mutex<ProviderState>>,
}

#[derive(Default)]
struct ProviderState {
    entries: Vec<CacheEntry>,
    /// The API key and the cost of each request, in uncached input tokens.
    charges: Vec<(String, f64)>,
}

struct CacheEntry {
    key: String,
    prompt: String,
    last_used_at: Instant,
}

impl ExpiringProvider {
    /// Pings with the key `status-N` get the status N, and pings with the key `evicted` find an empty cache.
    pub fn start() -> Self {
        let (upstream, state) = (MockUpstream::start(), Arc::<Mutex<ProviderState>>::default());
        let shared_state = state.clone();
        upstream.set_default_handler(move |request| shared_state.lock().handle_request(request));
        Self { upstream, state }
    }

    pub fn build_proxy(&self) -> ProxyBuilder {
        let profile = format!("extends = 'anthropic'\ncache.lifetime = {}\n", TTL.as_secs());
        Proxy::with_upstream(&self.upstream.url()).file("short.toml", &profile).args([
            "--profile",
            "short.toml",
            "--keep-warm",
        ])
    }

    pub fn sum_bill(&self, key: &str) -> f64 {
        self.state.lock().charges.iter().filter(|(charged_key, _)| charged_key == key).map(|(_, cost)| cost).sum()
    }

    pub fn list_pings(&self, key: &str) -> Vec<ReceivedRequest> {
        let requests = self.upstream.requests().into_iter();
        requests.filter(|request| request.header("x-api-key") == Some(key) && is_ping(&request.json())).collect()
    }

    pub fn wait_for_pings(&self, key: &str, ping_count: usize) {
        wait_until(&format!("{ping_count} pings with the key {key}"), || self.list_pings(key).len() >= ping_count);
    }

    /// Starts another tenant's conversation and waits for `interval_count` of its pings. Every earlier conversation
    /// has then been idle for that many ping intervals.
    pub fn wait_for_intervals(&self, proxy: &Proxy, interval_count: usize) {
        let key = Uuid::new_v4().to_string();
        PausingClient::new(&key).send_request(&proxy.url);
        self.wait_for_pings(&key, interval_count);
    }
}

fn is_ping(body: &Value) -> bool {
    body["max_tokens"] == 0
}

impl ProviderState {
    fn handle_request(&mut self, request: &ReceivedRequest) -> MockResponse {
        let (key, body) = (request.header("x-api-key").unwrap_or_default(), request.json());
        if is_ping(&body) {
            if let Some(status) = key.strip_prefix("status-") {
                return MockResponse::error(status.parse().unwrap(), "the ping was refused");
            }
            self.entries.retain(|entry| entry.key != "evicted");
        }
        let contents = body["messages"].as_array().unwrap().iter().map(|message| &message["content"]);
        let prompt: String = [&body["system"]].into_iter().chain(contents).filter_map(Value::as_str).collect();
        let count_tokens = |text: &str| (text.len() as f64 / BYTES_PER_TOKEN) as u64;
        let hits = (self.entries.iter_mut()).filter(|entry| {
            entry.key == key && entry.last_used_at.elapsed() < TTL && prompt.starts_with(&entry.prompt)
        });
        let read_tokens = hits.map(|entry| count_tokens(&entry.prompt)).max().unwrap_or(0);
        let written_tokens = count_tokens(&prompt) - read_tokens;
        self.entries.push(CacheEntry { key: key.into(), prompt, last_used_at: Instant::now() });
        self.charges.push((key.into(), read_tokens as f64 * READ_PRICE + written_tokens as f64 * WRITE_PRICE));

        let text = format!("This is the answer with the serial number {}.", Uuid::new_v4());
        let reply = json!({
            "id": "msg_1", "type": "message", "role": "assistant", "model": body["model"],
            "content": if is_ping(&body) { json!([]) } else { json!([{"type": "text", "text": text}]) },
            "stop_reason": if is_ping(&body) { "max_tokens" } else { "end_turn" },
            "usage": {
                "input_tokens": 0,
                "cache_read_input_tokens": read_tokens,
                "cache_creation_input_tokens": written_tokens,
                "output_tokens": if is_ping(&body) { 0 } else { 20 },
            },
        });
        MockResponse::json(200, &reply)
    }
}

/// One conversation, with a system prompt of about 5,000 tokens that no other conversation has.
#[derive(Clone)]
pub struct PausingClient {
    key: String,
    pub body: Value,
}

impl PausingClient {
    pub fn new(key: &str) -> Self {
        let system = format!("Project {}. ", Uuid::new_v4()) + &"Keep the harbour chart up to date. ".repeat(500);
        let body = json!({
            "model": "claude-sonnet-4-6", "max_tokens": 1000, "stream": false, "thinking": {"type": "adaptive"},
            "cache_control": {"type": "ephemeral"}, "system": system, "messages": [],
        });
        Self { key: key.into(), body }
    }

    /// Sends the next request to the server at `origin`, and returns the session id if that is refrain.
    pub fn send_request(&mut self, origin: &str) -> String {
        self.push_message("user", &format!("Where is the buoy {}?", Uuid::new_v4()));
        let request = RequestBuilder::new(http::Method::POST, &format!("{origin}{MESSAGES_PATH}"));
        let request = request.header("x-api-key", &self.key).header("anthropic-beta", "a-beta").json(&self.body);
        let response = request.send().assert_ok();
        self.push_message("assistant", response.json()["content"][0]["text"].as_str().unwrap());
        response.header("x-refrain-session").unwrap_or_default().into()
    }

    fn push_message(&mut self, role: &str, text: &str) {
        self.body["messages"].as_array_mut().unwrap().push(json!({"role": role, "content": text}));
    }
}
