//! Parses upstream errors of any shape, and writes errors in the client's dialect.

use bytes::Bytes;

use crate::json::{Json, Object};
use crate::profile::{GENERIC_PROFILE, Profile, Refusal};
use crate::transcript::Dialect;

/// The number of bytes used as the message when a body has none, such as a gateway's HTML page.
const MAX_EXCERPT_BYTES: usize = 2000;

/// Clients compact their history when they receive this error code.
const OVERFLOW_CODE: &str = "context_length_exceeded";

/// OpenAI's code and type for an exhausted balance. Unlike a rate limit, it does not pass with time.
const QUOTA_CODE: &str = "insufficient_quota";

/// The maximum number of bytes of one reply that are held in memory.
pub const MAX_REPLY_BYTES: usize = 64 << 20;

/// Error type names by HTTP status. The reverse lookup gives a status to an error inside a stream.
const ERROR_TYPES: [(u16, &str); 10] = [
    (400, "invalid_request_error"),
    (401, "authentication_error"),
    (402, "billing_error"),
    (403, "permission_error"),
    (404, "not_found_error"),
    (409, "conflict_error"),
    (413, "request_too_large"),
    (429, "rate_limit_error"),
    (504, "timeout_error"),
    (529, "overloaded_error"),
];

/// A failed response whose error code contains one of these was caused by the request.
const INVALID_REQUEST_KEYWORDS: [&str; 3] = ["invalid_prompt", "image", "policy"];

/// A dialect-neutral API error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderError {
    pub status: u16,
    pub code: Option<String>,
    pub param: Option<String>,
    pub message: String,
}

/// Builds an error body in the format of `dialect`.
pub fn build_error_body(dialect: Dialect, status: u16, code: &str, message: &str) -> Bytes {
    ProviderError { status, code: Some(code.into()), param: None, message: message.into() }.to_body(dialect)
}

/// Extracts the message from an error body of any shape.
pub fn extract_error_message(body: &[u8]) -> String {
    ProviderError::parse(None, body).message
}

impl ProviderError {
    /// Creates a 502 error for a reply that started successfully and then failed.
    pub fn bad_gateway(code: &str, message: impl Into<String>) -> Self {
        Self { status: 502, code: Some(code.into()), param: None, message: message.into() }
    }

    pub fn too_large() -> Self {
        let message = format!("the upstream's reply is over the limit of {} MB", MAX_REPLY_BYTES >> 20);
        Self::bad_gateway("upstream_too_large", message)
    }

    pub(in crate::dialect) fn unfinished() -> Self {
        Self::bad_gateway("upstream_ended_early", "the upstream ended its reply before the model had finished")
    }

    /// Parses an error that is wrapped in `error`, bare, in an array or plain text. `status` is `None` for an error
    /// inside a 200 response, and is then inferred from the error code.
    pub fn parse(status: Option<u16>, body: &[u8]) -> Self {
        let json = Json::parse(Bytes::copy_from_slice(body)).unwrap_or(Json::NULL);
        let json = json.to_elements().into_iter().next().unwrap_or(json);
        let outer = json.to_object();
        let error = outer.get("error").filter(|error| error.is_object()).map_or_else(|| outer.clone(), Json::to_object);
        let message_value = ["message", "detail", "error"].iter().find_map(|key| error.get_non_empty(key));
        let message = match message_value.or(json.is_string().then_some(&json)) {
            Some(message_value) => message_value.to_text().unwrap_or_else(|| message_value.to_source()).into_owned(),
            None if body.trim_ascii().is_empty() => "the upstream gave no reason".into(),
            None => String::from_utf8_lossy(body[..body.len().min(MAX_EXCERPT_BYTES)].trim_ascii()).into_owned(),
        };
        let get_text =
            |key: &str| error.get_non_empty(key)?.to_text().map(String::from).filter(|get_text| get_text != "error");
        let mut code = ["code", "status", "type"].into_iter().find_map(get_text);
        let status = status.or_else(|| infer_status(&error));
        if matches_overflow_pattern(status.unwrap_or(400), body) {
            code = Some(OVERFLOW_CODE.into());
        }
        let status = status.unwrap_or(if code.as_deref() == Some(OVERFLOW_CODE) { 400 } else { 502 });
        Self { status, code, param: get_text("param"), message }
    }

    pub fn to_body(&self, dialect: Dialect) -> Bytes {
        Json::from(dialect.format().write_error(self)).bytes().clone()
    }

    pub(in crate::dialect) fn is_context_overflow(&self) -> bool {
        self.code.as_deref() == Some(OVERFLOW_CODE)
    }

    fn is_quota_exhausted(&self) -> bool {
        self.code.as_deref() == Some(QUOTA_CODE)
    }

