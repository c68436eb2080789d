//! Reads the `key: value` fields next to a timestamp. "Date:" is the current date beside
//! "Platform: linux", and is the date of a payment beside "Payee: Acme".

use super::label::{ends_clause, is_allowed_in_label};
use super::timestamp::find_timestamps;
use crate::text::layout::{self, TextSpan};
use crate::text::vocabulary::{TextToken, TokenKind, WordRole, contains_role, tokenize};
use crate::text::volatile::MASK;

/// The number of lines that are read on each side of the timestamp.
const MAX_RECORD_LINES: usize = 24;
/// The number of bytes that are read from the start of each line.
const MAX_FIELD_LINE_BYTES: usize = 400;
/// Text before a colon is a sentence rather than a key if it has more words than this.
const MAX_KEY_WORDS: usize = 5;

/// The number of neighboring fields of each kind, and the line above them.
#[derive(Default)]
pub(super) struct NeighborFields<'a> {
    /// The nearest line above the fields: a heading, a tag, a lead-in or prose.
    pub title: Option<&'a str>,
    /// Whether no blank line separates `title` from the timestamp.
    pub is_title_adjacent: bool,
    /// Fields such as "OS:" or "Locale:".
    pub environment_count: usize,
    /// Fields such as "Flight:" or "Amount:".
    pub data_count: usize,
    pub unknown_count: usize,
    /// Whether a field names an event without giving its date, as "Booking: 4411" does.
    pub has_undated_event: bool,
    /// Whether a field such as "Requested date:" makes "Current date:" the old value of something.
    pub has_alternative_date: bool,
}

impl<'a> NeighborFields<'a> {
    /// Reads the fields around a timestamp in `line`. `prefix` and `suffix` are the tokens of `line`
    /// before and after the start of the timestamp.
    pub fn read(text: &'a str, line: TextSpan<'a>, prefix: &[TextToken], suffix: &[TextToken]) -> Self {
        let mut record = Self::default();
        record.add_same_line_fields(prefix, suffix);

        let parents = layout::find_parents(text, line);
        let lines_above = layout::iter_lines_above(text, line).map(|above| above.text).take(MAX_RECORD_LINES);
        let mut fields_above = Vec::new();
        for above in lines_above {
            if parents.contains(&above) || !is_field(above) {
                record.title = Some(above);
                break;
            }
            fields_above.push(above);
        }
        record.is_title_adjacent = !fields_above.contains(&"");
        let lines_below = text[line.range().end..].lines().skip(1).take(MAX_RECORD_LINES).map(str::trim_end);
        let fields_below: Vec<_> =
            lines_below.take_while(|below| is_field(below) && !layout::is_lead_in(below)).collect();

        // A blank line ends the record, unless every field is a paragraph of its own.
        let is_alone =
            [&fields_above, &fields_below].iter().all(|fields| fields.first().is_none_or(|field| field.is_empty()));
        for fields in [fields_above, fields_below] {
            for field in fields.into_iter().take_while(|field| is_alone || !field.is_empty()) {
                record.add_line(field, line.text);
            }
        }
        record
    }

    fn add_same_line_fields(&mut self, prefix: &[TextToken], suffix: &[TextToken]) {
        let (mut before, mut after) = (split_fields(prefix), split_fields(suffix));
        // The segments that touch the timestamp hold its own label and value.
        before.pop();
        let own_value = after.remove(0);
        // In "Date: 2027-01-04 Payee: Acme", only a space separates the next field from the value.
        if let Some(start) = own_value.windows(2).position(|pair| pair[0].is_word() && pair[1].is_symbol(":")) {
            after.push(&own_value[start..]);
        }
        let is_table_row = prefix.iter().chain(suffix).any(|token| token.is_symbol("|"));
        for segment in before.into_iter().chain(after) {
            match find_key(segment) {
                Some(key) => self.add_field(key, segment),
                None if is_table_row => self.add_field(segment, segment),
                None => {}
            }
        }
    }

    fn add_line(&mut self, line: &str, timestamp_line: &str) {
        let line_tokens = tokenize_line_start(line);
        let segments = split_fields(&line_tokens);
        let mut has_key = false;
        for segment in &segments {
            if let Some(key) = find_key(segment) {
                self.add_field(key, segment);
                has_key = true;
            }
        }
        // A table row or a list item has no key, and counts only beside another row or item.
        let is_table_row = line.contains('|');
        let is_sibling_item = layout::is_list_item(line) && layout::is_list_item(timestamp_line);
        if !has_key && (is_table_row || is_sibling_item) {
            let first_cell = segments.iter().find(|segment| count_words(segment) > 0);
            self.add_field(first_cell.copied().unwrap_or_default(), &line_tokens);
        }
    }

