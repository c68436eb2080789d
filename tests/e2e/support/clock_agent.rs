//! A Chat client whose long system prompt starts with a clock, so that every request after the first needs a repair.

use serde_json::{Value, json};

use super::proxy::API_KEY;
use super::{CHAT_PATH, Proxy, RequestBuilder, TestResponse};

#[derive(Clone)]
pub struct ClockAgent {
    pub model: &'static str,
    /// The number of constant lines that follow the clock in the system prompt.
    pub rule_count: usize,
    pub history: Vec<Value>,
}

impl Default for ClockAgent {
    fn default() -> Self {
        Self { model: "test-model", rule_count: 200, history: Vec::new() }
    }
}

impl ClockAgent {
    /// Appends `question` to the history and returns the request body. The clock advances one minute per message.
    pub fn build_next_body(&mut self, question: &str) -> Value {
        let rules: String = (0..self.rule_count)
            .map(|index| format!("Buoy {index} is checked on day {} of the tour.\n", index * 3))
            .collect();
        let system = format!("Current time: 2031-03-04T10:{:02}:00Z\n{rules}", self.history.len());
        self.history.push(json!({"role": "user", "content": question}));
        let messages = [&[json!({"role": "system", "content": system})], &self.history[..]].concat();
        json!({"model": self.model, "messages": messages})
    }

    /// Sends `question` to `proxy` with the default API key.
    #[track_caller]
    pub fn send_question(&mut self, proxy: &Proxy, question: &str) -> TestResponse {
        self.send_question_with_key(API_KEY, proxy, question)
    }

    #[track_caller]
    pub fn send_question_with_key(&mut self, key: &str, proxy: &Proxy, question: &str) -> TestResponse {
        self.send(proxy.post(CHAT_PATH).bearer_token(key), question)
    }

    /// Sends `question` as the body of `request`, asserts status 200, and appends the model's reply to the history.
    #[track_caller]
    pub fn send(&mut self, request: RequestBuilder, question: &str) -> TestResponse {
        let response = request.json(&self.build_next_body(question)).send().assert_ok();
        self.history.push(response.json()["choices"][0]["message"].clone());
        response
    }
}
