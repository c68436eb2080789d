//! Analysis of prompt text: classified differences between two versions, the prompt updates that describe
//! them, tagged blocks, and byte-level comparison. This module imports nothing else from the crate.

mod addition;
mod affix;
mod clock;
mod diff;
mod difference;
mod document;
mod layout;
mod patch;
mod section;
mod tags;
mod update;
mod version;
mod vocabulary;
mod volatile;

pub use affix::{common_affix_lengths, common_prefix_length};
pub use diff::compare_texts;
pub use difference::{DifferenceKind, TextDifference};
pub use patch::{BytePatch, compute_patches};
pub use section::{LineStability, PromptSection, SectionKind, VaryingSections, find_varying_sections};
pub use tags::{find_tagged_blocks, split_leading_block};
pub use update::format_prompt_update;
pub use volatile::VolatilePatterns;

#[cfg(test)]
mod tests;
