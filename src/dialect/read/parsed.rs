//! The result of parsing a request body.

use std::sync::Arc;

use super::entries::SourceEntry;
use crate::json::{Json, JsonSyntaxError};
use crate::transcript::{CacheBreakpoint, Dialect, RequestField, RequestFieldValue, Tool, WireMessage};

/// A request body, split into messages, tools and other fields. It holds no reference to the body's buffer.
#[derive(Clone, Debug)]
pub struct ParsedRequest {
    pub dialect: Dialect,
    /// The model that the client requested, or an empty string if it named none.
    pub model: String,
    /// The client requested a streamed response.
    pub is_streaming: bool,
    /// All top-level fields, in the client's order.
    pub fields: Arc<[RequestField]>,
    /// The system messages that precede every other message.
    pub system: Vec<Arc<WireMessage>>,
    /// The first element of `system` came from a top-level field.
    pub is_system_top_level: bool,
    pub tools: Arc<[Arc<Tool>]>,
    pub messages: Vec<Arc<WireMessage>>,
    pub breakpoints: Vec<CacheBreakpoint>,
}

/// A request with the source bytes of each message and tool, against which the next request is compared.
#[derive(Debug)]
pub struct CachedRequest {
    pub request: ParsedRequest,
    /// The hashes of the first few messages that had to be parsed. A cache indexes this request by them.
    pub message_hashes: Vec<u64>,
    pub(super) sources: SourceEntries,
}

/// A request's entries, grouped by the top-level field that contained them.
#[derive(Debug, Default)]
pub(super) struct SourceEntries {
    /// The top-level system text: at most one entry.
    pub system: Vec<Arc<SourceEntry<WireMessage>>>,
    /// A string given in place of the history: at most one entry.
    pub prompt: Vec<Arc<SourceEntry<WireMessage>>>,
    pub messages: Vec<Arc<SourceEntry<WireMessage>>>,
    pub tools: Vec<Arc<SourceEntry<Tool>>>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RequestParseError {
    #[error(transparent)]
    Malformed(#[from] JsonSyntaxError),
    /// The body is valid JSON, but not a request in the expected dialect.
    #[error("{0}")]
    InvalidShape(String),
    #[error("the request has more than the limit of {0} messages")]
    TooManyMessages(usize),
}

impl ParsedRequest {
    /// Creates a request that has no system text and no messages.
    pub fn without_messages(dialect: Dialect, fields: Arc<[RequestField]>, tools: Arc<[Arc<Tool>]>) -> Self {
        Self {
            dialect,
            model: RequestField::find_value(&fields, "model").and_then(Json::to_text).unwrap_or_default().into_owned(),
            is_streaming: requests_stream(&fields),
            fields,
            system: Vec::new(),
            is_system_top_level: false,
            tools,
            messages: Vec::new(),
            breakpoints: Vec::new(),
        }
    }

    pub fn get_field(&self, key: &str) -> Option<&Json> {
        RequestField::find_value(&self.fields, key)
    }
}

/// Returns whether the top-level `fields` of a request ask for a streamed response.
pub fn requests_stream(fields: &[RequestField]) -> bool {
    RequestField::find_value(fields, "stream").and_then(Json::deserialize_as) == Some(true)
}

impl CachedRequest {
    /// Returns the bytes that this keeps allocated, some of which a transcript or another request may share.
    pub fn memory_bytes(&self) -> usize {
        let SourceEntries { system, prompt, messages, tools } = &self.sources;
        let field_bytes = |field: &RequestField| match &field.value {
            RequestFieldValue::Json(value) => size_of::<RequestField>() + field.key.bytes().len() + value.bytes().len(),
            _ => size_of::<RequestField>(),
        };
        size_of::<Self>()
            + self.request.fields.iter().map(field_bytes).sum::<usize>()
            + system.iter().chain(prompt).chain(messages).map(|entry| entry.memory_bytes()).sum::<usize>()
            + tools.iter().map(|entry| entry.memory_bytes()).sum::<usize>()
    }
}
