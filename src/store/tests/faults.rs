//! Tests with a locked, full, corrupt or unreachable database.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::net::{TcpListener, TcpStream};

use super::generator::{ConversationGenerator, ConversationStep};
use super::{TENANT_A, TestBackend, count_turns, format_events, run_admin_script, suite, wait_until};
use crate::store::db::sql;
use crate::store::{Session, SessionListQuery, Store, StoreErrorKind, StoreLocation};

const PAGE_BYTES: usize = 8192;

suite!([sqlite, postgres]: write_lock_fails_only_concurrent_commits, truncated_log_resets_the_cache);
suite!([sqlite, memory, postgres]:
    undecodable_batch_affects_only_its_session,
    a_mistyped_column_is_an_error,
    unreadable_totals_are_reported_and_not_overwritten,
);
suite!([sqlite]: a_full_disk_still_reads_and_recovers, corrupt_file_is_quarantined_at_startup, corrupt_file_is_quarantined_while_running);
suite!([postgres]: terminated_connections_are_reopened, unresponsive_server_times_out_and_reconnects);

/// Returns a committed session with one exchange, and the generator that continues it.
async fn create_test_session(store: &Store) -> (Arc<Session>, ConversationGenerator) {
    let mut generator = ConversationGenerator::new(0);
    (store.create_committed_session(TENANT_A, &mut generator, "hello", "call 1").await, generator)
}

/// Asserts that two commits fail, of which the second depends on the first.
async fn assert_commits_fail(store: &Store, session: &Arc<Session>, generator: &ConversationGenerator) {
    let mut uncommitted_generator = generator.clone_with_seed(1);
    let commits = [ConversationStep::SendImage, ConversationStep::AppendExchange].map(|step| {
        store.append(session, uncommitted_generator.generate_step(step));
        store.commit(session)
    });
    for commit in commits {
        assert!(commit.await.is_err());
    }
    assert!(store.get_health().error_count > 0 && store.cache.get_live(session.id).is_none());
}

/// Asserts that the store recovers with only the first exchange stored, and that the session can be continued.
async fn assert_store_recovers(store: &Store, failed: &Arc<Session>, mut generator: ConversationGenerator) {
    wait_until("the store is up", async || store.get_health().is_up).await;
    assert!(store.commit(failed).await.is_err());
    let session = store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap().remove(0);
    assert_eq!(count_turns(&session), 1);
    store.append_and_commit(&session, generator.generate_step(ConversationStep::SendImage)).await;
    assert!(format_events(&*store.reload_session(&session).await) == format_events(&session));
}

async fn write_lock_fails_only_concurrent_commits(backend: TestBackend) {
    let (store, other_store) = (backend.open_store().await, backend.open_store().await);
    let (session, generator) = create_test_session(&store).await;
    let ((locked, is_locked), (release, released)) =
        (tokio::sync::oneshot::channel(), std::sync::mpsc::channel::<()>());
    let lock_task =
        other_store.writer.run(move |database, _| database.write(|_| Ok((locked.send(()), released.recv()))));
    is_locked.await.unwrap();
    assert_commits_fail(&store, &session, &generator).await;
    assert!(!store.get_health().is_up);
    assert_eq!(count_turns(&store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap()[0]), 1);
    drop(release);
    drop(lock_task.await);
    assert_store_recovers(&store, &session, generator).await;
}

async fn a_full_disk_still_reads_and_recovers(backend: TestBackend) {
    let store = backend.open_store().await;
    let (session, generator) = create_test_session(&store).await;
    store.execute_script("PRAGMA max_page_count = 1").await;
    assert_commits_fail(&store, &session, &generator).await;
    assert_eq!(count_turns(&store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap()[0]), 1);
    // The page limit is a setting of the connection, so reconnecting removes it.
    store.close().await;
    assert_store_recovers(&store, &session, generator).await;
}

async fn truncated_log_resets_the_cache(backend: TestBackend) {
    let store = backend.open_store().await;
    let (session, generator) = create_test_session(&store).await;
    let mut uncommitted_generator = generator.clone_with_seed(1);
    store.append_and_commit(&session, uncommitted_generator.generate_step(ConversationStep::AppendExchange)).await;
    store.execute_script("DELETE FROM log WHERE seq > 1; DELETE FROM batches WHERE seq > 1; UPDATE state SET indexed = 1 WHERE indexed > 1").await;
    store.append(&session, uncommitted_generator.generate_step(ConversationStep::AppendExchange));
    assert!(store.commit(&session).await.is_err());
    assert_store_recovers(&store, &session, generator).await;
}

async fn undecodable_batch_affects_only_its_session(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let corrupt_session = store.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await;
    let intact_session =
        store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(1), "hello", "hi").await;
    store.execute_script("UPDATE log SET data = substr(data, 1, 200) WHERE seq = 1").await;
    store.cache.evict(&corrupt_session);
    let error = store.get_session(corrupt_session.id).await.unwrap_err();
    assert!(
        error.kind == StoreErrorKind::Undecodable && error.to_string().contains(&corrupt_session.id.to_string()),
        "{error}"
    );
    let found = store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap();
    assert!(found.len() == 1 && found[0].id == intact_session.id && store.get_health().is_up);
    assert!(store.delete_session(corrupt_session.id).await.unwrap());
}

async fn a_mistyped_column_is_an_error(backend: TestBackend) {
    let store = backend.open_store().await;
    let rows =
        store.query_indexed(vec![sql!("SELECT 'text', 1.5, CAST(NULL AS BIGINT), -1, tenant_key FROM state")]).await;
    let row = rows.unwrap().remove(0);
    for column in [0, 1, 2, 4, 5] {
        assert_eq!(row.get_int(column).unwrap_err().kind, StoreErrorKind::Undecodable, "column {column}");
    }
    assert_eq!(row.get_int(3).unwrap(), -1);
    assert!(row.get_count(3).is_err() && row.get_bytes(3).is_err() && row.get_digest(4).is_err());
}

