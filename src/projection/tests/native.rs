//! Tests of projection when the client and the upstream use the same dialect.

use super::*;

const STEP: &str = r#"{"role":"user","content":"go"},
    {"role":"assistant","content":null,"tool_calls":[{"id":"c1","function":{"name":"f","arguments":"{}"}}]},
    {"role":"tool","tool_call_id":"c1","content":"ok"}"#;

#[test]
fn a_body_without_repairs_is_unchanged() {
    let bodies = [
        (Chat, r#"{"x":1.50,"messages":[{"content":"\u00e9\ud83d", "role":"user","y":1e2},7],"tools":[],"n":2}"#),
        (Chat, r#"{"tools":null,"messages":[],"system":"an unknown field here"}"#),
        (
            Messages,
            r#"{"messages":[{"role":"user","content":"a"},{"role":"user","content":[{"type":"tool_result",
            "tool_use_id":"t","content":[{"type":"text","text":"b","cache_control":{"type":"ephemeral"}}]}]},
            {"role":"system","content":[],"output_config":{"effort":"low"}}],
            "system":[{"type":"text","text":"s","cache_control":{"type":"ephemeral","ttl":"1h"}}],
            "tools":[{"name":"f","cache_control":{"type":"ephemeral"}},{"type":"web_search_1","name":"w"}]}"#,
        ),
        (Messages, r#"{"system":"","messages":[{"role":"assistant","content":"a"}]}"#),
        (
            Responses,
            r#"{"instructions":"s","input":[{"role":"developer","content":"d"},{"type":"reasoning","id":"r"},
            {"type":"web_search_call","id":"w"},{"type":"item_reference","id":"i"},{"role":"user","content":
            [{"type":"input_text","text":"u","prompt_cache_breakpoint":{"mode":"explicit"}}]}],"store":true}"#,
        ),
        (Responses, r#"{"input":"u","instructions":"s"}"#),
        (Responses, r#"{"prompt":{"id":"p"}}"#),
    ];
    for (dialect, body) in bodies {
        let case = build_case(dialect, dialect, "", body);
        case.assert_body(body);
        assert_eq!(rebuild_client_body(&case.turn.request), join_fixture_lines(body));
        assert_eq!(case.run_projection().repairs, []);
    }
}

