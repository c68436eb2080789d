//! Prints an explanation as text for a terminal.

use std::io::{self, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
use jiff::Timestamp;

use super::sessions::print::escape_controls;
use crate::accounting::{Cost, TokenBreakdown};
use crate::explain::{
    self, CacheOutcome, ChangeEffect, DiffLineKind, Explanation, ExplanationTotals, Finding, RequestExplanation,
};
use crate::transcript::{FinishStatus, Mode, TurnKind};

const BAR_WIDTH: u64 = 20;
/// The number of consecutive similar requests that are printed before the rest are collapsed into one row.
const MAX_SIMILAR_REQUESTS: usize = 2;
/// The maximum number of request numbers that are listed for one cause.
const MAX_LISTED_REQUESTS: usize = 8;
const INDENT: &str = "          ";

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GREEN: Style = AnsiColor::Green.on_default();
const CYAN: Style = AnsiColor::Cyan.on_default();
const RED: Style = AnsiColor::Red.on_default();
const BAR_SEGMENTS: [(&str, &str, Style); 4] =
    [("█", "cached", GREEN), ("▓", "repaired", CYAN), ("x", "lost", RED), ("·", "new", DIM)];

pub struct ExplanationPrinter<'a> {
    out: &'a mut dyn Write,
    use_color: bool,
    /// Whether to print every request and diff, without collapsing any.
    show_all: bool,
}

impl<'a> ExplanationPrinter<'a> {
    pub fn new(out: &'a mut dyn Write, show_all: bool) -> Self {
        let use_color = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { out, use_color, show_all }
    }

