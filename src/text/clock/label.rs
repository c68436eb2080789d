//! Parses the label of a timestamp: the other words in its clause.
//!
//! A label may contain only words from the label lists of `vocabulary.toml`. Any other word, such as
//! "due" in "Due date:", shows that the timestamp is not the current time.

use super::timestamp::TimestampMatch;
use crate::text::vocabulary::{TextToken, TokenKind, WordRole};

/// The number of tokens that are read on each side of a timestamp.
const MAX_CLAUSE_TOKENS: usize = 96;
/// The number of timestamps, from the labeled one on, that are skipped when the rest of the clause is read.
const MAX_SKIPPED_TIMESTAMPS: usize = 4;
/// The number of tokens before a complete label that can name its owner, as in "Deadline: today is".
const MAX_OWNER_TOKENS: usize = 2;
/// The number of tokens between the name of a time zone and a number in its offset, as in `UTC+05:30`.
const MAX_UTC_OFFSET_TOKENS: usize = 4;
const MAX_PLACE_NAME_TOKENS: usize = 4;
const LABEL_ROLES: [WordRole; 8] = [
    WordRole::Present,
    WordRole::TimeNoun,
    WordRole::Copula,
    WordRole::ItIs,
    WordRole::Filler,
    WordRole::Qualifier,
    WordRole::Conjunction,
    WordRole::Region,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TimestampLabel {
    pub kind: LabelKind,
    pub says_today: bool,
    pub says_now: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LabelKind {
    /// A label such as "Current time:" or "Today is".
    Explicit,
    /// "It is", whose subject can also be something in the previous sentence.
    ItIs,
    /// A label such as "Date:" or "Now:".
    Generic,
    Missing,
}

/// Returns the label of `timestamps[index]`, or `None` if its clause shows that it is not the
/// current time. `is_at_text_start` is set if `tokens` start at the beginning of the document.
pub(super) fn parse_label(
    tokens: &[TextToken],
    timestamps: &[TimestampMatch],
    index: usize,
    is_at_text_start: bool,
) -> Option<TimestampLabel> {
    let timestamp = timestamps.get(index)?;
    let is_range_start = timestamps.get(index + 1).is_some_and(|next| is_time_range(tokens, timestamp, next));
    let is_range_end = timestamps[..index].last().is_some_and(|previous| is_time_range(tokens, previous, timestamp));
    if is_range_start || is_range_end {
        return None;
    }
    let label = parse_preceding_words(tokens, &timestamps[..index], timestamp.token_range.start)?;

    let is_in_timestamp = |position: &usize| {
        timestamps[index..].iter().take(MAX_SKIPPED_TIMESTAMPS).any(|later| later.token_range.contains(position))
    };
    // A timestamp in square brackets dates the prompt if it comes first. Elsewhere it starts a log entry.
    let is_in_clause =
        |&position: &usize| !(ends_clause(tokens, position) || is_at_text_start && tokens[position].is_symbol("]"));
    let following_positions = (timestamp.token_range.end..tokens.len()).take(MAX_CLAUSE_TOKENS);
    let mut rest_of_clause = following_positions.filter(|position| !is_in_timestamp(position)).take_while(is_in_clause);
    let next_token = tokens.get(timestamp.token_range.end);
    let is_subject = next_token.is_some_and(|next| next.has_role(WordRole::Copula) && next.follows_space);
    let is_valid = if is_subject || label.kind == LabelKind::Missing {
        rest_of_clause.all(|position| is_allowed_in_label(tokens, position))
    } else if label.kind == LabelKind::Explicit {
        true
    } else {
        let mut up_to_comma =
            rest_of_clause.map(|position| &tokens[position]).take_while(|token| !token.is_symbol(","));
        !up_to_comma.any(|token| token.has_role(WordRole::Event))
    };
    is_valid.then_some(label)
}

/// Whether two timestamps of the same precision are joined by a dash, as in `09:00-17:00`.
fn is_time_range(tokens: &[TextToken], start: &TimestampMatch, end: &TimestampMatch) -> bool {
    let has_same_precision = start.value.has_date() == end.value.has_date() && end.value.unix_time.is_none();
    let separator = &tokens[start.token_range.end..end.token_range.start];
    has_same_precision && matches!(separator, [dash] if dash.is_symbol("-–~"))
}

/// The classes of the words that have been read in a label.
#[derive(Default)]
struct LabelWords {
    has_present: bool,
    has_today: bool,
    has_now: bool,
    has_time_noun: bool,
    has_copula: bool,
    has_it_is: bool,
    has_qualifier: bool,
    /// There is any word other than the name of a time zone.
    has_word: bool,
    /// There are unlisted words in parentheses, which only an explicit label may have.
    has_remark: bool,
    /// There is a capitalized name after "in". It can be a city or, as in "Time in Surgery", an activity.
    has_place_name: bool,
}

impl LabelWords {
    fn add_token(&mut self, tokens: &[TextToken], position: usize) {
        let token = &tokens[position];
        self.has_present |= token.has_role(WordRole::Present);
        self.has_today |= token.has_role(WordRole::Today);
        self.has_now |= token.has_role(WordRole::Now);
        self.has_time_noun |= token.has_role(WordRole::TimeNoun);
        self.has_copula |= token.has_role(WordRole::Copula);
        self.has_it_is |= token.has_role(WordRole::ItIs);
        self.has_word |= token.is_word() && !token.is_time_zone();
        self.has_qualifier |=
            token.has_role(WordRole::Qualifier) && !token.has_any_role(&[WordRole::Filler, WordRole::Present]);
        let follows_locative = tokens[..position].last().is_some_and(|previous| previous.has_role(WordRole::Locative));
        self.has_place_name |= follows_locative && token.is_word() && !is_label_word(token);
    }

    /// Returns `None` if the words cannot be the label of a clock.
    fn classify_label(&self) -> Option<LabelKind> {
        if self.has_qualifier && !self.has_time_noun {
            // "The user's time:" labels a time, but "Current user:" does not.
            None
        } else if self.has_present && (self.has_time_noun || self.has_copula || self.has_it_is) {
            Some(LabelKind::Explicit)
        } else if self.has_remark || self.has_place_name && !self.has_qualifier && !self.has_it_is {
            None
        } else if self.has_it_is {
            Some(LabelKind::ItIs)
        } else if self.has_present || self.has_time_noun {
            Some(LabelKind::Generic)
        } else {
            Some(LabelKind::Missing)
        }
    }
}

/// Reads backward from the token at `start` until the label is complete or its clause begins.
fn parse_preceding_words(
    tokens: &[TextToken],
    mut earlier_timestamps: &[TimestampMatch],
    start: usize,
) -> Option<TimestampLabel> {
    let mut words = LabelWords::default();
    let mut position = start;
    let mut parenthesis_depth = 0;
    // Set once a separator before a generic label has been passed, such as the colon in "Context: date".
    let mut has_passed_separator = false;
    let marker_length = count_list_marker_tokens(tokens);
    while position > marker_length {
        position -= 1;
        let token = &tokens[position];
        let kind = words.classify_label();
        let is_complete = matches!(kind, Some(LabelKind::Explicit | LabelKind::ItIs)) && parenthesis_depth == 0;
        let is_generic = kind == Some(LabelKind::Generic);
        if start - position > MAX_CLAUSE_TOKENS {
            return None;
        } else if let [remaining @ .., timestamp] = earlier_timestamps
            && timestamp.token_range.contains(&position)
        {
            (earlier_timestamps, position) = (remaining, timestamp.token_range.start);
            if is_complete {
                break;
            }
            // In "Time out:", the word "out" is not the Portuguese abbreviation of October.
            if timestamp.value.is_ambiguous() && tokens[timestamp.token_range.end].is_symbol(":=") {
                return None;
            }
        } else if ends_clause(tokens, position) && !(kind == Some(LabelKind::Missing) && token.is_symbol("|")) {
            break;
        } else if token.is_symbol(")") {
            parenthesis_depth += 1;
        } else if token.is_symbol("(") && parenthesis_depth > 0 {
            parenthesis_depth -= 1;
        } else if token.is_symbol(",") || token.has_role(WordRole::Conjunction) {
            if is_complete || is_generic && token.is_symbol(",") && is_end_of_field(tokens, position) {
                break;
            }
        } else if token.is_symbol(":=([{>—–·•") || token.is_symbol("-/") && token.follows_space {
            if is_complete {
                let mut owners = tokens[..position].iter().rev().take(MAX_OWNER_TOKENS);
                if owners.any(|owner| owner.has_any_role(&[WordRole::Event, WordRole::Document])) {
                    return None;
                }
                break;
            }
            has_passed_separator |= is_generic;
        } else if token.has_role(WordRole::Neutral)
            && (has_passed_separator || is_generic && is_tag_name(tokens, position))
        {
            // "Context: date 2027-01-04" is equivalent to "Date 2027-01-04".
        } else if is_allowed_in_label(tokens, position) {
            words.add_token(tokens, position);
        } else if parenthesis_depth > 0 && !token.has_role(WordRole::Event) {
            words.has_remark = true;
        } else if kind.is_some_and(|kind| kind != LabelKind::Missing) && is_end_of_assignment(tokens, position) {
            break;
        } else {
            return None;
        }
    }
    let kind = words.classify_label()?;
    // Filler words such as "Value:" or "Remember" may be part of a label, but are not one on their own.
    let has_only_fillers = kind == LabelKind::Missing && words.has_word;
    (!has_only_fillers).then_some(TimestampLabel { kind, says_today: words.has_today, says_now: words.has_now })
}

/// Returns the number of tokens in a leading list marker such as `(2)`, `b)` or `1.2`, or 0 if there is none.
fn count_list_marker_tokens(tokens: &[TextToken]) -> usize {
    let is_ordinal = |token: &TextToken| match token.kind {
        TokenKind::Number { digit_count, .. } => digit_count <= 2,
        _ => token.is_word() && token.text.len() == 1,
    };
    let is_digit = |token: &TextToken| matches!(token.kind, TokenKind::Number { digit_count: 1, .. });
    let length = match tokens {
        [open, ordinal, close, ..] if open.is_symbol("(") && is_ordinal(ordinal) && close.is_symbol(")") => 3,
        [major, dot, minor, ..] if is_digit(major) && dot.is_symbol(".") && is_digit(minor) => 3,
        [ordinal, close, ..] if is_ordinal(ordinal) && close.is_symbol(")") => 2,
        _ => 0,
    };
    if tokens.get(length).is_some_and(|next| next.is_word() && next.follows_space) { length } else { 0 }
}

/// Whether the token at `position` may occur in the label of a clock.
pub(super) fn is_allowed_in_label(tokens: &[TextToken], position: usize) -> bool {
    let token = &tokens[position];
    let next_token = tokens.get(position + 1);
    match token.kind {
        TokenKind::Symbol(symbol) => !"$€£¥%".contains(symbol) || next_token.is_none_or(|next| next.follows_space),
        TokenKind::Number { .. } => {
            let is_list_number = position == 0 && next_token.is_some_and(|next| next.is_symbol(".)"));
            is_list_number || is_in_utc_offset(tokens, position)
        }
        TokenKind::Word => {
            is_label_word(token) || !token.has_role(WordRole::Event) && is_in_place_name(tokens, position)
        }
    }
}

fn is_label_word(token: &TextToken) -> bool {
    token.has_any_role(&LABEL_ROLES) || token.is_time_zone()
}

fn is_tag_name(tokens: &[TextToken], position: usize) -> bool {
    tokens[..position].last().is_some_and(|previous| previous.is_symbol("<"))
}

fn is_in_utc_offset(tokens: &[TextToken], position: usize) -> bool {
    let previous_word = tokens[..position].iter().rev().take(MAX_UTC_OFFSET_TOKENS).find(|token| token.is_word());
    previous_word.is_some_and(TextToken::is_time_zone) && !tokens[position].follows_space
}

/// Whether the word at `position` is part of "in New York" or "America/New_York".
fn is_in_place_name(tokens: &[TextToken], position: usize) -> bool {
    if tokens[position].has_role(WordRole::Locative) {
        return tokens.get(position + 1).is_some_and(TextToken::is_word);
    }
    let is_name_part = |token: &&TextToken| token.text.starts_with(char::is_uppercase) || token.is_symbol("_");
    let name_length = tokens[..=position].iter().rev().take(MAX_PLACE_NAME_TOKENS).take_while(is_name_part).count();
    if name_length == 0 {
        return false;
    }
    match &tokens[..=position.saturating_sub(name_length)] {
        [.., region, slash] if slash.is_symbol("/") => region.has_role(WordRole::Region),
        [.., preposition] => preposition.has_role(WordRole::Locative),
        [] => false,
    }
}

/// Whether the token at `position` is final punctuation, a table cell separator or the start of a tag.
pub(super) fn ends_clause(tokens: &[TextToken], position: usize) -> bool {
    let token = &tokens[position];
    let next_token = tokens.get(position + 1);
    let is_full_stop = token.is_symbol(".") && next_token.is_none_or(|next| next.follows_space);
    let starts_tag = token.is_symbol("<") && next_token.is_some_and(|next| next.is_word() || next.is_symbol("/"));
    token.is_symbol("|;!?。।") || starts_tag || is_full_stop
}

/// Whether the comma at `position` ends a `key: value` field.
fn is_end_of_field(tokens: &[TextToken], position: usize) -> bool {
    let mut clause = (0..position).rev().take(MAX_CLAUSE_TOKENS).take_while(|&earlier| !ends_clause(tokens, earlier));
    clause.any(|earlier| tokens[earlier].is_symbol(":="))
}

/// Whether the token at `position` ends a `key=value` that precedes the label. A closing quote may follow it.
fn is_end_of_assignment(tokens: &[TextToken], position: usize) -> bool {
    let precedes_space = |index: usize| tokens.get(index + 1).is_some_and(|next| next.follows_space);
    let mut joined_tokens =
        tokens[..=position].iter().rev().take(MAX_CLAUSE_TOKENS).take_while(|token| !token.follows_space);
    (precedes_space(position) || precedes_space(position + 1)) && joined_tokens.any(|token| token.is_symbol("="))
}
