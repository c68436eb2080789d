//! Aligns two versions of a text and classifies the lines that differ.

use std::collections::BTreeSet;
use std::ops::Range;

use similar::{Algorithm, DiffTag, capture_diff_slices};

use super::addition;
use super::affix::{common_prefix_length, common_suffix_length};
use super::clock::{self, TimestampChange};
use super::difference::{DifferenceKind, TextDifference};
use super::layout::{self, TextSpan};
use super::version::{LineRun, TextVersion};
use super::volatile::{VolatilePatterns, find_nonces, mask_ranges};

/// If more lines than this lie between the first and the last structural change, they count as one rewrite.
const MAX_DIFF_LINES: usize = 8192;
/// The search for updated lines in a hunk may read `PAIRING_BASE_BYTES` plus `PAIRING_PASSES` times the hunk's size.
const PAIRING_BASE_BYTES: usize = 32 << 10;
const PAIRING_PASSES: usize = 4;
/// After this many differences, no clock is detected and no excerpt is built. Both search the text above a line.
const MAX_ANALYZED_DIFFERENCES: usize = 256;

/// Returns the differences between `old` and `new` in text order, in nearly linear time.
///
/// Changes to blank lines and trailing whitespace are ignored if there is another difference.
/// Otherwise they produce one `Rewritten` with empty excerpts, so the result is empty only if the
/// texts are equal.
pub fn compare_texts(old: &str, new: &str, volatile: &VolatilePatterns) -> Vec<TextDifference> {
    if old == new {
        return Vec::new();
    }
    let mut differ = TextDiffer {
        old: TextVersion::new(old, volatile),
        new: TextVersion::new(new, volatile),
        volatile,
        differences: Vec::new(),
        has_date_advanced: false,
        backward_time_indexes: Vec::new(),
    };
    let (old_remainder, new_remainder) = differ.compare_line_by_line();
    differ.diff_ranges(old_remainder, new_remainder);
    differ.finish()
}

/// How a line differs from its old version, if it only has newer values or appended sentences.
#[derive(Default)]
struct LineUpdate {
    differences: Vec<TextDifference>,
    timestamp_change: TimestampChange,
}

struct TextDiffer<'a> {
    old: TextVersion<'a>,
    new: TextVersion<'a>,
    volatile: &'a VolatilePatterns,
    differences: Vec<TextDifference>,
    has_date_advanced: bool,
    /// The indexes in `differences` of times of day that moved backward. They are clocks only if
    /// `has_date_advanced` is set.
    backward_time_indexes: Vec<usize>,
}

impl<'a> TextDiffer<'a> {
    /// The fast path: skips equal bytes and records updated lines up to the first other change.
    /// Returns the remaining range of each text, in whole lines and without the common suffix.
    fn compare_line_by_line(&mut self) -> (Range<usize>, Range<usize>) {
        let (old, new) = (self.old.text, self.new.text);
        let (mut old_offset, mut new_offset) = (0, 0);
        loop {
            let prefix_length = common_prefix_length(&old.as_bytes()[old_offset..], &new.as_bytes()[new_offset..]);
            let equal_lines_length = layout::find_line_start(&old[old_offset..], prefix_length);
            old_offset += equal_lines_length;
            new_offset += equal_lines_length;
            let Some(old_line) = layout::split_lines(old, old_offset..old.len()).next() else { break };
            let Some(new_line) = layout::split_lines(new, new_offset..new.len()).next() else { break };
            if old_line.text != new_line.text {
                let Some(update) = self.match_update(old_line, new_line) else { break };
                self.record_update(update);
            }
            (old_offset, new_offset) = (old_line.range().end, new_line.range().end);
        }
        let suffix_length = common_suffix_length(&old.as_bytes()[old_offset..], &new.as_bytes()[new_offset..]);
        let first_newline = memchr::memchr(b'\n', &old.as_bytes()[old.len() - suffix_length..]);
        let equal_lines_length = first_newline.map_or(0, |newline| suffix_length - newline);
        (old_offset..old.len() - equal_lines_length, new_offset..new.len() - equal_lines_length)
    }

