//! Removes keys from an upstream's error response, which may quote them.

use bstr::ByteSlice;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::request::Parts;
use http::{HeaderValue, Response};

use super::credentials::{KEY_HEADERS, find_query_key, strip_bearer_scheme};
use super::{Body, Peer, UpstreamError, codec, collect_body, full_body};
use crate::dialect::reply::MAX_REPLY_BYTES;

/// A shorter key is a placeholder, such as `none`, and may be a word of the message.
const MIN_KEY_LENGTH: usize = 8;

pub(super) async fn redact_operator_keys(
    peer: &Peer,
    response: Response<Body>,
) -> Result<Response<Body>, UpstreamError> {
    if response.status().is_success() {
        return Ok(response);
    }
    let keys: Vec<_> = peer.route.operator_keys().filter(|key| key.len() >= MIN_KEY_LENGTH).collect();
    if keys.is_empty() {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let body = collect_body(body, peer).await?;
    // A body that can't be decoded can't be checked for keys, so it is dropped.
    let body = codec::decode_body(&head.headers, &body, MAX_REPLY_BYTES).unwrap_or_default();
    head.headers.remove(CONTENT_ENCODING);
    head.headers.remove(CONTENT_LENGTH);
    for value in head.headers.values_mut() {
        *value =
            HeaderValue::from_bytes(&replace_keys(value.as_bytes(), &keys)).unwrap_or(HeaderValue::from_static(""));
    }
    Ok(Response::from_parts(head, full_body(replace_keys(&body, &keys))))
}

/// The keys that a client sent with one request.
pub struct ClientKeys(Vec<HeaderValue>);

impl ClientKeys {
    pub fn from_request(head: &Parts) -> Self {
        let header_values = KEY_HEADERS.iter().flat_map(|name| head.headers.get_all(name)).cloned();
        Self(header_values.chain(find_query_key(&head.uri)).collect())
    }

    /// Returns `message` without these keys and without `other_keys`.
    pub fn redact_message<'a>(&'a self, message: &str, other_keys: impl IntoIterator<Item = &'a str>) -> String {
        let keys = self.0.iter().filter_map(|value| strip_bearer_scheme(value).to_str().ok());
        let keys: Vec<_> = keys.chain(other_keys).filter(|key| key.len() >= MIN_KEY_LENGTH).collect();
        replace_keys(message.as_bytes(), &keys).to_str_lossy().into_owned()
    }
}

fn replace_keys(text: &[u8], keys: &[&str]) -> Vec<u8> {
    keys.iter().fold(text.to_vec(), |text, key| text.replace(key, "[redacted]"))
}
