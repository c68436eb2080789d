//! Inspects and rewrites the regular expression in a schema's `pattern`.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;
use regex_syntax::hir::{Class, HirKind};

/// A class with more ranges, such as `\p{L}`, would cost more tokens than its constraint is worth.
const MAX_CLASS_RANGES: usize = 32;

/// Splits `pattern` into escapes, lookaround openers and single characters. Each token comes with whether it is
/// inside a bracketed class.
fn tokenize_pattern(pattern: &str) -> impl Iterator<Item = (&str, bool)> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)\\[pP](\{[^}]*\}|.)|\\.|\(\?<?[=!]|.").expect("the pattern is valid"));
    let mut is_in_class = false;
    TOKEN.find_iter(pattern).map(move |token| {
        is_in_class = (is_in_class || token.as_str() == "[") && token.as_str() != "]";
        (token.as_str(), is_in_class)
    })
}

pub(super) fn has_lookaround(pattern: &str) -> bool {
    tokenize_pattern(pattern).any(|(token, is_in_class)| !is_in_class && token.starts_with("(?"))
}

/// Replaces each Unicode property class in `pattern` by its ranges. Returns `None` if one is unknown or too large.
pub(super) fn expand_unicode_classes(pattern: &str) -> Option<String> {
    let mut expanded = String::new();
    for (token, is_in_class) in tokenize_pattern(pattern) {
        match token.starts_with(r"\p") || token.starts_with(r"\P") {
            true if is_in_class => expanded += &write_ranges(token)?,
            true => expanded += &format!("[{}]", write_ranges(token)?),
            false => expanded += token,
        }
    }
    Some(expanded)
}

fn write_ranges(class: &str) -> Option<String> {
    let ranges: Vec<(char, char)> = match regex_syntax::parse(class).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => class.iter().map(|range| (range.start(), range.end())).collect(),
        HirKind::Literal(literal) => str::from_utf8(&literal.0).ok()?.chars().map(|only| (only, only)).collect(),
        _ => return None,
    };
    // Regex engines share no escape for a character beyond U+FFFF, so such a character is written as itself.
    let escape = |character: char| match u16::try_from(character) {
        Ok(code) => format!(r"\u{code:04x}"),
        Err(_) => character.to_string(),
    };
    let mut text = String::new();
    for &(start, end) in &ranges {
        text += &escape(start);
        if start != end {
            write!(text, "-{}", escape(end)).ok()?;
        }
    }
    (ranges.len() <= MAX_CLASS_RANGES).then_some(text)
}
