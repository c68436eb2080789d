//! Tests that requests are still forwarded when the store fails or refrain panics, and that recovery needs no
//! restart.

use std::io::Read;

use http::Method;
use serde_json::json;
use uuid::Uuid;

use super::{
    ClockAgent, SESSION_HEADER, build_continue_request, fetch_metrics, get_session_id, is_stored, read_all_files,
    wait_for_store,
};
use crate::support::postgres::{LinkState, Postgres};
use crate::support::{
    CHAT_PATH, MESSAGES_PATH, MockResponse, MockUpstream, Proxy, RequestBuilder, build_request, wait_for, wait_until,
};

/// Asserts that streamed and unstreamed requests are forwarded with their full history, and that `/readyz`
/// succeeds.
#[track_caller]
fn assert_forwards(proxy: &Proxy, upstream: &MockUpstream, agent: &mut ClockAgent) {
    for _ in 0..2 {
        agent.send_question(proxy, "Still there?");
        assert_eq!(upstream.last_request().json()["messages"].as_array().unwrap().len(), agent.history.len());
    }
    let writer = upstream.enqueue_stream();
    writer.write_text_delta("Flowing.");
    let stream =
        proxy.post(CHAT_PATH).json(&json!({"model": "test-model", "stream": true, "messages": agent.history})).open();
    writer.finish();
    assert!(stream.read_to_end().unwrap().assert_ok().text().ends_with("data: [DONE]\n\n"));
    proxy.get_admin("/readyz").send().assert_ok();
}

