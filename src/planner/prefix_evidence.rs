//! Collects what earlier requests show about a planned prompt: which cache entry it can read, and which longer prefix
//! it shares with them.

use std::cmp::Reverse;

use super::candidate::CandidatePlan;
use super::context::PlanningContext;
use super::observation::PromptExtension;
use super::reasoning::get_sent_reasoning;
use super::write_policy::{MAX_CLASSIFIED_SHARE_COUNT, build_shared_class, should_write_shared_prefix};
use crate::cache::{EntryAge, PromptBoundaries, SavedPrefixes, WriteOutcomes, iter_line_ends};
use crate::dialect::{ContentPart, read};
use crate::text::LineStability;
use crate::transcript::{BreakpointKind, EntryLifetime, EventId, Plan, PromptBoundary, PromptPosition};

/// A shared prefix gets a breakpoint or a split only if that caches at least this many more bytes.
const MIN_GAIN_BYTES: u64 = 512;
const MAX_SPLITS: usize = 3;

/// An earlier request that shares a prefix with the planned prompt.
struct EarlierRequest {
    turn_id: EventId,
    age: EntryAge,
    shared_end: PromptBoundary,
    saved: SavedPrefixes,
}

/// What earlier requests show about the planned prompt.
#[derive(Default)]
pub struct PrefixEvidence {
    /// The end of the longest cache entry that the prompt can read.
    pub readable: Option<PromptBoundary>,
    /// The length of the longest entry that it could read if none had expired.
    pub cacheable_bytes: u64,
    pub splits: Vec<PromptBoundary>,
    /// The end of a longer prefix that other requests are expected to share.
    pub shared: Option<PromptBoundary>,
    /// The other ends of prefixes that conversations may share, most valuable first.
    pub preamble_ends: Vec<PromptBoundary>,
}

/// Returns the evidence in the parent's layout, if the parent's whole prompt is still cached. No other entry matters then.
pub fn inherit_evidence(context: &PlanningContext, extension: &PromptExtension) -> Option<PrefixEvidence> {
    let parent = extension.parent;
    let layout = parent.plan.cache.layout.as_ref()?;
    let end = layout.breakpoints.last()?.boundary;
    let is_cached = Some(end.hash) == parent.plan.cache.projected_hash && !context.has_expired(parent);
    let shared = layout.breakpoints.iter().rev().filter(|breakpoint| breakpoint.kind == BreakpointKind::Shared);
    is_cached.then(|| PrefixEvidence {
        readable: Some(end),
        cacheable_bytes: end.offset,
        splits: layout.splits.clone(),
        shared: None,
        preamble_ends: shared.map(|breakpoint| breakpoint.boundary).collect(),
    })
}

