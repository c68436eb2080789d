//! The word lists of `vocabulary.toml`, and a tokenizer that looks up words and phrases in them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::LazyLock;

use serde::Deserialize;

/// Longer text yields no tokens. Tokens can take 64 times the memory of their text, and a sentence
/// of this length is data that contains no clock.
const MAX_TOKENIZED_BYTES: usize = 256 << 10;
const INITIAL_TOKEN_CAPACITY: usize = 64;
/// The zero of the ASCII, Arabic, Persian, Devanagari, Bengali and full-width digits.
const ZERO_DIGITS: [char; 6] = ['0', '٠', '۰', '०', '০', '０'];
/// The distance between a full-width character and its ASCII equivalent.
const FULL_WIDTH_OFFSET: u32 = 0xfee0;
/// Converting the Turkish İ to lowercase produces an i followed by this character.
const COMBINING_DOT_ABOVE: char = '\u{307}';

pub(super) static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| {
    Vocabulary::new(toml::from_str(include_str!("vocabulary.toml")).expect("the built-in vocabulary.toml is valid"))
});

/// The function of a word in a timestamp, in its label or in the surrounding text. Each variant is
/// a list under `[words]` in `vocabulary.toml`, which documents it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub(super) enum WordRole {
    Present,
    TimeNoun,
    Copula,
    ItIs,
    Filler,
    Qualifier,
    Conjunction,
    Locative,
    Neutral,
    Event,
    Persona,
    Agent,
    Today,
    Now,
    Environment,
    EnvironmentKey,
    RecordKey,
    Alternative,
    Change,
    Past,
    Document,
    FileExtension,
    ForwardReference,
    BackwardReference,
    Connector,
    Am,
    Pm,
    HourUnit,
    MinuteUnit,
    SecondUnit,
    MonthUnit,
    DayUnit,
    Region,
}

/// What the vocabulary lists for one word or phrase.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WordAttributes {
    /// One bit for each `WordRole`.
    role_bits: u64,
    /// The month that the word names. January is 1.
    pub month: Option<u8>,
    /// The weekday that the word names. Monday is 0.
    pub weekday: Option<u8>,
    /// The offset of the time zone that the word names, in minutes east of UTC.
    pub utc_offset: Option<i16>,
}

/// Locates a nonce: the letters and digits after `key`, in a line that starts with `line_prefix`.
#[derive(Deserialize)]
pub(super) struct NoncePattern {
    pub line_prefix: String,
    pub key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VocabularyFile {
    nonces: Vec<NoncePattern>,
    words: BTreeMap<WordRole, String>,
    zones: BTreeMap<i16, String>,
    months: [String; 12],
    weekdays: [String; 7],
}

pub(super) struct Vocabulary {
    pub nonces: Vec<NoncePattern>,
    /// Maps each phrase to its attributes, and each proper prefix of a phrase to `None`. The map is
    /// never iterated, so its order cannot affect a result.
    phrases: HashMap<String, Option<WordAttributes>>,
}

impl Vocabulary {
    fn new(file: VocabularyFile) -> Self {
        let mut vocabulary = Self { nonces: file.nonces, phrases: HashMap::new() };
        for (&role, list) in &file.words {
            vocabulary.add_phrases(list, |attributes| attributes.role_bits |= 1 << role as u32);
        }
        for (&utc_offset, list) in &file.zones {
            vocabulary.add_phrases(list, |attributes| attributes.utc_offset = Some(utc_offset));
        }
        for (month, list) in (1..).zip(&file.months) {
            vocabulary.add_phrases(list, |attributes| attributes.month = Some(month));
        }
        for (weekday, list) in (0..).zip(&file.weekdays) {
            vocabulary.add_phrases(list, |attributes| attributes.weekday = Some(weekday));
        }
        vocabulary
    }

    /// Calls `update` on the attributes of each phrase in `list`, which commas and newlines separate.
    fn add_phrases(&mut self, list: &str, update: impl Fn(&mut WordAttributes)) {
        for phrase in list.split([',', '\n']).filter(|phrase| !phrase.trim().is_empty()) {
            let mut key = String::new();
            for lexeme in split_lexemes(phrase) {
                lexeme.append_lookup_key(&mut key);
                self.phrases.entry(key.clone()).or_default();
            }
            update(self.phrases.entry(key).or_default().get_or_insert_default());
        }
    }

    /// Returns the lexeme count and the attributes of the longest phrase that `lexemes` start with.
    /// `key_buffer` is scratch space.
    fn find_longest_phrase(&self, lexemes: &[TextToken], key_buffer: &mut String) -> Option<(usize, WordAttributes)> {
        key_buffer.clear();
        let mut longest = None;
        for (index, lexeme) in lexemes.iter().enumerate() {
            lexeme.append_lookup_key(key_buffer);
            match self.phrases.get(key_buffer.as_str()) {
                Some(Some(attributes)) => longest = Some((index + 1, *attributes)),
                Some(None) => {}
                None => break,
            }
        }
        longest
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenKind {
    Word,
    Number {
        value: u64,
        digit_count: usize,
    },
    /// Any other character, normalized to ASCII where it has an equivalent.
    Symbol(char),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TextToken<'a> {
    /// The byte offset of `text` in the tokenized text.
    pub offset: usize,
    pub text: &'a str,
    pub kind: TokenKind,
    pub follows_space: bool,
    pub attributes: WordAttributes,
}

impl TextToken<'_> {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.text.len()
    }