    /// Classifies one field. `field` holds the tokens of both its `key` and its value.
    fn add_field(&mut self, key: &[TextToken], field: &[TextToken]) {
        let is_word_allowed = |index: usize| !key[index].is_word() || is_allowed_in_label(key, index);
        let is_time_label = (0..key.len()).all(is_word_allowed);
        let has_timestamp = find_timestamps(field).iter().any(|timestamp| !timestamp.value.is_ambiguous());
        if contains_role(key, WordRole::Alternative) && has_timestamp {
            self.has_alternative_date = true;
            self.data_count += 1;
        } else if contains_role(key, WordRole::Persona)
            || field.iter().any(|token| token.kind == TokenKind::Symbol(MASK))
        {
            // An instruction or a declared volatile value is not a field of the record.
        } else if contains_role(key, WordRole::Event) {
            self.has_undated_event |= !has_timestamp;
            self.data_count += 1;
        } else if contains_role(key, WordRole::EnvironmentKey) {
            self.environment_count += 1;
        } else if contains_role(key, WordRole::RecordKey) {
            self.data_count += 1;
        } else if !(is_time_label || is_neutral(key) && is_instruction(key, field)) {
            self.unknown_count += 1;
        }
    }
}

/// Whether every token may occur in a heading above the current time. A section number may lead.
pub(super) fn is_neutral(tokens: &[TextToken]) -> bool {
    let first_word = tokens.iter().position(|token| token.is_word()).unwrap_or(tokens.len());
    let is_allowed = |index: usize| {
        tokens[index].has_any_role(&[WordRole::Neutral, WordRole::Environment]) || is_allowed_in_label(tokens, index)
    };
    (first_word..tokens.len()).all(is_allowed)
}

/// Whether `field` is like "Important: be brief", or like "Rules:" with no value.
fn is_instruction(key: &[TextToken], field: &[TextToken]) -> bool {
    contains_role(field, WordRole::Persona) || count_words(field) == count_words(key)
}

/// Whether `line` can be part of a record: a field, a list item, a table row, or a line without letters.
pub(super) fn is_field(line: &str) -> bool {
    if layout::is_heading(line) || layout::parse_tag_line(line).is_some() {
        return false;
    }
    if layout::is_list_item(line) || line.contains('|') || !line.contains(char::is_alphabetic) {
        return true;
    }
    let line_tokens = tokenize_line_start(line);
    find_key(&line_tokens).is_some_and(|key| !contains_role(key, WordRole::Persona))
}

fn tokenize_line_start(line: &str) -> Vec<TextToken<'_>> {
    tokenize(&line[..line.floor_char_boundary(MAX_FIELD_LINE_BYTES)])
}

/// Splits `tokens` at commas, at clause ends, and before each `key=`. Returns at least one segment.
fn split_fields<'t>(tokens: &'t [TextToken<'t>]) -> Vec<&'t [TextToken<'t>]> {
    let mut segments = Vec::new();
    let mut start = 0;
    for (index, token) in tokens.iter().enumerate() {
        let mut rest_of_word = tokens[index + 1..].iter().take_while(|next| !next.follows_space);
        let starts_assignment = token.follows_space && token.is_word() && rest_of_word.any(|next| next.is_symbol("="));
        if starts_assignment || token.is_symbol(",") || ends_clause(tokens, index) {
            segments.push(&tokens[start..index]);
            start = index;
        }
    }
    segments.push(&tokens[start..]);
    segments
}

/// Returns the key of `key: value`, `key=value` or `<key>value`.
fn find_key<'t>(field: &'t [TextToken<'t>]) -> Option<&'t [TextToken<'t>]> {
    let is_element = matches!(field, [open, name, ..] if open.is_symbol("<") && name.is_word());
    let end = field.iter().position(|token| token.is_symbol(":=") || is_element && token.is_symbol(">"))?;
    let is_number = |index: usize| field.get(index).is_some_and(|token| matches!(token.kind, TokenKind::Number { .. }));
    let is_time_separator = end > 0 && is_number(end - 1) && is_number(end + 1);
    let key = &field[..end];
    (!is_time_separator && (1..=MAX_KEY_WORDS).contains(&count_words(key))).then_some(key)
}

pub(super) fn count_words(tokens: &[TextToken]) -> usize {
    tokens.iter().filter(|token| token.is_word()).count()
}
