//! Tests of conversation repairs through the real binary, with one example for each rule.

mod economy;
mod faithful;
mod reasoning;
mod record;
mod refusals;
mod relocation;
mod scheduled;
mod sessions;

use std::cell::Cell;

use serde_json::{Value, json};
use uuid::Uuid;

use crate::support::{CHAT_PATH, MockResponse, MockUpstream, Proxy, ProxyBuilder, TestResponse, proxy::API_KEY};

/// A proxy in front of a mock upstream.
struct RepairFixture {
    proxy: Proxy,
    upstream: MockUpstream,
}

/// A client in a tool loop. Tests change its fields between steps.
#[derive(Clone)]
struct ToolLoopAgent {
    /// The variable part of the system prompt, which precedes a long constant part.
    preamble: String,
    tools: Vec<Value>,
    messages: Vec<Value>,
    /// Other fields of the body.
    fields: Value,
    key: &'static str,
    drops_reasoning: bool,
}

/// One request as the client sent it and as the upstream received it, with its response.
#[derive(Debug)]
struct Exchange {
    client_body: Value,
    upstream_body: Value,
    response: TestResponse,
    /// The reasoning text in the model's reply.
    reasoning: String,
}

impl RepairFixture {
    fn new(profile: &str, args: &[&str]) -> Self {
        Self::launch(|launch| launch.args(["--profile", profile]).args(args.iter().copied()))
    }

    /// Starts a proxy whose profile has the TOML source `profile`.
    fn with_profile_toml(profile: &str, args: &[&str]) -> Self {
        Self::launch(|launch| {
            launch.file("own.toml", profile).args(["--profile", "own.toml"]).args(args.iter().copied())
        })
    }

    fn launch(configure: impl FnOnce(ProxyBuilder) -> ProxyBuilder) -> Self {
        let upstream = MockUpstream::start();
        Self { proxy: configure(Proxy::with_upstream(&upstream.url())).start(), upstream }
    }

    /// Sends a request that the model answers with a tool call, and appends the call and a result to the history.
    #[track_caller]
    fn send_tool_step(&self, agent: &mut ToolLoopAgent) -> Exchange {
        let id = format!("call_{}", Uuid::new_v4().simple());
        self.send_tool_step_with(agent, &id, r#"{"plant":"fern","depth":2}"#)
    }

    #[track_caller]
    fn send_tool_step_with(&self, agent: &mut ToolLoopAgent, id: &str, arguments: &str) -> Exchange {
        let call = json!({"id": id, "type": "function", "function": {"name": "water", "arguments": arguments}});
        let result = json!({"role": "tool", "tool_call_id": id, "content": generate_unique_text(12)});
        self.send_step(agent, json!({"role": "assistant", "content": null, "tool_calls": [call]}), result)
    }

    /// Sends a request that the model answers with text, and appends that text and a new user message to the
    /// history.
    #[track_caller]
    fn send_text_step(&self, agent: &mut ToolLoopAgent) -> Exchange {
        self.send_text_step_with(agent, &generate_unique_text(2))
    }

    #[track_caller]
    fn send_text_step_with(&self, agent: &mut ToolLoopAgent, text: &str) -> Exchange {
        self.send_step(
            agent,
            json!({"role": "assistant", "content": text}),
            build_user_message(&generate_unique_text(1)),
        )
    }

    #[track_caller]
    fn send_step(&self, agent: &mut ToolLoopAgent, without_reasoning: Value, next: Value) -> Exchange {
        let (client_body, reasoning, mut message) =
            (agent.build_body(), generate_unique_text(1), without_reasoning.clone());
        message["reasoning_content"] = json!(reasoning);
        self.upstream.enqueue(MockResponse::chat_message(&message));
        let response = self.proxy.post(CHAT_PATH).bearer_token(agent.key).json(&client_body).send().assert_ok();
        agent.messages.extend([if agent.drops_reasoning { without_reasoning } else { message }, next]);
        Exchange { client_body, upstream_body: self.upstream.last_request().json(), response, reasoning }
    }

    /// Runs four tool steps and one text step, so that the next request ends with a user message.
    #[track_caller]
    fn warm_up(&self, agent: &mut ToolLoopAgent) -> Exchange {
        (0..4).for_each(|_| drop(self.send_tool_step(agent)));
        self.send_text_step(agent)
    }
}

impl ToolLoopAgent {
    fn new(preamble: &str) -> Self {
        Self {
            preamble: preamble.into(),
            tools: ["water", "prune", "repot"].map(build_tool).into(),
            messages: vec![build_user_message(&generate_unique_text(1))],
            fields: json!({}),
            key: API_KEY,
            drops_reasoning: false,
        }
    }

