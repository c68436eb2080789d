//! Chooses refrain's own cache breakpoints from what earlier requests sent.
//!
//! The upstream bills a write up to the last breakpoint, so only that one has a cost, and `write_policy` decides it.
//! The breakpoints before it are free, and go where a later request is most likely to diverge.

use super::candidate::CandidatePlan;
use super::context::PlanningContext;
use super::keep_warm::{BreakpointLifetime, select_own_lifetimes};
use super::observation::PromptExtension;
use super::prefix_evidence::{PrefixEvidence, collect_evidence, inherit_evidence};
use super::write_policy::{EndDecision, decide_end};
use crate::cache::{PromptBoundaries, WriteOutcomes};
use crate::dialect::read;
use crate::profile::BreakpointRules;
use crate::projection::{MIN_BYTES_PER_TOKEN, is_client_managed};
use crate::transcript::{
    BreakpointKind, BreakpointLayout, CacheEstimate, LearnedConstraint, Plan, PlannedBreakpoint, PromptBoundary,
    PromptPosition, Role,
};

pub struct BreakpointDecision {
    pub layout: BreakpointLayout,
    pub estimate: CacheEstimate,
    pub outcomes: WriteOutcomes,
}

/// Returns `None` if refrain places no breakpoints in this request. `extension` is set if the prompt of `candidate`
/// extends the parent's.
pub fn plan_breakpoints(
    context: &PlanningContext,
    candidate: &CandidatePlan,
    extension: Option<&PromptExtension>,
) -> Option<BreakpointDecision> {
    let (plan, attempt) = (&candidate.plan, context.attempt);
    let rules = context.cache.rules.breakpoints.as_ref()?;
    if is_client_managed(&context.aligned.request, attempt.target.dialect)
        || attempt.options.constraints.contains(&LearnedConstraint::RefusesBreakpoints)
    {
        return None;
    }

    let lifetimes = select_own_lifetimes(context, candidate.estimate.prompt_tokens);
    let shared_ttl_seconds = lifetimes.shared.get_name().map(|name| context.cache.rules.lifetimes[name].seconds);
    let mut outcomes = WriteOutcomes::default();
    let all_boundaries;
    let inherited = extension.and_then(|extension| Some((inherit_evidence(context, extension)?, extension)));
    let (evidence, boundaries) = match inherited {
        Some((evidence, extension)) => (evidence, &extension.new_boundaries),
        None => {
            all_boundaries = context.get_plan_boundaries(plan);
            let evidence = collect_evidence(context, candidate, &all_boundaries, shared_ttl_seconds, &mut outcomes);
            if extension.is_some() {
                // That a conversation repeats itself says nothing about prefixes that requests share.
                outcomes = WriteOutcomes::default();
            }
            (evidence, &*all_boundaries)
        }
    };
    let mut end_decision = decide_end(context, plan, boundaries, &mut outcomes);
    if lifetimes.history == BreakpointLifetime::Unprofitable {
        (end_decision.should_write, end_decision.unstable_index) = (false, None);
    }
    let writes_history = end_decision.should_write || end_decision.unstable_index.is_some();
    let ttl = if writes_history { lifetimes.history } else { lifetimes.shared }.get_name().map(String::from);
    let breakpoints = select_breakpoints(context, plan, rules, boundaries, &evidence, &end_decision);

    let written_bytes = breakpoints.last().map_or(0, |last| last.boundary.offset);
    let count_tokens = |byte_count| context.cache.estimate_entry_tokens(byte_count);
    let cached_tokens = count_tokens(evidence.readable.map_or(0, |readable| readable.offset));
    let estimate = match context.get_cached_parent() {
        // The entries that the parent left are unknown.
        Some(parent) if parent.plan.cache.layout.is_none() => candidate.estimate,
        _ => CacheEstimate {
            cacheable_tokens: count_tokens(evidence.cacheable_bytes).max(cached_tokens),
            cached_tokens,
            cache_write_tokens: count_tokens(written_bytes).saturating_sub(cached_tokens),
            ..candidate.estimate
        },
    };
    let mut splits = evidence.splits;
    let is_marked = |shared: &PromptBoundary| breakpoints.iter().any(|breakpoint| breakpoint.boundary == *shared);
    splits.extend(evidence.shared.filter(|shared| shared.line_end.is_some() && is_marked(shared)));
    let layout = BreakpointLayout { breakpoints, splits, ttl, history: end_decision.history };
    Some(BreakpointDecision { layout, estimate, outcomes })
}

