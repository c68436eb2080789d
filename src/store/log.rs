//! The log table, to which every commit appends and which every process reads to update its cache.

use bytes::Bytes;
use uuid::Uuid;

use super::db::{Connection, SqlRow, Statement, sql};
use super::error::StoreResult;
use super::format::{LogEntryHeader, encode_record};
use crate::transcript::{Digest, SessionId, TenantId};

/// The session id of entries that contain no events: deletions and learned constraints.
pub const NO_SESSION: SessionId = SessionId(Uuid::nil());

/// A process that is this many entries behind resets its cache instead of applying them. Older deletion and
/// constraint entries can therefore be pruned from the log.
pub const MAX_LOG_LAG: i64 = 4096;

/// Identifies the writer of an entry, so that a writer can skip its own entries.
pub type WriterId = i64;

pub struct LogEntry {
    pub session: SessionId,
    pub tenant: TenantId,
    pub writer_id: WriterId,
    pub header: Bytes,
    pub data: Bytes,
}

/// The sequence numbers of the last log entry and of the last indexed entry.
#[derive(Clone, Copy)]
pub struct LogPosition {
    pub last_seq: i64,
    pub indexed_seq: i64,
}

pub fn generate_writer_id() -> WriterId {
    Uuid::new_v4().as_u64_pair().1.cast_signed()
}

impl LogEntry {
    pub fn from_header(tenant: TenantId, writer_id: WriterId, header: &LogEntryHeader) -> Self {
        Self { session: NO_SESSION, tenant, writer_id, header: encode_record(header), data: Bytes::new() }
    }

    /// Reads the columns `seq, session, tenant, author, outline`, and leaves `data` empty.
    pub fn from_header_row(row: &SqlRow) -> StoreResult<(i64, Self)> {
        let (session, tenant, writer_id) = (row.get_session_id(1)?, row.get_tenant_id(2)?, row.get_int(3)?);
        Ok((row.get_int(0)?, Self { session, tenant, writer_id, header: row.get_bytes(4)?, data: Bytes::new() }))
    }

    /// Reads the columns `seq, session, tenant, author, outline, data`.
    pub fn from_row(row: &SqlRow) -> StoreResult<(i64, Self)> {
        let (seq, entry) = Self::from_header_row(row)?;
        Ok((seq, Self { data: row.get_bytes(5)?, ..entry }))
    }

    /// Appends this entry and returns its sequence number. Must run inside a write transaction.
    pub fn append(&self, connection: &mut dyn Connection) -> StoreResult<i64> {
        let seq = LogPosition::read(connection)?.last_seq + 1;
        connection.query_rows(self.build_insert(seq))?;
        Ok(seq)
    }

    pub fn build_insert(&self, seq: i64) -> Statement {
        let Self { session, tenant, writer_id, ref header, ref data } = *self;
        sql!(
            "INSERT INTO log VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
            seq,
            session,
            tenant,
            writer_id,
            header.clone(),
            data.clone()
        )
    }
}

impl LogPosition {
    pub fn read(connection: &mut dyn Connection) -> StoreResult<Self> {
        let row = connection.query_row(sql!("SELECT COALESCE((SELECT MAX(seq) FROM log), 0), indexed FROM state"))?;
        Ok(Self { last_seq: row.get_int(0)?, indexed_seq: row.get_int(1)? })
    }
}

pub fn insert_blob(id: Digest, data: Bytes) -> Statement {
    sql!("INSERT INTO blobs VALUES (?1, ?2) ON CONFLICT DO NOTHING", id, data)
}

pub fn select_blob(id: Digest) -> Statement {
    sql!("SELECT data FROM blobs WHERE id = ?1", id)
}

/// Selects up to `MAX_LOG_LAG` entries after `seq`, without their `data` column.
pub fn select_headers_after(seq: i64) -> Statement {
    // The addition keeps SQLite from recompiling the statement on every call, as it does for a bare `LIMIT`
    // parameter.
    sql!(
        "SELECT seq, session, tenant, author, outline FROM log WHERE seq > ?1 ORDER BY seq LIMIT ?2 + CAST(0 AS BIGINT)",
        seq,
        MAX_LOG_LAG
    )
}

/// Selects the entries of `session` after `seq`, indexed or not, except those written by `reader`.
pub fn select_batches(session: SessionId, seq: i64, reader: WriterId) -> Statement {
    sql!(
        "SELECT seq, session, tenant, author, outline, data FROM log WHERE author <> ?3 AND seq IN (
            SELECT seq FROM batches WHERE session = ?1 AND seq > ?2
            UNION ALL
            SELECT seq FROM log WHERE seq > (SELECT indexed FROM state) AND seq > ?2 AND session = ?1
        ) ORDER BY seq",
        session,
        seq,
        reader,
    )
}

pub fn select_tenant(session: SessionId) -> Statement {
    sql!(
        "SELECT tenant FROM sessions WHERE id = ?1
        UNION ALL
        SELECT tenant FROM log WHERE seq > (SELECT indexed FROM state) AND session = ?1
        LIMIT 1",
        session,
    )
}

/// Selects one row if the entry `seq` of `session` still exists.
pub fn select_batch_exists(session: SessionId, seq: i64) -> Statement {
    sql!("SELECT 1 FROM log WHERE seq = ?1 AND session = ?2", seq, session)
}
