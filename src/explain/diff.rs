//! A diff of two texts, with only the changed lines, and only the changed part of a long line.

use similar::{Algorithm, DiffTag, capture_diff_slices};

use super::model::{DiffLine, DiffLineKind};
use crate::text::{common_affix_lengths, common_prefix_length};

/// The number of bytes that a truncated line shows before its first difference.
const CONTEXT_BYTES: usize = 40;

/// The limits on the size of one finding's diff.
#[derive(Clone, Copy)]
pub struct DiffLimits {
    max_lines: usize,
    /// The maximum number of consecutive removed or added lines that are shown.
    max_hunk_lines: usize,
    max_line_bytes: usize,
    /// The maximum number of lines that the Myers algorithm receives, because it can take quadratic time.
    max_aligned_lines: usize,
    /// The maximum number of messages or tools.
    pub(super) max_items: usize,
    /// The number of words that are shown of an added or removed message.
    pub(super) max_message_words: usize,
}

impl DiffLimits {
    pub const SHORT: Self = Self {
        max_lines: 24,
        max_hunk_lines: 6,
        max_line_bytes: 160,
        max_aligned_lines: 600,
        max_items: 3,
        max_message_words: 40,
    };

    /// Limits that only keep a browser responsive.
    pub const FULL: Self = Self {
        max_lines: 20_000,
        max_hunk_lines: 10_000,
        max_line_bytes: 1 << 20,
        max_aligned_lines: 10_000,
        max_items: 1000,
        max_message_words: usize::MAX,
    };

    pub(super) fn diff_lines(self, old: &str, new: &str) -> Vec<DiffLine> {
        let (prefix_bytes, suffix_bytes) = common_affix_lengths(old, new);
        let start = old[..prefix_bytes].rfind('\n').map_or(0, |offset| offset + 1);
        let suffix_bytes = old[old.len() - suffix_bytes..].find('\n').map_or(0, |offset| suffix_bytes - offset);
        let [old, new]: [Vec<&str>; 2] =
            [old, new].map(|text| text[start..text.len() - suffix_bytes].lines().collect());

        let mut diff = Vec::new();
        if old.len().min(new.len()) > self.max_aligned_lines && old.len() == new.len() {
            let differing = old.iter().zip(&new).filter(|(old, new)| old != new).take(self.max_lines);
            differing.for_each(|(old, new)| self.append_hunk(&[old], &[new], &mut diff));
        } else {
            let [old_head, new_head] = [&old, &new].map(|lines| &lines[..lines.len().min(self.max_aligned_lines)]);
            for operation in capture_diff_slices(Algorithm::Myers, old_head, new_head) {
                if operation.tag() != DiffTag::Equal {
                    self.append_hunk(&old[operation.old_range()], &new[operation.new_range()], &mut diff);
                }
            }
            if old.len().max(new.len()) > self.max_aligned_lines {
                diff.push(build_remark("… and more"));
            }
        }
        self.truncate_diff(diff)
    }

    pub(super) fn build_line(self, kind: DiffLineKind, text: &str) -> DiffLine {
        DiffLine { kind, text: self.truncate_line(text, 0) }
    }

    pub(super) fn truncate_diff(self, mut lines: Vec<DiffLine>) -> Vec<DiffLine> {
        if lines.len() > self.max_lines {
            lines.truncate(self.max_lines - 1);
            lines.push(build_remark("… and more"));
        }
        lines
    }

