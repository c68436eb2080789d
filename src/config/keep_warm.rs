//! The settings of `--keep-warm`.

use std::str::FromStr;

use serde::Deserialize;

use super::options::ServeOptions;

const DEFAULT_DAILY_BUDGET_DOLLARS: f64 = 5.0;
const EXPECTED_AMOUNT: &str = "expected an amount of dollars that is zero or more, such as 5 or 0.50";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeepWarmSettings {
    /// The most that pings may cost in one UTC day, over all tenants and replicas.
    pub daily_budget_dollars: f64,
}

impl KeepWarmSettings {
    /// Returns `None` unless `options` turns keep-warm on.
    pub(super) fn from_options(options: &ServeOptions) -> Option<Self> {
        let daily_budget_dollars = options.keep_warm_budget.map_or(DEFAULT_DAILY_BUDGET_DOLLARS, |amount| amount.0);
        options.keep_warm?.then_some(Self { daily_budget_dollars })
    }
}

/// A finite amount that is zero or more.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct DollarAmount(f64);

impl TryFrom<f64> for DollarAmount {
    type Error = &'static str;

    fn try_from(dollars: f64) -> Result<Self, Self::Error> {
        (dollars.is_finite() && dollars >= 0.0).then_some(Self(dollars)).ok_or(EXPECTED_AMOUNT)
    }
}

impl FromStr for DollarAmount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().trim_start_matches('$').parse::<f64>().map_err(|_| EXPECTED_AMOUNT)?.try_into()
    }
}
