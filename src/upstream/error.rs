//! The ways in which an exchange with an upstream can fail.

use std::error::Error;
use std::time::Duration;

use http::StatusCode;

use super::Peer;

/// Each variant is serialized as the `code` of the error that the client receives.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr, strum::VariantNames)]
pub enum UpstreamError {
    #[error("the request's path can't be forwarded: {0}")]
    #[strum(serialize = "bad_request")]
    InvalidPath(http::Error),
    #[error("the upstream {upstream} can't be reached: {cause}")]
    #[strum(serialize = "upstream_unreachable")]
    Unreachable { upstream: String, cause: String },
    #[error("connection to upstream {upstream} failed before the response was complete: {cause}")]
    #[strum(serialize = "upstream_failed")]
    Interrupted { upstream: String, cause: String },
    #[error("the upstream {upstream} sent nothing for {timeout:?} (--stall-timeout)")]
    #[strum(serialize = "upstream_stalled")]
    Stalled { upstream: String, timeout: Duration },
}

impl UpstreamError {
    pub(super) fn unreachable(peer: &Peer, error: &(dyn Error + 'static)) -> Self {
        Self::Unreachable { upstream: peer.endpoint.label.clone(), cause: describe_causes(error) }
    }

    pub(super) fn interrupted(peer: &Peer, error: &(dyn Error + 'static)) -> Self {
        Self::Interrupted { upstream: peer.endpoint.label.clone(), cause: describe_causes(error) }
    }

    pub(super) fn stalled(peer: &Peer) -> Self {
        Self::Stalled { upstream: peer.endpoint.label.clone(), timeout: peer.route.stall_timeout }
    }

    pub fn get_status(&self) -> StatusCode {
        match self {
            Self::InvalidPath(_) => StatusCode::BAD_REQUEST,
            Self::Unreachable { .. } | Self::Interrupted { .. } => StatusCode::BAD_GATEWAY,
            Self::Stalled { .. } => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

/// Joins the sources of `error`. The outermost message names only the layer that failed, so it is
/// used only if there is no source.
pub(super) fn describe_causes(error: &(dyn Error + 'static)) -> String {
    let causes: Vec<_> = anyhow::Chain::new(error).skip(1).map(ToString::to_string).collect();
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }
}
