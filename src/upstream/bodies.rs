//! The bodies on an upstream connection: a segmented request, and a response with an idle timeout.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, Sleep};

use super::connections::ClientPool;
use super::{BoxError, Peer, UpstreamError};
use crate::dialect::reply::MAX_REPLY_BYTES;

/// Segments are joined up to this size. hyper makes a system call for every few frames, and TLS and
/// HTTP/2 wrap each one, which costs more than copying a small segment does.
const MAX_FRAME_BYTES: usize = 64 << 10;

/// The body of an upstream request.
pub enum RequestBody {
    /// Consecutive segments in memory, which can be sent any number of times.
    Buffered(Arc<[Bytes]>),
    Streaming(super::Body),
}

impl RequestBody {
    /// Returns `None` for a stream.
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Buffered(segments) => Some(Self::Buffered(segments.clone())),
            Self::Streaming(_) => None,
        }
    }

    pub(super) fn into_body(self) -> super::Body {
        match self {
            Self::Buffered(segments) => SegmentedBody::new(segments).boxed_unsync(),
            Self::Streaming(body) => body,
        }
    }
}

impl From<Bytes> for RequestBody {
    fn from(bytes: Bytes) -> Self {
        Self::Buffered([bytes].into())
    }
}

impl Default for RequestBody {
    fn default() -> Self {
        Bytes::new().into()
    }
}

/// A body of known length, made of shared segments.
struct SegmentedBody {
    segments: Arc<[Bytes]>,
    next_index: usize,
    remaining_bytes: usize,
}

impl SegmentedBody {
    pub fn new(segments: Arc<[Bytes]>) -> Self {
        Self { remaining_bytes: segments.iter().map(Bytes::len).sum(), segments, next_index: 0 }
    }

    fn take_next_frame(&mut self) -> Option<Bytes> {
        let mut size = 0;
        let fits_in_frame = |segment: &&Bytes| {
            size += segment.len();
            size <= MAX_FRAME_BYTES
        };
        let unsent = &self.segments[self.next_index..];
        let (frame, count) = match unsent.iter().take_while(fits_in_frame).count() {
            0 | 1 => (unsent.first()?.clone(), 1),
            count => (unsent[..count].concat().into(), count),
        };
        (self.next_index, self.remaining_bytes) = (self.next_index + count, self.remaining_bytes - frame.len());
        Some(frame)
    }
}

impl Body for SegmentedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(self.take_next_frame().map(|frame| Ok(Frame::data(frame))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining_bytes == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining_bytes as u64)
    }
}

/// A response body that fails with an [`UpstreamError`] if the upstream sends nothing for the route's
/// stall timeout. Only time spent waiting for the upstream counts, and not time that a slow client takes.
pub(super) struct IdleTimeoutBody {
    body: Incoming,
    peer: Peer,
    timer: Option<Pin<Box<Sleep>>>,
    /// The timer is running, because the last poll found no frame.
    is_waiting: bool,
    _pool: Arc<ClientPool>,
}

impl IdleTimeoutBody {
    pub fn new(body: Incoming, peer: Peer, pool: Arc<ClientPool>) -> Self {
        Self { body, peer, timer: None, is_waiting: false, _pool: pool }
    }
}

impl Body for IdleTimeoutBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, peer, timer, is_waiting, .. } = self.get_mut();
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(context) {
            *is_waiting = false;
            return Poll::Ready(
                frame.map(|frame| frame.map_err(|error| UpstreamError::interrupted(peer, &error).into())),
            );
        }
        let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(peer.route.stall_timeout)));
        if !std::mem::replace(is_waiting, true) {
            timer.as_mut().reset(Instant::now() + peer.route.stall_timeout);
        }
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Some(Err(UpstreamError::stalled(peer).into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Reads all of a response's `body`, up to `MAX_REPLY_BYTES`.
pub async fn collect_body(body: super::Body, peer: &Peer) -> Result<Bytes, UpstreamError> {
    match Limited::new(body, MAX_REPLY_BYTES).boxed_unsync().collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) => {
            Err(UpstreamError::Interrupted { upstream: peer.endpoint.label.clone(), cause: error.to_string() })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_concatenate_to_the_segments_for_any_segment_size() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..50 {
            let sizes = [0, 1, 300, MAX_FRAME_BYTES / 2, MAX_FRAME_BYTES, MAX_FRAME_BYTES + 1];
            let segment = |byte| Bytes::from(vec![byte; random.choice(sizes).unwrap()]);
            let segments: Vec<_> = (0..20).map(segment).collect();
            let mut body = SegmentedBody::new(segments.clone().into());
            assert_eq!(body.size_hint().exact(), Some(segments.concat().len() as u64));
            let frames: Vec<_> = std::iter::from_fn(|| body.take_next_frame()).collect();
            assert!(frames.concat() == segments.concat() && body.is_end_stream());
        }
    }
}
