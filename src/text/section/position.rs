//! Decides whether a section's meaning, or that of the text around it, depends on where the section is.

use std::cell::LazyCell;
use std::ops::Range;

use super::content::{SectionContent, announces_next_lines, is_numbered_item, is_structured};
use super::keywords::KeywordClass::{
    Directive, Document, EarlierPosition, Example, Instruction, OpenScope, Pronoun, Untrusted, WeakReference,
};
use super::keywords::{Keywords, normalize_words};
use super::model::{PromptSection, SectionKind};
use super::structure::{PromptLine, PromptStructure};
use crate::text::layout::{self, TextSpan};
use crate::text::vocabulary::{WordRole, contains_role, tokenize};

/// The number of lines on each side of a section in which any reference by position is taken to mean the section.
const ADJACENT_LINE_COUNT: usize = 3;
/// A heading with at least this much unchanging text under it titles instructions, whatever its words.
const MIN_INSTRUCTION_BYTES: usize = 512;
/// Shorter words of a section's name are too common to identify it.
const MIN_NAME_WORD_BYTES: usize = 4;

/// Whether the `section` lines can be removed from their position. The lines before `first_unmoved` belong to an
/// earlier section, or are not adjacent.
pub(super) fn is_detachable(
    structure: &PromptStructure,
    section: &Range<usize>,
    content: &SectionContent,
    first_unmoved: usize,
) -> bool {
    let (before, after) = (&structure.lines[first_unmoved..section.start], &structure.lines[section.end..]);
    let is_own_paragraph =
        structure.lines[section.start].starts_paragraph && after.first().is_none_or(|next| next.starts_paragraph);
    (is_own_paragraph || content.is_self_contained || content.has_data_key)
        && is_outside_containers(structure, section)
        && is_independent_of_headings(structure, section, content)
        && !is_list_item(before.last(), &structure.lines[section.start], after.first())
        && !is_nested(structure, section)
        && !is_announced(before, &structure.lines[section.start])
        && !is_referenced(after)
}

/// Whether `section` cuts no container, and is nested only in neutral tags such as `<system>`.
fn is_outside_containers(structure: &PromptStructure, section: &Range<usize>) -> bool {
    let is_allowed = structure.containers.iter().all(|container| {
        let Range { start, end } = container.lines;
        let is_disjoint = end <= section.start || section.end <= start;
        let is_inside = section.start <= start && end <= section.end;
        let is_neutral_wrapper =
            || start < section.start && section.end < end && container.tag_name.is_some_and(is_neutral_label);
        is_disjoint || is_inside || is_neutral_wrapper()
    });
    // An adjacent marker without a partner means that the data itself contains markers.
    let is_unpaired = |index: usize, is_closing: bool| {
        structure.lines.get(index).is_some_and(|line| {
            let is_marker = layout::parse_tag_line(line.text).is_some_and(|tag| tag.is_closing == is_closing)
                || (line.is_delimiter() && !structure.is_separator(index) && !structure.is_underline(index));
            let mut containers = structure.iter_enclosing_containers(index);
            is_marker && !containers.any(|container| container.lines.start == index || container.lines.end == index + 1)
        })
    };
    is_allowed && !is_unpaired(section.start.wrapping_sub(1), false) && !is_unpaired(section.end, true)
}

/// Whether `label` names the prompt or the agent in general, and not a topic.
fn is_neutral_label(label: &str) -> bool {
    let label_tokens = tokenize(label);
    (contains_role(&label_tokens, WordRole::Neutral) || contains_role(&label_tokens, WordRole::Agent))
        && !Keywords::find(label).has_any(&[Directive, Example, Untrusted])
}

fn is_independent_of_headings(structure: &PromptStructure, section: &Range<usize>, content: &SectionContent) -> bool {
    let mut headings = structure.list_enclosing_headings(section.start);
    headings.retain(|&index| index < section.start);
    if headings
        .iter()
        .any(|&index| Keywords::find(structure.lines[index].text).has_any(&[Directive, Example, Untrusted]))
    {
        return false;
    }
    let Some(&nearest_index) = headings.first() else { return true };
    let heading = &structure.lines[nearest_index];
    if Keywords::find(heading.text).names_data() && !titles_instructions(structure, nearest_index) {
        return false;
    }
    let is_prompt_title = nearest_index == 0 && heading.heading_level == Some(1);
    let is_first_under_heading = nearest_index + 1 == section.start;
    content.is_self_contained
        || (content.has_data_key && (is_prompt_title || (is_neutral_label(heading.text) && !is_first_under_heading)))
}

