//! One of the two texts in a comparison, with the queries that classify and quote its lines.

use super::document::{PromptDocument, wrap_in_outline};
use super::layout::{self, TextSpan};
use super::tags::{self, TaggedBlock};
use super::volatile::{VolatilePatterns, find_nonces, mask_ranges};

/// The number of bytes of the next line that a prompt update quotes to locate an addition.
const NEXT_LINE_QUOTE_BYTES: usize = 80;
/// The number of occurrences of a clock's label that are compared with the clock's line.
const MAX_DUPLICATE_LABELS: usize = 16;

pub(super) struct TextVersion<'a> {
    pub text: &'a str,
    pub document: PromptDocument<'a>,
    outermost_blocks: Vec<TaggedBlock<'a>>,
    volatile_blocks: Vec<TaggedBlock<'a>>,
}

/// Consecutive lines in the same tagged block, or in none.
#[derive(Clone, Copy)]
pub(super) struct LineRun<'a> {
    pub lines: &'a [TextSpan<'a>],
    pub tag: Option<&'a str>,
    pub is_volatile: bool,
}

impl<'a> TextVersion<'a> {
    pub fn new(text: &'a str, volatile: &VolatilePatterns) -> Self {
        let document = PromptDocument::new(text);
        let volatile_blocks = document.blocks.iter().filter(|(name, _)| volatile.contains_tag(name));
        Self {
            text,
            outermost_blocks: tags::select_outermost(&document.blocks),
            volatile_blocks: tags::select_outermost(volatile_blocks),
            document,
        }
    }

