//! `refrain replay`: shows what refrain would do with recorded requests.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::explanation::{ExplanationPrinter, format_count, format_percent};
use crate::accounting::Cost;
use crate::config::{ProjectionArgs, ServerSettings, load_profile};
use crate::explain::{Explanation, ExplanationTotals};
use crate::profile::{GENERIC_PROFILE, Profile};
use crate::replay::{RefusedRequest, read_trace, replay_trace};
use crate::transcript::Mode;

const EXAMPLES: &str = "\
Examples:
  refrain replay requests.jsonl
  refrain replay requests.jsonl.zst --profile anthropic --mode faithful
  refrain replay requests.jsonl --profile anthropic --mode faithful --keep-warm
  refrain replay requests.jsonl --min-reuse 0.85       Fail a CI job when an agent breaks its cache
  refrain sessions export last --trace | refrain replay -";

const MODES: [Mode; 3] = [Mode::Observe, Mode::Faithful, Mode::Economy];

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file with one request on each line, plain or .gz, .xz or .zst; `-` is standard input
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// The provider whose cache and prices apply; `generic` has a perfect cache that never expires
    #[arg(long, value_name = "NAME|FILE", default_value = GENERIC_PROFILE)]
    profile: String,
    /// The mode to explain and to check; `observe` leaves the requests as the client sent them
    #[arg(long, default_value = "observe", ignore_case = true, value_parser = build_mode_parser())]
    mode: Mode,
    /// Fail if a trace reads less of its prompts from the cache, as in 0.85 or 85%, or has a refused request
    #[arg(long, value_name = "SHARE", value_parser = parse_fraction)]
    min_reuse: Option<f64>,
    /// Show every request and every diff
    #[arg(long)]
    all: bool,
    /// Print one line of JSON for each trace
    #[arg(long)]
    json: bool,
    /// The config file of `serve`, for its prices and its repair settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    projection: ProjectionArgs,
}

#[derive(Serialize)]
struct ReplayReport<'a> {
    trace: String,
    profile: &'a str,
    mode: Mode,
    requests: usize,
    /// The number of records whose request failed, or went to another path.
    skipped: usize,
    /// The requests that refrain would refuse in `faithful` mode.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    refused: Vec<RefusedRequest>,
    /// The reuse in `mode`, which `--min-reuse` checks.
    reuse: f64,
    direct: ModeTotals,
    faithful: ModeTotals,
    economy: ModeTotals,
    explanation: Explanation,
}

#[derive(Clone, Copy, Default, Serialize)]
struct ModeTotals {
    reuse: f64,
    tokens: u64,
    breaks: usize,
    tokens_lost: u64,
    cost: Cost,
}

pub async fn run(args: Args, output: &mut dyn Write) -> anyhow::Result<()> {
    let profile = load_profile(&args.profile)?;
    let mut failed_checks = Vec::new();
    let mut write_result = Ok(());
    for (index, path) in args.traces.iter().enumerate() {
        let report = replay_in_each_mode(path, &profile, &args).await?;
        if let Some(min_reuse) = args.min_reuse.filter(|&min_reuse| report.reuse < min_reuse) {
            failed_checks.push(format!("{path:?} reuses {:.4} of its prompts, less than {min_reuse}", report.reuse));
        }
        if let Some(refusal) = report.refused.first().filter(|_| args.min_reuse.is_some()) {
            let (count, line) =
                (super::sessions::print::format_quantity(report.refused.len(), "request"), refusal.line);
            failed_checks.push(format!("refrain would refuse {count} of {path:?}, the first on line {line}"));
        }
        // A closed pipe, as after `head`, must not turn a failed check into a pass.
        write_result = write_result.and_then(|()| match args.json {
            true => writeln!(output, "{}", serde_json::to_string(&report)?),
            false => print_report(&report, index == 0, args.all, output),
        });
    }
    if !failed_checks.is_empty() {
        bail!(failed_checks.join("; "));
    }
    Ok(write_result?)
}

