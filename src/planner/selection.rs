//! Builds the candidate plans for an attempt, and selects the cheapest.

use std::cell::LazyCell;
use std::sync::Arc;

use super::amendment::{Amendment, EffectivePreamble, build_amendment};
use super::candidate::{CandidatePlan, ReusedPrefix, find_update_carrier};
use super::compaction::IndexedMessage;
use super::context::PlanningContext;
use super::deferred_tools::add_deferred_tools;
use super::reasoning::{ReasoningValidator, get_sent_reasoning};
use super::relocation::{RelocatedPrompt, get_source_preamble, relocate_sections};
use super::repair_table::{is_repairable, select_repair};
use crate::cache::PromptView;
use crate::ingest::{are_pairwise_equal, compare_tools};
use crate::text::DifferenceKind;
use crate::transcript::{
    Cause, Change, EventId, IdGenerator, Mode, PromptPosition, PromptPreamble, PromptUpdate, Repair, Role, Tool, Turn,
    WireMessage,
};

/// A prompt with fewer tokens gets no prompt update, because there is too little to save.
const MIN_UPDATED_PROMPT_TOKENS: u64 = 256;
/// Instructions and tools up to this size are added in an update whatever the size of the history.
const MAX_SMALL_UPDATE_BYTES: usize = 256;
/// A larger update needs a reused history of at least this multiple of its size.
const MIN_HISTORY_TO_UPDATE_RATIO: usize = 2;
/// Deferred removals are applied before the prompt fills this fraction of the context window.
const MAX_WINDOW_FRACTION: f64 = 0.8;
/// A candidate wins without comparison if it scores below this fraction of the unrepaired plan's minimum.
const CLEAR_WIN_FRACTION: f64 = 0.5;
/// The request that introduces a relocation may cost more by this fraction of its prompt, or by the next fraction
/// of the tokens that miss the cache in the client's layout.
const RELOCATION_PROMPT_FRACTION: f64 = 0.03;
const RELOCATION_MISS_FRACTION: f64 = 0.25;

pub fn select_plan<'a>(context: &PlanningContext<'a>, generate_id: IdGenerator) -> CandidatePlan<'a> {
    let relocated_prompt = LazyCell::new(|| relocate_sections(context));
    // Moving a changed section to the newest message is preferred to an update, which would keep its old text.
    let moves_changed_sections = context.attempt.target.mode == Mode::Economy
        && !context.aligned.preamble_diff.system.is_limited_to(DifferenceKind::Volatile)
        && relocated_prompt.as_ref().is_some_and(|prompt| prompt.late_text.is_some());
    let bases = if moves_changed_sections { &[][..] } else { &context.prior_turns.bases };

    let mut candidates = Vec::new();
    for base in bases {
        let extended = build_extended_plan(context, base, generate_id);
        match extended {
            Some(candidate) if candidate.prefix.is_some_and(|prefix| prefix.is_whole_plan()) => {
                // In the usual case the request only appends to its parent, and no other plan is built.
                if candidates.is_empty()
                    && context.aligned.has_parent(base)
                    && is_clear_winner(context, &candidate)
                    && (candidate.relocation.is_some() || !context.has_expired(base) || relocated_prompt.is_none())
                {
                    return candidate;
                }
                candidates.push(candidate);
            }
            _ => {
                candidates.extend(extended);
                candidates.extend(build_deferred_plan(context, base, generate_id));
            }
        }
    }

    // The unrepaired plan wins a tie, unless the client reserialized its history. The cache model treats
    // a string and a list of parts as the same prompt, but not every upstream does.
    let is_reserialized = context.aligned.changes.iter().any(|change| change.cause == Cause::Respelled);
    let mut best = build_unrepaired_plan(context, None, generate_id);
    for candidate in candidates {
        let wins_tie = is_reserialized && best.prefix.is_none();
        if candidate.score < best.score || (wins_tie && candidate.score == best.score) {
            best = candidate;
        }
    }

    // A conversation keeps the client's layout for as long as it extends a cached plan with that layout.
    let extends_cached_plan =
        best.prefix.is_some_and(|prefix| prefix.is_whole_plan() && !context.has_expired(prefix.base));
    if extends_cached_plan && best.relocation.is_none() {
        return best;
    }
    let Some(prompt) = &*relocated_prompt else { return best };
    let relocated = build_unrepaired_plan(context, Some(prompt), generate_id);
    let tolerance = if best.relocation.is_none() { compute_relocation_tolerance(&best) } else { 0.0 };
    if relocated.score < best.score + tolerance { relocated } else { best }
}

