//! The elements of a prompt in wire format: messages, tool definitions and cache breakpoints.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Digest, RenderCache};
use crate::json::Json;
pub use crate::text::BytePatch;

/// A wire format.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Dialect {
    /// OpenAI Chat Completions.
    Chat,
    /// Anthropic Messages.
    Messages,
    /// OpenAI Responses.
    Responses,
}

impl Dialect {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    /// Returns the dialect's request path, relative to the API's base path.
    pub fn endpoint_path(self) -> &'static str {
        match self {
            Self::Chat => "chat/completions",
            Self::Messages => "messages",
            Self::Responses => "responses",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// `system` or `developer`.
    System,
    User,
    Assistant,
    /// A message with tool results in any dialect, possibly followed by user text.
    Tool,
    /// A role or item type that refrain does not know. It is passed through within its own dialect.
    Other,
}

/// One serialization of one message, without the client's cache breakpoints.
///
/// In Chat and Messages the JSON is one message object. In Responses it is an array that holds either one item, or all
/// the reasoning, text and call items of one assistant step. A reply is therefore one `WireMessage` in every dialect.
/// Top-level system text is wrapped in a `system` message.
#[derive(Clone, Debug)]
pub struct WireMessage {
    pub dialect: Dialect,
    pub serialization: Serialization,
    pub metadata: MessageMetadata,
}

/// The properties of a message that ingestion and planning use without parsing its JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageMetadata {
    pub role: Role,
    /// Equal for all serializations of one message. It excludes reasoning and includes unknown fields.
    pub canonical_hash: Digest,
    /// Set only for an assistant message.
    pub response_fingerprint: Option<ResponseFingerprint>,
    /// Set if the message contains reasoning.
    pub reasoning: Option<ReasoningMetadata>,
    /// A hash of each tool call's id.
    pub call_id_hashes: Vec<u64>,
    /// The approximate size of the message in the prompt, excluding reasoning. Each media part counts as a fixed size.
    /// Ids and JSON punctuation do not count.
    pub prompt_bytes: u32,
}

/// A hash of an assistant message's text and tool calls that is the same however a client echoes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseFingerprint {
    pub digest: Digest,
    /// Whether any tool call has an id that looks random, unlike `call_0`.
    pub has_random_call_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningMetadata {
    /// A hash of the readable text only, which is the same in every dialect. `None` if there is no text.
    pub text_hash: Option<Digest>,
    /// A hash of the signatures and encrypted content, which only their issuer can verify.
    pub signature_hash: Option<Digest>,
    pub prompt_bytes: u32,
}

/// The JSON of a message. System text that contains a clock differs in every request, so it can be stored as patches to
/// an earlier message.
#[derive(Clone, Debug)]
pub enum Serialization {
    Full(Json),
    Patched {
        /// The message that the patches apply to. It is never patched itself.
        base: Arc<WireMessage>,
        /// Sorted by offset, and not overlapping.
        patches: Vec<BytePatch>,
    },
}

/// Extra capacity for patched JSON, so that slightly longer replacements cause no reallocation.
const PATCH_HEADROOM_BYTES: usize = 64;

impl WireMessage {
    pub fn to_json(&self) -> Json {
        match &self.serialization {
            Serialization::Full(json) => json.clone(),
            Serialization::Patched { base, patches } => {
                let base = base.to_json();
                let mut output = Vec::with_capacity(base.bytes().len() + PATCH_HEADROOM_BYTES);
                let mut offset = 0;
                for patch in patches {
                    output.extend_from_slice(&base.bytes()[offset..patch.range.start]);
                    output.extend_from_slice(&patch.replacement);
                    offset = patch.range.end;
                }
                output.extend_from_slice(&base.bytes()[offset..]);
                Json::from_validated(output)
            }
        }
    }

    pub fn role(&self) -> Role {
        self.metadata.role
    }

    /// Whether `self` and `other` differ at most in serialization and reasoning.
    pub fn is_equivalent_to(&self, other: &WireMessage) -> bool {
        self.metadata.canonical_hash == other.metadata.canonical_hash
    }

    /// Whether `self` and `other` have byte-identical JSON.
    pub fn is_identical_to(&self, other: &WireMessage) -> bool {
        std::ptr::eq(self, other) || (self.metadata == other.metadata && self.to_json() == other.to_json())
    }

    /// Returns the memory that the message occupies, excluding a shared base message.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.serialization {
                Serialization::Full(json) => json.bytes().len(),
                Serialization::Patched { patches, .. } => {
                    patches.iter().map(|patch| size_of::<BytePatch>() + patch.replacement.len()).sum()
                }
            }
    }
}

/// One entry of a request's `tools`, without the client's cache breakpoints.
#[derive(Debug)]
pub struct Tool {
    pub dialect: Dialect,
    pub json: Json,
    /// The tool's name, or its type if it has no name.
    pub name: String,
    /// Equal for definitions that differ only in key order.
    pub canonical_hash: Digest,
    /// Whether the definition contains a credential, as a remote MCP server's can. The store keeps a redacted copy, so
    /// an earlier copy must never replace the definition that the client sent.
    pub has_credential: bool,
    /// The most recent rendering of the tool.
    pub render_cache: RenderCache,
}

/// A client's cache breakpoint. It is stored apart from its message because breakpoints move on every request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheBreakpoint {
    pub position: PromptPosition,
    /// The indexes that lead to the object with the breakpoint: item (Responses only), block, nested block. Empty if
    /// the breakpoint is on the message or tool itself.
    pub path: Vec<u32>,
    /// `cache_control` or `prompt_cache_breakpoint`, as a JSON string.
    pub key: Json,
    pub value: Json,
}

/// A position in a prompt. The ordering is the order in which providers render a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PromptPosition {
    Tool(usize),
    System(usize),
    /// Index 0 is the first message after the leading system messages.
    Message(usize),
}

impl std::fmt::Display for PromptPosition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tool(index) => write!(f, "tool {}", index + 1),
            Self::System(_) => f.write_str("system text"),
            Self::Message(index) => write!(f, "message {}", index + 1),
        }
    }
}
