//! The page that lists the requests of one session.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use jiff::Timestamp;
use serde::Deserialize;

use super::activity::ActivityView;
use super::{
    PageResult, Pagination, PathResult, QueryResult, SortOrder, chart, display, render_blocking, render_template,
    sessions,
};
use crate::accounting::Loss;
use crate::explain::{
    self, CacheOutcome, ChangeEffect, DiffLimits, EarlierRequest, Explanation, Finding, RequestExplanation,
};
use crate::server::App;
use crate::service::SessionEntry;
use crate::session::{self, CheckpointStatus, MessageViewBuilder};
use crate::transcript::{FinishStatus, MessageId, Mode, SessionAction, Transcript, TurnKind};

const PAGE_SIZE: usize = 100;
/// The number of requests with a cache break that are initially expanded on each page.
const MAX_EXPANDED_REQUESTS: usize = 3;
/// The maximum number of links in each list at the top of the page.
const MAX_LINKS: usize = 8;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct TimelineParams {
    sort: SortOrder,
    page: usize,
    /// The number of a request to expand. It takes precedence over `page`.
    request: Option<usize>,
    /// The number of a request to expand with complete diffs. It takes precedence over `request`.
    diff: Option<usize>,
}

#[derive(Template)]
#[template(path = "timeline.html")]
struct TimelinePage {
    entry: SessionEntry,
    activity: ActivityView,
    explanation: Explanation,
    sort: SortOrder,
    /// The numbers of the requests on this page, in display order.
    page_numbers: Vec<usize>,
    /// The number of the request whose diffs are complete.
    full_diff_number: Option<usize>,
    markers: Vec<TimelineMarker>,
    pagination: Pagination,
    /// The token count that a bar of full length represents.
    max_tokens: u64,
    expanded_requests: Vec<usize>,
}

/// A checkpoint, compaction or rewind, shown between two requests.
struct TimelineMarker {
    /// The number of the preceding request, or 0 if there is none.
    after_request: usize,
    kind: &'static str,
    name: String,
    description: &'static str,
    message: Option<MessageId>,
    summary: Option<String>,
}

pub(super) async fn render_page(
    State(app): State<Arc<App>>,
    name: PathResult<String>,
    params: QueryResult<TimelineParams>,
) -> PageResult {
    let (name, params) = (name?.0, params?.0);
    let (entry, session) = sessions::load_session(&app.store, &name).await?;
    let earlier = app.store.collect_earlier_requests(&session).await?;
    let activity = ActivityView::load(&app, Some(entry.id)).await;
    render_blocking(move || {
        render_template(&session.read(|transcript| TimelinePage::new(entry, activity, transcript, earlier, &params)))
    })
    .await
}

impl TimelinePage {
    fn new(
        entry: SessionEntry,
        activity: ActivityView,
        transcript: &Transcript,
        earlier: Vec<EarlierRequest>,
        params: &TimelineParams,
    ) -> Self {
        let numbers = sort_requests(transcript, params.sort);
        let selected_number = params.diff.or(params.request);
        let selected_index = numbers.iter().position(|&number| Some(number) == selected_number);
        let page = selected_index.map_or(params.page, |index| index / PAGE_SIZE + 1);
        let pagination = Pagination::new(page, PAGE_SIZE, numbers.len());
        let page_numbers = numbers[pagination.item_range()].to_vec();

        let mut explanation = explain::explain_session_with_limits(transcript, earlier, |number| {
            let limits = if params.diff == Some(number) { DiffLimits::FULL } else { DiffLimits::SHORT };
            page_numbers.contains(&number).then_some(limits)
        });
        explanation.requests.iter_mut().for_each(|request| move_break_to_front(&mut request.changes));
        let Explanation { causes, requests, .. } = &mut explanation;
        for totals in causes {
            totals.request_numbers.sort_by_cached_key(|number| {
                let findings = requests[number - 1].changes.iter().filter(|finding| finding.cause == totals.cause);
                Reverse(findings.map(|finding| finding.tokens_lost).sum::<u64>())
            });
        }

        let page_requests = page_numbers.iter().map(|number| &explanation.requests[number - 1]);
        let breaks = page_requests.clone().filter(|request| request.outcome == CacheOutcome::Break);
        let break_numbers = breaks.take(MAX_EXPANDED_REQUESTS).map(|request| request.number);
        Self {
            max_tokens: page_requests.map(|request| request.breakdown.total()).max().unwrap_or(0),
            expanded_requests: break_numbers.chain(selected_number).collect(),
            markers: list_markers(transcript, &explanation.requests),
            sort: params.sort,
            full_diff_number: params.diff,
            entry,
            activity,
            explanation,
            page_numbers,
            pagination,
        }
    }

