//! Word boundaries and case folding. Stored filters depend on both, so a change here needs a migration that
//! deletes them.

/// The number of leading characters of a word that the filter distinguishes.
const MAX_PREFIX_CHARS: usize = 24;
/// The same limit in a script without spaces, where every character starts a word.
const MAX_UNSPACED_PREFIX_CHARS: usize = 4;

/// Whether a word starts at `current`, given the character before it. A capital letter after a lowercase one starts
/// a word too, so that the parts of an identifier are found.
pub(super) fn is_word_start(previous: Option<char>, current: char) -> bool {
    let is_boundary = |previous: char| {
        !previous.is_alphanumeric()
            || is_unspaced(previous)
            || is_unspaced(current)
            || (previous.is_lowercase() && current.is_uppercase())
    };
    current.is_alphanumeric() && previous.is_none_or(is_boundary)
}

/// Iterates over the words of `text`, each truncated to the length that the filter distinguishes. A word extends to
/// the next character that is not alphanumeric, so `getTotal` yields `getTotal` and `Total`.
pub(super) fn iter_words(text: &str) -> impl Iterator<Item = &str> {
    let mut previous = None;
    let starts = text.char_indices().filter(move |&(_, current)| is_word_start(previous.replace(current), current));
    starts.map(|(start, first)| {
        let max_chars = if is_unspaced(first) { MAX_UNSPACED_PREFIX_CHARS } else { MAX_PREFIX_CHARS };
        let characters = text[start..].chars().take(max_chars).take_while(|character| character.is_alphanumeric());
        &text[start..start + characters.map(char::len_utf8).sum::<usize>()]
    })
}

/// Maps all the letter cases of a character to one character.
pub(super) fn fold_case(character: char) -> char {
    if character.is_ascii() {
        return character.to_ascii_lowercase();
    }
    // The uppercase form merges variants such as the two lowercase sigmas. One that has several characters is skipped.
    let mut uppercase = character.to_uppercase();
    let merged = if uppercase.len() == 1 { uppercase.next().unwrap_or(character) } else { character };
    merged.to_lowercase().next().unwrap_or(character)
}

/// Whether `character` is Thai, Lao, Myanmar, Khmer, kana or Han. Those scripts have no spaces between words.
fn is_unspaced(character: char) -> bool {
    matches!(
        u32::from(character),
        0x0E00..=0x0EFF | 0x1000..=0x109F | 0x1780..=0x17FF | 0x3005..=0x9FFF | 0xF900..=0xFAFF | 0xFF66..=0xFF9F
            | 0x20000..=0x3FFFF
    )
}