    /// Runs a line diff on the two ranges and records the differences of each hunk.
    fn diff_ranges(&mut self, old_range: Range<usize>, new_range: Range<usize>) {
        let old_lines: Vec<_> = layout::split_lines(self.old.text, old_range).collect();
        let new_lines: Vec<_> = layout::split_lines(self.new.text, new_range).collect();
        if old_lines.is_empty() || new_lines.is_empty() || old_lines.len() + new_lines.len() > MAX_DIFF_LINES {
            return self.record_replacement(&old_lines, &new_lines);
        }
        let collect_texts = |lines: &[TextSpan<'a>]| lines.iter().map(|line| line.text).collect::<Vec<_>>();
        for hunk in capture_diff_slices(Algorithm::Myers, &collect_texts(&old_lines), &collect_texts(&new_lines)) {
            if hunk.tag() != DiffTag::Equal {
                self.record_hunk(&old_lines[hunk.old_range()], &new_lines[hunk.new_range()]);
            }
        }
    }

    /// Pairs each old line with the first new line that updates it, and records the rest as replaced.
    fn record_hunk(&mut self, old_lines: &[TextSpan], mut new_lines: &[TextSpan]) {
        let hunk_bytes = self.old.slice_lines(old_lines).len() + self.new.slice_lines(new_lines).len();
        let mut remaining_bytes = PAIRING_BASE_BYTES + PAIRING_PASSES * hunk_bytes;
        let mut first_unrecorded = 0;
        for (old_index, &old_line) in old_lines.iter().enumerate() {
            for (new_index, &new_line) in new_lines.iter().enumerate() {
                remaining_bytes = remaining_bytes.saturating_sub(old_line.text.len() + new_line.text.len());
                if remaining_bytes == 0 {
                    break;
                }
                if let Some(update) = self.match_update(old_line, new_line) {
                    self.record_replacement(&old_lines[first_unrecorded..old_index], &new_lines[..new_index]);
                    self.record_update(update);
                    first_unrecorded = old_index + 1;
                    new_lines = &new_lines[new_index + 1..];
                    break;
                }
            }
        }
        self.record_replacement(&old_lines[first_unrecorded..], new_lines);
    }

    fn match_update(&self, old_line: TextSpan, new_line: TextSpan) -> Option<LineUpdate> {
        self.match_changed_values(old_line, new_line).or_else(|| self.match_appended_sentences(old_line, new_line))
    }

    /// Matches lines that differ only in nonces, declared values and clocks.
    fn match_changed_values(&self, old_line: TextSpan, new_line: TextSpan) -> Option<LineUpdate> {
        let (kind, timestamp_change) = self.classify_changed_values(old_line, new_line)?;
        let (old_excerpt, mut new_excerpt) = extract_changed_text(old_line, new_line);
        if kind != DifferenceKind::Nonce {
            new_excerpt = self.new.quote_with_outline(new_line, &new_excerpt);
        }
        let mut difference = TextDifference::new(kind, old_excerpt, new_excerpt, self.new.find_outermost_tag(new_line));
        difference.may_be_user_data = kind == DifferenceKind::Volatile || timestamp_change.has_low_confidence;
        Some(LineUpdate { differences: vec![difference], timestamp_change })
    }

    fn classify_changed_values(
        &self,
        old_line: TextSpan,
        new_line: TextSpan,
    ) -> Option<(DifferenceKind, TimestampChange)> {
        let detect_clocks = |old_text: &str, new_text: &str| {
            if self.differences.len() >= MAX_ANALYZED_DIFFERENCES {
                return None;
            }
            clock::detect_clock_change(old_text, new_text, &self.new.document, new_line)
        };
        match (self.old.is_in_volatile_block(old_line), self.new.is_in_volatile_block(new_line)) {
            // Masking makes any two lines of a volatile block equal, so only a clock can pair them.
            (true, true) => {
                let change = detect_clocks(old_line.text, new_line.text)?;
                return (!change.has_backward_time).then_some((DifferenceKind::Clock, change));
            }
            (true, false) | (false, true) => return None,
            (false, false) => {}
        }

        let old_masked = self.old.mask_volatile_text(old_line, self.volatile);
        let new_masked = self.new.mask_volatile_text(new_line, self.volatile);
        if old_masked == new_masked {
            let mask_nonces = |line: TextSpan| mask_ranges(line.text, find_nonces(line.text));
            let kind = if mask_nonces(old_line) == mask_nonces(new_line) {
                DifferenceKind::Nonce
            } else {
                DifferenceKind::Volatile
            };
            return Some((kind, TimestampChange::default()));
        }
        if let Some(change) = detect_clocks(old_line.text, new_line.text) {
            let is_ambiguous = self.new.has_ambiguous_label(new_line, change.first_offset?);
            return (!is_ambiguous).then_some((DifferenceKind::Clock, change));
        }
        // The line may have both a changed declared value and a changed clock.
        if new_masked == new_line.text {
            return None;
        }
        Some((DifferenceKind::Volatile, detect_clocks(&old_masked, &new_masked)?))
    }

    /// Matches a line that repeats `old_line`, possibly with newer values, and then has more sentences.
    fn match_appended_sentences(&self, old_line: TextSpan, new_line: TextSpan) -> Option<LineUpdate> {
        if !layout::ends_sentence(old_line.text) || self.new.is_in_volatile_block(new_line) {
            return None;
        }
        let starts_new_sentence =
            |rest: &&str| rest.starts_with(char::is_whitespace) || old_line.text.ends_with(['。', '！', '？']);
        let (mut update, appended_text) = match new_line.text.strip_prefix(old_line.text).filter(starts_new_sentence) {
            Some(appended_text) => (LineUpdate::default(), appended_text),
            None => {
                let old_sentence_count = layout::split_sentences(old_line).len();
                let appended_offset = layout::split_sentences(new_line).get(old_sentence_count)?.offset;
                let (retained_text, appended_text) = new_line.text.split_at(appended_offset - new_line.offset);
                let retained_line = TextSpan { text: retained_text.trim_end(), ..new_line };
                (self.match_changed_values(old_line, retained_line)?, appended_text)
            }
        };
        let is_long = layout::is_long_line(new_line.text);
        let quote = if is_long { appended_text.trim_start() } else { new_line.text };
        let omits_introduction = is_long && addition::is_introduction(old_line.text);
        let excerpt = self.build_addition_excerpt(new_line, new_line, quote);
        let lacks_context = excerpt.is_none() || omits_introduction;
        let excerpt = excerpt.unwrap_or_else(|| quote.to_owned());
        let difference =
            TextDifference::new(DifferenceKind::Added, String::new(), excerpt, self.new.find_outermost_tag(new_line));
        update.differences.push(TextDifference { lacks_context, ..difference });
        Some(update)
    }

    fn record_update(&mut self, update: LineUpdate) {
        self.has_date_advanced |= update.timestamp_change.has_date_advanced;
        if update.timestamp_change.has_backward_time {
            self.backward_time_indexes.push(self.differences.len());
        }
        self.differences.extend(update.differences);
    }

    /// Records that `new_lines` replaced `old_lines`, with one difference for each tagged block.
    fn record_replacement(&mut self, old_lines: &[TextSpan], new_lines: &[TextSpan]) {
        let mut new_runs = self.new.group_into_runs(new_lines).into_iter().peekable();
        for old_run in self.old.group_into_runs(old_lines) {
            let is_replacement = |run: &LineRun| !old_run.is_volatile && !run.is_volatile && run.tag == old_run.tag;
            let difference = match new_runs.next_if(is_replacement) {
                Some(new_run) => self.describe_rewrite(old_run, new_run),
                None => self.describe_removal(old_run),
            };
            self.differences.push(difference);
        }
        for new_run in new_runs {
            self.differences.push(self.describe_addition(new_run));
        }
    }

    fn describe_rewrite(&self, old_run: LineRun, new_run: LineRun) -> TextDifference {
        let (old_excerpt, new_excerpt) = match (old_run.lines, new_run.lines) {
            (&[old_line], &[new_line]) => extract_changed_text(old_line, new_line),
            (old_lines, new_lines) => (self.old.slice_lines(old_lines).into(), self.new.slice_lines(new_lines).into()),
        };
        if new_excerpt.is_empty() {
            // Sentences were only removed from a long line.
            let old_excerpt = self.quote_removed_text(old_run.lines[0], &old_excerpt);
            return TextDifference::new(DifferenceKind::Rewritten, old_excerpt, new_excerpt, new_run.tag);
        }
        let new_excerpt = self.new.quote_with_parents(new_run.lines[0], &new_excerpt);
        TextDifference::new(DifferenceKind::Rewritten, old_excerpt, new_excerpt, new_run.tag)
    }

    fn describe_removal(&self, run: LineRun) -> TextDifference {
        let kind = if run.is_volatile { DifferenceKind::Volatile } else { DifferenceKind::Withdrawn };
        let excerpt = self.quote_removed_text(run.lines[0], self.old.slice_lines(run.lines));
        TextDifference {
            may_be_user_data: run.is_volatile,
            ..TextDifference::new(kind, excerpt, String::new(), run.tag)
        }
    }

    /// The parent of `first_line` is still in effect, so it is named in parentheses rather than quoted.
    fn quote_removed_text(&self, first_line: TextSpan, removed_text: &str) -> String {
        match layout::find_parents(self.old.text, first_line).first() {
            Some(parent) if !layout::is_heading(first_line.text) => {
                format!("(under \"{}\")\n{removed_text}", layout::shorten_line(parent).trim())
            }
            _ => removed_text.to_owned(),
        }
    }

    fn describe_addition(&self, run: LineRun) -> TextDifference {
        let (first_line, last_line) = (run.lines[0], run.lines[run.lines.len() - 1]);
        let added_text = self.new.slice_lines(run.lines);
        if run.is_volatile {
            let excerpt = self.new.quote_with_parents(first_line, added_text);
            let difference = TextDifference::new(DifferenceKind::Volatile, String::new(), excerpt, run.tag);
            return TextDifference { may_be_user_data: true, ..difference };
        }
        let affects_neighbors = self.new.affects_following_lines(run.lines) || self.new.starts_with_fragment(run.lines);
        let kind = if affects_neighbors { DifferenceKind::Rewritten } else { DifferenceKind::Added };
        let excerpt = self.build_addition_excerpt(first_line, last_line, added_text);
        let lacks_context = excerpt.is_none() || affects_neighbors;
        let mut excerpt = excerpt.unwrap_or_else(|| added_text.to_owned());
        excerpt.extend(self.new.describe_position(last_line));
        TextDifference { lacks_context, ..TextDifference::new(kind, String::new(), excerpt, run.tag) }
    }

    fn build_addition_excerpt(&self, first_line: TextSpan, last_line: TextSpan, added_text: &str) -> Option<String> {
        if self.differences.len() >= MAX_ANALYZED_DIFFERENCES {
            return None;
        }
        addition::build_excerpt(&self.new.document, first_line, last_line, added_text)
    }

    fn finish(mut self) -> Vec<TextDifference> {
        if !self.has_date_advanced {
            for &index in &self.backward_time_indexes {
                self.differences[index].kind = DifferenceKind::Rewritten;
            }
        }
        if self.differences.is_empty() {
            self.differences.push(TextDifference::new(DifferenceKind::Rewritten, String::new(), String::new(), None));
        }
        self.differences
    }
}

/// Returns the old and new excerpts: all of a short line, or the changed sentences of a long one.
fn extract_changed_text(old_line: TextSpan, new_line: TextSpan) -> (String, String) {
    if layout::is_long_line(new_line.text) {
        let [old, new] = layout::split_changed_sentences(old_line.text, new_line.text);
        let (removed, added): (Vec<_>, Vec<_>) = if old.len() == new.len() {
            let pairs = old.iter().zip(&new).map(|(old, new)| (old.text, new.text));
            pairs.filter(|(old, new)| old != new).unzip()
        } else {
            (subtract_sentences(&old, &new), subtract_sentences(&new, &old))
        };
        if !removed.is_empty() || !added.is_empty() {
            return (removed.join("\n"), added.join("\n"));
        }
    }
    (old_line.text.to_owned(), new_line.text.to_owned())
}

/// Returns the `sentences` that do not occur in `excluded`.
fn subtract_sentences<'a>(sentences: &[TextSpan<'a>], excluded: &[TextSpan]) -> Vec<&'a str> {
    let excluded: BTreeSet<_> = excluded.iter().map(|sentence| sentence.text).collect();
    sentences.iter().map(|sentence| sentence.text).filter(|text| !excluded.contains(text)).collect()
}
