//! The connection pool for either database: one writer, several readers, and their circuit breakers.

mod migrate;
mod postgres;
mod postgres_url;
mod sql;
mod sqlite;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use migrate::{generate_tenant_key, read_tenant_key};
pub use postgres_url::describe_url;
pub(super) use sql::sql;
pub use sql::{Connection, SqlRow, SqlValue, Statement};

use super::StoreLocation;
use super::error::{StoreError, StoreErrorKind, StoreResult};

/// The timeout for a lock or a server response while a client request is waiting.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for bulk work of unknown size.
pub const BULK_TIMEOUT: Duration = Duration::from_secs(30);
/// After a failure, the circuit breaker fails calls immediately for this long.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_READERS: usize = 8;
/// Up to this many lookups in an embedded database are faster than switching to another thread and back.
const MAX_INLINE_STATEMENTS: usize = 24;

pub type TenantKey = [u8; 32];

/// The operations that differ between SQLite and PostgreSQL.
trait DatabaseEngine: Send + Sync {
    fn connect(&self) -> StoreResult<Box<dyn Connection>>;
    fn sql_dialect(&self) -> &'static SqlDialect;

    /// Whether a second connection sees the same data.
    fn supports_multiple_connections(&self) -> bool {
        true
    }

    /// Creates an empty database if none exists.
    fn create_database(&self) -> StoreResult<()> {
        Ok(())
    }

    /// Renames a corrupt database so that a new one can be created. No connection may be open.
    fn quarantine_database(&self) -> StoreResult<()> {
        Ok(())
    }

    /// Records which file the connections use, for [`Self::is_file_removed`].
    fn record_file_identity(&self) {}

    /// Whether the recorded file has been deleted, moved or replaced.
    fn is_file_removed(&self) -> bool {
        false
    }

    /// Returns the size of the database files, if that is known without a query.
    fn file_bytes(&self) -> Option<u64> {
        None
    }
}

/// The SQL that differs between the databases.
pub struct SqlDialect {
    /// Whether the database runs in this process, so that a lookup takes microseconds.
    is_embedded: bool,
    /// Begins a transaction that excludes all other writers, so that sequence numbers follow commit order.
    begin_write: &'static [&'static str],
    /// Selects a row if refrain's tables exist.
    has_tables: &'static str,
    /// The script at index `n` migrates format `n` to format `n + 1`.
    migrations: &'static [&'static str],
    /// Selects the size of the stored data in bytes.
    pub used_bytes: &'static str,
    /// Copies committed data from the write-ahead log to the database file, without blocking other connections.
    pub checkpoint: Option<&'static str>,
    /// Returns the space of the rows deleted in this transaction to the file system.
    pub shrink: Option<&'static str>,
    /// Removes deleted rows from the write-ahead log. A non-zero first column in the result means that it must be
    /// retried.
    pub purge: Option<&'static str>,
}

pub struct Database {
    engine: Box<dyn DatabaseEngine>,
    writer: Mutex<Option<Box<dyn Connection>>>,
    /// Idle read connections, each with the value of `generation` at the time it was opened.
    idle_readers: Mutex<Vec<(u64, Box<dyn Connection>)>>,
    reader_permits: Semaphore,
    /// Incremented whenever the database is reopened or replaced, which invalidates older connections.
    generation: AtomicU64,
    is_corrupt: AtomicBool,
    /// Holds the error while the database is not open. Every call then fails with that error.
    open_breaker: CircuitBreaker,
    // Reads and writes have separate breakers, because a full or locked database can still be read.
    read_breaker: CircuitBreaker,
    write_breaker: CircuitBreaker,
    error_count: AtomicU64,
}

/// Holds the earliest time for a retry and the error, if the latest call failed.
#[derive(Default)]
struct CircuitBreaker(Mutex<Option<(Instant, StoreError)>>);

