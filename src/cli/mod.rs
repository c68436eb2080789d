//! The command line. Each command writes to its `out` parameter, so that a closed pipe becomes an ordinary error,
//! which [`main`] ignores.

mod demo;
mod explanation;
mod probe;
mod profiles;
mod replay;
mod run;
pub mod serve;
mod sessions;
mod stats;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::ServeArgs;

const EXAMPLES: &str = "\
Examples:
  refrain run -- claude                            Run an agent through the proxy
  refrain demo                                     Run a demonstration, without a key or a network
  refrain serve                                    Serve every hosted provider, at /NAME/v1
  refrain serve --upstream http://localhost:8000   Serve one upstream, at /v1
  refrain stats --since 7d --by model              Show the spending and the saving
  refrain sessions list                            List the recorded sessions";

/// A reverse proxy for LLM agents that keeps the provider's prefix cache warm
#[derive(Debug, Parser)]
#[command(name = "refrain", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Debug, Subcommand)]
enum CliCommand {
    /// Run an agent through a proxy of its own, and print its cost
    Run(Box<run::RunArgs>),
    /// Run the proxy
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<ServeArgs>),
    /// Show the spending, the saving and the top causes of cache misses
    Stats(stats::StatsArgs),
    /// Read, search, rewind, fork and delete recorded sessions
    Sessions(Box<sessions::SessionsArgs>),
    /// Run a demonstration against a simulated provider, without a key or a network
    Demo(demo::DemoArgs),
    /// Compute offline what refrain would do with recorded requests
    Replay(replay::Args),
    /// List, show, check and probe provider profiles
    Profiles(profiles::ProfilesArgs),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  refrain completions fish > ~/.config/fish/completions/refrain.fish")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl CliCommand {
    async fn run(self, out: &mut dyn Write) -> anyhow::Result<ExitCode> {
        let result = match self {
            Self::Run(args) => return run::run(*args).await,
            Self::Profiles(args) => profiles::run(args, out).await,
            Self::Demo(args) => demo::run(args, out).await,
            Self::Serve(args) => serve::run(&args, out).await,
            Self::Sessions(args) => sessions::run(*args, out).await,
            Self::Stats(args) => stats::run(args, out).await,
            Self::Replay(args) => replay::run(args, out).await,
            Self::Completions { shell } => write_completions(shell, out),
        };
        result.map(|()| ExitCode::SUCCESS)
    }
}

pub fn main() -> ExitCode {
    let matches = ignore_empty_env_variables(Cli::command()).get_matches();
    match run_command(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command) {
        Ok(exit_code) => exit_code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let message = format!("{error:#}");
            let _ignored_write_error = writeln!(io::stderr(), "error: {}", message.trim_start_matches("error: "));
            error.downcast_ref().map(run::SpawnError::get_exit_code).map_or(ExitCode::FAILURE, ExitCode::from)
        }
    }
}

/// Treats an environment variable with an empty value as unset, because Compose files and Helm charts often set those.
fn ignore_empty_env_variables(command: clap::Command) -> clap::Command {
    let is_empty = |arg: &clap::Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    command.mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg }).mut_subcommands(ignore_empty_env_variables)
}

fn run_command(command: CliCommand) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let mut out = io::stdout();
    let result = runtime.block_on(command.run(&mut out));
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    let flush_result = out.flush();
    result.and_then(|exit_code| Ok(flush_result.map(|()| exit_code)?))
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let io_error_kind = cause.downcast_ref().map(io::Error::kind);
        let json_error_kind = cause.downcast_ref().and_then(serde_json::Error::io_error_kind);
        io_error_kind.or(json_error_kind) == Some(io::ErrorKind::BrokenPipe)
    })
}

fn write_completions(shell: clap_complete::Shell, out: &mut dyn Write) -> anyhow::Result<()> {
    // `clap_complete` panics if a write fails, so it writes to a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "refrain", &mut script);
    Ok(out.write_all(&script)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clap_definition_is_valid() {
        Cli::command().debug_assert();
    }
}
