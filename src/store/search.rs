//! The search index: one Bloom filter for each session, which a background task builds.
//!
//! A filter is valid while its `version` equals the session's stored size. A session without a valid filter is a
//! candidate for every search, so the index affects only the speed of a search and never its result.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;

use super::db::{BULK_TIMEOUT, Connection, SqlRow, run_blocking, sql};
use super::error::{StoreErrorKind, StoreResult};
use super::{Session, Store};
use crate::session::{FILTER_BLOCK_BYTES, FilterKey, build_search_filter};
use crate::transcript::{SessionId, TenantId};

/// The number of filters that one statement tests.
const SCAN_BATCH_SIZE: usize = 512;
/// The number of keys that [`SELECT_FILTER_BLOCKS_SQL`] tests.
const PROBE_COUNT: usize = 6;
const FIRST_BLOCK_COLUMN: usize = 3;

/// The store is idle after this long without a commit. It is also the interval at which the indexer looks for work.
const IDLE_DELAY: Duration = Duration::from_secs(5);
/// A session is indexed after this long without an update, so that a running agent's session is indexed rarely.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_mins(10);
/// While the store is idle or a search needs the index, only this many of the latest sessions wait for `QUIET_PERIOD`.
const MAX_DEFERRED_SESSIONS: usize = 32;
/// Under load, the indexer pauses for this multiple of the time that a batch took.
const PAUSE_FACTOR: u32 = 19;
/// Limits on one batch, so that its write transaction delays no commit by much.
const MAX_SESSIONS_PER_BATCH: usize = 32;
const MAX_BYTES_PER_BATCH: i64 = 4 << 20;

const _: () = assert!(FILTER_BLOCK_BYTES == 32);
const SELECT_FILTER_BLOCKS_SQL: &str = "SELECT id, tenant, updated,
        substr(bits, CAST(?4 % blocks AS INTEGER) * 32 + 1, 32), substr(bits, CAST(?5 % blocks AS INTEGER) * 32 + 1, 32),
        substr(bits, CAST(?6 % blocks AS INTEGER) * 32 + 1, 32), substr(bits, CAST(?7 % blocks AS INTEGER) * 32 + 1, 32),
        substr(bits, CAST(?8 % blocks AS INTEGER) * 32 + 1, 32), substr(bits, CAST(?9 % blocks AS INTEGER) * 32 + 1, 32)
    FROM (
        SELECT id, tenant, updated, bytes FROM sessions WHERE (updated, id) < (?1, ?2)
        ORDER BY updated DESC, id DESC LIMIT ?3
    ) AS page LEFT JOIN search_filters ON session = id AND version = bytes
    ORDER BY updated DESC, id DESC";

/// A position in the list of sessions, which is ordered by update time and id, both descending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionCursor {
    pub(super) updated_micros: i64,
    pub id: SessionId,
}

/// A session that may match a search.
pub struct SearchCandidate {
    pub cursor: SessionCursor,
    tenant: TenantId,
}

impl SessionCursor {
    /// The position before the latest session.
    pub const START: Self = Self { updated_micros: i64::MAX, id: SessionId(Uuid::max()) };
}

impl fmt::Display for SessionCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.updated_micros, self.id)
    }
}

impl FromStr for SessionCursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_parts =
            |(micros, id): (&str, &str)| Some(Self { updated_micros: micros.parse().ok()?, id: id.parse().ok()? });
        text.split_once('_')
            .and_then(parse_parts)
            .ok_or_else(|| format!("{text:?} is not a cursor from a search result"))
    }
}

impl Store {
    /// Tests the filters of one batch of the sessions after `cursor`. Returns the sessions that may contain all of
    /// `keys`, latest first, and the cursor for the next batch if there is one.
    pub async fn find_search_candidates(
        &self,
        keys: &[FilterKey],
        cursor: SessionCursor,
    ) -> StoreResult<(Vec<SearchCandidate>, Option<SessionCursor>)> {
        let mut select = sql!(SELECT_FILTER_BLOCKS_SQL, cursor.updated_micros, cursor.id, SCAN_BATCH_SIZE);
        for index in 0..PROBE_COUNT {
            select.params.push(keys.get(index).map_or(0, |key| key.block_selector()).into());
        }
        let rows = self.query_indexed(vec![select]).await?;
        let read_cursor = |row: &SqlRow| -> StoreResult<SessionCursor> {
            Ok(SessionCursor { updated_micros: row.get_int(2)?, id: row.get_session_id(0)? })
        };
        let (mut candidates, mut unindexed_count) = (Vec::new(), 0);
        for row in &rows {
            // The blocks are null if the session has no valid filter.
            let get_block = |index: usize| row.get_bytes(FIRST_BLOCK_COLUMN + index).ok();
            unindexed_count += usize::from(get_block(0).is_none());
            let mut probes = keys.iter().take(PROBE_COUNT).enumerate();
            if probes.all(|(index, key)| get_block(index).is_none_or(|block| key.is_in_block(&block))) {
                candidates.push(SearchCandidate { cursor: read_cursor(row)?, tenant: row.get_tenant_id(1)? });
            }
        }
        if unindexed_count > MAX_DEFERRED_SESSIONS {
            self.search_demand.notify_one();
        }
        Ok((candidates, rows.last().filter(|_| rows.len() == SCAN_BATCH_SIZE).map(read_cursor).transpose()?))
    }

