//! Tests that credentials are sent only upstream, that tenants are isolated, and that deleted data is erased.

use serde_json::json;

use super::{ClockAgent, build_continue_request, fetch_metrics, get_session_id, list_sessions, read_all_files};
use crate::support::{
    CHAT_PATH, MESSAGES_PATH, MockResponse, MockUpstream, Proxy, RESPONSES_PATH, build_request, wait_until,
};

/// A substring of every credential in these tests.
const SECRET_MARKER: &str = "hush-hush";

#[test]
fn no_credential_is_stored_logged_counted_exported_or_quoted() {
    let upstream = MockUpstream::start();
    let url = upstream.url();
    let config = format!(
        "[[route]]\nname = 'own'\nurl = '{url}'\nprofile = 'generic'\nrequire_token = false\n\
         [[route]]\nname = 'paid'\nurl = '{url}?api-key=hush-hush-url'\nkey_env = 'PAID'\n\
         [[user]]\nname = 'first'\ntoken_env = 'FIRST'\n"
    );
    let launch = Proxy::launch().config(&config).env("PAID", "hush-hush-operator").env("FIRST", "hush-hush-user");
    let mut proxy = launch.env("REFRAIN_ADMIN_TOKEN", "hush-hush-admin").start();
    let mut request = build_request("What is on the wiki?");
    request["api_key"] = "hush-hush-field".into();
    request["api_base"] = "https://me:hush-hush@gateway.example".into();
    request["extra_headers"] = json!({"x-anything": "hush-hush-extra"});
    request["mcp_servers"] = json!([{"url": "https://wiki.example", "authorization_token": "hush-hush-mcp"}]);
    request["tools"] = json!([
        {"type": "mcp", "server_label": "a", "authorization": "hush-hush-tool", "headers": {"a": "hush-hush"}},
        {"type": "mcp", "server_label": "b", "server_url": "https://me:hush-hush@wiki.example"},
    ]);
    let client_key_call = proxy.post("/own/v1/chat/completions?key=hush-hush-query").header("cookie", "hush-hush");
    let client_key_call =
        client_key_call.bearer_token("hush-hush-bearer").header("x-api-key", "hush-hush-header").json(&request);
    let operator_key_call = proxy.post("/paid/v1/chat/completions").bearer_token("hush-hush-user").json(&request);
    for call in [&client_key_call, &operator_key_call] {
        call.clone().send().assert_ok();
        assert_eq!(upstream.last_request().json()["tools"], request["tools"]);
        assert_eq!(upstream.last_request().json()["api_key"], request["api_key"]);
    }

    let mut all_output = String::new();
    upstream.set_default_handler(|received| {
        let quote = format!("{} is no key for {}", received.header("authorization").unwrap(), received.target);
        MockResponse::error(401, &quote).header("www-authenticate", &quote)
    });
    client_key_call.clone().send().assert_error(401, "hush-hush-bearer");
    for call in [operator_key_call.clone(), proxy.get("/paid/v1/models").bearer_token("hush-hush-user")] {
        all_output += &format!("{:?}", call.send().assert_error(401, "[redacted] is no key"));
    }
    all_output += &operator_key_call.clone().bearer_token("hush-hush-wrong").send().assert_error(401, "token").text();
    all_output += &proxy.get("/nowhere/v1/models?key=hush-hush").send().assert_error(404, "").text();
    drop(upstream);
    all_output += &operator_key_call.send().assert_error(502, "upstream").text();
    all_output += &fetch_metrics(&proxy);

    assert_eq!(list_sessions(&proxy).len(), 2);
    for listed in list_sessions(&proxy) {
        let id = listed["id"].as_str().unwrap();
        for command in ["export", "show", "project"] {
            all_output += &proxy.run(["sessions", command, id, "--json"]).assert_success();
        }
        all_output +=
            &proxy.get_admin(&format!("/api/sessions/{id}")).bearer_token("hush-hush-admin").send().assert_ok().text();
    }
    all_output += &read_all_files(&proxy.data_dir());
    proxy.stop();
    all_output += &(proxy.output() + &read_all_files(&proxy.data_dir()));
    assert!(all_output.contains("What is on the wiki?"));
    assert_eq!(all_output.find(SECRET_MARKER).map(|at| &all_output[at..at + 20]), None);
}

