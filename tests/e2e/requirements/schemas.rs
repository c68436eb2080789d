//! Schemas are adapted to an upstream's limits, and a strict one only without loss.

use serde_json::{Value, json};

use super::{PATHS, build_tool_request, send_request, start_proxy};
use crate::support::{CHAT_PATH, MockResponse, build_request};

const PATTERN_PROFILE: &str =
    "dialects = ['chat']\nwire.requires = ['schema-properties', 'schema-items', 'no-unicode-classes', 'no-lookaround']";

fn build_schema(property: Value) -> Value {
    json!({"type": "object", "properties": {"pattern": property}})
}

#[test]
fn tool_schemas_are_completed_and_patterns_rewritten_from_every_dialect() {
    let (upstream, proxy) = start_proxy(PATTERN_PROFILE);
    upstream.set_default_handler(|_| MockResponse::chat("Done."));
    for (property, expected, is_lossless) in [
        (json!({"type": "object"}), json!({"type": "object", "properties": {}}), true),
        (
            json!({"anyOf": [{"type": ["array", "null"]}]}),
            json!({"anyOf": [{"type": ["array", "null"], "items": {}}]}),
            true,
        ),
        (
            json!({"pattern": r"^[^\p{Cc}/]\p{Zl}$"}),
            json!({"pattern": r"^[^\u0000-\u001f\u007f-\u009f/][\u2028]$"}),
            true,
        ),
        (json!({"pattern": r"\\p{L}[(?=]\(?!"}), json!({"pattern": r"\\p{L}[(?=]\(?!"}), true),
        (json!({"not": {"pattern": "(?=a)"}}), json!({"description": r#"{"not":{"pattern":"(?=a)"}}"#}), false),
        (
            json!({"oneOf": [{"pattern": "(?=a)"}, {"const": "b"}]}),
            json!({"anyOf": [{"description": r#"{"pattern":"(?=a)"}"#}, {"const": "b"}]}),
            false,
        ),
        (json!({"pattern": r"\p{L}"}), json!({"description": r#"{"pattern":"\\p{L}"}"#}), false),
        (
            json!({"description": "Id", "pattern": "(?!a)"}),
            json!({"description": "Id\n\n{\"pattern\":\"(?!a)\"}"}),
            false,
        ),
    ] {
        let schema = build_schema(property.clone());
        let get_sent_schema = || upstream.last_request().json()["tools"][0]["function"]["parameters"].clone();
        for path in PATHS {
            let response = send_request(&proxy, path, &build_tool_request(path, "get_tide", &schema)).assert_ok();
            assert_eq!(get_sent_schema(), build_schema(expected.clone()));
            assert_eq!(response.header("x-refrain-omitted"), (!is_lossless).then_some("schema-constraints"));
        }
        let mut strict_request = build_tool_request(CHAT_PATH, "get_tide", &schema);
        strict_request["tools"][0]["function"]["strict"] = true.into();
        send_request(&proxy, CHAT_PATH, &strict_request).assert_ok();
        assert_eq!(get_sent_schema(), build_schema(if is_lossless { expected } else { property }));
    }
}

#[test]
fn a_response_schema_is_reduced_for_anthropic_unless_it_is_strict() {
    let schema = json!({"type": "object", "properties": {
        "depth": {"type": "integer", "minimum": 1},
        "date": {"type": "string", "format": "date"},
    }});
    let reduced = json!({"type": "object", "additionalProperties": false, "properties": {
        "depth": {"type": "integer", "description": "{\"minimum\":1}"},
        "date": {"type": "string", "format": "date"},
    }});
    for (is_opted_in, is_strict, expected) in [(false, false, &reduced), (false, true, &schema), (true, true, &reduced)]
    {
        let (upstream, proxy) =
            start_proxy(&format!("extends = 'anthropic'\nwire.loosen_strict_schemas = {is_opted_in}"));
        upstream.set_default_handler(|_| {
            MockResponse::error(400, "For 'integer' type, property 'minimum' is not supported")
        });
        let mut request = build_request("How deep?");
        request["response_format"] =
            json!({"type": "json_schema", "json_schema": {"name": "depth", "strict": is_strict, "schema": schema}});
        send_request(&proxy, CHAT_PATH, &request).assert_error(400, "'minimum' is not supported");
        assert_eq!(upstream.requests().len(), 1);
        assert_eq!(&upstream.last_request().json()["output_config"]["format"]["schema"], expected);
    }
}

#[test]
fn a_reduced_schema_still_accepts_the_keys_and_items_that_it_asks_for() {
    let (upstream, proxy) = start_proxy("dialects = ['chat']\nwire.requires = ['grammar-subset']");
    upstream.set_default_handler(|_| MockResponse::chat("Done."));
    let reduce_schema = |schema: &Value| {
        let mut request = build_request("How deep?");
        request["response_format"] = json!({"type": "json_schema", "json_schema": {"name": "depth", "schema": schema}});
        send_request(&proxy, CHAT_PATH, &request).assert_ok();
        upstream.last_request().json()["response_format"]["json_schema"]["schema"].clone()
    };
    let [first, second] = ["a", "b"].map(|name| json!({"properties": {name: {}}, "required": [name]}));
    for schema in [
        json!({"allOf": [first, second]}),
        json!({"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": first, "b": second}}),
        json!({"properties": {"kind": {}}, "anyOf": [first, second]}),
        json!({"properties": {"a": {}}, "required": ["a", "b"]}),
        json!({"properties": {"a": {}}, "additionalProperties": {"type": "string"}}),
        json!({"properties": {"a": {}}, "patternProperties": {"^x-": {}}}),
    ] {
        assert_eq!(reduce_schema(&schema), schema);
    }
    assert_eq!(reduce_schema(&json!({"anyOf": [first, second]}))["anyOf"][1]["additionalProperties"], false);
    assert_eq!(reduce_schema(&json!({"prefixItems": [{}], "items": false})).get("items"), None);
}

#[test]
fn a_top_level_union_is_flattened_and_reported_unless_the_tool_is_strict() {
    let (upstream, proxy) = start_proxy("dialects = ['chat']\nwire.schema_quirks = ['no-top-level-union']");
    upstream.set_default_handler(|_| MockResponse::chat("Done."));
    let schema = json!({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    for is_strict in [false, true] {
        let mut request = build_tool_request(CHAT_PATH, "get_tide", &schema);
        request["tools"][0]["function"]["strict"] = is_strict.into();
        let response = send_request(&proxy, CHAT_PATH, &request).assert_ok();
        assert_eq!(upstream.last_request().json()["tools"][0]["function"]["parameters"] == schema, is_strict);
        assert_eq!(response.header("x-refrain-omitted"), (!is_strict).then_some("schema-constraints"));
    }
}

#[test]
fn a_pattern_that_is_refused_for_an_unknown_reason_moves_to_the_description() {
    let (upstream, proxy) = start_proxy("");
    upstream.enqueue(MockResponse::error(400, "'(?<id>a)' is not a 'regex'.")).enqueue(MockResponse::chat("Done."));
    let request = build_tool_request(CHAT_PATH, "get_tide", &build_schema(json!({"pattern": "(?<id>a)"})));
    send_request(&proxy, CHAT_PATH, &request).assert_ok();
    let expected = build_schema(json!({"description": "{\"pattern\":\"(?<id>a)\"}"}));
    assert_eq!(upstream.last_request().json()["tools"][0]["function"]["parameters"], expected);
}
