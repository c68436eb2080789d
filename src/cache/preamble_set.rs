//! Recognizes, from hashes alone, that two preambles have most of their text in common although they diverge early.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{EntryAge, PrefixObservation};
use crate::dialect::{ContentPart, read};
use crate::transcript::{Digest, EventId, PromptPreamble, SessionId};

const SAMPLE_COUNT: u64 = 24;
const MAX_PREAMBLES: usize = 64;

/// The hashes of the segments at evenly spaced offsets of a preamble.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreambleSample {
    hashes: Vec<u32>,
    total_bytes: u64,
}

/// The hash and end offset of each segment of a preamble. A segment is a tool or a sentence of the system prompt.
pub struct PreambleSegments(Vec<(u32, u64)>);

impl PreambleSegments {
    pub fn new(preamble: &PromptPreamble) -> Self {
        let (mut segments, mut offset) = (Vec::new(), 0);
        let mut push_segment = |identity: &[u8], len: usize| {
            offset += len as u64;
            segments.push((xxh3_64(identity) as u32, offset));
        };
        for tool in preamble.tools.iter().filter(|tool| !tool.is_deferred()) {
            push_segment(&tool.canonical_hash.0, tool.json.bytes().len());
        }
        for part in preamble.system.iter().flat_map(|message| read::read_neutral_content(message).parts) {
            let ContentPart::Text(text) = part else { continue };
            let (text, mut start) = (text.inner_bytes(), 0);
            let sentences = super::iter_line_ends(text).chain([text.len()]).flat_map(|line_end| {
                let line = &text[std::mem::replace(&mut start, line_end)..line_end];
                line.split_inclusive(|&byte| byte == b'.')
            });
            sentences.for_each(|sentence| push_segment(sentence, sentence.len()));
        }
        Self(segments)
    }

    /// Returns `None` for an empty preamble.
    pub fn take_sample(&self) -> Option<PreambleSample> {
        let total_bytes = self.get_total_bytes();
        let find_hash = |index: u64| {
            let offset = total_bytes * (2 * index + 1) / (2 * SAMPLE_COUNT);
            Some(self.0.get(self.0.partition_point(|&(_, end)| end <= offset))?.0)
        };
        Some(PreambleSample { hashes: (0..SAMPLE_COUNT).map(find_hash).collect::<Option<_>>()?, total_bytes })
    }

    pub fn get_total_bytes(&self) -> u64 {
        self.0.last().map_or(0, |&(_, end)| end)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexedPreamble {
    pub session_id: SessionId,
    pub turn_id: EventId,
    pub cache_id: Digest,
    /// The age of the cache entry of the latest request in the session.
    pub age: EntryAge,
    sample: PreambleSample,
}

/// The most recent distinct preambles that were sent upstream, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PreambleSet(VecDeque<IndexedPreamble>);

impl PreambleSet {
    /// Iterates over the preambles that have at least two thirds of their text in common with `segments`, each with
    /// the estimated size of that text.
    pub fn find_similar(&self, segments: &PreambleSegments) -> impl Iterator<Item = (&IndexedPreamble, u64)> {
        let hashes: HashSet<_> = segments.0.iter().map(|&(hash, _)| hash).collect();
        let own_bytes = segments.get_total_bytes();
        self.0.iter().filter_map(move |entry| {
            let found_count = entry.sample.hashes.iter().filter(|hash| hashes.contains(hash)).count() as u64;
            let common_bytes = (entry.sample.total_bytes * found_count / SAMPLE_COUNT).min(own_bytes);
            (3 * common_bytes >= 2 * entry.sample.total_bytes.max(own_bytes)).then_some((entry, common_bytes))
        })
    }

    pub(super) fn observe(&mut self, observation: &PrefixObservation, session_id: SessionId) {
        let &PrefixObservation { turn_id, cache_id, sent_at, lifetime, .. } = observation;
        let age = EntryAge { last_used_at: sent_at, lifetime };
        let Some(sample) = observation.preamble.clone() else {
            let mut entries = self.0.iter_mut();
            if let Some(entry) = entries.rfind(|entry| entry.session_id == session_id && entry.cache_id == cache_id) {
                entry.age = age;
            }
            return;
        };
        self.0.retain(|entry| entry.sample != sample || entry.cache_id != cache_id);
        if self.0.len() >= MAX_PREAMBLES {
            self.0.pop_front();
        }
        self.0.push_back(IndexedPreamble { session_id, turn_id, cache_id, age, sample });
    }

    pub(super) fn remove_sessions(&mut self, is_deleted: impl Fn(SessionId) -> bool) {
        self.0.retain(|entry| !is_deleted(entry.session_id));
    }
}
