//! Queries across sessions, answered from the index tables without loading transcripts.

use std::sync::atomic::Ordering::SeqCst;

use jiff::Timestamp;
use uuid::Uuid;

use super::db::{BULK_TIMEOUT, SqlRow, Statement, sql};
use super::error::{StoreErrorKind, StoreResult};
use super::format::{build_decode_error, from_json};
use super::{Store, index};
use crate::accounting::{SessionStats, UsageTotals};
use crate::transcript::{SessionId, TenantId};

/// The maximum number of ids that the error for an ambiguous prefix lists.
const MAX_AMBIGUOUS_IDS_SHOWN: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionListQuery {
    /// A case-insensitive substring of the title, model, route, profile or id. An empty string matches every
    /// session.
    pub search: String,
    pub tenant: Option<TenantId>,
    pub limit: usize,
    pub offset: usize,
}

impl Default for SessionListQuery {
    fn default() -> Self {
        Self { search: String::new(), tenant: None, limit: 50, offset: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SessionListing {
    pub id: SessionId,
    pub tenant: TenantId,
    /// The stored size of this session's log entries, excluding shared blobs.
    pub bytes: u64,
    pub stats: SessionStats,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SessionPage {
    pub sessions: Vec<SessionListing>,
    /// The sessions of this page that `sessions` omits because their rows cannot be decoded.
    pub unreadable_ids: Vec<SessionId>,
    /// The number of matching sessions on all pages.
    pub total_count: u64,
}

/// The usage totals of one hour, including the requests of sessions that were deleted since.
#[derive(Clone, Debug, PartialEq)]
pub struct HourlyTotals {
    pub start: Timestamp,
    pub totals: UsageTotals,
}

impl Store {
    /// Returns one page of the sessions that match `query`, most recently updated first.
    pub async fn list_sessions(&self, query: &SessionListQuery) -> StoreResult<SessionPage> {
        let pattern = build_like_pattern(&query.search);
        let (is_any_tenant, tenant) = (query.tenant.is_none(), query.tenant.unwrap_or_default());
        let select_page = sql!(
            "SELECT id, tenant, bytes, summary FROM sessions
            WHERE search LIKE ?1 ESCAPE '!' AND (CAST(?2 AS BIGINT) = 1 OR tenant = ?3)
            ORDER BY updated DESC, id DESC LIMIT ?4 OFFSET ?5",
            pattern.clone(),
            is_any_tenant,
            tenant,
            query.limit,
            query.offset,
        );
        let select_count = sql!(
            "SELECT COUNT(*) FROM sessions WHERE search LIKE ?1 ESCAPE '!' AND (CAST(?2 AS BIGINT) = 1 OR tenant = ?3)",
            pattern,
            is_any_tenant,
            tenant,
        );
        let mut rows = self.query_indexed(vec![select_page, select_count]).await?;
        let total_count = rows.pop().map_or(Ok(0), |row| row.get_count(0))?;
        let mut page = SessionPage { sessions: Vec::new(), unreadable_ids: Vec::new(), total_count };
        for row in &rows {
            match read_listing(row) {
                Ok(listing) => page.sessions.push(listing),
                Err(error) => {
                    tracing::error!(%error, "a session is omitted from the list");
                    page.unreadable_ids.push(row.get_session_id(0)?);
                }
            }
        }
        Ok(page)
    }

    pub async fn get_listing(&self, id: SessionId) -> StoreResult<Option<SessionListing>> {
        let rows =
            self.query_indexed(vec![sql!("SELECT id, tenant, bytes, summary FROM sessions WHERE id = ?1", id)]).await?;
        rows.first().map(read_listing).transpose()
    }

    /// Resolves `name`, which is a session id, a prefix of one, or `last`.
    pub async fn resolve_session_id(&self, name: &str) -> StoreResult<SessionId> {
        let name = name.trim();
        if name.eq_ignore_ascii_case("last") {
            let rows = self
                .query_indexed(vec![sql!("SELECT id FROM sessions ORDER BY updated DESC, id DESC LIMIT 1")])
                .await?;
            return rows
                .first()
                .ok_or_else(|| StoreErrorKind::NotFound.with_message("no session is stored yet"))?
                .get_session_id(0);
        }
        let hex_digits = name.replace('-', "");
        // Padding the prefix with the lowest and the highest hex digit gives the range of ids that start with it.
        let parse_bound =
            |padded: String| Uuid::try_parse(&padded).ok().filter(|_| !hex_digits.is_empty()).map(SessionId);
        let (Some(lower_bound), Some(upper_bound)) =
            (parse_bound(format!("{hex_digits:0<32}")), parse_bound(format!("{hex_digits:f<32}")))
        else {
            return Err(StoreErrorKind::NotFound
                .with_message(format!("{name:?} is not a session id, the start of one, or `last`")));
        };
        let select_matches = sql!(
            "SELECT id FROM sessions WHERE id BETWEEN ?1 AND ?2 ORDER BY id LIMIT ?3",
            lower_bound,
            upper_bound,
            MAX_AMBIGUOUS_IDS_SHOWN + 1
        );
        match &self.query_indexed(vec![select_matches]).await?[..] {
            [] => Err(StoreErrorKind::NotFound.with_message(format!("no session's id starts with {name}"))),
            [row] => row.get_session_id(0),
            rows => {
                let ids = rows.iter().take(MAX_AMBIGUOUS_IDS_SHOWN).map(|row| Ok(row.get_session_id(0)?.to_string()));
                let ids = ids.collect::<StoreResult<Vec<_>>>()?;
                let suffix = if rows.len() > MAX_AMBIGUOUS_IDS_SHOWN { " and more" } else { "" };
                Err(StoreErrorKind::Ambiguous
                    .with_message(format!("the prefix {name} matches several sessions: {}{suffix}", ids.join(", "))))
            }
        }
    }

    /// Returns the totals of each hour that had a request, in order, starting with the hour that contains `since`.
    pub async fn get_hourly_totals(&self, since: Timestamp) -> StoreResult<Vec<HourlyTotals>> {
        let first_hour = since.as_second().div_euclid(index::SECONDS_PER_HOUR);
        let rows = self
            .query_indexed(vec![sql!("SELECT hour, tally FROM hours WHERE hour >= ?1 ORDER BY hour", first_hour)])
            .await?;
        rows.iter().map(read_hourly_totals).collect()
    }

    /// Returns the last `count` sessions of `tenant` that were created before `time`, latest first. Those whose
    /// rows cannot be decoded are omitted.
    pub async fn list_sessions_before(
        &self,
        tenant: TenantId,
        time: Timestamp,
        count: usize,
    ) -> StoreResult<Vec<SessionListing>> {
        let select_sql = "SELECT id, tenant, bytes, summary FROM sessions WHERE tenant = ?1 AND created < ?2
            ORDER BY created DESC LIMIT ?3";
        Ok(self
            .query_indexed(vec![sql!(select_sql, tenant, time, count)])
            .await?
            .iter()
            .flat_map(read_listing)
            .collect())
    }

    /// Returns a number that changes whenever any process commits or deletes something.
    pub async fn get_version(&self) -> StoreResult<i64> {
        self.sync_and_query(Vec::new).await?;
        Ok(self.cache.applied_seq.load(SeqCst))
    }

    /// Indexes all commits so far, runs `statements`, and returns their concatenated rows.
    pub(super) async fn query_indexed(&self, statements: Vec<Statement>) -> StoreResult<Vec<SqlRow>> {
        if let Err(error) = self.writer.run(|database, _| index::index_if_needed(database)).await {
            tracing::warn!(%error, "can't index the log; the query result omits the latest requests");
        }
        let results = self.database.read(BULK_TIMEOUT, move |connection| connection.run_pipeline(&statements)).await?;
        Ok(results.into_iter().flatten().collect())
    }
}

/// Returns the `LIKE` pattern, with `!` as its escape character, for the rows whose `search` column contains `search`.
pub(super) fn build_like_pattern(search: &str) -> String {
    let escaped = index::normalize_search_text(search).replace('!', "!!").replace('%', "!%").replace('_', "!_");
    format!("%{escaped}%")
}

/// Reads the columns `id, tenant, bytes, summary`.
pub(super) fn read_listing(row: &SqlRow) -> StoreResult<SessionListing> {
    let id = row.get_session_id(0)?;
    let stats = from_json(&row.get_bytes(3)?)
        .map_err(|error| error.with_context(format_args!("the totals of session {id}")))?;
    Ok(SessionListing { id, tenant: row.get_tenant_id(1)?, bytes: row.get_count(2)?, stats })
}

fn read_hourly_totals(row: &SqlRow) -> StoreResult<HourlyTotals> {
    let start =
        Timestamp::from_second(row.get_int(0)?.saturating_mul(index::SECONDS_PER_HOUR)).map_err(build_decode_error)?;
    let totals = from_json(&row.get_bytes(1)?)
        .map_err(|error| error.with_context(format_args!("the totals of the hour {start}")))?;
    Ok(HourlyTotals { start, totals })
}
