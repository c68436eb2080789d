//! Tests that the sample database of each format still opens whole, and that PostgreSQL is migrated too.
//!
//! Until a format is released, `REFRAIN_WRITE_SAMPLE=1 cargo test --lib store::tests::formats` rewrites its sample.
//! After that, a change to the stored form needs a new format version and a new sample.

use std::fs;
use std::sync::Arc;

use jiff::Timestamp;
use strum::IntoEnumIterator;

use super::generator::{ConversationGenerator, ConversationStep};
use super::{TENANT_A, TestBackend, format_events, suite};
use crate::cache::{PrefixIndex, PrefixObservation};
use crate::store::{SessionListQuery, Store};
use crate::transcript::{Digest, Event, LearnedConstraint, RememberedConstraints};

suite!([sqlite]: format_1_is_still_read, format_2_is_still_read);
suite!([sqlite, postgres]: tables_of_format_1_are_migrated);

const CREDENTIAL: &[u8] = b"a key";
const SCOPE: Digest = Digest([3; 16]);

/// The stored JSON is spelled out, so that renaming a field fails the test instead of changing both sides.
const CACHE_PLAN: &str = r#"{"projected_hash":11,"direct_hash":12,"layout":{
    "breakpoints":[
        {"boundary":{"hash":10,"offset":900,"position":{"system":0},"block_index":0,"line_end":880},"kind":"shared"},
        {"boundary":{"hash":11,"offset":990,"position":{"message":0}},"kind":"history"}],
    "splits":[{"hash":10,"offset":900,"position":{"system":0},"block_index":0,"line_end":880}],
    "history":{"depth":1,"extension_percent":67,"rewritten_message_count":2,"application_hash":9,"end_classes":[5]}}}"#;
const OBSERVATION: &str = r#"{"turn_id":"00000000-0000-0000-0000-000000000001","sent_at":"2031-05-06T09:00:00Z",
    "cache_id":[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1],"projected":{"is_delta":false,"hashes":[10,11],"total_bytes":990},
    "direct":{"different":{"is_delta":false,"hashes":[12],"total_bytes":980}},
    "saved":{"hashes":[10,11],"split_hashes":[10],"end_classes":[5]},"outcomes":{"writable":[5],"readable":[6]},
    "template":{"variant_hash":7,"lines":[[8,880]]},"preamble":{"hashes":[8],"total_bytes":900}}"#;

fn get_sample_path(format: u32) -> String {
    format!("{}/tests/store/format-{format}.db.zst", env!("CARGO_MANIFEST_DIR"))
}

fn generate_steps(generator: &mut ConversationGenerator) -> Vec<Vec<Event>> {
    ConversationStep::iter().map(|step| generator.generate_step(step)).collect()
}

/// Opens the sample of `format`, and asserts that it holds exactly the `steps` of `generator`.
async fn open_sample(
    backend: &TestBackend,
    format: u32,
    generator: &ConversationGenerator,
    steps: &[Vec<Event>],
) -> Arc<Store> {
    let database = zstd::decode_all(&*fs::read(get_sample_path(format)).unwrap()).unwrap();
    fs::create_dir(backend.get_file_path("")).unwrap();
    fs::write(backend.get_file_path("refrain.db"), database).unwrap();

    let store = Store::open_existing(&backend.settings).await.unwrap();
    let found = store.find_sessions(store.derive_tenant_id(CREDENTIAL), &generator.build_lookup_keys()).await.unwrap();
    let expected: Vec<_> = steps.iter().flatten().map(|event| format!("{event:?}")).collect();
    assert!(found.len() == 1 && format_events(&found[0]) == expected, "the stored form has changed");
    let listing = store.list_sessions(&SessionListQuery::default()).await.unwrap();
    assert_eq!(listing.sessions[0].stats.totals.requests, steps.len() as u64);
    store
}

async fn format_1_is_still_read(backend: TestBackend) {
    let mut generator = ConversationGenerator::new(0);
    let steps = generate_steps(&mut generator);
    let store = open_sample(&backend, 1, &generator, &steps).await;
    let index = store.load_prefix_index(store.derive_tenant_id(CREDENTIAL), SCOPE).await.unwrap();
    assert_eq!(*index.take_snapshot(), PrefixIndex::default());
}

async fn format_2_is_still_read(backend: TestBackend) {
    let mut generator = ConversationGenerator::new(0);
    generator.cache_plan = parse_without_loss(CACHE_PLAN);
    let steps = generate_steps(&mut generator);
    let observation: PrefixObservation = parse_without_loss(OBSERVATION);
    let mut constraints = RememberedConstraints::default();
    constraints.insert(LearnedConstraint::NeedsReasoning, Timestamp::UNIX_EPOCH);

    if std::env::var_os("REFRAIN_WRITE_SAMPLE").is_some() {
        let source_backend = TestBackend::sqlite().unwrap();
        let store = source_backend.open_store().await;
        let session = store.create_session(store.derive_tenant_id(CREDENTIAL));
        store.set_constraints(session.tenant, SCOPE, constraints.clone());
        let index = store.load_prefix_index(session.tenant, SCOPE).await.unwrap();
        store.record_observation(&session, &index, &observation);
        for events in &steps {
            store.append_and_commit(&session, events.clone()).await;
        }
        store.close().await;
        let database = fs::read(source_backend.get_file_path("refrain.db")).unwrap();
        fs::write(get_sample_path(2), zstd::encode_all(&*database, 19).unwrap()).unwrap();
    }

    let store = open_sample(&backend, 2, &generator, &steps).await;
    let tenant = store.derive_tenant_id(CREDENTIAL);
    let mut expected_index = PrefixIndex::default();
    expected_index.observe(&observation, store.list_sessions(&Default::default()).await.unwrap().sessions[0].id);
    assert_eq!(*store.load_prefix_index(tenant, SCOPE).await.unwrap().take_snapshot(), expected_index);
    assert_eq!(store.get_constraints(tenant, SCOPE), constraints);
}

/// Parses `json`, and asserts that the result has all of its members.
fn parse_without_loss<T: serde::Serialize + serde::de::DeserializeOwned>(json: &str) -> T {
    fn assert_contains(actual: &serde_json::Value, expected: &serde_json::Value) {
        match expected.as_object() {
            Some(members) => members.iter().for_each(|(key, value)| assert_contains(&actual[key], value)),
            None => assert_eq!(actual, expected),
        }
    }
    let value = serde_json::from_str(json).unwrap();
    assert_contains(&serde_json::to_value(&value).unwrap(), &serde_json::from_str(json).unwrap());
    value
}

async fn tables_of_format_1_are_migrated(backend: TestBackend) {
    let store = backend.open_store().await;
    let session = store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(0), "hello", "hi").await;
    store.list_sessions(&SessionListQuery::default()).await.unwrap();
    let downgrade_script = "DROP TABLE observations; DROP TABLE pause_statistics; DROP TABLE ping_spending;
        DROP TABLE search_filters; DROP TABLE labeled_hours; UPDATE state SET format = 1";
    store.execute_script(downgrade_script).await;
    store.close().await;

    let store = backend.open_store().await;
    assert_eq!(store.query_count("SELECT CAST(format AS BIGINT) FROM state").await, 2);
    assert_eq!(format_events(&store.get_session(session.id).await.unwrap().unwrap()), format_events(&session));
    assert_eq!(store.get_labeled_totals(Timestamp::MIN).await.unwrap()[0].1.requests, 1);
    assert!(store.delete_session(session.id).await.unwrap());
}
