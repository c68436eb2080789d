//! The user's settings for classifying changes.

use crate::text::VolatilePatterns;
use crate::transcript::{DeclaredPatterns, Transcript, Turn};

/// What the user declared about the changes that their clients make.
#[derive(Clone, Copy, Debug)]
pub struct ChangeDetectionConfig<'a> {
    /// Values and tagged blocks that may change without changing the instructions.
    pub volatile: &'a VolatilePatterns,
    /// Texts that replace a pruned tool result, in addition to the built-in patterns.
    pub pruned_placeholders: &'a [String],
}

impl ChangeDetectionConfig<'_> {
    /// Returns the settings in the form that a turn's report records, or `None` if nothing is declared.
    pub(crate) fn to_patterns(self) -> Option<Box<DeclaredPatterns>> {
        let patterns = DeclaredPatterns {
            volatile_values: self.volatile.value_patterns(),
            volatile_tags: self.volatile.tag_names().to_vec(),
            pruned_placeholders: self.pruned_placeholders.to_vec(),
        };
        (patterns != DeclaredPatterns::default()).then(|| Box::new(patterns))
    }
}

/// The settings that the server had when a stored conversation started.
#[derive(Default)]
pub struct RecordedConfig {
    volatile: VolatilePatterns,
    pruned_placeholders: Vec<String>,
}

impl RecordedConfig {
    /// Reads the settings from the first turn of the conversation that `turn` belongs to.
    pub fn from_turn(transcript: &Transcript, turn: &Turn) -> Self {
        let root_turn = transcript.get_turn(turn.lineage.root_turn_id).map_or(turn, |root| root);
        let Some(patterns) = &root_turn.report.declared_patterns else { return Self::default() };
        Self {
            // The server compiled these patterns before it recorded them.
            volatile: VolatilePatterns::new(&patterns.volatile_values, &patterns.volatile_tags).unwrap_or_default(),
            pruned_placeholders: patterns.pruned_placeholders.clone(),
        }
    }

    pub fn as_config(&self) -> ChangeDetectionConfig<'_> {
        ChangeDetectionConfig { volatile: &self.volatile, pruned_placeholders: &self.pruned_placeholders }
    }
}
