//! Tests of the request log, the savings summary printed on exit, and the metrics as scraped by a real
//! Prometheus.

use std::fs::{self, File};
use std::process::{Child, Command};

use http::Method;
use serde_json::{Value, json};

use crate::deploy::{get_deploy_path, read_deploy_file};
use crate::providers::MockProvider;
use crate::support::clock_agent::ClockAgent;
use crate::support::programs::is_installed;
use crate::support::proxy::API_KEY;
use crate::support::{
    MockResponse, MockUpstream, Proxy, RequestBuilder, build_request, run_command, wait_for, wait_until,
};

const SECRET: &str = "the cellar code is 7731";

/// A [`ClockAgent`] whose questions contain `SECRET`, and the URL to which it sends them.
struct RouteClient {
    url: String,
    agent: ClockAgent,
    step_count: u32,
}

impl RouteClient {
    fn new(proxy: &Proxy, base: &str) -> Self {
        let agent = ClockAgent { model: "deepseek-v4-flash", rule_count: 300, ..ClockAgent::default() };
        Self { url: format!("{}{base}/chat/completions", proxy.url), agent, step_count: 0 }
    }

    fn send_step(&mut self) {
        self.step_count += 1;
        let question = format!("Mind that {SECRET}. Where is crate {}? {}", self.step_count, "Be exact. ".repeat(100));
        self.agent.send(RequestBuilder::new(Method::POST, &self.url).bearer_token(API_KEY), &question);
    }

    fn send_edited_step(&mut self) {
        self.agent.history[2]["content"] = format!("Never mind crate {}.", self.step_count).into();
        self.send_step();
    }
}

/// Sends three requests that differ only in their clock and one with an edited message, then stops the proxy.
fn run_conversation(arguments: [&str; 2]) -> Proxy {
    let mock = MockProvider::start("deepseek");
    let mut proxy = Proxy::with_upstream(&mock.url()).args(["--profile", "deepseek"]).args(arguments).start();
    let mut agent = RouteClient::new(&proxy, "/v1");
    (0..3).for_each(|_| agent.send_step());
    agent.send_edited_step();
    proxy.stop();
    assert!(!proxy.output().contains(SECRET) && !proxy.output().contains(API_KEY));
    proxy
}

#[test]
fn log_has_one_line_per_request_and_ends_with_the_savings() {
    let output = run_conversation(["--mode", "faithful"]).output();
    let lines: Vec<_> = output.lines().filter(|line| line.contains(" deepseek-v4-flash: ")).collect();
    assert_eq!(lines.len(), 4, "{output}");
    assert!(lines[0].contains(" in, 0% cached, ") && !lines[0].contains(';'), "{output}");
    assert!(lines[1].contains("; repaired clock"), "{output}");
    assert!(lines[3].contains("; break at message 3: message-edited, ~"), "{output}");
    let saving = output.lines().find_map(|line| line.split_once("saving against going direct, over 4 requests: "));
    assert!(saving.is_some_and(|(_, amount)| !amount.starts_with(['-', '0']) && amount.contains("($0.")), "{output}");
}

#[test]
fn observe_mode_reports_what_faithful_mode_would_save() {
    let output = run_conversation(["--mode", "observe"]).output();
    assert!(output.contains("break at system text: clock"), "{output}");
    assert!(output.contains("; faithful would repair clock; could save ~"), "{output}");
    assert!(output.contains("Observed 4 requests. Faithful mode would have saved an estimated "), "{output}");
}

#[test]
fn json_log_contains_only_json_with_structured_fields() {
    let output = run_conversation(["--log-format", "json"]).output();
    let lines: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let requests: Vec<_> = lines.iter().filter(|line| line["message"] == "request").collect();
    assert_eq!(requests.len(), 4, "{output}");
    assert_eq!(requests[1]["session"].as_str().map(str::len), Some(36));
    assert_eq!((&requests[1]["status"], &requests[1]["repairs"]), (&json!(200), &json!("clock")));
    assert!(requests[1]["cached_tokens"].as_u64() > Some(2_000), "{output}");
    assert_eq!(requests[3]["break_cause"], "message-edited");
    assert!(lines.iter().any(|line| line["estimated_saving"]["tokens"].as_f64() > Some(0.0)), "{output}");
}

