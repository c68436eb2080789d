//! Derives the index tables from the log, in batches of entries.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::db::{BULK_TIMEOUT, Connection, Database, SqlRow, Statement, sql};
use super::error::StoreResult;
use super::format::{LogEntryHeader, decode_header, from_json, to_json};
use super::log::{LogPosition, MAX_LOG_LAG, NO_SESSION};
use super::usage::UsageIncrements;
use crate::accounting::{SessionStats, UsageTotals};
use crate::transcript::{SessionId, TenantId};

pub const SECONDS_PER_HOUR: i64 = 3600;

/// What a batch of log entries adds to one session's row.
#[derive(Default)]
struct SessionIncrement {
    tenant: TenantId,
    bytes: i64,
    stats: SessionStats,
}

/// Indexes all new log entries. Takes the write lock only if there are any.
pub fn index_if_needed(database: &Database) -> StoreResult<()> {
    let position = database.read_blocking(super::db::REQUEST_TIMEOUT, LogPosition::read)?;
    if position.last_seq > position.indexed_seq { database.write(index_new_entries) } else { Ok(()) }
}

/// Indexes all new log entries and prunes old entries without a session. Must run inside a write transaction.
pub fn index_new_entries(connection: &mut dyn Connection) -> StoreResult<()> {
    connection.set_timeout(BULK_TIMEOUT);
    let entries = connection.query_rows(sql!(
        "SELECT seq, session, tenant, outline, length(outline) + length(data) FROM log
        WHERE seq > (SELECT indexed FROM state) ORDER BY seq"
    ))?;
    let Some(last_seq) = entries.last().map(|row| row.get_int(0)).transpose()? else { return Ok(()) };
    let mut writes = Vec::new();
    let mut sessions = BTreeMap::<SessionId, SessionIncrement>::new();
    let mut hours = BTreeMap::<i64, UsageTotals>::new();
    let mut labeled_hours = UsageIncrements::default();
    for row in &entries {
        let (seq, session, tenant) = (row.get_int(0)?, row.get_session_id(1)?, row.get_tenant_id(2)?);
        writes.push(sql!("INSERT INTO batches VALUES (?1, ?2)", session, seq));
        let mut added_stats = SessionStats::default();
        match decode_header(&row.get_bytes(3)?) {
            Ok((LogEntryHeader::Events { keys, new_blobs, stats }, observations)) => {
                let insert_observation_sql = "INSERT INTO observations VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
                writes.extend(
                    observations.iter().map(|record| sql!(insert_observation_sql, session, seq, record.index_key)),
                );
                let insert_key_sql =
                    "INSERT INTO keys VALUES (?1, ?2, ?3) ON CONFLICT (session, digest) DO UPDATE SET seq = ?3";
                writes.extend(keys.into_iter().map(|key| sql!(insert_key_sql, session, key, seq)));
                let insert_use_sql = "INSERT INTO uses VALUES (?1, ?2) ON CONFLICT DO NOTHING";
                writes.extend(new_blobs.into_iter().map(|blob| sql!(insert_use_sql, session, blob)));
                match from_json(&stats) {
                    Ok(stats) => added_stats = stats,
                    Err(error) => tracing::error!(%error, %session, seq, "a log entry is missing from the totals"),
                }
            }
            Ok((LogEntryHeader::Constraints { scope, constraints }, _)) => writes.push(sql!(
                "INSERT INTO lessons VALUES (?1, ?2, ?3, ?4)
                ON CONFLICT (tenant, subject) DO UPDATE SET seq = ?3, lessons = ?4",
                tenant,
                scope,
                seq,
                constraints,
            )),
            Ok((LogEntryHeader::Deleted(_), _)) => {}
            // A session with an unreadable entry is still listed, so that it can be deleted.
            Err(error) => tracing::error!(%error, %session, seq, "a log entry can't be indexed"),
        }
        if added_stats.totals != UsageTotals::default() {
            let hour = added_stats.updated.as_second().div_euclid(SECONDS_PER_HOUR);
            hours.entry(hour).or_default().add(&added_stats.totals);
            labeled_hours.add(&added_stats);
        }
        if session != NO_SESSION {
            let increment = sessions.entry(session).or_default();
            increment.tenant = tenant;
            increment.bytes += row.get_int(4)?;
            increment.stats.add(added_stats);
        }
    }
    writes.extend(build_session_upserts(connection, sessions)?);
    writes.extend(build_hour_upserts(connection, hours)?);
    writes.extend(labeled_hours.build_upserts(connection)?);
    let prune_before_seq = last_seq - MAX_LOG_LAG;
    writes.extend([
        sql!(
            "DELETE FROM log WHERE seq IN (SELECT seq FROM batches WHERE session = ?1 AND seq < ?2)",
            NO_SESSION,
            prune_before_seq
        ),
        sql!("DELETE FROM batches WHERE session = ?1 AND seq < ?2", NO_SESSION, prune_before_seq),
        sql!("UPDATE state SET indexed = ?1", last_seq),
    ]);
    connection.run_pipeline(&writes).map(drop)
}

