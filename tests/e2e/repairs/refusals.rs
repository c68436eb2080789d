//! What an upstream's refusal changes in the refused request, and in later ones.

use serde_json::{Value, json};

use super::{RepairFixture, build_user_message, generate_unique_text};
use crate::support::MockResponse;

const OMITTED_HEADER: &str = "x-refrain-omitted";
const NO_VISION: &str = "image input is not supported - hint: you may need to provide the mmproj";

fn build_image_message() -> Value {
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}});
    json!({"role": "user", "content": [{"type": "text", "text": "What is the total?"}, image]})
}

fn build_request(messages: &[Value]) -> Value {
    json!({"model": "test-model", "messages": messages})
}

fn refuse_bodies_with(fixture: &RepairFixture, needle: &'static str, status: u16, message: &'static str) {
    fixture.upstream.set_default_handler(move |received| match received.text().contains(needle) {
        true => MockResponse::error(status, message),
        false => MockResponse::chat(&generate_unique_text(2)),
    });
}

#[test]
fn a_refused_image_in_the_newest_user_message_is_relayed() {
    let learned = RepairFixture::new("generic", &[]);
    let declared = RepairFixture::with_profile_toml("wire.unsupported_parts = ['image']", &[]);
    for fixture in [learned, declared] {
        refuse_bodies_with(&fixture, "image_url", 500, NO_VISION);
        fixture.proxy.send_chat(&build_request(&[build_image_message()])).assert_error(500, "mmproj");
        fixture
            .proxy
            .send_chat(&build_request(&[build_image_message(), build_user_message("In euros.")]))
            .assert_error(500, "mmproj");
    }
}

#[test]
fn an_older_image_is_replaced_only_while_the_upstream_refuses_it() {
    let fixture = RepairFixture::new("generic", &[]);
    refuse_bodies_with(&fixture, "image_url", 500, NO_VISION);
    let request = build_request(&[
        build_image_message(),
        json!({"role": "assistant", "content": "12."}),
        build_user_message("Hi."),
    ]);
    assert_eq!(fixture.proxy.send_chat(&request).assert_ok().header(OMITTED_HEADER), Some("image"));
    assert!(fixture.upstream.last_request().text().contains("[image omitted"));

    fixture.upstream.set_default_handler(|_| MockResponse::chat("Hello."));
    assert_eq!(fixture.proxy.send_chat(&request).assert_ok().header(OMITTED_HEADER), None);
    assert_eq!(fixture.upstream.last_request().json(), request);
}

#[test]
fn only_a_harmless_parameter_is_stripped_and_for_one_request() {
    let fixture = RepairFixture::new("generic", &[]);
    let cases = [
        ("user", json!("u-17"), true),
        ("prompt_cache_key", json!("k"), true),
        ("store", json!(false), true),
        ("parallel_tool_calls", json!(true), true),
        ("seed", json!(null), true),
        ("store", json!(true), false),
        ("parallel_tool_calls", json!(false), false),
        ("temperature", json!(0), false),
        ("guided_regex", json!("yes|no"), false),
        ("cache_salt", json!("s"), false),
    ];
    for (name, value, is_harmless) in cases {
        let mut request = build_request(&[build_user_message(&generate_unique_text(1))]);
        request[name] = value;
        fixture.upstream.enqueue(MockResponse::error(400, &format!("Unsupported parameter: '{name}'.")));
        let reply = fixture.proxy.send_chat(&request);
        match is_harmless {
            true => assert_eq!(reply.assert_ok().header(OMITTED_HEADER), Some(&*format!("parameter={name}"))),
            false => drop(reply.assert_error(400, name)),
        }
        fixture.proxy.send_chat(&request).assert_ok();
        assert_eq!(fixture.upstream.last_request().json(), request);
    }
}

#[test]
fn a_refused_addition_is_remembered_but_spares_the_clients_own_value() {
    let fixture = RepairFixture::with_profile_toml("affinity.field = 'prompt_cache_key'", &[]);
    let mut request = build_request(&[build_user_message(&generate_unique_text(1))]);
    fixture.upstream.enqueue(MockResponse::error(400, "Unsupported parameter: 'prompt_cache_key'."));
    for _ in 0..2 {
        assert_eq!(fixture.proxy.send_chat(&request).assert_ok().header(OMITTED_HEADER), None);
        assert_eq!(fixture.upstream.last_request().json(), request);
    }
    assert_eq!(fixture.upstream.requests().len(), 3);

    request["prompt_cache_key"] = json!("mine");
    fixture.proxy.send_chat(&request).assert_ok();
    assert_eq!(fixture.upstream.last_request().json(), request);
}

#[test]
fn refused_cache_marks_and_late_system_messages_return_in_the_next_request() {
    let with_breakpoint =
        json!({"role": "user", "content": [{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral"}}]});
    let late_system = json!({"role": "system", "content": "Be brief."});
    let cases = [
        (vec![with_breakpoint], "cache_control: Extra inputs are not permitted"),
        (
            vec![build_user_message("Hi."), late_system, build_user_message("Go on.")],
            "System message must be at the beginning.",
        ),
    ];
    let fixture = RepairFixture::new("generic", &[]);
    for (messages, refusal) in cases {
        let request = build_request(&messages);
        fixture.upstream.enqueue(MockResponse::error(400, refusal));
        fixture.proxy.send_chat(&request).assert_ok();
        assert_ne!(fixture.upstream.last_request().json(), request);
        fixture.proxy.send_chat(&request).assert_ok();
        assert_eq!(fixture.upstream.last_request().json(), request);
    }
}

#[test]
fn a_missing_endpoint_is_not_remembered() {
    let fixture = RepairFixture::new("generic", &[]);
    let request = json!({"model": "test-model", "max_tokens": 9, "messages": [build_user_message("Hi.")]});
    fixture.upstream.enqueue(MockResponse::error(404, "Not Found"));
    for _ in 0..2 {
        fixture.proxy.post("/v1/messages").json(&request).send().assert_ok();
    }
    let is_chat: Vec<_> = fixture.upstream.requests().iter().map(|received| received.target.contains("chat")).collect();
    assert_eq!(is_chat, [false, true, false]);
}

#[test]
fn a_refused_image_in_system_text_is_relayed() {
    let fixture = RepairFixture::new("generic", &[]);
    refuse_bodies_with(&fixture, "image_url", 500, NO_VISION);
    let system = json!({"role": "system", "content": build_image_message()["content"]});
    fixture.proxy.send_chat(&build_request(&[system, build_user_message("In euros.")])).assert_error(500, "mmproj");
}

#[test]
fn a_refused_attachment_key_is_removed_only_from_older_messages() {
    for profile in ["generic", "groq"] {
        let fixture = RepairFixture::new(profile, &[]);
        refuse_bodies_with(&fixture, "AA==", 400, "'messages.0' : property 'images' is unsupported");
        let question = json!({"role": "user", "content": "What is the total?", "images": ["AA=="]});
        let messages = [question, json!({"role": "assistant", "content": "12."}), build_user_message("Hi.")];
        fixture.proxy.send_chat(&build_request(&messages[..1])).assert_error(400, "images");
        let reply = fixture.proxy.send_chat(&build_request(&messages)).assert_ok();
        assert_eq!(reply.header(OMITTED_HEADER), Some("message-key=images"));
    }
}
