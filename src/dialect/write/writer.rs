//! Writes dialect-neutral content as messages. This is the logic that all dialects share.

use crate::dialect::{
    Attachment, AttachmentSource, ContentPart, MessageContent, ToolResult, UnsupportedFeatureError, new_typed_object,
};
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Role};

/// The separator between texts that are merged into one.
pub const BLANK_LINE: &str = "\n\n";
/// Precedes a failed tool result where there is no error flag.
pub const TOOL_FAILURE_TEXT: &str = "[the tool failed]";
/// The content of an empty user message, for an upstream that refuses one.
pub const EMPTY_MESSAGE_TEXT: &str = "[no content]";

/// Translates messages from the dialect `from` to the dialect `to`.
#[derive(Clone, Copy, Debug)]
pub struct MessageWriter {
    pub from: Dialect,
    pub to: Dialect,
    /// Write text as a list of blocks even if a string would do, so that adding or removing a cache breakpoint does
    /// not change the rest of the message.
    pub prefers_blocks: bool,
}

impl MessageWriter {
    /// Writes `content` as history elements, each with its role. Empty content gives none. Signed reasoning is
    /// never written, and plain-text reasoning only in a dialect that accepts it.
    pub fn write_message(self, content: &MessageContent) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
        if content.role == Role::Other {
            let type_name = content.parts.iter().find_map(|part| match part {
                ContentPart::Foreign { kind: type_name, .. } => Some(type_name.as_str()),
                _ => None,
            });
            return Err(match type_name {
                Some(type_name) => self.build_unsupported_error(&format!("`{type_name}`")),
                None => self.build_unsupported_error("a message with an unknown role"),
            });
        }
        self.to.format().write_message(self, content)
    }

    /// Writes the text and attachments in `parts`. Calls, results and reasoning are skipped.
    pub fn write_content_blocks(self, role: Role, parts: &[ContentPart]) -> Result<Vec<Json>, UnsupportedFeatureError> {
        parts.iter().filter_map(|part| self.write_content_block(role, part).transpose()).collect()
    }

    pub fn write_content_block(self, role: Role, part: &ContentPart) -> Result<Option<Json>, UnsupportedFeatureError> {
        Ok(match part {
            ContentPart::Text(text) | ContentPart::Refusal(text) => Some(build_text_block(self.to, role, text.clone())),
            ContentPart::Attachment(attachment) => {
                if matches!(attachment.source, AttachmentSource::FileId(_)) && !self.from.shares_vendor_with(self.to) {
                    return Err(self.build_unsupported_error("another provider's `file_id`"));
                }
                Some(self.to.format().write_attachment(attachment)?)
            }
            // A tool result is data, so an unknown block in it can be passed to the model as JSON text.
            ContentPart::Foreign { json, .. } if role == Role::Tool => {
                Some(build_text_block(self.to, role, Json::from_value(&json.to_source())))
            }
            ContentPart::Foreign { kind: type_name, .. } => {
                return Err(self.build_unsupported_error(&format!("`{type_name}`")));
            }
            ContentPart::Reasoning(_) | ContentPart::Call(_) | ContentPart::Result(_) => None,
        })
    }

    /// Writes a string if all `parts` are text, and otherwise a list of blocks.
    pub fn write_string_or_blocks(self, role: Role, parts: &[ContentPart]) -> Result<Json, UnsupportedFeatureError> {
        let blocks = self.write_content_blocks(role, parts)?;
        let texts: Option<Vec<_>> = blocks.iter().map(|block| block.to_object().get("text").cloned()).collect();
        Ok(match texts {
            Some(texts) if !self.prefers_blocks || texts.is_empty() => Json::join_strings(&texts, BLANK_LINE),
            _ => Json::from_elements(blocks),
        })
    }

    /// Writes the content of `result` for a dialect without an error flag, prefixing a failure with a marker.
    pub fn write_result_content(self, result: &ToolResult) -> Result<Json, UnsupportedFeatureError> {
        let error_marker = result.is_error.then(|| ContentPart::Text(TOOL_FAILURE_TEXT.into()));
        self.write_string_or_blocks(
            Role::Tool,
            &error_marker.into_iter().chain(result.parts.iter().cloned()).collect::<Vec<_>>(),
        )
    }

    pub fn build_unsupported_error(self, feature: &str) -> UnsupportedFeatureError {
        UnsupportedFeatureError::for_dialect(self.to, feature)
    }
}

/// Returns the parts of `content`, preceded by the user's name, for dialects without a `name` key. An assistant's
/// name is omitted, since the model would learn to write it.
pub fn prepend_speaker_name(content: &MessageContent) -> Vec<ContentPart> {
    let name = content.name.as_ref().filter(|name| content.role == Role::User && !name.is_null_or_empty());
    let name_prefix = name.map(|name| ContentPart::Text(Json::join_strings([name, &":".into()], "")));
    name_prefix.into_iter().chain(content.parts.iter().cloned()).collect()
}

/// Returns the URL or file id of `source`, or its inline data as a `data:` URL.
pub fn to_url_or_id(source: &AttachmentSource) -> Json {
    match source {
        AttachmentSource::Url(json) | AttachmentSource::FileId(json) => json.clone(),
        AttachmentSource::Base64 { media_type, data } => {
            Json::join_strings([&Json::from_value(&format!("data:{media_type};base64,")), data], "")
        }
    }
}

/// Returns the file name, or a default: OpenAI's dialects require one, but Messages does not.
pub fn get_filename(attachment: &Attachment) -> Json {
    attachment.filename.clone().unwrap_or_else(|| "document.pdf".into())
}

/// Parses the JSON string `arguments` as an object. Any other text is wrapped as `{"arguments": …}`.
pub fn to_argument_object(arguments: &Json) -> Json {
    let source = arguments.to_text().unwrap_or_default().into_owned();
    match Json::parse(source.clone()) {
        Ok(input) if input.is_object() => input,
        _ if matches!(source.trim(), "" | "null") => Object::new().into(),
        _ => Object::new().with("arguments", arguments).into(),
    }
}

pub fn build_text_block(dialect: Dialect, role: Role, text: Json) -> Json {
    new_typed_object(dialect.spec().get_text_type(role)).with("text", text).into()
}

/// Converts `content` to a list of blocks. A non-empty string becomes one text block.
pub fn to_blocks(dialect: Dialect, role: Role, content: &Json) -> Vec<Json> {
    if content.is_string() && !content.is_null_or_empty() {
        return vec![build_text_block(dialect, role, content.clone())];
    }
    content.to_elements()
}

pub fn build_plain_message(role: Role, content: impl Into<Json>) -> Object {
    Object::new().with("role", Json::from_value(&role)).with("content", content)
}
