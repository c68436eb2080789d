//! Tests of deletion, retention and copying.

use std::time::Duration;

use jiff::SignedDuration;
use strum::IntoEnumIterator;

use super::generator::{ConversationGenerator, ConversationStep, START_TIME};
use super::{TENANT_A, TENANT_B, TestBackend, format_events, suite};
use crate::store::{SessionListQuery, Store, StoreErrorKind};
use crate::transcript::{Digest, LearnedConstraint};

suite!([sqlite, memory, postgres]:
    blob_is_deleted_with_its_last_session,
    deleting_a_tenant_leaves_other_tenants,
    expired_sessions_are_deleted_unless_exempt,
    size_limit_deletes_the_oldest_sessions,
    exempt_sessions_leave_half_the_limit_for_others,
    a_store_is_copied_with_its_key,
);

suite!([sqlite, postgres]: commit_does_not_restore_a_session_deleted_by_another_process);

async fn list_titles(store: &Store) -> Vec<String> {
    store
        .list_sessions(&SessionListQuery::default())
        .await
        .unwrap()
        .sessions
        .into_iter()
        .map(|listing| listing.stats.title)
        .collect()
}

async fn blob_is_deleted_with_its_last_session(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let first = store.create_committed_session(TENANT_A, &mut generator, "hello", "call 1").await;
    let second = store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(1), "hello", "call 2").await;
    assert!(store.delete_session(first.id).await.unwrap() && !store.delete_session(first.id).await.unwrap());
    assert!(
        store.cache.get_live(first.id).is_none()
            && store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap().is_empty()
    );
    assert_eq!(format_events(&*store.reload_session(&second).await), format_events(&second));
    store.delete_session(second.id).await.unwrap();
    let count_remaining_rows_sql =
        "SELECT (SELECT COUNT(*) FROM blobs) + (SELECT COUNT(*) FROM uses) + (SELECT COUNT(*) FROM keys)
        + (SELECT COUNT(*) FROM log WHERE length(data) > 0)";
    assert_eq!(store.query_count(count_remaining_rows_sql).await, 0);
}

async fn deleting_a_tenant_leaves_other_tenants(backend: TestBackend) {
    let store = backend.open_store().await;
    for seed in 0..70 {
        store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(seed), "Ann's", "hi").await;
    }
    store.create_committed_session(TENANT_B, &mut ConversationGenerator::new(0), "Bob's", "hi").await;
    for tenant in [TENANT_A, TENANT_B] {
        store.set_constraints(tenant, Digest::default(), [LearnedConstraint::RefusesBreakpoints].into());
    }
    assert_eq!(store.delete_tenant(TENANT_A).await.unwrap(), 70);
    assert_eq!(list_titles(&store).await, ["Bob's"]);
    assert_eq!(
        [TENANT_A, TENANT_B].map(|tenant| store.get_constraints(tenant, Digest::default())),
        [[].into(), [LearnedConstraint::RefusesBreakpoints].into()]
    );
    assert_eq!(store.query_count("SELECT COUNT(*) FROM lessons").await, 1);
}

async fn commit_does_not_restore_a_session_deleted_by_another_process(backend: TestBackend) {
    let (proxy, command, mut generator) =
        (backend.open_store().await, backend.open_store().await, ConversationGenerator::new(0));
    let idle_session = proxy.create_committed_session(TENANT_A, &mut generator, "hello", "call 1").await;
    command.delete_session(idle_session.id).await.unwrap();
    assert!(proxy.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap().is_empty());

    let mut generator = ConversationGenerator::new(1);
    let in_flight_session = proxy.create_committed_session(TENANT_A, &mut generator, "hello", "call 2").await;
    command.delete_session(in_flight_session.id).await.unwrap();
    proxy.append(&in_flight_session, generator.generate_step(ConversationStep::SendImage));
    assert_eq!(proxy.commit(&in_flight_session).await.unwrap_err().kind, StoreErrorKind::NotFound);
    assert!(proxy.get_health().is_up && list_titles(&proxy).await.is_empty());
    assert_eq!(proxy.query_count("SELECT COUNT(*) FROM blobs").await, 0);
}

