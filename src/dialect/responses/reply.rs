//! Non-streamed Responses replies, usage and errors.

use std::sync::Arc;

use super::ResponsesFormat;
use super::stream_decoder::{ResponsesDecoder, parse_stop_reason};
use super::stream_encoder::ResponsesEncoder;
use crate::dialect::reply::decoder::{DecodedChoice, StreamDecoder};
use crate::dialect::reply::encoder::ResponseEncoder;
use crate::dialect::reply::usage::UsageFormat;
use crate::dialect::reply::{ProviderError, ReplyCodec, TranslationTarget};
use crate::json::Object;
use crate::transcript::{FinishStatus, Reply};

const USAGE_FORMAT: UsageFormat = UsageFormat {
    prompt_path: "input_tokens",
    cache_read_path: "input_tokens_details.cached_tokens",
    cache_write_path: "input_tokens_details.cache_write_tokens",
    output_path: "output_tokens",
    reasoning_path: "output_tokens_details.reasoning_tokens",
    prompt_excludes_cache: false,
    has_total: true,
    requires_all_counts: true,
    may_be_nested: false,
};

impl ReplyCodec for ResponsesFormat {
    fn new_decoder(&self) -> Box<dyn StreamDecoder> {
        Box::<ResponsesDecoder>::default()
    }

    fn new_encoder(&self) -> Box<dyn ResponseEncoder> {
        Box::<ResponsesEncoder>::default()
    }

    fn usage_format(&self) -> &'static UsageFormat {
        &USAGE_FORMAT
    }

    fn read_choices(&self, body: &Object, _: Option<&TranslationTarget>) -> Option<Vec<DecodedChoice>> {
        let output = body.get("output").filter(|output| output.is_array())?;
        Some(vec![DecodedChoice { json: output.to_unshared(), stop: parse_stop_reason(body) }])
    }

    fn write_stored_replies(&self, replies: &[Arc<Reply>]) -> Option<Object> {
        let reply = replies.first()?;
        let status = if reply.finish_status == FinishStatus::Finished { "completed" } else { "incomplete" };
        Some(Object::new().with("status", status).with("output", reply.message.wire_message.to_json()))
    }

    fn write_error(&self, error: &ProviderError) -> Object {
        Object::new().with("error", error.to_openai_object())
    }
}
