//! Estimates, before a request is planned, how much of its prompt each endpoint has cached.

use std::sync::Arc;

use jiff::Timestamp;

use super::Destination;
use super::relocation::predict_relocated_preamble;
use crate::cache::{CacheEstimator, DEFAULT_BYTES_PER_TOKEN, PrefixIndex, PromptBoundaries, PromptView};
use crate::profile::ModelRules;
use crate::transcript::{ClientRequest, Digest, Mode};

pub struct PrefixAffinity<'a> {
    index: &'a PrefixIndex,
    rules: Arc<ModelRules>,
    now: Timestamp,
    boundaries: PromptBoundaries,
    /// The boundaries of the preamble after relocation, if sections of it would move.
    relocated_boundaries: Option<PromptBoundaries>,
    total_bytes: u64,
}

impl<'a> PrefixAffinity<'a> {
    /// `destination` may be any endpoint of the route.
    pub fn new(index: &'a PrefixIndex, request: &ClientRequest, destination: &Destination, now: Timestamp) -> Self {
        let prompt = PromptView::from_request(request, false).measure_offsets();
        let may_relocate = destination.may_relocate && destination.mode != Mode::Observe;
        let relocated = may_relocate.then(|| predict_relocated_preamble(&index.templates, &request.preamble)).flatten();
        let relocated_boundaries = relocated.map(|preamble| {
            let request = ClientRequest { preamble: preamble.into(), ..request.clone() };
            PromptBoundaries::from_leading_messages(&PromptView::from_request(&request, false).measure_offsets(), 0)
        });
        let (boundaries, total_bytes) = (PromptBoundaries::new(&prompt), prompt.get_total_bytes());
        Self { index, rules: destination.get_profile_rules(), now, boundaries, relocated_boundaries, total_bytes }
    }

    /// Returns the share of the prompt that the cache `cache_id` holds, from 0 to 1.
    pub fn get_cached_fraction(&self, cache_id: Digest) -> f32 {
        let cache =
            CacheEstimator { rules: &self.rules.cache, now: self.now, bytes_per_token: DEFAULT_BYTES_PER_TOKEN };
        let relocated = self.relocated_boundaries.iter();
        let relocated_matches =
            relocated.flat_map(|boundaries| self.index.projected.find_matches(boundaries, cache_id));
        let matches = self.index.direct.find_matches(&self.boundaries, cache_id).chain(relocated_matches);
        let live_matches = matches.filter(|found| !cache.has_expired(found.entry.age));
        let cached_bytes = live_matches.map(|found| found.boundary.offset).max().unwrap_or(0);
        (cached_bytes as f32 / self.total_bytes.max(1) as f32).min(1.0)
    }
}
