//! `refrain demo`: runs the real proxy between a scripted agent and a simulated provider.

use std::io::{self, Write};

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Table, presets};

use super::serve;
use crate::demo::{
    self, DemoRunner, KeepWarmResult, ProviderUsage, REQUESTS_PER_RUN, ScenarioResult, SimulatedProvider,
};
use crate::explain::describe_repair;
use crate::service::SessionService;

/// 80 terminal columns, plus the padding of the last table column.
const TABLE_WIDTH: u16 = 82;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  refrain demo --pages")]
pub struct DemoArgs {
    /// Afterwards, serve the admin pages with the demo's sessions until Ctrl-C
    #[arg(long)]
    pages: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: DemoArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    let provider = SimulatedProvider::start().await?;
    let server = serve::start_server(demo::build_settings(&provider)?).await?;
    let sessions = SessionService::new(server.app.store.clone());
    let runner = DemoRunner { provider: &provider, base_url: format!("{}/v1", server.url()), sessions };
    let comparisons = runner.compare_scenarios().await?;
    let keep_warm = demo::run_keep_warm_scenario().await?;
    // The token guards only simulated sessions and expires with the process, so it may go to a pipe.
    let pages = server.format_login_url().filter(|_| args.pages);
    if args.pages {
        runner.run_showcase_session().await?;
    }

    let interrupted = async { if args.pages { tokio::signal::ctrl_c().await } else { Ok(()) } };
    let printed = async {
        if args.json {
            let report = serde_json::json!({"provider": "simulated", "scenarios": comparisons, "keep_warm": keep_warm, "pages": pages});
            writeln!(out, "{report:#}")?;
        } else {
            print_report(&comparisons, &keep_warm, pages.as_deref(), out)?;
        }
        out.flush()
    };
    // `interrupted` is polled first, so that the Ctrl-C handler is installed before the report mentions it.
    tokio::try_join!(biased; interrupted, printed)?;
    server.shutdown().await;
    Ok(())
}

fn print_report(
    comparisons: &[ScenarioResult],
    keep_warm: &KeepWarmResult,
    pages: Option<&str>,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(
        out,
        "A scripted agent sent {REQUESTS_PER_RUN} requests directly and {REQUESTS_PER_RUN} through refrain, per habit.\n\
         The provider is simulated: it has a prefix cache, wants its reasoning back, and\n\
         counted these figures itself.\n\n\
         {}\n\n\
         Pairs read direct -> through refrain. COST is the input's, relative to direct.",
        build_table(comparisons).trim_fmt()
    )?;
    if let Some(note) = comparisons.iter().find_map(|comparison| comparison.note.as_ref()) {
        writeln!(out, "\nThe model still learns the time. This note went after the newest tool result:\n")?;
        note.lines().try_for_each(|line| writeln!(out, "    {line}"))?;
    }
    let KeepWarmResult { long_pauses, pings, relative_cost } = keep_warm;
    writeln!(
        out,
        "\nAnother agent paused {long_pauses} times for longer than its cache entry's five minutes.\n\
         With --keep-warm it cost {relative_cost:.2}x, including {pings} pings that renewed the entry. That\n\
         is refrain's own estimate, from a replay on a simulated clock."
    )?;
    match pages {
        Some(url) => writeln!(out, "\nThe pages are at {url} until you press Ctrl-C.")?,
        None => writeln!(out, "\nTo see each request in your browser: refrain demo --pages")?,
    }
    writeln!(out, "To put it in front of your own agent: refrain serve")
}

fn build_table(comparisons: &[ScenarioResult]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).set_width(TABLE_WIDTH);
    table.set_header(["THE AGENT", "FAILED", "CACHED", "COST", "WHAT REFRAIN DID"]);
    for comparison in comparisons {
        let ScenarioResult { direct, refrain, .. } = comparison;
        let format_reuse = |usage: &ProviderUsage| format!("{:>2.0}%", usage.cached_fraction() * 100.0);
        table.add_row([
            comparison.description.to_owned(),
            format!("{} -> {}", direct.failed_requests, refrain.failed_requests),
            format!("{} -> {}", format_reuse(direct), format_reuse(refrain)),
            comparison.relative_cost.map_or("-".into(), |cost| format!("{cost:.2}x")),
            describe_actions(comparison),
        ]);
    }
    let last_index = table.column_count() - 1;
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index < last_index {
            column.set_constraint(ColumnConstraint::ContentWidth);
            column.set_cell_alignment(if index == 0 { CellAlignment::Left } else { CellAlignment::Right });
        }
    }
    table
}

fn describe_actions(comparison: &ScenarioResult) -> String {
    let repairs = comparison.repairs.iter().map(|&repair| describe_repair(repair).to_owned());
    let breaks = comparison.breaks.iter().map(|_| "let it through: it was meant".to_owned());
    let actions: Vec<_> = repairs.chain(breaks).collect();
    if actions.is_empty() { "nothing to repair".into() } else { actions.join("; ") }
}
