//! Pure functions that build views of a transcript, and the events for a user's commands on it.
//!
//! Nothing here modifies a transcript or accesses the store. `service` does both with the results.

mod checkpoint;
mod export;
mod fork;
mod grep;
mod import;
mod overview;
mod project;
mod reference;
mod search;
mod selection;
#[cfg(test)]
mod tests;
mod view;
mod wire;

use std::sync::Arc;

use jiff::Timestamp;

pub use checkpoint::{CheckpointStatus, CheckpointView, list_checkpoints};
pub use export::export_branch;
pub use fork::fork_branch;
pub use grep::{GrepLine, GrepMatch, GrepQuery, MessageField, grep_transcript};
pub use import::import_session;
pub use overview::{BranchView, CompactionView, SessionOverview, build_overview};
pub use project::{Overrides, as_sent, project};
pub use reference::{ResolvedMessage, get_branch_ending_at, get_last_message_id, resolve_message, validate_branch_end};
pub use search::{
    FILTER_BLOCK_BYTES, FilterKey, SearchMatch, SearchQuery, SearchScope, build_search_filter, search_transcript,
};
pub use selection::{MessageSelection, SelectionOrigin, iter_numbered_requests, select_request, select_revision};
pub use view::{MessageView, MessageViewBuilder, ToolCallView, ToolResultView};

use crate::dialect::UnsupportedFeatureError;
use crate::transcript::{Branch, Event, EventId, IdGenerator, SessionAction, SessionCommand, Transcript};

/// The error of a session operation. No error message contains conversation text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionError {
    #[error("{0}")]
    NotFound(String),
    /// An id prefix matches several ids.
    #[error("{0}")]
    Ambiguous(String),
    /// The parameters are valid, but the operation is not possible on this session.
    #[error("{0}")]
    Refused(String),
    #[error("line {line}: {reason}")]
    InvalidImport { line: usize, reason: String },
}

impl From<UnsupportedFeatureError> for SessionError {
    fn from(error: UnsupportedFeatureError) -> Self {
        Self::Refused(error.0)
    }
}

pub fn build_command_event(action: SessionAction, timestamp: Timestamp, generate_id: IdGenerator) -> Event {
    Event::Command(Arc::new(SessionCommand { id: EventId(generate_id()), timestamp, action }))
}

/// Returns the current branch, or [`SessionError::NotFound`] if the transcript has no turn.
pub fn get_current_branch(transcript: &Transcript) -> Result<Branch, SessionError> {
    transcript
        .find_current_branch()
        .ok_or_else(|| SessionError::NotFound("the session contains no conversation".into()))
}
