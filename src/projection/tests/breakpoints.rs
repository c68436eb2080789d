//! Tests of cache breakpoints.

use super::*;

const RULES: &str = "cache.marks={style='cache_control',limit=4,look_back=20}";
const BREAKPOINT: &str = r#","cache_control":{"type":"ephemeral"}"#;

/// Returns the position and path of each breakpoint in the projected request.
fn list_breakpoints(case: &ProjectionCase) -> Vec<(PromptPosition, Vec<u32>)> {
    let sent = build_client_request(case.turn.target.dialect, &case.project_body().to_source());
    sent.breakpoints.into_iter().map(|breakpoint| (breakpoint.position, breakpoint.path)).collect()
}

fn build_conversation(exchange_count: usize) -> String {
    let turns = r#",{"role":"assistant","content":"a"},{"role":"user","content":"u"}"#.repeat(exchange_count);
    format!(
        r#"{{"tools":[{{"type":"function","function":{{"name":"f"}}}}],
        "messages":[{{"role":"system","content":"s"}},{{"role":"user","content":"u"}}{turns}]}}"#
    )
}

#[test]
fn breakpoints_end_the_tools_the_system_text_and_the_history() {
    let preamble_breakpoints = [(PromptPosition::Tool(0), vec![]), (PromptPosition::System(0), vec![0])];
    for (exchange_count, expected) in [(9, vec![17, 18]), (10, vec![0, 20])] {
        let mut case = build_case(Chat, Messages, RULES, &build_conversation(exchange_count));
        case.turn.plan.reused_message_count = 1;
        let history = expected.into_iter().map(|index| (PromptPosition::Message(index), vec![0]));
        assert_eq!(list_breakpoints(&case), preamble_breakpoints.iter().cloned().chain(history).collect::<Vec<_>>());
    }
}

#[test]
fn breakpoints_respect_the_limit_the_minimum_and_client_settings() {
    let single_breakpoint_rules = "cache.marks={style='prompt_cache_breakpoint',limit=1,look_back=20}";
    assert_eq!(
        list_breakpoints(&build_case(Chat, Responses, single_breakpoint_rules, &build_conversation(1))),
        [(PromptPosition::Message(2), vec![0, 0])]
    );
    let implicit = single_breakpoint_rules.replace('}', ",implicit=true}");
    assert_eq!(
        list_breakpoints(&build_case(Chat, Responses, &implicit, &build_conversation(1))),
        [(PromptPosition::System(0), vec![0, 0])]
    );
    assert_eq!(
        list_breakpoints(&build_case(Chat, Messages, &format!("{RULES}\ncache.minimum=1024"), &build_conversation(1))),
        []
    );
    let client_body = format!(r#"{{"messages":[{{"role":"user","content":"u"}}]{BREAKPOINT}}}"#);
    build_case(Messages, Messages, RULES, &client_body).assert_body(&client_body);
    let refused = format!(r#"{{"role":"user","content":[{{"type":"text","text":"u"{BREAKPOINT}}}]}}"#);
    assert_eq!(
        list_breakpoints(
            &build_history_case(Chat, Chat, RULES, &refused).with_constraint(LearnedConstraint::RefusesBreakpoints)
        ),
        []
    );
}

#[test]
fn thinking_and_empty_text_get_no_breakpoint() {
    let sent = r#"{"role":"user","content":[{"type":"text","text":"u"},{"type":"text","text":""}]},
        {"role":"assistant","content":[{"type":"thinking","thinking":"t","signature":"s"}]}"#;
    assert_eq!(
        list_breakpoints(&build_history_case(Messages, Messages, RULES, sent)),
        [(PromptPosition::Message(0), vec![0])]
    );
}

#[test]
fn removing_a_breakpoint_leaves_a_translated_message_unchanged() {
    let project_messages = |exchange_count| {
        let body = build_case(Chat, Messages, RULES, &build_conversation(exchange_count)).project_body();
        String::from_utf8_lossy(body.get_path("messages").unwrap().inner_bytes()).replace(BREAKPOINT, "")
    };
    assert!(project_messages(2).starts_with(&project_messages(1)));
}

#[test]
fn client_breakpoints_are_translated_if_the_upstream_supports_them() {
    let blocks = format!(r#"[{{"type":"text","text":"fixed"{BREAKPOINT}}},{{"type":"text","text":"moving"}}]"#);
    let body = format!(r#"{{"system":{blocks},"messages":[{{"role":"user","content":{blocks}}}]}}"#);
    assert_eq!(
        list_breakpoints(&build_case(Messages, Chat, RULES, &body)),
        [(PromptPosition::System(0), vec![0]), (PromptPosition::Message(0), vec![0])]
    );
    build_case(Messages, Chat, "", &body).assert_field("messages.1.content", r#""fixed\n\nmoving""#);
}

#[test]
fn a_breakpoint_stays_on_its_block_in_a_restructured_message() {
    let with_breakpoint = format!(r#"{{"role":"user","content":[{{"type":"text","text":"u"{BREAKPOINT}}}]}}"#);
    let mut reserialized = build_history_case(Messages, Messages, "", r#"{"role":"user","content":"u"}"#);
    reserialized.turn.plan.breakpoints =
        build_history_case(Messages, Messages, "", &with_breakpoint).turn.plan.breakpoints;
    reserialized.assert_field("messages.0", &with_breakpoint);

    let reply = format!(
        r#"{{"role":"assistant","content":[{{"type":"thinking","thinking":"t"}},{{"type":"text","text":"a"{BREAKPOINT}}}]}}"#
    );
    let shortened =
        build_history_case(Messages, Messages, "", &reply).with_planned_message(0, ReasoningSource::Withheld, None);
    assert_eq!(list_breakpoints(&shortened), [(PromptPosition::Message(0), vec![0])]);
}
