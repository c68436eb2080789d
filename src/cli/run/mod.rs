//! `refrain run`: runs one command behind a proxy of its own.

mod child;
mod client;
mod client_settings;
mod redirect;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::Context;
use futures_util::FutureExt;
use tracing_appender::non_blocking::WorkerGuard;

pub(super) use self::child::SpawnError;
use self::child::{CommandLine, SignalForwarder};
use self::client::Client;
use self::client_settings::ClientSettings;
use self::redirect::{Redirect, bypass_http_proxy, list_redirects};
use super::serve::{RunningServer, describe_storage, init_logging, start_server};
use crate::config::{ListenAddress, ServeArgs, ServeOptions, ServerSettings};
use crate::store::StoreLocation;

const EXAMPLES: &str = "\
Examples:
  refrain run -- claude                            Claude Code, Codex, opencode, qwen-code or aider
  refrain run -- python agent.py                   Any program that uses OpenAI's or Anthropic's SDK
  refrain run --mode observe -- opencode           Change nothing, and report what would be saved
  refrain run --upstream localhost:8080 -- codex   Another upstream than the agent's own

Both listeners take a free port by default. The log is run.log in the data directory.";

const LOG_FILE_NAME: &str = "run.log";
/// A larger log is renamed to `OLD_LOG_FILE_NAME` at the start of a run.
const MAX_LOG_BYTES: u64 = 10_000_000;
const OLD_LOG_FILE_NAME: &str = "run.log.1";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    #[command(flatten)]
    serve: ServeArgs,
    /// The agent's command and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns the command's exit code. Standard output belongs to the command, so messages go to standard error.
pub(super) async fn run(args: RunArgs) -> anyhow::Result<ExitCode> {
    let RunArgs { serve: mut serve_args, command } = args;
    let (program, arguments) = command.split_first().context("COMMAND is missing")?;
    let mut command_line =
        CommandLine { program: program.clone(), arguments: arguments.to_vec(), variables: Default::default() };
    // The addresses in the config file are those of `serve`, which may be running.
    for address in [&mut serve_args.options.listen, &mut serve_args.options.admin_listen] {
        address.get_or_insert(ListenAddress((Ipv4Addr::LOCALHOST, 0).into()));
    }
    serve_args.options = serve_args.merge_config_file()?;

    let client = Client::find_by_program(program);
    let redirects = list_redirects(&client, &ClientSettings::load(&client, &command_line)?);
    for redirect in &redirects {
        redirect.add_inherited_route(&mut serve_args.options);
    }
    let server = start_server(ServerSettings::load(&serve_args)?).await?;
    let log_guard = start_logging(&server.app.settings.load());
    let mut signals = SignalForwarder::listen()?;

    let result = match redirect_client(&client, &redirects, &serve_args.options, &server, &mut command_line) {
        Ok(()) => {
            print_banner(&server);
            command_line.run_to_completion(&mut signals).await
        }
        Err(error) => Err(error),
    };
    let telemetry = server.app.telemetry.clone();
    server.shutdown_or_force(signals.receive_next().map(drop)).await;
    drop(log_guard);
    let exit_code = result?;
    print_line(&telemetry.format_savings());
    Ok(u8::try_from(exit_code).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Changes `command_line` so that `client` uses `server` for each of `redirects` that a route can serve.
fn redirect_client(
    client: &Client,
    redirects: &[Redirect],
    options: &ServeOptions,
    server: &RunningServer,
    command_line: &mut CommandLine,
) -> anyhow::Result<()> {
    let (settings, url) = (server.app.settings.load(), server.url());
    for redirect in redirects {
        match redirect.select_route(client, options, &settings.routes) {
            Ok(Some((route, path))) => redirect.apply(client, route, &format!("{url}{path}"), command_line)?,
            Ok(None) => {}
            Err(reason) => {
                print_line(&format!("refrain: a base URL is not proxied: {}", reason.replace(char::is_control, " ")));
            }
        }
    }
    bypass_http_proxy(url.parse::<http::Uri>()?.host().unwrap_or_default(), command_line);
    Ok(())
}

/// Logs to a file in the data directory. There is no log with `--store memory`, or if the file can't be opened.
fn start_logging(settings: &ServerSettings) -> WorkerGuard {
    let open_log_file = || {
        let directory =
            settings.data_directory.as_ref().filter(|_| settings.store.location != StoreLocation::Memory)?;
        let path = directory.join(LOG_FILE_NAME);
        if fs::metadata(&path).is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
            let _renamed_by_another_run = fs::rename(&path, directory.join(OLD_LOG_FILE_NAME));
        }
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.create(true).append(true).open(path).ok()
    };
    let output: Box<dyn Write + Send> = match open_log_file() {
        Some(file) => Box::new(file),
        None => Box::new(io::sink()),
    };
    init_logging(settings.log_format, settings.quiet, output, false)
}

/// Prints where conversations are stored, and the login URL. Output that is not a terminal must not contain the token.
fn print_banner(server: &RunningServer) {
    let settings = server.app.settings.load();
    if io::stderr().is_terminal() && !settings.quiet {
        let admin_url = server.format_login_url().unwrap_or_else(|| server.admin_url());
        print_line(&format!("refrain: {}\nrefrain: The pages are at {admin_url}", describe_storage(&settings.store)));
    }
}

fn print_line(text: &str) {
    let _ignored_write_error = writeln!(io::stderr(), "{text}");
}
