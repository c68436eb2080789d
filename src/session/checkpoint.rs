//! Locates each checkpoint's message in the projection. A checkpoint stores only a message id, so its position is
//! computed on demand.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Serialize;

use super::project;
use crate::transcript::{Branch, EventId, MessageId, Plan, SessionAction, Transcript};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CheckpointView {
    pub id: EventId,
    pub message: MessageId,
    pub label: Option<String>,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    #[serde(rename = "standing")]
    pub status: CheckpointStatus,
    /// The index of `message` in the projected prompt, counting the leading system messages.
    pub position: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CheckpointStatus {
    /// The checkpoint's message is in the projected prompt.
    Projected,
    /// A summary has replaced the checkpoint's message.
    Summarised,
    OtherBranch,
}

/// Lists all checkpoints of the session in creation order, with their status relative to `branch`.
pub fn list_checkpoints(transcript: &Transcript, branch: &Branch) -> Vec<CheckpointView> {
    list_checkpoints_for_plan(transcript, branch, &project::plan(transcript, branch))
}

pub(super) fn list_checkpoints_for_plan(transcript: &Transcript, branch: &Branch, plan: &Plan) -> Vec<CheckpointView> {
    let mut positions: HashMap<_, _> = branch.messages.iter().map(|message| (message.id, None)).collect();
    for (index, planned) in plan.messages.iter().enumerate() {
        positions.insert(planned.message.id, Some(plan.preamble.system.len() + index));
    }
    let mut checkpoints = Vec::new();
    for command in transcript.commands() {
        let SessionAction::Checkpoint { message, ref label } = command.action else { continue };
        let (status, position) = match positions.get(&message) {
            Some(Some(position)) => (CheckpointStatus::Projected, Some(*position)),
            Some(None) => (CheckpointStatus::Summarised, None),
            None => (CheckpointStatus::OtherBranch, None),
        };
        let (id, timestamp) = (command.id, command.timestamp);
        checkpoints.push(CheckpointView { id, message, label: label.clone(), timestamp, status, position });
    }
    checkpoints
}
