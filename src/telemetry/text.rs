//! Formats numbers and untrusted text for a terminal.

use std::fmt::{self, Display, Formatter, Write};

/// Displays text with control characters, line breaks and bidirectional overrides escaped.
pub(super) struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.0.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return f.write_str(self.0);
        }
        self.0.chars().try_for_each(|c| if matches!(c, ' '..='~') { f.write_char(c) } else { c.escape_debug().fmt(f) })
    }
}

/// Displays a number with thousands separators.
pub(crate) struct GroupedDigits(pub u64);

impl Display for GroupedDigits {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 / 1000 {
            0 => self.0.fmt(f),
            thousands => write!(f, "{},{:03}", Self(thousands), self.0 % 1000),
        }
    }
}

/// Displays items separated by commas.
pub(super) struct CommaSeparated<'a, T>(pub &'a [T]);

impl<T: Display> Display for CommaSeparated<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if index > 0 { ", " } else { "" })?;
        }
        Ok(())
    }
}
