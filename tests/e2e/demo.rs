//! Tests of `refrain demo`.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{MockUpstream, refrain_command, run_command};

#[test]
fn demo_reports_savings_only_in_scenarios_with_repairs() {
    let report = run_command(refrain_command().args(["demo", "--json"])).json();
    assert_eq!(report["provider"], "simulated");
    let scenarios = report["scenarios"].as_array().unwrap();
    let find_scenario =
        |name: &str| -> &Value { scenarios.iter().find(|scenario| scenario["scenario"] == name).unwrap() };
    for scenario in scenarios {
        assert_eq!(scenario["refrain"]["failed"], 0, "{scenario}");
        assert_eq!(scenario["refrain"]["requests"], scenario["direct"]["requests"], "{scenario}");
    }
    for (name, repair, max_cost) in [
        ("clock", "clock", 0.35),
        ("many-users", "relocation", 0.6),
        ("shuffled-tools", "tool-order", 0.35),
        ("respelled-history", "spelling", 0.9),
    ] {
        assert_eq!(find_scenario(name)["repairs"], json!([repair]));
        assert!(find_scenario(name)["relative_cost"].as_f64().unwrap() < max_cost, "{}", find_scenario(name));
    }
    assert!(report["keep_warm"]["pings"].as_u64().unwrap() >= 3, "{report}");
    assert!(report["keep_warm"]["relative_cost"].as_f64().unwrap() < 0.8, "{report}");
    assert_eq!(find_scenario("dropped-reasoning")["direct"]["failed"], 11);
    assert_eq!(find_scenario("dropped-reasoning")["relative_cost"], Value::Null);
    assert_eq!(find_scenario("withdrawn-rule")["breaks"], json!(["system-line-withdrawn"]));
    for name in ["withdrawn-rule", "well-behaved"] {
        assert_eq!(find_scenario(name)["repairs"], json!([]));
        assert_eq!(find_scenario(name)["refrain"], find_scenario(name)["direct"]);
    }
}

#[test]
fn demo_ignores_settings_and_writes_no_files() {
    let (home, unused_upstream) = (TempDir::new().unwrap(), MockUpstream::start());
    let mut command = refrain_command();
    command.arg("demo").current_dir(&home);
    command.envs(["HOME", "XDG_DATA_HOME", "TMPDIR", "REFRAIN_DATA_DIR"].map(|name| (name, home.path())));
    command
        .envs(["HTTP_PROXY", "http_proxy", "ALL_PROXY", "REFRAIN_UPSTREAM"].map(|name| (name, unused_upstream.url())));
    command.envs([("REFRAIN_CONFIG", "missing.toml"), ("REFRAIN_MODE", "observe"), ("REFRAIN_LISTEN", "nonsense")]);

    let result = run_command(&mut command);
    assert_eq!(result.stderr, "");
    let output = result.assert_success();
    for expected in ["The provider is simulated", "11 -> 0", "<system-update>\n    Current time: "] {
        assert!(output.contains(expected), "expected {expected:?} in:\n{output}");
    }
    assert!(output.ends_with("refrain serve\n"), "{output}");
    assert!(unused_upstream.requests().is_empty());
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}
