//! The client side of a conversation. It starts with a history of a given size, and each step adds a tool call
//! and its result. History entries are serialized once, so that the driver uses little CPU.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fastrand::Rng;
use memchr::memmem;
use serde_json::{Value, json};

use crate::dialect::Dialect;
use crate::text::{self, Alphabet};
use crate::{KB, upstream};

const RESULT_BYTES: usize = 2 * KB;
const TASK_BYTES: usize = 200;
const IMAGE_BYTES: usize = 24 * KB;
const MAX_SYSTEM_BYTES: usize = 8 * KB;
const TOOL_DESCRIPTION_BYTES: usize = 780;
const REQUEST_BYTES_PER_TOOL: usize = 13 * KB;
const MAX_TOOL_COUNT: usize = 30;
const MIN_WARM_REQUESTS: usize = 2;
const MAX_WARM_REQUESTS: usize = 40;

#[derive(Clone, Copy, Default)]
pub struct Workload {
    /// The size of a conversation's first request.
    pub bytes: usize,
    pub dialect: Dialect,
    pub alphabet: Alphabet,
    /// `stream` and `behavior` are supported only with `Dialect::Chat`.
    pub stream: bool,
    pub behavior: Option<ClientBehavior>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ClientBehavior {
    MovesClock,
    ShufflesTools,
    /// Every second request serializes the whole history with reversed keys and indentation.
    ReserializesHistory,
    DropsReasoning,
    /// Each step replaces the oldest remaining tool result with a placeholder.
    PrunesResults,
    /// Most of the history is images.
    SendsImages,
}

pub struct Agent {
    workload: Workload,
    rng: Rng,
    system: String,
    tools: Vec<String>,
    history: Vec<HistoryEntry>,
    step_count: usize,
}

struct HistoryEntry {
    json: String,
    reserialized: Option<String>,
    /// The tool call id, if this entry is a tool result that has not been pruned.
    call_id: Option<String>,
}

impl Workload {
    pub fn with_size(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// Returns the number of warm requests per conversation, limited so that the history stays near `bytes`.
    pub fn warm_request_count(&self) -> usize {
        (self.bytes / (2 * RESULT_BYTES)).clamp(MIN_WARM_REQUESTS, MAX_WARM_REQUESTS)
    }
}

impl Agent {
    pub fn new(workload: Workload) -> Self {
        let Workload { bytes, dialect, alphabet, .. } = workload;
        // As in a real agent, all conversations share the system prompt and tools. A 400 KB request has 30 KB of
        // tools.
        let shared_rng = &mut Rng::with_seed(1);
        let system = alphabet.generate_text(shared_rng, (bytes / 8).min(MAX_SYSTEM_BYTES));
        let build_tool = |index| {
            let description = alphabet.generate_text(shared_rng, TOOL_DESCRIPTION_BYTES);
            alphabet.escape_json(dialect.build_tool(index, &description).to_string())
        };
        let tool_count = (bytes / REQUEST_BYTES_PER_TOOL).clamp(1, MAX_TOOL_COUNT);
        let tools: Vec<String> = (0..tool_count).map(build_tool).collect();
        let mut size = system.len() + tools.concat().len();

        let mut agent = Self { workload, rng: Rng::new(), system, tools, history: Vec::new(), step_count: 0 };
        let task = alphabet.generate_text(&mut agent.rng, TASK_BYTES);
        size += agent.push(json!({"role": "user", "content": task}), None);
        while size + RESULT_BYTES < bytes {
            let id = text::generate_id("call_");
            size += agent.add_step(dialect.build_turn(&id, None), id);
            if workload.behavior == Some(ClientBehavior::SendsImages) {
                let url = text::generate_image_url(&mut agent.rng, IMAGE_BYTES);
                let image = json!({"type": "image_url", "image_url": {"url": url}});
                size += agent.push(json!({"role": "user", "content": [image]}), None);
            }
        }
        agent
    }

