//! Tests of prompt updates and late system messages.

use super::*;

const CALLS: &str = r#"{"role":"user","content":"u"},{"role":"assistant","tool_calls":[
    {"id":"a","function":{"name":"f"}},{"id":"b","function":{"name":"f"}}]}"#;
const RESULT_A: &str = r#"{"role":"tool","tool_call_id":"a","content":"1"}"#;
const RESULT_B: &str = r#"{"role":"tool","tool_call_id":"b","content":"2"}"#;
const RULE: &str = r#"{"role":"system","content":"rule"}"#;
const USER: &str = r#"{"role":"user","content":"u"}"#;
const REPLY: &str = r#"{"role":"assistant","content":"a"}"#;

fn build_update(inline: Option<&str>, system: Option<&str>) -> PromptUpdate {
    let effective_preamble = build_client_request(Chat, r#"{"messages":[]}"#).preamble;
    PromptUpdate {
        inline_text: inline.map(Into::into),
        system_text: system.map(Into::into),
        added_tools: Vec::new(),
        effective_preamble,
        amends_history: false,
    }
}

/// Returns the first letter of each message's role, in uppercase if the message contains a tagged system message.
fn summarize_roles(case: &ProjectionCase) -> String {
    let letter = |message: &Json| {
        let role = message.get_path("role").unwrap().inner_bytes()[0] as char;
        if message.to_source().contains(r"<system-message>\nrule\n") { role.to_ascii_uppercase() } else { role }
    };
    case.project_body().get_path("messages").unwrap().to_elements().iter().map(letter).collect()
}

#[test]
fn an_inline_update_precedes_user_text_or_follows_the_last_result() {
    let cases = [
        (Chat, Chat, USER, "messages.0.content", r#""N\n\nu""#),
        (Chat, Messages, USER, "messages.0.content.0.text", r#""N\n\nu""#),
        (Chat, Responses, USER, "input.0.content.0.text", r#""N\n\nu""#),
        (Chat, Chat, RESULT_A, "messages.0.content", r#""1\n\nN""#),
        (Chat, Messages, RESULT_A, "messages.0.content.0.content", r#""1\n\nN""#),
        (Responses, Responses, r#"{"type":"computer_call_output","output":{}}"#, "input.1.content.0.text", r#""N""#),
        (Chat, Chat, r#"{"role":"tool","content":{"a":1}}"#, "messages.0.content", r#""{\"a\":1}\n\nN""#),
        (Chat, Responses, RESULT_A, "input.0.output", r#""1\n\nN""#),
        (Chat, Chat, r#"{"role":"user","content":[{"type":"image_url"}]}"#, "messages.0.content.1.text", r#""N""#),
        (
            Messages,
            Messages,
            r#"{"role":"user","content":[{"type":"tool_result","content":"1"},{"type":"tool_result"}]}"#,
            "messages.0.content",
            r#"[{"type":"tool_result","content":"1"},{"type":"tool_result","content":"N"}]"#,
        ),
    ];
    for (from, to, sent, path, expected) in cases {
        build_history_case(from, to, "late_system='refused'", sent)
            .with_planned_message(0, ReasoningSource::AsSent, Some(build_update(Some("N"), None)))
            .assert_field(path, expected);
    }
}

#[test]
fn a_json_tool_result_stays_valid_if_the_update_has_another_position() {
    let result = r#"{"role":"tool","tool_call_id":"a","content":"{\"a\":1}"}"#;
    let unchanged = r#""{\"a\":1}""#;
    let cases = [
        (Messages, "refused", "messages.0.content.0.content", "messages.0.content.1.text", r#""N""#),
        (Chat, "in-place", "messages.0.content", "messages.1", r#"{"role":"system","content":"N"}"#),
        (Responses, "in-place", "input.0.output", "input.1.role", r#""system""#),
        (Responses, "refused", "input.0.output", "input.1.role", r#""user""#),
    ];
    for (dialect, late_system, result_path, note_path, expected) in cases {
        let case = build_history_case(Chat, dialect, &format!("late_system='{late_system}'"), result);
        let case = case.with_planned_message(0, ReasoningSource::AsSent, Some(build_update(Some("N"), None)));
        case.assert_field(result_path, unchanged);
        case.assert_field(note_path, expected);
    }
}

#[test]
fn a_system_update_is_positioned_as_the_profile_requires() {
    let (dialogue, tool_loop) = (format!("{USER},{REPLY},{USER}"), format!("{CALLS},{RESULT_A},{RESULT_B}"));
    let cases = [
        (Chat, "in-place", &dialogue, 2, "uasu"),
        (Chat, "in-place", &tool_loop, 3, "uatts"),
        (Chat, "in-place", &tool_loop, 2, "uatts"),
        (Chat, "after-user", &dialogue, 2, "uaus"),
        (Chat, "after-user", &tool_loop, 3, "uattU"),
        (Messages, "before-assistant", &tool_loop, 3, "uaus"),
        (Messages, "before-assistant", &format!("{tool_loop},{USER},{REPLY},{USER}"), 3, "uausau"),
        (Messages, "refused", &tool_loop, 3, "uaU"),
    ];
    for (to, style, sent, position, expected) in cases {
        let case = build_history_case(Chat, to, &format!("late_system='{style}'"), sent);
        assert_eq!(
            summarize_roles(&case.with_planned_message(
                position,
                ReasoningSource::AsSent,
                Some(build_update(None, Some("rule")))
            )),
            expected,
            "{style}"
        );
    }
}

#[test]
fn a_clients_late_system_message_always_reaches_the_model() {
    let between = format!("{CALLS},{RESULT_A},{RULE},{RESULT_B}");
    let dialogue = format!("{USER},{REPLY},{RULE},{USER}");
    let empty = r#"{"role":"system","content":[],"output_config":{"effort":"low"}}"#;
    let cases = [
        (Chat, Chat, "refused", &between, "uatst"),
        (Chat, Messages, "before-assistant", &between, "uaus"),
        (Chat, Messages, "before-assistant", &dialogue, "uaus"),
        (Chat, Messages, "before-assistant", &format!("{USER},{REPLY},{RULE}"), "uaU"),
        (Chat, Messages, "unknown", &dialogue, "uaU"),
        (Messages, Chat, "unknown", &dialogue, "uasu"),
        (Messages, Chat, "replaces", &dialogue, "uaUu"),
        (Messages, Chat, "in-place", &format!("{USER},{empty}"), "u"),
    ];
    for (from, to, style, sent, expected) in cases {
        assert_eq!(
            summarize_roles(&build_history_case(from, to, &format!("late_system='{style}'"), sent)),
            expected,
            "{from} {to} {style}"
        );
    }
    assert_eq!(
        summarize_roles(
            &build_history_case(Chat, Chat, "", &between).with_constraint(LearnedConstraint::RefusesLateSystem)
        ),
        "uattU"
    );
    assert_eq!(
        summarize_roles(
            &build_history_case(Messages, Messages, "", &dialogue)
                .with_constraint(LearnedConstraint::RefusesLateSystem)
        ),
        "uaU"
    );
    build_history_case(Messages, Chat, "", &format!("{USER},{empty}")).assert_field("reasoning_effort", r#""low""#);
}

#[test]
fn tools_are_added_in_the_upstreams_style() {
    let tool = r#"{"type":"function","function":{"name":"g","parameters":{"type":"object"}}}"#;
    let cases = [
        (Chat, "system-message", "messages.1", format!(r#"{{"role":"system","tools":[{tool}]}}"#)),
        (
            Messages,
            "tool-addition",
            "messages.1",
            r#"{"role":"system","content":[{"type":"tool_addition","tool":{"type":"tool_definition",
            "definition":{"name":"g","input_schema":{"type":"object"}}}}]}"#
                .into(),
        ),
        (
            Responses,
            "additional-tools",
            "input.1",
            r#"{"type":"additional_tools","role":"developer","tools":[
            {"type":"function","name":"g","parameters":{"type":"object"},"strict":false}]}"#
                .into(),
        ),
    ];
    for (to, style, path, expected) in cases {
        let added_tools = vec![Arc::new(read::parse_tool(Chat, Json::from_static(tool)))];
        let case = build_history_case(Chat, to, &format!("late_system='before-assistant'\nlate_tools='{style}'"), USER);
        let case = case.with_planned_message(
            0,
            ReasoningSource::AsSent,
            Some(PromptUpdate { added_tools, ..build_update(None, None) }),
        );
        case.assert_field(path, &expected);
        assert_eq!(case.run_projection().headers.iter().any(|(name, _)| name == "anthropic-beta"), to == Messages);
    }
}
