//! Remembers the recent pings that did not renew their cache entry.

use jiff::{SignedDuration, Timestamp};
use moka::sync::Cache;

use crate::accounting::PingOutcome;
use crate::transcript::{Digest, TenantId};

/// After this many consecutive pings that missed the cache, a tenant's pings to that cache are suspended.
const MAX_CONSECUTIVE_MISSES: u32 = 3;
/// A record expires this long after its last failure.
const RECORD_TTL: SignedDuration = SignedDuration::from_hours(24);
const MAX_RECORD_COUNT: u64 = 10_000;

/// A tenant, and the id of an upstream cache.
type FailureKey = (TenantId, Digest);

pub(super) struct PingFailures(Cache<FailureKey, FailureRecord>);

#[derive(Clone, Copy)]
struct FailureRecord {
    consecutive_miss_count: u32,
    last_failed_at: Timestamp,
}

impl Default for PingFailures {
    fn default() -> Self {
        Self(Cache::new(MAX_RECORD_COUNT))
    }
}

impl PingFailures {
    /// Records the `outcome` of a ping that was due at `now`. One that could not be sent counts as failed.
    pub fn record_outcome(&self, key: FailureKey, outcome: PingOutcome, now: Timestamp) {
        let previous = self.get_record(key, now);
        let miss_count = previous.map_or(0, |record| record.consecutive_miss_count);
        let record = match outcome {
            PingOutcome::Renewed => previous.map(|record| FailureRecord { consecutive_miss_count: 0, ..record }),
            PingOutcome::Missed => Some(FailureRecord { consecutive_miss_count: miss_count + 1, last_failed_at: now }),
            PingOutcome::Failed => Some(FailureRecord { consecutive_miss_count: miss_count, last_failed_at: now }),
        };
        if let Some(record) = record {
            self.0.insert(key, record);
        }
    }

    pub fn has_recent_failure(&self, key: FailureKey, now: Timestamp) -> bool {
        self.get_record(key, now).is_some()
    }

    pub fn is_suspended(&self, key: FailureKey, now: Timestamp) -> bool {
        self.get_record(key, now).is_some_and(|record| record.consecutive_miss_count >= MAX_CONSECUTIVE_MISSES)
    }

    fn get_record(&self, key: FailureKey, now: Timestamp) -> Option<FailureRecord> {
        self.0.get(&key).filter(|record| now.duration_since(record.last_failed_at) < RECORD_TTL)
    }
}
