//! An agent with random behaviour. Every text that it sends contains a unique marker, such as `~said:1f0c~`,
//! which the oracle looks for in the upstream body.

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

pub const MODEL: &str = "test-model";
/// The mean number of tool calls between two subagents.
const STEPS_PER_SUBAGENT: u8 = 12;

const CLOCK_FORMATS: [(&str, &str); 5] = [
    ("Current time: ", "%Y-%m-%dT%H:%M:%SZ"),
    ("It is now ", "%a %b %e %H:%M:%S UTC %Y"),
    ("Aktuelle Zeit: ", "%d.%m.%Y %H:%M"),
    ("Now: ", "%s"),
    ("当前时间：", "%Y年%m月%d日 %H:%M:%S"),
];

pub struct ClientRequest {
    pub body: String,
    pub tenant: u8,
    /// Identifies the conversation.
    pub conversation_id: u64,
    /// The system prompt line that contains the current time, and that line's label.
    pub clock: Option<(String, &'static str)>,
    /// The markers of messages that the client pruned or dropped from its sliding window, as opposed to redacted.
    pub pruned_markers: Vec<String>,
}

pub struct GeneratedReply {
    pub message: HistoryMessage,
    pub is_complete: bool,
}

#[derive(Clone)]
pub struct HistoryMessage {
    pub role: &'static str,
    pub text: String,
    /// The id of the tool call that this message makes or answers.
    pub call_id: Option<String>,
    pub reasoning: Option<String>,
}

#[derive(Clone)]
pub struct RandomClient {
    conversation_id: u64,
    tenant: u8,
    end_user: Option<u32>,
    /// Generates message text. A duplicate client starts with the same state, so it generates the same text
    /// until its actions differ.
    text_rng: Rng,
    behavior: ClientBehavior,
    rules: Vec<String>,
    /// The rules and tools that the "switch mode" action swaps in.
    inactive_mode: (Vec<String>, Vec<String>),
    tools: Vec<String>,
    history: Vec<HistoryMessage>,
    pruned_markers: Vec<String>,
    /// The actions taken so far, for failure messages.
    pub actions: Vec<&'static str>,
}

#[derive(Clone, Copy)]
struct ClientBehavior {
    clock: Option<(&'static str, &'static str)>,
    /// Where the clock line goes: 0 before the rules, 1 after them, 2 in a separate system message.
    clock_position: u8,
    shuffles_tools: bool,
    echoes_reasoning: bool,
    reuses_call_ids: bool,
    is_terse: bool,
    reserializes: bool,
    /// The client changes its system prompt, tools or history once in this many steps, on average.
    steps_per_change: u8,
}

fn generate_marker(kind: &str, rng: &mut Rng) -> String {
    format!("~{kind}:{:06x}~", rng.u32(..1 << 24))
}

fn generate_text(rng: &mut Rng, max_repeats: usize) -> String {
    format!("{}{}", generate_marker("said", rng), " and so on".repeat(rng.usize(..=max_repeats)))
}

fn generate_rule(rng: &mut Rng) -> String {
    format!("Always observe {}.", generate_marker("rule", rng))
}

impl HistoryMessage {
    fn new(role: &'static str, text: String, call_id: Option<String>) -> Self {
        Self { role, text, call_id, reasoning: None }
    }

    fn marker(&self) -> Option<String> {
        self.text.starts_with('~').then(|| self.text.split(' ').next().unwrap().into())
    }

