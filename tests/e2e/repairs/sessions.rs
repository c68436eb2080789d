//! Tests of which session and branch a request is assigned to.

use refrain::store::{Store, StoreLocation, StoreSettings};
use refrain::transcript::{Relation, Transcript};

use super::*;
use crate::support::block_on;

const FIXED_GREETING: &str = "Welcome to the greenhouse! Tell me which of your plants needs looking after.";

/// Loads the session of `step` from disk, and passes its transcript to `read`.
fn read_stored<T>(fixture: &RepairFixture, step: &Exchange, read: impl FnOnce(&Transcript) -> T) -> T {
    let (settings, id) = (
        StoreSettings::with_location(StoreLocation::Directory(fixture.proxy.data_dir())),
        step.session().parse().unwrap(),
    );
    block_on(async move { Store::open_existing(&settings).await.unwrap().get_session(id).await.unwrap().unwrap() })
        .read(read)
}

fn get_relations(transcript: &Transcript) -> Vec<Relation> {
    transcript.turns().iter().map(|turn| turn.lineage.relation).collect()
}

/// Returns the ids of the replies on the current branch.
fn get_current_reply_ids(transcript: &Transcript) -> Vec<String> {
    let messages = transcript.find_current_branch().unwrap().messages;
    messages
        .iter()
        .filter(|message| transcript.find_reply_by_message(message.id).is_some())
        .map(|message| message.id.to_string())
        .collect()
}

fn get_message_ids<const N: usize>(steps: [&Exchange; N]) -> [&str; N] {
    steps.map(|step| step.response.header("x-refrain-message").unwrap())
}

#[test]
fn a_regeneration_and_an_edited_prompt_are_branches() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    let first = fixture.send_text_step(&mut agent);
    fixture.send_text_step(&mut agent.clone());
    let regenerated = fixture.send_text_step(&mut agent.clone());
    assert_eq!(read_stored(&fixture, &first, get_current_reply_ids), get_message_ids([&first, &regenerated]));
    agent.set_content(2, "No, the orchids.");
    let edited = fixture.send_text_step(&mut agent).assert_unmodified();
    assert_eq!(read_stored(&fixture, &first, get_current_reply_ids), get_message_ids([&first, &edited]));
    use Relation::*;
    assert_eq!(read_stored(&fixture, &first, get_relations), [Opening, Continuation, Repeat, Branch]);
}

#[test]
fn subagent_and_side_request_do_not_change_the_current_branch() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(&format_clock_line(0)));
    let task = "Count the pots on every shelf, and report those that are cracked.";
    let first = fixture.send_tool_step_with(&mut agent, "call_Xk29fLq0Zr7w", &json!({"prompt": task}).to_string());
    let mut subagent =
        ToolLoopAgent { messages: vec![build_user_message(task)], ..ToolLoopAgent::new("You only count.") };
    let delegated = [(); 3].map(|()| fixture.send_tool_step(&mut subagent).assert_unmodified());

    agent.preamble = format_clock_line(1);
    let mut side_request = agent.clone();
    let second = fixture.send_text_step(&mut agent).assert_extends(&first);
    side_request.messages.push(build_user_message("Suggest a title."));
    let titled = fixture.send_text_step(&mut side_request);
    assert!(delegated.iter().chain([&titled]).all(|step| step.session() == first.session()));
    assert_eq!(read_stored(&fixture, &first, get_current_reply_ids), get_message_ids([&first, &second]));

    let third = fixture.send_text_step(&mut agent).assert_extends(&second);
    assert_eq!((third.break_cause(), third.upstream_contains("Suggest a title.")), (None, false));
    assert_eq!(read_stored(&fixture, &first, get_current_reply_ids), get_message_ids([&first, &second, &third]));
}

