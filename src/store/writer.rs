//! The writer thread. Commits that are queued at the same time share one transaction.
//!
//! Switching to the writer thread and back takes longer than a small SQLite commit. A small commit therefore runs
//! on the caller's thread if the writer is idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;

use super::cache::{SessionCache, hash_index_key};
use super::db::{Connection, Database, REQUEST_TIMEOUT, TenantKey, read_tenant_key, sql};
use super::error::{StoreError, StoreErrorKind, StoreResult};
use super::format::{LogEntryHeader, encode_events, encode_header, to_json};
use super::index;
use super::log::{self, LogEntry, LogPosition};
use super::session::{PendingEvent, Session};
use crate::accounting::SessionStats;
use crate::transcript::{Digest, Event, TenantId};

/// With this many queued jobs the database is considered stalled, and further jobs are rejected.
const MAX_QUEUED_JOBS: usize = 10_000;
const MAX_JOBS_PER_GROUP: usize = 128;
/// The log is indexed when this many entries are unindexed, or after `IDLE_TIMEOUT` without a job.
const MAX_UNINDEXED_ENTRIES: i64 = 256;
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// A write-ahead log checkpoint is requested after about this many bytes were written.
const CHECKPOINT_THRESHOLD_BYTES: usize = 8 << 20;
/// The write-ahead log space that a commit uses in addition to its data: two pages.
const COMMIT_OVERHEAD_BYTES: usize = 16 << 10;
/// A commit with more message text than this always runs on the writer thread.
const MAX_INLINE_COMMIT_BYTES: usize = 32 << 10;

pub struct StoreWriter {
    job_sender: Sender<WriterJob>,
    /// The number of queued jobs. The writer thread decrements it only while it holds the `state` lock, so a caller
    /// that holds the lock and reads zero cannot overtake a queued job.
    queued_count: Arc<AtomicUsize>,
    state: Arc<Mutex<WriterState>>,
}

enum WriterJob {
    Commit(CommitJob),
    Run(WriterTask),
}

type WriterTask = Box<dyn FnOnce(&Database, &SessionCache) + Send>;

struct CommitJob {
    session: Arc<Session>,
    events: Vec<PendingEvent>,
    result_sender: oneshot::Sender<StoreResult<()>>,
}

/// The events of one commit, encoded as a log entry and its new blobs.
struct EncodedBatch {
    session: Arc<Session>,
    entry: LogEntry,
    blobs: Vec<(Digest, Bytes)>,
}

struct WriterState {
    database: Arc<Database>,
    cache: Arc<SessionCache>,
    /// Set only if this process may create the database or replace a corrupt one.
    tenant_key: Option<Arc<RwLock<TenantKey>>>,
    checkpoint_sender: Option<SyncSender<()>>,
    /// The approximate number of bytes written since the last checkpoint request.
    bytes_since_checkpoint: usize,
    has_unindexed_entries: bool,
    /// `MAX_UNINDEXED_ENTRIES` was reached, so the log is indexed without waiting for the idle timeout.
    must_index: bool,
}

impl StoreWriter {
    /// Spawns the writer thread. It exits once this value is dropped and the queue is empty.
    pub fn start(
        database: Arc<Database>,
        cache: Arc<SessionCache>,
        tenant_key: Option<Arc<RwLock<TenantKey>>>,
    ) -> StoreResult<Self> {
        let (job_sender, queue) = channel();
        let queued_count = Arc::new(AtomicUsize::new(0));
        let checkpoint_sender = spawn_checkpoint_thread(&database)?;
        let state = WriterState {
            database,
            cache,
            tenant_key,
            checkpoint_sender,
            bytes_since_checkpoint: 0,
            has_unindexed_entries: false,
            must_index: false,
        };
        let writer = Self { job_sender, queued_count, state: Arc::new(Mutex::new(state)) };
        let (state, queued_count) = (writer.state.clone(), writer.queued_count.clone());
        std::thread::Builder::new()
            .name("refrain-writer".into())
            .spawn(move || run_writer_loop(&queue, &queued_count, &state))?;
        Ok(writer)
    }

