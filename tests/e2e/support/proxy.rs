//! Runs the real binary: `serve` on free ports in a temporary directory, and the other subcommands.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use http::Method;
use parking_lot::Mutex;
use serde_json::Value;
use tempfile::TempDir;

use super::{CHAT_PATH, RequestBuilder, TEST_TIMEOUT, TestResponse, wait_for, wait_until};

/// The API key that [`Proxy::send_chat`] sends.
pub const API_KEY: &str = "sk-test-key";

/// Returns a command for the binary, without the refrain, TLS and proxy variables of the developer's
/// environment.
pub fn refrain_command() -> Command {
    create_clean_command(env!("CARGO_BIN_EXE_refrain"))
}

fn create_clean_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("REFRAIN_") || upper.starts_with("SSL_CERT_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// Runs `command` to completion and captures its output.
pub fn run_command(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput { status: output.status, stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.assert_success()).unwrap()
    }

    /// Asserts that the command failed with `expected` in its stderr, and returns the stderr.
    #[track_caller]
    pub fn assert_failure(self, expected: &str) -> String {
        assert!(!self.status.success() && self.stderr.contains(expected), "expected {expected:?} in {self:?}");
        self.stderr
    }
}

/// A builder for a proxy process. Clones share the working directory, and therefore the store.
#[derive(Clone)]
#[must_use]
pub struct ProxyBuilder {
    directory: Arc<TempDir>,
    args: Vec<String>,
    env: Vec<(String, String)>,
    ulimits: String,
}

impl ProxyBuilder {
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Sets a soft resource limit. `limit` is an argument to the shell's `ulimit`, such as `-t 60`.
    pub fn ulimit(mut self, limit: &str) -> Self {
        self.ulimits += &format!("ulimit -S {limit} && ");
        self
    }

    /// Writes `text` to the file `name`, relative to the proxy's working directory.
    pub fn file(self, name: &str, text: &str) -> Self {
        self.write_file(name, text);
        self
    }

    /// Writes `toml` to `refrain.toml`, and sets `REFRAIN_CONFIG` to that file.
    pub fn config(self, toml: &str) -> Self {
        self.file("refrain.toml", toml).env("REFRAIN_CONFIG", "refrain.toml")
    }

