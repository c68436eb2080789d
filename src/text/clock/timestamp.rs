//! Finds timestamps in tokenized text with a backtracking parser.
//!
//! A timestamp is a sequence of components, such as a numeric date, a month name, a time or a time
//! zone. They may come in any order, each at most once, separated only by connectors and punctuation.

use std::ops::{Range, RangeInclusive};

use super::datetime::{ParsedDateTime, PartialDate, SECOND};
use super::fields::{DateTimeFields, PLAUSIBLE_YEARS, require, set_once};
use crate::text::layout::MAX_ABBREVIATION_CHARS;
use crate::text::vocabulary::{TextToken, TokenKind, WordRole};

const MAX_COMPONENTS: usize = 12;
/// The maximum number of tokens between two components, as in "2027 г., в 15:05".
const MAX_SEPARATOR_TOKENS: usize = 4;
const MAX_FRACTION_DIGITS: usize = 12;
const MAX_ZONE_NAME_WORDS: usize = 12;
const MAX_UTC_OFFSET_HOURS: u64 = 14;
/// The minutes of every UTC offset in use are a multiple of this.
const UTC_OFFSET_STEP_MINUTES: u64 = 15;
/// A two-digit year is relative to this year.
const CENTURY_START: u64 = 2000;
/// Unix times in seconds from 2001 to 2096.
const PLAUSIBLE_UNIX_SECONDS: Range<i128> = 1_000_000_000..4_000_000_000;
const UNIX_SECONDS_DIGITS: usize = 10;
/// The length of `YYYYMMDD`.
const COMPACT_DATE_DIGITS: usize = 8;
const MERIDIEM_ROLES: [WordRole; 2] = [WordRole::Am, WordRole::Pm];

pub(super) struct TimestampMatch {
    pub token_range: Range<usize>,
    pub byte_range: Range<usize>,
    pub value: ParsedDateTime,
}

/// Returns the leftmost longest timestamps in `tokens`.
pub(super) fn find_timestamps(tokens: &[TextToken]) -> Vec<TimestampMatch> {
    let mut timestamps = Vec::new();
    let mut start = 0;
    while start < tokens.len() {
        let parser = TimestampParser { tokens, position: start, fields: DateTimeFields::default() };
        let Some((end, value)) = parser.parse_longest() else {
            start += 1;
            continue;
        };
        let byte_range = tokens[start].offset..tokens[end - 1].range().end;
        timestamps.push(TimestampMatch { token_range: start..end, byte_range, value });
        start = end;
    }
    timestamps
}

/// Returns the parts of `text` before, between and after `timestamps`.
pub(super) fn split_around_timestamps<'a>(text: &'a str, timestamps: &[TimestampMatch]) -> Vec<&'a str> {
    let starts = [0].into_iter().chain(timestamps.iter().map(|timestamp| timestamp.byte_range.end));
    let ends = timestamps.iter().map(|timestamp| timestamp.byte_range.start).chain([text.len()]);
    starts.zip(ends).map(|(start, end)| &text[start..end]).collect()
}

/// A `parse_` method returns `None` on a mismatch and may leave the parser in any state. `try_parse`
/// restores the state.
#[derive(Clone, Copy)]
struct TimestampParser<'a> {
    tokens: &'a [TextToken<'a>],
    /// The index of the next token.
    position: usize,
    fields: DateTimeFields,
}

impl<'a> TimestampParser<'a> {
    /// Returns the end index and the value of the longest timestamp that starts at `position`.
    fn parse_longest(mut self) -> Option<(usize, ParsedDateTime)> {
        self.parse_component()?;
        let mut longest = None;
        for _ in 0..MAX_COMPONENTS {
            if let Some(value) = self.fields.build_value() {
                longest = Some((self.position, value));
            }
            if self.fields.value.unix_time.is_some() || self.try_parse(Self::parse_separated_component).is_none() {
                break;
            }
        }
        longest
    }

    fn parse_separated_component(&mut self) -> Option<()> {
        for _ in 0..=MAX_SEPARATOR_TOKENS {
            if self.parse_component().is_some() {
                return Some(());
            }
            // A period is a separator only after an abbreviation or an ordinal. Otherwise it ends the sentence.
            let previous = self.tokens[self.position - 1];
            let allows_period = if previous.is_word() {
                previous.text.chars().nth(MAX_ABBREVIATION_CHARS).is_none() && !previous.is_time_zone()
            } else {
                self.fields.textual_date.month.is_none() && !self.fields.textual_date.is_empty()
            };
            self.consume_if(|token| {
                token.has_role(WordRole::Connector)
                    || token.is_symbol(",-–/(_@'")
                    || allows_period && token.is_symbol(".")
            })?;
        }
        None
    }

