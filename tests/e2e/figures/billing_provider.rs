//! A Chat provider with a prefix cache that keeps its own bill. It has the prices of [`super::PRICES`], and a token size
//! that differs from the one that refrain assumes.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{MockResponse, MockUpstream};

const BYTES_PER_TOKEN: usize = 3;
const BLOCK_TOKENS: usize = 16;
const OUTPUT_TOKENS: usize = 120;

pub struct BillingProvider {
    pub upstream: MockUpstream,
    pub state: Arc<Mutex<ProviderState>>,
}

#[derive(Default)]
pub struct ProviderState {
    /// The probability that a request misses the whole cache.
    pub miss_probability: f64,
    /// The probability that a request gets status 529.
    pub failure_probability: f64,
    pub block_hashes: HashSet<u64>,
    pub input_dollars: f64,
    pub output_dollars: f64,
    pub failure_count: u64,
}

impl BillingProvider {
    /// Two providers draw the same misses and failures for the same sequence of requests.
    pub fn start(miss_probability: f64, failure_probability: f64) -> Self {
        let state = Arc::new(Mutex::new(ProviderState { miss_probability, failure_probability, ..Default::default() }));
        let (upstream, shared_state, mut rng) = (MockUpstream::start(), state.clone(), fastrand::Rng::with_seed(7));
        upstream.set_default_handler(move |request| shared_state.lock().respond(&request.json(), &mut rng));
        Self { upstream, state }
    }
}

impl ProviderState {
    fn respond(&mut self, body: &Value, rng: &mut fastrand::Rng) -> MockResponse {
        let (is_failure, is_miss, reply_id) =
            (rng.f64() < self.failure_probability, rng.f64() < self.miss_probability, rng.u64(..));
        if is_failure {
            self.failure_count += 1;
            return MockResponse::error(529, "Overloaded");
        }
        let model = body["model"].as_str().unwrap();
        let messages = body["messages"].as_array().unwrap().iter();
        let prompt: String = messages.map(|message| format!("<{}>{}", message["role"], message["content"])).collect();

        let (mut hasher, mut cached_tokens) = (DefaultHasher::new(), 0);
        model.hash(&mut hasher);
        for block in prompt.as_bytes().chunks_exact(BLOCK_TOKENS * BYTES_PER_TOKEN) {
            block.hash(&mut hasher);
            if !self.block_hashes.insert(hasher.finish()) && !is_miss {
                cached_tokens += BLOCK_TOKENS;
            }
        }
        let prompt_tokens = prompt.len() / BYTES_PER_TOKEN;
        let missed_tokens = prompt_tokens - cached_tokens;
        let [miss_price, read_price, output_price] = match model {
            "large" => [375.0, 30.0, 1500.0],
            "small" => [20.0, 10.0, 60.0],
            _ => [0.0; 3],
        };
        self.input_dollars += (missed_tokens as f64 * miss_price + cached_tokens as f64 * read_price) / 1e6;
        self.output_dollars += OUTPUT_TOKENS as f64 * output_price / 1e6;

        let text = format!("The inspection with the number {reply_id} found the mooring intact, and the lamp working.");
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": missed_tokens},
        });
        let choice = json!({"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"});
        MockResponse::json(200, &json!({"model": model, "choices": [choice], "usage": usage}))
    }
}
