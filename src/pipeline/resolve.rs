//! The `resolve_session` phase: finds a request's session by an id that it names, or by its content.

use std::sync::Arc;

use jiff::Timestamp;
use uuid::Uuid;

use super::conversation::{Conversation, SessionHandle};
use super::response_ids::{ResponseLookup, find_response};
use super::store_flag::inherit_store_flag;
use super::{CONTINUE_HEADER, Pipeline, ProxyError, RequestContext};
use crate::config::Route;
use crate::dialect::read::ParsedRequest;
use crate::ingest::{ParentMatch, SearchStrategy, SessionMatch, resume};
use crate::session;
use crate::store::{Session, Store, StoreError};
use crate::telemetry::FallbackReason;
use crate::transcript::{Branch, LookupKey, Mode, Relation, SessionAction, SessionId, TenantId, Transcript};

pub(super) struct ResolvedSession<'a> {
    pub conversation: Conversation<'a>,
    /// The request brought only its new messages, and the rest came from the store.
    pub is_history_expanded: bool,
    /// Why `previous_response_id` was left for the upstream to resolve. The client gets this error if
    /// the upstream's dialect has no such field.
    pub deferred_error: Option<ProxyError>,
}

/// Whether `request` names a history instead of containing it.
pub(super) fn needs_stored_history(context: &RequestContext, request: &ParsedRequest) -> bool {
    context.continued_session_id.is_some() || resume::get_previous_response_id(request).is_some()
}

pub(super) async fn resolve_session<'a>(
    pipeline: &Pipeline,
    context: &'a RequestContext,
    route: &Route,
    request: &ParsedRequest,
) -> Result<ResolvedSession<'a>, ProxyError> {
    let (store, is_unverified_login) = (&pipeline.store, pipeline.is_unverified_login(context));
    let resolver = SessionResolver { store, context, request, now: pipeline.clock.now(), is_unverified_login };
    let is_shared_account = context.routes.is_shared_account(route);
    let is_background = request.get_field("background").is_some_and(|value| value.bytes() == "true");
    if is_shared_account && is_background && !request.is_streaming {
        // The path from which the client would fetch the result is closed on a shared account.
        return Err(ProxyError::SharedAccount(route.name.clone()));
    }
    if let Some(conversation) = resolver.resolve_continue_header().await? {
        return Ok(ResolvedSession { conversation, is_history_expanded: true, deferred_error: None });
    }

    let mut deferred_error = None;
    if let Some(response_id) = resume::get_previous_response_id(request) {
        let stores_responses =
            route.profile.resolve_rules(route.resolve_alias(&request.model), &Default::default()).wire.stores_responses;
        // An upstream that stores no responses may ignore the id, and answer without the history.
        let may_ignore_id = |error: &ProxyError| match error {
            _ if route.mode == Mode::Observe => false,
            ProxyError::StoreUnavailable(_) => stores_responses != Some(true),
            _ => stores_responses == Some(false),
        };
        match resolver.resolve_response_id(&response_id).await {
            Ok(Some(conversation)) => {
                let is_history_expanded = route.mode != Mode::Observe;
                return Ok(ResolvedSession { conversation, is_history_expanded, deferred_error });
            }
            Ok(None) => {
                let error = ProxyError::NotFound(
                    "the history of this previous_response_id is not stored completely; send all of it in `input`"
                        .into(),
                );
                if may_ignore_id(&error) {
                    return Err(error);
                }
            }
            // The id is ambiguous, at the upstream too.
            Err(error @ ProxyError::BadRequest(_)) if route.mode != Mode::Observe => return Err(error),
            // The upstream may have the history, but on a shared account it may be another user's.
            Err(error) if is_shared_account || may_ignore_id(&error) => return Err(error),
            Err(error) => deferred_error = Some(error),
        }
    }
    let conversation = resolver.resolve_by_content().await.unwrap_or_else(|error| {
        pipeline.telemetry.record_fallback(FallbackReason::Store, &error);
        Conversation::without_session(context, request)
    });
    Ok(ResolvedSession { conversation, is_history_expanded: false, deferred_error })
}

