//! The line-level structure of prose: lines, sentences, list items, headings and lead-ins.
//!
//! A *lead-in* is a line that introduces the lines below it, such as "Never do these:".

use std::ops::Range;

use super::affix::common_affix_lengths;
use super::tags::Tag;

/// A prompt update quotes only the changed sentences of a line with more characters than this.
const LONG_LINE_CHARS: usize = 300;
/// The number of bytes on each side of a change that are searched for a sentence boundary.
const SENTENCE_SEARCH_BYTES: usize = 2 * LONG_LINE_CHARS;
/// The number of bytes above a line that are searched for its headings.
const HEADING_SEARCH_BYTES: usize = 32 << 10;
/// A period after a longer word always ends a sentence.
pub(super) const MAX_ABBREVIATION_CHARS: usize = 5;
/// A period after a number with at most this many digits marks an ordinal, as in "4. Januar".
const MAX_ORDINAL_DIGITS: usize = 2;
const MAX_FRAGMENT_WORDS: usize = 2;
const MAX_TITLE_WORDS: usize = 6;
/// The minimum length of a delimiter line such as `---`.
const MIN_RULE_LENGTH: usize = 3;
/// Headings that are not Markdown rank below its six levels.
const DECORATED_HEADING_LEVEL: usize = 7;
const BOLD_HEADING_LEVEL: usize = 8;
const HEADING_DECORATIONS: [(&str, &str); 5] = [("**", "**"), ("==", "=="), ("--", "--"), ("[", "]"), ("【", "】")];

/// A line without its trailing whitespace, or a sentence of a line.
#[derive(Clone, Copy, Debug)]
pub(super) struct TextSpan<'a> {
    /// The byte offset of `text` in the text that it was split from.
    pub offset: usize,
    pub text: &'a str,
}

impl TextSpan<'_> {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.text.len()
    }
}

/// Iterates over the non-blank lines in `range` of `text`.
pub(super) fn split_lines(text: &str, range: Range<usize>) -> impl Iterator<Item = TextSpan<'_>> {
    let mut offset = range.start;
    text[range].split_inclusive('\n').filter_map(move |raw_line| {
        let line = TextSpan { offset, text: raw_line.trim_end() };
        offset += raw_line.len();
        (!line.text.is_empty()).then_some(line)
    })
}

/// Iterates upward over the lines above `line`, blank ones included, for at most `HEADING_SEARCH_BYTES`.
pub(super) fn iter_lines_above<'a>(text: &'a str, line: TextSpan) -> impl Iterator<Item = TextSpan<'a>> + use<'a> {
    let search_start = text.ceil_char_boundary(line.offset.saturating_sub(HEADING_SEARCH_BYTES));
    let mut offset = search_start + find_line_start(&text[search_start..], line.offset - search_start);
    text[search_start..offset].split_inclusive('\n').rev().map(move |raw_line| {
        offset -= raw_line.len();
        TextSpan { offset, text: raw_line.trim_end() }
    })
}

/// Returns the nearest non-blank line above `line`.
pub(super) fn find_previous_line<'a>(text: &'a str, line: TextSpan) -> Option<TextSpan<'a>> {
    iter_lines_above(text, line).find(|above| !above.text.is_empty())
}

/// Returns the offset of the start of the line that contains `offset`.
pub(super) fn find_line_start(text: &str, offset: usize) -> usize {
    memchr::memrchr(b'\n', &text.as_bytes()[..offset]).map_or(0, |newline| newline + 1)
}

pub(super) fn is_long_line(line: &str) -> bool {
    line.chars().nth(LONG_LINE_CHARS).is_some()
}

pub(super) fn ends_sentence(text: &str) -> bool {
    text.trim_end_matches(['"', '\'', ')', '*', '”', '」']).ends_with(['.', '!', '?', '。', '！', '？', '।'])
}

