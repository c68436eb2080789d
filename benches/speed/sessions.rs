//! Measures the wall time of each `sessions` command on a long session, including process startup.

use std::time::Instant;

use anyhow::Result;

use crate::agent::{Agent, Workload};
use crate::driver::{Client, median_ms};
use crate::fixture::{Fixture, ProxyKind};
use crate::upstream::UpstreamConfig;
use crate::{KB, Options, print_row, print_table_header};

/// Each step adds a tool call and its result to the session.
const STEP_COUNT: usize = 2500;

/// `ID` is replaced by the id of the long session, and `FILE` holds its export. `delete` removes a fork.
const COMMANDS: [&str; 12] = [
    "list",
    "show ID",
    "grep e ID",
    "export ID",
    "project ID --profile anthropic",
    "project ID --turn 2000",
    "import FILE",
    "checkpoint ID",
    "compact ID",
    "rewind ID last",
    "fork ID",
    "delete last",
];

pub async fn run(options: &Options) -> Result<()> {
    let fixture = Fixture::start(&ProxyKind::refrain(&["--profile", "generic"]), UpstreamConfig::default())?;
    let workload = Workload::with_size(4 * KB);
    let (mut client, mut agent) = (Client::new(fixture.port, workload.dialect), Agent::new(workload));
    for _ in 0..STEP_COUNT {
        client.send_step(&mut agent).await?;
    }
    let sessions: serde_json::Value = serde_json::from_slice(&fixture.run_sessions_command("list --json")?)?;
    let id = sessions[0]["id"].as_str().unwrap_or_default();
    fixture.write_file("FILE", &fixture.run_sessions_command(&format!("export {id}"))?)?;

    print_table_header(&format!("A session of {} messages", sessions[0]["messages"]), &["Command", "Median"]);
    for command in COMMANDS.into_iter().filter(|command| options.is_case_selected(command)) {
        let mut latencies = Vec::new();
        for _ in 0..options.rounds {
            if command.starts_with("delete") {
                fixture.run_sessions_command(&format!("fork {id}"))?;
            }
            let start = Instant::now();
            fixture.run_sessions_command(&command.replace("ID", id))?;
            latencies.push(start.elapsed());
        }
        print_row([format!("`{command}`"), format!("{:.0} ms", median_ms(&latencies))]);
    }
    Ok(())
}
