//! The lines of a system prompt, and the headings and containers that group them.

use std::ops::Range;

use super::LineStability;
use super::keywords::{KeywordClass, Keywords, normalize_words};
use crate::text::{layout, tags};

const FENCE_MARKERS: [&str; 3] = ["```", "~~~", "\"\"\""];
/// The level of a title that is underlined with `=` or `-`. It nests inside all Markdown headings.
const UNDERLINED_HEADING_LEVEL: usize = 7;
/// An underline differs from the length of its title by at most this many characters.
const MAX_UNDERLINE_DIFFERENCE: usize = 3;
/// The search for delimited blocks stops after this many delimiters without a partner, so that it stays linear.
const MAX_UNCLOSED_DELIMITERS: usize = 32;

/// A line that is not blank.
pub(super) struct PromptLine<'a> {
    pub offset: usize,
    /// Starts at 1, and counts blank lines too.
    pub number: usize,
    /// The line with its indentation, and without trailing white space.
    pub text: &'a str,
    pub stability: LineStability,
    pub starts_paragraph: bool,
    pub heading_level: Option<usize>,
}

/// A tagged block, a code fence, or text between two delimiter lines.
pub(super) struct Container<'a> {
    /// Line indexes, with the opening and closing lines included.
    pub lines: Range<usize>,
    pub tag_name: Option<&'a str>,
    /// No other text shares its first and last line.
    pub is_line_aligned: bool,
}

pub(super) struct PromptStructure<'a> {
    pub lines: Vec<PromptLine<'a>>,
    /// Ordered by first line, outermost first.
    pub containers: Vec<Container<'a>>,
    pub has_unclosed_fence: bool,
}

impl PromptLine<'_> {
    pub fn is_stable(&self) -> bool {
        self.stability == LineStability::Stable
    }

    pub fn get_end_offset(&self) -> usize {
        self.offset + self.text.len()
    }

    pub fn is_delimiter(&self) -> bool {
        layout::is_delimiter(self.text) || find_fence_marker(self.text).is_some()
    }

    /// Whether it is a delimiter such as `=== END ===` or `>>>`.
    pub fn is_closing_delimiter(&self) -> bool {
        let is_closing_bracket = self.text.ends_with(">>") && !self.text.contains("<<");
        layout::is_delimiter(self.text)
            && (is_closing_bracket || self.text.contains("<</") || normalize_words(self.text).contains(" end "))
    }
}

impl<'a> PromptStructure<'a> {
    pub fn parse(text: &'a str, classify_line: impl Fn(&str) -> LineStability) -> Self {
        let mut lines: Vec<PromptLine> = Vec::new();
        for line in layout::split_lines(text, 0..text.len()) {
            let (previous_end, previous_number) =
                lines.last().map_or((0, 1), |last| (last.get_end_offset(), last.number));
            let newline_count = text[previous_end..line.offset].matches('\n').count();
            lines.push(PromptLine {
                offset: line.offset,
                number: previous_number + newline_count,
                text: line.text,
                stability: classify_line(line.text),
                starts_paragraph: lines.is_empty() || newline_count > 1,
                heading_level: layout::get_heading_level(line.text).filter(|_| !layout::is_delimiter(line.text)),
            });
        }
        let mut structure = Self { lines, containers: Vec::new(), has_unclosed_fence: false };
        structure.add_tagged_blocks(text);
        structure.add_delimited_blocks();
        structure.containers.sort_by_key(|container| (container.lines.start, usize::MAX - container.lines.end));
        structure
    }

    fn add_tagged_blocks(&mut self, text: &'a str) {
        for (name, range) in tags::find_all_blocks(text) {
            let find_line = |offset| self.lines.partition_point(|line| line.offset <= offset) - 1;
            let (first, last) = (find_line(range.start), find_line(range.end - 1));
            let is_line_aligned = text[self.lines[first].offset..range.start].trim_start().is_empty()
                && self.lines[last].get_end_offset() == range.end;
            if is_line_aligned || first < last {
                self.containers.push(Container { lines: first..last + 1, tag_name: Some(name), is_line_aligned });
            }
        }
    }

    /// Pairs delimiter lines. A stable delimiter is closed only by a stable one, so that a delimiter inside a
    /// user's data does not end the block.
    fn add_delimited_blocks(&mut self) {
        let (mut index, mut unclosed_count) = (0, 0);
        while index < self.lines.len() && unclosed_count < MAX_UNCLOSED_DELIMITERS {
            let opening = &self.lines[index];
            if self.is_underline(index) {
                self.lines[index - 1].heading_level = Some(UNDERLINED_HEADING_LEVEL);
            } else if opening.is_delimiter() && !opening.is_closing_delimiter() && !self.is_separator(index) {
                let mut following =
                    self.lines[index + 1..].iter().take_while(|line| opening.is_stable() || !line.is_stable());
                match following.position(|line| line.is_stable() == opening.is_stable() && closes_block(opening, line))
                {
                    Some(distance) => {
                        let lines = index..index + distance + 2;
                        index = lines.end - 1;
                        self.containers.push(Container { lines, tag_name: None, is_line_aligned: true });
                    }
                    None if opening.is_stable() => {
                        self.has_unclosed_fence |= find_fence_marker(opening.text).is_some();
                        unclosed_count += 1;
                    }
                    None => {}
                }
            }
            index += 1;
        }
    }

