//! Lists the ranges of lines that may be the section around one varying line.

use std::ops::Range;

use super::content::{announces_next_lines, is_structured};
use super::keywords::{KeywordClass, Keywords};
use super::position::titles_instructions;
use super::structure::PromptStructure;
use crate::text::layout::{self, TextSpan};

const MAX_LEAD_IN_BYTES: usize = 300;
/// The number of enclosing headings, and of enclosing containers, that are tried.
const MAX_NESTING_DEPTH: usize = 4;

/// Returns the candidates for the line at `index`, largest first. None starts before `first_unmoved`.
pub(super) fn list_candidates(structure: &PromptStructure, index: usize, first_unmoved: usize) -> Vec<Range<usize>> {
    let mut candidates = Vec::new();
    for heading_index in structure.list_enclosing_headings(index).into_iter().take(MAX_NESTING_DEPTH) {
        candidates.push(structure.find_heading_section(heading_index));
    }
    // An optional section varies from its lead-in on, so its container may start on the next line.
    let is_lead_in = layout::is_lead_in(structure.lines[index].text);
    let containers = structure.iter_enclosing_containers(index + usize::from(is_lead_in)).take(MAX_NESTING_DEPTH);
    candidates
        .extend(containers.filter(|container| container.is_line_aligned).map(|container| container.lines.clone()));
    let paragraph = structure.find_paragraph(index);
    let run = find_data_run(structure, index, &paragraph);
    let extended = [&paragraph, &run].map(|range| extend_over_varying_paragraphs(structure, range.clone()));
    // Unmarked text after a closing marker is not part of the block that the marker closes.
    let block = structure.iter_enclosing_containers(index).rfind(|container| container.lines.len() > 1);
    let respects_block = |range: &Range<usize>| {
        block.is_none_or(|block| {
            range.end <= block.lines.end || structure.containers.iter().any(|other| other.lines.end == range.end)
        })
    };
    candidates.extend(extended.into_iter().chain([paragraph, run]).filter(respects_block));

    for candidate in &mut candidates {
        candidate.start = find_label_start(structure, candidate.start, first_unmoved);
        let closing = structure.lines.get(candidate.end).filter(|line| line.is_closing_delimiter());
        candidate.end += usize::from(closing.is_some() && structure.lines[candidate.start].heading_level.is_some());
    }
    candidates.retain(|candidate| candidate.start >= first_unmoved && candidate.contains(&index));
    // A heading is separated from the rest of its body only where that is the prompt's instructions.
    candidates.retain(|candidate| {
        structure.lines[candidate.start].heading_level.is_none()
            || structure.find_heading_section(candidate.start).end <= candidate.end
            || is_followed_by_untitled_instructions(structure, candidate.start)
    });
    candidates.sort_by_key(|candidate| (candidate.start, usize::MAX - candidate.end));
    candidates.dedup();
    candidates
}

/// Returns the lines of `paragraph` around `index` that vary or are fields.
fn find_data_run(structure: &PromptStructure, index: usize, paragraph: &Range<usize>) -> Range<usize> {
    let lines = &structure.lines;
    let is_data = |index: &usize| !lines[*index].is_stable() || is_structured(lines[*index].text);
    let is_list = layout::is_list_item(lines[index].text);
    let is_in_run = |index: &usize| is_data(index) || (is_list && layout::is_list_item(lines[*index].text));
    let start = (paragraph.start..index).rev().take_while(is_in_run).last().unwrap_or(index);
    let last = (index..paragraph.end).take_while(is_in_run).last().unwrap_or(index);
    let introduces_next_text = last > index && lines[last].is_stable() && layout::is_lead_in(lines[last].text);
    start..last + 1 - usize::from(introduces_next_text)
}

/// Adds the varying lines of the paragraphs that follow `range`, because retrieved text contains blank lines.
fn extend_over_varying_paragraphs(structure: &PromptStructure, mut range: Range<usize>) -> Range<usize> {
    while let Some(next) = structure.lines.get(range.end).filter(|next| next.starts_paragraph) {
        let paragraph = structure.find_paragraph(range.end);
        // An unchanging line can start a document only if it is a title that recurs, such as "Document 2".
        let is_document_title =
            Keywords::find(next.text).has(KeywordClass::Document) && !layout::ends_sentence(next.text);
        let last_varying = paragraph.clone().rev().find(|&index| !structure.lines[index].is_stable());
        match last_varying {
            Some(last) if !next.is_stable() || is_document_title => {
                range.end = find_data_run(structure, last, &paragraph).end
            }
            _ => break,
        }
    }
    range
}

/// Returns the index of the lead-in and heading that belong to the section at `start`, or `start` if it has neither.
fn find_label_start(structure: &PromptStructure, mut start: usize, first_unmoved: usize) -> usize {
    let lines = &structure.lines;
    if start > first_unmoved && lines[start].heading_level.is_none() && is_lead_in_of(structure, start) {
        start -= 1;
    }
    if start > first_unmoved && lines[start].heading_level.is_none() && lines[start - 1].heading_level.is_some() {
        let keywords = Keywords::find(lines[start - 1].text);
        if keywords.names_data() && !keywords.has(KeywordClass::Instruction) {
            start -= 1;
        }
    }
    start
}

/// Whether the line before `start` does nothing but introduce the lines from `start` on.
fn is_lead_in_of(structure: &PromptStructure, start: usize) -> bool {
    let line = &structure.lines[start - 1];
    if line.heading_level.is_some() || line.text.len() > MAX_LEAD_IN_BYTES || layout::is_list_item(line.text) {
        return false;
    }
    let keywords = Keywords::find(line.text);
    let is_one_sentence = layout::split_sentences(TextSpan { offset: 0, text: line.text }).len() == 1;
    let is_title =
        layout::is_plain_title(line.text) && !structure.lines[start].starts_paragraph && keywords.names_data();
    is_title || (announces_next_lines(line.text) && (is_one_sentence || keywords.has(KeywordClass::Untrusted)))
}

/// Whether the heading at `heading_index` is the last one, and a long unchanging text follows its data.
fn is_followed_by_untitled_instructions(structure: &PromptStructure, heading_index: usize) -> bool {
    let mut following = structure.lines[heading_index + 1..].iter().filter(|line| line.is_stable());
    following.all(|line| line.heading_level.is_none()) && titles_instructions(structure, heading_index)
}
