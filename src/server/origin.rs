//! Blocks requests from web pages. A page can reach a loopback listener with a cross-origin request,
//! which has an `Origin` header, or by DNS rebinding, which leaves its own name in `Host`.

use http::header::{self, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use crate::config::{AccessSettings, BaseUrl};
use crate::pipeline::{ProxyError, truncate_for_error};
use crate::upstream::{Body, full_body};

/// An origin that the operator allowed. Its pages need CORS headers to read a reply.
pub struct AllowedOrigin(HeaderValue);

/// Returns an error for a foreign `Host` or `Origin`, and the origin if it needs CORS headers.
pub fn check_origin(
    head: &Parts,
    access: &AccessSettings,
    is_loopback: bool,
) -> Result<Option<AllowedOrigin>, ProxyError> {
    let is_listed =
        |list: &[String], name: &str| list.iter().any(|item| item == "*" || item.eq_ignore_ascii_case(name));
    let requested_host = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let requested_host = requested_host.or(head.headers.get(HOST).map(HeaderValue::as_bytes)).unwrap_or_default();
    if is_loopback && !requested_host.is_empty() {
        let is_known = |host: &str| BaseUrl::is_loopback_host(host) || is_listed(&access.allowed_hosts, host);
        if !Authority::try_from(requested_host).is_ok_and(|authority| is_known(authority.host())) {
            return Err(ProxyError::ForeignHost(truncate_for_error(&String::from_utf8_lossy(requested_host))));
        }
    }

    let Some(value) = head.headers.get(ORIGIN) else { return Ok(None) };
    let origin = String::from_utf8_lossy(value.as_bytes());
    if is_listed(&access.allowed_origins, &origin) {
        return Ok(Some(AllowedOrigin(value.clone())));
    }
    match origin.split_once("://") {
        Some((_, authority)) if authority.as_bytes().eq_ignore_ascii_case(requested_host) => Ok(None),
        _ => Err(ProxyError::ForeignOrigin(truncate_for_error(&origin))),
    }
}

impl AllowedOrigin {
    /// Returns the response to a CORS preflight request, or `None` if `head` is not one.
    pub fn answer_preflight(&self, head: &Parts) -> Option<Response<Body>> {
        let method =
            head.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD).filter(|_| head.method == Method::OPTIONS)?;
        let mut response = Response::new(full_body(""));
        *response.status_mut() = StatusCode::NO_CONTENT;
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
        if let Some(names) = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
        }
        Some(response)
    }

    pub fn add_cors_headers(self, headers: &mut HeaderMap) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, self.0);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
}
