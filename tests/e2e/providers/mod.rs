//! Strict mocks of model providers, on loopback.
//!
//! The mocks are written from the providers' documentation and share no code or data with the proxy, so they
//! are an independent check of it. Each mock rejects the requests that its provider rejects (`rules.toml`),
//! signs and verifies reasoning, and simulates a prefix cache at four bytes per token.
//!
//! ```ignore
//! let mock = MockProvider::start("anthropic");
//! mock.set_next_reply(ModelReply::text("Hello."));
//! // … send a request through a proxy whose upstream is `mock.url()` …
//! assert_eq!(mock.log()[0].status, 200);
//! ```

mod cache;
mod chat;
mod chat_reply;
mod messages;
mod messages_reply;
mod prompt;
mod responses;
mod responses_reply;
mod rules;
mod script;
mod server;
mod signatures;
#[cfg(test)]
mod tests;
mod tools;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

pub use cache::Usage;
pub use rules::provider_names;
pub use script::{ModelReply, ScriptInput, ToolCall};
use server::ProviderState;

/// A running mock server. It has its own thread and stops when dropped.
pub struct MockProvider {
    address: SocketAddr,
    provider: Arc<Mutex<ProviderState>>,
    _shutdown: oneshot::Sender<()>,
}

/// The log entry for one request and its outcome.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RequestRecord {
    /// The request path, including the query string.
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub status: u16,
    /// The response body, if the request was rejected.
    pub error: Option<Value>,
    pub usage: Usage,
    /// The model's reply, including the generated call ids and reasoning.
    pub reply: Option<ModelReply>,
    /// The signature or encrypted content issued for the reply's reasoning, if it has any.
    #[serde(rename = "seal")]
    pub signature: Option<String>,
}

impl MockProvider {
    /// Starts a mock of `provider`, which must be one of [`provider_names`], on a free port.
    pub fn start(provider: &str) -> Self {
        Self::start_on(provider, 0).expect("failed to start the mock provider")
    }

    pub fn start_on(provider: &str, port: u16) -> io::Result<Self> {
        let name = provider_names().find(|name| *name == provider).ok_or_else(|| {
            io::Error::other(format!(
                "unknown mock provider {provider:?}; expected one of: {}",
                provider_names().collect::<Vec<_>>().join(", ")
            ))
        })?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let address = listener.local_addr()?;
        let provider = Arc::new(Mutex::new(ProviderState::new(name)));
        Ok(Self { address, _shutdown: server::spawn(listener, provider.clone())?, provider })
    }

    /// Sets the context window: prompts longer than `tokens` are rejected.
    pub fn with_context_window(self, tokens: usize) -> Self {
        self.provider.lock().window = Some(tokens);
        self
    }

    /// Replaces the default script, [`ModelReply::tool_loop`].
    pub fn with_script(self, script: impl FnMut(&ScriptInput) -> ModelReply + Send + 'static) -> Self {
        self.provider.lock().script = Box::new(script);
        self
    }

    /// Responds to the next accepted request with `reply` instead of calling the script.
    pub fn set_next_reply(&self, reply: ModelReply) {
        self.provider.lock().next = Some(reply);
    }

    /// Empties the prefix cache, to simulate expiry.
    pub fn expire_cache(&self) {
        self.provider.lock().cache = cache::Cache::default();
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The base URL, ending in `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    pub fn log(&self) -> Vec<RequestRecord> {
        self.provider.lock().log.clone()
    }

    /// Returns the error bodies of all rejected requests.
    pub fn error_responses(&self) -> Vec<Value> {
        self.provider.lock().log.iter().filter_map(|record| record.error.clone()).collect()
    }

    /// Returns the fraction of all accepted prompt tokens that were read from the cache.
    pub fn cache_hit_ratio(&self) -> f64 {
        let log = &self.provider.lock().log;
        let total = |part: fn(&Usage) -> usize| log.iter().map(|record| part(&record.usage)).sum::<usize>() as f64;
        total(|usage| usage.cached) / total(|usage| usage.prompt).max(1.0)
    }
}

impl RequestRecord {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect("the request body must be JSON")
    }
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn as_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn get_keys(value: &Value) -> impl Iterator<Item = &str> {
    value.as_object().into_iter().flat_map(|object| object.keys().map(String::as_str))
}

/// Returns whether `word` is one of the whitespace-separated `words`.
fn is_listed(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}

fn generate_id(prefix: &str, length: usize) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(length)).collect()
}
