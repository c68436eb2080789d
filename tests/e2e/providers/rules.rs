//! The schema of `rules.toml`, and error responses in each provider's format.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};

static RULES_TABLE: LazyLock<Value> =
    LazyLock::new(|| toml::from_str(include_str!("rules.toml")).expect("rules.toml must be valid TOML"));

/// Entries of `rules.toml` that exist only to be inherited from.
const BASE_ENTRIES: [&str; 3] = ["hosted", "no-developer", "self-hosted"];

/// Returns the names of the providers that can be mocked.
pub fn provider_names() -> impl Iterator<Item = &'static str> {
    super::get_keys(&RULES_TABLE).filter(|name| !BASE_ENTRIES.contains(name))
}

/// A reason to reject a request. The comments list the arguments that an error message template can use,
/// starting at `{0}`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Violation {
    /// Argument: the complete error message.
    Malformed,
    NoKey,
    /// Arguments: prompt tokens, context window, excess tokens.
    Overflow,
    /// `Overflow` on the Responses endpoint, with the same arguments.
    InputOverflow,

    // Argument for this group: the parameter's path.
    Parameter,
    Sampling,
    NewCacheField,
    /// Arguments: the parameter's path and its length.
    TooLong,
    /// Arguments: the reasoning effort, as sent and in upper case.
    Effort,
    /// Argument: the model name.
    ToolsOnChat,
    /// Like `ToolsOnChat`, but only if the request sets a reasoning effort.
    ToolsWithEffort,
    /// Argument: the number of cache breakpoints.
    BreakpointCount,
    BreakpointOrder,
    MaxTokens,
    ZeroTemperature,
    SeveralChoices,
    UnusedStreamOptions,
    ConflictingCacheTtl,
    ForcedTool,
    ThinkingBudget,
    AdaptiveThinking,
    ThinkingOff,
    Prefill,

    // Arguments for this group: the tool's index, its name, and the path within its schema.
    ToolName,
    Strict,
    LooseStrictSchema,
    UntypedProperty,
    TypeBesideRef,
    TopLevelUnion,

    // Arguments for this group: the message index, then the invalid role, type, id or name.
    Role,
    /// Arguments: message index, role, key.
    MessageKey,
    Part,
    LinkedImage,
    MediaInResult,
    EmptyText,
    EmptySystem,
    LateSystem,
    SystemAfterOther,
    SystemBeforeUser,
    UserAfterResult,
    /// Arguments: message index, call id, length of the id.
    CallId,
    RepeatedCallId,
    NoCalls,
    UntypedCall,
    UnansweredCall,
    OrphanResult,
    TurnWithoutReasoning,
    CallWithoutReasoning,
    MissingSignature,
    InvalidSignature,
    EditedThinking,
    ReboundThinking,

    // Argument for this group: the id of a Responses item or call.
    UnstoredItem,
    UnpairedReasoning,
    /// Arguments: the item's id, its type, and the id of the reasoning item.
    MissingReasoningItem,
    UnansweredItem,
    OrphanItem,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub endpoints: Vec<String>,
    /// The provider's own path prefix. `/v1` is served too.
    pub base: String,
    pub needs_key: bool,
    error_format: ErrorFormat,
    pub roles: Vec<String>,
    /// Allowlists of top-level keys, message keys and content part types. `None` allows every value.
    pub parameters: Option<Vec<String>>,
    pub message_keys: Option<Vec<String>>,
    pub parts: Option<Vec<String>>,
    #[serde(default)]
    pub refused_parameters: Vec<String>,
    #[serde(default)]
    pub refused_efforts: Vec<String>,
    #[serde(default)]
    pub hoists_system: bool,
    #[serde(default)]
    thinking: ThinkingMode,
    pub reasoning: ChatReasoning,
    pub call_id: CallIdRules,
    pub cache: CacheRules,
    error_templates: HashMap<Violation, ErrorTemplate>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ErrorFormat {
    Openai,
    Anthropic,
    Google,
    Bare,
    Mistral,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    #[default]
    ByDefault,
    OnRequest,
    Always,
}

/// The field in which a Chat response carries reasoning.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChatReasoning {
    Hidden,
    ReasoningContent,
    Reasoning,
    ReasoningDetails,
    ThoughtSignature,
    ThinkingPart,
    ThinkTags,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallIdRules {
    pub prefix: String,
    pub random: usize,
    max_length: Option<usize>,
    pattern: Option<String>,
}

/// Sizes are in tokens.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CacheRules {
    pub block: usize,
    pub minimum: usize,
    pub usage: ChatUsage,
}

/// How a Chat reply reports cache hits.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChatUsage {
    /// The provider has no cache.
    None,
    Standard,
    WithWrites,
    OnHit,
    HitAndMiss,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ErrorTemplate {
    Text(String),
    Full { text: String, status: Option<u16>, code: Option<String>, kind: Option<String> },
}

