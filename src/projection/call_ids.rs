//! Replaces the tool call ids that an upstream would refuse.
//!
//! A new id depends only on the old id and the preceding history, so it is the same in the call, in its result and
//! in every later request.

use std::collections::HashSet;

use super::context::RenderContext;
use super::item::HistoryItem;
use crate::json::{Json, Object};
use crate::profile::CallIdRules;
use crate::transcript::{Digest, Role, WireMessage};

const DEFAULT_ID_LENGTH: usize = 24;

/// Distinguishes the call ids of one assistant message from equal ids elsewhere in the history.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct IdScope {
    /// The number of assistant messages so far that repeated an id, including this one, or 0 if this one did not.
    number: u64,
    /// Set if the assistant message repeats an id within itself, so that only order pairs calls with results. It is
    /// the index, among that message's calls, of the first id in the message being rendered.
    position: Option<u64>,
}

impl IdScope {
    pub fn mix_into_key(self, key: u64) -> u64 {
        key ^ self.number ^ (self.position.map_or(0, |position| position + 1) << 32)
    }
}

/// Scans a history from its start for assistant messages that repeat a call id.
#[derive(Default)]
pub(super) struct DuplicateIdTracker {
    seen: HashSet<u64>,
    repeat_count: u64,
    current: IdScope,
}

impl DuplicateIdTracker {
    pub fn next_scope(&mut self, wire_message: &WireMessage) -> IdScope {
        let calls = &wire_message.metadata.call_id_hashes;
        if wire_message.role() == Role::Assistant && !calls.is_empty() {
            let previous_count = self.seen.len();
            self.seen.extend(calls);
            self.current = IdScope::default();
            if self.seen.len() - previous_count < calls.len() {
                self.repeat_count += 1;
                let has_internal_repeat = calls.iter().collect::<HashSet<_>>().len() < calls.len();
                self.current = IdScope { number: self.repeat_count, position: has_internal_repeat.then_some(0) };
            }
        }
        if matches!(wire_message.role(), Role::Assistant | Role::Tool) { self.current } else { IdScope::default() }
    }

    pub fn count_results(&mut self, results: usize) {
        if let Some(position) = &mut self.current.position {
            *position += results as u64;
        }
    }
}

/// Replaces the invalid or repeated ids in the calls or results of one message. Returns the number of ids in it.
pub(super) fn replace_ids(items: &mut [HistoryItem], id_scope: IdScope, context: &RenderContext) -> usize {
    let rules = &context.call_ids;
    // Without rules nothing is replaced, and only a translation uses the count.
    if *rules == CallIdRules::default() && !context.is_translated() {
        return 0;
    }
    let mut count = 0;
    let mut visit = |object: &mut Object, key: &str| {
        let Some(id) = object.get_text(key) else { return };
        if id_scope.number > 0 || !is_valid(&id, rules) {
            let new_id = derive_id(&id, id_scope.number, id_scope.position.map_or(0, |first| first + count), rules);
            object.set(key, Json::from_value(&new_id));
        }
        count += 1;
    };
    for item in items {
        item.edit(|item| context.dialect.format().visit_call_ids(item, &mut visit));
    }
    count as usize
}

fn is_valid(id: &str, rules: &CallIdRules) -> bool {
    let is_allowed = |character: char| {
        character.is_ascii_alphanumeric() || rules.punctuation.as_ref().is_none_or(|set| set.contains(character))
    };
    (rules.min_length.unwrap_or(0)..=rules.max_length.unwrap_or(usize::MAX)).contains(&id.len())
        && id.chars().all(is_allowed)
}

fn derive_id(id: &str, id_scope: u64, position: u64, rules: &CallIdRules) -> String {
    let digest = Digest::from_parts(&[id.as_bytes(), &id_scope.to_le_bytes(), &position.to_le_bytes()]);
    let length = DEFAULT_ID_LENGTH.max(rules.min_length.unwrap_or(0)).min(rules.max_length.unwrap_or(usize::MAX));
    digest.to_string().chars().cycle().take(length).collect()
}
