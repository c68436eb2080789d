//! The in-memory cache of sessions, blobs and learned constraints, which is kept current by reading the log.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::db::{Connection, sql};
use super::error::StoreResult;
use super::format::{Blob, LogEntryHeader, decode_header, from_json};
use super::log::{self, LogEntry, LogPosition, WriterId};
use super::maps::{RecentKeyIndex, WeakMap};
use super::prefix_indexes::PrefixIndexCache;
use super::session::Session;
use crate::transcript::{Digest, LookupKey, RememberedConstraints, SessionId, TenantId, Tool, WireMessage};

const MAX_CONSTRAINT_SCOPES: u32 = 10_000;
/// A session's cache weight exceeds its size by one part in this many, so that few appends reinsert it.
const WEIGHT_HEADROOM_DIVISOR: usize = 8;

pub struct SessionCache {
    /// Every session that is still referenced, so that one id never has two transcripts in use.
    live_sessions: Mutex<WeakMap<SessionId, Session>>,
    /// Strong references to the most recently used sessions.
    recent_sessions: Cache<SessionId, Arc<Session>>,
    pub recent_keys: Mutex<RecentKeyIndex>,
    pub constraints: Cache<(TenantId, Digest), RememberedConstraints>,
    pub(super) prefix_indexes: PrefixIndexCache,
    shared_messages: Mutex<WeakMap<Digest, WireMessage>>,
    shared_tools: Mutex<WeakMap<Digest, Tool>>,
    /// The sequence number of the last log entry that was applied to this cache.
    pub applied_seq: AtomicI64,
    /// The writer id on this process's constraint and deletion entries.
    pub writer_id: WriterId,
}

/// Returns the digest under which `key` is indexed for `tenant`.
pub fn hash_index_key(tenant: TenantId, key: LookupKey) -> Digest {
    tenant.0.chain_with(key.digest)
}

impl SessionCache {
    pub fn new(cache_bytes: u64) -> Self {
        let weigh =
            |_: &SessionId, session: &Arc<Session>| session.cache_weight.load(SeqCst).try_into().unwrap_or(u32::MAX);
        // Moka's default admission policy rejects new entries, but a new session is the most likely to be needed
        // again.
        let lru = EvictionPolicy::lru;
        Self {
            live_sessions: Mutex::default(),
            recent_sessions: Cache::builder().max_capacity(cache_bytes).weigher(weigh).eviction_policy(lru()).build(),
            recent_keys: Mutex::default(),
            constraints: Cache::builder().max_capacity(MAX_CONSTRAINT_SCOPES.into()).eviction_policy(lru()).build(),
            prefix_indexes: PrefixIndexCache::new(),
            shared_messages: Mutex::default(),
            shared_tools: Mutex::default(),
            applied_seq: AtomicI64::default(),
            writer_id: log::generate_writer_id(),
        }
    }

    pub fn get_live(&self, id: SessionId) -> Option<Arc<Session>> {
        self.live_sessions.lock().get(&id)
    }

    pub fn get_live_or_insert_with(
        &self,
        id: SessionId,
        create_session: impl FnOnce() -> Arc<Session>,
    ) -> Arc<Session> {
        self.live_sessions.lock().get_or_insert_with(id, create_session)
    }

    /// Marks `session` as most recently used, and updates its cache weight if it has outgrown that weight.
    pub fn mark_used(&self, session: &Arc<Session>) {
        let (bytes, cache_weight) = (session.estimated_bytes.load(SeqCst), session.cache_weight.load(SeqCst));
        if session.is_evicted.load(SeqCst) || (bytes <= cache_weight && self.recent_sessions.get(&session.id).is_some())
        {
            return;
        }
        session.cache_weight.store(bytes + bytes / WEIGHT_HEADROOM_DIVISOR, SeqCst);
        self.recent_sessions.insert(session.id, session.clone());
        // Another thread may have evicted the session since the first check.
        if session.is_evicted.load(SeqCst) {
            self.recent_sessions.invalidate(&session.id);
        }
    }

    pub fn cached_bytes(&self) -> u64 {
        self.recent_sessions.run_pending_tasks();
        self.recent_sessions.weighted_size()
    }

