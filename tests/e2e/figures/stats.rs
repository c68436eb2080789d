//! Tests of `refrain stats`, and of the names of users in the log and on the pages.

use serde_json::{Value, json};

use super::billing_provider::BillingProvider;
use super::{PRICES, assert_close, get_dollars, get_stats};
use crate::support::clock_agent::ClockAgent;
use crate::support::{Proxy, refrain_command, run_command};

const USERS: &str = "
[[user]]
name = 'build-bot'
token_env = 'BUILD_TOKEN'

[[user]]
name = 'review-bot'
token_env = 'REVIEW_TOKEN'
";
const BUILD_TOKEN: &str = "token-of-the-build-bot";
const REVIEW_TOKEN: &str = "token-of-the-review-bot";

fn list_groups(stats: &Value) -> Value {
    stats["groups"].as_array().unwrap().iter().map(|group| json!([group["name"], group["requests"]])).collect()
}

#[test]
fn spending_is_grouped_and_outlives_its_sessions() {
    let provider = BillingProvider::start(0.0, 0.0);
    let launch = Proxy::with_upstream(&provider.upstream.url()).config(&format!("{PRICES}{USERS}"));
    let proxy = launch.env("BUILD_TOKEN", BUILD_TOKEN).env("REVIEW_TOKEN", REVIEW_TOKEN).start();
    // The first conversation changes its model, so that one session counts toward two.
    for (token, models) in [(BUILD_TOKEN, &["small", "small", "local"][..]), (REVIEW_TOKEN, &["large"])] {
        let mut agent = ClockAgent::default();
        for model in models {
            agent.model = model;
            agent.send_question_with_key(token, &proxy, "How is the next buoy?");
        }
    }
    proxy.wait_for_output(" large for review-bot: ");
    for path in ["/", "/sessions", "/sessions/last"] {
        assert!(proxy.get_admin(path).send().assert_ok().text().contains("<bdi>review-bot</bdi>"), "{path}");
    }
    proxy.run(["sessions", "delete", "last"]).assert_success();

    let by_user = get_stats(&proxy, &["--by", "user"]);
    assert_eq!(list_groups(&by_user), json!([["review-bot", 1], ["build-bot", 3]]));
    let group_dollars = by_user["groups"].as_array().unwrap().iter().map(|group| get_dollars(&group["cost"]));
    let bill = provider.state.lock();
    assert_close(group_dollars.sum(), bill.input_dollars + bill.output_dollars, 1e-6);
    assert_eq!(list_groups(&get_stats(&proxy, &["--by", "model"])), json!([["large", 1], ["small", 2], ["local", 1]]));
    assert_eq!(get_stats(&proxy, &["--by", "route", "--since", "2h"])["groups"][0]["requests"], 4);
    assert_eq!(get_stats(&proxy, &["--by", "day", "--since", "2999-01-01"])["groups"], json!([]));

    let text = proxy.run(["stats", "--by", "user"]).assert_success();
    println!("{text}");
    assert!(text.contains("review-bot") && text.contains("omit 1 request without a price"), "{text}");
    proxy.run(["stats", "--since", "soon"]).assert_failure("neither a span");
}

#[test]
fn sessions_of_format_1_are_counted() {
    let directory = tempfile::tempdir().unwrap();
    let run_in_directory = |args: &[&str]| {
        run_command(refrain_command().args(args).arg("--json").arg("--data-dir").arg(directory.path())).json()
    };
    assert_eq!(run_in_directory(&["stats"])["total"]["requests"], 0);

    let database = zstd::decode_all(&include_bytes!("../../store/format-1.db.zst")[..]).unwrap();
    std::fs::write(directory.path().join("refrain.db"), database).unwrap();
    let stats = run_in_directory(&["stats", "--by", "model"]);
    let session = &run_in_directory(&["sessions", "list"])[0];
    let request_count = &session["tally"]["requests"];
    assert!(request_count.as_u64() > Some(0));
    assert_eq!(&stats["total"]["requests"], request_count);
    assert_eq!(list_groups(&stats), json!([[session["model"], request_count]]));
    assert_eq!(&run_in_directory(&["stats", "--by", "day"])["groups"][0]["requests"], request_count);
}
