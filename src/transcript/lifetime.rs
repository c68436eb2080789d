//! What a turn records about the lifetime of its cache entry, and the pings that renew that entry.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{EventId, Transcript, Turn};

/// How long the cache entry of a request stays readable after its last use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EntryLifetime {
    /// `None` for the profile's default lifetime.
    pub ttl_seconds: Option<u64>,
    /// Set if an earlier breakpoint of the request has a longer lifetime than its last one.
    pub long_prefix: Option<LongLivedPrefix>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LongLivedPrefix {
    pub tokens: u64,
    pub ttl_seconds: u64,
}

/// What `--keep-warm` would have done for a request that was served without it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeepWarmEstimate {
    /// The most pings that would follow this request.
    pub ping_limit: u32,
    /// This request's contribution to the net saving, in uncached input tokens. It is charged for all of
    /// `ping_limit`, and the conversation's next request is credited for the pings that it made unnecessary.
    pub saving_tokens: f64,
}

impl EntryLifetime {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Transcript {
    /// Returns the pings that were sent for the turn `turn_id`, oldest first. A ping is in neither
    /// [`turns`](Self::turns) nor [`children`](Self::children), so no history can include it.
    pub fn get_pings(&self, turn_id: EventId) -> &[Arc<Turn>] {
        self.pings_by_turn.get(&turn_id).map_or(&[], Vec::as_slice)
    }
}