    fn is_priced(&self) -> bool {
        self.explanation.totals.is_priced
    }

    fn list_page_requests(&self) -> impl Iterator<Item = &RequestExplanation> {
        self.page_numbers.iter().map(|number| &self.explanation.requests[number - 1])
    }

    /// Lists the markers that follow the request `number`, newest first. A list that is sorted by loss has none.
    fn list_markers_after(&self, &number: &usize) -> impl Iterator<Item = &TimelineMarker> {
        self.markers.iter().rev().filter(move |marker| self.sort == SortOrder::Newest && marker.after_request == number)
    }

    /// Returns the CSS class and the label for the state of `request`, or `None` if nothing notable happened.
    fn get_status_label(&self, request: &RequestExplanation) -> Option<(&'static str, String)> {
        if request.reply.is_none() && self.activity.turn_ids.contains(&request.turn) {
            return Some(("good", "In flight".into()));
        }
        get_outcome_label(request)
    }

    /// Whether the page can show more of the diff of `finding`, which belongs to `request`.
    fn is_expandable(&self, request: &RequestExplanation, finding: &Finding) -> bool {
        self.full_diff_number != Some(request.number) && explain::is_diff_truncated(&finding.diff)
    }

    /// Returns the URL of another page of this list, without the page number.
    fn build_page_link(&self) -> String {
        format!("?sort={}&page=", self.sort)
    }

    /// Lists the requests that start a branch, a side request or a sub-agent.
    fn list_branching_requests(&self) -> Vec<&RequestExplanation> {
        let is_branching = |request: &&RequestExplanation| {
            !request.is_retry && matches!(request.relation, TurnKind::Branch | TurnKind::Aside | TurnKind::Subagent)
        };
        self.explanation.requests.iter().filter(is_branching).collect()
    }

    /// Returns the relative URL of the request `number`, which may be on another page.
    fn build_request_link(&self, number: &usize) -> String {
        let query = if self.page_numbers.contains(number) { String::new() } else { format!("?request={number}") };
        format!("{query}#r{number}")
    }
}

/// Returns the numbers of all requests in the order `sort`.
fn sort_requests(transcript: &Transcript, sort: SortOrder) -> Vec<usize> {
    let mut requests: Vec<_> = session::iter_numbered_requests(transcript).collect();
    requests.reverse();
    if sort == SortOrder::Loss {
        requests.sort_by_cached_key(|(_, turn)| Reverse(Loss::from_turn(transcript, turn, None)));
    }
    requests.into_iter().map(|(number, _)| number).collect()
}

fn list_markers(transcript: &Transcript, requests: &[RequestExplanation]) -> Vec<TimelineMarker> {
    let count_requests_until =
        |timestamp: Timestamp| requests.partition_point(|request| request.timestamp <= timestamp);
    let build_marker = |timestamp, kind, description| TimelineMarker {
        after_request: count_requests_until(timestamp),
        kind,
        name: String::new(),
        description,
        message: None,
        summary: None,
    };
    let mut markers = Vec::new();
    if let Some(branch) = transcript.find_current_branch().filter(|_| !transcript.commands().is_empty()) {
        let number_by_reply: HashMap<_, _> =
            requests.iter().filter_map(|request| Some((request.reply?, request.number))).collect();
        for checkpoint in session::list_checkpoints(transcript, &branch) {
            let description = match checkpoint.status {
                CheckpointStatus::Projected => "",
                CheckpointStatus::Summarised => "a summary now stands for its message",
                CheckpointStatus::OtherBranch => "on another branch",
            };
            markers.push(TimelineMarker {
                after_request: number_by_reply
                    .get(&checkpoint.message)
                    .copied()
                    .unwrap_or(count_requests_until(checkpoint.timestamp)),
                name: checkpoint.label.unwrap_or_default(),
                message: Some(checkpoint.message),
                ..build_marker(checkpoint.timestamp, "checkpoint", description)
            });
        }
    }
    for command in transcript.commands() {
        if let SessionAction::Rewind { to } = command.action {
            let description = "the session went back to an earlier message";
            markers
                .push(TimelineMarker { message: Some(to), ..build_marker(command.timestamp, "rewind", description) });
        }
    }
    if !transcript.compactions().is_empty() {
        let view_builder = MessageViewBuilder::new(transcript);
        markers.extend(transcript.compactions().iter().map(|compaction| TimelineMarker {
            message: Some(compaction.last_message_id),
            summary: Some(view_builder.build_view(&compaction.summary).text),
            ..build_marker(compaction.timestamp, "compaction", "a summary stands for the older messages")
        }));
    }
    markers.sort_by_key(|marker| marker.after_request);
    markers
}

