//! The block structure of a text: tagged blocks, code fences, delimiter lines and nested headings.

use std::cell::OnceCell;
use std::ops::Range;

use super::layout::{self, TextSpan};
use super::tags::{self, TaggedBlock};

/// The number of preceding blocks that are searched for those that enclose an offset.
const MAX_BLOCKS_SEARCHED: usize = 256;
const FENCE_MARKERS: [&str; 3] = ["```", "~~~", "\"\"\""];

pub(super) struct PromptDocument<'a> {
    pub text: &'a str,
    /// All tagged blocks, nested ones included, ordered by start offset.
    pub blocks: Vec<TaggedBlock<'a>>,
    fences: OnceCell<Vec<CodeFence>>,
    /// From the first delimiter line to the last one.
    delimited_range: OnceCell<Range<usize>>,
}

/// A fenced code block.
pub(super) struct CodeFence {
    /// The offset of the opening line.
    pub start: usize,
    /// The text after the opening marker, usually a language name.
    pub info_string: String,
    end: usize,
}

impl<'a> PromptDocument<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, blocks: tags::find_all_blocks(text), fences: OnceCell::new(), delimited_range: OnceCell::new() }
    }

    /// Returns the tagged blocks that contain `offset`, innermost first.
    pub fn find_enclosing_blocks(&self, offset: usize) -> impl Iterator<Item = &TaggedBlock<'a>> {
        let preceding = &self.blocks[..self.blocks.partition_point(|(_, range)| range.start <= offset)];
        preceding.iter().rev().take(MAX_BLOCKS_SEARCHED).filter(move |(_, range)| offset < range.end)
    }

    /// Returns the code fence that contains `line`, not counting the fence that `line` opens.
    pub fn find_enclosing_fence(&self, line: TextSpan) -> Option<&CodeFence> {
        let fences = self.fences.get_or_init(|| find_fences(self.text));
        let preceding = &fences[..fences.partition_point(|fence| fence.start < line.offset)];
        preceding.last().filter(|fence| line.offset < fence.end)
    }

    /// Whether there is a delimiter line both above and below `line`.
    pub fn is_between_delimiters(&self, line: TextSpan) -> bool {
        let range = self.delimited_range.get_or_init(|| {
            let lines = layout::split_lines(self.text, 0..self.text.len());
            let mut offsets = lines.filter(|line| layout::is_delimiter(line.text)).map(|line| line.offset);
            let first = offsets.next().unwrap_or_default();
            first..offsets.last().unwrap_or(first)
        });
        range.start < line.offset && line.offset < range.end
    }

    /// Returns the headings and opening tags that `line` is nested under, outermost first.
    pub fn find_outline(&self, line: TextSpan) -> Vec<TextSpan<'a>> {
        let mut outline = Vec::new();
        let mut current_level = layout::get_heading_level(line.text).unwrap_or(usize::MAX);
        // The name of a block that closed above `line`. Headings inside that block do not apply.
        let mut skipped_block = None;
        for above in layout::iter_lines_above(self.text, line) {
            match (layout::parse_tag_line(above.text), skipped_block) {
                (Some(tag), Some(name)) if !tag.is_closing && tag.name == name => skipped_block = None,
                (_, Some(_)) => {}
                (Some(tag), None) if tag.is_closing => skipped_block = Some(tag.name),
                (Some(_), None) => {
                    outline.push(above);
                    current_level = usize::MAX;
                }
                (None, None) => {
                    let level = layout::get_heading_level(above.text).unwrap_or(usize::MAX);
                    if level < current_level && self.find_enclosing_fence(above).is_none() {
                        outline.push(above);
                        current_level = level;
                    }
                }
            }
        }
        outline.reverse();
        outline
    }
}

/// Returns `body` preceded by the lines of `outline` and followed by their closing tags.
pub(super) fn wrap_in_outline(outline: &[TextSpan], body: &str) -> String {
    let opening: String = outline.iter().map(|line| format!("{}\n", line.text)).collect();
    let open_tags = outline.iter().rev().filter_map(|line| layout::parse_tag_line(line.text));
    let closing: String = open_tags.map(|tag| format!("\n</{}>", tag.name)).collect();
    opening + body + &closing
}

/// Returns the fences of `text` in order. An unclosed fence extends to the end of `text`.
fn find_fences(text: &str) -> Vec<CodeFence> {
    let mut fences = Vec::new();
    let mut lines = layout::split_lines(text, 0..text.len());
    while let Some(opening_line) = lines.next() {
        let trimmed = opening_line.text.trim_start();
        let Some(marker) = FENCE_MARKERS.into_iter().find(|marker| trimmed.starts_with(marker)) else { continue };
        let info_string = trimmed.trim_start_matches(['`', '~', '"']);
        if info_string.contains(marker) {
            continue;
        }
        let marker = &trimmed[..trimmed.len() - info_string.len()];
        let closing_line = lines.find(|line| line.text.ends_with(marker));
        let end = closing_line.map_or(text.len(), |line| line.range().end);
        fences.push(CodeFence { start: opening_line.offset, info_string: info_string.trim().to_owned(), end });
    }
    fences
}
