//! Formats numbers, times and phrases for the pages. The templates escape the results.
//!
//! Parameters are `impl Borrow`, because Askama passes some arguments by reference and others by value.

use std::borrow::Borrow;
use std::fmt::Display;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::accounting::{Cost, Loss, UsageTotals};
use crate::telemetry::text::GroupedDigits;

/// A saving of less than this fraction rounds to 0%.
const MIN_SHOWN_FRACTION: f64 = 0.005;
const MINUTES_PER_DAY: i64 = 24 * 60;
const SHORT_ID_CHARS: usize = 8;

pub fn format_count(count: impl Borrow<u64>) -> impl Display {
    GroupedDigits(*count.borrow())
}

pub fn format_usize(count: impl Borrow<usize>) -> impl Display {
    GroupedDigits(*count.borrow() as u64)
}

/// Formats `count` followed by the singular or plural of `noun`.
pub fn format_quantity(count: impl Borrow<u64>, noun: &str) -> String {
    format!("{} {noun}{}", format_count(count.borrow()), if *count.borrow() == 1 { "" } else { "s" })
}

/// Formats a token count with about three significant digits.
pub fn format_tokens(count: impl Borrow<u64>) -> String {
    let count = *count.borrow();
    let (value, unit) = match count {
        ..1000 => return count.to_string(),
        1000..999_500 => (count as f64 / 1e3, 'k'),
        999_500..999_500_000 => (count as f64 / 1e6, 'M'),
        _ => (count as f64 / 1e9, 'B'),
    };
    let decimals = usize::from(value < 99.95);
    format!("{value:.decimals$}{unit}")
}

/// Formats `fraction` as a percentage. A fraction below 1 is never rounded up to 100%.
pub fn format_percent(fraction: impl Borrow<f64>) -> String {
    let fraction = *fraction.borrow();
    format!("{:.0}%", if fraction < 1.0 { (fraction * 100.0).min(99.0) } else { fraction * 100.0 })
}

/// Formats `cost` in dollars if `is_priced`, and otherwise in uncached input tokens.
pub fn format_cost(cost: impl Borrow<Cost>, is_priced: impl Borrow<bool>) -> String {
    let Cost { tokens, dollars } = *cost.borrow();
    // The narrow space separates the minus sign from a preceding ≈.
    let format_sign = |is_negative| if is_negative { "\u{202f}−" } else { "" };
    if !is_priced.borrow() {
        return format!("{}{} tokens", format_sign(tokens <= -0.5), format_tokens(tokens.abs().round() as u64));
    }
    let sign = format_sign(dollars < 0.0);
    match dollars.abs() {
        ..0.000_05 => "$0".into(),
        magnitude @ ..0.1 => format!("{sign}${magnitude:.4}"),
        magnitude @ ..1000.0 => format!("{sign}${magnitude:.2}"),
        magnitude => format!("{sign}${}", format_count(magnitude.round() as u64)),
    }
}

pub fn format_loss(loss: impl Borrow<Loss>) -> String {
    let loss = loss.borrow();
    match loss.cost.tokens > 0.0 {
        _ if loss.is_zero() => "none".into(),
        true => format!("≈{}", format_cost(loss.cost, loss.cost.dollars > 0.0)),
        false => format!("≈{} tokens", format_tokens(loss.tokens)),
    }
}

pub fn format_total_loss(totals: &UsageTotals) -> String {
    format_loss(Loss::from_totals(totals, None))
}

/// Formats the reported cache reuse or, if there is none, the estimate prefixed with ≈.
pub fn format_reuse(totals: &UsageTotals) -> String {
    match (totals.reported_reuse(), totals.estimated_reuse()) {
        (Some(reported), _) => format_percent(reported),
        (None, Some(estimated)) => format!("≈{}", format_percent(estimated)),
        (None, None) => "–".into(),
    }
}

pub fn format_saving(totals: &UsageTotals) -> String {
    if totals.net_saving().tokens.abs() < 0.5 {
        "none".into()
    } else {
        format!("≈{}", format_cost(totals.net_saving(), totals.is_priced()))
    }
}

