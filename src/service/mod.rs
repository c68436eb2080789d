//! The operations on stored sessions, shared by `refrain sessions`, the admin API and the admin pages.
//!
//! Each operation loads a session from the store, calls the pure functions of `session` or `explain` on its transcript,
//! and commits any new events.

mod operations;
mod parameters;
mod results;
mod search;
mod stats;

pub use operations::SessionService;
pub use parameters::{
    BranchParams, CheckpointParams, CompactParams, ExplainParams, GrepParams, ImportOwner, ListParams, ProjectParams,
};
pub use results::{SessionDetails, SessionEntry, SessionExplanation, SessionGrepMatch, SessionList};
pub use search::{SearchParams, SearchResults};
pub use stats::{SpendingSummary, StatsGrouping, StatsParams, StatsReport, build_stats_report, group_by_label};

use crate::session;
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error(transparent)]
    Session(#[from] session::SessionError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{0}")]
    InvalidParameter(String),
    #[error("an internal error occurred while reading the session")]
    Panicked(#[from] tokio::task::JoinError),
}
