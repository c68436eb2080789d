//! Looks up sessions by key or id, and loads what other processes have appended to them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::cache::{SessionCache, hash_index_key};
use super::db::{BULK_TIMEOUT, Connection, SqlRow, Statement, sql};
use super::error::{StoreErrorKind, StoreResult};
use super::format::{LogEntryHeader, decode_blob, decode_events, decode_record};
use super::log::{self, LogEntry};
use super::maps::MAX_SESSIONS_PER_KEY;
use super::{Session, Store};
use crate::transcript::{Digest, LookupKey, SessionId, TenantId};

impl Store {
    /// Returns the sessions of `tenant` under the first of `keys` that has any, latest first and at most
    /// `MAX_SESSIONS_PER_KEY`. They include the events of other processes. Undecodable sessions are skipped.
    pub async fn find_sessions(&self, tenant: TenantId, mut keys: &[LookupKey]) -> StoreResult<Vec<Arc<Session>>> {
        while !keys.is_empty() {
            // Keys after the first cached key matter only if its sessions are gone, so they are deferred to the
            // next iteration. A cached unique key has only one session, so its database query is skipped.
            let is_cached =
                |&key: &LookupKey| !self.cache.recent_keys.lock().get(hash_index_key(tenant, key)).is_empty();
            let first_cached_index = keys.iter().position(is_cached);
            let (current_keys, deferred_keys) = keys.split_at(first_cached_index.map_or(keys.len(), |index| index + 1));
            let skips_last_query = first_cached_index.is_some() && current_keys.last().is_some_and(|key| key.is_unique);
            let digests: Vec<_> = current_keys.iter().map(|&key| hash_index_key(tenant, key)).collect();
            let queried_digests = &digests[..digests.len() - usize::from(skips_last_query)];
            let mut query_results = self.query_session_keys(queried_digests).await?.into_iter();
            for &digest in &digests {
                let rows = query_results.next();
                let mut sessions = self.load_candidates(tenant, digest, rows.as_deref().unwrap_or_default()).await?;
                if sessions.is_empty() && rows.is_none() {
                    // The cached session of the unique key is gone, so the skipped query is needed after all.
                    let rows = self.query_session_keys(&[digest]).await?.remove(0);
                    sessions = self.load_candidates(tenant, digest, &rows).await?;
                }
                if !sessions.is_empty() {
                    return Ok(sessions);
                }
            }
            keys = deferred_keys;
        }
        Ok(Vec::new())
    }

    /// Returns the session `id` of any tenant, including the events of other processes.
    pub async fn get_session(&self, id: SessionId) -> StoreResult<Option<Arc<Session>>> {
        self.sync_and_query(Vec::new).await?;
        let tenant = match self.cache.get_live(id) {
            Some(session) => Some(session.tenant),
            None if id == log::NO_SESSION => None,
            None => {
                let results = self.database.run_lookups(vec![log::select_tenant(id)]).await?;
                results.iter().flatten().next().map(|row| row.get_tenant_id(0)).transpose()?
            }
        };
        match tenant {
            Some(tenant) => self.load_session(id, tenant).await,
            None => Ok(None),
        }
    }

    /// Loads a private copy of the session `id` from the database, so that bulk reads evict nothing from the cache.
    /// The copy is empty if the session does not exist.
    pub(super) async fn load_uncached_session(&self, id: SessionId, tenant: TenantId) -> StoreResult<Arc<Session>> {
        let (cache, session) = (self.cache.clone(), Session::new(id, tenant, true));
        let load =
            move |connection: &mut dyn Connection| apply_new_batches(connection, &cache, &session).map(|()| session);
        self.database.read(BULK_TIMEOUT, load).await
    }

    /// Applies new log entries to the cache, and runs the statements from `build_lookups` in the same round trip.
    pub(super) async fn sync_and_query(
        &self,
        build_lookups: impl Fn() -> Vec<Statement>,
    ) -> StoreResult<Vec<Vec<SqlRow>>> {
        if self.database.detect_removal() {
            // The writer thread reopens the database before it runs any job.
            self.writer.run(|_, _| Ok(())).await?;
        }
        loop {
            let applied_seq = self.cache.applied_seq.load(SeqCst);
            let mut statements = build_lookups();
            statements.push(log::select_headers_after(applied_seq));
            let mut results = self.database.run_lookups(statements).await.inspect_err(|_| self.writer.wake())?;
            if self.cache.apply_entries(applied_seq, &results.pop().unwrap_or_default())? {
                return Ok(results);
            }
            let cache = self.cache.clone();
            self.database.read(BULK_TIMEOUT, move |connection| cache.reset(connection)).await?;
        }
    }

