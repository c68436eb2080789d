//! Decides whether a range of lines is data, as opposed to instructions.

use super::keywords::KeywordClass::{
    Context, Directive, Document, Example, Imperative, Instruction, Setting, Untrusted,
};
use super::keywords::Keywords;
use super::model::SectionKind;
use super::position::refers_forward;
use super::record::is_record_line;
use super::structure::PromptLine;
use crate::text::layout::{self, TextSpan};
use crate::text::{clock, tags};

const MAX_KEY_WORDS: usize = 5;
const MAX_KEY_BYTES: usize = 64;
/// A section with more unchanging prose than this includes the application's own text.
const MAX_STABLE_PROSE_BYTES: usize = 300;
/// A section that is labelled only as context counts as quoted text from this size on.
const MIN_CONTEXT_DOCUMENT_BYTES: usize = 512;
const MAX_NAME_CHARS: usize = 60;

/// What a range of lines holds, if that is data.
pub(super) struct SectionContent {
    pub kind: SectionKind,
    /// Its heading, tag, lead-in or first key.
    pub name: String,
    /// It has a heading, tag or lead-in, or states the current time, so its meaning does not depend on its position.
    pub is_self_contained: bool,
    /// The key of one of its fields names data, as `Customer:` does.
    pub has_data_key: bool,
}

/// Returns `None` unless `lines` are certainly data.
pub(super) fn classify_content(lines: &[PromptLine]) -> Option<SectionContent> {
    let (labels, body) = lines.split_at(count_label_lines(lines));
    let label_texts = labels.iter().filter(|line| line.text.contains(char::is_alphabetic)).map(get_label_text);
    let label_texts: Vec<_> = label_texts.filter(|text| !text.is_empty()).collect();
    let label = label_texts.iter().map(|text| Keywords::find(text)).fold(Keywords::default(), Keywords::merge);
    let labels_instructions =
        label.has_any(&[Instruction, Directive, Example]) || (label.has(Imperative) && !label.names_data());
    // A warning about untrusted text is an instruction that belongs to the delimited block after it.
    let is_untrusted_block = label.has(Untrusted) && body.last().is_some_and(is_markup);
    if (labels_instructions || label.has(Untrusted)) && !is_untrusted_block {
        return None;
    }

    let body: Vec<_> = body.iter().filter(|line| !is_markup(line)).collect();
    let keys = body.iter().filter_map(|line| split_field(line.text)).map(|(key, _)| Keywords::find(key));
    let keys = keys.fold(Keywords::default(), Keywords::merge);
    let first_key = split_field(body.first()?.text).map(|(key, _)| key);
    let stable_prose = body.iter().filter(|line| line.is_stable() && is_prose(line));
    if stable_prose.map(|line| line.text.len()).sum::<usize>() > MAX_STABLE_PROSE_BYTES
        || ends_with_underlined_title(lines)
    {
        return None;
    }

    let body_bytes: usize = body.iter().map(|line| line.text.len()).sum();
    let subject = if label_texts.is_empty() { first_key.map(Keywords::find).unwrap_or_default() } else { label };
    let is_quoted_text =
        subject.has_any(&[Document, Untrusted]) || (subject.has(Context) && body_bytes >= MIN_CONTEXT_DOCUMENT_BYTES);
    let kind = if is_quoted_text {
        (is_untrusted_block || is_quoted_prose(&body)).then_some(SectionKind::Documents)?
    } else if keys.has(Setting) && !label.merge(keys).names_data() {
        return None;
    } else if has_balanced_brackets(lines) && body.iter().all(|line| is_record_line(line.text, label)) {
        let is_clock = body.iter().all(|line| line.is_stable() || clock::states_current_time(line.text));
        if is_clock { SectionKind::Clock } else { SectionKind::Record }
    } else {
        return None;
    };

    // A varying label may be one user's data, and the name is shown in reports.
    let stable_labels =
        labels.iter().filter(|line| line.is_stable() || tags::Tag::parse(line.text.trim_start()).is_some());
    let name = stable_labels.map(get_label_text).chain(first_key).find(|text| text.contains(char::is_alphabetic));
    let name = name.map(|text| text.trim_matches(|character: char| !character.is_alphanumeric()));
    Some(SectionContent {
        kind,
        name: name.map_or_else(|| kind.to_string(), |name| name.chars().take(MAX_NAME_CHARS).collect()),
        is_self_contained: !label_texts.is_empty() || kind == SectionKind::Clock,
        has_data_key: keys.names_data(),
    })
}

/// Whether the last delimiter of `lines` is the underline of the next section's title.
fn ends_with_underlined_title(lines: &[PromptLine]) -> bool {
    let [.., title, rule] = lines else { return false };
    title.is_stable() && layout::is_plain_title(title.text) && layout::is_delimiter(rule.text)
}

/// Whether `lines` close every brace and bracket that they open, as a whole JSON value does.
fn has_balanced_brackets(lines: &[PromptLine]) -> bool {
    let count_brackets =
        |brackets: [char; 2]| lines.iter().map(|line| line.text.matches(brackets).count()).sum::<usize>();
    count_brackets(['{', '[']) == count_brackets(['}', ']'])
}