impl Database {
    /// Creates the pool without connecting.
    pub fn new(location: &StoreLocation, may_create: bool) -> StoreResult<Self> {
        let engine: Box<dyn DatabaseEngine> = match location {
            StoreLocation::Directory(directory) => Box::new(sqlite::SqliteEngine::in_directory(directory, may_create)?),
            StoreLocation::Memory => Box::new(sqlite::SqliteEngine::in_memory()),
            StoreLocation::Postgres(url) => Box::new(postgres::PostgresEngine::new(url)?),
        };
        Ok(Self {
            engine,
            writer: Mutex::default(),
            idle_readers: Mutex::default(),
            reader_permits: Semaphore::new(MAX_READERS),
            generation: AtomicU64::default(),
            is_corrupt: AtomicBool::default(),
            open_breaker: CircuitBreaker::default(),
            read_breaker: CircuitBreaker::default(),
            write_breaker: CircuitBreaker::default(),
            error_count: AtomicU64::default(),
        })
    }

    /// Connects, migrates, and calls `initialize` with the stored tenant key. Other calls fail until that has
    /// succeeded. If `new_key` is `None`, no database is created or quarantined. This function blocks.
    pub fn open(
        &self,
        new_key: Option<TenantKey>,
        initialize: impl Fn(&mut dyn Connection, TenantKey) -> StoreResult<()>,
    ) -> StoreResult<()> {
        let initialize = |key| self.with_writer(BULK_TIMEOUT, |connection| initialize(connection, key));
        self.generation.fetch_add(1, SeqCst);
        self.disconnect();
        let stored_key = self.connect_and_migrate(new_key);
        let result = match (stored_key.clone().and_then(initialize), new_key) {
            (Err(error), Some(new_key)) if error.kind == StoreErrorKind::Corrupt => {
                self.replace_corrupt(stored_key.unwrap_or(new_key)).and_then(initialize)
            }
            (result, _) => result,
        };
        self.is_corrupt.store(false, SeqCst);
        *self.open_breaker.0.lock() = result.clone().err().map(|error| (Instant::now() + RETRY_DELAY, error));
        result.inspect_err(|_| self.count_error())
    }

    /// Returns whether the SQLite file was removed, and if so fails every call until the database is
    /// opened again. Open connections would go on writing to a file that no later process can find.
    pub fn detect_removal(&self) -> bool {
        let mut open_failure = self.open_breaker.0.lock();
        let is_removed = !self.is_corrupt() && self.engine.is_file_removed();
        if is_removed && open_failure.is_none() {
            let error =
                StoreErrorKind::Unavailable.with_message("the database file was deleted or replaced while it was open");
            tracing::warn!(%error, "dropping the cached sessions and reopening the store");
            self.count_error();
            *open_failure = Some((Instant::now(), error));
        }
        is_removed
    }

    /// Returns the error of the last attempt to open the database, if it is time to retry.
    pub fn get_open_error_if_retry_due(&self) -> Option<StoreError> {
        let (retry_at, error) = self.open_breaker.0.lock().clone()?;
        (Instant::now() >= retry_at).then_some(error)
    }

    /// Connects to the PostgreSQL server at `url` without checking or creating tables.
    #[cfg(test)]
    pub fn connect_to(url: &str) -> StoreResult<Box<dyn Connection>> {
        let mut connection = postgres::PostgresEngine::new(url)?.connect()?;
        connection.set_timeout(BULK_TIMEOUT);
        Ok(connection)
    }

    fn connect_and_migrate(&self, new_key: Option<TenantKey>) -> StoreResult<TenantKey> {
        if new_key.is_some() {
            self.engine.create_database()?;
        }
        let mut connection = self.engine.connect()?;
        let key = migrate::migrate_database(&mut *connection, self.sql_dialect(), new_key)?;
        self.engine.record_file_identity();
        *self.writer.lock() = Some(connection);
        Ok(key)
    }

    /// Quarantines the corrupt database, and creates a new one with the tenant key `key`.
    pub fn replace_corrupt(&self, key: TenantKey) -> StoreResult<TenantKey> {
        self.is_corrupt.store(true, SeqCst);
        self.generation.fetch_add(1, SeqCst);
        self.disconnect();
        self.engine.quarantine_database()?;
        let key = self.connect_and_migrate(Some(key))?;
        self.is_corrupt.store(false, SeqCst);
        *self.read_breaker.0.lock() = None;
        *self.write_breaker.0.lock() = None;
        Ok(key)
    }

