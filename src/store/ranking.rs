//! Ranks sessions by their loss. The loss is part of each session's JSON totals, so this reads every matching row.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::catalog::{build_like_pattern, read_listing};
use super::db::{run_blocking, sql};
use super::error::StoreResult;
use super::{SessionCursor, SessionListQuery, SessionListing, SessionPage, Store};
use crate::accounting::Loss;
use crate::transcript::Cause;

/// The number of rows that one statement reads.
const BATCH_SIZE: usize = 2000;

const SELECT_BATCH_SQL: &str = "SELECT id, tenant, bytes, summary, updated FROM sessions
    WHERE (updated, id) < (?1, ?2) AND updated >= ?3 AND search LIKE ?4 ESCAPE '!'
    ORDER BY updated DESC, id DESC LIMIT ?5";

impl Store {
    /// Returns one page of the sessions that match `query` and were updated at or after `since`, greatest loss first.
    /// With a `cause`, only its loss counts, and sessions without one are omitted. So are undecodable rows.
    pub async fn rank_sessions_by_loss(
        &self,
        query: &SessionListQuery,
        cause: Option<Cause>,
        since: Timestamp,
    ) -> StoreResult<SessionPage> {
        let (pattern, tenant) = (build_like_pattern(&query.search), query.tenant);
        let get_loss = move |listing: &SessionListing| Loss::from_totals(&listing.stats.totals, cause);
        let is_included = move |listing: &SessionListing| {
            tenant.is_none_or(|tenant| tenant == listing.tenant) && (cause.is_none() || !get_loss(listing).is_zero())
        };
        let max_count = query.offset.saturating_add(query.limit);
        let mut page = SessionPage { sessions: Vec::new(), unreadable_ids: Vec::new(), total_count: 0 };
        let mut next_cursor = Some(SessionCursor::START);
        while let Some(cursor) = next_cursor.take() {
            let select = sql!(SELECT_BATCH_SQL, cursor.updated_micros, cursor.id, since, pattern.clone(), BATCH_SIZE);
            let rows = self.query_indexed(vec![select]).await?;
            if let Some(row) = rows.get(BATCH_SIZE - 1) {
                next_cursor = Some(SessionCursor { updated_micros: row.get_int(4)?, id: row.get_session_id(0)? });
            }
            let merge_rows = move || {
                for listing in rows.iter().flat_map(read_listing).filter(is_included) {
                    page.total_count += 1;
                    page.sessions.push(listing);
                }
                // The sort is stable, so sessions with equal losses stay in order of their update time.
                page.sessions.sort_by_cached_key(|listing| Reverse(get_loss(listing)));
                page.sessions.truncate(max_count);
                Ok(page)
            };
            page = run_blocking(merge_rows).await?;
        }
        page.sessions.drain(..query.offset.min(page.sessions.len()));
        Ok(page)
    }
}
