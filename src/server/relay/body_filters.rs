//! Wrappers around a reply's body: detecting an unlabelled stream, and applying a [`ReplyRewriter`].

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, ETAG};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;

use super::buffered::build_decoding_failure;
use super::build_failure_response;
use crate::dialect::reply::{MAX_REPLY_BYTES, ReplyRewriter, has_stream_prefix};
use crate::transcript::Dialect;
use crate::upstream::codec::{self, Codec};
use crate::upstream::{Body, BoxError, full_body};

/// Enough for leading blank lines and the name of an event's first field.
const MAX_PEEKED_BYTES: usize = 1024;

fn to_body(chunks: impl stream::Stream<Item = Result<Bytes, BoxError>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

/// Reads the start of `body`. Returns whether it is an event stream, and a body with the same bytes.
pub async fn detect_stream(body: Body) -> (bool, Body) {
    let (mut chunks, mut start, mut error) = (body.into_data_stream().fuse(), Vec::new(), None);
    while error.is_none() && start.len() < MAX_PEEKED_BYTES && has_stream_prefix(&start).is_none() {
        match chunks.next().await {
            Some(Ok(chunk)) => start.extend_from_slice(&chunk),
            Some(Err(cause)) => error = Some(Err(cause)),
            None => break,
        }
    }
    let is_stream = has_stream_prefix(&start) == Some(true);
    (is_stream, to_body(stream::iter([Ok(start.into())].into_iter().chain(error)).chain(chunks)))
}

/// Passes the body of `response`, which is in `dialect`, through `rewriter`.
pub async fn rewrite_response(
    response: Response<Body>,
    mut rewriter: ReplyRewriter,
    dialect: Dialect,
) -> Response<Body> {
    let (mut head, mut body) = response.into_parts();
    if !matches!(Codec::from_headers(&head.headers), Ok(None)) {
        let compressed =
            Limited::new(body, MAX_REPLY_BYTES).boxed_unsync().collect().await.ok().map(|body| body.to_bytes());
        match compressed.and_then(|bytes| codec::decode_body(&head.headers, &bytes, MAX_REPLY_BYTES)) {
            Some(decoded) => body = full_body(decoded),
            None => return build_failure_response(head, &build_decoding_failure(), dialect),
        }
    }
    for name in [CONTENT_LENGTH, CONTENT_ENCODING, ETAG] {
        head.headers.remove(name);
    }
    let chunks_and_end = body.into_data_stream().map_ok(Some).chain(stream::iter([Ok(None)]));
    let rewritten = chunks_and_end.map_ok(move |chunk| match chunk {
        Some(chunk) => Bytes::from(rewriter.feed(&chunk)),
        None => Bytes::from(rewriter.finish_line()),
    });
    Response::from_parts(head, to_body(rewritten))
}
