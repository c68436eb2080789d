//! Tests of committing, looking up and loading sessions, in one process and across replicas.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::json;
use strum::IntoEnumIterator;

use super::generator::{ConversationGenerator, ConversationStep, build_field, build_tool};
use super::{TENANT_A, TENANT_B, TestBackend, count_turns, format_events, suite};
use crate::profile::Profile;
use crate::projection::project_request;
use crate::store::{Session, Store, StoreErrorKind, log};
use crate::transcript::{Digest, LearnedConstraint, RememberedConstraints, SessionId};

suite!([sqlite, memory, postgres]:
    random_conversations_round_trip,
    stored_size_grows_only_with_new_content,
    loaded_sessions_share_their_memory,
    credentials_are_not_stored,
    key_lookup_returns_the_latest_sessions_of_the_tenant,
    uncommitted_events_are_dropped_on_eviction,
    cache_stays_within_its_size_limit,
);

suite!([sqlite, postgres]:
    sessions_tenants_and_constraints_survive_a_restart,
    replicas_read_each_others_commits,
    replicas_can_start_and_write_together,
    replica_beyond_max_log_lag_resets_its_cache,
    a_newer_format_is_refused,
    open_existing_creates_no_store,
);

fn collect_ids(sessions: &[Arc<Session>]) -> Vec<SessionId> {
    sessions.iter().map(|session| session.id).collect()
}

/// Projects every turn. The result is `None` for a turn that adds a tool late, which the generic profile does not
/// support.
fn project_turns(session: &Session) -> Vec<Option<Vec<u8>>> {
    let profile = Profile::find_builtin("generic").unwrap();
    let turns = session.read(|transcript| transcript.turns().to_vec());
    turns.iter().map(|turn| project_request(turn, &profile, &turn.options).ok().map(|body| body.to_vec())).collect()
}

async fn random_conversations_round_trip(backend: TestBackend) {
    let store = backend.open_store().await;
    let steps: Vec<_> = ConversationStep::iter().collect();
    for seed in 0..12 {
        let (mut random, mut generator, session) =
            (fastrand::Rng::with_seed(seed), ConversationGenerator::new(seed), store.create_session(TENANT_A));
        for _ in 0..random.usize(1..30) {
            for event in generator.generate_step(*random.choice(&steps).unwrap()) {
                store.append(&session, [event]);
                if random.bool() {
                    drop(store.commit(&session));
                }
            }
        }
        store.commit(&session).await.unwrap();
        let loaded = store.reload_session(&session).await;
        assert!(!Arc::ptr_eq(&session, &loaded) && format_events(&session) == format_events(&loaded), "seed {seed}");
        assert!(
            project_turns(&loaded)[0].is_some() && project_turns(&session) == project_turns(&loaded),
            "seed {seed}"
        );
    }
}

async fn stored_size_grows_only_with_new_content(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let session = store.create_session(TENANT_A);
    store
        .append_and_commit(
            &session,
            (0..200).flat_map(|_| generator.generate_step(ConversationStep::AppendExchange)).collect(),
        )
        .await;
    for step in [
        ConversationStep::AppendExchange,
        ConversationStep::AdvanceClock,
        ConversationStep::ReorderTools,
        ConversationStep::SlideWindow,
        ConversationStep::EditMiddle,
        ConversationStep::Branch,
    ] {
        let before = store.measure_stored_bytes().await;
        store.append_and_commit(&session, generator.generate_step(step)).await;
        let added_bytes = store.measure_stored_bytes().await - before;
        assert!(added_bytes < 2500, "{step:?} took {added_bytes} bytes");
    }
    for (tenant, blobs) in [(TENANT_A, 4), (TENANT_B, 8)] {
        store.create_committed_session(tenant, &mut ConversationGenerator::new(1), "the same agent", "again").await;
        assert_eq!(store.query_count("SELECT COUNT(*) FROM blobs").await, blobs);
    }
}

async fn loaded_sessions_share_their_memory(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let (long, short) = (
        store.create_session(TENANT_A),
        store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(1), "hello", "hi").await,
    );
    store
        .append_and_commit(
            &long,
            (0..40).flat_map(|_| generator.generate_step(ConversationStep::AppendExchange)).collect(),
        )
        .await;
    store.cache.evict(&long);
    let loads: Vec<_> =
        join_all((0..8).map(|_| store.get_session(long.id))).await.into_iter().flatten().flatten().collect();
    assert!(loads.len() == 8 && loads.iter().all(|load| Arc::ptr_eq(load, &loads[0])));

    let all = loads[0].read(|transcript| transcript.turns().to_vec());
    let (last, before) = (&all[39], &all[38]);
    assert_eq!(last.request.messages.shared_prefix_len(&before.request.messages), before.request.messages.len());
    assert_eq!(last.plan.messages.shared_prefix_len(&before.plan.messages), before.plan.messages.len());
    let other = store.reload_session(&short).await.read(|transcript| transcript.turns()[0].request.preamble.clone());
    assert!(Arc::ptr_eq(&other.system[0], &last.request.preamble.system[0]));
    assert!(Arc::ptr_eq(&other.tools[2], &last.request.preamble.tools[2]));
}

