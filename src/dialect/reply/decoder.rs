//! The interface that assembles a dialect's stream events into messages and reports them as deltas.

use super::buffers::TextBuffers;
use super::delta::StopReason;
use super::error::ProviderError;
use crate::json::{Json, Object};

pub trait StreamDecoder: Send {
    /// Decodes one event and appends its strings to `buffers`. If the event does anything else, the implementation
    /// must set `buffers.has_structural_change`.
    fn decode_event(&mut self, event: &Object, buffers: &mut TextBuffers) -> Result<StreamStatus, ProviderError>;

    /// Returns the stop reason once the upstream has sent everything that completes a reply.
    fn stop_reason(&self) -> Option<StopReason>;

    /// Handles a stream that is known to be complete, for upstreams that send no stop reason. `default_stop`
    /// applies unless the content shows a truncation.
    fn infer_stop_reason(&mut self, _default_stop: StopReason, _buffers: &mut TextBuffers) {}

    fn build_choices(&self, buffers: &TextBuffers) -> Vec<DecodedChoice>;
}

pub enum StreamStatus {
    InProgress,
    Complete,
}

pub struct DecodedChoice {
    /// The JSON of a wire message.
    pub json: Json,
    pub stop: Option<StopReason>,
}

pub fn get_number(object: &Object, key: &str) -> Option<u64> {
    object.get(key)?.deserialize_as()
}

pub fn get_string<'a>(object: &'a Object, key: &str) -> Option<&'a Json> {
    object.get_non_empty(key).filter(|value| value.is_string())
}

pub fn get_object(object: &Object, key: &str) -> Object {
    object.get(key).map(Json::to_object).unwrap_or_default()
}

pub fn get_elements(object: &Object, key: &str) -> Vec<Json> {
    object.get(key).map(Json::to_elements).unwrap_or_default()
}
