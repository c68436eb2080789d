//! Tests of the attribution of losses, of advice, and of failed requests.

use serde_json::{Value, json};

use super::billing_provider::BillingProvider;
use super::{PRICES, assert_close, get_dollars, get_stats, list_causes, sum_samples};
use crate::support::clock_agent::ClockAgent;
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, MockResponse, MockUpstream, Proxy, refrain_command, run_command};

fn start_proxy(mode: &str) -> (BillingProvider, Proxy) {
    let provider = BillingProvider::start(0.0, 0.0);
    let proxy = Proxy::with_upstream(&provider.upstream.url()).config(PRICES).args(["--mode", mode]).start();
    (provider, proxy)
}

fn explain_last_session(proxy: &Proxy) -> Value {
    proxy.run(["sessions", "explain", "last", "--json"]).json()
}

fn build_body(model: &str, system: &str, history: &[Value]) -> Value {
    json!({"model": model, "messages": ([&[json!({"role": "system", "content": system})], history].concat())})
}

/// Sends one conversation that has each of `systems` in turn. `edit_history` is called before each request.
fn run_conversation(proxy: &Proxy, model: &str, systems: &[String], edit_history: impl Fn(&mut Vec<Value>)) {
    let mut history = Vec::new();
    for (step, system) in systems.iter().enumerate() {
        history.push(json!({"role": "user", "content": format!("What is the state of pier {step}?")}));
        edit_history(&mut history);
        let response = proxy.send_chat(&build_body(model, system, &history)).assert_ok();
        history.push(response.json()["choices"][0]["message"].clone());
    }
}

fn build_rules(count: usize) -> String {
    (0..count).map(|index| format!("Rule {index}: close lock {index} before the tide turns.\n")).collect()
}

#[test]
fn loss_is_attributed_to_the_clock_before_a_sliding_window() {
    let (_provider, proxy) = start_proxy("observe");
    let build_system = |step| format!("# Environment\nCurrent time: 2031-03-04T10:0{step}:00Z\n{}", build_rules(100));
    let systems: Vec<_> = (0..8).map(build_system).collect();
    run_conversation(&proxy, "small", &systems, |history| drop(history.drain(..history.len().saturating_sub(5))));

    let explained = explain_last_session(&proxy);
    assert_eq!(list_causes(&explained), ["clock", "window-slid"]);
    assert_eq!(explained["causes"][1]["tokens_lost"], 0);
    let advice = explained["causes"][0]["advice"].as_str().unwrap();
    for expected in
        ["“Current time: 2031-03-04T10:01:00Z” under “# Environment”", "`--mode faithful` would have saved $0."]
    {
        assert!(advice.contains(expected), "{advice}");
    }
    let stats = get_stats(&proxy, &[]);
    assert_eq!(list_causes(&stats), ["clock"]);
    assert_close(get_dollars(&stats["causes"][0]["lost"]), get_dollars(&explained["causes"][0]["lost"]), 1e-6);
}

#[test]
fn causes_are_ranked_by_money_and_not_by_tokens() {
    let (provider, proxy) = start_proxy("faithful");
    let systems = ["Be brief.", "Be thorough."].map(|rule| format!("{rule}\n{}", build_rules(50)));
    run_conversation(&proxy, "large", &systems, |_| ());
    provider.state.lock().miss_probability = 1.0;
    run_conversation(&proxy, "small", &[build_rules(300), build_rules(300)], |_| ());

    let stats = get_stats(&proxy, &[]);
    assert_eq!(list_causes(&stats)[..2], ["system-rewritten", "provider-miss"]);
    assert!(stats["causes"][0]["tokens_lost"].as_u64() < stats["causes"][1]["tokens_lost"].as_u64());
}

#[test]
fn explain_says_why_a_change_was_not_repaired() {
    let (_provider, proxy) = start_proxy("faithful");
    let rules = build_rules(100);
    let systems = [format!("{rules}Never open the sluice."), rules.clone(), format!("{rules}Log every vessel.")];
    run_conversation(&proxy, "small", &systems, |_| ());
    let requests = &explain_last_session(&proxy)["requests"];
    assert_eq!([1, 2].map(|index| &requests[index]["changes"][0]["obstacle"]), ["needs-economy", "unsupported"]);
    let text = proxy.run(["sessions", "explain", "last"]).assert_success();
    assert!(text.contains("not repaired, because only `--mode economy`"), "{text}");
}

#[test]
fn miss_between_conversations_is_a_cause_of_its_own() {
    let (_provider, proxy) = start_proxy("observe");
    for harbour in ["north", "south"] {
        run_conversation(&proxy, "small", &[format!("You run the {harbour} harbour.\n{}", build_rules(100))], |_| ());
    }
    let (stats, explained) = (get_stats(&proxy, &[]), explain_last_session(&proxy));
    assert_eq!([list_causes(&stats), list_causes(&explained)], [["between-conversations"]; 2]);
    assert!(explained["causes"][0]["section"].as_str().unwrap().contains("You run the south harbour."));
    assert!(get_dollars(&stats["causes"][0]["lost"]) > 0.0);
}

#[test]
fn only_the_write_that_no_request_continued_is_unread() {
    let (provider, proxy) = start_proxy("faithful");
    run_conversation(&proxy, "large", &[build_rules(200)], |_| ());
    // A fifth of the write price of 1.25 is the premium.
    let premium = provider.state.lock().input_dollars / 5.0;
    run_conversation(&proxy, "large", &vec!["Keep the ferry on its timetable.\n".repeat(300); 3], |_| ());

    let (stats, explained) = (get_stats(&proxy, &[]), explain_last_session(&proxy));
    assert_eq!((list_causes(&stats), &stats["causes"][0]["requests"]), (vec!["unread-write"], &json!(2)));
    assert_eq!(explained["causes"][0]["requests"], json!([3]));
    let expected = premium + get_dollars(&explained["causes"][0]["lost"]);
    assert_close(get_dollars(&stats["causes"][0]["lost"]), expected, 1e-6);
    assert_close(sum_samples(&proxy, "estimated_unread_write_cost_dollars", ""), expected, 1e-6);
}

