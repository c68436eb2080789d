//! Records the selected plan of an attempt as a turn.

use super::attempt::AttemptParams;
use super::cache_key::derive_cache_key;
use super::context::PlanningContext;
use super::first_request::{FirstRequestMiss, compare_sent_preamble};
use super::keep_warm::{estimate_keep_warm, record_lifetime};
use super::observation::plan_cache_use;
use super::report::build_report;
use super::selection::select_plan;
use crate::cache::{CacheEstimator, PrefixObservation, TemplateObservation};
use crate::ingest::AlignedRequest;
use crate::transcript::{Event, EventId, IdGenerator, Transcript, Turn};

pub struct PlannedTurn {
    /// The events to append before the turn: the request's pending events, and the plan's preamble if that is new.
    pub events: Vec<Event>,
    pub turn: Turn,
    /// What the prefix index learns if the upstream accepts the turn.
    pub observation: PrefixObservation,
    /// Set if the turn starts a conversation and misses a similar one's prefix. The caller adds it to the report.
    pub miss: Option<FirstRequestMiss>,
}

/// Plans one attempt to send `aligned`, and takes its pending events.
pub fn plan_turn(
    transcript: &Transcript,
    aligned: &mut AlignedRequest,
    attempt: &AttemptParams,
    generate_id: IdGenerator,
) -> PlannedTurn {
    let id = aligned.first_turn_id.take().unwrap_or_else(|| EventId(generate_id()));
    let mut events = std::mem::take(&mut aligned.pending_events);
    let context = PlanningContext::new(transcript, aligned, attempt);
    let mut candidate = select_plan(&context, generate_id);
    let mut observation = plan_cache_use(&context, &mut candidate, id);
    let report = build_report(&context, &candidate);
    let (preamble_sample, miss) = compare_sent_preamble(&context, &candidate.plan);
    observation.preamble = preamble_sample;
    let starts_conversation = aligned.lineage.root_turn_id == id;
    let cache_key = starts_conversation.then(|| derive_cache_key(&context, &candidate.plan));
    let plan = candidate.plan;
    let estimator =
        CacheEstimator { rules: &attempt.rules.cache, now: attempt.now, bytes_per_token: report.bytes_per_token };
    drop(context);
    // Later attempts and later turns inherit the key.
    aligned.lineage.affinity_key = cache_key.unwrap_or(aligned.lineage.affinity_key);
    let preamble = &plan.preamble;
    if preamble.id != aligned.request.preamble.id && transcript.get_event(preamble.id).is_none() {
        events.push(Event::Preamble(preamble.clone()));
    }
    let mut turn = Turn {
        id,
        parent_id: aligned.parent.as_ref().map(|parent| parent.id),
        timestamp: attempt.now,
        lineage: aligned.lineage,
        request: aligned.request.clone(),
        plan,
        target: attempt.target.clone(),
        options: attempt.options.clone(),
        report,
    };
    record_lifetime(&mut turn, &estimator);
    observation.lifetime = turn.report.lifetime;
    turn.report.keep_warm = estimate_keep_warm(transcript, &turn, attempt);
    if attempt.may_relocate {
        observation.template = TemplateObservation::from_turn(&turn, &attempt.index.templates);
    }
    PlannedTurn { events, turn, observation, miss }
}
