//! Formats amounts for the log, the terminal and advice.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount;

use super::Cost;

/// A smaller amount rounds to zero.
const MIN_SHOWN_DOLLARS: f64 = 0.000_05;

impl Cost {
    /// Formats the amount in dollars if `is_priced`, and otherwise in uncached input tokens.
    pub fn format_amount(self, is_priced: bool) -> String {
        if is_priced {
            let sign = if self.dollars <= -MIN_SHOWN_DOLLARS { "-" } else { "" };
            let decimals = if self.dollars.abs() < 1.0 { 4 } else { 2 };
            return format!("{sign}${:.decimals$}", self.dollars.abs());
        }
        let sign = if self.tokens <= -0.5 { "-" } else { "" };
        format!("{sign}{} tokens", HumanCount(self.tokens.abs().round() as u64))
    }
}

/// Displays the amount in tokens, followed by dollars unless they round to zero.
impl Display for Cost {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_amount(false))?;
        if self.dollars.abs() < MIN_SHOWN_DOLLARS { Ok(()) } else { write!(f, " ({})", self.format_amount(true)) }
    }
}