#[test]
fn conversations_with_identical_openings_share_no_session_or_text() {
    type Difference = fn(&mut ToolLoopAgent);
    let differences: [Difference; 4] = [
        |duplicate| duplicate.preamble = "The customer is Bo.".into(),
        |duplicate| duplicate.fields = json!({"user": "bo"}),
        |duplicate| duplicate.key = "sk-another",
        |_| (),
    ];
    let fixture = RepairFixture::new("deepseek", &["--mode", "economy"]);
    let orders = [[0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 1, 0]];
    for (apply_difference, order) in
        differences.iter().flat_map(|apply_difference| orders.map(|order| (apply_difference, order)))
    {
        let first = ToolLoopAgent::dropping_reasoning("The customer is Al.");
        let mut agents = [first.clone(), first];
        apply_difference(&mut agents[1]);
        let mut steps = [Vec::new(), Vec::new()];
        for index in order.into_iter().chain([0, 1]) {
            let is_opening = steps[index].is_empty();
            steps[index].push(if is_opening {
                fixture.send_text_step_with(&mut agents[index], FIXED_GREETING)
            } else {
                fixture.send_tool_step(&mut agents[index])
            });
        }
        assert_ne!(steps[0][2].session(), steps[1][2].session(), "{order:?}");
        for (own_index, other_index) in [(0, 1), (1, 0)] {
            for step in &steps[own_index] {
                assert_eq!(step.messages()[0], step.client_body["messages"][0]);
                assert!(steps[other_index].iter().all(|other| !step.upstream_contains(&other.reasoning)));
            }
        }
    }
}

#[test]
fn identical_fixed_reply_does_not_prove_continuation() {
    let (fixture, mut first) =
        (RepairFixture::new("kimi", &["--mode", "economy"]), ToolLoopAgent::dropping_reasoning("The customer is Al."));
    let reasoning = fixture.send_text_step_with(&mut first, FIXED_GREETING).reasoning;
    let step = fixture.send_tool_step(&mut ToolLoopAgent { preamble: "The customer is Bo.".into(), ..first });
    assert!(!step.upstream_contains("is Al") && !step.upstream_contains(&reasoning));
}

#[test]
fn the_clients_own_compaction_stays_in_its_session() {
    let fixture = RepairFixture::new("generic", &[]);
    for retained_count in [0, 4] {
        let mut agent = ToolLoopAgent::new("");
        let before = fixture.warm_up(&mut agent);
        let (mut summarizer, summary) = (agent.clone(), generate_unique_text(3));
        *summarizer.messages.last_mut().unwrap() = build_user_message("Sum up the work so far.");
        fixture.send_text_step_with(&mut summarizer, &summary);
        agent
            .messages
            .splice(..agent.messages.len() - retained_count, [build_user_message(&format!("So far:\n{summary}"))]);
        let compacted = fixture.send_tool_step(&mut agent).assert_break("client-compaction");
        assert_eq!(compacted.session(), before.session());
        assert_eq!(fixture.send_tool_step(&mut agent).assert_extends(&compacted).session(), before.session());
    }
}

#[test]
fn title_and_helper_requests_do_not_replace_the_session_title_or_tools() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    let send = |body: &Value| {
        fixture.proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-session-id", "one").json(body).send().assert_ok()
    };
    send(&json!({"model": "small", "messages": [build_user_message("Write a title.")]}));
    send(&agent.build_body());
    fixture.warm_up(&mut agent);
    let mut helper = agent.build_body();
    helper["messages"][0]["content"] = "List what is worth remembering.".into();
    helper["tools"] = json!([build_tool("water")]);
    send(&helper);

    let listed = fixture.proxy.run(["sessions", "list", "--json"]).json();
    assert!(listed[0]["title"].as_str().unwrap().starts_with("The seedlings"), "{listed}");
    assert_eq!(fixture.proxy.run(["sessions", "export", "last"]).json()["tools"], json!(agent.tools));
}

#[test]
fn continuing_by_id_does_not_duplicate_a_resent_result_or_history() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    let first = fixture.send_tool_step(&mut agent);
    let resume = |body: Value| {
        fixture
            .proxy
            .post(CHAT_PATH)
            .bearer_token(API_KEY)
            .header("x-refrain-continue", first.session())
            .json(&body)
            .send()
            .assert_ok();
        fixture.upstream.last_request().json()["messages"].clone()
    };
    let result = json!({"model": "test-model", "messages": [agent.messages[2]]});
    for body in [result.clone(), result, agent.build_body()] {
        assert_eq!(resume(body), agent.build_body()["messages"]);
    }
}

