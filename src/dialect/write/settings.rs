//! The dialect-neutral form of a request's parameters.

use super::passthrough::Passthrough;
use crate::dialect::UnsupportedFeatureError;
use crate::json::{Json, Object};
use crate::transcript::Dialect;

/// The fields that limit the output in any dialect, in order of precedence.
pub const OUTPUT_LIMIT_FIELDS: [&str; 3] = ["max_completion_tokens", "max_output_tokens", "max_tokens"];

/// Reasoning effort levels, each with its equivalent thinking budget in tokens.
const EFFORT_BUDGETS: [(&str, u64); 6] = [
    ("minimal", 1024),
    ("low", LOW_BUDGET),
    ("medium", MEDIUM_BUDGET),
    ("high", 16384),
    ("xhigh", 24576),
    ("max", 32000),
];
const LOW_BUDGET: u64 = 2048;
const MEDIUM_BUDGET: u64 = 8192;

#[derive(Clone, Debug)]
pub struct RequestSettings {
    pub from: Dialect,
    pub model: Option<Json>,
    pub stream: Option<Json>,
    pub max_tokens: Option<Json>,
    pub temperature: Option<Json>,
    pub top_p: Option<Json>,
    /// An array of strings.
    pub stop: Option<Json>,
    pub choice: Option<ToolChoice>,
    /// The names of the only tools that `choice` may select.
    pub allowed: Option<Vec<String>>,
    /// The model may make at most one tool call per response.
    pub forbids_parallel_calls: bool,
    pub effort: Option<ReasoningEffort>,
    pub format: Option<ResponseFormat>,
    pub verbosity: Option<Json>,
    /// The `reasoning.summary` that the client asked for. OpenAI refuses one to an unverified organisation.
    pub summary: Option<Json>,
    /// The thinking budget in tokens, if the client gave a number.
    pub thinking_budget: Option<u64>,
    pub passthrough: Passthrough,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug)]
pub struct ReasoningEffort {
    pub level: String,
    /// The client asked to receive the reasoning text.
    pub is_readable: bool,
}

#[derive(Clone, Debug)]
pub enum ResponseFormat {
    Object,
    Schema { name: Option<Json>, description: Option<Json>, schema: Option<Json>, strict: Option<Json> },
}

impl RequestSettings {
    /// Reads the top-level fields of a request that is to be sent in the dialect `to`.
    pub fn read(from: Dialect, to: Dialect, fields: &Object) -> Result<Self, UnsupportedFeatureError> {
        let passthrough = Passthrough::read(from, to, fields)?;
        let find_first = |paths: &[&str]| paths.iter().find_map(|path| get_path(fields, path));
        let has_flag = |path, flag| find_first(&[path]).and_then(|value| value.deserialize_as()) == Some(flag);
        let choice = fields.get_non_empty("tool_choice");
        let build_unknown_error = |key| UnsupportedFeatureError::for_dialect(to, &format!("this kind of `{key}`"));
        let format = find_first(&["response_format", "text.format", "output_config.format", "output_format"])
            .filter(|format| !format.get_path("type").is_some_and(|kind| kind.equals_str("text")));
        let is_summarized = find_first(&["thinking.display"]).is_some_and(|display| display.equals_str("summarized"));
        Ok(Self {
            from,
            model: find_first(&["model"]),
            stream: find_first(&["stream"]),
            max_tokens: find_first(&OUTPUT_LIMIT_FIELDS),
            temperature: find_first(&["temperature"]),
            top_p: find_first(&["top_p"]),
            stop: find_first(&["stop", "stop_sequences"])
                .map(|value| if value.is_array() { value } else { Json::from_elements([value]) }),
            choice: choice
                .map(|choice| ToolChoice::read(choice).ok_or_else(|| build_unknown_error("tool_choice")))
                .transpose()?,
            allowed: choice.and_then(ToolChoice::read_allowed_names),
            forbids_parallel_calls: has_flag("parallel_tool_calls", false)
                || has_flag("tool_choice.disable_parallel_tool_use", true),
            effort: ReasoningEffort::read(from, fields),
            format: format
                .map(|value| ResponseFormat::read(from, &value).ok_or_else(|| build_unknown_error("response_format")))
                .transpose()?,
            verbosity: find_first(&["verbosity", "text.verbosity"]),
            summary: find_first(&["reasoning.summary"])
                .filter(|summary| !summary.equals_str("none"))
                .or_else(|| is_summarized.then(|| "auto".into())),
            thinking_budget: read_thinking_budget(fields),
            passthrough,
        })
    }

    pub(in crate::dialect) fn is_streaming(&self) -> bool {
        self.stream.as_ref().and_then(Json::deserialize_as) == Some(true)
    }

    /// Returns the effort to send in OpenAI's dialects. Not every upstream accepts `none`, so it is omitted if the
    /// client's dialect disables reasoning as a matter of routine.
    pub(in crate::dialect) fn get_portable_effort(&self) -> Option<&ReasoningEffort> {
        self.effort.as_ref().filter(|effort| !effort.is_off() || self.from.spec().reasoning_switch_key.is_none())
    }

    pub(in crate::dialect) fn add_forwarded(&self, mut fields: Object) -> Object {
        for (key, value) in self.passthrough.forwarded.iter() {
            fields.set(&key.to_text().unwrap_or_default(), value);
        }
        fields
    }

