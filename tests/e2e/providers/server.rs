//! The mock's HTTP server: routing, request handling, and the control endpoints under `/mock`.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use http::request::Parts;
use http::{Method, StatusCode, header};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::cache::{BYTES_PER_TOKEN, Cache};
use super::prompt::{ProviderRequest, RenderedPrompt, ResponseContext, chain_hash};
use super::rules::{ChatUsage, Rejection, Rules, ValidationResult, Violation};
use super::signatures::{SignatureRegistry, SignedReasoning};
use super::{ModelReply, RequestRecord, ScriptInput, Usage, as_str, generate_id};
use super::{chat, chat_reply, messages, messages_reply, responses, responses_reply};

pub struct ProviderState {
    name: &'static str,
    pub window: Option<usize>,
    pub script: Box<dyn FnMut(&ScriptInput) -> ModelReply + Send>,
    pub next: Option<ModelReply>,
    pub cache: Cache,
    pub log: Vec<RequestRecord>,
    signatures: SignatureRegistry,
}

struct DialectHandler {
    parse_request: fn(&ProviderRequest) -> ValidationResult<RenderedPrompt>,
    overflow_violation: Violation,
    uses_breakpoints: bool,
    build_body: fn(&ResponseContext) -> Value,
    build_events: fn(&ResponseContext) -> Vec<String>,
}

const CHAT: DialectHandler = DialectHandler {
    parse_request: chat::parse_request,
    overflow_violation: Violation::Overflow,
    uses_breakpoints: false,
    build_body: chat_reply::build_body,
    build_events: chat_reply::build_events,
};
const MESSAGES: DialectHandler = DialectHandler {
    parse_request: messages::parse_request,
    overflow_violation: Violation::Overflow,
    uses_breakpoints: true,
    build_body: messages_reply::build_body,
    build_events: messages_reply::build_events,
};
const RESPONSES: DialectHandler = DialectHandler {
    parse_request: responses::parse_request,
    overflow_violation: Violation::InputOverflow,
    uses_breakpoints: false,
    build_body: responses_reply::build_body,
    build_events: responses_reply::build_events,
};

type SharedState = Arc<Mutex<ProviderState>>;

/// Serves `provider` on `listener` until the returned sender is dropped.
pub fn spawn(listener: std::net::TcpListener, provider: SharedState) -> io::Result<oneshot::Sender<()>> {
    let app = Router::new()
        .route("/mock/log", get(async |State(provider): State<SharedState>| Json(provider.lock().log.clone())))
        .route("/mock/next", post(set_next))
        .route("/mock/recorded", post(set_recorded))
        .fallback(async |State(provider): State<SharedState>, head: Parts, body: Bytes| {
            provider.lock().serve(&head, &body)
        })
        .layer(DefaultBodyLimit::disable())
        .with_state(provider);
    listener.set_nonblocking(true)?;
    let (stop, stopped) = oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("failed to build the Tokio runtime");
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).expect("failed to register the listener");
            let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap_or_default());
            tokio::spawn(axum::serve(listener, app).into_future());
            stopped.await.unwrap_or_default();
        });
    });
    Ok(stop)
}

async fn set_next(State(provider): State<SharedState>, body: String) -> Result<(), (StatusCode, String)> {
    let reply = serde_json::from_str(&body).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    provider.lock().next = Some(reply);
    Ok(())
}

async fn set_recorded(State(provider): State<SharedState>, body: String) {
    provider.lock().next = Some(ModelReply::from_chat_response(&body));
}

impl ProviderState {
    pub fn new(name: &'static str) -> Self {
        let script = Box::new(ModelReply::tool_loop);
        Self {
            name,
            window: None,
            script,
            next: None,
            cache: Cache::default(),
            log: vec![],
            signatures: SignatureRegistry::default(),
        }
    }

    fn serve(&mut self, head: &Parts, bytes: &[u8]) -> Response {
        let to_text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut record = RequestRecord {
            path: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            headers: head.headers.iter().map(|(name, value)| (name.to_string(), to_text(value.as_bytes()))).collect(),
            body: to_text(bytes),
            ..RequestRecord::default()
        };
        let response = self.handle_request(head, bytes, &mut record).unwrap_or_else(|Rejection { status, body }| {
            record.error = Some(body.clone());
            (StatusCode::from_u16(status).expect("invalid HTTP status in rules.toml"), Json(body)).into_response()
        });
        record.status = response.status().as_u16();
        self.log.push(record);
        response
    }

