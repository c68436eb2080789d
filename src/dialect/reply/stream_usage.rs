//! Requests the usage of a Chat stream for a client that did not, and hides the resulting chunk from that client.

use crate::dialect::read;
use crate::json::{Json, Object};
use crate::profile::ModelRules;
use crate::transcript::{RequestField, Turn};

const OPTIONS_KEY: &str = "stream_options";
const USAGE_KEY: &str = "include_usage";

/// Whether refrain adds `include_usage` to the request of `turn`, which is not translated.
pub fn adds_usage_option(turn: &Turn, rules: &ModelRules) -> bool {
    let fields = &turn.request.fields;
    let options = RequestField::find_value(fields, OPTIONS_KEY).filter(|options| !options.is_null());
    rules.usage.on_request
        && turn.request.dialect == turn.target.dialect
        && turn.target.dialect.spec().has_usage_option
        && read::requests_stream(fields)
        && options.is_none_or(|options| {
            options.is_object() && options.get_path(USAGE_KEY).is_none_or(|value| value.bytes() != "true")
        })
        && !rules.wire.strip_parameters.iter().any(|path| path.starts_with(OPTIONS_KEY))
}

/// Sets `include_usage` in the request's top-level `fields`, and keeps the client's other stream options.
pub fn set_usage_option(fields: &mut Object) {
    let options = fields.get(OPTIONS_KEY).map(Json::to_object).unwrap_or_default();
    fields.set(OPTIONS_KEY, options.with(USAGE_KEY, Json::from_static("true")));
}

/// Removes the event that holds nothing but usage from a stream that is read line by line.
#[derive(Default)]
pub(super) struct UsageChunkFilter {
    /// Set from the removed line up to the next line that is not blank.
    is_in_removed_event: bool,
}

impl UsageChunkFilter {
    pub fn should_remove(&mut self, line: &[u8]) -> bool {
        if !line.trim_ascii().is_empty() {
            self.is_in_removed_event = is_usage_chunk(line);
        }
        self.is_in_removed_event
    }
}

fn is_usage_chunk(line: &[u8]) -> bool {
    let data = line.strip_prefix(b"data:").filter(|data| bstr::ByteSlice::contains_str(*data, "\"prompt_tokens\""));
    let Some(Ok(chunk)) = data.map(|data| Json::parse(data.trim_ascii().to_vec())) else { return false };
    let chunk = chunk.to_object();
    // LiteLLM sends one choice with an empty delta where OpenAI sends no choice.
    let is_empty_choice = |choice: &Json| {
        choice.to_object().iter().all(|(key, value)| {
            key.equals_str("index")
                || value.is_null_or_empty()
                || (value.is_object() && value.to_object().iter().all(|(_, member)| member.is_null_or_empty()))
        })
    };
    chunk.get_non_empty("usage").is_some()
        && chunk.get_non_empty("error").is_none()
        && chunk.get("choices").is_none_or(|choices| choices.to_elements().iter().all(is_empty_choice))
}
