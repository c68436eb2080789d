//! Resolves a user's reference to a message, and checks that a branch can end at that message.

use std::collections::BTreeMap;

use super::view::{self, MessageView};
use super::{SessionError, get_current_branch};
use crate::transcript::{Branch, EventId, MessageId, Role, SessionAction, Transcript};

/// The maximum number of ids that the error for an ambiguous prefix lists.
const MAX_LISTED_IDS: usize = 5;

/// A message, with the checkpoint that the reference named or, failing that, the latest checkpoint at the message.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct ResolvedMessage {
    pub message: MessageId,
    pub checkpoint: Option<EventId>,
    pub label: Option<String>,
}

/// Resolves `reference` as a checkpoint label, as `last`, or as a prefix of a message id or checkpoint id, in that
/// order. If several checkpoints have the label, the latest is used.
pub fn resolve_message(transcript: &Transcript, reference: &str) -> Result<ResolvedMessage, SessionError> {
    let reference = reference.trim();
    let mut checkpoints = Vec::new();
    for command in transcript.commands() {
        if let SessionAction::Checkpoint { message, label } = &command.action {
            checkpoints.push(ResolvedMessage { message: *message, checkpoint: Some(command.id), label: label.clone() });
        }
    }
    if let Some(checkpoint) = checkpoints.iter().rfind(|checkpoint| checkpoint.label.as_deref() == Some(reference)) {
        return Ok(checkpoint.clone());
    }
    let attach_latest_checkpoint = |message| {
        let latest = checkpoints.iter().rfind(|checkpoint| checkpoint.message == message).cloned();
        latest.unwrap_or(ResolvedMessage { message, checkpoint: None, label: None })
    };
    if reference.eq_ignore_ascii_case("last") {
        return get_last_message_id(transcript).map(attach_latest_checkpoint);
    }

    let prefix = reference.replace('-', "").to_ascii_lowercase();
    let turn = get_current_branch(transcript)?.turn;
    // Maps each id to its checkpoint, or to `None` for a message id.
    let mut candidates = BTreeMap::new();
    candidates.extend(view::list_recorded_messages(transcript).iter().map(|(message, _)| (message.id.0, None)));
    candidates.extend(view::list_system_messages(transcript, &turn).iter().map(|(id, _)| (id.0, None)));
    candidates.extend(checkpoints.iter().filter_map(|resolved| Some((resolved.checkpoint?.0, Some(resolved)))));
    candidates.retain(|id, _| !prefix.is_empty() && id.simple().to_string().starts_with(&prefix));
    match candidates.first_key_value() {
        None => Err(SessionError::NotFound(format!(
            "no message, checkpoint or label of this session matches {reference:?}"
        ))),
        Some((&id, checkpoint)) if candidates.len() == 1 => {
            Ok(checkpoint.cloned().unwrap_or_else(|| attach_latest_checkpoint(MessageId(id))))
        }
        Some(_) => {
            let ids: Vec<_> = candidates.keys().take(MAX_LISTED_IDS).map(ToString::to_string).collect();
            let suffix = if candidates.len() > MAX_LISTED_IDS { " and more" } else { "" };
            Err(SessionError::Ambiguous(format!("{reference} matches several ids: {}{suffix}", ids.join(", "))))
        }
    }
}

/// Returns the id of the last message of the current branch.
pub fn get_last_message_id(transcript: &Transcript) -> Result<MessageId, SessionError> {
    let last_id = get_current_branch(transcript)?.messages.last().map(|message| message.id);
    last_id.ok_or_else(|| SessionError::NotFound("the current branch has no message".into()))
}

pub fn get_branch_ending_at(transcript: &Transcript, id: MessageId) -> Result<Branch, SessionError> {
    transcript.find_branch_ending_at(id).ok_or_else(|| {
        SessionError::Refused(format!("message {id} is leading system text or a summary, so no branch can end at it"))
    })
}

/// Checks that an agent can continue from the message `id`. A branch may end with tool calls, whose results the agent
/// then supplies, but not with only some of their results.
pub fn validate_branch_end(transcript: &Transcript, id: MessageId) -> Result<(), SessionError> {
    let branch = get_branch_ending_at(transcript, id)?;
    let messages_from_end = branch.turn.request.messages.iter_from(branch.messages.len().saturating_sub(1));
    let results: Vec<_> = messages_from_end.take_while(|message| message.wire_message.role() == Role::Tool).collect();
    let [_, next_result, ..] = results[..] else { return Ok(()) };
    let excluded_results = MessageView::new(next_result.id, &next_result.wire_message, branch.turn.timestamp).results;
    let call =
        excluded_results.first().map_or("another call".into(), |result| format!("the call {:?}", result.call_id));
    let last_result_id = results.last().map_or(next_result.id, |message| message.id);
    Err(SessionError::Refused(format!(
        "ending the branch at message {id} would separate {call} from its result; the last result of that step is \
         message {last_result_id}"
    )))
}
