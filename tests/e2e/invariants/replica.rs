//! Runs the real pipeline with a manual clock and a scripted upstream.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use refrain::config::{ProjectionArgs, ServerSettings};
use refrain::dialect::reply::DecodedResponse;
use refrain::dialect::{read, reply};
use refrain::pipeline::{
    ErrorResponse, ManualClock, OutboundBody, Pipeline, PipelineResponse, ProxyError, RequestContext, Transport,
    UpstreamReply,
};
use refrain::profile::{Profile, UsageRules};
use refrain::projection::project_request;
use refrain::store::{self, Store, StoreLocation};
use refrain::transcript::{Dialect, Digest, EventId, FinishStatus, Issuer, Mode, Role, SessionId, TenantId};
use refrain::upstream::Peer;
use serde_json::json;
use uuid::Uuid;

use super::ProviderModel;
use super::client::{ClientRequest, GeneratedReply};
use super::oracle::write_summary;

const MAX_MESSAGES: usize = 1000;

pub struct Replica {
    store: Arc<Store>,
    clock: Arc<ManualClock>,
    pipeline: Pipeline,
    settings: Arc<ServerSettings>,
    profile: Arc<Profile>,
    uses_parse_cache: bool,
    /// Each accepted turn since the last restart, with its upstream body.
    accepted_turns: Vec<(SessionId, EventId, String)>,
}

pub struct Sent {
    pub body: String,
    pub session: SessionId,
    /// The ids of the session, the turn and its messages.
    pub ids: Vec<Uuid>,
}

/// The error with which the upstream refuses the first attempt at a request.
#[derive(Clone, Copy, Debug)]
pub enum InjectedError {
    /// No profile knows it, so it is retried without the optional repairs.
    Unknown,
    /// It is retried after a compaction.
    Overflow,
}

struct ScriptedTransport<'a> {
    reply: &'a GeneratedReply,
    next_error: Mutex<Option<InjectedError>>,
    last_body: Mutex<String>,
}

impl Replica {
    pub async fn open(location: StoreLocation, provider: ProviderModel, mode: Mode) -> Self {
        let store = Store::open(&store::StoreSettings::with_location(location)).await.unwrap();
        let (profile, clock) = (Profile::find_builtin(provider.profile).unwrap(), Arc::<ManualClock>::default());
        let projection =
            ProjectionArgs { compact_on_overflow: Some(true), keep_recent: Some(2), ..ProjectionArgs::default() };
        let settings = Arc::new(ServerSettings::for_simulation(profile.clone(), mode, projection, None).unwrap());
        let pipeline = Pipeline::new(store.clone(), Arc::default(), clock.clone());
        Self { store, clock, pipeline, settings, profile, uses_parse_cache: false, accepted_turns: Vec::new() }
    }

    pub fn with_parse_cache(self) -> Self {
        Self { uses_parse_cache: true, ..self }
    }

    /// Reopens the store, and checks that each stored turn still projects to the bytes that were sent.
    pub async fn restart(&mut self) {
        self.store.close().await;
        self.store = Store::open(self.store.settings()).await.unwrap();
        self.pipeline = Pipeline::new(self.store.clone(), Arc::default(), self.clock.clone());
        for (session_id, turn_id, expected_body) in std::mem::take(&mut self.accepted_turns) {
            let session = self.store.get_session(session_id).await.unwrap().unwrap();
            let turn = session.read(|transcript| transcript.get_turn(turn_id).unwrap().clone());
            let body = project_request(&turn, &self.profile, &turn.options).unwrap().to_vec();
            assert_eq!(String::from_utf8(body).unwrap(), expected_body);
        }
    }

