//! What a translation does with the top-level parameters that `RequestSettings` does not model: it forwards
//! them, omits and reports them, or refuses the request.

use crate::dialect::UnsupportedFeatureError;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Digest};

/// Parameters that `RequestSettings` or the projection rewrites for the target dialect.
const REWRITTEN_PARAMETERS: &[&str] = &[
    "cache_control",
    "include",
    "input",
    "instructions",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "messages",
    "modalities",
    "model",
    "n",
    "output_format",
    "parallel_tool_calls",
    "prompt_cache_key",
    "reasoning_effort",
    "response_format",
    "stop",
    "stop_sequences",
    "stream",
    "stream_options",
    "system",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
    "verbosity",
];

/// Objects of which `RequestSettings` reads only these members.
const REWRITTEN_MEMBERS: [(&str, &[&str]); 4] = [
    ("output_config", &["effort", "format"]),
    ("reasoning", &["effort", "enabled", "max_tokens", "summary"]),
    ("text", &["format", "verbosity"]),
    ("thinking", &["type", "budget_tokens", "display"]),
];

/// Parameters that need state at the provider, or output that a translated reply cannot represent.
const UNTRANSLATABLE_PARAMETERS: &[&str] = &[
    "audio",
    "background",
    "container",
    "conversation",
    "function_call",
    "functions",
    "logprobs",
    "mcp_servers",
    "previous_response_id",
    "prompt",
    "top_logprobs",
    "web_search_options",
];

/// Chat parameters that constrain the output, supply its sources, or restrict where it is computed or cached.
pub const CHAT_CONSTRAINTS: &[&str] = &[
    "bad_words",
    "cache_salt",
    "data_sources",
    "documents",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "logit_bias",
    "search_parameters",
    "stop_token_ids",
    "structured_outputs",
];

/// Parameters that only tune their own API's context handling, latency or logs.
const API_HINTS: &[&str] = &[
    "client_metadata",
    "context_management",
    "diagnostics",
    "fallbacks",
    "include_reasoning",
    "max_tool_calls",
    "prediction",
    "speed",
    "truncation",
];

/// Sampling parameters of Chat servers that OpenAI's Responses lacks.
pub const CHAT_SAMPLING: &[&str] = &["frequency_penalty", "presence_penalty", "seed", "top_k"];

/// OpenAI's limit on `user` in Responses.
const MAX_USER_ID_LENGTH: usize = 64;

/// What a target dialect does with a parameter.
#[derive(Clone, Copy, Debug)]
pub enum ParameterAction {
    Forward,
    /// Omit the parameter and report that.
    Omit,
    /// Reject the request, because omitting the parameter would change its meaning.
    Refuse,
    /// Send the value in the target's own field for an end user's id.
    UseAsUserId,
}

#[derive(Clone, Debug, Default)]
pub struct Passthrough {
    /// The parameters to send, under the target dialect's names.
    pub forwarded: Object,
    /// The dotted names of the parameters that the client set and the target dialect lacks.
    pub omitted: Vec<String>,
}

