//! The recent prompts that an upstream has processed, as hashes of their prefixes.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{EntryAge, PrefixObservation, PromptBoundaries};
use crate::transcript::{BreakpointLayout, Digest, EventId, PrefixHash, PromptBoundary, SessionId, WriteClass};

/// A prompt that extends another replaces it, so this is usually the number of conversations.
const MAX_PROMPTS: usize = 256;
/// After this many extensions a prompt is recorded in full again, which bounds its size, and keeps its opening among
/// the observations that are reloaded after a restart.
const MAX_EXTENSION_COUNT: usize = 64;

/// One prompt of an observation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptRecord {
    /// The hash of the session's earlier prompt that this one extends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_hash: Option<PrefixHash>,
    /// Whether `hashes` continues the hashes of the base prompt, instead of replacing them.
    pub is_delta: bool,
    /// The hashes of a sample of the prompt's boundaries, in prompt order.
    pub hashes: Vec<PrefixHash>,
    pub total_bytes: u64,
}

/// The cache entries that refrain's breakpoints in one request have read or written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedPrefixes {
    pub hashes: Vec<PrefixHash>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub split_hashes: Vec<PrefixHash>,
    /// See `ExtensionHistory::end_classes`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub end_classes: Vec<WriteClass>,
}

impl SavedPrefixes {
    /// Returns the end of the longest entry that is a prefix of the prompt with `boundaries`.
    pub fn find_longest(&self, boundaries: &PromptBoundaries) -> Option<PromptBoundary> {
        self.hashes.iter().rev().find_map(|&hash| boundaries.find_by_hash(hash))
    }
}

impl From<&BreakpointLayout> for SavedPrefixes {
    fn from(layout: &BreakpointLayout) -> Self {
        Self {
            hashes: layout.breakpoints.iter().map(|breakpoint| breakpoint.boundary.hash).collect(),
            split_hashes: layout.splits.iter().map(|split| split.hash).collect(),
            end_classes: layout.history.end_classes.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexedPrompt {
    pub session_id: SessionId,
    pub turn_id: EventId,
    pub cache_id: Digest,
    pub age: EntryAge,
    pub total_bytes: u64,
    /// Whether the prompt extends an earlier prompt of its conversation.
    pub is_extension: bool,
    /// `None` if refrain did not place the request's breakpoints.
    pub saved: Option<SavedPrefixes>,
    hashes: Vec<PrefixHash>,
    delta_count: usize,
}

/// An earlier prompt, and the end of the longest prefix that it is known to share with a new one.
#[derive(Clone, Copy, Debug)]
pub struct PrefixMatch<'a> {
    pub entry: &'a IndexedPrompt,
    pub boundary: PromptBoundary,
}

impl PrefixMatch<'_> {
    /// Whether the new prompt starts with the whole earlier prompt.
    pub fn is_whole_prompt(&self) -> bool {
        self.entry.hashes.last() == Some(&self.boundary.hash) && self.boundary.offset >= self.entry.total_bytes
    }
}

/// The most recent prompts, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PromptSet(VecDeque<Arc<IndexedPrompt>>);

impl PromptSet {
    /// Iterates over the prompts in the cache `cache_id` that share a prefix with `boundaries`, oldest first.
    pub fn find_matches<'a>(
        &'a self,
        boundaries: &PromptBoundaries,
        cache_id: Digest,
    ) -> impl Iterator<Item = PrefixMatch<'a>> {
        self.0.iter().filter(move |entry| entry.cache_id == cache_id).filter_map(|entry| {
            let shared_count = entry.hashes.partition_point(|&hash| boundaries.find_by_hash(hash).is_some());
            Some(PrefixMatch { entry, boundary: boundaries.find_by_hash(entry.hashes[shared_count.checked_sub(1)?])? })
        })
    }

    pub fn get_latest(&self) -> Option<&IndexedPrompt> {
        self.0.back().map(Arc::as_ref)
    }

    /// Whether a prompt that extends the prompt of the turn `turn_id` can be recorded as a delta.
    pub fn accepts_delta(&self, turn_id: EventId) -> bool {
        self.0
            .iter()
            .rfind(|entry| entry.turn_id == turn_id)
            .is_some_and(|entry| entry.delta_count < MAX_EXTENSION_COUNT)
    }

    /// Adds `record`, which is a prompt of `observation`. A delta whose base is unknown is ignored.
    pub(super) fn insert(
        &mut self,
        record: &PromptRecord,
        saved: Option<&SavedPrefixes>,
        observation: &PrefixObservation,
        session_id: SessionId,
    ) {
        let &PrefixObservation { turn_id, cache_id, sent_at, lifetime, .. } = observation;
        let base_index = record.base_hash.and_then(|base_hash| {
            self.0.iter().rposition(|entry| {
                entry.session_id == session_id && entry.cache_id == cache_id && entry.hashes.last() == Some(&base_hash)
            })
        });
        let (mut hashes, delta_count) = match base_index.and_then(|index| self.0.remove(index)) {
            Some(base) if record.is_delta => {
                let base = Arc::unwrap_or_clone(base);
                (base.hashes, base.delta_count + 1)
            }
            None if record.is_delta => return,
            _ => (Vec::new(), 0),
        };
        hashes.extend(&record.hashes);
        if self.0.len() >= MAX_PROMPTS {
            self.0.remove(self.find_evictable_index(cache_id, &hashes));
        }
        self.0.push_back(Arc::new(IndexedPrompt {
            session_id,
            turn_id,
            cache_id,
            age: EntryAge { last_used_at: sent_at, lifetime },
            total_bytes: record.total_bytes,
            is_extension: record.base_hash.is_some(),
            saved: saved.cloned(),
            hashes,
            delta_count,
        }));
    }

    /// Returns the index of the entry that makes room for a prompt with `hashes` in the cache `cache_id`: by default the
    /// oldest. The endpoints of a pool share the set, so there an opening that the new prompt mostly repeats goes
    /// first. Otherwise frequent prefixes would displace the only record of where a rare one is cached.
    fn find_evictable_index(&self, cache_id: Digest, hashes: &[PrefixHash]) -> usize {
        let is_pool = self.0.iter().any(|entry| entry.cache_id != cache_id);
        let Some(median_hash) = hashes.get(hashes.len() / 2).filter(|_| is_pool) else { return 0 };
        let is_repeated = |entry: &Arc<IndexedPrompt>| {
            entry.cache_id == cache_id && !entry.is_extension && entry.hashes.contains(median_hash)
        };
        self.0.iter().position(is_repeated).unwrap_or(0)
    }

    pub(super) fn remove_sessions(&mut self, is_deleted: impl Fn(SessionId) -> bool) {
        self.0.retain(|entry| !is_deleted(entry.session_id));
    }
}
