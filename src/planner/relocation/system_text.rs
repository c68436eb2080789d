//! Reads consecutive system messages as one text, and writes them back with sections moved.

use std::ops::Range;
use std::sync::Arc;

use crate::dialect::read;
use crate::ingest::encode_as_patch;
use crate::json::{Json, Object};
use crate::transcript::{MovedSection, PromptPreamble, Role, SectionDestination, WireMessage};

const BLANK_LINE: &str = "\n\n";

pub(super) struct SystemText<'a> {
    preamble: &'a PromptPreamble,
    pub message_range: Range<usize>,
    /// The texts of `parts`, joined with blank lines.
    pub text: String,
    parts: Vec<TextPart>,
}

/// The string content of a message, or one of its text blocks.
struct TextPart {
    message_index: usize,
    /// `None` for string content.
    block_index: Option<usize>,
    range: Range<usize>,
}

pub(super) struct RewrittenSystem {
    /// All system messages of the preamble, including those outside the text.
    pub messages: Vec<Arc<WireMessage>>,
    /// The sections for `SectionDestination::NewestMessage`.
    pub late_text: Option<String>,
    pub removed_messages: Vec<usize>,
    pub removed_blocks: Vec<(usize, usize)>,
}

impl<'a> SystemText<'a> {
    /// Returns `None` if a message in `message_range` has a part that is not text, or text that is not valid Unicode.
    pub fn read(preamble: &'a PromptPreamble, message_range: Range<usize>) -> Option<Self> {
        let (mut text, mut parts) = (String::new(), Vec::new());
        for message_index in message_range.clone() {
            let content = get_message_object(preamble.system.get(message_index)?).get("content")?.clone();
            let strings: Vec<_> = match content.is_string() {
                true => vec![(None, Some(content))],
                false => {
                    (0..).map(Some).zip(content.to_elements().iter().map(|block| block.get_path("text"))).collect()
                }
            };
            for (block_index, string) in strings {
                if !parts.is_empty() {
                    text.push_str(BLANK_LINE);
                }
                let start = text.len();
                text.push_str(std::str::from_utf8(&string?.to_text_bytes()?).ok()?);
                parts.push(TextPart { message_index, block_index, range: start..text.len() });
            }
        }
        Some(Self { preamble, message_range, text, parts })
    }

    /// Returns `None` if `sections` would leave no text, or would empty a top-level system field.
    pub fn move_sections(&self, sections: &[MovedSection]) -> Option<RewrittenSystem> {
        let join_sections = |destination| {
            let selected = sections.iter().filter(|moved| moved.destination == destination);
            let texts: Vec<_> = selected.map(|moved| &self.text[moved.section.byte_range.clone()]).collect();
            (!texts.is_empty()).then(|| texts.join(BLANK_LINE))
        };
        let mut appended_text = join_sections(SectionDestination::SystemEnd);
        let mut edits: Vec<_> = self.parts.iter().map(|part| (part, self.remove_sections(part, sections))).collect();
        let last_kept = edits.iter().rfind(|(_, new_text)| new_text.as_deref() != Some(""))?.0.message_index;

        let mut rewritten = RewrittenSystem {
            messages: Vec::new(),
            late_text: join_sections(SectionDestination::NewestMessage),
            removed_messages: Vec::new(),
            removed_blocks: Vec::new(),
        };
        for (message_index, message) in self.preamble.system.iter().enumerate() {
            let own_edits: Vec<_> = edits.extract_if(.., |(part, _)| part.message_index == message_index).collect();
            let appended_text = appended_text.take_if(|_| message_index == last_kept);
            if appended_text.is_none() && own_edits.iter().all(|(_, new_text)| new_text.is_none()) {
                rewritten.messages.push(message.clone());
            } else if own_edits.iter().all(|(_, new_text)| new_text.as_deref() == Some("")) {
                if message_index == 0 && self.preamble.is_system_top_level {
                    return None;
                }
                rewritten.removed_messages.push(message_index);
            } else {
                let emptied = own_edits.iter().filter(|(_, new_text)| new_text.as_deref() == Some(""));
                rewritten
                    .removed_blocks
                    .extend(emptied.filter_map(|(part, _)| Some((message_index, part.block_index?))));
                rewritten.messages.push(self.rewrite_message(message, own_edits, appended_text));
            }
        }
        Some(rewritten)
    }

    /// Returns the text of `part` without `sections`, or `None` if it includes none of them.
    fn remove_sections(&self, part: &TextPart, sections: &[MovedSection]) -> Option<String> {
        let ranges = sections.iter().map(|moved| &moved.section.byte_range);
        let mut overlapping =
            ranges.filter(|range| range.start < part.range.end && part.range.start < range.end).peekable();
        overlapping.peek()?;
        let (mut output, mut offset, mut had_blank_line) = (String::new(), part.range.start, false);
        for range in overlapping.chain([&(part.range.end..part.range.end)]) {
            let kept = &self.text[offset.min(range.start)..range.start];
            offset = range.end;
            // The white space around a section varies with its data, so it is replaced by a fixed separator.
            let leading = &kept[..kept.len() - kept.trim_start().len()];
            had_blank_line |= leading.matches('\n').count() > 1;
            if leading.len() == kept.len() {
                continue;
            }
            if !output.is_empty() {
                output.push_str(if had_blank_line { BLANK_LINE } else { "\n" });
            }
            output.push_str(kept[leading.rfind('\n').map_or(0, |newline| newline + 1)..].trim_end());
            had_blank_line = kept[kept.trim_end().len()..].matches('\n').count() > 1;
        }
        Some(output)
    }

    /// In a list of blocks, `appended_text` becomes a new block. A cache breakpoint on the client's last block then
    /// ends the shared prefix.
    fn rewrite_message(
        &self,
        message: &Arc<WireMessage>,
        edits: Vec<(&TextPart, Option<String>)>,
        appended_text: Option<String>,
    ) -> Arc<WireMessage> {
        let object = get_message_object(message);
        let suffix = appended_text.map(|text| format!("{BLANK_LINE}{text}"));
        let content = match &edits[..] {
            [(TextPart { block_index: None, range, .. }, new_text)] => {
                let text = new_text.as_deref().unwrap_or(self.text[range.clone()].trim_end());
                Json::from_value(&format!("{text}{}", suffix.unwrap_or_default()))
            }
            _ => {
                let blocks = object.get("content").map(Json::to_elements).unwrap_or_default();
                let kept_blocks =
                    blocks.into_iter().zip(&edits).filter_map(|(block, (_, new_text))| match new_text.as_deref() {
                        None => Some(block),
                        Some("") => None,
                        Some(text) => Some(block.to_object().with("text", text).into()),
                    });
                let text_type = message.dialect.spec().get_text_type(Role::System);
                let new_block =
                    suffix.map(|text| Object::new().with("type", text_type).with("text", text.as_str()).into());
                Json::from_elements(kept_blocks.chain(new_block))
            }
        };
        let rewritten =
            read::parse_message(message.dialect, message.dialect.wrap_item(object.with("content", content).into()));
        encode_as_patch(message, &rewritten).unwrap_or_else(|| Arc::new(rewritten))
    }
}

/// In a dialect with item lists, a system message is a list of one item.
fn get_message_object(message: &WireMessage) -> Object {
    let json = message.to_json();
    json.to_elements().pop().unwrap_or(json).to_object()
}