    pub fn queue_length(&self) -> usize {
        self.queued_count.load(SeqCst)
    }

    pub fn commit(
        &self,
        session: &Arc<Session>,
        memory: &SessionCache,
    ) -> impl Future<Output = StoreResult<()>> + Send + use<> {
        let (result_sender, result_receiver) = oneshot::channel();
        // The lock is held until the job is queued, so that a session's commits stay in order.
        let mut pending = session.pending_events.lock();
        let commit = CommitJob { session: session.clone(), events: std::mem::take(&mut *pending), result_sender };
        let idle_state = self.state.try_lock().filter(|_| self.queue_length() == 0);
        if let Some(mut state) = idle_state.filter(|state| state.can_commit_inline(&commit)) {
            drop(pending);
            state.commit_group(vec![commit]);
            if state.must_index {
                self.wake();
            }
        } else if !self.enqueue(WriterJob::Commit(commit)) {
            memory.poison(session);
        }
        receive_result(result_receiver)
    }

    /// Queues `task` to run on the writer thread after all jobs queued so far. It runs even if the future is
    /// dropped.
    pub fn run<T, W>(&self, task: W) -> impl Future<Output = StoreResult<T>> + Send + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce(&Database, &SessionCache) -> StoreResult<T> + Send + 'static,
    {
        let (done, result_receiver) = oneshot::channel();
        self.enqueue(WriterJob::Run(Box::new(move |database, cache| drop(done.send(task(database, cache))))));
        receive_result(result_receiver)
    }

    /// Wakes the writer thread, which then reopens or replaces the database and indexes the log if necessary.
    pub fn wake(&self) {
        self.enqueue(WriterJob::Run(Box::new(|_, _| {})));
    }

    fn enqueue(&self, job: WriterJob) -> bool {
        let is_queued = self.queued_count.fetch_add(1, SeqCst) < MAX_QUEUED_JOBS && self.job_sender.send(job).is_ok();
        if !is_queued {
            self.queued_count.fetch_sub(1, SeqCst);
        }
        is_queued
    }
}

async fn receive_result<T>(result_receiver: oneshot::Receiver<StoreResult<T>>) -> StoreResult<T> {
    result_receiver
        .await
        .map_err(|_| StoreErrorKind::Unavailable.with_message("the store's writer has stalled or failed"))?
}

/// Spawns the checkpoint thread, if the database needs one. A checkpoint waits for `fsync`, which must not block
/// commits.
fn spawn_checkpoint_thread(database: &Arc<Database>) -> StoreResult<Option<SyncSender<()>>> {
    let Some(checkpoint_sql) = database.sql_dialect().checkpoint else { return Ok(None) };
    let (request_sender, request_receiver) = sync_channel(1);
    let database: Weak<Database> = Arc::downgrade(database);
    std::thread::Builder::new().name("refrain-checkpoint".into()).spawn(move || {
        for database in request_receiver.iter().map_while(|()| database.upgrade()) {
            // A checkpoint fails on a full disk. The error is ignored so that it does not open the read circuit
            // breaker; the next commit reports it.
            let _ = database
                .read_blocking(REQUEST_TIMEOUT, |connection| Ok(connection.query_rows(sql!(checkpoint_sql)).is_ok()));
        }
    })?;
    Ok(Some(request_sender))
}

