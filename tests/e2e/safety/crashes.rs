//! Sends SIGKILL to the proxy at random times under load. `REFRAIN_TEST_KILLS` sets the number of kills.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use http::Method;
use refrain::store::{Store, StoreLocation, StoreSettings};
use refrain::transcript::FinishStatus;
use serde_json::json;
use uuid::Uuid;

use super::{ClockAgent, get_session_id};
use crate::support::{
    CHAT_PATH, MockResponse, MockUpstream, Proxy, ReceivedRequest, RequestBuilder, TEST_TIMEOUT, block_on,
};

const DEFAULT_KILL_COUNT: usize = 6;
/// The history length at which an agent starts a new conversation.
const MAX_HISTORY_LENGTH: usize = 20;
const MAX_KILL_DELAY_MICROS: u64 = 150_000;

/// A response that a client received completely.
struct CompleteResponse {
    session: String,
    message: String,
    text: String,
}

fn build_response(request: &ReceivedRequest) -> MockResponse {
    let text = format!("This is the answer numbered {}.", Uuid::new_v4());
    if request.header("accept") != Some("text/event-stream") {
        return MockResponse::chat(&text);
    }
    let chunk = |delta, finish| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}).to_string();
    MockResponse::events([chunk(json!({"content": text}), None), chunk(json!({}), Some("stop")), "[DONE]".into()])
}

/// Sends requests until the proxy is killed. A stream counts as complete once `[DONE]` arrives, even if its
/// body then fails.
fn run_until_killed(
    url: &str,
    agent: &mut ClockAgent,
    stream: bool,
    received: &Sender<CompleteResponse>,
) -> Option<()> {
    loop {
        let mut next = if agent.history.len() < MAX_HISTORY_LENGTH { agent.clone() } else { ClockAgent::default() };
        let padding = "and so on ".repeat(if next.history.len() == 6 { 8000 } else { 1 });
        let mut request = next.build_next_body(&format!("{} {padding}", Uuid::new_v4()));
        request["stream"] = stream.into();
        let accept = if stream { "text/event-stream" } else { "application/json" };
        let call =
            RequestBuilder::new(Method::POST, url).bearer_token("sk-load").header("accept", accept).json(&request);
        let mut open = call.try_open().ok()?;
        while open.read_frame() == Ok(true) {}
        let reply = open.response.assert_ok();
        let message = match stream {
            true => reply.text().contains("[DONE]").then(|| reply.events()[0]["choices"][0]["delta"].clone())?,
            false => serde_json::from_slice::<serde_json::Value>(&reply.body).ok()?["choices"][0]["message"].clone(),
        };
        let text = message["content"].as_str().unwrap().to_owned();
        next.history.push(json!({"role": "assistant", "content": text}));
        *agent = next;
        let message = reply.header("x-refrain-message").unwrap().into();
        received.send(CompleteResponse { session: get_session_id(&reply), message, text }).unwrap();
    }
}

#[test]
fn every_complete_response_survives_a_kill() {
    let kills = std::env::var("REFRAIN_TEST_KILLS").map_or(DEFAULT_KILL_COUNT, |kills| kills.parse().unwrap());
    let (mut random, mut agents) = (fastrand::Rng::with_seed(9), vec![ClockAgent::default(); 6]);
    let (mut launch, mut received) = (Proxy::launch(), Vec::new());
    let directory = launch.path("data");
    for _ in 0..kills {
        let upstream = MockUpstream::start();
        upstream.set_default_handler(build_response);
        launch = launch.env("REFRAIN_UPSTREAM", &upstream.url());
        let mut proxy = launch.clone().start();
        let (url, (sender, receiver)) = (format!("{}{CHAT_PATH}", proxy.url), channel());
        std::thread::scope(|scope| {
            for (index, agent) in agents.iter_mut().enumerate() {
                let (url, sender) = (&url, &sender);
                scope.spawn(move || run_until_killed(url, agent, index % 2 == 0, sender));
            }
            received.extend(receiver.recv_timeout(TEST_TIMEOUT));
            std::thread::sleep(Duration::from_micros(random.u64(..MAX_KILL_DELAY_MICROS)));
            proxy.kill();
        });
        received.extend(receiver.try_iter());
        assert!(!proxy.output().contains("WARN") && !proxy.output().contains("ERROR"), "{}", proxy.output());
    }

    let database = rusqlite::Connection::open(directory.join("refrain.db")).unwrap();
    assert_eq!(database.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(), "ok");
    let store = block_on(async move {
        Store::open_existing(&StoreSettings::with_location(StoreLocation::Directory(directory))).await
    })
    .unwrap();
    assert!(received.len() >= kills);
    println!("{} complete responses were received over {kills} kills", received.len());
    for CompleteResponse { session, message, text } in received {
        let (store, id) = (store.clone(), session.parse().unwrap());
        let session = block_on(async move { store.get_session(id).await })
            .unwrap()
            .expect("the session of a complete response is missing from the store");
        let reply = session
            .read(|transcript| transcript.find_reply_by_message(message.parse().unwrap()).cloned())
            .expect(&text);
        assert!(
            reply.finish_status == FinishStatus::Finished
                && reply.message.wire_message.to_json().to_source().contains(&text)
        );
    }
}
