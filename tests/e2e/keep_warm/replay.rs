//! Tests of lifetimes and of the keep-warm policy at real time scales, through `refrain replay`.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{refrain_command, run_command};

const SECONDS_PER_DAY: u64 = 86_400;

/// Builds one conversation for each element of `conversations`, a day apart. An element lists the seconds before each
/// request. `edit_body` gets each body and its time in seconds.
fn build_trace(conversations: &[&[u64]], edit_body: impl Fn(&mut Value, u64)) -> String {
    let mut lines = Vec::new();
    for (day, pauses) in (0..).zip(conversations) {
        let (mut messages, mut seconds) = (Vec::new(), day * SECONDS_PER_DAY);
        for (index, pause_seconds) in pauses.iter().enumerate() {
            seconds += pause_seconds;
            messages.push(json!({"role": "user", "content": format!("Where is buoy {index} of chart {day}?")}));
            let system = "Keep the harbour chart up to date.\n".repeat(600);
            let mut body =
                json!({"model": "claude-sonnet-4-6", "max_tokens": 99, "system": system, "messages": messages});
            edit_body(&mut body, seconds);
            let path = if body.get("system").is_some() { "/v1/messages" } else { "/v1/chat/completions" };
            lines.push(json!({"t_ms": seconds * 1000, "path": path, "body": body}).to_string());
            let reply = format!("On chart {day}, buoy {index} lies seven cables north of the old harbour light.");
            messages.push(json!({"role": "assistant", "content": reply}));
        }
    }
    lines.join("\n")
}

fn add_breakpoint(body: &mut Value, _: u64) {
    body["cache_control"] = json!({"type": "ephemeral"});
}

fn convert_to_chat(body: &mut Value, model: &str) {
    let system = body.as_object_mut().unwrap().shift_remove("system");
    body["messages"].as_array_mut().unwrap().insert(0, json!({"role": "system", "content": system}));
    body["model"] = json!(model);
}

fn replay(trace: &str, profile: &str, flags: &[&str]) -> Value {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, trace).unwrap();
    let arguments = ["replay", "--json", "--mode", "faithful", "--profile", profile];
    run_command(refrain_command().args(arguments).args(flags).arg(file.path())).json()
}

fn get_tokens(cost: &Value) -> f64 {
    cost["tokens"].as_f64().unwrap()
}

fn get_relative_cost(report: &Value) -> f64 {
    get_tokens(&report["faithful"]["cost"]) / get_tokens(&report["direct"]["cost"])
}

fn list_ping_counts(report: &Value) -> Vec<usize> {
    let requests = report["explanation"]["requests"].as_array().unwrap();
    requests.iter().map(|request| request["pings"].as_array().map_or(0, Vec::len)).collect()
}

/// Returns the cost of request `index` per prompt token.
fn get_unit_cost(report: &Value, index: usize) -> f64 {
    let request = &report["explanation"]["requests"][index];
    get_tokens(&request["cost"]) / get_tokens(&request["expected"])
}

#[test]
fn one_hour_breakpoint_keeps_a_repair_alive_past_five_minutes_and_costs_double() {
    for (marker, write_price, is_repaired) in
        [(json!({"type": "ephemeral", "ttl": "1h"}), 2.0, true), (json!({"type": "ephemeral"}), 1.25, false)]
    {
        let trace = build_trace(&[&[0, 310, 3000]], |body, seconds| {
            let clock = format!("Current time: 2026-03-01 10:{:02}:{:02} UTC\n", seconds / 60, seconds % 60);
            body["system"] = json!(clock + body["system"].as_str().unwrap());
            let last_message = body["messages"].as_array_mut().unwrap().last_mut().unwrap();
            last_message["content"] =
                json!([{"type": "text", "text": last_message["content"], "cache_control": marker}]);
        });
        let report = replay(&trace, "anthropic", &[]);
        assert_eq!(get_unit_cost(&report, 0), write_price);
        for index in [1, 2] {
            let repairs = report["explanation"]["requests"][index]["repairs"].as_array().unwrap();
            assert_eq!(repairs.contains(&json!("clock")), is_repaired, "{marker}");
            assert_eq!(get_unit_cost(&report, index) < 0.2, is_repaired, "{marker}");
        }
    }
}

#[test]
fn one_hour_system_prompt_outlives_a_five_minute_history() {
    let trace = build_trace(&[&[0, 600]], |body, seconds| {
        let marker = json!({"type": "ephemeral", "ttl": "1h"});
        body["system"] = json!([{"type": "text", "text": body["system"], "cache_control": marker}]);
        body["messages"][0]["content"] = json!("Read the log of the harbour office.\n".repeat(600));
        add_breakpoint(body, seconds);
    });
    let report = replay(&trace, "anthropic", &[]);
    for (index, expected_cost) in [(0, (2.0 + 1.25) / 2.0), (1, (0.1 + 1.25) / 2.0)] {
        assert!((get_unit_cost(&report, index) - expected_cost).abs() < 0.02, "{}", get_unit_cost(&report, index));
    }
}

