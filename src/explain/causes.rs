//! Sums the losses and savings of requests by cause, ranks the causes, and writes their advice.

use std::collections::{BTreeMap, HashMap};

use super::descriptions::{describe_cause, get_advice};
use super::model::{CauseTotals, ChangeEffect, ExplanationTotals, Finding, RequestExplanation};
use crate::accounting::{Cost, LossTotals, RequestCost};
use crate::transcript::{Cause, EventId};

#[derive(Default)]
pub struct CauseRanking {
    causes: BTreeMap<Cause, CauseTotals>,
    /// The number and the write premium of each request that no request has continued so far.
    unread_writes: HashMap<EventId, (usize, LossTotals)>,
}

impl CauseRanking {
    /// Adds a billed request. `name_section` is called at most twice for each cause.
    pub fn add_request(
        &mut self,
        request: &RequestExplanation,
        cost: &RequestCost,
        name_section: impl Fn(&Finding) -> Option<String>,
    ) {
        let find_section = |cause| name_section(request.changes.iter().find(|finding| finding.cause == cause)?);
        for (cause, loss) in cost.iter_losses() {
            let totals = self.record_occurrence(cause, request.number);
            if let Some(cache_break) = cost.cache_break.filter(|_| cause.is_break()) {
                // The section of the first loss replaces that of an earlier repair.
                if totals.tokens_lost == 0 && loss.tokens_lost > 0 {
                    totals.section = find_section(cache_break.cause);
                }
                totals.faithful_saving += cost.potential_saving.clamp_to_zero();
            }
            totals.add_loss(&loss);
        }
        // The changes of a first request are relative to another conversation, so its loss has a cause of its own.
        let has_own_cause = |finding: &&Finding| match finding.effect {
            ChangeEffect::Harmless => false,
            ChangeEffect::Repaired => true,
            _ => request.parent.is_some(),
        };
        for finding in request.changes.iter().filter(has_own_cause) {
            let totals = self.record_occurrence(finding.cause, request.number);
            if finding.tokens_saved > 0 {
                if totals.tokens_saved == 0 && totals.section.is_none() {
                    totals.section = name_section(finding);
                }
                totals.tokens_saved += finding.tokens_saved;
                totals.saved_cost += cost.net_saving();
            }
        }
        if let Some(parent_id) = cost.turn.parent_id {
            self.unread_writes.remove(&parent_id);
        }
        if let Some(write) = cost.get_new_write() {
            self.unread_writes.insert(request.turn, (request.number, LossTotals::from_write(&write)));
        }
    }

    /// Returns the causes in descending order of money lost, and then of money saved.
    pub fn finish(mut self, totals: &ExplanationTotals) -> Vec<CauseTotals> {
        let unread_writes: BTreeMap<_, _> = std::mem::take(&mut self.unread_writes).into_values().collect();
        for (number, loss) in unread_writes {
            self.record_occurrence(Cause::UnreadWrite, number).add_loss(&loss);
        }
        let mut causes: Vec<_> = self.causes.into_values().collect();
        causes.sort_by(|left, right| {
            right.lost_cost.compare(&left.lost_cost).then(right.saved_cost.compare(&left.saved_cost))
        });
        for cause_totals in &mut causes {
            cause_totals.advice = write_advice(cause_totals, totals);
        }
        causes
    }

    fn record_occurrence(&mut self, cause: Cause, request_number: usize) -> &mut CauseTotals {
        let totals = self.causes.entry(cause).or_insert_with(|| CauseTotals {
            cause,
            request_numbers: Vec::new(),
            tokens_lost: 0,
            lost_cost: Cost::default(),
            tokens_saved: 0,
            saved_cost: Cost::default(),
            faithful_saving: Cost::default(),
            section: None,
            description: describe_cause(cause),
            advice: String::new(),
        });
        if totals.request_numbers.last() != Some(&request_number) {
            totals.request_numbers.push(request_number);
        }
        totals
    }
}

impl CauseTotals {
    fn add_loss(&mut self, loss: &LossTotals) {
        self.tokens_lost = self.tokens_lost.saturating_add(loss.tokens_lost);
        self.lost_cost += loss.cost;
    }
}

fn write_advice(cause_totals: &CauseTotals, totals: &ExplanationTotals) -> String {
    let mut sentences: Vec<_> =
        cause_totals.section.iter().map(|section| format!("The change is in {section}.")).collect();
    sentences.push(get_advice(cause_totals.cause).into());
    let keep_warm_saving =
        if cause_totals.cause == Cause::Expired { totals.potential_keep_warm_saving } else { Cost::default() };
    for (remedy, saving) in [
        ("Avoiding this would have saved up to", cause_totals.lost_cost),
        ("`--mode faithful` would have saved", cause_totals.faithful_saving),
        ("Net of its pings, `--keep-warm` would have saved", keep_warm_saving),
    ] {
        if saving.tokens >= 1.0 {
            sentences.push(format!("{remedy} {}.", saving.format_amount(saving.dollars > 0.0)));
        }
    }
    sentences.join(" ")
}
