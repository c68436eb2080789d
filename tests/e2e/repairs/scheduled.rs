//! Tests of when refrain breaks the prefix deliberately, and of when it does not pin one at all.

use std::time::Duration;

use super::*;

#[test]
fn expired_cache_releases_pinned_text_without_a_break() {
    let (fixture, mut agent) =
        (RepairFixture::with_profile_toml("cache.lifetime = 1", &[]), ToolLoopAgent::new(&format_clock_line(0)));
    fixture.send_tool_step(&mut agent);
    std::thread::sleep(Duration::from_millis(1100));
    agent.preamble = format_clock_line(1);
    assert_eq!(fixture.send_tool_step(&mut agent).assert_unmodified().break_cause(), None);
}

#[test]
fn model_change_or_client_break_releases_pinned_text() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(&format_clock_line(0)));
    fixture.warm_up(&mut agent);
    agent.preamble = format_clock_line(1);
    assert!(fixture.send_tool_step(&mut agent).upstream_contains(&format_clock_line(0)));
    agent.fields = json!({"model": "other-model"});
    fixture.send_tool_step(&mut agent).assert_break("model-changed");

    agent.preamble = format_clock_line(2);
    assert!(fixture.send_tool_step(&mut agent).upstream_contains(&format_clock_line(1)));
    agent.tools.remove(0);
    fixture.send_tool_step(&mut agent).assert_break("tool-withdrawn");
}

#[test]
fn returning_to_an_earlier_system_prompt_reuses_its_projection() {
    let (fixture, mut agent) =
        (RepairFixture::new("generic", &[]), ToolLoopAgent::new(&format!("{}\nBuild.", format_clock_line(0))));
    fixture.warm_up(&mut agent);
    agent.preamble = format!("{}\nBuild.", format_clock_line(1));
    let building = fixture.send_tool_step(&mut agent);
    agent.preamble = format!("{}\nOnly plan.", format_clock_line(2));
    fixture.send_tool_step(&mut agent).assert_break("system-rewritten");
    agent.preamble = format!("{}\nBuild.", format_clock_line(3));
    let back = fixture.send_tool_step(&mut agent).assert_extends(&building);
    assert!(
        back.text_from_end(0).ends_with(&format_update(&format_clock_line(3))) && !back.upstream_contains("Only plan.")
    );
}

#[test]
fn prompt_updates_are_cleared_once_they_cost_as_much_as_a_break() {
    let (fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(&format_clock_line(0)));
    fixture.send_tool_step(&mut agent);
    let cleared = (1..120).find_map(|minute| {
        agent.preamble = format_clock_line(minute);
        let step = fixture.send_text_step_with(&mut agent, &format!("Step {minute} is done."));
        step.break_cause().is_some().then_some((minute, step))
    });
    let (minute, step) = cleared.expect("expected a scheduled break within 120 requests");
    assert!(minute > 10, "the break came after only {minute} prompt updates");
    step.assert_break("scheduled");
}

#[test]
fn upstream_without_a_cache_gets_no_prompt_updates() {
    let (fixture, mut agent) =
        (RepairFixture::with_profile_toml("cache.model = \"none\"", &[]), ToolLoopAgent::new(&format_clock_line(0)));
    fixture.warm_up(&mut agent);
    agent.preamble = format_clock_line(1);
    fixture.send_tool_step(&mut agent).assert_unmodified();
}

#[test]
fn short_prompt_gets_no_prompt_updates() {
    let fixture = RepairFixture::new("generic", &[]);
    let mut messages = vec![Value::Null, build_user_message("How are the ferns?")];
    for minute in 0..4 {
        messages[0] = json!({"role": "system", "content": format_clock_line(minute)});
        let body = json!({"model": "test-model", "messages": messages});
        let reply = fixture.proxy.send_chat(&body).assert_ok().json();
        assert_eq!(fixture.upstream.last_request().json(), body);
        messages.extend([reply["choices"][0]["message"].clone(), build_user_message("And now?")]);
    }
}
