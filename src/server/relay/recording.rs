//! Ensures that a reply is recorded exactly once, however it ends.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::RecordCallback;
use crate::dialect::reply::ResponseReader;

/// The longest that a reply's last event waits for the store.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ReplyRecording {
    pub reader: ResponseReader,
    record: Option<RecordCallback>,
}

impl ReplyRecording {
    pub fn new(reader: ResponseReader, record: RecordCallback) -> Self {
        Self { reader, record: Some(record) }
    }

    /// Records the reply unless it is already recorded, and waits until it is durable.
    pub async fn commit(&mut self) {
        if let Some(durable) = self.start_recording() {
            let _timed_out = tokio::time::timeout(COMMIT_TIMEOUT, durable).await;
        }
    }

    fn start_recording(&mut self) -> Option<BoxFuture<'static, ()>> {
        let record = self.record.take()?;
        if let Some(failure) = self.reader.get_error() {
            // The upstream's message can quote the prompt, so it stays out of the log.
            tracing::debug!(status = failure.status, "the reply was not read to its end");
        }
        Some(record(self.reader.take_response()))
    }
}

impl Drop for ReplyRecording {
    fn drop(&mut self) {
        // A second panic, from the state that caused the first, would abort the process.
        if !std::thread::panicking() {
            drop(self.start_recording());
        }
    }
}