#[test]
fn request_parameters_select_the_lifetime_and_its_price() {
    for (profile, model, ttl, pause_seconds, write_price) in
        [("kimi", "kimi-k3", "1h", 1800, 2.0), ("openai", "gpt-5.6", "12h", 7200, 2.5)]
    {
        for has_option in [true, false] {
            let trace = build_trace(&[&[0, pause_seconds]], |body, _| {
                convert_to_chat(body, model);
                if has_option {
                    body["prompt_cache_options"] = json!({"mode": "implicit", "ttl": ttl});
                }
            });
            let report = replay(&trace, profile, &[]);
            assert_eq!((get_unit_cost(&report, 0) - write_price).abs() < 0.01, has_option, "{profile}");
            assert_eq!(get_unit_cost(&report, 1) < 0.3, has_option, "{profile}");
        }
    }
}

#[test]
fn own_breakpoints_get_the_cheapest_lifetime_or_are_omitted() {
    let replay_with_period = |seconds| replay(&build_trace(&[&[seconds; 24]], |_, _| {}), "anthropic", &[]);
    assert!(get_relative_cost(&replay_with_period(20)) < 0.17);
    assert!(get_relative_cost(&replay_with_period(420)) < 0.3);
    assert_eq!(get_unit_cost(&replay_with_period(7200), 23), 1.0);

    let mut pauses = vec![7200; 16];
    pauses.extend([20; 3]);
    let report = replay(&build_trace(&[&pauses], |_, _| {}), "anthropic", &[]);
    assert!(get_unit_cost(&report, 18) < 0.2);
}

#[test]
fn shared_prefix_of_single_requests_gets_the_long_lifetime() {
    let lines = (0..24).map(|index| {
        let system = "Keep the harbour chart up to date.\n".repeat(600);
        let messages = json!([{"role": "user", "content": format!("Where is buoy {index}?")}]);
        let body = json!({"model": "claude-sonnet-4-6", "max_tokens": 99, "system": system, "messages": messages});
        json!({"t_ms": index * 420_000, "path": "/v1/messages", "body": body}).to_string()
    });
    let report = replay(&lines.collect::<Vec<_>>().join("\n"), "anthropic", &[]);
    assert!(get_relative_cost(&report) < 0.4, "{}", get_relative_cost(&report));
}

#[test]
fn ping_limit_grows_to_cover_the_tenants_pauses() {
    let trace = build_trace(&[&[0, 10, 1500, 1500, 1500, 1500, 1500, 1500]], add_breakpoint);
    let report = replay(&trace, "anthropic", &["--keep-warm"]);
    let ping_counts = list_ping_counts(&report);
    assert!(ping_counts[1] < 5 && ping_counts[6] == 5, "{ping_counts:?}");
    assert!(get_unit_cost(&report, 7) < 0.2);
}

#[test]
fn ping_limit_falls_to_zero_where_pings_do_not_pay() {
    let report = replay(&build_trace(&[&[0, 10][..]; 16], add_breakpoint), "anthropic", &["--keep-warm"]);
    let ping_counts = list_ping_counts(&report);
    assert!(ping_counts[1] > 0 && ping_counts[24..].iter().all(|&count| count == 0), "{ping_counts:?}");
}

#[test]
fn budget_applies_to_each_day() {
    // One ping costs about $0.0016.
    let trace = build_trace(&[&[0, 400, 400, 400][..]; 2], add_breakpoint);
    let report = replay(&trace, "anthropic", &["--keep-warm", "--keep-warm-budget", "0.004"]);
    assert_eq!(list_ping_counts(&report), [1, 1, 0, 0, 1, 1, 0, 0]);
}

#[test]
fn own_breakpoints_get_the_long_lifetime_once_the_budget_is_spent() {
    let trace = build_trace(&[&[420; 8]], |_, _| {});
    for budget in ["0", "0.002"] {
        let report = replay(&trace, "anthropic", &["--keep-warm", "--keep-warm-budget", budget]);
        assert!((4..8).all(|index| get_unit_cost(&report, index) < 0.2), "{budget}: {}", get_relative_cost(&report));
    }
}

#[test]
fn translated_request_with_a_thinking_budget_relies_on_no_ping() {
    let trace = build_trace(&[&[420; 5]], |body, _| {
        convert_to_chat(body, "claude-sonnet-4-5");
        body["max_tokens"] = json!(8000);
        body["reasoning_effort"] = json!("low");
    });
    let (off, on) = (replay(&trace, "anthropic", &[]), replay(&trace, "anthropic", &["--keep-warm"]));
    assert_eq!(on["faithful"]["cost"], off["faithful"]["cost"]);
    assert_eq!(get_tokens(&off["explanation"]["totals"]["potential_keep_warm_saving"]), 0.0);
}

#[test]
fn estimate_without_the_flag_matches_the_saving_with_it() {
    let trace = build_trace(&[&[0, 10, 400, 30, 500, 5000, 20, 400][..]; 4], add_breakpoint);
    let (off, on) = (replay(&trace, "anthropic", &[]), replay(&trace, "anthropic", &["--keep-warm"]));
    assert_eq!(get_relative_cost(&off), 1.0);
    assert_eq!(off["direct"], on["direct"]);
    let saving = get_tokens(&on["direct"]["cost"]) - get_tokens(&on["faithful"]["cost"]);
    let estimate = get_tokens(&off["explanation"]["totals"]["potential_keep_warm_saving"]);
    assert!(saving > 0.0 && (estimate / saving - 1.0).abs() < 0.05, "estimated {estimate}, saved {saving}");
    assert_eq!(get_tokens(&on["explanation"]["totals"]["potential_keep_warm_saving"]), 0.0);
}
