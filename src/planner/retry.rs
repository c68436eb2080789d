//! The retry policy: what to change after the upstream has refused an attempt.

use std::collections::BTreeSet;

use super::attempt::Destination;
use super::compaction::{CompactionParams, CompactionTrigger};
use crate::profile::Refusal;
use crate::transcript::{ClientRequest, Issuer, LearnedConstraint, Mode, Turn};

/// The most retries of one client request. Each retry sends a different body.
const MAX_RETRIES: usize = 8;

/// The statuses with which an upstream refuses a request for its size or content.
const BODY_ERROR_STATUSES: [u16; 3] = [400, 413, 422];

/// What the refusals of a request have changed so far.
#[derive(Clone, Debug, Default)]
pub struct RetryState {
    pub constraints: BTreeSet<LearnedConstraint>,
    /// Make only the repairs that the upstream requires.
    pub skip_optional_repairs: bool,
    /// The newly learned members of `constraints` that may apply to later requests too.
    lasting_constraints: Vec<LearnedConstraint>,
    retry_count: usize,
}

pub struct FailedAttempt<'a> {
    pub turn: &'a Turn,
    pub status: u16,
    /// What the error means, if the profile knows it.
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RetryAction {
    ApplyConstraint { constraint: LearnedConstraint, is_lasting: bool },
    Compact(CompactionParams),
    SkipOptionalRepairs,
}

/// Returns the changes to try after `failed`, in order. The first one that changes the body is sent.
/// If none does, the refusal is relayed.
pub fn decide_retry(destination: &Destination, state: &RetryState, failed: &FailedAttempt) -> Vec<RetryAction> {
    let (turn, mut actions) = (failed.turn, Vec::new());
    if turn.target.mode == Mode::Observe || state.retry_count >= MAX_RETRIES {
        return actions;
    }
    if let Some(Refusal::Constraint(constraint)) = &failed.refusal {
        let rules = destination.get_profile_rules();
        for constraint in [constraint.clone()].into_iter().chain(constraint.get_fallback()) {
            if rules.permits_retry(&constraint, &turn.request, turn.target.dialect) {
                let is_lasting = rules.preserves_content(&constraint, &turn.request);
                actions.push(RetryAction::ApplyConstraint { constraint, is_lasting });
            }
        }
    }
    // A summary request is not itself compacted, and its failure leaves the client's repairs in place.
    if turn.lineage.issuer == Issuer::Summary {
        return actions;
    }

    // Restored reasoning and deferred removals are dropped before anything is summarised.
    let has_deferred_removals = turn.target.mode == Mode::Economy && turn.plan.accumulated_overhead_tokens > 0;
    let has_optional_text = has_deferred_removals || turn.report.restored_reasoning.prompt_tokens > 0;
    let is_body_error = BODY_ERROR_STATUSES.contains(&failed.status) || failed.refusal.is_some();
    let mut remedies =
        Vec::from_iter((is_body_error && !state.skip_optional_repairs).then_some(RetryAction::SkipOptionalRepairs));
    if let Some(Refusal::Overflow { window }) = failed.refusal
        && destination.compaction.on_overflow
    {
        let limits = [window, destination.compaction.at].into_iter().flatten();
        let budget_tokens = limits.fold(turn.report.projected.prompt_tokens, u64::min);
        let index = if has_optional_text { remedies.len() } else { 0 };
        remedies.insert(
            index,
            RetryAction::Compact(CompactionParams {
                budget_tokens,
                keep_recent: None,
                trigger: CompactionTrigger::Overflow,
            }),
        );
    }
    actions.extend(remedies);
    actions
}

impl RetryState {
    /// The state before the first attempt, with those of the `remembered` constraints that take
    /// nothing from `request`.
    pub fn new<'a>(
        destination: &Destination,
        request: &ClientRequest,
        remembered: impl Iterator<Item = &'a LearnedConstraint>,
    ) -> Self {
        let applicable =
            remembered.filter(|constraint| destination.get_profile_rules().preserves_content(constraint, request));
        Self::with_constraints(applicable.cloned().collect())
    }

    pub fn with_constraints(constraints: BTreeSet<LearnedConstraint>) -> Self {
        Self { constraints, ..Self::default() }
    }

    /// Returns the state for the retry that `action` asks for.
    pub fn apply_action(&self, action: RetryAction) -> Self {
        let mut next = Self { retry_count: self.retry_count + 1, ..self.clone() };
        match action {
            RetryAction::ApplyConstraint { constraint, is_lasting } => {
                next.constraints.retain(|known| !known.contradicts(&constraint));
                next.lasting_constraints.extend(is_lasting.then(|| constraint.clone()));
                next.constraints.insert(constraint);
            }
            RetryAction::SkipOptionalRepairs => next.skip_optional_repairs = true,
            RetryAction::Compact(_) => {}
        }
        next
    }

    pub fn take_lasting_constraints(&mut self) -> Vec<LearnedConstraint> {
        std::mem::take(&mut self.lasting_constraints)
    }
}
