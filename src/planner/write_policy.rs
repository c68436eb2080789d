//! Decides whether a cache write is likely enough to be read that it repays its premium.

use super::context::PlanningContext;
use crate::cache::{PromptBoundaries, ReadCounts, WriteOutcomes, extend_hash};
use crate::transcript::{ExtensionHistory, Issuer, Plan, PrefixHash, PromptPosition, Turn, WriteClass};

/// The initial extension rate of a conversation. Without tools, one changed prompt stops the writes.
const INITIAL_EXTENSION_PERCENT: u8 = 45;
const INITIAL_TOOL_EXTENSION_PERCENT: u8 = 80;
/// The weight of the latest request in the extension rate.
const LATEST_REQUEST_PERCENT: u32 = 40;
/// Up to this depth, the end of a request is also judged by what followed at the same depth in other conversations.
const MAX_CLASSIFIED_DEPTH: u8 = 2;
/// A prefix that more than this many earlier requests had is always written.
pub const MAX_CLASSIFIED_SHARE_COUNT: usize = 3;

/// At a write price of 1.25, these priors stop a class after 1, 3, 7 and 2 unread writes.
const FIRST_REQUEST_PRIOR: ReadCounts = ReadCounts { reads: 0.5, writes: 1.0 };
const FIRST_TOOL_REQUEST_PRIOR: ReadCounts = ReadCounts { reads: 1.0, writes: 1.0 };
const LATER_REQUEST_PRIOR: ReadCounts = ReadCounts { reads: 2.0, writes: 2.0 };
const SHARED_PREFIX_PRIOR: ReadCounts = ReadCounts { reads: 0.75, writes: 1.0 };

/// The decision on the end of a prompt.
pub struct EndDecision {
    pub should_write: bool,
    pub history: ExtensionHistory,
    /// Set if the client keeps changing its last messages: the index of the first one that it is expected to change.
    pub unstable_index: Option<usize>,
}

/// Decides whether the next request is likely to extend `plan`, and adds this request to `outcomes`.
pub fn decide_end(
    context: &PlanningContext,
    plan: &Plan,
    boundaries: &PromptBoundaries,
    outcomes: &mut WriteOutcomes,
) -> EndDecision {
    let has_tools = !plan.preamble.tools.is_empty();
    let parent = context.aligned.parent.as_deref();
    let parent_history = parent.and_then(|parent| Some((parent, &parent.plan.cache.layout.as_ref()?.history)));
    let mut history = match parent_history {
        Some((parent, history)) => extend_history(context, plan, parent, history, outcomes),
        None => {
            let application_end = if has_tools { PromptPosition::System(0) } else { PromptPosition::Message(0) };
            let is_agent = has_tools || parent.is_some();
            ExtensionHistory {
                depth: if parent.is_some() { u8::MAX } else { 0 },
                extension_percent: if is_agent { INITIAL_TOOL_EXTENSION_PERCENT } else { INITIAL_EXTENSION_PERCENT },
                application_hash: boundaries.find_before(application_end).map(|end| end.hash).unwrap_or_default(),
                ..ExtensionHistory::default()
            }
        }
    };

    // No request continues a summary request.
    let is_summary = context.aligned.lineage.issuer == Issuer::Summary;
    let mut should_write = !is_summary && repays_write(context, f64::from(history.extension_percent) / 100.0);
    if history.depth <= MAX_CLASSIFIED_DEPTH && !is_summary {
        let prior = match (history.depth, has_tools) {
            (0, false) => FIRST_REQUEST_PRIOR,
            (0, true) => FIRST_TOOL_REQUEST_PRIOR,
            _ => LATER_REQUEST_PRIOR,
        };
        // An application that is new is judged by how other new applications fared.
        let own_class = build_class(history.application_hash, b"end", history.depth);
        let fallback_class = build_class(PrefixHash(has_tools.into()), b"new", history.depth);
        let rates = &context.index.read_rates;
        history.end_classes = vec![own_class];
        let counts = rates.get_counts(own_class).unwrap_or_else(|| {
            history.end_classes.push(fallback_class);
            rates.get_counts(fallback_class).unwrap_or_default()
        });
        should_write &= repays_write(context, counts.estimate_rate(prior));
        outcomes.writable.extend(&history.end_classes);
    }

    let previous_count = parent_history.and_then(|(_, history)| history.rewritten_message_count);
    let repeated_count = history.rewritten_message_count.filter(|&count| count == 1 || Some(count) == previous_count);
    let unstable_index = repeated_count.and_then(|count| plan.messages.len().checked_sub(count));
    EndDecision { should_write, history, unstable_index }
}

fn extend_history(
    context: &PlanningContext,
    plan: &Plan,
    parent: &Turn,
    parent_history: &ExtensionHistory,
    outcomes: &mut WriteOutcomes,
) -> ExtensionHistory {
    let divergence = context.view_plan(plan).find_divergence(&context.view_plan(&parent.plan));
    let transcript = context.transcript;
    let is_first_child = transcript.children(parent.id).iter().all(|child| transcript.replies_to(child.id).is_empty());
    if divergence.is_extension && is_first_child {
        outcomes.readable.extend(&parent_history.end_classes);
    }
    let retained_percent = u32::from(parent_history.extension_percent) * (100 - LATEST_REQUEST_PERCENT) / 100;
    let added_percent = if divergence.is_extension { LATEST_REQUEST_PERCENT } else { 0 };
    ExtensionHistory {
        depth: parent_history.depth.saturating_add(1),
        extension_percent: (retained_percent + added_percent) as u8,
        rewritten_message_count: match divergence.position {
            PromptPosition::Message(index) if !divergence.is_extension => Some(parent.plan.messages.len() - index),
            _ => None,
        },
        application_hash: parent_history.application_hash,
        end_classes: Vec::new(),
    }
}

/// Whether a prefix that `share_count` earlier requests had is likely to be sent once more.
pub fn should_write_shared_prefix(context: &PlanningContext, share_count: usize) -> bool {
    let counts = context.index.read_rates.get_counts(build_shared_class(share_count)).unwrap_or_default();
    share_count > MAX_CLASSIFIED_SHARE_COUNT || repays_write(context, counts.estimate_rate(SHARED_PREFIX_PRIOR))
}

/// Returns the class of a write of a prefix that exactly `share_count` earlier requests had.
pub fn build_shared_class(share_count: usize) -> WriteClass {
    build_class(PrefixHash::default(), b"shared", share_count as u8)
}

fn build_class(hash: PrefixHash, name: &[u8], level: u8) -> WriteClass {
    WriteClass(extend_hash(extend_hash(hash, name), &[level]).0)
}

fn repays_write(context: &PlanningContext, read_probability: f64) -> bool {
    read_probability * (1.0 - context.prices.read) >= context.prices.write - 1.0
}