    async fn query_session_keys(&self, digests: &[Digest]) -> StoreResult<Vec<Vec<SqlRow>>> {
        // SQLite recompiles a statement whose `LIMIT` is a bare parameter, so the limit is a literal.
        const _: () = assert!(MAX_SESSIONS_PER_KEY == 4);
        let select_sql = "SELECT session FROM keys WHERE digest = ?1 ORDER BY seq DESC LIMIT 4";
        self.sync_and_query(|| digests.iter().map(|&digest| sql!(select_sql, digest)).collect()).await
    }

    /// Loads the sessions under the key `digest`: first those in the cache's key index, which are newer, then those
    /// in `stored_rows`.
    async fn load_candidates(
        &self,
        tenant: TenantId,
        digest: Digest,
        stored_rows: &[SqlRow],
    ) -> StoreResult<Vec<Arc<Session>>> {
        let mut ids = self.cache.recent_keys.lock().get(digest).to_vec();
        for row in stored_rows {
            ids.push(row.get_session_id(0)?);
        }
        let mut sessions = Vec::new();
        for (index, &id) in ids.iter().enumerate() {
            if sessions.len() == MAX_SESSIONS_PER_KEY || ids[..index].contains(&id) {
                continue;
            }
            match self.load_session(id, tenant).await {
                Ok(Some(session)) => sessions.push(session),
                Ok(None) => self.cache.recent_keys.lock().remove(digest, id),
                Err(error) if error.kind == StoreErrorKind::Undecodable => {
                    tracing::warn!(%error, "skipping a session that can't be decoded")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(sessions)
    }

    async fn load_session(&self, id: SessionId, tenant: TenantId) -> StoreResult<Option<Arc<Session>>> {
        let session = self.cache.get_live_or_insert_with(id, || Session::new(id, tenant, true));
        if !session.is_current() {
            let _load_guard = session.load_lock.lock().await;
            if !session.is_current() {
                let (cache, session) = (self.cache.clone(), session.clone());
                let load_result =
                    self.database.read(BULK_TIMEOUT, move |connection| apply_new_batches(connection, &cache, &session));
                load_result.await.map_err(|error| {
                    if error.kind == StoreErrorKind::Undecodable {
                        self.database.count_error();
                    }
                    error.with_context(format_args!("session {id}"))
                })?;
            }
        }
        if session.tenant != tenant || session.read(|transcript| transcript.events().is_empty()) {
            return Ok(None);
        }
        self.cache.mark_used(&session);
        Ok(Some(session))
    }
}

/// Appends to `session` the batches that other writers have committed since it was last loaded.
fn apply_new_batches(connection: &mut dyn Connection, cache: &SessionCache, session: &Session) -> StoreResult<()> {
    let latest_known_seq = session.latest_known_seq.load(SeqCst);
    let rows =
        connection.query_rows(log::select_batches(session.id, session.applied_seq.load(SeqCst), session.writer_id))?;
    let mut batches = rows.iter().map(LogEntry::from_row).collect::<StoreResult<Vec<_>>>()?;
    batches.retain(|(_, entry)| entry.tenant == session.tenant);
    drop(rows);
    let Some(&(last_seq, _)) = batches.last() else {
        // The session was deleted, or its first commit is still in progress.
        cache.evict(session);
        return Ok(());
    };
    let result = fetch_blobs(connection, cache, session, &batches).and_then(|()| {
        let mut transcript = session.transcript.write();
        let (blobs, first_new_index) = (session.blobs.lock(), transcript.events().len());
        batches.into_iter().try_for_each(|(_, entry)| decode_events(&entry.data, &mut transcript, &blobs))?;
        session.add_size_from(&transcript, first_new_index);
        Ok(())
    });
    match &result {
        Ok(()) => {
            session.last_stored_seq.fetch_max(last_seq, SeqCst);
            session.applied_seq.fetch_max(last_seq.max(latest_known_seq), SeqCst);
        }
        Err(error) if error.is_outage() => {}
        Err(_) => cache.poison(session),
    }
    result
}

/// Adds the blobs that `batches` reference to `session`, from the cache or else from the database.
fn fetch_blobs(
    connection: &mut dyn Connection,
    cache: &SessionCache,
    session: &Session,
    batches: &[(i64, LogEntry)],
) -> StoreResult<()> {
    let (mut loaded_blobs, mut uncached_ids) = (Vec::new(), Vec::new());
    for (_, entry) in batches {
        let LogEntryHeader::Events { new_blobs, .. } = decode_record(&entry.header)? else { continue };
        for id in new_blobs {
            match cache.get_blob(id) {
                Some(blob) => loaded_blobs.push((id, blob)),
                None => uncached_ids.push(id),
            }
        }
    }
    let selects: Vec<_> = uncached_ids.iter().copied().map(log::select_blob).collect();
    let results = connection.run_pipeline(&selects)?;
    for (id, rows) in uncached_ids.into_iter().zip(results) {
        if let Some(row) = rows.first() {
            loaded_blobs.push((id, cache.intern_blob(id, decode_blob(&row.get_bytes(0)?)?)));
        }
    }
    session.blobs.lock().extend(loaded_blobs);
    Ok(())
}
