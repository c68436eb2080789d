//! Generates synthetic conversations that cover every event type and every kind of change between turns.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use strum::EnumIter;
use uuid::Uuid;

use crate::json::Json;
use crate::transcript::CachePlan;
use crate::transcript::*;

/// 2026-01-01T00:00:00Z.
pub const START_TIME: Timestamp = Timestamp::constant(1_767_225_600, 0);

#[derive(Clone, Copy, Debug, EnumIter)]
pub enum ConversationStep {
    AppendExchange,
    AdvanceClock,
    ReorderTools,
    SlideWindow,
    EditMiddle,
    ChangeSettings,
    /// Continues from the turn before the last.
    Branch,
    SendImage,
    Compact,
    Checkpoint,
}

/// A deterministic generator: the same seed and steps produce the same events.
#[derive(Clone)]
pub struct ConversationGenerator {
    pub now: Timestamp,
    pub system: String,
    pub fields: Vec<RequestField>,
    pub tools: Vec<Arc<Tool>>,
    pub mode: Mode,
    pub cache_plan: CachePlan,
    seed: u64,
    id_counter: u64,
    preamble: Option<Arc<PromptPreamble>>,
    compaction: Option<Arc<Compaction>>,
    history: Vec<(Arc<Turn>, Arc<Reply>)>,
    events: Vec<Event>,
}

pub fn build_field(key: &str, value: serde_json::Value) -> RequestField {
    RequestField { key: key.into(), value: RequestFieldValue::Json(Json::from_value(&value)) }
}

pub fn build_tool(name: &str, json: serde_json::Value, has_credential: bool) -> Arc<Tool> {
    let (json, canonical_hash) = (Json::from_value(&json), Digest::from_parts(&[name.as_bytes()]));
    Arc::new(Tool {
        dialect: Dialect::Chat,
        json,
        name: name.into(),
        canonical_hash,
        has_credential,
        render_cache: RenderCache::default(),
    })
}

/// Builds a message. An assistant message whose `text` starts with `call` counts as having a random call id.
fn build_wire_message(role: Role, text: &str) -> WireMessage {
    let canonical_hash = Digest::from_parts(&[text.as_bytes()]);
    let is_assistant = role == Role::Assistant;
    let metadata = MessageMetadata {
        role,
        canonical_hash,
        response_fingerprint: is_assistant
            .then_some(ResponseFingerprint { digest: canonical_hash, has_random_call_id: text.starts_with("call") }),
        reasoning: is_assistant.then_some(ReasoningMetadata {
            text_hash: Some(canonical_hash),
            signature_hash: None,
            prompt_bytes: 9,
        }),
        call_id_hashes: vec![xxhash_rust::xxh3::xxh3_64(text.as_bytes()) | 1 << 63; is_assistant.into()],
        prompt_bytes: text.len() as u32,
    };
    WireMessage {
        dialect: Dialect::Chat,
        serialization: Serialization::Full(Json::from_value(&json!({"role": role, "content": text}))),
        metadata,
    }
}

impl ConversationGenerator {
    pub fn new(seed: u64) -> Self {
        let build_function_json =
            |name| json!({"type": "function", "function": {"name": name, "description": "Does it. ".repeat(60)}});
        let build_placeholder = |key: &str, value| RequestField { key: key.into(), value };
        Self {
            now: START_TIME + SignedDuration::from_secs(seed as i64),
            system: format!("It is 00:00. {}", "Be brief. ".repeat(300)),
            fields: vec![
                build_field("model", json!("small")),
                build_placeholder("messages", RequestFieldValue::Messages),
                build_placeholder("tools", RequestFieldValue::Tools),
            ],
            tools: ["read", "write", "search"].map(|name| build_tool(name, build_function_json(name), false)).into(),
            mode: Mode::Faithful,
            cache_plan: CachePlan::default(),
            seed,
            id_counter: 0,
            preamble: None,
            compaction: None,
            history: Vec::new(),
            events: Vec::new(),
        }
    }

