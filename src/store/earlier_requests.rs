//! Loads requests from earlier sessions, with which `explain` compares a session's first request.

use super::error::StoreResult;
use super::{Session, Store};
use crate::explain::EarlierRequest;

/// Bounds on the number of sessions that are loaded, and of requests that are taken from each.
const MAX_SESSIONS: usize = 4;
const MAX_REQUESTS_PER_SESSION: usize = 16;

impl Store {
    /// Returns representative answered requests from the tenant's last sessions before `session`, oldest first.
    /// Skips sessions that cannot be loaded.
    pub async fn collect_earlier_requests(&self, session: &Session) -> StoreResult<Vec<EarlierRequest>> {
        let Some(start_time) = session.read(|transcript| transcript.turns().first().map(|turn| turn.timestamp)) else {
            return Ok(Vec::new());
        };
        let mut requests: Vec<EarlierRequest> = Vec::new();
        for listing in self.list_sessions_before(session.tenant, start_time, MAX_SESSIONS).await? {
            let Ok(Some(earlier_session)) = self.get_session(listing.id).await else { continue };
            let max_request_count = requests.len() + MAX_REQUESTS_PER_SESSION;
            earlier_session.read(|transcript| {
                let answered_turns = transcript.turns().iter().rev().filter(|turn| transcript.has_complete_reply(turn));
                for turn in answered_turns.filter(|turn| turn.timestamp <= start_time) {
                    if requests.len() < max_request_count
                        && requests.iter().all(|request| !request.is_superseded_by(turn))
                    {
                        requests.push(EarlierRequest { session: Some(earlier_session.id), turn: turn.clone() });
                    }
                }
            });
        }
        requests.sort_by_key(|request| request.turn.timestamp);
        Ok(requests)
    }
}
