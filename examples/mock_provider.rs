//! Runs one of the test suite's strict provider mocks as a server, to try real clients without an API key.
//!
//! ```sh
//! cargo run --example mock_provider -- deepseek 9000 --tool read --arguments '{"path": "note.txt"}'
//! ```

#[path = "../tests/e2e/providers/mod.rs"]
pub mod providers;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use providers::{MockProvider, ModelReply};

const CONTROL_HELP: &str = r#"Control, on the same port:
  GET  /mock/log       every request so far, with its status and usage
  POST /mock/next      the next reply: {"text": …, "calls": [{"id": …, "name": …, "arguments": …}], "reasoning": …}
  POST /mock/recorded  the next reply, as a recorded Chat response (JSON or SSE)"#;

/// Serves a strict mock of a model provider on loopback.
#[derive(Parser)]
#[command(after_help = CONTROL_HELP)]
struct Options {
    #[arg(value_parser = PossibleValuesParser::new(providers::provider_names()))]
    provider: String,
    /// Port to listen on; 0 selects a free port
    port: u16,
    /// Context window in tokens, at four bytes per token. Longer prompts are rejected
    #[arg(long)]
    window: Option<usize>,
    /// Call this tool once if the request defines it, then respond with its result
    #[arg(long)]
    tool: Option<String>,
    /// JSON arguments for the call to --tool
    #[arg(long, requires = "tool", default_value = "{}")]
    arguments: String,
}

fn main() -> std::io::Result<()> {
    let Options { provider, port, window, tool, arguments } = Options::parse();
    let mut mock = MockProvider::start_on(&provider, port)?;
    if let Some(tokens) = window {
        mock = mock.with_context_window(tokens);
    }
    if let Some(tool) = tool {
        mock = mock.with_script(move |request| match request.results.last() {
            Some(result) => ModelReply::text(format!("The tool said: {result}")),
            None if request.tools.contains(&tool) => ModelReply::call(&tool, &arguments),
            None => ModelReply::text("There is no such tool here."),
        });
    }
    println!("{}", mock.url());
    loop {
        std::thread::park();
    }
}
