//! The report of spending, savings and causes that `refrain stats` prints.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::ServiceError;
use super::parameters::parse_since;
use crate::accounting::{Cost, UsageLabels, UsageTotals};
use crate::explain::{describe_cause, get_advice};
use crate::store::{HourlyTotals, Store};
use crate::transcript::Cause;

#[derive(Debug, Default, clap::Args)]
pub struct StatsParams {
    /// Count only a recent period, such as 12h or 7d, or since a date such as 2027-01-04; it starts on the hour
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Add one row for each model, route, user or day
    #[arg(long, ignore_case = true)]
    pub by: Option<StatsGrouping>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum StatsGrouping {
    Model,
    Route,
    User,
    Day,
}

#[derive(Debug, Default, Serialize)]
pub struct StatsReport {
    pub since: Option<Timestamp>,
    pub by: Option<StatsGrouping>,
    pub total: SpendingSummary,
    /// Days are in order of time. Other groups are in descending order of cost.
    pub groups: Vec<SpendingGroup>,
    /// In descending order of cost.
    pub causes: Vec<CauseSummary>,
}

#[derive(Debug, Serialize)]
pub struct SpendingGroup {
    /// `None` for the requests that have no model name, or no configured user.
    pub name: Option<String>,
    #[serde(flatten)]
    pub spending: SpendingSummary,
}

/// The public form of [`UsageTotals`].
#[derive(Debug, Default, Serialize)]
pub struct SpendingSummary {
    pub requests: u64,
    pub failed_requests: u64,
    pub priced_requests: u64,
    pub unpriced_requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    /// The reported fraction of prompt tokens that was read from the cache.
    pub reuse: Option<f64>,
    /// `input_cost` plus `output_cost`.
    pub cost: Cost,
    pub input_cost: Cost,
    pub output_cost: Cost,
    pub ping_cost: Cost,
    pub direct_input_cost: Cost,
    pub saving: Cost,
    /// `saving` as a fraction of `direct_input_cost`.
    pub saving_fraction: f64,
    pub potential_faithful_saving: Cost,
    pub potential_keep_warm_saving: Cost,
}

#[derive(Debug, Serialize)]
pub struct CauseSummary {
    pub cause: Cause,
    pub requests: u64,
    pub tokens_lost: u64,
    pub lost: Cost,
    pub description: &'static str,
    pub advice: &'static str,
}

pub async fn build_stats_report(store: &Store, params: &StatsParams) -> Result<StatsReport, ServiceError> {
    let since = params.since.as_deref().map(|text| parse_since(text.trim(), Timestamp::now())).transpose()?;
    let start = since.unwrap_or(Timestamp::MIN);
    let hours = store.get_hourly_totals(start).await?;
    let mut totals = UsageTotals::default();
    hours.iter().for_each(|hour| totals.add(&hour.totals));

    let groups = match params.by {
        None => Vec::new(),
        Some(StatsGrouping::Day) => group_by_day(hours),
        Some(StatsGrouping::Model) => group_by_label(store.get_labeled_totals(start).await?, |labels| labels.model),
        Some(StatsGrouping::Route) => group_by_label(store.get_labeled_totals(start).await?, |labels| labels.route),
        Some(StatsGrouping::User) => group_by_label(store.get_labeled_totals(start).await?, |labels| labels.user),
    };
    let groups = groups.into_iter().map(|(name, totals)| SpendingGroup {
        name: Some(name).filter(|name| !name.is_empty()),
        spending: SpendingSummary::from(&totals),
    });
    let causes = totals.list_losses().into_iter().map(|(cause, loss)| CauseSummary {
        cause,
        requests: loss.request_count,
        tokens_lost: loss.tokens_lost,
        lost: loss.cost,
        description: describe_cause(cause),
        advice: get_advice(cause),
    });
    let total = SpendingSummary::from(&totals);
    Ok(StatsReport { since, by: params.by, total, groups: groups.collect(), causes: causes.collect() })
}

/// Sums `rows` by the label that `select_label` returns, and sorts the sums by cost, descending.
pub fn group_by_label(
    rows: Vec<(UsageLabels, UsageTotals)>,
    select_label: fn(UsageLabels) -> String,
) -> Vec<(String, UsageTotals)> {
    let mut groups = sum_by_name(rows.into_iter().map(|(labels, totals)| (select_label(labels), totals)));
    groups.sort_by(|(_, left), (_, right)| right.total_cost().compare(&left.total_cost()));
    groups
}

fn group_by_day(hours: Vec<HourlyTotals>) -> Vec<(String, UsageTotals)> {
    let time_zone = TimeZone::system();
    // Stored hours are aligned to UTC, so in some time zones an hour overlaps two days. Its midpoint decides.
    let format_day = |start: Timestamp| time_zone.to_datetime(start + SignedDuration::from_mins(30)).date().to_string();
    sum_by_name(hours.into_iter().map(|hour| (format_day(hour.start), hour.totals)))
}

fn sum_by_name(rows: impl Iterator<Item = (String, UsageTotals)>) -> Vec<(String, UsageTotals)> {
    let mut totals_by_name = BTreeMap::<String, UsageTotals>::new();
    rows.for_each(|(name, totals)| totals_by_name.entry(name).or_default().add(&totals));
    totals_by_name.into_iter().collect()
}

impl From<&UsageTotals> for SpendingSummary {
    fn from(totals: &UsageTotals) -> Self {
        Self {
            requests: totals.requests,
            failed_requests: totals.failed_requests,
            priced_requests: totals.priced_requests,
            unpriced_requests: totals.unpriced_requests,
            prompt_tokens: totals.prompt_tokens,
            cached_tokens: totals.cached_tokens,
            output_tokens: totals.output_tokens,
            reuse: totals.reported_reuse(),
            cost: totals.total_cost(),
            input_cost: totals.sent_cost,
            output_cost: totals.output_cost,
            ping_cost: totals.ping_cost,
            direct_input_cost: totals.direct_cost,
            saving: totals.net_saving(),
            saving_fraction: totals.saving_fraction(),
            potential_faithful_saving: totals.potential_saving,
            potential_keep_warm_saving: totals.potential_keep_warm_saving,
        }
    }
}
