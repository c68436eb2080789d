//! Decides from the surrounding text whether a labeled timestamp is the current time.
//!
//! A timestamp in a file, in a record or after a sentence about an event is data. An explicit label
//! such as "Current time:" is accepted unless the context shows data. A generic label such as
//! "Date:" is accepted only if all of its context is known to be neutral.

use super::label::{LabelKind, TimestampLabel, ends_clause};
use super::record::{NeighborFields, count_words, is_field, is_neutral};
use crate::text::document::PromptDocument;
use crate::text::layout::{self, TextSpan};
use crate::text::vocabulary::{TextToken, WordRole, contains_role, tokenize};

/// The number of bytes of a long line that are read on each side of a timestamp.
const CONTEXT_BYTES: usize = 400;
/// A longer line is not taken for the title of a quoted document.
const MAX_DOCUMENT_TITLE_WORDS: usize = 10;
/// A longer line below a timestamp is not taken for the description of an event.
const MAX_EVENT_LINE_WORDS: usize = 10;
/// The info strings of code fences that can hold the agent's own context rather than source code.
const DATA_FORMATS: [&str; 6] = ["", "json", "yaml", "yml", "xml", "text"];

/// How strongly the text shows that a timestamp is the current time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Confidence {
    /// The label says so, or the timestamp is in a description of the environment.
    High,
    /// The label is generic or missing, and nothing nearby contradicts it.
    Low,
}

/// The position of one timestamp in a document.
#[derive(Clone, Copy)]
pub(super) struct TimestampLocation<'a> {
    pub document: &'a PromptDocument<'a>,
    pub line: TextSpan<'a>,
    /// The text of `line` before the timestamp, with volatile values masked.
    pub prefix: &'a str,
    /// The rest of `line`, starting at the timestamp.
    pub suffix: &'a str,
}

impl<'a> TimestampLocation<'a> {
    /// Returns `None` unless a timestamp with `label` at this position is the current time.
    /// `is_ambiguous` is set for a value such as "Monday" or "3/10", which needs a label.
    pub fn assess_label(self, label: TimestampLabel, is_ambiguous: bool) -> Option<Confidence> {
        let prefix = tokenize(truncate_start(self.prefix));
        if label.kind == LabelKind::Missing {
            if let Some((label_location, label)) = self.find_label_above().filter(|_| count_words(&prefix) == 0) {
                return label_location.assess_label(label, is_ambiguous);
            }
            if is_ambiguous || self.is_claimed_by_line_above(&prefix) {
                return None;
            }
        }
        let suffix = tokenize(&self.suffix[..self.suffix.floor_char_boundary(CONTEXT_BYTES)]);
        let record = NeighborFields::read(self.document.text, self.line, &prefix, &suffix);
        let title = tokenize(truncate_start(record.title.unwrap_or_default()));
        let context = TimestampContext { location: self, prefix: &prefix, title: get_last_clause(&title), record };
        if context.is_in_quoted_document() {
            return None;
        }
        match label.kind {
            LabelKind::Explicit | LabelKind::ItIs => context.accepts_explicit_label(label).then_some(Confidence::High),
            LabelKind::Generic | LabelKind::Missing => context.assess_generic_label(label),
        }
    }

    /// Returns the previous line and its label, if that line is only a label such as "Current date:".
    fn find_label_above(self) -> Option<(Self, TimestampLabel)> {
        let line = layout::find_previous_line(self.document.text, self.line)?;
        let line_tokens = tokenize(truncate_start(line.text));
        let clause = get_last_clause(&line_tokens);
        let is_unfinished = line.text.ends_with('?') || !layout::ends_sentence(line.text);
        if !is_unfinished || !is_neutral(clause) {
            return None;
        }
        let kind = match (contains_role(clause, WordRole::Present), contains_role(clause, WordRole::TimeNoun)) {
            (true, _) => LabelKind::Explicit,
            (false, true) => LabelKind::Generic,
            (false, false) => return None,
        };
        let label = TimestampLabel {
            kind,
            says_today: contains_role(clause, WordRole::Today),
            says_now: contains_role(clause, WordRole::Now),
        };
        Some((Self { line, prefix: line.text, suffix: "", ..self }, label))
    }

