//! A turn: the request that the client sent, the request that went upstream, and the decisions between them.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CacheBreakpoint, CachePlan, Compaction, Dialect, Digest, EventId, Message, PersistentList, PromptPreamble, Reply,
    Tool, TurnReport,
};
use crate::json::Json;

/// One attempt to send one request. It references everything that the upstream body is projected from.
#[derive(Clone, Debug)]
pub struct Turn {
    pub id: EventId,
    /// The earlier turn that this one continues, repeats or branches from.
    pub parent_id: Option<EventId>,
    pub timestamp: Timestamp,
    pub lineage: Lineage,
    pub request: ClientRequest,
    pub plan: Plan,
    pub target: UpstreamTarget,
    pub options: ProjectionOptions,
    pub report: TurnReport,
}

/// The request as the client sent it.
#[derive(Clone, Debug)]
pub struct ClientRequest {
    pub dialect: Dialect,
    /// The body's top-level fields, in the client's order.
    pub fields: Arc<[RequestField]>,
    pub preamble: Arc<PromptPreamble>,
    pub messages: PersistentList<Message>,
    /// The hash chain of the canonical hashes of `messages`.
    pub prefix_hash: Digest,
    pub breakpoints: Vec<CacheBreakpoint>,
}

/// One top-level field of a request body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestField {
    /// The field's name, as a JSON string.
    pub key: Json,
    pub value: RequestFieldValue,
}

/// A field's value, or a placeholder for a value that is stored elsewhere in the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RequestFieldValue {
    Json(Json),
    /// The field holds the messages.
    Messages,
    /// The field holds the top-level system text.
    System,
    /// The field holds the list of tools, which may be empty.
    Tools,
    /// The field holds one user message as a plain string.
    Prompt,
}

/// The prompt to send upstream, with all repair decisions applied.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The client's preamble, or an earlier preamble that is pinned.
    pub preamble: Arc<PromptPreamble>,
    pub messages: PersistentList<PlannedMessage>,
    /// The hash chain of the planned messages as the model reads them. Prefix-bound reasoning is valid only under it.
    pub prefix_hash: Digest,
    /// The number of planned messages that an earlier request ended with. A cache entry may end at that position.
    pub reused_message_count: usize,
    /// The total cost so far, in input tokens, of sending prompt updates and text whose removal is deferred.
    pub accumulated_overhead_tokens: u64,
    /// The client's breakpoints. `PromptPosition::Message` indexes the planned messages.
    pub breakpoints: Vec<CacheBreakpoint>,
    /// The tools that the model may call. Set if the preamble keeps tools that the client removed.
    pub allowed_tools: Option<Vec<String>>,
    pub compaction: Option<Arc<Compaction>>,
    pub cache: CachePlan,
}

/// One message of a plan.
#[derive(Debug)]
pub struct PlannedMessage {
    pub message: Arc<Message>,
    pub reasoning: ReasoningSource,
    pub update: Option<PromptUpdate>,
    pub render_cache: RenderCache,
}

/// Selects the reasoning that is sent with an assistant message, if the profile accepts reasoning.
#[derive(Clone, Debug)]
pub enum ReasoningSource {
    /// The reasoning in the client's message, if any.
    AsSent,
    /// The reasoning of the reply that the client's message echoes.
    Restored(Arc<Reply>),
    /// No reasoning, because it came from another provider or is bound to a prefix that has changed.
    Withheld,
}

/// Tells the model how the client's preamble differs from the pinned one. It is attached to a user or tool message.
#[derive(Clone, Debug)]
pub struct PromptUpdate {
    /// Text to insert into the message: before a user's text, or after a tool result.
    pub inline_text: Option<String>,
    /// Text for a separate system message, before or after the message as the profile requires.
    pub system_text: Option<String>,
    /// Tools to add through the upstream's late-tool feature.
    pub added_tools: Vec<Arc<Tool>>,
    /// The client's preamble, which equals the pinned preamble with all updates up to this one applied.
    pub effective_preamble: Arc<PromptPreamble>,
    /// Whether the update also amends an earlier message. If so, it is kept only while that edit is deferred.
    pub amends_history: bool,
}

