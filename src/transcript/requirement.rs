//! Restrictions on a request's history and tools. A profile can declare one, and a refusal can reveal one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Requirement {
    /// Every tool call has a result, and every result has a call.
    PairedCalls,
    /// The arguments of every earlier tool call are valid JSON.
    JsonArguments,
    /// No text block, message or list of tool calls is empty.
    NoEmptyContent,
    /// At most one system message precedes the conversation.
    SingleSystemMessage,
    /// A user message does not directly follow a tool result.
    AssistantAfterTool,
    /// A request that forces a tool call disables thinking.
    NoThinkingWithForcedTool,
    /// A tool name has at most 64 letters, digits, `_` and `-`.
    PortableToolNames,
    /// An object schema has `properties`, and the root schema has a `type`.
    SchemaProperties,
    /// An array schema has `items`.
    SchemaItems,
    /// A `pattern` has no Unicode property class, such as `\p{L}`.
    NoUnicodeClasses,
    /// A `pattern` has no lookahead or lookbehind.
    NoLookaround,
    /// A schema has no `pattern`.
    NoPatterns,
    /// A schema that the upstream enforces has closed objects, and no bounds or other value constraints.
    GrammarSubset,
}
