//! Which of a client's headers and parameters go upstream, and where the key goes.

use std::borrow::Cow;

use http::header::{self, AUTHORIZATION, CONNECTION};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::Peer;
use super::credentials::{KEY_HEADERS, find_query_key, remove_query_parameter, strip_bearer_scheme};
use crate::transcript::Dialect;

const ANTHROPIC_BETA: HeaderName = HeaderName::from_static("anthropic-beta");

/// These headers select an account of the client's key, so they are removed with that key.
const ACCOUNT_HEADERS: [&str; 2] = ["openai-organization", "openai-project"];

static PUBLIC_HEADERS: [HeaderName; 3] = [header::ACCEPT, header::CONTENT_TYPE, header::USER_AGENT];
const PAGINATION_PREFIX: &str = "after_id=";

/// The headers and query string of an upstream request.
pub(super) struct ForwardedHead {
    pub headers: HeaderMap,
    pub query: String,
}

impl ForwardedHead {
    pub fn new(peer: &Peer, head: &Parts, client_dialect: Dialect, upstream_dialect: Dialect) -> Self {
        let foreign_head = peer.is_foreign.then(|| remove_private_fields(head, client_dialect));
        let (route, head) = (&peer.route, foreign_head.as_ref().unwrap_or(head));
        let is_translated = client_dialect != upstream_dialect;
        let mut headers = HeaderMap::with_capacity(head.headers.len() + 4);
        for (name, value) in &head.headers {
            let is_for_refrain =
                name == header::HOST || name == header::EXPECT || name.as_str().starts_with("x-refrain-");
            if !(is_for_refrain || is_translated && (client_dialect.spec().http.is_feature_header)(name.as_str())) {
                let mut value = value.clone();
                value.set_sensitive(KEY_HEADERS.contains(name));
                headers.append(name, value);
            }
        }
        strip_hop_by_hop(&mut headers);
        let mut forwarded = Self { headers, query: head.uri.query().unwrap_or_default().into() };
        if is_translated {
            forwarded.query = remove_query_parameter(&forwarded.query, "beta");
            if let Some((name, version)) = upstream_dialect.spec().http.version_header {
                forwarded.headers.entry(name).or_insert(HeaderValue::from_static(version));
            }
        }

        let default_key_header = HeaderName::from_static(upstream_dialect.spec().http.key_header);
        let key_header = route.key_header.clone().unwrap_or(default_key_header);
        if let Some(key) = &route.key {
            for name in ACCOUNT_HEADERS {
                forwarded.headers.remove(name);
            }
            forwarded.set_key(key_header, key.expose().as_bytes());
        } else if (is_translated || route.key_header.is_some())
            && head.headers.get(&key_header).is_none_or(|value| strip_bearer_scheme(value).is_empty())
            && let Some(key) = find_movable_key(head)
        {
            forwarded.set_key(key_header, strip_bearer_scheme(&key));
        }
        forwarded
    }

    /// Adds refrain's own headers, without overriding the client's.
    pub fn add_headers(&mut self, added_headers: &HeaderMap) {
        for name in added_headers.keys() {
            if name == ANTHROPIC_BETA {
                self.merge_list(name, added_headers);
            } else if !self.headers.contains_key(name) {
                for value in added_headers.get_all(name) {
                    self.headers.append(name, value.clone());
                }
            }
        }
    }

    fn merge_list(&mut self, name: &HeaderName, added_headers: &HeaderMap) {
        let mut merged = Vec::new();
        for item in split_list_header(&self.headers, name).chain(split_list_header(added_headers, name)) {
            if !merged.contains(&item) {
                merged.push(item);
            }
        }
        if let Ok(value) = HeaderValue::from_str(&merged.join(",")) {
            self.headers.insert(name, value);
        }
    }

    /// Makes `key` the only credential.
    fn set_key(&mut self, name: HeaderName, key: &[u8]) {
        for other in KEY_HEADERS.iter().chain([&name]) {
            self.headers.remove(other);
        }
        self.query = remove_query_parameter(&self.query, "key");
        let scheme: &[u8] = if name == AUTHORIZATION { b"Bearer " } else { b"" };
        if let Ok(mut value) = HeaderValue::from_bytes(&[scheme, key].concat()) {
            value.set_sensitive(true);
            self.headers.insert(name, value);
        }
    }
}

/// Returns the part of `head` that may go to an upstream which the client did not address. Any other
/// header or query parameter might be a credential.
fn remove_private_fields(head: &Parts, dialect: Dialect) -> Parts {
    let (mut public_head, ()) = http::Request::new(()).into_parts();
    for (name, value) in &head.headers {
        // A vendor's other headers, such as `anthropic-workspace-id`, belong to the client's account.
        let is_version_or_beta = (dialect.spec().http.is_feature_header)(name.as_str())
            && ["-version", "-beta"].iter().any(|suffix| name.as_str().ends_with(suffix));
        if PUBLIC_HEADERS.contains(name) || is_version_or_beta {
            public_head.headers.append(name, value.clone());
        }
    }
    let query_pairs = head.uri.query().unwrap_or_default().split('&');
    let public_pairs: Vec<_> = query_pairs.filter(|pair| pair.starts_with(PAGINATION_PREFIX)).collect();
    public_head.uri = format!("/?{}", public_pairs.join("&")).parse().unwrap_or_default();
    public_head
}