    pub fn json(&self, is_reserialized: bool, with_reasoning: bool) -> Value {
        let Self { role, text, .. } = self;
        let mut message = match (*role, &self.call_id) {
            ("assistant", Some(id)) => {
                let arguments = match is_reserialized {
                    true => format!(r#"{{ "depth": 2, "for": "{text}" }}"#),
                    false => format!(r#"{{"for":"{text}","depth":2}}"#),
                };
                let call = json!({"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}});
                json!({"role": role, "content": is_reserialized.then_some(""), "tool_calls": [call]})
            }
            (_, Some(id)) => json!({"role": role, "tool_call_id": id, "content": text}),
            _ if is_reserialized => json!({"content": [{"type": "text", "text": text}], "role": role}),
            _ => json!({"role": role, "content": text}),
        };
        if let Some(reasoning) = self.reasoning.as_ref().filter(|_| with_reasoning) {
            message["reasoning_content"] = json!(reasoning);
        }
        message
    }
}

impl RandomClient {
    pub fn new(rng: &mut Rng) -> Self {
        let behavior = ClientBehavior {
            clock: rng.choice(CLOCK_FORMATS).filter(|_| rng.u8(..3) > 0),
            clock_position: rng.u8(..3),
            shuffles_tools: rng.u8(..3) == 0,
            echoes_reasoning: rng.u8(..3) == 0,
            reuses_call_ids: rng.bool(),
            is_terse: rng.u8(..4) == 0,
            reserializes: false,
            steps_per_change: rng.choice([2, 4, 10]).unwrap(),
        };
        let rules: Vec<_> = (0..3).map(|_| generate_rule(rng)).collect();
        let tools: Vec<_> = (0..4).map(|_| generate_marker("tool", rng)).collect();
        Self {
            conversation_id: rng.u64(..),
            tenant: 0,
            end_user: rng.bool().then(|| rng.u32(..)),
            text_rng: rng.fork(),
            behavior,
            inactive_mode: (vec![generate_rule(rng)], tools[1..].to_vec()),
            rules,
            tools,
            history: vec![HistoryMessage::new("user", generate_text(rng, 10), None)],
            pruned_markers: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// Returns a different client whose conversation starts with the same messages and replies.
    pub fn create_duplicate(&self, rng: &mut Rng) -> Self {
        let mut duplicate = Self { conversation_id: rng.u64(..), ..self.clone() };
        match rng.u8(..5) {
            0 => duplicate.tenant = rng.u8(1..),
            1 => duplicate.end_user = Some(rng.u32(..)),
            2 => duplicate.rules[0] = generate_rule(rng),
            3 => duplicate.rules.push(generate_rule(rng)),
            _ => {}
        }
        duplicate
    }

    /// Occasionally returns a subagent whose prompt is the argument of the latest tool call.
    pub fn spawn_subagent(&self, rng: &mut Rng) -> Option<Self> {
        let call = self.history.iter().nth_back(1)?;
        if call.call_id.is_none() || rng.u8(..STEPS_PER_SUBAGENT) != 0 {
            return None;
        }
        Some(Self {
            tenant: self.tenant,
            history: vec![HistoryMessage::new("user", call.text.clone(), None)],
            ..Self::new(rng)
        })
    }

    /// Returns the next request and the model's reply. The client may discard that reply from its history.
    pub fn step(&mut self, rng: &mut Rng, now: Timestamp) -> (ClientRequest, GeneratedReply) {
        let makes_change = rng.u8(..self.behavior.steps_per_change) == 0;
        if makes_change {
            let action = if rng.bool() { self.change_context(rng) } else { self.change_history(rng) };
            self.actions.push(action);
        }
        let outcome = if makes_change {
            "keep"
        } else {
            rng.choice(["side request", "regenerate", "disconnect"]).filter(|_| rng.u8(..8) == 0).unwrap_or("keep")
        };
        self.actions.push(outcome);
        let length = self.history.len();
        if outcome == "side request" {
            self.history.push(HistoryMessage::new("user", generate_text(rng, 4), None));
        }
        let request = self.build_request(rng, now);
        self.history.truncate(length);

        let text_rng = &mut self.text_rng;
        let call = text_rng.u8(..3) > 0 && !self.behavior.is_terse;
        let id = call.then(|| {
            if self.behavior.reuses_call_ids { "call_0".into() } else { format!("call_{:016x}", rng.u64(..)) }
        });
        let text = if self.behavior.is_terse { generate_marker("said", text_rng) } else { generate_text(text_rng, 8) };
        let message = HistoryMessage {
            reasoning: Some(generate_marker("thought", rng)),
            ..HistoryMessage::new("assistant", text, id.clone())
        };
        if outcome == "keep" || (outcome == "disconnect" && !call) {
            self.history.extend([
                message.clone(),
                HistoryMessage::new(if call { "tool" } else { "user" }, generate_text(text_rng, 60), id),
            ]);
        }
        (request, GeneratedReply { message, is_complete: outcome != "disconnect" })
    }

    fn change_context(&mut self, rng: &mut Rng) -> &'static str {
        let actions = [
            "add rule",
            "withdraw rule",
            "rewrite rule",
            "add tool",
            "withdraw tool",
            "switch mode",
            "reserialize",
            "toggle reasoning",
        ];
        let action = rng.choice(actions).unwrap();
        let (rule_index, tool_index) = (rng.usize(..self.rules.len()), rng.usize(..self.tools.len()));
        match action {
            "add rule" => self.rules.insert(rule_index + 1, generate_rule(rng)),
            "withdraw rule" if self.rules.len() > 1 => drop(self.rules.remove(rule_index)),
            "rewrite rule" => self.rules[rule_index] = generate_rule(rng),
            "add tool" => self.tools.insert(tool_index, generate_marker("tool", rng)),
            "withdraw tool" if self.tools.len() > 1 => drop(self.tools.remove(tool_index)),
            "switch mode" => {
                std::mem::swap(&mut self.rules, &mut self.inactive_mode.0);
                std::mem::swap(&mut self.tools, &mut self.inactive_mode.1);
            }
            "reserialize" => self.behavior.reserializes ^= true,
            "toggle reasoning" => self.behavior.echoes_reasoning ^= true,
            _ => return "nothing",
        }
        action
    }

    fn change_history(&mut self, rng: &mut Rng) -> &'static str {
        let action = rng.choice(["edit", "redact", "edit reply", "edit reasoning", "prune", "slide", "undo"]).unwrap();
        let (length, index) = (self.history.len(), rng.usize(..self.history.len()));
        match action {
            "edit" => self.history[index].text = generate_text(rng, 20),
            "redact" => self.history[index].text = "[redacted]".into(),
            "edit reply" if length > 2 => self.history[length - 2].text = generate_text(rng, 8),
            "edit reasoning" if self.behavior.echoes_reasoning && self.history[index].reasoning.is_some() => {
                self.history[index].reasoning = Some(generate_marker("own", rng));
            }
            "prune" => {
                for result in self.history[..index].iter_mut().filter(|message| message.role == "tool") {
                    self.pruned_markers.extend(result.marker());
                    result.text = "[Old result cleared]".into();
                }
            }
            "slide" if length > 6 => {
                for message in self.history.drain(1..3) {
                    self.pruned_markers.extend(message.marker());
                    self.pruned_markers.extend(message.reasoning);
                }
            }
            "undo" => self.history.truncate(index | 1),
            _ => return "nothing",
        }
        action
    }

    fn build_request(&self, rng: &mut Rng, now: Timestamp) -> ClientRequest {
        let ClientBehavior { clock, clock_position, reserializes, echoes_reasoning, .. } = self.behavior;
        let clock = clock.map(|(label, format)| (format!("{label}{}", now.strftime(format)), label));
        let mut lines = vec!["You work in a library.".to_owned()];
        lines.extend((0..24).map(|index| format!("Shelf {index} holds the books that were never asked for.")));
        lines.extend(self.rules.iter().cloned());
        let mut system = Vec::new();
        match (&clock, clock_position) {
            (None, _) => {}
            (Some((line, _)), 0) => lines.insert(1, line.clone()),
            (Some((line, _)), 1) => lines.push(line.clone()),
            (Some((line, _)), _) => system.push(line.clone()),
        }
        system.insert(0, lines.join("\n"));
        let system = system.into_iter().map(|text| HistoryMessage::new("system", text, None).json(reserializes, false));
        let history = self.history.iter().map(|message| message.json(reserializes, echoes_reasoning));

        let mut tools = self.tools.clone();
        if self.behavior.shuffles_tools {
            rng.shuffle(&mut tools);
        }
        let tools = tools.iter().map(|marker| {
            let (name, schema) = (marker.replace(['~', ':'], ""), json!({"type": "object", "properties": {}}));
            let description = format!("{marker}{}", " finds a book".repeat(8));
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}})
        });
        let (messages, tools): (Vec<_>, Vec<_>) = (system.chain(history).collect(), tools.collect());
        let mut body = json!({"model": MODEL, "messages": messages, "tools": tools});
        if let Some(user) = self.end_user {
            body["user"] = json!(user.to_string());
        }
        ClientRequest {
            body: body.to_string(),
            tenant: self.tenant,
            conversation_id: self.conversation_id,
            clock,
            pruned_markers: self.pruned_markers.clone(),
        }
    }
}