#[test]
fn url_password_is_not_included_in_error_messages() {
    let upstream = MockUpstream::start();
    for (flag, url) in
        [("--upstream", "http://me:hush-hush@127.0.0.1:1"), ("--store", "mysql://me:hush-hush@127.0.0.1")]
    {
        let launch = if flag == "--store" { Proxy::with_upstream(&upstream.url()) } else { Proxy::launch() };
        assert!(!launch.args([flag, url]).assert_startup_failure("error").contains(SECRET_MARKER));
    }
    let invalid_config = "[[route]]\nname = 'a'\nulr = 'https://gateway.example/v1?key=hush-hush'";
    assert!(!Proxy::launch().config(invalid_config).assert_startup_failure("ulr").contains(SECRET_MARKER));
}

#[test]
fn one_tenant_can_neither_continue_nor_influence_another() {
    let (upstream, mut agent) = (MockUpstream::start(), ClockAgent::default());
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "deepseek"]).start();
    let content = "Buoy 7 lies forty cables north of the old harbour light, by the wreck.";
    upstream.enqueue(MockResponse::chat_message(
        &json!({"role": "assistant", "content": content, "reasoning_content": "Private."}),
    ));
    let id = get_session_id(&agent.send_question(&proxy, "Where is buoy 7?"));
    agent.history[1].as_object_mut().unwrap().remove("reasoning_content");

    let mut other_tenant = agent.clone();
    assert_ne!(get_session_id(&other_tenant.send_question_with_key("sk-stranger", &proxy, "And buoy 8?")), id);
    assert!(
        !upstream.last_request().text().contains("Private.") && !upstream.last_request().text().contains("10:00:00")
    );
    build_continue_request(&proxy, &id).bearer_token("sk-stranger").send().assert_error(404, "no session");
    assert_eq!(get_session_id(&agent.send_question(&proxy, "And buoy 8?")), id);
    assert!(upstream.last_request().text().contains("10:00:00"));

    let respond = |key, body| proxy.post(RESPONSES_PATH).bearer_token(key).json(&body).send();
    let first =
        respond("sk-one", json!({"model": "test-model", "input": "The strongbox code is 5512."})).assert_ok().json();
    respond("sk-two", json!({"model": "test-model", "input": "The code?", "previous_response_id": first["id"]}));
    assert_eq!(upstream.requests().iter().filter(|received| received.text().contains("5512")).count(), 1);
}

#[test]
fn constraint_learned_for_one_tenant_is_not_applied_to_another() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    let mut request = build_request("Warm?");
    request["max_completion_tokens"] = 9.into();
    upstream.enqueue(MockResponse::error(400, "Unsupported parameter: 'max_completion_tokens'."));
    for (key, is_sent) in [("sk-one", false), ("sk-two", true), ("sk-one", false)] {
        proxy.post(CHAT_PATH).bearer_token(key).json(&request).send().assert_ok();
        assert_eq!(upstream.last_request().json().get("max_completion_tokens").is_some(), is_sent);
    }
}

#[test]
fn off_loopback_only_an_identified_user_can_continue_a_session_by_id() {
    let upstream = MockUpstream::start();
    let open = Proxy::with_upstream(&upstream.url()).args(["--listen", "0.0.0.0:0", "--tenant-header", "x-who"]);
    let proxy = open.clone().start();
    let shared = get_session_id(&proxy.send_chat(&build_request("Whose is this?")).assert_ok());
    build_continue_request(&proxy, &shared).send().assert_error(403, "--continue-by-id");
    let session_id = get_session_id(
        &proxy.post(CHAT_PATH).header("x-who", "first").json(&build_request("Mine?")).send().assert_ok(),
    );
    build_continue_request(&proxy, &session_id).header("x-who", "first").send().assert_ok();
    build_continue_request(&proxy, &session_id).header("x-who", "second").send().assert_error(404, "no session");
    build_continue_request(&open.args(["--continue-by-id"]).start(), &shared).send().assert_ok();
}

