//! The part of a plan that concerns the upstream's cache: where refrain places its own breakpoints, and the evidence
//! that the next turn of the conversation builds on.

use serde::{Deserialize, Serialize};

use super::PromptPosition;

/// A hash of a prompt up to a [`PromptBoundary`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PrefixHash(pub u64);

/// Identifies a kind of cache write whose read rate is tracked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteClass(pub u64);

/// The default value describes an imported turn, or one that was stored in format 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CachePlan {
    /// The hash of the whole planned prompt.
    pub projected_hash: Option<PrefixHash>,
    /// The hash of the client's whole prompt, if it was computed.
    pub direct_hash: Option<PrefixHash>,
    /// `None` if the upstream has no breakpoints, or if the client places its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<BreakpointLayout>,
}

/// refrain's own breakpoints in one request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BreakpointLayout {
    /// The prefixes that the upstream has cached after this request, in prompt order.
    pub breakpoints: Vec<PlannedBreakpoint>,
    /// The line boundaries at which a text block is split in two, in prompt order. A cache entry is read only by a
    /// request that has the same splits before it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub splits: Vec<PromptBoundary>,
    /// The name of the lifetime of all the breakpoints. `None` for the default lifetime.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<String>,
    pub history: ExtensionHistory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedBreakpoint {
    pub boundary: PromptBoundary,
    pub kind: BreakpointKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BreakpointKind {
    /// Ends a prefix that other conversations may share. The following turns keep it.
    Shared,
    /// Ends a part of this conversation's history.
    History,
    /// The upstream reads or writes this prefix without a marker, so none is sent.
    Implicit,
}

/// A position at which a prefix can end: after a tool, a message, a block of a message, or a line of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptBoundary {
    pub hash: PrefixHash,
    /// The length of the prefix in prompt bytes.
    pub offset: u64,
    pub position: PromptPosition,
    /// The index of the prefix's last block. `None` if the prefix includes the whole tool or message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_index: Option<usize>,
    /// The length of the prefix's part of that block, in bytes of escaped JSON text. `None` for the whole block.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line_end: Option<usize>,
}

/// How the requests of one conversation have related to their predecessors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExtensionHistory {
    /// The number of earlier requests in the conversation. It saturates.
    pub depth: u8,
    /// A moving average of the percentage of requests that extended the previous prompt.
    pub extension_percent: u8,
    /// The number of messages at the end of the previous prompt that this request changed, if it changed any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewritten_message_count: Option<usize>,
    /// Identifies the application: the hash of the first request's tools, or of its system prompt if it had none.
    pub application_hash: PrefixHash,
    /// The classes that are credited with a read if a later request extends this prompt.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub end_classes: Vec<WriteClass>,
}