async fn replay_in_each_mode<'a>(
    path: &Path,
    profile: &'a Arc<Profile>,
    args: &Args,
) -> anyhow::Result<ReplayReport<'a>> {
    let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    progress.set_style(ProgressStyle::with_template("reading: {human_pos} requests")?);
    let trace = read_trace(path, || progress.inc(1))?;

    progress.set_style(ProgressStyle::with_template("{msg:8} {bar:30} {human_pos}/{human_len} requests")?);
    progress.set_length(trace.count_requests() as u64);
    let (mut totals_by_mode, mut explanation, mut refused) =
        ([ModeTotals::default(); 3], Explanation::default(), Vec::new());
    for (totals, mode) in totals_by_mode.iter_mut().zip(MODES) {
        progress.reset();
        progress.set_message(mode.to_string());
        let settings =
            ServerSettings::for_simulation(profile.clone(), mode, args.projection.clone(), args.config.as_deref())?;
        let result = replay_trace(&trace, settings, mode == args.mode, || progress.inc(1)).await?;
        *totals = ModeTotals::from(&result.explanation.totals);
        if mode == Mode::Faithful {
            refused = result.refusals;
        }
        if mode == args.mode {
            explanation = result.explanation;
        }
    }
    let [direct, faithful, economy] = totals_by_mode;
    Ok(ReplayReport {
        trace: path.to_string_lossy().into_owned(),
        profile: &profile.name,
        mode: args.mode,
        requests: trace.count_requests(),
        skipped: trace.skipped_count,
        refused,
        reuse: explanation.totals.breakdown.reuse(),
        direct,
        faithful,
        economy,
        explanation,
    })
}

impl From<&ExplanationTotals> for ModeTotals {
    fn from(totals: &ExplanationTotals) -> Self {
        let tokens = totals.breakdown;
        Self {
            reuse: tokens.reuse(),
            tokens: tokens.total(),
            breaks: totals.break_count,
            tokens_lost: tokens.lost,
            cost: totals.cost,
        }
    }
}

fn print_report(report: &ReplayReport, is_first: bool, show_all: bool, output: &mut dyn Write) -> std::io::Result<()> {
    let ReplayReport { trace, profile, mode, explanation, direct, .. } = report;
    if !is_first {
        writeln!(output)?;
    }
    let mode_description = if *mode == Mode::Observe { "as the client sent them".into() } else { format!("in {mode}") };
    let request_count = super::sessions::print::format_quantity(report.requests, "request");
    let mut printer = ExplanationPrinter::new(output, show_all);
    printer.print_heading(&format!("{trace}: {request_count} {mode_description}, profile {profile}"))?;
    if report.skipped > 0 {
        printer.print_heading(&format!(
            "Skipped, as failed or for another path: {}",
            format_count(report.skipped as u64)
        ))?;
    }
    printer.print_requests(explanation)?;
    printer.print_causes(explanation)?;

    writeln!(
        output,
        "\n{:10}{:>7}{:>8}{:>13}{:>18}{:>16}",
        "Estimate", "reuse", "breaks", "tokens lost", "input cost", "against direct"
    )?;
    for (name, totals) in [("direct", direct), ("faithful", &report.faithful), ("economy", &report.economy)] {
        let (reuse, tokens_lost) = (format_percent(totals.reuse), format_count(totals.tokens_lost));
        let cost = totals.cost.format_amount(explanation.totals.is_priced);
        let ratio = if direct.cost.tokens > 0.0 { totals.cost.get_fraction_of(direct.cost) } else { 1.0 };
        // `direct` includes the refused requests and the other rows do not, so a ratio would overstate the saving.
        let is_comparable = name == "direct" || report.refused.is_empty();
        let ratio = if is_comparable { format!("{ratio:.2}×") } else { "n/a".into() };
        writeln!(output, "{name:10}{reuse:>7}{:>8}{tokens_lost:>13}{cost:>18}{ratio:>16}", totals.breaks)?;
    }
    ExplanationPrinter::new(output, show_all).print_keep_warm_totals(&explanation.totals)?;
    if let Some(RefusedRequest { line, status, message }) = report.refused.first() {
        let refused_count = super::sessions::print::format_quantity(report.refused.len(), "request");
        writeln!(output, "\nThe costs of faithful and economy leave out {refused_count} that refrain would refuse.")?;
        writeln!(output, "The first is on line {line}, with status {status}: {message:?}")?;
    }
    Ok(())
}

fn build_mode_parser() -> impl clap::builder::TypedValueParser<Value = Mode> {
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    PossibleValuesParser::new(<Mode as strum::VariantNames>::VARIANTS).try_map(|name| name.parse::<Mode>())
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    let (number, divisor) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let fraction = number.trim().parse::<f64>().map(|number| number / divisor);
    fraction
        .ok()
        .filter(|fraction| (0.0..=1.0).contains(fraction))
        .ok_or("expected a share from 0 to 1, or from 0% to 100%")
}
