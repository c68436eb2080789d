//! Writes the log line of one request, as a sentence or as JSON fields.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::text::{CommaSeparated, Escaped, GroupedDigits};
use super::{CLIENT_CLOSED_REQUEST, MAX_MODEL_NAME_BYTES, RequestOutcome};
use crate::accounting::RequestCost;
use crate::config::LogFormat;
use crate::transcript::{Cause, FinishStatus};

/// Logs at the warning or info level. `tracing` requires a constant level at each call site.
macro_rules! log_at {
    ($is_error:expr, $($event:tt)*) => {
        if $is_error { tracing::warn!($($event)*) } else { tracing::info!($($event)*) }
    };
}

pub(super) fn log_request(format: LogFormat, outcome: &RequestOutcome, cost: Option<&RequestCost>) {
    let is_error = outcome.status >= 400 && outcome.status != CLIENT_CLOSED_REQUEST;
    if format == LogFormat::Text {
        return log_at!(is_error, "{}", TextLogLine { outcome, cost });
    }
    let to_millis = |duration: Duration| duration.as_micros() as f64 / 1e3;
    let cache_break = cost.and_then(|cost| cost.turn.report.cache_break);
    let repairs = cost.map(|cost| &cost.turn.report.repairs[..]).filter(|repairs| !repairs.is_empty());
    let priced = cost.filter(|cost| cost.is_priced());
    let observed = cost.filter(|cost| cost.is_observed());
    log_at!(
        is_error,
        session = outcome.recorded_turn.as_ref().map(|(session, _)| display(session)),
        user = get_user(outcome),
        route = outcome.route,
        endpoint = get_endpoint(outcome),
        profile = outcome.profile,
        dialect = %outcome.dialect,
        model = %format_model(outcome),
        mode = cost.map(|cost| display(cost.turn.target.mode)),
        relation = outcome.recorded_turn.as_ref().map(|(_, turn)| display(turn.lineage.to_kind())),
        status = outcome.status,
        ending = outcome.finish_status.map(display),
        prompt_tokens = outcome.usage.prompt_tokens,
        cached_tokens = outcome.usage.cached_tokens,
        output_tokens = outcome.usage.output_tokens,
        cost_dollars = priced.map(|cost| cost.billed_total().dollars),
        estimated_prompt_tokens = cost.map(|cost| cost.sent_estimate.prompt_tokens),
        estimated_cached_tokens = cost.map(|cost| cost.sent_estimate.cached_tokens),
        repairs = repairs.filter(|_| observed.is_none()).map(|repairs| display(CommaSeparated(repairs))),
        potential_repairs = repairs.filter(|_| observed.is_some()).map(|repairs| display(CommaSeparated(repairs))),
        break_cause = cache_break.map(|cache_break| display(cache_break.cause)),
        break_place = cache_break.map(|cache_break| display(cache_break.position)),
        estimated_lost_tokens = cache_break.map(|cache_break| cache_break.tokens_lost),
        estimated_saving_tokens = cost.map(|cost| cost.net_saving().tokens.round() as i64),
        estimated_saving_dollars = priced.map(|cost| cost.net_saving().dollars),
        estimated_potential_saving_tokens = observed.map(|cost| cost.potential_saving.tokens.round() as i64),
        overhead_ms = to_millis(outcome.overhead),
        first_byte_ms = outcome.time_to_first_byte.map(to_millis),
        duration_ms = to_millis(outcome.duration),
        "request"
    );
}

/// Returns the endpoint of the last attempt, if the request could have gone to several.
fn get_endpoint(outcome: &RequestOutcome) -> Option<&str> {
    outcome.recorded_turn.as_ref()?.1.target.endpoint.as_deref()
}

fn get_user(outcome: &RequestOutcome) -> Option<&str> {
    outcome.recorded_turn.as_ref()?.1.report.user.as_deref()
}

fn format_model(outcome: &RequestOutcome) -> Escaped<'_> {
    match &outcome.model[..outcome.model.floor_char_boundary(MAX_MODEL_NAME_BYTES)] {
        "" => Escaped("-"),
        name => Escaped(name),
    }
}

pub(super) struct TextLogLine<'a> {
    pub outcome: &'a RequestOutcome,
    pub cost: Option<&'a RequestCost<'a>>,
}

