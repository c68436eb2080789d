//! The overview of a session: one branch in full, and a list of the other branches, compactions and checkpoints.

use std::collections::HashSet;

use jiff::Timestamp;
use serde::Serialize;

use super::view::{self, MessageView, MessageViewBuilder};
use super::{CheckpointView, checkpoint, project};
use crate::dialect::read;
use crate::planner::compaction;
use crate::transcript::{
    Branch, Compaction, Dialect, EventId, Issuer, MessageId, SessionAction, SessionId, Transcript, TurnKind,
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SessionOverview {
    /// The client's dialect.
    pub dialect: Dialect,
    pub route: String,
    pub profile: String,
    pub model: String,
    pub forked_from: Option<SessionId>,
    pub tools: Vec<String>,
    pub messages: Vec<MessageView>,
    pub branches: Vec<BranchView>,
    pub compactions: Vec<CompactionView>,
    /// Whether a `compact` command is pending for the next request.
    pub compaction_scheduled: bool,
    pub checkpoints: Vec<CheckpointView>,
}

/// A branch other than the one that the overview shows in full.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BranchView {
    /// The relation of the branch's latest request to its parent.
    pub relation: TurnKind,
    /// The last message that the branch shares with the shown branch.
    #[serde(rename = "parts_after")]
    pub last_shared_message: Option<MessageId>,
    /// The number of messages after `last_shared_message`.
    #[serde(rename = "length")]
    pub message_count: usize,
    #[serde(rename = "last")]
    pub last_message: MessageView,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CompactionView {
    pub id: EventId,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// `first..=last` is the range of messages that was summarised.
    pub first: MessageId,
    pub last: MessageId,
    /// The number of messages at the end of that range that are still sent after the summary.
    pub keep_recent: usize,
    /// Whether the branch's next request would start with this summary.
    #[serde(rename = "in_force")]
    pub is_active: bool,
    pub summary: String,
}

pub fn build_overview(transcript: &Transcript, branch: &Branch) -> SessionOverview {
    let (turn, view_builder) = (&branch.turn, MessageViewBuilder::new(transcript));
    let plan = project::plan(transcript, branch);
    let active_id = plan.compaction.as_ref().map(|compaction| compaction.id);
    let build_compaction_view =
        |compaction: &Compaction| CompactionView::new(compaction, branch, active_id == Some(compaction.id));
    SessionOverview {
        dialect: turn.request.dialect,
        route: turn.target.route.clone(),
        profile: turn.target.profile.clone(),
        model: turn.target.model.clone(),
        forked_from: transcript.commands().iter().find_map(|command| match command.action {
            SessionAction::Fork { source } => Some(source),
            _ => None,
        }),
        tools: turn.request.preamble.tools.iter().map(|tool| tool.name.clone()).collect(),
        messages: view_builder.build_branch_views(branch),
        branches: list_other_branches(transcript, branch, &view_builder),
        compactions: transcript.compactions().iter().map(|compaction| build_compaction_view(compaction)).collect(),
        compaction_scheduled: compaction::find_pending_command(transcript).is_some(),
        checkpoints: checkpoint::list_checkpoints_for_plan(transcript, branch, &plan),
    }
}

impl CompactionView {
    pub(super) fn new(compaction: &Compaction, branch: &Branch, is_active: bool) -> Self {
        Self {
            id: compaction.id,
            timestamp: compaction.timestamp,
            first: compaction.first_message_id,
            last: compaction.last_message_id,
            keep_recent: compaction.keep_recent.unwrap_or(branch.turn.options.keep_recent),
            is_active,
            summary: view::join_text(&read::read_neutral_content(&compaction.summary.wire_message).parts),
        }
    }
}

/// Returns a view for each leaf message of the session's tree that is not on `shown_branch`.
fn list_other_branches(
    transcript: &Transcript,
    shown_branch: &Branch,
    view_builder: &MessageViewBuilder,
) -> Vec<BranchView> {
    let shown_ids: HashSet<_> = shown_branch.messages.iter().map(|message| message.id).collect();
    let client_turns = || transcript.turns().iter().filter(|turn| turn.lineage.issuer != Issuer::Summary);

    // The messages that cannot end another branch: those on the shown branch, and those with a successor.
    let mut excluded_ids = shown_ids.clone();
    for turn in client_turns() {
        let messages = &turn.request.messages;
        let parent = turn.parent_id.and_then(|id| transcript.get_turn(id));
        let parent_length = parent.map_or(0, |parent| parent.request.messages.len());
        // A request continues from its parent's last message, or from the reply that follows it.
        for index in [parent_length.saturating_sub(1), parent_length] {
            if index + 1 < messages.len() {
                excluded_ids.insert(messages[index].id);
            }
        }
        if !transcript.replies_to(turn.id).is_empty() {
            excluded_ids.extend(messages.last().map(|message| message.id));
        }
    }

    let mut branches = Vec::new();
    for turn in client_turns() {
        let messages = &turn.request.messages;
        let reply_ends = transcript.replies_to(turn.id).iter().map(|reply| (&reply.message, messages.len() + 1));
        let request_end = messages.last().map(|message| (message, messages.len()));
        for (last_message, branch_length) in reply_ends.chain(request_end) {
            if !excluded_ids.insert(last_message.id) {
                continue;
            }
            let shared_count = find_partition_point(messages.len(), |index| !shown_ids.contains(&messages[index].id));
            branches.push(BranchView {
                relation: turn.lineage.to_kind(),
                last_shared_message: shared_count.checked_sub(1).map(|index| messages[index].id),
                message_count: branch_length - shared_count,
                last_message: view_builder.build_view(last_message),
            });
        }
    }
    branches
}

/// Returns the first index below `len` for which `predicate` is true, or `len`. It uses binary search, because a
/// session can have a side request for each of thousands of turns.
fn find_partition_point(len: usize, predicate: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if predicate(middle) { (low, middle) } else { (middle + 1, high) };
    }
    low
}
