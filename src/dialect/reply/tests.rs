use bytes::Bytes;
use proptest::prelude::*;

use super::samples::{self, DIALECTS, JSON, SSE, USAGE, build_chunk, build_finish_chunk, build_target, encode_sse};
use super::*;
use crate::json::Json;
use crate::profile::UsageRules;
use crate::transcript::Dialect::{Chat, Messages, Responses};
use crate::transcript::{Dialect, FinishStatus};

fn decode_body(dialect: Dialect, content_type: &str, body: &Bytes) -> DecodedResponse {
    decode_response_body(dialect, content_type, body, &UsageRules::default()).unwrap()
}

fn get_first_choice_json(response: &DecodedResponse) -> String {
    response.choices[0].0.to_json().to_source().into_owned()
}

/// Returns the recorded response and the bytes that the client receives.
fn translate_body(
    from: Dialect,
    content_type: &str,
    body: &Bytes,
    client: TranslationTarget,
) -> (DecodedResponse, String) {
    let mut reader = ResponseReader::new(from, UsageRules::default(), Some(client));
    reader.read_body(content_type, body);
    (reader.take_response(), String::from_utf8(reader.take_translation().unwrap().into()).unwrap())
}

fn build_chat_stream(deltas: &[&str]) -> Bytes {
    encode_sse(deltas.iter().map(|delta| build_chunk(delta)).chain([build_finish_chunk("stop")]))
}

fn parse_events(stream: &str) -> Vec<Json> {
    let lines = stream.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
    lines.map(|data| Json::parse(data.to_owned()).unwrap()).collect()
}

#[test]
fn streamed_and_unstreamed_replies_decode_equally_at_any_split() {
    for dialect in DIALECTS {
        let assert_response = |response: DecodedResponse| {
            assert_eq!(get_first_choice_json(&response), samples::build_message_json(dialect));
            assert_eq!((response.choices[0].1, response.usage), (FinishStatus::Finished, USAGE));
            assert_eq!(response.response_id.as_deref(), (dialect == Responses).then_some("resp_1"));
        };
        assert_response(decode_body(dialect, JSON, &samples::build_json_body(dialect)));
        let stream = samples::build_stream_body(dialect);
        for split_offset in 0..stream.len() {
            let mut reader = ResponseReader::new(dialect, UsageRules::default(), None);
            assert_eq!(reader.feed(&stream[..split_offset]), None);
            assert!(reader.feed(&stream[split_offset..]).is_some());
            assert_response(reader.take_response());
        }
    }
}

