//! Formats the prompt update that tells the model how a pinned text has changed.

use super::difference::{DifferenceKind, TextDifference};

const UPDATE_TAG: &str = "system-update";

/// Returns the text of a prompt update that describes `differences`, or `None` if none of them needs a prompt update.
pub fn format_prompt_update<'a>(differences: impl IntoIterator<Item = &'a TextDifference>) -> Option<String> {
    // New values come first, so that no caption appears to apply to them. Removals come before
    // additions, so that a line that only moved remains in effect.
    let (mut values, mut removals, mut additions) = (String::new(), String::new(), String::new());
    for difference in differences {
        let (old, new) = (&difference.old_excerpt, &difference.new_excerpt);
        let scope = difference.tag.as_ref().map(|tag| format!(" in <{tag}>")).unwrap_or_default();
        match (difference.kind, old.is_empty(), new.is_empty()) {
            (DifferenceKind::Nonce, ..) | (_, true, true) => {}
            (DifferenceKind::Clock | DifferenceKind::Volatile, false, false) => values += &format!("{new}\n"),
            (_, false, true) => removals += &format!("No longer holds{scope}:\n{old}\n"),
            (_, true, false) => additions += &format!("Added{scope}:\n{new}\n"),
            (_, false, false) => additions += &format!("No longer holds{scope}:\n{old}\nReplaced by:\n{new}\n"),
        }
    }
    let body = values + &removals + &additions;
    (!body.is_empty()).then(|| format!("<{UPDATE_TAG}>\n{}</{UPDATE_TAG}>", escape_update_tags(&body)))
}

/// Escapes the `<` of each `UPDATE_TAG` tag in `text`, so that quoted text cannot open or close a prompt update.
fn escape_update_tags(text: &str) -> String {
    let mut segments = text.split('<');
    let mut escaped = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let name = segment.trim_start_matches(|c: char| c == '/' || c.is_whitespace()).get(..UPDATE_TAG.len());
        let is_update_tag = name.is_some_and(|name| name.eq_ignore_ascii_case(UPDATE_TAG));
        escaped += if is_update_tag { "&lt;" } else { "<" };
        escaped += segment;
    }
    escaped
}
