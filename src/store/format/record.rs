//! The stored records. They are serialised by position, so any change to the order or types of their fields
//! and variants requires a new format. Renaming is safe.
//!
//! Values that are likely to gain fields are embedded as JSON, where a new field needs only a default: reports,
//! targets, options, usage, actions, session statistics and learned constraints.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::delta::ListDelta;
use crate::transcript::{self, Digest, EventId, MessageId, SessionId};

/// The part of a log entry that the index tables and other processes read.
#[derive(Serialize, Deserialize)]
pub enum LogEntryHeader {
    Events {
        keys: Vec<Digest>,
        /// The blobs that the session did not refer to before this entry.
        new_blobs: Vec<Digest>,
        stats: Bytes,
    },
    Deleted(Vec<SessionId>),
    Constraints {
        scope: Digest,
        constraints: Bytes,
    },
}

/// An observation for a prefix index. Since format 2, a list of these follows a `LogEntryHeader::Events`.
#[derive(Serialize, Deserialize)]
pub struct ObservationRecord {
    /// A hash of the tenant, the upstream account and the model.
    pub index_key: Digest,
    pub json: Bytes,
}

#[derive(Serialize, Deserialize)]
pub enum EventRecord {
    Message(MessageRecord),
    Preamble(PreambleRecord),
    Turn(Box<TurnRecord>),
    Reply(ReplyRecord),
    Compaction(CompactionRecord),
    Command {
        id: EventId,
        timestamp: TimestampRecord,
        action: Bytes,
    },
    /// Since format 2: a turn, and its `CachePlan` as JSON.
    TurnWithCachePlan(Box<TurnRecord>, Bytes),
    /// Since format 2: a `TurnFailure` as JSON.
    Failure(Bytes),
}

/// Seconds and nanoseconds since the Unix epoch.
pub type TimestampRecord = (i64, i32);

#[derive(Serialize, Deserialize)]
pub enum RecordLink<T> {
    /// The id of an earlier event. For a message, this may be the id of the reply that contains it.
    Event(EventId),
    /// A value that is not stored as a separate event.
    Inline(Box<T>),
}

#[derive(Serialize, Deserialize)]
pub struct MessageRecord {
    pub event_id: EventId,
    /// `None` for the first revision of a message, whose id equals its event id.
    pub id: Option<MessageId>,
    pub wire_message: WireMessageRecord,
}

#[derive(Serialize, Deserialize)]
pub enum WireMessageRecord {
    Blob(Digest),
    Full(MetadataRecord, Bytes),
    Patched(MetadataRecord, Box<WireMessageRecord>, Vec<(usize, usize, Bytes)>),
}

#[derive(Serialize, Deserialize)]
pub struct MetadataRecord {
    pub dialect: DialectRecord,
    pub role: RoleRecord,
    pub canonical_hash: Digest,
    pub response_fingerprint: Option<(Digest, bool)>,
    pub reasoning: Option<(Option<Digest>, Option<Digest>, u32)>,
    pub call_id_hashes: Vec<u64>,
    pub prompt_bytes: u32,
}

#[derive(Serialize, Deserialize)]
pub enum BlobRecord {
    Message(MetadataRecord, Bytes),
    Tool { dialect: DialectRecord, json: Bytes, name: String, canonical_hash: Digest, has_credential: bool },
}

#[derive(Serialize, Deserialize)]
pub struct PreambleRecord {
    pub id: EventId,
    pub system: Vec<WireMessageRecord>,
    pub is_system_top_level: bool,
    /// The earlier preamble whose tool list is the base of the delta `tools`.
    pub base_id: Option<EventId>,
    pub tools: ListDelta<Digest>,
}

