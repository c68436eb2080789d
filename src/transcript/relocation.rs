//! The recorded decision to move sections of data within a prompt.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{EventId, Repair, TurnReport};
pub use crate::text::{PromptSection, SectionKind};

/// How the preamble of a plan was derived from a preamble that the client sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relocation {
    /// The client's preamble. A later turn that reuses the plan describes its changes relative to this one.
    pub source_preamble_id: EventId,
    /// The indexes of the system messages that the sections were taken from. Their texts, joined with blank lines,
    /// are what the ranges of a section refer to.
    pub message_range: Range<usize>,
    pub sections: Vec<MovedSection>,
    /// The index of the planned message whose prompt update holds the sections for `NewestMessage`.
    pub carrier_index: Option<usize>,
    /// The indexes of the client's system messages that held nothing but sections.
    pub removed_messages: Vec<usize>,
    /// The message index and block index of each content block that held nothing but sections.
    pub removed_blocks: Vec<(usize, usize)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MovedSection {
    #[serde(flatten)]
    pub section: PromptSection,
    pub destination: SectionDestination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SectionDestination {
    SystemEnd,
    /// A system message next to the newest user message or tool result.
    NewestMessage,
}

impl TurnReport {
    /// Returns the sections that this request moved. A request that extends a relocated prompt moves none.
    pub fn get_newly_moved_sections(&self) -> &[MovedSection] {
        let relocation = self.relocation.as_ref().filter(|_| self.repairs.contains(&Repair::Relocation));
        relocation.map_or(&[], |relocation| &relocation.sections)
    }
}
