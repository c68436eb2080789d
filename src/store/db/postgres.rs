//! PostgreSQL, behind the same blocking interface as SQLite.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::runtime::Runtime;
use tokio::task::AbortHandle;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Connection, DatabaseEngine, REQUEST_TIMEOUT, SqlDialect, SqlRow, SqlValue, Statement, postgres_url};
use crate::store::error::{StoreError, StoreErrorKind, StoreResult};

/// The timeouts keep a stalled replica from holding the write lock. Sequential scans are disabled because every
/// statement on the request path has an index, which the query planner must use even before it has statistics.
const CONNECTION_SETTINGS_SQL: &str = "SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '6s';
    SET enable_seqscan = off; SET jit = off; SET default_transaction_isolation = 'read committed'";

/// The slowest upload rate that a statement's timeout allows for.
const MIN_UPLOAD_BYTES_PER_MILLISECOND: usize = 2_000;

/// The SQLSTATE classes for a wrong login, database, schema and privilege.
const PERMANENT_SQLSTATE_CLASSES: [&str; 4] = ["28", "3D", "3F", "42"];

static SQL_DIALECT: SqlDialect = SqlDialect {
    is_embedded: false,
    begin_write: &["BEGIN", "SELECT pg_advisory_xact_lock(hashtext('refrain'), hashtext(current_schema()))"],
    has_tables: "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'state'",
    migrations: &[include_str!("migrations/0001.postgres.sql"), include_str!("migrations/0002.postgres.sql")],
    // The server's files shrink only after a vacuum, so retention uses the size of the data instead.
    used_bytes: "SELECT CAST((SELECT COALESCE(SUM(bytes), 0) FROM sessions)
        + (SELECT COALESCE(SUM(length(data)), 0) FROM blobs) AS BIGINT)",
    checkpoint: None,
    shrink: None,
    purge: None,
};

pub struct PostgresEngine {
    config: Config,
    tls: MakeRustlsConnect,
    runtime: Arc<IoRuntime>,
}

/// A dedicated runtime for the sockets, so that a busy caller's runtime cannot delay the database.
struct IoRuntime(Option<Runtime>);

struct PostgresConnection {
    client: Client,
    prepared_statements: HashMap<&'static str, tokio_postgres::Statement>,
    runtime: Arc<IoRuntime>,
    socket_task: AbortHandle,
    timeout: Duration,
    has_timed_out: bool,
}

impl PostgresEngine {
    pub fn new(url: &str) -> StoreResult<Self> {
        let (config, tls) = postgres_url::parse_url(url)?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("refrain-postgres").enable_all().build()?;
        Ok(Self { config, tls, runtime: Arc::new(IoRuntime(Some(runtime))) })
    }
}

impl DatabaseEngine for PostgresEngine {
    fn connect(&self) -> StoreResult<Box<dyn Connection>> {
        let timeout = self.config.get_connect_timeout().copied().unwrap_or(REQUEST_TIMEOUT);
        let connect = async {
            let (client, connection) = self.config.connect(self.tls.clone()).await?;
            Ok((client, tokio::spawn(connection).abort_handle()))
        };
        let (client, socket_task) =
            self.runtime.block_on_with_timeout(timeout, connect).ok_or_else(|| build_timeout_error(timeout))??;
        let runtime = self.runtime.clone();
        let mut connection = PostgresConnection {
            client,
            prepared_statements: HashMap::new(),
            runtime,
            socket_task,
            timeout,
            has_timed_out: false,
        };
        connection.run_script(CONNECTION_SETTINGS_SQL)?;
        connection.check_encoding()?;
        Ok(Box::new(connection))
    }

    fn sql_dialect(&self) -> &'static SqlDialect {
        &SQL_DIALECT
    }
}

impl IoRuntime {
    /// Blocks until `future` completes. Returns `None` if `timeout` elapses first.
    fn block_on_with_timeout<T>(
        &self,
        timeout: Duration,
        future: impl Future<Output = StoreResult<T>>,
    ) -> Option<StoreResult<T>> {
        self.0.as_ref()?.handle().block_on(async { tokio::time::timeout(timeout, future).await.ok() })
    }
}

