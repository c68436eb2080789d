//! Derives a session's title from its first request.

use serde_json::Value;

use super::{Issuer, Role, Turn, WireMessage};
use crate::json::Json;
use crate::text::split_leading_block;

const MAX_TITLE_CHARS: usize = 80;
/// The number of leading messages that are searched for a title.
const MAX_SEARCHED_MESSAGES: usize = 32;
/// A longer text is not parsed as JSON.
const MAX_JSON_BYTES: usize = 32 << 10;
/// The names of the tags in which clients wrap the user's own text, without any `user_` or `user-` prefix.
const TASK_TAG_NAMES: [&str; 7] = ["task", "query", "question", "request", "prompt", "message", "input"];

/// The kind of text that a title was taken from, in ascending order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TitleSource {
    /// A tagged block, which clients use to inject instructions and context.
    TaggedBlock,
    /// A string inside a JSON document, which is usually the input of a side request.
    JsonValue,
    PlainText,
    /// A block with a name in [`TASK_TAG_NAMES`].
    TaskBlock,
}

/// Returns the start of the user's task. Clients put instructions, examples and files before the task, so this prefers
/// the last user message before the first tool call.
pub fn extract_title(turn: &Turn) -> Option<String> {
    let messages = turn.request.messages.iter().map(|message| &message.wire_message);
    let mut opening: Vec<_> =
        messages.take_while(|message| message.metadata.call_id_hashes.is_empty()).take(MAX_SEARCHED_MESSAGES).collect();
    if turn.lineage.issuer == Issuer::Import || opening.len() == MAX_SEARCHED_MESSAGES {
        // The history is an earlier conversation and not a list of examples, so its task precedes the first reply.
        let mut later_messages = opening.iter().enumerate().skip_while(|(_, message)| message.role() != Role::User);
        let first_reply = later_messages.find(|(_, message)| message.role() == Role::Assistant);
        opening.truncate(first_reply.map_or(opening.len(), |(index, _)| index));
    }
    let mut best: Option<(TitleSource, String)> = None;
    for message in opening.into_iter().rev().filter(|message| message.role() == Role::User) {
        for text in find_texts(message) {
            let candidate = text.to_text().and_then(|text| find_title(&text));
            if candidate.as_ref().map(|(source, _)| source) > best.as_ref().map(|(source, _)| source) {
                best = candidate;
            }
        }
        if best.as_ref().is_some_and(|(source, _)| *source >= TitleSource::PlainText) {
            break;
        }
    }
    best.map(|(_, title)| title)
}

/// Returns the texts of a user message. Every dialect stores them in `content`, as a string or as parts with `text`.
fn find_texts(message: &WireMessage) -> Vec<Json> {
    let json = message.to_json();
    let Some(content) = json.get_path(if json.is_array() { "0.content" } else { "content" }) else { return Vec::new() };
    if content.is_string() {
        return vec![content];
    }
    content.to_elements().iter().filter_map(|part| part.get_path("text")).collect()
}

fn find_title(text: &str) -> Option<(TitleSource, String)> {
    let mut remainder = text.trim();
    // A heading directly above a block belongs to that block.
    if let Some((heading, body)) = remainder.split_once('\n')
        && heading.starts_with('#')
        && split_leading_block(body.trim_start()).is_some()
    {
        remainder = body.trim_start();
    }
    let mut last_block = None;
    while let Some((content, after_block)) = split_leading_block(remainder) {
        if is_task_tag(remainder) && !content.trim().is_empty() {
            return Some((TitleSource::TaskBlock, format_title(content)));
        }
        (last_block, remainder) = (Some(content), after_block.trim_start());
    }
    if remainder.is_empty() {
        return last_block.map(|content| (TitleSource::TaggedBlock, format_title(content)));
    }
    let may_be_json = remainder.len() <= MAX_JSON_BYTES && remainder.starts_with(['{', '[', '"']);
    Some(match may_be_json.then(|| serde_json::from_str(remainder).ok()).flatten() {
        Some(Value::String(quoted)) => (TitleSource::PlainText, format_title(&quoted)),
        Some(json) => (TitleSource::JsonValue, format_title(find_longest_string(&json).unwrap_or(remainder))),
        None => (TitleSource::PlainText, format_title(remainder)),
    })
}

/// `block` starts with an opening tag.
fn is_task_tag(block: &str) -> bool {
    let name = block[1..].split(['>', ' ']).next().unwrap_or_default().to_ascii_lowercase();
    TASK_TAG_NAMES.contains(&name.trim_start_matches("user").trim_start_matches(['_', '-']))
}

fn find_longest_string(json: &Value) -> Option<&str> {
    match json {
        Value::String(text) => Some(text),
        Value::Array(elements) => elements.iter().filter_map(find_longest_string).max_by_key(|text| text.len()),
        Value::Object(members) => members.values().filter_map(find_longest_string).max_by_key(|text| text.len()),
        _ => None,
    }
}

/// Joins the words of `text` with single spaces, and truncates the result to [`MAX_TITLE_CHARS`]. A later paragraph
/// that starts with a heading or a tag ends the title, because clients append instructions in that form.
fn format_title(text: &str) -> String {
    let mut paragraphs = text.trim_start().split("\n\n");
    let paragraphs = paragraphs.next().into_iter().chain(paragraphs.take_while(|text| !text.starts_with(['#', '<'])));
    let words = paragraphs.flat_map(|paragraph| paragraph.split(|c: char| c.is_whitespace() || c.is_control()));
    // The iterator is lazy, so the words of a long text are read only as far as the title needs.
    let mut characters =
        words.filter(|word| !word.is_empty()).flat_map(|word| std::iter::once(' ').chain(word.chars())).skip(1);
    let title: String = characters.by_ref().take(MAX_TITLE_CHARS).collect();
    if characters.next().is_some() { format!("{}…", title.trim_end()) } else { title }
}
