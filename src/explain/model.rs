//! The types of an explanation. Their text comes from the client, so code that displays it must escape it.

use jiff::Timestamp;
use serde::Serialize;

use super::pings::PingExplanation;
use crate::accounting::{CacheMisses, Cost, TokenBreakdown};
use crate::transcript::{
    CacheEstimate, Cause, EventId, FinishStatus, MessageId, Mode, MovedSection, PromptPosition, Repair, RepairObstacle,
    SessionId, TurnKind, Usage,
};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Explanation {
    pub totals: ExplanationTotals,
    /// In descending order of money lost, and then of money saved.
    pub causes: Vec<CauseTotals>,
    pub requests: Vec<RequestExplanation>,
}

/// Sums over the requests of an explanation. Apart from `requests`, they cover only the billed requests.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ExplanationTotals {
    #[serde(rename = "requests")]
    pub request_count: usize,
    #[serde(rename = "breaks")]
    pub break_count: usize,
    #[serde(rename = "bar")]
    pub breakdown: TokenBreakdown,
    pub misses: CacheMisses,
    /// The prompt tokens for which the upstream also reported cached tokens. If it is zero, the reuse is unknown.
    #[serde(rename = "reported_prompt")]
    pub reported_prompt_tokens: u64,
    #[serde(rename = "reported_cached")]
    pub reported_cached_tokens: u64,
    /// The cost of the prompts that were sent, including `ping_cost` and the output of summary requests.
    pub cost: Cost,
    /// The cost of the output for the client.
    pub output_cost: Cost,
    pub direct_cost: Cost,
    #[serde(rename = "pings")]
    pub ping_count: usize,
    pub ping_cost: Cost,
    /// The net saving that `--keep-warm` would have made on the requests that were served without it.
    pub potential_keep_warm_saving: Cost,
    /// Whether any request has a price in dollars.
    #[serde(rename = "priced")]
    pub is_priced: bool,
}