    fn parse_component(&mut self) -> Option<()> {
        let parsers: &[fn(&mut Self) -> Option<()>] = match self.tokens.get(self.position)?.kind {
            TokenKind::Number { .. } => &[
                Self::parse_compact_datetime,
                Self::parse_unix_time,
                Self::parse_time,
                Self::parse_numeric_date,
                Self::parse_time_with_units,
                Self::parse_short_date,
                Self::parse_date_field,
            ],
            TokenKind::Word => &[
                Self::parse_python_constructor,
                Self::parse_go_monotonic_clock,
                Self::parse_time_zone,
                Self::parse_meridiem,
                Self::parse_month,
                Self::parse_weekday,
            ],
            TokenKind::Symbol(_) => &[Self::parse_utc_offset, Self::parse_parenthesized_weekday],
        };
        parsers.iter().find_map(|&parse| self.try_parse(parse))
    }

    /// Runs `parse`, and restores the parser's state if it returns `None`.
    fn try_parse<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut copy = *self;
        let result = parse(&mut copy)?;
        *self = copy;
        Some(result)
    }

    /// Whether `parse` would succeed at `position`.
    fn can_parse<T>(mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> bool {
        parse(&mut self).is_some()
    }

    fn next_matches(&self, predicate: impl FnOnce(&TextToken) -> bool) -> bool {
        self.tokens.get(self.position).is_some_and(predicate)
    }

    fn consume_if(&mut self, predicate: impl FnOnce(&TextToken) -> bool) -> Option<&'a TextToken<'a>> {
        let token = self.tokens.get(self.position).filter(|token| predicate(token))?;
        self.position += 1;
        Some(token)
    }

    fn consume_symbol(&mut self, symbols: &str) -> Option<&'a TextToken<'a>> {
        self.consume_if(|token| token.is_symbol(symbols))
    }

    fn consume_role(&mut self, role: WordRole) -> Option<&'a TextToken<'a>> {
        self.consume_if(|token| token.has_role(role))
    }

    /// Consumes a number whose length is in `digit_counts`. Returns its value and its digit count.
    fn consume_number(&mut self, digit_counts: RangeInclusive<usize>) -> Option<(u64, usize)> {
        let TokenKind::Number { value, digit_count } = self.tokens.get(self.position)?.kind else { return None };
        self.consume_if(|_| digit_counts.contains(&digit_count))?;
        Some((value, digit_count))
    }

    /// Consumes one of `symbols` and then a number, with no space before either.
    fn consume_joined_number(&mut self, symbols: &str, digit_counts: RangeInclusive<usize>) -> Option<(u64, usize)> {
        self.try_parse(|parser| {
            parser.consume_if(|token| token.is_symbol(symbols) && !token.follows_space)?;
            require(parser.next_matches(|token| !token.follows_space))?;
            parser.consume_number(digit_counts)
        })
    }

    /// Consumes an optional decimal fraction and returns it in billionths.
    fn consume_fraction(&mut self, decimal_separators: &str) -> i128 {
        let fraction = self.consume_joined_number(decimal_separators, 1..=MAX_FRACTION_DIGITS);
        fraction.map_or(0, |(value, digit_count)| i128::from(value) * SECOND / 10_i128.pow(digit_count as u32))
    }

    /// Parses `20270104`, `20270104T090000` or `20270104090000`.
    fn parse_compact_datetime(&mut self) -> Option<()> {
        let (value, digit_count) = self.consume_number(COMPACT_DATE_DIGITS..=14)?;
        let time_digit_count = digit_count - COMPACT_DATE_DIGITS;
        require(matches!(time_digit_count, 0 | 4 | 6))?;
        let time_scale = 10_u64.pow(time_digit_count as u32);
        let date = value / time_scale;
        self.fields.set_date(date / 10_000, date / 100 % 100, Some(date % 100))?;
        self.fields.value.resembles_number = true;
        let time = if time_digit_count > 0 {
            Some((value % time_scale, time_digit_count))
        } else {
            self.try_parse(|parser| {
                parser.consume_if(|token| token.text == "T" || token.is_symbol("-_"));
                parser.consume_number(4..=4).or_else(|| parser.consume_number(6..=6))
            })
        };
        let Some((time, time_digit_count)) = time else { return Some(()) };
        let hhmmss = if time_digit_count == 4 { time * 100 } else { time };
        let nanoseconds = self.consume_fraction(".");
        self.fields.set_time(hhmmss / 10_000, hhmmss / 100 % 100, hhmmss % 100, nanoseconds)
    }

    /// Parses a Unix time in seconds, milliseconds, microseconds or nanoseconds.
    fn parse_unix_time(&mut self) -> Option<()> {
        let (value, digit_count) = self.consume_number(UNIX_SECONDS_DIGITS..=19)?;
        let subsecond_digit_count = digit_count - UNIX_SECONDS_DIGITS;
        require(matches!(subsecond_digit_count, 0 | 3 | 6 | 9))?;
        let units_per_second = 10_i128.pow(subsecond_digit_count as u32);
        let nanoseconds = (i128::from(value) * SECOND + self.consume_fraction(".")) / units_per_second;
        let is_first_component = self.fields.build_value().is_none() && self.fields.textual_date.is_empty();
        require(is_first_component && PLAUSIBLE_UNIX_SECONDS.contains(&(nanoseconds / SECOND)))?;
        self.fields.value.unix_time = Some(nanoseconds);
        Some(())
    }

    /// Parses `9:05` or `09:05:07.123`. Also parses `9.05` and `09-05-07` if a date precedes them,
    /// and `9.05` if a unit or a time zone follows.
    fn parse_time(&mut self) -> Option<()> {
        let (hour, _) = self.consume_number(1..=2)?;
        let separator =
            [":", ".", "-"].into_iter().find(|symbol| self.next_matches(|token| token.is_symbol(symbol)))?;
        let (minute, _) = self.consume_joined_number(separator, 2..=2)?;
        let second = self.consume_joined_number(separator, 2..=2).map(|(second, _)| second);
        let nanoseconds = if second.is_some() { self.consume_fraction(".,") } else { 0 };
        let has_suffix = self.next_matches(|token| {
            token.has_role(WordRole::HourUnit) || token.has_any_role(&MERIDIEM_ROLES) || token.is_time_zone()
        });
        let is_followed_by_year = self.can_parse(|parser| parser.consume_joined_number(separator, 4..=4));
        let has_time_context = self.fields.has_date() || has_suffix && separator == ".";
        require(separator == ":" || has_time_context && !is_followed_by_year)?;
        self.consume_role(WordRole::HourUnit);
        if separator == "." {
            // Some locales put a period before the meridiem, as in `9.05. pm`.
            self.try_parse(|parser| {
                parser.consume_symbol(".")?;
                require(parser.next_matches(|token| token.has_any_role(&MERIDIEM_ROLES)))
            });
        }
        self.fields.set_time(hour, minute, second.unwrap_or(0), nanoseconds)
    }

    /// Parses `9h05`, `9 Uhr`, `15時05分07秒` or the number in `3 pm`.
    fn parse_time_with_units(&mut self) -> Option<()> {
        let (hour, _) = self.consume_number(1..=2)?;
        if self.next_matches(|token| token.has_any_role(&MERIDIEM_ROLES)) {
            return self.fields.set_time(hour, 0, 0, 0);
        }
        let hour_unit = self.consume_role(WordRole::HourUnit)?;
        let minute = self.try_parse(|parser| parser.parse_count(WordRole::MinuteUnit));
        let second = self.try_parse(|parser| parser.parse_count(WordRole::SecondUnit));
        // "2h" and "2h 30m" are usually durations.
        let resembles_duration =
            hour_unit.text == "h" && (minute.is_none() || self.tokens[self.position - 1].is_word());
        let follows_date = self.fields.has_date() || self.fields.value.weekday.is_some();
        require(follows_date || !resembles_duration)?;
        self.fields.set_time(hour, minute.unwrap_or(0), second.unwrap_or(0), 0)
    }

    /// Parses a number of minutes or seconds. `unit` is optional after two digits.
    fn parse_count(&mut self, unit: WordRole) -> Option<u64> {
        let (count, digit_count) = self.consume_number(1..=2)?;
        (self.consume_role(unit).is_some() || digit_count == 2).then_some(count)
    }

    /// Parses three numbers in any national order: `2027-01-04`, `1/4/27` or `4. 1. 2027`.
    fn parse_numeric_date(&mut self) -> Option<()> {
        let (first, first_digit_count) = self.consume_number(1..=4)?;
        let separator = self.consume_symbol("-/.")?;
        let has_spaces = self.next_matches(|token| token.follows_space);
        let (second, _) = self.consume_number(1..=2)?;
        self.consume_if(|token| token.kind == separator.kind)?;
        let (third, third_digit_count) = self.consume_number(1..=4)?;
        if first_digit_count == 4 {
            self.consume_if(|token| has_spaces && token.is_symbol("."));
            return self.fields.set_date(first, second, Some(third));
        }
        let build_candidate = |year: u64, month, day| {
            let year = if year < 100 { CENTURY_START + year } else { year };
            PartialDate { year: Some(year), month: Some(month), day: Some(day) }
        };
        // With slashes, a two-digit year first would make `04/01/28` the day after `04/01/27`.
        let allows_year_first = first_digit_count == 2 && (has_spaces || separator.is_symbol("-"));
        let year_first = if allows_year_first { build_candidate(first, second, third) } else { PartialDate::default() };
        self.fields.value.resembles_number = third_digit_count < 4 && separator.is_symbol(".");
        require(third_digit_count == 2 || PLAUSIBLE_YEARS.contains(&third) || has_spaces)?;
        let (day_first, month_first) = (build_candidate(third, second, first), build_candidate(third, first, second));
        self.fields.set_date_candidates([year_first, day_first, month_first])
    }

    /// Parses two numbers: `1/4`, `4.1.`, `01-04`, `2027-01` or `01/2027`.
    fn parse_short_date(&mut self) -> Option<()> {
        let (first, first_digit_count) = self.consume_number(1..=4)?;
        let has_period = self.next_matches(|token| token.is_symbol("."));
        let (second, second_digit_count) = self.consume_joined_number("-/.", 1..=4)?;
        self.fields.value.resembles_number = true;
        if has_period {
            // Without the second period, `4.1` is a decimal number.
            self.consume_symbol(".")?;
        } else if first_digit_count == 4 {
            return self.fields.set_date(first, second, None);
        } else if second_digit_count == 4 {
            return self.fields.set_date(second, first, None);
        }
        let build_candidate = |month, day| PartialDate { year: None, month: Some(month), day: Some(day) };
        let (day_first, month_first) = (build_candidate(second, first), build_candidate(first, second));
        self.fields.set_date_candidates([PartialDate::default(), day_first, month_first])
    }

    /// Parses one numeric field of a textual date: `4th`, `2027` or `1月`.
    fn parse_date_field(&mut self) -> Option<()> {
        let (value, digit_count) = self.consume_number(1..=4)?;
        require(!self.fields.value.has_date())?;
        if digit_count == 4 {
            require(PLAUSIBLE_YEARS.contains(&value))?;
            set_once(&mut self.fields.textual_date.year, value)
        } else if self.consume_role(WordRole::MonthUnit).is_some() {
            require((1..=12).contains(&value))?;
            set_once(&mut self.fields.textual_date.month, value)
        } else if self.fields.has_date() && digit_count == 2 && self.tokens[self.position - 2].is_symbol("-/'") {
            set_once(&mut self.fields.textual_date.year, CENTURY_START + value)
        } else {
            self.consume_role(WordRole::DayUnit);
            require((1..=31).contains(&value))?;
            set_once(&mut self.fields.textual_date.day, value)
        }
    }

    /// Parses Python's `datetime(2027, 1, 4, 9, 5)` or `date(2027, 1, 4)`, up to the last numeric argument.
    fn parse_python_constructor(&mut self) -> Option<()> {
        self.consume_if(|token| matches!(token.text, "datetime" | "date"))?;
        self.consume_symbol("(")?;
        let (year, _) = self.consume_number(4..=4)?;
        let parse_argument = |parser: &mut Self| {
            parser.consume_symbol(",")?;
            parser.consume_number(1..=6).map(|(value, _)| value)
        };
        let [month, day, hour, minute, second, microsecond] = std::array::from_fn(|_| self.try_parse(parse_argument));
        self.fields.set_date(year, month?, Some(day?))?;
        let Some((hour, minute)) = hour.zip(minute) else { return Some(()) };
        self.fields.set_time(hour, minute, second.unwrap_or(0), i128::from(microsecond.unwrap_or(0)) * 1000)
    }

    /// Parses the `m=+0.000012` that Go prints after the time zone.
    fn parse_go_monotonic_clock(&mut self) -> Option<()> {
        require(self.fields.value.utc_offset.is_some())?;
        self.consume_if(|token| token.text == "m")?;
        self.consume_symbol("=")?;
        self.consume_symbol("+")?;
        self.consume_number(1..=12)?;
        self.consume_joined_number(".", 1..=9).map(drop)
    }

    /// Parses `Z`, `CET`, `UTC+1` or `GMT+0100 (Central European Standard Time)`.
    fn parse_time_zone(&mut self) -> Option<()> {
        let named_offset = self.consume_if(|token| token.is_word())?.attributes.utc_offset?;
        require(self.fields.value.time_of_day.is_some() || self.fields.has_date())?;
        let numeric_offset = self.try_parse(Self::parse_signed_minutes);
        self.fields.value.utc_offset.get_or_insert(numeric_offset.unwrap_or(named_offset));
        if numeric_offset.is_some() {
            self.try_parse(Self::parse_parenthesized_zone_name);
        }
        Some(())
    }

    fn parse_parenthesized_zone_name(&mut self) -> Option<()> {
        self.consume_symbol("(")?;
        for _ in 0..MAX_ZONE_NAME_WORDS {
            self.consume_if(|token| token.is_word() && !token.has_role(WordRole::Event));
        }
        self.consume_symbol(")").map(drop)
    }

    /// Parses `+01:00` after a time.
    fn parse_utc_offset(&mut self) -> Option<()> {
        require(self.fields.value.time_of_day.is_some())?;
        // Without a date or seconds, `09:00-11:00` is a time range.
        let consumed = &self.tokens[..self.position];
        let has_seconds =
            matches!(consumed, [.., colon, minute, _, _] if colon.is_symbol(":") && !minute.follows_space);
        require(self.fields.has_date() || has_seconds || self.next_matches(|token| token.is_symbol("+")))?;
        let minutes = self.parse_signed_minutes()?;
        set_once(&mut self.fields.value.utc_offset, minutes)
    }

    /// Parses `+1`, `-0500` or `+05:30` into minutes.
    fn parse_signed_minutes(&mut self) -> Option<i16> {
        let sign = if self.consume_symbol("+-")?.is_symbol("-") { -1 } else { 1 };
        require(self.next_matches(|token| !token.follows_space))?;
        let (value, digit_count) = self.consume_number(1..=4)?;
        let minutes = self.consume_joined_number(":", 2..=2).map_or(0, |(minutes, _)| minutes);
        let (hours, minutes) = if digit_count > 2 { (value / 100, value % 100) } else { (value, minutes) };
        require(hours <= MAX_UTC_OFFSET_HOURS && minutes % UTC_OFFSET_STEP_MINUTES == 0)?;
        Some(sign * (hours * 60 + minutes) as i16)
    }

    /// Parses AM or PM next to a time. The German "am" in "am 4. Januar" has no time next to it.
    fn parse_meridiem(&mut self) -> Option<()> {
        let is_pm = self.consume_if(|token| token.has_any_role(&MERIDIEM_ROLES))?.has_role(WordRole::Pm);
        let follows_time = self.fields.value.time_of_day.is_some();
        require(follows_time || self.can_parse(Self::parse_time) || self.can_parse(Self::parse_time_with_units))?;
        set_once(&mut self.fields.is_pm, is_pm)
    }

    fn parse_month(&mut self) -> Option<()> {
        let attributes = self.consume_if(|token| token.is_word())?.attributes;
        self.fields.clear_month()?;
        self.fields.textual_date.month = Some(attributes.month?.into());
        self.fields.month_as_weekday = attributes.weekday;
        Some(())
    }

    fn parse_weekday(&mut self) -> Option<()> {
        let weekday = self.consume_if(|token| token.is_word())?.attributes.weekday?;
        set_once(&mut self.fields.value.weekday, weekday)
    }

    /// Parses `(Mon)` or `(月)` after a date.
    fn parse_parenthesized_weekday(&mut self) -> Option<()> {
        require(self.fields.has_date())?;
        self.consume_symbol("(")?;
        self.parse_weekday()?;
        self.consume_symbol(")").map(drop)
    }
}