impl Drop for IoRuntime {
    fn drop(&mut self) {
        // Dropping a runtime blocks, which panics inside another runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl PostgresConnection {
    /// Returns an error unless the database is UTF-8. In another encoding, a write fails as soon as it has other text.
    fn check_encoding(&mut self) -> StoreResult<()> {
        let query = async { Ok(self.client.query_one("SHOW server_encoding", &[]).await?.try_get::<_, String>(0)?) };
        let result = self.runtime.block_on_with_timeout(self.timeout, query);
        match self.close_on_timeout(result)?.as_str() {
        "UTF8" => Ok(()),
        encoding => Err(StoreErrorKind::Incompatible.with_message(format!(
            "the database has the encoding {encoding}; create it with `CREATE DATABASE NAME ENCODING 'UTF8' TEMPLATE template0`"
        ))),
    }
    }

    /// Returns `result`. If it is `None` because of a timeout, closes the socket, so that the server rolls back the
    /// open transaction.
    fn close_on_timeout<T>(&mut self, result: Option<StoreResult<T>>) -> StoreResult<T> {
        result.unwrap_or_else(|| {
            self.has_timed_out = true;
            self.socket_task.abort();
            Err(build_timeout_error(self.timeout))
        })
    }
}

impl Connection for PostgresConnection {
    fn run_pipeline(&mut self, statements: &[Statement]) -> StoreResult<Vec<Vec<SqlRow>>> {
        let get_param_bytes = |param: &SqlValue| if let SqlValue::Bytes(bytes) = param { bytes.len() } else { 0 };
        let upload_bytes: usize = statements.iter().flat_map(|statement| &statement.params).map(get_param_bytes).sum();
        let extra_timeout =
            Duration::from_millis((statements.len() + upload_bytes / MIN_UPLOAD_BYTES_PER_MILLISECOND) as u64);
        let result = self.runtime.block_on_with_timeout(self.timeout + extra_timeout, async {
            for Statement { text, .. } in statements {
                if !self.prepared_statements.contains_key(text) {
                    self.prepared_statements.insert(text, self.client.prepare(&text.replace('?', "$")).await?);
                }
            }
            // Each query is sent when its future is first polled, and `try_join_all` polls them in order.
            let queries = statements
                .iter()
                .map(|Statement { text, params }| run_query(&self.client, &self.prepared_statements[text], params));
            try_join_all(queries).await
        });
        self.close_on_timeout(result)
    }

    fn run_script(&mut self, script: &str) -> StoreResult<()> {
        let result =
            self.runtime.block_on_with_timeout(self.timeout, async { Ok(self.client.batch_execute(script).await?) });
        self.close_on_timeout(result)
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn is_open(&self) -> bool {
        !self.has_timed_out && !self.client.is_closed()
    }
}

async fn run_query(
    client: &Client,
    statement: &tokio_postgres::Statement,
    params: &[SqlValue],
) -> StoreResult<Vec<SqlRow>> {
    let params: Vec<_> = params.iter().map(to_sql_parameter).collect();
    let rows = client.query(statement, &params.iter().map(|param| &**param).collect::<Vec<_>>()).await?;
    rows.iter().map(read_row).collect()
}

fn read_row(row: &tokio_postgres::Row) -> StoreResult<SqlRow> {
    (0..row.len()).map(|column| read_column(row, column)).collect::<StoreResult<_>>().map(SqlRow)
}

fn to_sql_parameter(value: &SqlValue) -> Box<dyn ToSql + Sync + '_> {
    match value {
        SqlValue::Int(int) => Box::new(int),
        SqlValue::Bytes(bytes) => Box::new(&bytes[..]),
        SqlValue::Text(text) => Box::new(text),
        SqlValue::Null => Box::new(None::<i64>),
    }
}

fn read_column(row: &tokio_postgres::Row, column: usize) -> StoreResult<SqlValue> {
    let value = match *row.columns()[column].type_() {
        Type::INT8 => row.try_get::<_, Option<i64>>(column)?.map(SqlValue::Int),
        Type::INT4 => row.try_get::<_, Option<i32>>(column)?.map(|int| SqlValue::Int(int.into())),
        Type::BYTEA => row.try_get::<_, Option<&[u8]>>(column)?.map(SqlValue::from),
        _ => None,
    };
    Ok(value.unwrap_or(SqlValue::Null))
}

fn build_timeout_error(timeout: Duration) -> StoreError {
    StoreErrorKind::Unavailable.with_message(format!("PostgreSQL did not answer within {timeout:?}"))
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        let is_permanent = match (error.code(), error.source()) {
            (Some(state), _) => PERMANENT_SQLSTATE_CLASSES.iter().any(|class| state.code().starts_with(class)),
            // Any cause other than a network error is permanent, such as an invalid certificate.
            (None, Some(cause)) => {
                cause.downcast_ref::<io::Error>().is_none_or(|io| io.kind() == io::ErrorKind::InvalidData)
            }
            (None, None) => false,
        };
        // The server's `DETAIL` field is omitted, because it can quote a row.
        let message = match (error.as_db_error(), error.source()) {
            (Some(db_error), _) => format!("PostgreSQL: {}", db_error.message()),
            (None, Some(cause)) => format!("PostgreSQL: {error}: {cause}"),
            (None, None) => format!("PostgreSQL: {error}"),
        };
        StoreErrorKind::Unavailable.with_message(message).permanent_if(is_permanent)
    }
}
