//! Tests of relocation through the real binary. `text::section` has the tests of which layouts may move.

use serde_json::{Value, json};

use crate::support::proxy::API_KEY;
use crate::support::{
    CHAT_PATH, MESSAGES_PATH, MockResponse, MockUpstream, Proxy, RESPONSES_PATH, TestResponse, wait_until,
};

/// A provider that honors a system message at any position, and caches a prefix of any length.
const PROFILE: &str = "dialects = [\"chat\", \"messages\", \"responses\"]\nlate_system = \"in-place\"\n";

struct RelocationFixture {
    proxy: Proxy,
    upstream: MockUpstream,
}

impl RelocationFixture {
    fn start(args: &[&str]) -> Self {
        let upstream = MockUpstream::start();
        let builder = Proxy::with_upstream(&upstream.url()).file("shop.toml", PROFILE).args(["--profile", "shop.toml"]);
        Self { proxy: builder.args(args.iter().copied()).start(), upstream }
    }

    /// Sends a Messages or Responses `body`, and returns the body that the upstream received.
    fn send_body(&self, path: &str, body: &Value) -> Value {
        let response = match path {
            MESSAGES_PATH => json!({"type": "message", "role": "assistant", "content": [], "stop_reason": "end_turn"}),
            _ => json!({"object": "response", "status": "completed", "output": []}),
        };
        self.upstream.enqueue(MockResponse::json(200, &response));
        self.proxy.post(path).bearer_token(API_KEY).json(body).send().assert_ok();
        self.upstream.last_request().json()
    }

    /// Adds a question to `history`, sends it under `system`, and adds the answer. Returns the upstream's messages.
    fn send_turn(&self, system: &str, history: &mut Vec<Value>) -> (Vec<Value>, TestResponse) {
        let number = self.upstream.requests().len();
        history.push(build_message("user", &format!("Is tray {number} ready?")));
        let answer = format!("The seedlings in tray {number} have come up well, and can be planted out. ").repeat(4);
        self.upstream.enqueue(MockResponse::chat(&answer));
        let messages = [&[build_message("system", system)], &history[..]].concat();
        let response =
            self.proxy.post(CHAT_PATH).bearer_token(API_KEY).json(&json!({"model": "m", "messages": messages})).send();
        history.push(build_message("assistant", &answer));
        (self.upstream.last_request().json()["messages"].as_array().unwrap().clone(), response.assert_ok())
    }

    /// Starts a conversation for a customer, and returns the system text that the upstream received.
    fn open_conversation(&self, customer_id: usize) -> Value {
        self.send_turn(&format_record_first(customer_id), &mut Vec::new()).0[0]["content"].clone()
    }
}

fn build_message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

fn format_handbook() -> String {
    (0..40).map(|bed| format!("Bed {bed} gets its water before the sun is up.")).collect::<Vec<_>>().join("\n")
}

fn format_record(customer_id: usize) -> String {
    format!("Customer: {customer_id}\nPlan: basic")
}

fn format_record_first(customer_id: usize) -> String {
    format!("{}\n\n{}", format_record(customer_id), format_handbook())
}

fn format_record_last(customer_id: usize) -> String {
    format!("{}\n\n{}", format_handbook(), format_record(customer_id))
}

fn format_documents(number: usize) -> String {
    format!("<documents>\nFerns of type {number} need shade.\n</documents>")
}

#[test]
fn record_moves_from_the_third_variant_on_and_after_a_restart() {
    let mut fixture = RelocationFixture::start(&[]);
    for customer_id in [1, 2, 1, 2] {
        assert_eq!(fixture.open_conversation(customer_id), format_record_first(customer_id));
    }
    assert_eq!(fixture.open_conversation(3), format_record_last(3));
    fixture.proxy.restart();
    assert_eq!(fixture.open_conversation(4), format_record_last(4));
}

#[test]
fn section_moves_although_its_first_lines_are_cached() {
    let fixture = RelocationFixture::start(&[]);
    let format_table = |order_id| format!("## Orders\n|{}\n| {order_id} |", " Name of a column |".repeat(12));
    let systems = [1, 2, 3].map(|order_id| {
        let system = format!("{}\n\n## Handbook\n{}", format_table(order_id), format_handbook());
        fixture.send_turn(&system, &mut Vec::new()).0[0]["content"].clone()
    });
    assert_eq!(systems[2], format!("## Handbook\n{}\n\n{}", format_handbook(), format_table(3)));
}

#[test]
fn nothing_moves_if_relocation_is_off_or_in_observe_mode() {
    for args in [["--relocate", "false"], ["--mode", "observe"]] {
        let fixture = RelocationFixture::start(&args);
        for customer_id in 0..4 {
            assert_eq!(fixture.open_conversation(customer_id), format_record_first(customer_id));
        }
    }
}

#[test]
fn conversation_keeps_its_layout_until_its_system_text_changes() {
    let fixture = RelocationFixture::start(&[]);
    let (mut early_history, mut late_history) = (Vec::new(), Vec::new());
    fixture.send_turn(&format_record_first(1), &mut early_history);
    fixture.open_conversation(2);
    fixture.send_turn(&format_record_first(3), &mut late_history);
    for (customer_id, history, expected) in
        [(1, &mut early_history, format_record_first(1)), (3, &mut late_history, format_record_last(3))]
    {
        let (messages, response) = fixture.send_turn(&format_record_first(customer_id), history);
        assert_eq!(messages[0]["content"], expected);
        assert_eq!(response.header("x-refrain-break"), None);
    }
    assert_eq!(fixture.send_turn(&format_record_first(4), &mut early_history).0[0]["content"], format_record_last(4));
}

