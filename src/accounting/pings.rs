//! The outcome and the cost of a keep-warm ping.

use serde::Serialize;

use super::{Cost, RequestCost};
use crate::transcript::{Issuer, Prices, Usage};

/// The input price, in dollars per million tokens, at which a model without a price counts against the budget.
const ASSUMED_INPUT_PRICE: f64 = 10.0;

/// The serialized names are metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PingOutcome {
    Renewed,
    /// The upstream read no more than half of the entry from its cache.
    Missed,
    /// The upstream refused the ping, or could not be reached.
    Failed,
}

impl PingOutcome {
    /// `usage` is `None` if the upstream did not accept the ping.
    pub fn from_usage(usage: Option<&Usage>) -> Self {
        let Some(usage) = usage else { return Self::Failed };
        let cached_tokens = usage.cached_tokens.unwrap_or(0);
        let is_miss = match usage.cache_write_tokens {
            Some(written_tokens) => cached_tokens <= written_tokens,
            None => usage.prompt_tokens.is_some_and(|prompt_tokens| cached_tokens <= prompt_tokens / 2),
        };
        if is_miss { Self::Missed } else { Self::Renewed }
    }
}

impl RequestCost<'_> {
    pub fn is_ping(&self) -> bool {
        self.turn.lineage.issuer == Issuer::Ping
    }

    /// The total of a ping, and zero for any other request.
    pub fn ping_cost(&self) -> Cost {
        if self.is_ping() { self.total() } else { Cost::default() }
    }

    /// The amount that counts against `--keep-warm-budget`.
    pub fn get_budget_dollars(&self) -> f64 {
        let prices = self.turn.report.prices;
        let prices = Prices { input: prices.input.or(Some(ASSUMED_INPUT_PRICE)), ..prices };
        Cost::from_input_tokens(self.total().tokens, &prices).dollars
    }

    /// This request's contribution to the net saving that `--keep-warm` would have made. Zero if it was on.
    pub fn potential_keep_warm_saving(&self) -> Cost {
        let report = &self.turn.report;
        let saving_tokens = report.keep_warm.map_or(0.0, |estimate| estimate.saving_tokens);
        Cost::from_input_tokens(saving_tokens * self.delivery.token_scale, &report.prices)
    }
}
