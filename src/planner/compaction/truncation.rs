//! Truncates the text of tool results, in any dialect.

use crate::dialect::read;
use crate::json::{Json, Object};
use crate::transcript::WireMessage;

/// The keys under which the dialects store a tool result's text, or the lists that contain it.
const TEXT_KEYS: [&str; 3] = ["content", "output", "text"];
/// The elements of a list share the size limit equally, but each gets at least this many bytes.
const MIN_ELEMENT_BYTES: usize = 200;

/// Returns `message` with the middle of each long text removed, leaving about `max_bytes` in total.
pub fn truncate_tool_results(message: &WireMessage, max_bytes: usize) -> WireMessage {
    read::parse_message(message.dialect, truncate_json(&message.to_json(), max_bytes))
}

fn truncate_json(json: &Json, max_bytes: usize) -> Json {
    if json.is_array() {
        let elements = json.to_elements();
        let max_element_bytes = (max_bytes / elements.len().max(1)).max(MIN_ELEMENT_BYTES);
        return Json::from_elements(elements.iter().map(|element| truncate_json(element, max_element_bytes)));
    }
    if json.is_object() {
        let truncate_member = |(key, value): (&Json, &Json)| {
            let has_text = TEXT_KEYS.iter().any(|name| key.equals_str(name));
            (key.clone(), if has_text { truncate_json(value, max_bytes) } else { value.clone() })
        };
        return json.to_object().iter().map(truncate_member).collect::<Object>().into();
    }
    let Some(text) = json.to_text().filter(|text| text.len() > max_bytes) else { return json.clone() };
    let head_end = text.floor_char_boundary(max_bytes / 2);
    let tail_start = text.ceil_char_boundary(text.len() - max_bytes / 2);
    Json::from_value(&format!(
        "{}\n[{} bytes left out]\n{}",
        &text[..head_end],
        tail_start - head_end,
        &text[tail_start..]
    ))
}
