//! Replaces the start of a long history with a summary that the upstream's model writes.
//!
//! 1. `schedule` decides whether a compaction is due, and where the summarized span may end.
//! 2. `request` builds the request for the summary, which the pipeline sends.
//! 3. `result` turns the reply into a compaction event.
//! 4. `history` applies that event to later requests, for as long as the summary stays valid.

mod history;
mod request;
mod result;
mod schedule;
mod truncation;

pub(super) use history::{CompactedHistory, IndexedMessage};
pub use request::build_summary_request;
pub use result::build_compaction_events;
pub use schedule::{
    CompactionParams, CompactionTrigger, find_due_compaction, find_pending_command, list_span_end_indexes,
};
