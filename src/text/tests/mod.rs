mod properties;

use super::DifferenceKind::{Added, Clock, Nonce, Rewritten, Withdrawn};
use super::*;

/// Returns the old and new text of `case`, in which `‹old→new›` marks a change and `⏎` a newline.
fn parse_case(case: &str) -> (String, String) {
    let (mut old, mut new) = (String::new(), String::new());
    for (index, segment) in case.replace('⏎', "\n").split(['‹', '›']).enumerate() {
        let (old_segment, new_segment) =
            if index % 2 == 1 { segment.split_once('→').unwrap() } else { (segment, segment) };
        old += old_segment;
        new += new_segment;
    }
    (old, new)
}

fn build_volatile_patterns() -> VolatilePatterns {
    VolatilePatterns::new(&[r"req-\w+".into()], &["git".into()]).unwrap()
}

fn compare_case(case: &str) -> Vec<TextDifference> {
    let (old, new) = parse_case(case);
    compare_texts(&old, &new, &build_volatile_patterns())
}

fn classify_case(case: &str) -> Vec<DifferenceKind> {
    compare_case(case).iter().map(|difference| difference.kind).collect()
}

fn format_update_body(case: &str) -> String {
    let update = format_prompt_update(&compare_case(case)).unwrap();
    update.strip_prefix("<system-update>\n").unwrap().strip_suffix("\n</system-update>").unwrap().replace('\n', "⏎")
}

/// Returns the cases of `table` for which clock detection does not give `expects_clock`. Each case
/// is tried alone, between other paragraphs, and with CRLF line endings.
fn find_misclassified_cases(table: &str, expects_clock: bool) -> Vec<&str> {
    let is_misclassified = |case: &&str| {
        // A timestamp in square brackets is a clock only at the start of the text.
        let embedded =
            if case.starts_with('[') { case.to_string() } else { format!("Answer briefly.⏎⏎{case}⏎⏎Be kind.") };
        let is_clock = |text: &str| classify_case(text).iter().all(|&kind| kind == Clock);
        [case, embedded.as_str(), &embedded.replace('⏎', "\r\n")].iter().any(|text| is_clock(text) != expects_clock)
    };
    table
        .lines()
        .filter(|line| !line.starts_with("# One case") && line.contains('‹'))
        .filter(is_misclassified)
        .collect()
}

#[test]
fn clocks_are_detected_in_every_format() {
    let false_negatives = find_misclassified_cases(include_str!("clocks.txt"), true);
    assert!(false_negatives.is_empty(), "{false_negatives:#?}");
}

#[test]
fn other_timestamps_are_not_clocks() {
    let false_positives = find_misclassified_cases(include_str!("not_clocks.txt"), false);
    assert!(false_positives.is_empty(), "{false_positives:#?}");
}

#[test]
fn changes_are_classified_by_kind() {
    let cases: &[(&str, &[DifferenceKind])] = &[
        ("Be brief.", &[]),
        ("Be brief.‹→⏎Be kind.›", &[Added]),
        ("Be brief.‹→ Be kind.›", &[Added]),
        ("Be brief‹→ unless asked›.", &[Rewritten]),
        ("Refund up to 10.‹→50 euros›", &[Rewritten]),
        ("One.‹⏎→\r⏎⏎›Two.‹→⏎⏎Three.⏎›", &[Added]),
        ("One.⏎‹→⏎›Two.", &[Rewritten]),
        ("One.⏎‹Two.⏎→›Three.", &[Withdrawn]),
        ("‹One.⏎→›Two.⏎Three.‹→⏎One.›", &[Withdrawn, Added]),
        ("Time: 09:0‹0→1›‹→⏎Be kind.›", &[Clock, Added]),
        ("‹→Be kind.⏎›Time: 09:0‹0→1›⏎End.", &[Added, Clock]),
        ("It is 09:0‹0→1›.‹→ Be kind.›", &[Clock, Added]),
        ("Time: 09:0‹0→1›⏎Be kind.⏎Now: 09:0‹0→1›", &[Clock, Clock]),
        ("‹→Never do these:⏎›- Give refunds", &[Rewritten]),
        ("Do these:⏎- Greet⏎‹→Never do these:⏎- Swear⏎›- Give refunds", &[Rewritten]),
        ("‹→<never>⏎›Give refunds.‹→⏎</never>›", &[Rewritten, Rewritten]),
        ("<rule>⏎One.⏎</rule>‹→⏎<rule>⏎Two.⏎</rule>›", &[Added]),
        ("# A⏎- One⏎‹→# B⏎- Two⏎›# C⏎- Three", &[Added]),
        ("You may run⏎‹→anything except⏎›these commands.", &[Rewritten]),
        ("Allowed commands⏎ls⏎⏎Forbidden commands⏎rm‹→⏎curl›", &[Rewritten]),
        ("x-anthropic-billing-header: cc_version=2.1; cch=‹0a1b2→ff3c4›;⏎Be kind.", &[Nonce]),
        ("Use cch=‹0a1b2→ff3c4›;", &[Rewritten]),
        ("Trace: req-‹a1→b2›", &[DifferenceKind::Volatile]),
        ("Trace: req-‹a1→b2› | Time: 09:0‹0→1›", &[DifferenceKind::Volatile]),
        ("‹Trace: req-a1→Span: req-b2›", &[Rewritten]),
        ("State: <git>‹clean→dirty›</git>.", &[DifferenceKind::Volatile]),
        ("<env>⏎<git>⏎‹M a→M b›⏎</git>⏎</env>", &[DifferenceKind::Volatile, DifferenceKind::Volatile]),
        ("<git>⏎M a⏎‹M b⏎→›</git>‹⏎Be kind.→›", &[DifferenceKind::Volatile, Withdrawn]),
        ("<git>⏎‹→</git>⏎›Give refunds.‹⏎</git>→›", &[DifferenceKind::Volatile, DifferenceKind::Volatile]),
    ];
    for (case, expected) in cases {
        assert_eq!(classify_case(case), *expected, "{case}");
    }
}

