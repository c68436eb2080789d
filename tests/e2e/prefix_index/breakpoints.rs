//! Tests of where refrain places its own breakpoints, by the bill of a mock of Anthropic.

use super::*;
use crate::dialects::assert_all_accepted;

#[test]
fn writes_stop_when_unread_and_resume_when_conversations_continue() {
    let (mock, proxy) = start_provider("anthropic");
    for index in 0..12 {
        send_one_shot(&proxy, "Classify the document.", &generate_text(index, 100));
    }
    let written: Vec<_> = mock.log().iter().map(|record| record.usage.written > 0).collect();
    assert_eq!(written, [[true].as_slice(), &[false; 11]].concat());

    for index in 12..20 {
        let mut client = create_client(Dialect::Messages, CLAUDE_MODEL, "Classify the document.");
        send_message(&proxy, &mut client, &generate_text(index, 100));
        send_message(&proxy, &mut client, "Why that class?");
    }
    let log = assert_all_accepted(&mock);
    let [.., first, second] = &log[..] else { unreachable!() };
    assert_eq!(second.usage.cached, first.usage.prompt);
}

#[test]
fn tool_loop_gets_breakpoints_from_its_first_request_after_unread_writes() {
    let (mock, proxy) = start_provider("anthropic");
    for index in 0..6 {
        send_one_shot(&proxy, "Classify the document.", &generate_text(index, 100));
    }
    let mock = mock.with_script(ModelReply::tool_loop);
    Agent::new(Dialect::Messages, CLAUDE_MODEL).run_tool_loop(&proxy, "What is on shelf 3?");
    let log = assert_all_accepted(&mock);
    assert!(log.len() > 7);
    for (earlier, later) in log[6..].iter().zip(&log[7..]) {
        assert_eq!(later.usage.cached, earlier.usage.prompt);
    }
}

#[test]
fn prefix_that_is_sent_only_twice_stops_being_written() {
    let (mock, proxy) = start_provider("anthropic");
    for index in 0..24 {
        send_one_shot(&proxy, "Answer briefly.", &format!("{}Question {index}?", generate_text(index / 2, 100)));
    }
    assert!(assert_all_accepted(&mock)[8..].iter().all(|record| record.usage.written == 0));
}

#[test]
fn shared_part_of_a_block_is_split_off_and_read_in_every_dialect() {
    for dialect in [Dialect::Chat, Dialect::Messages] {
        for is_in_system in [false, true] {
            let (mock, proxy) = start_provider("anthropic");
            for index in 0..6 {
                let text = generate_text("shared", 200) + &generate_text(index, 10);
                let (system, question) = if is_in_system { (&*text, "Any errors?") } else { ("Audit.", &*text) };
                send_message(&proxy, &mut create_client(dialect, CLAUDE_MODEL, system), question);
            }
            let ratio = compute_cost_ratio(&assert_all_accepted(&mock)[2..]);
            assert!(ratio < 0.18, "{ratio} for {dialect:?}, is_in_system = {is_in_system}");
        }
    }
}

#[test]
fn split_preserves_any_text_and_leaves_no_blank_block() {
    let fragments = ["\n", "\n\n", "\r\n", "\\n", "\\", "\\\n", "\"", " ", "\u{a0}\n", "é", "🗂", "word."];
    let mut random = fastrand::Rng::with_seed(14);
    let mut generate_noise = |count| (0..count).map(|_| random.choice(fragments).unwrap()).collect::<String>();
    let (mock, proxy) = start_provider("anthropic");
    let mut texts = Vec::new();
    for document in 0..8 {
        let shared = generate_text(document, 90) + &generate_noise(60);
        texts.extend((0..4).map(|_| shared.clone() + &generate_noise(6)));
    }
    texts.iter().for_each(|text| drop(send_one_shot(&proxy, "Audit.", text)));

    let mut split_count = 0;
    for (record, expected) in assert_all_accepted(&mock).iter().zip(&texts) {
        let content = record.json()["messages"][0]["content"].take();
        let blocks = content.as_array().cloned().unwrap_or_else(|| vec![json!({"text": content})]);
        let parts: Vec<_> = blocks.iter().map(|block| block["text"].as_str().unwrap()).collect();
        assert_eq!(parts.concat(), *expected);
        assert!(parts.iter().all(|part| !part.trim().is_empty()), "{parts:?}");
        split_count += parts.len() - 1;
    }
    assert!(split_count >= 8, "{split_count}");
}

#[test]
fn conversation_keeps_its_split_so_that_its_bound_reasoning_stays_valid() {
    let (mock, builder) = configure_proxy_with_mock("anthropic");
    let proxy = builder.args(["--relocate", "false"]).start();
    let mut agents: Vec<_> = (0..3)
        .map(|index| Agent {
            system: json!(generate_text("shared", 200) + &generate_text(index, 20)),
            ..Agent::new(Dialect::Messages, "claude-opus-5-5")
        })
        .collect();
    for question in ["What is on shelf 3?", "And on shelf 4?"] {
        agents.iter_mut().for_each(|agent| drop(agent.run_tool_loop(&proxy, question)));
    }
    let last = assert_all_accepted(&mock).pop().unwrap();
    assert_eq!(last.json()["system"].as_array().unwrap().len(), 2);
    assert!(last.body.contains(r#""type":"thinking""#) && last.usage.written < 500, "{:?}", last.usage);
}

#[test]
fn breakpoint_goes_before_a_message_that_the_client_keeps_moving() {
    let (mock, proxy) = start_provider("anthropic");
    let mut client = create_client(Dialect::Messages, CLAUDE_MODEL, &generate_text("rules", 90));
    for step in 0..30 {
        client.add_user_message(&generate_text(step, 6));
        let mut with_note = client.clone();
        let note_index = client.history.len().saturating_sub(4).max(1);
        with_note.history.insert(note_index, json!({"role": "user", "content": "[Keep to the present tense.]"}));
        client.append_response(&with_note.build_request(&proxy).send().assert_ok());
    }
    let ratio = compute_cost_ratio(&assert_all_accepted(&mock)[10..]);
    assert!(ratio < 0.27, "{ratio}");
}

#[test]
fn client_breakpoints_get_no_addition_and_no_split() {
    let (mock, proxy) = start_provider("anthropic");
    for index in 0..3 {
        let mut client = create_client(Dialect::Messages, CLAUDE_MODEL, "");
        let text = generate_text("shared", 200) + &format!("Ticket {index} is open.");
        client.system = json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
        client.add_user_message("Any errors?");
        client.build_request(&proxy).send().assert_ok();
        assert_eq!(mock.log()[index].body, client.build_body().to_string());
    }
}
