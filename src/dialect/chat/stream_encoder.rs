//! Encodes a translated reply as Chat Completions.

use crate::dialect::reply::ProviderError;
use crate::dialect::reply::delta::{PAUSE_REASON, StopReason};
use crate::dialect::reply::encoder::{
    DeltaTemplate, KEEP_ALIVE_COMMENT, OutputBlock, OutputCall, OutputKind, ResponseEncoder, TranslatedReply,
    write_data,
};
use crate::dialect::reply::usage::write_usage;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Usage};

#[derive(Default)]
pub struct ChatEncoder {
    delta_template: DeltaTemplate,
    call_count: usize,
}

impl ResponseEncoder for ChatEncoder {
    fn start(&mut self, reply: &TranslatedReply, output: &mut Vec<u8>) {
        write_chunk(reply, Object::new().with("role", "assistant").with("content", ""), Json::NULL, output);
    }

    fn open_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>) {
        let delta = match &block.output_kind {
            OutputKind::Call(call) => {
                let indexed = Object::new().with("index", Json::from_value(&self.call_count));
                let delta = |call: Object| Object::new().with("tool_calls", Json::from_elements([call.into()]));
                write_chunk(reply, delta(build_tool_call(indexed.clone(), call, "".into())), Json::NULL, output);
                self.call_count += 1;
                let (kind, input) = get_call_keys(call);
                delta(indexed.with(kind, Object::new().with(input, DeltaTemplate::PLACEHOLDER)))
            }
            OutputKind::Text => Object::new().with("content", DeltaTemplate::PLACEHOLDER),
            OutputKind::Refusal => Object::new().with("refusal", DeltaTemplate::PLACEHOLDER),
            OutputKind::Reasoning => Object::new().with("reasoning_content", DeltaTemplate::PLACEHOLDER),
        };
        self.delta_template = DeltaTemplate::from_sample(|output| write_chunk(reply, delta, Json::NULL, output));
    }

    fn append_text(&mut self, text: &[u8], output: &mut Vec<u8>) {
        self.delta_template.write(text, output);
    }

    fn close_block(&mut self, _: &TranslatedReply, _: &OutputBlock, _: &mut Vec<u8>) {}

    fn end(&mut self, reply: &TranslatedReply, stop: StopReason, usage: &Usage, output: &mut Vec<u8>) {
        write_chunk(reply, Object::new(), to_finish_reason(reply, stop), output);
        let include_usage = reply
            .client
            .get_field("stream_options")
            .and_then(|options| options.get_path("include_usage")?.deserialize_as());
        if let Some(usage) = write_usage_if_known(usage).filter(|_| include_usage == Some(true)) {
            write_data(
                build_envelope(reply, "chat.completion.chunk")
                    .with("choices", Json::from_elements([]))
                    .with("usage", usage),
                output,
            );
        }
        output.extend_from_slice(b"data: [DONE]\n\n");
    }

    fn fail(&mut self, _: &TranslatedReply, failure: &ProviderError, output: &mut Vec<u8>) {
        write_data(Json::from_validated(failure.to_body(Dialect::Chat)), output);
    }

    fn write_body(&self, reply: &TranslatedReply, stop: StopReason, usage: &Usage) -> Json {
        let (mut texts, mut refusals, mut reasoning_texts, mut calls) = (vec![], vec![], vec![], vec![]);
        for block in &reply.blocks {
            match &block.output_kind {
                OutputKind::Text => texts.push(block.to_string_json()),
                OutputKind::Refusal => refusals.push(block.to_string_json()),
                OutputKind::Reasoning => reasoning_texts.push(block.to_string_json()),
                OutputKind::Call(call) => {
                    calls.push(build_tool_call(Object::new(), call, block.to_string_json()).into())
                }
            }
        }
        // Join without a separator, so that the client's copy of the reply matches the transcript.
        let join_texts = |strings: &[Json]| (!strings.is_empty()).then(|| Json::join_strings(strings, ""));
        let empty_content = if calls.is_empty() && refusals.is_empty() { "".into() } else { Json::NULL };
        let message = Object::new()
            .with("role", "assistant")
            .with("content", join_texts(&texts).unwrap_or(empty_content))
            .with_optional("refusal", join_texts(&refusals))
            .with_optional("reasoning_content", join_texts(&reasoning_texts))
            .with_optional("tool_calls", (!calls.is_empty()).then(|| Json::from_elements(calls)));
        let choices = build_choices("message", message, to_finish_reason(reply, stop));
        build_envelope(reply, "chat.completion")
            .with("choices", choices)
            .with_optional("usage", write_usage_if_known(usage))
            .into()
    }

    fn ping(&self) -> &'static [u8] {
        KEEP_ALIVE_COMMENT
    }
}

fn build_envelope(reply: &TranslatedReply, object: &str) -> Object {
    Object::new()
        .with("id", reply.client.derive_id("chatcmpl-", 0))
        .with("object", object)
        .with("created", Json::from_value(&reply.client.created_at))
        .with("model", &reply.model)
}

fn build_choices(key: &str, message: Object, finish_reason: Json) -> Json {
    let choice =
        Object::new().with("index", Json::from_value(&0)).with(key, message).with("finish_reason", finish_reason);
    Json::from_elements([choice.into()])
}

fn write_chunk(reply: &TranslatedReply, delta: Object, finish_reason: Json, output: &mut Vec<u8>) {
    write_data(
        build_envelope(reply, "chat.completion.chunk").with("choices", build_choices("delta", delta, finish_reason)),
        output,
    );
}

fn get_call_keys(call: &OutputCall) -> (&'static str, &'static str) {
    if call.free_form { ("custom", "input") } else { ("function", "arguments") }
}

fn build_tool_call(leading_members: Object, call: &OutputCall, input: Json) -> Object {
    let (kind, key) = get_call_keys(call);
    leading_members
        .with("id", &call.id)
        .with("type", kind)
        .with(kind, Object::new().with("name", &call.name).with(key, input))
}

fn to_finish_reason(reply: &TranslatedReply, stop: StopReason) -> Json {
    Json::from(match stop {
        StopReason::Finished if reply.has_calls() => "tool_calls",
        StopReason::Finished => "stop",
        StopReason::Length => "length",
        StopReason::Filter => "content_filter",
        StopReason::Paused => PAUSE_REASON,
    })
}

fn write_usage_if_known(usage: &Usage) -> Option<Json> {
    usage.prompt_tokens.or(usage.output_tokens).map(|_| write_usage(Dialect::Chat, usage))
}
