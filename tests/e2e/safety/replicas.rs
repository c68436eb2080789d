//! Tests of several replicas that share one PostgreSQL database, without sticky routing.

use std::thread;

use super::{ClockAgent, build_continue_request, get_session_id, is_stored, list_sessions, wait_for_store};
use crate::support::postgres::Postgres;
use crate::support::tls::Pki;
use crate::support::{MockResponse, MockUpstream, Proxy, build_request, wait_for};

/// Starts `count` replicas concurrently, so that they race to initialize the schema.
fn start_replicas(count: usize, upstream: &MockUpstream, postgres: &Postgres) -> Vec<Proxy> {
    let start = || Proxy::with_upstream(&upstream.url()).env("REFRAIN_STORE", &postgres.url()).start();
    let replicas: Vec<_> = thread::scope(|scope| {
        let starting: Vec<_> = (0..count).map(|_| scope.spawn(start)).collect();
        starting.into_iter().map(|replica| replica.join().unwrap()).collect()
    });
    replicas.iter().for_each(wait_for_store);
    replicas
}

#[test]
fn alternating_replicas_send_the_same_bytes_as_a_single_replica() {
    let run_with_replicas = |count| {
        let (postgres, upstream, mut agent) =
            (Postgres::create_schema()?, MockUpstream::start(), ClockAgent::default());
        let replicas = start_replicas(count, &upstream, &postgres);
        for (step, replica) in replicas.iter().cycle().take(12).enumerate() {
            upstream.enqueue(MockResponse::chat(&format!(
                "Buoy {step} lies {} cables north of the old harbour light.",
                step * 7
            )));
            agent.send_question(replica, &format!("Where is buoy {step}?"));
        }
        assert_eq!(list_sessions(&replicas[0]).len(), 1);
        Some(upstream.requests())
    };
    let Some(single_replica_requests) = run_with_replicas(1) else { return };
    let latest = single_replica_requests[11].json();
    assert_eq!(latest["messages"][0], single_replica_requests[0].json()["messages"][0]);
    assert!(latest["messages"][23].to_string().contains("10:22:00"), "{latest}");
    for count in [2, 5] {
        assert!(
            run_with_replicas(count)
                .unwrap()
                .iter()
                .map(|received| &received.body)
                .eq(single_replica_requests.iter().map(|received| &received.body))
        );
    }
}

#[test]
fn concurrent_requests_in_one_session_become_branches() {
    let Some(postgres) = Postgres::create_schema() else { return };
    let (upstream, mut base_agent) = (MockUpstream::start(), ClockAgent::default());
    let replicas = start_replicas(2, &upstream, &postgres);
    let id = get_session_id(&base_agent.send_question(&replicas[0], "Which buoy is first?"));
    thread::scope(|scope| {
        for branch in 0..6 {
            let (mut agent, replicas, id) = (base_agent.clone(), &replicas, &id);
            scope.spawn(move || {
                for step in 0..4 {
                    let reply =
                        agent.send_question(&replicas[(branch + step) % 2], &format!("branch-{branch} step-{step}"));
                    assert_eq!(get_session_id(&reply), *id);
                }
            });
        }
    });
    for received in &upstream.requests()[1..] {
        assert_eq!((0..6).filter(|branch| received.text().contains(&format!("branch-{branch}"))).count(), 1);
    }
    assert_eq!(list_sessions(&replicas[1]).len(), 1);
    assert!((0..6).all(|branch| is_stored(&replicas[1], &format!("branch-{branch} step-3"))));
}

#[test]
fn postgres_is_reached_over_tls_and_its_certificate_is_checked() {
    let pki = Pki::generate();
    let Some(postgres) = Postgres::with_tls(&pki) else { return };
    let (upstream, url) = (MockUpstream::start(), postgres.url() + "&sslmode=verify-full&sslrootcert=ca.pem");
    let trusting =
        |pki: &Pki| Proxy::with_upstream(&upstream.url()).env("REFRAIN_STORE", &url).file("ca.pem", &pki.authority);
    let proxy = trusting(&pki).start();
    wait_for_store(&proxy);
    ClockAgent::default().send_question(&proxy, "Under cover?");
    assert!(is_stored(&proxy, "Under cover?"));
    trusting(&Pki::generate()).assert_startup_failure("certificate");
}

#[test]
fn replica_recovers_after_the_database_is_recreated() {
    for is_detected in [true, false] {
        let Some(postgres) = Postgres::create_schema() else { return };
        let upstream = MockUpstream::start();
        let old = start_replicas(1, &upstream, &postgres).remove(0);
        (0..3).for_each(|index| drop(old.send_chat(&build_request(&format!("Before {index}?"))).assert_ok()));
        postgres.drop_all_tables();
        let new = (!is_detected).then(|| start_replicas(1, &upstream, &postgres).remove(0));
        let record_session = || {
            Some(
                old.send_chat(&build_request(&uuid::Uuid::new_v4().to_string()))
                    .assert_ok()
                    .header(super::SESSION_HEADER)?
                    .to_owned(),
            )
        };
        wait_for("a session that another replica can continue", || {
            record_session().filter(|id| build_continue_request(new.as_ref().unwrap_or(&old), id).send().status == 200)
        });
    }
}
