//! A loaded session, and its synchronisation state with the database.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};

use super::format::{BlobMap, ObservationRecord};
use super::log::{WriterId, generate_writer_id};
use crate::transcript::{Event, LookupKey, RequestFieldValue, SessionId, TenantId, Transcript, Turn};

/// The approximate memory used by an event apart from its text, including the transcript's indexes.
const EVENT_OVERHEAD_BYTES: usize = 400;
/// Text is held twice: once in its event, and once in the cached rendering for the upstream.
const TEXT_COPIES: usize = 2;
/// The approximate memory used by one new element of a turn's message list, and of its plan.
const MESSAGE_ENTRY_BYTES: usize = 8;
const PLAN_ENTRY_BYTES: usize = 64;

pub struct Session {
    pub id: SessionId,
    pub tenant: TenantId,
    /// Unique to this load of the session, even within one process.
    pub(super) writer_id: WriterId,
    pub(super) transcript: RwLock<Transcript>,
    /// Events that were appended but not yet passed to the writer.
    pub(super) pending_events: Mutex<Vec<PendingEvent>>,
    /// Observations for the prefix index, which the next log entry carries.
    pub(super) pending_observations: Mutex<Vec<ObservationRecord>>,
    /// The blobs that the session refers to. Lock this only after `transcript`.
    pub(super) blobs: Mutex<BlobMap>,
    /// The sequence number of the session's latest entry in the log, on which its next entry depends.
    pub(super) last_stored_seq: AtomicI64,
    /// The sequence number of the latest entry that another writer is known to have appended.
    pub(super) latest_known_seq: AtomicI64,
    /// The sequence number up to which other writers' entries have been applied to `transcript`.
    pub(super) applied_seq: AtomicI64,
    pub(super) load_lock: tokio::sync::Mutex<()>,
    /// Lookups no longer return this value. A request that still references it can commit.
    pub(super) is_evicted: AtomicBool,
    /// The log lacks some of this session's events, so further commits must fail.
    pub(super) is_poisoned: AtomicBool,
    /// The estimated memory used by the session.
    pub(super) estimated_bytes: AtomicUsize,
    /// The weight with which the session was last inserted into the cache.
    pub(super) cache_weight: AtomicUsize,
}

pub(super) struct PendingEvent {
    pub event: Event,
    pub keys: Vec<LookupKey>,
}

impl Session {
    /// Creates an empty session. If `is_stored` is set, it must be loaded from the database before use.
    pub(super) fn new(id: SessionId, tenant: TenantId, is_stored: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            tenant,
            writer_id: generate_writer_id(),
            transcript: RwLock::default(),
            pending_events: Mutex::default(),
            pending_observations: Mutex::default(),
            blobs: Mutex::default(),
            last_stored_seq: AtomicI64::default(),
            latest_known_seq: AtomicI64::new(is_stored.into()),
            applied_seq: AtomicI64::default(),
            load_lock: tokio::sync::Mutex::default(),
            is_evicted: AtomicBool::default(),
            is_poisoned: AtomicBool::default(),
            estimated_bytes: AtomicUsize::new(size_of::<Self>()),
            cache_weight: AtomicUsize::default(),
        })
    }

    /// Calls `read` under the session's read lock. `read` must not append to this session, which would deadlock.
    pub fn read<T>(&self, read: impl FnOnce(&Transcript) -> T) -> T {
        read(&self.transcript.read_recursive())
    }

    pub(super) fn is_current(&self) -> bool {
        self.applied_seq.load(SeqCst) >= self.latest_known_seq.load(SeqCst)
    }

    /// Adds the size of the events from `first_index` on to the session's estimated size.
    pub(super) fn add_size_from(&self, transcript: &Transcript, first_index: usize) {
        let bytes = transcript
            .events()
            .iter()
            .skip(first_index)
            .map(|event| EVENT_OVERHEAD_BYTES + estimate_event_bytes(event, transcript));
        self.estimated_bytes.fetch_add(bytes.sum(), SeqCst);
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session({})", self.id)
    }
}

fn estimate_event_bytes(event: &Event, transcript: &Transcript) -> usize {
    match event {
        Event::Message(message) => TEXT_COPIES * message.wire_message.memory_bytes(),
        Event::Reply(reply) if transcript.get_event(reply.message.event_id).is_none() => {
            TEXT_COPIES * reply.message.wire_message.memory_bytes()
        }
        Event::Preamble(preamble) => preamble.system.iter().map(|message| TEXT_COPIES * message.memory_bytes()).sum(),
        Event::Turn(turn) => estimate_turn_bytes(turn, turn.parent_id.and_then(|id| transcript.get_turn(id))),
        Event::Failure(failure) => failure.message.len(),
        Event::Reply(_) | Event::Compaction(_) | Event::Command(_) => 0,
    }
}

/// Estimates the memory that `turn` does not share with `parent`.
fn estimate_turn_bytes(turn: &Turn, parent: Option<&Arc<Turn>>) -> usize {
    let (messages, planned_messages) = (&turn.request.messages, &turn.plan.messages);
    let shared_messages = parent.map_or(0, |parent| parent.request.messages.shared_prefix_len(messages));
    let shared_planned_messages = parent.map_or(0, |parent| parent.plan.messages.shared_prefix_len(planned_messages));
    // Both lists have a pointer for every chunk, shared or not, which adds up to about one byte per message.
    let mut bytes = size_of::<Turn>() + messages.len();
    bytes += (messages.len() - shared_messages) * MESSAGE_ENTRY_BYTES;
    bytes += (planned_messages.len() - shared_planned_messages) * PLAN_ENTRY_BYTES;

    let tools = &turn.request.preamble.tools;
    if parent.is_none_or(|parent| !Arc::ptr_eq(&parent.request.preamble.tools, tools)) {
        bytes += tools.iter().map(|tool| TEXT_COPIES * tool.json.bytes().len()).sum::<usize>();
    }
    if parent.is_none_or(|parent| !Arc::ptr_eq(&parent.request.fields, &turn.request.fields)) {
        for field in turn.request.fields.iter() {
            bytes += size_of_val(field);
            if let RequestFieldValue::Json(json) = &field.value {
                bytes += json.bytes().len();
            }
        }
    }
    bytes
}