pub struct Rejection {
    pub status: u16,
    pub body: Value,
}

pub type ValidationResult<T = ()> = Result<T, Rejection>;

impl Rules {
    pub fn for_model(provider: &str, model: &str) -> Self {
        let mut rules = RULES_TABLE["generic"].clone();
        apply_entry(&mut rules, provider, model);
        serde_json::from_value(rules).expect("invalid provider entry in rules.toml")
    }

    /// Returns an error if `is_violated` is true and this provider has an error template for `violation`. `values`
    /// are the template's arguments.
    pub fn reject_if(&self, is_violated: bool, violation: Violation, values: &[&dyn Display]) -> ValidationResult {
        let (text, status, code, kind) = match self.error_templates.get(&violation).filter(|_| is_violated) {
            None => return Ok(()),
            Some(ErrorTemplate::Text(text)) if text.is_empty() => return Ok(()),
            Some(ErrorTemplate::Text(text)) => (text, 400, None, None),
            Some(ErrorTemplate::Full { text, status, code, kind }) => {
                (text, status.unwrap_or(400), code.as_deref(), kind.as_deref())
            }
        };
        let mut message = text.clone();
        for (index, value) in values.iter().enumerate() {
            message = message.replace(&format!("{{{index}}}"), &value.to_string());
        }
        let kind = kind.unwrap_or("invalid_request_error");
        let error = json!({"message": message, "type": kind, "param": null, "code": code});
        let body = match self.error_format {
            ErrorFormat::Openai => json!({"error": error}),
            ErrorFormat::Bare => error,
            ErrorFormat::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": message}, "request_id": "req_mock"})
            }
            ErrorFormat::Google => {
                json!([{"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"}}])
            }
            ErrorFormat::Mistral => {
                let message = serde_json::from_str(&message).unwrap_or(Value::String(message));
                json!({"object": "error", "message": message, "type": kind, "param": null, "code": code})
            }
        };
        Err(Rejection { status, body })
    }

    /// Returns an error with the message `text` unless `condition` is true. For rules of the dialect itself.
    pub fn require(&self, condition: bool, text: impl Display) -> ValidationResult {
        self.reject_if(!condition, Violation::Malformed, &[&text])
    }

    /// Returns an error if `object` has a key that is not in the space-separated list `allowed`.
    pub fn check_keys(&self, object: &Value, path: &str, allowed: &str) -> ValidationResult {
        let unknown = super::get_keys(object).find(|key| !super::is_listed(key, allowed));
        unknown.map_or(Ok(()), |key| self.reject_if(true, Violation::Parameter, &[&format_args!("{path}{key}")]))
    }

    /// Returns whether the model reasons. `requested` is the request's own setting, if it has one.
    pub fn is_thinking(&self, requested: Option<bool>) -> bool {
        match self.thinking {
            ThinkingMode::ByDefault => requested.unwrap_or(true),
            ThinkingMode::OnRequest => requested.unwrap_or(false),
            ThinkingMode::Always => true,
        }
    }
}

impl CallIdRules {
    /// Returns a predicate for call ids that compiles `pattern` only once.
    pub fn validator(&self) -> impl Fn(&str) -> bool {
        let pattern = self.pattern.as_deref().map(|pattern| Regex::new(pattern).expect("invalid regex in rules.toml"));
        move |id| {
            let is_within_limit = self.max_length.is_none_or(|max_length| id.len() <= max_length);
            is_within_limit && pattern.as_ref().is_none_or(|pattern| pattern.is_match(id))
        }
    }
}

/// Returns whether `allowlist` is set and does not contain `name`.
pub fn is_unlisted(allowlist: &Option<Vec<String>>, name: &str) -> bool {
    allowlist.as_ref().is_some_and(|allowlist| !allowlist.iter().any(|allowed| allowed == name))
}

fn apply_entry(rules: &mut Value, name: &str, model: &str) {
    let entry = &RULES_TABLE[name];
    if let Some(parent) = entry["extends"].as_str() {
        apply_entry(rules, parent, model);
    }
    merge_entry(rules, entry);
    for model_entry in super::as_array(&entry["models"]) {
        if Regex::new(super::as_str(&model_entry["pattern"])).expect("invalid regex in rules.toml").is_match(model) {
            merge_entry(rules, model_entry);
        }
    }
}

fn merge_entry(rules: &mut Value, entry: &Value) {
    for key in super::get_keys(entry).filter(|key| !super::is_listed(key, "extends models pattern")) {
        match entry[key].as_object() {
            Some(table) => table.iter().for_each(|(name, value)| rules[key][name] = value.clone()),
            None => rules[key] = entry[key].clone(),
        }
    }
}