#[test]
fn continuing_by_id_asks_again_for_tools_with_a_credential() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    agent.tools.push(json!({"type": "mcp", "authorization": "hush"}));
    let first = fixture.send_text_step(&mut agent);
    let resume = fixture.proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", first.session());
    let mut body = json!({"model": "test-model", "messages": [build_user_message("Go on.")]});
    resume.clone().json(&body).send().assert_error(400, "send `tools` again");
    body["tools"] = json!(agent.tools);
    resume.json(&body).send().assert_ok();
}

#[test]
fn rejected_request_adds_nothing_to_the_session_cost() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    fixture.send_tool_step(&mut agent);
    let costs = || {
        let json = |args: &[&str]| fixture.proxy.run([&["sessions", "--json"], args].concat()).json();
        [json(&["explain", "last"])["totals"]["cost"].clone(), json(&["list"])[0]["tally"]["projected"].clone()]
    };
    let before = costs();
    fixture.upstream.enqueue(MockResponse::error(429, "Slow down."));
    fixture.proxy.send_chat(&agent.build_body()).assert_error(429, "Slow down.");
    assert!(before.iter().all(|cost| cost["tokens"].as_f64() > Some(0.0)) && costs() == before);
}

#[test]
fn observe_forwards_a_body_that_cannot_be_parsed() {
    let fixture = RepairFixture::new("generic", &["--mode", "observe"]);
    let body = r#"{"model":"test-model","messages":[],"temperature":NaN}"#;
    fixture.upstream.enqueue(MockResponse::chat("Fine."));
    fixture.proxy.send_chat(body).assert_ok();
    assert_eq!(fixture.upstream.last_request().text(), body);
}

#[test]
fn handoff_by_id_becomes_the_current_branch() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    let first = fixture.send_text_step(&mut agent);
    let resume = fixture.proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", first.session());
    let messages = json!([{"role": "system", "content": "You sell ferns."}, build_user_message("Sell one.")]);
    resume
        .clone()
        .json(&json!({"model": "test-model", "messages": messages, "tools": [build_tool("water")]}))
        .send()
        .assert_ok();
    resume.json(&json!({"model": "test-model", "messages": [build_user_message("Go on.")]})).send().assert_ok();
    assert!(["You sell ferns.", "Sell one."].iter().all(|text| fixture.upstream.last_request().text().contains(text)));
}

#[test]
fn redacted_history_with_a_continue_header_is_forwarded_unchanged() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    let last = fixture.warm_up(&mut agent);
    agent.set_content(0, "***");
    fixture
        .proxy
        .post(CHAT_PATH)
        .bearer_token(API_KEY)
        .header("x-refrain-continue", last.session())
        .json(&agent.build_body())
        .send()
        .assert_ok();
    assert_eq!(fixture.upstream.last_request().json(), agent.build_body());
}

#[test]
fn import_without_a_tenant_continues_from_its_rewind() {
    let fixture = RepairFixture::new("generic", &[]);
    fixture.proxy.launch.write_file(
        "chat.json",
        &json!([build_user_message("One."), {"role": "assistant", "content": "Two."}]).to_string(),
    );
    let id = fixture.proxy.run(["sessions", "import", "chat.json"]).assert_success();
    let send_message = |text| {
        let call = fixture.proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", id.trim());
        call.json(&json!({"model": "test-model", "messages": [build_user_message(text)]})).send().assert_ok();
        fixture.upstream.last_request().json()["messages"].as_array().unwrap().len()
    };
    assert_eq!([send_message("Three."), send_message("Five.")], [3, 5]);
    fixture.proxy.run(["sessions", "rewind", id.trim(), "last"]).assert_success();
    assert_eq!([send_message("Other."), send_message("More.")], [3, 5]);
}
