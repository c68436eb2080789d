//! The description of one section, as it is recorded in a turn.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

/// Whole lines of a system prompt that hold data and can be read alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptSection {
    /// Its heading, tag, lead-in or first key. This is the client's text, so code that displays it must escape it.
    pub name: String,
    pub kind: SectionKind,
    #[serde(rename = "bytes")]
    pub byte_range: Range<usize>,
    /// Its first and last line numbers, starting at 1.
    #[serde(rename = "lines")]
    pub line_numbers: RangeInclusive<usize>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr, strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SectionKind {
    /// Fields, a table, JSON, or sentences that state facts.
    Record,
    /// Retrieved documents, memories or other quoted text.
    Documents,
    Clock,
}
