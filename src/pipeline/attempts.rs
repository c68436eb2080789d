//! The retry loop: plans, projects and sends attempts until the upstream accepts one or no retry is
//! left. No byte reaches the client before the last attempt.

use std::sync::Arc;

use http::StatusCode;
use uuid::Uuid;

use super::conversation::Conversation;
use super::failover::EndpointError;
use super::observer::RequestObserver;
use super::recording::{RequestStatus, ResponseRecorder};
use super::routing::{Router, Selection};
use super::transport::{AcceptedResponse, ErrorResponse, OutboundBody, PipelineResponse, Transport, UpstreamReply};
use super::{Pipeline, PipelineError, ProxyError, RequestContext, catch_panic};
use crate::cache::PrefixObservation;
use crate::config::Route;
use crate::dialect::UnsupportedFeatureError;
use crate::ingest::AlignedRequest;
use crate::planner::retry::{FailedAttempt, RetryAction, RetryState, decide_retry};
use crate::planner::{AttemptParams, compaction};
use crate::profile::ModelRules;
use crate::projection::{Projection, project_request};
use crate::telemetry::RetryReason;
use crate::transcript::{Event, EventId, Mode, Turn, TurnFailure};
use crate::upstream::{EndpointLease, EndpointSelector};

pub(super) struct AttemptLoop<'a, T> {
    pub(super) pipeline: &'a Pipeline,
    pub(super) context: &'a RequestContext,
    pub(super) transport: &'a T,
    pub(super) conversation: Conversation<'a>,
    pub(super) router: Router<'a>,
    /// Where the next attempt goes.
    pub(super) selection: Selection<'a>,
    retry_state: RetryState,
}

/// One attempt that is ready to send.
pub(super) struct PreparedAttempt {
    pub turn: Arc<Turn>,
    pub rules: Arc<ModelRules>,
    pub lease: Arc<EndpointLease>,
    /// `None` in `observe` mode, which sends the client's own bytes.
    projection: Option<Projection>,
    observation: PrefixObservation,
}

impl<'a, T: Transport> AttemptLoop<'a, T> {
    pub async fn new(
        pipeline: &'a Pipeline,
        context: &'a RequestContext,
        transport: &'a T,
        mut router: Router<'a>,
        conversation: Conversation<'a>,
    ) -> Self {
        let selection = router.select_endpoint(&conversation).await.expect(EndpointSelector::HAS_FIRST_ENDPOINT);
        let retry_state = RetryState::default();
        let mut attempts = Self { pipeline, context, transport, conversation, router, selection, retry_state };
        attempts.load_account_state().await;
        attempts
    }

    /// Loads the prefix index, the pause statistics and the remembered constraints of the selected account and model.
    pub(super) async fn load_account_state(&mut self) {
        let (destination, key) = (&self.selection.destination, self.selection.destination.get_constraint_key());
        self.conversation.load_prefix_index(key).await;
        self.pipeline.load_pause_statistics(self.context.tenant, &destination.get_profile_rules()).await;
        let remembered = self.pipeline.store.get_constraints(self.context.tenant, key);
        let active_constraints = remembered.iter_active(self.pipeline.clock.now());
        self.retry_state = RetryState::new(destination, &self.conversation.aligned.request, active_constraints);
    }

    pub async fn run(mut self, observer: &mut RequestObserver) -> Result<PipelineResponse<T::Response>, PipelineError> {
        let mut attempt = self.prepare_supported_attempt(None).await??;
        let budget = self.selection.route.compaction.at;
        let due_compaction = self
            .conversation
            .read_transcript(|transcript| compaction::find_due_compaction(transcript, &attempt.turn, budget));
        if let Some(order) = due_compaction.filter(|_| attempt.projection.is_some())
            && (self.compact_history(&attempt.turn, order).await?
                || attempt.lease.position != self.selection.lease.position)
        {
            attempt = self.prepare_supported_attempt(None).await??;
        }

        let (attempt, reply) = match self.send_with_retries(attempt, None, observer).await {
            Err(PipelineError::Proxy(error)) => {
                self.record_request(RequestStatus::Failed(None)).await;
                return Err(error.into());
            }
            result => result?,
        };
        match reply {
            UpstreamReply::Accepted { response, .. } => {
                self.pipeline.record_pause(self.context.tenant, &self.conversation, &attempt.turn, &attempt.rules);
                let recorder = self.build_recorder(&attempt, observer.take());
                let PreparedAttempt { turn, rules, lease, projection, .. } = attempt;
                let peer = lease.peer.clone();
                let omissions = projection.map(|projection| projection.omissions).unwrap_or_default();
                Ok(PipelineResponse::Accepted(
                    AcceptedResponse { response, turn, peer, rules, omissions, recorder }.into(),
                ))
            }
            UpstreamReply::Refused(error) => {
                self.record_request(RequestStatus::Failed(Some(error.head.status))).await;
                Ok(PipelineResponse::Refused(error))
            }
        }
    }

