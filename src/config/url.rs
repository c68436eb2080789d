//! Parses and normalizes the base URL of an upstream.

use std::fmt;
use std::net::IpAddr;

use http::Uri;
use http::uri::{Authority, Scheme};

use super::error::ConfigError;
use crate::transcript::Dialect;

/// A query parameter whose name ends in one of these is treated as a credential.
const CREDENTIAL_SUFFIXES: [&str; 5] = ["key", "token", "secret", "code", "sig"];

#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    /// The configured path, without a trailing slash.
    path: String,
    /// Whether the endpoints are directly under `path`, so that `/v1` is never added.
    is_complete: bool,
    /// The query string that is sent with every request. It may contain a key, so it is never displayed.
    query: Option<String>,
}

impl BaseUrl {
    /// Parses `text`. Errors do not quote the URL, because it may contain a key.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let (before_query, query) = text.split_once('?').unwrap_or((text, ""));
        if before_query.contains(',') || query.split(',').skip(1).any(|part| part.contains("://")) {
            return Err("the URL contains a comma; for several endpoints, repeat --upstream or make `url` a list");
        }
        let uri = if text.contains("://") { text.parse() } else { format!("unknown://{text}").parse() };
        let uri: Uri = uri.map_err(|_| "the URL is not valid")?;
        let authority =
            uri.authority().filter(|authority| !authority.host().is_empty()).ok_or("the URL has no host")?;
        if authority.as_str().contains('@') {
            return Err("the URL must not contain a user name or password; set `key_env` on the route instead");
        }
        if authority.port_u16().is_none() && authority.as_str() != authority.host() {
            return Err("the URL's port is not valid");
        }
        let scheme = match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("http") => Scheme::HTTP,
            Some("https") => Scheme::HTTPS,
            _ if !text.contains("://") && Self::is_loopback_host(authority.host()) => Scheme::HTTP,
            _ => return Err("the URL must start with http:// or https://"),
        };
        let configured_path = uri.path().trim_end_matches('/');
        let path_before_endpoint = Dialect::ALL
            .into_iter()
            .find_map(|dialect| configured_path.strip_suffix(dialect.endpoint_path())?.strip_suffix('/'));
        Ok(Self {
            scheme,
            authority: authority.as_str().to_ascii_lowercase().parse().map_err(|_| "the URL is not valid")?,
            path: path_before_endpoint.unwrap_or(configured_path).into(),
            is_complete: path_before_endpoint.is_some() || configured_path.split('/').any(is_version_segment),
            query: uri.query().filter(|query| !query.is_empty()).map(String::from),
        })
    }

    /// Marks the path as complete, so that `/v1` is never added to it.
    pub(super) fn mark_complete(self) -> Self {
        Self { is_complete: true, ..self }
    }

    /// Takes the path of `provider_url` if both URLs have the same authority and this path is a proper prefix of it.
    pub(super) fn complete_path_from(self, provider_url: &Self) -> Self {
        let is_path_prefix = provider_url.path.strip_prefix(&self.path).is_some_and(|rest| rest.starts_with('/'));
        if !self.is_complete && self.authority == provider_url.authority && is_path_prefix {
            return Self { path: provider_url.path.clone(), is_complete: true, ..self };
        }
        self
    }

    pub(super) fn path(&self) -> &str {
        &self.path
    }

    pub(super) fn query(&self) -> Option<&str> {
        self.query.as_deref()
    }

    pub fn host(&self) -> &str {
        self.authority.host()
    }

    /// Whether the path has the segment `anthropic`. Providers serve the Messages API there, and their profile's rules
    /// do not apply to it.
    pub(super) fn is_messages_endpoint(&self) -> bool {
        self.path.split('/').any(|segment| segment.eq_ignore_ascii_case("anthropic"))
    }

    /// Lists the values of the query parameters that look like credentials, such as `key` and `api-key`.
    pub fn credentials(&self) -> impl Iterator<Item = &str> {
        let is_key = |name: &str| CREDENTIAL_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let pairs = self.query.iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.split_once('='));
        pairs.filter(move |(name, _)| is_key(&name.to_ascii_lowercase())).map(|(_, value)| value)
    }

    /// Whether `host` is `localhost`, a subdomain of it, or a loopback address with or without brackets.
    pub fn is_loopback_host(host: &str) -> bool {
        let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
        last_label.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
    }

    /// Returns the segment to insert between the path and an endpoint: `/v1` or nothing. By convention, a base URL for
    /// Messages omits `/v1`, and one for another dialect includes it unless the URL has no path.
    pub fn version_prefix(&self, dialect: Dialect) -> &'static str {
        if !self.is_complete && (self.path.is_empty() || dialect.spec().http.base_url_omits_version) {
            "/v1"
        } else {
            ""
        }
    }

    /// Returns text that [`parse`](Self::parse) resolves to the endpoints that a client with this base URL requests.
    /// `adds_version` is whether that client inserts `/v1` itself. The text may contain a key.
    pub fn format_for_client(&self, adds_version: bool) -> Result<String, http::Error> {
        let ends_with_version = self.path.rsplit('/').next().is_some_and(is_version_segment);
        let uri = match (adds_version, self.is_complete && !ends_with_version) {
            (false, _) => self.join("", Dialect::DEFAULT.endpoint_path(), ""),
            (true, true) => self.join("/v1", "", ""),
            (true, false) => self.join("", "", ""),
        };
        Ok(uri?.to_string())
    }

    /// Appends `version`, `endpoint` and `query`. A parameter in `query` replaces one with the same name in this URL.
    pub fn join(&self, version: &str, endpoint: &str, query: &str) -> Result<Uri, http::Error> {
        let get_name = |pair| str::split(pair, '=').next();
        let request_pairs = || query.split('&').filter(|pair| !pair.is_empty());
        let base_pairs = self.query.iter().flat_map(|base_query| base_query.split('&'));
        let kept_base_pairs =
            base_pairs.filter(|base_pair| request_pairs().all(|pair| get_name(pair) != get_name(base_pair)));
        let mut target = [&self.path, version, "/", endpoint].concat();
        for (index, pair) in kept_base_pairs.chain(request_pairs()).enumerate() {
            target.extend([if index == 0 { "?" } else { "&" }, pair]);
        }
        Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone()).path_and_query(target).build()
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}{}", self.scheme, self.authority, self.path, self.version_prefix(Dialect::DEFAULT))
    }
}

