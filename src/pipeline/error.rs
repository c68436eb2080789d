//! The errors with which refrain itself answers a request, and the HTTP status of each.

use std::time::Duration;

use bytesize::ByteSize;
use http::StatusCode;

use crate::dialect::UnsupportedFeatureError;
use crate::dialect::read::RequestParseError;
use crate::json::JsonSyntaxError;
use crate::store::StoreError;
use crate::upstream::UpstreamError;

/// A variant's name is the error's `code`. No message holds a credential or a prompt's text.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum ProxyError {
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("the request needs stored history, and the store is unavailable: {0}")]
    StoreUnavailable(String),
    #[error("{0}")]
    Internal(String),

    #[error("the host {0:?} is not this machine's; to allow it, start refrain with --allow-host")]
    ForeignHost(String),
    #[error("requests from the web origin {0:?} are refused; to allow them, start refrain with --allow-origin")]
    ForeignOrigin(String),
    #[error("this could reach what others stored at the provider; to allow it, set `share_account` on the route {0:?}")]
    SharedAccount(String),
    #[error(
        "the request is signed with AWS SigV4, which a changed body would invalidate; sign it in a gateway behind refrain"
    )]
    SignedRequest,
    #[error("WebSocket is not served; send the request over HTTP")]
    UpgradeRefused,
    #[error("the content encoding {0:?} is not supported; use gzip, zstd or none")]
    UnsupportedEncoding(String),

    #[error("the request body is larger than the limit of {} (--max-body)", format_size(*.0))]
    BodyTooLarge(usize),
    #[error("the request body is larger than the limit of {} for all in flight (--max-in-flight)", format_size(*.0))]
    LargerThanInFlight(usize),
    #[error("the request has more than the limit of {0} messages (--max-messages)")]
    TooManyMessages(usize),
    #[error("the request has more than the limit of {0} JSON values")]
    TooManyValues(usize),
    #[error("the request body did not arrive within {0:?} (--body-timeout)")]
    BodyTimeout(Duration),
    #[error("the proxy is at its limit of {0} connections (--max-connections)")]
    TooManyConnections(usize),
    #[error("the proxy is at its limit of {} of requests in flight (--max-in-flight)", format_size(*.0))]
    #[strum(serialize = "too_much_in_flight")]
    InFlightLimitExceeded(usize),

    /// Has the code of the inner error.
    #[error(transparent)]
    Upstream(#[from] UpstreamError),
}

impl ProxyError {
    pub fn get_status(&self) -> StatusCode {
        match self {
            Self::BadRequest(_) | Self::SignedRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) | Self::SharedAccount(_) | Self::ForeignHost(_) | Self::ForeignOrigin(_) => {
                StatusCode::FORBIDDEN
            }
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::BodyTimeout(_) => StatusCode::REQUEST_TIMEOUT,
            Self::BodyTooLarge(_) | Self::LargerThanInFlight(_) | Self::TooManyMessages(_) | Self::TooManyValues(_) => {
                StatusCode::PAYLOAD_TOO_LARGE
            }
            Self::UnsupportedEncoding(_) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::UpgradeRefused => StatusCode::UPGRADE_REQUIRED,
            Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Self::StoreUnavailable(_) | Self::TooManyConnections(_) | Self::InFlightLimitExceeded(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Upstream(error) => error.get_status(),
        }
    }

    pub fn get_code(&self) -> &'static str {
        match self {
            Self::Upstream(error) => error.into(),
            other => other.into(),
        }
    }
}

impl From<RequestParseError> for ProxyError {
    fn from(error: RequestParseError) -> Self {
        match error {
            RequestParseError::TooManyMessages(limit) => Self::TooManyMessages(limit),
            RequestParseError::Malformed(JsonSyntaxError::TooManyValues(limit)) => Self::TooManyValues(limit),
            other => Self::BadRequest(other.to_string()),
        }
    }
}

impl From<StoreError> for ProxyError {
    fn from(error: StoreError) -> Self {
        Self::StoreUnavailable(error.to_string())
    }
}

/// Why a phase of the pipeline did not complete.
pub(super) enum PipelineError {
    Proxy(ProxyError),
    /// A bug in the pure core. The pipeline falls back to a simpler way of serving the request.
    Panic,
}

impl From<ProxyError> for PipelineError {
    fn from(error: ProxyError) -> Self {
        Self::Proxy(error)
    }
}

impl From<UnsupportedFeatureError> for PipelineError {
    fn from(error: UnsupportedFeatureError) -> Self {
        Self::Proxy(ProxyError::BadRequest(error.to_string()))
    }
}

fn format_size(bytes: usize) -> impl std::fmt::Display {
    ByteSize(bytes as u64).display().si()
}
