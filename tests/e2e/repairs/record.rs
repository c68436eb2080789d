//! Tests that the transcript preserves request bytes, survives a crash, and stores each text once.

use super::*;

#[test]
fn unknown_fields_key_order_and_number_formats_are_preserved() {
    let fixture = RepairFixture::new("generic", &[]);
    let question = r#"{"weight":1.50,"content":"caf\u00e9?","role":"user"}"#;
    let body = |extra_messages: &str| {
        format!(
            r#"{{"zeta":{{"b":1e3,"a":-0.0}},"messages":[{question}{extra_messages}],"seed":12345678901234567890123,"model":"m"}}"#
        )
    };
    let reply = fixture.proxy.send_chat(&body("")).assert_ok().json();
    assert_eq!(fixture.upstream.last_request().text(), body(""));
    let longer = body(&format!(r#",{},{{"role":"critic","score":1E+2}}"#, reply["choices"][0]["message"]));
    fixture.proxy.send_chat(&longer).assert_ok();
    assert_eq!(fixture.upstream.last_request().text(), longer);
}

#[test]
fn a_reply_and_its_repairs_survive_a_kill() {
    let (mut fixture, mut agent) =
        (RepairFixture::new("deepseek", &[]), ToolLoopAgent::dropping_reasoning(&format_clock_line(0)));
    let mut before = fixture.send_tool_step(&mut agent);
    for minute in 1..4 {
        fixture.proxy.kill();
        fixture.proxy.restart();
        agent.preamble = format_clock_line(minute);
        let step = fixture.send_tool_step(&mut agent).assert_extends(&before);
        assert!(step.upstream_contains(&before.reasoning) && step.session() == before.session());
        before = step;
    }
}

#[test]
fn disk_use_is_proportional_to_new_content() {
    let (mut fixture, mut agent) = (RepairFixture::new("generic", &[]), ToolLoopAgent::new(""));
    // The text is random, so that compression cannot hide a duplicate copy.
    let generate_random_text = || (0..3000).map(|_| Uuid::new_v4().to_string()).collect::<Vec<_>>().join("\n");
    let (manual, task) = (generate_random_text(), generate_random_text());
    agent.set_content(0, &task);
    for minute in 0..40 {
        agent.preamble = format!("{}\n{manual}", format_clock_line(minute));
        fixture.send_tool_step(&mut agent);
    }
    fixture.proxy.stop();
    let files = std::fs::read_dir(fixture.proxy.data_dir()).unwrap();
    let used_bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(used_bytes < 3 * agent.build_body().to_string().len() as u64, "{used_bytes} bytes");
}
