//! Tracks whether a connection is idle because of its client, or is waiting for refrain or an upstream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::upstream::{Body, BoxError};

#[derive(Clone)]
pub(super) struct ConnectionActivity(Arc<Mutex<ActivityState>>);

struct ActivityState {
    has_received_request: bool,
    /// The number of responses, or next frames of one, that the client is waiting for.
    pending_count: usize,
    /// When the client last received a response or a frame.
    last_progress_at: Instant,
}

/// Counts one response or frame as pending until it is dropped.
struct PendingResponseGuard(ConnectionActivity);

/// A response body. hyper polls it only as fast as the client reads, so time between polls is idle time.
pub(super) struct ActivityTrackedBody {
    body: Body,
    activity: ConnectionActivity,
    guard: Option<PendingResponseGuard>,
}

impl ConnectionActivity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(ActivityState {
            has_received_request: false,
            pending_count: 0,
            last_progress_at: Instant::now(),
        })))
    }

    pub fn has_received_request(&self) -> bool {
        self.0.lock().has_received_request
    }

    pub fn track_response<F>(&self, response: F) -> impl Future<Output = Response<ActivityTrackedBody>> + use<F>
    where
        F: Future<Output = Response<Body>>,
    {
        let guard = self.start_pending_response();
        async move { response.await.map(|body| ActivityTrackedBody { body, activity: guard.0.clone(), guard: None }) }
    }

    /// Completes when the connection has been idle for `timeout`, with no response pending on the server.
    pub async fn wait_for_idle(&self, timeout: Duration) {
        while let Some(remaining) = timeout.checked_sub(self.get_idle_time()) {
            tokio::time::sleep(remaining).await;
        }
    }

    fn get_idle_time(&self) -> Duration {
        let state = self.0.lock();
        if state.pending_count == 0 { state.last_progress_at.elapsed() } else { Duration::ZERO }
    }

    fn start_pending_response(&self) -> PendingResponseGuard {
        let mut state = self.0.lock();
        (state.has_received_request, state.pending_count) = (true, state.pending_count + 1);
        PendingResponseGuard(self.clone())
    }
}

impl Drop for PendingResponseGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        (state.pending_count, state.last_progress_at) = (state.pending_count - 1, Instant::now());
    }
}

impl hyper::body::Body for ActivityTrackedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let guard = self.guard.take().unwrap_or_else(|| self.activity.start_pending_response());
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.guard = frame.is_pending().then_some(guard);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