/// A turn. Its lists are deltas against the parent turn's, and a `target` or `options` of `None` equals the
/// parent's.
#[derive(Serialize, Deserialize)]
pub struct TurnRecord {
    pub id: EventId,
    pub parent_id: Option<EventId>,
    pub timestamp: TimestampRecord,
    pub kind: TurnKindRecord,
    pub is_parent_verified: bool,
    /// `None` if it equals the parent turn's.
    pub lineage: Option<LineageRecord>,
    pub request: RequestRecord,
    pub plan: PlanRecord,
    pub target: Option<Bytes>,
    pub options: Option<Bytes>,
    pub report: Bytes,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct LineageRecord {
    pub root_turn_id: EventId,
    pub preamble_version: EventId,
    pub end_user_hash: Option<Digest>,
    pub client_session_hash: Option<Digest>,
    pub affinity_key: Digest,
}

#[derive(Serialize, Deserialize)]
pub struct RequestRecord {
    pub dialect: DialectRecord,
    pub fields: ListDelta<(Bytes, FieldValueRecord)>,
    pub preamble: RecordLink<PreambleRecord>,
    pub messages: ListDelta<RecordLink<MessageRecord>>,
    pub prefix_hash: Digest,
    pub breakpoints: Vec<BreakpointRecord>,
}

#[derive(Serialize, Deserialize)]
pub enum FieldValueRecord {
    Json(Bytes),
    Messages,
    System,
    Tools,
    Prompt,
}

#[derive(Serialize, Deserialize)]
pub struct BreakpointRecord {
    pub position: PromptPositionRecord,
    pub path: Vec<u32>,
    pub key: Bytes,
    pub value: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct PlanRecord {
    pub preamble: RecordLink<PreambleRecord>,
    pub messages: ListDelta<PlannedMessageRecord>,
    pub prefix_hash: Digest,
    pub reused_message_count: usize,
    pub accumulated_overhead_tokens: u64,
    /// `None` if they equal those of the client's request.
    pub breakpoints: Option<Vec<BreakpointRecord>>,
    pub allowed_tools: Option<Vec<String>>,
    pub compaction: Option<RecordLink<CompactionRecord>>,
}

#[derive(Serialize, Deserialize)]
pub struct PlannedMessageRecord {
    pub message: RecordLink<MessageRecord>,
    pub reasoning: ReasoningSourceRecord,
    pub update: Option<Box<PromptUpdateRecord>>,
}

#[derive(Serialize, Deserialize)]
pub enum ReasoningSourceRecord {
    AsSent,
    Restored(RecordLink<ReplyRecord>),
    Withheld,
}

#[derive(Serialize, Deserialize)]
pub struct PromptUpdateRecord {
    pub inline_text: Option<String>,
    pub system_text: Option<String>,
    pub added_tools: Vec<Digest>,
    pub effective_preamble: RecordLink<PreambleRecord>,
    pub amends_history: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ReplyRecord {
    pub id: EventId,
    pub turn_id: EventId,
    pub timestamp: TimestampRecord,
    pub message: RecordLink<MessageRecord>,
    pub finish_status: FinishStatusRecord,
    pub usage: Bytes,
    pub response_id: Option<String>,
    pub quote_hashes: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
pub struct CompactionRecord {
    pub id: EventId,
    pub timestamp: TimestampRecord,
    pub summary: RecordLink<MessageRecord>,
    pub first_message_id: MessageId,
    pub last_message_id: MessageId,
    pub prefix_hash: Digest,
    pub keep_recent: Option<usize>,
    pub truncated_results: Vec<RecordLink<MessageRecord>>,
}

/// Defines stored copies of the transcript's enums, so that reordering a transcript enum cannot change the format.
/// New variants go at the end.
macro_rules! define_enum_records {
    ($($source:ident => $record:ident { $($variant:ident $(($value:ident: $type:ty))?),* })*) => {$(
        #[derive(Serialize, Deserialize)]
        pub enum $record { $($variant $(($type))?),* }

        impl From<transcript::$source> for $record {
            fn from(value: transcript::$source) -> Self {
                match value { $(transcript::$source::$variant $(($value))? => Self::$variant $(($value))?),* }
            }
        }

        impl From<$record> for transcript::$source {
            fn from(value: $record) -> Self {
                match value { $($record::$variant $(($value))? => Self::$variant $(($value))?),* }
            }
        }
    )*};
}

define_enum_records! {
    Dialect => DialectRecord { Chat, Messages, Responses }
    Role => RoleRecord { System, User, Assistant, Tool, Other }
    FinishStatus => FinishStatusRecord { Finished, Limited, Partial }
    TurnKind => TurnKindRecord { Opening, Subagent, Continuation, Repeat, Branch, Aside, Summary, Import, Ping }
    PromptPosition => PromptPositionRecord { Tool(index: usize), System(index: usize), Message(index: usize) }
}
