//! A priority queue of pings, with at most one for each conversation.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use crate::transcript::{EventId, SessionId};

/// The most pending pings. It bounds the number of credentials in memory.
const MAX_PENDING_PINGS: usize = 10_000;

/// A session, and the first turn of one of its conversations.
type ConversationId = (SessionId, EventId);
/// The due time, and a sequence number that orders pings with equal times.
type QueuePosition = (Timestamp, u64);

pub struct PingSchedule<T> {
    pings: BTreeMap<QueuePosition, (ConversationId, T)>,
    positions: HashMap<ConversationId, QueuePosition>,
    next_sequence_number: u64,
}

impl<T> Default for PingSchedule<T> {
    fn default() -> Self {
        Self { pings: BTreeMap::new(), positions: HashMap::new(), next_sequence_number: 0 }
    }
}

impl<T> PingSchedule<T> {
    /// Adds `ping`, unless `conversation_id` already has one or the schedule is full.
    pub fn insert_ping(&mut self, conversation_id: ConversationId, due_at: Timestamp, ping: T) {
        if self.pings.len() < MAX_PENDING_PINGS && !self.positions.contains_key(&conversation_id) {
            let position = (due_at, self.next_sequence_number);
            self.next_sequence_number += 1;
            self.positions.insert(conversation_id, position);
            self.pings.insert(position, (conversation_id, ping));
        }
    }

    pub fn cancel_ping(&mut self, conversation_id: ConversationId) {
        if let Some(position) = self.positions.remove(&conversation_id) {
            self.pings.remove(&position);
        }
    }

    pub fn get_next_due_time(&self) -> Option<Timestamp> {
        self.pings.first_key_value().map(|(&(due_at, _), _)| due_at)
    }

    /// Removes and returns the earliest ping, if it is due at `now`.
    pub fn pop_due_ping(&mut self, now: Timestamp) -> Option<T> {
        let (conversation_id, ping) = self.pings.first_entry().filter(|entry| entry.key().0 <= now)?.remove();
        self.positions.remove(&conversation_id);
        Some(ping)
    }
}