async fn credentials_are_not_stored(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    generator.fields.push(build_field("api_key", json!("secret-value-1")));
    generator
        .fields
        .push(build_field("mcp_servers", json!([{"name": "wiki", "authorization_token": "secret-value-2"}])));
    generator.tools.push(build_tool("mcp", json!({"type": "mcp", "headers": {"X-Key": "secret-value-3"}}), true));
    let session = store.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await;
    assert!(format_events(&session).concat().contains("secret-value"));
    let loaded = format_events(&*store.reload_session(&session).await).concat();
    assert!(!loaded.contains("secret-value") && loaded.contains("wiki"));
}

async fn key_lookup_returns_the_latest_sessions_of_the_tenant(backend: TestBackend) {
    let (store, mut session_ids) = (backend.open_store().await, Vec::new());
    let mut keys = Vec::new();
    for seed in 0..6 {
        let mut generator = ConversationGenerator::new(seed);
        session_ids.insert(0, store.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await.id);
        keys = generator.build_lookup_keys();
        if seed == 3 {
            // Index the log and clear the cached keys, so that only the database knows the earlier sessions.
            store.measure_stored_bytes().await;
            *store.cache.recent_keys.lock() = Default::default();
        }
    }
    assert_eq!(collect_ids(&store.find_sessions(TENANT_A, &keys).await.unwrap()), session_ids[..4]);
    assert!(store.find_sessions(TENANT_B, &keys).await.unwrap().is_empty());

    let (uncommitted, mut generator) = (store.create_session(TENANT_A), ConversationGenerator::new(9));
    store.append(&uncommitted, generator.generate_step(ConversationStep::AppendExchange));
    assert_eq!(
        collect_ids(
            &store.find_sessions(TENANT_A, &[generator.build_lookup_keys(), keys.clone()].concat()).await.unwrap()
        ),
        [uncommitted.id]
    );
    assert_eq!(
        collect_ids(&store.find_sessions(TENANT_A, &[keys, generator.build_lookup_keys()].concat()).await.unwrap()),
        session_ids[..4]
    );
}

async fn uncommitted_events_are_dropped_on_eviction(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let refused = store.create_session(TENANT_A);
    store.append(&refused, generator.generate_step(ConversationStep::AppendExchange));
    store.cache.evict(&refused);
    assert!(
        store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap().is_empty()
            && store.cache.get_live(refused.id).is_none()
    );
    assert_eq!(store.measure_stored_bytes().await, 0);

    let mut generator = ConversationGenerator::new(1);
    let shared = store.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await;
    store.append(&shared, generator.generate_step(ConversationStep::AppendExchange));
    let reloaded = store.reload_session(&shared).await;
    assert_eq!(count_turns(&reloaded), 1);
    // An in-flight request still references the evicted session, and now commits its reply.
    store.append_and_commit(&shared, generator.generate_step(ConversationStep::AppendExchange)).await;
    assert_eq!(count_turns(&store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap()[0]), 3);
}

async fn cache_stays_within_its_size_limit(mut backend: TestBackend) {
    backend.settings.cache_bytes = 1 << 20;
    let (store, mut first) = (backend.open_store().await, None);
    for seed in 0..20 {
        let mut generator = ConversationGenerator::new(seed);
        let session = store.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await;
        store.append_and_commit(&session, generator.generate_step(ConversationStep::SendImage)).await;
        first.get_or_insert((session.id, generator.build_lookup_keys()));
    }
    let (id, keys) = first.unwrap();
    assert!((1 << 19..=1 << 20).contains(&store.get_health().cached_bytes));
    assert_eq!(collect_ids(&store.find_sessions(TENANT_A, &keys).await.unwrap()), [id]);
}

async fn sessions_tenants_and_constraints_survive_a_restart(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let tenant = store.derive_tenant_id(b"a key");
    assert_ne!(tenant, store.derive_tenant_id(b"another key"));
    assert_ne!(tenant, TestBackend::memory().unwrap().open_store().await.derive_tenant_id(b"a key"));
    let constraints = RememberedConstraints::from([
        LearnedConstraint::NeedsReasoning,
        LearnedConstraint::RefusesParameter("seed".into()),
    ]);
    store.set_constraints(tenant, Digest([5; 16]), constraints.clone());
    let session = store.create_committed_session(tenant, &mut generator, "hello", "hi").await;
    // The store is dropped without `close`, so its last batch is not indexed.
    drop(store);

    let store = backend.open_store().await;
    assert_eq!(store.derive_tenant_id(b"a key"), tenant);
    assert_eq!(store.get_constraints(tenant, Digest([5; 16])), constraints);
    assert_eq!(store.get_constraints(TENANT_B, Digest([5; 16])), [].into());
    assert_eq!(
        format_events(&store.find_sessions(tenant, &generator.build_lookup_keys()).await.unwrap()[0]),
        format_events(&session)
    );
}