    /// Closes the idle connections; a later call reconnects. Closing the last connection to a SQLite file
    /// checkpoints its write-ahead log.
    pub fn disconnect(&self) {
        if self.engine.supports_multiple_connections() {
            self.idle_readers.lock().clear();
            *self.writer.lock() = None;
        }
    }

    pub fn sql_dialect(&self) -> &'static SqlDialect {
        self.engine.sql_dialect()
    }

    pub fn is_corrupt(&self) -> bool {
        self.is_corrupt.load(SeqCst)
    }

    pub fn file_bytes(&self) -> Option<u64> {
        self.engine.file_bytes()
    }

    /// Returns the error of the latest open, read or write, if one of them failed.
    pub fn get_outage_error(&self) -> Option<StoreError> {
        let breakers = [&self.open_breaker, &self.read_breaker, &self.write_breaker];
        let (_, error) = breakers.iter().find_map(|breaker| breaker.0.lock().clone())?;
        Some(error)
    }

    /// Whether the database is embedded and healthy, so that a small write should take microseconds.
    pub fn is_embedded_and_healthy(&self) -> bool {
        self.sql_dialect().is_embedded
            && !self.is_corrupt()
            && !self.detect_removal()
            && self.get_outage_error().is_none()
    }

    pub fn error_count(&self) -> u64 {
        self.error_count.load(SeqCst)
    }

    pub fn count_error(&self) {
        self.error_count.fetch_add(1, SeqCst);
    }

    /// Runs a few indexed lookups for a client request. An embedded database runs them on this thread, preferably
    /// on the writer's connection, because commits invalidate the page caches of the other connections.
    pub async fn run_lookups(self: &Arc<Self>, statements: Vec<Statement>) -> StoreResult<Vec<Vec<SqlRow>>> {
        if self.sql_dialect().is_embedded && statements.len() <= MAX_INLINE_STATEMENTS {
            if let Some(Some(connection)) = self.writer.try_lock().as_deref_mut() {
                return self.run_with_breaker(&self.read_breaker, || connection.run_pipeline(&statements));
            }
            if self.engine.supports_multiple_connections() && !self.idle_readers.lock().is_empty() {
                return self.read_blocking(REQUEST_TIMEOUT, |connection| connection.run_pipeline(&statements));
            }
        }
        self.read(REQUEST_TIMEOUT, move |connection| connection.run_pipeline(&statements)).await
    }

    /// Runs `task` with a read connection on the blocking thread pool.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        timeout: Duration,
        task: impl FnOnce(&mut dyn Connection) -> StoreResult<T> + Send + 'static,
    ) -> StoreResult<T> {
        let permit = tokio::time::timeout(timeout, self.reader_permits.acquire()).await;
        let _permit =
            permit.map_err(|_| StoreErrorKind::Unavailable.with_message("every connection to the database is busy"))?;
        let database = self.clone();
        run_blocking(move || database.read_blocking(timeout, task)).await
    }

    pub fn read_blocking<T>(
        &self,
        timeout: Duration,
        task: impl FnOnce(&mut dyn Connection) -> StoreResult<T>,
    ) -> StoreResult<T> {
        self.run_with_breaker(&self.read_breaker, || {
            if !self.engine.supports_multiple_connections() {
                return self.with_writer(timeout, task);
            }
            let generation = self.generation.load(SeqCst);
            let is_usable = |(connection_generation, connection): &(u64, Box<dyn Connection>)| {
                *connection_generation == generation && connection.is_open()
            };
            let idle_reader = std::iter::from_fn(|| self.idle_readers.lock().pop()).find(is_usable);
            let mut connection = match idle_reader {
                Some((_, connection)) => connection,
                None => self.engine.connect()?,
            };
            connection.set_timeout(timeout);
            let result = task(&mut *connection);
            match &result {
                // The other idle connections have probably been disconnected too.
                Err(error) if error.is_outage() => self.idle_readers.lock().clear(),
                _ => self.idle_readers.lock().push((generation, connection)),
            }
            result
        })
    }

    /// Runs `task` in one transaction that excludes all other writers. This function blocks.
    pub fn write<T>(&self, task: impl FnOnce(&mut dyn Connection) -> StoreResult<T>) -> StoreResult<T> {
        self.run_maintenance(REQUEST_TIMEOUT, |connection| run_transaction(connection, self.sql_dialect(), task))
    }

    /// Runs `task` on the writer's connection, outside a transaction. This function blocks.
    pub fn run_maintenance<T>(
        &self,
        timeout: Duration,
        task: impl FnOnce(&mut dyn Connection) -> StoreResult<T>,
    ) -> StoreResult<T> {
        self.run_with_breaker(&self.write_breaker, || self.with_writer(timeout, task))
    }

    fn with_writer<T>(
        &self,
        timeout: Duration,
        task: impl FnOnce(&mut dyn Connection) -> StoreResult<T>,
    ) -> StoreResult<T> {
        let mut writer = self.writer.lock();
        let open_connection = writer.take().filter(|connection| connection.is_open());
        let connection = writer.insert(open_connection.map_or_else(|| self.engine.connect(), Ok)?);
        connection.set_timeout(timeout);
        task(&mut **connection)
    }

    /// Runs `task` unless `breaker` is open, and records its outcome in `breaker`.
    fn run_with_breaker<T>(&self, breaker: &CircuitBreaker, task: impl FnOnce() -> StoreResult<T>) -> StoreResult<T> {
        if let Some((_, error)) = &*self.open_breaker.0.lock() {
            return Err(error.clone());
        }
        if self.is_corrupt() {
            return Err(StoreErrorKind::Corrupt.with_message("the database is damaged"));
        }
        match &mut *breaker.0.lock() {
            Some((retry_at, error)) if Instant::now() < *retry_at => return Err(error.clone()),
            // This call is the probe. Other calls keep failing immediately until it finishes or times out.
            Some((retry_at, _)) => *retry_at = Instant::now() + REQUEST_TIMEOUT + RETRY_DELAY,
            None => {}
        }
        let result = task();
        let outage = result.as_ref().err().filter(|error| error.is_outage());
        let new_failure = outage.map(|error| (Instant::now() + RETRY_DELAY, error.clone()));
        let previous_failure = std::mem::replace(&mut *breaker.0.lock(), new_failure);
        if let Some(error) = outage {
            self.count_error();
            self.is_corrupt.fetch_or(error.kind == StoreErrorKind::Corrupt, SeqCst);
            // The server may have lost its tables, and only reopening the database creates them again.
            if !error.is_transient() && !self.sql_dialect().is_embedded {
                *self.open_breaker.0.lock() = Some((Instant::now(), error.clone()));
            }
        }
        match (previous_failure, outage) {
            (None, Some(error)) => tracing::warn!(%error, "the store failed"),
            (Some(_), None) => tracing::info!("the store works again"),
            _ => {}
        }
        result
    }
}

fn run_transaction<T>(
    connection: &mut dyn Connection,
    sql_dialect: &SqlDialect,
    task: impl FnOnce(&mut dyn Connection) -> StoreResult<T>,
) -> StoreResult<T> {
    let begin: Vec<_> = sql_dialect.begin_write.iter().map(|text| sql!(text)).collect();
    let result = connection.run_pipeline(&begin).and_then(|_| task(connection)).and_then(|value| {
        connection.query_rows(sql!("COMMIT"))?;
        Ok(value)
    });
    if result.is_err() {
        // `ROLLBACK` fails only if the transaction has already ended.
        let _ = connection.run_script("ROLLBACK");
    }
    result
}

pub async fn run_blocking<T: Send + 'static>(task: impl FnOnce() -> StoreResult<T> + Send + 'static) -> StoreResult<T> {
    tokio::task::spawn_blocking(task).await.map_err(|error| StoreErrorKind::Unavailable.with_message(error))?
}