    pub fn write_file(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns a command for the binary with the proxy's working directory, environment and store.
    pub fn command(&self) -> Command {
        let mut command = if self.ulimits.is_empty() { refrain_command() } else { create_clean_command("sh") };
        if !self.ulimits.is_empty() {
            command.args(["-c", &format!(r#"{}exec "$0" "$@""#, self.ulimits), env!("CARGO_BIN_EXE_refrain")]);
        }
        command.current_dir(self.directory.path()).env("REFRAIN_DATA_DIR", self.path("data"));
        command.envs(["REFRAIN_LISTEN", "REFRAIN_ADMIN_LISTEN"].map(|name| (name, "127.0.0.1:0")));
        // Built-in routes are disabled so that a mistyped path cannot reach a hosted provider.
        command.env("REFRAIN_BUILTIN_ROUTES", "false").envs(self.env.iter().cloned());
        command
    }

    #[track_caller]
    pub fn start(self) -> Proxy {
        self.try_start().unwrap_or_else(|output| panic!("the proxy did not start:\n{output}"))
    }

    /// Asserts that the proxy exits at startup with `expected` in its output, and returns the output.
    #[track_caller]
    pub fn assert_startup_failure(self, expected: &str) -> String {
        let output = self.try_start().err().expect("expected the proxy to fail at startup, but it started");
        assert!(output.contains(expected), "expected {expected:?} in:\n{output}");
        output
    }

    #[track_caller]
    fn try_start(self) -> Result<Proxy, String> {
        let mut command = self.command();
        let mut child =
            command.arg("serve").args(&self.args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let output = Arc::default();
        let readers = vec![
            capture_output(child.stdout.take().unwrap(), &output),
            capture_output(child.stderr.take().unwrap(), &output),
        ];
        let mut proxy = Proxy { url: String::new(), admin_url: String::new(), launch: self, child, output, readers };
        let started = wait_for("the proxy to start", || match proxy.child.try_wait().unwrap() {
            Some(_) => Some(None),
            None => parse_banner_urls(&proxy.output()).map(Some),
        });
        let Some(urls) = started else {
            proxy.wait();
            return Err(proxy.output());
        };
        (proxy.url, proxy.admin_url) = urls;
        Ok(proxy)
    }
}

fn capture_output(pipe: impl Read + Send + 'static, output: &Arc<Mutex<String>>) -> JoinHandle<()> {
    let output = output.clone();
    std::thread::spawn(move || {
        for line in BufReader::new(pipe).lines().map_while(Result::ok) {
            output.lock().extend([&line, "\n"]);
        }
    })
}

/// Parses the proxy URL and the admin URL from the startup banner, in JSON or text format.
fn parse_banner_urls(output: &str) -> Option<(String, String)> {
    if let Some(banner) = output.lines().find(|line| line.contains(r#""admin_url""#)) {
        let banner: Value = serde_json::from_str(banner).ok()?;
        return Some((banner["url"].as_str()?.into(), banner["admin_url"].as_str()?.into()));
    }
    let admin = output.lines().find_map(|line| line.strip_prefix("Admin: "))?;
    let route_line = output.lines().find(|line| line.starts_with("  http"))?;
    let base: http::Uri = route_line.split_whitespace().next()?.parse().ok()?;
    Some((format!("{}://{}", base.scheme()?, base.authority()?), admin.into()))
}

/// A running `refrain serve`. Dropping it kills the process, and prints its output if the test failed.
pub struct Proxy {
    /// The scheme and authority of the proxy listener, without a path.
    pub url: String,
    pub admin_url: String,
    pub launch: ProxyBuilder,
    child: Child,
    output: Arc<Mutex<String>>,
    readers: Vec<JoinHandle<()>>,
}

impl Proxy {
    /// Returns a builder with no routes.
    pub fn launch() -> ProxyBuilder {
        ProxyBuilder {
            directory: Arc::new(TempDir::new().unwrap()),
            args: Vec::new(),
            env: Vec::new(),
            ulimits: String::new(),
        }
    }

    /// Returns a builder that serves `upstream_url` at `/v1`.
    pub fn with_upstream(upstream_url: &str) -> ProxyBuilder {
        Self::launch().args(["--upstream", upstream_url])
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        RequestBuilder::new(method, &format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    /// Sends `body` as a Chat request with [`API_KEY`].
    #[track_caller]
    pub fn send_chat(&self, body: &(impl ToString + ?Sized)) -> TestResponse {
        self.post(CHAT_PATH).bearer_token(API_KEY).json(body).send()
    }

    /// Builds a GET request to the admin listener, with the generated token if there is one.
    pub fn get_admin(&self, path: &str) -> RequestBuilder {
        self.call_admin(Method::GET, path)
    }

    pub fn call_admin(&self, method: Method, path: &str) -> RequestBuilder {
        RequestBuilder::new(method, &format!("{}{path}", self.admin_url)).bearer_token(&self.read_admin_token())
    }

    /// Returns the generated admin token, or an empty string if there is no token file.
    pub fn read_admin_token(&self) -> String {
        std::fs::read_to_string(self.data_dir().join("admin-token")).unwrap_or_default().trim().into()
    }

    /// Returns a URL at which a browser opens `path` with the generated token.
    pub fn format_login_url(&self, path: &str) -> String {
        self.admin_url.replace("://", &format!("://admin:{}@", self.read_admin_token())) + path
    }

    /// Opens a raw TCP connection, for requests that an HTTP client would not send.
    pub fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(self.url.split_once("://").unwrap().1).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket
    }

    /// Runs another subcommand on the proxy's store, as in `proxy.run(["sessions", "list", "--json"])`.
    pub fn run<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> CommandOutput {
        run_command(self.launch.command().args(args))
    }

    pub fn data_dir(&self) -> PathBuf {
        self.launch.path("data")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the stdout and stderr captured so far.
    pub fn output(&self) -> String {
        self.output.lock().clone()
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        wait_until(&format!("the proxy to print {text:?}"), || self.output.lock().contains(text));
    }

    /// Sends the signal `name`, such as `TERM`, to the process.
    pub fn send_signal(&self, name: &str) {
        run_command(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.pid())])).assert_success();
    }

    /// Sends SIGHUP, and waits until the proxy logs that it applied or rejected the new settings.
    #[track_caller]
    pub fn reload(&self) {
        let count_reloads =
            || ["reloaded the settings", "kept the old settings"].map(|message| self.output().matches(message).count());
        let previous_counts = count_reloads();
        self.send_signal("HUP");
        wait_until("the reload", || count_reloads() != previous_counts);
    }

    /// Waits for the process to exit and for all of its output to be captured.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let status = wait_for("the proxy to exit", || self.child.try_wait().unwrap());
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        status
    }

    /// Sends SIGTERM, and asserts a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.send_signal("TERM");
        assert!(self.wait().success());
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.wait();
    }

    /// Stops the proxy if it is running, and starts it again on the same store, with new ports.
    #[track_caller]
    pub fn restart(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.stop();
        }
        *self = self.launch.clone().start();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("Proxy output:\n{}", self.output());
        }
    }
}
