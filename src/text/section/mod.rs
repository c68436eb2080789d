//! Finds the sections of a system prompt that hold varying data, and that can be moved without changing its meaning.
//!
//! The caller says which lines vary. For each such line, `extent` lists the ranges that may be its section, `content`
//! accepts only those that are data, and `position` rejects those that depend on the text around them.

mod content;
mod extent;
mod keywords;
mod model;
mod position;
mod record;
mod structure;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::content::classify_content;
pub use self::model::{PromptSection, SectionKind};
use self::position::{DistantReferences, can_append, is_detachable};
use self::structure::{PromptLine, PromptStructure};
use super::volatile::find_nonces;

/// The number of varying lines for which a section is searched. It keeps the time linear in the size of the text.
const MAX_SEARCHES: usize = 32;

/// How often a line occurred in the latest variants of a system prompt. The order is from least to most often.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LineStability {
    /// The previous variant did not have the line.
    Unique,
    /// The previous variant had the line, but an earlier one did not.
    Recurring,
    Stable,
}

/// The movable sections of a text, up to the first unique line that cannot be moved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VaryingSections {
    /// In the order of the text.
    pub sections: Vec<PromptSection>,
    /// The size of the text that is the same for all variants once the sections are removed.
    pub shared_bytes: usize,
    /// The part of `shared_bytes` that follows the first section, and so is not shared in the original order.
    pub gained_bytes: usize,
    /// Whether the sections keep their meaning at the end of the text.
    pub can_append: bool,
}

pub fn find_varying_sections(text: &str, classify_line: impl Fn(&str) -> LineStability) -> VaryingSections {
    let structure = PromptStructure::parse(text, classify_line);
    let lines = &structure.lines;
    let Some(first_varying) = lines.iter().position(|line| !line.is_stable()) else {
        return VaryingSections::default();
    };
    let references = std::cell::LazyCell::new(|| DistantReferences::find(lines, |index| lines[index].is_stable()));

    let mut found: Vec<(Range<usize>, PromptSection)> = Vec::new();
    let (mut index, mut search_count) = (first_varying, 0);
    while index < lines.len() {
        if lines[index].is_stable() {
            index += 1;
            continue;
        }
        search_count += 1;
        let first_unmoved = found.last().map_or(0, |(range, _)| range.end);
        match find_section(&structure, index, first_unmoved, &references) {
            _ if search_count > MAX_SEARCHES => break,
            Some(section) => {
                index = section.0.end;
                found.push(section);
            }
            None if lines[index].stability == LineStability::Unique => break,
            None => {
                index += lines[index..].iter().take_while(|line| line.stability == LineStability::Recurring).count()
            }
        }
    }
    // A section that directly precedes varying text that stays may be only the first part of it.
    let mut shared_end = index;
    while let Some((range, _)) = found.pop_if(|(range, _)| range.end == shared_end && shared_end < lines.len()) {
        shared_end = range.start;
    }

    let is_moved = |index: &usize| found.iter().any(|(range, _)| range.contains(index));
    let count_bytes =
        |range: Range<usize>| range.filter(|index| !is_moved(index)).map(|index| lines[index].text.len()).sum();
    let (Some((first, _)), Some(last_unmoved)) = (found.first(), (0..lines.len()).rfind(|index| !is_moved(index)))
    else {
        return VaryingSections::default();
    };
    // Varying text that stays, such as a user's own rule, can refer to a section too.
    let varying_references = DistantReferences::find(lines, |index| !lines[index].is_stable() && !is_moved(&index));
    if found.iter().any(|(range, section)| varying_references.may_refer_to(section, range.end)) {
        return VaryingSections::default();
    }
    VaryingSections {
        shared_bytes: count_bytes(0..shared_end),
        gained_bytes: count_bytes(first.start..shared_end),
        can_append: can_append(&structure, last_unmoved, &lines[first.start]),
        sections: found.into_iter().map(|(_, section)| section).collect(),
    }
}

/// Returns the largest movable section that includes the line at `index`, with its line indexes.
fn find_section(
    structure: &PromptStructure,
    index: usize,
    first_unmoved: usize,
    references: &impl std::ops::Deref<Target = DistantReferences>,
) -> Option<(Range<usize>, PromptSection)> {
    // An upstream reads a nonce at a fixed position.
    let has_nonce = |line: &PromptLine| find_nonces(line.text).next().is_some();
    extent::list_candidates(structure, index, first_unmoved).into_iter().find_map(|range| {
        let lines = &structure.lines[range.clone()];
        let content = classify_content(lines).filter(|_| !lines.iter().any(has_nonce))?;
        if !is_detachable(structure, &range, &content, first_unmoved) {
            return None;
        }
        let byte_range = lines[0].offset..lines[lines.len() - 1].get_end_offset();
        let line_numbers = lines[0].number..=lines[lines.len() - 1].number;
        let section = PromptSection { name: content.name, kind: content.kind, byte_range, line_numbers };
        (!references.may_refer_to(&section, range.end)).then_some((range, section))
    })
}
