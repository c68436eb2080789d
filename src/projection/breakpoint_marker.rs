//! Finds the objects of an upstream prompt that can hold a cache breakpoint, and marks them.

use super::body::UpstreamPrompt;
use super::context::RenderedMessage;
use super::sequence::find_entry;
use crate::dialect::edit::{TEXT_TYPES, get_content_key, object_has_type};
use crate::dialect::write::to_blocks;
use crate::json::Json;
use crate::profile::BreakpointStyle;
use crate::transcript::{CacheBreakpoint, Dialect, PromptPosition, Role};

const MEDIA_TYPES: [&str; 6] = ["image", "image_url", "input_image", "document", "file", "input_file"];

/// The JSON member that makes an object a cache breakpoint.
pub(super) struct BreakpointMarker {
    pub key: String,
    pub value: Json,
}

/// An object that can hold a breakpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BreakpointTarget {
    Tool(usize),
    Block { entry: usize, block: usize },
}

impl BreakpointMarker {
    pub fn from_breakpoint(breakpoint: &CacheBreakpoint) -> Self {
        Self { key: breakpoint.key.to_text().unwrap_or_default().into_owned(), value: breakpoint.value.clone() }
    }

    pub fn for_style(style: BreakpointStyle) -> Self {
        let (key, value) = match style {
            BreakpointStyle::CacheControl => ("cache_control", r#"{"type":"ephemeral"}"#),
            BreakpointStyle::PromptCacheBreakpoint => ("prompt_cache_breakpoint", r#"{"mode":"explicit"}"#),
        };
        Self { key: key.into(), value: Json::from_static(value) }
    }

    pub fn apply_to(&self, target: Option<BreakpointTarget>, prompt: &mut UpstreamPrompt) {
        match target {
            Some(BreakpointTarget::Tool(index)) => {
                let tool = &mut prompt.tools[index].json;
                *tool = tool.to_object().with(&self.key, &self.value).into();
            }
            Some(BreakpointTarget::Block { entry, block }) => _ = self.apply_to_entry(entry, &[block], prompt),
            None => {}
        }
    }

    pub fn apply_to_entry(&self, entry: usize, path: &[usize], prompt: &mut UpstreamPrompt) -> bool {
        let item = &prompt.entries[entry].item;
        let Some(json) = self.insert_at_path(&item.json, path, prompt.dialect, item.role) else { return false };
        prompt.replace_entry(entry, json);
        true
    }

    fn insert_at_path(&self, parent: &Json, path: &[usize], dialect: Dialect, role: Role) -> Option<Json> {
        let object = parent.is_object().then(|| parent.to_object())?;
        let Some((&index, rest)) = path.split_first() else { return Some(object.with(&self.key, &self.value).into()) };
        let key = get_content_key(&object);
        let mut blocks = to_blocks(dialect, role, object.get(key)?);
        let block = blocks.get_mut(index)?;
        *block = self.insert_at_path(block, rest, dialect, role)?;
        Some(object.with(key, Json::from_elements(blocks)).into())
    }

    /// Finds the last block of `entry`, at or before index `latest`, that can hold a breakpoint.
    pub fn find_target_in_entry(
        &self,
        entry: usize,
        latest: usize,
        prompt: &UpstreamPrompt,
    ) -> Option<BreakpointTarget> {
        let (item, dialect) = (&prompt.entries[entry].item, prompt.dialect);
        let support = &dialect.spec().breakpoints;
        let is_input_only = !support.on_assistant_messages || self.key != "cache_control";
        let is_unsupported_system_field = !support.on_system_field && prompt.is_system_top_level && entry == 0;
        if is_unsupported_system_field || item.role == Role::Other || (is_input_only && item.role == Role::Assistant) {
            return None;
        }
        let accepts_breakpoint = |block: &Json| {
            let block = block.to_object();
            (object_has_type(&block, &TEXT_TYPES) && block.get_non_empty("text").is_some())
                || object_has_type(&block, &MEDIA_TYPES)
                || object_has_type(&block, &["tool_use", "tool_result"])
        };
        let block =
            item.to_content_blocks(dialect).iter().take(latest.saturating_add(1)).rposition(accepts_breakpoint)?;
        Some(BreakpointTarget::Block { entry, block })
    }

    /// Finds the last target among the entries that originate at or before `last`.
    pub fn find_last_target(&self, last: PromptPosition, prompt: &UpstreamPrompt) -> Option<BreakpointTarget> {
        let mut entries = prompt.entries.iter().enumerate().rev().filter(|(_, entry)| entry.origin.0 <= last);
        entries.find_map(|(entry, _)| self.find_target_in_entry(entry, usize::MAX, prompt))
    }

    pub fn find_tool_target(&self, last: usize, prompt: &UpstreamPrompt) -> Option<BreakpointTarget> {
        let is_loaded =
            |json: &Json| json.get_path("defer_loading").and_then(|flag| flag.deserialize_as()) != Some(true);
        let tool = prompt.tools.iter().rposition(|tool| tool.source_index <= last && is_loaded(&tool.json));
        tool.filter(|_| prompt.dialect.spec().breakpoints.on_tools).map(BreakpointTarget::Tool)
    }

    /// Finds the closest target for a client's breakpoint whose message was restructured.
    pub fn find_client_target(
        &self,
        breakpoint: &CacheBreakpoint,
        system_message: &RenderedMessage,
        prompt: &UpstreamPrompt,
    ) -> Option<BreakpointTarget> {
        // A breakpoint within a message separates stable from changing text, so it stays on its block.
        let block = breakpoint.path.last().map(|&block| block as usize);
        self.find_nearest_target(breakpoint.position, block, system_message, prompt)
    }

    /// Finds the closest target to `block` of the message at `position`, or to its end.
    pub fn find_nearest_target(
        &self,
        position: PromptPosition,
        block: Option<usize>,
        system_message: &RenderedMessage,
        prompt: &UpstreamPrompt,
    ) -> Option<BreakpointTarget> {
        let exact = match position {
            PromptPosition::Tool(index) => return self.find_tool_target(index, prompt),
            PromptPosition::System(index) if !system_message.preserves_indexes && !system_message.items.is_empty() => {
                let end = system_message.start_indexes.get(index + 1).map_or(usize::MAX, |next| next.saturating_sub(1));
                let merged_block =
                    block.zip(system_message.start_indexes.get(index)).map(|(block, start)| start + block);
                Some((0, merged_block.unwrap_or(end)))
            }
            PromptPosition::System(_) => None,
            PromptPosition::Message(_) => {
                let entry = find_entry(&prompt.entries, (position, 0));
                entry.filter(|&entry| prompt.entries[entry].item.role == Role::User).zip(block)
            }
        };
        let exact = exact.and_then(|(entry, block)| self.find_target_in_entry(entry, block, prompt));
        exact.or_else(|| self.find_last_target(position, prompt))
    }
}
