//! Statement and row types for the SQL subset that SQLite and PostgreSQL share.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use uuid::Uuid;

use crate::store::error::{StoreError, StoreErrorKind, StoreResult};
use crate::transcript::{Digest, SessionId, TenantId};

/// A SQL statement with its parameters, whose placeholders are `?1`, `?2` and so on.
pub struct Statement {
    pub text: &'static str,
    pub params: Vec<SqlValue>,
}

macro_rules! sql {
    ($text:expr $(, $param:expr)* $(,)?) => {
        $crate::store::db::Statement { text: $text, params: vec![$($param.into()),*] }
    };
}
pub(in crate::store) use sql;

#[derive(Clone)]
pub enum SqlValue {
    Int(i64),
    Bytes(Bytes),
    Text(String),
    Null,
}

/// A result row. Reading a column that is missing, null or of another type returns an error.
pub struct SqlRow(pub Vec<SqlValue>);

pub trait Connection: Send {
    /// Runs the statements in order and in one round trip, and returns the rows of each.
    fn run_pipeline(&mut self, statements: &[Statement]) -> StoreResult<Vec<Vec<SqlRow>>>;

    /// Runs statements without parameters, separated by semicolons.
    fn run_script(&mut self, script: &str) -> StoreResult<()>;

    /// Sets the timeout for the server's responses to later statements.
    fn set_timeout(&mut self, _timeout: Duration) {}

    fn is_open(&self) -> bool {
        true
    }

    fn query_rows(&mut self, statement: Statement) -> StoreResult<Vec<SqlRow>> {
        Ok(self.run_pipeline(&[statement])?.pop().unwrap_or_default())
    }

    /// Returns the first row, or an error if there is none.
    fn query_row(&mut self, statement: Statement) -> StoreResult<SqlRow> {
        let text = statement.text;
        let first_row = self.query_rows(statement)?.into_iter().next();
        first_row.ok_or_else(|| StoreErrorKind::Undecodable.with_message(format!("the query `{text}` returned no row")))
    }
}

impl SqlRow {
    pub fn get_int(&self, column: usize) -> StoreResult<i64> {
        match self.0.get(column) {
            Some(SqlValue::Int(int)) => Ok(*int),
            _ => Err(build_type_error(column, "an integer")),
        }
    }

    pub fn get_count(&self, column: usize) -> StoreResult<u64> {
        self.get_int(column)?.try_into().map_err(|_| build_type_error(column, "a non-negative integer"))
    }

    pub fn get_bytes(&self, column: usize) -> StoreResult<Bytes> {
        match self.0.get(column) {
            Some(SqlValue::Bytes(bytes)) => Ok(bytes.clone()),
            _ => Err(build_type_error(column, "a byte string")),
        }
    }

    pub fn get_digest(&self, column: usize) -> StoreResult<Digest> {
        self.get_bytes(column)?[..].try_into().map(Digest).map_err(|_| build_type_error(column, "a 16-byte id"))
    }

    pub fn get_session_id(&self, column: usize) -> StoreResult<SessionId> {
        Ok(SessionId(Uuid::from_bytes(self.get_digest(column)?.0)))
    }

    pub fn get_tenant_id(&self, column: usize) -> StoreResult<TenantId> {
        self.get_digest(column).map(TenantId)
    }
}

fn build_type_error(column: usize, expected_type: &str) -> StoreError {
    StoreErrorKind::Undecodable.with_message(format!("column {column} of a stored row is not {expected_type}"))
}

macro_rules! values {
    ($($value:ident: $type:ty => $converted:expr,)*) => {$(
        impl From<$type> for SqlValue {
            fn from($value: $type) -> Self {
                $converted
            }
        }
    )*};
}

values! {
    int: i64 => Self::Int(int),
    count: usize => Self::Int(count.try_into().unwrap_or(i64::MAX)),
    flag: bool => Self::Int(flag.into()),
    time: Timestamp => Self::Int(time.as_microsecond()),
    text: String => Self::Text(text),
    bytes: Bytes => Self::Bytes(bytes),
    bytes: &[u8] => Self::Bytes(Bytes::copy_from_slice(bytes)),
    digest: Digest => digest.0[..].into(),
    tenant: TenantId => tenant.0.into(),
    session: SessionId => session.0.as_bytes()[..].into(),
}
