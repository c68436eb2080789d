//! Tests of `sessions export` and `sessions import`.

use serde_json::{Value, json};

use super::{SessionFixture, collect_field, continue_session, expect_single_line, run_sessions};
use crate::providers::{self, MockProvider};
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, MESSAGES_PATH, Proxy, RESPONSES_PATH, run_command};

/// Exports `session`, imports the result with `flags`, and asserts that the copy has the same export. Returns
/// the exported document and the id of the copy.
#[track_caller]
fn assert_round_trip(proxy: &Proxy, session: &str, flags: &[&str]) -> (Value, String) {
    let text = run_sessions(proxy, &["export", session]).assert_success();
    proxy.launch.write_file("session.json", &text);
    let copy = expect_single_line(run_sessions(proxy, &[&["import", "session.json"], flags].concat()));
    assert_eq!(run_sessions(proxy, &["export", &copy]).assert_success().replace(&copy, session), text);
    (serde_json::from_str(&text).unwrap(), copy)
}

#[test]
fn an_import_keeps_ids_reasoning_checkpoints_and_summary_and_can_be_continued() {
    let mut fixture = SessionFixture::with_steps(3);
    fixture.run_on_session("checkpoint", &["--label", "glazed"]).assert_success();
    fixture.compact();
    let (document, copy) = assert_round_trip(&fixture.proxy, &fixture.session, &["--tenant-of", &fixture.session]);
    assert!(document["messages"][2]["reasoning_content"].is_string());
    assert!(!document.to_string().contains(API_KEY));
    assert_eq!(run_sessions(&fixture.proxy, &["project", &copy]).json(), fixture.run_on_session("project", &[]).json());

    continue_session(&fixture.proxy, &copy, fixture.messages.last().unwrap()).assert_ok();
    let sent = fixture.mock.log().pop().unwrap().body;
    assert!(sent.contains("all was well"));
    assert!(collect_field(&document["messages"], "id").iter().all(|id| !sent.contains(id)));
}

#[test]
fn import_with_key_env_belongs_to_the_tenant_of_that_key() {
    let fixture = SessionFixture::with_steps(0);
    fixture.proxy.launch.write_file("chat.json", r#"[{"role": "user", "content": "Is stoneware food safe?"}]"#);
    let import = |key| {
        let mut command = fixture.proxy.launch.command();
        let file = std::fs::File::open(fixture.proxy.launch.path("chat.json")).unwrap();
        run_command(command.env("POT_KEY", key).args(["sessions", "import", "-", "--key-env", "POT_KEY"]).stdin(file))
    };
    let follow_up = json!({"role": "user", "content": "And porcelain?"});
    continue_session(&fixture.proxy, &expect_single_line(import(API_KEY)), &follow_up).assert_ok();
    continue_session(&fixture.proxy, &expect_single_line(import("sk-other")), &follow_up)
        .assert_error(404, "no session");
    import("").assert_failure("POT_KEY");
}

#[test]
fn import_without_a_tenant_is_copied_for_each_key_that_continues_it() {
    let fixture = SessionFixture::with_steps(0);
    fixture.proxy.launch.write_file("chat.json", r#"[{"role": "user", "content": "Is stoneware food safe?"}]"#);
    let import = expect_single_line(run_sessions(&fixture.proxy, &["import", "chat.json"]));
    let send_question = |key, question| {
        fixture.mock.set_next_reply(crate::providers::ModelReply::text("It is."));
        let body = json!({"model": "demo", "messages": [{"role": "user", "content": question}]});
        let reply = fixture
            .proxy
            .post(CHAT_PATH)
            .bearer_token(key)
            .header("x-refrain-continue", &import)
            .json(&body)
            .send()
            .assert_ok();
        (reply.header("x-refrain-session").unwrap().to_owned(), fixture.mock.log().pop().unwrap().body)
    };
    let (copy, _) = send_question(API_KEY, "And porcelain?");
    let (second_copy, sent) = send_question(API_KEY, "And raku?");
    assert!(copy == second_copy && copy != import && sent.contains("stoneware") && sent.contains("porcelain"));
    let (other, sent) = send_question("sk-other", "And glass?");
    assert!(other != copy && sent.contains("stoneware") && !sent.contains("porcelain"));
}

#[test]
fn invalid_import_reports_the_line_number_and_stores_nothing() {
    let launch = Proxy::launch().file("bad.jsonl", "{\"role\":\"user\",\"content\":\"a\"}\n\n{\"content\":\"b\"}\n");
    run_command(launch.command().args(["sessions", "import", "bad.jsonl"]))
        .assert_failure("line 3: the message has no `role`");
    assert_eq!(run_command(launch.command().args(["sessions", "list", "--json"])).json(), json!([]));
}

#[test]
fn every_client_dialect_round_trips_with_every_upstream_dialect() {
    let schema = json!({"type": "object"});
    let question = json!([{"role": "user", "content": "Which cone for this clay?"}]);
    let clients = [
        (CHAT_PATH, json!({"messages": question, "tools": [{"type": "function", "function": {"name": "cones"}}]})),
        (
            MESSAGES_PATH,
            json!({"system": "Be brief.", "messages": question, "max_tokens": 4096, "tools": [{"name": "cones", "input_schema": schema}]}),
        ),
        (
            RESPONSES_PATH,
            json!({"instructions": "Be brief.", "input": question, "store": false, "tools": [{"type": "function", "name": "cones", "parameters": schema}]}),
        ),
    ];
    for (provider, model) in [("deepseek", "deepseek-reasoner"), ("anthropic", "claude-opus-4-7"), ("openai", "gpt-5")]
    {
        let mock = MockProvider::start(provider);
        let proxy = Proxy::with_upstream(&mock.url()).args(["--profile", provider]).start();
        for (path, body) in &clients {
            let mut body = body.clone();
            body["model"] = model.into();
            mock.set_next_reply(providers::ModelReply {
                text: "I will look.".into(),
                ..providers::ModelReply::call("cones", "{}")
            });
            let request = proxy.post(path).bearer_token(path).header("anthropic-version", "2023-06-01");
            let reply = request.json(&body).send().assert_ok();
            let (document, copy) = assert_round_trip(&proxy, reply.header("x-refrain-session").unwrap(), &[]);

            let last = document["messages"].as_array().unwrap().last().unwrap();
            assert_eq!(last["id"], reply.header("x-refrain-message").unwrap());
            let show_messages = |id| run_sessions(&proxy, &["show", id, "--json"]).json()["messages"].clone();
            let (source, copy) = (show_messages(reply.header("x-refrain-session").unwrap()), show_messages(&copy));
            for key in ["id", "role", "text", "reasoning"] {
                assert_eq!(collect_field(&source, key), collect_field(&copy, key), "{provider} {path}: {document}");
            }
            assert_eq!(copy.as_array().unwrap().last().unwrap()["calls"][0]["name"], "cones");
        }
    }
}
