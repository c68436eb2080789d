//! The subset of the three wire formats that a tool loop needs.

use serde_json::{Value, json};

pub const MODEL: &str = "bench-model";
const TOOL_NAME: &str = "tool_0";
const TOOL_ARGUMENTS: &str = r#"{"file":"ledger.py"}"#;
const UNCACHED_TOKENS: usize = 600;
const OUTPUT_TOKENS: usize = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Dialect {
    #[default]
    Chat,
    Messages,
    Responses,
}

impl Dialect {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    pub fn endpoint(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Messages => "/messages",
            Self::Responses => "/responses",
        }
    }

    /// Returns the JSON text of a request, up to its first history message.
    pub fn build_request_prefix(self, system: &str, stream: bool) -> String {
        let (start, system) = (format!(r#"{{"model":"{MODEL}","stream":{stream}"#), json!(system));
        match self {
            Self::Chat => format!(r#"{start},"messages":[{{"role":"system","content":{system}}},"#),
            Self::Messages => format!(r#"{start},"max_tokens":4096,"system":{system},"messages":["#),
            Self::Responses => format!(r#"{start},"store":false,"instructions":{system},"input":["#),
        }
    }

    pub fn build_tool(self, index: usize, description: &str) -> Value {
        let name = format!("tool_{index}");
        let schema = json!({"type": "object", "properties": {"file": {"type": "string"}}, "required": ["file"]});
        let function = json!({"name": name, "description": description, "parameters": schema});
        match self {
            Self::Chat => json!({"type": "function", "function": function}),
            Self::Messages => json!({"name": name, "description": description, "input_schema": schema}),
            Self::Responses => {
                json!({"type": "function", "name": name, "description": description, "parameters": schema})
            }
        }
    }

    /// Returns the history entries of an assistant turn that calls a tool, preceded by `reasoning` if given.
    pub fn build_turn(self, id: &str, reasoning: Option<&str>) -> Vec<Value> {
        let signature = id.repeat(16);
        match self {
            Self::Chat => {
                let call =
                    json!({"id": id, "type": "function", "function": {"name": TOOL_NAME, "arguments": TOOL_ARGUMENTS}});
                let mut message = json!({"role": "assistant", "content": "", "tool_calls": [call]});
                if let Some(reasoning) = reasoning {
                    message["reasoning_content"] = json!(reasoning);
                }
                vec![message]
            }
            Self::Messages => {
                let thinking = reasoning
                    .map(|reasoning| json!({"type": "thinking", "thinking": reasoning, "signature": signature}));
                let call = json!({"type": "tool_use", "id": id, "name": TOOL_NAME, "input": {"file": "ledger.py"}});
                vec![json!({"role": "assistant", "content": Value::from_iter(thinking.into_iter().chain([call]))})]
            }
            Self::Responses => {
                let reasoning_item = reasoning.map(|reasoning| {
                    let summary = json!([{"type": "summary_text", "text": reasoning}]);
                    let item_id = format!("rs_{id}");
                    json!({"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": signature})
                });
                let call =
                    json!({"type": "function_call", "call_id": id, "name": TOOL_NAME, "arguments": TOOL_ARGUMENTS});
                reasoning_item.into_iter().chain([call]).collect()
            }
        }
    }

    pub fn build_tool_result(self, id: &str, output: &str) -> Value {
        match self {
            Self::Chat => json!({"role": "tool", "tool_call_id": id, "content": output}),
            Self::Messages => {
                json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": output}]})
            }
            Self::Responses => json!({"type": "function_call_output", "call_id": id, "output": output}),
        }
    }

    /// Returns a response that contains `turn` and reports all but `UNCACHED_TOKENS` of `tokens` as cached.
    pub fn build_response(self, id: &str, turn: &[Value], tokens: usize) -> Value {
        let cached = tokens.saturating_sub(UNCACHED_TOKENS);
        match self {
            Self::Chat => json!({
                "id": id, "object": "chat.completion", "created": 1, "model": MODEL,
                "choices": [{"index": 0, "message": turn[0], "finish_reason": "tool_calls"}],
                "usage": {
                    "prompt_tokens": tokens, "completion_tokens": OUTPUT_TOKENS, "total_tokens": tokens + OUTPUT_TOKENS,
                    "prompt_tokens_details": {"cached_tokens": cached},
                },
            }),
            Self::Messages => json!({
                "id": id, "type": "message", "role": "assistant", "model": MODEL,
                "content": turn[0]["content"], "stop_reason": "tool_use",
                "usage": {
                    "input_tokens": tokens - cached, "cache_read_input_tokens": cached, "output_tokens": OUTPUT_TOKENS,
                },
            }),
            Self::Responses => json!({
                "id": id, "object": "response", "created_at": 1, "model": MODEL, "status": "completed", "output": turn,
                "usage": {
                    "input_tokens": tokens, "output_tokens": OUTPUT_TOKENS, "total_tokens": tokens + OUTPUT_TOKENS,
                    "input_tokens_details": {"cached_tokens": cached},
                },
            }),
        }
    }

    /// Returns the history entries that a client appends for `response`, and the id of its tool call.
    pub fn extract_turn(self, response: &Value) -> Option<(Vec<Value>, String)> {
        let (turn, id) = match self {
            Self::Chat => {
                let message = &response["choices"][0]["message"];
                (vec![message.clone()], &message["tool_calls"][0]["id"])
            }
            Self::Messages => {
                let content = response["content"].as_array()?;
                (vec![json!({"role": "assistant", "content": content})], &content.last()?["id"])
            }
            Self::Responses => {
                let output = response["output"].as_array()?;
                (output.clone(), &output.last()?["call_id"])
            }
        };
        Some((turn, id.as_str()?.to_owned()))
    }
}