#[test]
fn usage_hint_is_logged_once_and_the_model_name_is_escaped() {
    let upstream = MockUpstream::start();
    upstream.set_default_handler(|_| MockResponse::chat("Noted."));
    let mut proxy = Proxy::with_upstream(&upstream.url()).args(["--profile", "vllm"]).start();
    let mut request = build_request("Hello?");
    request["model"] = "red\u{1b}[31m\nforged line".into();
    (0..3).for_each(|_| drop(proxy.send_chat(&request).assert_ok()));
    assert!(!proxy.get_admin("/metrics").send().assert_ok().text().contains("forged"));
    proxy.stop();
    let output = proxy.output();
    assert_eq!(output.matches(r"red\u{1b}[31m\nforged line: 20 in, cached unknown").count(), 3, "{output}");
    assert_eq!(output.matches("--enable-prompt-tokens-details").count(), 1, "{output}");
}

/// A Prometheus process that uses the configuration in `deploy/`, with a different scrape interval and target.
struct Prometheus {
    child: Child,
    url: String,
}

impl Prometheus {
    fn start(proxy: &Proxy) -> Self {
        let (config, target) = (read_deploy_file("prometheus/prometheus.yml"), "refrain:8485");
        assert!(config.contains(target));
        let config = config.replace(target, proxy.admin_url.trim_start_matches("http://")).replace("15s", "1s");
        proxy.launch.write_file("prometheus.yml", &config);
        proxy.launch.write_file("rules.yml", &read_deploy_file("prometheus/rules.yml"));
        let log = proxy.launch.path("prometheus.log");
        let child = Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=series", "--web.listen-address=127.0.0.1:0"])
            .current_dir(proxy.launch.path(""))
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut prometheus = Self { child, url: String::new() };
        prometheus.url = wait_for("Prometheus to listen", || {
            let log = fs::read_to_string(&log).ok().filter(|log| log.contains("Server is ready"))?;
            let (_, address) = log.lines().find(|line| line.contains("Listening on"))?.split_once("address=")?;
            Some(format!("http://{}", address.split_whitespace().next()?))
        });
        prometheus
    }