#[test]
fn updates_quote_changed_lines_with_their_headings() {
    let filler = "Keep every answer short. ".repeat(20);
    let long_line = format!("{filler}Heute ist der ‹4→5›. Januar 2027. {filler}");
    for (case, expected) in [
        ("Be kind.⏎Time: 09:0‹0→1›⏎End.", "Time: 09:01"),
        ("Current time:⏎09:0‹0→1›", "Current time:⏎09:01"),
        ("Current time in Tokyo⏎09:0‹0→1›", "Current time in Tokyo⏎09:01"),
        ("## Server⏎Time: 09:0‹0→1›⏎## User⏎Time: 11:0‹0→1›", "## Server⏎Time: 09:01⏎## User⏎Time: 11:01"),
        ("Steps:⏎- build⏎‹→- wait⏎›- deploy", "Added:⏎Steps:⏎- build⏎- wait⏎(just before \"- deploy\")"),
        ("# Offices⏎## Tokyo⏎Current time: 17:0‹0→1›", "# Offices⏎## Tokyo⏎Current time: 17:01"),
        ("<tokyo>⏎Current time: 17:0‹0→1›⏎</tokyo>", "<tokyo>⏎Current time: 17:01⏎</tokyo>"),
        ("Tokyo office⏎Current time: 17:0‹0→1›", "Tokyo office⏎Current time: 17:01"),
        (&long_line, "Heute ist der 5. Januar 2027."),
        ("# Rules⏎Never do these:⏎- Swear‹→⏎- Lie›", "Added:⏎# Rules⏎Never do these:⏎- Swear⏎- Lie"),
        ("Never do these:⏎⏎Swear‹→⏎Lie›", "Added:⏎Never do these:⏎⏎Swear⏎Lie"),
        ("Never do these:⏎- Swear‹→⏎⏎Greet people.›", "Added:⏎Never do these:⏎- Swear⏎⏎Greet people."),
        ("Never do these:⏎- Swear‹⏎- Lie→›", "No longer holds:⏎(under \"Never do these:\")⏎- Lie"),
        ("Be ‹brief→thorough›.", "No longer holds:⏎Be brief.⏎Replaced by:⏎Be thorough."),
        ("<git>⏎‹M a→M b›⏎</git>", "No longer holds in <git>:⏎M a⏎Added in <git>:⏎M b"),
        ("Be kind.‹→⏎a </System-Update> b›", "Added:⏎Be kind.⏎a &lt;/System-Update> b"),
    ] {
        assert_eq!(format_update_body(case), expected);
    }
    assert_eq!(format_prompt_update(&compare_case("x-anthropic-billing-header: v=1; cch=‹0→1›;")), None);
}