/// Returns the client's key, unless only `Authorization` can carry it: a JSON web token, or a
/// scheme other than `Bearer`.
fn find_movable_key(head: &Parts) -> Option<Cow<'_, HeaderValue>> {
    let is_movable = |name: &HeaderName, key: &[u8]| {
        !(key.is_empty() || name == AUTHORIZATION && (key.starts_with(b"eyJ") || key.contains(&b' ')))
    };
    let in_header = KEY_HEADERS
        .iter()
        .find_map(|name| head.headers.get(name).filter(|key| is_movable(name, strip_bearer_scheme(key))));
    in_header.map(Cow::Borrowed).or_else(|| find_query_key(&head.uri).map(Cow::Owned))
}

pub(super) fn split_list_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// Removes the headers that apply to one connection only (RFC 9110, section 7.6.1).
pub(super) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| {
        matches!(name.as_str(), "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
            || name.as_str().starts_with("proxy-")
            || split_list_header(headers, &CONNECTION).any(|listed| listed.eq_ignore_ascii_case(name.as_str()))
    };
    for name in headers.keys().filter(is_hop_by_hop).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{build_request_head, load_settings};
    use crate::transcript::Dialect::{Chat, Messages, Responses};

    fn build_forwarded_head(
        profile: &str,
        head: &Parts,
        client_dialect: Dialect,
        upstream_dialect: Dialect,
    ) -> ForwardedHead {
        let settings = load_settings(&format!("upstream = 'http://localhost:1'\nprofile = '{profile}'")).unwrap();
        ForwardedHead::new(&Peer::new(settings.routes.default().unwrap(), 0), head, client_dialect, upstream_dialect)
    }

    fn format_header_lines(forwarded: &ForwardedHead) -> Vec<String> {
        let line = |(name, value): (_, &HeaderValue)| format!("{name}: {}", value.to_str().unwrap());
        let mut format_header_lines: Vec<_> = forwarded.headers.iter().map(line).collect();
        format_header_lines.sort();
        format_header_lines
    }

    #[test]
    fn translation_moves_the_key_and_removes_beta_headers() {
        let client_headers = ["x-api-key: k", "anthropic-version: 1", "anthropic-beta: b", "user-agent: u"];
        let forwarded = build_forwarded_head(
            "generic",
            &build_request_head("/v1/messages?beta=true&a=%20", &client_headers),
            Messages,
            Chat,
        );
        assert_eq!(format_header_lines(&forwarded), ["authorization: Bearer k", "user-agent: u"]);
        assert_eq!(forwarded.query, "a=%20");

        let forwarded = build_forwarded_head(
            "anthropic",
            &build_request_head("/", &["authorization: bearer k", "openai-beta: b"]),
            Responses,
            Messages,
        );
        assert_eq!(format_header_lines(&forwarded), ["anthropic-version: 2023-06-01", "x-api-key: k"]);

        let forwarded = build_forwarded_head("anthropic", &build_request_head("/?key=k", &[]), Chat, Messages);
        assert_eq!((&forwarded.headers["x-api-key"], forwarded.query.as_str()), (&HeaderValue::from_static("k"), ""));
    }

    #[test]
    fn the_key_header_is_unchanged_without_translation() {
        let forwarded = build_forwarded_head(
            "anthropic",
            &build_request_head("/?beta=true", &["authorization: Bearer k"]),
            Messages,
            Messages,
        );
        assert_eq!(
            (format_header_lines(&forwarded), forwarded.query),
            (vec!["authorization: Bearer k".into()], "beta=true".into())
        );
    }

    #[test]
    fn a_profile_key_header_gets_an_api_key_but_not_a_jwt() {
        let client_headers =
            |value| format_header_lines(&build_forwarded_head("azure", &build_request_head("/", &[value]), Chat, Chat));
        assert_eq!(client_headers("authorization: Bearer k"), ["api-key: k"]);
        assert_eq!(client_headers("authorization: Bearer eyJa.b.c"), ["authorization: Bearer eyJa.b.c"]);
    }

    #[test]
    fn client_headers_override_extra_headers_and_betas_are_merged() {
        let mut forwarded = build_forwarded_head(
            "anthropic",
            &build_request_head("/", &["anthropic-beta: a, b", "x-one: mine"]),
            Messages,
            Messages,
        );
        forwarded.add_headers(&build_request_head("/", &["anthropic-beta: b,c", "x-one: ours", "x-two: ours"]).headers);
        assert_eq!(format_header_lines(&forwarded), ["anthropic-beta: a,b,c", "x-one: mine", "x-two: ours"]);
    }
}