/// Formats the cost of input and output. It is prefixed with ≈ if the upstream did not report every request's usage.
pub fn format_spending(totals: &UsageTotals) -> String {
    let is_estimate = totals.reported_requests < totals.priced_requests + totals.unpriced_requests;
    format!("{}{}", if is_estimate { "≈" } else { "" }, format_cost(totals.total_cost(), totals.is_priced()))
}

/// Describes how the estimated cost compares with the direct cost.
pub fn describe_saving(totals: &UsageTotals) -> String {
    let fraction = totals.saving_fraction();
    if fraction >= MIN_SHOWN_FRACTION {
        format!("input cost {} less than going direct", format_percent(fraction))
    } else if fraction < -MIN_SHOWN_FRACTION {
        format!("input cost {} more than going direct", format_percent(-fraction))
    } else {
        "input cost the same as going direct".into()
    }
}

/// Formats `timestamp` in the system time zone, with the `strftime` pattern `format`.
pub fn format_time(timestamp: impl Borrow<Timestamp>, format: &str) -> String {
    timestamp.borrow().to_zoned_datetime(TimeZone::system()).strftime(format).to_string()
}

pub fn format_date_time(timestamp: impl Borrow<Timestamp>) -> String {
    format_time(timestamp, "%-d %b %Y, %H:%M:%S %Z")
}

/// Formats `timestamp` relative to now, or as a date if it is at least a day old.
pub fn format_age(timestamp: impl Borrow<Timestamp>) -> String {
    match Timestamp::now().duration_since(*timestamp.borrow()).as_mins() {
        ..1 => "just now".into(),
        minutes @ 1..60 => format!("{minutes} min ago"),
        minutes @ 60..MINUTES_PER_DAY => format!("{} h ago", minutes / 60),
        _ => format_time(timestamp, "%-d %b %Y"),
    }
}

pub fn shorten_id(id: impl Display) -> String {
    format!("{:.SHORT_ID_CHARS$}", id.to_string())
}

pub fn format_title(title: &str) -> &str {
    if title.is_empty() { "Untitled session" } else { title }
}

/// Capitalizes the first letter of `phrase`, unless it starts with the lowercase name "refrain".
pub fn capitalize(phrase: &str) -> String {
    let mut characters = phrase.chars();
    match characters.next() {
        Some(first) if !phrase.starts_with("refrain") => first.to_uppercase().chain(characters).collect(),
        _ => phrase.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_about_three_digits() {
        let formatted = [0, 999, 1000, 99_949, 99_950, 999_499, 999_500, 12_340_000_000].map(format_tokens);
        assert_eq!(formatted, ["0", "999", "1.0k", "99.9k", "100k", "999k", "1.0M", "12.3B"]);
        assert_eq!([0.0, 0.996, 1.0, 2.5].map(format_percent), ["0%", "99%", "100%", "250%"]);
    }

    #[test]
    fn saving_is_signed_and_in_dollars_if_any_request_is_priced() {
        let build_cost = |tokens: f64| Cost { tokens, dollars: tokens * 3e-6 };
        let totals = UsageTotals {
            requests: 2,
            priced_requests: 1,
            direct_cost: build_cost(10e3),
            sent_cost: build_cost(12e3),
            ..UsageTotals::default()
        };
        assert_eq!(format_saving(&totals), "≈\u{202f}−$0.0060");
        assert_eq!(describe_saving(&totals), "input cost 20% more than going direct");
        assert_eq!(format_saving(&UsageTotals { priced_requests: 0, ..totals }), "≈\u{202f}−2.0k tokens");
    }

    #[test]
    fn only_estimated_reuse_is_marked_as_approximate() {
        let estimated =
            UsageTotals { estimated_prompt_tokens: 100, estimated_cached_tokens: 80, ..UsageTotals::default() };
        assert_eq!(format_reuse(&estimated), "≈80%");
        assert_eq!(format_reuse(&UsageTotals { measured_prompt_tokens: 100, cached_tokens: 0, ..estimated }), "0%");
        assert_eq!(format_reuse(&UsageTotals::default()), "–");
    }
}