#[track_caller]
fn assert_forwards_without_store(proxy: &Proxy, upstream: &MockUpstream, agent: &mut ClockAgent) {
    assert_forwards(proxy, upstream, agent);
    wait_until("the outage to be reported", || fetch_metrics(proxy).contains("refrain_store_up 0"));
    assert!(fetch_metrics(proxy).contains(r#"refrain_fallbacks_total{reason="store"}"#));
    assert!(!fetch_metrics(proxy).contains(r#"refrain_fallbacks_total{reason="store"} 0"#));
}

/// Asserts that the conversation is recorded again and can be continued by its id.
#[track_caller]
fn assert_recovers(proxy: &Proxy, agent: &mut ClockAgent) {
    wait_for_store(proxy);
    let (next, id) = wait_for("a request to be stored", || {
        let (mut next, question) = (agent.clone(), format!("Back again, {}?", Uuid::new_v4()));
        let id = next.send_question(proxy, &question).header(SESSION_HEADER)?.to_owned();
        is_stored(proxy, &question).then_some((next, id))
    });
    *agent = next;
    build_continue_request(proxy, &id).send().assert_ok();
}

fn start_session(upstream: &MockUpstream, args: &[(&str, &str)]) -> (Proxy, ClockAgent, String) {
    let launch =
        args.iter().fold(Proxy::with_upstream(&upstream.url()), |launch, (name, value)| launch.env(name, value));
    let (proxy, mut agent) = (launch.start(), ClockAgent::default());
    let id = get_session_id(&agent.send_question(&proxy, "Which buoy is first?"));
    (proxy, agent, id)
}

/// Limits the size of the files that `proxy` can write to `bytes`, to simulate a full disk.
#[cfg(target_os = "linux")]
fn limit_file_size(proxy: &Proxy, bytes: u64) {
    rlimit::prlimit(proxy.pid().cast_signed(), rlimit::Resource::FSIZE, Some((bytes, rlimit::INFINITY)), None).unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn recovers_from_a_full_disk() {
    let upstream = MockUpstream::start();
    let (proxy, mut agent, id) = start_session(&upstream, &[]);
    limit_file_size(&proxy, 0);
    assert_forwards_without_store(&proxy, &upstream, &mut agent);
    limit_file_size(&proxy, rlimit::INFINITY);
    assert_recovers(&proxy, &mut agent);
    build_continue_request(&proxy, &id).send().assert_ok();
}

#[cfg(target_os = "linux")]
#[test]
fn recovers_from_a_full_disk_at_startup() {
    let (upstream, mut agent) = (MockUpstream::start(), ClockAgent::default());
    let proxy = Proxy::with_upstream(&upstream.url()).ulimit("-f 0").start();
    assert_forwards_without_store(&proxy, &upstream, &mut agent);
    limit_file_size(&proxy, rlimit::INFINITY);
    wait_for_store(&proxy);
    // `is_stored` would inherit the file size limit, so this test reads the files directly.
    let id = get_session_id(&agent.send_question(&proxy, "Room again?"));
    assert!(read_all_files(&proxy.data_dir()).contains("Room again?"));
    build_continue_request(&proxy, &id).send().assert_ok();
}

#[test]
fn recovers_from_a_locked_database_while_running_and_at_startup() {
    let upstream = MockUpstream::start();
    let (mut proxy, mut agent, id) = start_session(&upstream, &[]);
    let lock = |proxy: &Proxy, statement| {
        let other = rusqlite::Connection::open(proxy.data_dir().join("refrain.db")).unwrap();
        other.execute_batch(statement).unwrap();
        other
    };
    let writer = lock(&proxy, "BEGIN IMMEDIATE");
    assert_forwards_without_store(&proxy, &upstream, &mut agent);
    drop(writer);
    assert_recovers(&proxy, &mut agent);

    proxy.stop();
    let owner = lock(&proxy, "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE");
    proxy.restart();
    assert_forwards_without_store(&proxy, &upstream, &mut agent);
    build_continue_request(&proxy, &id).send().assert_error(503, "needs stored history");
    drop(owner);
    assert_recovers(&proxy, &mut agent);
    build_continue_request(&proxy, &id).send().assert_ok();
}

#[test]
fn corrupt_database_is_quarantined_while_running_and_at_startup() {
    // A corrupt header is detected when the database is opened, and a corrupt table page when it is read.
    for intact in [0, 3 * 8192] {
        let upstream = MockUpstream::start();
        let (mut proxy, mut agent, id) = start_session(&upstream, &[]);
        proxy.stop();
        let path = proxy.data_dir().join("refrain.db");
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[intact..].fill(0xa5);
        std::fs::write(&path, bytes).unwrap();
        proxy.restart();
        assert_forwards(&proxy, &upstream, &mut agent);
        proxy.wait_for_output("the database is damaged; starting a new one");
        assert_recovers(&proxy, &mut agent);
        build_continue_request(&proxy, &id).send().assert_error(404, "no session");
    }
}

#[test]
fn a_deleted_database_is_created_again_and_its_cached_sessions_are_dropped() {
    for deleted_file in [None, Some("refrain.db")] {
        let upstream = MockUpstream::start();
        let (mut proxy, mut agent, old_session_id) = start_session(&upstream, &[]);
        let token = proxy.read_admin_token();
        match deleted_file {
            Some(name) => std::fs::remove_file(proxy.data_dir().join(name)).unwrap(),
            None => std::fs::rename(proxy.data_dir(), proxy.launch.path("trash")).unwrap(),
        }
        let new_session_id = get_session_id(&agent.send_question(&proxy, "Which buoy is second?"));
        build_continue_request(&proxy, &old_session_id).send().assert_error(404, "no session");
        proxy.wait_for_output("was deleted or replaced");
        wait_until("the token file to be written again", || proxy.read_admin_token() == token);
        proxy.kill();
        proxy.restart();
        build_continue_request(&proxy, &new_session_id).send().assert_ok();
    }
}

#[test]
fn recovers_from_a_postgres_outage() {
    let Some(postgres) = Postgres::create_schema() else { return };
    let upstream = MockUpstream::start();
    let (mut proxy, mut agent, id) = start_session(&upstream, &[("REFRAIN_STORE", &postgres.url())]);
    for (link, at_start_up) in [
        (LinkState::Closed, false),
        (LinkState::Unresponsive, false),
        (LinkState::Closed, true),
        (LinkState::Unresponsive, true),
    ] {
        postgres.set_link_state(link);
        if at_start_up {
            proxy.restart();
        }
        assert_forwards_without_store(&proxy, &upstream, &mut agent);
        let refusal = build_continue_request(&proxy, &id).send().assert_error(503, "needs stored history");
        postgres.set_link_state(LinkState::Up);
        assert_recovers(&proxy, &mut agent);
        build_continue_request(&proxy, &id).send().assert_ok();
        assert!(
            !(proxy.output() + &refusal.text() + &fetch_metrics(&proxy)).contains(&format!(":{}", postgres.password()))
        );
    }
}

#[test]
fn invalid_store_location_fails_startup() {
    let upstream = MockUpstream::start();
    Proxy::with_upstream(&upstream.url())
        .file("data", "a file, not a folder")
        .assert_startup_failure("can't open the store");
    let Some(postgres) = Postgres::create_schema() else { return };
    for invalid_parameter in
        ["&user=nobody_at_all", "&dbname=no_such_database", "&options=-csearch_path%3Dno_such_schema"]
    {
        Proxy::with_upstream(&upstream.url())
            .env("REFRAIN_STORE", &(postgres.url() + invalid_parameter))
            .assert_startup_failure("can't open the store");
    }
}

#[cfg(debug_assertions)]
#[test]
fn panic_during_ingestion_skips_repairs_and_logs_no_prompt() {
    let upstream = MockUpstream::start();
    let (mut proxy, mut agent, id) = start_session(&upstream, &[("REFRAIN_TEST_PANIC_MODEL", "test-model")]);
    agent.send_question(&proxy, "The strongbox code is 5512.");
    assert!(upstream.last_request().text().contains("5512"));
    assert_forwards(&proxy, &upstream, &mut agent);
    build_continue_request(&proxy, &id).send().assert_error(503, "needs stored history");
    assert!(fetch_metrics(&proxy).contains(r#"refrain_fallbacks_total{reason="panic"} 4"#));
    let mut other_model = agent.build_next_body("And with another model?");
    other_model["model"] = "sound-model".into();
    assert_eq!(get_session_id(&proxy.send_chat(&other_model).assert_ok()), id);
    proxy.stop();
    assert!(proxy.output().contains("refrain has a bug") && !proxy.output().contains("strongbox"));
}

#[test]
fn truncated_stream_gets_no_terminal_event() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "groq"]).start();
    let mut request = build_request("Go on?");
    request["stream"] = true.into();
    let partial_stream = || MockResponse::events([json!({"choices": [{"index": 0, "delta": {"content": "Half a"}}]})]);
    upstream.enqueue(partial_stream()).enqueue(partial_stream());
    assert!(!proxy.send_chat(&request).assert_ok().text().contains("[DONE]"));
    let translated = proxy.post(MESSAGES_PATH).json(&request).send().assert_ok();
    assert_eq!(translated.events().last().unwrap()["type"], "error", "{translated:?}");
    assert_eq!(upstream.requests().len(), 2);
}

#[test]
fn client_that_stops_reading_is_disconnected_and_its_upstream_request_cancelled() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--header-timeout", "1s", "--body-timeout", "1s"]).start();
    let call = RequestBuilder::new(Method::GET, &format!("{}/v1/files/f/content", proxy.url));
    for (index, call) in [call.clone(), call.http2()].into_iter().enumerate() {
        let writer = upstream.enqueue_stream();
        let (unread, mut megabytes) = (call.open(), 0);
        wait_until("the connection to be closed", || {
            megabytes += usize::from(writer.try_write(vec![b'x'; 1 << 20]));
            proxy.output().matches("had stopped reading").count() > index
        });
        writer.wait_until_cancelled();
        assert!(megabytes < 100 && unread.read_to_end().is_err(), "{megabytes} MB were buffered");
    }
}

#[test]
fn idle_http2_connection_is_closed_unless_a_response_is_pending() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--header-timeout", "1s", "--body-timeout", "1s"]).start();
    let writer = upstream.enqueue_stream();
    let pending_response = proxy.post(CHAT_PATH).json(&build_request("Think hard.")).http2().open();
    let mut idle = proxy.connect();
    // The HTTP/2 connection preface, an empty SETTINGS frame, and `GET /` on stream 1.
    let request =
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x0e\x01\x05\0\0\0\x01\x82\x86\x84\x01\x09localhost";
    std::io::Write::write_all(&mut idle, request).unwrap();
    idle.read_to_end(&mut Vec::new()).unwrap();
    assert!(!proxy.output().contains("sent no request"));
    writer.write_text_delta("At last.");
    writer.finish();
    assert!(pending_response.read_to_end().unwrap().text().contains("[DONE]"));
}

#[test]
fn a_session_with_unreadable_totals_does_not_hide_the_others() {
    let upstream = MockUpstream::start();
    let (proxy, _, damaged_id) = start_session(&upstream, &[]);
    proxy.run(["sessions", "list"]).assert_success();
    let database = rusqlite::Connection::open(proxy.data_dir().join("refrain.db")).unwrap();
    database.execute_batch("UPDATE sessions SET summary = substr(summary, 1, 9)").unwrap();
    let intact_id = get_session_id(&proxy.send_chat(&build_request("Is the tide out?")).assert_ok());

    let listing = proxy.run(["sessions", "list", "--json"]);
    assert!(listing.stdout.contains(&intact_id) && !listing.stdout.contains(&damaged_id));
    listing.assert_failure(&damaged_id);
    assert!(is_stored(&proxy, "Which buoy is first?"));
    let reply = proxy.call_admin(Method::GET, "/api/sessions").send().assert_ok();
    assert_eq!((reply.header("x-unreadable-count"), &reply.json()[0]["id"]), (Some("1"), &json!(intact_id)));
}
