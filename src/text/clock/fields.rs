//! Accumulates the components of one timestamp while it is parsed. Each setter returns `None` if
//! its value is invalid or conflicts with a component that is already set.

use std::ops::RangeInclusive;

use super::datetime::{HOUR, LEAP_YEAR, MINUTE, ParsedDateTime, PartialDate, SECOND, build_date};

/// A four-digit number outside this range is not a year.
pub(super) const PLAUSIBLE_YEARS: RangeInclusive<u64> = 1900..=2699;
const NOON: i128 = 12 * HOUR;

#[derive(Clone, Copy, Default)]
pub(super) struct DateTimeFields {
    /// The components that were parsed as a unit, such as `2027-01-04` or `09:05`.
    pub value: ParsedDateTime,
    /// A date whose fields are separate tokens, such as "4 January 2027".
    pub textual_date: PartialDate,
    /// The weekday that the month's name could also mean: "mar" is March or Tuesday.
    pub month_as_weekday: Option<u8>,
    pub is_pm: Option<bool>,
}

impl DateTimeFields {
    /// Returns the timestamp, or `None` if the components do not form one yet.
    pub fn build_value(&self) -> Option<ParsedDateTime> {
        let Self { mut value, textual_date, .. } = *self;
        let has_time_or_weekday = value.time_of_day.is_some() || value.weekday.is_some();
        let is_complete = match (textual_date.year, textual_date.month, textual_date.day) {
            (None, None, None) => value.has_date() || has_time_or_weekday || value.unix_time.is_some(),
            (_, Some(_), day) => day.is_some() || !has_time_or_weekday,
            (None, None, Some(_)) => value.weekday.is_some(),
            (Some(_), None, _) => false,
        };
        if textual_date.month.is_some() {
            value.date_candidates[0] = textual_date;
        }
        if let Some(is_pm) = self.is_pm {
            value.time_of_day = Some(value.time_of_day? % NOON + i128::from(is_pm) * NOON);
        }
        is_complete.then_some(value)
    }

    /// Prepares to set a month. A month name that is already set is reinterpreted as a weekday.
    pub fn clear_month(&mut self) -> Option<()> {
        if self.textual_date.month.take().is_some() {
            set_once(&mut self.value.weekday, self.month_as_weekday.take()?)?;
        }
        require(!self.value.has_date())
    }

    /// Sets the interpretations of a numeric date, of which at least one must exist in the calendar.
    pub fn set_date_candidates(&mut self, candidates: [PartialDate; 3]) -> Option<()> {
        self.clear_month()?;
        let to_date =
            |date: PartialDate| build_date(date.year.unwrap_or(LEAP_YEAR), date.month?, date.day.unwrap_or(1));
        self.value.date_candidates =
            candidates.map(|date| if to_date(date).is_some() { date } else { PartialDate::default() });
        require(self.textual_date.is_empty() && self.value.has_date())
    }

    pub fn set_date(&mut self, year: u64, month: u64, day: Option<u64>) -> Option<()> {
        require(PLAUSIBLE_YEARS.contains(&year))?;
        let date = PartialDate { year: Some(year), month: Some(month), day };
        self.set_date_candidates([date, PartialDate::default(), PartialDate::default()])
    }

    /// Accepts the hour 24 as midnight, and the second 60 as a leap second.
    pub fn set_time(&mut self, hour: u64, minute: u64, second: u64, nanoseconds: i128) -> Option<()> {
        require(hour <= 24 && minute < 60 && second <= 60)?;
        let whole_seconds = i128::from(hour % 24) * HOUR + i128::from(minute) * MINUTE + i128::from(second) * SECOND;
        set_once(&mut self.value.time_of_day, whole_seconds + nanoseconds)
    }

    pub fn has_date(&self) -> bool {
        self.value.has_date() || self.textual_date.month.is_some() && self.textual_date.day.is_some()
    }
}

/// Sets `field`, and returns `None` if it was already set.
pub(super) fn set_once<T>(field: &mut Option<T>, value: T) -> Option<()> {
    require(field.replace(value).is_none())
}

/// Converts `condition` to an `Option`, so that a parser can fail with `?`.
pub(super) fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