    fn dropping_reasoning(preamble: &str) -> Self {
        Self { drops_reasoning: true, ..Self::new(preamble) }
    }

    fn build_body(&self) -> Value {
        let fixed: Vec<_> = (0..30).map(|index| format!("Bed {index} gets its water before the sun is up.")).collect();
        let system = format!("You tend a greenhouse.\n{}\n{}", self.preamble, fixed.join("\n"));
        let messages = [&[json!({"role": "system", "content": system})], &self.messages[..]].concat();
        let mut body = json!({"model": "test-model", "messages": messages, "tools": self.tools});
        body.as_object_mut().unwrap().extend(self.fields.as_object().unwrap().clone());
        body
    }

    fn set_content(&mut self, message: usize, text: &str) {
        self.messages[message]["content"] = json!(text);
    }
}

impl Exchange {
    fn messages(&self) -> &[Value] {
        self.upstream_body["messages"].as_array().unwrap()
    }

    /// Returns the text of the upstream message that is `offset` positions before the last one.
    fn text_from_end(&self, offset: usize) -> &str {
        self.messages().iter().nth_back(offset).unwrap()["content"].as_str().unwrap()
    }

    fn upstream_contains(&self, text: &str) -> bool {
        self.upstream_body.to_string().contains(text)
    }

    fn session(&self) -> &str {
        self.response.header("x-refrain-session").unwrap()
    }

    fn break_cause(&self) -> Option<&str> {
        self.response.header("x-refrain-break")
    }

    /// Asserts that the upstream prompt of `earlier` is a prefix of this upstream prompt.
    #[track_caller]
    fn assert_extends(self, earlier: &Exchange) -> Self {
        assert_eq!(self.upstream_body["tools"].to_string(), earlier.upstream_body["tools"].to_string());
        for (index, message) in earlier.messages().iter().enumerate() {
            assert_eq!(self.messages()[index].to_string(), message.to_string(), "message {index}");
        }
        self
    }

    /// Asserts that the tools and messages were forwarded as the client sent them.
    #[track_caller]
    fn assert_unmodified(self) -> Self {
        assert_eq!(
            (&self.upstream_body["tools"], &self.upstream_body["messages"]),
            (&self.client_body["tools"], &self.client_body["messages"])
        );
        self
    }

    #[track_caller]
    fn assert_break(self, cause: &str) -> Self {
        assert_eq!(self.break_cause(), Some(cause));
        self.assert_unmodified()
    }
}

fn build_user_message(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn build_tool(name: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"plant": {"type": "string"}, "depth": {"type": "integer"}}});
    json!({"type": "function", "function": {"name": name, "description": format!("Will {name} a plant."), "parameters": schema}})
}

/// Generates text that is unique within the test.
fn generate_unique_text(sentences: usize) -> String {
    thread_local!(static SENTENCE_COUNT: Cell<u32> = const { Cell::new(0) });
    let sentence = |_| {
        format!(
            "The seedlings in this tray have come up well, all {} of them.",
            SENTENCE_COUNT.replace(SENTENCE_COUNT.get() + 1)
        )
    };
    (0..sentences).map(sentence).collect::<Vec<_>>().join(" ")
}

fn format_clock_line(minute: usize) -> String {
    format!("Current time: 2027-03-08T{:02}:{:02}:00Z", 10 + minute / 60, minute % 60)
}

fn format_update(lines: &str) -> String {
    format!("<system-update>\n{lines}\n</system-update>")
}

/// Formats the prompt update that announces `line` as added at the end of the preamble.
fn format_addition(line: &str) -> String {
    format_update(&format!(
        "Added:\nYou tend a greenhouse.\n{line}\n(just before \"Bed 0 gets its water before the sun is up.\")"
    ))
}
