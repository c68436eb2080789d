//! The changes that were detected in a request, the repairs that were applied, and the estimated cache usage.

use serde::{Deserialize, Serialize};

use super::{EntryLifetime, KeepWarmEstimate, PromptPosition, Relocation};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TurnReport {
    /// The differences from the parent request, other than appended messages, in prompt order.
    pub changes: Vec<Change>,
    /// The first position at which the projection differs from the cached prefix.
    #[serde(rename = "broke")]
    pub cache_break: Option<CacheBreak>,
    /// The kinds of repair that this request newly required.
    pub repairs: Vec<Repair>,
    /// Why each cause among the unrepaired changes was not repaired. Causes that no mode repairs are omitted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub obstacles: Vec<(Cause, RepairObstacle)>,
    /// The sections that the plan has moved, in this request or in the earlier one whose preamble it reuses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relocation: Option<Relocation>,
    /// The estimate for the request as the client sent it.
    pub direct: CacheEstimate,
    /// The estimate for the projected request. In `observe` mode, for the projection that `faithful` would send.
    pub projected: CacheEstimate,
    /// The part of `projected` that is restored reasoning.
    #[serde(rename = "restored")]
    pub restored_reasoning: CacheEstimate,
    /// Prompt bytes per token, calibrated by the usage reported for earlier requests.
    pub bytes_per_token: f32,
    /// The token prices from the profile or the settings.
    pub prices: Prices,
    /// The lifetime of the request's cache entry, whose write price is in `prices`.
    #[serde(skip_serializing_if = "EntryLifetime::is_default")]
    pub lifetime: EntryLifetime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_warm: Option<KeepWarmEstimate>,
    /// The new tokens that the parent turn wrote to the cache, if this is the first turn to continue it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continued_write: Option<CacheWrite>,
    /// The name of the configured user who sent the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The patterns with which the server classified changes. They are recorded on the first turn of a
    /// conversation, so that commands which only read the store classify changes in the same way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declared_patterns: Option<Box<DeclaredPatterns>>,
}

/// The values of `--volatile`, `--volatile-tag` and `--pruned-placeholder`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeclaredPatterns {
    pub volatile_values: Vec<String>,
    pub volatile_tags: Vec<String>,
    pub pruned_placeholders: Vec<String>,
}

/// The cache model's prediction for one prompt. All counts are estimated tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheEstimate {
    #[serde(rename = "tokens")]
    pub prompt_tokens: u64,
    /// The length of the longest prefix shared with an earlier request.
    #[serde(rename = "matched")]
    pub matched_tokens: u64,
    /// The matched tokens that would be cached if no entry had expired.
    #[serde(rename = "cacheable")]
    pub cacheable_tokens: u64,
    /// The cacheable tokens that are expected to be still cached.
    #[serde(rename = "cached")]
    pub cached_tokens: u64,
    /// Tokens billed at the price of a cache write.
    #[serde(rename = "written")]
    pub cache_write_tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prices {
    /// The price of a cached token, as a multiple of the input token price.
    pub read: f64,
    /// The price of a token written to the cache, as a multiple of the input token price.
    pub write: f64,
    /// Dollars per million input tokens.
    pub input: Option<f64>,
    /// Dollars per million output tokens.
    pub output: Option<f64>,
}

/// Tokens that were written to the cache at a premium over the input price.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheWrite {
    #[serde(rename = "tokens")]
    pub token_count: u64,
    pub prices: Prices,
}

impl Default for Prices {
    fn default() -> Self {
        Self { read: 0.1, write: 1.0, input: None, output: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The position in this request. For a removal, the position that the removed element would have.
    #[serde(rename = "place")]
    pub position: PromptPosition,
    /// The position in the parent request. `None` for an addition.
    #[serde(rename = "was")]
    pub previous_position: Option<PromptPosition>,
    pub cause: Cause,
    /// Whether the projection preserves the cached prefix despite the change.
    #[serde(rename = "repaired")]
    pub is_repaired: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheBreak {
    #[serde(rename = "place")]
    pub position: PromptPosition,
    pub cause: Cause,
    /// The estimated tokens that would have been read from the cache without the break.
    pub tokens_lost: u64,
}

/// Why a change was not repaired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RepairObstacle {
    /// The upstream refused an earlier attempt that had repairs.
    RepairsRefused,
    /// The profile lacks the feature that the repair needs.
    Unsupported,
    NeedsEconomy,
    UnverifiedParent,
    /// The request starts a conversation, so there is no earlier text to keep.
    FirstRequest,
    ColdCache,
    /// Another change, which has no repair, broke the prefix.
    OtherBreak,
    /// The last message is the assistant's, so there is no position for a prompt update.
    TrailingAssistant,
    /// No plan could convey the change, or the unrepaired plan was cheaper.
    NoCheaperPlan,
}

/// Why tokens cost more than a cache read: the change that broke a prefix, or one of [`Cause::NOT_CHANGES`].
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
    strum::Display,
    strum::IntoStaticStr,
    strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    ModelChanged,
    ToolsReordered,
    ToolAdded,
    ToolWithdrawn,
    ToolChanged,
    Clock,
    VolatileValue,
    SystemLineAdded,
    SystemLineWithdrawn,
    SystemRewritten,
    Respelled,
    ReasoningDropped,
    /// A tagged block in a user message was rewritten or added.
    BlockRewritten,
    /// A tagged block was removed from an earlier message.
    ReminderMoved,
    ResultPruned,
    WindowSlid,
    MessageEdited,
    MessageRemoved,
    MessageInserted,
    ClientCompaction,
    /// refrain's own compaction.
    Compaction,
    /// refrain dropped its prompt updates, or applied the removals that it had deferred.
    Scheduled,
    /// A refusal changed the projection's options.
    Refusal,
    /// The request went to another endpoint of its pool, or to or from a fallback route.
    EndpointChanged,
    /// A conversation's first request broke a prefix that it mostly shares with another conversation.
    BetweenConversations,
    Expired,
    ProviderMiss,
    UnreadWrite,
}

impl Cause {
    /// The causes that occur only in losses, and never in a [`Change`] or a [`CacheBreak`].
    pub const NOT_CHANGES: [Self; 4] =
        [Self::BetweenConversations, Self::Expired, Self::ProviderMiss, Self::UnreadWrite];

    /// Iterates over the causes of changes, which precede the others.
    pub fn iter_changes() -> impl Iterator<Item = Self> {
        <Self as strum::IntoEnumIterator>::iter().filter(|cause| !Self::NOT_CHANGES.contains(cause))
    }

    /// Whether a loss with this cause counts as a cache break.
    pub fn is_break(self) -> bool {
        !matches!(self, Self::Expired | Self::ProviderMiss | Self::UnreadWrite)
    }
}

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
    strum::Display,
    strum::IntoStaticStr,
    strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Repair {
    Spelling,
    ToolOrder,
    Clock,
    VolatileValue,
    AddedLines,
    AddedTools,
    RewrittenLines,
    RewrittenBlock,
    RestrictedTools,
    HeldBack,
    /// The projection extends an earlier projection that is still cached.
    WarmReturn,
    ReasoningRestored,
    ReasoningStripped,
    /// A placeholder replaces a content part that the upstream does not accept.
    PartReplaced,
    ParameterStripped,
    /// A call got a placeholder result, a result without a call became text, or results were moved to their calls.
    CallsPaired,
    ArgumentsWrapped,
    EmptyContentRemoved,
    SystemJoined,
    ToolRenamed,
    SchemaAdapted,
    EffortReplaced,
    /// Sections of data were moved out of the shared part of the system prompt.
    Relocation,
}
