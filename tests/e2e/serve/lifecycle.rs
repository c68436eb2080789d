//! Tests of startup, reload, shutdown and terminal output.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use refrain::cli::serve;
use refrain::config::{ServeArgs, ServeOptions, ServerSettings, StoreArgs};

use super::build_streaming_request;
use crate::support::{
    CHAT_PATH, MockUpstream, Proxy, RequestBuilder, ResponseStream, StreamWriter, block_on, build_request,
    refrain_command, run_command, wait_until,
};

fn open_stream(proxy: &Proxy, upstream: &MockUpstream) -> (StreamWriter, ResponseStream) {
    let writer = upstream.enqueue_stream();
    writer.write_text_delta("begun");
    let mut stream = proxy.post(CHAT_PATH).json(&build_streaming_request("A long one?")).open();
    stream.read_until("begun");
    (writer, stream)
}

#[test]
fn banner_shows_the_urls_and_the_storage_settings() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    let banner = proxy.output();
    let stored = format!("Whole conversations are stored in {}, for 14 days, up to 5 GB.", proxy.data_dir().display());
    for expected in [&format!("{}/v1", proxy.url), &upstream.url(), &stored, &proxy.admin_url] {
        assert!(banner.contains(expected), "{expected} in {banner}");
    }
    assert!(!banner.contains('\u{1b}'));
}

#[test]
fn flag_overrides_environment_which_overrides_config_file() {
    let upstream = MockUpstream::start();
    let file = Proxy::with_upstream(&upstream.url()).config("retention_days = 3\nmode = 'economy'");
    let variable = file.clone().env("REFRAIN_RETENTION_DAYS", "5").env("REFRAIN_MODE", "");
    let flag = variable.clone().args(["--retention-days", "7"]);
    for (launch, days) in [(file, "for 3 days"), (variable, "for 5 days"), (flag, "for 7 days")] {
        let banner = launch.start().output();
        assert!(banner.contains(days) && banner.contains("economy"), "{banner}");
    }

    let in_memory = Proxy::with_upstream(&upstream.url()).env("REFRAIN_STORE", "memory");
    let proxy = in_memory.clone().start();
    assert!(proxy.output().contains("in memory only") && !proxy.data_dir().join("refrain.db").exists());
    assert!(in_memory.args(["--data-dir", "chosen"]).start().output().contains("chosen, for"));
}

#[test]
fn port_in_use_or_invalid_config_fails_startup_with_the_cause() {
    let upstream = MockUpstream::start();
    let launch = Proxy::with_upstream(&upstream.url());
    launch.clone().args(["--admin-listen", &upstream.address.to_string()]).assert_startup_failure("--admin-listen");
    launch.clone().args(["--config", "missing.toml"]).assert_startup_failure("can't read missing.toml");
    launch.config("\nretention_dayz = 1").assert_startup_failure("refrain.toml:2:1");
}

#[test]
fn sighup_reloads_settings_and_profiles_without_dropping_streams() {
    let (old, new) = (MockUpstream::start(), MockUpstream::start());
    let config = |upstream: &MockUpstream| format!("upstream = '{}'\nprofile = 'mine.toml'", upstream.url());
    let launch = Proxy::launch().file("etc/refrain.toml", &config(&old)).file("etc/mine.toml", "extends = 'generic'");
    let proxy = launch.args(["--config", "etc/refrain.toml"]).start();
    let (writer, stream) = open_stream(&proxy, &old);

    proxy.launch.write_file("etc/refrain.toml", &config(&new));
    proxy.launch.write_file("etc/mine.toml", "key_hedaer = 'x-key'");
    proxy.reload();
    proxy.wait_for_output("did you mean `key_header`?");
    proxy.send_chat(&build_request("Still the old one?")).assert_ok();
    assert_eq!((old.requests().len(), new.requests().len()), (2, 0));

    proxy.launch.write_file("etc/mine.toml", "key_header = 'x-key'");
    proxy.reload();
    proxy.post(CHAT_PATH).bearer_token("sk-1").json(&build_request("The new one?")).send().assert_ok();
    assert_eq!(new.last_request().header("x-key"), Some("sk-1"));
    writer.finish();
    assert!(stream.read_to_end().unwrap().text().ends_with("data: [DONE]\n\n"));
}

