//! Searches every branch of a session, and every revision of each message.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use regex::Regex;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::view::{self, MessageView, MessageViewBuilder, ToolCallView};
use super::wire::minify_json;
use crate::json::Json;
use crate::transcript::{MessageId, Role, Transcript};

#[derive(Clone, Debug)]
pub struct GrepQuery {
    /// Matched against each line separately.
    pub regex: Regex,
    /// Messages that were first seen before this time are skipped.
    pub since: Option<Timestamp>,
    /// The number of context lines before a matching line.
    pub lines_before: usize,
    pub lines_after: usize,
}

/// The matching lines of one field of one message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GrepMatch {
    pub message: MessageId,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    pub role: Role,
    pub field: MessageField,
    /// The tool call that matched, or whose result matched.
    pub call: Option<ToolCallView>,
    pub lines: Vec<GrepLine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum MessageField {
    Text,
    Reasoning,
    Call,
    Result,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GrepLine {
    /// The line number, starting at 1.
    pub number: usize,
    pub text: String,
    /// False for a context line.
    #[serde(rename = "matches")]
    pub is_match: bool,
}

/// Returns the matches in chronological order. The system prompt is searched only on the current branch.
pub fn grep_transcript(transcript: &Transcript, query: &GrepQuery) -> Vec<GrepMatch> {
    let system_messages = match transcript.find_current_branch() {
        Some(branch) => MessageViewBuilder::new(transcript).build_system_views(&branch.turn),
        None => Vec::new(),
    };
    let recorded_messages = view::list_recorded_messages(transcript)
        .into_iter()
        .map(|(message, timestamp)| MessageView::new(message.id, &message.wire_message, timestamp));
    let mut searcher = Searcher { query, searched_texts: HashSet::new(), matches: Vec::new() };
    // Call ids can repeat. A result belongs to the latest call with its id, and a revision of it to the same call.
    let mut latest_call_by_id = HashMap::new();
    let mut call_by_result = HashMap::new();
    for message in system_messages.into_iter().chain(recorded_messages) {
        searcher.search_text(&message, MessageField::Reasoning, None, message.reasoning.as_deref().unwrap_or_default());
        searcher.search_text(&message, MessageField::Text, None, &message.text);
        for result in &message.results {
            let call = call_by_result
                .entry((message.id, result.call_id.clone()))
                .or_insert_with(|| latest_call_by_id.get(&result.call_id).cloned());
            searcher.search_text(&message, MessageField::Result, call.as_ref(), &result.text);
        }
        for call in &message.calls {
            searcher.search_text(&message, MessageField::Call, Some(call), &format_call(call));
            latest_call_by_id.insert(call.id.clone(), call.clone());
        }
    }
    searcher.matches
}

struct Searcher<'q> {
    query: &'q GrepQuery,
    /// The hashes of the texts that were searched, so that a text that a revision left unchanged is reported once.
    searched_texts: HashSet<(MessageId, MessageField, u64)>,
    matches: Vec<GrepMatch>,
}

impl Searcher<'_> {
    fn search_text(&mut self, message: &MessageView, field: MessageField, call: Option<&ToolCallView>, text: &str) {
        let GrepQuery { regex, since, lines_before, lines_after } = self.query;
        let is_new = self.searched_texts.insert((message.id, field, xxh3_64(text.as_bytes())));
        if !is_new || since.is_some_and(|since| message.timestamp < since) {
            return;
        }
        let all_lines: Vec<_> = text.lines().map(|line| (line, regex.is_match(line))).collect();
        let (mut lines, mut next_index) = (Vec::new(), 0);
        for match_index in (0..all_lines.len()).filter(|&index| all_lines[index].1) {
            let start = match_index.saturating_sub(*lines_before).max(next_index);
            next_index = (match_index + 1).saturating_add(*lines_after).min(all_lines.len());
            for (offset, &(line, is_match)) in all_lines[start..next_index].iter().enumerate() {
                lines.push(GrepLine { number: start + offset + 1, text: line.into(), is_match });
            }
        }
        if !lines.is_empty() {
            let MessageView { id, timestamp, role, .. } = *message;
            self.matches.push(GrepMatch { message: id, timestamp, role, field, call: call.cloned(), lines });
        }
    }
}

/// Formats the tool name and then each argument on its own line. Strings are unescaped, so that a pattern does not have
/// to match JSON escapes.
pub(super) fn format_call(call: &ToolCallView) -> String {
    let Some(arguments) = Json::parse(call.arguments.clone()).ok().filter(Json::is_object) else {
        return format!("{}\n{}", call.name, call.arguments);
    };
    let format_value = |json: &Json| match json.to_text() {
        Some(text) => text.into_owned(),
        None => minify_json(json).to_source().into_owned(),
    };
    let mut text = call.name.clone();
    for (key, value) in arguments.to_object().iter() {
        text += &format!("\n{}: {}", format_value(key), format_value(value));
    }
    text
}
