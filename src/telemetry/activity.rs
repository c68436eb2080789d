//! The requests that are in flight in this process, and the latest refused ones, for the admin pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::transcript::{SessionId, Turn};

#[derive(Default)]
pub struct Activity(Mutex<ActivityState>);

#[derive(Default)]
struct ActivityState {
    /// Incremented by every change. Its value when a request starts is that request's key in `requests`.
    version: u64,
    requests: BTreeMap<u64, InFlightRequest>,
    refusals: Option<Refusals>,
}

/// An attempt that was sent upstream, and whose response has not ended.
#[derive(Clone)]
pub struct InFlightRequest {
    pub session: Option<SessionId>,
    pub turn: Arc<Turn>,
}

/// The error responses since the last successful request.
#[derive(Clone)]
pub struct Refusals {
    pub count: u64,
    /// The remaining fields describe the latest one.
    pub timestamp: Timestamp,
    pub status: u16,
    /// refrain's error message. `None` if the error response came from the upstream.
    pub message: Option<String>,
}

/// Keeps a request in the list until it is dropped.
pub struct InFlightGuard {
    activity: Arc<Activity>,
    key: u64,
}

impl Activity {
    pub fn track_request(self: &Arc<Self>, request: InFlightRequest) -> InFlightGuard {
        let mut state = self.0.lock();
        state.version += 1;
        let key = state.version;
        state.requests.insert(key, request);
        InFlightGuard { activity: self.clone(), key }
    }

    pub fn record_refusal(&self, status: u16, message: Option<String>) {
        let mut state = self.0.lock();
        let count = state.refusals.as_ref().map_or(0, |refusals| refusals.count) + 1;
        state.refusals = Some(Refusals { count, timestamp: Timestamp::now(), status, message });
        state.version += 1;
    }

    /// Records an error response from the upstream as a refusal. Any other response clears the refusals.
    pub fn record_upstream_status(&self, status: StatusCode) {
        if status.is_client_error() || status.is_server_error() {
            return self.record_refusal(status.as_u16(), None);
        }
        let mut state = self.0.lock();
        state.version += u64::from(state.refusals.take().is_some());
    }

    /// Lists the requests in flight, newest first.
    pub fn list_requests(&self) -> Vec<InFlightRequest> {
        self.0.lock().requests.values().rev().cloned().collect()
    }

    pub fn get_refusals(&self) -> Option<Refusals> {
        self.0.lock().refusals.clone()
    }

    /// Returns a number that changes whenever the requests or the refusals do.
    pub fn get_version(&self) -> u64 {
        self.0.lock().version
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut state = self.activity.0.lock();
        state.version += 1;
        let request = state.requests.remove(&self.key);
        // The turn may be the last reference to a long history, which is freed outside the lock.
        drop(state);
        drop(request);
    }
}