/// Returns at most `rules.limit` explicit breakpoints and the implicit ones, in prompt order.
fn select_breakpoints(
    context: &PlanningContext,
    plan: &Plan,
    rules: &BreakpointRules,
    boundaries: &PromptBoundaries,
    evidence: &PrefixEvidence,
    end_decision: &EndDecision,
) -> Vec<PlannedBreakpoint> {
    use BreakpointKind::{History, Implicit, Shared};
    let with_kind = |boundary: Option<PromptBoundary>, kind| Some(PlannedBreakpoint { boundary: boundary?, kind });
    let find_before_message = |index| boundaries.find_before(PromptPosition::Message(index));

    let end = boundaries.get_end().filter(|_| end_decision.should_write || rules.implicit);
    let stable_end = end_decision.unstable_index.filter(|&index| index > 0).and_then(find_before_message);
    let last = [end, stable_end, evidence.shared, evidence.readable].into_iter().flatten().max_by_key(|end| end.offset);
    let Some(last) = last else { return Vec::new() };

    // Another conversation can share a prefix only if it has none of this conversation's replies.
    let classify = |boundary: PromptBoundary| match boundary.position {
        PromptPosition::Message(_) if boundary.block_index.is_none() && context.aligned.parent.is_some() => History,
        _ => Shared,
    };
    let read_kind = evidence.readable.map_or(History, |readable| match classify(readable) {
        History if readable != last && is_within_look_back(plan, readable, last, rules) => Implicit,
        kind => kind,
    });
    let by_priority = [
        with_kind(end, if rules.implicit { Implicit } else { History }),
        with_kind(evidence.readable, read_kind),
        with_kind(stable_end, History),
        evidence.shared.and_then(|shared| with_kind(Some(shared), classify(shared))),
    ];
    // Clients often rewrite a final user message, or only its last block.
    let last_index = plan.messages.len().saturating_sub(1);
    let ends_with_user = plan.messages.last().is_some_and(|last| last.message.wire_message.role() == Role::User);
    let last_block = boundaries.find_last(|boundary| boundary.block_index.is_some() && boundary.line_end.is_none());
    let before_user = find_before_message(last_index).filter(|_| ends_with_user && last_index > 0 && !rules.implicit);
    let candidates = (by_priority.into_iter().flatten())
        .chain(evidence.preamble_ends.iter().map(|&boundary| PlannedBreakpoint { boundary, kind: Shared }))
        .chain(with_kind(last_block.filter(|block| block.position == PromptPosition::Message(last_index)), Shared))
        .chain(with_kind(before_user, History));

    let (mut breakpoints, mut explicit_count) = (Vec::<PlannedBreakpoint>::new(), 0);
    for breakpoint in candidates {
        let (boundary, is_explicit) = (breakpoint.boundary, breakpoint.kind != Implicit);
        if boundary.offset <= last.offset
            && boundary.offset / MIN_BYTES_PER_TOKEN >= context.cache.rules.min_tokens
            && (!is_explicit || explicit_count < rules.limit)
            && breakpoints.iter().all(|other| other.boundary.hash != boundary.hash)
        {
            explicit_count += usize::from(is_explicit);
            breakpoints.push(breakpoint);
        }
    }
    breakpoints.sort_by_key(|breakpoint| breakpoint.boundary.offset);
    breakpoints
}

/// Whether a breakpoint at `last` finds the entry that ends at `entry_end`, which is the end of a message.
fn is_within_look_back(plan: &Plan, entry_end: PromptBoundary, last: PromptBoundary, rules: &BreakpointRules) -> bool {
    let (PromptPosition::Message(entry_index), PromptPosition::Message(last_index)) =
        (entry_end.position, last.position)
    else {
        return false;
    };
    let messages = plan.messages.iter_from(entry_index + 1).take(last_index.saturating_sub(entry_index));
    // One block is added to each message, for restored reasoning or a prompt update.
    let block_counts =
        messages.map(|planned| read::read_neutral_content(&planned.message.wire_message).parts.len() + 1);
    block_counts.take(rules.look_back).sum::<usize>() < rules.look_back
}
