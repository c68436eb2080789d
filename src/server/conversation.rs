//! Serves a Chat, Messages or Responses request: runs the pipeline over HTTP, and relays the response.

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::request_body::ReceivedBody;
use super::{App, relay};
use crate::dialect::reply::{self, DecodedResponse};
use crate::pipeline::{
    AcceptedResponse, ErrorResponse, OutboundBody, PipelineResponse, ProxyError, RequestContext, Transport,
    UpstreamReply,
};
use crate::profile::UsageRules;
use crate::transcript::Dialect;
use crate::upstream::{Body, ClientKeys, OriginalBody, Peer, UpstreamClient, codec, collect_body};

pub const SESSION_HEADER: &str = "x-refrain-session";
pub const MESSAGE_HEADER: &str = "x-refrain-message";
pub const BREAK_HEADER: &str = "x-refrain-break";
pub const OMITTED_HEADER: &str = "x-refrain-omitted";

/// The most items in [`OMITTED_HEADER`], so that the header stays within clients' size limits.
const MAX_LISTED_OMISSIONS: usize = 32;

/// Sends the attempts of one client request to the route's upstream.
pub(super) struct HttpTransport<'a> {
    pub client: &'a UpstreamClient,
    /// The head of the client's request, with its credentials.
    pub head: &'a Parts,
    pub client_dialect: Dialect,
    pub original_body: &'a OriginalBody,
}

pub(super) async fn serve_conversation(
    app: &App,
    context: RequestContext,
    head: &Parts,
    body: ReceivedBody,
) -> Result<Response<Body>, ProxyError> {
    let transport =
        HttpTransport { client: &app.upstream, head, client_dialect: context.dialect, original_body: &body.original };
    Ok(match app.pipeline.handle_request(&context, &body.decoded, &transport).await? {
        PipelineResponse::Forwarded(response) => response,
        PipelineResponse::Refused(error) => relay::relay_error(error.head, error.body, error.dialect, context.dialect),
        PipelineResponse::Accepted(accepted) => {
            app.schedule_ping(&context, &accepted, head);
            let headers = build_reply_headers(&accepted);
            let AcceptedResponse { response, turn, peer, rules, recorder, .. } = *accepted;
            let client_keys = ClientKeys::from_request(head);
            let record = Box::new(move |mut decoded: DecodedResponse| {
                if let Some(message) = &mut decoded.error_message {
                    *message = client_keys.redact_message(message, peer.route.operator_keys());
                }
                recorder.record_response(decoded)
            });
            let mut response = relay::relay_reply(response, &turn, &rules, record).await;
            response.headers_mut().extend(headers);
            response
        }
    })
}

fn build_reply_headers<R>(accepted: &AcceptedResponse<R>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let mut insert_header = |name, value: &str| {
        headers.extend(HeaderValue::from_str(value).ok().map(|value| (HeaderName::from_static(name), value)));
    };
    if let Some((session_id, message_id)) = accepted.recorder.get_ids() {
        insert_header(SESSION_HEADER, &session_id.to_string());
        insert_header(MESSAGE_HEADER, &message_id.to_string());
    }
    if let Some(cache_break) = accepted.turn.report.cache_break {
        insert_header(BREAK_HEADER, cache_break.cause.into());
    }
    if !accepted.omissions.is_empty() {
        let names: Vec<_> = accepted.omissions.iter().take(MAX_LISTED_OMISSIONS).map(ToString::to_string).collect();
        insert_header(OMITTED_HEADER, &names.join(", "));
    }
    headers
}

impl Transport for HttpTransport<'_> {
    type Response = Response<Body>;

    async fn send_request(
        &self,
        peer: &Peer,
        body: OutboundBody<'_>,
    ) -> Result<UpstreamReply<Self::Response>, ProxyError> {
        let Self { client, head, client_dialect, original_body } = *self;
        let (dialect, response) = match body {
            OutboundBody::Original => {
                (client_dialect, client.send_original(peer, head, client_dialect, original_body).await?)
            }
            OutboundBody::Projected { turn, projection } => {
                let dialect = turn.target.dialect;
                (dialect, client.send_projection(peer, head, client_dialect, dialect, projection).await?)
            }
        };
        if response.status().is_success() {
            return Ok(UpstreamReply::Accepted { status: response.status(), response });
        }
        let (head, body) = response.into_parts();
        Ok(UpstreamReply::Refused(ErrorResponse { head, body: collect_body(body, peer).await?, dialect }))
    }

    fn read_error_message(&self, error: &ErrorResponse) -> String {
        let body = codec::decode_body(&error.head.headers, &error.body, reply::MAX_REPLY_BYTES).unwrap_or_default();
        ClientKeys::from_request(self.head).redact_message(&reply::extract_error_message(&body), [])
    }

    async fn decode_response(
        &self,
        peer: &Peer,
        response: Self::Response,
        dialect: Dialect,
        usage_rules: &UsageRules,
    ) -> Option<DecodedResponse> {
        let (head, body) = response.into_parts();
        let body = collect_body(body, peer).await.ok()?;
        reply::decode_response_body(dialect, relay::get_content_type(&head.headers), &body, usage_rules)
    }
}
