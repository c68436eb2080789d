//! Tests of SQLite's files: permissions and secure deletion.

use std::fs;

use super::generator::ConversationGenerator;
use super::{TENANT_A, TestBackend, suite};
use crate::store::SessionListQuery;

suite!([sqlite]: deleted_text_is_erased_from_all_files);
#[cfg(unix)]
suite!([sqlite]: files_are_readable_only_by_their_owner);

#[cfg(unix)]
async fn files_are_readable_only_by_their_owner(backend: TestBackend) {
    use std::os::unix::fs::PermissionsExt;
    let store = backend.open_store().await;
    store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(0), "hello", "hi").await;
    let get_mode = |file| fs::metadata(backend.get_file_path(file)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["", "refrain.db", "refrain.db-wal", "refrain.db-shm"].map(get_mode), [0o700, 0o600, 0o600, 0o600]);
}

/// Sessions grow and are deleted in random order, which makes SQLite move rows between pages.
async fn deleted_text_is_erased_from_all_files(backend: TestBackend) {
    let (store, mut random, mut sessions) = (backend.open_store().await, fastrand::Rng::with_seed(1), Vec::new());
    for seed in 0..120 {
        let (mut generator, word) = (ConversationGenerator::new(seed), format!("word{seed}x"));
        generator.system = word.repeat(random.usize(20..200));
        sessions.push((store.create_committed_session(TENANT_A, &mut generator, &word, "hi").await, generator, word));
        for _ in 0..3 {
            let index = random.usize(..sessions.len());
            let (session, generator, word) = &mut sessions[index];
            store
                .append_and_commit(session, generator.generate_exchange(&word.repeat(random.usize(1..100)), word))
                .await;
        }
        store.list_sessions(&SessionListQuery::default()).await.unwrap();
    }
    random.shuffle(&mut sessions);
    let is_on_disk = |word: &str| {
        let contains_word =
            |file| memchr::memmem::find(&fs::read(backend.get_file_path(file)).unwrap(), word.as_bytes()).is_some();
        ["refrain.db", "refrain.db-wal"].into_iter().any(contains_word)
    };
    for (session, _, word) in &sessions {
        assert!(is_on_disk(word));
        store.delete_session(session.id).await.unwrap();
        assert!(!is_on_disk(word), "{word}");
    }
}