    /// Creates an agent whose history ends with the user message `task`.
    pub fn with_task(workload: Workload, task: &str) -> Self {
        let mut agent = Self::new(workload);
        agent.push(json!({"role": "user", "content": task}), None);
        agent
    }

    pub fn build_request(&mut self) -> Bytes {
        let Workload { dialect, alphabet, stream, behavior, bytes } = self.workload;
        let mut system = self.system.clone();
        match behavior {
            Some(ClientBehavior::MovesClock) => {
                let (minute, second) = (self.step_count / 60, self.step_count % 60);
                system.insert_str(0, &format!("Current time: 2027-03-01T09:{minute:02}:{second:02}Z\n"));
            }
            Some(ClientBehavior::ShufflesTools) => self.rng.shuffle(&mut self.tools),
            _ => {}
        }
        let mut body = String::with_capacity(bytes * 3 / 2);
        body += &alphabet.escape_json(dialect.build_request_prefix(&system, stream));
        for entry in &self.history {
            let is_odd_step = self.step_count % 2 == 1;
            body += match &entry.reserialized {
                Some(reserialized) if is_odd_step => reserialized,
                _ => &entry.json,
            };
            body.push(',');
        }
        body.pop();
        body += &format!(r#"],"tools":[{}]}}"#, self.tools.join(","));
        body.into()
    }

    /// Appends the assistant turn in `response` to the history, followed by a result for its tool call.
    pub fn append_response(&mut self, response: &[u8]) -> Result<()> {
        let Workload { dialect, stream, behavior, .. } = self.workload;
        let extracted = if stream {
            extract_streamed_turn(response)?
        } else {
            dialect.extract_turn(&serde_json::from_slice(response)?)
        };
        let (mut turn, id) = extracted.context("the response has no tool call")?;
        if behavior == Some(ClientBehavior::DropsReasoning) {
            turn = dialect.build_turn(&id, None);
        }
        self.add_step(turn, id);
        self.step_count += 1;
        if behavior == Some(ClientBehavior::PrunesResults)
            && let Some((id, entry)) = self.history.iter_mut().find_map(|entry| Some((entry.call_id.take()?, entry)))
        {
            entry.json = dialect.build_tool_result(&id, "[cleared]").to_string();
        }
        Ok(())
    }

    /// Appends `turn` and a result for the tool call `id`. Returns the number of bytes added.
    fn add_step(&mut self, turn: Vec<Value>, id: String) -> usize {
        let output = self.workload.alphabet.generate_text(&mut self.rng, RESULT_BYTES);
        let turn_bytes: usize = turn.into_iter().map(|entry| self.push(entry, None)).sum();
        turn_bytes + self.push(self.workload.dialect.build_tool_result(&id, &output), Some(id))
    }

    fn push(&mut self, entry: Value, call_id: Option<String>) -> usize {
        let reserialized = match &entry {
            Value::Object(fields) if self.workload.behavior == Some(ClientBehavior::ReserializesHistory) => {
                let reversed = Value::Object(fields.clone().into_iter().rev().collect());
                Some(format!("{reversed:#}"))
            }
            _ => None,
        };
        let json = self.workload.alphabet.escape_json(entry.to_string());
        let bytes = json.len();
        self.history.push(HistoryEntry { json, reserialized, call_id });
        bytes
    }
}

/// Extracts the assistant turn and its call id by substring search. Parsing every event would take CPU time
/// from the proxy under test.
fn extract_streamed_turn(stream: &[u8]) -> Result<Option<(Vec<Value>, String)>> {
    ensure!(stream.trim_ascii_end().ends_with(b"[DONE]"), "the stream ended before its [DONE] event");
    let Some(start) = memmem::rfind(stream, b"\"call_") else { return Ok(None) };
    let id: String =
        stream[start + 1..].iter().take_while(|byte| **byte != b'"').map(|byte| char::from(*byte)).collect();
    let reasoning = upstream::REASONING_DELTA.repeat(memmem::find_iter(stream, upstream::REASONING_DELTA).count());
    Ok(Some((Dialect::Chat.build_turn(&id, Some(&reasoning)), id)))
}
