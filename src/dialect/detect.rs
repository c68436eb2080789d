//! Detects the dialect of a request from its path, headers or content.

use crate::json::{Json, Node, Object};
use crate::transcript::Dialect;

/// Recognizes the JSON shapes that only one dialect has.
pub trait ShapeDetector {
    fn is_distinctive_tool(&self, tool: &Node) -> bool;
    /// Considers the message's own keys, not its content parts.
    fn is_distinctive_message(&self, message: &Node) -> bool;
    fn is_distinctive_part(&self, part: &Node) -> bool;
}

fn find_dialect(predicate: impl Fn(Dialect) -> bool) -> Option<Dialect> {
    Dialect::ALL.into_iter().find(|&dialect| predicate(dialect))
}

/// Returns the dialect whose endpoint is exactly `path`, which is relative to the API's base path.
pub fn from_endpoint_path(path: &str) -> Option<Dialect> {
    find_dialect(|dialect| path.trim_end_matches('/').eq_ignore_ascii_case(dialect.endpoint_path()))
}

/// Returns the dialect whose endpoint follows a prefix in `path`, as in `deployments/NAME/chat/completions`.
pub fn from_nested_path(path: &str) -> Option<Dialect> {
    find_dialect(|dialect| {
        let prefix = path.trim_end_matches('/').strip_suffix(dialect.endpoint_path());
        dialect.spec().allows_nested_endpoint && prefix.is_some_and(|prefix| prefix.ends_with('/'))
    })
}

/// Returns the dialect whose token counting endpoint is exactly `path`.
pub fn from_token_count_path(path: &str) -> Option<Dialect> {
    find_dialect(|dialect| dialect.spec().token_count_path == Some(path.trim_end_matches('/')))
}

/// Returns the dialect whose endpoint ends `path`, ignoring letter case and any query string.
pub fn from_path_suffix(path: &str) -> Option<Dialect> {
    let path = path.split('?').next().unwrap_or_default().trim_end_matches('/').to_ascii_lowercase();
    find_dialect(|dialect| path.ends_with(dialect.endpoint_path()))
}

/// Guesses the client's dialect for a request to any `path`, so that an error can use that dialect's format.
pub fn from_request_head(path: &str, has_header: impl Fn(&str) -> bool) -> Dialect {
    let path = path.trim_end_matches('/');
    if path.contains("/threads/") && path.ends_with("messages") {
        // `threads/ID/messages` belongs to OpenAI's Assistants API.
        return Dialect::DEFAULT;
    }
    let has_vendor_marker = |dialect: Dialect| {
        let spec = dialect.spec();
        spec.token_count_path.is_some_and(|suffix| path.ends_with(suffix))
            || spec.http.version_header.is_some_and(|(name, _)| has_header(name))
    };
    find_dialect(|dialect| path.ends_with(dialect.endpoint_path()))
        .or_else(|| find_dialect(has_vendor_marker))
        .unwrap_or(Dialect::DEFAULT)
}

/// Detects the dialect of a request body. Returns `None` if `body` has the history key of no dialect.
pub fn from_body(body: &Object) -> Option<Dialect> {
    let fallback = find_dialect(|dialect| body.get(dialect.spec().history_key).is_some())?;
    let history_key = fallback.spec().history_key;
    let candidates: Vec<_> =
        Dialect::ALL.into_iter().filter(|dialect| dialect.spec().history_key == history_key).collect();
    Some(match_content(&candidates, body, &body.get(history_key)?.to_elements()).unwrap_or(fallback))
}

/// Detects the dialect of `messages`, given any top-level `fields` that came with them. Plain text messages are the
/// same in every dialect, and give [`Dialect::DEFAULT`].
pub fn from_messages(fields: &Object, messages: &[Json]) -> Dialect {
    match_content(&Dialect::ALL, fields, messages).unwrap_or(Dialect::DEFAULT)
}

/// Returns the candidate that has the first distinctive top-level key, tool or message, checked in that order.
fn match_content(candidates: &[Dialect], fields: &Object, messages: &[Json]) -> Option<Dialect> {
    let has_distinctive_key =
        |dialect: &Dialect| dialect.spec().distinctive_keys.iter().any(|key| fields.get(key).is_some());
    if let Some(dialect) = candidates.iter().copied().rfind(has_distinctive_key) {
        return Some(dialect);
    }
    let match_shape = |node: &Node, is_distinctive: fn(&dyn ShapeDetector, &Node) -> bool| {
        candidates.iter().copied().find(|dialect| is_distinctive(dialect.format(), node))
    };
    let match_tool = |tool: &Json| match_shape(&tool.to_node(), |format, tool| format.is_distinctive_tool(tool));
    let match_part = |part: &Node| match_shape(part, |format, part| format.is_distinctive_part(part));
    let match_message = |message: &Json| {
        let message = message.to_node();
        match_shape(&message, |format, message| format.is_distinctive_message(message))
            .or_else(|| message.get("content")?.elements().iter().find_map(match_part))
    };
    let tools = fields.get("tools").map(Json::to_elements).unwrap_or_default();
    tools.iter().find_map(match_tool).or_else(|| messages.iter().find_map(match_message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transcript::Dialect::{Chat, Messages, Responses};

    #[test]
    fn from_body_uses_the_first_distinctive_shape() {
        for (body, expected) in [
            (r#"{"model":"m"}"#, None),
            (r#"{"input":"hi"}"#, Some(Responses)),
            (r#"{"messages":[{"role":"user","content":"hi"}]}"#, Some(Chat)),
            (r#"{"messages":[],"stop_sequences":["x"]}"#, Some(Messages)),
            (r#"{"messages":[],"tools":[{"type":"bash_20250124","name":"bash"}]}"#, Some(Messages)),
            (r#"{"messages":[{"content":[{"type":"image"}]}],"tools":[{"function":{}}]}"#, Some(Chat)),
            (r#"{"messages":[{"content":[{"type":"thinking","thinking":"t","signature":"s"}]}]}"#, Some(Messages)),
            (r#"{"messages":[{"content":[{"type":"thinking","thinking":[]}]}]}"#, Some(Chat)),
            (r#"{"messages":[{"content":[{"type":"input_text"}]}]}"#, Some(Chat)),
        ] {
            assert_eq!(from_body(&Json::from_static(body).to_object()), expected, "{body}");
        }
    }

    #[test]
    fn only_chat_has_a_nested_endpoint() {
        assert_eq!(from_nested_path("deployments/a/chat/completions/"), Some(Chat));
        assert_eq!(from_nested_path("threads/a/messages"), None);
        assert_eq!(from_request_head("/v1/threads/a/messages", |_| false), Chat);
        assert_eq!(from_request_head("/v1/models", |name| name == "anthropic-version"), Messages);
    }
}