    fn handle_request(&mut self, head: &Parts, bytes: &[u8], record: &mut RequestRecord) -> ValidationResult<Response> {
        let body = &serde_json::from_slice::<Value>(bytes).unwrap_or_default();
        let model = as_str(&body["model"]);
        let rules = &Rules::for_model(self.name, model);
        let endpoint = match_endpoint(rules, head)?;
        let key = ["authorization", "x-api-key", "api-key"].iter().find_map(|name| record.headers.get(*name));
        rules.reject_if(rules.needs_key && key.is_none(), Violation::NoKey, &[])?;
        rules.require(body.is_object(), "We could not parse the JSON body of your request.")?;
        rules.require(!model.is_empty(), "you must provide a model parameter")?;

        let request = ProviderRequest { body, headers: &head.headers, rules, signatures: &self.signatures };
        let dialect = match endpoint {
            "messages/count_tokens" => {
                return Ok(
                    Json(json!({"input_tokens": messages::parse_prompt(&request)?.token_count()})).into_response()
                );
            }
            "messages" => MESSAGES,
            "responses" => RESPONSES,
            _ => CHAT,
        };
        let prompt = &(dialect.parse_request)(&request)?;
        let (tokens, window) = (prompt.token_count(), self.window.unwrap_or(usize::MAX));
        rules.reject_if(
            tokens > window,
            dialect.overflow_violation,
            &[&tokens, &window, &tokens.saturating_sub(window)],
        )?;

        let scope = chain_hash(chain_hash(0, model), key.map_or("", String::as_str));
        let mut usage = match rules.cache.usage {
            ChatUsage::None => Usage { prompt: tokens, ..Usage::default() },
            _ if dialect.uses_breakpoints => self.cache.lookup_at_breakpoints(scope, prompt, &rules.cache),
            _ => self.cache.lookup_automatic(scope, prompt, &rules.cache),
        };
        let (id, reply) = (&generate_id("", 24), &self.generate_reply(body, prompt, rules));
        usage.output = json!(reply).to_string().len() / BYTES_PER_TOKEN;
        let signature = reply.reasoning.clone().map(|reasoning| {
            self.signatures.issue(SignedReasoning { reply_id: id.clone(), reasoning, binding: prompt.binding.clone() })
        });
        let signed_reasoning = reply.reasoning.as_deref().zip(signature.as_deref());
        let context = ResponseContext { body, rules, prompt, reply, usage, signed_reasoning, id };
        let response = if body["stream"] == true {
            let events = (dialect.build_events)(&context).into_iter().take(reply.truncate_after.unwrap_or(usize::MAX));
            let stream = Body::from_stream(futures_util::stream::iter(events.map(Ok::<_, Infallible>)));
            ([(header::CONTENT_TYPE, "text/event-stream")], stream).into_response()
        } else {
            Json((dialect.build_body)(&context)).into_response()
        };
        (record.usage, record.reply, record.signature) = (usage, Some(reply.clone()), signature);
        Ok(response)
    }

    fn generate_reply(&mut self, body: &Value, prompt: &RenderedPrompt, rules: &Rules) -> ModelReply {
        let script_input = ScriptInput { body, tools: &prompt.tools, results: &prompt.results };
        let mut reply = self.next.take().unwrap_or_else(|| (self.script)(&script_input));
        for call in reply.calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = generate_id(&rules.call_id.prefix, rules.call_id.random);
        }
        let reasoning = reply.reasoning.take().unwrap_or_else(|| generate_id("Let me weigh the option called ", 16));
        reply.reasoning = Some(reasoning).filter(|reasoning| prompt.thinking && !reasoning.is_empty());
        reply
    }
}

fn match_endpoint<'a>(rules: &'a Rules, head: &Parts) -> ValidationResult<&'a str> {
    let path = head.uri.path();
    let matches_path =
        |endpoint: &&String| ["/v1", &rules.base].iter().any(|base| path == format!("{base}/{endpoint}"));
    let endpoint = rules.endpoints.iter().find(matches_path).filter(|_| head.method == Method::POST);
    endpoint.map(String::as_str).ok_or_else(|| {
        let message = format!("Invalid URL ({} {path})", head.method);
        Rejection { status: 404, body: json!({"error": {"message": message, "type": "invalid_request_error"}}) }
    })
}
