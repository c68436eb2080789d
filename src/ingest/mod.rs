//! Converts a client's request into transcript events, in two steps:
//!
//! 1. [`SessionQuery::find_session`] finds the session and the parent turn that the request continues.
//! 2. [`AlignedRequest::new`] aligns the request's history with the parent's, assigns message ids, and
//!    classifies every change.
//!
//! Neither step modifies a transcript or depends on the upstream. The `planner` module decides which of
//! the changes to repair.

mod aligned_request;
mod alignment;
mod config;
mod edits;
mod events;
mod history;
mod message_text;
mod preamble;
mod preamble_diff;
mod query;
mod quotes;
mod relation;
mod reply_search;
mod respelling;
pub mod resume;
mod search;

pub use aligned_request::AlignedRequest;
pub use config::{ChangeDetectionConfig, RecordedConfig};
pub(crate) use edits::is_redaction;
pub use events::{build_message, build_reply_events};
pub use history::compare_histories;
pub(crate) use message_text::extract_text;
pub use preamble::PreambleRef;
pub(crate) use preamble::{are_pairwise_equal, encode_as_patch};
pub use preamble_diff::{PreambleDiff, SystemDiff, ToolDiff, compare_preambles, compare_tools};
pub(crate) use preamble_diff::{classify_difference, compare_system_text, extract_attributes};
pub(crate) use query::compute_prefix_hashes;
pub use query::{ParentMatch, SearchStrategy, SessionMatch, SessionQuery};
pub use respelling::are_harmless;
