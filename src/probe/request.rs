//! Builds the requests of a probe.

use serde_json::{Value, json};
use uuid::Uuid;

use crate::profile::{BreakpointRules, BreakpointStyle, ModelRules};
use crate::transcript::Dialect;

/// The output limit of every request.
pub const OUTPUT_TOKEN_LIMIT: u64 = 16;
pub(super) const QUESTION: &str = "Reply with OK.";

/// Common tokenizers encode each of these, with its leading space, as one token.
const FILLER_WORDS: [&str; 16] =
    ["map", "key", "row", "sum", "log", "net", "bit", "set", "run", "job", "tag", "box", "end", "top", "new", "old"];

#[derive(Clone)]
pub(super) struct ProbeRequest {
    pub dialect: Dialect,
    pub messages: Vec<Value>,
    /// The index of the message that gets a cache breakpoint, if the upstream needs one.
    pub breakpoint_index: Option<usize>,
    /// Further top-level fields.
    pub fields: Value,
}

impl ProbeRequest {
    pub fn new(dialect: Dialect, messages: impl Into<Vec<Value>>) -> Self {
        Self { dialect, messages: messages.into(), breakpoint_index: None, fields: json!({}) }
    }

    /// Builds a request whose only message is `text` followed by `QUESTION`, with a cache breakpoint.
    pub fn from_text(dialect: Dialect, text: &str) -> Self {
        let message = build_message("user", &format!("{text}\n{QUESTION}"));
        Self { breakpoint_index: Some(0), ..Self::new(dialect, [message]) }
    }

    pub fn to_body(&self, model: &str, rules: &ModelRules) -> Value {
        let (spec, mut body, mut messages) = (self.dialect.spec(), self.fields.clone(), self.messages.clone());
        let needs_breakpoint = matches!(
            rules.cache.breakpoints,
            Some(BreakpointRules { style: BreakpointStyle::CacheControl, implicit: false, .. })
        );
        if let Some(index) = self.breakpoint_index.filter(|_| needs_breakpoint) {
            let text = messages[index]["content"].take();
            messages[index]["content"] =
                json!([{"type": spec.input_text_type, "text": text, "cache_control": {"type": "ephemeral"}}]);
        }
        if let Some(key) = spec.system_key.filter(|_| !spec.has_system_role && messages[0]["role"] == "system") {
            body[key] = messages.remove(0)["content"].take();
        }
        if spec.stores_responses {
            body["store"] = json!(false);
        }
        let limit_key = match self.dialect {
            Dialect::Chat => rules.wire.rename_parameters.get("max_tokens").map_or("max_tokens", String::as_str),
            Dialect::Messages => "max_tokens",
            Dialect::Responses => "max_output_tokens",
        };
        (body["model"], body[limit_key]) = (json!(model), json!(OUTPUT_TOKEN_LIMIT));
        body[spec.history_key] = json!(messages);
        body
    }
}

pub(super) fn build_message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// Generates `word_count` random words, so that no cache has the text. A word is about one token.
pub(super) fn generate_words(word_count: usize) -> Vec<&'static str> {
    let random_bytes = std::iter::repeat_with(Uuid::new_v4).flat_map(Uuid::into_bytes);
    random_bytes.take(word_count).map(|byte| FILLER_WORDS[usize::from(byte) % FILLER_WORDS.len()]).collect()
}

pub(super) fn generate_text(word_count: usize) -> String {
    generate_words(word_count).join(" ")
}
