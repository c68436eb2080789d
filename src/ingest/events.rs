//! Builds the events for new messages and for the upstream's replies.

use std::sync::Arc;

use jiff::Timestamp;

use super::quotes::hash_quotable_lines;
use crate::dialect::reply::DecodedResponse;
use crate::transcript::{Event, EventId, IdGenerator, Message, MessageId, Reply, TurnFailure, Usage, WireMessage};

/// Builds a message event and a reply event for each choice of `response`, or a failure if it has none.
///
/// The first choice gets `first_message_id`, which the client has already received in a header, as well
/// as the usage and the id of the whole response.
pub fn build_reply_events(
    turn_id: EventId,
    response: DecodedResponse,
    first_message_id: MessageId,
    timestamp: Timestamp,
    generate_id: IdGenerator,
) -> Vec<Event> {
    if response.choices.is_empty() {
        let detail = response.error_message.map(|message| format!(": {message}")).unwrap_or_default();
        let message = format!("the response had no content{detail}");
        let failure = TurnFailure::new(EventId(generate_id()), turn_id, 200, &message, "");
        let usage = response.usage.prompt_tokens.map(|_| response.usage);
        return vec![Event::Failure(Arc::new(TurnFailure { usage, ..failure }))];
    }
    let mut first_choice = Some((first_message_id, response.usage, response.response_id));
    let mut events = Vec::new();
    for (wire_message, finish_status) in response.choices {
        let (id, usage, response_id) =
            first_choice.take().unwrap_or_else(|| (MessageId(generate_id()), Usage::default(), None));
        let quote_hashes = hash_quotable_lines(&wire_message);
        let message = Arc::new(Message { event_id: EventId(id.0), id, wire_message: Arc::new(wire_message) });
        let reply = Reply {
            id: EventId(generate_id()),
            turn_id,
            timestamp,
            message: message.clone(),
            finish_status,
            usage,
            response_id,
            quote_hashes,
        };
        events.extend([Event::Message(message), Event::Reply(Arc::new(reply))]);
    }
    events
}

/// Builds a revision of the message `existing_id`, or a new message if that is `None`.
pub fn build_message(
    wire_message: Arc<WireMessage>,
    existing_id: Option<MessageId>,
    generate_id: IdGenerator,
) -> Arc<Message> {
    let event_id = EventId(generate_id());
    Arc::new(Message { event_id, id: existing_id.unwrap_or(MessageId(event_id.0)), wire_message })
}
