//! When a cache entry expires.

use jiff::Timestamp;

use super::CacheEstimator;
use crate::transcript::{EntryLifetime, Transcript, Turn};

/// The time at which a cache entry was last written or read, and its lifetime from then on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryAge {
    pub last_used_at: Timestamp,
    pub lifetime: EntryLifetime,
}

impl EntryAge {
    /// The entry of `turn` as it would be if the client had called the upstream directly.
    pub fn without_pings(turn: &Turn) -> Self {
        Self { last_used_at: turn.timestamp, lifetime: turn.report.lifetime }
    }

    /// The entry of `turn`, renewed by the last of its pings that the upstream answered.
    pub fn with_pings(transcript: &Transcript, turn: &Turn) -> Self {
        let last_ping = transcript.get_pings(turn.id).iter().rfind(|ping| transcript.has_complete_reply(ping));
        Self { last_used_at: last_ping.map_or(turn.timestamp, |ping| ping.timestamp), lifetime: turn.report.lifetime }
    }
}

impl CacheEstimator<'_> {
    /// Whether the entry for the whole prompt has expired. A long-lived prefix of it may still be cached.
    pub fn has_expired(&self, age: EntryAge) -> bool {
        age.lifetime.ttl_seconds.or(self.rules.ttl_seconds).is_some_and(|ttl| self.is_older_than(age, ttl))
    }

    /// Returns the part of `hit_tokens`, a prefix of the entry, that has not expired.
    pub fn count_live_tokens(&self, age: EntryAge, hit_tokens: u64) -> u64 {
        if !self.has_expired(age) {
            return hit_tokens;
        }
        let live_prefix = age.lifetime.long_prefix.filter(|prefix| !self.is_older_than(age, prefix.ttl_seconds));
        live_prefix.map_or(0, |prefix| prefix.tokens.min(hit_tokens))
    }

    fn is_older_than(&self, age: EntryAge, ttl_seconds: u64) -> bool {
        self.now.duration_since(age.last_used_at).as_secs_f64() > ttl_seconds as f64
    }
}
