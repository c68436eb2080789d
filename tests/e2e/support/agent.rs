//! A minimal agent for any dialect. It keeps its history in the same form as that dialect's real clients.

use serde_json::{Value, json};

use super::proxy::API_KEY;
use super::{CHAT_PATH, MESSAGES_PATH, Proxy, RESPONSES_PATH, RequestBuilder, TestResponse};

/// The number of requests after which a tool loop is considered endless.
const MAX_TOOL_LOOP_REQUESTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Chat,
    Messages,
    Responses,
}

impl Dialect {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => CHAT_PATH,
            Self::Messages => MESSAGES_PATH,
            Self::Responses => RESPONSES_PATH,
        }
    }

    /// Builds the definition of a function tool called `name` that has one string parameter, `path`.
    pub fn build_tool(self, name: &str) -> Value {
        let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}});
        match self {
            Self::Chat => json!({"type": "function", "function": {"name": name, "parameters": schema}}),
            Self::Messages => json!({"name": name, "input_schema": schema}),
            Self::Responses => json!({"type": "function", "name": name, "parameters": schema}),
        }
    }
}

#[derive(Clone)]
pub struct Agent {
    pub dialect: Dialect,
    pub key: String,
    /// The system prompt: a string, or for Messages also a list of blocks.
    pub system: Value,
    pub tools: Vec<Value>,
    pub history: Vec<Value>,
    /// The other top-level fields of the request body.
    pub fields: Value,
    /// Whether the agent sends the model's reasoning back in its history.
    pub keeps_reasoning: bool,
}

/// Builds a system prompt that exceeds the minimum cacheable length of most providers.
pub fn build_system_prompt() -> String {
    (1..=120).map(|number| format!("Shelf {number} of the archive is sorted by title, and stays so.\n")).collect()
}

impl Agent {
    pub fn new(dialect: Dialect, model: &str) -> Self {
        let fields = match dialect {
            Dialect::Chat => json!({"model": model}),
            Dialect::Messages => json!({"model": model, "max_tokens": 4096, "thinking": {"type": "adaptive"}}),
            Dialect::Responses => json!({"model": model, "store": false, "reasoning": {"summary": "auto"}}),
        };
        let (system, tools) = (json!(build_system_prompt()), vec![dialect.build_tool("read")]);
        Self { dialect, key: API_KEY.into(), system, tools, history: vec![], fields, keeps_reasoning: true }
    }

    pub fn add_user_message(&mut self, text: &str) {
        self.history.push(json!({"role": "user", "content": text}));
    }

    pub fn build_body(&self) -> Value {
        let mut body = self.fields.clone();
        match self.dialect {
            Dialect::Chat => {
                let system = json!({"role": "system", "content": self.system});
                body["messages"] = [&system].into_iter().chain(&self.history).cloned().collect();
            }
            Dialect::Messages => (body["system"], body["messages"]) = (self.system.clone(), json!(self.history)),
            Dialect::Responses => (body["instructions"], body["input"]) = (self.system.clone(), json!(self.history)),
        }
        if !self.tools.is_empty() {
            body["tools"] = json!(self.tools);
        }
        body
    }

    pub fn build_request(&self, proxy: &Proxy) -> RequestBuilder {
        let call = proxy.post(self.dialect.path()).json(&self.build_body());
        match self.dialect {
            Dialect::Messages => call.header("x-api-key", &self.key).header("anthropic-version", "2023-06-01"),
            _ => call.bearer_token(&self.key),
        }
    }

    /// Sends `question`, and answers the model's tool calls until it makes none. Returns all responses.
    #[track_caller]
    pub fn run_tool_loop(&mut self, proxy: &Proxy, question: &str) -> Vec<TestResponse> {
        self.add_user_message(question);
        let mut responses = Vec::new();
        loop {
            let reply = self.build_request(proxy).send().assert_ok();
            let has_calls = self.append_response(&reply);
            responses.push(reply);
            if !has_calls {
                return responses;
            }
            assert!(
                responses.len() < MAX_TOOL_LOOP_REQUESTS,
                "the tool loop reached {MAX_TOOL_LOOP_REQUESTS} requests"
            );
        }
    }

