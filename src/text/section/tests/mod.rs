//! Checks the layouts in `layouts.txt`, and that any text gives well-formed sections.

use proptest::prelude::*;

use super::{LineStability, VaryingSections, find_varying_sections};

const HANDBOOK_LINE: &str = "Refunds for seedlings are paid to the original card within ten working days.";

/// A line with `7` in it varies, as does a line that starts with `~` in a layout.
fn find_sections(text: &str, optional_lines: &[&str]) -> VaryingSections {
    find_varying_sections(text, |line| match line.contains('7') || optional_lines.contains(&line) {
        true => LineStability::Unique,
        false => LineStability::Stable,
    })
}

#[test]
fn layouts_move_exactly_their_marked_lines() {
    let handbook = [HANDBOOK_LINE; 12].join("\n");
    let mut failures = Vec::new();
    for layout in include_str!("layouts.txt").split("\n@@ ").skip(1) {
        let (title, body) = layout.split_once('\n').unwrap();
        let lines: Vec<_> = body.trim_end().lines().map(|line| line.split_at(line.len().min(2))).collect();
        let select_lines = |markers: &str| -> Vec<&str> {
            let marked = lines.iter().filter(|(marker, _)| marker.starts_with(|character| markers.contains(character)));
            marked.map(|(_, line)| *line).collect()
        };
        let text = lines.iter().map(|(_, line)| *line).collect::<Vec<_>>().join("\n").replace("HANDBOOK", &handbook);
        for text in [text.replace('\n', "\r\n"), text] {
            let found = find_sections(&text, &select_lines("~"));
            let sections = found.sections.iter().filter(|_| found.can_append);
            let moved_lines = sections.flat_map(|section| text[section.byte_range.clone()].lines());
            let moved_lines: Vec<_> = moved_lines.filter(|line| !line.is_empty()).collect();
            if moved_lines != select_lines(">~") {
                failures.push(format!("{title}: moved {moved_lines:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn sections_report_their_name_kind_and_lines() {
    let text = format!(
        "Current time: 2027-03-08 10:00\n\n{HANDBOOK_LINE}\n\n<documents>\nBed 7 is dry.\n</documents>\n\nCustomer: 7\nPlan: basic"
    );
    let sections = find_sections(&text, &[]).sections;
    let summaries: Vec<_> =
        sections.iter().map(|it| format!("{} {} {:?}", it.name, it.kind, it.line_numbers)).collect();
    assert_eq!(summaries, ["Current time clock 1..=1", "documents documents 5..=7", "Customer record 9..=10"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn sections_are_ordered_whole_lines(
        lines in prop::collection::vec(prop::sample::select(vec![
            "", "", "## Customer", "# Rules", "Customer: 7", "Plan: basic", "<documents>", "</documents>", "<user>7</user>",
            "-----", "---", "```", "=== END ===", "Notes", "Sources:", "- Bed 7 is dry.", "1. Greet 7.", "客户：7", "| 7 |",
            "  id = 7", HANDBOOK_LINE,
        ]), 0..24)
    ) {
        let text = lines.join("\n");
        let mut previous_end = 0;
        for section in find_sections(&text, &[]).sections {
            let range = section.byte_range;
            prop_assert!(previous_end <= range.start && text[range.clone()].contains('7'));
            prop_assert!(range.start == 0 || text[..range.start].ends_with('\n'));
            prop_assert!(range.end == text.len() || text[range.end..].starts_with('\n'));
            previous_end = range.end;
        }
    }
}
