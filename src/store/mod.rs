//! Persists transcripts in SQLite, PostgreSQL or memory, behind an in-memory session cache.
//!
//! A commit appends one entry to a log table. The index tables are derived from the log later, in batches. Each
//! process reads the log's new entries to learn what other processes appended or deleted. `docs/storage.md`
//! describes the tables.

mod cache;
mod catalog;
mod copy;
mod db;
mod earlier_requests;
mod error;
pub mod format;
mod index;
mod keep_warm;
mod log;
mod lookup;
mod maps;
mod prefix_indexes;
mod ranking;
mod removal;
mod search;
mod session;
mod settings;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::RwLock;
use uuid::Uuid;

pub use catalog::{HourlyTotals, SessionListQuery, SessionListing, SessionPage};
pub use error::{StoreError, StoreErrorKind};
pub use prefix_indexes::SharedPrefixIndex;
pub use search::SessionCursor;
pub use session::Session;
pub use settings::{StoreLocation, StoreSettings};

use self::cache::{SessionCache, hash_index_key};
use self::db::{Database, TenantKey};
use self::error::StoreResult;
use self::format::LogEntryHeader;
use self::keep_warm::PauseCache;
use self::session::PendingEvent;
use self::writer::StoreWriter;
use crate::transcript::{Digest, Event, RememberedConstraints, SessionId, TenantId};

