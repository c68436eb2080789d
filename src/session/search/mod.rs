//! Word search in the messages of a session, on every branch and in every revision.
//!
//! | File | Defines |
//! |---|---|
//! | `words` | Where a word starts, and the hash of a word's prefix |
//! | `query` | The terms of a search, and where they occur in a text |
//! | `filter` | The Bloom filter that lets a search skip a session without loading it |

mod filter;
mod query;
mod words;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;

pub use filter::{FILTER_BLOCK_BYTES, FilterKey};
pub use query::SearchQuery;

use super::grep::format_call;
use super::view::{self, MessageView, MessageViewBuilder};
use crate::transcript::{EventId, MessageId, Role, Transcript};

/// The length of an excerpt on each side of a matching term.
const EXCERPT_CONTEXT_BYTES: usize = 70;

/// Whether a search includes system prompts. Many sessions share one, so each of its words would match them all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SearchScope {
    Messages,
    MessagesAndSystemPrompts,
}

/// A message that contains at least one term of a query.
#[derive(Clone, Debug, Serialize)]
pub struct SearchMatch {
    pub message: MessageId,
    /// The event of the matching revision. For a system prompt, the first turn that sent it.
    pub revision: EventId,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    pub role: Role,
    pub excerpt: Vec<ExcerptSegment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ExcerptSegment {
    pub text: String,
    #[serde(rename = "matches")]
    pub is_match: bool,
}

/// Returns the messages that contain the most terms of `query`, newest first, each in its first such revision.
/// If no message contains all terms, also returns those with fewer. Returns nothing unless every term occurs in
/// some message.
pub fn search_transcript(transcript: &Transcript, query: &SearchQuery, scope: SearchScope) -> Vec<SearchMatch> {
    let system_prompts = if scope == SearchScope::Messages { Vec::new() } else { list_system_revisions(transcript) };
    let mut is_term_found = vec![false; query.term_count()];
    // Maps a message to the number of terms in its best revision, that revision's index, and the match.
    let mut best_matches = HashMap::<MessageId, (usize, usize, SearchMatch)>::new();
    for (index, (revision, view)) in system_prompts.into_iter().chain(iter_message_revisions(transcript)).enumerate() {
        let text = join_fields(&view);
        let mut ranges = Vec::new();
        for (is_found, range) in is_term_found.iter_mut().zip(query.find_terms(&text)) {
            *is_found |= range.is_some();
            ranges.extend(range);
        }
        let term_count = ranges.len();
        if term_count > best_matches.get(&view.id).map_or(0, |(best_count, ..)| *best_count) {
            let MessageView { id, timestamp, role, .. } = view;
            let search_match =
                SearchMatch { message: id, revision, timestamp, role, excerpt: build_excerpt(&text, ranges) };
            best_matches.insert(id, (term_count, index, search_match));
        }
    }
    if is_term_found.contains(&false) {
        return Vec::new();
    }
    let mut matches: Vec<_> = best_matches.into_values().collect();
    matches.sort_by_key(|(term_count, index, _)| Reverse((*term_count, *index)));
    let complete_count = matches.partition_point(|(term_count, ..)| *term_count == query.term_count());
    if complete_count > 0 {
        matches.truncate(complete_count);
    }
    matches.into_iter().map(|(.., search_match)| search_match).collect()
}

/// Builds the Bloom filter of the text that [`SearchScope::Messages`] covers.
pub fn build_search_filter(transcript: &Transcript) -> Vec<u8> {
    filter::build_filter(iter_message_revisions(transcript).map(|(_, view)| join_fields(&view)))
}

fn iter_message_revisions(transcript: &Transcript) -> impl Iterator<Item = (EventId, MessageView)> {
    view::list_recorded_messages(transcript)
        .into_iter()
        .map(|(message, timestamp)| (message.event_id, MessageView::new(message.id, &message.wire_message, timestamp)))
}

/// Lists each version of each system prompt, except versions in which only a clock changed.
fn list_system_revisions(transcript: &Transcript) -> Vec<(EventId, MessageView)> {
    let (view_builder, mut seen_versions) = (MessageViewBuilder::new(transcript), HashSet::new());
    let turns = transcript.turns().iter().filter(|turn| seen_versions.insert(turn.lineage.preamble_version));
    turns.flat_map(|turn| view_builder.build_system_views(turn).into_iter().map(|view| (turn.id, view))).collect()
}

fn join_fields(view: &MessageView) -> String {
    let calls: Vec<_> = view.calls.iter().map(format_call).collect();
    let results = view.results.iter().map(|result| &result.text);
    let fields = [&view.text].into_iter().chain(results).chain(&calls).chain(&view.reasoning);
    fields.map(String::as_str).filter(|field| !field.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Returns the parts of `text` in `ranges`, with the text around them. An ellipsis replaces the rest.
fn build_excerpt(text: &str, mut ranges: Vec<Range<usize>>) -> Vec<ExcerptSegment> {
    let get_head = |gap: &str| gap[..gap.floor_char_boundary(EXCERPT_CONTEXT_BYTES)].to_owned();
    let get_tail = |gap: &str| gap[gap.ceil_char_boundary(gap.len() - EXCERPT_CONTEXT_BYTES)..].to_owned();
    let (mut segments, mut offset) = (Vec::new(), 0);
    ranges.sort_by_key(|range| range.start);
    for range in ranges {
        // Terms can overlap.
        let start = range.start.max(offset);
        let gap = &text[offset..start];
        let context = match offset {
            0 if gap.len() > EXCERPT_CONTEXT_BYTES => format!("…{}", get_tail(gap)),
            _ if gap.len() > 2 * EXCERPT_CONTEXT_BYTES => format!("{} … {}", get_head(gap), get_tail(gap)),
            _ => gap.into(),
        };
        offset = range.end.max(start);
        segments.push(ExcerptSegment { text: context, is_match: false });
        segments.push(ExcerptSegment { text: text[start..offset].into(), is_match: true });
    }
    let ellipsis = if text.len() - offset > EXCERPT_CONTEXT_BYTES { "…" } else { "" };
    segments.push(ExcerptSegment { text: get_head(&text[offset..]) + ellipsis, is_match: false });
    segments.retain(|segment| !segment.text.is_empty());
    segments
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_match(query: &str, text: &str) -> bool {
        SearchQuery::parse(query).unwrap().find_terms(text).all(|range| range.is_some())
    }

    fn passes_filter(query: &SearchQuery, filter: &[u8]) -> bool {
        let blocks: Vec<_> = filter.chunks(FILTER_BLOCK_BYTES).collect();
        query.filter_keys().iter().all(|key| key.is_in_block(blocks[key.block_selector() % blocks.len()]))
    }

    #[test]
    fn a_term_matches_at_the_start_of_a_word_in_any_letter_case() {
        let text = "ÉVORA refunds: getFactorial(order_id) 请求已经完成 ΟΔΟΣ";
        for query in ["refund évora", "factorial", "getfactorial(", "id ORDER_", "已经", "οδος", "\"évora  refunds\""]
        {
            assert!(is_match(query, text), "{query}");
        }
        for query in ["funds", "refund lisbon", "\"refunds évora\"", "g.t"] {
            assert!(!is_match(query, text), "{query}");
        }
    }

    #[test]
    fn filter_rejects_nearly_all_absent_words() {
        let filter = filter::build_filter((0..5000).map(|number| format!("word{number} in a sentence")));
        let passes = |number: &usize| passes_filter(&SearchQuery::parse(&format!("word{number}")).unwrap(), &filter);
        assert!((5000..6000).filter(passes).count() <= 10);
    }

    proptest! {
        #[test]
        fn filter_passes_every_matching_query_and_the_excerpt_has_its_terms(
            text in "[abAB1éÉςΣſs語本_ .]{1,300}", start in 0..300usize, length in 1..30usize, is_uppercase in any::<bool>(),
        ) {
            let part: String = text.chars().cycle().skip(start).take(length).collect();
            let Ok(query) = SearchQuery::parse(&if is_uppercase { part.to_uppercase() } else { part }) else {
                return Ok(());
            };
            if let Some(ranges) = query.find_terms(&text).collect::<Option<Vec<_>>>() {
                prop_assert!(passes_filter(&query, &filter::build_filter([text.clone()])));
                let excerpt: String = build_excerpt(&text, ranges.clone()).into_iter().map(|part| part.text).collect();
                prop_assert!(ranges.into_iter().all(|range| excerpt.contains(&text[range])));
            }
        }
    }
}
