//! The JSON of the stored types, and the strings that are hashed into stored keys.
//!
//! Most of these types have `#[serde(default)]`, so a renamed field would read as zero without an error. Every value
//! in the samples therefore differs from its default.

use refrain::accounting::SessionStats;
use refrain::dialect::read;
use refrain::dialect::reply::DecodedResponse;
use refrain::json::Json;
use refrain::transcript::{
    Dialect, Digest, Event, EventId, FinishStatus, LearnedConstraint, LookupKey, MessageId, ProjectionOptions,
    SessionAction, SessionId, TurnReport, UpstreamTarget, Usage, WireMessage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use uuid::Uuid;

use super::assert_names;

const SAMPLE_ID: Uuid = Uuid::from_u128(7);

/// Asserts that every key and value of `sample` survives deserializing as `T` and serializing again.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(sample: Value) {
    let deserialized: T = serde_json::from_value(sample.clone()).unwrap();
    let serialized = json!(deserialized);
    assert!(is_subset(&sample, &serialized), "{sample} was serialized again as {serialized}");
}

/// Whether `actual` equals `expected`, apart from object keys that only `actual` has.
fn is_subset(expected: &Value, actual: &Value) -> bool {
    match (expected, actual) {
        (Value::Object(expected), Value::Object(_)) => {
            expected.iter().all(|(key, value)| is_subset(value, &actual[key]))
        }
        (Value::Array(expected), Value::Array(actual)) => {
            expected.len() == actual.len() && expected.iter().zip(actual).all(|(left, right)| is_subset(left, right))
        }
        _ => expected == actual,
    }
}

#[test]
fn turn_report() {
    let estimate = json!({"tokens": 9, "matched": 8, "cacheable": 7, "cached": 6, "written": 3});
    assert_round_trip::<TurnReport>(json!({
        "changes": [{"place": {"message": 1}, "was": {"tool": 2}, "cause": "clock", "repaired": true}],
        "broke": {"place": {"system": 3}, "cause": "message-edited", "tokens_lost": 4},
        "repairs": ["tool-order"],
        "direct": estimate,
        "projected": estimate,
        "restored": estimate,
        "bytes_per_token": 3.5,
        "prices": {"read": 0.5, "write": 1.25, "input": 3.0, "output": 15.0},
    }));
}

#[test]
fn session_statistics_and_usage_totals() {
    let cost = json!({"tokens": 1.5, "dollars": 2.5});
    assert_round_trip::<SessionStats>(json!({
        "created": "2031-03-04T10:00:00Z",
        "updated": "2031-03-04T11:00:00Z",
        "title": "title",
        "has_tools": true,
        "route": "route",
        "profile": "profile",
        "model": "model",
        "messages": 3,
        "kept": true,
        "tally": {
            "requests": 1,
            "repaired": 2,
            "reported": 3,
            "prompt": 4,
            "measured": 5,
            "cached": 6,
            "output": 7,
            "estimated_prompt": 8,
            "estimated_cached": 9,
            "direct": cost,
            "projected": cost,
            "potential": cost,
            "priced": 10,
            "lost": {"tool-added": {"breaks": 11, "tokens": 12}},
        },
    }));
}

#[test]
fn upstream_target_and_usage() {
    let (upstream, profile_version) = ([1; 16], [2; 16]);
    for (dialect, mode) in [("chat", "observe"), ("messages", "faithful"), ("responses", "economy")] {
        assert_round_trip::<UpstreamTarget>(json!({
            "route": "route",
            "upstream": upstream,
            "profile": "profile",
            "profile_version": profile_version,
            "model": "model",
            "dialect": dialect,
            "mode": mode,
        }));
    }
    assert_round_trip::<Usage>(json!({"prompt": 1, "cached": 2, "written": 3, "output": 4, "reasoning": 5}));
}

#[test]
fn projection_options_and_learned_constraints() {
    assert_round_trip::<ProjectionOptions>(json!({"lessons": ["needs-reasoning"], "keep_recent": 3}));
    assert_round_trip::<Vec<LearnedConstraint>>(json!([
        "needs-reasoning",
        "refuses-reasoning",
        "stale-reasoning",
        {"refuses-parameter": "store"},
        {"renames-parameter": {"from": "max_tokens", "to": "max_completion_tokens"}},
        {"refuses-message-key": "name"},
        {"refuses-part": "image"},
        {"refuses-part": "audio"},
        {"refuses-part": "video"},
        {"refuses-part": "file"},
        "refuses-developer-role",
        "refuses-late-system",
        "refuses-marks",
        {"speaks": "responses"},
    ]));
}

#[test]
fn session_actions() {
    assert_round_trip::<Vec<SessionAction>>(json!([
        {"checkpoint": {"message": SAMPLE_ID, "label": "label"}},
        {"rewind": {"to": SAMPLE_ID}},
        {"compact": {"keep_recent": 3}},
        "import",
        {"fork": {"source": SAMPLE_ID}},
    ]));
}

/// Returns the hashes by which a request that quotes the reply `message` finds its session.
fn compute_quote_hashes(message: WireMessage) -> Vec<Digest> {
    let response = DecodedResponse { choices: vec![(message, FinishStatus::Finished)], ..DecodedResponse::default() };
    let (turn_id, message_id) = (EventId(SAMPLE_ID), MessageId(SAMPLE_ID));
    let events =
        refrain::ingest::build_reply_events(turn_id, response, message_id, Default::default(), &mut Uuid::new_v4);
    let Some(Event::Reply(reply)) = events.last() else { panic!("no reply in {events:?}") };
    reply.quote_hashes.clone()
}

/// A changed hash would make stored sessions unreachable.
#[test]
fn lookup_keys_and_message_hashes() {
    let prefix_hash = Digest::from_parts(&[b"prefix"]);
    let mut hashes = vec![
        format!("client session {}", LookupKey::for_client_session(prefix_hash).digest),
        format!("fork source {}", LookupKey::for_fork_source(SessionId(SAMPLE_ID)).digest),
        format!("response id {}", LookupKey::for_response_id("resp_1").digest),
    ];
    let (call_id, arguments) =
        ("call_x7Kq2mVb9RtL4wZp8NcY3hJd", r#"{"prompt":"List the shelves of the archive by title."}"#);
    let chat_call = json!({"id": call_id, "type": "function", "function": {"name": "task", "arguments": arguments}});
    let input: Value = serde_json::from_str(arguments).unwrap();
    let messages_call = json!({"type": "tool_use", "id": call_id, "name": "task", "input": input});
    let responses_call = json!({"type": "function_call", "call_id": call_id, "name": "task", "arguments": arguments});
    for (dialect, message) in [
        (Dialect::Chat, json!({"role": "assistant", "tool_calls": [chat_call]})),
        (Dialect::Messages, json!({"role": "assistant", "content": [messages_call]})),
        (Dialect::Responses, json!([responses_call])),
    ] {
        let message = read::parse_message(dialect, Json::from_value(&message));
        hashes.push(format!("{dialect} canonical hash {}", message.metadata.canonical_hash));
        hashes.extend(
            LookupKey::for_assistant_message(&message, prefix_hash)
                .map(|key| format!("{dialect} reply key {}", key.digest)),
        );
        hashes.extend(compute_quote_hashes(message).iter().map(|hash| format!("{dialect} quote {hash}")));
    }
    assert_names("stored_hashes", hashes);
}
