//! Tests of the index across restarts, replicas, tenants and deletions, and of what is reported from it.

use super::*;
use crate::support::postgres::Postgres;
use crate::support::{MockUpstream, wait_until};

/// Sends question `index` on a shared document, and returns whether the document was split off as a shared prefix.
fn is_prefix_known(mock: &MockProvider, proxy: &Proxy, index: usize) -> bool {
    send_one_shot(proxy, "Audit.", &format!("{}Is entry {index} correct?", generate_text("shared", 200)));
    mock.log().last().unwrap().json()["messages"][0]["content"].as_array().is_some_and(|blocks| blocks.len() == 2)
}

fn delete_all_sessions(proxy: &Proxy) {
    for session in proxy.run(["sessions", "list", "--json"]).json().as_array().unwrap() {
        proxy.run(["sessions", "delete", session["id"].as_str().unwrap()]).assert_success();
    }
}

fn check_restart_and_deletion(mock: &MockProvider, mut proxy: Proxy) {
    assert!(!is_prefix_known(mock, &proxy, 0));
    proxy.kill();
    proxy.restart();
    assert!(is_prefix_known(mock, &proxy, 1));
    proxy.restart();
    assert!(is_prefix_known(mock, &proxy, 2));
    assert!(compute_cost_ratio(&mock.log()[2..]) < 0.15);

    delete_all_sessions(&proxy);
    assert!(!is_prefix_known(mock, &proxy, 3));
    delete_all_sessions(&proxy);
    proxy.restart();
    assert!(!is_prefix_known(mock, &proxy, 4));
}

#[test]
fn index_survives_restarts_and_is_deleted_with_its_sessions_on_sqlite() {
    let (mock, proxy) = start_provider("anthropic");
    check_restart_and_deletion(&mock, proxy);
}

#[test]
fn index_survives_restarts_and_is_deleted_with_its_sessions_on_postgres() {
    let Some(postgres) = Postgres::create_schema() else { return };
    let (mock, builder) = configure_provider("anthropic");
    check_restart_and_deletion(&mock, builder.env("REFRAIN_STORE", &postgres.url()).start());
}

#[test]
fn replicas_share_the_index() {
    let Some(postgres) = Postgres::create_schema() else { return };
    let (mock, _) = configure_provider("anthropic");
    let replicas = [(); 2].map(|()| {
        let builder = Proxy::with_upstream(&mock.url()).args(["--profile", "anthropic"]);
        builder.env("REFRAIN_STORE", &postgres.url()).start()
    });
    // Both have the index in memory, so that the second can learn of the document only by following the log.
    replicas.iter().for_each(|replica| drop(send_one_shot(replica, "Greet.", "Hello.")));
    assert!(!is_prefix_known(&mock, &replicas[0], 0));
    assert!(is_prefix_known(&mock, &replicas[1], 1));
    delete_all_sessions(&replicas[0]);
    assert!(!is_prefix_known(&mock, &replicas[1], 2));
}

#[test]
fn tenants_and_models_have_separate_indexes() {
    let (mock, proxy) = start_provider("anthropic");
    for (key, model) in [("sk-first", CLAUDE_MODEL), ("sk-second", CLAUDE_MODEL), ("sk-first", "claude-opus-5-5")] {
        let mut client = Agent { key: key.into(), ..create_client(Dialect::Messages, model, "Audit.") };
        send_message(&proxy, &mut client, &format!("{}Is {key} with {model} set?", generate_text("shared", 200)));
    }
    assert!(mock.log().iter().all(|record| record.json()["messages"][0]["content"].as_array().unwrap().len() == 1));
}

#[test]
fn live_estimate_of_a_hit_on_another_conversation_matches_the_bill() {
    let (mock, proxy) = start_provider("anthropic");
    (0..3).for_each(|index| _ = is_prefix_known(&mock, &proxy, index));
    let request = &proxy.run(["sessions", "explain", "last", "--json"]).json()["requests"][0];
    let estimated = ["cached", "repaired"].map(|part| request["bar"][part].as_f64().unwrap()).iter().sum::<f64>();
    let billed = mock.log()[2].usage.cached as f64;
    assert!(billed > 2000.0 && (estimated / billed - 1.0).abs() < 0.05, "{estimated} and {billed}");
}

#[test]
fn miss_between_conversations_is_the_same_break_in_the_header_metrics_and_explain() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--relocate", "false"]).start();
    let send_system = |system: String| {
        let question = format!("Any errors in ticket {}?", upstream.requests().len());
        let response = send_message(&proxy, &mut create_client(Dialect::Chat, "m", &system), &question);
        response.header("x-refrain-break").map(str::to_owned)
    };
    let build_system = |minute| format!("Current time: 2031-05-06T09:{minute}:00Z\n{}", generate_text("rules", 100));
    assert_eq!(send_system(build_system(10)), None);
    // Neither another application nor a change at the end of the system prompt loses anything.
    assert_eq!(send_system(generate_text("other", 100)), None);
    assert_eq!(send_system(build_system(10) + "The customer is Ada."), None);
    assert_eq!(send_system(build_system(11)).as_deref(), Some("clock"));

    let request = &proxy.run(["sessions", "explain", "last", "--json"]).json()["requests"][0];
    let lost_tokens = request["bar"]["lost"].as_u64().unwrap();
    assert!(request["outcome"] == "break" && (1300..1600).contains(&lost_tokens), "{request}");
    wait_until("the metrics count the break", || {
        let metrics = proxy.get_admin("/metrics").send().text();
        metrics.lines().any(|line| line.contains(r#"cause="clock""#) && line.ends_with(&format!(" {lost_tokens}")))
    });
}
