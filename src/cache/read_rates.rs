//! Tracks how often each class of cache write is read.
//!
//! A request counts whether or not it had the breakpoint, so a class that is no longer written can still recover.

use serde::{Deserialize, Serialize};

use crate::transcript::{SessionId, WriteClass};

const MAX_CLASSES: usize = 128;
/// The weight that earlier requests keep at each new one, so that about the last ten decide.
const DECAY_FACTOR: f64 = 0.9;

/// What one request adds to the read rates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WriteOutcomes {
    /// The classes of the writes that this request could make.
    pub writable: Vec<WriteClass>,
    /// The classes of the earlier requests' writes that this request could read.
    pub readable: Vec<WriteClass>,
}

/// Decayed counts of possible writes and of their reads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReadCounts {
    pub writes: f64,
    pub reads: f64,
}

impl ReadCounts {
    /// Returns the fraction of the writes that were read, after adding the pseudo-counts `prior`.
    pub fn estimate_rate(self, prior: Self) -> f64 {
        (self.reads + prior.reads) / (self.writes + prior.writes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct ClassEntry {
    class: WriteClass,
    /// The last session that had a write of this class.
    session_id: SessionId,
    counts: ReadCounts,
}

/// The counts of each class, least recently written first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReadRates(Vec<ClassEntry>);

impl ReadRates {
    pub fn get_counts(&self, class: WriteClass) -> Option<ReadCounts> {
        self.find_index(class).map(|index| self.0[index].counts)
    }

    pub(super) fn observe(&mut self, outcomes: &WriteOutcomes, session_id: SessionId) {
        for &class in &outcomes.readable {
            if let Some(index) = self.find_index(class) {
                let counts = &mut self.0[index].counts;
                counts.reads = (counts.reads + 1.0).min(counts.writes);
            }
        }
        for &class in &outcomes.writable {
            let previous = self.find_index(class).map(|index| self.0.remove(index).counts).unwrap_or_default();
            let counts =
                ReadCounts { writes: previous.writes * DECAY_FACTOR + 1.0, reads: previous.reads * DECAY_FACTOR };
            self.0.push(ClassEntry { class, session_id, counts });
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_CLASSES));
    }

    pub(super) fn remove_sessions(&mut self, is_deleted: impl Fn(SessionId) -> bool) {
        self.0.retain(|entry| !is_deleted(entry.session_id));
    }

    fn find_index(&self, class: WriteClass) -> Option<usize> {
        self.0.iter().rposition(|entry| entry.class == class)
    }
}
