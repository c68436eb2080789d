//! Tests of which messages, response fingerprints and tools are equivalent.

use super::{parse_json, parse_test_message};
use crate::dialect::read;
use crate::transcript::Dialect::{self, Chat, Messages, Responses};

/// Asserts that canonical hashes are equal within each group and differ between groups.
fn assert_hash_groups(dialect: Dialect, groups: &[&[&str]]) {
    let sources = groups.iter().enumerate().flat_map(|(index, group)| group.iter().map(move |source| (index, source)));
    let messages: Vec<_> =
        sources.map(|(index, source)| (index, source, parse_test_message(dialect, source))).collect();
    for (first_group, first_source, first) in &messages {
        for (second_group, second_source, second) in &messages {
            assert_eq!(first.is_equivalent_to(second), first_group == second_group, "{first_source}\n{second_source}");
        }
    }
}

#[test]
fn equivalent_text_has_one_hash() {
    assert_hash_groups(
        Chat,
        &[
            &[
                r#"{"role":"user","content":"é/\"\n😀"}"#,
                r#"{ "c\u006fntent": "\u00e9\/\u0022\u000a\ud83d\ude00 \r\n", "role": "user", "name": null }"#,
                r#"{"role":"user","content":[{"text":"é/\"\n😀","type":"text","cache_control":{},"x":[]}]}"#,
            ],
            &[r#"{"role":"user"}"#, r#"{"role":"user","content":" "}"#, r#"{"role":"user","content":"","x":{}}"#],
            &[r#"{"role":"user","content":"a"}"#],
            &[r#"{"role":"user","content":" a"}"#],
            &[r#"{"role":"user","content":"a\\n"}"#],
            &[r#"{"role":"user","content":"a\\"}"#, r#"{"role":"user","content":"a\\\n"}"#],
            &[r#"{"role":"user","content":"a\ud83d"}"#, r#"{"role":"user","content":"a\uD83D"}"#],
            &[r#"{"role":"user","content":"a\ud83e"}"#],
            &[r#"{"role":"user","content":"a","content":""}"#],
            &[r#"{"role":"user","content":"a","name":"n"}"#],
            &[r#"{"role":"user","content":"a","reasoning":"r"}"#],
            &[r#"{"role":"user","content":"a","x":false}"#],
            &[r#"{"role":"user","content":["a"]}"#],
            &[r#"{"role":"user","content":[{"text":"a"}]}"#],
            &[r#"{"role":"user","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}"#],
            &[r#"{"role":"user","content":[{"type":"text","text":"a "},{"type":"text","text":"b"}]}"#],
            &[r#"{"role":"user","content":"ab"}"#],
            &[r#"{"role":"system","content":"a"}"#],
            &[r#"{"role":"developer","content":"a"}"#],
        ],
    );
}

#[test]
fn equivalent_chat_calls_have_one_hash() {
    let build_call = |extra_members: &str, arguments: &str| {
        let function = format!(r#"{{"name":"f","arguments":{}}}"#, serde_json::json!(arguments));
        format!(r#"{{"role":"assistant","tool_calls":[{{"id":"c",{extra_members}"function":{function}}}]}}"#)
    };
    let signed = r#""index":0,"type":"function","extra_content":{"google":{"thought_signature":"s"}},"#;
    let with_reasoning =
        build_call("", r#"{"a":1,"b":"é"}"#).replacen('{', r#"{"content":null,"reasoning_content":"r","#, 1);
    assert_hash_groups(
        Chat,
        &[
            &[&with_reasoning, &build_call(signed, r#"{ "b": "\u00e9", "a": 1 }"#)],
            &[&build_call(r#""extra_content":{"google":{"x":1}},"#, r#"{"a":1,"b":"é"}"#)],
            &[&build_call("", r#"{"a":1.0,"b":"é"}"#)],
            &[&build_call("", r#"{"a":1,"b":"é "}"#)],
            &[&build_call("", r#"{"a":1,"b":"é","c":null}"#)],
            &[&build_call("", r#"{"a":[1,2]}"#)],
            &[&build_call("", r#"{"a":[12]}"#)],
            &[&build_call("", r#"{"a":1"#)],
            &[&build_call("", r#"{"a": 1"#)],
            &[&build_call("", "x")],
            &[&build_call("", r#""x""#)],
        ],
    );
}

#[test]
fn equivalent_blocks_and_items_have_one_hash() {
    assert_hash_groups(
        Messages,
        &[
            &[
                r#"{"role":"user","content":[{"type":"tool_result","content":"o","is_error":false}]}"#,
                r#"{"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"o"}]}]}"#,
            ],
            &[r#"{"role":"user","content":[{"type":"tool_result","content":"o","is_error":true}]}"#],
            &[
                r#"{"role":"assistant","content":"a"}"#,
                r#"{"role":"assistant","content":[{"type":"redacted_thinking","data":"d"},{"type":"text","text":"a"}]}"#,
            ],
            &[r#"{"role":"assistant","content":[{"type":"tool_use","input":{}}]}"#],
            &[r#"{"role":"assistant","content":[{"type":"tool_use","input":{"cache_control":""}}]}"#],
        ],
    );
    assert_hash_groups(
        Responses,
        &[
            &[
                r#"[{"role":"assistant","content":"a"}]"#,
                r#"[{"type":"reasoning","id":"r"},{"type":"message","id":"m","status":"completed","role":"assistant",
                    "content":[{"type":"output_text","text":"a\n","annotations":[]}]}]"#,
            ],
            &[r#"[{"role":"assistant","content":"a","phase":"commentary"}]"#],
            &[r#"[{"type":"item_reference","id":"1"}]"#],
            &[r#"[{"type":"item_reference","id":"2"}]"#],
            &[r#"[{"id":"1"}]"#],
            &[r#"[{"id":"2"}]"#],
            &[r#"[{"type":"apply_patch_call_output","call_id":"c","status":"completed"}]"#],
            &[r#"[{"type":"apply_patch_call_output","call_id":"c","status":"failed"}]"#],
        ],
    );
}

#[test]
fn fingerprint_and_reasoning_hash_are_equal_in_every_dialect() {
    let [chat, messages, responses] = [
        (
            Chat,
            r#"{"role":"assistant","content":"<think>t</think>\nOn it.\n","reasoning":"why",
            "reasoning_details":[{"text":"w"},{"text":"hy"}],"tool_calls":[
            {"id":"a","function":{"name":"ns__f","arguments":"{\"y\": 1.0, \"x\": 2}"}},
            {"id":"b","function":{"name":"g","arguments":""}},
            {"id":"c","function":{"name":"patch","arguments":"{\"input\":\"+\\n\"}"}}]}"#,
        ),
        (
            Messages,
            r#"{"role":"assistant","content":[{"type":"thinking","thinking":"why","signature":"s"},
            {"type":"text","text":"On "},{"type":"text","text":"it."},
            {"type":"tool_use","id":"a","name":"ns__f","input":{"x":2,"y":1}},
            {"type":"tool_use","id":"b","name":"g","input":{}},
            {"type":"tool_use","id":"c","name":"patch","input":{"input":"+\n"}}]}"#,
        ),
        (
            Responses,
            r#"[{"type":"reasoning","summary":[{"text":"why"}],"encrypted_content":"s"},
            {"role":"assistant","content":"On it."},
            {"type":"function_call","call_id":"a","namespace":"ns","name":"f","arguments":"{\"x\":2,\"y\":1}"},
            {"type":"function_call","call_id":"b","name":"g","arguments":"{}"},
            {"type":"custom_tool_call","call_id":"c","name":"patch","input":"+\n"}]"#,
        ),
    ]
    .map(|(dialect, source)| parse_test_message(dialect, source).metadata);
    for other in [&messages, &responses] {
        assert_eq!(
            (chat.response_fingerprint, &chat.call_id_hashes),
            (other.response_fingerprint, &other.call_id_hashes)
        );
        assert_eq!(chat.reasoning.unwrap().text_hash, other.reasoning.unwrap().text_hash);
        assert!(other.reasoning.unwrap().signature_hash.is_some());
    }
    assert_eq!((chat.call_id_hashes.len(), chat.reasoning.unwrap().signature_hash), (3, None));
    let text_only =
        parse_test_message(Chat, r#"{"role":"assistant","content":"On it.","reasoning_content":""}"#).metadata;
    assert_ne!(text_only.response_fingerprint, chat.response_fingerprint);
    assert_eq!((text_only.reasoning, text_only.prompt_bytes), (None, 18));
}

#[test]
fn only_ids_with_entropy_are_random() {
    let is_random = |id: &str| {
        let source =
            format!(r#"{{"role":"assistant","tool_calls":[{{"id":"{id}","function":{{"name":"getHTTPUrl"}}}}]}}"#);
        parse_test_message(Chat, &source).metadata.response_fingerprint.unwrap().has_random_call_id
    };
    let sequential_ids =
        "call_0 call_12 functions.read:3 toolu_01 read_file_2 call00001 readFile2 call_00000012 getHTTPUrl_1";
    for id in sequential_ids.split(' ').chain([""]) {
        assert!(!is_random(id), "{id}");
    }
    let random_ids =
        "D681PevKs gSIMJiOkT call_000000000000002a toolu_01A09q90qw90lq917835lq9 3f2b8c1e-77aa-4d10-9c3e-5b0e6f7a2d41";
    for id in random_ids.split(' ') {
        assert!(is_random(id), "{id}");
    }
}

#[test]
fn an_attachment_has_a_constant_size_estimate() {
    let source = r#"{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,AA"}}]}"#;
    assert_eq!(parse_test_message(Chat, source).metadata.prompt_bytes, 4012);
}

#[test]
fn a_tool_hash_ignores_only_key_order_and_breakpoints() {
    let parse_tool = |source| read::parse_tool(Messages, parse_json(source));
    let first = parse_tool(r#"{"name":"t","input_schema":{"a":1,"b":2}}"#);
    assert_eq!(
        first.canonical_hash,
        parse_tool(r#"{"input_schema": {"b":2,"a":1},"name":"\u0074","cache_control":{}}"#).canonical_hash
    );
    assert_ne!(
        first.canonical_hash,
        parse_tool(r#"{"name":"t","input_schema":{"a":1,"b":2},"strict":null}"#).canonical_hash
    );
    let remote = parse_tool(r#"{"type":"mcp","authorization":"x"}"#);
    assert_eq!(
        [(&*first.name, first.has_credential), (&*remote.name, remote.has_credential)],
        [("t", false), ("mcp", true)]
    );
}