    pub fn has_role(&self, role: WordRole) -> bool {
        self.attributes.role_bits & (1 << role as u32) != 0
    }

    pub fn has_any_role(&self, roles: &[WordRole]) -> bool {
        roles.iter().any(|&role| self.has_role(role))
    }

    pub fn is_word(&self) -> bool {
        self.kind == TokenKind::Word
    }

    pub fn is_time_zone(&self) -> bool {
        self.attributes.utc_offset.is_some()
    }

    /// Whether the token is one of the characters in `symbols`.
    pub fn is_symbol(&self, symbols: &str) -> bool {
        matches!(self.kind, TokenKind::Symbol(symbol) if symbols.contains(symbol))
    }

    /// Appends the normalized form under which the vocabulary stores the token.
    fn append_lookup_key(&self, key: &mut String) {
        match self.kind {
            TokenKind::Word => {
                key.extend(self.text.chars().flat_map(char::to_lowercase).filter(|&c| c != COMBINING_DOT_ABOVE));
            }
            TokenKind::Number { value, .. } => key.push_str(&value.to_string()),
            TokenKind::Symbol(symbol) => key.push(symbol),
        }
        key.push(' ');
    }
}

pub(super) fn contains_role(tokens: &[TextToken], role: WordRole) -> bool {
    tokens.iter().any(|token| token.has_role(role))
}

/// Splits `text` into numbers, symbols and words. A phrase from the vocabulary is one word.
pub(super) fn tokenize(text: &str) -> Vec<TextToken<'_>> {
    if text.len() > MAX_TOKENIZED_BYTES {
        return Vec::new();
    }
    let lexemes = split_lexemes(text);
    let mut tokens = Vec::with_capacity(lexemes.len());
    let mut remaining = &lexemes[..];
    let mut key_buffer = String::new();
    while let Some(&first) = remaining.first() {
        let phrase = if first.is_word() { VOCABULARY.find_longest_phrase(remaining, &mut key_buffer) } else { None };
        let (lexeme_count, attributes) = phrase.unwrap_or((1, WordAttributes::default()));
        let end = remaining[lexeme_count - 1].range().end;
        tokens.push(TextToken { text: &text[first.offset..end], attributes, ..first });
        remaining = &remaining[lexeme_count..];
    }
    tokens
}

/// Splits `text` into runs of digits, runs of letters and single symbols, without attributes. A
/// camelCase word is split at each capital, and a script without spaces at each character.
fn split_lexemes(text: &str) -> Vec<TextToken<'_>> {
    let mut lexemes: Vec<TextToken> = Vec::with_capacity(text.len().min(INITIAL_TOKEN_CAPACITY));
    let mut follows_space = false;
    let mut last_char = ' ';
    for (offset, current) in text.char_indices() {
        let previous = std::mem::replace(&mut last_char, current);
        if current.is_whitespace() || is_invisible(current) {
            follows_space |= current.is_whitespace();
            continue;
        }
        let kind = match parse_digit(current) {
            Some(value) => TokenKind::Number { value, digit_count: 1 },
            None if is_letter(current) => TokenKind::Word,
            None => TokenKind::Symbol(normalize_symbol(current)),
        };
        let end = offset + current.len_utf8();
        if let Some(last) = lexemes.last_mut().filter(|last| last.range().end == offset) {
            let merged_kind = match (last.kind, kind) {
                (TokenKind::Word, TokenKind::Word) if !is_word_boundary(previous, current) => Some(kind),
                (TokenKind::Number { value, digit_count }, TokenKind::Number { value: digit, .. }) => {
                    let value = value.saturating_mul(10).saturating_add(digit);
                    Some(TokenKind::Number { value, digit_count: digit_count + 1 })
                }
                _ => None,
            };
            if let Some(merged_kind) = merged_kind {
                last.kind = merged_kind;
                last.text = &text[last.offset..end];
                continue;
            }
        }
        let attributes = WordAttributes::default();
        lexemes.push(TextToken { offset, text: &text[offset..end], kind, follows_space, attributes });
        follows_space = false;
    }
    lexemes
}

fn is_word_boundary(previous: char, current: char) -> bool {
    is_cjk(previous) || is_cjk(current) || previous.is_lowercase() && current.is_uppercase()
}

fn parse_digit(character: char) -> Option<u64> {
    let mut distances = ZERO_DIGITS.iter().filter_map(|&zero| u64::from(character).checked_sub(u64::from(zero)));
    distances.find(|&value| value < 10)
}

/// Whether `character` is a letter, or a combining mark that Unicode does not class as alphabetic.
fn is_letter(character: char) -> bool {
    character.is_alphabetic()
        || matches!(character, '\u{300}'..='\u{36f}' | '\u{93c}' | '\u{94d}' | '\u{e47}'..='\u{e4e}')
}

/// Whether `character` is Kana, Han or Hangul. These scripts attach particles and units without a space.
pub(super) fn is_cjk(character: char) -> bool {
    matches!(character, '\u{3040}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}')
}

/// Whether `character` is a zero-width character, a direction mark or the byte order mark.
fn is_invisible(character: char) -> bool {
    matches!(character, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{61c}' | '\u{feff}')
}

fn normalize_symbol(symbol: char) -> char {
    match symbol {
        '’' | 'ʼ' => '\'',
        '،' | '、' => ',',
        '−' => '-',
        '॰' => '.',
        '\u{ff01}'..='\u{ff5e}' => char::from_u32(u32::from(symbol) - FULL_WIDTH_OFFSET).unwrap_or(symbol),
        _ => symbol,
    }
}
