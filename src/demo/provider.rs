//! A simulated Chat Completions provider. It is independent of refrain's cache model: it has its own prefix cache and
//! usage counters, and it rejects a tool call that is sent back without its reasoning.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use axum::extract::State;
use axum::{Json, Router, routing};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::workspace;
use crate::upstream::credentials::strip_bearer_scheme;

// These two values must match `profile.toml`.
const BLOCK_TOKENS: usize = 64;
const CACHED_PRICE: f64 = 0.1;

const BYTES_PER_TOKEN: usize = 4;
/// The number of files that the simulated model reads before it answers.
const READS_PER_ANSWER: usize = 3;

pub struct SimulatedProvider {
    /// The base URL, including `/v1`.
    pub url: String,
    accounts: Accounts,
    _server_task: AbortOnDropHandle<std::io::Result<()>>,
}

/// The accounts by API key. Each has its own cache.
type Accounts = Arc<Mutex<HashMap<Vec<u8>, ProviderAccount>>>;

#[derive(Default)]
struct ProviderAccount {
    /// Each hash covers one block and all blocks before it.
    block_hashes: HashSet<u64>,
    usage: ProviderUsage,
}

/// The usage that the provider counted for one API key.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProviderUsage {
    pub requests: usize,
    #[serde(rename = "failed")]
    pub failed_requests: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
}

#[derive(Deserialize)]
struct CompletionRequest {
    model: String,
    messages: Vec<Value>,
    #[serde(default)]
    tools: Vec<Value>,
}

impl SimulatedProvider {
    pub async fn start() -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (url, accounts) = (format!("http://{}/v1", listener.local_addr()?), Accounts::default());
        let router =
            Router::new().route("/v1/chat/completions", routing::post(handle_completion)).with_state(accounts.clone());
        let server_task = tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { url, accounts, _server_task: AbortOnDropHandle::new(server_task) })
    }

    pub fn get_usage(&self, key: &str) -> ProviderUsage {
        self.accounts.lock().get(key.as_bytes()).map(|account| account.usage).unwrap_or_default()
    }
}

impl ProviderUsage {
    pub fn cached_fraction(&self) -> f64 {
        self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64
    }

    /// Returns the cost in uncached input tokens.
    pub fn input_cost(&self) -> f64 {
        (self.prompt_tokens - self.cached_tokens) as f64 + self.cached_tokens as f64 * CACHED_PRICE
    }
}

async fn handle_completion(
    State(accounts): State<Accounts>,
    headers: HeaderMap,
    Json(request): Json<CompletionRequest>,
) -> (StatusCode, Json<Value>) {
    let mut accounts = accounts.lock();
    let account =
        accounts.entry(headers.get(AUTHORIZATION).map(strip_bearer_scheme).unwrap_or_default().into()).or_default();
    account.usage.requests += 1;
    let lacks_reasoning =
        |message: &Value| message["tool_calls"].is_array() && as_text(&message["reasoning_content"]).is_empty();
    if request.messages.iter().any(lacks_reasoning) {
        account.usage.failed_requests += 1;
        let message = "The reasoning_content of a tool call must be passed back.";
        return (
            StatusCode::BAD_REQUEST,
            Json(json!({"error": {"type": "invalid_request_error", "message": message}})),
        );
    }

    let prompt = request.render_prompt();
    let (tokens, cached) = (prompt.len().div_ceil(BYTES_PER_TOKEN), account.read_and_write_cache(&prompt));
    account.usage.prompt_tokens += tokens;
    account.usage.cached_tokens += cached;
    let (message, finish_reason) = request.generate_reply(account.usage.requests);
    let output = message.to_string().len() / BYTES_PER_TOKEN;
    let reply = json!({
        "id": format!("chatcmpl-{}", Uuid::new_v4().simple()),
        "object": "chat.completion",
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": tokens,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
    });
    (StatusCode::OK, Json(reply))
}

impl ProviderAccount {
    /// Caches the complete blocks of `prompt`, and returns the number of tokens in those that were already cached.
    fn read_and_write_cache(&mut self, prompt: &str) -> usize {
        let mut prefix_hash = 0;
        let cached_blocks = prompt.as_bytes().chunks_exact(BLOCK_TOKENS * BYTES_PER_TOKEN).filter(|block| {
            prefix_hash = xxh3_64_with_seed(block, prefix_hash);
            !self.block_hashes.insert(prefix_hash)
        });
        cached_blocks.count() * BLOCK_TOKENS
    }
}

impl CompletionRequest {
    /// Renders the prompt as a chat template would: the tools, and then the messages.
    fn render_prompt(&self) -> String {
        let mut prompt: String = self.tools.iter().map(|tool| format!("{tool}\n")).collect();
        for message in &self.messages {
            prompt.extend(["role", "reasoning_content", "content"].map(|key| format!("{}\n", as_text(&message[key]))));
            for call in message["tool_calls"].as_array().into_iter().flatten() {
                prompt.extend(["name", "arguments"].map(|key| format!("{}\n", as_text(&call["function"][key]))));
            }
        }
        prompt
    }

    /// Returns the message and the finish reason. The model reads [`READS_PER_ANSWER`] files and then answers, unless
    /// the last message asks for a title or a summary.
    fn generate_reply(&self, request_number: usize) -> (Value, &'static str) {
        let since_user = self.messages.iter().rev().take_while(|message| message["role"] != "user");
        let read_count = since_user.filter(|message| message["role"] == "tool").count();
        let path = workspace::get_path(request_number - 1);
        let build_text_reply = |content: String| (json!({"role": "assistant", "content": content}), "stop");
        let asks_for = |word| self.messages.last().is_some_and(|last| as_text(&last["content"]).contains(word));
        if asks_for("title") {
            return build_text_reply("Rounding in order totals".into());
        }
        if asks_for("summary") {
            return build_text_reply(format!(
                "We are tracing totals that are off by a cent. Every module read so far rounds its own part, so the \
                 errors add up. Nothing is changed yet. Still to read: {path}."
            ));
        }
        if read_count >= READS_PER_ANSWER {
            return build_text_reply(format!(
                "{} rounds its own part of the amount, and its callers round again. I would keep whole cents there \
                 and round once at the end. I have not run the tests.",
                workspace::get_path(request_number - 2)
            ));
        }
        let function = json!({"name": workspace::READ_FILE, "arguments": format!(r#"{{"path": "{path}"}}"#)});
        let message = json!({
            "role": "assistant",
            "content": null,
            "reasoning_content": format!("The amount passes through {path}, so I should read that before I guess."),
            "tool_calls": [{"id": format!("call_{}", Uuid::new_v4().simple()), "type": "function", "function": function}],
        });
        (message, "tool_calls")
    }
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