fn run_writer_loop(job_receiver: &Receiver<WriterJob>, queued_count: &AtomicUsize, state: &Mutex<WriterState>) {
    loop {
        let first_job = match job_receiver.recv_timeout(IDLE_TIMEOUT) {
            Ok(job) => Some(job),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let mut state = state.lock();
        let jobs: Vec<_> = first_job.into_iter().chain(job_receiver.try_iter()).take(MAX_JOBS_PER_GROUP).collect();
        queued_count.fetch_sub(jobs.len(), SeqCst);
        state.run_jobs(jobs);
    }
}

impl WriterState {
    fn run_jobs(&mut self, jobs: Vec<WriterJob>) {
        self.database.detect_removal();
        self.open_if_due();
        self.replace_if_corrupt();
        if jobs.is_empty() {
            self.run_idle_maintenance();
        }
        let mut group = Vec::new();
        for job in jobs {
            match job {
                WriterJob::Commit(commit) => group.push(commit),
                WriterJob::Run(task) => {
                    self.commit_group(std::mem::take(&mut group));
                    task(&self.database, &self.cache);
                }
            }
        }
        self.commit_group(group);
        if self.must_index {
            self.index_log();
        }
    }

    fn can_commit_inline(&self, commit: &CommitJob) -> bool {
        let get_message_bytes = |pending: &PendingEvent| match &pending.event {
            Event::Message(message) => message.wire_message.memory_bytes(),
            _ => 0,
        };
        self.database.is_embedded_and_healthy()
            && commit.events.iter().map(get_message_bytes).sum::<usize>() <= MAX_INLINE_COMMIT_BYTES
    }

    fn run_idle_maintenance(&mut self) {
        if self.database.get_outage_error().is_some() {
            // Probe with a read and an empty write, since only a successful call closes a circuit breaker.
            let empty_entry =
                LogEntry::from_header(TenantId::default(), self.cache.writer_id, &LogEntryHeader::Deleted(Vec::new()));
            let _ = self.database.read_blocking(REQUEST_TIMEOUT, LogPosition::read);
            let _ = self.database.write(|connection| empty_entry.append(connection));
        } else if self.has_unindexed_entries {
            self.index_log();
        }
        if self.bytes_since_checkpoint > 0 {
            self.request_checkpoint();
        }
    }

    fn index_log(&mut self) {
        self.has_unindexed_entries = self.database.write(index::index_new_entries).is_err();
        self.must_index = false;
    }

    fn request_checkpoint(&mut self) {
        self.bytes_since_checkpoint = 0;
        if let Some(checkpoints) = &self.checkpoint_sender {
            let _already_requested = checkpoints.try_send(());
        }
    }

    fn open_if_due(&self) {
        let (Some(key), Some(previous_error)) = (&self.tenant_key, self.database.get_open_error_if_retry_due()) else {
            return;
        };
        match super::open_database(&self.database, &self.cache, key, true) {
            Ok(()) => tracing::info!("the store is open"),
            Err(error) if error.to_string() != previous_error.to_string() => {
                tracing::warn!(%error, "can't open the store")
            }
            Err(_) => {}
        }
    }

    fn replace_if_corrupt(&self) {
        let Some(key) = self.tenant_key.as_ref().filter(|_| self.database.is_corrupt()) else { return };
        let replace_result = self.database.replace_corrupt(*key.read());
        let reset_cache = |_| self.database.run_maintenance(REQUEST_TIMEOUT, |connection| self.cache.reset(connection));
        if let Err(error) = replace_result.and_then(reset_cache) {
            tracing::debug!(%error, "can't replace the damaged database yet");
        }
    }

    fn commit_group(&mut self, group: Vec<CommitJob>) {
        let (mut batches, mut waiters) = (Vec::new(), Vec::new());
        for CommitJob { session, events, result_sender } in group {
            if !events.is_empty() && !session.is_poisoned.load(SeqCst) {
                // A panic while encoding one session must not stop the writes of other sessions.
                match catch_unwind(AssertUnwindSafe(|| EncodedBatch::encode(&session, events))) {
                    Ok(batch) => batches.push(batch),
                    Err(_) => self.cache.poison(&session),
                }
            }
            waiters.push((session, result_sender));
        }
        let write_result = (!batches.is_empty()).then(|| self.write_batches(&batches)).transpose();
        if write_result.is_err() {
            batches.iter().for_each(|batch| self.cache.poison(&batch.session));
        }
        for (session, result_sender) in waiters {
            let build_error = || {
                let cause = write_result.clone().err().or_else(|| self.database.get_outage_error());
                cause.unwrap_or_else(|| StoreError::session_deleted(session.id))
            };
            let _receiver_dropped =
                result_sender.send(if session.is_poisoned.load(SeqCst) { Err(build_error()) } else { Ok(()) });
        }
        if let Ok(Some(position)) = write_result {
            self.must_index |= position.last_seq - position.indexed_seq >= MAX_UNINDEXED_ENTRIES;
        }
        if self.bytes_since_checkpoint >= CHECKPOINT_THRESHOLD_BYTES {
            self.request_checkpoint();
        }
    }

    /// Writes `batches` in one transaction, and returns the log position after it.
    fn write_batches(&mut self, batches: &[EncodedBatch]) -> StoreResult<LogPosition> {
        let (start_position, appended) = self.database.write(|connection| self.append_batches(connection, batches))?;
        let mut last_seq = start_position.last_seq;
        for batch in appended {
            last_seq += 1;
            batch.session.last_stored_seq.fetch_max(last_seq, SeqCst);
            self.cache.apply_entry(last_seq, &batch.entry);
            self.bytes_since_checkpoint +=
                batch.entry.data.len() + batch.blobs.iter().map(|(_, blob)| blob.len()).sum::<usize>();
        }
        // If no other process wrote since the cache was last updated, the next request need not read these entries.
        let _ = self.cache.applied_seq.compare_exchange(start_position.last_seq, last_seq, SeqCst, SeqCst);
        self.bytes_since_checkpoint += COMMIT_OVERHEAD_BYTES;
        self.has_unindexed_entries = true;
        Ok(LogPosition { last_seq, ..start_position })
    }

    /// Appends each batch whose session still has its previous entry in the log. Returns the log position before
    /// the append, and the appended batches.
    fn append_batches<'a>(
        &self,
        connection: &mut dyn Connection,
        batches: &'a [EncodedBatch],
    ) -> StoreResult<(LogPosition, Vec<&'a EncodedBatch>)> {
        let start_position = LogPosition::read(connection)?;
        if start_position.last_seq < self.cache.applied_seq.load(SeqCst) {
            tracing::warn!(
                "the log is shorter than when it was last read, as after a restore; resetting the session cache"
            );
            self.cache.reset(connection)?;
            if let Some(key) = &self.tenant_key {
                *key.write() = read_tenant_key(connection)?;
            }
        }
        let (mut sessions, mut checks) = (Vec::new(), Vec::new());
        for EncodedBatch { session, .. } in batches {
            let last_stored_seq = session.last_stored_seq.load(SeqCst);
            if last_stored_seq > 0 {
                sessions.push(session);
                checks.push(log::select_batch_exists(session.id, last_stored_seq));
            }
        }
        for (session, rows) in sessions.into_iter().zip(connection.run_pipeline(&checks)?) {
            if rows.is_empty() {
                self.cache.poison(session);
            }
        }
        let appended: Vec<_> = batches.iter().filter(|batch| !batch.session.is_poisoned.load(SeqCst)).collect();
        let blob_inserts =
            appended.iter().flat_map(|batch| &batch.blobs).map(|(id, data)| log::insert_blob(*id, data.clone()));
        let entry_inserts =
            appended.iter().zip(start_position.last_seq + 1..).map(|(batch, seq)| batch.entry.build_insert(seq));
        connection.run_pipeline(&blob_inserts.chain(entry_inserts).collect::<Vec<_>>())?;
        Ok((start_position, appended))
    }
}

impl EncodedBatch {
    fn encode(session: &Arc<Session>, pending: Vec<PendingEvent>) -> Self {
        let Session { id, tenant, writer_id, .. } = **session;
        let keys = pending.iter().flat_map(|pending| &pending.keys).map(|&key| hash_index_key(tenant, key)).collect();
        let events: Vec<_> = pending.into_iter().map(|pending| pending.event).collect();
        let (encoded, summary) = session.read(|transcript| {
            (
                encode_events(&events, transcript, tenant, &mut session.blobs.lock()),
                SessionStats::from_events(&events, transcript),
            )
        });
        let new_blobs = encoded.new_blobs.iter().map(|(id, _)| *id).collect();
        let observations = std::mem::take(&mut *session.pending_observations.lock());
        let header =
            encode_header(&LogEntryHeader::Events { keys, new_blobs, stats: to_json(&summary) }, &observations);
        let entry = LogEntry { session: id, tenant, writer_id, header, data: encoded.data };
        Self { session: session.clone(), entry, blobs: encoded.new_blobs }
    }
}
