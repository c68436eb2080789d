//! A mock upstream and a proxy process in front of it. The process runs in its own temporary directory.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::dialect::Dialect;
use crate::upstream::{MockUpstream, UpstreamConfig};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(90);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// A profile that allows only the Responses dialect, which no built-in profile does.
const RESPONSES_PROFILE: &str = "extends = \"openai\"\ndialects = [\"responses\"]\n";

/// Configures nginx to keep request bodies in memory and stream responses, as the other proxies do.
const NGINX_CONFIG: &str = r#"
daemon off;
pid nginx.pid;
worker_processes auto;
events { worker_connections 4096; }
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    client_max_body_size 0;
    client_body_buffer_size 8m;
    keepalive_requests 100000;
    upstream mock { server 127.0.0.1:{upstream_port}; keepalive 32; keepalive_requests 100000; }
    server {
        listen 127.0.0.1:{port};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_buffering off;
        location / { proxy_pass http://mock; }
    }
}"#;

#[derive(Clone)]
pub enum ProxyKind {
    /// No proxy: the driver connects to the mock upstream.
    Direct,
    /// refrain, with these additional arguments to `serve`.
    Refrain(Vec<String>),
    Nginx,
    /// Another proxy, started by this shell command.
    Peer(String),
}

pub struct Fixture {
    pub port: u16,
    /// Only refrain listens on this port.
    pub admin_port: u16,
    pub admin_token: String,
    proxy: ProxyKind,
    process: Option<Child>,
    upstream: MockUpstream,
    directory: TempDir,
}

impl ProxyKind {
    pub fn refrain(arguments: &[&str]) -> Self {
        Self::Refrain(arguments.iter().map(|&argument| argument.to_owned()).collect())
    }

    /// Returns refrain with a profile that sends `dialect` upstream, regardless of the client's dialect.
    pub fn with_upstream_dialect(dialect: Dialect, arguments: &[&str]) -> Self {
        let profile = match dialect {
            Dialect::Chat => "kimi",
            Dialect::Messages => "anthropic",
            Dialect::Responses => "./responses.toml",
        };
        Self::refrain(&[&["--profile", profile], arguments].concat())
    }
}

impl Fixture {
    pub fn start(proxy: &ProxyKind, config: UpstreamConfig) -> Result<Self> {
        let upstream = MockUpstream::start(config)?;
        // The system's temporary directory may be a tmpfs, and the store must be measured on a disk.
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let admin_token = uuid::Uuid::new_v4().to_string();
        let mut fixture = Self {
            port: upstream.port,
            admin_port: 0,
            admin_token,
            proxy: proxy.clone(),
            process: None,
            upstream,
            directory,
        };
        fixture.restart()?;
        Ok(fixture)
    }

    /// Restarts the proxy on a new port, keeping its data directory.
    pub fn restart(&mut self) -> Result<()> {
        self.stop();
        let port;
        (port, self.admin_port) = find_free_ports()?;
        let Some(mut command) = self.build_command(port)? else { return Ok(()) };
        let log_path = self.directory.path().join("log");
        let log = File::create(&log_path)?;
        command.current_dir(&self.directory).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let process = self.process.insert(command.spawn().context("starting the proxy")?);
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            if process.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("the proxy did not start listening on port {port}:\n{}", fs::read_to_string(&log_path)?);
            }
            sleep(POLL_INTERVAL);
        }
        self.port = port;
        Ok(())
    }

    fn build_command(&self, port: u16) -> Result<Option<Command>> {
        let directory = self.directory.path();
        let expand_template = |template: &str| {
            template
                .replace("{upstream}", "http://127.0.0.1:{upstream_port}")
                .replace("{upstream_port}", &self.upstream.port.to_string())
                .replace("{port}", &port.to_string())
        };
        let mut command;
        match &self.proxy {
            ProxyKind::Direct => return Ok(None),
            ProxyKind::Refrain(arguments) => {
                fs::write(directory.join("responses.toml"), RESPONSES_PROFILE)?;
                let base_arguments = "serve --upstream {upstream}/v1 --listen 127.0.0.1:{port}";
                command = Command::new(env!("CARGO_BIN_EXE_refrain"));
                command.env_clear().args(expand_template(base_arguments).split(' '));
                command.args(arguments.iter().map(|argument| expand_template(argument)));
                command.args(["--admin-listen", &format!("127.0.0.1:{}", self.admin_port)]);
                command.env("REFRAIN_ADMIN_TOKEN", &self.admin_token);
                if !arguments.iter().any(|argument| argument == "--store") {
                    command.args(["--data-dir", "data"]);
                }
            }
            ProxyKind::Nginx => {
                fs::write(directory.join("nginx.conf"), expand_template(NGINX_CONFIG))?;
                command = Command::new("nginx");
                command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory);
            }
            ProxyKind::Peer(template) => {
                command = Command::new("sh");
                command.arg("-c").arg(format!("exec {}", expand_template(template)));
            }
        }
        Ok(Some(command))
    }

    /// Runs `refrain sessions` with `arguments` on the proxy's store, and returns its stdout.
    pub fn run_sessions_command(&self, arguments: &str) -> Result<Vec<u8>> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_refrain"));
        command.env_clear().current_dir(&self.directory).args(["sessions", "--data-dir", "data"]);
        let output = command.args(arguments.split(' ')).output()?;
        if !output.status.success() {
            bail!("`sessions {arguments}` failed: {}", String::from_utf8_lossy(&output.stderr));
        }
        Ok(output.stdout)
    }

    pub fn write_file(&self, file: &str, contents: &[u8]) -> Result<()> {
        Ok(fs::write(self.directory.path().join(file), contents)?)
    }

    /// Returns the resident memory of the proxy and its child processes, in MB. Returns `None` except on Linux.
    pub fn resident_mb(&self) -> Option<f64> {
        read_memory_mb(self.process.as_ref()?.id(), "VmRSS:")
    }

    pub fn peak_resident_mb(&self) -> Option<f64> {
        read_memory_mb(self.process.as_ref()?.id(), "VmHWM:")
    }

    /// Sends SIGTERM so that the proxy can stop its workers, then SIGKILL after `SHUTDOWN_TIMEOUT`.
    fn stop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let is_running = |process: &mut Child| matches!(process.try_wait(), Ok(None));
        if is_running(&mut process)
            && Command::new("sh").args(["-c", &format!("kill {}", process.id())]).status().is_ok()
        {
            let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
            while is_running(&mut process) && Instant::now() < deadline {
                sleep(POLL_INTERVAL);
            }
        }
        if let Err(error) = process.kill().and_then(|()| process.wait()) {
            eprintln!("could not stop process {}: {error}", process.id());
        }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.stop();
    }
}

fn find_free_ports() -> Result<(u16, u16)> {
    let (first, second) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    Ok((first.local_addr()?.port(), second.local_addr()?.port()))
}

/// Sums `field` of `/proc/PID/status` over `pid` and its descendants, in MB.
fn read_memory_mb(pid: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kilobytes: f64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let child_megabytes: f64 =
        children.split_whitespace().filter_map(|child| read_memory_mb(child.parse().ok()?, field)).sum();
    Some(kilobytes / 1024.0 + child_megabytes)
}
