//! Encodes a translated reply as Messages.

use crate::dialect::new_typed_object;
use crate::dialect::reply::ProviderError;
use crate::dialect::reply::delta::{PAUSE_REASON, StopReason, has_truncated_json, parse_arguments};
use crate::dialect::reply::encoder::{
    DeltaTemplate, OutputBlock, OutputKind, ResponseEncoder, TranslatedReply, write_event,
};
use crate::dialect::reply::usage::write_usage;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Usage};

#[derive(Default)]
pub struct MessagesEncoder {
    delta_template: DeltaTemplate,
}

impl ResponseEncoder for MessagesEncoder {
    fn start(&mut self, reply: &TranslatedReply, output: &mut Vec<u8>) {
        // The other dialects report usage at the end, so all counts are sent in `message_delta`.
        write_event(
            new_typed_object("message_start").with("message", build_message(reply, Json::NULL, &Usage::default())),
            output,
        );
    }

    fn open_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>) {
        write_event(
            build_block_event("content_block_start", reply).with("content_block", build_content_block(block)),
            output,
        );
        let (kind, key) = match block.output_kind {
            OutputKind::Text | OutputKind::Refusal => ("text_delta", "text"),
            OutputKind::Reasoning => ("thinking_delta", "thinking"),
            OutputKind::Call(_) => ("input_json_delta", "partial_json"),
        };
        let delta = build_block_event("content_block_delta", reply)
            .with("delta", new_typed_object(kind).with(key, DeltaTemplate::PLACEHOLDER));
        self.delta_template = DeltaTemplate::from_sample(|output| write_event(delta, output));
    }

    fn append_text(&mut self, text: &[u8], output: &mut Vec<u8>) {
        self.delta_template.write(text, output);
    }

    fn close_block(&mut self, reply: &TranslatedReply, _: &OutputBlock, output: &mut Vec<u8>) {
        write_event(build_block_event("content_block_stop", reply), output);
    }

    fn end(&mut self, reply: &TranslatedReply, stop: StopReason, usage: &Usage, output: &mut Vec<u8>) {
        // The SDKs parse streamed input leniently, so after `tool_use` an agent would run a truncated call.
        let is_truncated_call = |block: &OutputBlock| block.is_call() && has_truncated_json(&block.to_string_json());
        let stop = match stop {
            StopReason::Finished if reply.blocks.iter().any(is_truncated_call) => StopReason::Length,
            _ => stop,
        };
        let delta = Object::new().with("stop_reason", to_stop_reason(reply, stop)).with("stop_sequence", Json::NULL);
        write_event(
            new_typed_object("message_delta").with("delta", delta).with("usage", write_usage(Dialect::Messages, usage)),
            output,
        );
        write_event(new_typed_object("message_stop"), output);
    }

    fn fail(&mut self, _: &TranslatedReply, failure: &ProviderError, output: &mut Vec<u8>) {
        write_event(Dialect::Messages.format().write_error(failure), output);
    }

    fn write_body(&self, reply: &TranslatedReply, stop: StopReason, usage: &Usage) -> Json {
        build_message(reply, to_stop_reason(reply, stop), usage).into()
    }

    fn ping(&self) -> &'static [u8] {
        b"event: ping\ndata: {\"type\":\"ping\"}\n\n"
    }
}

fn build_block_event(kind: &str, reply: &TranslatedReply) -> Object {
    new_typed_object(kind).with("index", Json::from_value(&reply.last_index()))
}

fn build_message(reply: &TranslatedReply, stop_reason: Json, usage: &Usage) -> Object {
    new_typed_object("message")
        .with("id", reply.client.derive_id("msg_", 0))
        .with("role", "assistant")
        .with("model", &reply.model)
        .with("content", Json::from_elements(reply.blocks.iter().map(|block| build_content_block(block).into())))
        .with("stop_reason", stop_reason)
        .with("stop_sequence", Json::NULL)
        .with("usage", write_usage(Dialect::Messages, usage))
}

fn build_content_block(block: &OutputBlock) -> Object {
    match &block.output_kind {
        OutputKind::Text | OutputKind::Refusal => new_typed_object("text").with("text", block.to_string_json()),
        OutputKind::Reasoning => {
            new_typed_object("thinking").with("thinking", block.to_string_json()).with("signature", "")
        }
        OutputKind::Call(call) => {
            // `input` must be an object. Replacing invalid arguments with an empty one would look like a valid
            // call.
            let wrap_invalid = || {
                Object::new().with_optional("INVALID_JSON", (!block.text.is_empty()).then(|| block.to_string_json()))
            };
            let input = parse_arguments(&block.to_string_json()).unwrap_or_else(|| wrap_invalid().into());
            new_typed_object("tool_use").with("id", &call.id).with("name", &call.name).with("input", input)
        }
    }
}

fn to_stop_reason(reply: &TranslatedReply, stop: StopReason) -> Json {
    Json::from(match stop {
        StopReason::Finished if reply.has_calls() => "tool_use",
        StopReason::Finished if !reply.blocks.iter().any(|block| matches!(block.output_kind, OutputKind::Refusal)) => {
            "end_turn"
        }
        StopReason::Finished | StopReason::Filter => "refusal",
        StopReason::Length => "max_tokens",
        StopReason::Paused => PAUSE_REASON,
    })
}
