//! Schedules and sends keep-warm pings. The caller supplies the timer: the server sleeps until
//! [`PingQueue::get_next_due_time`], and `replay` moves its clock there.

use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use uuid::Uuid;

use super::observer::RequestObserver;
use super::pauses::get_keep_warm_status;
use super::{AcceptedResponse, OutboundBody, Pipeline, RequestContext, Transport, UpstreamReply, catch_panic};
use crate::accounting::{PingOutcome, RequestCost};
use crate::config::ServerSettings;
use crate::planner::keep_warm::{self, KeepWarmStatus, PingSchedule};
use crate::profile::ModelRules;
use crate::projection::{Projection, project_request};
use crate::store::Session;
use crate::transcript::{Dialect, Event, EventId, Relation, SessionId, Turn, Usage};
use crate::upstream::Peer;

/// The next ping of one conversation. It refers to the session by id, so that the session can leave memory.
pub struct PendingPing<C> {
    /// What the transport needs to authenticate the ping. It is dropped once no ping is pending.
    pub credentials: C,
    pub client_dialect: Dialect,
    /// The settings of the request that is renewed.
    pub settings: Arc<ServerSettings>,
    session_id: SessionId,
    root_turn_id: EventId,
    turn_id: EventId,
    peer: Peer,
    rules: Arc<ModelRules>,
}

/// The pending pings of this process.
pub struct PingQueue<C> {
    schedule: Mutex<PingSchedule<PendingPing<C>>>,
}

/// A ping that was sent and recorded.
pub struct SentPing {
    pub session: Arc<Session>,
    pub turn: Arc<Turn>,
    /// The time of the conversation's next ping, to pass to [`PingQueue::insert_ping`].
    pub next_due_at: Option<Timestamp>,
}

impl<C> Default for PingQueue<C> {
    fn default() -> Self {
        Self { schedule: Mutex::default() }
    }
}

impl<C> PingQueue<C> {
    /// Replaces the pending ping of the conversation of `accepted`. Calls `copy_credentials` only if a ping is
    /// scheduled, and returns whether one is.
    pub fn schedule_ping<R>(
        &self,
        pipeline: &Pipeline,
        context: &RequestContext,
        accepted: &AcceptedResponse<R>,
        copy_credentials: impl FnOnce() -> C,
    ) -> bool {
        let AcceptedResponse { turn, rules, peer, recorder, .. } = accepted;
        let is_step = context.routes.settings.keep_warm.is_some() && turn.lineage.relation != Relation::Aside;
        let Some(session) = recorder.get_session().filter(|_| is_step) else { return false };
        self.schedule.lock().cancel_ping((session.id, turn.lineage.root_turn_id));
        if get_keep_warm_status(context, &peer.route) != KeepWarmStatus::On {
            return false;
        }
        let Some(due_at) = find_next_ping_time(pipeline, session, turn, rules) else { return false };
        let pending = PendingPing {
            credentials: copy_credentials(),
            client_dialect: context.dialect,
            settings: context.routes.settings.clone(),
            session_id: session.id,
            root_turn_id: turn.lineage.root_turn_id,
            turn_id: turn.id,
            peer: peer.clone(),
            rules: rules.clone(),
        };
        self.insert_ping(due_at, pending);
        true
    }

    /// Adds `pending`, unless a later request of its conversation has already scheduled a ping.
    pub fn insert_ping(&self, due_at: Timestamp, pending: PendingPing<C>) {
        self.schedule.lock().insert_ping((pending.session_id, pending.root_turn_id), due_at, pending);
    }

    pub fn get_next_due_time(&self) -> Option<Timestamp> {
        self.schedule.lock().get_next_due_time()
    }

    pub fn pop_due_ping(&self, now: Timestamp) -> Option<PendingPing<C>> {
        self.schedule.lock().pop_due_ping(now)
    }

    /// Drops all pending pings, with their credentials.
    pub fn cancel_pings(&self) {
        *self.schedule.lock() = PingSchedule::default();
    }
}

