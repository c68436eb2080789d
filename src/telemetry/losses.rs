//! The metrics of what each cause cost.

use prometheus::{Counter, CounterVec, Gauge, GaugeVec};
use strum::IntoEnumIterator;

use super::metrics::{LABELS, Registrar, increment_counter};
use crate::accounting::RequestCost;
use crate::transcript::Cause;

/// Each pair has the amount in uncached input tokens, and in dollars.
pub(super) struct LossFamilies {
    misses: [CounterVec; 2],
    /// These are gauges, because a write counts as unread only until its request is continued.
    unread_writes: [GaugeVec; 2],
}

/// The children of [`LossFamilies`] for one route, profile and model.
pub(super) struct LossSeries {
    misses: Vec<(Cause, [Counter; 2])>,
    unread_writes: [Gauge; 2],
}

impl LossFamilies {
    pub fn new(registrar: &Registrar) -> Self {
        let labels_with_cause = [&LABELS[..], &["cause"]].concat();
        Self {
            misses: ["estimated_miss_cost_tokens", "estimated_miss_cost_dollars"]
                .map(|name| registrar.counter(name, "What cache misses cost over cache reads.", &labels_with_cause)),
            unread_writes: ["estimated_unread_write_cost_tokens", "estimated_unread_write_cost_dollars"]
                .map(|name| registrar.gauge(name, "The premium on cache writes that no request continued.", &LABELS)),
        }
    }

    pub fn create_series(&self, labels: [&str; 3]) -> LossSeries {
        let create_counters = |cause: Cause| {
            let values = [&labels[..], &[cause.into()]].concat();
            (cause, self.misses.each_ref().map(|family| family.with_label_values(&values)))
        };
        LossSeries {
            misses: Cause::iter().filter(|&cause| cause != Cause::UnreadWrite).map(create_counters).collect(),
            unread_writes: self.unread_writes.each_ref().map(|family| family.with_label_values(&labels)),
        }
    }
}

impl LossSeries {
    pub fn record_cost(&self, cost: &RequestCost) {
        for (cause, loss) in cost.iter_losses() {
            if let Some((_, [tokens, dollars])) = self.misses.iter().find(|(other_cause, _)| *other_cause == cause) {
                increment_counter(tokens, loss.cost.tokens);
                increment_counter(dollars, loss.cost.dollars);
            }
        }
        let (change, [tokens, dollars]) = (cost.get_unread_write_change(), &self.unread_writes);
        tokens.add(change.tokens);
        dollars.add(change.dollars);
    }
}
