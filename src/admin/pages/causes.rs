//! The page of one cause: the sessions and the requests that lost the most to it.

use std::cmp::Reverse;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use jiff::Timestamp;

use super::overview::{OverviewParams, Period};
use super::{ErrorPage, PageResult, PathResult, QueryResult, display, render_template};
use crate::accounting::Loss;
use crate::explain;
use crate::server::App;
use crate::session::iter_numbered_requests;
use crate::store::{SessionListQuery, SessionListing, Store, StoreErrorKind};
use crate::transcript::{Cause, SessionId, Transcript};

const MAX_SESSIONS: usize = 20;
const MAX_REQUESTS: usize = 10;

#[derive(Template)]
#[template(path = "cause.html")]
struct CausePage {
    cause: Cause,
    period: Period,
    sessions: Vec<SessionListing>,
    session_count: u64,
    requests: Vec<RequestLoss>,
}

struct RequestLoss {
    session: SessionId,
    title: String,
    number: usize,
    timestamp: Timestamp,
    loss: Loss,
}

pub(super) async fn render_page(
    State(app): State<Arc<App>>,
    cause: PathResult<Cause>,
    params: QueryResult<OverviewParams>,
) -> PageResult {
    let (cause, period) = (cause?.0, params?.period);
    let (query, since) = (SessionListQuery { limit: MAX_SESSIONS, ..SessionListQuery::default() }, period.get_start());
    let page = app.store.rank_sessions_by_loss(&query, Some(cause), since).await?;
    let requests = rank_requests(&app.store, &page.sessions, cause, since).await?;
    render_template(&CausePage { cause, period, sessions: page.sessions, session_count: page.total_count, requests })
}

impl CausePage {
    fn get_session_loss(&self, listing: &SessionListing) -> Loss {
        Loss::from_totals(&listing.stats.totals, Some(self.cause))
    }
}

/// Returns the requests since `since` that lost the most to `cause`. `sessions` is sorted by that loss, descending.
async fn rank_requests(
    store: &Store,
    sessions: &[SessionListing],
    cause: Cause,
    since: Timestamp,
) -> Result<Vec<RequestLoss>, ErrorPage> {
    let mut requests: Vec<RequestLoss> = Vec::new();
    for listing in sessions {
        // No request of this session or of a later one can have lost more than the session's total.
        let session_loss = Loss::from_totals(&listing.stats.totals, Some(cause));
        if requests.get(MAX_REQUESTS - 1).is_some_and(|last| last.loss >= session_loss) {
            break;
        }
        let session = match store.get_session(listing.id).await {
            Err(error) if error.kind == StoreErrorKind::Undecodable => None,
            result => result?,
        };
        let Some(session) = session else { continue };
        let (id, title) = (listing.id, listing.stats.title.clone());
        let list_losses = move |transcript: &Transcript| {
            let mut losses = Vec::new();
            for (number, turn) in iter_numbered_requests(transcript) {
                let (timestamp, loss) = (turn.timestamp, Loss::from_turn(transcript, turn, Some(cause)));
                if timestamp >= since && !loss.is_zero() {
                    losses.push(RequestLoss { session: id, title: title.clone(), number, timestamp, loss });
                }
            }
            losses
        };
        let losses = tokio::task::spawn_blocking(move || session.read(list_losses)).await;
        requests.extend(losses.map_err(ErrorPage::internal)?);
        requests.sort_by_key(|request| Reverse(request.loss));
        requests.truncate(MAX_REQUESTS);
    }
    Ok(requests)
}