    /// Sends `attempt` and its retries, and returns the last attempt with the upstream's reply. The
    /// attempts are at `summary_request` if there is one, and otherwise at the client's request.
    pub(super) async fn send_with_retries(
        &mut self,
        mut attempt: PreparedAttempt,
        mut summary_request: Option<&mut AlignedRequest<'_>>,
        observer: &mut RequestObserver,
    ) -> Result<(PreparedAttempt, UpstreamReply<T::Response>), PipelineError> {
        let (mut first_error, mut endpoint_error) = (None, None);
        loop {
            let result = self.send_request(&attempt, observer).await;
            let may_fail_over = self.router.record_result(&attempt.lease, &result);
            let error = match result {
                Ok(UpstreamReply::Refused(error)) => Ok(error),
                Err(error) => Err(error),
                Ok(accepted @ UpstreamReply::Accepted { .. }) => {
                    observer.set_status(accepted.get_status());
                    self.remember_constraints();
                    self.record_request(RequestStatus::Accepted).await;
                    self.conversation.record_observation(&attempt.observation);
                    return Ok((attempt, accepted));
                }
            };
            let error = if may_fail_over {
                error
            } else {
                let error = error?;
                if let Some(retry) = self.prepare_retry(&attempt, &error, summary_request.as_deref_mut()).await? {
                    first_error.get_or_insert(error);
                    attempt = retry;
                    continue;
                }
                // A missing endpoint that only a retry asked for says nothing about the client's request.
                let is_missing_endpoint =
                    matches!(error.head.status, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED);
                let error = first_error.take().filter(|_| is_missing_endpoint).unwrap_or(error);
                // A fallback's refusal is about its key, model or limits, which the client did not select.
                let (status, is_fallback) = (error.head.status, attempt.lease.position.route_index > 0);
                if !is_fallback || status.is_server_error() || summary_request.is_some() {
                    observer.set_status(status);
                    return Ok((attempt, UpstreamReply::Refused(error)));
                }
                self.router.skip_fallback(&attempt.lease, &format!("it returned status {}", status.as_u16()));
                Ok(error)
            };
            let error = EndpointError::new(&attempt.lease, error).or_earlier(endpoint_error.take());
            let Some(retry) = self.prepare_failover(summary_request.as_deref_mut()).await? else {
                let error = error.result?;
                observer.set_status(error.head.status);
                return Ok((attempt, UpstreamReply::Refused(error)));
            };
            (attempt, first_error, endpoint_error) = (retry, None, Some(error));
        }
    }

    /// The `plan_turn` and `project_turn` phases, for `summary_request` or else the client's request.
    pub(super) fn prepare_attempt(
        &mut self,
        summary_request: Option<&mut AlignedRequest>,
    ) -> Result<Result<PreparedAttempt, UnsupportedFeatureError>, PipelineError> {
        let now = self.pipeline.clock.now();
        let mut params =
            AttemptParams::new(&self.selection.destination, &self.conversation.aligned.request, &self.retry_state, now);
        params.keep_warm = self.pipeline.get_keep_warm_params(self.context, self.selection.route, &params);
        params.index = self.conversation.take_index_snapshot();
        catch_panic(|| {
            #[cfg(debug_assertions)]
            inject_test_panic(&self.conversation, &params);
            let (mut turn, observation) = self.conversation.plan_turn(summary_request, &params);
            turn.report.user.clone_from(&self.context.user);
            let projection = project_turn(&mut turn, self.selection.route)?;
            Ok(PreparedAttempt {
                turn: Arc::new(turn),
                rules: params.rules,
                lease: self.selection.lease.clone(),
                projection,
                observation,
            })
        })
    }

    async fn send_request(
        &mut self,
        attempt: &PreparedAttempt,
        observer: &mut RequestObserver,
    ) -> Result<UpstreamReply<T::Response>, ProxyError> {
        let turn = &attempt.turn;
        self.conversation.stage_events([Event::Turn(turn.clone())]);
        observer.set_endpoint(&attempt.lease, self.selection.model);
        observer.record_attempt(self.conversation.get_session_id(), turn);
        let body = match &attempt.projection {
            Some(projection) => OutboundBody::Projected { turn, projection },
            None => OutboundBody::Original,
        };
        let sending = self.transport.send_request(&attempt.lease.peer, body);
        let (reply, ()) = tokio::join!(biased; sending, self.record_request(RequestStatus::InFlight));
        let status_and_message = match &reply {
            Ok(UpstreamReply::Accepted { .. }) => None,
            Ok(UpstreamReply::Refused(error)) => Some((error.head.status, self.transport.read_error_message(error))),
            Err(error) => Some((error.get_status(), error.to_string())),
        };
        if let Some((status, message)) = status_and_message {
            let failure =
                TurnFailure::new(EventId(Uuid::new_v4()), turn.id, status.as_u16(), &message, &turn.target.model);
            self.conversation.stage_events([Event::Failure(Arc::new(failure))]);
        }
        reply.inspect(|_| observer.record_first_byte())
    }

