//! Sends the requests of a probe, within its limits.

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode};
use serde_json::Value;
use uuid::Uuid;

use super::ProbeOptions;
use super::request::ProbeRequest;
use crate::config::Secret;
use crate::dialect::reply::{ProviderError, ResponseReader};
use crate::profile::{ModelRules, Refusal};
use crate::transcript::{Dialect, Usage};
use crate::upstream::{OriginalBody, Peer, UpstreamClient, collect_body};

/// A run sends no request that would exceed one of these.
pub const MAX_REQUEST_COUNT: u64 = 70;
pub const MAX_INPUT_TOKENS: u64 = 120_000;

/// The size of a filler word with its space. It estimates the tokens of a request without reported usage.
const BYTES_PER_TOKEN: u64 = 4;
const MAX_ERROR_CHARACTERS: usize = 200;

pub(super) struct ProbeClient {
    upstream: UpstreamClient,
    peer: Peer,
    model: String,
    key: Option<Secret>,
    /// The value of the profile's affinity field or header, which keeps all requests on one cache.
    affinity_key: String,
    pub request_count: u64,
    pub input_tokens: u64,
}

pub(super) struct ProbeReply {
    pub usage: Usage,
    /// `Null` if the reply was streamed.
    pub body: Value,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeFailure {
    /// The upstream rejected this request for its path or its content.
    #[error("{description}")]
    Refused { description: String, refusal: Option<Refusal> },
    /// The failure is no evidence about the request: a rate limit or a network error, for example.
    #[error("{0}")]
    Inconclusive(String),
}

pub(super) type ProbeResult<T = ProbeReply> = Result<T, ProbeFailure>;

impl ProbeClient {
    pub fn new(options: &ProbeOptions) -> Self {
        Self {
            upstream: UpstreamClient::from_env(),
            peer: Peer::new(&options.route, 0),
            model: options.model.clone(),
            key: options.key.clone(),
            affinity_key: Uuid::new_v4().to_string(),
            request_count: 0,
            input_tokens: 0,
        }
    }

    pub async fn send_request(&mut self, request: &ProbeRequest, rules: &ModelRules) -> ProbeResult {
        let (dialect, mut body) = (request.dialect, request.to_body(&self.model, rules));
        if let Some(field) = rules.affinity.field.as_ref().filter(|_| dialect.shares_vendor_with(Dialect::DEFAULT)) {
            body[field] = self.affinity_key.as_str().into();
        }
        let (is_streaming, body) = (body["stream"] == true, Bytes::from(body.to_string()));
        let estimated_tokens = body.len() as u64 / BYTES_PER_TOKEN;
        if self.request_count >= MAX_REQUEST_COUNT || self.input_tokens + estimated_tokens > MAX_INPUT_TOKENS {
            return Err(ProbeFailure::Inconclusive("the probe reached its limit of requests or tokens".into()));
        }
        self.request_count += 1;
        let exchange = self.post_body(dialect, body, rules).await;
        let (status, body) = exchange.map_err(|error| ProbeFailure::Inconclusive(format!("{error:#}")))?;
        if !status.is_success() {
            return Err(self.classify_failure(dialect, status, &body));
        }

        let mut reader = ResponseReader::new(dialect, rules.usage.clone(), None);
        reader.read_body(if is_streaming { "text/event-stream" } else { "application/json" }, &body);
        let response = reader.take_response();
        self.input_tokens += response.usage.prompt_tokens.unwrap_or(estimated_tokens);
        if response.choices.is_empty() && response.usage.prompt_tokens.is_none() {
            return Err(ProbeFailure::Refused {
                description: format!("status {status} without a reply"),
                refusal: None,
            });
        }
        Ok(ProbeReply { usage: response.usage, body: serde_json::from_slice(&body).unwrap_or_default() })
    }

    async fn post_body(
        &self,
        dialect: Dialect,
        bytes: Bytes,
        rules: &ModelRules,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let conventions = dialect.spec().http;
        let mut request = Request::post("/").header("content-type", "application/json");
        let affinity_header = rules.affinity.header.as_deref().map(|name| (name, self.affinity_key.as_str()));
        for (name, value) in affinity_header.into_iter().chain(conventions.version_header) {
            request = request.header(name, value);
        }
        if let Some(key) = &self.key {
            let scheme = if conventions.key_header == "authorization" { "Bearer " } else { "" };
            let value = HeaderValue::try_from(format!("{scheme}{}", key.expose()));
            request = request.header(conventions.key_header, value.context("the key is not a valid header value")?);
        }
        let (head, ()) = request.body(())?.into_parts();
        let body = OriginalBody { bytes, encoding: None };
        let (head, body) = self.upstream.send_original(&self.peer, &head, dialect, &body).await?.into_parts();
        Ok((head.status, collect_body(body, &self.peer).await?))
    }

    fn classify_failure(&self, dialect: Dialect, status: StatusCode, body: &Bytes) -> ProbeFailure {
        let mut message = ProviderError::parse(Some(status.as_u16()), body).message;
        if let Some(key) = &self.key {
            message = message.replace(key.expose(), "[redacted]");
        }
        let description =
            format!("status {}: {:.MAX_ERROR_CHARACTERS$}", status.as_u16(), message.replace(char::is_control, " "));
        match (status.as_u16(), self.peer.route.profile.classify_refusal(dialect, status.as_u16(), body)) {
            (_, Some(Refusal::Overflow { .. })) => ProbeFailure::Inconclusive(description),
            (400 | 404 | 405 | 422 | 501, refusal) | (_, refusal @ Some(_)) => {
                ProbeFailure::Refused { description, refusal }
            }
            _ => ProbeFailure::Inconclusive(description),
        }
    }
}

impl ProbeReply {
    pub fn get_cached_tokens(&self) -> u64 {
        self.usage.cached_tokens.unwrap_or(0)
    }
}

/// Converts a refusal to `Ok(None)`, for a check in which it is evidence.
pub(super) fn allow_refusal(result: ProbeResult) -> ProbeResult<Option<ProbeReply>> {
    match result {
        Err(ProbeFailure::Refused { .. }) => Ok(None),
        other => other.map(Some),
    }
}