pub struct Store {
    settings: StoreSettings,
    database: Arc<Database>,
    cache: Arc<SessionCache>,
    writer: StoreWriter,
    tenant_key: Arc<RwLock<TenantKey>>,
    /// The size of the stored data at the last retention check.
    used_bytes: AtomicU64,
    pauses: PauseCache,
    /// Wakes the search indexer when a search finds many sessions without a filter.
    search_demand: tokio::sync::Notify,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreHealth {
    /// Whether the latest read and the latest write both succeeded.
    pub is_up: bool,
    /// The number of database failures and undecodable sessions since the store was opened.
    pub error_count: u64,
    /// The size of SQLite's files, or of the data in PostgreSQL.
    pub disk_bytes: u64,
    pub cached_bytes: u64,
    /// The number of jobs queued for the writer thread.
    pub queue_length: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OpenMode {
    ExistingOnly,
    Immediate,
    RetryInBackground,
}

impl Store {
    /// Opens the store. Creates it if it does not exist, and quarantines a corrupt SQLite file.
    pub async fn open(settings: &StoreSettings) -> StoreResult<Arc<Self>> {
        Self::open_with_mode(settings.clone(), OpenMode::Immediate).await
    }

    /// Like `open`, but succeeds while the database is full, locked or unreachable. Calls then fail until the
    /// writer thread has opened it.
    pub async fn open_with_retry(settings: &StoreSettings) -> StoreResult<Arc<Self>> {
        Self::open_with_mode(settings.clone(), OpenMode::RetryInBackground).await
    }

    /// Opens an existing store for a CLI command. It never creates or replaces a database.
    pub async fn open_existing(settings: &StoreSettings) -> StoreResult<Arc<Self>> {
        Self::open_with_mode(settings.clone(), OpenMode::ExistingOnly).await
    }

    async fn open_with_mode(settings: StoreSettings, open_mode: OpenMode) -> StoreResult<Arc<Self>> {
        let may_create = open_mode != OpenMode::ExistingOnly;
        let error_context = format!("can't open the store at {}", settings.location);
        let open_result = db::run_blocking(move || {
            let database = Arc::new(Database::new(&settings.location, may_create)?);
            let cache = Arc::new(SessionCache::new(settings.cache_bytes));
            let tenant_key = Arc::new(RwLock::new(db::generate_tenant_key()));
            match open_database(&database, &cache, &tenant_key, may_create) {
                Err(error) if open_mode == OpenMode::RetryInBackground && error.is_transient() => {
                    tracing::warn!(%error, store = %settings.location, "the store is unavailable; requests are forwarded unrecorded until it opens");
                }
                result => result?,
            }
            let writer = StoreWriter::start(database.clone(), cache.clone(), may_create.then(|| tenant_key.clone()))?;
            Ok(Arc::new(Self {
                settings,
                database,
                cache,
                writer,
                tenant_key,
                used_bytes: AtomicU64::default(),
                pauses: Default::default(),
                search_demand: Default::default(),
            }))
        });
        open_result.await.map_err(|error| error.with_context(error_context))
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.settings
    }

    /// Returns the keyed hash of `identity`, which is a credential or the value of the tenant header.
    pub fn derive_tenant_id(&self, identity: &[u8]) -> TenantId {
        TenantId(blake3::keyed_hash(&self.tenant_key.read(), identity).into())
    }

    /// Creates an empty session. Nothing is written to the database before its first commit.
    pub fn create_session(&self, tenant: TenantId) -> Arc<Session> {
        let id = SessionId(Uuid::new_v4());
        self.cache.get_live_or_insert_with(id, || Session::new(id, tenant, false))
    }

    /// Appends `events` to the session in memory, where the next lookup finds them. Skips events that the
    /// transcript already contains.
    pub fn append(&self, session: &Arc<Session>, events: impl IntoIterator<Item = Event>) {
        let mut transcript = session.transcript.write();
        let mut pending = session.pending_events.lock();
        let first_new_index = transcript.events().len();
        for event in events {
            if transcript.get_event(event.id()).is_none() {
                let keys = transcript.append(event.clone());
                for &key in &keys {
                    self.cache.recent_keys.lock().insert(hash_index_key(session.tenant, key), session.id);
                }
                pending.push(PendingEvent { event, keys });
            }
        }
        session.add_size_from(&transcript, first_new_index);
        drop((transcript, pending));
        self.cache.mark_used(session);
    }

    /// Starts writing the session's pending events. The write continues if the future is dropped. Once the future
    /// resolves successfully, the events survive `kill -9`.
    ///
    /// After a failure, this `Session` value cannot commit again, and the next lookup reloads the session from the
    /// database.
    pub fn commit(&self, session: &Arc<Session>) -> impl Future<Output = StoreResult<()>> + Send + use<> {
        self.writer.commit(session, &self.cache)
    }

    /// Returns the cached constraints that were learned for `tenant`. `scope` is a hash of the upstream and the
    /// model.
    pub fn get_constraints(&self, tenant: TenantId, scope: Digest) -> RememberedConstraints {
        self.cache.constraints.get(&(tenant, scope)).unwrap_or_default()
    }

    /// Replaces the constraints for `tenant` and `scope` in the cache, and queues the database write.
    pub fn set_constraints(&self, tenant: TenantId, scope: Digest, constraints: RememberedConstraints) {
        drop(self.write_constraints(tenant, scope, constraints));
    }

    fn write_constraints(
        &self,
        tenant: TenantId,
        scope: Digest,
        constraints: RememberedConstraints,
    ) -> impl Future<Output = StoreResult<()>> {
        let header = LogEntryHeader::Constraints { scope, constraints: format::to_json(&constraints) };
        let entry = log::LogEntry::from_header(tenant, self.cache.writer_id, &header);
        self.cache.constraints.insert((tenant, scope), constraints);
        self.writer.run(move |database, _| {
            database.write(|connection| {
                entry.append(connection)?;
                index::index_new_entries(connection)
            })
        })
    }

    /// Returns the store's health without querying the database.
    pub fn get_health(&self) -> StoreHealth {
        StoreHealth {
            is_up: self.database.get_outage_error().is_none(),
            error_count: self.database.error_count(),
            disk_bytes: self.database.file_bytes().unwrap_or_else(|| self.used_bytes.load(SeqCst)),
            cached_bytes: self.cache.cached_bytes(),
            queue_length: self.writer.queue_length(),
        }
    }

    /// Waits for queued writes, indexes the log, and closes the database connections.
    pub async fn close(&self) {
        if let Err(error) = self.store_pause_statistics().await {
            tracing::debug!(%error, "can't store the latest pause statistics before closing");
        }
        let close_result = self.writer.run(|database, _| {
            let index_result = index::index_if_needed(database);
            database.disconnect();
            index_result
        });
        if let Err(error) = close_result.await {
            tracing::debug!(%error, "can't index the log before closing; the next process will index it");
        }
    }
}

/// Opens `database`, copies its tenant key into `tenant_key`, and resets `cache` to the end of its log. If
/// `may_create` is set, a new database is created with the current `tenant_key`.
fn open_database(
    database: &Database,
    cache: &SessionCache,
    tenant_key: &RwLock<TenantKey>,
    may_create: bool,
) -> StoreResult<()> {
    let new_key = may_create.then(|| *tenant_key.read());
    database.open(new_key, |connection, stored_key| {
        *tenant_key.write() = stored_key;
        cache.reset(connection)
    })
}
