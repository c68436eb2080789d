//! Random conversations, read and written in every pair of dialects.

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::dialect::{ContentPart, FunctionDefinition};

const DIALECTS: [Dialect; 3] = [Chat, Messages, Responses];

fn generate_words(rng: &mut Rng) -> String {
    let words = ["tide", "\"quoted\"", "naïve", "潮", "🌊", "a\\b", "line\nbreak", "{}", "\u{1}"];
    (0..rng.usize(1..5)).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(" ")
}

/// Returns a Chat request body for each step of one random conversation.
fn generate_conversation(rng: &mut Rng) -> Vec<String> {
    let build_tool = |name| {
        let schema = json!({"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "number"}}});
        json!({"type": "function", "function": {"name": name, "description": "d", "parameters": schema}})
    };
    let mut messages = vec![json!({"role": "system", "content": generate_words(rng)})];
    let mut bodies = Vec::new();
    let mut calls = Vec::<Value>::new();
    for step in 0..rng.usize(1..7) {
        messages.extend(
            calls
                .iter()
                .map(|call| json!({"role": "tool", "tool_call_id": call["id"], "content": generate_words(rng)})),
        );
        if calls.is_empty() || rng.bool() {
            let attachment = match rng.u8(..5) {
                0 => Some(json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})),
                1 => Some(json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})),
                2 => Some(
                    json!({"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}}),
                ),
                _ => None,
            };
            let content = attachment.map_or(
                json!(generate_words(rng)),
                |part| json!([part, {"type": "text", "text": generate_words(rng)}]),
            );
            messages.push(json!({"role": "user", "content": content}));
        }
        bodies
            .push(json!({"model": "m", "messages": messages, "tools": [build_tool("f"), build_tool("g")]}).to_string());
        calls = (0..rng.usize(..3))
            .map(|index| {
                let function =
                    json!({"name": "f", "arguments": json!({"z": generate_words(rng), "a": index}).to_string()});
                json!({"id": format!("call_{step}_{index}"), "type": "function", "function": function})
            })
            .collect();
        let text = (calls.is_empty() || rng.bool()).then(|| generate_words(rng));
        messages.push(json!({"role": "assistant", "content": text, "tool_calls": calls}));
    }
    bodies
}

/// Returns the parts and tools of a request, independent of how they are split into messages.
fn read_semantics(dialect: Dialect, body: &str) -> (Vec<(Role, ContentPart)>, Vec<FunctionDefinition>) {
    let request = build_client_request(dialect, body);
    let messages = request.preamble.system.iter().chain(request.messages.iter().map(|message| &message.wire_message));
    let mut parts = Vec::new();
    for content in messages.map(|wire_message| read::read_neutral_content(wire_message)) {
        for mut part in content.parts {
            if let ContentPart::Attachment(attachment) = &mut part {
                attachment.detail.take_if(|detail| detail.equals_str("auto"));
            }
            parts.push((if content.role == Role::Tool { Role::User } else { content.role }, part));
        }
    }
    let functions = request.preamble.tools.iter().flat_map(|tool| read::list_functions(tool).unwrap());
    (
        parts,
        functions
            .map(|function| FunctionDefinition { strict: function.strict.filter(|&is_strict| is_strict), ..function })
            .collect(),
    )
}

fn translate_body(from: Dialect, to: Dialect, body: &str) -> String {
    build_case(from, to, "", body).project_body().to_source().into_owned()
}

#[test]
fn translation_preserves_parts_and_tools() {
    for seed in 0..60 {
        let chat = generate_conversation(&mut Rng::with_seed(seed)).pop().unwrap();
        for from in DIALECTS {
            let body = translate_body(Chat, from, &chat);
            assert_eq!(translate_body(from, from, &body), body, "seed {seed}");
            assert_eq!(rebuild_client_body(&build_client_request(from, &body)), body, "seed {seed}");
            for to in DIALECTS {
                assert_eq!(
                    read_semantics(to, &translate_body(from, to, &body)),
                    read_semantics(Chat, &chat),
                    "seed {seed}: {from} {to}"
                );
            }
        }
    }
}

#[test]
fn each_request_extends_the_previous_one_under_every_profile() {
    for (profile, seed) in Profile::list_builtins().into_iter().zip(0..) {
        let bodies = generate_conversation(&mut Rng::with_seed(seed));
        for (from, to) in DIALECTS.into_iter().flat_map(|from| DIALECTS.map(|to| (from, to))) {
            let mut earlier = Vec::new();
            for chat in &bodies {
                let turn = build_case(from, to, "", &translate_body(Chat, from, chat)).turn;
                let body =
                    String::from_utf8(project_request(&turn, &profile, &turn.options).unwrap().to_vec()).unwrap();
                let sent: Vec<_> = build_client_request(to, &body)
                    .messages
                    .iter()
                    .map(|message| message.wire_message.metadata.canonical_hash)
                    .collect();
                assert!(sent.starts_with(&earlier), "{}: {from} to {to}", profile.name);
                // The newest user message keeps an unsupported part, so that request is refused and never cached.
                let rules = profile.resolve_rules("m", &turn.options.constraints);
                let is_unsupported = |(_, part): &(Role, ContentPart)| matches!(part, ContentPart::Attachment(attachment) if rules.wire.unsupported_parts.contains(&attachment.media));
                if !read_semantics(to, &body).0.iter().any(is_unsupported) {
                    earlier = sent;
                }
            }
        }
    }
}
