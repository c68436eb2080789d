//! Dialect-neutral increments of a streamed reply.

use crate::json::Json;
use crate::transcript::FinishStatus;

/// Identifies one streamed string of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub enum DeltaKind {
    Text,
    Refusal,
    /// Plain-text reasoning. Signed or encrypted reasoning never becomes a delta.
    Reasoning,
    /// The arguments of a call.
    Call {
        id: Json,
        name: Json,
    },
}

pub enum StreamDelta<'a> {
    /// The reply has started. The value is the model name that the upstream reported.
    Start(&'a Json),
    /// `text` is the escaped content of a JSON string. Deltas of different parts may interleave.
    Append { part: PartId, kind: &'a DeltaKind, text: &'a [u8] },
    /// The part is complete. Some dialects never signal this.
    Done(PartId),
}

/// The reason that a reply ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Finished,
    Length,
    Filter,
    /// The upstream suspended a long turn of hosted tools, and continues it if the reply is sent back.
    Paused,
}

/// The name of [`StopReason::Paused`] in Messages. The other dialects have no name of their own for it.
pub const PAUSE_REASON: &str = "pause_turn";

impl StopReason {
    pub fn to_finish_status(stop: Option<Self>) -> FinishStatus {
        match stop {
            Some(Self::Finished | Self::Paused) => FinishStatus::Finished,
            Some(Self::Length | Self::Filter) => FinishStatus::Limited,
            None => FinishStatus::Partial,
        }
    }
}

/// Wraps already escaped text in quotes.
pub fn quote_escaped(escaped: &[u8]) -> Json {
    Json::from_validated([b"\"", escaped, b"\""].concat())
}

/// Whether the JSON string `arguments` contains the start of a JSON value, but not its end.
pub fn has_truncated_json(arguments: &Json) -> bool {
    let source = arguments.to_text().filter(|source| !source.trim().is_empty());
    source
        .is_some_and(|source| serde_json::from_str::<serde::de::IgnoredAny>(&source).is_err_and(|error| error.is_eof()))
}

/// Parses the JSON string `arguments`. Returns `None` unless it contains a JSON object.
pub fn parse_arguments(arguments: &Json) -> Option<Json> {
    Json::parse(arguments.to_text()?.into_owned()).ok().filter(Json::is_object)
}