    pub fn print_heading(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "{}", self.apply_style(BOLD, text))
    }

    pub fn print_requests(&mut self, explanation: &Explanation) -> io::Result<()> {
        let legend = BAR_SEGMENTS.map(|(symbol, name, style)| format!("{} {name}", self.apply_style(style, symbol)));
        writeln!(self.out, "Token counts are estimates: {}\n", legend.join("  "))?;
        let reported = if explanation.totals.reported_prompt_tokens > 0 { "  reported" } else { "" };
        let titles = format!("{:>9} {:>8}  {:19}{:>10}  {:20} expected{reported}", "request", "time", "", "tokens", "");
        writeln!(self.out, "{}", self.apply_style(DIM, &titles))?;

        let start = explanation.requests.first().map(|request| request.timestamp).unwrap_or_default();
        let (mut model, mut endpoint) = (None, None);
        for group in explanation.requests.chunk_by(is_similar) {
            let shown_count = match group {
                _ if self.show_all => group.len(),
                [first, ..] if is_clean_continuation(first) => 0,
                _ => MAX_SIMILAR_REQUESTS,
            };
            // Collapsing a single request would save no line.
            let (expanded, collapsed) =
                group.split_at(if group.len() <= shown_count + 1 { group.len() } else { shown_count });
            for request in expanded {
                let kind = match request.parent.filter(|parent| !request.is_retry && parent + 1 != request.number) {
                    Some(parent) => format!("{} of {parent}", request.describe_relation()),
                    None => request.describe_relation().into(),
                };
                self.print_row(std::slice::from_ref(request), &kind, start)?;
                if model.replace(&request.model) != Some(&request.model) && !request.model.is_empty() {
                    self.print_detail(DIM, &format!("model {}", request.model))?;
                }
                if let Some(url) = request.endpoint.as_ref().filter(|url| endpoint.replace(*url) != Some(*url)) {
                    self.print_detail(DIM, &format!("endpoint {url}"))?;
                }
                self.print_details(request)?;
            }
            let label = if expanded.is_empty() { "clean" } else { "more like it" };
            self.print_row(collapsed, &format!("{} {label}", collapsed.len()), start)?;
        }
        Ok(())
    }

    pub fn print_causes(&mut self, explanation: &Explanation) -> io::Result<()> {
        let priced = explanation.totals.is_priced;
        if !explanation.causes.is_empty() {
            writeln!(self.out)?;
            self.print_heading(if priced { "Causes, by money lost" } else { "Causes, by cost in tokens" })?;
        }
        for (cause_totals, rank) in explanation.causes.iter().zip(1..) {
            let format_amount = |tokens, cost: Cost, verb| {
                let dollars = if priced { format!(" ({})", cost.format_amount(true)) } else { String::new() };
                if tokens > 0 { format!("; {} tokens {verb}{dollars}", format_count(tokens)) } else { String::new() }
            };
            let lost = format_amount(cause_totals.tokens_lost, cause_totals.lost_cost, "lost");
            let saved = format_amount(cause_totals.tokens_saved, cause_totals.saved_cost, "saved");
            let numbers: Vec<_> =
                cause_totals.request_numbers.iter().take(MAX_LISTED_REQUESTS).map(ToString::to_string).collect();
            let omitted_count = cause_totals.request_numbers.len() - numbers.len();
            let omitted_suffix = if omitted_count > 0 { format!(" and {omitted_count} more") } else { String::new() };
            let cause = self.apply_style(BOLD, cause_totals.cause.into());
            writeln!(self.out, "{rank:>3}. {cause} at {}{omitted_suffix}{lost}{saved}", numbers.join(", "))?;
            writeln!(self.out, "     {}", self.apply_style(PLAIN, &cause_totals.advice))?;
        }
        Ok(())
    }

    pub fn print_totals(&mut self, totals: &ExplanationTotals) -> io::Result<()> {
        let reported = match totals.reported_prompt_tokens {
            0 => "not reported".into(),
            prompt => format!("{} reported", format_percent(totals.reported_cached_tokens as f64 / prompt as f64)),
        };
        writeln!(self.out, "\nReuse       {} expected, {reported}", format_percent(totals.breakdown.reuse()))?;
        let [changed, expired, provider] =
            [totals.misses.changed, totals.misses.expired, totals.misses.provider].map(format_count);
        writeln!(self.out, "Lost        {changed} tokens to changes, {expired} to expiry, {provider} at the provider")?;
        let [cost, direct] = [totals.cost, totals.direct_cost].map(|cost| cost.format_amount(totals.is_priced));
        writeln!(self.out, "Input cost  about {cost}, against {direct} going direct")?;
        writeln!(self.out, "Output cost {}", totals.output_cost.format_amount(totals.is_priced))?;
        self.print_keep_warm_totals(totals)
    }

    pub fn print_keep_warm_totals(&mut self, totals: &ExplanationTotals) -> io::Result<()> {
        if totals.ping_count > 0 {
            let (count, cost) =
                (format_count(totals.ping_count as u64), totals.ping_cost.format_amount(totals.is_priced));
            writeln!(self.out, "Pings       {count}, for {cost}, included in the input cost")?;
        }
        let saving = totals.potential_keep_warm_saving;
        if saving.tokens.abs() >= 1.0 {
            let amount = (saving * saving.tokens.signum()).format_amount(totals.is_priced);
            let effect = if saving.tokens > 0.0 { format!("saved {amount}") } else { format!("cost {amount} more") };
            writeln!(self.out, "Keep-warm   --keep-warm would have {effect}, pings included")?;
        }
        Ok(())
    }

    /// Prints one row with the sums of `requests`.
    fn print_row(&mut self, requests: &[RequestExplanation], kind: &str, start: Timestamp) -> io::Result<()> {
        let (Some(first), Some(last)) = (requests.first(), requests.last()) else { return Ok(()) };
        let numbers =
            if requests.len() > 1 { format!("{}-{}", first.number, last.number) } else { first.number.to_string() };
        let seconds = first.timestamp.duration_since(start).as_secs().max(0);
        let time = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        if !requests.iter().any(RequestExplanation::is_billed) {
            return writeln!(self.out, "{numbers:>9} {time:>8}  {kind:19}{:>10}", "no cost");
        }
        let (mut breakdown, mut reported_prompt, mut reported_cached) = (TokenBreakdown::default(), 0.0, 0.0);
        for request in requests {
            breakdown += request.breakdown;
            let (prompt_tokens, cached_tokens) =
                request.usage.prompt_tokens.zip(request.usage.cached_tokens).unwrap_or_default();
            reported_prompt += prompt_tokens as f64;
            reported_cached += cached_tokens as f64;
        }
        let reported = if reported_prompt > 0.0 {
            format!("{:>10}", format_percent(reported_cached / reported_prompt))
        } else {
            String::new()
        };
        let (tokens, bar, reuse) =
            (format_count(breakdown.total()), self.format_bar(breakdown), format_percent(breakdown.reuse()));
        writeln!(self.out, "{numbers:>9} {time:>8}  {kind:19}{tokens:>10}  {bar} {reuse:>8}{reported}")
    }

    fn format_bar(&self, breakdown: TokenBreakdown) -> String {
        let token_counts = [breakdown.cached, breakdown.repaired, breakdown.lost, breakdown.new];
        let (mut bar, mut cumulative_tokens, mut start_column) = (String::new(), 0, 0);
        for (tokens, (symbol, _, style)) in token_counts.into_iter().zip(BAR_SEGMENTS) {
            // Rounding the cumulative sum makes the segments add up to exactly `BAR_WIDTH`.
            cumulative_tokens += tokens;
            let end_column =
                (cumulative_tokens * BAR_WIDTH + breakdown.total() / 2).checked_div(breakdown.total()).unwrap_or(0);
            bar += &self.apply_style(style, &symbol.repeat((end_column - start_column) as usize));
            start_column = end_column;
        }
        bar
    }

    fn print_details(&mut self, request: &RequestExplanation) -> io::Result<()> {
        match &request.failure {
            Some(failure) => self.print_detail(RED, &format!("status {}: {}", failure.status, failure.message))?,
            None if request.reply.is_none() => self.print_detail(DIM, "no reply was recorded")?,
            None => {}
        }
        if !request.is_billed() {
            return Ok(());
        }
        if let Some(nearest) = request.nearest.filter(|_| !request.changes.is_empty()) {
            let session = nearest.session.map(|session| format!("session {session}"));
            let other = nearest.number.map(|number| format!("request {number}")).or(session).unwrap_or_default();
            self.print_detail(DIM, &format!("compared with {other}, the nearest before it"))?;
        }
        request.changes.iter().try_for_each(|finding| self.print_finding(finding))?;
        for (tokens, reason) in [
            (request.misses.expired, "expired: the prefix was the same, but too long unused"),
            (request.misses.provider, "provider miss: the prefix was the same and in time"),
        ] {
            if tokens > 0 {
                self.print_detail(RED, &format!("{reason}; {} tokens lost", format_count(tokens)))?;
            }
        }
        if let Some(pings) = request.describe_pings() {
            let cost = request.sum_ping_cost().format_amount(request.is_priced);
            self.print_detail(CYAN, &format!("followed by {pings}; cost {cost}"))?;
        }
        if request.finish_status == Some(FinishStatus::Partial) {
            self.print_detail(DIM, "the reply broke off")?;
        }
        if request.mode == Mode::Observe {
            if request.repairable_tokens > 0 {
                self.print_detail(
                    CYAN,
                    &format!("faithful would have saved {} tokens", format_count(request.repairable_tokens)),
                )?;
            }
        } else if self.show_all || request.outcome != CacheOutcome::Clean {
            for &repair in &request.repairs {
                self.print_detail(CYAN, &format!("refrain {}", explain::describe_repair(repair)))?;
            }
            for moved in &request.moved_sections {
                self.print_detail(CYAN, &format!("  {}", explain::describe_move(moved)))?;
            }
            for line in request.notes.iter().flat_map(|note| note.lines()).filter(|line| !line.trim().is_empty()) {
                self.print_detail(DIM, &format!("  > {line}"))?;
            }
        }
        if self.show_all || request.outcome != CacheOutcome::Clean {
            let [cost, direct] = [request.cost, request.direct_cost].map(|cost| cost.format_amount(request.is_priced));
            let direct =
                if request.mode == Mode::Observe { String::new() } else { format!(", against {direct} going direct") };
            self.print_detail(
                DIM,
                &format!("{} tokens matched; cost {cost}{direct}", format_count(request.matched_tokens)),
            )?;
        }
        Ok(())
    }

    fn print_finding(&mut self, finding: &Finding) -> io::Result<()> {
        let (label, style) = match finding.effect {
            ChangeEffect::Harmless => ("harmless", DIM),
            ChangeEffect::Repaired => ("repaired", CYAN),
            ChangeEffect::Repairable => ("repairable", RED),
            ChangeEffect::Broke => ("break", RED),
            ChangeEffect::Cold => ("change, with nothing cached,", PLAIN),
        };
        let Finding { position, cause, change_count, .. } = finding;
        let others = if *change_count > 1 { format!(" and {} more", change_count - 1) } else { String::new() };
        let mut text = format!("{label} at {position}{others}: {} [{cause}]", explain::describe_cause(*cause));
        for (tokens, verb) in [(finding.tokens_lost, "lost"), (finding.tokens_saved, "saved")] {
            if tokens > 0 {
                text += &format!("; {} tokens {verb}", format_count(tokens));
            }
        }
        self.print_detail(style, &text)?;
        if let Some(obstacle) = finding.obstacle {
            self.print_detail(DIM, &format!("  not repaired, because {}", explain::describe_obstacle(obstacle)))?;
        }
        let is_shown = self.show_all || finding.effect != ChangeEffect::Harmless;
        for line in finding.diff.iter().filter(|_| is_shown) {
            let style = match line.kind {
                DiffLineKind::Removed => RED,
                DiffLineKind::Added => GREEN,
                DiffLineKind::Remark => DIM,
            };
            self.print_detail(style, &format!("  {} {}", line.kind.symbol(), line.text))?;
        }
        Ok(())
    }

    fn print_detail(&mut self, style: Style, text: &str) -> io::Result<()> {
        writeln!(self.out, "{INDENT}{}", self.apply_style(style, text))
    }

    /// Escapes and styles `text`. All text that comes from a client must be printed through this method.
    fn apply_style(&self, style: Style, text: &str) -> String {
        let text = escape_controls(text);
        if self.use_color && !text.is_empty() { format!("{style}{text}{style:#}") } else { text }
    }
}

/// Whether `request` only appended to its conversation, with no change and no cache miss.
fn is_clean_continuation(request: &RequestExplanation) -> bool {
    request.outcome == CacheOutcome::Clean
        && request.is_billed()
        && request.pings.is_empty()
        && request.changes.is_empty()
        && request.relation == TurnKind::Continuation
}

fn is_similar(left: &RequestExplanation, right: &RequestExplanation) -> bool {
    let get_key = |request: &RequestExplanation| {
        (request.outcome, request.describe_relation(), request.root_number, request.finish_status)
    };
    let get_finding_key = |finding: &Finding| (finding.cause, finding.effect);
    get_key(left) == get_key(right)
        && left.model == right.model
        && left.failure == right.failure
        && left.endpoint == right.endpoint
        && left.pings.is_empty() == right.pings.is_empty()
        && left.changes.iter().map(get_finding_key).eq(right.changes.iter().map(get_finding_key))
}

/// Formats `number` with thousands separators.
pub fn format_count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn format_percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}
