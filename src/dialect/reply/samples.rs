//! One reply in each dialect, for tests: reasoning, text with a split emoji, and two calls.

use std::fmt::Write;

use bytes::Bytes;

use super::TranslationTarget;
use crate::dialect::read;
use crate::json::Json;
use crate::transcript::{Dialect, EventId, RequestField, RequestFieldValue, Usage};

pub const DIALECTS: [Dialect; 3] = [Dialect::Chat, Dialect::Messages, Dialect::Responses];
pub const SSE: &str = "text/event-stream; charset=utf-8";
pub const JSON: &str = "application/json";
pub const USAGE: Usage = Usage {
    prompt_tokens: Some(100),
    cached_tokens: Some(70),
    cache_write_tokens: Some(20),
    output_tokens: Some(9),
    reasoning_tokens: Some(4),
};

const CHAT_USAGE: &str = r#"{"prompt_tokens":100,"completion_tokens":9,"total_tokens":109,"prompt_tokens_details":{"cached_tokens":70,"cache_write_tokens":20},"completion_tokens_details":{"reasoning_tokens":4}}"#;
const CHAT_MESSAGE: &str = r#"{"role":"assistant","content":"Tide \ud83c\udf0a à six","reasoning_content":"Check both ports.","extra_content":{"signature":"SEALED"},"tool_calls":[{"id":"call_a","type":"function","function":{"name":"tide","arguments":"{\"port\":\"Brest\"}"}},{"id":"call_b","type":"function","function":{"name":"clock","arguments":"{}"}}]}"#;
const MESSAGES_CONTENT: &str = r#"[{"type":"thinking","thinking":"Check both ports.","signature":"SEALED"},{"type":"redacted_thinking","data":"SEALED"},{"type":"text","text":"Tide \ud83c\udf0a à six","citations":[{"type":"char_location"}]},{"type":"tool_use","id":"call_a","name":"tide","input":{"port":"Brest"}},{"type":"tool_use","id":"call_b","name":"clock","input":{}}]"#;
const ITEMS: [&str; 4] = [
    r#"{"type":"reasoning","id":"rs_1","summary":[{"type":"summary_text","text":"Check "},{"type":"summary_text","text":"both ports."}],"encrypted_content":"SEALED"}"#,
    r#"{"type":"message","id":"msg_1","role":"assistant","phase":"commentary","content":[{"type":"output_text","text":"Tide \ud83c\udf0a à six"}]}"#,
    r#"{"type":"function_call","call_id":"call_a","name":"tide","arguments":"{\"port\":\"Brest\"}"}"#,
    r#"{"type":"function_call","call_id":"call_b","name":"clock","arguments":"{}"}"#,
];
const TEXT: [&str; 5] = ["Tide", " ", r"\ud83c", r"\udf0a à", " six"];

