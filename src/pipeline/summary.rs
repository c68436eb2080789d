//! Compaction: asks the session's own upstream for a summary, with the credentials of the waiting request.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use uuid::Uuid;

use super::attempts::AttemptLoop;
use super::observer::RequestObserver;
use super::{PipelineError, Transport, UpstreamReply, catch_panic};
use crate::planner::compaction::{self, CompactionParams, CompactionTrigger};
use crate::profile::Refusal;
use crate::transcript::{FinishStatus, Turn};

enum SummaryOutcome {
    Recorded,
    /// The model called a tool, and wrote no summary.
    ToolCalled,
    /// The summary request did not fit the model's context window.
    ContextOverflow,
    Failed,
}

impl<T: Transport> AttemptLoop<'_, T> {
    /// Summarises the older history of `turn`, and returns whether the history is now shorter. A failed
    /// summary changes nothing, and does not fail the client's request.
    ///
    /// The future is boxed because summary requests run the retry loop, which calls this function.
    pub(super) fn compact_history<'s>(
        &'s mut self,
        turn: &'s Turn,
        order: CompactionParams,
    ) -> BoxFuture<'s, Result<bool, PipelineError>> {
        async move {
            let conversation = &self.conversation;
            if conversation.get_session().is_none() {
                return Ok(false);
            }
            let cut_indexes = catch_panic(|| {
                conversation.read_transcript(|transcript| {
                    compaction::list_span_end_indexes(transcript, &conversation.aligned, turn, order)
                })
            })?;
            for cut_index in cut_indexes {
                let mut outcome = self.request_summary(turn, cut_index, order, false).await?;
                if matches!(outcome, SummaryOutcome::ToolCalled) {
                    outcome = self.request_summary(turn, cut_index, order, true).await?;
                }
                match outcome {
                    SummaryOutcome::Recorded => return Ok(true),
                    SummaryOutcome::ContextOverflow => {}
                    SummaryOutcome::ToolCalled | SummaryOutcome::Failed => break,
                }
            }
            Ok(false)
        }
        .boxed()
    }

    /// Requests a summary of the messages before `cut_index`.
    async fn request_summary(
        &mut self,
        turn: &Turn,
        cut_index: usize,
        order: CompactionParams,
        forbid_tools: bool,
    ) -> Result<SummaryOutcome, PipelineError> {
        let build_request = || {
            compaction::build_summary_request(
                &self.conversation.aligned,
                cut_index,
                order,
                forbid_tools,
                &mut Uuid::new_v4,
            )
        };
        let mut request = catch_panic(build_request)?;
        let Ok(attempt) = self.prepare_attempt(Some(&mut request))? else { return Ok(SummaryOutcome::Failed) };

        let mut observer = RequestObserver::new(self.pipeline.telemetry.clone(), self.context.dialect);
        observer.set_route(self.selection.route, &attempt.turn.target.model);
        let (attempt, response) = match self.send_with_retries(attempt, Some(&mut request), &mut observer).await {
            Ok((attempt, UpstreamReply::Accepted { response, .. })) => (attempt, response),
            Ok((_, UpstreamReply::Refused(error))) => {
                let is_overflow = matches!(error.classify(self.selection.route), Some(Refusal::Overflow { .. }));
                return Ok(if is_overflow { SummaryOutcome::ContextOverflow } else { SummaryOutcome::Failed });
            }
            Err(PipelineError::Proxy(error)) => {
                observer.set_status(error.get_status());
                return Ok(SummaryOutcome::Failed);
            }
            Err(PipelineError::Panic) => return Err(PipelineError::Panic),
        };

        let answer = self
            .transport
            .decode_response(&attempt.lease.peer, response, attempt.turn.target.dialect, &attempt.rules.usage)
            .await;
        let Some(answer) = answer else { return Ok(SummaryOutcome::Failed) };
        let Some((summary, finish_status)) = answer.choices.first() else { return Ok(SummaryOutcome::Failed) };
        // A truncated summary is used only if the alternative is an overflow error.
        let is_usable = *finish_status == FinishStatus::Finished
            || (*finish_status == FinishStatus::Limited && order.trigger == CompactionTrigger::Overflow);
        let (request, now) = (&self.conversation.aligned, self.pipeline.clock.now());
        let events = catch_panic(|| {
            compaction::build_compaction_events(request, turn, cut_index, order, summary, now, &mut Uuid::new_v4)
        })?;
        let outcome = match events.filter(|_| is_usable) {
            Some(events) => {
                self.conversation.stage_events(events);
                self.conversation.append_staged_events();
                SummaryOutcome::Recorded
            }
            None if summary.metadata.call_id_hashes.is_empty() => SummaryOutcome::Failed,
            None => SummaryOutcome::ToolCalled,
        };
        drop(self.build_recorder(&attempt, observer).record_response(answer));
        Ok(outcome)
    }
}