fn build_session_upserts(
    connection: &mut dyn Connection,
    sessions: BTreeMap<SessionId, SessionIncrement>,
) -> StoreResult<Vec<Statement>> {
    let selects: Vec<_> = sessions.keys().map(|&id| sql!("SELECT summary FROM sessions WHERE id = ?1", id)).collect();
    let upserts = sessions.into_iter().zip(connection.run_pipeline(&selects)?).map(|((id, increment), stored_rows)| {
        let mut stats: SessionStats = match read_totals(&stored_rows) {
            Ok(stats) => stats,
            Err(error) => {
                tracing::error!(%error, session = %id, "a session's totals are unreadable, and are left unchanged");
                return build_retention_update(id, &increment);
            }
        };
        stats.add(increment.stats);
        let SessionStats { title, model, route, profile, .. } = &stats;
        sql!(
            "INSERT INTO sessions VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT (id) DO UPDATE
            SET created = ?3, updated = ?4, kept = ?5, bytes = sessions.bytes + ?6, search = ?7, summary = ?8",
            id,
            increment.tenant,
            stats.created,
            stats.updated,
            stats.is_retention_exempt,
            increment.bytes,
            normalize_search_text(&format!("{id} {title} {model} {route} {profile}")),
            to_json(&stats),
        )
    });
    Ok(upserts.collect())
}

fn build_hour_upserts(
    connection: &mut dyn Connection,
    hours: BTreeMap<i64, UsageTotals>,
) -> StoreResult<Vec<Statement>> {
    let selects: Vec<_> = hours.keys().map(|&hour| sql!("SELECT tally FROM hours WHERE hour = ?1", hour)).collect();
    let mut upserts = Vec::new();
    for ((hour, mut totals), stored_rows) in hours.into_iter().zip(connection.run_pipeline(&selects)?) {
        match read_totals(&stored_rows) {
            Ok(stored_totals) => {
                totals.add(&stored_totals);
                let upsert = "INSERT INTO hours VALUES (?1, ?2) ON CONFLICT (hour) DO UPDATE SET tally = ?2";
                upserts.push(sql!(upsert, hour, to_json(&totals)));
            }
            Err(error) => tracing::error!(%error, hour, "an hour's totals are unreadable, and are left unchanged"),
        }
    }
    Ok(upserts)
}

/// Decodes the JSON in the first column of `rows`. Without a row, the totals are zero.
///
/// Callers leave unreadable totals unchanged, so that queries report them, and continue with the other
/// rows: deletion and retention depend on indexing.
pub(super) fn read_totals<T: Default + DeserializeOwned>(rows: &[SqlRow]) -> StoreResult<T> {
    rows.first().map_or_else(|| Ok(T::default()), |row| from_json(&row.get_bytes(0)?))
}

/// Updates only the columns that retention reads.
fn build_retention_update(id: SessionId, increment: &SessionIncrement) -> Statement {
    sql!(
        "UPDATE sessions SET bytes = bytes + ?2, updated = CASE WHEN updated < ?3 THEN ?3 ELSE updated END,
        kept = CASE WHEN kept < ?4 THEN ?4 ELSE kept END WHERE id = ?1",
        id,
        increment.bytes,
        increment.stats.updated,
        increment.stats.is_retention_exempt,
    )
}

/// Lowercases `text`, so that `LIKE` matches alike in both databases, and replaces NUL, which PostgreSQL rejects.
pub fn normalize_search_text(text: &str) -> String {
    text.trim().to_lowercase().replace('\0', " ")
}