#[test]
fn the_client_receives_the_recorded_reply_in_every_dialect_pair() {
    for (from, to) in DIALECTS.into_iter().flat_map(|from| DIALECTS.map(|to| (from, to))) {
        for (content_type, body) in [(SSE, samples::build_stream_body(from)), (JSON, samples::build_json_body(from))] {
            for is_streaming in [true, false] {
                let case = format!("{from} {content_type} to {to}, streamed: {is_streaming}");
                let (recorded, sent) = translate_body(from, content_type, &body, build_target(to, is_streaming, &[]));
                let received = decode_body(to, if is_streaming { SSE } else { JSON }, &sent.clone().into());
                let (recorded_metadata, received_metadata) =
                    (&recorded.choices[0].0.metadata, &received.choices[0].0.metadata);
                assert_eq!(get_first_choice_json(&recorded), samples::build_message_json(from), "{case}");
                assert_eq!(recorded_metadata.response_fingerprint, received_metadata.response_fingerprint, "{case}");
                assert_eq!(
                    recorded_metadata.reasoning.unwrap().text_hash,
                    received_metadata.reasoning.unwrap().text_hash,
                    "{case}"
                );
                assert_eq!((received.choices[0].1, received.usage), (FinishStatus::Finished, USAGE), "{case}");
                assert_eq!(recorded.response_id, received.response_id, "{case}");
                assert!(sent.contains("m-1") && !sent.contains("SEA") && !sent.contains(r#"\ud83c""#), "{case}");
            }
        }
    }
}

#[test]
fn a_truncated_stream_gets_an_error_and_no_terminal_event() {
    for (from, to) in DIALECTS.into_iter().flat_map(|from| DIALECTS.map(|to| (from, to))) {
        let events = samples::list_events(from);
        for event_count in 0..events.len() - if from == Chat { 2 } else { 0 } {
            let (recorded, sent) =
                translate_body(from, SSE, &encode_sse(&events[..event_count]), build_target(to, true, &[]));
            assert!(recorded.choices.iter().all(|(_, status)| *status == FinishStatus::Partial));
            assert!(parse_events(&sent).last().unwrap().to_source().contains("upstream_ended_early"));
            for terminal_marker in ["[DONE]", r#""finish_reason":""#, "message_stop", "response.completed"] {
                assert!(!sent.contains(terminal_marker), "{from} to {to} after {event_count}: {sent}");
            }
        }
    }
}

#[test]
fn an_interrupted_stream_is_recorded_up_to_the_interruption() {
    for (dialect, event_count) in [(Chat, 5), (Messages, 13), (Responses, 7)] {
        let response = decode_body(dialect, SSE, &encode_sse(&samples::list_events(dialect)[..event_count]));
        assert!(get_first_choice_json(&response).contains(r#""Tide""#), "{}", get_first_choice_json(&response));
    }
}

#[test]
fn an_error_in_a_stream_keeps_its_message() {
    for (from, error) in [
        (Chat, r#"{"error":{"message":"busy","code":429}}"#),
        (Messages, r#"{"type":"error","error":{"type":"rate_limit_error","message":"busy"}}"#),
        (Responses, r#"{"type":"error","code":"rate_limit_exceeded","message":"busy"}"#),
        (
            Responses,
            r#"{"type":"response.failed","response":{"error":{"code":"rate_limit_exceeded","message":"busy"}}}"#,
        ),
    ] {
        for to in DIALECTS {
            let (_, sent) = translate_body(
                from,
                SSE,
                &encode_sse([&*samples::list_events(from)[0], error]),
                build_target(to, true, &[]),
            );
            let error = parse_events(&sent).iter().find_map(|event| event.get_path("error")).unwrap();
            assert_eq!(
                (error.get_path("message"), error.get_path("type")),
                (Some("busy".into()), Some("rate_limit_error".into()))
            );
        }
    }
}

#[test]
fn limits_and_refusals_are_translated() {
    let limited = encode_sse([build_chunk(r#"{"content":"Once"}"#), build_finish_chunk("length")]);
    let refused = build_chat_stream(&[r#"{"refusal":"No."}"#]);
    for (body, to, expected) in [
        (&limited, Messages, r#""stop_reason":"max_tokens""#),
        (&limited, Responses, r#""incomplete_details":{"reason":"max_output_tokens"}"#),
        (&refused, Messages, r#""text":"No."}],"stop_reason":"refusal""#),
        (&refused, Responses, r#"{"type":"refusal","refusal":"No."}"#),
    ] {
        let (_, sent) = translate_body(Chat, SSE, body, build_target(to, false, &[]));
        assert!(sent.contains(expected), "{sent}");
    }
    assert_eq!(decode_body(Chat, SSE, &limited).choices[0].1, FinishStatus::Limited);
}

#[test]
fn tool_calls_use_the_clients_declaration() {
    let tools = [
        r#"{"type":"custom","name":"patch"}"#,
        r#"{"type":"namespace","name":"sea","tools":[{"type":"function","name":"tide"}]}"#,
    ];
    let body = build_chat_stream(&[
        r#"{"tool_calls":[{"index":0,"id":"a","function":{"name":"patch","arguments":"{\"input\":\"+ \\\"x"}}]}"#,
        r#"{"tool_calls":[{"index":0,"function":{"arguments":"\\\"\\n\"}"}}]}"#,
        r#"{"tool_calls":[{"index":1,"function":{"name":"sea__tide"}}]}"#,
    ]);
    let (recorded, sent) = translate_body(Chat, SSE, &body, build_target(Responses, true, &tools));
    let received = decode_body(Responses, SSE, &sent.clone().into());
    assert!(
        get_first_choice_json(&received)
            .contains(r#""type":"custom_tool_call","call_id":"a","name":"patch","input":"+ \"x\"\n""#)
    );
    assert!(get_first_choice_json(&received).contains(r#""namespace":"sea","name":"tide","arguments":"{}""#));
    assert_eq!(
        recorded.choices[0].0.metadata.response_fingerprint,
        received.choices[0].0.metadata.response_fingerprint
    );
    for (number, event) in parse_events(&sent).iter().enumerate() {
        assert_eq!(event.get_path("sequence_number"), Some(Json::from_value(&number)));
    }
}

#[test]
fn an_upstream_namespace_is_flattened_into_the_name() {
    let call = r#"{"type":"function_call","call_id":"a","namespace":"sea","name":"tide","arguments":""}"#;
    let body = encode_sse([format!(r#"{{"type":"response.output_item.added","item":{call}}}"#)]);
    assert!(translate_body(Responses, SSE, &body, build_target(Chat, true, &[])).1.contains(r#""name":"sea__tide""#));
}

#[test]
fn interleaved_calls_become_sequential_blocks() {
    let (_, sent) = translate_body(Chat, SSE, &samples::build_stream_body(Chat), build_target(Messages, true, &[]));
    let indexes: Vec<u64> =
        parse_events(&sent).iter().filter_map(|event| event.get_path("index")?.deserialize_as()).collect();
    assert!(indexes.is_sorted() && indexes.last() == Some(&3), "{indexes:?}");
}

#[test]
fn text_and_pings_are_forwarded_without_buffering() {
    let mut reader = ResponseReader::new(Chat, UsageRules::default(), Some(build_target(Messages, true, &[])));
    let mut feed_and_translate = |bytes: &[u8]| {
        reader.feed(bytes);
        String::from_utf8(reader.take_translation().unwrap().into()).unwrap()
    };
    assert_eq!(feed_and_translate(b": wait\n\n"), ": keep-alive\n\n");
    assert!(feed_and_translate(&encode_sse([build_chunk(r#"{"content":"Hi"}"#)])).ends_with("\"text\":\"Hi\"}}\n\n"));
    assert!(feed_and_translate(b": wait\n\n").starts_with("event: ping\n"));
}

#[test]
fn a_chat_client_gets_a_usage_chunk_only_with_include_usage() {
    let mut client = build_target(Chat, true, &[]);
    client.fields = client.fields[..2].into();
    assert!(!translate_body(Messages, SSE, &samples::build_stream_body(Messages), client).1.contains("usage"));
}

#[test]
fn chat_chunk_variants_are_assembled() {
    let cases: [(&[&str], &str); 5] = [
        (
            &[
                r#"{"reasoning":"a","reasoning_details":[{"type":"reasoning.text","text":"a","index":0}]}"#,
                r#"{"reasoning":"b","reasoning_details":[{"type":"reasoning.text","text":"b","index":0}]}"#,
                r#"{"reasoning":"c","reasoning_details":[{"type":"reasoning.text","text":"c","index":0}]}"#,
                r#"{"reasoning_details":[{"type":"reasoning.text","signature":"S","index":0}]}"#,
                r#"{"reasoning_details":[{"type":"reasoning.encrypted","data":"D"},{"type":"reasoning.encrypted","data":"E"}]}"#,
            ],
            r#""reasoning":"abc","reasoning_details":[{"type":"reasoning.text","index":0,"text":"abc","signature":"S"},{"type":"reasoning.encrypted","data":"D"},{"type":"reasoning.encrypted","data":"E"}]"#,
        ),
        (
            &[
                r#"{"content":[{"type":"thinking","thinking":[{"type":"text","text":"a"}]}]}"#,
                r#"{"content":[{"type":"thinking","thinking":[{"type":"text","text":"b"}]}]}"#,
                r#"{"content":"c"}"#,
            ],
            r#"[{"type":"thinking","thinking":[{"type":"text","text":"ab"}]},{"type":"text","text":"c"}]"#,
        ),
        (
            &[
                r#"{"tool_calls":[{"id":"a","function":{"name":"f","arguments":"{}"},"extra_content":{"s":"S"}}]}"#,
                r#"{"tool_calls":[{"id":"b","function":{"name":"f","arguments":{"n":1}}}]}"#,
            ],
            r#""extra_content":{"s":"S"},"function":{"name":"f","arguments":"{}"}},{"id":"b","type":"function","function":{"name":"f","arguments":"{\"n\":1}"}}]"#,
        ),
        (
            &[
                r#"{"tool_calls":[{"index":0,"id":"a","function":{"name":"get_"}}]}"#,
                r#"{"tool_calls":[{"index":0,"id":"","function":{"name":"tide","arguments":"{"}}]}"#,
                r#"{"tool_calls":[{"index":0,"id":"z","function":{"name":null,"arguments":"}"}}]}"#,
            ],
            r#"[{"id":"a","type":"function","function":{"name":"get_tide","arguments":"{}"}}]"#,
        ),
        (
            &[
                r#"{"content":"a","annotations":[1]}"#,
                r#"{"content":"b","annotations":[1]}"#,
                r#"{"content":"c","annotations":[1]}"#,
            ],
            r#""content":"abc","annotations":[1,1,1]"#,
        ),
    ];
    for (deltas, expected) in cases {
        let (recorded, sent) = translate_body(Chat, SSE, &build_chat_stream(deltas), build_target(Messages, true, &[]));
        assert!(get_first_choice_json(&recorded).contains(expected), "{}", get_first_choice_json(&recorded));
        let received = decode_body(Messages, SSE, &sent.into());
        let summarize = |response: &DecodedResponse| {
            let metadata = &response.choices[0].0.metadata;
            (metadata.response_fingerprint, metadata.reasoning.and_then(|reasoning| reasoning.text_hash))
        };
        assert_eq!(summarize(&recorded), summarize(&received), "{expected}");
    }
}

#[test]
fn each_choice_is_assembled_separately() {
    let build_choice = |index, text, finish_reason| {
        format!(r#"{{"choices":[{{"index":{index},"delta":{{"content":"{text}"}},"finish_reason":{finish_reason}}}]}}"#)
    };
    let events = [
        build_choice(1, "x", "null"),
        build_choice(0, "a", "null"),
        build_choice(1, "y", "null"),
        build_choice(0, "b", "\"stop\""),
    ];
    let choices = decode_body(Chat, SSE, &encode_sse(events)).choices;
    let contents: Vec<_> =
        choices.iter().map(|(message, status)| (message.to_json().get_path("content").unwrap(), *status)).collect();
    assert_eq!(contents, [("ab".into(), FinishStatus::Finished), ("xy".into(), FinishStatus::Partial)]);
}

#[test]
fn usage_is_read_from_the_configured_paths_or_is_unknown() {
    let read_usage = |extra: &str, rules: &UsageRules| {
        let usage =
            decode_response_body(Chat, SSE, &encode_sse([&build_finish_chunk("stop"), extra]), rules).unwrap().usage;
        (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens, usage.reasoning_tokens)
    };
    let standard_usage = r#"{"usage":{"prompt_tokens":5,"completion_tokens":2,"total_tokens":10}}"#;
    assert_eq!(read_usage("{}", &UsageRules::default()), (None, None, None, None));
    assert_eq!(read_usage(standard_usage, &UsageRules::default()), (Some(5), None, Some(5), Some(3)));
    assert_eq!(read_usage(standard_usage, &UsageRules { absent_is_zero: true, ..UsageRules::default() }).1, Some(0));
    let rules = UsageRules { cached: vec!["choices.0.usage.hits".into()], ..UsageRules::default() };
    assert_eq!(
        read_usage(r#"{"choices":[{"usage":{"prompt_tokens":5,"hits":4}}]}"#, &rules),
        (Some(5), Some(4), None, None)
    );
    assert_eq!(read_usage(r#"{"vendor":{"usage":{"prompt_tokens":5}}}"#, &rules).0, Some(5));
}

#[test]
fn invalid_bodies_decode_to_none() {
    for (dialect, body) in
        DIALECTS.into_iter().flat_map(|dialect| ["", "<p>", "{}", r#"{"error":"no"}"#].map(|body| (dialect, body)))
    {
        assert!(decode_json_body(dialect, &body.into(), &UsageRules::default()).is_none(), "{dialect} {body}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn translation_preserves_any_text(texts in prop::collection::vec(r#"[a\\"\n\x00é🌊ud8]{0,6}"#, 1..12), to in 0..3usize) {
        let deltas: Vec<_> = texts.iter().map(|text| serde_json::json!({"content": text}).to_string()).collect();
        let body = build_chat_stream(&deltas.iter().map(String::as_str).collect::<Vec<_>>());
        let (recorded, sent) = translate_body(Chat, SSE, &body, build_target(DIALECTS[to], true, &[]));
        prop_assert_eq!(recorded.choices[0].0.to_json().get_path("content"), Some(Json::from_value(&texts.concat())));
        if !texts.concat().is_empty() {
            let received = decode_body(DIALECTS[to], SSE, &sent.into());
            prop_assert_eq!(received.choices[0].0.metadata.response_fingerprint, recorded.choices[0].0.metadata.response_fingerprint);
        }
    }

    #[test]
    fn events_in_any_order_give_valid_json(order in prop::collection::vec(0..99usize, 0..40), from in 0..3usize, to in 0..3usize) {
        let events = samples::list_events(DIALECTS[from]);
        let body = encode_sse(order.iter().map(|index| &events[index % events.len()]));
        let (recorded, sent) = translate_body(DIALECTS[from], SSE, &body, build_target(DIALECTS[to], true, &[]));
        prop_assert!(!parse_events(&sent).is_empty());
        prop_assert!(recorded.choices.iter().all(|(message, _)| Json::parse(message.to_json().bytes().clone()).is_ok()));
    }
}