    pub fn find_outermost_tag(&self, line: TextSpan) -> Option<&'a str> {
        find_containing_block(&self.outermost_blocks, line)
    }

    pub fn is_in_volatile_block(&self, line: TextSpan) -> bool {
        find_containing_block(&self.volatile_blocks, line).is_some()
    }

    /// Groups consecutive `lines` by their outermost tag and by whether they are volatile.
    pub fn group_into_runs<'b>(&self, lines: &'b [TextSpan<'b>]) -> Vec<LineRun<'b>>
    where
        'a: 'b,
    {
        let get_group = |line: TextSpan| (self.find_outermost_tag(line), self.is_in_volatile_block(line));
        let groups = lines.chunk_by(|&left, &right| get_group(left) == get_group(right));
        let runs = groups.map(|lines| {
            let (tag, is_volatile) = get_group(lines[0]);
            LineRun { lines, tag, is_volatile }
        });
        runs.collect()
    }

    /// Returns `line` with its nonces, its declared values and its parts of volatile blocks masked.
    pub fn mask_volatile_text(&self, line: TextSpan, volatile: &VolatilePatterns) -> String {
        let block_ranges = tags::find_overlapping(&self.volatile_blocks, &line.range())
            .iter()
            .map(|(_, range)| range.start.saturating_sub(line.offset)..(range.end - line.offset).min(line.text.len()));
        mask_ranges(line.text, block_ranges.chain(volatile.find_values(line.text)).chain(find_nonces(line.text)))
    }

    /// Returns the text from the first of `lines` to the last, blank lines included.
    pub fn slice_lines(&self, lines: &[TextSpan]) -> &'a str {
        let (Some(first), Some(last)) = (lines.first(), lines.last()) else { return "" };
        &self.text[first.offset..last.range().end]
    }

    /// Returns `quote` under the nearest heading and the lead-ins of `line`.
    pub fn quote_with_parents(&self, line: TextSpan, quote: &str) -> String {
        if layout::is_heading(line.text) || layout::parse_tag_line(line.text).is_some() {
            return quote.to_owned();
        }
        let parents = layout::find_parents(self.text, line).into_iter().rev().map(layout::shorten_line);
        parents.chain([quote]).collect::<Vec<_>>().join("\n")
    }

    /// Returns `quote` under all the tags, headings, lead-ins and the plain title that `line` is nested in.
    pub fn quote_with_outline(&self, line: TextSpan, quote: &str) -> String {
        let parents = layout::find_parents(self.text, line);
        let line_above = layout::iter_lines_above(self.text, line).next().map(|above| above.text);
        let title = line_above.filter(|above| layout::is_plain_title(above) && !parents.contains(above));
        let lead_ins = parents.into_iter().rev().filter(|parent| !layout::is_heading(parent));
        let body: Vec<_> = lead_ins.map(layout::shorten_line).chain(title).chain([quote]).collect();
        wrap_in_outline(&self.document.find_outline(line), &body.join("\n"))
    }

    /// Whether another line has the same label and headings as `line` but another value, so that a
    /// prompt update could be read as an update of either. The label is the first `label_length` bytes.
    pub fn has_ambiguous_label(&self, line: TextSpan, label_length: usize) -> bool {
        let Some(label) = line.text.get(..label_length).filter(|label| label.contains(char::is_alphabetic)) else {
            return false;
        };
        let bytes = self.text.as_bytes();
        let matches = memchr::memmem::find_iter(bytes, label.as_bytes()).take(MAX_DUPLICATE_LABELS);
        let line_starts =
            matches.filter(|&offset| offset != line.offset && (offset == 0 || bytes[offset - 1] == b'\n'));
        let mut other_lines =
            line_starts.filter_map(|offset| layout::split_lines(self.text, offset..self.text.len()).next());
        other_lines.any(|other| {
            other.text != line.text && self.quote_with_outline(other, "") == self.quote_with_outline(line, "")
        })
    }

    /// Names the line after `last_line` if both are in one paragraph, where order can be significant.
    pub fn describe_position(&self, last_line: TextSpan) -> Option<String> {
        let next_line = self.text[last_line.range().end..].lines().nth(1)?.trim();
        if next_line.is_empty() || layout::is_heading(next_line) || layout::parse_tag_line(next_line).is_some() {
            return None;
        }
        let quote = &next_line[..next_line.floor_char_boundary(NEXT_LINE_QUOTE_BYTES)];
        Some(format!("\n(just before \"{quote}\")"))
    }

    /// Whether `lines` start with part of a sentence, or with an item of a list that has no lead-in.
    pub fn starts_with_fragment(&self, lines: &[TextSpan]) -> bool {
        let Some(&first) = lines.first() else { return false };
        let has_lead_in =
            || layout::find_parents(self.text, first).first().is_some_and(|parent| layout::is_lead_in(parent));
        layout::is_fragment(first.text) && self.find_outermost_tag(first).is_none() && !has_lead_in()
    }

    /// Whether `lines` contain a heading, a lead-in or an unmatched tag that applies to the lines after them.
    pub fn affects_following_lines(&self, lines: &[TextSpan]) -> bool {
        let Some(last) = lines.last() else { return false };
        let lines_in_blocks = lines.iter().filter(|&&line| self.find_outermost_tag(line).is_some());
        let tags = lines_in_blocks.filter_map(|line| layout::parse_tag_line(line.text));
        let tag_balance: isize = tags.map(|tag| if tag.is_closing { -1 } else { 1 }).sum();
        if tag_balance != 0 {
            return true;
        }
        let Some(next) = layout::split_lines(self.text, last.range().end..self.text.len()).next() else { return false };
        let can_be_parent = |line: &TextSpan| layout::is_heading(line.text) || layout::is_lead_in(line.text);
        let has_candidate = can_be_parent(last) || layout::is_list_item(next.text) && lines.iter().any(can_be_parent);
        if !has_candidate || layout::is_heading(next.text) {
            return false;
        }
        let parents = layout::find_parents(self.text, next);
        parents.first().is_some_and(|&parent| lines.iter().any(|line| line.text == parent))
    }
}

/// Returns the name of the block in `blocks` that contains all of `line` except its indentation.
fn find_containing_block<'a>(blocks: &[TaggedBlock<'a>], line: TextSpan) -> Option<&'a str> {
    let end = line.range().end;
    let content_range = end - line.text.trim_start().len()..end;
    let (name, block_range) = tags::find_overlapping(blocks, &content_range).first()?;
    (block_range.start <= content_range.start && content_range.end <= block_range.end).then_some(name)
}
