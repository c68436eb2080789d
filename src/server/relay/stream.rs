//! The body of a streamed reply. The upstream is read only when the client's connection polls for more data,
//! so a slow client applies backpressure, and dropping the body cancels the upstream request.

use std::future::poll_fn;
use std::task::Poll;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyDataStream, BodyExt, StreamBody};
use hyper::body::Frame;

use super::{ReplyRecording, to_interruption_failure};
use crate::upstream::{Body, BoxError};

/// Frames that have already arrived are joined up to this size.
const MAX_BATCH_BYTES: usize = 64 << 10;

/// hyper's client hands over one chunk each time its task runs, so a chunk that has arrived is
/// visible only after this task yields. hyper's server polls a body twice before it yields.
const YIELD_COUNT: usize = 2;

pub fn relay_stream(upstream: Body, recording: ReplyRecording) -> Body {
    let relay =
        StreamRelay { upstream: upstream.into_data_stream(), recording, last_event_bytes: None, upstream_result: None };
    let frames = stream::unfold(Box::new(relay), |mut relay| async {
        let bytes = relay.next_chunk().await?;
        Some((bytes.map(Frame::data), relay))
    });
    StreamBody::new(frames.fuse()).boxed_unsync()
}

struct StreamRelay {
    upstream: BodyDataStream<Body>,
    recording: ReplyRecording,
    /// The last event, which is withheld until the reply is committed.
    last_event_bytes: Option<Bytes>,
    /// The result of reading the upstream's body. `None` until that body ends.
    upstream_result: Option<Result<(), BoxError>>,
}

impl StreamRelay {
    async fn next_chunk(&mut self) -> Option<Result<Bytes, BoxError>> {
        loop {
            let bytes = if let Some(last_event_bytes) = self.last_event_bytes.take() {
                self.recording.commit().await;
                last_event_bytes
            } else if let Some(upstream_result) = self.upstream_result.take() {
                return self.finish_stream(upstream_result).await;
            } else {
                let batch = self.read_batch().await;
                self.decode_batch(batch)
            };
            if !bytes.is_empty() {
                return Some(Ok(bytes));
            }
        }
    }

    /// Decodes `batch`, and returns the bytes that can be sent before the reply is durable.
    fn decode_batch(&mut self, mut batch: Bytes) -> Bytes {
        let reader = &mut self.recording.reader;
        let last_event = reader.feed(&batch);
        let Some(translation) = reader.take_translation() else {
            self.last_event_bytes =
                last_event.filter(|_| reader.get_error().is_none()).map(|start| batch.split_off(start));
            return batch;
        };
        if reader.get_error().is_some() {
            self.upstream_result = Some(Ok(()));
        }
        if last_event.is_none() {
            return translation;
        }
        self.last_event_bytes = Some(translation);
        Bytes::new()
    }

    async fn finish_stream(&mut self, upstream_result: Result<(), BoxError>) -> Option<Result<Bytes, BoxError>> {
        match &upstream_result {
            Ok(()) => self.recording.reader.finish(),
            Err(error) => self.recording.reader.fail(to_interruption_failure(error)),
        }
        self.recording.commit().await;
        self.upstream_result = Some(Ok(()));
        if let Some(translation) = self.recording.reader.take_translation() {
            return (!translation.is_empty()).then_some(Ok(translation));
        }
        let error = upstream_result.err()?;
        // hyper discards unwritten data when a body fails, so yield until it has been written.
        for _ in 0..YIELD_COUNT {
            tokio::task::yield_now().await;
        }
        Some(Err(error))
    }

    /// Waits for a frame, and appends any further frames that have already arrived.
    async fn read_batch(&mut self) -> Bytes {
        let (mut first, mut joined, mut yield_count) = (Bytes::new(), BytesMut::new(), 0);
        poll_fn(|context| {
            while self.upstream_result.is_none() && first.len().max(joined.len()) < MAX_BATCH_BYTES {
                match self.upstream.poll_next_unpin(context) {
                    Poll::Ready(Some(Ok(bytes))) if first.is_empty() => first = bytes,
                    Poll::Ready(Some(Ok(bytes))) => {
                        if joined.is_empty() {
                            joined.extend_from_slice(&first);
                        }
                        joined.extend_from_slice(&bytes);
                        yield_count = 0;
                    }
                    Poll::Ready(Some(Err(error))) => self.upstream_result = Some(Err(error)),
                    Poll::Ready(None) => self.upstream_result = Some(Ok(())),
                    Poll::Pending if first.is_empty() => return Poll::Pending,
                    Poll::Pending if yield_count == YIELD_COUNT => break,
                    Poll::Pending => {
                        yield_count += 1;
                        context.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                }
            }
            Poll::Ready(())
        })
        .await;
        if joined.is_empty() { first } else { joined.freeze() }
    }
}