/// Whether the heading at `heading_index` has a long unchanging text under it.
pub(super) fn titles_instructions(structure: &PromptStructure, heading_index: usize) -> bool {
    let body = &structure.lines[structure.find_heading_section(heading_index)];
    body.iter().filter(|line| line.is_stable()).map(|line| line.text.len()).sum::<usize>() >= MIN_INSTRUCTION_BYTES
}

/// Whether `first` is an item of a longer list, or belongs to one.
fn is_list_item(previous: Option<&PromptLine>, first: &PromptLine, next: Option<&PromptLine>) -> bool {
    let is_item = |line: Option<&PromptLine>| line.is_some_and(|line| layout::is_list_item(line.text));
    let is_numbered = |line: Option<&PromptLine>| line.is_some_and(|line| is_numbered_item(line.text));
    let continues_previous = previous.is_some_and(|previous| {
        layout::is_list_item(previous.text)
            && (!first.starts_paragraph
                || layout::get_nesting_depth(first.text) >= layout::get_nesting_depth(previous.text))
    });
    let continues_in_next = is_item(next) && next.is_some_and(|next| !next.starts_paragraph);
    continues_previous || continues_in_next || (is_numbered(previous) && is_numbered(next))
}

/// Whether the indentation within its paragraph shows that `section` is only a part of a nested value.
fn is_nested(structure: &PromptStructure, section: &Range<usize>) -> bool {
    let get_indentation = |line: &PromptLine| line.text.len() - line.text.trim_start().len();
    let own_indentation = get_indentation(&structure.lines[section.start]);
    let lines_above = &structure.lines[structure.find_paragraph(section.start).start..section.start];
    let has_parent =
        lines_above.iter().any(|line| layout::is_lead_in(line.text) && get_indentation(line) < own_indentation);
    let next = structure.lines.get(section.end);
    has_parent || next.is_some_and(|next| !next.starts_paragraph && get_indentation(next) > own_indentation)
}

/// Whether the end of `before` introduces the section that starts with `first`, or continues in it.
fn is_announced(before: &[PromptLine], first: &PromptLine) -> bool {
    let Some(previous) = before.last() else { return false };
    let is_unfinished_sentence = !first.starts_paragraph
        && previous.heading_level.is_none()
        && previous.text.ends_with(|character: char| character.is_alphanumeric() || character == ',')
        && !is_structured(previous.text);
    let paragraph_start = before.iter().rposition(|line| line.starts_paragraph).unwrap_or(0);
    let mut adjacent = before[paragraph_start..]
        .iter()
        .rev()
        .take(ADJACENT_LINE_COUNT)
        .take_while(|line| !layout::is_list_item(line.text));
    is_unfinished_sentence
        || layout::is_lead_in(previous.text)
        || adjacent.any(|line| refers_forward(layout::shorten_line(line.text)))
}

/// Whether the start of `after` refers to the text before it.
fn is_referenced(after: &[PromptLine]) -> bool {
    let mut adjacent = after.iter().filter(|line| line.is_stable()).take(ADJACENT_LINE_COUNT).enumerate();
    adjacent.any(|(index, line)| {
        let Some(sentence) =
            layout::split_sentences(TextSpan { offset: 0, text: line.text }).first().map(|sentence| sentence.text)
        else {
            return false;
        };
        let keywords = Keywords::find(sentence);
        let is_demonstrative = keywords.has(WeakReference)
            && keywords.names_data()
            && !keywords.has(Instruction)
            && !layout::is_lead_in(sentence);
        Keywords::find(line.text).has(EarlierPosition)
            || (index == 0
                && (keywords.has(Pronoun)
                    || is_demonstrative
                    || sentence.starts_with(char::is_lowercase) && !line.starts_paragraph))
    })
}