/// Splits `line` into sentences. The periods in "4. Januar" and "Jan. 4" do not end one.
pub(super) fn split_sentences(line: TextSpan<'_>) -> Vec<TextSpan<'_>> {
    let slice = |range: Range<usize>| TextSpan { offset: line.offset + range.start, text: &line.text[range] };
    let mut sentences = Vec::new();
    let mut start = 0;
    for (offset, terminator) in line.text.match_indices(['.', '!', '?', '。']) {
        let end = offset + terminator.len();
        let rest = line.text[end..].trim_start();
        let next_start = line.text.len() - rest.len();
        let is_boundary = next_start > end || terminator == "。";
        if is_boundary && !(terminator == "." && is_abbreviation(&line.text[start..offset], rest)) {
            sentences.push(slice(start..end));
            start = next_start;
        }
    }
    if start < line.text.len() {
        sentences.push(slice(start..line.text.len()));
    }
    sentences
}

/// Splits two versions of a line into sentences, omitting most of their common prefix and suffix.
pub(super) fn split_changed_sentences<'a>(old: &'a str, new: &'a str) -> [Vec<TextSpan<'a>>; 2] {
    let split_range =
        |text: &'a str, range: Range<usize>| split_sentences(TextSpan { offset: range.start, text: &text[range] });
    let (change_start, suffix_length) = common_affix_lengths(old, new);
    let change_end = old.len() - suffix_length;
    let window_start = old.floor_char_boundary(change_start.saturating_sub(SENTENCE_SEARCH_BYTES));
    let window_end = old.ceil_char_boundary(change_end + SENTENCE_SEARCH_BYTES);
    // The first and last sentences of each window are truncated, so only an inner one gives a true boundary.
    let sentences_before = split_range(old, window_start..change_start);
    let sentences_after = split_range(old, change_end..window_end);
    let start = if let [_, _, .., inner, _] = sentences_before[..] { inner.offset } else { 0 };
    let omitted_length = if let [_, inner, _, ..] = sentences_after[..] { old.len() - inner.range().end } else { 0 };
    [old, new].map(|text| split_range(text, start..text.len() - omitted_length))
}

/// Whether the period between `before` and `after` belongs to an abbreviation or an ordinal.
fn is_abbreviation(before: &str, after: &str) -> bool {
    let word = before.rsplit(char::is_whitespace).next().unwrap_or(before);
    let is_ordinal = word.len() <= MAX_ORDINAL_DIGITS && word.bytes().all(|byte| byte.is_ascii_digit());
    let is_short = word.chars().nth(MAX_ABBREVIATION_CHARS).is_none();
    is_ordinal || is_short && after.starts_with(|c: char| c.is_numeric() || c.is_lowercase())
}

/// Whether `line` is an item of a bulleted or numbered list.
pub(super) fn is_list_item(line: &str) -> bool {
    let line = line.trim_start();
    let after_number = line.trim_start_matches(|c: char| c.is_ascii_digit());
    let markers: &[char] = if after_number.len() < line.len() { &['.', ')'] } else { &['-', '*', '+', '•', '–'] };
    after_number.strip_prefix(markers).is_some_and(|rest| rest.starts_with(char::is_whitespace))
}

/// Returns the nesting depth of `line`. A list item is deeper than plain text with the same indentation.
pub(super) fn get_nesting_depth(line: &str) -> usize {
    let indentation = line.len() - line.trim_start().len();
    2 * indentation + usize::from(is_list_item(line))
}

/// Whether `line` is a Markdown heading, a decorated title or a title in capitals.
pub(super) fn is_heading(line: &str) -> bool {
    let line = line.trim();
    if line.starts_with('#') && line.trim_start_matches('#').starts_with(' ') {
        return true;
    }
    let is_wrapped_in =
        |&(open, close): &(&str, &str)| line.strip_prefix(open).is_some_and(|rest| rest.ends_with(close));
    let is_uppercase = || line.contains(char::is_uppercase) && line.chars().all(|c| c.is_uppercase() || c == ' ');
    let can_be_title = line.contains(char::is_alphabetic) && !line.contains(": ");
    can_be_title && (HEADING_DECORATIONS.iter().any(is_wrapped_in) || is_uppercase())
}

/// Returns the nesting level of a heading: 1 to 6 for Markdown, and deeper levels for other styles.
pub(super) fn get_heading_level(line: &str) -> Option<usize> {
    let line = line.trim_start();
    is_heading(line).then(|| match line.bytes().take_while(|&byte| byte == b'#').count() {
        0 if line.starts_with("**") => BOLD_HEADING_LEVEL,
        0 => DECORATED_HEADING_LEVEL,
        level => level,
    })
}

