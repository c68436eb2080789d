//! The inputs that all candidate plans of one attempt share.

use super::attempt::AttemptParams;
use super::compaction::CompactedHistory;
use super::keep_warm::get_client_write_price;
use super::prefix_lookup::BoundaryCache;
use super::prior_turns::PriorTurns;
use crate::cache::{self, CacheEstimator, EntryAge, PrefixIndex};
use crate::ingest::AlignedRequest;
use crate::transcript::{Prices, Transcript, Turn};

pub struct PlanningContext<'a> {
    pub transcript: &'a Transcript,
    pub aligned: &'a AlignedRequest<'a>,
    pub attempt: &'a AttemptParams,
    /// The model of the upstream's cache at the time of the attempt.
    pub cache: CacheEstimator<'a>,
    pub index: &'a PrefixIndex,
    pub boundary_cache: BoundaryCache,
    pub prices: Prices,
    pub prior_turns: PriorTurns<'a>,
    /// The messages to send, after any compaction.
    pub history: CompactedHistory<'a>,
}

impl<'a> PlanningContext<'a> {
    pub fn new(transcript: &'a Transcript, aligned: &'a AlignedRequest<'a>, attempt: &'a AttemptParams) -> Self {
        let bytes_per_token = aligned.parent.as_ref().map_or(cache::DEFAULT_BYTES_PER_TOKEN, |parent| {
            let usage = transcript.replies_to(parent.id).first().map(|reply| reply.usage);
            cache::calibrate_bytes_per_token(parent, &usage.unwrap_or_default())
        });
        let prices = &attempt.rules.prices;
        Self {
            transcript,
            aligned,
            attempt,
            cache: CacheEstimator { rules: &attempt.rules.cache, now: attempt.now, bytes_per_token },
            index: &attempt.index,
            boundary_cache: BoundaryCache::default(),
            prices: Prices {
                read: prices.read,
                write: get_client_write_price(&aligned.request, &attempt.rules),
                input: prices.input,
                output: prices.output,
            },
            prior_turns: PriorTurns::find(transcript, aligned, attempt),
            history: CompactedHistory::new(transcript, aligned, attempt),
        }
    }

    /// Whether the upstream's cache entry for the whole prompt of `turn` has expired.
    pub fn has_expired(&self, turn: &Turn) -> bool {
        self.cache.has_expired(EntryAge::with_pings(self.transcript, turn))
    }
}
