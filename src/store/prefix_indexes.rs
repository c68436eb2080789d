//! Keeps the prefix indexes in memory, and rebuilds one from the observations in the log when it is first needed.
//!
//! An observation is part of the header of a session's log entry. It therefore reaches other processes with the log,
//! and is deleted with the session.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::db::{SqlRow, sql};
use super::error::StoreResult;
use super::format::{ObservationRecord, decode_header, from_json, to_json};
use super::log::LogEntry;
use super::{Session, Store};
use crate::cache::{PrefixIndex, PrefixObservation};
use crate::transcript::{Digest, EventId, SessionId, TenantId, Turn};

/// The number of log entries that an index is rebuilt from.
const MAX_LOADED_ENTRIES: usize = 512;
/// The estimated memory of all indexes, above which the least recently used are evicted.
const MAX_TOTAL_BYTES: u64 = 64 << 20;
/// An index is estimated to be as large as its observations, within these bounds.
const MIN_INDEX_BYTES: usize = 2 << 10;
const MAX_INDEX_BYTES: usize = 512 << 10;

/// The prefix index of one tenant and scope, which concurrent requests share.
#[derive(Default)]
pub struct SharedPrefixIndex {
    key: Digest,
    state: Mutex<IndexState>,
}

#[derive(Default)]
struct IndexState {
    index: Arc<PrefixIndex>,
    /// The most recently observed turns, because a log entry can be applied more than once.
    recent_turn_ids: VecDeque<EventId>,
    observed_bytes: usize,
}

impl SharedPrefixIndex {
    /// Returns the current index. An update copies the index while a snapshot exists, so hold it only briefly.
    pub fn take_snapshot(&self) -> Arc<PrefixIndex> {
        self.state.lock().index.clone()
    }

    fn observe(&self, observation: &PrefixObservation, encoded_len: usize, session_id: SessionId) {
        let mut state = self.state.lock();
        if state.recent_turn_ids.contains(&observation.turn_id) {
            return;
        }
        state.recent_turn_ids.truncate(MAX_LOADED_ENTRIES);
        state.recent_turn_ids.push_front(observation.turn_id);
        state.observed_bytes = state.observed_bytes.saturating_add(encoded_len);
        Arc::make_mut(&mut state.index).observe(observation, session_id);
    }

    /// An undecodable `record` is skipped, since the index only informs estimates and breakpoints.
    fn observe_record(&self, record: &ObservationRecord, session_id: SessionId) {
        if let Ok(observation) = from_json(&record.json) {
            self.observe(&observation, record.json.len(), session_id);
        }
    }

    /// Returns a power of two, so that the weight in the cache seldom changes.
    fn estimate_bytes(&self) -> u32 {
        self.state.lock().observed_bytes.clamp(MIN_INDEX_BYTES, MAX_INDEX_BYTES).next_power_of_two() as u32
    }
}

pub(super) struct PrefixIndexCache {
    indexes: Cache<Digest, Arc<SharedPrefixIndex>>,
    /// The number of deletions and resets so far. An index that was loading during one is not cached.
    removal_count: AtomicU64,
}

impl PrefixIndexCache {
    pub fn new() -> Self {
        let weigh = |_: &Digest, index: &Arc<SharedPrefixIndex>| index.estimate_bytes();
        let builder = Cache::builder().max_capacity(MAX_TOTAL_BYTES).weigher(weigh);
        Self { indexes: builder.eviction_policy(EvictionPolicy::lru()).build(), removal_count: AtomicU64::default() }
    }

    /// Adds the observations of a log entry to the indexes that are in memory.
    pub fn apply_records(&self, records: &[ObservationRecord], session_id: SessionId) {
        for record in records {
            self.update_index(record.index_key, |index| index.observe_record(record, session_id));
        }
    }

    pub fn remove_sessions(&self, session_ids: &[SessionId]) {
        if session_ids.is_empty() {
            return;
        }
        self.removal_count.fetch_add(1, SeqCst);
        let session_ids: HashSet<_> = session_ids.iter().collect();
        for (_, shared) in &self.indexes {
            Arc::make_mut(&mut shared.state.lock().index).remove_sessions(|id| session_ids.contains(&id));
        }
    }

    pub fn clear(&self) {
        self.removal_count.fetch_add(1, SeqCst);
        self.indexes.iter().for_each(|(key, _)| self.indexes.invalidate(&*key));
    }

    fn update_index(&self, key: Digest, update: impl FnOnce(&SharedPrefixIndex)) {
        let Some(index) = self.indexes.get(&key) else { return };
        let previous_bytes = index.estimate_bytes();
        update(&index);
        if index.estimate_bytes() != previous_bytes {
            self.indexes.insert(key, index);
        }
    }
}

impl Store {
    /// Returns the prefix index of `tenant`. `scope` is a hash of the upstream account and the model.
    pub async fn load_prefix_index(&self, tenant: TenantId, scope: Digest) -> StoreResult<Arc<SharedPrefixIndex>> {
        let (cache, key) = (&self.cache.prefix_indexes, tenant.0.chain_with(scope));
        if let Some(index) = cache.indexes.get(&key) {
            return Ok(index);
        }
        let removal_count = cache.removal_count.load(SeqCst);
        const _: () = assert!(MAX_LOADED_ENTRIES == 512);
        let select_sql = "SELECT seq, session, tenant, author, outline FROM log WHERE seq IN (
            SELECT seq FROM (SELECT seq FROM observations WHERE scope = ?1 ORDER BY seq DESC LIMIT 512) AS latest
            UNION ALL
            SELECT seq FROM log WHERE seq > (SELECT indexed FROM state) AND tenant = ?2
        ) ORDER BY seq";
        let rows = self.database.run_lookups(vec![sql!(select_sql, key, tenant)]).await?.pop().unwrap_or_default();
        let index = Arc::new(build_index(key, &rows)?);
        let cached_index = cache.indexes.get_with(key, || index);
        if cache.removal_count.load(SeqCst) != removal_count {
            cache.indexes.invalidate(&key);
        }
        Ok(cached_index)
    }

    /// Returns a turn that an index refers to, if its session is in memory.
    pub fn find_cached_turn(&self, session_id: SessionId, turn_id: EventId) -> Option<Arc<Turn>> {
        self.cache.get_live(session_id)?.read(|transcript| transcript.get_turn(turn_id).cloned())
    }

    /// Adds `observation` to `index` at once, and to the log with the next commit of `session`.
    pub fn record_observation(&self, session: &Session, index: &SharedPrefixIndex, observation: &PrefixObservation) {
        // A deleted session must not return to the index.
        if session.is_poisoned.load(SeqCst) {
            return;
        }
        let json = to_json(observation);
        self.cache.prefix_indexes.update_index(index.key, |index| index.observe(observation, json.len(), session.id));
        session.pending_observations.lock().push(ObservationRecord { index_key: index.key, json });
    }
}

fn build_index(key: Digest, rows: &[SqlRow]) -> StoreResult<SharedPrefixIndex> {
    let index = SharedPrefixIndex { key, state: Mutex::default() };
    for row in rows {
        let (_, entry) = LogEntry::from_header_row(row)?;
        let records = decode_header(&entry.header).map(|(_, records)| records).unwrap_or_default();
        for record in records.iter().filter(|record| record.index_key == key) {
            index.observe_record(record, entry.session);
        }
    }
    Ok(index)
}