    /// Loads `candidate` without adding it to the session cache. Returns `None` if it was deleted or is undecodable.
    pub async fn load_search_candidate(&self, candidate: &SearchCandidate) -> StoreResult<Option<Arc<Session>>> {
        let id = candidate.cursor.id;
        let result = match self.cache.get_live(id) {
            Some(_) => self.get_session(id).await,
            None => self.load_uncached_session(id, candidate.tenant).await.map(Some),
        };
        result.or_else(|error| if error.kind == StoreErrorKind::Undecodable { Ok(None) } else { Err(error) })
    }

    /// Builds the missing filters in the background. Never returns.
    pub async fn run_search_indexer(&self) {
        // Every session that was last updated before this time has been indexed.
        let mut indexed_until_micros = i64::MIN;
        let (mut last_seq, mut last_commit_time) = (self.cache.applied_seq.load(SeqCst), Instant::now());
        // A search has asked for the filters of the sessions before this time. The limit is fixed, so that continuous
        // traffic cannot prolong the unthrottled work.
        let mut demanded_until_micros = i64::MIN;
        let mut pause = IDLE_DELAY;
        loop {
            let is_notified = tokio::time::timeout(pause, self.search_demand.notified()).await.is_ok();
            if is_notified && indexed_until_micros >= demanded_until_micros {
                (indexed_until_micros, demanded_until_micros) = (i64::MIN, Timestamp::now().as_microsecond());
            }
            let is_demanded = indexed_until_micros < demanded_until_micros;
            let (start_time, seq) = (Instant::now(), self.cache.applied_seq.load(SeqCst));
            if seq != last_seq {
                (last_seq, last_commit_time) = (seq, start_time);
            }
            let is_eager = is_demanded || last_commit_time.elapsed() >= IDLE_DELAY;
            let result = self.index_next_sessions(&mut indexed_until_micros, is_eager).await;
            let has_backlog = result.unwrap_or_else(|error| {
                tracing::debug!(%error, "can't update the search index; the next attempt follows");
                false
            });
            if !has_backlog {
                demanded_until_micros = i64::MIN;
            }
            pause = match (has_backlog, is_eager) {
                (false, _) => IDLE_DELAY,
                (true, true) => Duration::ZERO,
                (true, false) => start_time.elapsed() * PAUSE_FACTOR,
            };
        }
    }

    /// Indexes one batch of the sessions that are due, oldest first, and advances `from_micros` past it. Returns
    /// whether there was any.
    async fn index_next_sessions(&self, from_micros: &mut i64, is_eager: bool) -> StoreResult<bool> {
        let start_micros = *from_micros;
        let select_batch = move |connection: &mut dyn Connection| {
            let mut end_micros = (Timestamp::now() - QUIET_PERIOD).as_microsecond();
            if is_eager {
                let select_sql = "SELECT updated FROM sessions ORDER BY updated DESC LIMIT 1 OFFSET ?1";
                for row in connection.query_rows(sql!(select_sql, MAX_DEFERRED_SESSIONS - 1))? {
                    end_micros = end_micros.max(row.get_int(0)?);
                }
            }
            let select_sql = "SELECT id, tenant, bytes, updated FROM sessions WHERE updated >= ?1 AND updated < ?2
                AND NOT EXISTS (SELECT 1 FROM search_filters WHERE session = id AND version = bytes)
                ORDER BY updated LIMIT ?3";
            let rows = connection.query_rows(sql!(select_sql, start_micros, end_micros, MAX_SESSIONS_PER_BATCH))?;
            Ok((rows, end_micros))
        };
        let (rows, end_micros) = self.database.read(BULK_TIMEOUT, select_batch).await?;
        if rows.is_empty() {
            *from_micros = end_micros.max(start_micros);
            return Ok(false);
        }
        let (mut filters, mut batch_bytes, mut last_micros) = (Vec::new(), 0, start_micros);
        for row in rows {
            // `version` is read before the events, so a filter never covers less than its version claims.
            let (id, version) = (row.get_session_id(0)?, row.get_int(2)?);
            filters.push((id, version, self.build_filter(id, row.get_tenant_id(1)?).await?));
            (batch_bytes, last_micros) = (batch_bytes + version, row.get_int(3)?);
            if batch_bytes >= MAX_BYTES_PER_BATCH {
                break;
            }
        }
        self.writer.run(|database, _| database.write(|connection| write_filters(connection, filters))).await?;
        *from_micros = last_micros;
        Ok(true)
    }

    async fn build_filter(&self, id: SessionId, tenant: TenantId) -> StoreResult<Bytes> {
        match self.load_uncached_session(id, tenant).await {
            Ok(session) => run_blocking(move || Ok(session.read(build_search_filter).into())).await,
            // A search cannot read this session either.
            Err(error) if error.kind == StoreErrorKind::Undecodable => Ok(vec![0; FILTER_BLOCK_BYTES].into()),
            Err(error) => Err(error),
        }
    }
}

/// Stores the filters of the sessions that still exist. Must run inside a write transaction.
fn write_filters(connection: &mut dyn Connection, filters: Vec<(SessionId, i64, Bytes)>) -> StoreResult<()> {
    let checks: Vec<_> = filters.iter().map(|(id, ..)| sql!("SELECT 1 FROM sessions WHERE id = ?1", *id)).collect();
    let upsert_sql = "INSERT INTO search_filters VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT (session) DO UPDATE SET version = ?2, blocks = ?3, bits = ?4";
    let mut upserts = Vec::new();
    for ((id, version, bits), session_rows) in filters.into_iter().zip(connection.run_pipeline(&checks)?) {
        if !session_rows.is_empty() {
            upserts.push(sql!(upsert_sql, id, version, bits.len() / FILTER_BLOCK_BYTES, bits));
        }
    }
    connection.run_pipeline(&upserts).map(drop)
}