    pub(in crate::dialect) fn find_type_for_status(&self) -> Option<&'static str> {
        let own_status = if self.is_quota_exhausted() { 402 } else { self.status };
        ERROR_TYPES.iter().find(|(status, _)| *status == own_status).map(|(_, name)| *name)
    }

    /// Builds the value of `error` in OpenAI's dialects.
    pub(in crate::dialect) fn to_openai_object(&self) -> Object {
        let error_type = match (self.status, self.find_type_for_status()) {
            _ if self.is_quota_exhausted() => QUOTA_CODE,
            (401 | 403 | 429, Some(name)) => name,
            (400..500, _) => "invalid_request_error",
            _ => "server_error",
        };
        Object::new()
            .with("message", self.message.as_str())
            .with("type", error_type)
            .with("param", Json::from_value(&self.param))
            .with("code", Json::from_value(&self.code))
    }
}
/// Uses the patterns that all profiles inherit, so that the client and refrain agree on what a context overflow is.
fn matches_overflow_pattern(status: u16, body: &[u8]) -> bool {
    let refusal = Profile::find_builtin(GENERIC_PROFILE)
        .and_then(|generic| generic.classify_refusal(Dialect::DEFAULT, status, body));
    matches!(refusal, Some(Refusal::Overflow { .. }))
}

fn infer_status(error: &Object) -> Option<u16> {
    if let Some(status) = error.get("code").and_then(Json::deserialize_as).filter(|status| (400..600).contains(status))
    {
        return Some(status);
    }
    let has_name =
        |name: &str| ["code", "type"].iter().filter_map(|key| error.get(key)).any(|value| value.equals_str(name));
    if let Some((status, _)) =
        ERROR_TYPES.iter().chain(&[(429, "rate_limit_exceeded"), (429, QUOTA_CODE)]).find(|(_, name)| has_name(name))
    {
        return Some(*status);
    }
    // Only the code of a failed response shows that the request was invalid. Clients would retry a 502.
    let code = error.get_text("code")?;
    INVALID_REQUEST_KEYWORDS.iter().any(|keyword| code.contains(keyword)).then_some(400)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_field(body: Bytes, path: &str) -> String {
        Json::parse(body).unwrap().get_path(path).unwrap().to_text().unwrap().into_owned()
    }

    #[test]
    fn message_and_code_are_parsed_from_every_shape() {
        for (body, message, code) in [
            (r#"{"error":{"message":"no","type":"t","code":"c"}}"#, "no", Some("c")),
            (r#"{"type":"error","error":{"type":"t","message":"no"}}"#, "no", Some("t")),
            (r#"[{"error":{"code":400,"message":"no","status":"BAD"}}]"#, "no", Some("BAD")),
            (r#"{"type":"error","message":"no"}"#, "no", None),
            (r#"{"message":{"detail":[1]},"type":"t"}"#, r#"{"detail":[1]}"#, Some("t")),
            (r#"{"error":"no","code":"c"}"#, "no", Some("c")),
            (r#"{"detail":"no"}"#, "no", None),
            ("<h1>no</h1>\r\n", "<h1>no</h1>", None),
            ("", "the upstream gave no reason", None),
        ] {
            let failure = ProviderError::parse(Some(400), body.as_bytes());
            assert_eq!((&*failure.message, failure.code.as_deref()), (message, code), "{body}");
        }
    }

    #[test]
    fn the_type_follows_the_status() {
        for (status, chat, messages) in [
            (400, "invalid_request_error", "invalid_request_error"),
            (401, "authentication_error", "authentication_error"),
            (413, "invalid_request_error", "request_too_large"),
            (429, "rate_limit_error", "rate_limit_error"),
            (502, "server_error", "api_error"),
            (529, "server_error", "overloaded_error"),
        ] {
            assert_eq!(get_field(build_error_body(Dialect::Chat, status, "c", "m"), "error.type"), chat);
            assert_eq!(get_field(build_error_body(Dialect::Messages, status, "c", "m"), "error.type"), messages);
        }
        assert_eq!(get_field(build_error_body(Dialect::Messages, 400, "c", "m"), "type"), "error");
    }

    #[test]
    fn status_is_inferred_from_the_code_of_a_failed_response() {
        for (code, status) in [("invalid_prompt", 400), ("image_too_large", 400), ("server_error", 502)] {
            let body = format!(r#"{{"code":"{code}","message":"no"}}"#);
            assert_eq!(ProviderError::parse(None, body.as_bytes()).status, status, "{code}");
        }
    }

    #[test]
    fn overflow_errors_get_the_messages_prefix() {
        for message_value in [
            "Range of input length should be [1, 8192]",
            "invalid params, context window exceeds limit",
            "Prompt exceeds max length",
            "The input (9001 tokens) is longer than the model's context length (8192 tokens).",
        ] {
            let failure =
                ProviderError::parse(Some(400), format!(r#"{{"error":{{"message":"{message_value}"}}}}"#).as_bytes());
            assert_eq!(
                get_field(failure.to_body(Dialect::Messages), "error.message"),
                format!("prompt is too long: {message_value}")
            );
        }
    }

    #[test]
    fn overflow_errors_are_translated_in_both_directions() {
        let from_messages = ProviderError::parse(Some(400), br#"{"error":{"message":"prompt is too long: 9 > 8"}}"#);
        assert_eq!(get_field(from_messages.to_body(Dialect::Chat), "error.code"), "context_length_exceeded");
        let from_chat =
            ProviderError::parse(None, br#"{"error":{"message":"Too big.","code":"context_length_exceeded"}}"#);
        assert_eq!(from_chat.status, 400);
        assert_eq!(get_field(from_chat.to_body(Dialect::Messages), "error.message"), "prompt is too long: Too big.");
        assert_eq!(ProviderError::parse(Some(429), b"Please reduce the length of the messages").code, None);
    }
}