    /// Returns a copy that continues the same conversation with different event ids, as another process would.
    pub fn clone_with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }

    /// Returns the lookup keys of a request that repeats the last reply.
    pub fn build_lookup_keys(&self) -> Vec<LookupKey> {
        let (turn, reply) = self.history.last().unwrap();
        LookupKey::for_assistant_message(&reply.message.wire_message, turn.request.prefix_hash).collect()
    }

    /// Generates the events of one request and its reply.
    pub fn generate_exchange(&mut self, question: &str, answer: &str) -> Vec<Event> {
        self.generate_turn(question, answer, |_, _| {})
    }

    pub fn generate_step(&mut self, step: ConversationStep) -> Vec<Event> {
        let (mut question, answer) =
            (format!("question {}", self.id_counter), format!("call {} {}", self.seed, self.id_counter));
        let context = self.get_or_create_preamble();
        match step {
            ConversationStep::AppendExchange | ConversationStep::SlideWindow | ConversationStep::EditMiddle => {}
            ConversationStep::AdvanceClock => {
                let base = match &context.system[0].serialization {
                    Serialization::Full(_) => context.system[0].clone(),
                    Serialization::Patched { base, .. } => base.clone(),
                };
                let patches = vec![BytePatch { range: 34..39, replacement: format!("{}:00", self.id_counter).into() }];
                let serialization = Serialization::Patched { base, patches };
                self.set_preamble(
                    Arc::new(WireMessage { serialization, ..build_wire_message(Role::System, &question) }),
                    context.tools.clone(),
                );
            }
            ConversationStep::ReorderTools => {
                self.set_preamble(context.system[0].clone(), context.tools.iter().rev().cloned().collect());
            }
            ConversationStep::ChangeSettings => {
                self.fields.insert(1, build_field(&question, json!([1.5, null])));
                self.mode = Mode::Economy;
            }
            ConversationStep::Branch => self.history.truncate(self.history.len().saturating_sub(1).max(1)),
            ConversationStep::SendImage => question = "QUJD".repeat(20_000),
            ConversationStep::Compact => self.generate_compaction(),
            ConversationStep::Checkpoint => {
                let action = SessionAction::Checkpoint {
                    message: MessageId(self.generate_id().0),
                    label: Some("before lunch".into()),
                };
                let command = SessionCommand { id: self.generate_id(), timestamp: self.now, action };
                self.events.push(Event::Command(Arc::new(command)));
            }
        }
        self.generate_turn(&question, &answer, |generator, messages| match step {
            ConversationStep::SlideWindow if messages.len() > 2 => drop(messages.drain(..2)),
            ConversationStep::EditMiddle => {
                let middle = messages.len() / 2;
                messages[middle] = generator.generate_message(Some(messages[middle].id), Role::User, "edited");
            }
            _ => {}
        })
    }

    fn generate_id(&mut self) -> EventId {
        self.id_counter += 1;
        EventId(Uuid::from_bytes(Digest::from_parts(&[&self.seed.to_le_bytes(), &self.id_counter.to_le_bytes()]).0))
    }

    fn generate_message(&mut self, revised: Option<MessageId>, role: Role, text: &str) -> Arc<Message> {
        let event_id = self.generate_id();
        let message = Arc::new(Message {
            event_id,
            id: revised.unwrap_or(MessageId(event_id.0)),
            wire_message: build_wire_message(role, text).into(),
        });
        // Every second reply embeds its message instead of referring to a separate event.
        if role != Role::Assistant || self.history.len().is_multiple_of(2) {
            self.events.push(Event::Message(message.clone()));
        }
        message
    }

    fn get_or_create_preamble(&mut self) -> Arc<PromptPreamble> {
        let create_preamble = |generator: &mut Self| {
            generator
                .set_preamble(build_wire_message(Role::System, &generator.system).into(), generator.tools[..].into())
        };
        self.preamble.clone().unwrap_or_else(|| create_preamble(self))
    }

    fn set_preamble(&mut self, system: Arc<WireMessage>, tools: Arc<[Arc<Tool>]>) -> Arc<PromptPreamble> {
        let context = PromptPreamble {
            id: self.generate_id(),
            system: vec![system],
            is_system_top_level: false,
            tools,
            render_cache: RenderCache::default(),
        };
        let context = self.preamble.insert(Arc::new(context)).clone();
        self.events.push(Event::Preamble(context.clone()));
        context
    }

    fn generate_compaction(&mut self) {
        let summary = self.generate_message(None, Role::User, "So far, so good.");
        let compaction = Arc::new(Compaction {
            id: self.generate_id(),
            timestamp: self.now,
            first_message_id: summary.id,
            last_message_id: MessageId(self.generate_id().0),
            prefix_hash: summary.wire_message.metadata.canonical_hash,
            keep_recent: Some(2),
            truncated_results: vec![self.generate_message(Some(summary.id), Role::Tool, "cut")],
            summary,
        });
        self.events.push(Event::Compaction(compaction.clone()));
        self.compaction = Some(compaction);
    }

    fn generate_turn(
        &mut self,
        question: &str,
        answer: &str,
        edit: impl FnOnce(&mut Self, &mut Vec<Arc<Message>>),
    ) -> Vec<Event> {
        let (preamble, last) = (self.get_or_create_preamble(), self.history.last().cloned());
        let parent = last.as_ref().map(|(turn, _)| &**turn);
        let earlier_messages =
            last.iter().flat_map(|(turn, reply)| turn.request.messages.iter().chain([&reply.message]));
        let mut messages: Vec<_> =
            earlier_messages.cloned().chain([self.generate_message(None, Role::User, question)]).collect();
        edit(self, &mut messages);
        let prefix_hash = messages.iter().fold(Digest::default(), |prefix_hash, message| {
            prefix_hash.chain_with(message.wire_message.metadata.canonical_hash)
        });
        let mark = CacheBreakpoint {
            position: PromptPosition::Message(messages.len()),
            path: vec![0],
            key: "mark".into(),
            value: Json::NULL,
        };
        let request = ClientRequest {
            dialect: Dialect::Chat,
            fields: self.fields[..].into(),
            preamble,
            messages: messages.into_iter().collect(),
            prefix_hash,
            breakpoints: vec![mark],
        };
        let (id, root_turn_id) = (self.generate_id(), parent.map(|parent| parent.lineage.root_turn_id));
        let relation = if parent.is_some() { Relation::Continuation } else { Relation::Opening };
        let (root_turn_id, affinity_key) = (root_turn_id.unwrap_or(id), Digest([7; 16]));
        let turn = Arc::new(Turn {
            id,
            parent_id: parent.map(|parent| parent.id),
            timestamp: self.now,
            lineage: Lineage {
                issuer: Issuer::Client,
                relation,
                is_parent_verified: true,
                root_turn_id,
                preamble_version: root_turn_id,
                end_user_hash: None,
                client_session_hash: None,
                affinity_key,
            },
            plan: self.build_plan(&request, last.as_ref()),
            request,
            target: UpstreamTarget {
                route: "local".into(),
                account_id: Digest([1; 16]),
                cache_id: None,
                endpoint: None,
                fallback_model: None,
                profile: "generic".into(),
                profile_version: Digest([2; 16]),
                model: "small".into(),
                dialect: Dialect::Chat,
                mode: self.mode,
            },
            options: ProjectionOptions { keep_recent: self.fields.len(), ..ProjectionOptions::default() },
            report: build_report(),
        });
        self.events.push(Event::Turn(turn.clone()));
        self.now += SignedDuration::from_micros(1_500);
        let reply = Arc::new(Reply {
            message: self.generate_message(None, Role::Assistant, answer),
            id: self.generate_id(),
            turn_id: id,
            timestamp: self.now,
            finish_status: FinishStatus::Finished,
            usage: Usage {
                prompt_tokens: Some(1100),
                cached_tokens: Some(880),
                output_tokens: Some(20),
                ..Usage::default()
            },
            response_id: self.compaction.as_ref().map(|_| format!("resp_{id}")),
            quote_hashes: self.compaction.iter().map(|compaction| compaction.prefix_hash).collect(),
        });
        self.events.push(Event::Reply(reply.clone()));
        self.history.push((turn, reply));
        std::mem::take(&mut self.events)
    }

    /// Builds a plan that reuses the parent's planned messages, restores its reply's reasoning, and adds a prompt
    /// update if the preamble changed.
    fn build_plan(&self, asked: &ClientRequest, last: Option<&(Arc<Turn>, Arc<Reply>)>) -> Plan {
        let Some((parent, reply)) = last else { return asked.to_unrepaired_plan() };
        let parent_messages: std::collections::HashMap<_, _> = parent
            .plan
            .messages
            .iter()
            .map(|planned_message| (planned_message.message.event_id, planned_message))
            .collect();
        let slot = |message: &Arc<Message>| {
            if let Some(&slot) = parent_messages.get(&message.event_id) {
                return slot.clone();
            }
            let is_last_reply = message.id == reply.message.id;
            let note = (!is_last_reply && parent.request.preamble.id != asked.preamble.id).then(|| PromptUpdate {
                inline_text: Some("It is later.".into()),
                system_text: None,
                added_tools: self.tools[..self.compaction.iter().len()].into(),
                effective_preamble: asked.preamble.clone(),
                amends_history: true,
            });
            let reasoning =
                if is_last_reply { ReasoningSource::Restored(reply.clone()) } else { ReasoningSource::Withheld };
            Arc::new(PlannedMessage::new(message.clone(), reasoning, note))
        };
        Plan {
            preamble: parent.plan.preamble.clone(),
            messages: asked.messages.iter().map(slot).collect(),
            prefix_hash: asked.prefix_hash.chain_with(asked.prefix_hash),
            reused_message_count: parent.plan.messages.len(),
            accumulated_overhead_tokens: self.id_counter,
            breakpoints: Vec::new(),
            allowed_tools: self.compaction.as_ref().map(|_| vec!["read".into()]),
            compaction: self.compaction.clone(),
            cache: self.cache_plan.clone(),
        }
    }
}

/// Builds a report that costs 1,000 tokens directly and 280 as projected, at two dollars per million tokens.
fn build_report() -> TurnReport {
    let build_estimate = |cached_tokens| CacheEstimate {
        prompt_tokens: 1000,
        matched_tokens: cached_tokens,
        cacheable_tokens: cached_tokens,
        cached_tokens,
        cache_write_tokens: 0,
    };
    TurnReport {
        cache_break: Some(CacheBreak { position: PromptPosition::System(0), cause: Cause::Clock, tokens_lost: 150 }),
        repairs: vec![Repair::ToolOrder],
        direct: build_estimate(0),
        projected: build_estimate(800),
        bytes_per_token: 3.7,
        prices: Prices { input: Some(2.0), ..Prices::default() },
        ..TurnReport::default()
    }
}
