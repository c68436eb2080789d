//! Passes an upstream's reply to the client as it arrives, and assembles it for the transcript.

mod body_filters;
mod buffered;
mod recording;
mod stream;

#[cfg(test)]
mod tests;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use self::recording::ReplyRecording;
use crate::dialect::reply::{
    DecodedResponse, MAX_REPLY_BYTES, ProviderError, ReplyRewriter, ResponseReader, TranslationTarget,
    adds_usage_option, is_event_stream, may_be_unlabelled_stream,
};
use crate::profile::{ModelRules, UsageRules};
use crate::transcript::{Dialect, Mode, Turn};
use crate::upstream::codec::{self, Codec};
use crate::upstream::{Body, BoxError, full_body};

const JSON: &str = "application/json";
const EVENT_STREAM: &str = "text/event-stream";

/// Called exactly once with the assembled reply, even if the client disconnects. The reply's last
/// event is delayed until the returned future completes. The future may be dropped without being polled.
pub type RecordCallback = Box<dyn FnOnce(DecodedResponse) -> BoxFuture<'static, ()> + Send>;

/// Relays the successful response to `turn`, translated to the client's dialect if that differs.
pub async fn relay_reply(
    upstream: Response<Body>,
    turn: &Turn,
    rules: &ModelRules,
    record: RecordCallback,
) -> Response<Body> {
    let client = TranslationTarget::for_turn(turn);
    let may_rewrite = client.dialect == turn.target.dialect && turn.target.mode != Mode::Observe;
    let rewriter =
        may_rewrite.then(|| ReplyRewriter::new(&client, &rules.wire, adds_usage_option(turn, rules))).flatten();
    let response = relay_response(upstream, turn.target.dialect, client, rules.usage.clone(), record).await;
    match rewriter {
        Some(rewriter) => body_filters::rewrite_response(response, rewriter, turn.request.dialect).await,
        None => response,
    }
}

/// Relays an upstream's error: unchanged within a dialect, and otherwise in the client's error format.
pub fn relay_error(head: Parts, body: Bytes, upstream_dialect: Dialect, client_dialect: Dialect) -> Response<Body> {
    if upstream_dialect == client_dialect {
        return Response::from_parts(head, full_body(body));
    }
    let error_body = codec::decode_body(&head.headers, &body, MAX_REPLY_BYTES).unwrap_or_default();
    let failure = ProviderError::parse(Some(head.status.as_u16()), &error_body);
    build_failure_response(head, &failure, client_dialect)
}

async fn relay_response(
    upstream: Response<Body>,
    upstream_dialect: Dialect,
    client: TranslationTarget,
    usage: UsageRules,
    record: RecordCallback,
) -> Response<Body> {
    let (mut head, body) = upstream.into_parts();
    let (client_dialect, is_client_streaming) = (client.dialect, client.is_streaming());
    let mut recording = ReplyRecording::new(
        ResponseReader::new(upstream_dialect, usage, (upstream_dialect != client_dialect).then_some(client)),
        record,
    );
    let (content_type, is_uncompressed) =
        (get_content_type(&head.headers), matches!(Codec::from_headers(&head.headers), Ok(None)));
    let (is_stream, body) = match is_uncompressed && may_be_unlabelled_stream(content_type) {
        true => body_filters::detect_stream(body).await,
        false => (is_event_stream(content_type), body),
    };

    if is_stream && upstream_dialect == client_dialect {
        if !is_uncompressed {
            recording
                .reader
                .fail(ProviderError::bad_gateway("upstream_unreadable", "the upstream's stream is compressed"));
        }
        // With a `Content-Length`, the client could finish reading before the reply is durable.
        head.headers.remove(CONTENT_LENGTH);
        Response::from_parts(head, stream::relay_stream(body, recording))
    } else if is_stream && is_uncompressed && is_client_streaming {
        replace_body(head, EVENT_STREAM, stream::relay_stream(body, recording))
    } else {
        buffered::relay_buffered(
            head,
            body,
            recording,
            client_dialect,
            if is_client_streaming { EVENT_STREAM } else { JSON },
        )
        .await
    }
}

pub fn get_content_type(headers: &HeaderMap) -> &str {
    headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Combines the upstream's `head` with a `body` that refrain wrote.
fn replace_body(mut head: Parts, content_type: &'static str, body: Body) -> Response<Body> {
    for name in [CONTENT_LENGTH, CONTENT_ENCODING, ETAG] {
        head.headers.remove(name);
    }
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Response::from_parts(head, body)
}

fn build_failure_response(mut head: Parts, failure: &ProviderError, client_dialect: Dialect) -> Response<Body> {
    head.status = StatusCode::from_u16(failure.status).unwrap_or(StatusCode::BAD_GATEWAY);
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    replace_body(head, JSON, full_body(failure.to_body(client_dialect)))
}

fn to_interruption_failure(error: &BoxError) -> ProviderError {
    let causes: Vec<_> = anyhow::Chain::new(&**error).map(ToString::to_string).collect();
    ProviderError::bad_gateway("upstream_broke_off", format!("the reply is incomplete: {}", causes.join(": ")))
}
