//! Converts a wire message to dialect-neutral content.

use super::blocks::{self, BlockRef, CallInput};
use super::tools::{FREE_FORM_PARAMETER, get_flat_call_name};
use crate::dialect::{Attachment, AttachmentSource, ContentPart, MessageContent, ReasoningBlock, ToolCall, ToolResult};
use crate::json::{Json, Node, Object};
use crate::transcript::{MediaType, Role, WireMessage};

const EMPTY_STRING: Json = Json::from_static(r#""""#);

pub fn read_neutral_content(message: &WireMessage) -> MessageContent {
    let (json, role) = (message.to_json(), message.role());
    let (node, slicer) = (json.to_node(), ContentSlicer(&json));
    let has_speaker = message.dialect.spec().has_speaker_names && role != Role::Tool;
    MessageContent {
        role,
        name: slicer.slice_optional(node.get_non_empty_string("name").filter(|_| has_speaker)),
        parts: slicer.convert_blocks(blocks::read_blocks(
            message.dialect,
            role,
            blocks::get_items(message.dialect, &node),
        )),
    }
}

/// Converts nodes to slices that share the bytes of the message's JSON.
struct ContentSlicer<'a>(&'a Json);

impl ContentSlicer<'_> {
    fn slice(&self, node: &Node) -> Json {
        Json::from_validated(self.0.bytes().slice_ref(node.raw()))
    }

    fn slice_optional(&self, node: Option<&Node>) -> Option<Json> {
        node.map(|node| self.slice(node))
    }

    fn convert_blocks(&self, blocks: Vec<BlockRef>) -> Vec<ContentPart> {
        let convert_block = |block| match block {
            BlockRef::Text(text) => ContentPart::Text(self.slice(text)),
            BlockRef::Refusal(text) => ContentPart::Refusal(self.slice(text)),
            BlockRef::Attachment(media, part) => {
                self.convert_attachment(media, part).map_or_else(|| self.convert_foreign(part), ContentPart::Attachment)
            }
            BlockRef::Reasoning(reasoning) => ContentPart::Reasoning(ReasoningBlock {
                text: self.slice_optional(reasoning.text),
                signature: self.slice_optional(reasoning.signature),
            }),
            BlockRef::Call(call) => ContentPart::Call(ToolCall {
                id: self.slice_optional(call.id).unwrap_or(EMPTY_STRING),
                name: Json::from_value(&get_flat_call_name(&call)),
                arguments: self.convert_arguments(call.input),
            }),
            BlockRef::Result { call_id, blocks, is_error } => {
                let call_id = self.slice_optional(call_id).unwrap_or(EMPTY_STRING);
                ContentPart::Result(ToolResult { call_id, parts: self.convert_blocks(blocks), is_error })
            }
            BlockRef::Foreign(node) => self.convert_foreign(node),
        };
        blocks.into_iter().map(convert_block).collect()
    }

    fn convert_foreign(&self, node: &Node) -> ContentPart {
        let kind = [node.get_canonical_text("type"), node.key()].into_iter().find(|kind| !kind.is_empty());
        let kind = kind.map_or("unknown".into(), |kind| String::from_utf8_lossy(&kind).into_owned());
        ContentPart::Foreign { kind, json: self.slice(node) }
    }

    fn convert_arguments(&self, input: CallInput) -> Json {
        let value = match input {
            CallInput::Serialized(source) => return self.slice(source),
            CallInput::Value(value) => self.slice(value),
            CallInput::FreeForm(text) => {
                Object::new().with(FREE_FORM_PARAMETER, self.slice_optional(text).unwrap_or(EMPTY_STRING)).into()
            }
            CallInput::None => Object::new().into(),
        };
        Json::from_value(&value.to_source())
    }

    /// Returns `None` if `part` has no URL, inline data or file id.
    fn convert_attachment(&self, media: MediaType, part: &Node) -> Option<Attachment> {
        // Chat nests the details under the part's type, Messages under `source`, and Responses not at all.
        let kind = part.get_canonical_text("type");
        let nested = part
            .members()
            .iter()
            .rfind(|member| member.is_object() && (member.key() == kind || member.has_key("source")));
        let details = nested.unwrap_or(part);
        let find_string = |keys: &[&str]| keys.iter().find_map(|key| details.get_non_empty_string(key));
        let source = if let Some(url) = find_string(&["url", "image_url", "file_url", "video_url", "audio_url"]) {
            parse_data_url(url).unwrap_or_else(|| AttachmentSource::Url(self.slice(url)))
        } else if let Some(data) = find_string(&["data", "file_data"]) {
            parse_data_url(data).unwrap_or_else(|| AttachmentSource::Base64 {
                media_type: infer_mime_type(media, details),
                data: self.slice(data),
            })
        } else {
            AttachmentSource::FileId(self.slice(details.get_non_empty_string("file_id")?))
        };
        let filename =
            self.slice_optional(details.get_non_empty_string("filename").or(part.get_non_empty_string("title")));
        Some(Attachment {
            media,
            source,
            filename,
            detail: self.slice_optional(details.get_non_empty_string("detail")),
        })
    }
}

fn parse_data_url(url: &Node) -> Option<AttachmentSource> {
    let url = url.to_canonical_text();
    let (header, data) = url.split_at(memchr::memchr(b',', &url)?);
    let header = String::from_utf8_lossy(header).to_ascii_lowercase();
    let media_type = header.strip_prefix("data:")?.strip_suffix(";base64")?.split(';').next()?.to_owned();
    let data = Json::parse([b"\"", data.strip_prefix(b",")?, b"\""].concat()).ok()?;
    Some(AttachmentSource::Base64 { media_type, data })
}

/// Returns the MIME type of base64 data that is not in a `data:` URL.
fn infer_mime_type(media: MediaType, details: &Node) -> String {
    let (stated, format) = (details.get_canonical_text("media_type"), details.get_canonical_text("format"));
    match media {
        _ if !stated.is_empty() => String::from_utf8_lossy(&stated).into_owned(),
        MediaType::Audio if *format == *b"mp3" => "audio/mpeg".into(),
        MediaType::Audio if !format.is_empty() => format!("audio/{}", String::from_utf8_lossy(&format)),
        MediaType::File => "application/pdf".into(),
        _ => "application/octet-stream".into(),
    }
}
