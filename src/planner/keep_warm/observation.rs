//! Derives the pause that a request starts, and the pause that it ends.

use crate::cache::{self, Pause, PauseClass, PauseObservation};
use crate::profile::ModelRules;
use crate::transcript::{ClientRequest, Digest, Issuer, PromptPreamble, Relation, Transcript, Turn};

/// The length of the start of a system prompt that identifies an application without tools. Variable data usually
/// comes later.
const PREAMBLE_KEY_BYTES: usize = 512;

/// Returns the key of the pause statistics for models with `rules`, or `None` if no decision depends on them.
pub fn get_pause_scope(rules: &ModelRules) -> Option<Digest> {
    let ttl_seconds = rules.cache.ttl_seconds.filter(|&ttl_seconds| ttl_seconds > 0)?;
    let has_decision = !rules.cache.pings.is_empty() || rules.cache.requires_breakpoints();
    has_decision.then(|| Digest::from_parts(&[&ttl_seconds.to_le_bytes(), &rules.prices.read.to_le_bytes()]))
}

/// Returns what the accepted `turn` adds to the pause statistics, or `None` for a side request.
pub fn build_pause_observation(transcript: &Transcript, turn: &Turn, rules: &ModelRules) -> Option<PauseObservation> {
    let previous_turn = find_previous_step(transcript, turn).filter(|other| other.target.model == turn.target.model);
    is_conversation_step(turn).then_some(PauseObservation {
        default_ttl_seconds: rules.cache.ttl_seconds? as f64,
        started: build_pause(turn),
        ended: previous_turn.map(|previous_turn| {
            let pause = build_pause(previous_turn);
            (pause, (count_reusable_tokens(turn) as f64 / pause.prompt_tokens.max(1) as f64).min(1.0))
        }),
        opens_conversation: turn.lineage.relation == Relation::Opening,
        preamble_key: compute_preamble_key(&turn.plan.preamble),
    })
}

/// Whether `turn` is a client's request other than a side request.
pub(super) fn is_conversation_step(turn: &Turn) -> bool {
    turn.lineage.issuer == Issuer::Client && turn.lineage.relation != Relation::Aside
}

/// Returns the latest answered step of the conversation of `turn`, other than `turn` itself.
pub(super) fn find_previous_step<'a>(transcript: &'a Transcript, turn: &Turn) -> Option<&'a Turn> {
    turn.parent_id?;
    let previous_turn = transcript.turns().iter().rfind(|other| {
        other.id != turn.id && is_step_of_same_conversation(other, turn) && !transcript.replies_to(other.id).is_empty()
    });
    previous_turn.map(|previous_turn| &**previous_turn)
}

pub(super) fn is_step_of_same_conversation(other: &Turn, turn: &Turn) -> bool {
    other.lineage.root_turn_id == turn.lineage.root_turn_id && is_conversation_step(other)
}

pub(super) fn build_pause(turn: &Turn) -> Pause {
    Pause {
        turn_id: turn.id,
        started_at: turn.timestamp,
        class: classify_pause(turn.parent_id.is_some(), &turn.request),
        prompt_tokens: turn.report.projected.prompt_tokens,
    }
}

pub(super) fn classify_pause(has_parent: bool, request: &ClientRequest) -> PauseClass {
    if has_parent || !request.preamble.tools.is_empty() { PauseClass::Conversation } else { PauseClass::FirstRequest }
}

/// Returns the number of tokens that `turn` would have read if every earlier prompt had still been cached.
fn count_reusable_tokens(turn: &Turn) -> u64 {
    let estimate = cache::get_sent_estimate(turn);
    // `cacheable_tokens` is zero for a request without breakpoints.
    if turn.report.cache_break.is_some() { estimate.cacheable_tokens } else { estimate.matched_tokens }
}

fn compute_preamble_key(preamble: &PromptPreamble) -> Option<Digest> {
    if !preamble.tools.is_empty() {
        let names: Vec<_> = preamble.tools.iter().map(|tool| tool.name.as_bytes()).collect();
        return Some(Digest::from_parts(&names));
    }
    let system_json = preamble.system.first()?.to_json();
    let system_bytes = system_json.bytes();
    Some(Digest::from_parts(&[&system_bytes[..system_bytes.len().min(PREAMBLE_KEY_BYTES)]]))
}