/// A turn's position in its session's tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub issuer: Issuer,
    pub relation: Relation,
    /// Whether the request provably continues the parent turn, so that repairs may use the parent's content.
    pub is_parent_verified: bool,
    /// The first turn of the conversation. A sub-agent or a title request starts a new conversation.
    pub root_turn_id: EventId,
    /// The earliest turn whose preamble differs from this turn's in clock values only.
    pub preamble_version: EventId,
    /// A hash of the end-user id in the body.
    pub end_user_hash: Option<Digest>,
    /// A hash of the client's own session header.
    pub client_session_hash: Option<Digest>,
    /// A cache routing key that is constant within a conversation, and is not derived from any id.
    pub affinity_key: Digest,
}

/// Who created a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Issuer {
    /// The client sent the request.
    Client,
    /// refrain sent the request to obtain a summary. Its relation is `Relation::Aside`.
    Summary,
    /// The turn holds an imported history and was never sent. Its relation is `Relation::Opening`.
    Import,
    /// refrain sent the request to renew its parent's cache entry. Its relation is `Relation::Aside`.
    Ping,
}

/// The position of a turn in its session's tree, relative to its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The first request of a conversation.
    Opening,
    /// The first request of a conversation that was started by a tool call in another conversation.
    Subagent,
    /// A request that follows the parent's reply.
    Continuation,
    /// A request with the same history as an earlier request: a retry or a regeneration.
    Repeat,
    /// A request that follows a reply which another request already followed: an undo or an edited prompt.
    Branch,
    /// A side request, such as a prompt suggestion, that does not advance the main conversation.
    Aside,
}

/// The issuer and the relation of a turn as one value, which is how the store and the `relation` key of
/// the JSON output represent them: the relation of a client's turn, and otherwise the issuer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TurnKind {
    Opening,
    Subagent,
    Continuation,
    Repeat,
    Branch,
    Aside,
    Summary,
    Import,
    Ping,
}

impl Lineage {
    pub fn to_kind(&self) -> TurnKind {
        match (self.issuer, self.relation) {
            (Issuer::Client, Relation::Opening) => TurnKind::Opening,
            (Issuer::Client, Relation::Subagent) => TurnKind::Subagent,
            (Issuer::Client, Relation::Continuation) => TurnKind::Continuation,
            (Issuer::Client, Relation::Repeat) => TurnKind::Repeat,
            (Issuer::Client, Relation::Branch) => TurnKind::Branch,
            (Issuer::Client, Relation::Aside) => TurnKind::Aside,
            (Issuer::Summary, _) => TurnKind::Summary,
            (Issuer::Import, _) => TurnKind::Import,
            (Issuer::Ping, _) => TurnKind::Ping,
        }
    }
}

impl TurnKind {
    /// The inverse of [`Lineage::to_kind`].
    pub fn into_parts(self) -> (Issuer, Relation) {
        match self {
            Self::Opening => (Issuer::Client, Relation::Opening),
            Self::Subagent => (Issuer::Client, Relation::Subagent),
            Self::Continuation => (Issuer::Client, Relation::Continuation),
            Self::Repeat => (Issuer::Client, Relation::Repeat),
            Self::Branch => (Issuer::Client, Relation::Branch),
            Self::Aside => (Issuer::Client, Relation::Aside),
            Self::Summary => (Issuer::Summary, Relation::Aside),
            Self::Import => (Issuer::Import, Relation::Opening),
            Self::Ping => (Issuer::Ping, Relation::Aside),
        }
    }
}

/// The route, upstream, profile and model that a request was sent to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpstreamTarget {
    pub route: String,
    /// Identifies the provider account. Signed reasoning is sent back only to the account that issued it.
    #[serde(rename = "upstream")]
    pub account_id: Digest,
    /// Identifies the prefix cache, if that differs from `account_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_id: Option<Digest>,
    /// The endpoint's URL, if the request could have gone to several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The model name that is sent instead of the client's. It is set if and only if `route` is a fallback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback_model: Option<String>,
    pub profile: String,
    /// A hash of the profile's text.
    pub profile_version: Digest,
    /// The model whose rules apply: the request's, or the one that its alias stands for.
    pub model: String,
    pub dialect: Dialect,
    pub mode: Mode,
}

impl UpstreamTarget {
    pub fn get_cache_id(&self) -> Digest {
        self.cache_id.unwrap_or(self.account_id)
    }
}