/// Returns how much more than `original` a relocated plan may cost, in uncached input tokens. A new layout saves
/// nothing until the next request, whereas the client's layout matches the unchanging first lines of a section.
fn compute_relocation_tolerance(original: &CandidatePlan) -> f64 {
    let estimate = original.estimate;
    let missed_tokens = estimate.prompt_tokens.saturating_sub(estimate.cached_tokens);
    (RELOCATION_PROMPT_FRACTION * estimate.prompt_tokens as f64).max(RELOCATION_MISS_FRACTION * missed_tokens as f64)
}

/// Whether `candidate`, which extends the parent's whole plan, can be selected without building others.
fn is_clear_winner(context: &PlanningContext, candidate: &CandidatePlan) -> bool {
    let (aligned, plan) = (context.aligned, &candidate.plan);
    let source_preamble_id =
        candidate.relocation.as_ref().map_or(plan.preamble.id, |relocation| relocation.source_preamble_id);
    let repairs_nothing = source_preamble_id == aligned.request.preamble.id
        && plan.accumulated_overhead_tokens == 0
        && aligned.changes.is_empty();
    if repairs_nothing {
        return true;
    }
    if context.prior_turns.cached.len() != 1 {
        return false;
    }
    // Only the parent's prompt is cached. If the client's preamble differs from the pinned one, the
    // unrepaired plan pays in full for everything after the difference.
    let planned_prompt = PromptView::from_plan(plan, false);
    if candidate.relocation.is_some() {
        // A newly relocated plan can match the whole preamble, so only the history is certain to be paid in full.
        let preamble_bytes = planned_prompt.measure_offsets().get_start_offset(PromptPosition::Message(0));
        let preamble_tokens = context.cache.estimate_tokens(preamble_bytes);
        let history_tokens = candidate.estimate.prompt_tokens.saturating_sub(preamble_tokens) as f64;
        return candidate.score - context.prices.read * (preamble_tokens as f64) < CLEAR_WIN_FRACTION * history_tokens;
    }
    let divergence = PromptView::from_request(&aligned.request, false).find_divergence(&planned_prompt);
    let shared_tokens = context.cache.estimate_tokens(planned_prompt.measure_offsets().count_matched_bytes(divergence));
    let min_unrepaired_cost = candidate.estimate.prompt_tokens.saturating_sub(shared_tokens) as f64;
    divergence.position < PromptPosition::Message(0) && candidate.score < CLEAR_WIN_FRACTION * min_unrepaired_cost
}

/// Builds the plan with the client's own preamble and messages. If the client only reordered its tools,
/// they keep the order that is still cached. `relocated_prompt` replaces the system text.
fn build_unrepaired_plan<'a>(
    context: &PlanningContext<'a>,
    relocated_prompt: Option<&RelocatedPrompt>,
    generate_id: IdGenerator,
) -> CandidatePlan<'a> {
    let mut preamble = context.aligned.request.preamble.clone();
    let mut amendment = Amendment::default();
    if let Some(base) = context.prior_turns.bases.iter().find(|base| !context.has_expired(base))
        && compare_tools(&base.plan.preamble.tools, &preamble.tools).first_reordered_index.is_some()
        && !has_credential(&preamble.tools)
        && let Some(repair) = select_repair(Cause::ToolsReordered, context.attempt.target.mode)
    {
        preamble = replace_tools(&preamble, base.plan.preamble.tools.clone(), generate_id);
        amendment.repairs.push(repair);
    }
    if let Some(RelocatedPrompt { system, late_text, relocation }) = relocated_prompt {
        amendment.update = late_text.clone().map(|text| PromptUpdate {
            inline_text: None,
            system_text: Some(text),
            added_tools: Vec::new(),
            effective_preamble: context.aligned.request.preamble.clone(),
            amends_history: false,
        });
        amendment.relocation = Some(relocation.clone());
        amendment.repairs.push(Repair::Relocation);
        preamble = replace_system(context, &preamble, system, generate_id);
    }
    CandidatePlan::build(context, preamble, None, context.history.iter().collect(), amendment)
}