#[test]
fn relocated_clock_is_pinned_and_updated() {
    let fixture = RelocationFixture::start(&[]);
    let format_system = |minute| format!("Current time: 2027-03-08T10:{minute:02}:00Z\n\n{}", format_handbook());
    let mut history = Vec::new();
    for minute in 0..3 {
        history.clear();
        fixture.send_turn(&format_system(minute), &mut history);
    }
    // With a constant clock, the history grows until an update costs less than a miss.
    (0..2).for_each(|_| drop(fixture.send_turn(&format_system(2), &mut history)));
    let (messages, _) = fixture.send_turn(&format_system(3), &mut history);
    assert_eq!(messages[0]["content"], format!("{}\n\nCurrent time: 2027-03-08T10:02:00Z", format_handbook()));
    let question = messages.last().unwrap()["content"].as_str().unwrap();
    assert!(
        question.starts_with("<system-update>\nCurrent time: 2027-03-08T10:03:00Z\n</system-update>"),
        "{question}"
    );
}

#[test]
fn messages_blocks_are_moved_and_keep_the_clients_breakpoint() {
    let fixture = RelocationFixture::start(&[]);
    let handbook = json!({"type": "text", "text": format_handbook(), "cache_control": {"type": "ephemeral"}});
    let send_request = |customer_id| {
        let system = json!([{"type": "text", "text": format_record(customer_id)}, handbook]);
        let messages = [build_message("user", "Hello")];
        fixture
            .send_body(MESSAGES_PATH, &json!({"model": "m", "max_tokens": 9, "system": system, "messages": messages}))
    };
    let bodies = [1, 2, 3].map(send_request);
    let record = json!({"type": "text", "text": format!("\n\n{}", format_record(3))});
    assert_eq!(bodies[2]["system"], json!([handbook, record]));
}

#[test]
fn responses_section_stays_in_its_role() {
    let fixture = RelocationFixture::start(&[]);
    let input = json!([build_message("developer", "Be brief."), build_message("user", "Hello")]);
    let bodies = [1, 2, 3].map(|customer_id| {
        let body = json!({"model": "m", "instructions": format_record_first(customer_id), "input": input});
        fixture.send_body(RESPONSES_PATH, &body)
    });
    assert_eq!(bodies[2]["instructions"], format_record_last(3));
    assert_eq!(bodies[2]["input"], input);
}

#[test]
fn economy_sends_changing_documents_before_the_newest_message() {
    let fixture = RelocationFixture::start(&["--mode", "economy"]);
    let format_system = |number| format!("{}\n\n{}", format_documents(number), format_handbook());
    let mut history = Vec::new();
    (0..3).for_each(|number| drop(fixture.send_turn(&format_system(number), &mut history)));
    let (previous_messages, response) = fixture.send_turn(&format_system(3), &mut history);
    let late_messages = [build_message("system", &format_documents(3)), history[6].clone()];
    assert_eq!(
        previous_messages,
        [&[build_message("system", &format_handbook())], &history[..6], &late_messages[..]].concat()
    );
    assert_eq!(response.header("x-refrain-break"), None);

    // Unchanged documents stay where they are cached.
    let (messages, _) = fixture.send_turn(&format_system(3), &mut history);
    assert_eq!(messages, [&previous_messages[..], &history[7..9]].concat());

    // An edit before their position must not lose them.
    history[2]["content"] = json!("Is the other tray ready?");
    let (messages, _) = fixture.send_turn(&format_system(3), &mut history);
    assert_eq!(messages.iter().filter(|message| message.to_string().contains("Ferns of type")).count(), 1);
    assert_eq!(messages[messages.len() - 2], late_messages[0]);
}

#[test]
fn explain_pages_and_metrics_report_the_moved_section() {
    let fixture = RelocationFixture::start(&[]);
    (1..3).for_each(|customer_id| drop(fixture.open_conversation(customer_id)));
    let (_, response) = fixture.send_turn(&format_record_first(3), &mut Vec::new());
    let session_id = response.header("x-refrain-session").unwrap();

    let description = "“Customer” (record) from lines 1 to 2 to the end of the system prompt";
    let output = fixture.proxy.run(["sessions", "explain", session_id]).assert_success();
    assert!(output.contains(description), "{output}");
    let page = fixture.proxy.get_admin(&format!("/sessions/{session_id}")).send().assert_ok().text();
    assert!(page.contains(description), "{page}");
    wait_until("the metric counts the section", || {
        let metrics = fixture.proxy.get_admin("/metrics").send().text();
        metrics
            .lines()
            .any(|line| line.starts_with("refrain_relocated_sections_total{kind=\"record\"") && line.ends_with(" 1"))
    });
}

#[test]
fn clock_in_a_tagged_block_of_an_earlier_message_is_repaired() {
    let tagged = |minute| format!("<env>\nCurrent time: 2027-03-08T10:0{minute}:00Z\n</env>\nHello");
    let untagged = |minute| format!("Current time: 2027-03-08T10:0{minute}:00Z\nHello");
    for (format_greeting, is_repaired) in [(&tagged as &dyn Fn(u8) -> String, true), (&untagged, false)] {
        let fixture = RelocationFixture::start(&[]);
        let mut history = vec![build_message("user", &format_greeting(0))];
        (0..3).for_each(|_| drop(fixture.send_turn(&format_handbook(), &mut history)));
        for minute in 1..3 {
            history[0] = build_message("user", &format_greeting(minute));
            let (messages, _) = fixture.send_turn(&format_handbook(), &mut history);
            assert_eq!(messages[1]["content"], format_greeting(if is_repaired { 0 } else { minute }));
            let question = messages.last().unwrap().to_string();
            assert_eq!(question.contains(&format!("10:0{minute}:00Z")), is_repaired, "{question}");
        }
    }
}