#[test]
fn a_long_message_is_shared_and_not_copied() {
    let case = build_history_case(Chat, Chat, "", &format!(r#"{{"role":"user","content":"{}"}}"#, "x".repeat(100_000)));
    let message_json = case.turn.request.messages[0].wire_message.to_json();
    assert!(case.run_projection().segments.iter().any(|segment| segment.as_ptr() == message_json.bytes().as_ptr()));
    assert_eq!(case.project_body().get_path("messages.0"), Some(message_json));
}

#[test]
fn a_pinned_preamble_may_have_other_fields_than_the_request() {
    let (bare, full) = (r#"{"messages":[]}"#, r#"{"messages":[],"system":"s","tools":[{"name":"f"}]}"#);
    for (sent, pinned) in [(bare, full), (full, bare)] {
        let mut case = build_case(Messages, Messages, "", sent);
        case.turn.plan.preamble = build_client_request(Messages, pinned).preamble;
        case.assert_body(pinned);
    }
}

#[test]
fn chat_reasoning_follows_the_profile() {
    let reply = r#"{"role":"assistant","reasoning":"why","reasoning_details":[{"data":"d"}],
        "tool_calls":[{"id":"c1","extra_content":{"google":{"thought_signature":"s"}}}]}"#;
    let call = r#"{"id":"c1","function":{"name":"f","arguments":"{}"}"#;
    let signed = |signature| format!(r#","extra_content":{{"google":{{"thought_signature":"{signature}"}}}}}}]"#);
    let cases = [
        ("chat='restore'", true, signed("s") + r#","reasoning":"why","reasoning_details":[{"data":"d"}]"#),
        (
            "chat='restore'\nfield='reasoning_content'\nrequired='always'",
            true,
            signed("s") + r#","reasoning_content":"why","reasoning_details":[{"data":"d"}]"#,
        ),
        ("chat='strip'", true, "}]".into()),
        ("required='tool-calls'\nfiller=' '", false, r#"}],"reasoning_content":" ""#.into()),
        ("signature_filler='skip'", false, signed("skip")),
    ];
    for (rules, restore, tail) in cases {
        let reasoning = if restore { build_restored_reasoning(Chat, reply) } else { ReasoningSource::Withheld };
        let case = build_history_case(Chat, Chat, &format!("[reasoning]\n{rules}"), STEP)
            .with_planned_message(1, reasoning, None);
        case.assert_field(
            "messages.1",
            &format!(r#"{{"role":"assistant","content":null,"tool_calls":[{call}{tail}}}"#),
        );
    }
}

#[test]
fn withheld_reasoning_is_removed_in_every_dialect() {
    let cases = [
        (
            Chat,
            r#"{"role":"assistant","reasoning_content":"r","content":[{"type":"thinking","thinking":"t"}]}"#,
            r#"{"messages":[{"role":"assistant","content":""}]}"#,
        ),
        (
            Messages,
            r#"{"role":"assistant","content":[{"type":"redacted_thinking","data":"d"},{"type":"text","text":"a"}]}"#,
            r#"{"messages":[{"role":"assistant","content":[{"type":"text","text":"a"}]}]}"#,
        ),
        (Messages, r#"{"role":"assistant","content":[{"type":"thinking","thinking":"t"}]}"#, r#"{"messages":[]}"#),
        (
            Responses,
            r#"{"type":"reasoning","id":"r","encrypted_content":"e"},{"type":"function_call","id":"i","call_id":"c"}"#,
            r#"{"input":[{"type":"function_call","call_id":"c"}]}"#,
        ),
    ];
    for (dialect, sent, expected) in cases {
        let case =
            build_history_case(dialect, dialect, "", sent).with_planned_message(0, ReasoningSource::Withheld, None);
        case.assert_body(expected);
        assert_eq!(case.run_projection().repairs, [Repair::ReasoningStripped]);
    }
}

#[test]
fn wire_rules_never_strip_contract_parameters() {
    let rules = "[wire]\nstrip_parameters=['store','n','reasoning.summary']\nefforts={xhigh='high'}
        strip_while_reasoning=['top_p','logprobs']\nrename_parameters={max_tokens='max_completion_tokens'}";
    let cases = [
        (r#""max_tokens":5,"store":false,"n":2"#, r#""max_completion_tokens":5,"n":2"#),
        (r#""max_tokens":5,"max_completion_tokens":6"#, r#""max_completion_tokens":6"#),
        (r#""top_p":1,"logprobs":true,"reasoning_effort":"xhigh""#, r#""logprobs":true,"reasoning_effort":"high""#),
        (r#""top_p":1,"reasoning_effort":"none""#, r#""top_p":1,"reasoning_effort":"none""#),
        (r#""reasoning":{"summary":"auto","effort":"xhigh"}"#, r#""reasoning":{"effort":"high"}"#),
    ];
    for (sent, expected) in cases {
        build_case(Chat, Chat, rules, &format!(r#"{{{sent},"messages":[]}}"#))
            .assert_body(&format!(r#"{{{expected},"messages":[]}}"#));
    }
}

#[test]
fn messages_follow_the_wire_rules() {
    let image = r#"{"type":"image_url","image_url":{"url":"u"}}"#;
    let cases = [
        (
            "no_developer_role=true",
            r#"{"role":"developer","content":"d"}"#.into(),
            r#"{"role":"system","content":"d"}"#.into(),
        ),
        (
            "standard_message_keys_only=true",
            r#"{"role":"user","id":1,"name":"n"}"#.into(),
            r#"{"role":"user","name":"n"}"#.into(),
        ),
        ("strip_message_keys=['name']", r#"{"role":"assistant","name":"n"}"#.into(), r#"{"role":"assistant"}"#.into()),
        (
            "unsupported_parts=['image']",
            format!(r#"{{"role":"tool","content":[{image}]}}"#),
            r#"{"role":"tool","content":[{"type":"text","text":"[image omitted: this model can't read it]"}]}"#.into(),
        ),
        (
            "text_only_tool_results=true\nassistant_after_tool=true",
            format!(r#"{{"role":"tool","content":[{image}]}},{{"role":"tool","content":"b"}}"#),
            format!(
                r#"{{"role":"tool","content":[{{"type":"text","text":"[image follows the tool results]"}}]}},
                {{"role":"tool","content":"b"}},{{"role":"assistant","content":"[tool results received]"}},
                {{"role":"user","content":[{{"type":"text","text":"[Returned by a tool call above, not sent by the user:]"}},
                {image}]}}"#
            ),
        ),
    ];
    for (rules, sent, expected) in cases {
        build_history_case(Chat, Chat, &format!("[wire]\n{rules}"), &sent)
            .assert_field("messages", &format!("[{expected}]"));
    }
}

#[test]
fn replaced_call_ids_are_paired_and_stable() {
    let calls_with_equal_ids = r#"{"role":"assistant","tool_calls":[{"id":"","function":{"name":"f"}},{"id":"","function":{"name":"g"}}]},
        {"role":"tool","tool_call_id":"","content":"1"},{"role":"tool","tool_call_id":"","content":"2"}"#;
    let rules = "wire.call_ids={min_length=9,max_length=9,punctuation='',unique=true}";
    let body = build_history_case(Chat, Chat, rules, &format!("{STEP},{STEP},{calls_with_equal_ids}")).project_body();
    let text = |path: &str| body.get_path(&format!("messages.{path}")).unwrap().deserialize_as::<String>().unwrap();
    let calls =
        ["1.tool_calls.0", "4.tool_calls.0", "6.tool_calls.0", "6.tool_calls.1"].map(|at| text(&format!("{at}.id")));
    assert_eq!(calls, [2, 5, 7, 8].map(|at| text(&format!("{at}.tool_call_id"))));
    assert_eq!(calls.iter().collect::<std::collections::BTreeSet<_>>().len(), 4);
    assert!(calls.iter().all(|id| id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric())));
    assert_eq!(
        build_history_case(Chat, Chat, rules, STEP).project_body().get_path("messages.1"),
        body.get_path("messages.1")
    );
}

#[test]
fn call_ids_are_unchanged_if_the_upstream_stores_the_history() {
    let body = r#"{"previous_response_id":"r","input":[{"type":"function_call_output","call_id":"long","output":""}]}"#;
    build_case(Responses, Responses, "wire.call_ids.max_length=2", body).assert_body(body);
}

#[test]
fn schemas_are_adapted_without_reordering_keys() {
    let cases = [
        (
            "type-required",
            r#"{"properties":{"z":{"enum":[1]}}}"#,
            r#"{"properties":{"z":{"enum":[1],"type":"number"}}}"#,
        ),
        (
            "type-required",
            r#"{"properties":{"z":{"enum":[null,1]},"type":{"items":{}}}}"#,
            r#"{"properties":{"z":{"enum":[null,1],"type":["number","null"]},"type":{"items":{"type":["string","number","boolean","object","array","null"]},"anyOf":[{"type":"string"},{"type":"number"},{"type":"boolean"},{"type":"object"},{"type":"array"},{"type":"null"}]}}}"#,
        ),
        (
            "type-required",
            r#"{"properties":{"a":{"default":null},"b":{"enum":[1,"x"]},"c":{"const":true}}}"#,
            r#"{"properties":{"a":{"default":null,"anyOf":[{"type":"string"},{"type":"number"},{"type":"boolean"},{"type":"object"},{"type":"array"},{"type":"null"}]},
            "b":{"enum":[1,"x"],"anyOf":[{"type":"string"},{"type":"number"}]},"c":{"const":true,"type":"boolean"}}}"#,
        ),
        (
            "no-top-level-union",
            r##"{"anyOf":[{"properties":{"a":{"const":1}}},{"$ref":"#/b"}],"unevaluatedProperties":false}"##,
            r##"{"type":"object","properties":{"a":{"anyOf":[{"const":1},{}]}},"description":
            "The input must match anyOf: [{\"properties\":{\"a\":{\"const\":1}}},{\"$ref\":\"#/b\"}]"}"##,
        ),
        (
            "no-type-beside-ref",
            r##"{"properties":{"a":{"type":"object","$ref":"#/x"},"b":{"type":"string","anyOf":[{"const":"c"}]}}}"##,
            r##"{"properties":{"a":{"$ref":"#/x"},"b":{"anyOf":[{"const":"c","type":"string"}]}}}"##,
        ),
        (
            "no-top-level-union",
            r#"{"oneOf":[{"properties":{"a":{}}}]}"#,
            r#"{"type":"object","properties":{"a":{}},"description":"The input must match oneOf: [{\"properties\":{\"a\":{}}}]"}"#,
        ),
    ];
    for (quirk, sent, expected) in cases {
        let body = |strict, schema| {
            format!(
                r#"{{"messages":[],"tools":[{{"function":{{"name":"f",{strict}"parameters":{schema}}}}}],
                "response_format":{{"json_schema":{{"strict":true,"schema":{sent}}}}}}}"#
            )
        };
        let rules = format!("wire.schema_quirks=['no-strict','{quirk}']");
        let case = build_case(Chat, Chat, &rules, &body(r#""strict":true,"#, sent));
        case.assert_body(&body("", expected));
        assert!(
            case.run_projection().omissions.contains(&crate::projection::Omission::Parameter("tools.strict".into()))
        );
    }
}

#[test]
fn an_affinity_key_is_added_unless_the_client_sent_one() {
    let (rules, key) = ("affinity={field='prompt_cache_key',header='x-key'}", "ab".repeat(16));
    let case_without_key = build_history_case(Chat, Chat, rules, "");
    case_without_key.assert_field("prompt_cache_key", &format!("{key:?}"));
    assert_eq!(case_without_key.run_projection().headers, [("x-key".to_owned(), key)]);
    for to in [Chat, Responses] {
        build_case(Responses, to, rules, r#"{"input":[],"prompt_cache_key":"own"}"#)
            .assert_field("prompt_cache_key", r#""own""#);
    }
    assert_eq!(
        build_case(Responses, Chat, "", r#"{"prompt_cache_key":"own"}"#).project_body().get_path("prompt_cache_key"),
        None
    );
}

#[test]
fn withdrawn_tools_are_kept_but_not_allowed() {
    let (tool_f, tool_g) =
        (r#"{"type":"function","function":{"name":"f"}}"#, r#"{"type":"function","function":{"name":"g"}}"#);
    let subset = |mode| format!(r#"{{"type":"allowed_tools","allowed_tools":{{"mode":"{mode}","tools":[{tool_g}]}}}}"#);
    let cases = [
        (Chat, r#""auto""#, vec![], r#""none""#.to_owned()),
        (Messages, r#""auto""#, vec![], r#"{"type":"none"}"#.into()),
        (Chat, "null", vec!["g".to_owned()], subset("auto")),
        (Chat, r#""required""#, vec!["g".into()], subset("required")),
        (Chat, tool_g, vec!["g".into()], tool_g.into()),
        (
            Responses,
            r#""auto""#,
            vec!["g".into()],
            r#"{"type":"allowed_tools","mode":"auto","tools":[{"type":"function","name":"g"}]}"#.into(),
        ),
    ];
    for (to, choice, allowed, expected) in cases {
        let body = format!(r#"{{"messages":[],"tools":[{tool_f},{tool_g}],"tool_choice":{choice}}}"#);
        let mut case = build_case(Chat, to, "allowed_tools=true", &body);
        case.turn.plan.allowed_tools = Some(allowed);
        case.assert_field("tool_choice", &expected);
        assert_eq!(case.project_body().get_path("tools").unwrap().to_elements().len(), 2);
    }
}