impl fmt::Debug for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether `segment` is an API version such as `v1`, `v4` or `v1beta`.
fn is_version_segment(segment: &str) -> bool {
    matches!(segment.as_bytes(), [b'v' | b'V', b'0'..=b'9', ..])
}

/// Extracts the host from a value of `--allow-host`: a host, a host and port, a URL, or `*`.
pub(super) fn parse_allowed_host(text: &str) -> Result<String, ConfigError> {
    let host = text.trim().parse::<Uri>().ok().and_then(|uri| uri.host().map(String::from));
    let wildcard = || (text.trim() == "*").then(|| "*".into());
    host.or_else(wildcard).ok_or_else(|| ConfigError(format!("--allow-host: {text:?} is not a valid host name")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_endpoint_url(base: &str, dialect: Dialect) -> String {
        let base = BaseUrl::parse(base).unwrap();
        base.join(base.version_prefix(dialect), dialect.endpoint_path(), "").unwrap().to_string()
    }

    #[test]
    fn equivalent_base_urls_give_the_same_endpoint() {
        for base in [
            "http://localhost:8000",
            "http://localhost:8000/",
            " HTTP://LocalHost:8000/v1/ ",
            "localhost:8000",
            "localhost:8000/v1",
            "http://localhost:8000/v1/chat/completions/",
            "http://localhost:8000/v1/messages",
        ] {
            assert_eq!(build_endpoint_url(base, Dialect::Chat), "http://localhost:8000/v1/chat/completions", "{base}");
        }
    }

    #[test]
    fn path_is_joined_as_each_dialects_sdk_joins_it() {
        assert_eq!(
            build_endpoint_url("https://h.example/llm", Dialect::Chat),
            "https://h.example/llm/chat/completions"
        );
        assert_eq!(build_endpoint_url("https://h.example/llm", Dialect::Messages), "https://h.example/llm/v1/messages");
        assert_eq!(build_endpoint_url("https://h.example/v4", Dialect::Messages), "https://h.example/v4/messages");
        assert_eq!(
            build_endpoint_url("https://h.example/chat/completions", Dialect::Chat),
            "https://h.example/chat/completions"
        );
    }

    #[test]
    fn provider_path_is_completed_on_the_provider_host() {
        let provider_url = BaseUrl::parse("https://h.example/api/v1").unwrap();
        let complete_url =
            |configured_path| BaseUrl::parse(configured_path).unwrap().complete_path_from(&provider_url).to_string();
        assert_eq!(complete_url("https://h.example"), "https://h.example/api/v1");
        assert_eq!(complete_url("https://h.example/api/"), "https://h.example/api/v1");
        assert_eq!(complete_url("https://h.example/beta"), "https://h.example/beta");
        assert_eq!(complete_url("https://other.example"), "https://other.example/v1");
    }

    #[test]
    fn query_is_sent_but_not_displayed() {
        let base = BaseUrl::parse("https://h.example/v1?version=1&code=hush").unwrap();
        assert_eq!(base.join("", "models", "version=2").unwrap(), "https://h.example/v1/models?code=hush&version=2");
        assert_eq!(format!("{base} {base:?}"), "https://h.example/v1 https://h.example/v1");
    }

    #[test]
    fn invalid_base_urls_are_rejected() {
        for invalid_url in
            ["", "h.example", "ftp://h.example", "http://", "http://a:b@h.example", "http://h.example:99999"]
        {
            assert!(BaseUrl::parse(invalid_url).is_err(), "{invalid_url}");
        }
    }
}
