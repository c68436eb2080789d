//! Completes the selected plan with its cache decisions, and describes it to the prefix index.

use super::breakpoints::plan_breakpoints;
use super::candidate::CandidatePlan;
use super::context::PlanningContext;
use crate::cache::{
    DirectRecord, MeasuredPrompt, PrefixObservation, PromptBoundaries, PromptRecord, PromptSet, PromptView,
    SavedPrefixes,
};
use crate::transcript::{CachePlan, EventId, Issuer, PrefixHash, Turn};

/// A prompt that starts with the whole prompt of the parent turn.
pub struct PromptExtension<'a> {
    pub parent: &'a Turn,
    parent_hash: PrefixHash,
    /// The end of the parent's prompt, and the boundaries after it.
    pub new_boundaries: PromptBoundaries,
}

/// Sets `candidate.plan.cache`, and corrects `candidate.estimate` for the breakpoints in it. Returns what the index
/// learns if the upstream accepts the turn `turn_id`.
pub fn plan_cache_use(context: &PlanningContext, candidate: &mut CandidatePlan, turn_id: EventId) -> PrefixObservation {
    let prompt = context.view_plan(&candidate.plan).measure_offsets();
    let extension = context.get_cached_parent().and_then(|parent| {
        find_extension(&prompt, parent, context.view_plan(&parent.plan), parent.plan.cache.projected_hash?)
    });
    let decision = plan_breakpoints(context, candidate, extension.as_ref());
    let saved = decision.as_ref().map(|decision| SavedPrefixes::from(&decision.layout));
    let projected = build_record(&prompt, extension.as_ref(), &context.index.projected, || {
        let required = saved.as_ref().map_or(&[][..], |saved| &saved.hashes);
        context.get_plan_boundaries(&candidate.plan).sample_hashes(required)
    });
    let direct = (context.aligned.lineage.issuer == Issuer::Client).then(|| build_direct_record(context));

    let whole_direct = direct.as_ref().filter(|_| !context.has_changed_preamble());
    candidate.plan.cache = CachePlan {
        projected_hash: projected.hashes.last().copied(),
        direct_hash: whole_direct.and_then(|record| record.hashes.last().copied()),
        layout: None,
    };
    let outcomes = decision.map(|decision| {
        (candidate.plan.cache.layout, candidate.estimate) = (Some(decision.layout), decision.estimate);
        decision.outcomes
    });
    PrefixObservation {
        turn_id,
        sent_at: context.attempt.now,
        lifetime: Default::default(),
        cache_id: context.attempt.target.get_cache_id(),
        direct: match direct {
            None => DirectRecord::Absent,
            Some(record) if is_same_prompt(&record, &projected) => DirectRecord::Same,
            Some(record) => DirectRecord::Different(record),
        },
        projected,
        saved,
        template: None,
        preamble: None,
        outcomes: outcomes.filter(|outcomes| *outcomes != Default::default()),
    }
}

fn is_same_prompt(left: &PromptRecord, right: &PromptRecord) -> bool {
    (left.base_hash, left.is_delta, left.hashes.last()) == (right.base_hash, right.is_delta, right.hashes.last())
}

fn build_direct_record(context: &PlanningContext) -> PromptRecord {
    let prompt = context.view_request().measure_offsets();
    let extension = context.get_cached_parent().filter(|_| !context.has_changed_preamble()).and_then(|parent| {
        let parent_prompt = PromptView::from_request(&parent.request, context.attempt.sends_reasoning());
        find_extension(&prompt, parent, parent_prompt, parent.plan.cache.direct_hash?)
    });
    let sample_hashes = || context.get_request_boundaries().sample_hashes(&[]);
    build_record(&prompt, extension.as_ref(), &context.index.direct, sample_hashes)
}

fn find_extension<'a>(
    prompt: &MeasuredPrompt,
    parent: &'a Turn,
    parent_prompt: PromptView,
    parent_hash: PrefixHash,
) -> Option<PromptExtension<'a>> {
    prompt.prompt.find_divergence(&parent_prompt).is_extension.then(|| {
        let new_boundaries = PromptBoundaries::from_extension(prompt, parent_prompt.count_messages(), parent_hash);
        PromptExtension { parent, parent_hash, new_boundaries }
    })
}

/// Describes `prompt` as a delta if `indexed` holds the prompt that it extends, and otherwise by `sample_hashes`.
fn build_record(
    prompt: &MeasuredPrompt,
    extension: Option<&PromptExtension>,
    indexed: &PromptSet,
    sample_hashes: impl FnOnce() -> Vec<PrefixHash>,
) -> PromptRecord {
    let delta = extension.filter(|extension| indexed.accepts_delta(extension.parent.id));
    let end = delta.and_then(|extension| extension.new_boundaries.get_end());
    PromptRecord {
        base_hash: extension.map(|extension| extension.parent_hash),
        is_delta: end.is_some(),
        hashes: end.map_or_else(sample_hashes, |end| vec![end.hash]),
        total_bytes: prompt.get_total_bytes(),
    }
}
