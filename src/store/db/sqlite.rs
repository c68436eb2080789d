//! The SQLite engine, with a database in a private directory or in memory.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rusqlite::types::ValueRef;
use rusqlite::{ErrorCode, OpenFlags};

use super::{Connection, DatabaseEngine, REQUEST_TIMEOUT, SqlDialect, SqlRow, SqlValue, Statement};
use crate::store::error::{StoreError, StoreErrorKind, StoreResult};

const STATEMENT_CACHE_CAPACITY: usize = 64;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// The fraction of `REQUEST_TIMEOUT` to wait for a lock, so that the call fails before its caller times out.
const LOCK_TIMEOUT_FRACTION: f32 = 0.9;

const DATABASE_FILE_NAME: &str = "refrain.db";
/// The file name suffixes of the database, its write-ahead log and that log's index.
const FILE_SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];

/// These pragmas take effect only before the first table is created.
const FILE_LAYOUT_SQL: &str = "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;";

/// Checkpoints normally run on the checkpoint thread. The automatic checkpoint at 64 MiB is a fallback: under
/// continuous writes, only a checkpoint between two commits lets SQLite restart the write-ahead log.
const CONNECTION_SETTINGS_SQL: &str =
    "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 8192; PRAGMA journal_size_limit = 75000000;";

static SQL_DIALECT: SqlDialect = SqlDialect {
    is_embedded: true,
    begin_write: &["BEGIN IMMEDIATE"],
    has_tables: "SELECT 1 FROM sqlite_schema WHERE name = 'state'",
    migrations: &[include_str!("migrations/0001.sqlite.sql"), include_str!("migrations/0002.sqlite.sql")],
    used_bytes: "SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    checkpoint: Some("PRAGMA wal_checkpoint(PASSIVE)"),
    shrink: Some("PRAGMA incremental_vacuum"),
    purge: Some("PRAGMA wal_checkpoint(TRUNCATE)"),
};

pub struct SqliteEngine {
    directory: Option<PathBuf>,
    /// The identity of the database file when it was last opened.
    file_identity: Mutex<Option<FileIdentity>>,
}

/// A file's device and inode numbers.
type FileIdentity = (u64, u64);

impl SqliteEngine {
    pub fn in_memory() -> Self {
        Self { directory: None, file_identity: Mutex::default() }
    }

    pub fn in_directory(directory: &Path, may_create: bool) -> StoreResult<Self> {
        if !may_create && !directory.join(DATABASE_FILE_NAME).try_exists()? {
            return Err(
                StoreErrorKind::NotFound.with_message(format!("there is no {DATABASE_FILE_NAME} in that directory"))
            );
        }
        // SQLite cannot mistake an absolute path for a `file:` URI.
        Ok(Self { directory: Some(std::path::absolute(directory)?), file_identity: Mutex::default() })
    }
}

impl DatabaseEngine for SqliteEngine {
    fn connect(&self) -> StoreResult<Box<dyn Connection>> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut connection = match &self.directory {
            Some(directory) => rusqlite::Connection::open_with_flags(directory.join(DATABASE_FILE_NAME), flags)?,
            None => rusqlite::Connection::open_in_memory()?,
        };
        connection.busy_handler(Some(build_busy_handler()))?;
        connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
        // Switching to WAL mode does not invoke the busy handler, so it is retried here.
        let mut wait_for_lock = build_busy_handler();
        while let Err(error) = initialize_file_layout(&connection) {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(1) {
                return Err(error.into());
            }
        }
        connection.execute_batch(CONNECTION_SETTINGS_SQL)?;
        Ok(Box::new(connection))
    }

    fn sql_dialect(&self) -> &'static SqlDialect {
        &SQL_DIALECT
    }

    fn supports_multiple_connections(&self) -> bool {
        self.directory.is_some()
    }

    fn quarantine_database(&self) -> StoreResult<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let quarantine_name = format!("damaged-{}.db", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ"));
        // An empty file comes from an earlier attempt that failed to initialise the new database, and is not worth
        // keeping.
        if fs::metadata(directory.join(DATABASE_FILE_NAME)).is_ok_and(|file| file.len() > 0) {
            for suffix in FILE_SUFFIXES.iter().rev() {
                let rename_result = fs::rename(
                    directory.join(format!("{DATABASE_FILE_NAME}{suffix}")),
                    directory.join(format!("{quarantine_name}{suffix}")),
                );
                ignore_error_kind(io::ErrorKind::NotFound, rename_result)?;
            }
            tracing::error!(kept_as = %directory.join(quarantine_name).display(), "the database is damaged; starting a new one");
        }
        Ok(())
    }

    fn create_database(&self) -> StoreResult<()> {
        Ok(self.directory.as_deref().map_or(Ok(()), create_private_database_file)?)
    }

    fn record_file_identity(&self) {
        *self.file_identity.lock() = self.directory.as_deref().and_then(|directory| read_file_identity(directory).ok());
    }

    fn is_file_removed(&self) -> bool {
        let (Some(directory), Some(recorded_identity)) = (&self.directory, *self.file_identity.lock()) else {
            return false;
        };
        match read_file_identity(directory) {
            Ok(identity) => identity != recorded_identity,
            Err(error) => matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
        }
    }

    fn file_bytes(&self) -> Option<u64> {
        let Some(directory) = &self.directory else { return Some(0) };
        let files = FILE_SUFFIXES
            .iter()
            .filter_map(|suffix| fs::metadata(directory.join(format!("{DATABASE_FILE_NAME}{suffix}"))).ok());
        Some(files.map(|metadata| metadata.len()).sum())
    }
}

