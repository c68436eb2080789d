//! Explains, for each request, where its prefix diverged, what changed, and what that cost.
//!
//! The position and cause of each change are recorded in the turn. This module adds diffs, costs and a ranking.

mod causes;
mod change_diff;
mod descriptions;
mod diff;
mod findings;
mod first_request;
mod model;
mod pings;
mod section;

use std::collections::HashMap;
use std::ops::RangeBounds;
use std::sync::Arc;

pub use descriptions::{describe_cause, describe_move, describe_obstacle, describe_repair, get_advice};
pub use diff::{DiffLimits, is_diff_truncated};
pub use first_request::EarlierRequest;
pub use model::*;
pub use pings::PingExplanation;

use self::causes::CauseRanking;
use self::findings::RequestComparison;
use self::first_request::NearestMatch;
use crate::accounting::RequestCost;
use crate::session::iter_numbered_requests;
use crate::transcript::{EventId, Repair, Transcript, Turn};

/// The maximum number of earlier requests that the first request of a conversation is compared with.
const MAX_EARLIER_REQUESTS: usize = 64;
/// The length at which the text of a prompt update is truncated.
const MAX_NOTE_BYTES: usize = 2000;

/// Explains every request of a session. `earlier` holds requests from the tenant's previous sessions. Only the requests
/// whose numbers are in `diff_range` get diffs and the texts of prompt updates.
pub fn explain_session(
    transcript: &Transcript,
    earlier: Vec<EarlierRequest>,
    diff_range: impl RangeBounds<usize>,
) -> Explanation {
    explain_session_with_limits(transcript, earlier, |number| diff_range.contains(&number).then_some(DiffLimits::SHORT))
}

/// Like [`explain_session`]. `get_diff_limits` receives a request's number, and returns `None` to omit its diffs.
pub fn explain_session_with_limits(
    transcript: &Transcript,
    earlier: Vec<EarlierRequest>,
    get_diff_limits: impl Fn(usize) -> Option<DiffLimits>,
) -> Explanation {
    let mut explainer = Explainer::new(earlier);
    for (number, turn) in iter_numbered_requests(transcript) {
        explainer.add_request(transcript, turn, number, get_diff_limits(number));
        transcript.get_pings(turn.id).iter().for_each(|ping| explainer.add_ping(transcript, ping));
    }
    explainer.finish()
}

/// Explains requests one at a time, from any number of sessions.
#[derive(Default)]
pub struct Explainer {
    explanation: Explanation,
    number_by_turn: HashMap<EventId, usize>,
    earlier: Vec<EarlierRequest>,
    causes: CauseRanking,
    previous_turn: Option<Arc<Turn>>,
}

impl Explainer {
    pub fn new(earlier: Vec<EarlierRequest>) -> Self {
        Self { earlier, ..Self::default() }
    }

    pub fn add_request(
        &mut self,
        transcript: &Transcript,
        turn: &Arc<Turn>,
        number: usize,
        diff_limits: Option<DiffLimits>,
    ) {
        self.number_by_turn.insert(turn.id, number);
        let request = self.explain_request(transcript, turn, number, diff_limits);
        self.explanation.totals.request_count += 1;
        // A refused request is not billed, and writes nothing to the cache.
        if request.is_billed() {
            self.explanation.totals.add(&request);
            self.earlier.retain(|earlier| !earlier.is_superseded_by(turn));
            self.earlier.drain(..self.earlier.len().saturating_sub(MAX_EARLIER_REQUESTS));
            self.earlier.push(EarlierRequest { session: None, turn: turn.clone() });
        }
        self.explanation.requests.push(request);
        self.previous_turn = Some(turn.clone());
    }

    pub fn finish(self) -> Explanation {
        Explanation { causes: self.causes.finish(&self.explanation.totals), ..self.explanation }
    }

