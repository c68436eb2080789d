//! The results of the operations. The API and `--json` output their serialized form.

use serde::Serialize;

use crate::accounting::SessionStats;
use crate::explain::Explanation;
use crate::session::{GrepMatch, SessionOverview};
use crate::store::SessionListing;
use crate::transcript::{SessionId, TenantId};

pub struct SessionList {
    pub sessions: Vec<SessionEntry>,
    /// The sessions that `sessions` omits because their totals are unreadable.
    pub unreadable_ids: Vec<SessionId>,
    /// The number of sessions that match the search, regardless of `limit` and `offset`.
    pub total_count: u64,
}

#[derive(Serialize)]
pub struct SessionEntry {
    pub id: SessionId,
    /// The keyed hash that identifies the tenant. `None` for an import that no tenant owns.
    pub tenant: Option<String>,
    /// The stored size of the session.
    pub bytes: u64,
    #[serde(flatten)]
    pub stats: SessionStats,
}

impl From<SessionListing> for SessionEntry {
    fn from(row: SessionListing) -> Self {
        let tenant = (row.tenant != TenantId::default()).then(|| row.tenant.0.to_string());
        Self { id: row.id, tenant, bytes: row.bytes, stats: row.stats }
    }
}

#[derive(Serialize)]
pub struct SessionDetails {
    pub id: SessionId,
    #[serde(flatten)]
    pub overview: SessionOverview,
}

#[derive(Debug, Serialize)]
pub struct SessionExplanation {
    pub id: SessionId,
    #[serde(flatten)]
    pub explanation: Explanation,
}

#[derive(Serialize)]
pub struct SessionGrepMatch {
    pub session: SessionId,
    #[serde(flatten)]
    pub grep_match: GrepMatch,
}

pub struct ProjectedBody {
    pub body: Vec<u8>,
    /// Whether `body` rebuilds a past request with a profile version other than the one that the request used.
    pub may_differ: bool,
}

#[derive(Serialize)]
pub struct CreatedSession {
    pub id: SessionId,
}

#[derive(Serialize)]
pub struct ScheduledCompaction {
    pub session: SessionId,
    pub keep_recent: Option<usize>,
}

#[derive(Serialize)]
pub struct DeletionResult {
    #[serde(rename = "deleted")]
    pub deleted_count: usize,
}