#[test]
fn a_stop_signal_lets_open_requests_finish() {
    let upstream = MockUpstream::start();
    for signal in ["TERM", "INT"] {
        let mut proxy = Proxy::with_upstream(&upstream.url()).start();
        let _idle = proxy.connect();
        let (writer, stream) = open_stream(&proxy, &upstream);
        proxy.send_signal(signal);
        wait_until("readiness to fail", || proxy.get_admin("/readyz").send().status == 503);
        proxy.get_admin("/healthz").send().assert_ok();
        writer.finish();
        assert!(stream.read_to_end().unwrap().text().ends_with("data: [DONE]\n\n"));
        assert!(proxy.wait().success());
    }
}

#[test]
fn the_drain_ends_at_its_timeout_or_a_second_signal() {
    let upstream = MockUpstream::start();
    for (timeout, second_signal) in [("100ms", false), ("1h", true)] {
        let mut proxy = Proxy::with_upstream(&upstream.url()).args(["--drain-timeout", timeout]).start();
        let (_feed, stream) = open_stream(&proxy, &upstream);
        proxy.send_signal("TERM");
        proxy.wait_for_output("finishing the open requests");
        if second_signal {
            proxy.send_signal("INT");
        }
        assert!(proxy.wait().success() && stream.read_to_end().is_err());
        assert!(proxy.output().contains("--drain-timeout"));
    }
}

#[test]
fn json_log_has_one_object_per_line_and_quiet_keeps_only_warnings() {
    let upstream = MockUpstream::start();
    let mut proxy = Proxy::with_upstream(&upstream.url()).args(["--log-format", "JSON", "--quiet"]).start();
    proxy.send_chat(&build_request("Fine?")).assert_ok();
    proxy.get("/v1/models").header("origin", "https://\"site\".example").send();
    proxy.stop();
    let lines: Vec<serde_json::Value> =
        proxy.output().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let logged: Vec<_> =
        lines.iter().filter_map(|line| Some((line["level"].as_str()?, line["code"].as_str()))).collect();
    assert_eq!(logged, [("WARN", Some("foreign_origin"))]);
}

#[test]
fn requests_are_served_when_the_log_pipe_is_full() {
    let upstream = MockUpstream::start();
    let launch = Proxy::with_upstream(&upstream.url());
    let mut command = launch.command();
    command.args(["serve", "--log-format", "json", "--upstream", &upstream.url()]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let banner = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let banner: serde_json::Value = serde_json::from_str(&banner).unwrap();
        let call =
            RequestBuilder::new(http::Method::GET, banner["url"].as_str().unwrap()).header("origin", &"x".repeat(100));
        // Each rejection is logged, and together the lines exceed the pipe's capacity.
        (0..400).all(|_| call.clone().send().status == 403)
    }));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(served.unwrap());
}

#[test]
fn the_server_runs_within_a_process() {
    let upstream = MockUpstream::start();
    let any_port = "0".parse().ok();
    let mut options = ServeOptions::default();
    (options.listen, options.admin_listen, options.upstream) =
        (any_port, any_port, vec![upstream.url().parse().unwrap()]);
    let data_directory = tempfile::tempdir().unwrap();
    let data_dir = Some(data_directory.path().into());
    let store = StoreArgs { store: "memory".parse().ok(), data_dir, ..StoreArgs::default() };
    let running = block_on(serve::start_server(ServerSettings::load(&ServeArgs { options, store }).unwrap())).unwrap();
    RequestBuilder::new(http::Method::POST, &(running.url() + CHAT_PATH))
        .json(&build_request("Inside?"))
        .send()
        .assert_ok();
    block_on(running.shutdown());
}

#[test]
fn help_has_examples_and_completions_list_the_flags() {
    assert!(run_command(refrain_command().args(["serve", "--help"])).assert_success().contains("Examples:"));
    assert!(run_command(refrain_command().args(["completions", "Bash"])).assert_success().contains("--upstream"));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let result = run_command(refrain_command().args(["completions", "zsh"]).stdout(writer));
    assert!(result.status.success() && result.stderr.is_empty(), "{result:?}");
}
