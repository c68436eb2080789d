//! Encodes a translated reply as Responses. Each block becomes one output item.

use std::io::Write;

use crate::dialect::new_typed_object;
use crate::dialect::reply::ProviderError;
use crate::dialect::reply::delta::{PAUSE_REASON, StopReason};
use crate::dialect::reply::encoder::{
    DeltaTemplate, KEEP_ALIVE_COMMENT, OutputBlock, OutputCall, OutputKind, ResponseEncoder, TranslatedReply,
    write_event,
};
use crate::dialect::reply::usage::write_usage;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Usage};

/// The request parameters that a response repeats, each with its default.
const ECHOED_PARAMETERS: [(&str, &str); 7] = [
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("temperature", "null"),
    ("tool_choice", "\"auto\""),
    ("top_p", "null"),
];

#[derive(Default)]
pub struct ResponsesEncoder {
    /// The delta event up to its sequence number.
    delta_template: DeltaTemplate,
    sequence_number: u64,
}

/// The names used in the events for a block's text.
struct EventNames {
    /// The part of the event type between `response.` and `.delta` or `.done`.
    text: &'static str,
    /// The key of the complete text in the `.done` event.
    key: &'static str,
    /// For text inside a part of its item: the event type of the part, and the key of its index.
    part: Option<(&'static str, &'static str)>,
}

impl EventNames {
    fn for_block(block: &OutputBlock) -> Self {
        let content = Some(("content_part", "content_index"));
        let (text, key, part) = match block.output_kind {
            OutputKind::Text => ("output_text", "text", content),
            OutputKind::Refusal => ("refusal", "refusal", content),
            OutputKind::Reasoning => {
                ("reasoning_summary_text", "text", Some(("reasoning_summary_part", "summary_index")))
            }
            OutputKind::Call(OutputCall { free_form: true, .. }) => ("custom_tool_call_input", "input", None),
            OutputKind::Call(_) => ("function_call_arguments", "arguments", None),
        };
        Self { text, key, part }
    }
}

impl ResponsesEncoder {
    fn write_sequenced(&mut self, object: Object, output: &mut Vec<u8>) {
        write_event(object.with("sequence_number", Json::from_value(&self.sequence_number)), output);
        self.sequence_number += 1;
    }

    fn write_item_event(&mut self, stage: &str, reply: &TranslatedReply, item: Object, output: &mut Vec<u8>) {
        let event = new_typed_object(&format!("response.output_item.{stage}"))
            .with("output_index", Json::from_value(&reply.last_index()));
        self.write_sequenced(event.with("item", item), output);
    }

    fn write_part_event(&mut self, stage: &str, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>) {
        if let Some((kind, _)) = EventNames::for_block(block).part {
            self.write_sequenced(build_item_event(kind, stage, reply, block).with("part", build_part(block)), output);
        }
    }
}

impl ResponseEncoder for ResponsesEncoder {
    fn start(&mut self, reply: &TranslatedReply, output: &mut Vec<u8>) {
        let response = Json::from(build_response(reply, "in_progress", &[]));
        self.write_sequenced(new_typed_object("response.created").with("response", &response), output);
        self.write_sequenced(new_typed_object("response.in_progress").with("response", response), output);
    }

    fn open_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>) {
        self.write_item_event("added", reply, build_item(reply, reply.last_index(), block, false), output);
        self.write_part_event("added", reply, block, output);
        let delta = build_text_event("delta", reply, block).with("delta", DeltaTemplate::PLACEHOLDER);
        self.delta_template = DeltaTemplate::from_sample(|output| write_event(delta, output));
        self.delta_template.suffix = b"\",\"sequence_number\":".into();
    }

    fn append_text(&mut self, text: &[u8], output: &mut Vec<u8>) {
        self.delta_template.write(text, output);
        let _infallible = write!(output, "{}}}\n\n", self.sequence_number);
        self.sequence_number += 1;
    }

    fn close_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>) {
        self.write_sequenced(
            build_text_event("done", reply, block).with(EventNames::for_block(block).key, block.to_string_json()),
            output,
        );
        self.write_part_event("done", reply, block, output);
        self.write_item_event("done", reply, build_item(reply, reply.last_index(), block, true), output);
    }

    fn end(&mut self, reply: &TranslatedReply, stop: StopReason, usage: &Usage, output: &mut Vec<u8>) {
        let kind = if stop == StopReason::Finished { "response.completed" } else { "response.incomplete" };
        self.write_sequenced(new_typed_object(kind).with("response", self.write_body(reply, stop, usage)), output);
    }

    /// Writes both `error` and `response.failed`, because some clients handle only one of them.
    fn fail(&mut self, reply: &TranslatedReply, failure: &ProviderError, output: &mut Vec<u8>) {
        let code = match (failure.status, failure.code.as_deref()) {
            (429, None | Some("rate_limit_error")) => "rate_limit_exceeded",
            (_, code) => code.unwrap_or("server_error"),
        };
        let error = failure.to_openai_object().with("code", code);
        self.write_sequenced(error.clone().with("type", "error").with("error", error.clone()), output);
        self.write_sequenced(
            new_typed_object("response.failed")
                .with("response", build_response(reply, "failed", &[]).with("error", error)),
            output,
        );
    }

    fn write_body(&self, reply: &TranslatedReply, stop: StopReason, usage: &Usage) -> Json {
        let reason = match stop {
            StopReason::Finished => None,
            StopReason::Length => Some("max_output_tokens"),
            StopReason::Filter => Some("content_filter"),
            StopReason::Paused => Some(PAUSE_REASON),
        };
        build_response(reply, if reason.is_some() { "incomplete" } else { "completed" }, &reply.blocks)
            .with_optional("incomplete_details", reason.map(|reason| Object::new().with("reason", reason)))
            .with_optional(
                "usage",
                usage.prompt_tokens.or(usage.output_tokens).map(|_| write_usage(Dialect::Responses, usage)),
            )
            .into()
    }

    fn ping(&self) -> &'static [u8] {
        KEEP_ALIVE_COMMENT
    }
}

