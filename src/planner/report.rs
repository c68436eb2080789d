//! Builds the report for a selected plan: its repairs, its cache break and its estimated cost.

use super::candidate::CandidatePlan;
use super::context::PlanningContext;
use super::obstacles::list_obstacles;
use super::reasoning::get_sent_reasoning;
use super::repair_table::{is_incidental, select_repair};
use crate::accounting::RequestCost;
use crate::cache::PromptView;
use crate::ingest::are_harmless;
use crate::transcript::{
    CacheBreak, CacheEstimate, CacheWrite, Cause, Change, Mode, PlannedMessage, PromptPosition, ReasoningSource,
    Repair, Turn, TurnReport,
};

pub fn build_report(context: &PlanningContext, candidate: &CandidatePlan) -> TurnReport {
    let direct = context.estimate_direct_request();
    let mut changes = context.aligned.changes.clone();
    for change in &mut changes {
        change.is_repaired = is_repaired(context, candidate, change);
    }
    let parent = context.aligned.parent.as_ref();
    TurnReport {
        cache_break: parent.and_then(|parent| find_cache_break(context, candidate, parent, &changes, direct)),
        repairs: list_repairs(context, candidate, &changes),
        obstacles: list_obstacles(context, &changes),
        relocation: candidate.relocation.clone(),
        changes,
        direct,
        projected: candidate.estimate,
        restored_reasoning: estimate_restored_reasoning(context, candidate),
        bytes_per_token: context.cache.bytes_per_token,
        prices: context.prices,
        lifetime: Default::default(),
        keep_warm: None,
        continued_write: parent.and_then(|parent| find_continued_write(context, parent)),
        user: None,
        declared_patterns: if parent.is_none() { context.aligned.config.to_patterns() } else { None },
    }
}

/// Returns the new tokens that `parent` wrote to the cache, unless a billed request has already continued it.
fn find_continued_write(context: &PlanningContext, parent: &Turn) -> Option<CacheWrite> {
    let transcript = context.transcript;
    let write = RequestCost::new(parent, &transcript.get_billed_usage(parent.id)?).get_new_write()?;
    (!transcript.is_continued(parent.id)).then_some(write)
}

/// Whether `candidate` keeps the parent's prefix at the position of `change`.
fn is_repaired(context: &PlanningContext, candidate: &CandidatePlan, change: &Change) -> bool {
    let Some(prefix) = candidate.prefix.filter(|prefix| context.aligned.has_parent(prefix.base)) else {
        return match change.position {
            // The changed sections were moved to the newest message.
            PromptPosition::System(_) if candidate.relocation.is_some() => context
                .aligned
                .parent
                .as_ref()
                .is_some_and(|parent| parent.plan.preamble.id == candidate.plan.preamble.id),
            _ => change.cause == Cause::ToolsReordered && candidate.repairs.contains(&Repair::ToolOrder),
        };
    };
    match change.position {
        PromptPosition::Tool(_) | PromptPosition::System(_) => true,
        PromptPosition::Message(index) => prefix.defers_changes || index < candidate.first_appended_index,
    }
}

/// Returns the repairs that are new in this turn, sorted and without duplicates.
fn list_repairs(context: &PlanningContext, candidate: &CandidatePlan, changes: &[Change]) -> Vec<Repair> {
    let attempt = context.attempt;
    let mut repairs = candidate.repairs.clone();
    let respellings = changes.iter().filter(|change| change.is_repaired && change.cause == Cause::Respelled);
    let is_respelling_harmless = (context.aligned.parent.as_ref())
        .is_none_or(|parent| are_harmless(respellings, &parent.request, &context.aligned.request));
    let is_harmless = |change: &Change| change.cause == Cause::Respelled && is_respelling_harmless;
    for change in changes.iter().filter(|change| change.is_repaired && !is_harmless(change)) {
        let needs_repair = match change.position {
            // An intended change to the preamble may just undo an earlier one. If it needed a repair, that
            // is already in `candidate.repairs`.
            PromptPosition::Tool(_) | PromptPosition::System(_) => {
                is_incidental(change.cause) && candidate.prefix.is_some()
            }
            PromptPosition::Message(_) => change.cause != Cause::ReasoningDropped || attempt.sends_reasoning(),
        };
        if needs_repair {
            repairs.extend(select_repair(change.cause, attempt.target.mode));
        }
    }
    let appended_messages = candidate.plan.messages.iter_from(candidate.plan.reused_message_count);
    repairs.extend(appended_messages.filter_map(|planned| get_reasoning_repair(planned, attempt.sends_reasoning())));
    if candidate.prefix.is_some_and(|prefix| !context.aligned.has_parent(prefix.base)) {
        repairs.push(Repair::WarmReturn);
    }
    repairs.sort_unstable();
    repairs.dedup();
    repairs
}

fn get_reasoning_repair(planned: &PlannedMessage, upstream_takes_reasoning: bool) -> Option<Repair> {
    let has_reasoning = get_sent_reasoning(planned).is_some();
    if has_reasoning && matches!(planned.reasoning, ReasoningSource::Restored(_)) {
        return Some(Repair::ReasoningRestored);
    }
    let is_sent = has_reasoning && upstream_takes_reasoning;
    (planned.message.wire_message.metadata.reasoning.is_some() && !is_sent).then_some(Repair::ReasoningStripped)
}