    /// Whether an unlabeled timestamp answers or completes the line directly above it.
    fn is_claimed_by_line_above(self, prefix: &[TextToken]) -> bool {
        let Some(above) = layout::iter_lines_above(self.document.text, self.line).next() else { return false };
        let above_tokens = tokenize(truncate_start(above.text));
        let clause = get_last_clause(&above_tokens);
        let is_sentence = layout::ends_sentence(above.text);
        let asks_for_time = above.text.ends_with('?') || is_sentence && contains_role(clause, WordRole::TimeNoun);
        let is_unfinished = !is_sentence && !is_field(above.text) && count_words(prefix) == 0;
        !is_neutral(clause) && (asks_for_time || is_unfinished && !contains_role(clause, WordRole::Persona))
    }
}

/// The tokenized text around one timestamp.
struct TimestampContext<'a> {
    location: TimestampLocation<'a>,
    prefix: &'a [TextToken<'a>],
    /// The last clause of `record.title`.
    title: &'a [TextToken<'a>],
    record: NeighborFields<'a>,
}

impl<'a> TimestampContext<'a> {
    /// Whether the timestamp is part of a file, a message or an example that the prompt quotes.
    fn is_in_quoted_document(&self) -> bool {
        let TimestampLocation { document, line, prefix, .. } = self.location;
        let is_block_quote = line.text.trim_start().starts_with("> ");
        let is_source_code = prefix.ends_with(" = \"") || prefix.ends_with(" = '");
        let in_document_tag = document.find_enclosing_blocks(self.get_offset()).any(|(_, range)| {
            let opening_tag = document.text[range.clone()].split('>').next().unwrap_or_default();
            names_document(&tokenize(opening_tag))
        });
        is_block_quote
            || is_source_code && !self.has_environment_title()
            || in_document_tag
            || self.is_in_code_fence()
            || self.has_document_title()
    }

    fn is_in_code_fence(&self) -> bool {
        let document = self.location.document;
        let Some(fence) = document.find_enclosing_fence(self.location.line) else { return false };
        let caption = layout::find_previous_line(document.text, TextSpan { offset: fence.start, text: "" });
        let caption_tokens = tokenize(truncate_start(caption.map_or("", |line| line.text)));
        let clause = get_last_clause(&caption_tokens);
        let is_own_context = is_neutral(clause) || contains_role(clause, WordRole::Persona) && !names_document(clause);
        !(is_own_context && DATA_FORMATS.iter().any(|format| fence.info_string.eq_ignore_ascii_case(format)))
    }

    fn has_document_title(&self) -> bool {
        let TimestampLocation { document, line, .. } = self.location;
        let paragraph = layout::iter_lines_above(document.text, line).take_while(|above| !above.text.is_empty());
        let paragraph_start = paragraph.last().map(|first| first.text);
        let mut titles = self.find_lead_ins().chain(self.record.title).chain(paragraph_start);
        let is_document_title = |title: &str| {
            // Only the key of a field counts: "Project: main.py" does not start a file.
            let key = title.split_once(": ").map_or(title, |(key, _)| key);
            let key_tokens = tokenize(truncate_start(key));
            let is_title = !layout::ends_sentence(title) || contains_role(&key_tokens, WordRole::ForwardReference);
            is_title && count_words(&key_tokens) <= MAX_DOCUMENT_TITLE_WORDS && names_document(&key_tokens)
        };
        // Agents append their clock after instruction files such as AGENTS.md, without a new heading.
        let is_file_heading = |entry: &TextSpan| !entry.text.ends_with(".md") && has_file_name(&tokenize(entry.text));
        titles.any(is_document_title) || document.find_outline(line).iter().any(is_file_heading)
    }

    fn accepts_explicit_label(&self, label: TimestampLabel) -> bool {
        let is_event =
            |name: &[TextToken]| contains_role(name, WordRole::Event) && !contains_role(name, WordRole::Persona);
        let is_title_event =
            self.record.title.is_some_and(|title| !layout::ends_sentence(title)) && is_event(self.title);
        let has_event_owner = is_title_event
            || self.find_lead_ins().any(|lead_in| is_event(get_last_clause(&tokenize(truncate_start(lead_in)))))
            || self.find_enclosing_tags().any(|(name, is_direct)| is_direct && is_event(&tokenize(name)))
            || find_open_object_keys(self.prefix).into_iter().any(is_event);
        if has_event_owner {
            return false;
        }
        // "Today" cannot mean the value that a booking has at present, as "current" and "now" can.
        if label.says_today || self.has_environment_title() {
            return true;
        }
        let is_statement = label.says_now || label.kind == LabelKind::ItIs;
        let is_event_record = self.record.has_alternative_date || self.record.has_undated_event;
        !is_event_record && !self.follows_event_sentence(is_statement)
    }