struct SessionResolver<'r, 'a> {
    store: &'r Arc<Store>,
    context: &'a RequestContext,
    request: &'r ParsedRequest,
    now: Timestamp,
    /// If set, no events are copied into a new session.
    is_unverified_login: bool,
}

impl<'a> SessionResolver<'_, 'a> {
    /// Finds the session whose transcript the request continues, or starts a new one.
    async fn resolve_by_content(&self) -> Result<Conversation<'a>, StoreError> {
        let Self { store, context, .. } = *self;
        let query = context.build_session_query(self.request);
        let ingest = |session, parent: &ParentMatch| {
            Conversation::ingest_request(Some(self.to_handle(session)), parent, &query, context)
        };
        for search in SearchStrategy::ALL {
            let keys = query.build_lookup_keys(search);
            if keys.is_empty() {
                continue;
            }
            let sessions = store.find_sessions(context.tenant, &keys).await?;
            let volatile = &context.routes.settings.volatile;
            match read_transcripts(&sessions, |transcripts| query.find_session(search, transcripts, volatile, self.now))
            {
                Some(SessionMatch::Existing(index, parent)) => return Ok(ingest(sessions[index].clone(), &parent)),
                Some(SessionMatch::Split(..)) if self.is_unverified_login => break,
                Some(SessionMatch::Split(copied_events, parent)) => {
                    let session = store.create_session(context.tenant);
                    store.append(&session, copied_events);
                    return Ok(ingest(session, &parent));
                }
                None => {}
            }
        }
        Ok(ingest(store.create_session(context.tenant), &ParentMatch::Root(Relation::Opening)))
    }

    /// Puts the request's messages after the session that [`CONTINUE_HEADER`] names. Returns `None` if
    /// the request has no such header, or contains that history itself.
    async fn resolve_continue_header(&self) -> Result<Option<Conversation<'a>>, ProxyError> {
        let Some(header) = &self.context.continued_session_id else { return Ok(None) };
        let session_id = header.to_str().ok().and_then(|id| id.trim().parse().ok());
        let session_id = session_id
            .ok_or_else(|| ProxyError::BadRequest(format!("{CONTINUE_HEADER} must be a whole session id")))?;
        self.require_continue_by_id(CONTINUE_HEADER)?;
        let (session, branch) = self.load_resumable_branch(session_id).await?;
        if resume::has_own_history(&branch, self.request) {
            return Ok(None);
        }
        if resume::lacks_credentials(&branch, self.request) {
            return Err(ProxyError::BadRequest("send `tools` again: one has a credential, which is not stored".into()));
        }
        if resume::has_redacted_item(&branch) {
            return Err(ProxyError::BadRequest(
                "send the whole history: one of its items has a tool credential, which is not stored".into(),
            ));
        }
        let branch = resume::rewind_resent_results(&branch, self.request).unwrap_or(branch);
        let (expanded, parent) =
            session.read(|transcript| resume::expand_continued_request(transcript, &branch, self.request));
        Ok(Some(self.ingest_expanded_request(session, &branch, &parent, expanded)))
    }

    /// Puts the request's items after the response `response_id`. Returns `None` if the response is
    /// the tenant's, but only the upstream has all of its history.
    async fn resolve_response_id(&self, response_id: &str) -> Result<Option<Conversation<'a>>, ProxyError> {
        self.require_continue_by_id("previous_response_id")?;
        let end_user = self.context.build_session_query(self.request).end_user_hash;
        match find_response(self.store, self.context.tenant, end_user, response_id).await? {
            ResponseLookup::Found(session, branch) => {
                let chained =
                    session.read(|transcript| resume::expand_chained_request(transcript, &branch, self.request));
                Ok(chained.map(|(expanded, parent)| self.ingest_expanded_request(session, &branch, &parent, expanded)))
            }
            ResponseLookup::Ambiguous => Err(ProxyError::BadRequest(
                "previous_response_id is ambiguous: the upstream issued this id for several responses; \
                 send the whole history in `input` instead"
                    .into(),
            )),
            ResponseLookup::Unknown => Err(ProxyError::NotFound(
                "no response with this previous_response_id is stored for this key and end user".into(),
            )),
        }
    }

    fn ingest_expanded_request(
        &self,
        session: Arc<Session>,
        branch: &Branch,
        parent: &ParentMatch,
        mut expanded: ParsedRequest,
    ) -> Conversation<'a> {
        session.read(|transcript| inherit_store_flag(transcript, branch, &mut expanded));
        let query = self.context.build_session_query(&expanded);
        Conversation::ingest_request(Some(self.to_handle(session)), parent, &query, self.context)
    }

    async fn load_resumable_branch(&self, session_id: SessionId) -> Result<(Arc<Session>, Branch), ProxyError> {
        // Another tenant's session gives the same error as a missing one.
        let not_found = || ProxyError::NotFound(format!("there is no session {session_id} to continue under this key"));
        let session = match self.store.get_session(session_id).await?.ok_or_else(not_found)? {
            session if session.tenant == self.context.tenant => session,
            session
                if session.tenant == TenantId::default()
                    && self.context.routes.is_loopback
                    && !self.is_unverified_login =>
            {
                self.fork_unowned_session(&session).await?
            }
            _ => return Err(not_found()),
        };
        let branch = session.read(Transcript::find_resumable_branch).ok_or_else(not_found)?;
        Ok((session, branch))
    }

    /// A session that was imported without a key has no tenant. Each tenant that continues it gets one
    /// fork, and the imported id resolves to that fork until the import is rewound.
    async fn fork_unowned_session(&self, source: &Session) -> Result<Arc<Session>, StoreError> {
        let rewound_at = find_last_command_time(source, |action| matches!(action, SessionAction::Rewind { .. }));
        let is_current = |fork: &Arc<Session>| {
            find_last_command_time(fork, |action| matches!(action, SessionAction::Fork { .. })) >= rewound_at
        };
        let forks = self.store.find_sessions(self.context.tenant, &[LookupKey::for_fork_source(source.id)]).await?;
        if let Some(fork) = forks.into_iter().rfind(is_current) {
            return Ok(fork);
        }
        let fork = self.store.create_session(self.context.tenant);
        let events =
            source.read(|transcript| session::fork_branch(transcript, source.id, None, self.now, &mut Uuid::new_v4));
        self.store.append(&fork, events);
        Ok(fork)
    }

    fn require_continue_by_id(&self, feature: &str) -> Result<(), ProxyError> {
        if self.context.may_continue_by_id {
            return Ok(());
        }
        Err(ProxyError::Forbidden(format!(
            "{feature} is off, since people who share a key could read each other's sessions; \
             give each a token, or start refrain with --continue-by-id"
        )))
    }

    fn to_handle(&self, session: Arc<Session>) -> SessionHandle {
        SessionHandle { store: self.store.clone(), session }
    }
}

