//! Tests of how a body is split into messages, tools and fields.

use bytes::Bytes;

use super::{list_json_sources, parse_body, parse_json, parse_test_message, try_parse_body};
use crate::dialect::read::{self, ParsedRequest, RequestParseError};
use crate::transcript::Dialect::{Chat, Messages, Responses};
use crate::transcript::{PromptPosition, RequestFieldValue, Role};

fn list_roles(request: &ParsedRequest) -> Vec<Role> {
    request.messages.iter().map(|message| message.role()).collect()
}

fn list_breakpoints(request: &ParsedRequest) -> Vec<(PromptPosition, Vec<u32>)> {
    request.breakpoints.iter().map(|breakpoint| (breakpoint.position, breakpoint.path.clone())).collect()
}

#[test]
fn model_and_streaming_are_parsed() {
    let request = &parse_body(Responses, r#"{"model":"m","stream":true}"#).request;
    assert_eq!((request.model.as_str(), request.is_streaming), ("m", true));
    let request = &parse_body(Chat, r#"{"messages":[],"stream":null}"#).request;
    assert_eq!((request.model.as_str(), request.is_streaming), ("", false));
}

#[test]
fn leading_system_text_follows_the_top_level_field() {
    let body = r#"{"messages":[{"role":"system","content":"b"}, {"role": "user", "content": "c"},
        {"role":"system","content":"d"},{"role":"user","content":[{"type":"tool_result"}]}],"system":"a","n":1.0}"#;
    let request = &parse_body(Messages, body).request;
    assert!(request.is_system_top_level);
    assert_eq!(
        list_json_sources(&request.system),
        [r#"{"role":"system","content":"a"}"#, r#"{"role":"system","content":"b"}"#]
    );
    assert_eq!(list_json_sources(&request.messages)[0], r#"{"role": "user", "content": "c"}"#);
    assert_eq!(list_roles(request), [Role::User, Role::System, Role::Tool]);
    let values: Vec<_> = request.fields.iter().map(|field| field.value.clone()).collect();
    assert_eq!(
        values,
        [RequestFieldValue::Messages, RequestFieldValue::System, RequestFieldValue::Json(parse_json("1.0"))]
    );
}

#[test]
fn empty_system_text_and_null_tools_remain_plain_fields() {
    for empty_value in ["null", r#""""#, "[ ]"] {
        let request =
            &parse_body(Messages, &format!(r#"{{"system":{empty_value},"tools":null,"messages":[]}}"#)).request;
        assert_eq!(
            (request.get_field("system"), request.get_field("tools")),
            (Some(&parse_json(empty_value)), Some(&parse_json("null")))
        );
        assert!(request.system.is_empty() && !request.is_system_top_level);
    }
}

#[test]
fn consecutive_assistant_items_form_one_message() {
    let assistant_items =
        r#"{"type":"reasoning","summary":[]}, {"role":"assistant","content":"a"},{"type":"web_search_call"}"#;
    let body = format!(
        r#"{{"instructions":"i","input":[{{"type":"additional_tools","tools":[]}},{{"role":"user","content":"u"}},{assistant_items} ,
        {{"type":"function_call_output"}},{{"type":"item_reference","id":"x"}},{{"type":"function_call"}} ]}}"#
    );
    let request = &parse_body(Responses, &body).request;
    assert_eq!(list_json_sources(&request.system)[0], r#"[{"role":"system","content":"i"}]"#);
    assert_eq!(request.system.len(), 2);
    assert_eq!(list_roles(request), [Role::User, Role::Assistant, Role::Tool, Role::Other, Role::Assistant]);
    assert_eq!(list_json_sources(&request.messages)[1], format!("[{assistant_items}]"));
}

#[test]
fn responses_input_may_be_a_string_or_absent() {
    assert_eq!(
        list_json_sources(&parse_body(Responses, r#"{"input":"hi"}"#).request.messages),
        [r#"[{"role":"user","content":"hi"}]"#]
    );
    assert!(parse_body(Responses, "{}").request.messages.is_empty());
}

#[test]
fn unusual_but_valid_bodies_are_parsed() {
    let body = concat!(
        "\u{feff}",
        r#"{"tools":[{}],"messages":[1],"tools":null,
        "m\u0065ssages":[7,null,"x",{"role":"critic"},{"role":"user","content":"\ud83d"}]}"#
    );
    let request = &parse_body(Chat, body).request;
    assert_eq!(list_roles(request), [Role::Other, Role::Other, Role::Other, Role::Other, Role::User]);
    assert_eq!((request.fields.len(), request.tools.len()), (2, 0));
}

#[test]
fn errors_name_their_cause() {
    let get_error = |body| try_parse_body(Chat, body, None).unwrap_err().to_string();
    assert_eq!(get_error("[]"), "the request body must be a JSON object");
    assert_eq!(get_error("{}"), "`messages` is missing");
    assert_eq!(get_error(r#"{"messages":"hi"}"#), "`messages` must be an array");
    assert_eq!(get_error(r#"{"messages":[{},]}"#), "invalid JSON at byte 16: expected a value");
    assert!(get_error(&format!(r#"{{"messages":{}"#, "[".repeat(9999))).contains("deeper"));
    let too_many = read::parse_request(Chat, &Bytes::from(r#"{"messages":[{},{},{}]}"#), 2, None, &mut |_| None);
    assert_eq!(too_many.unwrap_err(), RequestParseError::TooManyMessages(2));
}

#[test]
fn breakpoints_are_extracted_except_from_schemas_and_inputs() {
    let body = r#"{"cache_control":{},"messages":[
        {"role":"assistant","content":[{"type":"tool_use","input":{"cache_control":1}, "cache_control":{"ttl":"1h"}}]},
        {"cache_control":{}, "role":"user","content":[{"type":"tool_result","content":[{},{"cache_control":{}}]}]}],
        "system":[{"type":"text","cache_control":{},"prompt_cache_breakpoint":{},"text":"s"}],
        "tools":[{"name":"t","input_schema":{"cache_control":{}},"cache_control":{}}]}"#;
    let request = &parse_body(Messages, body).request;
    let expected = [
        (PromptPosition::Tool(0), vec![]),
        (PromptPosition::System(0), vec![0]),
        (PromptPosition::System(0), vec![0]),
        (PromptPosition::Message(0), vec![0]),
        (PromptPosition::Message(1), vec![0, 1]),
        (PromptPosition::Message(1), vec![]),
    ];
    assert_eq!(list_breakpoints(request), expected);
    assert_eq!(
        (&request.breakpoints[3].key, &request.breakpoints[3].value),
        (&"cache_control".into(), &parse_json(r#"{"ttl":"1h"}"#))
    );
    assert_eq!(request.tools[0].json, parse_json(r#"{"name":"t","input_schema":{"cache_control":{}}}"#));
    assert_eq!(list_json_sources(&request.system), [r#"{"role":"system","content":[{"type":"text","text":"s"}]}"#]);
    let expected = [
        r#"{"role":"assistant","content":[{"type":"tool_use","input":{"cache_control":1}}]}"#,
        r#"{"role":"user","content":[{"type":"tool_result","content":[{},{}]}]}"#,
    ];
    assert_eq!(list_json_sources(&request.messages), expected);
    assert!(request.get_field("cache_control").is_some());
}

#[test]
fn a_responses_breakpoint_path_starts_with_the_item_index() {
    let item = r#"{"type":"function_call_output","output":[{},{"prompt_cache_breakpoint":{"mode":"explicit"}}]}"#;
    assert_eq!(
        list_breakpoints(&parse_body(Responses, &format!(r#"{{"input":[{item}]}}"#)).request),
        [(PromptPosition::Message(0), vec![0, 1])]
    );
    assert_eq!(
        parse_test_message(Responses, &format!("[{item}]")).to_json(),
        parse_json(r#"[{"type":"function_call_output","output":[{},{}]}]"#)
    );
}

#[test]
fn a_parsed_request_does_not_reference_the_body_buffer() {
    let body = r#"{"model":"m","system":"s","tools":[{"cache_control":{}}],"messages":[{"role":"user"}]}"#;
    let body = Bytes::from(body.to_owned());
    let parsed = read::parse_request(Messages, &body, 9, None, &mut |_| None).unwrap();
    assert!(body.is_unique());
    assert!(parsed.memory_bytes() > body.len());
}
