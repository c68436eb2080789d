//! Extracts the plain text of a message.

use crate::dialect::{ContentPart, read};
use crate::transcript::WireMessage;

/// Joins the text parts among `parts` with newlines. Other parts are skipped.
pub fn join_text_parts(parts: &[ContentPart]) -> String {
    let texts = parts.iter().filter_map(|part| match part {
        ContentPart::Text(text) => text.to_text(),
        _ => None,
    });
    texts.collect::<Vec<_>>().join("\n")
}

/// Returns the text parts of `message`, joined with newlines.
pub fn extract_text(message: &WireMessage) -> String {
    join_text_parts(&read::read_neutral_content(message).parts)
}

/// Returns the text of `message`, or `None` if it has any part that is not text.
pub fn extract_text_if_plain(message: &WireMessage) -> Option<String> {
    let parts = read::read_neutral_content(message).parts;
    parts.iter().all(|part| matches!(part, ContentPart::Text(_))).then(|| join_text_parts(&parts))
}