async fn expired_sessions_are_deleted_unless_exempt(mut backend: TestBackend) {
    backend.settings.max_age = Some(Duration::from_secs(1000));
    let store = backend.open_store().await;
    for (title, later_step, seconds) in [
        ("old", ConversationStep::AppendExchange, 0),
        ("kept", ConversationStep::Checkpoint, 1),
        ("resumed", ConversationStep::AppendExchange, 900),
    ] {
        let mut generator = ConversationGenerator::new(seconds as u64 % 7);
        let session = store.create_committed_session(TENANT_A, &mut generator, title, "hi").await;
        generator.now += SignedDuration::from_secs(seconds);
        store.append_and_commit(&session, generator.generate_step(later_step)).await;
    }
    assert_eq!(store.apply_retention(START_TIME + SignedDuration::from_secs(1500)).await.unwrap(), 1);
    assert_eq!(list_titles(&store).await, ["resumed", "kept"]);
}

async fn size_limit_deletes_the_oldest_sessions(mut backend: TestBackend) {
    backend.settings.max_bytes = Some(1_000_000);
    let store = backend.open_store().await;
    for seed in 0..40 {
        let mut generator = ConversationGenerator::new(seed);
        let session =
            store.create_committed_session(TENANT_A, &mut generator, &seed.to_string(), &"word ".repeat(10_000)).await;
        store
            .append_and_commit(
                &session,
                generator.generate_step(if seed == 0 {
                    ConversationStep::Checkpoint
                } else {
                    ConversationStep::AppendExchange
                }),
            )
            .await;
    }
    let deleted = store.apply_retention(START_TIME).await.unwrap();
    let expected: Vec<_> = (deleted + 1..40).rev().chain([0]).map(|seed| seed.to_string()).collect();
    assert!((20..30).contains(&deleted) && list_titles(&store).await == expected, "{deleted}");
    assert!(store.get_health().disk_bytes < 1_100_000, "{:?}", store.get_health());
}

async fn exempt_sessions_leave_half_the_limit_for_others(mut backend: TestBackend) {
    backend.settings.max_bytes = Some(100_000);
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let exempt_session =
        store.create_committed_session(TENANT_A, &mut generator, "kept", &"word ".repeat(50_000)).await;
    store.append_and_commit(&exempt_session, generator.generate_step(ConversationStep::Checkpoint)).await;
    store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(1), "small", "hi").await;
    assert_eq!(store.apply_retention(START_TIME).await.unwrap(), 0);
}

async fn a_store_is_copied_with_its_key(backend: TestBackend) {
    let source_backend = TestBackend::sqlite().unwrap();
    let (source, target, mut generator) =
        (source_backend.open_store().await, backend.open_store().await, ConversationGenerator::new(0));
    let tenant = source.derive_tenant_id(b"a key");
    let session = source.create_session(tenant);
    for step in ConversationStep::iter() {
        source.append_and_commit(&session, generator.generate_step(step)).await;
    }
    source.set_constraints(tenant, Digest::default(), [LearnedConstraint::RefusesBreakpoints].into());
    assert_eq!([source.copy_to(&target).await.unwrap(), source.copy_to(&target).await.unwrap()], [1, 0]);
    let found = target.find_sessions(target.derive_tenant_id(b"a key"), &generator.build_lookup_keys()).await.unwrap();
    assert!(format_events(&found[0]) == format_events(&session));
    assert_eq!(
        target.list_sessions(&SessionListQuery::default()).await.unwrap(),
        source.list_sessions(&SessionListQuery::default()).await.unwrap()
    );
    assert_eq!(target.get_constraints(tenant, Digest::default()), [LearnedConstraint::RefusesBreakpoints].into());

    let unrelated_store = TestBackend::memory().unwrap().open_store().await;
    assert_eq!(unrelated_store.copy_to(&target).await.unwrap_err().kind, StoreErrorKind::Incompatible);
}
