//! Detects requests that name state which one endpoint stores, and which no other endpoint could resolve.

use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;

use crate::transcript::{ClientRequest, Message, Role};

/// Quotes inside a JSON string are escaped, so these patterns match structure and never text.
static UPLOAD_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?-u)"file_id"\s*:\s*""#).expect("the pattern is valid"));
static ITEM_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?-u)"type"\s*:\s*"item_reference""#).expect("the pattern is valid"));

/// What created the state that a request names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateOrigin {
    /// A request outside any conversation, such as a file upload. These go to a route's first endpoint.
    Resource,
    /// An earlier reply.
    Reply,
}

/// Looks for ids of upstream state in the fields of `request`, and in its messages from `first_index` on.
/// Tools are searched only if `first_index` is 0.
pub fn find_state_reference(request: &ClientRequest, first_index: usize) -> Option<StateOrigin> {
    let has_field = |name| request.get_field(name).is_some_and(|value| !value.is_null_or_empty());
    let messages = || request.messages.iter_from(first_index);
    let is_match = |pattern: &Regex, message: &Arc<Message>| pattern.is_match(message.wire_message.to_json().bytes());
    // The arguments of an assistant's tool call can have any key.
    let has_upload = messages()
        .any(|message| message.wire_message.role() != Role::Assistant && is_match(&UPLOAD_PATTERN, message))
        || first_index == 0 && request.preamble.tools.iter().any(|tool| names_vector_store(tool.json.bytes()));
    if has_upload || has_field("conversation") {
        return Some(StateOrigin::Resource);
    }
    let has_item = messages().any(|message| is_match(&ITEM_PATTERN, message));
    (has_item || has_field("container") || request.references_upstream_state()).then_some(StateOrigin::Reply)
}

fn names_vector_store(tool: &[u8]) -> bool {
    memchr::memmem::find(tool, br#""vector_store_ids""#).is_some()
}
