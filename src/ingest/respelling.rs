//! Distinguishes a reserialized message that changes the prompt from one that does not.

use crate::dialect::{ContentPart, read};
use crate::json::Json;
use crate::transcript::{Cause, Change, ClientRequest, PromptPosition};

/// The maximum number of reserialized messages of a request that are parsed.
const MAX_INSPECTED_MESSAGES: usize = 16;

/// Whether all of `changes`, which lead from the request `old` to `new`, leave the model's prompt as it was.
pub fn are_harmless<'a>(
    changes: impl IntoIterator<Item = &'a Change>,
    old: &ClientRequest,
    new: &ClientRequest,
) -> bool {
    changes.into_iter().take(MAX_INSPECTED_MESSAGES).all(|change| {
        let (old_arguments, new_arguments) =
            (|| list_arguments(change.previous_position, old), || list_arguments(Some(change.position), new));
        // A chat template renders the arguments of a tool call as the client wrote them.
        change.cause == Cause::Respelled
            && old_arguments().iter().map(Json::to_text_bytes).eq(new_arguments().iter().map(Json::to_text_bytes))
    })
}

/// Lists the arguments of the tool calls in the message at `position`.
fn list_arguments(position: Option<PromptPosition>, request: &ClientRequest) -> Vec<Json> {
    let Some(PromptPosition::Message(index)) = position else { return Vec::new() };
    let message =
        request.messages.get(index).filter(|message| !message.wire_message.metadata.call_id_hashes.is_empty());
    let parts = message.map(|message| read::read_neutral_content(&message.wire_message).parts).unwrap_or_default();
    parts
        .into_iter()
        .filter_map(|part| if let ContentPart::Call(call) = part { Some(call.arguments) } else { None })
        .collect()
}