/// The sums for one cause over all requests.
#[derive(Clone, Debug, Serialize)]
pub struct CauseTotals {
    pub cause: Cause,
    /// The numbers of the requests in which the cause occurred.
    #[serde(rename = "requests")]
    pub request_numbers: Vec<usize>,
    pub tokens_lost: u64,
    /// How much more `tokens_lost` cost than if they had been cached.
    #[serde(rename = "lost")]
    pub lost_cost: Cost,
    pub tokens_saved: u64,
    #[serde(rename = "saved")]
    pub saved_cost: Cost,
    /// In `observe` mode, what `faithful` mode would have saved on the requests in which the cause broke the prefix.
    pub faithful_saving: Cost,
    /// The part of the prompt in which the cause first lost or saved tokens.
    pub section: Option<String>,
    pub description: &'static str,
    /// Names `section`, and says how to avoid the cause and what that would have saved.
    pub advice: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct RequestExplanation {
    /// The request's position in the explanation, starting at 1.
    pub number: usize,
    pub turn: EventId,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    pub model: String,
    /// The endpoint's URL, if the request could have gone to several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    pub mode: Mode,
    pub relation: TurnKind,
    /// Whether this is refrain's retry of the previous request, which the upstream refused.
    #[serde(rename = "retry")]
    pub is_retry: bool,
    /// The number of the request that this one continues, repeats or branches from.
    pub parent: Option<usize>,
    /// The number of the first request of this conversation.
    #[serde(rename = "line")]
    pub root_number: usize,
    /// For the first request of a conversation, the earlier request that `changes` are relative to.
    pub nearest: Option<NearestRequest>,
    #[serde(rename = "messages")]
    pub message_count: usize,
    /// `None` if there was no reply.
    pub reply: Option<MessageId>,
    #[serde(rename = "ending")]
    pub finish_status: Option<FinishStatus>,
    /// Why there was no reply, if that is known. A request that was not billed has no cost and no tokens.
    pub failure: Option<RequestFailure>,
    pub outcome: CacheOutcome,
    /// The estimated length of the longest prefix that the sent prompt shares with an earlier one.
    #[serde(rename = "matched")]
    pub matched_tokens: u64,
    #[serde(rename = "bar")]
    pub breakdown: TokenBreakdown,
    /// The cache estimate for the prompt that was sent upstream.
    #[serde(rename = "expected")]
    pub sent_estimate: CacheEstimate,
    /// The cache estimate for the client's unmodified prompt.
    #[serde(rename = "direct")]
    pub direct_estimate: CacheEstimate,
    #[serde(rename = "reported")]
    pub usage: Usage,
    pub misses: CacheMisses,
    /// In `observe` mode, the additional tokens that would have hit the cache in `faithful` mode.
    #[serde(rename = "repairable")]
    pub repairable_tokens: u64,
    /// The cost of the prompt that was sent, and of the output of a summary request.
    pub cost: Cost,
    /// The cost of the output for the client.
    pub output_cost: Cost,
    /// The estimated cost of the client's unmodified prompt.
    pub direct_cost: Cost,
    /// The keep-warm pings that renewed this request's cache entry. `cost` does not include them.
    pub pings: Vec<PingExplanation>,
    /// Only the sum over a whole conversation is meaningful, so it is not serialized.
    #[serde(skip)]
    pub potential_keep_warm_saving: Cost,
    #[serde(rename = "priced")]
    pub is_priced: bool,
    /// One finding for each combination of cause and effect, in prompt order.
    pub changes: Vec<Finding>,
    /// The new repairs that refrain made or, in `observe` mode, would have made.
    pub repairs: Vec<Repair>,
    /// The sections that refrain newly moved or, in `observe` mode, would have moved.
    pub moved_sections: Vec<MovedSection>,
    /// The texts of the prompt updates that refrain added. Empty unless diffs were requested for this request.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RequestFailure {
    pub status: u16,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct NearestRequest {
    /// `None` if the request is part of this explanation, in which case `number` is set.
    pub session: Option<SessionId>,
    pub number: Option<usize>,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
}

/// The most severe event that affected a request's cache hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CacheOutcome {
    Clean,
    Repaired,
    /// The prefix changed.
    Break,
    /// The prefix was unchanged, but its cache entry had expired.
    Expired,
    /// The prefix was unchanged and had not expired, but the provider reported no hit for it.
    ProviderMiss,
}

/// The changes in one request that have the same cause and effect.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub effect: ChangeEffect,
    /// The position of the first change.
    #[serde(rename = "place")]
    pub position: PromptPosition,
    #[serde(rename = "count")]
    pub change_count: usize,
    /// A request's lost tokens are attributed to the finding that caused its cache break.
    pub tokens_lost: u64,
    /// A request's saved tokens are attributed to its first repaired finding.
    pub tokens_saved: u64,
    /// Why the change was not repaired, if some mode has a repair for its cause.
    pub obstacle: Option<RepairObstacle>,
    /// Empty unless diffs were requested for this request.
    pub diff: Vec<DiffLine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ChangeEffect {
    /// The request's bytes changed but the prompt did not, so the cache is unaffected.
    Harmless,
    Repaired,
    /// The change was forwarded in `observe` mode, and `faithful` mode would have repaired it.
    Repairable,
    /// The change was forwarded, and the cached prefix ended at or before it.
    Broke,
    /// The change was forwarded when no prefix was cached.
    Cold,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DiffLine {
    #[serde(rename = "sign")]
    pub kind: DiffLineKind,
    /// One line of bounded length, with an ellipsis where it was truncated.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DiffLineKind {
    Removed,
    Added,
    /// Text that refrain generated: a heading, or the number of omitted lines.
    Remark,
}

impl RequestExplanation {
    pub fn is_billed(&self) -> bool {
        self.reply.is_some() || self.usage.prompt_tokens.is_some()
    }

    /// Returns a short label for the request's relation to earlier requests.
    pub fn describe_relation(&self) -> &'static str {
        match self.relation {
            _ if self.is_retry => "retry",
            TurnKind::Opening => "opening",
            TurnKind::Subagent => "sub-agent",
            TurnKind::Continuation => "continuation",
            TurnKind::Repeat => "repeat",
            TurnKind::Branch => "branch",
            TurnKind::Aside => "aside",
            TurnKind::Summary => "summary",
            TurnKind::Import => "import",
            TurnKind::Ping => "ping",
        }
    }
}

impl DiffLineKind {
    pub fn symbol(self) -> char {
        match self {
            Self::Removed => '-',
            Self::Added => '+',
            Self::Remark => ' ',
        }
    }
}
