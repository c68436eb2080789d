//! Selects the messages that a request sent, or those around one revision of a message.

use std::sync::Arc;

use super::SessionError;
use crate::transcript::{Branch, Event, EventId, Issuer, Message, Transcript, Turn};

/// A list of messages, and the reason that they form a list.
pub struct MessageSelection {
    pub branch: Branch,
    pub origin: SelectionOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectionOrigin {
    CurrentBranch,
    OtherBranch,
    /// The messages of the request with this number as the client sent them, followed by its replies.
    Request(usize),
    /// The summary of a compaction, and the tool results that it truncated.
    Compaction,
}

/// Iterates over the turns that were sent upstream, each with its request number, which starts at 1.
pub fn iter_numbered_requests(transcript: &Transcript) -> impl Iterator<Item = (usize, &Arc<Turn>)> {
    (1..).zip(transcript.turns().iter().filter(|turn| turn.lineage.issuer != Issuer::Import))
}

pub fn select_request(transcript: &Transcript, number: usize) -> Result<MessageSelection, SessionError> {
    let (_, turn) = iter_numbered_requests(transcript)
        .find(|(other_number, _)| *other_number == number)
        .ok_or_else(|| SessionError::NotFound(format!("this session has no request {number}")))?;
    Ok(select_turn(transcript, turn))
}

/// Selects a list that contains the event `revision_id`, which is a message or a turn. For a message, that is the
/// current branch if the message is unchanged there, and otherwise the first request or compaction that contains it.
pub fn select_revision(transcript: &Transcript, revision_id: EventId) -> Result<MessageSelection, SessionError> {
    let build_error = || SessionError::NotFound("this session has no such message".into());
    let revision = match transcript.get_event(revision_id).ok_or_else(build_error)? {
        Event::Message(message) => message,
        Event::Turn(turn) => return Ok(select_turn(transcript, turn)),
        _ => return Err(build_error()),
    };
    let branch = super::get_current_branch(transcript)?;
    let get_identity = |message: &Message| (message.id, message.wire_message.metadata.canonical_hash);
    if branch.messages.iter().any(|message| get_identity(message) == get_identity(revision)) {
        return Ok(MessageSelection { branch, origin: SelectionOrigin::CurrentBranch });
    }
    let is_revision = |message: &Arc<Message>| message.event_id == revision_id;
    for compaction in transcript.compactions() {
        let messages = [&compaction.summary].into_iter().chain(&compaction.truncated_results);
        if messages.clone().any(is_revision) {
            let branch = Branch { messages: messages.cloned().collect(), ..branch };
            return Ok(MessageSelection { branch, origin: SelectionOrigin::Compaction });
        }
    }
    let reply = transcript.find_reply_by_message(revision.id).filter(|reply| is_revision(&reply.message));
    let turn = match reply {
        Some(reply) => transcript.get_turn(reply.turn_id),
        None => transcript.turns_after(revision_id).iter().find(|turn| turn.request.messages.iter().any(is_revision)),
    };
    Ok(select_turn(transcript, turn.ok_or_else(build_error)?))
}

fn select_turn(transcript: &Transcript, turn: &Arc<Turn>) -> MessageSelection {
    let replies = transcript.replies_to(turn.id).iter().map(|reply| reply.message.clone());
    let messages = turn.request.messages.with_tail(turn.request.messages.len(), replies);
    let request = iter_numbered_requests(transcript).find(|(_, other)| other.id == turn.id);
    MessageSelection {
        branch: Branch { turn: turn.clone(), messages },
        origin: request.map_or(SelectionOrigin::OtherBranch, |(number, _)| SelectionOrigin::Request(number)),
    }
}
