//! Plays recorded requests through the pipeline offline, with a store in memory and no upstream.

mod missing_replies;
mod pings;
mod trace;
mod transport;

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use self::pings::send_pings_before;
pub use self::trace::{Trace, parse_trace, read_trace};
use self::transport::TraceTransport;
use crate::config::ServerSettings;
use crate::explain::{DiffLimits, Explainer, Explanation};
use crate::pipeline::{ManualClock, PingQueue, Pipeline, PipelineResponse, RequestContext};
use crate::store::Store;

pub struct ReplayResult {
    pub explanation: Explanation,
    /// The requests that refrain itself would refuse. They cost nothing, and are not in `explanation`.
    pub refusals: Vec<RefusedRequest>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RefusedRequest {
    /// The request's line in the trace, counted from 1.
    pub line: usize,
    pub status: u16,
    pub message: String,
}

/// Plays `trace` as the proxy would serve it under `settings`. `on_request` is called after each request.
pub async fn replay_trace(
    trace: &Trace,
    settings: ServerSettings,
    with_diffs: bool,
    on_request: impl Fn(),
) -> anyhow::Result<ReplayResult> {
    let (settings, clock) = (Arc::new(settings), Arc::new(ManualClock::default()));
    let store = Store::open(&settings.store).await?;
    let pipeline = Pipeline::new(store.clone(), Arc::default(), clock.clone());
    let mut explainer = Explainer::default();
    let (mut refusals, mut request_number) = (Vec::new(), 0);
    let pings = PingQueue::default();
    for record in &trace.records {
        send_pings_before(record.sent_at, &pings, &pipeline, &clock, &mut explainer).await;
        clock.set_time(record.sent_at);
        let context = RequestContext {
            client_session_id: record.client_session_id.clone(),
            ..RequestContext::local(settings.clone(), record.request.dialect, record.tenant)
        };
        let transport = TraceTransport::new(record);
        match pipeline.handle_parsed_request(&context, &record.request, &transport).await {
            Ok(PipelineResponse::Accepted(accepted)) => {
                pings.schedule_ping(&pipeline, &context, &accepted, || ());
                let session_id = accepted.recorder.get_ids().map(|(session_id, _)| session_id);
                accepted.recorder.record_response(accepted.response).await;
                let session = match session_id {
                    Some(session_id) => store.get_session(session_id).await?,
                    None => None,
                };
                let session =
                    session.ok_or_else(|| anyhow::anyhow!("line {}: the request was not stored", record.line))?;
                for turn in transport.summary_turns.into_inner().into_iter().chain([accepted.turn]) {
                    request_number += 1;
                    session.read(|transcript| {
                        explainer.add_request(
                            transcript,
                            &turn,
                            request_number,
                            with_diffs.then_some(DiffLimits::SHORT),
                        )
                    });
                }
            }
            Ok(PipelineResponse::Refused(_) | PipelineResponse::Forwarded(_)) => {
                anyhow::bail!("line {}: the request could not be planned", record.line)
            }
            Err(error) => {
                let (status, message) = (error.get_status().as_u16(), error.to_string());
                refusals.push(RefusedRequest { line: record.line, status, message });
            }
        }
        on_request();
    }
    send_pings_before(Timestamp::MAX, &pings, &pipeline, &clock, &mut explainer).await;
    store.close().await;
    Ok(ReplayResult { explanation: explainer.finish(), refusals })
}