#[test]
fn failed_request_has_a_status_and_a_message_but_no_cost() {
    let (provider, mut proxy) = start_proxy("faithful");
    let mut agent = ClockAgent { model: "small", ..ClockAgent::default() };
    agent.send_question(&proxy, "How is the first buoy?");
    let message = format!("Too <b>many</b> requests for {API_KEY} with tok_9f8e7d6c5b4a39281706f5e4");
    provider.upstream.enqueue(MockResponse::error(429, &message));
    proxy.send_chat(&agent.build_next_body("And the second?")).assert_error(429, "requests for");
    proxy.restart();

    let failed = &explain_last_session(&proxy)["requests"][1];
    let expected = "Too <b>many</b> requests for [redacted] with [redacted]";
    assert_eq!(failed["failure"], json!({"status": 429, "message": expected}));
    assert_eq!([get_dollars(&failed["cost"]), get_dollars(&failed["direct_cost"])], [0.0; 2]);
    let text = proxy.run(["sessions", "explain", "last"]).assert_success();
    assert!(text.contains(&format!("status 429: {expected}")) && text.contains("Input cost  about $"), "{text}");
    let page = proxy.get_admin("/sessions/last").send().assert_ok().text();
    assert!(page.contains("Status 429") && page.contains("id=\"spending\">$") && !page.contains("<b>many"), "{page}");
}

#[test]
fn harmless_respelling_is_not_a_repair() {
    let (_provider, proxy) = start_proxy("faithful");
    run_conversation(&proxy, "small", &vec![build_rules(100); 3], |history| {
        if history.len() > 1 {
            history[0]["content"] = json!([{"type": "text", "text": "What is the state of pier 0?"}]);
        }
    });
    let respelled = &explain_last_session(&proxy)["requests"][1];
    assert_eq!((&respelled["changes"][0]["effect"], &respelled["repairs"]), (&json!("harmless"), &json!([])));
    assert_eq!(sum_samples(&proxy, "repairs_total", ""), 0.0);
}

#[test]
fn explain_includes_the_output_of_a_summary() {
    let (provider, proxy) = start_proxy("faithful");
    let mut agent = ClockAgent { model: "large", ..ClockAgent::default() };
    let question = "How is the next buoy? ".repeat(100);
    (0..6).for_each(|step| drop(agent.send_question(&proxy, &format!("{step}: {question}"))));
    proxy.run(["sessions", "compact", "last", "--keep-recent", "2"]).assert_success();
    agent.send_question(&proxy, "And the last?");

    let explained = explain_last_session(&proxy);
    assert_eq!(explained["requests"][6]["relation"], "summary");
    let bill = provider.state.lock();
    let summary_output_dollars = bill.output_dollars / 8.0;
    assert_close(get_dollars(&explained["totals"]["cost"]), bill.input_dollars + summary_output_dollars, 1e-6);
}

#[test]
fn min_reuse_fails_if_refrain_would_refuse_a_request() {
    let mut body = build_body("m", &build_rules(100), &[json!({"role": "user", "content": "Hello."})]);
    body["n"] = 2.into();
    let trace = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&trace, format!("{body}\n")).unwrap();
    run_command(refrain_command().args(["replay", "--profile", "anthropic", "--min-reuse", "0"]).arg(trace.path()))
        .assert_failure("refrain would refuse 1 request");
}

#[test]
fn failure_keeps_the_model_name_and_the_message_of_an_error_event() {
    const MODEL: &str = "claude-sonnet-4-5-20250929";
    const SHORT_KEY: &str = "sk-short-key";
    let upstream = MockUpstream::start();
    let mut proxy = Proxy::with_upstream(&upstream.url()).start();
    upstream.enqueue(MockResponse::events([json!({"error": {"message": format!("Overloaded for {SHORT_KEY}")}})]));
    upstream.enqueue(MockResponse::error(429, &format!("No quota for {MODEL}")));
    for question in ["How deep is the harbour?", "Is the lock open?"] {
        let body = json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": question}]});
        proxy.post(CHAT_PATH).bearer_token(SHORT_KEY).json(&body).send();
    }
    proxy.wait_for_output("; the response had no content");
    proxy.restart();

    let sessions = proxy.run(["sessions", "list", "--json"]).json();
    let get_failure_message = |session: &Value| {
        let explained = proxy.run(["sessions", "explain", session["id"].as_str().unwrap(), "--json"]).json();
        explained["requests"][0]["failure"]["message"].as_str().unwrap().to_owned()
    };
    let messages: Vec<_> = sessions.as_array().unwrap().iter().map(get_failure_message).collect();
    assert_eq!(messages, [&format!("No quota for {MODEL}"), "the response had no content: Overloaded for [redacted]"]);
}

#[test]
fn output_has_its_price_if_input_is_free() {
    let upstream = MockUpstream::start();
    let prices = "[[price]]\nmodel = 'm'\ninput = 0.0\noutput = 2000.0\n";
    let proxy = Proxy::with_upstream(&upstream.url()).config(prices).start();
    let choice = json!({"message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"});
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 500});
    upstream.enqueue(MockResponse::json(200, &json!({"choices": [choice], "usage": usage})));
    run_conversation(&proxy, "m", &["Be brief.".into()], |_| ());
    assert_close(get_dollars(&get_stats(&proxy, &[])["total"]["cost"]), 1.0, 1e-9);
}
