//! Decides whether one line of a record states a fact.
//!
//! No keyword list covers every instruction, so a sentence must be recognized as a fact before it can move.

use super::content::{count_imperatives, is_numbered_item, is_serialized, split_field};
use super::keywords::KeywordClass::{Clause, Context, Directive, Imperative, Instruction, Predicate, Subject};
use super::keywords::{Keywords, normalize_words};
use crate::text::clock;
use crate::text::layout::{self, TextSpan};

/// A field value with fewer words is not a sentence.
const MIN_SENTENCE_WORDS: usize = 4;
/// A longer value is accepted only under a label that names data.
const MAX_UNLABELLED_VALUE_BYTES: usize = 200;

/// Whether `line` states a fact. `label` holds the keywords of its section's heading, tag and lead-in.
pub(super) fn is_record_line(line: &str, label: Keywords) -> bool {
    let keywords = Keywords::find(line);
    if keywords.has(Directive) {
        return false;
    }
    if is_serialized(line) {
        return !keywords.has(Instruction) && !line.split(['|', '"', '\'']).any(is_imperative_value);
    }
    if clock::states_current_time(line) {
        return true;
    }
    if let Some((key, value)) = split_field(line) {
        return is_data_field(key, value, label);
    }
    let is_context_prose = label.has(Context) && !layout::is_list_item(line);
    label.names_data() && count_imperatives(line).0 == 0 && (is_context_prose || is_row(line) || is_description(line))
}

fn is_data_field(key: &str, value: &str, label: Keywords) -> bool {
    let key_keywords = Keywords::find(key);
    // The first word of a key such as "Run ID" is a noun.
    let is_imperative_key = key_keywords.has(Imperative) && !normalize_words(key).ends_with(" id ");
    let is_sentence = value.split_whitespace().count() >= MIN_SENTENCE_WORDS
        && (layout::ends_sentence(value)
            || (value.starts_with(char::is_lowercase) && Keywords::find(value).has(Clause)));
    !(key_keywords.has(Instruction) || is_imperative_key || is_imperative_value(value))
        && (label.names_data() || (!is_sentence && value.len() <= MAX_UNLABELLED_VALUE_BYTES))
}

/// Whether a field value, table cell or JSON string is a command. A single word is not one.
fn is_imperative_value(value: &str) -> bool {
    value.split_whitespace().nth(1).is_some() && count_imperatives(value).0 > 0
}

/// Whether `line` is a CSV row or a list entry, as opposed to a sentence. A numbered entry may be a step, unless it has
/// several columns.
fn is_row(line: &str) -> bool {
    let is_step = is_numbered_item(line) && !line.contains([',', '\t', '(']);
    !(is_step || layout::ends_sentence(line) || Keywords::find(line).has(Clause))
}

/// Whether each sentence of `line` describes a person or a record, as "Their plan is basic." and "Ada has a fern." do.
fn is_description(line: &str) -> bool {
    let text = line.trim_start_matches(|character: char| !character.is_alphabetic());
    layout::split_sentences(TextSpan { offset: 0, text }).iter().all(|sentence| {
        let after_name = sentence.text.split_whitespace().find(|word| !word.starts_with(char::is_uppercase));
        Keywords::find(sentence.text).has_any(&[Subject, Predicate])
            || after_name.is_some_and(|word| Keywords::find(word).has(Predicate))
    })
}