/// Whether `line` is a short title without markup, such as "Forbidden actions".
pub(super) fn is_plain_title(line: &str) -> bool {
    let has_markup = is_list_item(line) || is_heading(line) || line.contains([':', '：', '=', '<', '|']);
    let is_short = line.split_whitespace().nth(MAX_TITLE_WORDS).is_none();
    is_short && !has_markup && !ends_sentence(line) && line.contains(char::is_alphabetic)
}

/// Whether `line` is a marker that can start or end quoted text, such as `=====` or `BEGIN REVIEW`.
pub(super) fn is_delimiter(line: &str) -> bool {
    let line = line.trim();
    let is_rule = line.len() >= MIN_RULE_LENGTH && line.chars().all(|c| "-=*_#+<>'%$@/ ─═━".contains(c));
    let is_keyword = |word: &str| ["begin", "start", "end"].iter().any(|keyword| word.eq_ignore_ascii_case(keyword));
    let is_decorated =
        line.starts_with(['-', '=', '[', '*']) && !is_list_item(line) || !line.contains(char::is_lowercase);
    let is_named = is_decorated && line.split(|c: char| !c.is_alphabetic()).any(is_keyword);
    is_rule || is_named || line.starts_with("<<") || line.ends_with(">>")
}

/// Whether `line` ends with a colon or an opening bracket.
pub(super) fn is_lead_in(line: &str) -> bool {
    line.trim_end().trim_end_matches(['*', '_']).ends_with([':', '：', '{', '['])
}

/// Whether `line` looks like part of a sentence: it has no markup or final punctuation, and it is
/// very short or starts in lowercase.
pub(super) fn is_fragment(line: &str) -> bool {
    let is_complete =
        ends_sentence(line) || is_list_item(line) || is_heading(line) || line.contains([':', '：', '=', '<']);
    let is_short = line.split_whitespace().nth(MAX_FRAGMENT_WORDS).is_none();
    !is_complete && (is_short || line.trim_start().starts_with(char::is_lowercase))
}

/// Parses `line` if it consists of exactly one tag.
pub(super) fn parse_tag_line(line: &str) -> Option<Tag<'_>> {
    let line = line.trim();
    Tag::parse(line).filter(|tag| tag.length == line.len())
}

/// Returns the lines that `line` is nested under, nearest first: parent list items and lead-ins,
/// then at most one heading. The search stops at the opening tag of an enclosing block.
pub(super) fn find_parents<'a>(text: &'a str, line: TextSpan) -> Vec<&'a str> {
    let mut parents = Vec::new();
    let mut current_depth = get_nesting_depth(line.text);
    // A lead-in at `current_depth` is a parent only if no list, block or other paragraph lies between.
    let mut is_contiguous = true;
    let mut has_passed_blank_line = false;
    // The name of a block that closed above `line`, whose lines are skipped.
    let mut skipped_block = None;
    for above in iter_lines_above(text, line).map(|above| above.text) {
        let tag = parse_tag_line(above);
        if let Some(name) = skipped_block {
            if tag.is_some_and(|tag| !tag.is_closing && tag.name == name) {
                skipped_block = None;
            }
        } else if let Some(tag) = tag {
            if !tag.is_closing {
                break;
            }
            skipped_block = Some(tag.name);
            is_contiguous = false;
        } else if !above.contains(char::is_alphanumeric) {
            has_passed_blank_line |= above.is_empty();
        } else if is_heading(above) {
            parents.push(above);
            break;
        } else {
            let depth = get_nesting_depth(above);
            if depth < current_depth || depth == current_depth && is_contiguous && is_lead_in(above) {
                parents.push(above);
                is_contiguous = depth < current_depth;
                current_depth = depth;
            } else if depth > current_depth || has_passed_blank_line {
                is_contiguous = false;
            }
            has_passed_blank_line = false;
        }
    }
    parents
}

/// Returns the last sentence of a long `line`, and a short `line` unchanged.
pub(super) fn shorten_line(line: &str) -> &str {
    if !is_long_line(line) {
        return line;
    }
    split_sentences(TextSpan { offset: 0, text: line }).last().map_or(line, |sentence| sentence.text)
}
