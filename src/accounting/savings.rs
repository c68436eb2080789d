//! The sums that `serve` prints when it stops.

use super::{Cost, RequestCost};

/// Sums of the [`RequestCost`] of all requests since the process started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SavingsTotals {
    pub client_requests: u64,
    /// The number of requests in `observe` mode.
    pub observed_requests: u64,
    /// The number of requests whose model has no price in dollars.
    pub unpriced_requests: u64,
    pub direct_cost: Cost,
    /// The cost through refrain, including `reasoning_cost`, `summary_cost` and `ping_cost`.
    pub sent_cost: Cost,
    /// The cost of the output for clients, which `sent_cost` does not include.
    pub output_cost: Cost,
    pub reasoning_cost: Cost,
    pub summary_cost: Cost,
    pub ping_cost: Cost,
    pub potential_keep_warm_saving: Cost,
    pub potential_saving: Cost,
}

impl SavingsTotals {
    pub fn add_request(&mut self, cost: &RequestCost) {
        self.client_requests += u64::from(!cost.is_internal());
        self.observed_requests += u64::from(cost.is_observed());
        self.direct_cost += cost.direct;
        self.sent_cost += cost.total();
        self.output_cost += cost.client_output();
        self.unpriced_requests += u64::from(!cost.is_priced() && !cost.is_ping());
        self.reasoning_cost += cost.restored_reasoning;
        self.summary_cost += cost.summary_cost();
        self.ping_cost += cost.ping_cost();
        self.potential_keep_warm_saving += cost.potential_keep_warm_saving();
        self.potential_saving += cost.potential_saving;
    }

    /// What the upstreams charge for all requests.
    pub fn total_cost(&self) -> Cost {
        self.sent_cost + self.output_cost
    }

    /// `direct_cost` minus `sent_cost`. Negative if the requests cost more through refrain.
    pub fn net_saving(&self) -> Cost {
        self.direct_cost - self.sent_cost
    }
}