/// Compares the prompt with the index and the session's earlier turns, and adds the comparison to `outcomes`.
/// `shared_ttl_seconds` is the lifetime that a shared prefix would get, if it is not the default.
pub fn collect_evidence(
    context: &PlanningContext,
    candidate: &CandidatePlan,
    boundaries: &PromptBoundaries,
    shared_ttl_seconds: Option<u64>,
    outcomes: &mut WriteOutcomes,
) -> PrefixEvidence {
    let mut requests = list_earlier_requests(context, &candidate.plan, boundaries);
    let required_splits = find_required_splits(context, candidate);
    let mut evidence = PrefixEvidence::default();
    for request in &requests {
        let Some(end) = request.saved.find_longest(boundaries) else { continue };
        let is_before_end = |split: &PromptBoundary| split.offset <= end.offset;
        let splits = request.saved.split_hashes.iter().filter_map(|&hash| boundaries.find_by_hash(hash));
        let splits: Vec<_> = splits.filter(is_before_end).collect();
        let has_same_splits = |required: &Vec<PromptBoundary>| {
            required
                .iter()
                .filter(|split| is_before_end(split))
                .map(|split| split.hash)
                .eq(splits.iter().map(|split| split.hash))
        };
        if required_splits.as_ref().is_none_or(has_same_splits) {
            evidence.cacheable_bytes = evidence.cacheable_bytes.max(end.offset);
            let is_longest = evidence.readable.is_none_or(|readable| readable.offset < end.offset);
            if is_longest && !context.cache.has_expired(request.age) {
                (evidence.readable, evidence.splits) = (Some(end), splits);
            }
        }
    }

    let shared_lifetime = EntryLifetime { ttl_seconds: shared_ttl_seconds, long_prefix: None };
    requests.retain(|request| !context.cache.has_expired(EntryAge { lifetime: shared_lifetime, ..request.age }));
    count_shared_prefixes(context, &requests, boundaries, outcomes);
    let may_split =
        required_splits.is_none() && !context.attempt.skip_optional_repairs && evidence.splits.len() < MAX_SPLITS;
    let min_offset = evidence.readable.map_or(0, |readable| readable.offset) + MIN_GAIN_BYTES;
    let repeated = requests.iter().zip(1..).find(|&(_, share_count)| should_write_shared_prefix(context, share_count));
    let repeated_end = repeated.map(|(request, _)| request.shared_end);
    evidence.shared = (predict_shared_end(context, candidate, boundaries).into_iter().chain(repeated_end))
        .filter_map(|end| avoid_split(end, boundaries, may_split))
        .find(|shared| shared.offset >= min_offset);
    if let Some(required_splits) = required_splits {
        evidence.splits = required_splits;
    }

    let has_tool_breakpoints = context.attempt.target.dialect.spec().breakpoints.on_tools;
    let preamble_ends =
        [PromptPosition::Message(0), PromptPosition::System(0)].map(|next| boundaries.find_before(next));
    let preamble_ends = (preamble_ends.into_iter().flatten())
        .filter(|end| has_tool_breakpoints || end.position >= PromptPosition::System(0));
    let last_split = evidence.splits.last().and_then(|split| boundaries.find_by_hash(split.hash));
    evidence.preamble_ends = last_split.into_iter().chain(preamble_ends).collect();
    evidence
}

/// Returns the end of a template's stable lines in a newly relocated prompt. The first request with that layout shares
/// it with no earlier one, but the next request will.
fn predict_shared_end(
    context: &PlanningContext,
    candidate: &CandidatePlan,
    boundaries: &PromptBoundaries,
) -> Option<PromptBoundary> {
    let is_idle = context.cache.has_expired(context.index.projected.get_latest()?.age);
    if is_idle || candidate.relocation.is_none() || candidate.prefix.is_some() {
        return None;
    }
    let streaks = context.index.templates.compute_streaks(&context.aligned.request.preamble)?;
    let is_varying = |line: &str| !line.trim().is_empty() && streaks.classify_line(line) != LineStability::Stable;
    for (index, message) in candidate.plan.preamble.system.iter().enumerate() {
        for (block_index, part) in read::read_neutral_content(message).parts.iter().enumerate() {
            let ContentPart::Text(text) = part else { continue };
            let Some(line_index) = text.to_text()?.lines().position(is_varying) else { continue };
            let line_start = iter_line_ends(text.inner_bytes()).take(line_index).last().unwrap_or(0);
            return boundaries.find_last(|end| {
                (end.position, end.block_index.unwrap_or(usize::MAX), end.line_end.unwrap_or(usize::MAX))
                    <= (PromptPosition::System(index), block_index, line_start)
            });
        }
    }
    boundaries.find_before(PromptPosition::Message(0))
}

