//! Compares refrain's figures with a provider's own bill, and its claimed saving with a real direct run.

use std::time::Duration;

use http::Method;
use serde_json::json;

use super::billing_provider::BillingProvider;
use super::{PRICES, assert_close, get_dollars, get_stats, list_causes, sum_samples};
use crate::support::clock_agent::ClockAgent;
use crate::support::proxy::API_KEY;
use crate::support::{Proxy, RequestBuilder};

const STEP_COUNT: usize = 16;
const EXPIRY_STEP: usize = 9;
const CACHE_LIFETIME: Duration = Duration::from_secs(2);

/// Runs four conversations against `base_url`. `on_expiry` is called when all of the provider's entries expire.
fn run_workload(base_url: &str, provider: &BillingProvider, on_expiry: impl Fn()) {
    let mut agents = [("large", 200, true), ("small", 150, true), ("large", 100, false), ("local", 50, true)]
        .map(|(model, rule_count, has_clock)| (ClockAgent { model, rule_count, history: Vec::new() }, has_clock));
    for step in 0..STEP_COUNT {
        if step == EXPIRY_STEP {
            provider.state.lock().block_hashes.clear();
            on_expiry();
        }
        for (index, (agent, has_clock)) in agents.iter_mut().enumerate() {
            if !*has_clock && step % 5 == 4 {
                agent.history[2]["content"] = json!(format!("Disregard this question as of step {step}."));
            }
            let mut body = agent.build_next_body(&format!("Crew {index}, report {step}. {}", "Be exact. ".repeat(60)));
            if !*has_clock {
                body["messages"][0]["content"] = json!("Answer as the harbour master would.\n".repeat(150));
            }
            let url = format!("{base_url}/chat/completions");
            let send_request = || RequestBuilder::new(Method::POST, &url).bearer_token(API_KEY).json(&body).send();
            let response = std::iter::repeat_with(send_request).find(|response| response.status != 529).unwrap();
            agent.history.push(response.assert_ok().json()["choices"][0]["message"].clone());
        }
    }
}

/// Parses the number that follows `prefix` in `page`.
fn parse_number_after(page: &str, prefix: &str) -> f64 {
    let (_, rest) = page.split_once(prefix).unwrap_or_else(|| panic!("no {prefix:?} in {page}"));
    rest.split(['<', '%']).next().unwrap().parse().unwrap()
}

#[test]
fn figures_match_the_bill_and_the_saving_matches_a_direct_run() {
    let [direct_provider, provider] = [(); 2].map(|()| BillingProvider::start(0.2, 0.1));
    run_workload(&direct_provider.upstream.url(), &direct_provider, || ());
    let launch = Proxy::with_upstream(&provider.upstream.url()).config(PRICES);
    let launch = launch.file("brief.toml", &format!("[cache]\nlifetime = {}\n", CACHE_LIFETIME.as_secs()));
    let profile_path = launch.path("brief.toml");
    let mut proxy = launch.args(["--profile", profile_path.to_str().unwrap(), "--log-format", "json"]).start();
    run_workload(&format!("{}/v1", proxy.url), &provider, || std::thread::sleep(CACHE_LIFETIME));

    let bill = std::mem::take(&mut *provider.state.lock());
    let billed_dollars = bill.input_dollars + bill.output_dollars;
    let real_saving = 1.0 - bill.input_dollars / direct_provider.state.lock().input_dollars;
    assert!(bill.failure_count > 2 && real_saving > 0.2, "{} failures, saving {real_saving}", bill.failure_count);

    let stats = get_stats(&proxy, &[]);
    let page = proxy.get_admin("/").send().assert_ok().text();
    let [input, output, direct] = ["estimated_cost_dollars", "output_cost_dollars", "estimated_direct_cost_dollars"]
        .map(|name| sum_samples(&proxy, name, ""));
    for (dollars, saving) in [
        (get_dollars(&stats["total"]["cost"]), stats["total"]["saving_fraction"].as_f64().unwrap()),
        (input + output, 1.0 - input / direct),
        (parse_number_after(&page, "id=\"spending\">$"), parse_number_after(&page, "input cost ") / 100.0),
    ] {
        println!("reported ${dollars} and {saving}; billed ${billed_dollars} and {real_saving}");
        assert_close(dollars, billed_dollars, 0.02);
        assert!((saving - real_saving).abs() < 0.05, "claimed {saving}, and the real saving is {real_saving}");
    }
    assert_eq!(stats["total"]["unpriced_requests"], STEP_COUNT);
    assert_eq!(stats["total"]["failed_requests"], bill.failure_count);

    let causes = list_causes(&stats);
    for cause in ["provider-miss", "expired", "message-edited"] {
        let index = causes.iter().position(|name| *name == cause).unwrap_or_else(|| panic!("{cause}: {causes:?}"));
        let lost_dollars = get_dollars(&stats["causes"][index]["lost"]);
        assert_close(sum_samples(&proxy, "estimated_miss_cost_dollars", cause), lost_dollars, 1e-6);
    }

    let sessions = proxy.run(["sessions", "list", "--json"]).json();
    let explained_dollars = sessions.as_array().unwrap().iter().map(|session| {
        let totals = &proxy.run(["sessions", "explain", session["id"].as_str().unwrap(), "--json"]).json()["totals"];
        get_dollars(&totals["cost"]) + get_dollars(&totals["output_cost"])
    });
    assert_close(explained_dollars.sum(), billed_dollars, 1e-6);

    proxy.stop();
    let log = proxy.output();
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert_close(lines.filter_map(|line| line["cost_dollars"].as_f64()).sum(), billed_dollars, 1e-6);
}

#[test]
fn provider_that_never_hits_gives_no_saving_and_a_cause() {
    let provider = BillingProvider::start(1.0, 0.0);
    let proxy = Proxy::with_upstream(&provider.upstream.url()).config(PRICES).start();
    let mut agent = ClockAgent { model: "small", ..ClockAgent::default() };
    (0..8).for_each(|step| drop(agent.send_question(&proxy, &format!("How is buoy {step}?"))));

    let stats = get_stats(&proxy, &[]);
    let saving = stats["total"]["saving_fraction"].as_f64().unwrap();
    assert!((-0.05..=0.0).contains(&saving), "{stats}");
    assert_eq!((list_causes(&stats), &stats["causes"][0]["requests"]), (vec!["provider-miss"], &json!(7)));
    let page = proxy.get_admin("/").send().assert_ok().text();
    assert!(page.contains("The provider missed") && !page.contains("less than going direct"), "{page}");
}