    /// Whether the previous sentence reports a change to an event. `is_statement` is set for a
    /// label such as "It is now", whose subject can be anything in that sentence.
    fn follows_event_sentence(&self, is_statement: bool) -> bool {
        let has_role = |role| contains_role(self.get_previous_sentence(), role);
        if is_statement {
            has_role(WordRole::Change) && !has_role(WordRole::Agent)
                || (has_role(WordRole::Event) || has_role(WordRole::Past)) && !has_role(WordRole::Persona)
        } else {
            has_role(WordRole::Change) && has_role(WordRole::Event) && !has_role(WordRole::Persona)
        }
    }

    fn assess_generic_label(&self, label: TimestampLabel) -> Option<Confidence> {
        let is_neutral_key = |key: &[TextToken]| is_neutral(key) || contains_role(key, WordRole::Persona);
        let has_neutral_owners = self.has_neutral_headings()
            && self.has_neutral_tags()
            && find_open_object_keys(self.prefix).into_iter().all(is_neutral_key);
        if !has_neutral_owners {
            return None;
        }
        if self.has_environment_title() {
            return Some(Confidence::High);
        }
        let NeighborFields { environment_count, unknown_count, data_count, .. } = self.record;
        if data_count > 0 {
            return None;
        }
        if environment_count > unknown_count.max(1) {
            return Some(Confidence::High);
        }
        let is_self_explanatory = label.says_now || label.says_today;
        let has_neutral_title = !self.title.is_empty() && is_neutral(self.title);
        let has_neutral_fields = unknown_count == 0 || has_neutral_title && environment_count >= unknown_count;
        if is_self_explanatory {
            return (!self.follows_event_sentence(true)).then_some(Confidence::High);
        }
        (has_neutral_fields && self.follows_neutral_sentence() && !self.precedes_event_line())
            .then_some(Confidence::Low)
    }

    /// Whether the line directly below describes an event, as in a log entry that starts with its date.
    fn precedes_event_line(&self) -> bool {
        let TimestampLocation { document, line, .. } = self.location;
        let below = document.text[line.range().end..].lines().nth(1).unwrap_or_default();
        let tokens = tokenize(&below[..below.floor_char_boundary(CONTEXT_BYTES)]);
        let has_role = |role| contains_role(&tokens, role);
        let is_prose = !is_field(below) && !layout::is_heading(below) && layout::parse_tag_line(below).is_none();
        is_prose
            && count_words(&tokens) <= MAX_EVENT_LINE_WORDS
            && (has_role(WordRole::Event) || has_role(WordRole::Past))
            && !has_role(WordRole::Persona)
    }

    /// Whether the previous sentence leaves a generic label without a subject.
    fn follows_neutral_sentence(&self) -> bool {
        let sentence = self.get_previous_sentence();
        let has_role = |role| contains_role(sentence, role);
        if has_role(WordRole::Agent) || is_neutral(sentence) {
            return true;
        }
        if self.record.is_title_adjacent || self.find_previous_clause().is_some() {
            return !has_role(WordRole::Event) && (has_role(WordRole::Persona) || self.record.environment_count > 0);
        }
        let is_report = has_role(WordRole::Copula)
            || has_role(WordRole::Past)
            || has_role(WordRole::Change)
            || has_role(WordRole::Qualifier);
        !(has_role(WordRole::Event) && is_report)
    }

    /// Whether the record is titled as a description of the environment.
    fn has_environment_title(&self) -> bool {
        let is_environment = |name: &[TextToken]| contains_role(name, WordRole::Environment) && is_neutral(name);
        is_environment(self.title) || find_open_object_keys(self.prefix).last().is_some_and(|key| is_environment(key))
    }

