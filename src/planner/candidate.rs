//! Builds one candidate plan for a request, and estimates its cost.

use std::sync::Arc;

use super::amendment::Amendment;
use super::compaction::IndexedMessage;
use super::context::PlanningContext;
use super::reasoning::{ReasoningSelector, extend_prefix_hash};
use super::relocation::reindex_system_breakpoint;
use crate::cache::count_update_bytes;
use crate::transcript::{
    CacheBreakpoint, CacheEstimate, CachePlan, Digest, Message, PersistentList, Plan, PlannedMessage, PromptPosition,
    PromptPreamble, PromptUpdate, ReasoningSource, Relocation, Repair, Role, Turn,
};

/// Withheld reasoning is charged at this multiple of its size, so that a plan never wins by losing it.
const WITHHELD_REASONING_PENALTY: u64 = 2;

/// The leading messages that a candidate takes from an earlier turn's plan.
#[derive(Clone, Copy)]
pub struct ReusedPrefix<'a> {
    pub base: &'a Arc<Turn>,
    pub message_count: usize,
    /// The prefix includes messages that the client has since changed or removed.
    pub defers_changes: bool,
}

impl ReusedPrefix<'_> {
    pub fn iter_messages(&self) -> impl Iterator<Item = &Arc<PlannedMessage>> {
        self.base.plan.messages.iter().take(self.message_count)
    }

    pub fn is_whole_plan(&self) -> bool {
        self.message_count == self.base.plan.messages.len()
    }

    fn compute_hash(&self) -> Digest {
        if self.is_whole_plan() {
            return self.base.plan.prefix_hash;
        }
        self.iter_messages().fold(Digest::default(), |hash, message| extend_prefix_hash(hash, message))
    }
}

/// One way to send the request.
pub struct CandidatePlan<'a> {
    pub plan: Plan,
    pub prefix: Option<ReusedPrefix<'a>>,
    /// The index, in the client's history, of the first message after the reused prefix.
    pub first_appended_index: usize,
    /// The repairs of the preamble. Those of the history follow from the request's changes.
    pub repairs: Vec<Repair>,
    pub relocation: Option<Relocation>,
    pub estimate: CacheEstimate,
    /// The cost of the request plus the overhead of its repairs, in uncached input tokens. The lowest wins.
    pub score: f64,
}

impl<'a> CandidatePlan<'a> {
    /// Builds the plan that sends `preamble`, then `prefix`, then `appended_messages`.
    pub fn build(
        context: &PlanningContext<'a>,
        preamble: Arc<PromptPreamble>,
        prefix: Option<ReusedPrefix<'a>>,
        appended_messages: Vec<IndexedMessage>,
        Amendment { update, allowed_tools, repairs, relocation }: Amendment,
    ) -> Self {
        let reused_count = prefix.map_or(0, |prefix| prefix.message_count);
        let defers_changes = prefix.is_some_and(|prefix| prefix.defers_changes);
        let first_appended_index =
            appended_messages.first().map_or(context.aligned.request.messages.len(), |first| first.index);
        // Relocated sections are the client's own text, so an update that holds them adds nothing to the prompt.
        let new_update_bytes = update.as_ref().filter(|_| relocation.is_none()).map_or(0, count_update_bytes);
        let relocation = relocation.or_else(|| prefix?.base.report.relocation.clone());
        let section_carrier_index = relocation.as_ref().and_then(|relocation| relocation.carrier_index);
        let (messages, prefix_hash) = plan_messages(context, &preamble, prefix, appended_messages, update);

        // Prompt updates and deferred removals are paid for on every request. That overhead accumulates in
        // the score, so the unrepaired plan wins once the overhead exceeds the cost of one cache break.
        let overhead_bytes = sum_overhead_bytes(context, &messages, section_carrier_index, defers_changes);
        let inherited_overhead_tokens = match prefix {
            Some(prefix) if prefix.is_whole_plan() && overhead_bytes > 0 => {
                prefix.base.plan.accumulated_overhead_tokens
            }
            _ => 0,
        };
        let new_overhead_tokens =
            (context.cache.estimate_tokens(overhead_bytes) as f64 * context.prices.read).ceil() as u64;
        let withheld_bytes: u64 = messages.iter().map(|message| get_withheld_reasoning_bytes(context, message)).sum();
        let penalty_tokens =
            context.cache.estimate_tokens(new_update_bytes + WITHHELD_REASONING_PENALTY * withheld_bytes);

        let plan = Plan {
            preamble,
            breakpoints: reindex_breakpoints(context, messages.len(), relocation.as_ref(), defers_changes),
            messages,
            prefix_hash,
            reused_message_count: reused_count,
            accumulated_overhead_tokens: inherited_overhead_tokens + new_overhead_tokens,
            allowed_tools,
            compaction: context.history.compaction.cloned(),
            cache: CachePlan::default(),
        };
        let estimate = context.estimate_plan(&plan);
        let score = estimate.cost(&context.prices) + (inherited_overhead_tokens + penalty_tokens) as f64;
        Self { plan, prefix, first_appended_index, repairs, relocation, estimate, score }
    }
}

