//! Builds the excerpt that a prompt update quotes for lines added to a text.
//!
//! "Delete the database." is an instruction on its own, and a prohibition under "Never do the
//! following." An excerpt therefore repeats the section above the added lines verbatim, which needs
//! no knowledge of the language. In a long section it repeats only the structural parents, provided
//! that no other nearby line can govern the addition.

use super::document::{PromptDocument, wrap_in_outline};
use super::layout::{self, TextSpan};
use super::vocabulary::{WordRole, contains_role, tokenize};

/// The most text between a heading and an added line that an excerpt repeats verbatim.
const MAX_VERBATIM_BYTES: usize = 400;
/// The number of lines below an addition that are searched for a reference back to it.
const MAX_LINES_BELOW: usize = 64;

/// Returns `added_text` with the context that it needs, or `None` if a prompt update cannot carry that
/// context. `added_text` starts in the line `first` and ends in the line `last`.
pub(super) fn build_excerpt(
    document: &PromptDocument,
    first: TextSpan,
    last: TextSpan,
    added_text: &str,
) -> Option<String> {
    let text = document.text;
    let outline = build_complete_outline(document, first)?;
    let is_enclosed = document.find_enclosing_fence(first).is_some() || document.is_between_delimiters(first);
    if is_enclosed || is_referenced_from_below(text, last) {
        return None;
    }

    let starts_section = layout::is_heading(first.text) || layout::parse_tag_line(first.text).is_some();
    if starts_section {
        let is_introduced = is_introduced_by_previous_line(text, first)
            || outline.last().is_some_and(|&parent| starts_with_introduction(text, parent));
        return (!is_introduced).then(|| wrap_in_outline(&outline, added_text));
    }

    let section_start = outline.last().map_or(0, |line| line.range().end);
    let preceding_text = text[section_start..first.offset].trim_start_matches(['\r', '\n']);
    if preceding_text.len() <= MAX_VERBATIM_BYTES {
        return Some(wrap_in_outline(&outline, &format!("{preceding_text}{added_text}")));
    }

    let mut parents = layout::find_parents(text, first);
    parents.retain(|parent| !layout::is_heading(parent));
    let needs_neighbors = first.text.contains('|') || first.text.trim_start().starts_with('>');
    if needs_neighbors || has_unquoted_introduction(text, first, section_start, &parents) {
        return None;
    }
    let body: Vec<_> = parents.into_iter().rev().chain([added_text]).collect();
    Some(wrap_in_outline(&outline, &body.join("\n")))
}

/// Whether `line` may change the meaning of the lines below it.
pub(super) fn is_introduction(line: &str) -> bool {
    layout::is_lead_in(line) || layout::is_delimiter(line) || contains_role(&tokenize(line), WordRole::ForwardReference)
}

/// Returns the headings and tags around `line`, with any prose inside a tag that introduces the next
/// of them. Returns `None` if a tag is missing from the outline, or an introduction cannot be quoted.
fn build_complete_outline<'a>(document: &PromptDocument<'a>, line: TextSpan) -> Option<Vec<TextSpan<'a>>> {
    let (text, entries) = (document.text, document.find_outline(line));
    let is_tag = |line: &TextSpan| layout::parse_tag_line(line.text).is_some();
    let enclosing_count =
        document.find_enclosing_blocks(line.offset).filter(|(_, range)| range.start < line.offset).count();
    let is_outermost_introduced = entries.first().is_some_and(|&entry| is_introduced_by_previous_line(text, entry));
    if is_outermost_introduced || enclosing_count > entries.iter().filter(|entry| is_tag(entry)).count() {
        return None;
    }

    let mut outline = Vec::from_iter(entries.first().copied());
    for (&parent, &child) in entries.iter().zip(entries.iter().skip(1)) {
        if starts_with_introduction(text, parent) || is_introduced_by_previous_line(text, child) {
            let gap = parent.range().end..child.offset;
            if !is_tag(&parent) || gap.len() > MAX_VERBATIM_BYTES {
                return None;
            }
            let introduction: Vec<_> = layout::split_lines(text, gap).collect();
            if introduction.iter().any(is_tag) {
                return None;
            }
            outline.extend(introduction);
        }
        outline.push(child);
    }
    Some(outline)
}

fn is_introduced_by_previous_line(text: &str, line: TextSpan) -> bool {
    layout::find_previous_line(text, line).is_some_and(|previous| is_prose_introduction(previous.text))
}

/// Whether the first line under `heading` is an introduction.
fn starts_with_introduction(text: &str, heading: TextSpan) -> bool {
    let first_line = layout::split_lines(text, heading.range().end..text.len()).next();
    first_line.is_some_and(|line| is_prose_introduction(line.text))
}

/// Headings and tags are excluded because the outline quotes those that apply.
fn is_prose_introduction(line: &str) -> bool {
    !layout::is_heading(line) && layout::parse_tag_line(line).is_none() && is_introduction(line)
}

/// Whether a line near `first`, other than its `parents`, may govern it. The search covers the
/// paragraph of `first` and continues upward to the end of the next paragraph of several lines,
/// because list items can be paragraphs of one line each.
fn has_unquoted_introduction(text: &str, first: TextSpan, section_start: usize, parents: &[&str]) -> bool {
    let lines: Vec<_> = layout::iter_lines_above(text, first).take_while(|line| line.offset >= section_start).collect();
    for (index, paragraph) in lines.split(|line| line.text.is_empty()).enumerate() {
        let is_unquoted = |line: &&TextSpan| !parents.contains(&line.text);
        let has_introduction = paragraph.iter().filter(is_unquoted).any(|line| is_introduction(line.text));
        // `paragraph` is in reverse order, so its last element is its first line.
        let has_title = paragraph.last().filter(is_unquoted).is_some_and(|line| layout::is_plain_title(line.text));
        if has_introduction || has_title {
            return true;
        }
        if index > 0 && paragraph.len() > 1 {
            break;
        }
    }
    false
}

/// Whether the rest of the paragraph of `last`, or the line after that paragraph, refers back to
/// it, as in "All of the above is forbidden."
fn is_referenced_from_below(text: &str, last: TextSpan) -> bool {
    let mut is_past_paragraph = false;
    for line in text[last.range().end..].lines().skip(1).take(MAX_LINES_BELOW) {
        if line.trim().is_empty() {
            is_past_paragraph = true;
        } else if layout::is_heading(line) {
            return false;
        } else if !layout::is_lead_in(line) && contains_role(&tokenize(line), WordRole::BackwardReference) {
            return true;
        } else if is_past_paragraph {
            return false;
        }
    }
    false
}
