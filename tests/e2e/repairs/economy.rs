//! Tests of each repair in `economy` mode.

use super::*;

const ECONOMY: &[&str] = &["--mode", "economy"];
const CLEARED: &str = "[Old result cleared]";

#[test]
fn withdrawn_and_rewritten_rules_are_amended() {
    let (fixture, mut agent) =
        (RepairFixture::new("kimi", ECONOMY), ToolLoopAgent::new("Order seeds freely.\nNever open the vents."));
    let before = fixture.warm_up(&mut agent);
    agent.preamble = "Ask before you order.\nNever open the vents.".into();
    let rewritten = fixture.send_text_step(&mut agent).assert_extends(&before);
    let expected_update = format_update("No longer holds:\nOrder seeds freely.\nReplaced by:\nAsk before you order.");
    assert_eq!(rewritten.messages().iter().nth_back(1), Some(&json!({"role": "system", "content": expected_update})));
    let later = fixture.warm_up(&mut agent).assert_extends(&rewritten);
    agent.preamble = "Ask before you order.".into();
    let withdrawn = fixture.send_text_step(&mut agent).assert_extends(&later);
    assert_eq!(withdrawn.text_from_end(1), format_update("No longer holds:\nNever open the vents."));
}

#[test]
fn rule_update_is_never_placed_in_a_tool_result() {
    let (fixture, mut agent) = (RepairFixture::new("generic", ECONOMY), ToolLoopAgent::new(""));
    let before = fixture.warm_up(&mut agent);
    agent.preamble = "Ask before you order.".into();
    assert!(
        fixture
            .send_tool_step(&mut agent)
            .assert_extends(&before)
            .text_from_end(0)
            .starts_with(&format_addition("Ask before you order."))
    );
    agent.preamble += "\nNever open the vents.";
    fixture.send_tool_step(&mut agent).assert_break("system-line-added");
}

#[test]
fn withdrawn_tool_is_kept_only_if_tool_choice_can_exclude_it() {
    let (fixture, mut agent) =
        (RepairFixture::with_profile_toml("allowed_tools = true", ECONOMY), ToolLoopAgent::new(""));
    let before = fixture.warm_up(&mut agent);
    agent.tools.remove(1);
    let choice = fixture.send_tool_step(&mut agent).assert_extends(&before).upstream_body["tool_choice"].to_string();
    assert!(choice.contains("allowed_tools") && choice.contains("repot") && !choice.contains("prune"), "{choice}");

    let (fixture, mut agent) = (RepairFixture::new("kimi", ECONOMY), ToolLoopAgent::new(""));
    fixture.warm_up(&mut agent);
    agent.tools.remove(1);
    fixture.send_tool_step(&mut agent).assert_break("tool-withdrawn");
}

#[test]
fn pruning_window_sliding_and_block_changes_are_deferred() {
    let fixture = RepairFixture::new("kimi", &["--mode", "economy", "--pruned-placeholder", "gone"]);
    type ClientChange = fn(&mut ToolLoopAgent);
    let changes: [(ClientChange, Option<&str>); 5] = [
        (|agent| agent.set_content(2, CLEARED), None),
        (|agent| agent.set_content(2, "gone"), None),
        (|agent| drop(agent.messages.drain(1..3)), None),
        (|agent| agent.set_content(0, "See to the ferns."), Some("No longer holds")),
        (|agent| agent.set_content(0, "<stock>\n3 pots\n</stock>\nSee to the ferns."), Some("3 pots")),
    ];
    for (change, expected_update) in changes {
        let mut agent = ToolLoopAgent::new(&generate_unique_text(1));
        agent.set_content(0, "<stock>\n4 pots\n</stock>\nSee to the ferns.");
        let before = fixture.warm_up(&mut agent);
        change(&mut agent);
        let deferred = fixture.send_tool_step(&mut agent).assert_extends(&before);
        assert!(
            expected_update.is_none_or(|expected_update| deferred.text_from_end(0).contains(expected_update)),
            "{expected_update:?}"
        );
        assert_eq!(fixture.send_tool_step(&mut agent).assert_extends(&deferred).break_cause(), None);
    }
}

#[test]
fn deferred_removals_are_applied_in_one_break() {
    let (fixture, mut agent) = (RepairFixture::new("kimi", ECONOMY), ToolLoopAgent::new(""));
    fixture.warm_up(&mut agent);
    let mut breaks = Vec::new();
    for step in 0..16 {
        let old = agent.messages.len() - 6;
        for message in agent.messages[..old].iter_mut().filter(|message| message["role"] == "tool") {
            message["content"] = json!(CLEARED);
        }
        let sent = fixture.send_tool_step(&mut agent);
        if sent.break_cause().is_some() {
            breaks.push(step);
            sent.assert_unmodified();
        }
    }
    assert!((1..=3).contains(&breaks.len()), "{breaks:?}");
}

#[test]
fn redaction_or_edit_is_applied_immediately() {
    let fixture = RepairFixture::new("kimi", ECONOMY);
    for (message, before, after) in [
        (2, "The gate's code is 4711.", "The gate's code is ****."),
        (2, "The gate's code is 4711.", "[Result cleared: sensitive]"),
        (2, "The gate's code is 4711.", "[PII omitted]"),
        (2, "The gate's code is 4711.", "[gate code cleared]"),
        (0, "<gate>\ncode 4711\n</gate>\nGo in.", "<gate>\ncode (removed)\n</gate>\nGo in."),
        (0, "<gate>\ncode 4711\n</gate>\nGo in.", "<gate>\ncode XXXX\n</gate>\nGo in."),
        (0, "Run this:\nif dry:\n    log()\n    water()", "Run this:\nif dry:\n    log()\nwater()"),
    ] {
        let mut agent = ToolLoopAgent::new(&generate_unique_text(1));
        if message > 0 {
            fixture.send_tool_step(&mut agent);
        }
        agent.set_content(message, before);
        fixture.warm_up(&mut agent);
        agent.set_content(message, after);
        fixture.send_tool_step(&mut agent).assert_break("message-edited");
    }

    let mut agent = ToolLoopAgent::new("The secret code of the gate is 4711.");
    fixture.warm_up(&mut agent);
    agent.preamble = "The secret code of the gate is [REDACTED].".into();
    fixture.send_tool_step(&mut agent).assert_break("system-rewritten");
}
