//! The overview page: reuse over time, the saving, the top causes of cache breaks, and the most recent sessions.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use serde::Deserialize;

use super::activity::ActivityView;
use super::{PageResult, QueryResult, chart, display, render_template};
use crate::accounting::{Loss, LossTotals, UsageTotals};
use crate::explain;
use crate::server::{App, BaseUrlDescription};
use crate::service::{SessionEntry, group_by_label};
use crate::store::{HourlyTotals, SessionListQuery};
use crate::telemetry::EndpointSample;
use crate::transcript::{Cause, SessionId};

const MAX_SESSIONS: usize = 8;
const MAX_CAUSES: usize = 5;

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Period {
    #[default]
    Day,
    Week,
    Month,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct OverviewParams {
    pub period: Period,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    period: Period,
    totals: UsageTotals,
    columns: Vec<ChartColumn>,
    /// Whether `columns` are sessions instead of time intervals, which is the case if only one interval has requests.
    is_by_session: bool,
    causes: Vec<(Cause, LossTotals)>,
    /// Empty unless a configured user sent a request in the period.
    users: Vec<(String, UsageTotals)>,
    sessions: Vec<SessionEntry>,
    /// The endpoints of pools, and of routes that have or are a fallback.
    endpoints: Vec<EndpointSample>,
    activity: ActivityView,
    base_urls: Vec<BaseUrlDescription>,
}

#[derive(Default)]
struct ChartColumn {
    name: String,
    /// The axis label. It may be empty.
    tick_label: String,
    session: Option<SessionId>,
    totals: UsageTotals,
}

pub(super) async fn render_page(State(app): State<Arc<App>>, params: QueryResult<OverviewParams>) -> PageResult {
    let period = params?.period;
    let column_starts = period.list_column_starts(&ZonedDateTime::now());
    let since = column_starts.first().copied().unwrap_or_default();
    let query = SessionListQuery { limit: MAX_SESSIONS, ..SessionListQuery::default() };
    let (hours, page) = tokio::try_join!(app.store.get_hourly_totals(since), app.store.list_sessions(&query))?;
    let sessions: Vec<_> = page.sessions.into_iter().map(SessionEntry::from).collect();

    let mut totals = UsageTotals::default();
    hours.iter().for_each(|hour| totals.add(&hour.totals));
    let mut users = group_by_label(app.store.get_labeled_totals(since).await?, |labels| labels.user);
    if users.iter().all(|(name, _)| name.is_empty()) {
        users.clear();
    }
    let mut causes = totals.list_losses();
    causes.truncate(MAX_CAUSES);

    let time_columns = period.build_columns(&column_starts, &hours);
    let active_sessions =
        sessions.iter().filter(|entry| entry.stats.updated >= since && entry.stats.totals.requests > 0);
    let session_columns: Vec<_> = active_sessions.rev().map(ChartColumn::from_session).collect();
    let nonempty_column_count = time_columns.iter().filter(|column| column.totals.requests > 0).count();
    let is_by_session = nonempty_column_count == 1 && session_columns.len() > 1;
    let columns = if is_by_session { session_columns } else { time_columns };
    let endpoints = app.sample_endpoints().into_iter().filter(|sample| sample.is_selectable).collect();
    let (activity, base_urls) = (ActivityView::load(&app, None).await, app.list_base_urls());
    render_template(&OverviewPage {
        period,
        totals,
        columns,
        is_by_session,
        causes,
        users,
        sessions,
        endpoints,
        activity,
        base_urls,
    })
}

impl Period {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "24 hours",
            Self::Week => "7 days",
            Self::Month => "30 days",
        }
    }

    /// Returns the start time of the first column.
    pub fn get_start(self) -> Timestamp {
        self.list_column_starts(&ZonedDateTime::now()).first().copied().unwrap_or_default()
    }

    /// Lists the start time of each column, aligned to local time. The last column contains `now`.
    fn list_column_starts(self, now: &ZonedDateTime) -> Vec<Timestamp> {
        let (column_count, hours_per_column) = match self {
            Self::Day => (24, 1),
            Self::Week => (28, 6),
            Self::Month => (30, 24),
        };
        let width = SignedDuration::from_hours(hours_per_column);
        let local_seconds = now.timestamp().as_second() + i64::from(now.offset().seconds());
        let elapsed =
            SignedDuration::new(local_seconds.rem_euclid(width.as_secs()), now.timestamp().subsec_nanosecond());
        let last_start = now.timestamp() - elapsed;
        (0..column_count).rev().map(|offset| last_start - width * offset).collect()
    }

    fn build_columns(self, column_starts: &[Timestamp], hours: &[HourlyTotals]) -> Vec<ChartColumn> {
        let (name_format, tick_format, tick_interval) = match self {
            Self::Day => ("%a %H:%M", "%H:%M", 4),
            Self::Week => ("%a %-d %b, %H:%M", "%a %-d", 4),
            Self::Month => ("%a %-d %b", "%-d %b", 5),
        };
        let mut columns = Vec::new();
        for (index, &start) in column_starts.iter().enumerate() {
            let has_tick = index % tick_interval == tick_interval / 2;
            columns.push(ChartColumn {
                name: display::format_time(start, name_format),
                tick_label: if has_tick { display::format_time(start, tick_format) } else { String::new() },
                ..ChartColumn::default()
            });
        }
        for hour in hours {
            // Stored hours are aligned to UTC, so in some time zones an hour overlaps two columns. Its midpoint decides.
            let midpoint = hour.start + SignedDuration::from_mins(30);
            let index = column_starts.partition_point(|&start| start <= midpoint).saturating_sub(1);
            if let Some(column) = columns.get_mut(index) {
                column.totals.add(&hour.totals);
            }
        }
        columns
    }
}

impl ChartColumn {
    fn from_session(entry: &SessionEntry) -> Self {
        let name = display::format_title(&entry.stats.title).to_owned();
        Self { tick_label: name.clone(), name, session: Some(entry.id), totals: entry.stats.totals.clone() }
    }
}

impl OverviewPage {
    /// Builds the bar of one cause, scaled to the cause that cost most.
    fn build_cause_bar(&self, loss: &LossTotals) -> Vec<chart::BarSegment> {
        let max_cost = self.causes.first().map(|(_, loss)| loss.cost).unwrap_or_default();
        chart::stack_segments([("lost", loss.cost.get_fraction_of(max_cost))])
    }

    fn format_cause_loss(&self, cause: &Cause) -> String {
        display::format_loss(Loss::from_totals(&self.totals, Some(*cause)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hours_are_grouped_by_local_day() {
        let now: ZonedDateTime = "2026-03-10T09:15:20.5+05:30[+05:30]".parse().unwrap();
        let column_starts = Period::Month.list_column_starts(&now);
        assert_eq!(column_starts[29], "2026-03-10T00:00+05:30".parse().unwrap());

        let totals = UsageTotals { requests: 1, ..UsageTotals::default() };
        let build_hour = |start: &str| HourlyTotals { start: start.parse().unwrap(), totals: totals.clone() };
        let hours =
            ["2026-02-08T18:00Z", "2026-03-09T17:00Z", "2026-03-09T19:00Z", "2026-03-10T03:00Z"].map(build_hour);
        let columns = Period::Month.build_columns(&column_starts, &hours);
        let requests: Vec<_> = columns.iter().map(|column| column.totals.requests).collect();
        assert_eq!((requests[0], requests[28], requests[29], requests.iter().sum()), (1, 1, 2, 4));
    }
}