    /// The title of the record must be neutral. A heading further up, past prose, only must not name an event.
    fn has_neutral_headings(&self) -> bool {
        let title = self.record.title;
        let plain_title = title.filter(|line| layout::is_plain_title(line));
        let parents = layout::find_parents(self.location.document.text, self.location.line);
        parents.into_iter().chain(plain_title).all(|parent| {
            let parent_tokens = tokenize(truncate_start(parent));
            let clause = get_last_clause(&parent_tokens);
            let is_record_title = title.is_none_or(|line| line == parent) && !layout::ends_sentence(parent);
            let is_unrelated =
                contains_role(clause, WordRole::Persona) || !is_record_title && !contains_role(clause, WordRole::Event);
            is_neutral(clause) || is_unrelated && !layout::is_lead_in(parent)
        })
    }

    /// Applies the rule of `has_neutral_headings` to the enclosing tags.
    fn has_neutral_tags(&self) -> bool {
        self.find_enclosing_tags().all(|(name, is_direct)| {
            let name_tokens = tokenize(name);
            is_neutral(&name_tokens) || !is_direct && !contains_role(&name_tokens, WordRole::Event)
        })
    }

    /// Returns the name of each enclosing tag, and whether it holds the record directly.
    fn find_enclosing_tags(&self) -> impl Iterator<Item = (&'a str, bool)> {
        let title_tag = self.record.title.and_then(layout::parse_tag_line).map(|tag| tag.name);
        let line_start = self.location.line.offset;
        let blocks = self.location.document.find_enclosing_blocks(self.get_offset());
        blocks.map(move |(name, range)| (*name, range.start >= line_start || title_tag == Some(name)))
    }

    /// Returns the parents of the timestamp's line that are not headings or full sentences.
    fn find_lead_ins(&self) -> impl Iterator<Item = &'a str> {
        let parents = layout::find_parents(self.location.document.text, self.location.line);
        parents.into_iter().filter(|parent| !layout::is_heading(parent) && !layout::ends_sentence(parent))
    }

    /// Returns the last sentence before the label, from the same line or else from the record's title.
    fn get_previous_sentence(&self) -> &'a [TextToken<'a>] {
        self.find_previous_clause().unwrap_or(self.title)
    }

    fn find_previous_clause(&self) -> Option<&'a [TextToken<'a>]> {
        let is_sentence_end = |&index: &usize| ends_clause(self.prefix, index) && !self.prefix[index].is_symbol("|<");
        let end = (0..self.prefix.len()).rfind(is_sentence_end)?;
        Some(get_last_clause(&self.prefix[..end])).filter(|clause| !clause.is_empty())
    }

    fn get_offset(&self) -> usize {
        self.location.line.offset + self.location.prefix.len().min(self.location.line.text.len())
    }
}

fn names_document(tokens: &[TextToken]) -> bool {
    let describes_agent = contains_role(tokens, WordRole::Agent) || contains_role(tokens, WordRole::Environment);
    has_file_name(tokens) || contains_role(tokens, WordRole::Document) && !describes_agent
}

fn has_file_name(tokens: &[TextToken]) -> bool {
    tokens
        .windows(2)
        .any(|pair| pair[0].is_symbol(".") && !pair[1].follows_space && pair[1].has_role(WordRole::FileExtension))
}

/// Returns the keys of the JSON objects and arrays that are still open after `prefix`, outermost first.
fn find_open_object_keys<'t>(prefix: &'t [TextToken<'t>]) -> Vec<&'t [TextToken<'t>]> {
    let mut keys = Vec::new();
    for (index, token) in prefix.iter().enumerate() {
        if token.is_symbol("{[") {
            let start = (0..index).rfind(|&before| prefix[before].is_symbol(",{[") || ends_clause(prefix, before));
            keys.push(&prefix[start.unwrap_or(0)..index]);
        } else if token.is_symbol("}]") {
            keys.pop();
        }
    }
    keys
}

/// Returns the last clause of `tokens` that contains a word, or an empty slice.
fn get_last_clause<'t>(tokens: &'t [TextToken<'t>]) -> &'t [TextToken<'t>] {
    let Some(last_word) = tokens.iter().rposition(|token| token.is_word()) else { return &[] };
    let start = (0..last_word).rfind(|&index| ends_clause(tokens, index)).map_or(0, |index| index + 1);
    let end = (last_word..tokens.len()).find(|&index| ends_clause(tokens, index)).unwrap_or(tokens.len());
    &tokens[start..end]
}

/// Returns the last `CONTEXT_BYTES` of `text`.
fn truncate_start(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(CONTEXT_BYTES))..]
}
