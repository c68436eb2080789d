//! Finds and masks text that may change without changing the instructions: known nonces, and the
//! values and blocks that the user declared volatile.

use std::ops::Range;

use regex::Regex;

use super::vocabulary::VOCABULARY;

/// Replaces a volatile value in a masked line.
pub(super) const MASK: char = char::REPLACEMENT_CHARACTER;

/// The values and tagged blocks that the user declared volatile.
#[derive(Clone, Debug, Default)]
pub struct VolatilePatterns {
    value_patterns: Vec<Regex>,
    tag_names: Vec<String>,
}

impl VolatilePatterns {
    /// `value_patterns` are regular expressions. `tag_names` are names such as `env` for `<env>…</env>`.
    pub fn new(value_patterns: &[String], tag_names: &[String]) -> Result<Self, regex::Error> {
        Ok(Self {
            value_patterns: value_patterns.iter().map(|pattern| Regex::new(pattern)).collect::<Result<_, _>>()?,
            tag_names: tag_names.iter().map(|name| name.trim().trim_matches(['<', '/', '>']).to_owned()).collect(),
        })
    }

    pub fn value_patterns(&self) -> Vec<String> {
        self.value_patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect()
    }

    pub fn tag_names(&self) -> &[String] {
        &self.tag_names
    }

    pub(super) fn contains_tag(&self, name: &str) -> bool {
        self.tag_names.iter().any(|declared| declared.eq_ignore_ascii_case(name))
    }

    /// Returns the byte range of each declared value in `line`.
    pub(super) fn find_values(&self, line: &str) -> impl Iterator<Item = Range<usize>> {
        self.value_patterns.iter().flat_map(move |pattern| pattern.find_iter(line)).map(|value| value.range())
    }
}

/// Returns the byte range of each known nonce in `line`.
pub(super) fn find_nonces(line: &str) -> impl Iterator<Item = Range<usize>> {
    let patterns = VOCABULARY.nonces.iter().filter(move |nonce| line.starts_with(&nonce.line_prefix));
    patterns.filter_map(move |nonce| {
        let start = line.find(&nonce.key)? + nonce.key.len();
        let length = line[start..].bytes().take_while(u8::is_ascii_alphanumeric).count();
        Some(start..start + length)
    })
}

/// Returns `line` with one `MASK` in place of each group of adjacent or overlapping `ranges`.
pub(super) fn mask_ranges(line: &str, ranges: impl Iterator<Item = Range<usize>>) -> String {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let mut masked_line = String::with_capacity(line.len());
    let mut consumed = 0;
    for range in ranges {
        if range.start > consumed || masked_line.is_empty() {
            masked_line.push_str(&line[consumed..range.start]);
            masked_line.push(MASK);
        }
        consumed = consumed.max(range.end);
    }
    masked_line + &line[consumed..]
}
