//! Compares two preambles, and classifies the changes to their tools and system text.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::message_text::extract_text_if_plain;
use super::preamble::{PreambleRef, are_pairwise_equal};
use crate::json::Object;
use crate::text::{self, DifferenceKind, TextDifference, VolatilePatterns};
use crate::transcript::{Cause, Change, PromptPosition, Tool, WireMessage};

/// System text counts as replaced if the removed text exceeds its new size divided by this.
const REPLACEMENT_SIZE_DIVISOR: usize = 3;
/// The keys of a system message that are not compared as attributes.
const NON_ATTRIBUTE_KEYS: [&str; 3] = ["content", "id", "type"];

/// The differences between an old and a new preamble.
#[derive(Clone, Debug, Default)]
pub struct PreambleDiff {
    pub tools: ToolDiff,
    pub system: SystemDiff,
}

#[derive(Clone, Debug, Default)]
pub struct ToolDiff {
    /// Indexes into the new tools.
    pub added: Vec<usize>,
    /// Indexes into the old tools.
    pub withdrawn: Vec<usize>,
    /// The old and new index of each tool that kept its name but changed its definition.
    pub changed: Vec<(usize, usize)>,
    /// The index of the first tool whose bytes differ. It is set only if the two lists differ in nothing
    /// but order and serialization.
    pub first_reordered_index: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct SystemDiff {
    /// The index of the first system message that differs.
    pub first_changed_index: usize,
    pub differences: Vec<TextDifference>,
    /// Something other than text changed, such as an image or a role. No prompt update can describe that.
    pub has_non_text_change: bool,
    /// The messages differ only in their JSON serialization.
    pub is_reserialized: bool,
    /// So much text was removed or rewritten that the new text is a different prompt.
    pub is_replacement: bool,
}

pub fn compare_preambles(old: PreambleRef, new: PreambleRef, volatile: &VolatilePatterns) -> PreambleDiff {
    PreambleDiff {
        tools: compare_tools(old.tools, new.tools),
        system: compare_system_text(old.system, new.system, volatile),
    }
}

pub fn compare_tools(old: &[Arc<Tool>], new: &[Arc<Tool>]) -> ToolDiff {
    // A tool with a credential is stored in redacted form, so its bytes cannot be compared.
    let is_unchanged = |old: &Tool, new: &Tool| {
        old.json == new.json || (old.has_credential && old.canonical_hash == new.canonical_hash)
    };
    let mut diff = ToolDiff::default();
    if are_pairwise_equal(old, new, is_unchanged) {
        return diff;
    }
    let unmatched_old = find_unmatched_tools(old, new);
    let mut old_index_by_name: HashMap<_, _> = unmatched_old.iter().map(|&index| (&old[index].name, index)).collect();
    for new_index in find_unmatched_tools(new, old) {
        match old_index_by_name.remove(&new[new_index].name) {
            Some(old_index) => diff.changed.push((old_index, new_index)),
            None => diff.added.push(new_index),
        }
    }
    let changed_old: HashSet<_> = diff.changed.iter().map(|&(old_index, _)| old_index).collect();
    diff.withdrawn = unmatched_old.into_iter().filter(|index| !changed_old.contains(index)).collect();
    if diff.has_same_tools() {
        diff.first_reordered_index = Some(old.iter().zip(new).take_while(|(old, new)| old.json == new.json).count());
    }
    diff
}

/// Returns the indexes of the `tools` that have no equivalent in `others`.
fn find_unmatched_tools(tools: &[Arc<Tool>], others: &[Arc<Tool>]) -> Vec<usize> {
    let other_hashes: HashSet<_> = others.iter().map(|tool| tool.canonical_hash).collect();
    (0..tools.len()).filter(|&index| !other_hashes.contains(&tools[index].canonical_hash)).collect()
}

pub fn compare_system_text(
    old: &[Arc<WireMessage>],
    new: &[Arc<WireMessage>],
    volatile: &VolatilePatterns,
) -> SystemDiff {
    let is_equivalent = |(old, new): &(&Arc<WireMessage>, &Arc<WireMessage>)| old.is_equivalent_to(new);
    let prefix_len = old.iter().zip(new).take_while(is_equivalent).count();
    if prefix_len == old.len() && prefix_len == new.len() {
        let is_reserialized = !are_pairwise_equal(old, new, WireMessage::is_identical_to);
        return SystemDiff { is_reserialized, ..SystemDiff::default() };
    }
    let suffix_len =
        old[prefix_len..].iter().rev().zip(new[prefix_len..].iter().rev()).take_while(is_equivalent).count();
    let old_changed = &old[prefix_len..old.len() - suffix_len];
    let new_changed = &new[prefix_len..new.len() - suffix_len];
    let differences = match (join_plain_text(old_changed), join_plain_text(new_changed)) {
        (Some(old_text), Some(new_text)) if have_same_attributes(old_changed, new_changed) => {
            text::compare_texts(&old_text, &new_text, volatile)
        }
        _ => Vec::new(),
    };

    let instruction_changes = differences.iter().filter(|difference| difference.kind > DifferenceKind::Volatile);
    let removed_bytes: usize = instruction_changes.map(|difference| difference.old_excerpt.len()).sum();
    let new_bytes: usize = new.iter().map(|message| message.metadata.prompt_bytes as usize).sum();
    SystemDiff {
        first_changed_index: prefix_len,
        has_non_text_change: differences.is_empty(),
        differences,
        is_reserialized: false,
        is_replacement: removed_bytes > new_bytes / REPLACEMENT_SIZE_DIVISOR,
    }
}

/// Joins the text of `messages` with newlines. Returns `None` if any of them has a part that is not text.
fn join_plain_text(messages: &[Arc<WireMessage>]) -> Option<String> {
    let texts: Option<Vec<_>> = messages.iter().map(|message| extract_text_if_plain(message)).collect();
    Some(texts?.join("\n"))
}

/// Whether the messages agree in their attributes, such as `role` and `name`. Lists of different lengths
/// cannot be paired, so each message must then have a role and no other attribute.
fn have_same_attributes(old: &[Arc<WireMessage>], new: &[Arc<WireMessage>]) -> bool {
    if old.len() == new.len() {
        return old.iter().map(extract_attributes).eq(new.iter().map(extract_attributes));
    }
    old.iter().chain(new).all(|message| extract_attributes(message).iter().count() == 1)
}

/// Returns the members of a system message other than its content, such as `role` and `name`.
pub fn extract_attributes(message: &Arc<WireMessage>) -> Object {
    let json = message.to_json();
    // In a dialect with item lists, a system message is a list of one item.
    let mut members = json.to_elements().pop().unwrap_or(json).to_object();
    members
        .retain(|key, value| !value.is_null_or_empty() && !NON_ATTRIBUTE_KEYS.iter().any(|name| key.equals_str(name)));
    members
}

/// Returns the cause under which a difference of this `kind` in system text is reported.
pub fn classify_difference(kind: DifferenceKind) -> Cause {
    match kind {
        DifferenceKind::Clock => Cause::Clock,
        DifferenceKind::Nonce | DifferenceKind::Volatile => Cause::VolatileValue,
        DifferenceKind::Added => Cause::SystemLineAdded,
        DifferenceKind::Withdrawn => Cause::SystemLineWithdrawn,
        DifferenceKind::Rewritten => Cause::SystemRewritten,
    }
}

impl ToolDiff {
    /// Whether both lists have the same tools, in any order.
    pub fn has_same_tools(&self) -> bool {
        self.added.is_empty() && self.withdrawn.is_empty() && self.changed.is_empty()
    }

