//! The timer that sends keep-warm pings over HTTP.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::App;
use super::conversation::HttpTransport;
use crate::pipeline::{AcceptedResponse, PendingPing, PingQueue, RequestContext};
use crate::upstream::OriginalBody;

/// These describe the client's request, and are wrong for its ping.
const OMITTED_HEADERS: [&str; 3] = ["accept", "idempotency-key", "x-idempotency-key"];

/// A pending ping holds the head of the request that it renews, because that has the key and the beta headers.
#[derive(Default)]
pub(super) struct PingTimer {
    pub(super) queue: PingQueue<Parts>,
    schedule_changed: Notify,
}

impl App {
    pub(super) fn schedule_ping<R>(&self, context: &RequestContext, accepted: &AcceptedResponse<R>, head: &Parts) {
        if self.pings.queue.schedule_ping(&self.pipeline, context, accepted, || copy_head(head)) {
            self.pings.schedule_changed.notify_one();
        }
    }

    /// Sends each ping when it is due, until shutdown begins. Pings that are in flight then are cancelled.
    pub async fn run_ping_timer(self: Arc<Self>) {
        let (PingTimer { queue, schedule_changed }, mut tasks) = (&self.pings, JoinSet::new());
        loop {
            let now = Timestamp::now();
            while let Some(pending) = queue.pop_due_ping(now) {
                tasks.spawn(self.clone().send_ping(pending));
            }
            let delay = queue.get_next_due_time().map(|due_at| Duration::try_from(due_at.duration_since(now)));
            tokio::select! {
                biased;
                () = self.draining.cancelled() => return queue.cancel_pings(),
                () = schedule_changed.notified() => {}
                Some(_) = tasks.join_next() => {}
                () = tokio::time::sleep(delay.and_then(Result::ok).unwrap_or_default()), if delay.is_some() => {}
            }
        }
    }

    async fn send_ping(self: Arc<Self>, pending: PendingPing<Parts>) {
        // A reload cancels the pending pings, but a request or a ping that was in flight then schedules another.
        if !Arc::ptr_eq(&pending.settings, &self.settings.load_full()) {
            return;
        }
        let transport = HttpTransport {
            client: &self.upstream,
            head: &pending.credentials,
            client_dialect: pending.client_dialect,
            original_body: &OriginalBody { bytes: bytes::Bytes::new(), encoding: None },
        };
        let sent = pending.send_ping(&self.pipeline, &transport).await;
        if let Some(due_at) = sent.and_then(|sent| sent.next_due_at) {
            self.pings.queue.insert_ping(due_at, pending);
        }
    }
}

/// Copies the bytes of `head`, because a clone would keep the connection's read buffer in memory.
fn copy_head(head: &Parts) -> Parts {
    let headers = head.headers.iter().filter(|(name, _)| !OMITTED_HEADERS.contains(&name.as_str()));
    let headers: HeaderMap = headers
        .filter_map(|(name, value)| Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?)))
        .collect();
    let mut copy = head.clone();
    (copy.headers, copy.uri) = (headers, head.uri.to_string().parse().unwrap_or_default());
    copy
}
