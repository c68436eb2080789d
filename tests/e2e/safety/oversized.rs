//! Sends requests at and over the limits to a proxy whose memory and CPU time are capped. At these sizes, any
//! quadratic work would exceed the cap.

use serde_json::{Value, json};

use super::{ClockAgent, get_session_id};
use crate::support::{CHAT_PATH, MESSAGES_PATH, MockResponse, MockUpstream, Proxy, build_request};

const ITEM_COUNT: usize = 10_000;

fn start_capped_proxy(upstream: &MockUpstream, args: &[&str]) -> Proxy {
    Proxy::with_upstream(&upstream.url()).args(args.iter().copied()).ulimit("-d 1500000").ulimit("-t 60").start()
}

fn build_body(messages: &str) -> String {
    format!(r#"{{"model":"test-model","messages":[{messages}]}}"#)
}

#[test]
fn requests_over_a_default_limit_are_rejected_with_the_limit_name() {
    let upstream = MockUpstream::start();
    let proxy = start_capped_proxy(&upstream, &[]);
    let bomb = zstd::encode_all(&vec![b' '; 1 << 20][..], 1).unwrap().repeat(100_000);
    proxy.post(CHAT_PATH).header("content-encoding", "zstd").body(bomb).send().assert_error(413, "--max-body");
    proxy.send_chat(&" ".repeat(65_000_000)).assert_error(413, "--max-body");
    proxy.send_chat(&build_body(&"[".repeat(1_000_000))).assert_error(400, "limit of 256 levels");
    proxy.send_chat(&build_body(&(r#"{"role":"user"},"#.repeat(100_000) + "{}"))).assert_error(413, "--max-messages");
    proxy.send_chat(&build_body(&format!("[{}0]", "0,".repeat(30_000_000)))).assert_error(413, "JSON values");
    proxy.send_chat(&format!(r#"{{"tools":[{}{{}}]}}"#, "{},".repeat(100_000))).assert_error(400, "100000 tools");
    assert!(upstream.requests().is_empty());
    proxy.send_chat(&build_request("Still there?")).assert_ok();
}

#[test]
fn large_image_lone_surrogate_and_comma_heavy_text_are_forwarded_and_stored() {
    let upstream = MockUpstream::start();
    let mut proxy = start_capped_proxy(&upstream, &[]);
    let image =
        format!(r#"[{{"type":"image_url","image_url":{{"url":"data:image/png;base64,{}"}}}}]"#, "A".repeat(27 << 20));
    let table = format!(r#""\\\"{}""#, "0,".repeat(2_100_000));
    for content in [&image, r#""cut \ud83d""#, &table] {
        let message = format!(r#"{{"role":"user","content":{content}}}"#);
        let id = get_session_id(&proxy.send_chat(&build_body(&message)).assert_ok());
        assert!(upstream.last_request().text().contains(&message));
        proxy.restart();
        super::build_continue_request(&proxy, &id).send().assert_ok();
        assert!(upstream.last_request().text().contains(&message));
    }
}

#[test]
fn text_with_millions_of_tokens_stays_within_the_resource_caps() {
    let (upstream, mut agent) = (MockUpstream::start(), ClockAgent::default());
    let proxy = start_capped_proxy(&upstream, &["--store", "memory"]);
    let line = |version| format!("{version}{}{version}", "+".repeat(12_000_000));
    let id = get_session_id(&agent.send_question(&proxy, &line(1)));
    agent.history[0]["content"] = line(2).into();
    assert_eq!(get_session_id(&agent.send_question(&proxy, "Edited?")), id);

    let call = json!({"id": "c", "function": {"name": "f", "arguments": format!("[{}0]", "0,".repeat(20_000_000))}});
    proxy.send_chat(&build_body(&json!({"role": "assistant", "tool_calls": [call]}).to_string())).assert_ok();
}

/// Builds a request with `ITEM_COUNT` items of the given `kind`. `version` (0 or 1) selects their order or
/// values.
fn build_large_request(kind: &str, version: usize) -> Value {
    let build_items = |build_item: &dyn Fn(usize) -> Value| {
        (0..ITEM_COUNT).map(|index| build_item([index, ITEM_COUNT - 1 - index][version])).collect::<Vec<_>>()
    };
    let build_message = |role: &str, content: Value| json!({"role": role, "content": content});
    let mut request = build_request("Many?");
    match kind {
        "tools" => {
            request["tools"] =
                build_items(&|index| json!({"type": "function", "function": {"name": format!("f{index}")}})).into()
        }
        "fields" => (0..ITEM_COUNT).for_each(|index| request[format!("field{index}")] = version.into()),
        "messages" => {
            request["messages"] =
                build_items(&|index| build_message(["assistant", "user"][index % 2], format!("{}", index % 7).into()))
                    .into()
        }
        "marks" => {
            let part = |index| json!({"type": "text", "text": format!("part {index}"), "cache_control": {"type": "ephemeral"}});
            request["messages"][0]["content"] = build_items(&part).into();
        }
        "calls" => {
            let call = |index| json!({"id": format!("c{index}"), "type": "function", "function": {"name": "f", "arguments": "{}"}});
            let results =
                build_items(&|index| json!({"role": "tool", "tool_call_id": format!("c{index}"), "content": "done"}));
            let messages = request["messages"].as_array_mut().unwrap();
            messages.push(json!({"role": "assistant", "tool_calls": build_items(&call)}));
            messages.extend(results);
        }
        _ => {
            let lines: String =
                (0..ITEM_COUNT).map(|index| format!("<t{index}> Now: 2031-03-09 08:1{version}\n")).collect();
            request["messages"].as_array_mut().unwrap().insert(0, build_message("system", lines.into()));
        }
    }
    request
}

#[test]
fn requests_with_many_items_are_forwarded_with_and_without_translation() {
    for (profile, mode) in [("deepseek", "economy"), ("anthropic", "faithful")] {
        let upstream = MockUpstream::start();
        let text = "There are a great many of them, and this reply is distinctive enough to be echoed.";
        upstream.set_default_handler(move |received| match received.target.as_str() {
            MESSAGES_PATH => MockResponse::json(
                200,
                &json!({"type": "message", "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}),
            ),
            _ => MockResponse::chat(text),
        });
        let proxy = start_capped_proxy(&upstream, &["--profile", profile, "--mode", mode]);
        for kind in ["tools", "fields", "messages", "marks", "calls", "lines"] {
            let first = proxy.post(CHAT_PATH).bearer_token(kind).json(&build_large_request(kind, 0)).send().assert_ok();
            let mut next = build_large_request(kind, 1);
            let added = [first.json()["choices"][0]["message"].clone(), json!({"role": "user", "content": "More?"})];
            next["messages"].as_array_mut().unwrap().extend(added);
            proxy.post(CHAT_PATH).bearer_token(kind).json(&next).send().assert_ok();
            assert!(upstream.last_request().text().contains("More?"), "{kind}");
        }
    }
}
