//! When a request is recorded, and the `record_response` phase.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::StatusCode;
use tracing::{Instrument, Span};
use uuid::Uuid;

use super::conversation::{Conversation, SessionHandle};
use super::observer::RequestObserver;
use super::{Clock, Pipeline, RequestContext, catch_panic};
use crate::dialect::reply::DecodedResponse;
use crate::profile::ModelRules;
use crate::store::Session;
use crate::telemetry::{FallbackReason, Telemetry};
use crate::transcript::{EventId, MessageId, SessionId};

/// New messages larger than this are committed while the upstream works, and not with the reply.
const EARLY_COMMIT_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub(super) enum RequestStatus {
    InFlight,
    Accepted,
    /// The request got no reply. The status is the upstream's, if it sent one.
    Failed(Option<StatusCode>),
}

impl Pipeline {
    /// Appends the staged events of `conversation` to its session, if a request in `status` is to be
    /// recorded. Without a reply, only an authenticated tenant's request is, so that unauthenticated
    /// clients cannot fill the store. Nothing else records a request.
    pub(super) async fn record_request(
        &self,
        context: &RequestContext,
        conversation: &mut Conversation<'_>,
        status: RequestStatus,
    ) {
        let (credential_id, is_authenticated) = (context.get_credential_id(), self.is_authenticated(context));
        match status {
            RequestStatus::Accepted => {
                if !is_authenticated {
                    self.authenticated_tenants.insert(credential_id, ());
                }
                // The commit follows with the reply.
                conversation.append_staged_events();
            }
            RequestStatus::Failed(Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => {
                self.authenticated_tenants.invalidate(&credential_id);
            }
            RequestStatus::Failed(_) if is_authenticated => conversation.commit_staged_events(),
            RequestStatus::InFlight if is_authenticated && conversation.count_staged_bytes() > EARLY_COMMIT_BYTES => {
                // Yields so that the request is written to the upstream first.
                tokio::task::yield_now().await;
                conversation.commit_staged_events();
            }
            RequestStatus::Failed(_) | RequestStatus::InFlight => {}
        }
    }
}

/// Records the reply to an accepted attempt.
pub struct ResponseRecorder {
    /// `None` if the request has no session, because the store or the ingestion failed.
    session: Option<SessionHandle>,
    turn_id: EventId,
    message_id: MessageId,
    rules: Arc<ModelRules>,
    observer: RequestObserver,
    telemetry: Arc<Telemetry>,
    clock: Arc<dyn Clock>,
    span: Span,
}

impl ResponseRecorder {
    pub(super) fn new(
        pipeline: &Pipeline,
        conversation: &Conversation,
        turn_id: EventId,
        rules: Arc<ModelRules>,
        observer: RequestObserver,
    ) -> Self {
        Self {
            session: conversation.get_session().cloned(),
            turn_id,
            message_id: MessageId(Uuid::new_v4()),
            rules,
            observer,
            telemetry: pipeline.telemetry.clone(),
            clock: pipeline.clock.clone(),
            span: Span::current(),
        }
    }

    pub(super) fn get_session(&self) -> Option<&Session> {
        self.session.as_ref().map(|handle| &*handle.session)
    }

    /// The ids of the session and of the reply's message, if the reply will be stored.
    pub fn get_ids(&self) -> Option<(SessionId, MessageId)> {
        self.session.as_ref().map(|handle| (handle.session.id, self.message_id))
    }

    /// Appends `response` to the session and starts the commit. The future completes once the reply is
    /// durable or the commit has failed; the commit continues if the future is dropped.
    pub fn record_response(self, response: DecodedResponse) -> BoxFuture<'static, ()> {
        let Self { session, turn_id, message_id, rules, mut observer, telemetry, clock, span } = self;
        observer.record_reply(&response, rules.usage.hint.as_ref());
        let append_reply = |handle: SessionHandle| handle.append_reply(turn_id, response, message_id, clock.now());
        let commit = session.and_then(|handle| catch_panic(|| append_reply(handle)).ok());
        // Dropping the observer reports the request, which overlaps with the store's write.
        drop(observer);
        let wait_for_commit = async move {
            if let Some(commit) = commit
                && let Err(error) = commit.await
            {
                telemetry.record_fallback(FallbackReason::Store, &error);
            }
        };
        wait_for_commit.instrument(span).boxed()
    }
}
