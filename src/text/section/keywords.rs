//! Finds the keywords of `keywords.toml` in a line.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use serde::Deserialize;

use crate::text::vocabulary::is_cjk;

/// `keywords.toml` describes each class.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub(super) enum KeywordClass {
    Document,
    Context,
    Record,
    Instruction,
    Directive,
    Imperative,
    Untrusted,
    Example,
    EarlierPosition,
    WeakReference,
    Pronoun,
    Persona,
    OpenScope,
    Setting,
    Subject,
    Predicate,
    Clause,
}

struct KeywordMatcher {
    automaton: AhoCorasick,
    /// The class of each pattern of `automaton`.
    classes: Vec<KeywordClass>,
}

static MATCHER: LazyLock<KeywordMatcher> = LazyLock::new(|| {
    let lists: BTreeMap<KeywordClass, String> =
        toml::from_str(include_str!("keywords.toml")).expect("the built-in keyword lists are valid");
    let (mut patterns, mut classes) = (Vec::new(), Vec::new());
    for (class, list) in lists {
        for entry in list.split([',', '\n']).filter(|entry| !entry.trim().is_empty()) {
            patterns.push(normalize_words(entry));
            classes.push(class);
        }
    }
    KeywordMatcher { automaton: AhoCorasick::new(patterns).expect("the keyword lists fit an automaton"), classes }
});

/// The classes of the keywords in a text.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Keywords(u32);

impl Keywords {
    pub fn find(text: &str) -> Self {
        let words = normalize_words(text);
        let mut bits = 0;
        for found in MATCHER.automaton.find_overlapping_iter(&words) {
            let class = MATCHER.classes[found.pattern()];
            let is_valid = match class {
                KeywordClass::Imperative
                | KeywordClass::Pronoun
                | KeywordClass::Persona
                | KeywordClass::Subject
                | KeywordClass::Predicate => found.start() == 0,
                KeywordClass::EarlierPosition => !is_comparison(&words[..found.end()], &words[found.end()..]),
                KeywordClass::Instruction => !words[..found.end()].ends_with(" user agent "),
                _ => true,
            };
            bits |= u32::from(is_valid) << class as u32;
        }
        Self(bits)
    }

    pub fn has(self, class: KeywordClass) -> bool {
        self.0 & (1 << class as u32) != 0
    }

    pub fn has_any(self, classes: &[KeywordClass]) -> bool {
        classes.iter().any(|&class| self.has(class))
    }

    pub fn names_data(self) -> bool {
        self.has_any(&[KeywordClass::Document, KeywordClass::Context, KeywordClass::Record, KeywordClass::Untrusted])
    }

    pub fn merge(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Whether `words` end with "above" as a comparison, as in "orders above 100", "above the limit" or "18 and above".
fn is_comparison(words: &str, following_words: &str) -> bool {
    let next_word = following_words.split(' ').next().unwrap_or_default();
    let Some(preceding_words) = words.strip_suffix(" above ") else { return false };
    let lower_bound = [" and", " or"].iter().find_map(|conjunction| preceding_words.strip_suffix(conjunction));
    lower_bound.is_some_and(|bound| bound.ends_with(char::is_numeric))
        || next_word.starts_with(char::is_numeric)
        || ["the", "a", "all", "their"].contains(&next_word)
}

/// Returns the words of `text` in lowercase, with one space around each. `camelCase` is two words, and each character
/// of a script without spaces is one. So is a punctuation mark that ends a clause.
pub(super) fn normalize_words(text: &str) -> String {
    let mut words = String::with_capacity(text.len() + 2);
    words.push(' ');
    let mut previous = ' ';
    for character in text.chars().chain([' ']) {
        let is_boundary = !character.is_alphanumeric()
            || is_cjk(character)
            || is_cjk(previous)
            || (previous.is_lowercase() && character.is_uppercase());
        if is_boundary && !words.ends_with(' ') {
            words.push(' ');
        }
        if character.is_alphanumeric() {
            words.extend(character.to_lowercase());
        } else if ".,;:!?".contains(character) {
            words.push_str(". ");
        }
        previous = character;
    }
    words
}
