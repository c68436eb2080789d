//! Moves a request to another endpoint or to a fallback route.

use super::attempts::{AttemptLoop, PreparedAttempt};
use super::{ErrorResponse, PipelineError, ProxyError, Transport};
use crate::dialect::UnsupportedFeatureError;
use crate::ingest::AlignedRequest;
use crate::telemetry::RetryReason;
use crate::upstream::EndpointLease;

/// The failure of one endpoint, which the client receives if no other endpoint takes the request.
pub(super) struct EndpointError {
    /// The endpoint's error response, or the reason that there was none.
    pub result: Result<ErrorResponse, ProxyError>,
    is_own_route: bool,
}

impl EndpointError {
    pub fn new(lease: &EndpointLease, result: Result<ErrorResponse, ProxyError>) -> Self {
        Self { result, is_own_route: lease.position.route_index == 0 }
    }

    /// Returns the error that tells the client more: one from the route that it addressed, and then one
    /// with a response, which may have `Retry-After`.
    pub fn or_earlier(self, earlier: Option<Self>) -> Self {
        let get_rank = |error: &Self| (error.is_own_route, error.result.is_ok());
        earlier.filter(|earlier| get_rank(earlier) >= get_rank(&self)).unwrap_or(self)
    }
}

impl<T: Transport> AttemptLoop<'_, T> {
    /// Prepares the attempt that follows an endpoint's failure. Returns `None` if no endpoint is left.
    pub(super) async fn prepare_failover(
        &mut self,
        summary_request: Option<&mut AlignedRequest<'_>>,
    ) -> Result<Option<PreparedAttempt>, PipelineError> {
        let (failed_route, failed_index) = (self.selection.route, self.selection.lease.position.route_index);
        if !self.select_next_endpoint().await {
            return Ok(None);
        }
        let Ok(attempt) = self.prepare_supported_attempt(summary_request).await? else { return Ok(None) };
        let is_same_route = attempt.lease.position.route_index == failed_index;
        let reason = if is_same_route { RetryReason::Failover } else { RetryReason::FallbackRoute };
        self.pipeline.telemetry.record_retry(&failed_route.name, reason);
        Ok(Some(attempt))
    }

    /// Prepares an attempt for the selected endpoint, and skips each fallback route whose dialect cannot
    /// express the request.
    pub(super) async fn prepare_supported_attempt(
        &mut self,
        mut summary_request: Option<&mut AlignedRequest<'_>>,
    ) -> Result<Result<PreparedAttempt, UnsupportedFeatureError>, PipelineError> {
        loop {
            match self.prepare_attempt(summary_request.as_deref_mut())? {
                Err(error) if self.selection.lease.position.route_index > 0 => {
                    self.router.skip_fallback(&self.selection.lease, "it does not support a feature of the request");
                    if !self.select_next_endpoint().await {
                        return Ok(Err(error));
                    }
                }
                result => return Ok(result),
            }
        }
    }

    /// Returns whether an endpoint was left to select.
    async fn select_next_endpoint(&mut self) -> bool {
        let Some(selection) = self.router.select_endpoint(&self.conversation).await else { return false };
        let previous = std::mem::replace(&mut self.selection, selection);
        if previous.lease.position.route_index != self.selection.lease.position.route_index {
            self.load_account_state().await;
        }
        true
    }
}