    /// Applies the actions from [`decide_retry`] in order, and returns the first attempt whose body
    /// differs from that of `failed`.
    async fn prepare_retry(
        &mut self,
        failed: &PreparedAttempt,
        error: &ErrorResponse,
        mut summary_request: Option<&mut AlignedRequest<'_>>,
    ) -> Result<Option<PreparedAttempt>, PipelineError> {
        let failure = FailedAttempt {
            turn: &failed.turn,
            status: error.head.status.as_u16(),
            refusal: error.classify(&failed.lease.peer.route),
        };
        for action in decide_retry(&self.selection.destination, &self.retry_state, &failure) {
            let reason = match &action {
                RetryAction::ApplyConstraint { .. } => RetryReason::LearnedConstraint,
                RetryAction::SkipOptionalRepairs => RetryReason::RepairsRefused,
                RetryAction::Compact(order) if self.compact_history(&failed.turn, *order).await? => {
                    RetryReason::ContextOverflow
                }
                RetryAction::Compact(_) => continue,
            };
            if let Some(selection) = self.router.reselect_endpoint(&self.selection, &self.conversation).await {
                self.selection = selection;
            }
            let next_state = self.retry_state.apply_action(action);
            let previous_state = std::mem::replace(&mut self.retry_state, next_state);
            match self.prepare_attempt(summary_request.as_deref_mut())? {
                Ok(retry) if retry.copy_body() != failed.copy_body() => {
                    self.pipeline.telemetry.record_retry(&self.selection.route.name, reason);
                    return Ok(Some(retry));
                }
                Ok(_) | Err(UnsupportedFeatureError(_)) => self.retry_state = previous_state,
            }
        }
        Ok(None)
    }

    pub(super) fn build_recorder(&self, attempt: &PreparedAttempt, observer: RequestObserver) -> ResponseRecorder {
        ResponseRecorder::new(self.pipeline, &self.conversation, attempt.turn.id, attempt.rules.clone(), observer)
    }

    async fn record_request(&mut self, status: RequestStatus) {
        self.pipeline.record_request(self.context, &mut self.conversation, status).await;
    }

    /// Stores the lasting constraints that led to an accepted attempt.
    fn remember_constraints(&mut self) {
        let learned = self.retry_state.take_lasting_constraints();
        if learned.is_empty() {
            return;
        }
        let (store, tenant, key) =
            (&self.pipeline.store, self.context.tenant, self.selection.destination.get_constraint_key());
        let mut remembered = store.get_constraints(tenant, key);
        for constraint in learned {
            remembered.insert(constraint, self.pipeline.clock.now());
        }
        store.set_constraints(tenant, key, remembered);
    }
}

impl PreparedAttempt {
    fn copy_body(&self) -> Option<Vec<u8>> {
        self.projection.as_ref().map(Projection::to_vec)
    }
}

/// Projects `turn`, and adds the projection's repairs to its report. Returns `None` in `observe` mode.
fn project_turn(turn: &mut Turn, route: &Route) -> Result<Option<Projection>, UnsupportedFeatureError> {
    if turn.target.mode == Mode::Observe {
        return Ok(None);
    }
    let projection = project_request(turn, &route.profile, &turn.options)?;
    for repair in &projection.repairs {
        if !turn.report.repairs.contains(repair) {
            turn.report.repairs.push(*repair);
        }
    }
    Ok(Some(projection))
}

/// Panics for the model named by `REFRAIN_TEST_PANIC_MODEL`, so that tests can exercise the fallbacks.
#[cfg(debug_assertions)]
fn inject_test_panic(conversation: &Conversation, params: &AttemptParams) {
    if std::env::var("REFRAIN_TEST_PANIC_MODEL").is_ok_and(|model| model == params.target.model) {
        let newest_message = conversation.aligned.request.messages.last().map(|message| message.wire_message.to_json());
        conversation
            .read_transcript(|transcript| assert!(transcript.turns().is_empty(), "a fault at {newest_message:?}"));
    }
}