pub fn build_target(dialect: Dialect, is_streaming: bool, tools: &[&'static str]) -> TranslationTarget {
    let build_field = |key: &str, value| RequestField { key: key.into(), value: RequestFieldValue::Json(value) };
    let options = Json::from_static(r#"{"include_usage":true}"#);
    TranslationTarget {
        dialect,
        fields: [
            build_field("model", "m".into()),
            build_field("stream", Json::from_value(&is_streaming)),
            build_field("stream_options", options),
        ]
        .into(),
        tools: tools.iter().map(|tool| read::parse_tool(dialect, Json::from_static(tool)).into()).collect(),
        turn_id: EventId(uuid::Uuid::from_u128(7)),
        created_at: 1_700_000_000,
    }
}

/// Returns the JSON of the wire message that the reply is recorded as.
pub fn build_message_json(dialect: Dialect) -> String {
    match dialect {
        Dialect::Chat => CHAT_MESSAGE.into(),
        Dialect::Messages => format!(r#"{{"role":"assistant","content":{MESSAGES_CONTENT}}}"#),
        Dialect::Responses => format!("[{}]", ITEMS.join(",")),
    }
}

pub fn build_json_body(dialect: Dialect) -> Bytes {
    Bytes::from(match dialect {
        Dialect::Chat => format!(
            r#"{{"model":"m-1","choices":[{{"message":{CHAT_MESSAGE},"finish_reason":"tool_calls"}}],"usage":{CHAT_USAGE}}}"#
        ),
        Dialect::Messages => format!(
            r#"{{"type":"message","model":"m-1","content":{MESSAGES_CONTENT},"stop_reason":"tool_use","usage":{{"input_tokens":10,"cache_read_input_tokens":70,"cache_creation_input_tokens":20,"output_tokens":9,"output_tokens_details":{{"thinking_tokens":4}}}}}}"#
        ),
        Dialect::Responses => format!(
            r#"{{"id":"resp_1","model":"m-1","status":"completed","error":null,"output":{},"usage":{{"input_tokens":100,"input_tokens_details":{{"cached_tokens":70,"cache_write_tokens":20}},"output_tokens":9,"output_tokens_details":{{"reasoning_tokens":4}}}}}}"#,
            build_message_json(dialect)
        ),
    })
}

pub fn build_stream_body(dialect: Dialect) -> Bytes {
    encode_sse(list_events(dialect))
}

pub fn encode_sse(events: impl IntoIterator<Item = impl AsRef<str>>) -> Bytes {
    let mut stream = String::new();
    events.into_iter().for_each(|data| write!(stream, "data: {}\n\n", data.as_ref()).unwrap());
    stream.into()
}

pub fn build_chunk(delta: &str) -> String {
    format!(r#"{{"model":"m-1","choices":[{{"index":0,"delta":{delta},"finish_reason":null}}],"usage":null}}"#)
}

pub fn build_finish_chunk(reason: &str) -> String {
    format!(r#"{{"choices":[{{"index":0,"delta":{{}},"finish_reason":"{reason}"}}]}}"#)
}

pub fn list_events(dialect: Dialect) -> Vec<String> {
    match dialect {
        Dialect::Chat => list_chat_events(),
        Dialect::Messages => list_messages_events(),
        Dialect::Responses => list_responses_events(),
    }
}

fn list_chat_events() -> Vec<String> {
    let build_call_chunk = |call: &str| build_chunk(&format!(r#"{{"tool_calls":[{call}]}}"#));
    let mut events = vec![build_chunk(r#"{"role":"assistant","content":""}"#)];
    events
        .extend(["Check", " both", " ports."].map(|text| build_chunk(&format!(r#"{{"reasoning_content":"{text}"}}"#))));
    events.extend(TEXT.map(|text| build_chunk(&format!(r#"{{"content":"{text}"}}"#))));
    events.extend([
        build_call_chunk(
            r#"{"index":0,"id":"call_a","type":"function","function":{"name":"tide","arguments":"{\"port\""}}"#,
        ),
        build_call_chunk(r#"{"index":1,"id":"call_b","type":"function","function":{"name":"clock","arguments":"{"}}"#),
        build_call_chunk(r#"{"index":0,"function":{"arguments":":\"Brest\"}"}}"#),
        build_call_chunk(r#"{"index":1,"function":{"arguments":"}"}}"#),
        build_chunk(r#"{"extra_content":{"signature":"SEALED"}}"#),
        build_finish_chunk("tool_calls"),
        format!(r#"{{"choices":[],"usage":{CHAT_USAGE}}}"#),
        "[DONE]".into(),
    ]);
    events
}

fn list_messages_events() -> Vec<String> {
    let build_delta = |kind: &str, key: &str, value: &str| format!(r#"{{"type":"{kind}_delta","{key}":"{value}"}}"#);
    let mut thinking = ["Check", " both", " ports."].map(|text| build_delta("thinking", "thinking", text)).to_vec();
    thinking.extend(["SEA", "LED"].map(|fragment| build_delta("signature", "signature", fragment)));
    let mut text = TEXT.map(|text| build_delta("text", "text", text)).to_vec();
    text.push(r#"{"type":"citations_delta","citation":{"type":"char_location"}}"#.into());
    let input =
        ["", r#"{\"port\""#, r#":\"Brest\"}"#].map(|part| build_delta("input_json", "partial_json", part)).to_vec();
    let blocks = [
        (r#"{"type":"thinking","thinking":"","signature":""}"#, thinking),
        (r#"{"type":"redacted_thinking","data":"SEALED"}"#, vec![]),
        (r#"{"type":"text","text":""}"#, text),
        (r#"{"type":"tool_use","id":"call_a","name":"tide","input":{}}"#, input),
        (r#"{"type":"tool_use","id":"call_b","name":"clock","input":{}}"#, vec![]),
    ];
    let mut events = vec![
        r#"{"type":"message_start","message":{"model":"m-1","content":[],"usage":{"input_tokens":10,"cache_read_input_tokens":70,"cache_creation_input_tokens":20,"output_tokens":1}}}"#.into(),
        r#"{"type":"ping"}"#.into(),
    ];
    for (index, (start, deltas)) in blocks.into_iter().enumerate() {
        events.push(format!(r#"{{"type":"content_block_start","index":{index},"content_block":{start}}}"#));
        events.extend(
            deltas.iter().map(|delta| format!(r#"{{"type":"content_block_delta","index":{index},"delta":{delta}}}"#)),
        );
        events.push(format!(r#"{{"type":"content_block_stop","index":{index}}}"#));
    }
    events.push(r#"{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"output_tokens":9,"output_tokens_details":{"thinking_tokens":4}}}"#.into());
    events.push(r#"{"type":"message_stop"}"#.into());
    events
}

fn list_responses_events() -> Vec<String> {
    let build_event =
        |kind: &str, index: usize, rest: &str| format!(r#"{{"type":"response.{kind}","output_index":{index},{rest}}}"#);
    let build_added_event = |index, item: &str| build_event("output_item.added", index, &format!(r#""item":{item}"#));
    let build_done_event =
        |index: usize| build_event("output_item.done", index, &format!(r#""item":{}"#, ITEMS[index]));
    let mut events = vec![
        r#"{"type":"response.created","response":{"id":"resp_1","model":"m-1","status":"in_progress"}}"#.into(),
        build_added_event(0, r#"{"type":"reasoning","id":"rs_1","summary":[],"encrypted_content":"SEA"}"#),
        build_event("reasoning_summary_text.delta", 0, r#""summary_index":0,"delta":"Check ""#),
        build_event("reasoning_summary_text.delta", 0, r#""summary_index":1,"delta":"both ports.""#),
        build_done_event(0),
        build_added_event(1, r#"{"type":"message","id":"msg_1","role":"assistant","content":[]}"#),
    ];
    events.extend(
        TEXT.map(|text| build_event("output_text.delta", 1, &format!(r#""content_index":0,"delta":"{text}""#))),
    );
    events.extend([
        build_done_event(1),
        build_added_event(2, r#"{"type":"function_call","call_id":"call_a","name":"tide","arguments":""}"#),
        build_event("function_call_arguments.delta", 2, r#""delta":"{\"port\"""#),
        build_event("function_call_arguments.delta", 2, r#""delta":":\"Brest\"}""#),
        build_done_event(2),
        build_done_event(3),
        format!(
            r#"{{"type":"response.completed","response":{}}}"#,
            Json::from_validated(build_json_body(Dialect::Responses)).to_source()
        ),
    ]);
    events
}
