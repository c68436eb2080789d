//! Recognizes a new conversation that quotes an earlier reply in a user message.
//!
//! A sub-agent's prompt quotes an argument of a tool call, and a client's own compaction quotes a
//! summary. Each reply is indexed by the hashes of a few of its lines, so that such a request can find it.

use std::collections::HashSet;
use std::sync::Arc;

use super::message_text::{extract_text, join_text_parts};
use crate::dialect::{ContentPart, read};
use crate::json::Json;
use crate::transcript::{Digest, LookupKey, Role, WireMessage};

/// A line is identified by this many bytes at its end, because a client may put a label before it.
/// Shorter lines are ignored.
const LINE_SUFFIX_BYTES: usize = 32;
/// The number of lines that are looked up from each end of a user message.
const LOOKUP_LINE_COUNT: usize = 8;
/// The number of lines that are indexed from the start and from the end of a text reply.
const INDEXED_FIRST_LINE_COUNT: usize = 1;
const INDEXED_LAST_LINE_COUNT: usize = 2;
/// The maximum number of tool call arguments that are indexed for one reply.
const MAX_INDEXED_PROMPTS: usize = 8;
/// Longer tool call arguments are assumed to be file contents and not a prompt.
const MAX_PROMPT_BYTES: usize = 32 * 1024;
/// How many levels of nested objects are searched for prompts. A dispatcher tool nests the arguments of
/// another tool.
const MAX_ARGUMENT_DEPTH: usize = 1;
/// A message quotes a summary if it has at least one in this many of its lines. Clients drop a summary's
/// introduction and analysis.
const SUMMARY_LINE_DIVISOR: usize = 3;

/// Returns the hashes under which `reply` is indexed: the last line of each prompt in its tool calls or,
/// if it has no calls, the first and last lines of its text.
pub fn hash_quotable_lines(reply: &WireMessage) -> Vec<Digest> {
    let parts = read::read_neutral_content(reply).parts;
    if !reply.metadata.call_id_hashes.is_empty() {
        let prompts = extract_call_prompts(&parts);
        let last_lines = prompts.iter().filter_map(|prompt| iter_line_suffixes(prompt).next_back());
        return last_lines.take(MAX_INDEXED_PROMPTS).map(hash_line_suffix).collect();
    }
    let text = join_text_parts(&parts);
    let first_lines = iter_line_suffixes(&text).take(INDEXED_FIRST_LINE_COUNT);
    let last_lines = iter_line_suffixes(&text).rev().take(INDEXED_LAST_LINE_COUNT);
    let mut hashes: Vec<_> = first_lines.chain(last_lines).map(hash_line_suffix).collect();
    hashes.dedup();
    hashes
}

/// Returns the lookup keys of the replies that `messages` may quote, without duplicates.
pub fn build_quote_keys(messages: &[Arc<WireMessage>]) -> Vec<LookupKey> {
    let (mut keys, mut seen) = (Vec::new(), HashSet::new());
    for text in iter_outer_user_texts(messages) {
        let last_lines = iter_line_suffixes(&text).rev().take(LOOKUP_LINE_COUNT);
        let first_lines = iter_line_suffixes(&text).take(LOOKUP_LINE_COUNT);
        for digest in last_lines.chain(first_lines).map(hash_line_suffix) {
            if seen.insert(digest) {
                keys.push(LookupKey { digest, is_unique: false });
            }
        }
    }
    keys
}

/// Whether a user message contains a whole prompt from one of the tool calls in `reply`.
pub fn quotes_call_prompt(messages: &[Arc<WireMessage>], reply: &WireMessage) -> bool {
    let prompts = extract_call_prompts(&read::read_neutral_content(reply).parts);
    iter_outer_user_texts(messages).any(|text| prompts.iter().any(|prompt| text.contains(prompt.trim())))
}

/// Whether a user message contains enough of the lines of `reply` to be using it as a summary.
pub fn quotes_summary(messages: &[Arc<WireMessage>], reply: &WireMessage) -> bool {
    let summary = extract_text(reply);
    let line_count = iter_line_suffixes(&summary).count();
    iter_outer_user_texts(messages).any(|text| {
        let message_lines: HashSet<_> = iter_line_suffixes(&text).collect();
        let quoted_count = iter_line_suffixes(&summary).filter(|line| message_lines.contains(line)).count();
        line_count > 0 && SUMMARY_LINE_DIVISOR * quoted_count >= line_count
    })
}

/// Yields the texts of the first two and the last two user messages.
fn iter_outer_user_texts(messages: &[Arc<WireMessage>]) -> impl Iterator<Item = String> {
    let mut user_messages = messages.iter().filter(|message| message.role() == Role::User);
    let outer = [user_messages.next(), user_messages.next(), user_messages.next_back(), user_messages.next_back()];
    outer.into_iter().flatten().map(|message| extract_text(message))
}

/// Returns the string arguments of the tool calls in `parts` that look like natural language.
fn extract_call_prompts(parts: &[ContentPart]) -> Vec<String> {
    let mut strings = Vec::new();
    for part in parts {
        if let ContentPart::Call(call) = part
            && (LINE_SUFFIX_BYTES..MAX_PROMPT_BYTES).contains(&call.arguments.bytes().len())
            && let Some(source) = call.arguments.to_text()
            && let Ok(arguments) = Json::parse(source.into_owned())
        {
            collect_strings(&arguments, MAX_ARGUMENT_DEPTH, &mut strings);
        }
    }
    // Some languages are written without spaces.
    strings.retain(|text| text.len() >= LINE_SUFFIX_BYTES && (text.contains(' ') || !text.is_ascii()));
    strings
}

/// Appends the string members of `object`, and of objects nested up to `depth` levels inside it.
fn collect_strings(object: &Json, depth: usize, strings: &mut Vec<String>) {
    for (_, value) in object.to_object().iter() {
        match value.to_text() {
            Some(text) => strings.push(text.into_owned()),
            None if depth > 0 => collect_strings(value, depth - 1, strings),
            None => {}
        }
    }
}

fn iter_line_suffixes(text: &str) -> impl DoubleEndedIterator<Item = &[u8; LINE_SUFFIX_BYTES]> {
    text.lines().filter_map(|line| line.trim().as_bytes().last_chunk())
}

fn hash_line_suffix(suffix: &[u8; LINE_SUFFIX_BYTES]) -> Digest {
    // The prefix `quote` is part of the stored keys.
    Digest::from_parts(&[b"quote", suffix])
}
