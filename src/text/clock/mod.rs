//! Decides whether two versions of a line differ only in clocks.
//!
//! A *clock* is a timestamp (`timestamp`) that advanced by a week at most (`datetime`) and that
//! represents the current time according to its label (`label`) and the text around it (`context`).

mod context;
mod datetime;
mod fields;
mod label;
mod record;
mod timestamp;

use super::document::PromptDocument;
use super::layout::{self, TextSpan};
use super::vocabulary::{WordRole, contains_role, tokenize};
use context::{Confidence, TimestampLocation};
use datetime::TimeAdvance;
use timestamp::{find_timestamps, split_around_timestamps};

/// A line with more changed timestamps than this is a data table.
const MAX_CLOCKS_PER_LINE: usize = 12;
/// A longer line says more than the current time.
const MAX_STATEMENT_BYTES: usize = 160;

/// A summary of how the clocks in one line changed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TimestampChange {
    pub has_date_advanced: bool,
    /// A time without a date moved backward. It is a clock only if a date in the same text advanced.
    pub has_backward_time: bool,
    /// A timestamp was accepted with only a generic label, or with none.
    pub has_low_confidence: bool,
    /// The byte offset in the new line of the first timestamp that changed.
    pub first_offset: Option<usize>,
}

/// Returns `None` unless `old` and `new` differ, and differ only in clocks. `new` is the text of
/// `line` in `document`, possibly with volatile values masked.
pub(super) fn detect_clock_change(
    old: &str,
    new: &str,
    document: &PromptDocument,
    line: TextSpan,
) -> Option<TimestampChange> {
    let [old_spans, new_spans] = if layout::is_long_line(new) {
        layout::split_changed_sentences(old, new)
    } else {
        [old, new].map(|text| vec![TextSpan { offset: 0, text }])
    };
    if old_spans.len() != new_spans.len() {
        return None;
    }
    let mut change = TimestampChange::default();
    let mut clock_count = 0;
    for (old_span, new_span) in old_spans.iter().zip(&new_spans).filter(|(old, new)| old.text != new.text) {
        let new_tokens = tokenize(new_span.text);
        let old_timestamps = find_timestamps(&tokenize(old_span.text));
        let new_timestamps = find_timestamps(&new_tokens);
        let old_surrounding_text = split_around_timestamps(old_span.text, &old_timestamps);
        if old_surrounding_text != split_around_timestamps(new_span.text, &new_timestamps) {
            return None;
        }
        for (index, (old_timestamp, new_timestamp)) in old_timestamps.iter().zip(&new_timestamps).enumerate() {
            if old_span.text[old_timestamp.byte_range.clone()] == new_span.text[new_timestamp.byte_range.clone()] {
                continue;
            }
            clock_count += 1;
            if clock_count > MAX_CLOCKS_PER_LINE {
                return None;
            }
            let advance = old_timestamp.value.classify_advance(&new_timestamp.value)?;
            let is_at_text_start = line.offset + new_span.offset == 0;
            let label = label::parse_label(&new_tokens, &new_timestamps, index, is_at_text_start)?;
            let (prefix, suffix) = new.split_at(new_span.offset + new_timestamp.byte_range.start);
            let location = TimestampLocation { document, line, prefix, suffix };
            let confidence = location.assess_label(label, new_timestamp.value.is_ambiguous())?;
            change.has_low_confidence |= confidence == Confidence::Low;
            change.first_offset.get_or_insert(prefix.len());
            change.has_date_advanced |= advance == TimeAdvance::LaterDate;
            change.has_backward_time |= advance == TimeAdvance::EarlierTimeOfDay;
        }
    }
    (clock_count > 0).then_some(change)
}

/// Whether `line` is one short sentence or field with a timestamp that it explicitly labels as the present.
pub(super) fn states_current_time(line: &str) -> bool {
    if line.len() > MAX_STATEMENT_BYTES || layout::split_sentences(TextSpan { offset: 0, text: line }).len() > 1 {
        return false;
    }
    let tokens = tokenize(line);
    let timestamps = find_timestamps(&tokens);
    !timestamps.is_empty()
        && (contains_role(&tokens, WordRole::Present) || contains_role(&tokens, WordRole::ItIs))
        && label::parse_label(&tokens, &timestamps, 0, true).is_some()
}
