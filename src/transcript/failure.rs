//! The record of an attempt that got no reply.

use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};

use super::{EventId, Transcript, Usage};

const MAX_MESSAGE_BYTES: usize = 500;

/// Why the turn `turn_id` has no reply. The serialized names are stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnFailure {
    pub id: EventId,
    pub turn_id: EventId,
    /// The upstream's status, or refrain's own if the upstream sent no response.
    pub status: u16,
    /// This is the upstream's text, so code that displays it must escape it.
    pub message: String,
    /// Set if the upstream accepted the request and reported usage, but sent no content. Such a request is billed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

impl TurnFailure {
    /// Truncates `message`, and redacts each word that has the form of a key, since an error may quote the request.
    /// The name of the request's `model` often has that form, and is kept.
    pub fn new(id: EventId, turn_id: EventId, status: u16, message: &str, model: &str) -> Self {
        static LONG_WORD: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("[A-Za-z0-9_+=~-]{20,}").expect("the pattern is valid"));
        let may_be_key =
            |word: &str| word.contains(|c: char| c.is_ascii_digit() || c.is_uppercase()) && !model.contains(word);
        let redact_word =
            |word: &Captures<'_>| if may_be_key(&word[0]) { "[redacted]".to_owned() } else { word[0].to_owned() };
        let mut message = LONG_WORD.replace_all(message, redact_word).into_owned();
        if message.len() > MAX_MESSAGE_BYTES {
            message = format!("{}…", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]);
        }
        Self { id, turn_id, status, message, usage: None }
    }
}

impl Transcript {
    pub fn get_failure(&self, turn_id: EventId) -> Option<&Arc<TurnFailure>> {
        self.failures_by_turn.get(&turn_id)
    }

    /// Whether any billed turn has the turn `turn_id` as its parent.
    pub fn is_continued(&self, turn_id: EventId) -> bool {
        self.children(turn_id).iter().any(|child| self.get_billed_usage(child.id).is_some())
    }

    /// Returns the usage of the turn `turn_id`, or `None` if the turn was not billed.
    pub fn get_billed_usage(&self, turn_id: EventId) -> Option<Usage> {
        self.replies_to(turn_id).first().map(|reply| reply.usage).or_else(|| self.get_failure(turn_id)?.usage)
    }
}
