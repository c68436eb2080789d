//! Answers the pipeline's requests from a trace.

use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;

use super::trace::TraceRecord;
use crate::dialect::read;
use crate::dialect::reply::DecodedResponse;
use crate::pipeline::{OutboundBody, ProxyError, Transport, UpstreamReply};
use crate::profile::UsageRules;
use crate::transcript::{Dialect, FinishStatus, Issuer, Role, Turn, WireMessage};
use crate::upstream::Peer;

/// No model runs in a replay, so a summary is filler text of this many bytes: about 1,000 tokens.
const SIMULATED_SUMMARY_BYTES: usize = 4_000;

/// Accepts every attempt at one record's request.
pub(super) struct TraceTransport<'a> {
    record: &'a TraceRecord,
    /// The summary requests that were sent ahead of the record's own.
    pub summary_turns: Mutex<Vec<Arc<Turn>>>,
}

impl<'a> TraceTransport<'a> {
    pub fn new(record: &'a TraceRecord) -> Self {
        Self { record, summary_turns: Mutex::default() }
    }

    /// The recorded usage is left out, because it describes another prompt or another provider.
    fn build_recorded_response(&self) -> DecodedResponse {
        let choices =
            self.record.choices.iter().map(|(message, finish_status)| (WireMessage::clone(message), *finish_status));
        DecodedResponse {
            choices: choices.collect(),
            response_id: self.record.response_id.clone(),
            ..DecodedResponse::default()
        }
    }
}

impl Transport for TraceTransport<'_> {
    type Response = DecodedResponse;

    async fn send_request(
        &self,
        _: &Peer,
        body: OutboundBody<'_>,
    ) -> Result<UpstreamReply<DecodedResponse>, ProxyError> {
        let response = match body {
            OutboundBody::Projected { turn, .. } if turn.lineage.issuer == Issuer::Summary => {
                self.summary_turns.lock().push(turn.clone());
                build_simulated_summary(turn)
            }
            OutboundBody::Projected { .. } | OutboundBody::Original => self.build_recorded_response(),
        };
        Ok(UpstreamReply::Accepted { status: StatusCode::OK, response })
    }

    async fn decode_response(
        &self,
        _: &Peer,
        response: DecodedResponse,
        _: Dialect,
        _: &UsageRules,
    ) -> Option<DecodedResponse> {
        Some(response)
    }
}

/// The text depends on the summarised history, so that two summaries do not look like one cached prefix.
fn build_simulated_summary(turn: &Turn) -> DecodedResponse {
    let sentence = format!("Simulated summary {}. ", turn.request.prefix_hash);
    let text = sentence.repeat(SIMULATED_SUMMARY_BYTES / sentence.len());
    let message = read::build_text_message(turn.target.dialect, Role::Assistant, &text);
    DecodedResponse { choices: vec![(message, FinishStatus::Finished)], ..DecodedResponse::default() }
}
