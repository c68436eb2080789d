//! The statistics of a session. Merging the statistics of two consecutive ranges of events gives those of the combined
//! range, so the store updates them on each append, and listing sessions reads no transcript.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{RequestCost, UsageLabels, UsageTotals};
use crate::transcript::{
    Event, FinishStatus, Issuer, Relation, Reply, SessionAction, Transcript, Turn, TurnFailure, extract_title,
};

/// One row of the session list. The serialized names are stored, and the API returns them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionStats {
    pub created: Timestamp,
    pub updated: Timestamp,
    /// The start of the first user message, on one line and without control characters.
    pub title: String,
    /// Whether the request that supplied `title` declared tools.
    pub has_tools: bool,
    /// `route`, `profile` and `model` are those of the request with the longest history, so that a side request to a
    /// smaller model does not replace them.
    pub route: String,
    pub profile: String,
    pub model: String,
    /// The name of the configured user who sent the requests. Empty if there is none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub user: String,
    /// The length of the longest history.
    #[serde(rename = "messages")]
    pub message_count: usize,
    /// Whether the session has a checkpoint, or was imported or forked.
    #[serde(rename = "kept")]
    pub is_retention_exempt: bool,
    #[serde(rename = "tally")]
    pub totals: UsageTotals,
    /// Divides `totals` for a range of events, unless all of it has the labels above. [`add`](Self::add) ignores it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labeled_totals: Vec<(UsageLabels, UsageTotals)>,
}

impl SessionStats {
    /// Computes the statistics of `events`, which are consecutive events of `transcript`.
    pub fn from_events(events: &[Event], transcript: &Transcript) -> Self {
        let mut stats = Self::default();
        for event in events {
            match event {
                Event::Turn(turn) if turn.lineage.issuer == Issuer::Ping => {
                    stats.extend_time_range(turn.timestamp);
                    stats.add_totals(turn, UsageTotals { pings: 1, ..UsageTotals::default() });
                }
                Event::Turn(turn) => stats.add_turn(turn),
                Event::Reply(reply) => stats.add_reply(reply, transcript),
                Event::Failure(failure) => stats.add_failure(failure, transcript),
                Event::Command(command) => {
                    if let SessionAction::Fork { .. } = command.action {
                        // The events before a fork are copies, which the source session has already counted.
                        (stats.created, stats.totals, stats.labeled_totals) = Default::default();
                    }
                    stats.extend_time_range(command.timestamp);
                    stats.is_retention_exempt |= matches!(
                        command.action,
                        SessionAction::Checkpoint { .. } | SessionAction::Import | SessionAction::Fork { .. }
                    );
                }
                Event::Compaction(compaction) => stats.extend_time_range(compaction.timestamp),
                Event::Message(_) | Event::Preamble(_) => {}
            }
        }
        if matches!(&stats.labeled_totals[..], [(labels, _)] if *labels == stats.get_labels()) {
            stats.labeled_totals.clear();
        }
        stats
    }

    /// Divides `totals` by route, model and user.
    pub fn list_labeled_totals(&self) -> Vec<(UsageLabels, &UsageTotals)> {
        match &self.labeled_totals[..] {
            [] if self.totals != UsageTotals::default() => vec![(self.get_labels(), &self.totals)],
            parts => parts.iter().map(|(labels, totals)| (labels.clone(), totals)).collect(),
        }
    }

    /// Merges the statistics of the events that follow those of `self`.
    pub fn add(&mut self, later: Self) {
        self.extend_time_range(later.created);
        self.extend_time_range(later.updated);
        self.update_title(later.title, later.has_tools);
        if later.message_count >= self.message_count.max(1) {
            self.message_count = later.message_count;
            (self.route, self.profile, self.model) = (later.route, later.profile, later.model);
        }
        if !later.user.is_empty() {
            self.user = later.user;
        }
        self.is_retention_exempt |= later.is_retention_exempt;
        self.totals.add(&later.totals);
    }

    fn add_turn(&mut self, turn: &Turn) {
        self.extend_time_range(turn.timestamp);
        self.update_longest_history(turn, turn.request.messages.len());
        if turn.lineage.issuer != Issuer::Import {
            self.add_totals(turn, UsageTotals { requests: 1, ..UsageTotals::default() });
        }
        if turn.parent_id.is_none() {
            self.update_title(extract_title(turn).unwrap_or_default(), !turn.request.preamble.tools.is_empty());
        }
    }

    fn add_reply(&mut self, reply: &Reply, transcript: &Transcript) {
        self.extend_time_range(reply.timestamp);
        let Some(turn) = transcript.get_turn(reply.turn_id) else { return };
        // Only the first choice has the usage of the response.
        if transcript.replies_to(reply.turn_id).first().is_some_and(|first| first.id == reply.id) {
            self.add_totals(turn, UsageTotals::from_cost(&RequestCost::new(turn, &reply.usage)));
        }
        if reply.finish_status != FinishStatus::Partial && turn.lineage.issuer != Issuer::Ping {
            self.update_longest_history(turn, turn.request.messages.len() + 1);
        }
    }

    fn add_failure(&mut self, failure: &TurnFailure, transcript: &Transcript) {
        let Some(turn) = transcript.get_turn(failure.turn_id) else { return };
        self.extend_time_range(turn.timestamp);
        let totals = match &failure.usage {
            Some(usage) => UsageTotals::from_cost(&RequestCost::new(turn, usage)),
            None => UsageTotals { failed_requests: 1, ..UsageTotals::default() },
        };
        self.add_totals(turn, totals);
    }

    fn add_totals(&mut self, turn: &Turn, totals: UsageTotals) {
        let labels = UsageLabels::from_turn(turn);
        if !labels.user.is_empty() {
            self.user.clone_from(&labels.user);
        }
        self.totals.add(&totals);
        match self.labeled_totals.iter_mut().find(|(other_labels, _)| *other_labels == labels) {
            Some((_, sum)) => sum.add(&totals),
            None => self.labeled_totals.push((labels, totals)),
        }
    }

    fn get_labels(&self) -> UsageLabels {
        UsageLabels::new(&self.route, &self.model, &self.user)
    }

    /// Prefers the title of the first request that declares tools, because an agent may send a side request without
    /// tools, such as one that generates a title, before the conversation starts.
    fn update_title(&mut self, title: String, has_tools: bool) {
        if !title.is_empty() && (self.title.is_empty() || (has_tools && !self.has_tools)) {
            (self.title, self.has_tools) = (title, has_tools);
        }
    }

    /// Extends `created..=updated` to include `timestamp`. `Timestamp::default()` means that a time is unset.
    fn extend_time_range(&mut self, timestamp: Timestamp) {
        let unset = Timestamp::default();
        if timestamp != unset && (self.created == unset || timestamp < self.created) {
            self.created = timestamp;
        }
        self.updated = self.updated.max(timestamp);
    }

    fn update_longest_history(&mut self, turn: &Turn, message_count: usize) {
        let is_side_request = turn.lineage.relation == Relation::Aside;
        if !is_side_request && message_count >= self.message_count.max(1) {
            self.message_count = message_count;
            self.route.clone_from(&turn.target.route);
            self.profile.clone_from(&turn.target.profile);
            self.model.clone_from(&turn.target.model);
        }
    }
}
