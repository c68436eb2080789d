//! The rules for one model on one upstream. Field names follow the keys of a profile file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NamedLifetime, PingRules, WireRules};
use crate::transcript::Dialect;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelRules {
    /// The dialects that the upstream accepts. A request in another dialect is translated to the first one.
    pub dialects: Vec<Dialect>,
    /// The dialect that a request with tools must use, if the other dialects reject tools combined with reasoning.
    pub tools_dialect: Option<Dialect>,
    /// Whether `tools_dialect` is needed only by requests that set a reasoning effort.
    pub tools_dialect_needs_effort: bool,
    pub late_system: LateSystemSupport,
    pub late_tools: LateToolSupport,
    /// Whether `tool_choice` can restrict calls to a subset of the tools, with `allowed_tools`.
    pub allowed_tools: bool,
    /// The context window, in tokens.
    pub context_window: Option<u64>,
    pub reasoning: ReasoningRules,
    pub cache: CacheRules,
    pub prices: PriceRules,
    pub affinity: AffinityRules,
    pub usage: UsageRules,
    pub wire: WireRules,
    /// A hash of all other fields.
    #[serde(skip)]
    pub fingerprint: u64,
}

/// How the upstream treats a system message that is not at the start of the conversation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum LateSystemSupport {
    /// The behavior depends on a chat template that refrain cannot inspect.
    #[default]
    Unknown,
    /// The message is honoured at any position.
    InPlace,
    /// The message is honoured only directly after a user message.
    AfterUser,
    /// The message is honoured only after a user message or tool results, and before an assistant message.
    BeforeAssistant,
    Hoisted,
    Refused,
    Ignored,
    /// The message replaces the whole system prompt.
    Replaces,
}

impl LateSystemSupport {
    pub fn is_honoured(self) -> bool {
        matches!(self, Self::InPlace | Self::AfterUser | Self::BeforeAssistant)
    }
}

/// How a tool can be added during a conversation without changing `tools`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum LateToolSupport {
    #[default]
    None,
    /// Chat: a system message with `tools` and no content.
    SystemMessage,
    /// Messages: `tool_addition` blocks in a system message.
    ToolAddition,
    /// Responses: an `additional_tools` item.
    AdditionalTools,
}

impl LateToolSupport {
    pub fn supports_dialect(self, dialect: Dialect) -> bool {
        matches!(
            (self, dialect),
            (Self::SystemMessage, Dialect::Chat)
                | (Self::ToolAddition, Dialect::Messages)
                | (Self::AdditionalTools, Dialect::Responses)
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReasoningRules {
    /// The policy for reasoning in Chat. Messages and Responses behave as with `restore`.
    pub chat: ReasoningPolicy,
    /// The only message key under which Chat accepts readable reasoning. If unset, the original key is kept.
    pub field: Option<String>,
    /// The assistant messages that must contain reasoning. Those without any are sent with `filler`.
    pub required: ReasoningRequirement,
    pub filler: String,
    /// The value that replaces a missing thought signature on the first tool call of each step.
    pub signature_filler: Option<String>,
    /// Whether signed reasoning is valid only after the exact prefix that it was generated with.
    #[serde(rename = "bound")]
    pub is_prefix_bound: bool,
    /// The server's cache holds the reasoning that it generated, so restoring it costs no prefill.
    pub cached: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReasoningPolicy {
    /// Send the reasoning that the client sent, and add none.
    #[default]
    Pass,
    /// Also restore the reasoning that the client dropped.
    Restore,
    Strip,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReasoningRequirement {
    #[default]
    Never,
    /// Only assistant messages with tool calls.
    ToolCalls,
    Always,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CacheRules {
    pub model: CacheModel,
    /// The minimum length of a cached prefix, in tokens.
    #[serde(rename = "minimum")]
    pub min_tokens: u64,
    /// Hits are rounded down to a multiple of this many tokens.
    #[serde(rename = "block")]
    pub block_tokens: u64,
    /// The seconds for which an unused prefix stays cached. If unset, it stays until it is evicted.
    #[serde(rename = "lifetime")]
    pub ttl_seconds: Option<u64>,
    /// The other lifetimes, by the name with which a breakpoint's `ttl` or one of `lifetime_parameters` selects them.
    pub lifetimes: BTreeMap<String, NamedLifetime>,
    /// Dotted paths to the parameters that select the lifetime of a whole request.
    pub lifetime_parameters: Vec<String>,
    /// The ways to build a keep-warm ping. The first that applies to a request is used.
    pub pings: Vec<PingRules>,
    /// Set if the upstream caches at explicit breakpoints.
    #[serde(rename = "marks")]
    pub breakpoints: Option<BreakpointRules>,
}

impl Default for CacheRules {
    fn default() -> Self {
        Self {
            model: CacheModel::Prefix,
            min_tokens: 0,
            block_tokens: 1,
            ttl_seconds: None,
            lifetimes: BTreeMap::new(),
            lifetime_parameters: Vec::new(),
            pings: Vec::new(),
            breakpoints: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CacheModel {
    None,
    /// The longest common prefix with any earlier request is a cache hit.
    Prefix,
    /// Only a complete prefix that was saved earlier is a cache hit.
    Entries,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BreakpointRules {
    pub style: BreakpointStyle,
    /// The maximum number of breakpoints in one request.
    pub limit: usize,
    /// The number of blocks, including its own, that a breakpoint searches backwards for a cache entry.
    pub look_back: usize,
    /// Whether the upstream caches the end of each request without a breakpoint.
    #[serde(default)]
    pub implicit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BreakpointStyle {
    CacheControl,
    PromptCacheBreakpoint,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PriceRules {
    /// The price of a cached token, as a multiple of the input token price.
    pub read: f64,
    /// The price of a token written to the cache, as a multiple of the input token price.
    pub write: f64,
    /// Dollars per million input tokens.
    pub input: Option<f64>,
    /// Dollars per million output tokens.
    pub output: Option<f64>,
}

impl Default for PriceRules {
    fn default() -> Self {
        Self { read: 0.1, write: 1.0, input: None, output: None }
    }
}

/// The body field or header that carries a conversation's cache routing key, unless the client already set it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AffinityRules {
    pub field: Option<String>,
    pub header: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UsageRules {
    /// Dotted paths to the cache read count in a Chat response or chunk, tried after the standard path.
    pub cached: Vec<String>,
    /// Dotted paths to the cache write count.
    pub written: Vec<String>,
    /// Whether the upstream omits the count on a cache miss, so that a missing count means zero.
    pub absent_is_zero: bool,
    /// Whether a Chat stream has usage only if the request sets `stream_options.include_usage`. refrain then sets it.
    pub on_request: bool,
    /// The setting that makes the upstream report cached tokens.
    pub hint: Option<String>,
}
