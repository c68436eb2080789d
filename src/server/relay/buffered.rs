//! Relays a reply that is read to its end before the client receives any of it.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::Response;
use http::response::Parts;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

use super::{
    ReplyRecording, build_failure_response, full_body, get_content_type, replace_body, to_interruption_failure,
};
use crate::dialect::reply::{MAX_REPLY_BYTES, ProviderError};
use crate::transcript::Dialect;
use crate::upstream::{Body, codec};

/// `translated_type` is the content type of the reply if it is translated.
pub async fn relay_buffered(
    head: Parts,
    body: Body,
    mut recording: ReplyRecording,
    client_dialect: Dialect,
    translated_type: &'static str,
) -> Response<Body> {
    let (mut remaining, mut chunks, mut size) = (body.into_data_stream(), Vec::new(), 0);
    while size <= MAX_REPLY_BYTES {
        match remaining.try_next().await {
            Ok(Some(chunk)) => {
                size += chunk.len();
                chunks.push(chunk);
            }
            Ok(None) => break,
            Err(error) => return build_failure_response(head, &to_interruption_failure(&error), client_dialect),
        }
    }
    let body = if let [only] = &chunks[..] { only.clone() } else { chunks.concat().into() };
    drop(chunks);
    let is_complete = size <= MAX_REPLY_BYTES;
    let decoded = match is_complete {
        true => codec::decode_body(&head.headers, &body, MAX_REPLY_BYTES).ok_or_else(build_decoding_failure),
        false => Err(ProviderError::too_large()),
    };
    match decoded {
        Ok(decoded) => recording.reader.read_body(get_content_type(&head.headers), &decoded),
        Err(failure) => recording.reader.fail(failure),
    }
    recording.commit().await;

    match (recording.reader.take_translation(), recording.reader.get_error()) {
        (Some(_), Some(failure)) => build_failure_response(head, failure, client_dialect),
        (Some(translation), None) => replace_body(head, translated_type, full_body(translation)),
        (None, _) if is_complete => Response::from_parts(head, full_body(body)),
        (None, _) => {
            let frames = stream::iter([Ok(body)]).chain(remaining).map_ok(Frame::data);
            Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
        }
    }
}

pub(super) fn build_decoding_failure() -> ProviderError {
    ProviderError::bad_gateway(
        "upstream_unreadable",
        "the upstream's reply can't be decompressed, or is then too large",
    )
}