/// Returns the earlier requests that share a prefix with `plan`, longest prefix first.
fn list_earlier_requests(context: &PlanningContext, plan: &Plan, boundaries: &PromptBoundaries) -> Vec<EarlierRequest> {
    let mut requests: Vec<_> = (context.find_projected_matches(boundaries).into_iter().rev())
        .map(|found| EarlierRequest {
            turn_id: found.entry.turn_id,
            age: found.entry.age,
            shared_end: found.boundary,
            saved: found.entry.saved.clone().unwrap_or_default(),
        })
        .collect();
    // The index holds a sample of each prompt's boundaries, and may have evicted the session's own turns.
    for turn in &context.prior_turns.cached {
        let divergence = context.view_plan(plan).find_divergence(&context.view_plan(&turn.plan));
        let saved = turn.plan.cache.layout.as_ref().map(SavedPrefixes::from).unwrap_or_default();
        let indexed = requests.iter().position(|request| request.turn_id == turn.id);
        let indexed_end = indexed.map(|index| requests.remove(index).shared_end);
        let ends = [indexed_end, boundaries.find_before(divergence.position), saved.find_longest(boundaries)];
        if let Some(shared_end) = ends.into_iter().flatten().max_by_key(|end| end.offset) {
            requests.insert(
                0,
                EarlierRequest {
                    turn_id: turn.id,
                    age: EntryAge::with_pings(context.transcript, turn),
                    shared_end,
                    saved,
                },
            );
        }
    }
    requests.sort_by_key(|request| Reverse(request.shared_end.offset));
    requests
}

/// Returns the splits of the earlier turn, if the plan has reasoning that is valid only after exactly those blocks.
fn find_required_splits(context: &PlanningContext, candidate: &CandidatePlan) -> Option<Vec<PromptBoundary>> {
    let mut messages = candidate.plan.messages.iter();
    let is_bound = context.attempt.rules.reasoning.is_prefix_bound
        && messages.any(|planned| get_sent_reasoning(planned).is_some());
    let base = candidate.prefix.map(|prefix| prefix.base).or(context.aligned.parent.as_ref());
    let layout = base.and_then(|base| base.plan.cache.layout.as_ref());
    is_bound.then(|| layout.map(|layout| layout.splits.clone()).unwrap_or_default())
}

/// Adds to `outcomes` each part of the prompt that exactly `share_count` of `requests` had. It could be written now,
/// and would be read now if the previous request had written it.
fn count_shared_prefixes(
    context: &PlanningContext,
    requests: &[EarlierRequest],
    boundaries: &PromptBoundaries,
    outcomes: &mut WriteOutcomes,
) {
    let get_offset = |index: usize| requests.get(index).map_or(0, |request| request.shared_end.offset);
    for share_count in 1..=MAX_CLASSIFIED_SHARE_COUNT + 1 {
        let offset = get_offset(share_count - 1);
        if offset < get_offset(share_count) + MIN_GAIN_BYTES || context.cache.estimate_entry_tokens(offset) == 0 {
            continue;
        }
        if share_count <= MAX_CLASSIFIED_SHARE_COUNT {
            outcomes.writable.push(build_shared_class(share_count));
        }
        if share_count > 1 {
            outcomes.readable.push(build_shared_class(share_count - 1));
        } else if context.aligned.parent.is_none() {
            // A request that writes its end also leaves entries at the ends of its blocks.
            let block_end = avoid_split(requests[0].shared_end, boundaries, false).map_or(0, |end| end.offset);
            if 2 * block_end.saturating_sub(get_offset(1)) >= boundaries.get_end().map_or(0, |end| end.offset) {
                outcomes.readable.extend(&requests[0].saved.end_classes);
            }
        }
    }
}

/// Returns `boundary`, or the end of the block before it if a split is not allowed or gains too little.
fn avoid_split(boundary: PromptBoundary, boundaries: &PromptBoundaries, may_split: bool) -> Option<PromptBoundary> {
    let block_end = boundaries.find_last(|other| other.line_end.is_none() && other.offset <= boundary.offset);
    let gain_bytes = boundary.offset - block_end.map_or(0, |end| end.offset);
    if may_split && gain_bytes >= MIN_GAIN_BYTES { Some(boundary) } else { block_end }
}