async fn unreadable_totals_are_reported_and_not_overwritten(backend: TestBackend) {
    let store = backend.open_store().await;
    let (session, mut generator) = create_test_session(&store).await;
    store.list_sessions(&SessionListQuery::default()).await.unwrap();
    store
        .execute_script(
            "UPDATE hours SET tally = substr(tally, 1, 9); UPDATE sessions SET summary = substr(summary, 1, 9)",
        )
        .await;
    store.append_and_commit(&session, generator.generate_step(ConversationStep::Checkpoint)).await;

    assert_eq!(store.list_sessions(&SessionListQuery::default()).await.unwrap().unreadable_ids, [session.id]);
    let error = store.get_listing(session.id).await.unwrap_err();
    assert!(error.to_string().contains(&session.id.to_string()), "{error}");
    assert_eq!(
        store.get_hourly_totals(jiff::Timestamp::UNIX_EPOCH).await.unwrap_err().kind,
        StoreErrorKind::Undecodable
    );
    assert_eq!(store.query_count("SELECT length(tally) FROM hours").await, 9);
    assert_eq!(store.query_count("SELECT length(summary) FROM sessions WHERE kept = 1").await, 9);
    assert!(store.delete_session(session.id).await.unwrap());
    assert_eq!(store.list_sessions(&SessionListQuery::default()).await.unwrap().total_count, 0);
}

fn read_quarantined_files(backend: &TestBackend) -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(backend.get_file_path("")).unwrap().map(Result::unwrap);
    let quarantined_files = files.filter(|file| {
        file.file_name().to_str().is_some_and(|name| name.starts_with("damaged") && name.ends_with(".db"))
    });
    quarantined_files.map(|file| std::fs::read(file.path()).unwrap()).collect()
}

async fn corrupt_file_is_quarantined_at_startup(backend: TestBackend) {
    backend.open_store().await.close().await;
    std::fs::write(backend.get_file_path("refrain.db"), [7; 20_000]).unwrap();
    assert_eq!(Store::open_existing(&backend.settings).await.err().unwrap().kind, StoreErrorKind::Corrupt);
    assert!(read_quarantined_files(&backend).is_empty());
    create_test_session(&*backend.open_store().await).await;
    assert_eq!(read_quarantined_files(&backend), [[7; 20_000]]);
}

async fn corrupt_file_is_quarantined_while_running(backend: TestBackend) {
    let store = backend.open_store().await;
    let ((session, mut generator), tenant) = (create_test_session(&store).await, store.derive_tenant_id(b"a key"));
    store.close().await;
    let mut file = std::fs::read(backend.get_file_path("refrain.db")).unwrap();
    file[3 * PAGE_BYTES..].fill(7);
    std::fs::write(backend.get_file_path("refrain.db"), file).unwrap();
    assert_eq!(
        store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap_err().kind,
        StoreErrorKind::Corrupt
    );
    wait_until("the store is up", async || store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.is_ok())
        .await;

    store.append(&session, generator.generate_step(ConversationStep::AppendExchange));
    assert!(store.commit(&session).await.is_err());
    create_test_session(&store).await;
    assert_eq!(
        (
            store.list_sessions(&SessionListQuery::default()).await.unwrap().total_count,
            read_quarantined_files(&backend).len()
        ),
        (1, 1)
    );
    assert_eq!(backend.open_store().await.derive_tenant_id(b"a key"), tenant);
}

async fn terminated_connections_are_reopened(backend: TestBackend) {
    let store = backend.open_store().await;
    let ((_, mut generator), (server, name)) = (create_test_session(&store).await, backend.schema.as_ref().unwrap());
    run_admin_script(
        server,
        &format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}'"),
    );
    wait_until("the store can be read", async || {
        store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.is_ok() && store.get_health().is_up
    })
    .await;
    store
        .append_and_commit(
            &store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap()[0],
            generator.generate_step(ConversationStep::AppendExchange),
        )
        .await;
}

async fn unresponsive_server_times_out_and_reconnects(mut backend: TestBackend) {
    let StoreLocation::Postgres(url) = &mut backend.settings.location else { unreachable!() };
    let server = url.parse::<http::Uri>().unwrap();
    let address = format!("{}:{}", server.host().unwrap(), server.port_u16().expect("the URL names its port"));
    let (listener, silence_flag) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicBool::new(false)));
    *url = url.replace(&address, &listener.local_addr().unwrap().to_string());
    let is_silent = silence_flag.clone();
    tokio::spawn(async move {
        while let Ok((mut client_socket, _)) = listener.accept().await {
            let (mut server_socket, is_silent) = (TcpStream::connect(&address).await.unwrap(), is_silent.clone());
            tokio::spawn(async move {
                let mut relay = std::pin::pin!(tokio::io::copy_bidirectional(&mut client_socket, &mut server_socket));
                let poll_relay = |cx: &mut std::task::Context| {
                    if is_silent.load(SeqCst) { std::task::Poll::Pending } else { relay.as_mut().poll(cx) }
                };
                std::future::poll_fn(poll_relay).await
            });
        }
    });

    let store = backend.open_store().await;
    let (session, generator) = create_test_session(&store).await;
    store.measure_stored_bytes().await;
    silence_flag.store(true, SeqCst);
    assert_eq!(
        store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap_err().kind,
        StoreErrorKind::Unavailable
    );
    assert_commits_fail(&store, &session, &generator).await;
    silence_flag.store(false, SeqCst);
    assert_store_recovers(&store, &session, generator).await;
}