impl<C> PendingPing<C> {
    /// Sends and records the ping. Returns `None` if it is no longer needed or would exceed the budget.
    pub async fn send_ping<T: Transport>(&self, pipeline: &Pipeline, transport: &T) -> Option<SentPing> {
        let Self { peer: Peer { route, .. }, rules, .. } = self;
        let store = &pipeline.store;
        // This lookup applies other processes' changes: a later request, a rewind or a deletion.
        let session = store.get_session(self.session_id).await.ok()??;
        let turn = session.read(|transcript| transcript.get_turn(self.turn_id).cloned())?;
        pipeline.load_pause_statistics(session.tenant, rules).await;
        find_next_ping_time(pipeline, &session, &turn, rules)?;

        let ping = Arc::new(keep_warm::build_ping_turn(&turn, pipeline.clock.now(), &mut Uuid::new_v4));
        let failure_key = (session.tenant, turn.target.get_cache_id());
        let record_outcome = |outcome| pipeline.ping_failures.record_outcome(failure_key, outcome, ping.timestamp);
        let Ok(Ok(projection)) = catch_panic(|| project_request(&ping, &route.profile, &ping.options)) else {
            record_outcome(PingOutcome::Failed);
            return None;
        };
        let reserved_dollars = RequestCost::new(&ping, &Usage::default()).get_budget_dollars();
        let budget_dollars = self.settings.keep_warm?.daily_budget_dollars;
        if !store.add_ping_spending(ping.timestamp, reserved_dollars, budget_dollars).await.ok()? {
            pipeline.telemetry.record_ping_over_budget(&route.name, ping.timestamp);
            record_outcome(PingOutcome::Failed);
            return None;
        }

        let usage = exchange_ping(pipeline, self, &ping, &projection, transport).await;
        let reply =
            usage.map(|usage| keep_warm::build_ping_reply(&ping, usage, pipeline.clock.now(), &mut Uuid::new_v4));
        store.append(&session, [Event::Turn(ping.clone())].into_iter().chain(reply.map(Arc::new).map(Event::Reply)));
        let is_recorded = store.commit(&session).await.is_ok();
        let spent_dollars = usage.map_or(0.0, |usage| RequestCost::new(&ping, &usage).get_budget_dollars());
        let is_settled = spent_dollars == reserved_dollars
            || store.add_ping_spending(ping.timestamp, spent_dollars - reserved_dollars, f64::INFINITY).await.is_ok();
        record_outcome(PingOutcome::from_usage(usage.as_ref()));
        let next_due_at = find_next_ping_time(pipeline, &session, &turn, rules).filter(|_| is_recorded && is_settled);
        Some(SentPing { session, turn: ping, next_due_at })
    }
}

fn find_next_ping_time(pipeline: &Pipeline, session: &Session, turn: &Turn, rules: &ModelRules) -> Option<Timestamp> {
    let now = pipeline.clock.now();
    if pipeline.ping_failures.is_suspended((session.tenant, turn.target.get_cache_id()), now) {
        return None;
    }
    let statistics = pipeline.store.get_pause_statistics(session.tenant, keep_warm::get_pause_scope(rules)?);
    let find_time =
        || session.read(|transcript| keep_warm::find_next_ping_time(transcript, turn, rules, &statistics, now));
    catch_panic(find_time).ok()?
}

/// Sends `ping` once, and reports it to the log and the metrics. Returns its usage if the response has a
/// success status and can be decoded.
async fn exchange_ping<C, T: Transport>(
    pipeline: &Pipeline,
    pending: &PendingPing<C>,
    ping: &Arc<Turn>,
    projection: &Projection,
    transport: &T,
) -> Option<Usage> {
    let mut observer = RequestObserver::new(pipeline.telemetry.clone(), pending.client_dialect);
    observer.set_route(&pending.peer.route, &ping.target.model);
    observer.record_attempt(Some(pending.session_id), ping);
    let result = transport.send_request(&pending.peer, OutboundBody::Projected { turn: ping, projection }).await;
    observer.set_status(result.as_ref().map_or_else(|error| error.get_status(), UpstreamReply::get_status));
    let Ok(UpstreamReply::Accepted { response, .. }) = result else { return None };
    let decoding = transport.decode_response(&pending.peer, response, ping.target.dialect, &pending.rules.usage);
    let Some(decoded) = decoding.await else {
        observer.set_status(StatusCode::BAD_GATEWAY);
        return None;
    };
    observer.record_reply(&decoded, None);
    Some(decoded.usage)
}
