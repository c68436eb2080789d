//! Tests of `refrain run`. A shell script with the agent's name stands in for the agent: it prints its environment and
//! arguments, and waits while the test sends requests to the URLs in them.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use http::Method;
use serde_json::Value;

use crate::support::{CommandOutput, MockUpstream, Proxy, ProxyBuilder, RequestBuilder, build_request, run_command};

const AGENT_SCRIPT: &str = r#"#!/bin/sh
if [ "$1" = debug ]; then exec cat settings.json; fi
trap 'exit 71' TERM
env
echo "ARGUMENTS=$*"
read -r line
exit 7
"#;

/// A running `refrain run`.
struct AgentRun {
    child: Child,
    /// The agent's environment, and its arguments under `ARGUMENTS`.
    variables: BTreeMap<String, String>,
}

impl AgentRun {
    /// `arguments` are the flags, `--` and the command, whose first word names the agent.
    fn start(launch: &ProxyBuilder, arguments: &[&str]) -> Self {
        let program = arguments.iter().skip_while(|argument| **argument != "--").nth(1).unwrap();
        let path = format!("bin/{program}");
        launch.write_file(&path, AGENT_SCRIPT);
        std::fs::set_permissions(launch.path(&path), PermissionsExt::from_mode(0o755)).unwrap();
        let mut command = build_run_command(launch);
        let mut child = command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut variables = BTreeMap::new();
        for line in BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap) {
            let (name, value) = line.split_once('=').unwrap();
            variables.insert(name.into(), value.into());
            if name == "ARGUMENTS" {
                return Self { child, variables };
            }
        }
        panic!("the agent did not start: {:?}", child.wait_with_output());
    }

    /// Closes the agent's input, and waits for refrain to exit.
    fn finish(self) -> CommandOutput {
        let output = self.child.wait_with_output().unwrap();
        let to_text = |bytes| String::from_utf8(bytes).unwrap();
        CommandOutput { status: output.status, stdout: to_text(output.stdout), stderr: to_text(output.stderr) }
    }

    /// Returns the path of the proxy's URL in the variable `name`.
    fn get_path(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|url| strip_proxy_address(url))
    }

    /// Returns the keys and URLs of the agent's `KEY="URL"` arguments.
    fn list_overrides(&self) -> Vec<(&str, &str)> {
        let assignments = self.variables["ARGUMENTS"].split(' ').filter_map(|argument| argument.split_once("=\""));
        assignments.map(|(key, url)| (key, url.trim_end_matches('"'))).collect()
    }
}

/// Builds a command whose environment has none of the developer's base URLs, keys or settings.
fn build_run_command(launch: &ProxyBuilder) -> Command {
    let template = launch.command();
    let mut command = Command::new(template.get_program());
    command.env_clear().envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env_remove("REFRAIN_LISTEN").env_remove("REFRAIN_ADMIN_LISTEN").env("HOME", launch.path("home"));
    command.env("PATH", format!("{}:/usr/bin:/bin", launch.path("bin").display())).current_dir(launch.path(""));
    command.arg("run").stdin(Stdio::null());
    command
}

/// Tests that use this only compare URLs, and send no request.
fn launch_with_builtin_routes() -> ProxyBuilder {
    Proxy::launch().env("REFRAIN_BUILTIN_ROUTES", "true")
}

fn strip_proxy_address(url: &str) -> &str {
    url.strip_prefix("http://127.0.0.1:").unwrap().trim_start_matches(|character: char| character.is_ascii_digit())
}

/// Asserts that a request to `base_url` is recorded by the proxy, and reaches `upstream` with its key.
#[track_caller]
fn assert_proxied(base_url: &str, upstream: &MockUpstream) {
    let request = RequestBuilder::new(Method::POST, &format!("{base_url}/chat/completions")).bearer_token("sk-agent");
    let request_count = upstream.requests().len();
    let response = request.json(&build_request("Hello.")).send().assert_ok();
    assert!(response.header("x-refrain-session").is_some());
    assert_eq!(upstream.requests()[request_count].header("authorization"), Some("Bearer sk-agent"));
}

#[test]
fn a_base_url_in_the_environment_becomes_the_upstream_and_the_bill_follows() {
    let (openai, anthropic) = (MockUpstream::start(), MockUpstream::start());
    let launch = Proxy::launch().env("OPENAI_BASE_URL", &openai.url()).env("ANTHROPIC_BASE_URL", &anthropic.url());
    let run = AgentRun::start(&launch, &["--", "agent", "--mode", "x"]);
    assert_eq!(run.variables["ARGUMENTS"], "--mode x");
    assert_proxied(&run.variables["OPENAI_BASE_URL"], &openai);
    assert_proxied(&format!("{}/v1", run.variables["ANTHROPIC_BASE_URL"]), &anthropic);

    let output = run.finish();
    assert_eq!(
        (output.status.code(), output.stdout.as_str(), output.stderr.lines().count()),
        (Some(7), "", 1),
        "{output:?}"
    );
    assert!(output.stderr.contains("2 requests") && output.stderr.contains("The prompts cost"), "{output:?}");
    assert_eq!(std::fs::read_to_string(launch.path("data/run.log")).unwrap().matches("test-model").count(), 2);
}

