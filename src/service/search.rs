//! Word search in message text, in one session or in all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::operations::{ServiceResult, read_transcript};
use super::{ServiceError, SessionService};
use crate::session::{SearchMatch, SearchQuery, SearchScope, search_transcript};
use crate::store::{Session, SessionCursor, StoreErrorKind};
use crate::transcript::SessionId;

const DEFAULT_SESSION_LIMIT: usize = 20;
/// The maximum number of matches for each session, in a search of all sessions and in a search of one.
const MAX_MATCHES_ACROSS_SESSIONS: usize = 3;
const MAX_MATCHES_IN_ONE_SESSION: usize = 200;
/// A search that has a result loads no further session after this time.
const FIRST_RESULTS_TIMEOUT: Duration = Duration::from_millis(150);
/// A search without a result loads no further session after this time.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SearchParams {
    pub query: String,
    /// The session to search. By default, all are searched.
    pub session: Option<String>,
    /// The maximum number of sessions in the result.
    pub limit: Option<usize>,
    /// The `next` value of an earlier result, which continues that search.
    pub cursor: Option<String>,
}

#[derive(Default, Serialize)]
pub struct SearchResults {
    /// The matching sessions, most recently updated first.
    pub sessions: Vec<SessionMatches>,
    /// The number of sessions that were loaded because the index could not exclude them.
    #[serde(rename = "scanned")]
    pub scanned_count: usize,
    /// The cursor that continues the search. `None` if every session has been searched.
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

#[derive(Serialize)]
pub struct SessionMatches {
    pub id: SessionId,
    pub title: String,
    /// The number of matching messages, which can exceed the length of `matches`.
    #[serde(rename = "count")]
    pub match_count: usize,
    pub matches: Vec<SearchMatch>,
}

impl SessionService {
    /// Finds the sessions that contain every term of `params.query`. A search of all sessions is bounded in time, and
    /// skips sessions that cannot be decoded.
    pub async fn search_messages(&self, params: SearchParams) -> ServiceResult<SearchResults> {
        let query =
            SearchQuery::parse(&params.query).map_err(|error| ServiceError::InvalidParameter(error.to_string()));
        let (query, mut results) = (Arc::new(query?), SearchResults::default());
        if let Some(name) = &params.session {
            let (session, scope) = (self.load_session(name).await?, SearchScope::MessagesAndSystemPrompts);
            self.search_session(&session, &query, scope, &mut results).await?;
            return Ok(results);
        }
        let (start_time, limit) = (Instant::now(), params.limit.unwrap_or(DEFAULT_SESSION_LIMIT).max(1));
        let start_cursor =
            params.cursor.as_deref().map(str::parse).transpose().map_err(ServiceError::InvalidParameter)?;
        let (mut next_batch, mut last_scanned) = (Some(start_cursor.unwrap_or(SessionCursor::START)), None);
        while let Some(cursor) = next_batch {
            let candidates;
            (candidates, next_batch) = self.store.find_search_candidates(query.filter_keys(), cursor).await?;
            for candidate in candidates {
                let timeout = if results.sessions.is_empty() { SEARCH_TIMEOUT } else { FIRST_RESULTS_TIMEOUT };
                let is_finished = results.sessions.len() >= limit || start_time.elapsed() >= timeout;
                if let Some(cursor) = last_scanned.replace(candidate.cursor).filter(|_| is_finished) {
                    return Ok(SearchResults { next_cursor: Some(cursor.to_string()), ..results });
                }
                if let Some(session) = self.store.load_search_candidate(&candidate).await? {
                    self.search_session(&session, &query, SearchScope::Messages, &mut results).await?;
                }
            }
        }
        Ok(results)
    }

    /// Adds the matches in `session` to `results`.
    async fn search_session(
        &self,
        session: &Arc<Session>,
        query: &Arc<SearchQuery>,
        scope: SearchScope,
        results: &mut SearchResults,
    ) -> ServiceResult<()> {
        let query = query.clone();
        let mut matches =
            read_transcript(session, move |_, transcript| Ok(search_transcript(transcript, &query, scope))).await?;
        results.scanned_count += 1;
        if matches.is_empty() {
            return Ok(());
        }
        let title = match self.store.get_listing(session.id).await {
            Ok(Some(listing)) => listing.stats.title,
            // The session was deleted during the search.
            Ok(None) => return Ok(()),
            Err(error) if error.kind == StoreErrorKind::Undecodable => String::new(),
            Err(error) => return Err(error.into()),
        };
        let match_count = matches.len();
        matches.truncate(match scope {
            SearchScope::Messages => MAX_MATCHES_ACROSS_SESSIONS,
            SearchScope::MessagesAndSystemPrompts => MAX_MATCHES_IN_ONE_SESSION,
        });
        results.sessions.push(SessionMatches { id: session.id, title, match_count, matches });
        Ok(())
    }
}