    /// Sends `request` until it is accepted, as a client with retries does.
    pub async fn send_request(
        &mut self,
        request: &ClientRequest,
        reply: &GeneratedReply,
        now: Timestamp,
        error: Option<InjectedError>,
    ) -> Sent {
        self.clock.set_time(now);
        let context =
            RequestContext::local(self.settings.clone(), Dialect::Chat, TenantId(Digest([request.tenant; 16])));
        let transport = ScriptedTransport { reply, next_error: error.into(), last_body: Mutex::default() };
        let body = Bytes::from(request.body.clone());
        let accepted = loop {
            let result = if self.uses_parse_cache {
                self.pipeline.handle_request(&context, &body, &transport).await
            } else {
                let parsed = read::parse_request(Dialect::Chat, &body, MAX_MESSAGES, None, &mut |_| None).unwrap();
                self.pipeline.handle_parsed_request(&context, &parsed.request, &transport).await
            };
            match result.unwrap() {
                PipelineResponse::Accepted(accepted) => break accepted,
                PipelineResponse::Refused(_) => {}
                PipelineResponse::Forwarded(_) => panic!("the pipeline fell back to the client's bytes"),
            }
        };

        let (session, _) = accepted.recorder.get_ids().expect("the request has no session");
        accepted.recorder.record_response(accepted.response).await;
        let (turn, body) = (accepted.turn, transport.last_body.into_inner().unwrap());
        self.accepted_turns.push((session, turn.id, body.clone()));
        let message_ids = turn.request.messages.iter().map(|message| message.id.0);
        Sent { body, session, ids: message_ids.chain([session.0, turn.id.0, turn.lineage.root_turn_id.0]).collect() }
    }
}

impl Transport for ScriptedTransport<'_> {
    type Response = DecodedResponse;

    async fn send_request(
        &self,
        _: &Peer,
        body: OutboundBody<'_>,
    ) -> Result<UpstreamReply<DecodedResponse>, ProxyError> {
        let OutboundBody::Projected { turn, projection } = body else { panic!("the request was not projected") };
        let (dialect, body) = (turn.target.dialect, String::from_utf8(projection.to_vec()).unwrap());
        if let Some(error) = self.next_error.lock().unwrap().take() {
            let body = match error {
                InjectedError::Unknown => "The request is not valid.",
                InjectedError::Overflow => "context_length_exceeded",
            };
            let (head, ()) = http::Response::builder().status(400).body(()).unwrap().into_parts();
            return Ok(UpstreamReply::Refused(ErrorResponse { head, body: body.into(), dialect }));
        }
        let response = if turn.lineage.issuer == Issuer::Summary {
            let summary = read::build_text_message(dialect, Role::Assistant, &write_summary(&body));
            DecodedResponse { choices: vec![(summary, FinishStatus::Finished)], ..DecodedResponse::default() }
        } else {
            build_response(self.reply, dialect)
        };
        *self.last_body.lock().unwrap() = body;
        Ok(UpstreamReply::Accepted { status: StatusCode::OK, response })
    }

    async fn decode_response(
        &self,
        _: &Peer,
        response: DecodedResponse,
        _: Dialect,
        _: &UsageRules,
    ) -> Option<DecodedResponse> {
        Some(response)
    }
}

fn build_response(reply: &GeneratedReply, dialect: Dialect) -> DecodedResponse {
    let message = &reply.message;
    let body = if dialect == Dialect::Chat {
        json!({"choices": [{"index": 0, "message": message.json(false, true), "finish_reason": "stop"}]})
    } else {
        let thinking = json!({"type": "thinking", "thinking": message.reasoning, "signature": "c2VhbA=="});
        let visible = match &message.call_id {
            Some(id) => {
                json!({"type": "tool_use", "id": id, "name": "look", "input": {"for": message.text, "depth": 2}})
            }
            None => json!({"type": "text", "text": message.text}),
        };
        json!({"type": "message", "role": "assistant", "content": [thinking, visible], "stop_reason": "end_turn"})
    };
    let mut response = reply::decode_json_body(dialect, &body.to_string().into(), &UsageRules::default()).unwrap();
    if !reply.is_complete {
        response.choices[0].1 = FinishStatus::Partial;
    }
    response
}