fn find_last_command_time(session: &Session, predicate: fn(&SessionAction) -> bool) -> Option<Timestamp> {
    session.read(|transcript| {
        transcript.commands().iter().rfind(|command| predicate(&command.action)).map(|command| command.timestamp)
    })
}

/// Calls `read` with the transcripts of `sessions`, in the given order. The read locks are taken in the
/// order of the session ids, which rules out a deadlock.
fn read_transcripts<T>(sessions: &[Arc<Session>], read: impl Fn(&[&Transcript]) -> T) -> T {
    fn lock_remaining<T>(
        remaining: &[(usize, &Arc<Session>)],
        mut locked: Vec<(usize, &Transcript)>,
        read: &dyn Fn(&[&Transcript]) -> T,
    ) -> T {
        let Some(((index, session), remaining)) = remaining.split_first() else {
            locked.sort_by_key(|&(index, _)| index);
            return read(&locked.into_iter().map(|(_, transcript)| transcript).collect::<Vec<_>>());
        };
        session.read(|transcript| {
            lock_remaining(remaining, locked.into_iter().chain([(*index, transcript)]).collect(), read)
        })
    }
    let mut lock_order: Vec<_> = sessions.iter().enumerate().collect();
    lock_order.sort_by_key(|(_, session)| session.id);
    lock_remaining(&lock_order, Vec::new(), &read)
}