/// Returns the cache break, if the prompt that is sent does not extend the one that was sent for `parent`.
fn find_cache_break(
    context: &PlanningContext,
    candidate: &CandidatePlan,
    parent: &Turn,
    changes: &[Change],
    direct_estimate: CacheEstimate,
) -> Option<CacheBreak> {
    // A refused request leaves nothing in the cache.
    if context.transcript.replies_to(parent.id).is_empty() {
        return None;
    }
    let with_reasoning = context.attempt.sends_reasoning();
    let (prompt, parent_prompt, estimate) = match context.attempt.target.mode {
        Mode::Observe => (
            PromptView::from_request(&context.aligned.request, true),
            PromptView::from_request(&parent.request, true),
            direct_estimate,
        ),
        Mode::Faithful | Mode::Economy => (
            PromptView::from_plan(&candidate.plan, with_reasoning),
            PromptView::from_plan(&parent.plan, with_reasoning),
            candidate.estimate,
        ),
    };
    let (position, cause) = if context.attempt.shares_cache_with(parent) {
        let divergence = prompt.find_divergence(&parent_prompt);
        if divergence.is_extension {
            return None;
        }
        attribute_cache_break(context, parent, changes, divergence.position)?
    } else if context.attempt.shares_account_with(parent)
        || context.attempt.target.fallback_model != parent.target.fallback_model
    {
        (PromptPosition::Tool(0), Cause::EndpointChanged)
    } else {
        (PromptPosition::Tool(0), Cause::ModelChanged)
    };

    let could_have_hit = !context.has_expired(parent) && estimate.cache_write_tokens + estimate.cached_tokens > 0;
    let reusable_tokens =
        context.cache.estimate_tokens(parent_prompt.measure_offsets().get_total_bytes()).min(estimate.prompt_tokens);
    let tokens_lost = if could_have_hit { reusable_tokens.saturating_sub(estimate.cached_tokens) } else { 0 };
    Some(CacheBreak { position, cause, tokens_lost })
}

/// Returns the position and cause to report for a prompt that diverges from that of `parent` at
/// `divergence_position`. The checks are in order of precedence. `None` means that nothing was lost.
fn attribute_cache_break(
    context: &PlanningContext,
    parent: &Turn,
    changes: &[Change],
    divergence_position: PromptPosition,
) -> Option<(PromptPosition, Cause)> {
    let attempt = context.attempt;
    let is_observing = attempt.target.mode == Mode::Observe;
    let unrepaired: Vec<_> = changes.iter().filter(|change| is_observing || !change.is_repaired).collect();
    if let Some(intended) = unrepaired.iter().find(|change| !is_incidental(change.cause)) {
        // The loss belongs to the first change in the prompt. But an incidental change that could have been repaired
        // was sent only because the intended one breaks the prefix anyway.
        let could_repair = !is_observing && !context.prior_turns.bases.is_empty();
        let first =
            unrepaired.iter().find(|change| !could_repair && change.cause != Cause::Respelled).unwrap_or(intended);
        let is_compaction = unrepaired.iter().any(|change| change.cause == Cause::ClientCompaction);
        return Some(match is_compaction && !is_incidental(first.cause) {
            true => (divergence_position, Cause::ClientCompaction),
            false => (first.position, first.cause),
        });
    }
    if context.history.compaction.is_some() && !context.history.has_same_compaction_as(parent) {
        return Some((divergence_position, Cause::Compaction));
    }
    if attempt.skip_optional_repairs || parent.options.constraints != attempt.options.constraints {
        return Some((divergence_position, Cause::Refusal));
    }
    if context.has_expired(parent) {
        return None;
    }
    if parent.plan.accumulated_overhead_tokens > 0 && !is_observing {
        return Some((divergence_position, Cause::Scheduled));
    }
    // If there is no change at all, the request branches from inside the parent's history.
    let change = unrepaired.iter().find(|change| change.cause != Cause::Respelled).or(unrepaired.first())?;
    Some((change.position, change.cause))
}

/// Estimates the part of `candidate.estimate` that is reasoning which the client did not send.
fn estimate_restored_reasoning(context: &PlanningContext, candidate: &CandidatePlan) -> CacheEstimate {
    let (mut total_bytes, mut reused_bytes) = (0, 0);
    for (index, planned) in candidate.plan.messages.iter().enumerate() {
        if planned.message.wire_message.metadata.reasoning.is_none()
            && let Some(restored) = get_sent_reasoning(planned)
        {
            total_bytes += u64::from(restored.prompt_bytes);
            if index < candidate.plan.reused_message_count {
                reused_bytes += u64::from(restored.prompt_bytes);
            }
        }
    }
    let (total_tokens, reused_tokens) =
        (context.cache.estimate_tokens(total_bytes), context.cache.estimate_tokens(reused_bytes));
    let cached_tokens = reused_tokens.min(candidate.estimate.cached_tokens);
    CacheEstimate {
        prompt_tokens: total_tokens,
        matched_tokens: reused_tokens,
        cacheable_tokens: reused_tokens.min(candidate.estimate.cacheable_tokens),
        cached_tokens,
        cache_write_tokens: (total_tokens - cached_tokens).min(candidate.estimate.cache_write_tokens),
    }
}