impl Passthrough {
    pub(super) fn read(from: Dialect, to: Dialect, fields: &Object) -> Result<Self, UnsupportedFeatureError> {
        if let Some(feature) = find_unsupported_output(fields) {
            return Err(UnsupportedFeatureError::for_dialect(to, &feature));
        }
        let mut passthrough = Self::default();
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            passthrough.add_parameter(from, to, &key.to_text().unwrap_or_default(), value)?;
        }
        Ok(passthrough)
    }

    fn add_parameter(
        &mut self,
        from: Dialect,
        to: Dialect,
        name: &str,
        value: &Json,
    ) -> Result<(), UnsupportedFeatureError> {
        if let Some((_, members)) = REWRITTEN_MEMBERS.iter().find(|(key, _)| *key == name) {
            self.omit_members(name, value, members);
            return Ok(());
        }
        let action = to.format().classify_parameter(from, name, value);
        // `web_search_options: {}` enables the search.
        let is_untranslatable =
            name == "web_search_options" || (UNTRANSLATABLE_PARAMETERS.contains(&name) && is_set(value));
        let crosses_vendors = !from.shares_vendor_with(to);
        match action {
            ParameterAction::Refuse => return Err(UnsupportedFeatureError::for_dialect(to, &format!("`{name}`"))),
            _ if is_untranslatable => return Err(UnsupportedFeatureError::for_dialect(to, &format!("`{name}`"))),
            _ if REWRITTEN_PARAMETERS.contains(&name)
                || UNTRANSLATABLE_PARAMETERS.contains(&name)
                || value.is_null_or_empty() => {}
            _ if name == "metadata" && crosses_vendors => {
                self.omit_members(name, value, &["user_id"]);
                if let Some(user_id) = value.get_path("user_id") {
                    self.set_user_id(to, &user_id);
                }
            }
            _ if name == "service_tier" && crosses_vendors => match value.to_text().as_deref() {
                Some("auto") => {}
                Some("default" | "standard_only") => self.forwarded.set(name, to.spec().standard_service_tier),
                _ => self.omit_parameter(name, value),
            },
            ParameterAction::UseAsUserId => self.set_user_id(to, value),
            ParameterAction::Omit => self.omit_parameter(name, value),
            ParameterAction::Forward => self.forwarded.set(name, value),
        }
        Ok(())
    }

    fn omit_parameter(&mut self, name: &str, value: &Json) {
        if is_set(value) {
            self.omitted.push(name.into());
        }
    }

    fn omit_members(&mut self, name: &str, object: &Json, translated_members: &[&str]) {
        for (key, value) in object.to_object().iter() {
            let key = key.to_text().unwrap_or_default();
            if !translated_members.contains(&&*key) {
                self.omit_parameter(&format!("{name}.{key}"), value);
            }
        }
    }

    fn set_user_id(&mut self, to: Dialect, user_id: &Json) {
        if let Some(user_id) = user_id.to_text().filter(|user_id| !user_id.is_empty()) {
            to.format().write_user_id(&mut self.forwarded, &user_id);
        }
    }
}

/// Returns `user_id`, or its hash if it is too long or the target dialect refuses it for another reason.
pub fn encode_user_id(user_id: &str, is_refused: bool) -> Json {
    if is_refused || user_id.len() > MAX_USER_ID_LENGTH {
        return Json::from_value(&Digest::from_parts(&[user_id.as_bytes()]).to_string());
    }
    Json::from_value(user_id)
}

/// Classifies a parameter for a target dialect of OpenAI's, unless that dialect has its own rule for it.
pub fn classify_for_openai(name: &str, value: &Json) -> ParameterAction {
    match name {
        "inference_geo" if value.equals_str("global") => ParameterAction::Omit,
        "inference_geo" => ParameterAction::Refuse,
        _ if API_HINTS.contains(&name) => ParameterAction::Omit,
        // The upstream applies an extension such as `chat_template_kwargs`, or refuses it by name.
        _ => ParameterAction::Forward,
    }
}

/// False for null, an empty value, `false` and zero, which clients send as defaults.
pub fn is_set(value: &Json) -> bool {
    !value.is_null_or_empty() && value.deserialize_as() != Some(false) && value.deserialize_as() != Some(0.0)
}

fn find_unsupported_output(fields: &Object) -> Option<String> {
    let has_entry = |key, entry| {
        fields.get(key).is_some_and(|list| list.to_elements().iter().any(|element| element.equals_str(entry)))
    };
    if let Some(choice_count) =
        fields.get("n").and_then(Json::deserialize_as::<f64>).filter(|&choice_count| choice_count != 1.0)
    {
        Some(format!("`n` of {choice_count}"))
    } else if let Some(modality) = ["audio", "image"].into_iter().find(|modality| has_entry("modalities", modality)) {
        Some(format!("{modality} in `modalities`"))
    } else {
        has_entry("include", "message.output_text.logprobs").then(|| "`logprobs`".into())
    }
}
