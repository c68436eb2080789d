//! The amount by which sessions and requests are ranked.

use std::cmp::Ordering;

use super::{Cost, LossTotals, RequestCost, UsageTotals};
use crate::transcript::{Cause, Transcript, Turn};

/// What cache misses and unread cache writes cost. A greater loss ranks first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loss {
    pub cost: Cost,
    pub tokens: u64,
}

impl Loss {
    /// Returns the loss that `totals` attributes to `cause`, or to all causes if that is `None`.
    pub fn from_totals(totals: &UsageTotals, cause: Option<Cause>) -> Self {
        let mut sum = LossTotals::default();
        let losses = totals.list_losses().into_iter();
        losses.filter(|(other, _)| cause.is_none_or(|cause| cause == *other)).for_each(|(_, loss)| sum += loss);
        Self { cost: sum.cost, tokens: sum.tokens_lost }
    }

    /// Returns what `turn` adds to the loss of its session.
    pub fn from_turn(transcript: &Transcript, turn: &Turn, cause: Option<Cause>) -> Self {
        let Some(usage) = transcript.get_billed_usage(turn.id) else { return Self::default() };
        let mut totals = UsageTotals::from_cost(&RequestCost::new(turn, &usage));
        totals.continued_writes =
            if transcript.is_continued(turn.id) { totals.new_writes } else { LossTotals::default() };
        Self::from_totals(&totals, cause)
    }

    pub fn is_zero(&self) -> bool {
        self.tokens == 0
    }
}

impl Ord for Loss {
    fn cmp(&self, other: &Self) -> Ordering {
        self.cost.compare(&other.cost).then(self.tokens.cmp(&other.tokens))
    }
}

impl PartialOrd for Loss {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Loss {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Loss {}
