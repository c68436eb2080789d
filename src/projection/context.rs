//! The inputs and the output of rendering one message.

use std::collections::BTreeSet;

use super::item::HistoryItem;
use super::omission::Omission;
use crate::json::Json;
use crate::profile::{CallIdRules, LateSystemSupport, ModelRules};
use crate::transcript::{Dialect, LearnedConstraint, Repair, Requirement, Turn};

/// Everything that rendering depends on, other than the message and its position.
pub(super) struct RenderContext<'a> {
    pub client: Dialect,
    pub dialect: Dialect,
    pub rules: &'a ModelRules,
    pub constraints: &'a BTreeSet<LearnedConstraint>,
    pub call_ids: CallIdRules,
    /// The upstream requires paired calls and results, and the request holds the whole history.
    pub pairs_calls: bool,
    /// A hash of the other fields, used as the render cache key.
    pub cache_key: u64,
}

/// A planned message, or the leading system text, in the upstream's dialect.
#[derive(Clone, Debug, Default)]
pub(super) struct RenderedMessage {
    pub items: Vec<HistoryItem>,
    /// The index in `items` of the message's own first item. A prompt update may precede it.
    pub first_item_index: usize,
    /// Every item and block has its original index, so the paths of the client's breakpoints are still valid.
    pub preserves_indexes: bool,
    pub call_count: usize,
    pub result_count: usize,
    /// Empty unless `RenderContext::pairs_calls` is set.
    pub call_index: CallIndex,
    pub adds_tools: bool,
    /// The reasoning effort that a translated system message selects.
    pub effort: Option<Json>,
    pub repairs: Vec<Repair>,
    pub omissions: Vec<Omission>,
    /// The message belongs to the user's newest input, whose parts are never replaced.
    pub is_newest_input: bool,
    /// System text only: the first item goes in a top-level field.
    pub is_system_top_level: bool,
    /// System text only: for each message, the index of its first item, or of its first block once merged.
    pub start_indexes: Vec<usize>,
}

/// The calls and results of one rendered message. It is cached with the message, so pairing parses no JSON.
#[derive(Clone, Debug, Default)]
pub(super) struct CallIndex {
    pub calls: Vec<IndexedCall>,
    /// The hash of each result's call id.
    pub result_hashes: Vec<u64>,
    /// The result is a built-in tool's. It has no text form, and may hold tool definitions or credentials.
    pub has_built_in_result: bool,
    /// The message has content that would separate a call from a later result.
    pub has_other_content: bool,
    /// The message refers to an item that the upstream stores, which may be a call or a result.
    pub has_item_reference: bool,
}

#[derive(Clone, Debug)]
pub(super) struct IndexedCall {
    pub id: Json,
    pub id_hash: u64,
    pub kind: CallKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallKind {
    Function,
    FreeForm,
    /// The result has a fixed shape with no text, so no placeholder can be written.
    BuiltIn,
}

impl<'a> RenderContext<'a> {
    pub fn new(turn: &Turn, rules: &'a ModelRules, constraints: &'a BTreeSet<LearnedConstraint>) -> Self {
        let (client, dialect) = (turn.request.dialect, turn.target.dialect);
        // An upstream that stores the history identifies calls by the ids that it issued.
        let is_stateful = turn.request.references_upstream_state();
        let call_ids = match is_stateful {
            true => CallIdRules::default(),
            false => merge_call_id_rules(&rules.wire.call_ids, dialect, client != dialect),
        };
        let pairs_calls = !is_stateful && rules.wire.requires.contains(&Requirement::PairedCalls);
        let mut key_input = vec![client as u8, dialect as u8, is_stateful.into()];
        // The other constraints affect rendering only through `rules`.
        key_input.extend(constraints.iter().filter_map(|constraint| match constraint {
            LearnedConstraint::Requires(requirement) => Some(*requirement as u8),
            LearnedConstraint::RefusesLateSystem => Some(u8::MAX),
            _ => None,
        }));
        let key = xxhash_rust::xxh3::xxh3_64_with_seed(&key_input, rules.fingerprint);
        Self { client, dialect, rules, constraints, call_ids, pairs_calls, cache_key: key }
    }

    pub fn requires(&self, requirement: Requirement) -> bool {
        self.rules.wire.requires.contains(&requirement)
    }

    /// Returns whether a refusal revealed `requirement`, whether or not the profile declares it too.
    pub fn has_learned(&self, requirement: Requirement) -> bool {
        self.constraints.contains(&LearnedConstraint::Requires(requirement))
    }

    pub fn is_translated(&self) -> bool {
        self.client != self.dialect
    }

    /// Returns whether a late system message would be refused, ignored, or replace the system prompt.
    pub fn rejects_late_system(&self) -> bool {
        let style = self.rules.late_system;
        self.constraints.contains(&LearnedConstraint::RefusesLateSystem)
            || matches!(style, LateSystemSupport::Refused | LateSystemSupport::Ignored | LateSystemSupport::Replaces)
            || (!self.dialect.spec().has_system_role && !style.is_honoured())
    }
}

impl RenderedMessage {
    pub fn record_repair(&mut self, repair: Repair, is_applied: bool) {
        if is_applied {
            self.repairs.push(repair);
        }
    }
}

/// Combines the call id rules of `profile` with those of the dialect that a request is translated to.
fn merge_call_id_rules(profile: &CallIdRules, dialect: Dialect, is_translated: bool) -> CallIdRules {
    let mut rules = profile.clone();
    rules.max_length = profile.max_length_by_dialect.get(&dialect).copied().or(profile.max_length);
    if let Some(limits) = dialect.spec().call_id_limits.filter(|_| is_translated) {
        rules.unique = true;
        rules.min_length.get_or_insert(1);
        rules.max_length.get_or_insert(limits.max_length);
        rules.punctuation = rules.punctuation.or(limits.punctuation.map(String::from));
    }
    rules
}