    pub fn is_underline(&self, index: usize) -> bool {
        let (line, Some(title)) = (&self.lines[index], index.checked_sub(1).map(|above| &self.lines[above])) else {
            return false;
        };
        let rule = line.text.trim_start();
        !line.starts_paragraph
            && title.starts_paragraph
            && (rule.bytes().all(|byte| byte == b'-') || rule.bytes().all(|byte| byte == b'='))
            && layout::is_plain_title(title.text)
            && title.text.trim_start().chars().count().abs_diff(rule.len()) <= MAX_UNDERLINE_DIFFERENCE
    }

    /// Whether the line is a Markdown horizontal rule between two independent parts of the prompt.
    pub fn is_separator(&self, index: usize) -> bool {
        let line = &self.lines[index];
        ["---", "***", "___"].contains(&line.text.trim_start())
            && line.starts_paragraph
            && self.lines.get(index + 1).is_none_or(|next| next.starts_paragraph || next.heading_level.is_some())
            && !self.lines[..index].last().is_some_and(|previous| layout::is_lead_in(previous.text))
    }

    /// Returns the containers that include the line at `index`, outermost first.
    pub fn iter_enclosing_containers(&self, index: usize) -> impl DoubleEndedIterator<Item = &Container<'a>> {
        self.containers.iter().filter(move |container| container.lines.contains(&index))
    }

    /// Returns the indexes of the headings whose sections include the line at `index`, innermost first. The line
    /// itself is one of them if it is a heading.
    pub fn list_enclosing_headings(&self, index: usize) -> Vec<usize> {
        let (mut headings, mut current_level) = (Vec::new(), usize::MAX);
        for above in (0..=index).rev() {
            if let Some(level) = self.lines[above].heading_level.filter(|&level| level < current_level)
                && self.iter_enclosing_containers(above).all(|container| container.lines.contains(&index))
            {
                headings.push(above);
                current_level = level;
            }
        }
        headings
    }

    /// Returns the heading at `heading_index` with its body. Retrieved documents have headings of their own, so a
    /// varying heading does not end a section of documents unless it labels instructions.
    pub fn find_heading_section(&self, heading_index: usize) -> Range<usize> {
        let heading = &self.lines[heading_index];
        let holds_documents = Keywords::find(heading.text).has_any(&[KeywordClass::Document, KeywordClass::Context]);
        let container = self.iter_enclosing_containers(heading_index).next_back();
        let limit = container.map_or(self.lines.len(), |container| container.lines.end - 1).max(heading_index + 1);
        let ends_section = |&index: &usize| {
            let line = &self.lines[index];
            line.heading_level.is_some_and(|level| Some(level) <= heading.heading_level)
                && (line.is_stable() || !holds_documents || Keywords::find(line.text).has(KeywordClass::Instruction))
                && self.iter_enclosing_containers(index).all(|container| container.lines.contains(&heading_index))
        };
        // "You are a support assistant." after data starts the instructions, although it has no heading of its own.
        let has_varying_body = |end: usize| self.lines[heading_index..end].iter().any(|line| !line.is_stable());
        let introduces_agent = |&index: &usize| {
            let line = &self.lines[index];
            let keywords =
                if line.starts_paragraph && line.is_stable() { Keywords::find(line.text) } else { Keywords::default() };
            keywords.has(KeywordClass::Persona) && !keywords.has(KeywordClass::Directive) && has_varying_body(index)
        };
        let end =
            (heading_index + 1..limit).find(|index| ends_section(index) || introduces_agent(index)).unwrap_or(limit);
        heading_index..end - usize::from(self.is_separator(end - 1))
    }

    /// Returns the paragraph that includes the line at `index`.
    pub fn find_paragraph(&self, index: usize) -> Range<usize> {
        let start = self.lines[..=index].iter().rposition(|line| line.starts_paragraph).unwrap_or(0);
        start..index + 1 + self.lines[index + 1..].iter().take_while(|line| !line.starts_paragraph).count()
    }
}

fn find_fence_marker(line: &str) -> Option<&'static str> {
    let line = line.trim_start();
    FENCE_MARKERS.into_iter().find(|marker| line.strip_prefix(marker).is_some_and(|rest| !rest.contains(marker)))
}

fn closes_block(opening: &PromptLine, line: &PromptLine) -> bool {
    let (opening_text, text) = (opening.text.trim_start(), line.text.trim_start());
    match find_fence_marker(opening_text) {
        Some(marker) => text.starts_with(marker) && !text.contains(char::is_alphanumeric),
        None if opening_text.starts_with("<<") || opening_text.contains(char::is_alphabetic) => {
            text == opening_text || line.is_closing_delimiter()
        }
        None => text == opening_text,
    }
}
