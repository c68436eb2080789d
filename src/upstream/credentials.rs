//! Finds API keys in a request's headers and query string.

use std::borrow::Cow;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Uri};

/// The headers in which clients send an API key.
pub static KEY_HEADERS: [HeaderName; 4] = [
    AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];

/// Returns the credential in a header's `value`, without its `Bearer` scheme if it has one.
pub fn strip_bearer_scheme(value: &HeaderValue) -> &[u8] {
    match value.as_bytes().split_at_checked("bearer".len()) {
        Some((scheme, key @ ([] | [b' ', ..]))) if scheme.eq_ignore_ascii_case(b"bearer") => key.trim_ascii(),
        _ => value.as_bytes().trim_ascii(),
    }
}

pub fn find_query_key(uri: &Uri) -> Option<HeaderValue> {
    HeaderValue::from_str(&find_query_parameter(uri, "key")?).ok()
}

pub fn find_query_parameter<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value)
}

/// Returns `query` without the parameter `name`. The other parameters keep their encoding.
pub fn remove_query_parameter(query: &str, name: &str) -> String {
    let has_name = |pair: &str| form_urlencoded::parse(pair.as_bytes()).any(|(key, _)| key == name);
    query.split('&').filter(|pair| !has_name(pair)).collect::<Vec<_>>().join("&")
}