/// Returns a preamble with the tools of `preamble` and with `system`. It is an earlier plan's if one has the same.
fn replace_system(
    context: &PlanningContext,
    preamble: &PromptPreamble,
    system: &[Arc<WireMessage>],
    generate_id: IdGenerator,
) -> Arc<PromptPreamble> {
    let mut earlier_preambles = context.prior_turns.cached.iter().map(|turn| &turn.plan.preamble);
    let identical = earlier_preambles.find(|earlier| {
        are_pairwise_equal(&earlier.tools, &preamble.tools, |left, right| left.json == right.json)
            && earlier.is_system_top_level == preamble.is_system_top_level
            && are_pairwise_equal(&earlier.system, system, WireMessage::is_identical_to)
    });
    identical.cloned().unwrap_or_else(|| {
        Arc::new(PromptPreamble {
            id: EventId(generate_id()),
            system: system.to_vec(),
            is_system_top_level: preamble.is_system_top_level,
            tools: preamble.tools.clone(),
            render_cache: Default::default(),
        })
    })
}

/// Builds the plan that reuses the messages of `base` up to the first one that the client changed.
fn build_extended_plan<'a>(
    context: &PlanningContext<'a>,
    base: &'a Arc<Turn>,
    generate_id: IdGenerator,
) -> Option<CandidatePlan<'a>> {
    let mut validator = ReasoningValidator::new(context.transcript, context.aligned);
    let mut message_count = 0;
    for (planned, IndexedMessage { index, message }) in base.plan.messages.iter().zip(context.history.iter()) {
        let is_equivalent = Arc::ptr_eq(&planned.message, message)
            || planned.message.wire_message.is_equivalent_to(&message.wire_message);
        // An update that describes a deferred change is valid only in a plan that still defers it.
        let describes_deferred_change = planned.update.as_ref().is_some_and(|update| update.amends_history);
        if !is_equivalent
            || describes_deferred_change
            || !validator.may_reuse_message(base, planned, message, index, context.attempt)
        {
            break;
        }
        message_count += 1;
    }
    // The model continues a trailing assistant message, so even its whitespace must be the client's.
    if message_count == context.history.len()
        && context.aligned.request.messages.last()?.wire_message.role() == Role::Assistant
    {
        message_count -= 1;
    }
    let prefix = ReusedPrefix { base, message_count, defers_changes: false };
    build_amended_plan(context, prefix, context.history.iter().skip(message_count).collect(), generate_id)
}

/// Builds the plan that reuses all messages of `base`, including those that the client changed or removed.
fn build_deferred_plan<'a>(
    context: &PlanningContext<'a>,
    base: &'a Arc<Turn>,
    generate_id: IdGenerator,
) -> Option<CandidatePlan<'a>> {
    let first_new_index = context.aligned.first_new_index?;
    if !context.aligned.has_parent(base) || !may_defer_changes(context, base) {
        return None;
    }
    let new_messages = (first_new_index..).zip(context.aligned.request.messages.iter_from(first_new_index));
    let new_messages = new_messages.map(|(index, message)| IndexedMessage { index, message }).collect();
    let prefix = ReusedPrefix { base, message_count: base.plan.messages.len(), defers_changes: true };
    let candidate = build_amended_plan(context, prefix, new_messages, generate_id)?;

    let window_tokens = context.attempt.rules.context_window;
    let fits = window_tokens
        .is_none_or(|window| (candidate.estimate.prompt_tokens as f64) < MAX_WINDOW_FRACTION * window as f64);
    fits.then_some(candidate)
}

/// Whether every change that the client made to the history of `parent` may be deferred.
fn may_defer_changes(context: &PlanningContext, parent: &Turn) -> bool {
    let (aligned, attempt) = (context.aligned, context.attempt);
    if !context.history.has_same_compaction_as(parent) {
        return false;
    }
    let mut validator = ReasoningValidator::new(context.transcript, aligned);
    if !validator.fields_allow_reuse(parent)
        && parent.plan.messages.iter().any(|planned| get_sent_reasoning(planned).is_some())
    {
        return false;
    }
    aligned.changes.iter().all(|&Change { position, cause, .. }| {
        let PromptPosition::Message(index) = position else { return true };
        let keeps_reasoning = cause == Cause::ReasoningDropped && attempt.sends_reasoning();
        is_repairable(cause, attempt.target.mode)
            && (!keeps_reasoning
                || validator.may_keep_dropped_reasoning(parent, &aligned.request.messages[index], index, attempt))
    })
}