    /// Removes `session` from the cache, so that the next lookup reloads it from the database.
    pub fn evict(&self, session: &Session) {
        session.is_evicted.store(true, SeqCst);
        let mut live_sessions = self.live_sessions.lock();
        if live_sessions.get(&session.id).is_some_and(|live_session| live_session.writer_id == session.writer_id) {
            live_sessions.remove(&session.id);
            drop(live_sessions);
            self.recent_sessions.invalidate(&session.id);
        }
    }

    /// Evicts `session` and makes its later commits fail, because the log lacks some of its events.
    pub fn poison(&self, session: &Session) {
        session.is_poisoned.store(true, SeqCst);
        self.evict(session);
    }

    pub fn get_blob(&self, id: Digest) -> Option<Blob> {
        let message = self.shared_messages.lock().get(&id).map(Blob::Message);
        message.or_else(|| self.shared_tools.lock().get(&id).map(Blob::Tool))
    }

    /// Returns the shared copy of the blob `id`. If there is none, `blob` becomes that copy.
    pub fn intern_blob(&self, id: Digest, blob: Blob) -> Blob {
        match blob {
            Blob::Message(message) => Blob::Message(self.shared_messages.lock().get_or_insert_with(id, || message)),
            Blob::Tool(tool) => Blob::Tool(self.shared_tools.lock().get_or_insert_with(id, || tool)),
        }
    }

    /// Applies one log entry to the cache. This is idempotent.
    pub fn apply_entry(&self, seq: i64, entry: &LogEntry) {
        match self.get_live(entry.session) {
            Some(session) if session.writer_id == entry.writer_id => return,
            Some(session) => drop(session.latest_known_seq.fetch_max(seq, SeqCst)),
            None => {}
        }
        let Ok((header, observations)) = decode_header(&entry.header) else { return };
        self.prefix_indexes.apply_records(&observations, entry.session);
        match header {
            LogEntryHeader::Events { keys, .. } => {
                let mut recent_keys = self.recent_keys.lock();
                for key in keys {
                    recent_keys.insert(key, entry.session);
                }
            }
            LogEntryHeader::Deleted(ids) => {
                for session in ids.iter().filter_map(|&id| self.get_live(id)) {
                    self.poison(&session);
                }
                self.prefix_indexes.remove_sessions(&ids);
            }
            LogEntryHeader::Constraints { scope, constraints } if entry.writer_id != self.writer_id => {
                self.constraints.insert((entry.tenant, scope), from_json(&constraints).unwrap_or_default());
            }
            LogEntryHeader::Constraints { .. } => {}
        }
    }

    /// Applies the log rows that follow `after_seq`. Returns `false` without applying any if they are `MAX_LOG_LAG`
    /// or more entries ahead, because deletion entries in between may have been pruned.
    pub fn apply_entries(&self, after_seq: i64, rows: &[super::db::SqlRow]) -> StoreResult<bool> {
        let Some(last_row) = rows.last() else { return Ok(true) };
        let last_seq = last_row.get_int(0)?;
        if last_seq - after_seq >= log::MAX_LOG_LAG {
            return Ok(false);
        }
        for row in rows {
            let (seq, entry) = LogEntry::from_header_row(row)?;
            self.apply_entry(seq, &entry);
        }
        self.applied_seq.fetch_max(last_seq, SeqCst);
        Ok(true)
    }

    /// Evicts every session and prefix index, reloads the learned constraints, and applies the log's unindexed entries.
    pub fn reset(&self, connection: &mut dyn Connection) -> StoreResult<()> {
        let position = LogPosition::read(connection)?;
        let select_latest_sql = "SELECT tenant, subject, lessons FROM lessons ORDER BY seq DESC LIMIT ?1";
        for row in connection.query_rows(sql!(select_latest_sql, i64::from(MAX_CONSTRAINT_SCOPES)))? {
            self.constraints
                .insert((row.get_tenant_id(0)?, row.get_digest(1)?), from_json(&row.get_bytes(2)?).unwrap_or_default());
        }
        let sessions = self.live_sessions.lock().values();
        sessions.iter().for_each(|session| self.evict(session));
        self.prefix_indexes.clear();
        self.applied_seq.store(position.indexed_seq, SeqCst);
        loop {
            let rows = connection.query_rows(log::select_headers_after(self.applied_seq.load(SeqCst)))?;
            let Some(last_row) = rows.last() else { return Ok(()) };
            self.apply_entries(last_row.get_int(0)?, &rows)?;
        }
    }
}
