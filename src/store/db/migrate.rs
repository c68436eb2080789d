//! Migrates a database to the current format.

use uuid::Uuid;

use super::{BULK_TIMEOUT, Connection, SqlDialect, SqlRow, Statement, TenantKey, run_transaction, sql};
use crate::store::error::{StoreErrorKind, StoreResult};
use crate::store::usage::migrate_session_totals;

/// Applies pending migrations and returns the stored tenant key. An empty database is initialised with `new_key`;
/// if that is `None`, it is an error.
pub fn migrate_database(
    connection: &mut dyn Connection,
    sql_dialect: &SqlDialect,
    new_key: Option<TenantKey>,
) -> StoreResult<TenantKey> {
    connection.set_timeout(BULK_TIMEOUT);
    let format = read_format_version(connection, sql_dialect)?;
    if format == 0 && new_key.is_none() {
        return Err(StoreErrorKind::NotFound.with_message("the database holds no refrain store"));
    }
    if format < sql_dialect.migrations.len() {
        run_transaction(connection, sql_dialect, |connection| {
            // Another process may have migrated while this one waited for the lock.
            let format = read_format_version(connection, sql_dialect)?;
            for migration in sql_dialect.migrations.iter().skip(format) {
                connection.run_script(migration)?;
            }
            if format == 1 {
                migrate_session_totals(connection)?;
            }
            if let Some(key) = new_key.filter(|_| format == 0) {
                connection.query_rows(sql!("INSERT INTO state VALUES (0, ?1, 0)", &key[..]))?;
            }
            connection.query_rows(sql!("UPDATE state SET format = ?1", sql_dialect.migrations.len()))
        })?;
    }
    read_tenant_key(connection)
}

pub fn read_tenant_key(connection: &mut dyn Connection) -> StoreResult<TenantKey> {
    let key = read_state(connection, sql!("SELECT tenant_key FROM state"))?.get_bytes(0)?;
    key[..].try_into().map_err(|_| StoreErrorKind::Corrupt.with_message("the stored tenant key has the wrong length"))
}

fn read_state(connection: &mut dyn Connection, statement: Statement) -> StoreResult<SqlRow> {
    connection
        .query_rows(statement)?
        .pop()
        .ok_or_else(|| StoreErrorKind::Corrupt.with_message("the `state` table is empty"))
}

fn read_format_version(connection: &mut dyn Connection, sql_dialect: &SqlDialect) -> StoreResult<usize> {
    if connection.query_rows(sql!(sql_dialect.has_tables))?.is_empty() {
        return Ok(0);
    }
    let (format, newest_format) =
        (read_state(connection, sql!("SELECT format FROM state"))?.get_count(0)?, sql_dialect.migrations.len());
    usize::try_from(format).ok().filter(|format| *format <= newest_format).ok_or_else(|| {
        StoreErrorKind::Incompatible.with_message(format!(
            "the database has format {format}, and this version of refrain reads formats up to {newest_format}: upgrade refrain"
        ))
    })
}

/// Generates a key from two random UUIDs, which come from a cryptographically secure generator.
pub fn generate_tenant_key() -> TenantKey {
    blake3::hash([Uuid::new_v4().into_bytes(), Uuid::new_v4().into_bytes()].as_flattened()).into()
}
