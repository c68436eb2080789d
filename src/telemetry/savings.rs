//! Formats the savings report that `serve` prints when it stops.

use super::text::GroupedDigits;
use crate::accounting::{Cost, SavingsTotals};
use crate::config::LogFormat;

/// Formats `totals` as one log line, without a line terminator.
pub(super) fn format_savings(totals: &SavingsTotals, format: LogFormat) -> String {
    let mut message = describe_savings(totals);
    if totals.potential_keep_warm_saving.tokens >= 1.0 {
        let saving = totals.potential_keep_warm_saving;
        message += &format!(" --keep-warm would have saved {saving}, net of its pings.");
    }
    if totals.client_requests > 0 {
        message += &describe_spending(totals);
    }
    match format {
        LogFormat::Text => message,
        LogFormat::Json => serde_json::json!({
            "message": message,
            "requests": totals.client_requests,
            "estimated_cost": totals.sent_cost,
            "output_cost": totals.output_cost,
            "estimated_direct_cost": totals.direct_cost,
            "estimated_saving": totals.net_saving(),
            "estimated_reasoning_cost": totals.reasoning_cost,
            "estimated_summary_cost": totals.summary_cost,
            "estimated_ping_cost": totals.ping_cost,
            "estimated_potential_keep_warm_saving": totals.potential_keep_warm_saving,
            "estimated_potential_saving": totals.potential_saving,
        })
        .to_string(),
    }
}

/// Returns a sentence with a leading space.
fn describe_spending(totals: &SavingsTotals) -> String {
    let is_priced = totals.total_cost().dollars > 0.0;
    let [total, input, output] =
        [totals.total_cost(), totals.sent_cost, totals.output_cost].map(|cost| cost.format_amount(is_priced));
    let omission = match totals.unpriced_requests {
        count @ 1.. if is_priced => format!(", not counting {} without a price", format_requests(count)),
        _ => String::new(),
    };
    format!(" The prompts cost {input} and the output {output}, {total} in all{omission}.")
}

fn format_requests(count: u64) -> String {
    format!("{} request{}", GroupedDigits(count), if count == 1 { "" } else { "s" })
}

fn describe_savings(totals: &SavingsTotals) -> String {
    let percent_of_direct = |cost: Cost| (100.0 * cost.get_fraction_of(totals.direct_cost)).round() as i64;
    let (potential_saving, observed) = (totals.potential_saving, format_requests(totals.observed_requests));
    if totals.client_requests == 0 {
        return "No conversation was recorded, so there is no saving to report.".into();
    }
    if totals.observed_requests == totals.client_requests {
        return format!(
            "Observed {observed}. Faithful mode would have saved an estimated {potential_saving}, {}% of the prompts' \
             cost.",
            percent_of_direct(totals.potential_saving),
        );
    }
    let mut sentences = vec![format!(
        "Estimated net saving against going direct, over {}: {}, {}% of the prompts' cost.",
        format_requests(totals.client_requests),
        totals.net_saving(),
        percent_of_direct(totals.net_saving()),
    )];
    let mut expenses = Vec::new();
    for (purpose, cost) in [
        ("restored reasoning", totals.reasoning_cost),
        ("summaries", totals.summary_cost),
        ("keep-warm pings", totals.ping_cost),
    ] {
        if cost.tokens > 0.0 {
            expenses.push(format!("{cost} on {purpose}"));
        }
    }
    if !expenses.is_empty() {
        sentences.push(format!("That is after spending {}.", expenses.join(" and ")));
    }
    if totals.observed_requests > 0 {
        sentences.push(format!("Faithful mode would have saved {potential_saving} on the {observed} only observed."));
    }
    sentences.join(" ")
}
