//! The boundary between the pipeline and whatever answers its requests: an HTTP upstream, a recorded
//! trace, or a test.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::response::Parts;

use super::{ProxyError, ResponseRecorder};
use crate::config::Route;
use crate::dialect::reply::{DecodedResponse, extract_error_message};
use crate::profile::{ModelRules, Refusal, UsageRules};
use crate::projection::{Omission, Projection};
use crate::transcript::{Dialect, Turn};
use crate::upstream::Peer;

/// Sends the attempts of one client request. It holds that request's credentials and original bytes.
pub trait Transport: Sync {
    /// A successful response whose body has not been read yet.
    type Response: Send;

    fn send_request(
        &self,
        peer: &Peer,
        body: OutboundBody<'_>,
    ) -> impl Future<Output = Result<UpstreamReply<Self::Response>, ProxyError>> + Send;

    /// Returns the message of `error`, without the credentials of the client's request.
    fn read_error_message(&self, error: &ErrorResponse) -> String {
        extract_error_message(&error.body)
    }

    /// Reads the whole response to a request that refrain issued itself. Returns `None` if the body
    /// holds no reply.
    fn decode_response(
        &self,
        peer: &Peer,
        response: Self::Response,
        dialect: Dialect,
        usage_rules: &UsageRules,
    ) -> impl Future<Output = Option<DecodedResponse>> + Send;
}

#[derive(Clone, Copy)]
pub enum OutboundBody<'a> {
    /// The client's own bytes.
    Original,
    Projected {
        turn: &'a Arc<Turn>,
        projection: &'a Projection,
    },
}

/// The upstream's answer to one attempt.
pub enum UpstreamReply<R> {
    Accepted { status: StatusCode, response: R },
    Refused(ErrorResponse),
}

/// An upstream's response with a status outside 200 to 299, read in full.
pub struct ErrorResponse {
    pub head: Parts,
    pub body: Bytes,
    /// The dialect of the request that it answers.
    pub dialect: Dialect,
}

/// What the client is to receive.
pub enum PipelineResponse<R> {
    Accepted(Box<AcceptedResponse<R>>),
    Refused(ErrorResponse),
    /// The response to a request that was forwarded unparsed. It is not recorded.
    Forwarded(R),
}

pub struct AcceptedResponse<R> {
    pub response: R,
    /// The attempt that the upstream accepted.
    pub turn: Arc<Turn>,
    /// Where that attempt went.
    pub peer: Peer,
    pub rules: Arc<ModelRules>,
    pub omissions: BTreeSet<Omission>,
    pub recorder: ResponseRecorder,
}

impl<R> UpstreamReply<R> {
    pub fn get_status(&self) -> StatusCode {
        match self {
            Self::Accepted { status, .. } => *status,
            Self::Refused(error) => error.head.status,
        }
    }
}

impl ErrorResponse {
    /// Matches the response against the refusals that the route's profile knows.
    pub(super) fn classify(&self, route: &Route) -> Option<Refusal> {
        route.profile.classify_refusal(self.dialect, self.head.status.as_u16(), &self.body)
    }
}
