//! Tests that cached requests affect only how much is parsed, never the result.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use super::{parse_body, try_parse_body};
use crate::dialect::read::{self, CachedRequest, ParsedRequest};
use crate::transcript::Dialect::{self, Chat, Messages, Responses};
use crate::transcript::WireMessage;

fn build_message(text: impl std::fmt::Display) -> String {
    format!(r#"{{"role":"user","content":"{text}"}}"#)
}

fn build_chat_body(system: &str, texts: impl IntoIterator<Item = usize>, tools: &str) -> String {
    let messages: Vec<_> = texts.into_iter().map(build_message).collect();
    format!(r#"{{"messages":[{{"role":"system","content":"{system}"}},{}],"tools":[{tools}]}}"#, messages.join(","))
}

fn count_shared<T>(new: &[Arc<T>], old: &[Arc<T>]) -> usize {
    new.iter().filter(|new| old.iter().any(|old| Arc::ptr_eq(new, old))).count()
}

#[test]
fn unchanged_entries_are_shared_at_any_position() {
    let old = parse_body(Chat, &build_chat_body("9:00", 0..100, r#"{"name":"a"},{"name":"b"}"#));
    let texts = (20..110).map(|number| if number % 3 == 0 { number + 1000 } else { number });
    let new =
        try_parse_body(Chat, &build_chat_body("9:01", texts, r#"{"name":"b"},{"name":"a"}"#), Some(&old)).unwrap();
    assert_eq!(
        count_shared(&new.request.messages, &old.request.messages),
        (20..100).filter(|number| number % 3 != 0).count()
    );
    assert_eq!(count_shared(&new.request.tools, &old.request.tools), 2);
    assert!(Arc::ptr_eq(&new.request.fields, &old.request.fields));
    assert_eq!(new.message_hashes.len(), 4);
}

#[test]
fn a_message_is_shared_after_its_breakpoint_is_removed() {
    let old = parse_body(Messages, r#"{"messages":[{"content": [{"text": "a", "cache_control": {}}]}]}"#);
    let new = try_parse_body(Messages, r#"{"messages":[{"content": [{"text": "a"}]}]}"#, Some(&old)).unwrap();
    assert_eq!((count_shared(&new.request.messages, &old.request.messages), new.request.breakpoints.len()), (1, 0));
}

#[test]
fn a_cache_hit_also_shares_entries_that_were_already_read() {
    let old = parse_body(Chat, &build_chat_body("s", 0..9, "{}"));
    let mut lookup_count = 0;
    let mut find_cached = |hash| {
        lookup_count += 1;
        old.message_hashes.contains(&hash).then(|| old.clone())
    };
    let new = read::parse_request(Chat, &build_chat_body("s", 0..10, "{}").into(), 99, None, &mut find_cached)
        .unwrap()
        .request;
    assert_eq!(
        (count_shared(&new.system, &old.request.system), count_shared(&new.messages, &old.request.messages)),
        (1, 9)
    );
    assert!(Arc::ptr_eq(&new.tools, &old.request.tools));
    assert_eq!(lookup_count, 2);
}

#[test]
fn one_shared_message_does_not_replace_a_matching_candidate() {
    let (candidate, unrelated) =
        (parse_body(Chat, &build_chat_body("s", 0..3, "{}")), parse_body(Chat, &build_chat_body("s", [7], "{}")));
    let body = build_chat_body("s", [0, 1, 2, 7], "{}").into();
    let new = read::parse_request(Chat, &body, 99, Some(candidate.clone()), &mut |_| Some(unrelated.clone())).unwrap();
    assert!(Arc::ptr_eq(&new.request.tools, &candidate.request.tools));
}

fn generate_element(rng: &mut Rng) -> String {
    let number = rng.u8(..12);
    let breakpoint = if rng.u8(..4) == 0 { r#", "cache_control":{"type":"ephemeral"}"# } else { "" };
    match rng.u8(..9) {
        0 => format!(r#"{{"role":"system","content":"rule {number}"{breakpoint}}}"#),
        1 => format!(r#"{{"role":"assistant","content":[{{"type":"text","text":"\u00e9 {number}"{breakpoint}}}]}}"#),
        2 => format!(r#"{{"type":"function_call","call_id":"c{number}","name":"f","arguments":"{{}}"}}"#),
        3 => {
            format!(r#"{{"type":"function_call_output","call_id":"c{number}","output":[{{"text":"o"{breakpoint}}}]}}"#)
        }
        4 => format!(
            r#"{{"role":"user","content":[{{"type":"tool_result","content":[{{"n":{number}{breakpoint}}}]}}]}}"#
        ),
        5 => format!(r#"{{"type":"reasoning","encrypted_content":"{number}"}}"#),
        6 => number.to_string(),
        7 => format!(r#""{number}""#),
        _ => build_message(number),
    }
}

fn mutate_list(rng: &mut Rng, list: &mut Vec<String>) {
    let index = rng.usize(..=list.len());
    match rng.u8(..12) {
        0 => rng.shuffle(list),
        1 => drop(list.drain(..index / 2)),
        2 if index < list.len() => drop(list.remove(index)),
        3 | 4 if index < list.len() => list[index] = generate_element(rng),
        5 => list.insert(index, generate_element(rng)),
        6 | 7 => {}
        _ => list.push(generate_element(rng)),
    }
}

fn generate_body(rng: &mut Rng, dialect: Dialect, messages: &[String], tools: &[String]) -> Vec<u8> {
    let (history, system) = if dialect == Responses { ("input", "instructions") } else { ("messages", "system") };
    let separator = if rng.u8(..8) == 0 { ", " } else { "," };
    let mut fields = vec![
        format!(r#""n":{}"#, rng.u8(..13)),
        format!(r#""{history}":[{}]"#, messages.join(separator)),
        format!(r#""tools":[{}]"#, tools.join(separator)),
        format!(r#""{system}":[{}]"#, generate_element(rng)),
    ];
    if rng.u8(..6) == 0 {
        fields.push(format!(r#""{}":{}"#, [history, system, "tools"][rng.usize(..3)], generate_element(rng)));
        rng.shuffle(&mut fields);
    }
    let mut body = format!("{{{}}}", fields.join(separator)).into_bytes();
    if rng.u8(..6) == 0 {
        let index = rng.usize(..body.len());
        body[index] = rng.choice(*b"\"\\,:[]{}1 \n\xff").unwrap();
    }
    body
}

fn describe_request(request: &ParsedRequest) -> impl PartialEq + std::fmt::Debug + use<> {
    let describe_messages = |messages: &[Arc<WireMessage>]| {
        messages.iter().map(|message| (message.to_json(), message.metadata.clone())).collect::<Vec<_>>()
    };
    let tools: Vec<_> =
        request.tools.iter().map(|tool| (tool.json.clone(), tool.name.clone(), tool.canonical_hash)).collect();
    let ParsedRequest { fields, system, is_system_top_level, messages, breakpoints, .. } = request;
    (
        fields.clone(),
        describe_messages(system),
        *is_system_top_level,
        tools,
        describe_messages(messages),
        breakpoints.clone(),
    )
}

#[test]
fn cached_and_uncached_parsing_give_the_same_request() {
    for seed in 0..45 {
        let rng = &mut Rng::with_seed(seed);
        let dialect = [Chat, Messages, Responses][seed as usize % 3];
        let (mut messages, mut tools) = ((0..20).map(|_| generate_element(rng)).collect(), Vec::new());
        let (mut cached_requests, mut by_message_hash) = (Vec::<Arc<CachedRequest>>::new(), HashMap::new());
        for _ in 0..30 {
            mutate_list(rng, &mut messages);
            mutate_list(rng, &mut tools);
            let body = generate_body(rng, dialect, &messages, &tools).into();
            let initial_candidate =
                if rng.bool() { cached_requests.last() } else { cached_requests.get(rng.usize(..30)) };
            let uncached = read::parse_request(dialect, &body, 30, None, &mut |_| None);
            let cached = read::parse_request(dialect, &body, 30, initial_candidate.cloned(), &mut |hash| {
                by_message_hash.get(&hash).cloned()
            });
            let [expected, actual] =
                [&uncached, &cached].map(|result| result.as_ref().map(|parsed| describe_request(&parsed.request)));
            assert_eq!(expected, actual, "seed {seed}: {body:?}");

            let is_json = serde_json::from_slice::<serde_json::Value>(&body).is_ok();
            let Ok(cached) = cached.map(Arc::new) else {
                assert!(
                    !is_json || !matches!(uncached, Err(read::RequestParseError::Malformed(_))),
                    "seed {seed}: {body:?}"
                );
                continue;
            };
            assert!(is_json, "seed {seed}: {body:?}");
            for message in cached.request.system.iter().chain(&cached.request.messages) {
                assert!(
                    read::parse_message(dialect, super::parse_json(&message.to_json().to_source()))
                        .is_identical_to(message),
                    "{message:?}"
                );
            }
            by_message_hash.extend(cached.message_hashes.iter().map(|&hash| (hash, cached.clone())));
            cached_requests.push(cached);
        }
    }
}
