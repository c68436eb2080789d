//! Measures the latency and memory that the proxy adds. A load driver sends requests through the real binary to
//! a mock upstream that responds immediately.
//!
//! ```sh
//! cargo bench --bench speed                       # the tables `peers` and `wide`
//! cargo bench --bench speed -- wide --case clock  # one row, compared with baseline Chat
//! cargo bench --bench speed -- soak --seconds 600
//! cargo bench --bench speed -- store              # the pages and the API, over 10,000 sessions
//! ```

mod agent;
mod dialect;
mod driver;
mod fixture;
mod peers;
mod sessions;
mod soak;
mod store;
mod text;
mod upstream;
mod wide;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};

const KB: usize = 1024;
const DEFAULT_CASE_SECONDS: f64 = 3.0;

/// Prints Markdown tables of the proxy's speed and memory.
#[derive(Parser)]
#[command(name = "cargo bench --bench speed --")]
struct Options {
    #[arg(default_values = ["peers", "wide"])]
    tables: Vec<Table>,
    /// Run only the cases whose name contains TEXT
    #[arg(long = "case", value_name = "TEXT")]
    cases: Vec<String>,
    /// Seconds to measure each case and proxy, summed over all rounds [default: 3; soak: 60]
    #[arg(long)]
    seconds: Option<f64>,
    /// Number of interleaved rounds, which spread system noise evenly over the proxies
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Other proxies to compare, one NAME=COMMAND per line. COMMAND may use {port}, {upstream} and {upstream_port}
    #[arg(long, env = "REFRAIN_BENCH_PEERS", default_value = "")]
    peers: String,
    /// PostgreSQL URL for the PostgreSQL row of the wide table
    #[arg(long, env = "REFRAIN_TEST_POSTGRES", hide_env_values = true)]
    postgres: Option<String>,
    /// Omit refrain, to measure the driver and the mock upstream alone
    #[arg(long)]
    without_refrain: bool,
    /// Soak: number of active conversations
    #[arg(long, default_value_t = 2000)]
    sessions: usize,
    /// Soak: number of concurrent slow streams
    #[arg(long, default_value_t = 200)]
    streams: usize,
    /// Store: number of sessions to store
    #[arg(long, default_value_t = 10_000)]
    stored: usize,
    /// Passed by `cargo bench`, and not by `cargo test`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Request sizes and concurrency levels, compared with a direct connection and with other proxies
    Peers,
    /// Every dialect pair and repair, relative to baseline Chat
    Wide,
    /// Failures and memory over time
    Soak,
    /// The `sessions` commands, on a session of 5,000 messages
    Sessions,
    /// The admin pages and the API's list endpoints, on a large store
    Store,
}

impl Options {
    fn is_case_selected(&self, case: &str) -> bool {
        self.cases.is_empty() || self.cases.iter().any(|part| case.to_lowercase().contains(&part.to_lowercase()))
    }

    fn round_duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds.unwrap_or(DEFAULT_CASE_SECONDS)) / self.rounds
    }
}

fn main() -> Result<()> {
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let options = Options::parse();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        for table in &options.tables {
            match table {
                Table::Peers => peers::run(&options).await?,
                Table::Wide => wide::run(&options).await?,
                Table::Sessions => sessions::run(&options).await?,
                Table::Soak => soak::run(&options).await?,
                Table::Store => store::run(&options).await?,
            }
        }
        Ok(())
    })
}

fn print_table_header(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn print_row(cells: impl IntoIterator<Item = String>) {
    println!("| {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

fn format_megabytes(size: Option<f64>) -> String {
    size.map_or_else(|| "–".to_owned(), |size| format!("{size:.0} MB"))
}
