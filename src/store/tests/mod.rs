//! The store's tests, run against every backend. The PostgreSQL tests run if `REFRAIN_TEST_POSTGRES` is set to a
//! URL.

mod catalog;
mod faults;
mod files;
mod formats;
mod generator;
mod removal;
mod sessions;
mod tls;

use std::sync::Arc;

use tempfile::TempDir;

use self::generator::ConversationGenerator;
use super::db::{BULK_TIMEOUT, Database};
use super::{Session, Store, StoreLocation, StoreSettings};
use crate::transcript::{Digest, Event, TenantId};

const MAX_POLL_COUNT: usize = 600;
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(50);

const TENANT_A: TenantId = TenantId(Digest([1; 16]));
const TENANT_B: TenantId = TenantId(Digest([2; 16]));

/// Defines one test for each listed backend and each listed `async fn(TestBackend)`.
macro_rules! suite {
    ($kinds:tt: $($test:ident),* $(,)?) => { $($crate::store::tests::suite!(@one $test $kinds);)* };
    (@one $test:ident [$($kind:ident),*]) => {
        mod $test {$(
            #[tokio::test]
            async fn $kind() {
                if let Some(backend) = $crate::store::tests::TestBackend::$kind() {
                    super::$test(backend).await;
                }
            }
        )*}
    };
}
use suite;

/// An empty location for a store: a temporary directory, a PostgreSQL schema, or memory.
struct TestBackend {
    settings: StoreSettings,
    directory: Option<TempDir>,
    schema: Option<(String, String)>,
}

impl TestBackend {
    fn memory() -> Option<Self> {
        Some(Self { settings: StoreSettings::with_location(StoreLocation::Memory), directory: None, schema: None })
    }

    fn sqlite() -> Option<Self> {
        let directory = TempDir::new().unwrap();
        let settings = StoreSettings::with_location(StoreLocation::Directory(directory.path().join("data")));
        Some(Self { settings, directory: Some(directory), schema: None })
    }

    fn postgres() -> Option<Self> {
        let Some(server) = std::env::var("REFRAIN_TEST_POSTGRES").ok().filter(|url| !url.is_empty()) else {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "with CI=true, REFRAIN_TEST_POSTGRES must be set");
            // The test harness captures `eprintln!`, so this writes to stderr directly.
            std::io::Write::write_all(&mut std::io::stderr(), b"skipped: REFRAIN_TEST_POSTGRES is not set\n").unwrap();
            return None;
        };
        let schema = format!("test_{}", uuid::Uuid::new_v4().simple());
        run_admin_script(&server, &format!("CREATE SCHEMA {schema}"));
        let separator = if server.contains('?') { '&' } else { '?' };
        let url = format!("{server}{separator}options=-csearch_path%3D{schema}&application_name={schema}");
        Some(Self {
            settings: StoreSettings::with_location(StoreLocation::Postgres(url)),
            directory: None,
            schema: Some((server, schema)),
        })
    }

    async fn open_store(&self) -> Arc<Store> {
        Store::open(&self.settings).await.unwrap()
    }

    fn get_file_path(&self, file: &str) -> std::path::PathBuf {
        self.directory.as_ref().unwrap().path().join("data").join(file)
    }
}

impl Drop for TestBackend {
    fn drop(&mut self) {
        if let Some((server, schema)) = &self.schema {
            run_admin_script(server, &format!("DROP SCHEMA {schema} CASCADE"));
        }
    }
}

/// Runs `script` on the test server, from a separate thread because the connection blocks on its own runtime.
fn run_admin_script(server: &str, script: &str) {
    let run = || Database::connect_to(server)?.run_script(script);
    std::thread::scope(|scope| scope.spawn(run).join().unwrap().unwrap());
}

impl Store {
    async fn append_and_commit(&self, session: &Arc<Session>, events: Vec<Event>) {
        self.append(session, events);
        self.commit(session).await.unwrap();
    }

    /// Creates and commits a session with one request and its reply.
    async fn create_committed_session(
        &self,
        tenant: TenantId,
        generator: &mut ConversationGenerator,
        question: &str,
        reply_text: &str,
    ) -> Arc<Session> {
        let session = self.create_session(tenant);
        self.append_and_commit(&session, generator.generate_exchange(question, reply_text)).await;
        session
    }

    /// Evicts `session` and loads it from the database.
    async fn reload_session(&self, session: &Arc<Session>) -> Arc<Session> {
        self.cache.evict(session);
        self.get_session(session.id).await.unwrap().unwrap()
    }

    async fn execute_script(&self, script: &'static str) {
        self.writer
            .run(move |database, _| database.run_maintenance(BULK_TIMEOUT, |connection| connection.run_script(script)))
            .await
            .unwrap();
    }

    async fn query_count(&self, query: &'static str) -> u64 {
        self.query_indexed(vec![super::db::sql!(query)]).await.unwrap()[0].get_count(0).unwrap()
    }

    async fn measure_stored_bytes(&self) -> u64 {
        self.query_count("SELECT CAST(COALESCE(SUM(length(outline) + length(data)), 0) AS BIGINT) FROM log").await
            + self.query_count("SELECT CAST(COALESCE(SUM(length(data)), 0) AS BIGINT) FROM blobs").await
    }
}

/// Returns the `Debug` output of each event, so that comparisons cover every field.
fn format_events(session: &Session) -> Vec<String> {
    session.read(|transcript| transcript.events().iter().map(|event| format!("{event:?}")).collect())
}

fn count_turns(session: &Session) -> usize {
    session.read(|transcript| transcript.turns().len())
}

/// Polls `condition` until it holds, and panics after `MAX_POLL_COUNT` attempts.
async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..MAX_POLL_COUNT {
        if condition().await {
            return;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    panic!("timed out waiting until {description}");
}

#[tokio::test]
async fn a_postgres_database_that_is_not_utf8_is_refused() {
    let Some(backend) = TestBackend::postgres() else { return };
    let (server, name) = backend.schema.as_ref().unwrap();
    run_admin_script(server, &format!("CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"));
    let url = format!("{server}{}dbname={name}", if server.contains('?') { '&' } else { '?' });
    let error = Store::open(&StoreSettings::with_location(StoreLocation::Postgres(url))).await.err();
    run_admin_script(server, &format!("DROP DATABASE {name} WITH (FORCE)"));
    assert!(error.is_some_and(|error| error.to_string().contains("encoding LATIN1")));
}