/// Builds the plan that sends the preamble of `prefix.base`, `prefix` and `appended_messages`, with a
/// prompt update for what changed. Returns `None` if no update can convey that, or one is not worth it.
fn build_amended_plan<'a>(
    context: &PlanningContext<'a>,
    prefix: ReusedPrefix<'a>,
    appended_messages: Vec<IndexedMessage>,
    generate_id: IdGenerator,
) -> Option<CandidatePlan<'a>> {
    let requested = &context.aligned.request.preamble;
    if let Some(relocation) = &prefix.base.report.relocation {
        // The pinned preamble is incomplete without the sections that were moved to a message.
        let lacks_sections = relocation.carrier_index.is_some_and(|index| index >= prefix.message_count);
        if lacks_sections || !context.attempt.may_relocate {
            return None;
        }
    }
    let source_preamble = get_source_preamble(context.transcript, prefix.base)?;
    let mut pinned = prefix.base.plan.preamble.clone();
    if let Some(tools) = add_deferred_tools(&pinned.tools, &requested.tools, context.attempt.target.dialect) {
        pinned = replace_tools(&pinned, tools, generate_id);
    }
    let updates: Vec<_> = prefix.iter_messages().filter_map(|planned| planned.update.as_ref()).collect();
    let late_tools = updates.iter().flat_map(|update| &update.added_tools);
    let effective_tools: Vec<_> = pinned.tools.iter().chain(late_tools).cloned().collect();
    let effective = EffectivePreamble {
        described: updates.last().map_or(source_preamble, |update| &update.effective_preamble),
        tools: &effective_tools,
    };
    let carrier_role =
        find_update_carrier(&appended_messages).map(|offset| appended_messages[offset].message.wire_message.role());
    let history_differences = if prefix.defers_changes { &context.aligned.history_differences[..] } else { &[] };
    let amendment = build_amendment(context, effective, carrier_role, history_differences)?;

    // A tool's credential is never stored, so the client's own tools must replace the pinned ones.
    if has_credential(&pinned.tools) {
        if effective_tools.len() != requested.tools.len() || effective_tools.len() != pinned.tools.len() {
            return None;
        }
        if pinned.id != requested.id {
            pinned = replace_tools(&pinned, requested.tools.clone(), generate_id);
        }
    }
    if amendment.update.as_ref().is_some_and(|update| is_update_too_large(update, prefix)) {
        return None;
    }
    let has_update = amendment.update.is_some();
    let candidate = CandidatePlan::build(context, pinned, Some(prefix), appended_messages, amendment);
    (!has_update || candidate.estimate.prompt_tokens >= MIN_UPDATED_PROMPT_TOKENS).then_some(candidate)
}

/// Whether the instructions and tools in `update` are too large for the history that it keeps cached.
///
/// The client's new preamble may already be cached through another session, and is paid for again at the
/// next cache break. The reused history is therefore the only certain saving.
fn is_update_too_large(update: &PromptUpdate, prefix: ReusedPrefix) -> bool {
    let tool_bytes: usize = update.added_tools.iter().map(|tool| tool.json.bytes().len()).sum();
    let update_bytes = tool_bytes + update.system_text.as_ref().map_or(0, String::len);
    let history_bytes =
        prefix.iter_messages().map(|planned| planned.message.wire_message.metadata.prompt_bytes as usize);
    update_bytes > MAX_SMALL_UPDATE_BYTES && MIN_HISTORY_TO_UPDATE_RATIO * update_bytes > history_bytes.sum()
}

fn has_credential(tools: &[Arc<Tool>]) -> bool {
    tools.iter().any(|tool| tool.has_credential)
}

/// Returns a new preamble with the system text of `preamble` and with `tools`.
fn replace_tools(preamble: &PromptPreamble, tools: Arc<[Arc<Tool>]>, generate_id: IdGenerator) -> Arc<PromptPreamble> {
    Arc::new(PromptPreamble {
        id: EventId(generate_id()),
        system: preamble.system.clone(),
        is_system_top_level: preamble.is_system_top_level,
        tools,
        render_cache: Default::default(),
    })
}
