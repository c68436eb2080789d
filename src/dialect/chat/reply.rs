//! Non-streamed Chat replies, usage and errors.

use std::sync::Arc;

use super::ChatFormat;
use super::stream_decoder::{ChatDecoder, fill_call_ids, parse_stop_reason};
use super::stream_encoder::ChatEncoder;
use crate::dialect::reply::decoder::{DecodedChoice, StreamDecoder};
use crate::dialect::reply::delta::StopReason;
use crate::dialect::reply::encoder::ResponseEncoder;
use crate::dialect::reply::usage::UsageFormat;
use crate::dialect::reply::{ProviderError, ReplyCodec, TranslationTarget};
use crate::json::{Json, Object};
use crate::transcript::Reply;

const USAGE_FORMAT: UsageFormat = UsageFormat {
    prompt_path: "prompt_tokens",
    cache_read_path: "prompt_tokens_details.cached_tokens",
    cache_write_path: "prompt_tokens_details.cache_write_tokens",
    output_path: "completion_tokens",
    reasoning_path: "completion_tokens_details.reasoning_tokens",
    prompt_excludes_cache: false,
    has_total: true,
    requires_all_counts: false,
    may_be_nested: true,
};

impl ReplyCodec for ChatFormat {
    fn new_decoder(&self) -> Box<dyn StreamDecoder> {
        Box::<ChatDecoder>::default()
    }

    fn new_encoder(&self) -> Box<dyn ResponseEncoder> {
        Box::<ChatEncoder>::default()
    }

    fn usage_format(&self) -> &'static UsageFormat {
        &USAGE_FORMAT
    }

    fn read_choices(&self, body: &Object, client: Option<&TranslationTarget>) -> Option<Vec<DecodedChoice>> {
        let choices = body.get("choices").filter(|choices| choices.is_array())?.to_elements();
        let output_tokens =
            body.get("usage").and_then(|usage| usage.get_path(USAGE_FORMAT.output_path)?.deserialize_as::<u64>());
        let default_stop =
            client.zip(output_tokens).map_or(StopReason::Finished, |(client, count)| client.infer_stop_reason(count));
        let mut choices: Vec<_> =
            choices.iter().map(|choice| read_choice(&choice.to_object(), default_stop)).collect::<Option<_>>()?;
        if let (Some(first), Some(client)) = (choices.first_mut(), client) {
            first.json = fill_call_ids(&first.json, client);
        }
        Some(choices)
    }

    fn write_stored_replies(&self, replies: &[Arc<Reply>]) -> Option<Object> {
        let write_choice =
            |reply: &Arc<Reply>| Object::new().with("message", reply.message.wire_message.to_json()).into();
        (!replies.is_empty())
            .then(|| Object::new().with("choices", Json::from_elements(replies.iter().map(write_choice))))
    }

    fn write_error(&self, error: &ProviderError) -> Object {
        Object::new().with("error", error.to_openai_object())
    }
}

fn read_choice(choice: &Object, default_stop: StopReason) -> Option<DecodedChoice> {
    let mut message = choice.get("message").filter(|message| message.is_object())?.to_object();
    message.set("role", "assistant");
    let stop = choice
        .get_text("finish_reason")
        .filter(|reason| !reason.is_empty())
        .map_or(Some(default_stop), |reason| parse_stop_reason(&reason, choice));
    Some(DecodedChoice { json: Json::from(message), stop })
}