/// Whether `text` has a word such as "following" or "below".
pub(super) fn refers_forward(text: &str) -> bool {
    let mut references = tokenize(text).into_iter().filter(|token| token.has_role(WordRole::ForwardReference));
    let names_quoted_text = LazyCell::new(|| Keywords::find(text).has_any(&[Untrusted, Document]));
    references.any(|token| !Keywords::find(token.text).has(WeakReference) || *names_quoted_text)
}

/// The sentences that refer to a position in the prompt.
pub(super) struct DistantReferences {
    /// The line index and the normalized words of each sentence that refers to earlier text.
    backward: Vec<(usize, String, Keywords)>,
    has_open_scope: bool,
}

impl DistantReferences {
    /// Searches the `lines` whose index `is_searched` accepts.
    pub fn find(lines: &[PromptLine], is_searched: impl Fn(usize) -> bool) -> Self {
        let mut references = Self { backward: Vec::new(), has_open_scope: false };
        for (index, line) in lines.iter().enumerate().filter(|&(index, _)| is_searched(index)) {
            let line_keywords = Keywords::find(line.text);
            references.has_open_scope |= line_keywords.has(OpenScope);
            if line_keywords.has(EarlierPosition) {
                for sentence in layout::split_sentences(TextSpan { offset: 0, text: line.text }) {
                    let keywords = Keywords::find(sentence.text);
                    if keywords.has(EarlierPosition) {
                        references.backward.push((index, normalize_words(sentence.text), keywords));
                    }
                }
            }
        }
        references
    }

    /// Whether a sentence may depend on the position of `section`, as "the customer's details above" does.
    /// `first_index` is the index of the line after `section`.
    pub fn may_refer_to(&self, section: &PromptSection, first_index: usize) -> bool {
        let name = normalize_words(&section.name);
        self.has_open_scope
            || self.backward.iter().filter(|(index, ..)| *index >= first_index).any(|(_, words, keywords)| {
                let mut name_words = name.split(' ').filter(|word| word.len() >= MIN_NAME_WORD_BYTES);
                name_words.any(|word| words.contains(word))
                    || match section.kind {
                        SectionKind::Clock => contains_role(&tokenize(words), WordRole::TimeNoun),
                        SectionKind::Record | SectionKind::Documents => {
                            keywords.names_data() || !keywords.has(Instruction)
                        }
                    }
            })
    }
}

/// Whether text that starts with `first` can follow the line at `last_index` without becoming a part of it.
pub(super) fn can_append(structure: &PromptStructure, last_index: usize, first: &PromptLine) -> bool {
    let last = &structure.lines[last_index];
    let opens_block =
        layout::parse_tag_line(last.text).is_some_and(|tag| !tag.is_closing) || last.heading_level.is_some();
    let announces_text = last.is_stable() && announces_next_lines(layout::shorten_line(last.text));
    let has_own_boundary = first.heading_level.is_some() || first.text.trim_start().starts_with('<');
    let is_under_restriction = structure.list_enclosing_headings(last_index).into_iter().any(|index| {
        let heading = &structure.lines[index];
        let ends_heading = first.heading_level.is_some_and(|level| Some(level) <= heading.heading_level);
        let keywords = Keywords::find(heading.text);
        (keywords.has(Untrusted) && !ends_heading) || (keywords.has_any(&[Directive, Example]) && !has_own_boundary)
    });
    // A record after "Banned customers:" and its list would read as one more entry.
    let last_paragraph = &structure.lines[structure.find_paragraph(last_index).start..=last_index];
    let extends_list = !has_own_boundary
        && last_paragraph.iter().rfind(|line| layout::is_lead_in(line.text)).is_some_and(|lead_in| {
            let keywords = Keywords::find(lead_in.text);
            keywords.has(Example) || (keywords.has(Directive) && keywords.names_data() && !keywords.has(Instruction))
        });
    // Varying text at the end has no closing marker, so an appended section would share its label.
    let varying_count = structure.lines[..=last_index].iter().rev().take_while(|line| !line.is_stable()).count();
    let is_in_untrusted_text = varying_count > 0
        && last_index
            .checked_sub(varying_count)
            .is_some_and(|label| Keywords::find(structure.lines[label].text).has(Untrusted));
    !(structure.has_unclosed_fence
        || opens_block
        || announces_text
        || is_under_restriction
        || extends_list
        || is_in_untrusted_text)
}