    /// The names of the client's parameters that have no counterpart in `written`, the translated fields.
    pub fn list_omitted(&self, written: &Object) -> Vec<String> {
        let has_reasoning_setting = ["reasoning_effort", "reasoning", "thinking", "output_config.effort"]
            .iter()
            .any(|path| get_path(written, path).is_some());
        let reasoning_name = self.from.spec().reasoning_parameter;
        let is_missing = |path| get_path(written, path).is_none();
        let parameters = [
            ("temperature", self.temperature.is_some() && is_missing("temperature")),
            ("top_p", self.top_p.is_some() && is_missing("top_p")),
            ("top_k", self.passthrough.forwarded.get("top_k").is_some() && is_missing("top_k")),
            ("verbosity", self.verbosity.is_some() && is_missing("verbosity") && is_missing("text.verbosity")),
            ("thinking.budget_tokens", self.thinking_budget.is_some() && is_missing("thinking.budget_tokens")),
            (reasoning_name, self.effort.is_some() && !has_reasoning_setting),
        ];
        let names = parameters.into_iter().filter(|(_, is_omitted)| *is_omitted).map(|(name, _)| name.to_owned());
        names.chain(self.passthrough.omitted.iter().cloned()).collect()
    }
}

/// Returns the value at the dotted `path`, unless it is null or empty.
fn get_path(fields: &Object, path: &str) -> Option<Json> {
    match path.split_once('.') {
        Some((key, rest)) => fields.get(key)?.get_path(rest).filter(|value| !value.is_null_or_empty()),
        None => fields.get_non_empty(path).cloned(),
    }
}

fn read_thinking_budget(fields: &Object) -> Option<u64> {
    ["thinking.budget_tokens", "reasoning.max_tokens"].iter().find_map(|path| get_path(fields, path)?.deserialize_as())
}

impl ToolChoice {
    /// Reads `tool_choice` in any dialect. Returns `None` if it names a hosted tool.
    pub fn read(choice: &Json) -> Option<Self> {
        let kind = choice
            .get_path("allowed_tools.mode")
            .or_else(|| choice.get_path("mode"))
            .or_else(|| choice.get_path("type"));
        match &*kind.as_ref().unwrap_or(choice).to_text()? {
            "auto" => Some(Self::Auto),
            "none" => Some(Self::None),
            "required" | "any" => Some(Self::Required),
            "function" | "custom" | "tool" => read_tool_name(choice).map(Self::Named),
            _ => None,
        }
    }

    /// Returns the tool names in an `allowed_tools` choice.
    pub fn read_allowed_names(choice: &Json) -> Option<Vec<String>> {
        let tools = choice.get_path("allowed_tools.tools").or_else(|| choice.get_path("tools"))?;
        Some(tools.to_elements().iter().filter_map(read_tool_name).collect())
    }

    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

fn read_tool_name(reference: &Json) -> Option<String> {
    ["function.name", "custom.name", "name"].iter().find_map(|path| reference.get_path(path)?.deserialize_as())
}

/// Maps a thinking `budget` to one of the three effort levels that every provider accepts.
fn find_portable_effort(budget: u64) -> &'static str {
    match budget {
        ..=LOW_BUDGET => "low",
        _ if budget <= MEDIUM_BUDGET => "medium",
        _ => "high",
    }
}

impl ReasoningEffort {
    /// Returns `None` if the request leaves reasoning at the model's default.
    pub fn read(from: Dialect, fields: &Object) -> Option<Self> {
        let get_text = |path| get_path(fields, path).and_then(|value| value.deserialize_as::<String>());
        let level = get_text("reasoning_effort")
            .or_else(|| get_text("reasoning.effort"))
            .or_else(|| get_text("output_config.effort"));
        let is_enabled = get_path(fields, "reasoning.enabled").and_then(|flag| flag.deserialize_as::<bool>());
        let switch =
            get_text("thinking.type").or_else(|| is_enabled.map(|on| if on { "enabled" } else { "disabled" }.into()));
        let level = match (switch.as_deref(), level, read_thinking_budget(fields)) {
            (Some("disabled"), ..) => "none".into(),
            (_, Some(level), _) => level,
            (_, None, Some(budget)) => find_portable_effort(budget).into(),
            (Some(_), None, None) => "high".into(),
            (None, None, None) => return None,
        };
        let is_readable = if from.spec().hides_reasoning_by_default {
            get_text("reasoning.summary").is_some_and(|summary| summary != "none")
        } else {
            get_text("thinking.display").as_deref() != Some("omitted")
        };
        Some(Self { level, is_readable })
    }

    pub fn is_off(&self) -> bool {
        self.level == "none"
    }

    pub(in crate::dialect) fn to_budget(&self) -> u64 {
        EFFORT_BUDGETS.iter().find(|(level, _)| *level == self.level).map_or(MEDIUM_BUDGET, |(_, budget)| *budget)
    }
}

impl ResponseFormat {
    fn read(from: Dialect, format: &Json) -> Option<Self> {
        let described = format.get_path("json_schema").as_ref().unwrap_or(format).to_object();
        let get_member = |key| described.get(key).filter(|value| !value.is_null()).cloned();
        match &*format.get_path("type")?.to_text()? {
            "json_object" => Some(Self::Object),
            "json_schema" => Some(Self::Schema {
                name: get_member("name"),
                description: get_member("description"),
                schema: get_member("schema"),
                strict: get_member("strict")
                    .or_else(|| from.spec().always_enforces_schema.then(|| Json::from_value(&true))),
            }),
            _ => None,
        }
    }

    /// Appends the schema's members to `object` in OpenAI's form. Returns `None` if the format has no schema.
    pub(in crate::dialect) fn add_schema_members(&self, object: Object) -> Option<Object> {
        let Self::Schema { name, description, schema, strict } = self else { return None };
        Some(
            object
                .with("name", name.clone().unwrap_or_else(|| "response".into()))
                .with_optional("description", description.as_ref())
                .with_optional("schema", schema.as_ref())
                .with_optional("strict", strict.as_ref()),
        )
    }
}
