//! Copies a store's contents to another database.

use super::Store;
use super::db::{BULK_TIMEOUT, Connection, Statement, sql};
use super::error::{StoreErrorKind, StoreResult};
use super::format::{LogEntryHeader, decode_record, from_json};
use super::index;
use super::log::{self, LogEntry, LogPosition};
use crate::transcript::SessionId;

impl Store {
    /// Copies the tenant key, the learned constraints, and each session that `target` lacks. Returns the number of
    /// copied sessions. It is safe to run again after a failure. No proxy should be using either store.
    pub async fn copy_to(&self, target: &Store) -> StoreResult<usize> {
        target.copy_tenant_key(self).await?;
        let mut copied_count = 0;
        for row in self.query_indexed(vec![sql!("SELECT id FROM sessions ORDER BY updated, id")]).await? {
            let id = row.get_session_id(0)?;
            let read_result = self.database.read(BULK_TIMEOUT, move |connection| read_session(connection, id)).await;
            let (entries, blobs) = read_result.map_err(|error| error.with_context(format_args!("session {id}")))?;
            let write_result = target
                .writer
                .run(move |database, _| database.write(|connection| write_session(connection, id, &entries, blobs)));
            copied_count += usize::from(write_result.await?);
        }
        for row in self.query_indexed(vec![sql!("SELECT tenant, subject, lessons FROM lessons ORDER BY seq")]).await? {
            target.write_constraints(row.get_tenant_id(0)?, row.get_digest(1)?, from_json(&row.get_bytes(2)?)?).await?;
        }
        Ok(copied_count)
    }

    /// Copies the tenant key of `source`. With a different key, clients would get new tenant ids and lose their
    /// sessions.
    async fn copy_tenant_key(&self, source: &Store) -> StoreResult<()> {
        let key = *source.tenant_key.read();
        if key == *self.tenant_key.read() {
            return Ok(());
        }
        let update_key = move |connection: &mut dyn Connection| {
            index::index_new_entries(connection)?;
            if !connection.query_rows(sql!("SELECT 1 FROM sessions LIMIT 1"))?.is_empty() {
                return Err(
                    StoreErrorKind::Incompatible.with_message("the target already holds sessions of another store")
                );
            }
            connection.query_rows(sql!("UPDATE state SET tenant_key = ?1", &key[..]))
        };
        self.writer.run(move |database, _| database.write(update_key)).await?;
        *self.tenant_key.write() = key;
        Ok(())
    }
}

/// Returns the log entries of the session `id`, and the statements that insert its blobs.
fn read_session(connection: &mut dyn Connection, id: SessionId) -> StoreResult<(Vec<LogEntry>, Vec<Statement>)> {
    let rows = connection.query_rows(log::select_batches(id, 0, log::generate_writer_id()))?;
    let entries = rows.iter().map(|row| Ok(LogEntry::from_row(row)?.1)).collect::<StoreResult<Vec<_>>>()?;
    let mut blob_inserts = Vec::new();
    for entry in &entries {
        let Ok(LogEntryHeader::Events { new_blobs: ids, .. }) = decode_record(&entry.header) else { continue };
        for id in ids {
            let data = connection.query_row(log::select_blob(id))?.get_bytes(0)?;
            blob_inserts.push(log::insert_blob(id, data));
        }
    }
    Ok((entries, blob_inserts))
}

/// Inserts a session that `read_session` returned. Returns `false` if the database already has it.
fn write_session(
    connection: &mut dyn Connection,
    id: SessionId,
    entries: &[LogEntry],
    mut inserts: Vec<Statement>,
) -> StoreResult<bool> {
    if !connection.query_rows(log::select_tenant(id))?.is_empty() {
        return Ok(false);
    }
    let next_seq = LogPosition::read(connection)?.last_seq + 1;
    inserts.extend(entries.iter().zip(next_seq..).map(|(entry, seq)| entry.build_insert(seq)));
    connection.run_pipeline(&inserts)?;
    index::index_new_entries(connection)?;
    Ok(true)
}