    /// Also adds a billed request to `causes`.
    fn explain_request(
        &mut self,
        transcript: &Transcript,
        turn: &Turn,
        number: usize,
        diff_limits: Option<DiffLimits>,
    ) -> RequestExplanation {
        let report = &turn.report;
        let reply = transcript.replies_to(turn.id).first();
        let billed_usage = transcript.get_billed_usage(turn.id);
        let usage = billed_usage.unwrap_or_default();
        let parent = turn.parent_id.and_then(|id| transcript.get_turn(id));
        let nearest_match = match parent {
            Some(_) => None,
            None => first_request::compare_with_nearest(transcript, turn, &self.earlier)
                .map(|found| found.with_recorded_break(turn)),
        };
        let comparison = match &nearest_match {
            Some(NearestMatch { nearest, changes, cache_break, .. }) => {
                Some(RequestComparison { old: &nearest.turn, changes, cache_break: *cache_break })
            }
            // A first request can have a break although the request that it missed has since been deleted.
            None => (parent.map(Arc::as_ref).or(report.cache_break.map(|_| turn))).map(|old| RequestComparison {
                old,
                changes: &report.changes,
                cache_break: report.cache_break,
            }),
        };
        let cache_break = comparison.as_ref().and_then(|comparison| comparison.cache_break);
        // The comparison of a first request can find a break that its report lacks.
        let cost = match billed_usage {
            Some(usage) => RequestCost::with_cache_break(turn, &usage, cache_break),
            None => RequestCost::unbilled(turn),
        };
        let compared_turn = comparison.as_ref().map(|comparison| comparison.old);
        let breakdown = cost.token_breakdown();
        let changes = match comparison {
            Some(comparison) => RequestComparison { cache_break: cost.cache_break, ..comparison }.build_findings(
                turn,
                breakdown.repaired,
                diff_limits,
            ),
            None => Vec::new(),
        };
        let outcome = if cost.cache_break.is_some() {
            CacheOutcome::Break
        } else if cost.misses.provider > 0 {
            CacheOutcome::ProviderMiss
        } else if cost.misses.expired > 0 {
            CacheOutcome::Expired
        } else if changes.iter().any(|finding| finding.effect == ChangeEffect::Repaired)
            || cost.applied_repairs().contains(&Repair::Relocation)
        {
            CacheOutcome::Repaired
        } else {
            CacheOutcome::Clean
        };
        let get_number = |id| self.number_by_turn.get(&id).copied();
        let request = RequestExplanation {
            number,
            turn: turn.id,
            timestamp: turn.timestamp,
            model: turn.target.model.clone(),
            endpoint: turn.target.endpoint.clone(),
            mode: turn.target.mode,
            relation: turn.lineage.to_kind(),
            is_retry: self.previous_turn.as_ref().is_some_and(|previous| is_retry(transcript, previous, turn)),
            parent: turn.parent_id.and_then(get_number),
            root_number: get_number(turn.lineage.root_turn_id).unwrap_or(1),
            nearest: nearest_match.as_ref().map(|nearest_match| {
                let EarlierRequest { session, turn } = nearest_match.nearest;
                NearestRequest { session: *session, number: get_number(turn.id), timestamp: turn.timestamp }
            }),
            message_count: turn.request.messages.len(),
            reply: reply.map(|reply| reply.message.id),
            finish_status: reply.map(|reply| reply.finish_status),
            failure: (transcript.get_failure(turn.id))
                .map(|failure| RequestFailure { status: failure.status, message: failure.message.clone() }),
            outcome,
            matched_tokens: cost
                .sent_estimate
                .matched_tokens
                .max(nearest_match.as_ref().map_or(0, |found| found.matched_tokens)),
            breakdown,
            sent_estimate: cost.sent_estimate,
            direct_estimate: report.direct,
            usage,
            misses: cost.misses,
            repairable_tokens: if cost.is_observed() { cost.repair_gain_tokens() } else { 0 },
            cost: cost.total(),
            output_cost: cost.client_output(),
            direct_cost: cost.direct,
            pings: Vec::new(),
            potential_keep_warm_saving: cost.potential_keep_warm_saving(),
            is_priced: cost.is_priced(),
            changes,
            repairs: report.repairs.clone(),
            moved_sections: report.get_newly_moved_sections().to_vec(),
            notes: if diff_limits.is_some() { list_new_notes(turn, parent) } else { Vec::new() },
        };
        if request.is_billed() {
            let name_section = |finding: &Finding| section::name_section(transcript, finding, compared_turn?, turn);
            self.causes.add_request(&request, &cost, name_section);
        }
        request
    }
}

impl ExplanationTotals {
    fn add(&mut self, request: &RequestExplanation) {
        self.break_count += usize::from(request.outcome == CacheOutcome::Break);
        self.breakdown += request.breakdown;
        let (prompt_tokens, cached_tokens) =
            request.usage.prompt_tokens.zip(request.usage.cached_tokens).unwrap_or_default();
        // Saturates because an upstream can report any token count.
        self.reported_prompt_tokens = self.reported_prompt_tokens.saturating_add(prompt_tokens);
        self.reported_cached_tokens = self.reported_cached_tokens.saturating_add(cached_tokens);
        self.misses += request.misses;
        self.cost += request.cost;
        self.output_cost += request.output_cost;
        self.direct_cost += request.direct_cost;
        self.potential_keep_warm_saving += request.potential_keep_warm_saving;
        self.is_priced |= request.is_priced;
    }
}

/// Whether `turn` is refrain's retry of `previous_turn`. Such a retry keeps the lineage of the first attempt, whereas a
/// client's retry is recorded as a repeat.
fn is_retry(transcript: &Transcript, previous_turn: &Turn, turn: &Turn) -> bool {
    (previous_turn.parent_id, previous_turn.lineage, previous_turn.request.prefix_hash)
        == (turn.parent_id, turn.lineage, turn.request.prefix_hash)
        && transcript.replies_to(previous_turn.id).is_empty()
}

/// Lists the texts of the prompt updates after the last assistant message that `parent` had not already sent.
fn list_new_notes(turn: &Turn, parent: Option<&Arc<Turn>>) -> Vec<String> {
    let planned_messages = &turn.plan.messages;
    let trailing_count = planned_messages
        .iter()
        .rev()
        .take_while(|planned| planned.message.wire_message.metadata.response_fingerprint.is_none())
        .count();
    let shared_count = parent.map_or(0, |parent| parent.plan.messages.shared_prefix_len(planned_messages));
    let notes = planned_messages
        .iter_from(shared_count.max(planned_messages.len() - trailing_count))
        .filter_map(|planned| planned.update.as_ref());
    let truncate_note = |text: &String| match text.floor_char_boundary(MAX_NOTE_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.clone(),
    };
    notes.flat_map(|note| note.system_text.iter().chain(&note.inline_text)).map(truncate_note).collect()
}