impl Display for TextLogLine<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let outcome = self.outcome;
        match &outcome.recorded_turn {
            Some((session, _)) => write!(f, "{:08x}", session.0.as_fields().0)?,
            None => f.write_str("--------")?,
        }
        write!(f, " {}", format_model(outcome))?;
        if let Some(endpoint) = get_endpoint(outcome) {
            write!(f, " at {endpoint}")?;
        }
        if let Some(user) = get_user(outcome) {
            write!(f, " for {}", Escaped(user))?;
        }
        f.write_str(": ")?;
        match outcome.status {
            _ if outcome.is_success() => self.write_token_counts(f)?,
            CLIENT_CLOSED_REQUEST => f.write_str("the client hung up")?,
            status => write!(f, "status {status}")?,
        }
        if let Some(cost) = self.cost.filter(|cost| cost.is_priced()) {
            let estimate_mark = if cost.usage.prompt_tokens.is_some() { "" } else { "~" };
            write!(f, ", {estimate_mark}{}", cost.billed_total().format_amount(true))?;
        }
        match outcome.duration.as_millis() {
            millis @ ..1000 => write!(f, ", {millis} ms")?,
            millis => write!(f, ", {}.{} s", millis / 1000, millis % 1000 / 100)?,
        }
        if outcome.finish_status == Some(FinishStatus::Partial) {
            f.write_str("; the reply broke off")?;
        }
        if outcome.is_ping() {
            f.write_str("; a keep-warm ping")?;
        } else if outcome.is_success() && outcome.recorded_turn.is_some() && outcome.finish_status.is_none() {
            f.write_str("; the response had no content")?;
        }
        self.cost.map_or(Ok(()), |cost| write_cache_details(cost, f))
    }
}

impl TextLogLine<'_> {
    fn write_token_counts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let usage = &self.outcome.usage;
        // Rounds down, so that 100% is shown only if every token was cached.
        let to_percent = |part: u64, total: u64| (part.saturating_mul(100) / total.max(1)).min(100);
        let estimate = self.cost.map(|cost| (cost.sent_estimate.prompt_tokens, cost.sent_estimate.cached_tokens));
        match (usage.prompt_tokens, estimate) {
            (Some(prompt), _) => write!(f, "{} in, ", GroupedDigits(prompt))?,
            (None, Some((prompt, _))) => write!(f, "~{} in, ", GroupedDigits(prompt))?,
            (None, None) => {}
        }
        match (usage.prompt_tokens.zip(usage.cached_tokens), estimate) {
            (Some((prompt, cached)), _) => write!(f, "{}% cached", to_percent(cached, prompt))?,
            (None, Some((prompt, cached))) => write!(f, "cached unknown (~{}% expected)", to_percent(cached, prompt))?,
            (None, None) => f.write_str("cached unknown")?,
        }
        usage.output_tokens.map_or(Ok(()), |output| write!(f, ", {} out", GroupedDigits(output)))
    }
}

fn write_cache_details(cost: &RequestCost, f: &mut Formatter<'_>) -> fmt::Result {
    let report = &cost.turn.report;
    if cost.is_summary() {
        f.write_str("; refrain's own request for a summary")?;
    }
    if !cost.applied_repairs().is_empty() {
        write!(f, "; repaired {}", CommaSeparated(cost.applied_repairs()))?;
    }
    if let Some(cache_break) = report.cache_break {
        let is_first_request = cost.get_break_cause() == Some(Cause::BetweenConversations);
        let scope = if is_first_request { " between conversations" } else { "" };
        write!(f, "; break{scope} at {}: {}", cache_break.position, cache_break.cause)?;
        if cache_break.tokens_lost > 0 {
            write!(f, ", ~{} tokens lost", GroupedDigits(cache_break.tokens_lost))?;
        }
    }
    for (tokens, reason) in [(cost.misses.expired, "had expired"), (cost.misses.provider, "missed by the provider")] {
        if tokens > 0 {
            write!(f, "; ~{} tokens {reason}", GroupedDigits(tokens))?;
        }
    }
    if cost.is_observed() && !report.repairs.is_empty() {
        write!(f, "; faithful would repair {}", CommaSeparated(&report.repairs))?;
    }
    if cost.potential_saving.tokens >= 1.0 {
        write!(f, "; could save ~{}", cost.potential_saving)?;
    }
    Ok(())
}
