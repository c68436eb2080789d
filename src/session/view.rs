//! Decoded messages, independent of dialect, for display to a user.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use crate::dialect::{ContentPart, ToolCall, read};
use crate::json::Json;
use crate::transcript::{
    Branch, Digest, Event, FinishStatus, Issuer, Message, MessageId, Role, Transcript, Turn, Usage, WireMessage,
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MessageView {
    pub id: MessageId,
    pub role: Role,
    /// The text parts. Each other part is represented by its type in brackets, such as `[image]`.
    pub text: String,
    /// The reasoning text, without encrypted blocks.
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCallView>,
    pub results: Vec<ToolResultView>,
    /// The time at which the message was first seen.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// `usage` and `finish_status` are set only for a reply that refrain relayed.
    pub usage: Option<Usage>,
    #[serde(rename = "ending")]
    pub finish_status: Option<FinishStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ToolCallView {
    pub id: String,
    pub name: String,
    /// The arguments as the model generated them, which may not be valid JSON.
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ToolResultView {
    pub call_id: String,
    pub text: String,
    pub is_error: bool,
}

/// Builds the [`MessageView`] of any message in one transcript.
pub struct MessageViewBuilder<'t> {
    transcript: &'t Transcript,
    first_seen: HashMap<MessageId, Timestamp>,
}

impl<'t> MessageViewBuilder<'t> {
    pub fn new(transcript: &'t Transcript) -> Self {
        // The order is reversed so that the first revision of a message overwrites the later ones in the map.
        let newest_first = list_recorded_messages(transcript).into_iter().rev();
        Self { transcript, first_seen: newest_first.map(|(message, timestamp)| (message.id, timestamp)).collect() }
    }

    /// Builds the views of the leading system messages of `branch`, and then of its history.
    pub fn build_branch_views(&self, branch: &Branch) -> Vec<MessageView> {
        let history = branch.messages.iter().map(|message| self.build_view(message));
        self.build_system_views(&branch.turn).into_iter().chain(history).collect()
    }

    /// Builds the views of the leading system messages of `turn`.
    pub fn build_system_views(&self, turn: &Turn) -> Vec<MessageView> {
        let timestamp =
            self.transcript.get_turn(turn.lineage.root_turn_id).map_or(turn.timestamp, |root_turn| root_turn.timestamp);
        let messages = list_system_messages(self.transcript, turn);
        messages.into_iter().map(|(id, wire_message)| MessageView::new(id, wire_message, timestamp)).collect()
    }

    /// Builds the view of `message`. A reply includes its reasoning even if the client omitted that.
    pub fn build_view(&self, message: &Message) -> MessageView {
        self.build_view_of(message, get_message_with_reasoning(self.transcript, message))
    }

    /// Builds the view of `message` without the reasoning that the client omitted.
    pub fn build_exact_view(&self, message: &Message) -> MessageView {
        self.build_view_of(message, &message.wire_message)
    }

    fn build_view_of(&self, message: &Message, wire_message: &WireMessage) -> MessageView {
        let reply = self.transcript.find_reply_by_message(message.id);
        let timestamp = self.first_seen.get(&message.id).copied().unwrap_or_default();
        MessageView {
            usage: reply.map(|reply| reply.usage),
            finish_status: reply.map(|reply| reply.finish_status),
            ..MessageView::new(message.id, wire_message, timestamp)
        }
    }
}

impl MessageView {
    pub(super) fn new(id: MessageId, wire_message: &WireMessage, timestamp: Timestamp) -> Self {
        let parts = read::read_neutral_content(wire_message).parts;
        let (mut calls, mut results) = (Vec::new(), Vec::new());
        for part in &parts {
            match part {
                ContentPart::Call(ToolCall { id, name, arguments }) => {
                    calls.push(ToolCallView {
                        id: decode_string(id),
                        name: decode_string(name),
                        arguments: decode_string(arguments),
                    });
                }
                ContentPart::Result(result) => results.push(ToolResultView {
                    call_id: decode_string(&result.call_id),
                    text: join_text(&result.parts),
                    is_error: result.is_error,
                }),
                _ => {}
            }
        }
        let (role, text) = (wire_message.role(), join_text(&parts));
        let reasoning = join_reasoning(&parts).as_ref().map(decode_string);
        Self { id, role, text, reasoning, calls, results, timestamp, usage: None, finish_status: None }
    }
}

fn decode_string(string: &Json) -> String {
    string.to_text().unwrap_or_default().into_owned()
}

pub(super) fn join_text(parts: &[ContentPart]) -> String {
    let texts = parts.iter().filter_map(|part| match part {
        ContentPart::Text(text) | ContentPart::Refusal(text) => Some(decode_string(text)),
        ContentPart::Attachment(attachment) => Some(format!("[{}]", attachment.media)),
        ContentPart::Foreign { kind, .. } => Some(format!("[{kind}]")),
        ContentPart::Reasoning(_) | ContentPart::Call(_) | ContentPart::Result(_) => None,
    });
    texts.collect::<Vec<_>>().join("\n")
}

/// Joins the reasoning texts of `parts` into one JSON string. Returns `None` if there is no such text.
pub(super) fn join_reasoning(parts: &[ContentPart]) -> Option<Json> {
    let reasoning_texts = parts.iter().filter_map(|part| match part {
        ContentPart::Reasoning(block) => block.text.as_ref(),
        _ => None,
    });
    Some(Json::join_strings(reasoning_texts, "\n\n")).filter(|joined| !joined.is_null_or_empty())
}

/// Returns the recorded reply if `message` is the client's copy of it without the reasoning, and otherwise `message`.
pub(super) fn get_message_with_reasoning<'a>(transcript: &'a Transcript, message: &'a Message) -> &'a WireMessage {
    let Some(reply) = transcript.find_reply_by_message(message.id) else { return &message.wire_message };
    let (client_metadata, reply_metadata) = (&message.wire_message.metadata, &reply.message.wire_message.metadata);
    let lacks_reasoning = client_metadata.reasoning.is_none() && reply_metadata.reasoning.is_some();
    if lacks_reasoning && reply_metadata.response_fingerprint == client_metadata.response_fingerprint {
        &reply.message.wire_message
    } else {
        &message.wire_message
    }
}

/// Lists every message and revision on every branch in recording order, each with its timestamp. The prompt and reply
/// of a summary request are excluded, but the summary message of a compaction is included.
pub(super) fn list_recorded_messages(transcript: &Transcript) -> Vec<(&Arc<Message>, Timestamp)> {
    let is_summary = |turn: &Turn| turn.lineage.issuer == Issuer::Summary;
    let (mut timed_messages, mut pending_messages) = (Vec::new(), Vec::<&Arc<Message>>::new());
    for event in transcript.events() {
        // A message has no timestamp. It takes that of the turn, reply or compaction that is appended after it.
        let (timestamp, internal_message) = match event {
            Event::Message(message) => {
                pending_messages.push(message);
                continue;
            }
            Event::Preamble(_) | Event::Failure(_) | Event::Command(_) => continue,
            Event::Turn(turn) => (turn.timestamp, turn.request.messages.last().filter(|_| is_summary(turn))),
            Event::Reply(reply) => {
                let is_summary_reply = transcript.get_turn(reply.turn_id).is_some_and(|turn| is_summary(turn));
                (reply.timestamp, is_summary_reply.then_some(&reply.message))
            }
            Event::Compaction(compaction) => (compaction.timestamp, None),
        };
        let client_messages = pending_messages
            .drain(..)
            .filter(|message| internal_message.is_none_or(|internal_message| internal_message.id != message.id));
        timed_messages.extend(client_messages.map(|message| (message, timestamp)));
    }
    timed_messages
}

/// Lists the leading system messages of `turn` with their ids. A preamble stores no ids, so each is derived from the
/// root turn and the index, and does not change when the text does. An imported session keeps the ids of its file.
pub(super) fn list_system_messages<'a>(transcript: &Transcript, turn: &'a Turn) -> Vec<(MessageId, &'a WireMessage)> {
    let mut imported_messages = list_imported_system_messages(transcript, turn);
    let derive_id = |index: u64| {
        let digest = Digest::from_parts(&[turn.lineage.root_turn_id.0.as_bytes(), &index.to_le_bytes()]);
        MessageId(uuid::Builder::from_random_bytes(digest.0).into_uuid())
    };
    let mut messages = Vec::new();
    for (index, wire_message) in (0..).zip(&turn.request.preamble.system) {
        let id = imported_messages.next().map_or_else(|| derive_id(index), |message| message.id);
        messages.push((id, &**wire_message));
    }
    messages
}

/// Lists the system messages that an import records as its first events, in order to keep their ids.
pub(super) fn list_imported_system_messages<'t>(
    transcript: &'t Transcript,
    turn: &Turn,
) -> impl Iterator<Item = &'t Arc<Message>> + use<'t> {
    let is_imported = transcript
        .get_turn(turn.lineage.root_turn_id)
        .is_some_and(|root_turn| root_turn.lineage.issuer == Issuer::Import);
    transcript.events().iter().map_while(move |event| match event {
        Event::Message(message) if is_imported => Some(message),
        _ => None,
    })
}