    /// Returns one change for each cause, at the first tool with that cause, in prompt order.
    fn to_changes(&self) -> Vec<Change> {
        let build_change = |index, old_index: Option<usize>, cause| Change {
            position: PromptPosition::Tool(index),
            previous_position: old_index.map(PromptPosition::Tool),
            cause,
            is_repaired: false,
        };
        let candidates = [
            self.withdrawn.first().map(|&index| build_change(index, Some(index), Cause::ToolWithdrawn)),
            self.changed.first().map(|&(old_index, index)| build_change(index, Some(old_index), Cause::ToolChanged)),
            self.added.first().map(|&index| build_change(index, None, Cause::ToolAdded)),
            self.first_reordered_index.map(|index| build_change(index, Some(index), Cause::ToolsReordered)),
        ];
        let mut changes: Vec<_> = candidates.into_iter().flatten().collect();
        changes.sort_by_key(|change| change.position);
        changes
    }
}

impl SystemDiff {
    /// Whether only text changed, and no difference is more severe than `max_kind`.
    pub fn is_limited_to(&self, max_kind: DifferenceKind) -> bool {
        !self.has_non_text_change && self.differences.iter().all(|difference| difference.kind <= max_kind)
    }

    /// Returns each cause once, in order of first occurrence.
    fn list_causes(&self) -> Vec<Cause> {
        if self.is_reserialized {
            return vec![Cause::Respelled];
        }
        // A different prompt is one change, although its line diff also has additions and removals.
        let is_rewritten = self.differences.iter().any(|difference| difference.kind == DifferenceKind::Rewritten);
        if self.has_non_text_change || (self.is_replacement && is_rewritten) {
            return vec![Cause::SystemRewritten];
        }
        let mut causes = Vec::new();
        for cause in self.differences.iter().map(|difference| classify_difference(difference.kind)) {
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        causes
    }
}

impl PreambleDiff {
    /// Whether nothing changed except clocks, volatile values, serialization and tool order.
    pub fn has_only_volatile_changes(&self) -> bool {
        self.tools.has_same_tools() && self.system.is_limited_to(DifferenceKind::Volatile)
    }

    /// Whether the new preamble has all the tools and instructions of the old one.
    pub fn is_additive(&self) -> bool {
        self.tools.withdrawn.is_empty()
            && self.tools.changed.is_empty()
            && self.system.is_limited_to(DifferenceKind::Added)
    }

    /// Returns one change for each cause, in prompt order.
    pub fn to_changes(&self) -> Vec<Change> {
        let mut changes = self.tools.to_changes();
        let position = PromptPosition::System(self.system.first_changed_index);
        for cause in self.system.list_causes() {
            changes.push(Change { position, previous_position: Some(position), cause, is_repaired: false });
        }
        changes
    }
}
