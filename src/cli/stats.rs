//! `refrain stats`: prints the spending, the saving and the top causes of losses.

use std::io::{self, Write};

use super::explanation::{format_count, format_percent};
use super::sessions::print::{escape_controls, format_quantity, print_table};
use crate::accounting::Cost;
use crate::config::StoreArgs;
use crate::service::{SpendingSummary, StatsGrouping, StatsParams, StatsReport, build_stats_report};
use crate::store::{Store, StoreErrorKind};

const EXAMPLES: &str = "\
Examples:
  refrain stats
  refrain stats --since 7d --by model
  refrain stats --since 2027-01-01 --by user --json";

/// The number of causes in the text output.
const MAX_CAUSES: usize = 5;

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct StatsArgs {
    #[command(flatten)]
    params: StatsParams,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreArgs,
}

pub async fn run(args: StatsArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    let report = match Store::open_existing(&args.store.load_settings()?).await {
        Ok(store) => {
            let result = build_stats_report(&store, &args.params).await;
            store.close().await;
            result?
        }
        Err(error) if error.kind == StoreErrorKind::NotFound => {
            writeln!(io::stderr(), "{error}")?;
            StatsReport { by: args.params.by, ..StatsReport::default() }
        }
        Err(error) => return Err(error.into()),
    };
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?);
    }
    if report.total.requests == 0 {
        return Ok(writeln!(out, "No requests{}.", if report.since.is_some() { " in this period" } else { "" })?);
    }
    print_total(&report.total, out)?;
    if let Some(grouping) = report.by {
        print_groups(&report, grouping, out)?;
    }
    Ok(print_causes(&report, out)?)
}

fn print_total(total: &SpendingSummary, out: &mut dyn Write) -> io::Result<()> {
    let is_priced = total.priced_requests > 0;
    let format_amount = |cost: Cost| cost.format_amount(is_priced);
    let [requests, failed, prompt, output] =
        [total.requests, total.failed_requests, total.prompt_tokens, total.output_tokens].map(format_count);
    writeln!(out, "Requests    {requests}, of which {failed} failed")?;
    let reuse = total.reuse.map_or("cached unknown".into(), |reuse| format!("{} cached", format_percent(reuse)));
    writeln!(out, "Tokens      {prompt} in, {reuse}, {output} out")?;
    let [cost, input, output] = [total.cost, total.input_cost, total.output_cost].map(format_amount);
    writeln!(out, "Spending    {cost}: {input} on input, {output} on output")?;
    let (saving, direct) = (format_amount(total.saving), format_amount(total.direct_input_cost));
    let percent = format_percent(total.saving_fraction);
    writeln!(out, "Saving      about {saving}, {percent} of the {direct} that the input would have cost going direct")?;
    if total.ping_cost.tokens > 0.0 {
        writeln!(out, "Pings       {}, included in the input cost", format_amount(total.ping_cost))?;
    }
    for (flag, saving) in
        [("--mode faithful", total.potential_faithful_saving), ("--keep-warm", total.potential_keep_warm_saving)]
    {
        if saving.tokens >= 1.0 {
            writeln!(out, "Potential   {flag} would have saved about {}", format_amount(saving))?;
        }
    }
    if !is_priced {
        writeln!(out, "Prices      none, so amounts are in uncached input tokens; add a [[price]] to the config file")?;
    } else if total.unpriced_requests > 0 {
        let requests = format_quantity(total.unpriced_requests as usize, "request");
        writeln!(out, "Prices      the dollars omit {requests} without a price; add a [[price]] to the config file")?;
    }
    Ok(())
}

fn print_groups(report: &StatsReport, grouping: StatsGrouping, out: &mut dyn Write) -> io::Result<()> {
    let rows = report.groups.iter().map(|group| {
        let spending = &group.spending;
        let format_amount = |cost: Cost| match spending.requests == spending.failed_requests {
            true => "-".into(),
            false => cost.format_amount(spending.priced_requests > 0),
        };
        [
            escape_controls(group.name.as_deref().unwrap_or("(none)")),
            format_count(spending.requests),
            spending.reuse.map_or("-".into(), format_percent),
            format_amount(spending.input_cost),
            format_amount(spending.output_cost),
            format_amount(spending.cost),
            format!("{} ({})", format_amount(spending.saving), format_percent(spending.saving_fraction)),
        ]
    });
    writeln!(out)?;
    let heading = grouping.to_string().to_uppercase();
    print_table([&heading, "REQUESTS", "CACHED", "INPUT", "OUTPUT", "SPENDING", "SAVING"], rows, out)?;
    match report.total.requests.saturating_sub(report.groups.iter().map(|group| group.spending.requests).sum()) {
        0 => Ok(()),
        count => {
            writeln!(out, "Only the total has {} of an earlier version.", format_quantity(count as usize, "request"))
        }
    }
}

fn print_causes(report: &StatsReport, out: &mut dyn Write) -> io::Result<()> {
    if report.causes.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nTop causes, by what avoiding them would have saved")?;
    for (summary, rank) in report.causes.iter().take(MAX_CAUSES).zip(1..) {
        let (cause, requests) = (summary.cause, format_quantity(summary.requests as usize, "request"));
        let amount = match summary.lost {
            lost if lost.dollars > 0.0 => format!("{} for ", lost.format_amount(true)),
            lost if lost.tokens > 0.0 => format!("the price of {} for ", lost.format_amount(false)),
            _ => String::new(),
        };
        let tokens = format_count(summary.tokens_lost);
        writeln!(out, "{rank:>3}. {cause}: {amount}{tokens} tokens in {requests}; {}", summary.description)?;
        writeln!(out, "     {}", summary.advice)?;
    }
    writeln!(out, "\n`refrain sessions explain ID` names the section of the prompt that is at fault.")
}
