//! The restrictions that an upstream places on a request body. Field names follow the keys of a profile file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::transcript::{Dialect, MediaType, Requirement};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WireRules {
    /// Send `developer` messages as `system`.
    pub no_developer_role: bool,
    /// Top-level parameters to remove. Parameters that determine the response, such as `tool_choice`, are not allowed.
    pub strip_parameters: Vec<String>,
    /// Parameters to remove unless reasoning is disabled.
    pub strip_while_reasoning: Vec<String>,
    /// Whether the model reasons only if the request sets a reasoning effort.
    pub reasons_on_request: bool,
    /// Maps Chat parameter names to the names that the upstream expects.
    pub rename_parameters: BTreeMap<String, String>,
    /// Maps reasoning efforts to the values that the upstream expects.
    pub efforts: BTreeMap<String, String>,
    /// Keys to remove from Chat messages.
    pub strip_message_keys: Vec<String>,
    /// Remove every non-standard key from Chat messages.
    pub standard_message_keys_only: bool,
    /// Media types whose content parts are replaced by a text placeholder.
    pub unsupported_parts: Vec<MediaType>,
    /// Whether Chat tool messages accept only text. Their media parts then move to a following user message.
    pub text_only_tool_results: bool,
    /// Whether an assistant message is required between a tool result and a user message.
    pub assistant_after_tool: bool,
    pub call_ids: CallIdRules,
    pub schema_quirks: Vec<SchemaQuirk>,
    /// The upstream's restrictions on the history and the tools, to which a request is adapted.
    pub requires: Vec<Requirement>,
    /// Also move refused constraints to the description in a schema that the client marked as strict.
    pub loosen_strict_schemas: bool,
    /// Defects of the upstream's replies that are corrected even without translation.
    pub reply_defects: Vec<ReplyDefect>,
    /// Responses ignores or refuses namespaced and free-form tools, so a request with one is translated to Chat.
    pub function_tools_only: bool,
    /// Whether the upstream stores responses, and so resolves `previous_response_id`. Unset if that is unknown.
    pub stores_responses: Option<bool>,
    /// Whether the upstream rejects a `tool_choice` that forces a tool call.
    pub no_forced_tool: bool,
    /// Whether the upstream rejects a conversation that ends with an assistant message.
    pub no_prefill: bool,
    /// The form of the `thinking` parameter in Messages.
    pub thinking: ThinkingStyle,
    /// Whether Chat reasons unless sent `thinking: {"type": "disabled"}`, and rejects forced tool calls while it does.
    pub thinking_switch: bool,
    /// The `max_tokens` value for Messages, which requires one, if the client set no output limit.
    pub default_max_tokens: Option<u64>,
}

/// Restrictions on tool call ids. An id that violates one is replaced in both the call and its result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CallIdRules {
    pub min_length: Option<usize>,
    pub max_length: Option<usize>,
    /// Overrides `max_length` for requests in these dialects.
    pub max_length_by_dialect: BTreeMap<Dialect, usize>,
    /// The characters allowed besides ASCII letters and digits. If unset, all characters are allowed.
    pub punctuation: Option<String>,
    /// Whether ids must be unique within a conversation.
    pub unique: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SchemaQuirk {
    /// A function definition must not have `strict`.
    NoStrict,
    /// Every property needs a `type`.
    TypeRequired,
    /// A schema with `$ref` or `anyOf` must not have `type`.
    NoTypeBesideRef,
    /// The top-level schema must not be `oneOf`, `anyOf` or `allOf`.
    NoTopLevelUnion,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ThinkingStyle {
    #[default]
    Adaptive,
    /// Thinking is enabled with `budget_tokens`.
    Budget,
    /// With `budget_tokens` if the client gave a number, and adaptive otherwise.
    AdaptiveOrBudget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReplyDefect {
    /// A Chat stream has tool calls without a distinct `index`, and ends them with the finish reason `stop`.
    CallsWithoutIndex,
}