async fn replicas_read_each_others_commits(backend: TestBackend) {
    let (replicas, mut generator) =
        ([backend.open_store().await, backend.open_store().await], ConversationGenerator::new(0));
    let id = replicas[0].create_committed_session(TENANT_A, &mut generator, "hello", "hi").await.id;
    for (index, step) in ConversationStep::iter().enumerate() {
        let store = &replicas[(index + 1) % 2];
        let found = store.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap();
        assert_eq!((collect_ids(&found), count_turns(&found[0])), (vec![id], index + 1));
        store.append_and_commit(&found[0], generator.generate_step(step)).await;
    }
    let [first_copy, second_copy] =
        [replicas[0].get_session(id).await.unwrap().unwrap(), replicas[1].get_session(id).await.unwrap().unwrap()];
    assert!(format_events(&first_copy) == format_events(&second_copy));

    replicas[0]
        .write_constraints(TENANT_A, Digest::default(), [LearnedConstraint::RefusesBreakpoints].into())
        .await
        .unwrap();
    replicas[1].find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap();
    assert_eq!(
        replicas[1].get_constraints(TENANT_A, Digest::default()),
        [LearnedConstraint::RefusesBreakpoints].into()
    );
}

async fn replicas_can_start_and_write_together(backend: TestBackend) {
    let (replicas, mut generator) =
        (join_all((0..4).map(|_| backend.open_store())).await, ConversationGenerator::new(0));
    assert!(replicas.iter().all(|replica| replica.derive_tenant_id(b"key") == replicas[0].derive_tenant_id(b"key")));
    let id = replicas[0].create_committed_session(TENANT_A, &mut generator, "hello", "hi").await.id;
    let branch = async |(store, seed): (&Arc<Store>, u64)| {
        let mut generator = generator.clone_with_seed(seed);
        for step in ConversationStep::iter() {
            store
                .append_and_commit(&store.get_session(id).await.unwrap().unwrap(), generator.generate_step(step))
                .await;
        }
    };
    join_all(replicas.iter().zip(1..).map(branch)).await;
    let mut distinct_transcripts = BTreeSet::new();
    for store in replicas.iter().chain([&backend.open_store().await]) {
        let session = store.get_session(id).await.unwrap().unwrap();
        assert_eq!(count_turns(&session), 1 + 4 * ConversationStep::iter().len());
        distinct_transcripts.insert(BTreeSet::from_iter(format_events(&session)));
    }
    assert_eq!(distinct_transcripts.len(), 1);
}

async fn replica_beyond_max_log_lag_resets_its_cache(backend: TestBackend) {
    let (idle_replica, busy_replica, mut generator) =
        (backend.open_store().await, backend.open_store().await, ConversationGenerator::new(0));
    let deleted = idle_replica.create_committed_session(TENANT_A, &mut generator, "hello", "hi").await.id;
    busy_replica.delete_session(deleted).await.unwrap();
    let session = busy_replica.create_session(TENANT_A);
    let mut generator = ConversationGenerator::new(1);
    while count_turns(&session) * 3 <= log::MAX_LOG_LAG as usize {
        for event in generator.generate_step(ConversationStep::SlideWindow) {
            busy_replica.append(&session, [event]);
            drop(busy_replica.commit(&session));
        }
    }
    busy_replica.close().await;
    assert_eq!(
        count_turns(&idle_replica.find_sessions(TENANT_A, &generator.build_lookup_keys()).await.unwrap()[0]),
        count_turns(&session)
    );
    assert!(idle_replica.get_session(deleted).await.unwrap().is_none());
}

async fn a_newer_format_is_refused(backend: TestBackend) {
    backend.open_store().await.execute_script("UPDATE state SET format = 99").await;
    let error = Store::open(&backend.settings).await.err().unwrap();
    assert!(error.kind == StoreErrorKind::Incompatible && error.to_string().contains("format 99"), "{error}");
}

async fn open_existing_creates_no_store(backend: TestBackend) {
    for _ in 0..2 {
        assert_eq!(Store::open_existing(&backend.settings).await.err().unwrap().kind, StoreErrorKind::NotFound);
    }
    assert!(backend.directory.is_none() || !backend.get_file_path("").exists());
    backend.open_store().await;
    assert!(Store::open_existing(&backend.settings).await.is_ok());
}
