//! Pages that update while an agent runs.

use serde_json::json;

use super::start_proxy;
use crate::support::browser::Browser;
use crate::support::clock_agent::ClockAgent;
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, MockResponse, build_request, wait_until};

#[test]
fn empty_page_shows_the_base_url_then_refusals_then_the_first_session() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, mut proxy) = start_proxy();
    browser.open(&proxy.format_login_url("/"));
    browser.assert_contains(".base-urls", &format!("{}/v1", proxy.url));

    upstream.enqueue(MockResponse::error(401, "Incorrect API key."));
    assert_eq!(proxy.send_chat(&build_request("Hello?")).status, 401);
    browser.wait_for_text("#refusals", "the upstream responded with status 401");
    assert_eq!(proxy.send_chat("{").status, 400);
    browser.wait_for_text("#refusals", "refrain responded with status 400");
    browser.assert_contains("#refusals", "The latest 2 requests were refused");
    browser.save_screenshot("empty");

    let writer = upstream.enqueue_stall();
    let request = proxy.post(CHAT_PATH).bearer_token(API_KEY).json(&build_request("Is anyone there?"));
    let stalled_client = std::thread::spawn(move || request.try_send().is_ok());
    browser.wait_for_text("#in-flight", "Is anyone there?");
    proxy.send_chat(&build_request("Sort this list.")).assert_ok();
    browser.wait_for_text(".sessions a", "Sort this list.");
    assert_eq!(browser.get_texts("#refusals, .welcome"), [""; 0]);

    proxy.kill();
    browser.wait_for_text("#live", "Offline");
    assert!(!stalled_client.join().unwrap());
    drop(writer);
}

#[test]
fn timeline_follows_a_session_and_keeps_the_state_of_the_page() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, proxy) = start_proxy();
    let mut agent = ClockAgent::default();
    agent.send_question(&proxy, "Which buoy is next?");
    browser.open(&proxy.format_login_url("/sessions/last"));
    browser.click("#r1 summary");
    browser.click("input[name=q]");
    browser.send_keys("half typed");

    let writer = upstream.enqueue_stream();
    let mut body = agent.build_next_body("And after that?");
    body["stream"] = json!(true);
    writer.write_text_delta("Buoy");
    let stream = proxy.post(CHAT_PATH).bearer_token(API_KEY).json(&body).open();
    browser.wait_for_text("#r2 summary", "In flight");
    browser.assert_contains("#in-flight a", "Which buoy is next?");
    browser.save_screenshot("in-flight");

    writer.finish();
    stream.read_to_end().unwrap();
    wait_until("the request to end", || !browser.get_texts("main")[0].contains("In flight"));
    assert_eq!(
        browser.evaluate("[...document.querySelectorAll('.timeline > li')].map(it => it.id)"),
        json!(["r2", "r1"])
    );
    assert_eq!(browser.evaluate("document.querySelector('#r1 details').open"), true);
    assert_eq!(browser.evaluate("document.activeElement.value"), "half typed");

    browser.click("#live");
    browser.assert_contains("#live", "Paused");
    proxy.run(["sessions", "delete", "last"]).assert_success();
    browser.click("#live");
    browser.wait_for_text("h1", "Not Found");
}

#[test]
fn messages_open_on_the_newest_and_scroll_to_each_new_one() {
    let Some(browser) = Browser::start() else { return };
    let (_upstream, proxy) = start_proxy();
    let mut agent = ClockAgent::default();
    (0..30).for_each(|index| drop(agent.send_question(&proxy, &format!("Question {index}?"))));
    let is_last_message_visible = || {
        browser.evaluate("document.querySelector('#messages > :last-child').getBoundingClientRect().top < innerHeight")
            == true
    };
    browser.open(&proxy.format_login_url("/sessions/last/messages"));
    browser.assert_contains("#earlier", "10 earlier messages");
    wait_until("the scroll to the end", is_last_message_visible);

    (30..40).for_each(|index| drop(agent.send_question(&proxy, &format!("Question {index}?"))));
    browser.wait_for_text("#earlier", "30 earlier messages");
    assert_eq!(
        browser.get_texts(".user .said"),
        (15..40).map(|index| format!("Question {index}?")).collect::<Vec<_>>()
    );
    assert!(is_last_message_visible());
}
