//! What this process is doing now: its requests in flight and its refusals, and the version that `live.js` polls.

use std::sync::Arc;

use axum::extract::State;
use jiff::Timestamp;

use crate::server::App;
use crate::telemetry::{InFlightRequest, Refusals};
use crate::transcript::{EventId, Issuer, SessionId, extract_title};

const MAX_LISTED_REQUESTS: usize = 8;
/// Pages show ages in minutes, so the version also changes at this interval.
const AGE_RESOLUTION_SECONDS: i64 = 60;

/// The data of `activity.html`.
pub(super) struct ActivityView {
    /// The newest requests in flight.
    pub requests: Vec<InFlightRow>,
    /// The turns of all requests in flight.
    pub turn_ids: Vec<EventId>,
    pub refusals: Option<Refusals>,
}

pub(super) struct InFlightRow {
    /// `None` until the session is stored, which is when its first reply ends.
    pub stored_session: Option<SessionId>,
    pub title: String,
    pub model: String,
    pub timestamp: Timestamp,
    pub prompt_tokens: u64,
}

impl ActivityView {
    /// Describes the session `session_id` or, if that is `None`, the whole process.
    pub async fn load(app: &App, session_id: Option<SessionId>) -> Self {
        let mut in_flight = app.telemetry.activity.list_requests();
        in_flight.retain(|request| {
            request.turn.lineage.issuer != Issuer::Ping && (session_id.is_none() || request.session == session_id)
        });
        let mut requests = Vec::new();
        for InFlightRequest { session, turn } in in_flight.iter().take(MAX_LISTED_REQUESTS) {
            let listing = match session {
                Some(id) => app.store.get_listing(*id).await.ok().flatten(),
                None => None,
            };
            requests.push(InFlightRow {
                stored_session: listing.as_ref().map(|listing| listing.id),
                title: listing.map(|listing| listing.stats.title).or_else(|| extract_title(turn)).unwrap_or_default(),
                model: turn.target.model.clone(),
                timestamp: turn.timestamp,
                prompt_tokens: turn.report.direct.prompt_tokens,
            });
        }
        Self {
            requests,
            turn_ids: in_flight.iter().map(|request| request.turn.id).collect(),
            refusals: app.telemetry.activity.get_refusals().filter(|_| session_id.is_none()),
        }
    }
}

/// Returns a text that changes whenever any page may have changed.
pub(super) async fn serve_version(State(app): State<Arc<App>>) -> String {
    let minute = Timestamp::now().as_second() / AGE_RESOLUTION_SECONDS;
    let store_version = app.store.get_version().await.unwrap_or(-1);
    format!("{store_version} {} {minute}", app.telemetry.activity.get_version())
}