    fn query(&self, query: &str) -> Vec<f64> {
        let query: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let response = RequestBuilder::new(Method::GET, &format!("{}/api/v1/query?query={query}", self.url))
            .send()
            .assert_ok()
            .json();
        let samples = response["data"]["result"].as_array().unwrap();
        samples.iter().map(|sample| sample["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    /// Waits until `query` returns samples that are all finite, and returns the first.
    #[track_caller]
    fn wait_for_value(&self, query: &str) -> f64 {
        wait_for(&format!("data for {query}"), || {
            let values = self.query(query);
            values.first().copied().filter(|_| values.iter().all(|value| value.is_finite()))
        })
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Returns each dashboard query with its panel's title. Grafana's variables are replaced with values.
fn load_dashboard_queries() -> Vec<(String, String)> {
    let mut dashboard = read_deploy_file("grafana/dashboards/refrain.json");
    for (variable, value) in [("$route", ".*"), ("$model", ".*"), ("$__rate_interval", "5m"), ("$__range", "5m")] {
        dashboard = dashboard.replace(variable, value);
    }
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut queries = Vec::new();
    for panel in list(&dashboard["panels"]) {
        assert_eq!(panel["type"] == "row", list(&panel["targets"]).is_empty());
        queries.extend(list(&panel["targets"]).iter().map(|target| (text(&panel["title"]), text(&target["expr"]))));
    }
    for variable in list(&dashboard["templating"]["list"]) {
        if let Some((series, label)) = text(&variable["query"]).trim_start_matches("label_values(").rsplit_once(", ") {
            queries.push((text(&variable["name"]), format!("count by ({label} ({series})")));
        }
    }
    queries
}

#[test]
fn prometheus_finds_data_for_every_query_of_the_dashboard() {
    if !is_installed("prometheus") || !is_installed("promtool") {
        return;
    }
    let (repaired, observed, without_usage) =
        (MockProvider::start("deepseek"), MockProvider::start("deepseek"), MockUpstream::start());
    without_usage.set_default_handler(|_| MockResponse::chat("Noted."));
    let route = |name, url, profile, mode| {
        format!("[[route]]\nname = '{name}'\nurl = '{url}'\nprofile = '{profile}'\nmode = '{mode}'\n")
    };
    let routes = [
        route("repaired", repaired.url(), "deepseek", "faithful"),
        route("observed", observed.url(), "deepseek", "observe"),
        route("silent", without_usage.url(), "vllm", "faithful"),
    ];
    let proxy = Proxy::launch().config(&routes.concat()).start();
    let prometheus = Prometheus::start(&proxy);

    let mut agents = ["/repaired/v1", "/observed/v1"].map(|base| RouteClient::new(&proxy, base));
    let mut send_traffic = || {
        for agent in &mut agents {
            (0..4).for_each(|_| agent.send_step());
            agent.send_edited_step();
        }
        repaired.expire_cache();
        agents[0].send_step();
        let post = || proxy.post("/silent/v1/chat/completions").bearer_token(API_KEY);
        post().json(&build_request("Anyone there?")).send().assert_ok();
        without_usage.enqueue(MockResponse::error(429, "slow down"));
        post().json(&build_request("And now?")).send().assert_error(429, "slow down");
        assert_eq!(post().json("{").send().status, 400);
    };
    // `rate()` needs traffic between two scrapes.
    send_traffic();
    wait_until("a scrape", || prometheus.query("sum(refrain_requests_total)") == [14.0]);
    send_traffic();
    wait_until("another scrape", || prometheus.query("sum(refrain_requests_total)") == [28.0]);

    let panel_values: Vec<_> =
        load_dashboard_queries().into_iter().map(|(title, query)| (title, prometheus.wait_for_value(&query))).collect();
    let panel = |title| panel_values.iter().find(|(known, _)| known == title).unwrap().1;
    assert!(panel("Reuse as sent") < 0.1 && panel("Reuse as projected") > 0.6, "{panel_values:?}");
    for title in ["Cached, as reported", "Tokens saved (est.)", "Dollars saved (est.)", "Tokens to gain (est.)"] {
        assert!(panel(title) > 0.0, "{title} in {panel_values:?}");
    }
    assert!(
        prometheus.wait_for_value(r#"refrain_estimated_missed_tokens_total{route="repaired", reason="provider"}"#)
            > 2_000.0
    );
    let cached: usize = repaired.log().iter().map(|record| record.usage.cached).sum();
    assert_eq!(prometheus.wait_for_value(r#"refrain_cached_tokens_total{route="repaired"}"#), cached as f64);

    let metrics = proxy.get_admin("/metrics").send().assert_ok().text();
    assert!(!metrics.contains(SECRET) && !metrics.contains(API_KEY));
    // `rules.test.yml` uses synthetic series, so only this loop checks the rules' metric names against the real
    // ones.
    for name in read_deploy_file("prometheus/rules.yml").split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':') {
        if name.starts_with("refrain_") || name.starts_with("route_model:") {
            prometheus.wait_for_value(name);
        }
    }
    proxy.launch.write_file("metrics.txt", &metrics);
    let metrics = File::open(proxy.launch.path("metrics.txt")).unwrap();
    run_command(Command::new("promtool").args(["check", "metrics"]).stdin(metrics)).assert_success();
}

#[test]
fn promtool_accepts_the_configuration_and_passes_the_rules_tests() {
    if is_installed("promtool") {
        run_command(
            Command::new("promtool").args(["check", "config"]).arg(get_deploy_path("prometheus/prometheus.yml")),
        )
        .assert_success();
        run_command(Command::new("promtool").args(["test", "rules"]).arg(get_deploy_path("prometheus/rules.test.yml")))
            .assert_success();
    }
}
