//! Reads all of a request's body, within the limits on size, time and bytes in flight.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};

use super::listener::LINGER_TIMEOUT;
use crate::config::Limits;
use crate::pipeline::{ProxyError, truncate_for_error};
use crate::upstream::OriginalBody;
use crate::upstream::codec::Codec;

/// Decompressed bytes are counted against the limits this many at a time.
const DECOMPRESSION_STEP_BYTES: u64 = 256 << 10;

/// Counts the bytes of the request bodies in memory.
#[derive(Clone)]
pub struct InFlightBytes {
    used_bytes: Arc<AtomicUsize>,
    limit: usize,
}

/// One request's share of [`InFlightBytes`], which is released on drop.
struct InFlightPermit {
    counter: InFlightBytes,
    bytes: usize,
}

pub(super) struct ReceivedBody {
    pub decoded: Bytes,
    pub original: OriginalBody,
    /// Counts the body as in flight until it is dropped.
    _permit: InFlightPermit,
}

impl InFlightBytes {
    pub fn new(limit: usize) -> Self {
        Self { used_bytes: Arc::default(), limit }
    }

    pub fn bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}

impl InFlightPermit {
    fn add_bytes(&mut self, bytes: usize) -> Result<(), ProxyError> {
        self.bytes += bytes;
        let (used_bytes, limit) = (self.counter.used_bytes.fetch_add(bytes, Relaxed) + bytes, self.counter.limit);
        match used_bytes > limit {
            // This request alone exceeds the limit, so a retry would fail too.
            true if self.bytes > limit => Err(ProxyError::LargerThanInFlight(limit)),
            true => Err(ProxyError::InFlightLimitExceeded(limit)),
            false => Ok(()),
        }
    }
}

impl Drop for InFlightPermit {
    fn drop(&mut self) {
        self.counter.used_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// A body that may not have been read to its end. On drop the rest is read and discarded, or hyper would
/// reset the stream or close the connection, which the client may be about to use again.
pub(super) struct UnreadBody(Option<Incoming>);

impl UnreadBody {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body))
    }

    pub fn into_stream(mut self) -> Option<Incoming> {
        self.0.take()
    }

    pub async fn receive(
        mut self,
        headers: &HeaderMap,
        limits: &Limits,
        in_flight: &InFlightBytes,
    ) -> Result<ReceivedBody, ProxyError> {
        let encoding = headers.get(CONTENT_ENCODING).cloned();
        let codec =
            Codec::from_headers(headers).map_err(|name| ProxyError::UnsupportedEncoding(truncate_for_error(&name)))?;
        let mut permit = InFlightPermit { counter: in_flight.clone(), bytes: 0 };
        let bytes = tokio::time::timeout(limits.body_timeout, self.read_to_end(limits.max_body_bytes, &mut permit))
            .await
            .map_err(|_| ProxyError::BodyTimeout(limits.body_timeout))??;
        let original = OriginalBody { bytes: bytes.clone(), encoding };
        let Some(codec) = codec else { return Ok(ReceivedBody { decoded: bytes, original, _permit: permit }) };

        let limit = limits.max_body_bytes;
        let decompress = move || {
            Ok(ReceivedBody { decoded: decompress_body(codec, &bytes, limit, &mut permit)?, original, _permit: permit })
        };
        tokio::task::spawn_blocking(decompress).await.map_err(|error| ProxyError::Internal(error.to_string()))?
    }

    /// Copies each byte once, or not at all if the body came in one frame.
    async fn read_to_end(&mut self, limit: usize, permit: &mut InFlightPermit) -> Result<Bytes, ProxyError> {
        let Some(body) = &mut self.0 else { return Ok(Bytes::new()) };
        let declared_length = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if declared_length > limit {
            return Err(ProxyError::BodyTooLarge(limit));
        }
        let mut buffer = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                ProxyError::BadRequest(format!("the connection failed before the request body was complete: {error}"))
            })?;
            let Ok(data) = frame.into_data() else { continue };
            if buffer.len() + data.len() > limit {
                return Err(ProxyError::BodyTooLarge(limit));
            }
            // Bytes count when they arrive, so that a declared length alone cannot use up the limit.
            permit.add_bytes(data.len())?;
            if buffer.is_empty() {
                if body.is_end_stream() {
                    return Ok(data);
                }
                buffer.reserve_exact(declared_length);
            }
            buffer.extend_from_slice(&data);
        }
        self.0 = None;
        Ok(buffer.into())
    }
}

impl Drop for UnreadBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(
                LINGER_TIMEOUT,
                async move { while let Some(Ok(_)) = body.frame().await {} },
            ));
        }
    }
}

fn decompress_body(
    codec: Codec,
    compressed: &[u8],
    limit: usize,
    permit: &mut InFlightPermit,
) -> Result<Bytes, ProxyError> {
    let to_invalid_body_error =
        |error: io::Error| ProxyError::BadRequest(format!("the request body is not valid {codec}: {error}"));
    let (mut reader, mut buffer) = (codec.open_decoder(compressed).map_err(to_invalid_body_error)?, Vec::new());
    loop {
        match reader.by_ref().take(DECOMPRESSION_STEP_BYTES).read_to_end(&mut buffer).map_err(to_invalid_body_error)? {
            0 => return Ok(buffer.into()),
            _ if buffer.len() > limit => return Err(ProxyError::BodyTooLarge(limit)),
            read => permit.add_bytes(read)?,
        }
    }
}
