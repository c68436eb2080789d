//! The stored state of keep-warm: each tenant's pause statistics, and each day's spending on pings.
//!
//! A request updates only the cached statistics. Its observation is later applied to the stored ones in a
//! transaction, so replicas add to each other's statistics instead of overwriting them.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::Store;
use super::db::{SqlRow, Statement, sql};
use super::error::StoreResult;
use super::format::{from_json, to_json};
use crate::cache::{PauseObservation, PauseStatistics};
use crate::transcript::{Digest, TenantId};

const MAX_CACHED_SCOPES: u64 = 10_000;
const NANODOLLARS_PER_DOLLAR: f64 = 1e9;
const SECONDS_PER_DAY: i64 = 86_400;

/// A tenant, and a hash of the cache's lifetime and read price.
type StatisticsKey = (TenantId, Digest);

pub(super) struct PauseCache {
    statistics: Cache<StatisticsKey, Arc<Mutex<Arc<PauseStatistics>>>>,
    /// The observations that are not in the database yet. Lock this before an entry of `statistics`.
    unstored: Mutex<HashMap<StatisticsKey, Vec<PauseObservation>>>,
}

impl Default for PauseCache {
    fn default() -> Self {
        let statistics = Cache::builder().max_capacity(MAX_CACHED_SCOPES).eviction_policy(EvictionPolicy::lru());
        Self { statistics: statistics.build(), unstored: Mutex::default() }
    }
}

impl Store {
    /// Reads the pause statistics of `tenant` and `scope` into the cache, unless they are there. If the database
    /// fails, they start empty, and the next [`store_pause_statistics`](Self::store_pause_statistics) corrects them.
    pub async fn load_pause_statistics(&self, tenant: TenantId, scope: Digest) {
        if !self.pauses.statistics.contains_key(&(tenant, scope)) {
            let results = self.database.run_lookups(vec![select_statistics((tenant, scope))]).await;
            let statistics = decode_statistics(&results.unwrap_or_default().pop().unwrap_or_default());
            self.pauses.statistics.get_with((tenant, scope), || Arc::new(Mutex::new(Arc::new(statistics))));
        }
    }

    /// Returns the cached pause statistics of `tenant` and `scope`.
    pub fn get_pause_statistics(&self, tenant: TenantId, scope: Digest) -> Arc<PauseStatistics> {
        self.pauses.statistics.get(&(tenant, scope)).map(|entry| entry.lock().clone()).unwrap_or_default()
    }

    pub fn record_pause(&self, tenant: TenantId, scope: Digest, observation: PauseObservation) {
        let mut unstored = self.pauses.unstored.lock();
        unstored.entry((tenant, scope)).or_default().push(observation);
        if let Some(entry) = self.pauses.statistics.get(&(tenant, scope)) {
            Arc::make_mut(&mut entry.lock()).record_observation(&observation);
        }
    }

    /// Applies the new observations to the stored statistics, and caches the result. After a failure they remain
    /// in the cache only.
    pub(super) async fn store_pause_statistics(&self) -> StoreResult<()> {
        let observations_by_key = std::mem::take(&mut *self.pauses.unstored.lock());
        if observations_by_key.is_empty() {
            return Ok(());
        }
        let writing = self.writer.run(move |database, _| {
            database.write(|connection| {
                let selects: Vec<_> = observations_by_key.keys().copied().map(select_statistics).collect();
                let (mut upserts, mut merged) = (Vec::new(), Vec::new());
                for ((&key, observations), rows) in observations_by_key.iter().zip(connection.run_pipeline(&selects)?) {
                    let mut statistics = decode_statistics(&rows);
                    observations.iter().for_each(|observation| statistics.record_observation(observation));
                    let updated_at = observations.last().map(|last| last.started.started_at).unwrap_or_default();
                    upserts.push(sql!(
                        "INSERT INTO pause_statistics VALUES (?1, ?2, ?3, ?4)
                        ON CONFLICT (tenant, scope) DO UPDATE SET updated = ?3, statistics = ?4",
                        key.0,
                        key.1,
                        updated_at,
                        to_json(&statistics),
                    ));
                    merged.push((key, statistics));
                }
                connection.run_pipeline(&upserts)?;
                Ok(merged)
            })
        });
        for (key, mut statistics) in writing.await? {
            let unstored = self.pauses.unstored.lock();
            unstored.get(&key).into_iter().flatten().for_each(|observation| statistics.record_observation(observation));
            self.pauses.statistics.insert(key, Arc::new(Mutex::new(Arc::new(statistics))));
        }
        Ok(())
    }

    pub(super) async fn delete_pause_statistics(&self, tenant: TenantId) -> StoreResult<()> {
        self.pauses.unstored.lock().retain(|key, _| key.0 != tenant);
        self.run_write(sql!("DELETE FROM pause_statistics WHERE tenant = ?1", tenant)).await?;
        for (key, _) in self.pauses.statistics.iter().filter(|(key, _)| key.0 == tenant) {
            self.pauses.statistics.invalidate(&*key);
        }
        Ok(())
    }

    /// Deletes the stored statistics whose last request was before `cutoff`.
    pub(super) async fn delete_unused_pause_statistics(&self, cutoff: Timestamp) -> StoreResult<()> {
        self.run_write(sql!("DELETE FROM pause_statistics WHERE updated < ?1", cutoff)).await
    }

    /// Adds `dollars`, which may be negative, to the spending of the UTC day of `time`, unless the sum would exceed
    /// `limit_dollars`. Returns whether it was added. All processes that use the store share the sum.
    pub async fn add_ping_spending(&self, time: Timestamp, dollars: f64, limit_dollars: f64) -> StoreResult<bool> {
        let day = time.as_second().div_euclid(SECONDS_PER_DAY);
        let [amount, limit] = [dollars, limit_dollars].map(|dollars| (dollars * NANODOLLARS_PER_DOLLAR).round() as i64);
        let writing = self.writer.run(move |database, _| {
            database.write(|connection| {
                let rows = connection.query_rows(sql!("SELECT nanodollars FROM ping_spending WHERE day = ?1", day))?;
                let total = rows.first().map_or(Ok(0), |row| row.get_int(0))?.saturating_add(amount);
                if total <= limit {
                    let upsert_sql =
                        "INSERT INTO ping_spending VALUES (?1, ?2) ON CONFLICT (day) DO UPDATE SET nanodollars = ?2";
                    connection.query_rows(sql!(upsert_sql, day, total))?;
                }
                Ok(total <= limit)
            })
        });
        writing.await
    }

    async fn run_write(&self, statement: Statement) -> StoreResult<()> {
        self.writer.run(|database, _| database.write(|connection| connection.query_rows(statement).map(drop))).await
    }
}

fn select_statistics((tenant, scope): StatisticsKey) -> Statement {
    sql!("SELECT statistics FROM pause_statistics WHERE tenant = ?1 AND scope = ?2", tenant, scope)
}

/// Statistics that are missing or unreadable are learned again.
fn decode_statistics(rows: &[SqlRow]) -> PauseStatistics {
    rows.first().and_then(|row| from_json(&row.get_bytes(0).ok()?).ok()).unwrap_or_default()
}
