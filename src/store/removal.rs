//! Deletion and retention, the only operations that remove data. Both remove whole sessions.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jiff::Timestamp;

use super::cache::SessionCache;
use super::db::{BULK_TIMEOUT, Database, Statement, sql};
use super::error::{StoreErrorKind, StoreResult};
use super::format::LogEntryHeader;
use super::log::LogEntry;
use super::{Store, StoreLocation, index};
use crate::transcript::{SessionId, TenantId};

/// Approximate limits on one deletion transaction, so that commits can run between transactions.
const MAX_SESSIONS_PER_BATCH: usize = 64;
const MAX_BYTES_PER_BATCH: u64 = 8 << 20;
const RETENTION_INTERVAL: Duration = Duration::from_secs(10);
/// A purge fails while a checkpoint or a reader is active, so it is retried.
const MAX_PURGE_ATTEMPTS: usize = 6;
const PURGE_RETRY_DELAY: Duration = Duration::from_millis(400);

const DELETE_SESSION_SQL: [&str; 8] = [
    "DELETE FROM blobs WHERE id IN (SELECT blob FROM uses WHERE session = ?1)
        AND NOT EXISTS (SELECT 1 FROM uses WHERE blob = blobs.id AND session <> ?1)",
    "DELETE FROM uses WHERE session = ?1",
    "DELETE FROM log WHERE seq IN (SELECT seq FROM batches WHERE session = ?1)",
    "DELETE FROM batches WHERE session = ?1",
    "DELETE FROM observations WHERE session = ?1",
    "DELETE FROM keys WHERE session = ?1",
    "DELETE FROM search_filters WHERE session = ?1",
    "DELETE FROM sessions WHERE id = ?1",
];

const DELETABLE_BYTES_SQL: &str = "SELECT CAST(
    (SELECT COALESCE(SUM(bytes), 0) FROM sessions WHERE kept = 0) +
    (SELECT COALESCE(SUM(length(data)), 0) FROM blobs
        WHERE id NOT IN (SELECT blob FROM uses JOIN sessions ON sessions.id = session WHERE kept = 1))
    AS BIGINT)";

impl Store {
    /// Deletes the session `id`, and returns whether it existed.
    pub async fn delete_session(&self, id: SessionId) -> StoreResult<bool> {
        let deleted_count =
            self.delete_batch(sql!("SELECT id, bytes FROM sessions WHERE id = ?1", id), u64::MAX).await?;
        self.purge_deleted_rows().await?;
        Ok(deleted_count > 0)
    }

    /// Deletes the sessions, learned constraints and pause statistics of `tenant`. Returns the number of deleted sessions.
    pub async fn delete_tenant(&self, tenant: TenantId) -> StoreResult<usize> {
        let select_sql = "SELECT id, bytes FROM sessions WHERE tenant = ?1 LIMIT ?2";
        let deleted_count = self.delete_all_batches(|| sql!(select_sql, tenant, MAX_SESSIONS_PER_BATCH)).await?;
        self.delete_pause_statistics(tenant).await?;
        let delete_constraints = sql!("DELETE FROM lessons WHERE tenant = ?1", tenant);
        self.writer.run(|database, _| database.write(|connection| connection.query_rows(delete_constraints))).await?;
        let constraints = &self.cache.constraints;
        for (key, _) in constraints.iter().filter(|(key, _)| key.0 == tenant) {
            constraints.invalidate(&*key);
        }
        self.purge_deleted_rows().await?;
        Ok(deleted_count)
    }

    /// Applies the retention settings every `RETENTION_INTERVAL`. Never returns.
    pub async fn run_retention_loop(&self) {
        loop {
            if let Err(error) = self.store_pause_statistics().await {
                tracing::debug!(%error, "can't store the latest pause statistics");
            }
            match self.apply_retention(Timestamp::now()).await {
                Ok(0) => {}
                Ok(sessions) => tracing::info!(sessions, "retention deleted old sessions"),
                // An outage has been logged already.
                Err(error) if error.is_outage() => tracing::debug!(%error, "retention will try again"),
                Err(error) => tracing::warn!(%error, "retention failed, and will try again"),
            }
            tokio::time::sleep(RETENTION_INTERVAL).await;
        }
    }

    /// Deletes the sessions older than `max_age`, then the oldest sessions while the store exceeds its size limit.
    /// Retention-exempt sessions are never deleted. Returns the number of deleted sessions.
    pub async fn apply_retention(&self, now: Timestamp) -> StoreResult<usize> {
        // Reading the log lets an idle process evict the sessions that other processes have deleted.
        self.sync_and_query(Vec::new).await?;
        let select_oldest = |before: Timestamp| {
            let text = "SELECT id, bytes FROM sessions WHERE updated < ?1 AND kept = 0 ORDER BY updated LIMIT ?2";
            sql!(text, before, MAX_SESSIONS_PER_BATCH)
        };
        let mut deleted_count = 0;
        if let Some(cutoff) = self.settings.max_age.and_then(|age| now.checked_sub(age).ok()) {
            deleted_count += self.delete_all_batches(|| select_oldest(cutoff)).await?;
            if deleted_count > 0 {
                self.delete_unused_pause_statistics(cutoff).await?;
            }
        }
        let memory_limit = (self.settings.location == StoreLocation::Memory).then_some(self.settings.cache_bytes);
        let limit = self.settings.max_bytes.into_iter().chain(memory_limit).min().unwrap_or(u64::MAX);
        while let excess_bytes @ 1.. = self.compute_excess_bytes(limit).await? {
            match self.delete_batch(select_oldest(Timestamp::MAX), excess_bytes).await? {
                0 => break,
                batch_count => deleted_count += batch_count,
            }
        }
        if deleted_count > 0 {
            self.purge_deleted_rows().await?;
        }
        Ok(deleted_count)
    }

