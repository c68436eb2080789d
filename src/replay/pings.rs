//! Simulates the keep-warm pings between the requests of a trace.

use http::StatusCode;
use jiff::Timestamp;

use crate::dialect::reply::DecodedResponse;
use crate::explain::Explainer;
use crate::pipeline::{ManualClock, OutboundBody, PingQueue, Pipeline, ProxyError, Transport, UpstreamReply};
use crate::profile::UsageRules;
use crate::transcript::Dialect;
use crate::upstream::Peer;

/// Accepts every ping and reports no usage, so that the cache model's estimate applies.
struct PingTransport;

/// Moves `clock` to each ping that is due before `end_time`, sends it, and adds it to `explainer`.
pub(super) async fn send_pings_before(
    end_time: Timestamp,
    queue: &PingQueue<()>,
    pipeline: &Pipeline,
    clock: &ManualClock,
    explainer: &mut Explainer,
) {
    while let Some(due_at) = queue.get_next_due_time().filter(|&due_at| due_at < end_time)
        && let Some(pending) = queue.pop_due_ping(due_at)
    {
        clock.set_time(due_at);
        let Some(sent) = pending.send_ping(pipeline, &PingTransport).await else { continue };
        sent.session.read(|transcript| explainer.add_ping(transcript, &sent.turn));
        if let Some(next_due_at) = sent.next_due_at {
            queue.insert_ping(next_due_at, pending);
        }
    }
}

impl Transport for PingTransport {
    type Response = ();

    async fn send_request(&self, _: &Peer, _: OutboundBody<'_>) -> Result<UpstreamReply<()>, ProxyError> {
        Ok(UpstreamReply::Accepted { status: StatusCode::OK, response: () })
    }

    async fn decode_response(&self, _: &Peer, (): (), _: Dialect, _: &UsageRules) -> Option<DecodedResponse> {
        Some(DecodedResponse::default())
    }
}