fn build_response(reply: &TranslatedReply, status: &str, blocks: &[OutputBlock]) -> Object {
    let client = &reply.client;
    let output = blocks.iter().enumerate().map(|(index, block)| build_item(reply, index, block, true).into());
    let response = Object::new()
        .with("id", client.response_id().as_str())
        .with("object", "response")
        .with("created_at", Json::from_value(&client.created_at))
        .with("status", status)
        .with("model", &reply.model)
        .with("output", Json::from_elements(output))
        .with("error", Json::NULL)
        .with("incomplete_details", Json::NULL)
        .with("usage", Json::NULL)
        .with(
            "tools",
            Json::from_elements(client.tools.iter().filter(|tool| !tool.has_credential).map(|tool| tool.json.clone())),
        );
    ECHOED_PARAMETERS.into_iter().fold(response, |response, (key, default)| {
        response.with(key, client.get_field(key).cloned().unwrap_or(Json::from_static(default)))
    })
}

fn derive_item_id(reply: &TranslatedReply, index: usize, block: &OutputBlock) -> Json {
    let prefix = match block.output_kind {
        OutputKind::Text | OutputKind::Refusal => "msg_",
        OutputKind::Reasoning => "rs_",
        OutputKind::Call(OutputCall { free_form: true, .. }) => "ctc_",
        OutputKind::Call(_) => "fc_",
    };
    reply.client.derive_id(prefix, index)
}

fn build_item(reply: &TranslatedReply, index: usize, block: &OutputBlock, is_done: bool) -> Object {
    let build_parts = || Json::from_elements(is_done.then(|| build_part(block).into()));
    let status = match (is_done, block.is_truncated) {
        (false, _) => "in_progress",
        (true, false) => "completed",
        (true, true) => "incomplete",
    };
    let item = match &block.output_kind {
        OutputKind::Text | OutputKind::Refusal => {
            new_typed_object("message").with("role", "assistant").with("content", build_parts())
        }
        OutputKind::Reasoning => new_typed_object("reasoning").with("summary", build_parts()),
        OutputKind::Call(call) => new_typed_object(if call.free_form { "custom_tool_call" } else { "function_call" })
            .with("call_id", &call.id)
            .with_optional("namespace", call.namespace.as_ref())
            .with("name", &call.name)
            .with(EventNames::for_block(block).key, block.to_string_json()),
    };
    let status = (!matches!(block.output_kind, OutputKind::Reasoning)).then_some(status);
    item.with("id", derive_item_id(reply, index, block)).with_optional("status", status)
}

fn build_part(block: &OutputBlock) -> Object {
    match block.output_kind {
        OutputKind::Refusal => new_typed_object("refusal").with("refusal", block.to_string_json()),
        OutputKind::Reasoning => new_typed_object("summary_text").with("text", block.to_string_json()),
        _ => new_typed_object("output_text")
            .with("text", block.to_string_json())
            .with("annotations", Json::from_elements([])),
    }
}

/// Builds the common members of an event for the last item.
fn build_item_event(kind: &str, stage: &str, reply: &TranslatedReply, block: &OutputBlock) -> Object {
    let mut event = new_typed_object(&format!("response.{kind}.{stage}"))
        .with("item_id", derive_item_id(reply, reply.last_index(), block))
        .with("output_index", Json::from_value(&reply.last_index()));
    if let Some((_, index)) = EventNames::for_block(block).part {
        event.set(index, Json::from_value(&0));
    }
    event
}

fn build_text_event(stage: &str, reply: &TranslatedReply, block: &OutputBlock) -> Object {
    let logprobs = matches!(block.output_kind, OutputKind::Text).then(|| Json::from_elements([]));
    build_item_event(EventNames::for_block(block).text, stage, reply, block).with_optional("logprobs", logprobs)
}
