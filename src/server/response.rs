//! Builds the responses that refrain itself sends.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use crate::dialect::reply::build_error_body;
use crate::pipeline::ProxyError;
use crate::transcript::Dialect;
use crate::upstream::{Body, full_body};

/// Formats `error` as an error of the client's `dialect`.
pub fn build_error_response(error: &ProxyError, dialect: Dialect) -> Response<Body> {
    let status = error.get_status();
    let message = format!("refrain: {error}");
    let mut response = build_json_response(build_error_body(dialect, status.as_u16(), error.get_code(), &message));
    *response.status_mut() = status;
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(super) fn build_json_response(json: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(full_body(json));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