/// Moves the finding that lost tokens to the front. Findings at one position share a diff, which moves to that finding.
fn move_break_to_front(findings: &mut [Finding]) {
    findings.sort_by_key(|finding| finding.tokens_lost == 0);
    if let [first, rest @ ..] = findings
        && first.diff.is_empty()
        && let Some(finding_with_diff) =
            rest.iter_mut().find(|other| other.position == first.position && !other.diff.is_empty())
    {
        std::mem::swap(&mut first.diff, &mut finding_with_diff.diff);
    }
}

/// Returns a label for the relation of `request` to its parent, or `None` for an ordinary continuation.
fn get_relation_label(request: &RequestExplanation) -> Option<&'static str> {
    match request.relation {
        TurnKind::Aside if !request.is_retry => Some("side request"),
        TurnKind::Continuation if !request.is_retry => None,
        _ => Some(request.describe_relation()),
    }
}

/// Returns the CSS class and the label for the outcome of `request`, or `None` if nothing notable happened.
fn get_outcome_label(request: &RequestExplanation) -> Option<(&'static str, String)> {
    let format_main_cause = |effects: &[ChangeEffect]| {
        let findings = request.changes.iter().filter(|finding| effects.contains(&finding.effect));
        // `max_by_key` returns the last maximum, so the reversal selects the first.
        let main_finding = findings.rev().max_by_key(|finding| finding.tokens_lost + finding.tokens_saved);
        main_finding.map(|finding| format!(": {}", finding.cause.to_string().replace('-', " "))).unwrap_or_default()
    };
    match request.outcome {
        _ if let Some(failure) = &request.failure => Some(("bad", format!("Failed: status {}", failure.status))),
        _ if request.reply.is_none() => Some(("quiet", "No reply".into())),
        CacheOutcome::Break => {
            Some(("bad", format!("Break{}", format_main_cause(&[ChangeEffect::Broke, ChangeEffect::Repairable]))))
        }
        CacheOutcome::Expired => Some(("bad", "Cache expired".into())),
        CacheOutcome::ProviderMiss => Some(("bad", "Provider missed".into())),
        CacheOutcome::Repaired => Some(("good", format!("Repaired{}", format_main_cause(&[ChangeEffect::Repaired])))),
        CacheOutcome::Clean if request.finish_status == Some(FinishStatus::Partial) => {
            Some(("quiet", "Reply cut short".into()))
        }
        CacheOutcome::Clean if request.repairs.is_empty() || request.mode == Mode::Observe => None,
        CacheOutcome::Clean => Some(("good", "Repaired".into())),
    }
}

/// Returns the CSS class and the label for the effect of `finding`.
fn get_effect_label(finding: &Finding) -> (&'static str, &'static str) {
    match finding.effect {
        ChangeEffect::Harmless => ("quiet", "harmless"),
        ChangeEffect::Repaired => ("good", "repaired"),
        ChangeEffect::Repairable => ("bad", "faithful mode would repair it"),
        ChangeEffect::Broke if finding.tokens_lost > 0 => ("bad", "broke the prefix"),
        ChangeEffect::Broke => ("quiet", "went out with the break"),
        ChangeEffect::Cold => ("quiet", "nothing was cached"),
    }
}

/// Formats the reported cache reuse or, if there is none, the estimate prefixed with ≈.
fn format_reuse(request: &RequestExplanation) -> String {
    match request.usage.prompt_tokens.zip(request.usage.cached_tokens) {
        Some((prompt, cached)) => display::format_percent(cached as f64 / prompt.max(1) as f64),
        None if request.reply.is_none() => "–".into(),
        None => format!("≈{}", display::format_percent(request.breakdown.reuse())),
    }
}

fn format_prompt_tokens(request: &RequestExplanation) -> String {
    if !request.is_billed() {
        return "–".into();
    }
    request
        .usage
        .prompt_tokens
        .map_or_else(|| format!("≈{}", display::format_tokens(request.breakdown.total())), display::format_tokens)
}