#[cfg(unix)]
fn read_file_identity(directory: &Path) -> io::Result<FileIdentity> {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(directory.join(DATABASE_FILE_NAME)).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Windows does not let an open database file be deleted or replaced.
#[cfg(not(unix))]
fn read_file_identity(_directory: &Path) -> io::Result<FileIdentity> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Applies `FILE_LAYOUT_SQL` to a new database only, because setting `auto_vacuum` takes the write lock.
fn initialize_file_layout(connection: &rusqlite::Connection) -> rusqlite::Result<()> {
    let mode: String = connection.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
    if mode == "wal" { Ok(()) } else { connection.execute_batch(FILE_LAYOUT_SQL) }
}

/// Returns a busy handler that retries every `LOCK_RETRY_INTERVAL`. SQLite's default handler backs off so far that
/// a busy proxy would starve a CLI command.
fn build_busy_handler() -> impl FnMut(i32) -> bool + Send {
    let mut start_time = Instant::now();
    move |attempt_count| {
        if attempt_count == 0 {
            start_time = Instant::now();
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
        start_time.elapsed() < REQUEST_TIMEOUT.mul_f32(LOCK_TIMEOUT_FRACTION)
    }
}

/// Creates the database file with mode 0600, which SQLite copies to its other files. The directory gets mode 0700
/// only if it is empty, because a directory with other files may have other uses.
fn create_private_database_file(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    {
        use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
        options.mode(0o600);
        if fs::read_dir(directory)?.next().is_none() {
            // A mounted volume may belong to another user.
            ignore_error_kind(
                io::ErrorKind::PermissionDenied,
                fs::set_permissions(directory, fs::Permissions::from_mode(0o700)),
            )?;
        }
    }
    // An existing database must not be opened here: closing the descriptor would release this process's POSIX locks
    // on it.
    ignore_error_kind(
        io::ErrorKind::AlreadyExists,
        options.write(true).create_new(true).open(directory.join(DATABASE_FILE_NAME)).map(drop),
    )
}

fn ignore_error_kind(kind: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

impl Connection for rusqlite::Connection {
    fn run_pipeline(&mut self, statements: &[Statement]) -> StoreResult<Vec<Vec<SqlRow>>> {
        statements.iter().map(|statement| Ok(run_query(self, statement)?)).collect()
    }

    fn run_script(&mut self, script: &str) -> StoreResult<()> {
        Ok(self.execute_batch(script)?)
    }
}

fn run_query(connection: &rusqlite::Connection, statement: &Statement) -> rusqlite::Result<Vec<SqlRow>> {
    let mut prepared = connection.prepare_cached(statement.text)?;
    let column_count = prepared.column_count();
    let params = statement.params.iter().map(|param| match param {
        SqlValue::Int(int) => ValueRef::Integer(*int),
        SqlValue::Bytes(bytes) => ValueRef::Blob(bytes),
        SqlValue::Text(text) => ValueRef::Text(text.as_bytes()),
        SqlValue::Null => ValueRef::Null,
    });
    let convert_value = |value: ValueRef| match value {
        ValueRef::Integer(int) => SqlValue::Int(int),
        ValueRef::Blob(bytes) => SqlValue::Bytes(Bytes::copy_from_slice(bytes)),
        _ => SqlValue::Null,
    };
    let read_row = |row: &rusqlite::Row| {
        let values = (0..column_count).map(|index| row.get_ref(index).map(convert_value));
        values.collect::<StoreResult<_, _>>().map(SqlRow)
    };
    prepared.query_map(rusqlite::params_from_iter(params), read_row)?.collect()
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DatabaseCorrupt | NotADatabase) => StoreErrorKind::Corrupt.with_message(error),
            Some(PermissionDenied | ReadOnly | CannotOpen) => {
                StoreErrorKind::Unavailable.with_message(error).permanent_if(true)
            }
            _ => StoreErrorKind::Unavailable.with_message(error),
        }
    }
}
