//! Non-streamed Messages replies, usage and errors.

use std::sync::Arc;

use super::MessagesFormat;
use super::stream_decoder::{MessagesDecoder, build_assistant_message, parse_stop_reason};
use super::stream_encoder::MessagesEncoder;
use crate::dialect::new_typed_object;
use crate::dialect::reply::decoder::{DecodedChoice, StreamDecoder};
use crate::dialect::reply::delta::StopReason;
use crate::dialect::reply::encoder::ResponseEncoder;
use crate::dialect::reply::usage::UsageFormat;
use crate::dialect::reply::{ProviderError, ReplyCodec, TranslationTarget};
use crate::json::{Json, Object};
use crate::transcript::Reply;

/// Messages clients compact their history when an error message contains this text.
const OVERFLOW_MESSAGE: &str = "prompt is too long";

const USAGE_FORMAT: UsageFormat = UsageFormat {
    prompt_path: "input_tokens",
    cache_read_path: "cache_read_input_tokens",
    cache_write_path: "cache_creation_input_tokens",
    output_path: "output_tokens",
    reasoning_path: "output_tokens_details.thinking_tokens",
    prompt_excludes_cache: true,
    has_total: false,
    requires_all_counts: false,
    may_be_nested: false,
};

impl ReplyCodec for MessagesFormat {
    fn new_decoder(&self) -> Box<dyn StreamDecoder> {
        Box::<MessagesDecoder>::default()
    }

    fn new_encoder(&self) -> Box<dyn ResponseEncoder> {
        Box::<MessagesEncoder>::default()
    }

    fn usage_format(&self) -> &'static UsageFormat {
        &USAGE_FORMAT
    }

    fn read_choices(&self, body: &Object, _: Option<&TranslationTarget>) -> Option<Vec<DecodedChoice>> {
        let content = body.get("content").filter(|content| content.is_array())?;
        let stop = body.get_text("stop_reason").map_or(StopReason::Finished, |reason| parse_stop_reason(&reason));
        Some(vec![DecodedChoice { json: build_assistant_message(content.clone()), stop: Some(stop) }])
    }

    fn write_stored_replies(&self, replies: &[Arc<Reply>]) -> Option<Object> {
        Some(replies.first()?.message.wire_message.to_json().to_object())
    }

    fn write_error(&self, error: &ProviderError) -> Object {
        let message = if error.is_context_overflow() && !error.message.contains(OVERFLOW_MESSAGE) {
            &format!("{OVERFLOW_MESSAGE}: {}", error.message)
        } else {
            &error.message
        };
        let default_type = if (400..500).contains(&error.status) { "invalid_request_error" } else { "api_error" };
        let details = Object::new()
            .with("message", message.as_str())
            .with("type", error.find_type_for_status().unwrap_or(default_type))
            .with("code", Json::from_value(&error.code));
        new_typed_object("error").with("error", details)
    }
}
