//! The `ingest_request` and `plan_turn` phases: runs the pure core over a session in the store.

use std::sync::Arc;

use jiff::Timestamp;
use uuid::Uuid;

use super::RequestContext;
use crate::cache::{PrefixIndex, PrefixObservation};
use crate::dialect::read::ParsedRequest;
use crate::dialect::reply::DecodedResponse;
use crate::ingest::{self, AlignedRequest, ParentMatch, SessionQuery};
use crate::planner::{AttemptParams, PlannedTurn, plan_turn};
use crate::store::{Session, SharedPrefixIndex, Store, StoreError};
use crate::transcript::{Digest, Event, EventId, MessageId, Relation, SessionId, Transcript, Turn};

/// A request that is aligned with the transcript of its session.
pub(super) struct Conversation<'a> {
    /// `None` if the request is served without a session, and so is not recorded.
    session: Option<SessionHandle>,
    pub aligned: AlignedRequest<'a>,
    /// The events that are not in the session yet. `Pipeline::record_request` decides when they are appended.
    staged_events: Vec<Event>,
    /// `None` without a session, and if the store could not load it.
    prefix_index: Option<Arc<SharedPrefixIndex>>,
}

/// A session with the store that holds it.
#[derive(Clone)]
pub(super) struct SessionHandle {
    pub store: Arc<Store>,
    pub session: Arc<Session>,
}

impl<'a> Conversation<'a> {
    /// Aligns the request of `query` with its parent turn in `session`, and stages its new events.
    pub fn ingest_request(
        session: Option<SessionHandle>,
        parent: &ParentMatch,
        query: &SessionQuery,
        context: &'a RequestContext,
    ) -> Self {
        let config = context.get_change_detection_config();
        let mut aligned = read_transcript(session.as_ref(), |transcript| {
            AlignedRequest::new(transcript, parent, query, config, &mut Uuid::new_v4)
        });
        Self { session, prefix_index: None, staged_events: std::mem::take(&mut aligned.pending_events), aligned }
    }

    /// The fallback for when the store has failed, or ingestion has panicked.
    pub fn without_session(context: &'a RequestContext, request: &ParsedRequest) -> Self {
        Self::ingest_request(
            None,
            &ParentMatch::Root(Relation::Opening),
            &context.build_session_query(request),
            context,
        )
    }

    pub fn get_session(&self) -> Option<&SessionHandle> {
        self.session.as_ref()
    }

    pub fn get_session_id(&self) -> Option<SessionId> {
        self.session.as_ref().map(|handle| handle.session.id)
    }

    pub fn read_transcript<T>(&self, read: impl FnOnce(&Transcript) -> T) -> T {
        read_transcript(self.session.as_ref(), read)
    }

    /// Plans one attempt at `summary_request` if there is one, and otherwise at the client's request.
    pub fn plan_turn(
        &mut self,
        summary_request: Option<&mut AlignedRequest>,
        params: &AttemptParams,
    ) -> (Turn, PrefixObservation) {
        let PlannedTurn { events, mut turn, observation, miss } =
            read_transcript(self.session.as_ref(), |transcript| match summary_request {
                Some(summary_request) => plan_turn(transcript, summary_request, params, &mut Uuid::new_v4),
                None => plan_turn(transcript, &mut self.aligned, params, &mut Uuid::new_v4),
            });
        self.staged_events.extend(events);
        if let (Some(miss), Some(handle)) = (miss, &self.session) {
            let earlier = handle.store.find_cached_turn(miss.session_id, miss.turn_id);
            turn.report.cache_break = Some(miss.attribute_cause(&self.aligned, earlier.as_deref()));
        }
        (turn, observation)
    }

    /// Loads the tenant's prefix index for `scope`. After a failure, which the store counts, the request is planned
    /// with an empty index.
    pub async fn load_prefix_index(&mut self, scope: Digest) {
        if let Some(SessionHandle { store, session }) = &self.session {
            self.prefix_index = store.load_prefix_index(session.tenant, scope).await.ok();
        }
    }

    pub fn take_index_snapshot(&self) -> Arc<PrefixIndex> {
        self.prefix_index.as_ref().map(|index| index.take_snapshot()).unwrap_or_default()
    }

    /// Adds an accepted turn to the prefix index. The session's next commit makes that durable.
    pub fn record_observation(&self, observation: &PrefixObservation) {
        if let (Some(SessionHandle { store, session }), Some(index)) = (&self.session, &self.prefix_index) {
            store.record_observation(session, index, observation);
        }
    }

    pub fn stage_events(&mut self, events: impl IntoIterator<Item = Event>) {
        self.staged_events.extend(events);
    }

    /// The total size of the staged messages.
    pub fn count_staged_bytes(&self) -> usize {
        let get_size =
            |event: &Event| if let Event::Message(message) = event { message.wire_message.memory_bytes() } else { 0 };
        self.staged_events.iter().map(get_size).sum()
    }

    /// Appends the staged events to the session in memory. The session's next commit makes them durable.
    pub fn append_staged_events(&mut self) {
        if let Some(SessionHandle { store, session }) = &self.session {
            store.append(session, self.staged_events.drain(..));
        }
    }

    /// Appends the staged events and starts a commit, without waiting for it. The store counts a failure.
    pub fn commit_staged_events(&mut self) {
        self.append_staged_events();
        if let Some(SessionHandle { store, session }) = &self.session {
            drop(store.commit(session));
        }
    }
}

impl SessionHandle {
    /// Appends `answer` as the reply to the turn `turn_id`, and starts a commit.
    pub fn append_reply(
        &self,
        turn_id: EventId,
        answer: DecodedResponse,
        message_id: MessageId,
        received_at: Timestamp,
    ) -> impl Future<Output = Result<(), StoreError>> + Send + use<> {
        self.store.append(
            &self.session,
            ingest::build_reply_events(turn_id, answer, message_id, received_at, &mut Uuid::new_v4),
        );
        self.store.commit(&self.session)
    }
}

/// Without a session, `read` gets an empty transcript.
fn read_transcript<T>(session: Option<&SessionHandle>, read: impl FnOnce(&Transcript) -> T) -> T {
    match session {
        Some(handle) => handle.session.read(read),
        None => read(&Transcript::default()),
    }
}
