//! Protects a tenant that is derived from the claims of a JSON web token. Anyone can write such claims, so they count
//! only once the upstream, which checks the signature, has accepted that token.

use std::sync::Arc;

use http::StatusCode;

use super::resolve::needs_stored_history;
use super::{Pipeline, PipelineError, PipelineResponse, ProxyError, RequestContext, RequestRun, Transport};
use crate::config::Route;
use crate::dialect::read::ParsedRequest;

/// A validator may quote the request in a response with one of these, before it has checked the token.
const QUOTING_STATUSES: [StatusCode; 3] =
    [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];

type SessionResult<T> = Result<PipelineResponse<<T as Transport>::Response>, PipelineError>;

impl Pipeline {
    /// Whether the tenant comes from the claims of a token that the upstream has not accepted yet.
    pub(super) fn is_unverified_login(&self, context: &RequestContext) -> bool {
        context.login_token_id.is_some() && !self.is_authenticated(context)
    }
}

impl<T: Transport> RequestRun<'_, T> {
    /// Returns `result`, unless it is an error for an unverified login that may reveal the tenant's stored history.
    pub(super) async fn hide_history_from_unverified_login(
        &mut self,
        route: &Arc<Route>,
        request: &ParsedRequest,
        result: SessionResult<T>,
    ) -> SessionResult<T> {
        if !self.pipeline.is_unverified_login(self.context) {
            return result;
        }
        let status = match &result {
            Ok(PipelineResponse::Refused(error)) => error.head.status,
            Err(PipelineError::Proxy(error)) => error.get_status(),
            _ => return result,
        };
        let may_quote_request = QUOTING_STATUSES.contains(&status);
        if !needs_stored_history(self.context, request) {
            return if may_quote_request && result.is_ok() {
                self.serve_without_session(route, request).await
            } else {
                result
            };
        }
        // One error for all of these does not reveal whether the history exists.
        if may_quote_request || [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&status) {
            let message =
                "the upstream has not accepted this token, or the history that the request names is unavailable";
            return Err(ProxyError::Unauthorized(message.into()).into());
        }
        result
    }
}
