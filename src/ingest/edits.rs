//! Classifies an edit to one message of the history.

use std::collections::HashSet;

use super::config::ChangeDetectionConfig;
use super::message_text::{extract_text_if_plain, join_text_parts};
use crate::dialect::{ContentPart, read};
use crate::text::{self, DifferenceKind, TextDifference};
use crate::transcript::{Cause, Role, WireMessage};

/// The maximum length of a built-in placeholder for a pruned tool result.
const MAX_PLACEHOLDER_BYTES: usize = 200;
/// A built-in placeholder contains one of these words.
const PRUNING_WORDS: [&str; 8] =
    ["cleared", "pruned", "omitted", "elided", "truncated", "compacted", "trimmed", "to save"];
/// A built-in placeholder of more than one word also names what was pruned, with one of these words.
const PRUNED_OBJECT_WORDS: [&str; 9] =
    ["result", "output", "content", "context", "response", "observation", "lines", "char", "token"];
/// Substrings which indicate that text was removed because the model must not see it.
const REDACTION_MARKERS: [&str; 12] = [
    "redact",
    "***",
    "secret",
    "sensitive",
    "confidential",
    "priva",
    "policy",
    "pii",
    "personal",
    "credential",
    "password",
    "security",
];
/// Substrings that indicate a redaction inside a line, but may also occur in a pruning placeholder.
const MASK_MARKERS: [&str; 8] = ["xxxx", "█", "••", "removed", "hidden", "masked", "withheld", "omitted"];

/// Returns the cause of the edit from `old` to `new`, and the changed lines if a prompt update can
/// describe it. Any edit that fits no more specific cause is `Cause::MessageEdited`.
pub fn classify_edit(
    old: &WireMessage,
    new: &WireMessage,
    config: ChangeDetectionConfig,
) -> (Cause, Vec<TextDifference>) {
    let generic_edit = (Cause::MessageEdited, Vec::new());
    if old.role() != new.role() || old.role() == Role::Assistant {
        return generic_edit;
    }
    let (old_text, old_parts) = split_text_from_other_parts(old);
    let (new_text, new_parts) = split_text_from_other_parts(new);
    if old_parts != new_parts {
        let is_same_or_pruned = |(old, new)| old == new || is_pruned_result(old, new, config.pruned_placeholders);
        let is_pruned = old_text == new_text
            && old_parts.len() == new_parts.len()
            && old_parts.iter().zip(&new_parts).all(is_same_or_pruned);
        return if is_pruned { (Cause::ResultPruned, Vec::new()) } else { generic_edit };
    }

    let differences = text::compare_texts(&old_text, &new_text, config.volatile);
    if differences.is_empty() {
        return generic_edit;
    }
    if differences.iter().all(|difference| matches!(difference.kind, DifferenceKind::Nonce | DifferenceKind::Volatile))
    {
        return (Cause::VolatileValue, differences);
    }
    let has_only_clock_changes = differences.iter().all(|difference| difference.kind <= DifferenceKind::Volatile);
    if old.role() == Role::System && has_only_clock_changes {
        return (Cause::Clock, differences);
    }

    let (old_blocks, old_other_lines) = split_tagged_blocks(&old_text);
    let (new_blocks, new_other_lines) = split_tagged_blocks(&new_text);
    if old_other_lines != new_other_lines || old_blocks == new_blocks || differences.iter().any(is_redaction) {
        return generic_edit;
    }
    // In a user's message, only a tagged block is the client's own text. A time outside one is the user's.
    if has_only_clock_changes {
        return (Cause::Clock, differences);
    }
    let old_blocks: HashSet<_> = old_blocks.into_iter().collect();
    let has_only_removals = new_blocks.iter().all(|block| old_blocks.contains(block));
    (if has_only_removals { Cause::ReminderMoved } else { Cause::BlockRewritten }, differences)
}

/// Whether the user message `new` is `old` without its last lines, and `newest` now ends with those
/// lines. Some clients move an untagged reminder to the newest message in this way.
pub fn is_untagged_reminder_move(old: &WireMessage, new: &WireMessage, newest: &WireMessage) -> bool {
    let extract_user_text = |message: &WireMessage| match message.role() {
        Role::User => extract_text_if_plain(message),
        _ => None,
    };
    let (Some(old_text), Some(new_text)) = (extract_user_text(old), extract_user_text(new)) else { return false };
    let Some(suffix) = old_text.strip_prefix(new_text.trim_end()) else { return false };
    let starts_on_new_line = suffix.trim_start_matches([' ', '\r']).starts_with('\n');
    let reminder = suffix.trim();
    starts_on_new_line
        && !reminder.is_empty()
        && extract_user_text(newest).is_some_and(|text| text.trim_end().ends_with(reminder))
}

/// Whether `difference` masks text: some marker occurs more often in the new text than in the old.
pub fn is_redaction(difference: &TextDifference) -> bool {
    let (old, new) = (difference.old_excerpt.to_lowercase(), difference.new_excerpt.to_lowercase());
    let mut markers = REDACTION_MARKERS.iter().chain(&MASK_MARKERS);
    !old.is_empty() && markers.any(|marker| new.matches(marker).count() > old.matches(marker).count())
}

fn split_text_from_other_parts(message: &WireMessage) -> (String, Vec<ContentPart>) {
    let mut parts = read::read_neutral_content(message).parts;
    let text = join_text_parts(&parts);
    parts.retain(|part| !matches!(part, ContentPart::Text(_)));
    (text, parts)
}

/// Returns the tagged blocks of `text`, and the non-empty lines outside them. Indentation can be
/// significant, so lines are not trimmed individually.
fn split_tagged_blocks(text: &str) -> (Vec<&str>, Vec<&str>) {
    let (mut blocks, mut gaps, mut gap_start) = (Vec::new(), Vec::new(), 0);
    for (_, range) in text::find_tagged_blocks(text) {
        gaps.push(&text[gap_start..range.start]);
        gap_start = range.end;
        blocks.push(&text[range]);
    }
    gaps.push(&text[gap_start..]);
    let other_lines = gaps.into_iter().flat_map(|gap| gap.trim().lines()).filter(|line| !line.is_empty());
    (blocks, other_lines.collect())
}

/// Whether `new` is the tool result `old` with its whole content replaced by a placeholder.
fn is_pruned_result(old: &ContentPart, new: &ContentPart, declared_placeholders: &[String]) -> bool {
    let (ContentPart::Result(old), ContentPart::Result(new)) = (old, new) else { return false };
    let [ContentPart::Text(json)] = &new.parts[..] else { return false };
    let text = json.to_text().unwrap_or_default();
    let text = text.trim();
    let is_declared = declared_placeholders.iter().any(|placeholder| placeholder.trim() == text);
    old.call_id == new.call_id && (is_declared || is_builtin_placeholder(text))
}

/// Whether `text` is one short line in brackets that says it was pruned, such as `[Old result cleared]`.
fn is_builtin_placeholder(text: &str) -> bool {
    let is_bracketed_line =
        text.starts_with(['[', '(', '<']) && text.ends_with([']', ')', '>']) && !text.contains('\n');
    if text.len() > MAX_PLACEHOLDER_BYTES || !is_bracketed_line {
        return false;
    }
    let lowercase = text.to_lowercase();
    let contains_any = |words: &[&str]| words.iter().any(|word| lowercase.contains(word));
    contains_any(&PRUNING_WORDS)
        && (!text.contains(' ') || contains_any(&PRUNED_OBJECT_WORDS))
        && !contains_any(&REDACTION_MARKERS)
}