/// Returns the offset in `messages` of the message that a prompt update is attached to: the newest user
/// message or tool result.
pub fn find_update_carrier(messages: &[IndexedMessage]) -> Option<usize> {
    messages.iter().rposition(|indexed| matches!(indexed.message.wire_message.role(), Role::User | Role::Tool))
}

/// Appends `appended_messages` to `prefix`, each with its reasoning, and attaches `update` to its carrier.
/// Returns all planned messages and their prefix hash.
fn plan_messages(
    context: &PlanningContext,
    preamble: &PromptPreamble,
    prefix: Option<ReusedPrefix>,
    appended_messages: Vec<IndexedMessage>,
    mut update: Option<PromptUpdate>,
) -> (PersistentList<PlannedMessage>, Digest) {
    let parent_prefix = prefix.filter(|prefix| context.aligned.has_parent(prefix.base));
    let reused_parent_count = parent_prefix.map_or(0, |prefix| prefix.message_count);
    let defers_changes = prefix.is_some_and(|prefix| prefix.defers_changes);
    let mut selector = ReasoningSelector::new(context, preamble, reused_parent_count, defers_changes);

    let carrier_offset = find_update_carrier(&appended_messages);
    let mut prefix_hash = prefix.map(|prefix| prefix.compute_hash()).unwrap_or_default();
    let mut planned_messages = Vec::with_capacity(appended_messages.len());
    for (offset, IndexedMessage { index, message }) in appended_messages.into_iter().enumerate() {
        let reasoning = selector.select_source(message, index, prefix_hash);
        let planned =
            PlannedMessage::new(message.clone(), reasoning, update.take_if(|_| Some(offset) == carrier_offset));
        prefix_hash = extend_prefix_hash(prefix_hash, &planned);
        planned_messages.push(Arc::new(planned));
    }
    let messages = match prefix {
        Some(prefix) => prefix.base.plan.messages.with_tail(prefix.message_count, planned_messages),
        None => planned_messages.into_iter().collect(),
    };
    (messages, prefix_hash)
}

/// Returns the size of the prompt updates in `messages`, and of the text whose removal is deferred.
fn sum_overhead_bytes(
    context: &PlanningContext,
    messages: &PersistentList<PlannedMessage>,
    section_carrier_index: Option<usize>,
    defers_changes: bool,
) -> u64 {
    let other_messages = messages.iter().enumerate().filter(|&(index, _)| Some(index) != section_carrier_index);
    let update_bytes = other_messages.filter_map(|(_, planned)| planned.update.as_ref()).map(count_update_bytes).sum();
    if !defers_changes {
        return update_bytes;
    }
    let get_bytes = |message: &Message| u64::from(message.wire_message.metadata.prompt_bytes);
    let sent_bytes: u64 = messages.iter().map(|planned| get_bytes(&planned.message)).sum();
    let requested_bytes = context.history.iter().map(|indexed| get_bytes(indexed.message)).sum();
    update_bytes + sent_bytes.saturating_sub(requested_bytes)
}

fn get_withheld_reasoning_bytes(context: &PlanningContext, planned: &PlannedMessage) -> u64 {
    let ReasoningSource::Withheld = planned.reasoning else { return 0 };
    let original =
        context.transcript.find_reply_by_message(planned.message.id).map_or(&planned.message, |reply| &reply.message);
    original.wire_message.metadata.reasoning.map_or(0, |reasoning| u64::from(reasoning.prompt_bytes))
}

/// Converts the client's cache breakpoints to positions in a plan of `planned_count` messages. The plan
/// and the client's history end with the same messages, so each keeps its distance from the end.
fn reindex_breakpoints(
    context: &PlanningContext,
    planned_count: usize,
    relocation: Option<&Relocation>,
    defers_changes: bool,
) -> Vec<CacheBreakpoint> {
    let request = &context.aligned.request;
    let first_sent_index = if defers_changes { 0 } else { context.history.tail_start };
    let reindex = |breakpoint: &CacheBreakpoint| {
        let position = match breakpoint.position {
            PromptPosition::Message(index) if index < first_sent_index => return None,
            PromptPosition::Message(index) => {
                PromptPosition::Message((index + planned_count).checked_sub(request.messages.len())?)
            }
            PromptPosition::System(_) if let Some(relocation) = relocation => {
                return reindex_system_breakpoint(relocation, breakpoint);
            }
            position => position,
        };
        Some(CacheBreakpoint { position, ..breakpoint.clone() })
    };
    request.breakpoints.iter().filter_map(reindex).collect()
}