/// Selects which repairs are applied.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Mode {
    /// Forward the client's bytes, and report what `faithful` would have saved.
    Observe,
    /// Apply only repairs that preserve the prompt's meaning.
    #[default]
    Faithful,
    /// Also defer pruning, and send rewritten rules as prompt updates.
    Economy,
}

/// The inputs of a projection other than the turn's plan and the profile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProjectionOptions {
    #[serde(rename = "lessons")]
    pub constraints: BTreeSet<LearnedConstraint>,
    /// The number of summarized messages that are still sent after the summary.
    pub keep_recent: usize,
}

/// A constraint of an upstream and model that was learned from an error response.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LearnedConstraint {
    /// The upstream requires earlier reasoning to be sent back.
    NeedsReasoning,
    /// The upstream rejects messages that contain reasoning.
    RefusesReasoning,
    /// The upstream cannot verify signed or encrypted reasoning in this history. Applies to one conversation only.
    StaleReasoning,
    RefusesParameter(String),
    RenamesParameter {
        from: String,
        to: String,
    },
    RefusesMessageKey(String),
    RefusesPart(MediaType),
    RefusesDeveloperRole,
    RefusesLateSystem,
    #[serde(rename = "refuses-marks")]
    RefusesBreakpoints,
    /// The upstream accepts the request only in this dialect.
    #[serde(rename = "speaks")]
    RequiresDialect(Dialect),
    Requires(super::Requirement),
    /// The model does not accept this reasoning effort.
    RefusesEffort(String),
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum MediaType {
    Image,
    Audio,
    Video,
    File,
}

/// Caches the most recent rendering of its owner, together with a hash of the other inputs of that rendering.
#[derive(Default)]
pub struct RenderCache(Mutex<Option<(u64, Arc<dyn Any + Send + Sync>)>>);

impl RenderCache {
    /// Returns the cached value if it was computed for `input_hash`. Otherwise calls `compute` and caches the result.
    pub fn get_or_try_insert_with<T: Any + Send + Sync, E>(
        &self,
        input_hash: u64,
        compute: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let mut entry = self.0.lock();
        if let Some((cached_hash, cached_value)) = &*entry
            && *cached_hash == input_hash
            && let Ok(value) = cached_value.clone().downcast()
        {
            return Ok(value);
        }
        let value = Arc::new(compute()?);
        *entry = Some((input_hash, value.clone()));
        Ok(value)
    }
}

impl std::fmt::Debug for RenderCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RenderCache")
    }
}

impl PlannedMessage {
    pub fn new(message: Arc<Message>, reasoning: ReasoningSource, update: Option<PromptUpdate>) -> Self {
        Self { message, reasoning, update, render_cache: RenderCache::default() }
    }
}

impl ClientRequest {
    /// The top-level fields that reference a history stored at the upstream.
    pub const UPSTREAM_STATE_KEYS: [&str; 2] = ["previous_response_id", "conversation"];

    /// Returns the value of the top-level field `key`.
    pub fn get_field(&self, key: &str) -> Option<&Json> {
        RequestField::find_value(&self.fields, key)
    }

    /// Whether the request continues a history that is stored at the upstream.
    pub fn references_upstream_state(&self) -> bool {
        Self::UPSTREAM_STATE_KEYS.iter().any(|key| self.get_field(key).is_some_and(|id| !id.is_null_or_empty()))
    }

    /// Returns a plan that sends the request without any repair.
    pub fn to_unrepaired_plan(&self) -> Plan {
        let plan_message =
            |message: &Arc<Message>| Arc::new(PlannedMessage::new(message.clone(), ReasoningSource::AsSent, None));
        Plan {
            preamble: self.preamble.clone(),
            messages: self.messages.iter().map(plan_message).collect(),
            prefix_hash: self.prefix_hash,
            reused_message_count: 0,
            accumulated_overhead_tokens: 0,
            breakpoints: self.breakpoints.clone(),
            allowed_tools: None,
            compaction: None,
            cache: CachePlan::default(),
        }
    }
}

impl RequestField {
    /// Returns the value of the last JSON field in `fields` that is named `key`.
    pub fn find_value<'a>(fields: &'a [RequestField], key: &str) -> Option<&'a Json> {
        fields.iter().rev().find_map(|field| match &field.value {
            RequestFieldValue::Json(value) if field.key.equals_str(key) => Some(value),
            _ => None,
        })
    }
}
