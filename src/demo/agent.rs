//! A scripted coding agent that reproduces the cache-breaking behaviors of real agents.

use anyhow::Context;
use bytes::Bytes;
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::{Value, json};

use super::workspace;
use crate::server::SESSION_HEADER;
use crate::transcript::SessionId;

pub(super) const INSTRUCTIONS: &str = include_str!("instructions.txt");
const WITHDRAWN_RULE: &str = "Ask before you delete a file.";
/// The number of requests after which [`WITHDRAWN_RULE`] is removed from the system prompt.
const REQUESTS_BEFORE_WITHDRAWAL: usize = 6;
/// How far the agent's clock moves between two requests.
const CLOCK_STEP: SignedDuration = SignedDuration::from_secs(17);
const FOLLOW_UPS: [&str; 3] =
    ["Does the same thing happen anywhere else?", "Which callers would a fix affect?", "Check the remaining modules."];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum AgentBehavior {
    Clock,
    ShuffledTools,
    RespelledHistory,
    DroppedReasoning,
    WithdrawnRule,
    /// Each request starts the conversation of another user, whose record precedes the instructions.
    ManyUsers,
    WellBehaved,
}

pub struct ScriptedAgent {
    client: Client<HttpConnector, Full<Bytes>>,
    url: String,
    key: String,
    behaviors: Vec<AgentBehavior>,
    start_time: Timestamp,
    sent_count: usize,
    history: Vec<Value>,
    /// The session id from the latest response of refrain.
    pub session: Option<SessionId>,
}

impl ScriptedAgent {
    pub fn new(base_url: &str, key: &str, behaviors: &[AgentBehavior], task: &str) -> Self {
        Self {
            client: Client::builder(TokioExecutor::new()).build_http(),
            url: format!("{base_url}/chat/completions"),
            key: key.into(),
            behaviors: behaviors.into(),
            start_time: Timestamp::now(),
            sent_count: 0,
            history: vec![build_user_message(task)],
            session: None,
        }
    }

    /// Sends `request_count` requests. A refused request is sent again, and each attempt counts.
    pub async fn send_requests(&mut self, request_count: usize) -> anyhow::Result<()> {
        for _ in 0..request_count {
            if self.behaviors.contains(&AgentBehavior::ManyUsers) {
                self.history.truncate(1);
            }
            if self.history.last().is_some_and(|last| last["role"] == "assistant") {
                self.add_user_message(FOLLOW_UPS[self.sent_count % FOLLOW_UPS.len()]);
            }
            let Some(reply) = self.send_request().await? else { continue };
            let results: Vec<_> = reply["tool_calls"].as_array().into_iter().flatten().map(run_tool).collect();
            self.history.push(reply);
            self.history.extend(results);
        }
        Ok(())
    }

    pub fn add_user_message(&mut self, text: &str) {
        self.history.push(build_user_message(text));
    }

    /// Sends `question` as a side request, such as one for a title, without adding it to the history.
    pub async fn send_side_request(&mut self, question: &str) -> anyhow::Result<()> {
        let original_history = self.history.clone();
        self.history.truncate(self.history.iter().rposition(|message| message["role"] == "assistant").unwrap_or(0));
        self.add_user_message(question);
        self.send_request().await?;
        self.history = original_history;
        Ok(())
    }

    /// Removes the last user message and all messages after it.
    pub fn undo_last_message(&mut self) {
        let last = self.history.iter().rposition(|message| message["role"] == "user");
        self.history.truncate(last.unwrap_or(0));
    }

    /// Returns the assistant message, or `None` if the request was refused.
    async fn send_request(&mut self) -> anyhow::Result<Option<Value>> {
        let request = Request::post(&self.url)
            .header(AUTHORIZATION, format!("Bearer {}", self.key))
            .header(CONTENT_TYPE, "application/json")
            .body(self.build_body().to_string().into())?;
        self.sent_count += 1;
        let (head, body) = self.client.request(request).await.context("the demo's agent got no reply")?.into_parts();
        let reply: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        let session = head.headers.get(SESSION_HEADER).and_then(|id| id.to_str().ok()?.parse().ok());
        self.session = session.or(self.session);
        Ok(head.status.is_success().then(|| reply["choices"][0]["message"].clone()))
    }

    fn build_body(&self) -> Value {
        let (mut system, mut tools, mut history) =
            (INSTRUCTIONS.to_owned(), workspace::build_tools(), self.history.clone());
        for behavior in &self.behaviors {
            match behavior {
                AgentBehavior::Clock => {
                    let now = self.start_time + CLOCK_STEP * self.sent_count as i32;
                    system = format!("Current time: {}\n\n{system}", now.strftime("%Y-%m-%d %H:%M:%S UTC"));
                }
                AgentBehavior::ShuffledTools => tools.sort_by_cached_key(|tool| {
                    xxhash_rust::xxh3::xxh3_64_with_seed(tool.to_string().as_bytes(), self.sent_count as u64)
                }),
                // Simulates an agent that saves the conversation after each answer and reloads it for the next question.
                AgentBehavior::RespelledHistory => {
                    let saved_count = history.iter().rposition(|message| message["role"] == "user").unwrap_or(0);
                    history.iter_mut().take(saved_count).for_each(reserialize_arguments);
                }
                AgentBehavior::DroppedReasoning => {
                    history.iter_mut().filter_map(Value::as_object_mut).for_each(|message| {
                        message.shift_remove("reasoning_content");
                    })
                }
                AgentBehavior::WithdrawnRule if self.sent_count >= REQUESTS_BEFORE_WITHDRAWAL => {
                    system = system.split_inclusive('\n').filter(|line| !line.contains(WITHDRAWN_RULE)).collect();
                }
                AgentBehavior::ManyUsers => {
                    let user_id = 1000 + self.sent_count;
                    system = format!("User: {user_id}\nWorking directory: /home/{user_id}/shop\n\n{system}");
                }
                AgentBehavior::WithdrawnRule | AgentBehavior::WellBehaved => {}
            }
        }
        history.insert(0, json!({"role": "system", "content": system}));
        json!({"model": "simulated-model", "messages": history, "tools": tools})
    }
}

fn build_user_message(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn parse_arguments(call: &Value) -> Value {
    serde_json::from_str(call["function"]["arguments"].as_str().unwrap_or_default()).unwrap_or_default()
}

fn run_tool(call: &Value) -> Value {
    let content = workspace::read_file(parse_arguments(call)["path"].as_str().unwrap_or_default());
    json!({"role": "tool", "tool_call_id": call["id"], "content": content})
}

fn reserialize_arguments(message: &mut Value) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        call["function"]["arguments"] = parse_arguments(call).to_string().into();
    }
}