#[test]
fn requests_that_the_upstream_rejects_are_kept_neither_on_disk_nor_in_memory() {
    let upstream = MockUpstream::start();
    let mut proxy = Proxy::with_upstream(&upstream.url()).start();
    // Some providers reject an invalid key with a 400. The 502 case simulates a provider that is down.
    for (index, status) in [401, 403, 400, 429, 502].into_iter().cycle().take(20).enumerate() {
        upstream.set_default_handler(move |_| {
            if status == 502 { MockResponse::reset() } else { MockResponse::error(status, "No.") }
        });
        let mut request = build_request(&format!("stuffing {index} ").repeat(10_000));
        request["model"] = format!("stuffing-{index}").into();
        let path = if index % 2 == 0 { CHAT_PATH } else { MESSAGES_PATH };
        assert_eq!(proxy.post(path).bearer_token(&format!("sk-{}", index % 3)).json(&request).send().status, status);
    }
    assert!(fetch_metrics(&proxy).contains("refrain_store_cache_bytes 0\n"));
    proxy.stop();
    assert!(list_sessions(&proxy).is_empty() && !read_all_files(&proxy.data_dir()).contains("stuffing"));
}

#[test]
fn a_store_in_memory_writes_nothing() {
    let (upstream, mut agent) = (MockUpstream::start(), ClockAgent::default());
    // With `ulimit -f 0`, any file write would fail and be counted as a store error.
    let launch = Proxy::with_upstream(&upstream.url()).args(["--store", "memory", "--admin-token", "open-sesame"]);
    let mut proxy = launch.ulimit("-f 0").start();
    let id = get_session_id(&agent.send_question(&proxy, &"Where is buoy 7? ".repeat(100_000)));
    assert_eq!(get_session_id(&agent.send_question(&proxy, "And buoy 8?")), id);
    assert!(fetch_metrics(&proxy).contains("refrain_store_errors_total 0\n"));
    proxy.stop();
    assert_eq!(proxy.launch.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn deletion_and_retention_erase_the_text_from_the_files() {
    let upstream = MockUpstream::start();
    let mut proxy = Proxy::with_upstream(&upstream.url()).start();
    let conversations = [("sk-a", "alder"), ("sk-b", "birch"), ("sk-b", "cedar"), ("sk-c", "elm"), ("sk-c", "hazel")];
    let ids = conversations.map(|(key, tree)| {
        get_session_id(&ClockAgent::default().send_question_with_key(key, &proxy, &format!("{tree} log ").repeat(9000)))
    });
    let find_stored_topics = |proxy: &Proxy| {
        let files = read_all_files(&proxy.data_dir());
        conversations
            .iter()
            .map(|(_, tree)| *tree)
            .filter(|tree| files.contains(&format!("{tree} log")))
            .collect::<Vec<_>>()
    };
    assert_eq!(find_stored_topics(&proxy).len(), 5);
    proxy.run(["sessions", "delete", &ids[0]]).assert_success();
    proxy.run(["sessions", "delete", "--tenant-of", &ids[1]]).assert_success();
    assert_eq!(find_stored_topics(&proxy), ["elm", "hazel"]);
    build_continue_request(&proxy, &ids[0]).bearer_token("sk-a").send().assert_error(404, "no session");

    proxy.run(["sessions", "checkpoint", &ids[3]]).assert_success();
    proxy.stop();
    let proxy = proxy.launch.clone().args(["--retention-size", "1KB"]).start();
    wait_until("retention to keep only the session with a checkpoint", || find_stored_topics(&proxy) == ["elm"]);
}