    /// Appends the model's turn in `reply` to the history, with a result for each tool call. Returns whether the
    /// turn had any tool calls.
    pub fn append_response(&mut self, reply: &TestResponse) -> bool {
        let is_streamed = self.fields["stream"] == true;
        let should_keep =
            |part: &Value| self.keeps_reasoning || !["thinking", "reasoning"].contains(&as_str(&part["type"]));
        let build_output = |id: &Value| format!("The page that {} asked for.", as_str(id));
        let results: Vec<Value> = match self.dialect {
            Dialect::Chat => {
                let mut message = if is_streamed {
                    assemble_chat_message(reply)
                } else {
                    reply.json()["choices"][0]["message"].take()
                };
                if !self.keeps_reasoning {
                    let retain_keys = |object: &mut Value, keys: &[&str]| {
                        object.as_object_mut().unwrap().retain(|key, _| keys.contains(&key.as_str()));
                    };
                    retain_keys(&mut message, &["role", "content", "tool_calls"]);
                    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
                    for call in calls.into_iter().flatten() {
                        retain_keys(call, &["id", "type", "function"]);
                    }
                    if let Some(parts) = message["content"].as_array() {
                        message["content"] = json!(parts.iter().map(|part| as_str(&part["text"])).collect::<String>());
                    }
                }
                let calls = to_vec(&message["tool_calls"]);
                self.history.push(message);
                let build_result = |id| json!({"role": "tool", "tool_call_id": id, "content": build_output(id)});
                calls.iter().map(|call| build_result(&call["id"])).collect()
            }
            Dialect::Messages => {
                let mut blocks =
                    if is_streamed { assemble_message_blocks(reply) } else { to_vec(&reply.json()["content"]) };
                blocks.retain(should_keep);
                self.history.push(json!({"role": "assistant", "content": blocks}));
                let build_result = |id| json!({"type": "tool_result", "tool_use_id": id, "content": build_output(id)});
                let results: Vec<_> = blocks.iter().filter_map(|block| block.get("id")).map(build_result).collect();
                if results.is_empty() { vec![] } else { vec![json!({"role": "user", "content": results})] }
            }
            Dialect::Responses => {
                let done_events =
                    reply.events().into_iter().filter(|event| event["type"] == "response.output_item.done");
                let mut items = match is_streamed {
                    true => done_events.map(|mut event| event["item"].take()).collect(),
                    false => to_vec(&reply.json()["output"]),
                };
                items.retain(should_keep);
                self.history.extend(items.clone());
                let build_result =
                    |id| json!({"type": "function_call_output", "call_id": id, "output": build_output(id)});
                items.iter().filter_map(|item| item.get("call_id")).map(build_result).collect()
            }
        };
        let has_calls = !results.is_empty();
        self.history.extend(results);
        has_calls
    }
}
/// Appends the tool call in the Chat `response` to `messages`, without its reasoning, followed by the tool's
/// `output`.
pub fn append_tool_step(messages: &mut Vec<Value>, response: &TestResponse, output: &str) {
    let calls = &response.json()["choices"][0]["message"]["tool_calls"];
    messages.push(json!({"role": "assistant", "content": null, "tool_calls": calls}));
    messages.push(json!({"role": "tool", "tool_call_id": calls[0]["id"], "content": output}));
}

fn assemble_chat_message(reply: &TestResponse) -> Value {
    let (mut message, mut calls) = (json!({}), Vec::<Value>::new());
    for mut event in reply.events() {
        let Some(delta) = event.pointer_mut("/choices/0/delta").and_then(Value::as_object_mut) else { continue };
        for mut call in to_vec(&delta.shift_remove("tool_calls").unwrap_or_default()) {
            let index = call.as_object_mut().unwrap().shift_remove("index").unwrap().as_u64().unwrap() as usize;
            calls.resize(calls.len().max(index + 1), Value::Null);
            merge_delta(&mut calls[index], &call);
        }
        merge_delta(&mut message, &json!(delta));
    }
    if !calls.is_empty() {
        message["tool_calls"] = json!(calls);
    }
    message
}

fn assemble_message_blocks(reply: &TestResponse) -> Vec<Value> {
    let mut blocks: Vec<Value> = Vec::new();
    for mut event in reply.events() {
        match as_str(&event["type"]) {
            "content_block_start" => blocks.push(event["content_block"].take()),
            "content_block_delta" => {
                event["delta"].as_object_mut().unwrap().shift_remove("type");
                merge_delta(blocks.last_mut().unwrap(), &event["delta"]);
            }
            _ => {}
        }
    }
    for block in &mut blocks {
        if let Some(source) = block.as_object_mut().unwrap().shift_remove("partial_json").filter(|json| json != "") {
            block["input"] = serde_json::from_str(as_str(&source)).unwrap();
        }
    }
    blocks
}

/// Merges a streamed `delta` into `target`: strings and arrays are concatenated, and objects are merged
/// recursively.
fn merge_delta(target: &mut Value, delta: &Value) {
    match (target, delta) {
        (Value::String(target), Value::String(addition)) => *target += addition,
        (Value::Array(target), Value::Array(addition)) => target.extend(addition.iter().cloned()),
        (target, Value::Object(members)) => {
            members.iter().for_each(|(key, addition)| merge_delta(&mut target[key], addition))
        }
        (target, _) => *target = delta.clone(),
    }
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn to_vec(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}
