//! Replaces or moves the images, audio and files that an upstream does not accept.

use super::Omission;
use super::context::RenderContext;
use super::item::HistoryItem;
use crate::dialect::edit::{edit_list, edit_object, get_content_key, has_type};
use crate::dialect::{ContentPart, UnsupportedFeatureError, write};
use crate::json::{Json, Object};
use crate::transcript::{Dialect, MediaType, PersistentList, PlannedMessage, Role};

fn build_placeholder(media: MediaType) -> Json {
    Json::from_value(&format!("[{media} omitted: this model can't read it]"))
}

/// Returns the index of the message that starts the user's newest input, which is the last run of user messages.
/// The response depends on those parts, so they are never replaced by a placeholder.
pub(super) fn find_newest_input(planned_messages: &PersistentList<PlannedMessage>) -> usize {
    let (mut start, mut is_in_run) = (0, false);
    for (index, planned) in planned_messages.iter().enumerate() {
        match planned.message.wire_message.role() {
            Role::User if !is_in_run => (start, is_in_run) = (index, true),
            Role::Assistant | Role::Tool => is_in_run = false,
            Role::User | Role::System | Role::Other => {}
        }
    }
    start
}

/// Replaces the refused attachments of a message that is being translated. With `is_newest_input`,
/// only those in tool results are replaced, and one that the dialect can't carry is an error.
pub(super) fn replace_attachments(
    parts: &mut [ContentPart],
    is_newest_input: bool,
    context: &RenderContext,
    omissions: &mut Vec<Omission>,
) -> Result<(), UnsupportedFeatureError> {
    for part in parts {
        match part {
            ContentPart::Attachment(attachment) => {
                let (media, dialect) = (attachment.media, context.dialect);
                let is_supported = dialect.spec().media_types.contains(&media);
                if is_newest_input && !is_supported {
                    return Err(UnsupportedFeatureError(format!(
                        "the system text or the newest user message has a part of type {media}, which the upstream's {dialect} API can't take"
                    )));
                }
                if !is_newest_input && (!is_supported || context.rules.wire.unsupported_parts.contains(&media)) {
                    *part = ContentPart::Text(build_placeholder(media));
                    omissions.push(Omission::Part(media));
                }
            }
            ContentPart::Result(result) => replace_attachments(&mut result.parts, false, context, omissions)?,
            _ => {}
        }
    }
    Ok(())
}

/// Replaces the refused parts of a message that is already in the upstream's dialect. With
/// `is_newest_input`, the user's own parts stay, so that the upstream's refusal reaches the client.
pub(super) fn replace_blocks(
    parent: &mut Object,
    is_newest_input: bool,
    context: &RenderContext,
    omissions: &mut Vec<Omission>,
) {
    let keeps_parts = is_newest_input && parent.get("role").is_some_and(|role| role.equals_str("user"));
    edit_list(parent, get_content_key(parent), |blocks| {
        for block in blocks {
            match get_media_type(block) {
                Some(media) if !keeps_parts && context.rules.wire.unsupported_parts.contains(&media) => {
                    *block = write::build_text_block(context.dialect, Role::User, build_placeholder(media));
                    omissions.push(Omission::Part(media));
                }
                None if has_type(block, &["tool_result"]) => {
                    edit_object(block, |result| replace_blocks(result, false, context, omissions));
                }
                _ => {}
            }
        }
    });
}

pub(super) fn get_media_type(block: &Json) -> Option<MediaType> {
    match &*block.to_object().get_text("type")? {
        "image" | "image_url" | "input_image" => Some(MediaType::Image),
        "audio_url" | "input_audio" => Some(MediaType::Audio),
        "video_url" | "input_video" => Some(MediaType::Video),
        "document" | "file" | "input_file" => Some(MediaType::File),
        _ => None,
    }
}

/// Removes the media from a tool message, and returns a user message that contains them.
pub(super) fn extract_result_media(item: &mut HistoryItem, dialect: Dialect) -> Option<HistoryItem> {
    if item.role != Role::Tool {
        return None;
    }
    let build_text = |text: String| write::build_text_block(dialect, Role::User, Json::from_value(&text));
    let mut extracted = Vec::new();
    item.edit(|message| {
        edit_list(message, "content", |blocks| {
            for block in blocks {
                if let Some(media) = get_media_type(block) {
                    extracted.push(std::mem::replace(block, build_text(format!("[{media} follows the tool results]"))));
                }
            }
        });
    });
    if extracted.is_empty() {
        return None;
    }
    extracted.insert(0, build_text("[Returned by a tool call above, not sent by the user:]".into()));
    Some(HistoryItem::new_message(dialect, Role::User, Json::from_elements(extracted)))
}