#[test]
fn a_request_keeps_the_path_that_it_would_have_without_refrain() {
    let upstream = MockUpstream::start();
    for (variable, base_path, endpoint) in [
        ("OPENAI_BASE_URL", "", "/chat/completions"),
        ("OPENAI_BASE_URL", "/llm", "/messages"),
        ("ANTHROPIC_BASE_URL", "", "/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/v1/account/gateway/anthropic", "/v1/messages"),
    ] {
        let launch = Proxy::launch().env(variable, &format!("http://{}{base_path}/", upstream.address));
        let run = AgentRun::start(&launch, &["--", "agent"]);
        let request = RequestBuilder::new(Method::POST, &format!("{}{endpoint}", run.variables[variable]));
        request.json(&build_request("Hello.")).send().assert_ok();
        assert_eq!(upstream.last_request().target, format!("{base_path}{endpoint}"));
        run.finish();
    }
}

#[test]
fn an_ignored_hangup_signal_stays_ignored_in_the_agent() {
    let launch = launch_with_builtin_routes();
    let template = build_run_command(&launch);
    let mut command = Command::new("nohup");
    command.env_clear().envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.arg(template.get_program()).args(["run", "--", "sh", "-c", "kill -s HUP $PPID $$; exit 7"]);
    let output = run_command(command.current_dir(launch.path("")).stdin(Stdio::null()));
    assert_eq!(output.status.code(), Some(7), "{output:?}");
}

#[test]
fn upstream_flags_take_precedence_over_the_environment_and_profile_flags_do_not() {
    let (inherited, flagged) = (MockUpstream::start(), MockUpstream::start());
    let launch = Proxy::launch().env("OPENAI_BASE_URL", &inherited.url());
    let named_upstream = format!("openai={}", flagged.url());
    for (flags, upstream) in [
        (["--upstream", &flagged.url()], &flagged),
        (["--upstream", &named_upstream], &flagged),
        (["--profile", "vllm"], &inherited),
    ] {
        let run = AgentRun::start(&launch, &[flags[0], flags[1], "--", "agent"]);
        assert_proxied(&run.variables["OPENAI_BASE_URL"], upstream);
        run.finish();
    }
}

#[test]
fn signals_are_forwarded_and_exit_codes_follow_the_shell() {
    let launch = launch_with_builtin_routes();
    let mut run = AgentRun::start(&launch, &["--", "agent"]);
    let open_input = run.child.stdin.take();
    run_command(Command::new("sh").args(["-c", &format!("kill -s TERM {}", run.child.id())])).assert_success();
    assert_eq!(run.finish().status.code(), Some(71));
    drop(open_input);

    for (command, exit_code) in
        [(vec!["sh", "-c", "kill -s KILL $$"], 137), (vec!["no-such-agent"], 127), (vec!["./data"], 126)]
    {
        let output = run_command(build_run_command(&launch).arg("--").args(command));
        assert_eq!(output.status.code(), Some(exit_code), "{output:?}");
    }
}

#[test]
fn claude_code_keeps_its_first_party_features_only_at_anthropic() {
    const FEATURE_VARIABLE: &str = "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL";
    let run = AgentRun::start(&launch_with_builtin_routes(), &["--", "claude"]);
    assert_eq!((run.get_path("ANTHROPIC_BASE_URL"), &*run.variables[FEATURE_VARIABLE]), (Some("/anthropic"), "1"));
    run.finish();

    let gateway = MockUpstream::start();
    let run = AgentRun::start(
        &Proxy::launch().env("ANTHROPIC_BASE_URL", &gateway.url()),
        &["--profile", "anthropic", "--", "claude"],
    );
    assert_eq!(run.variables.get(FEATURE_VARIABLE), None);
    run.finish();
}

