//! The prefix index: what one tenant has sent to one upstream account and model. It holds hashes, sizes and times.
//!
//! Each accepted turn yields one [`PrefixObservation`], and the index is a fold of the observations. To track something
//! new, add a member to both types, and fold it in [`PrefixIndex::observe`].

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    PreambleSample, PreambleSet, PromptRecord, PromptSet, ReadRates, SavedPrefixes, TemplateObservation, Templates,
    WriteOutcomes,
};
use crate::transcript::{Digest, EntryLifetime, EventId, SessionId};

/// What one accepted turn adds to the index. It is stored as JSON, so a new member needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrefixObservation {
    pub turn_id: EventId,
    pub sent_at: Timestamp,
    #[serde(default, skip_serializing_if = "EntryLifetime::is_default")]
    pub lifetime: EntryLifetime,
    pub cache_id: Digest,
    /// The planned prompt.
    pub projected: PromptRecord,
    #[serde(default)]
    pub direct: DirectRecord,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved: Option<SavedPrefixes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcomes: Option<WriteOutcomes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<TemplateObservation>,
    /// `None` if the parent turn sent the same preamble.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preamble: Option<PreambleSample>,
}

/// The prompt that the client would have sent without refrain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DirectRecord {
    /// refrain issued the request itself.
    #[default]
    Absent,
    /// It equals the planned prompt.
    Same,
    Different(PromptRecord),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PrefixIndex {
    /// The planned prompts. In `observe` mode, those that `faithful` mode would have sent.
    pub projected: PromptSet,
    /// The clients' own prompts, which the cache would hold without refrain.
    pub direct: PromptSet,
    pub read_rates: ReadRates,
    pub templates: Templates,
    pub preambles: PreambleSet,
}

impl PrefixIndex {
    /// Adds a turn of the session `session_id`.
    pub fn observe(&mut self, observation: &PrefixObservation, session_id: SessionId) {
        self.projected.insert(&observation.projected, observation.saved.as_ref(), observation, session_id);
        match &observation.direct {
            DirectRecord::Absent => {}
            DirectRecord::Same => self.direct.insert(&observation.projected, None, observation, session_id),
            DirectRecord::Different(record) => self.direct.insert(record, None, observation, session_id),
        }
        if let Some(outcomes) = &observation.outcomes {
            self.read_rates.observe(outcomes, session_id);
        }
        if let Some(template) = &observation.template {
            self.templates.observe(template, session_id);
        }
        self.preambles.observe(observation, session_id);
    }

    /// Removes the hashes that came from the sessions for which `is_deleted` is true.
    pub fn remove_sessions(&mut self, is_deleted: impl Fn(SessionId) -> bool) {
        self.projected.remove_sessions(&is_deleted);
        self.direct.remove_sessions(&is_deleted);
        self.read_rates.remove_sessions(&is_deleted);
        self.templates.remove_sessions(&is_deleted);
        self.preambles.remove_sessions(&is_deleted);
    }
}