    /// Returns the number of bytes to delete to meet `limit`. Half of `limit` always remains available to
    /// non-exempt sessions. Otherwise exempt sessions could fill the limit, and every new session would be deleted
    /// at once.
    async fn compute_excess_bytes(&self, limit: u64) -> StoreResult<u64> {
        let bytes_over_limit @ 1.. = self.measure_used_bytes().await?.saturating_sub(limit) else { return Ok(0) };
        let rows = self.query_indexed(vec![sql!(DELETABLE_BYTES_SQL)]).await?;
        let deletable_bytes = rows.first().map_or(Ok(0), |row| row.get_count(0))?;
        let reserved_bytes = limit / 2;
        Ok(bytes_over_limit.min(deletable_bytes.saturating_sub(reserved_bytes)))
    }

    async fn measure_used_bytes(&self) -> StoreResult<u64> {
        let rows = self.query_indexed(vec![sql!(self.database.sql_dialect().used_bytes)]).await?;
        let used_bytes = rows.first().map_or(Ok(0), |row| row.get_count(0))?;
        self.used_bytes.store(used_bytes, SeqCst);
        Ok(used_bytes)
    }

    async fn delete_all_batches(&self, build_select: impl Fn() -> Statement) -> StoreResult<usize> {
        let mut deleted_count = 0;
        while let batch_count @ 1.. = self.delete_batch(build_select(), u64::MAX).await? {
            deleted_count += batch_count;
        }
        Ok(deleted_count)
    }

    /// Deletes sessions in the order of the `id, bytes` rows of `select`, until their total size reaches
    /// `target_bytes` or `MAX_BYTES_PER_BATCH`. Returns the number of deleted sessions.
    async fn delete_batch(&self, select: Statement, target_bytes: u64) -> StoreResult<usize> {
        self.writer
            .run(move |database, cache| {
                delete_selected_sessions(database, cache, select, target_bytes.min(MAX_BYTES_PER_BATCH))
            })
            .await
    }

    /// Truncates the write-ahead log, which still contains the deleted rows.
    async fn purge_deleted_rows(&self) -> StoreResult<()> {
        let Some(purge_sql) = self.database.sql_dialect().purge else { return Ok(()) };
        for _ in 0..MAX_PURGE_ATTEMPTS {
            let purge_result = self.writer.run(move |database, _| {
                database.run_maintenance(BULK_TIMEOUT, |connection| connection.query_row(sql!(purge_sql)))
            });
            if purge_result.await?.get_int(0)? == 0 {
                return Ok(());
            }
            tokio::time::sleep(PURGE_RETRY_DELAY).await;
        }
        Err(StoreErrorKind::Unavailable.with_message(
            "the sessions were deleted, but their text remains in the write-ahead log while another program reads the database",
        ))
    }
}

fn delete_selected_sessions(
    database: &Database,
    cache: &SessionCache,
    select: Statement,
    target_bytes: u64,
) -> StoreResult<usize> {
    let (deleted_count, deletion_entry) = database.write(|connection| {
        // The index tables must be current to list all entries of a session and all references to a blob.
        index::index_new_entries(connection)?;
        let (mut ids, mut total_bytes) = (Vec::new(), 0);
        for row in connection.query_rows(select)? {
            if total_bytes < target_bytes {
                ids.push(row.get_session_id(0)?);
                total_bytes += row.get_count(1)?;
            }
        }
        if ids.is_empty() {
            return Ok((0, None));
        }
        // The deletion entry informs other processes, and prevents reuse of the deleted entries' sequence numbers.
        let entry = LogEntry::from_header(TenantId::default(), cache.writer_id, &LogEntryHeader::Deleted(ids.clone()));
        let seq = entry.append(connection)?;
        let deletions = ids.iter().flat_map(|&id| DELETE_SESSION_SQL.map(|text| sql!(text, id)));
        let shrink = database.sql_dialect().shrink.map(|text| sql!(text));
        connection.run_pipeline(&deletions.chain(shrink).collect::<Vec<_>>())?;
        Ok((ids.len(), Some((seq, entry))))
    })?;
    if let Some((seq, entry)) = deletion_entry {
        cache.apply_entry(seq, &entry);
    }
    Ok(deleted_count)
}
