//! The value of a parsed timestamp, and the test for whether another value is slightly later.

use jiff::civil::Date;

// Durations in nanoseconds.
pub(super) const SECOND: i128 = 1_000_000_000;
pub(super) const MINUTE: i128 = 60 * SECOND;
pub(super) const HOUR: i128 = 60 * MINUTE;
const DAY: i128 = 24 * HOUR;
const MAX_CLOCK_ADVANCE: i128 = 7 * DAY;
/// A time of day that is at most this much later on the next day is assumed to have passed midnight.
const MAX_MIDNIGHT_ROLLOVER: i128 = 12 * HOUR;

/// The years that are assumed for a date without one.
pub(super) const LEAP_YEAR: u64 = 2000;
const COMMON_YEAR: u64 = 2001;

/// One interpretation of a written date. Any field may be absent from the text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PartialDate {
    pub year: Option<u64>,
    pub month: Option<u64>,
    pub day: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ParsedDateTime {
    /// The date interpreted year first (or in its only possible way), day first and month first.
    /// An impossible interpretation is empty.
    pub date_candidates: [PartialDate; 3],
    pub weekday: Option<u8>,
    /// Nanoseconds since midnight.
    pub time_of_day: Option<i128>,
    /// Nanoseconds since the Unix epoch.
    pub unix_time: Option<i128>,
    /// Minutes east of UTC.
    pub utc_offset: Option<i16>,
    /// The text could also be a fraction or a plain number, such as `3/10` or `20270104`.
    pub resembles_number: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimeAdvance {
    LaterTime,
    LaterDate,
    /// The time of day moved backward, and the timestamp has no date that could explain it.
    EarlierTimeOfDay,
}

impl ParsedDateTime {
    pub fn has_date(&self) -> bool {
        self.date_candidates.iter().any(|date| !date.is_empty())
    }

    /// Whether the value, such as "Monday" or `3/10`, needs a label to count as a timestamp.
    pub fn is_ambiguous(&self) -> bool {
        let has_day_or_year = self.date_candidates.iter().any(|date| date.day.is_some() || date.year.is_some());
        self.time_of_day.is_none() && self.unix_time.is_none() && (self.resembles_number || !has_day_or_year)
    }

    /// Returns `None` unless `later` has the same fields and is later by at most `MAX_CLOCK_ADVANCE`.
    /// A bare time of day may also move backward.
    pub fn classify_advance(&self, later: &Self) -> Option<TimeAdvance> {
        let list_fields = |value: &Self| {
            (value.has_date(), value.weekday.is_some(), value.time_of_day.is_some(), value.unix_time.is_some())
        };
        if list_fields(self) != list_fields(later) {
            return None;
        }
        let subtract = |to: Option<i128>, from: Option<i128>| to.zip(from).map_or(0, |(to, from)| to - from);
        let offset_change = MINUTE * subtract(later.utc_offset.map(i128::from), self.utc_offset.map(i128::from));
        let time_change =
            subtract(later.time_of_day, self.time_of_day) + subtract(later.unix_time, self.unix_time) - offset_change;
        // The same instant counts as an advance only if it is written in another time zone.
        let min_advance = if offset_change == 0 { 1 } else { 0 };
        let classify_days = |day_count: i128| {
            let is_in_range = (min_advance..=MAX_CLOCK_ADVANCE).contains(&(day_count * DAY + time_change));
            is_in_range.then_some(if day_count > 0 { TimeAdvance::LaterDate } else { TimeAdvance::LaterTime })
        };
        if self.has_date() {
            let mut date_pairs = self.date_candidates.iter().zip(&later.date_candidates);
            date_pairs.find_map(|(from, to)| classify_days(from.count_days_until(to)?))
        } else if let Some((from, to)) = self.weekday.zip(later.weekday) {
            classify_days((i128::from(to) - i128::from(from)).rem_euclid(7))
        } else if self.time_of_day.is_some() && time_change < 0 {
            let has_passed_midnight = time_change + DAY <= MAX_MIDNIGHT_ROLLOVER;
            Some(if has_passed_midnight { TimeAdvance::LaterTime } else { TimeAdvance::EarlierTimeOfDay })
        } else {
            classify_days(0)
        }
    }
}

impl PartialDate {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns `None` unless both dates have the same fields. The next month counts as one day later.
    fn count_days_until(&self, later: &Self) -> Option<i128> {
        let (from_month, to_month) = (self.month?, later.month?);
        let (from_year, to_year) = match (self.year, later.year) {
            (Some(from_year), Some(to_year)) => (from_year, to_year),
            (None, None) => {
                let has_leap_day = [self, later].iter().any(|date| (date.month, date.day) == (Some(2), Some(29)));
                let year = if has_leap_day { LEAP_YEAR } else { COMMON_YEAR };
                (year, year + u64::from(to_month < from_month))
            }
            _ => return None,
        };
        match (self.day, later.day) {
            (Some(from_day), Some(to_day)) => {
                let from = build_date(from_year, from_month, from_day)?;
                let to = build_date(to_year, to_month, to_day)?;
                Some(to.duration_since(from).as_nanos() / DAY)
            }
            (None, None) => (to_year * 12 + to_month == from_year * 12 + from_month + 1).then_some(1),
            _ => None,
        }
    }
}

/// Returns `None` if the calendar has no such date.
pub(super) fn build_date(year: u64, month: u64, day: u64) -> Option<Date> {
    Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?).ok()
}