#[test]
fn codex_gets_the_route_of_its_login_or_of_its_settings() {
    let launch = launch_with_builtin_routes();
    for (login, expected_path) in
        [(r#"{"tokens":null}"#, "/openai/v1"), (r#"{"tokens":{"access_token":"t"}}"#, "/chatgpt/backend-api/codex")]
    {
        launch.write_file("home/.codex/auth.json", login);
        let run = AgentRun::start(&launch, &["--", "codex", "exec", "task"]);
        let [("openai_base_url", url)] = run.list_overrides()[..] else { panic!("{:?}", run.variables) };
        assert_eq!(strip_proxy_address(url), expected_path);
        run.finish();
    }

    let (gateway, custom) = (MockUpstream::start(), MockUpstream::start());
    let config = format!("\u{feff}openai_base_url = '{}'\r\n", gateway.url());
    let launch = Proxy::launch().file("home/.codex/config.toml", &config);
    let user_override = format!("model_providers.own.base_url={}", custom.url());
    let run = AgentRun::start(&launch, &["--", "codex", "exec", "-c", &user_override, "task"]);
    assert!(run.variables["ARGUMENTS"].starts_with(&format!("exec -c {user_override} -c ")));
    let [("openai_base_url", gateway_url), ("model_providers.own.base_url", custom_url)] = run.list_overrides()[..]
    else {
        panic!("{:?}", run.variables)
    };
    assert_proxied(gateway_url, &gateway);
    assert_proxied(custom_url, &custom);
    run.finish();
    assert_eq!(std::fs::read_to_string(launch.path("home/.codex/config.toml")).unwrap(), config);
}

#[test]
fn opencode_gets_a_url_for_each_provider_that_it_can_use() {
    let gateway = MockUpstream::start();
    let options = serde_json::json!({"options": {"baseURL": gateway.url()}});
    let settings = serde_json::json!({"provider": {"groq": options, "amazon-bedrock": options, "xai": {"api": "x"}}});
    let launch = launch_with_builtin_routes()
        .file("settings.json", &settings.to_string())
        .file("home/.local/share/opencode/auth.json", r#"{"moonshotai": {"type": "api", "key": "k"}}"#)
        .env("DEEPSEEK_API_KEY", "k")
        .env("OPENCODE_CONFIG_CONTENT", r#"{"share": "disabled"}"#);
    let run = AgentRun::start(&launch, &["--", "opencode"]);
    let overrides: Value = serde_json::from_str(&run.variables["OPENCODE_CONFIG_CONTENT"]).unwrap();
    let providers = overrides["provider"].as_object().unwrap().iter();
    let paths: Vec<_> = providers
        .map(|(id, provider)| (&**id, strip_proxy_address(provider["options"]["baseURL"].as_str().unwrap())))
        .collect();
    assert_eq!(
        paths,
        [("groq", "/provider-groq-options-baseurl/v1"), ("deepseek", "/deepseek/v1"), ("moonshotai", "/kimi/v1")]
    );
    assert_eq!(
        (overrides["share"].as_str(), run.get_path("ANTHROPIC_BASE_URL")),
        (Some("disabled"), Some("/anthropic/v1"))
    );
    run.finish();
}

#[test]
fn aider_and_qwen_code_get_their_own_variables() {
    let upstream = MockUpstream::start();
    let launch = Proxy::launch().env("OPENAI_BASE_URL", &upstream.url());
    let run = AgentRun::start(&launch, &["--", "aider"]);
    assert_eq!(run.variables["OPENAI_API_BASE"], run.variables["OPENAI_BASE_URL"]);
    assert_proxied(&run.variables["OPENAI_API_BASE"], &upstream);
    run.finish();

    let run = AgentRun::start(&Proxy::launch(), &["--profile", "qwen", "--", "qwen"]);
    assert_eq!(run.variables["DASHSCOPE_PROXY_BASE_URL"], run.variables["OPENAI_BASE_URL"]);
    run.finish();
}

#[test]
fn a_url_is_left_alone_if_the_key_may_be_for_another_host() {
    let launch = launch_with_builtin_routes()
        .file(".env", "# ANTHROPIC_BASE_URL=https://old.example\nOPENAI_BASE_URL=https://gateway.example/v1\n");
    let run = AgentRun::start(&launch, &["--", "agent"]);
    assert_eq!((run.get_path("OPENAI_BASE_URL"), run.get_path("ANTHROPIC_BASE_URL")), (None, Some("/anthropic")));
    run.finish().assert_failure("OPENAI_BASE_URL is set in");

    launch.write_file(".env.development.local", "ANTHROPIC_BASE_URL=https://gateway.example\n");
    AgentRun::start(&launch, &["--", "agent"]).finish().assert_failure("ANTHROPIC_BASE_URL is set in");

    let run = AgentRun::start(&launch, &["--", "qwen"]);
    assert_eq!(run.get_path("OPENAI_BASE_URL"), None);
    run.finish().assert_failure("OPENAI_BASE_URL is not set");

    let url = "https://user:hush@gateway.example/v1";
    let run = AgentRun::start(&launch.env("OPENAI_BASE_URL", url), &["--", "agent"]);
    assert_eq!(run.variables["OPENAI_BASE_URL"], url);
    assert!(!run.finish().assert_failure("user name or password").contains("hush"));
}

#[test]
fn the_agent_reaches_refrain_without_the_http_proxy() {
    let http_proxy = MockUpstream::start();
    let launch = launch_with_builtin_routes().env("HTTP_PROXY", &http_proxy.url()).env("NO_PROXY", "internal.example");
    let run = AgentRun::start(&launch, &["--", "agent"]);
    assert_eq!(["no_proxy", "NO_PROXY"].map(|name| &*run.variables[name]), ["internal.example,127.0.0.1"; 2]);
    run.finish();
}
