//! The usage totals of each hour by route, model and user. Like the other index tables, they are derived from the log,
//! but they outlive the sessions that they count.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;

use super::Store;
use super::db::{Connection, Statement, sql};
use super::error::StoreResult;
use super::format::{from_json, to_json};
use super::index::{SECONDS_PER_HOUR, read_totals};
use crate::accounting::{SessionStats, UsageLabels, UsageTotals};

/// The number of sessions that the migration from format 1 reads at a time.
const MIGRATION_PAGE_SIZE: usize = 5000;

/// What a batch of log entries adds to the `labeled_hours` table.
#[derive(Default)]
pub struct UsageIncrements(BTreeMap<(i64, UsageLabels), UsageTotals>);

impl UsageIncrements {
    pub fn add(&mut self, stats: &SessionStats) {
        let hour = stats.updated.as_second().div_euclid(SECONDS_PER_HOUR);
        for (labels, totals) in stats.list_labeled_totals() {
            self.0.entry((hour, labels)).or_default().add(totals);
        }
    }

    pub fn build_upserts(self, connection: &mut dyn Connection) -> StoreResult<Vec<Statement>> {
        let select_sql = "SELECT totals FROM labeled_hours WHERE hour = ?1 AND labels = ?2";
        let upsert_sql =
            "INSERT INTO labeled_hours VALUES (?1, ?2, ?3) ON CONFLICT (hour, labels) DO UPDATE SET totals = ?3";
        let selects: Vec<_> = self.0.keys().map(|(hour, labels)| sql!(select_sql, *hour, to_json(labels))).collect();
        let mut upserts = Vec::new();
        for (((hour, labels), mut totals), stored_rows) in self.0.into_iter().zip(connection.run_pipeline(&selects)?) {
            match read_totals(&stored_rows) {
                Ok(stored_totals) => {
                    totals.add(&stored_totals);
                    upserts.push(sql!(upsert_sql, hour, to_json(&labels), to_json(&totals)));
                }
                Err(error) => tracing::error!(%error, hour, "an hour's totals are unreadable, and are left unchanged"),
            }
        }
        Ok(upserts)
    }
}

/// Fills `labeled_hours` from the sessions of a store in format 1. Each counts toward the hour of its last update.
pub fn migrate_session_totals(connection: &mut dyn Connection) -> StoreResult<()> {
    let mut last_id = Bytes::new();
    let mut increments = UsageIncrements::default();
    loop {
        let select_sql = "SELECT id, summary FROM sessions WHERE id > ?1 ORDER BY id LIMIT ?2";
        let rows = connection.query_rows(sql!(select_sql, last_id, MIGRATION_PAGE_SIZE))?;
        let Some(last_row) = rows.last() else { break };
        last_id = last_row.get_bytes(0)?;
        for row in &rows {
            // An unreadable row must not keep the store from opening. The session list reports it.
            if let Ok(stats) = from_json(&row.get_bytes(1)?) {
                increments.add(&stats);
            }
        }
    }
    let upserts = increments.build_upserts(connection)?;
    connection.run_pipeline(&upserts).map(drop)
}

impl Store {
    /// Sums the totals for each combination of labels, starting with the hour that contains `since`.
    pub async fn get_labeled_totals(&self, since: Timestamp) -> StoreResult<Vec<(UsageLabels, UsageTotals)>> {
        let first_hour = since.as_second().div_euclid(SECONDS_PER_HOUR);
        let select = sql!("SELECT labels, totals FROM labeled_hours WHERE hour >= ?1 ORDER BY hour", first_hour);
        let mut totals_by_labels = BTreeMap::<Bytes, UsageTotals>::new();
        for row in self.query_indexed(vec![select]).await? {
            totals_by_labels.entry(row.get_bytes(0)?).or_default().add(&from_json(&row.get_bytes(1)?)?);
        }
        totals_by_labels.into_iter().map(|(labels, totals)| Ok((from_json(&labels)?, totals))).collect()
    }
}
