//! Checks that the files in `deploy/` match the settings and endpoints of the binary.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::{MockUpstream, Proxy, refrain_command, run_command};

const DOCKERFILE: &str = "Dockerfile";
const COMPOSE: &str = "compose.yaml";
const SYSTEMD_UNIT: &str = "systemd/refrain.service";
const USER_UNIT: &str = "systemd/user/refrain.service";
const LAUNCHD_AGENT: &str = "launchd/refrain.plist";
const DEPLOYMENT: &str = "kubernetes/deployment.yaml";
/// The seconds that a grace period must allow for shutdown after the drain timeout.
const SHUTDOWN_MARGIN_SECONDS: u32 = 10;

pub fn get_deploy_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(name)
}

pub fn read_deploy_file(name: &str) -> String {
    std::fs::read_to_string(get_deploy_path(name)).unwrap()
}

/// Returns the first capture group of every match of `pattern` in the file `name`. Panics if there is no match.
#[track_caller]
fn find_captures(name: &str, pattern: &str) -> Vec<String> {
    let matches: Vec<_> = Regex::new(pattern)
        .unwrap()
        .captures_iter(&read_deploy_file(name))
        .map(|captures| captures[1].into())
        .collect();
    assert!(!matches.is_empty(), "no match for {pattern} in {name}");
    matches
}

#[test]
fn every_environment_variable_is_read_by_serve() {
    let help = run_command(refrain_command().args(["serve", "--help"])).assert_success();
    let known_variables: Vec<_> = help.split(|c: char| !c.is_ascii_uppercase() && c != '_').collect();
    for name in [DOCKERFILE, COMPOSE, SYSTEMD_UNIT, USER_UNIT, LAUNCHD_AGENT, DEPLOYMENT, "../docs/deployment.md"] {
        for variable in find_captures(name, r"(REFRAIN_\w+)") {
            assert!(
                known_variables.contains(&&*variable),
                "{name} sets {variable}, which `serve --help` does not list"
            );
        }
    }
}

#[test]
fn each_grace_period_exceeds_the_drain_timeout() {
    let read_seconds = |name, setting| find_captures(name, &format!(r"{setting}\D+(\d+)"))[0].parse::<u32>().unwrap();
    for (name, grace, pause) in [
        (COMPOSE, "stop_grace_period", 0),
        (SYSTEMD_UNIT, "TimeoutStopSec", 0),
        (USER_UNIT, "TimeoutStopSec", 0),
        (LAUNCHD_AGENT, "ExitTimeOut", 0),
        (DEPLOYMENT, "terminationGracePeriodSeconds", read_seconds(DEPLOYMENT, "sleep")),
    ] {
        assert!(
            read_seconds(name, grace) >= pause + read_seconds(name, "REFRAIN_DRAIN_TIMEOUT") + SHUTDOWN_MARGIN_SECONDS,
            "{name}"
        );
    }
}

#[test]
fn compose_publishes_only_on_loopback() {
    for port in find_captures(COMPOSE, r#""([\d.:]*\d:\d+)""#) {
        assert!(port.starts_with("127.0.0.1:"), "{port}");
    }
}

#[test]
fn proxy_starts_with_the_manifest_settings_and_probes_need_no_token() {
    let upstream = MockUpstream::start();
    let mut launch = Proxy::with_upstream(&upstream.url()).env("REFRAIN_ADMIN_TOKEN", "a-long-admin-token");
    for setting in find_captures(DEPLOYMENT, r"\{name: (REFRAIN_\w+, value: \w+)\}") {
        let (name, value) = setting.split_once(", value: ").unwrap();
        launch = launch.env(name, value);
    }
    let proxy = launch.start();
    for probe in find_captures(DEPLOYMENT, r"path: (/\w+)") {
        proxy.get_admin(&probe).send().assert_ok();
    }
    assert!(proxy.get_admin("/metrics").send().assert_ok().text().contains("\nrefrain_store_up 1\n"));
    assert_eq!(proxy.get_admin("/").send().status, 401);
}
