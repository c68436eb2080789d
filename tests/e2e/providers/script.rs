//! The dialect-independent content of a mock's replies.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{as_array, as_str};

const DEFAULT_TOOL_CALL_COUNT: usize = 2;
const STREAM_CHUNK_CHARS: usize = 12;

/// The parts of a request that a script can inspect.
pub struct ScriptInput<'a> {
    pub body: &'a Value,
    /// The names of the tools that the request defines.
    pub tools: &'a [String],
    /// The tool results since the last assistant message without a tool call.
    pub results: &'a [String],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelReply {
    pub text: String,
    pub calls: Vec<ToolCall>,
    /// The reasoning text. If `None`, the mock generates one. It is omitted if empty, or if the request disables
    /// reasoning.
    pub reasoning: Option<String>,
    /// Truncates a streamed response after this many events.
    #[serde(rename = "cut_after")]
    pub truncate_after: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolCall {
    /// If empty, the mock generates a random id in the provider's format.
    #[serde(default)]
    pub id: String,
    pub name: String,
    /// JSON text, or the input of a free-form tool.
    pub arguments: String,
}

impl ModelReply {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn call(name: impl Into<String>, arguments: impl Into<String>) -> Self {
        let call = ToolCall { id: String::new(), name: name.into(), arguments: arguments.into() };
        Self { calls: vec![call], ..Self::default() }
    }

    /// Calls the first tool until there are `DEFAULT_TOOL_CALL_COUNT` results, then replies with text.
    pub fn tool_loop(input: &ScriptInput) -> Self {
        match input.tools.first() {
            Some(tool) if input.results.len() < DEFAULT_TOOL_CALL_COUNT => Self::call(tool, "{}"),
            _ => Self::text(super::generate_id("Finished, with reference ", 16)),
        }
    }

    /// Extracts the text, tool calls and reasoning from a recorded Chat `response`, in JSON or SSE.
    pub fn from_chat_response(response: &str) -> Self {
        let chunks = match serde_json::from_str::<Value>(response) {
            Ok(body) => vec![body],
            Err(_) => response.lines().filter_map(|line| line.strip_prefix("data:")?.parse().ok()).collect(),
        };
        let mut reply = Self::default();
        for choice in chunks.iter().map(|chunk| &chunk["choices"][0]) {
            let message = choice.get("message").unwrap_or(&choice["delta"]);
            reply.text += as_str(&message["content"]);
            if let Some(reasoning) = message["reasoning_content"].as_str().or(message["reasoning"].as_str()) {
                reply.reasoning.get_or_insert_default().push_str(reasoning);
            }
            for call in as_array(&message["tool_calls"]) {
                let index = call["index"].as_u64().map_or(reply.calls.len(), |index| index as usize);
                let [id, name, arguments] = [&call["id"], &call["function"]["name"], &call["function"]["arguments"]]
                    .map(|value| as_str(value).to_owned());
                match reply.calls.get_mut(index) {
                    Some(partial_call) => partial_call.arguments += &arguments,
                    None => reply.calls.push(ToolCall { id, name, arguments }),
                }
            }
        }
        reply
    }
}

/// Splits `text` into the chunks of a streamed response.
pub fn split_into_chunks(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(STREAM_CHUNK_CHARS).map(String::from_iter).collect()
}
