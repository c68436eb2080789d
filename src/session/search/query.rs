//! Parses a search into terms, and finds them in a text.

use std::cmp::Reverse;
use std::ops::Range;

use regex::{Regex, RegexBuilder};

use super::filter::FilterKey;
use super::words::{fold_case, is_word_start, iter_words};
use crate::session::SessionError;

const MAX_QUERY_CHARS: usize = 500;
const MAX_TERMS: usize = 32;

/// Terms that must all occur, in any order and letter case. A term is a quoted phrase or a run of characters without
/// whitespace. If it starts with a letter or a digit, it matches only at the start of a word.
#[derive(Clone, Debug)]
pub struct SearchQuery {
    terms: Vec<Regex>,
    filter_keys: Vec<FilterKey>,
}

impl SearchQuery {
    pub fn parse(text: &str) -> Result<Self, SessionError> {
        let mut phrases: Vec<Vec<&str>> = Vec::new();
        for (index, part) in text.split('"').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                phrases.push(part.split_whitespace().collect());
            } else {
                phrases.extend(part.split_whitespace().map(|word| vec![word]));
            }
        }
        phrases.retain(|words| !words.is_empty());
        if !(1..=MAX_TERMS).contains(&phrases.len()) || text.chars().count() > MAX_QUERY_CHARS {
            return Err(SessionError::Refused(format!(
                "a search must have 1 to {MAX_TERMS} words, and at most {MAX_QUERY_CHARS} characters"
            )));
        }
        let compile_phrase = |words: &Vec<&str>| {
            let pattern = words.iter().map(|word| regex::escape(word)).collect::<Vec<_>>().join(r"\s+");
            let regex = RegexBuilder::new(&pattern).case_insensitive(true).build();
            regex.map_err(|error| SessionError::Refused(error.to_string()))
        };
        let terms = phrases.iter().map(compile_phrase).collect::<Result<_, _>>()?;
        Ok(Self { terms, filter_keys: list_filter_keys(text) })
    }

    pub fn term_count(&self) -> usize {
        self.terms.len()
    }

    /// Keys that the filter of every matching session contains, the most selective first.
    pub fn filter_keys(&self) -> &[FilterKey] {
        &self.filter_keys
    }

    /// Returns the byte range of the first occurrence of each term in `text`.
    pub(super) fn find_terms(&self, text: &str) -> impl Iterator<Item = Option<Range<usize>>> {
        self.terms.iter().map(move |term| {
            let mut offset = 0;
            loop {
                let found = term.find_at(text, offset)?;
                let first = found.as_str().chars().next()?;
                if !first.is_alphanumeric() || is_word_start(text[..found.start()].chars().next_back(), first) {
                    return Some(found.range());
                }
                offset = found.start() + first.len_utf8();
            }
        })
    }
}

/// Lists the key of each word in `query`, longest first, and then the keys of the words without their last character.
/// Those make a false positive less likely.
fn list_filter_keys(query: &str) -> Vec<FilterKey> {
    let folded: String = query.chars().map(fold_case).collect();
    let mut words: Vec<_> = iter_words(&folded).collect();
    words.sort_by_key(|word| Reverse(word.len()));
    let shortened_words = words.iter().map(|word| &word[..word.floor_char_boundary(word.len() - 1)]);
    let prefixes = words.iter().copied().chain(shortened_words);
    prefixes.filter(|prefix| !prefix.is_empty()).map(FilterKey::from_folded).collect()
}