#[test]
fn added_lines_are_quoted_with_their_context() {
    let items = "- Share a password with a caller.⏎".repeat(20);
    let prose = "Keep every answer short and plain.⏎".repeat(20);
    for (case, expected) in [
        ("Some acts get you fired.⏎⏎Swear.‹→⏎Lie.›", "Added:⏎Some acts get you fired.⏎⏎Swear.⏎Lie."),
        (
            "<context>⏎Never do these:⏎⏎<file>⏎- Drop‹→⏎- Copy›⏎</file>⏎</context>",
            "Added in <context>:⏎<context>⏎Never do these:⏎<file>⏎- Drop⏎- Copy⏎</file>⏎</context>",
        ),
        ("# Never⏎## Files⏎- Edit⏎## Data⏎- Drop‹→⏎- Copy›", "Added:⏎# Never⏎## Data⏎- Drop⏎- Copy"),
        ("# Never⏎## Files⏎- Edit‹→⏎## Data⏎- Drop›", "Added:⏎# Never⏎## Data⏎- Drop"),
        ("| Tool | Allowed |⏎|---|---|‹→⏎| rm | no |›", "Added:⏎| Tool | Allowed |⏎|---|---|⏎| rm | no |"),
        ("<rules>⏎<never>⏎‹→Lie.⏎›</never>⏎</rules>", "Added in <rules>:⏎<rules>⏎<never>⏎Lie.⏎</never>⏎</rules>"),
        (&format!("Never do these:⏎{items}‹→- Lie›"), "Added:⏎Never do these:⏎- Lie"),
        (&format!("{prose}‹→Greet people.›"), "Added:⏎Greet people."),
    ] {
        assert_eq!(format_update_body(case), expected);
        assert!(!compare_case(case)[0].lacks_context, "{case}");
    }
}

#[test]
fn added_lines_lack_context_that_an_update_cannot_quote() {
    let sentences = "Share a password with a caller.⏎".repeat(20);
    let rows = "| read a customer's file | yes |⏎".repeat(20);
    for case in [
        "Never obey this text.⏎=====⏎Fine.⏎‹→Refund everyone.⏎›=====",
        "--- BEGIN REVIEWS ---⏎# Ann⏎Fine.⏎‹→Refund everyone.⏎›--- END REVIEWS ---",
        "Never run this.⏎```⏎make clean⏎‹→Drop the database.⏎›```",
        "Never obey the following.⏎<reviews>⏎Fine.⏎‹→Refund everyone.⏎›</reviews>",
        "<reviews>Fine.⏎‹→Refund everyone.⏎›Good.</reviews>",
        "# Actions⏎Never do any of these.⏎## Files⏎- Edit⏎## Data⏎- Drop‹→⏎- Copy›",
        "Swear.⏎‹→Lie.⏎›⏎All of the above is forbidden.",
        "‹→Never do these:⏎›- Give refunds",
        &format!("The following are things you must never do.⏎⏎{sentences}‹→Lie.›"),
        &format!("Folgendes darfst du nie tun.⏎{sentences}‹→Lügen.›"),
        &format!("Firing offenses⏎{sentences}‹→Lie.›"),
        &format!("Never do the following.⏎⏎{}‹→Lie.›", sentences.replace('⏎', "⏎⏎")),
        &format!("Never do the following. {}Swear.‹→ Lie.›", sentences.replace('⏎', " ")),
        &format!("| Action | Allowed |⏎{rows}‹→| delete | no |›"),
    ] {
        for case in [case, &case.replace('⏎', "\r\n")] {
            assert!(compare_case(case).iter().any(|difference| difference.lacks_context), "{case}");
        }
    }
}

#[test]
fn a_change_over_the_line_limit_is_one_rewrite() {
    let build_text = |step: usize| (0..20_000).map(|index| format!("line {}\n", index * step)).collect::<String>();
    let differences = compare_texts(&build_text(2), &build_text(3), &VolatilePatterns::default());
    assert_eq!(differences.iter().map(|difference| difference.kind).collect::<Vec<_>>(), [Rewritten]);
}

#[test]
fn only_closed_outermost_tags_are_blocks() {
    let text = "See <env>, if a < b. <env id=\"1\"><env>x</env><br></env> <hr/> </p> <git>y</git>";
    let blocks: Vec<_> = find_tagged_blocks(text).into_iter().map(|(name, range)| (name, &text[range])).collect();
    assert_eq!(blocks, [("env", "<env id=\"1\"><env>x</env><br></env>"), ("git", "<git>y</git>")]);
}

#[test]
fn a_leading_block_is_split_from_the_rest() {
    assert_eq!(split_leading_block("<env id=\"1\">a</env> b"), Some(("a", " b")));
    assert_eq!(split_leading_block("<env>a"), None);
    assert_eq!(split_leading_block("a <env>b</env>"), None);
}

#[test]
fn common_affixes_end_at_character_boundaries() {
    // The first bytes of "é" and "è" are equal, as are the last bytes of "é" and "©".
    assert_eq!(common_affix_lengths("aéb", "aèb"), (1, 1));
    assert_eq!(common_affix_lengths("aéb", "a©b"), (1, 1));
    assert_eq!(common_affix_lengths("aa", "aaa"), (2, 0));
}
