//! Decodes Messages events, in which each content block has a start event, deltas and a stop event.

use std::collections::BTreeMap;

use crate::dialect::reply::ProviderError;
use crate::dialect::reply::buffers::{PartialObject, TextBuffers};
use crate::dialect::reply::decoder::{
    DecodedChoice, StreamDecoder, StreamStatus, get_elements, get_number, get_object, get_string,
};
use crate::dialect::reply::delta::{DeltaKind, PAUSE_REASON, PartId, StopReason, StreamDelta, parse_arguments};
use crate::json::{Json, Object};

/// The members of a block that arrive in fragments. A delta uses the same key.
const STREAMED_MEMBERS: [(&str, Option<DeltaKind>); 4] =
    [("text", Some(DeltaKind::Text)), ("thinking", Some(DeltaKind::Reasoning)), ("signature", None), ("content", None)];

#[derive(Default)]
pub struct MessagesDecoder {
    has_started: bool,
    blocks: BTreeMap<u64, PartialBlock>,
    pending_stop: Option<StopReason>,
    stop: Option<StopReason>,
}

#[derive(Default)]
struct PartialBlock {
    partial: PartialObject,
    /// The buffer for the JSON text of a tool call's `input`.
    input: Option<PartId>,
    citations: Vec<Json>,
}

pub fn parse_stop_reason(reason: &str) -> StopReason {
    match reason {
        "max_tokens" | "model_context_window_exceeded" => StopReason::Length,
        "refusal" | "schema_enforcement_failed" => StopReason::Filter,
        PAUSE_REASON => StopReason::Paused,
        _ => StopReason::Finished,
    }
}

pub fn build_assistant_message(content: Json) -> Json {
    Object::new().with("role", "assistant").with("content", content).into()
}

impl StreamDecoder for MessagesDecoder {
    fn decode_event(&mut self, event: &Object, buffers: &mut TextBuffers) -> Result<StreamStatus, ProviderError> {
        let index = get_number(event, "index").unwrap_or(0);
        match (event.get_text("type").as_deref(), self.blocks.get_mut(&index)) {
            (Some("message_start"), _) => {
                self.has_started = true;
                let message = get_object(event, "message");
                for (index, block) in (0..).zip(get_elements(&message, "content")) {
                    self.blocks
                        .entry(index)
                        .insert_entry(PartialBlock::start(block.to_object(), buffers))
                        .get_mut()
                        .finish(buffers);
                }
                self.read_stop_reason(&message);
            }
            (Some("content_block_start"), _) => {
                self.blocks.insert(index, PartialBlock::start(get_object(event, "content_block"), buffers));
            }
            (Some("content_block_delta"), Some(block)) => block.apply_delta(&get_object(event, "delta"), buffers),
            (Some("content_block_delta"), None) => {
                return Err(ProviderError::bad_gateway(
                    "upstream_unreadable",
                    "the upstream sent a delta for a block that has no start event",
                ));
            }
            (Some("content_block_stop"), Some(block)) => block.finish(buffers),
            (Some("message_delta"), _) => self.read_stop_reason(&get_object(event, "delta")),
            (Some("message_stop"), _) => {
                self.stop = self.pending_stop.or(Some(StopReason::Finished));
                return Ok(StreamStatus::Complete);
            }
            _ => {}
        }
        Ok(StreamStatus::InProgress)
    }

    fn stop_reason(&self) -> Option<StopReason> {
        self.stop
    }

    fn build_choices(&self, buffers: &TextBuffers) -> Vec<DecodedChoice> {
        if !self.has_started && self.blocks.is_empty() {
            return Vec::new();
        }
        let content = Json::from_elements(self.blocks.values().map(|block| block.to_json(buffers)));
        vec![DecodedChoice { json: build_assistant_message(content), stop: self.stop }]
    }
}

impl MessagesDecoder {
    fn read_stop_reason(&mut self, object: &Object) {
        self.pending_stop =
            object.get_text("stop_reason").map(|reason| parse_stop_reason(&reason)).or(self.pending_stop);
    }
}

impl PartialBlock {
    fn start(start: Object, buffers: &mut TextBuffers) -> Self {
        buffers.has_structural_change = true;
        let is_call = start.get("type").is_some_and(|kind| kind.equals_str("tool_use"));
        let call = get_string(&start, "id").zip(get_string(&start, "name")).filter(|_| is_call);
        let input = call.map(|(id, name)| buffers.create(Some(DeltaKind::Call { id: id.clone(), name: name.clone() })));
        let mut block =
            Self { partial: PartialObject::new(start.clone()), input, citations: get_elements(&start, "citations") };
        block.append_fragments(&start, buffers);
        block
    }

    fn append_fragments(&mut self, fragments: &Object, buffers: &mut TextBuffers) {
        for (key, kind) in STREAMED_MEMBERS {
            if let Some(fragment) = get_string(fragments, key) {
                self.partial.append_member(key, fragment, kind, buffers);
            }
        }
    }

    fn apply_delta(&mut self, delta: &Object, buffers: &mut TextBuffers) {
        self.append_fragments(delta, buffers);
        if let Some(fragment) = get_string(delta, "partial_json") {
            let input = *self.input.get_or_insert_with(|| buffers.create(None));
            buffers.append(input, fragment);
        }
        if let Some(citation) = delta.get_non_empty("citation") {
            self.citations.push(citation.clone());
            buffers.has_structural_change = true;
        }
        let skipped_keys = ["type", "text", "thinking", "signature", "content", "partial_json", "citation"];
        self.partial.merge(delta, &skipped_keys, buffers);
    }

    fn finish(&mut self, buffers: &mut TextBuffers) {
        let Some(input) = self.input else { return };
        if let Some(complete_input) = self.partial.members.get_non_empty("input").filter(|_| buffers.is_empty(input)) {
            buffers.extend(input, Json::from_value(&complete_input.to_source()).inner_bytes());
        }
        buffers.emit(StreamDelta::Done(input));
    }

    /// Truncated input does not parse as an object, so the block then keeps the empty object from its start event.
    fn to_json(&self, buffers: &TextBuffers) -> Json {
        self.partial
            .to_object(buffers)
            .with_optional("input", self.input.and_then(|input| parse_arguments(&buffers.to_string_json(input))))
            .with_optional(
                "citations",
                (!self.citations.is_empty()).then(|| Json::from_elements(self.citations.clone())),
            )
            .into()
    }
}