/// Counts the leading headings, lead-ins, opening tags and delimiters. A tag and its content on one line are both a
/// label and a body, and do not count.
fn count_label_lines(lines: &[PromptLine]) -> usize {
    let mut label_count = 0;
    for (index, line) in lines.iter().enumerate().take(lines.len() - 1) {
        let is_title = layout::is_plain_title(line.text)
            && (line.is_stable() || (index == 0 && Keywords::find(line.text).has(Document)));
        // The first line is a sentence only if it is a lead-in such as "Use the context below."
        let is_lead_in =
            layout::is_lead_in(line.text) || (line.is_stable() && is_prose(line) && announces_next_lines(line.text));
        let is_label = line.heading_level.is_some() || is_markup(line) || is_title || is_lead_in;
        // Below the first label, a varying title belongs to the data.
        if !is_label || (index > 0 && !line.is_stable() && lines[0].is_stable() && !is_markup(line)) {
            break;
        }
        label_count += 1;
    }
    label_count
}

/// Whether `line` refers to the lines below it.
pub(super) fn announces_next_lines(line: &str) -> bool {
    layout::is_lead_in(line) || refers_forward(line)
}

/// Returns the part of a label line that describes the section: a tag's name, or else the whole line.
fn get_label_text<'a>(line: &PromptLine<'a>) -> &'a str {
    let text = line.text.trim_start();
    match tags::Tag::parse(text) {
        Some(tag) => tag.name,
        // The word after a fence marker is a language.
        None if text.starts_with(['`', '~']) => "",
        None => text,
    }
}

fn is_markup(line: &PromptLine) -> bool {
    !line.text.contains(char::is_alphanumeric) || layout::parse_tag_line(line.text).is_some() || line.is_delimiter()
}

fn is_prose(line: &PromptLine) -> bool {
    !is_structured(line.text) && line.heading_level.is_none()
}

/// Whether `line` is a field, a table row or JSON.
pub(super) fn is_structured(line: &str) -> bool {
    is_serialized(line) || split_field(line).is_some()
}

pub(super) fn is_serialized(line: &str) -> bool {
    let line = line.trim_start();
    line.starts_with(['|', '{', '}', ']']) || line.starts_with("[{") || line.starts_with("[\"") || line == "["
}

pub(super) fn is_numbered_item(line: &str) -> bool {
    layout::is_list_item(line) && line.trim_start().starts_with(|character: char| character.is_ascii_digit())
}

/// Splits `key: value`, `key=value` or `<key>value</key>`, which may be a list item. A numbered item is not a field.
pub(super) fn split_field(line: &str) -> Option<(&str, &str)> {
    let line = line.trim_start();
    if let Some(tag) = tags::Tag::parse(line).filter(|tag| !tag.is_closing) {
        let value = line[tag.length..].strip_suffix('>')?.strip_suffix(tag.name)?.strip_suffix("</")?;
        return Some((tag.name, value));
    }
    if is_numbered_item(line) {
        return None;
    }
    let (offset, separator) = line.match_indices([':', '：', '=']).next()?;
    let (key, value) = (&line[..offset], &line[offset + separator.len()..]);
    let key = key.trim_matches(|character: char| !character.is_alphanumeric());
    let is_key = key.contains(char::is_alphabetic)
        && key.len() <= MAX_KEY_BYTES
        && key.split_whitespace().nth(MAX_KEY_WORDS).is_none()
        && !key.contains(". ");
    // The colon of a time or a URL separates nothing.
    let is_separator =
        separator != ":" || !value.starts_with(|character: char| character.is_alphanumeric() || character == '/');
    (is_key && is_separator).then(|| (key, value.trim()))
}

/// Whether `body` reads as retrieved text or memories. Those may contain any word, but no paragraph of them consists
/// mostly of commands, and the application's own commands are not among them.
fn is_quoted_prose(body: &[&PromptLine]) -> bool {
    let is_own_command = |line: &&PromptLine| {
        // A list item may be a memory that has not changed, so only its first word counts.
        let has_directive = || !layout::is_list_item(line.text) && Keywords::find(line.text).has(Directive);
        line.is_stable() && (count_imperatives(line.text).0 > 0 || has_directive())
    };
    !body.iter().any(is_own_command)
        && body.chunk_by(|_, next| !next.starts_paragraph).all(|paragraph| {
            let counts =
                paragraph.iter().filter(|line| !layout::is_lead_in(line.text)).map(|line| count_imperatives(line.text));
            let (imperative_count, sentence_count) =
                counts.fold((0, 0), |sum, count| (sum.0 + count.0, sum.1 + count.1));
            let labels_instructions =
                layout::is_lead_in(paragraph[0].text) && Keywords::find(paragraph[0].text).has(Instruction);
            !labels_instructions && (imperative_count == 0 || 2 * imperative_count < sentence_count)
        })
}

/// Returns the number of imperative sentences in `line`, and the number of all its sentences.
pub(super) fn count_imperatives(line: &str) -> (usize, usize) {
    let text = line.trim_start_matches(|character: char| !character.is_alphabetic());
    let sentences = layout::split_sentences(TextSpan { offset: 0, text });
    (sentences.iter().filter(|sentence| Keywords::find(sentence.text).has(Imperative)).count(), sentences.len())
}
