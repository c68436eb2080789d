//! Tests of reasoning that is restored, stripped, or withheld because it could quote removed content.

mod restoration;

use super::*;

const REASONING_REQUIRED_ERROR: &str = "The reasoning_content in the thinking mode must be passed back to the API.";
const REASONING_UNSUPPORTED_ERROR: &str = "'messages.2' : property 'reasoning_content' is unsupported";

#[test]
fn dropped_reasoning_is_restored_even_when_every_call_has_the_same_id() {
    let (fixture, mut agent) = (RepairFixture::new("deepseek", &[]), ToolLoopAgent::dropping_reasoning(""));
    let reasoning_texts: Vec<_> =
        (0..4).map(|_| fixture.send_tool_step_with(&mut agent, "call_0", "{}").reasoning).collect();
    let last = fixture.send_tool_step(&mut agent);
    let restored = last.messages().iter().filter_map(|message| message["reasoning_content"].as_str());
    assert_eq!(restored.collect::<Vec<_>>(), reasoning_texts);
}

#[test]
fn reasoning_generated_under_a_redacted_message_is_replaced_by_the_filler() {
    let (fixture, mut agent) = (RepairFixture::new("kimi", &[]), ToolLoopAgent::dropping_reasoning(""));
    let [before, under_redacted, _] = [(); 3].map(|()| fixture.send_tool_step(&mut agent).reasoning);
    agent.set_content(2, "***");
    let step = fixture.send_tool_step(&mut agent);
    assert!(step.upstream_contains(&before) && !step.upstream_contains(&under_redacted));
    assert_eq!(step.messages()[4]["reasoning_content"], " ");
    assert!(fixture.send_tool_step(&mut agent).upstream_contains(&step.reasoning));
}

#[test]
fn reasoning_that_the_client_removes_after_a_redaction_stays_out() {
    for mode in ["faithful", "economy"] {
        let (fixture, mut agent) = (RepairFixture::new("deepseek", &["--mode", mode]), ToolLoopAgent::new(""));
        let [_, quoting, _] = [(); 3].map(|()| fixture.send_tool_step(&mut agent).reasoning);
        agent.set_content(2, "***");
        assert!(fixture.send_tool_step(&mut agent).upstream_contains(&quoting));
        agent.messages[3].as_object_mut().unwrap().remove("reasoning_content");
        assert!(!fixture.send_tool_step(&mut agent).upstream_contains(&quoting), "{mode}");
    }
}

#[test]
fn reasoning_generated_under_a_withdrawn_rule_is_not_restored() {
    let (fixture, mut agent) =
        (RepairFixture::new("deepseek", &[]), ToolLoopAgent::dropping_reasoning("Order seeds freely."));
    let reasoning = fixture.send_tool_step(&mut agent).reasoning;
    agent.preamble = String::new();
    assert!(!fixture.send_tool_step(&mut agent).upstream_contains(&reasoning));
}

#[test]
fn each_choice_has_its_own_reasoning() {
    let (fixture, mut agent) = (RepairFixture::new("deepseek", &[]), ToolLoopAgent::dropping_reasoning(""));
    let replies = [generate_unique_text(2), generate_unique_text(2)];
    let choice = |index: usize| {
        let message =
            json!({"role": "assistant", "content": replies[index], "reasoning_content": format!("thought {index}")});
        json!({"index": index, "message": message, "finish_reason": "stop"})
    };
    fixture.upstream.enqueue(MockResponse::json(200, &json!({"choices": [choice(0), choice(1)]})));
    agent.fields = json!({"n": 2});
    fixture.proxy.send_chat(&agent.build_body()).assert_ok();
    agent.messages.extend([json!({"role": "assistant", "content": replies[1]}), build_user_message("Go on.")]);
    assert_eq!(fixture.send_text_step(&mut agent).messages()[2]["reasoning_content"], "thought 1");
}

#[test]
fn reasoning_requirement_is_learned_once_per_tenant() {
    let (mut fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::dropping_reasoning(""));
    let reasoning = fixture.send_tool_step(&mut agent).reasoning;
    fixture.upstream.enqueue(MockResponse::error(400, REASONING_REQUIRED_ERROR));
    assert!(fixture.send_tool_step(&mut agent).upstream_contains(&reasoning));
    let requests = fixture.upstream.requests();
    assert!(requests.len() == 3 && !requests[1].text().contains(&reasoning));

    fixture.proxy.restart();
    for (key, restores) in [(API_KEY, true), ("sk-another", false)] {
        let mut agent = ToolLoopAgent { key, ..ToolLoopAgent::dropping_reasoning("") };
        let reasoning = fixture.send_tool_step(&mut agent).reasoning;
        assert_eq!(fixture.send_tool_step(&mut agent).upstream_contains(&reasoning), restores);
    }
    assert_eq!(fixture.upstream.requests().len(), 7);
}

#[test]
fn refused_reasoning_is_stripped_from_then_on() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    fixture.send_tool_step(&mut agent);
    fixture.upstream.enqueue(MockResponse::error(400, REASONING_UNSUPPORTED_ERROR));
    let stripped = fixture.send_tool_step(&mut agent);
    assert!(!fixture.send_tool_step(&mut agent).assert_extends(&stripped).upstream_contains("reasoning_content"));
    assert_eq!(fixture.upstream.requests().len(), 4);
}

#[test]
fn trailing_reminder_does_not_prevent_reasoning_restoration() {
    type Reminder = fn(usize) -> String;
    let reminders: [(Reminder, bool); 3] = [
        (|_| "Be brief.".into(), true),
        (format_clock_line, true),
        (|step| format!("The gate's code is {step}."), false),
    ];
    let fixture = RepairFixture::new("deepseek", &[]);
    for (reminder, restored) in reminders {
        let mut agent = ToolLoopAgent::dropping_reasoning("");
        let [first, second, last] = [0, 1, 2].map(|step| {
            agent.messages.push(build_user_message(&reminder(step)));
            let sent = fixture.send_tool_step(&mut agent);
            agent.messages.remove(agent.messages.len() - 3);
            sent
        });
        assert_eq!(
            [last.upstream_contains(&first.reasoning), last.upstream_contains(&second.reasoning)],
            [restored; 2]
        );
        let without = fixture.send_tool_step(&mut agent);
        assert!(![first, second, last].iter().any(|step| without.upstream_contains(&step.reasoning)));
    }
}

#[test]
fn export_omits_reasoning_invalidated_by_a_redaction() {
    let (fixture, mut agent) = (RepairFixture::new("deepseek", &[]), ToolLoopAgent::dropping_reasoning(""));
    let [before, under_redacted, _] = [(); 3].map(|()| fixture.send_tool_step(&mut agent).reasoning);
    agent.set_content(2, "***");
    let after = fixture.send_tool_step(&mut agent).reasoning;
    let export = fixture.proxy.run(["sessions", "export", "last"]).assert_success();
    assert_eq!([before, under_redacted, after].map(|reasoning| export.contains(&reasoning)), [true, false, true]);
}
