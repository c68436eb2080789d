//! The middleware that authorizes requests to the admin listener.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue};

use super::pages::ErrorPage;
use crate::config::TokenHash;
use crate::pipeline::ProxyError;
use crate::server::origin::check_origin;
use crate::server::{App, build_error_response};
use crate::transcript::Dialect;
use crate::upstream::credentials::strip_bearer_scheme;

#[derive(Clone)]
pub(super) struct AccessState {
    pub app: Arc<App>,
    pub on_loopback: bool,
}

/// Formats `error` as a page if the request comes from a browser, and otherwise as JSON.
fn build_rejection(error: &ProxyError, request_headers: &HeaderMap) -> Response {
    let accept = request_headers.get(ACCEPT).and_then(|value| value.to_str().ok());
    if accept.is_some_and(|media_types| media_types.contains("text/html")) {
        ErrorPage::new(error.get_status(), error).into_response()
    } else {
        build_error_response(error, Dialect::DEFAULT).into_response()
    }
}

pub(super) async fn enforce_origin_policy(State(state): State<AccessState>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let origin = match check_origin(&head, &state.app.settings.load().access, state.on_loopback) {
        Ok(origin) => origin,
        Err(error) => return build_rejection(&error, &head.headers),
    };
    let mut response = match origin.as_ref().and_then(|origin| origin.answer_preflight(&head)) {
        Some(response) => response.into_response(),
        None => next.run(Request::from_parts(head, body)).await,
    };
    if let Some(origin) = origin {
        origin.add_cors_headers(response.headers_mut());
    }
    response
}

pub(super) async fn require_token(State(state): State<AccessState>, request: Request, next: Next) -> Response {
    let request_token = request.headers().get(AUTHORIZATION).map(extract_token);
    if request_token.is_some() && request_token == state.app.settings.load().access.admin_token {
        return next.run(request).await;
    }
    let error = ProxyError::Unauthorized(
        "send the admin token as a bearer token or a password; it is the value of --admin-token, \
         or else the contents of the file `admin-token` in the data directory"
            .into(),
    );
    ([(WWW_AUTHENTICATE, r#"Basic realm="refrain", charset="UTF-8""#)], build_rejection(&error, request.headers()))
        .into_response()
}

/// Returns the hash of the bearer token, or of the password of Basic authentication.
fn extract_token(authorization: &HeaderValue) -> TokenHash {
    let basic_credentials =
        authorization.as_bytes().strip_prefix(b"Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
    let password = basic_credentials.as_deref().and_then(|pair| pair.splitn(2, |&byte| byte == b':').nth(1));
    TokenHash::from_token(password.unwrap_or_else(|| strip_bearer_scheme(authorization)))
}
