//! The event types that a transcript consists of.
//!
//! Events are shared through `Arc`, so an event is immutable once it is created.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Digest, EventId, MessageId, RenderCache, Tool, Turn, TurnFailure, WireMessage};

/// One entry of a transcript. An event refers only to events that were appended before it.
#[derive(Clone, Debug)]
pub enum Event {
    Message(Arc<Message>),
    Preamble(Arc<PromptPreamble>),
    Turn(Arc<Turn>),
    Reply(Arc<Reply>),
    Failure(Arc<TurnFailure>),
    Compaction(Arc<Compaction>),
    Command(Arc<SessionCommand>),
}

impl Event {
    pub fn id(&self) -> EventId {
        match self {
            Self::Message(message) => message.event_id,
            Self::Preamble(preamble) => preamble.id,
            Self::Turn(turn) => turn.id,
            Self::Reply(reply) => reply.id,
            Self::Failure(failure) => failure.id,
            Self::Compaction(compaction) => compaction.id,
            Self::Command(command) => command.id,
        }
    }
}

/// One revision of a message: its first version, or an edited, truncated, reserialized or echoed copy.
#[derive(Debug)]
pub struct Message {
    pub event_id: EventId,
    /// The same for all revisions of the message. In the first revision it equals the event id.
    pub id: MessageId,
    pub wire_message: Arc<WireMessage>,
}

/// The system messages and tool definitions that precede a message history.
#[derive(Debug)]
pub struct PromptPreamble {
    pub id: EventId,
    /// The leading system messages.
    pub system: Vec<Arc<WireMessage>>,
    /// Whether the first entry of `system` came from a top-level field (`system` or `instructions`).
    pub is_system_top_level: bool,
    pub tools: Arc<[Arc<Tool>]>,
    /// The most recent rendering of the system messages.
    pub render_cache: RenderCache,
}

/// One choice of the upstream's response to a turn.
#[derive(Debug)]
pub struct Reply {
    pub id: EventId,
    pub turn_id: EventId,
    pub timestamp: Timestamp,
    /// The assistant message in the upstream's dialect, including reasoning and signatures.
    pub message: Arc<Message>,
    pub finish_status: FinishStatus,
    /// The usage of the whole response. It is set on the first choice only.
    pub usage: Usage,
    /// The response id that a Responses client received, and may send as `previous_response_id`.
    pub response_id: Option<String>,
    /// Hashes of a few lines of the reply. A request that quotes those lines, such as a sub-agent's prompt or a
    /// client's own summary, finds the session by them.
    pub quote_hashes: Vec<Digest>,
}

/// How a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FinishStatus {
    /// The model finished normally, with an answer or with tool calls.
    Finished,
    /// The upstream stopped the reply at an output limit or a content filter.
    Limited,
    /// The stream failed or the client disconnected. Reasoning is never restored from a partial reply.
    Partial,
}

/// The token counts that the upstream reported. `None` means that the count was not reported, not that it is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// All prompt tokens, including cache reads and writes.
    #[serde(rename = "prompt")]
    pub prompt_tokens: Option<u64>,
    #[serde(rename = "cached")]
    pub cached_tokens: Option<u64>,
    #[serde(rename = "written")]
    pub cache_write_tokens: Option<u64>,
    /// All output tokens, including reasoning.
    #[serde(rename = "output")]
    pub output_tokens: Option<u64>,
    #[serde(rename = "reasoning")]
    pub reasoning_tokens: Option<u64>,
}

/// A summary that replaces a prefix of a history in projections. The original messages stay in the transcript.
#[derive(Debug)]
pub struct Compaction {
    pub id: EventId,
    pub timestamp: Timestamp,
    /// A user message that holds the summary.
    pub summary: Arc<Message>,
    /// The first and last summarized messages, both inclusive.
    pub first_message_id: MessageId,
    pub last_message_id: MessageId,
    /// The hash of the history through the last summarized message. A summary can quote text that the client removes
    /// later, so it applies only to histories with this prefix.
    pub prefix_hash: Digest,
    /// Overrides `ProjectionOptions::keep_recent`, if the user requested a count or fewer messages fit the budget.
    pub keep_recent: Option<usize>,
    /// Revisions that truncate oversized tool results among the recent messages that are still sent.
    pub truncated_results: Vec<Arc<Message>>,
}

/// An operation that was applied to a session through the CLI or the API.
#[derive(Debug)]
pub struct SessionCommand {
    pub id: EventId,
    pub timestamp: Timestamp,
    pub action: SessionAction,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SessionAction {
    Checkpoint {
        message: MessageId,
        label: Option<String>,
    },
    /// Makes the current branch end at the message `to`.
    Rewind {
        to: MessageId,
    },
    /// Schedules a compaction for the session's next request.
    Compact {
        keep_recent: Option<usize>,
    },
    /// Records that the session was imported from a file.
    Import,
    /// Records that the session was copied from a branch of the session `source`.
    Fork {
        source: super::SessionId,
    },
}