    fn append_hunk(self, old: &[&str], new: &[&str], diff: &mut Vec<DiffLine>) {
        for (kind, lines, other_lines) in [(DiffLineKind::Removed, old, new), (DiffLineKind::Added, new, old)] {
            let is_blank = |line: &str| line.trim().is_empty();
            let all_blank = old.iter().chain(new).all(|line| is_blank(line));
            let mut visible_lines = lines.iter().enumerate().filter(|(_, line)| all_blank || !is_blank(line));
            for (index, line) in visible_lines.by_ref().take(self.max_hunk_lines) {
                let counterpart = other_lines.get(index).copied().unwrap_or_default();
                let mut text = self.truncate_line(line, common_prefix_length(line.as_bytes(), counterpart.as_bytes()));
                if line.trim_end() == counterpart.trim_end() {
                    // The lines differ only in trailing whitespace, which is otherwise invisible.
                    text.push('¶');
                }
                diff.push(DiffLine { kind, text });
            }
            match visible_lines.count() {
                0 => {}
                1 => diff.push(build_remark(format!("… 1 more line {kind}"))),
                omitted_count => diff.push(build_remark(format!("… {omitted_count} more lines {kind}"))),
            }
        }
    }

    /// Truncates `line` to `max_line_bytes` that include the byte at `focus_offset`.
    fn truncate_line(self, line: &str, focus_offset: usize) -> String {
        let start = if focus_offset + CONTEXT_BYTES <= self.max_line_bytes || line.len() <= self.max_line_bytes {
            0
        } else {
            line.floor_char_boundary(focus_offset - CONTEXT_BYTES)
        };
        let end = line.floor_char_boundary(start + self.max_line_bytes);
        let ellipsis_if = |is_truncated| if is_truncated { "…" } else { "" };
        format!("{}{}{}", ellipsis_if(start > 0), &line[start..end], ellipsis_if(end < line.len()))
    }
}

pub fn build_remark(text: impl Into<String>) -> DiffLine {
    DiffLine { kind: DiffLineKind::Remark, text: text.into() }
}

/// Whether `diff` has an ellipsis where a limit omitted lines or a part of a line.
pub fn is_diff_truncated(diff: &[DiffLine]) -> bool {
    diff.iter().any(|line| line.text.starts_with('…') || line.text.ends_with('…'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn format_diff(old: &str, new: &str) -> Vec<String> {
        DiffLimits::SHORT
            .diff_lines(old, new)
            .iter()
            .map(|line| format!("{}{}", line.kind.symbol(), line.text))
            .collect()
    }

    #[test]
    fn only_changed_lines_are_shown() {
        assert_eq!(format_diff("a\nIt is 9:00\nb\nc", "a\nIt is 9:05\nb\nc\nd"), ["-It is 9:00", "+It is 9:05", "+d"]);
        assert_eq!(format_diff("a\nc", "a\nb\nc"), ["+b"]);
        assert_eq!(format_diff("a\nb", "a \nb"), ["-a¶", "+a ¶"]);
        assert!(format_diff("a\nb", "a\nb").is_empty());
    }

    #[test]
    fn a_long_line_shows_its_changed_part() {
        let text = |word| format!("{} {word} {}", "é".repeat(900), "ü".repeat(900));
        let lines = format_diff(&text("north"), &text("south"));
        assert!(lines[0].starts_with("-…") && lines[0].contains("north") && lines[0].ends_with('…'));
        assert!(lines[1].contains("south") && lines[1].len() < 2 * DiffLimits::SHORT.max_line_bytes);
    }

    #[test]
    fn distant_changes_in_a_long_text_are_both_shown() {
        let text = |index| format!("first {index}\n{}last {index}", "same\n".repeat(5000));
        assert_eq!(format_diff(&text(1), &text(2)), ["-first 1", "+first 2", "-last 1", "+last 2"]);
    }

    proptest! {
        #[test]
        fn any_diff_is_bounded(old in "[aéè語\n ]{0,400}", new in "[aéè語\n ]{0,400}") {
            let lines = DiffLimits::SHORT.diff_lines(&old, &new);
            prop_assert!(lines.len() <= DiffLimits::SHORT.max_lines);
            prop_assert!(lines.iter().all(|line| line.text.len() <= DiffLimits::SHORT.max_line_bytes + 8 && !line.text.contains('\n')));
            prop_assert!(!lines.is_empty() || old.trim_end() == new.trim_end());
        }
    }
}
