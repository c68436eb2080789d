mod bodies;
mod fast_path;
mod metadata;
mod neutral;

use std::sync::Arc;

use super::{CachedRequest, RequestParseError};
use crate::json::Json;
use crate::transcript::{Dialect, WireMessage};

fn parse_json(source: &str) -> Json {
    Json::parse(source.to_owned()).unwrap()
}

fn parse_test_message(dialect: Dialect, source: &str) -> WireMessage {
    super::parse_message(dialect, parse_json(source))
}

fn try_parse_body(
    dialect: Dialect,
    body: &str,
    initial_candidate: Option<&Arc<CachedRequest>>,
) -> Result<Arc<CachedRequest>, RequestParseError> {
    super::parse_request(dialect, &body.to_owned().into(), 1000, initial_candidate.cloned(), &mut |_| None)
        .map(Arc::new)
}

fn parse_body(dialect: Dialect, body: &str) -> Arc<CachedRequest> {
    try_parse_body(dialect, body, None).unwrap()
}

fn list_json_sources(messages: &[Arc<WireMessage>]) -> Vec<String> {
    messages.iter().map(|message| message.to_json().to_source().into_owned()).collect()
}
