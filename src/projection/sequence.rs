//! Orders rendered messages as the upstream requires.
//!
//! A message only moves later, and never past the next assistant message. Appending to the history after a reply
//! therefore leaves the earlier order unchanged.

use std::borrow::Cow;
use std::sync::Arc;

use super::context::{RenderContext, RenderedMessage};
use super::item::{Deferral, HistoryItem};
use crate::profile::LateSystemSupport;
use crate::transcript::{Dialect, PromptPosition, Requirement, Role};

/// The first message of a truncated history, if the dialect requires the user to speak first.
const OPENING_TEXT: &str = "[conversation continues]";
/// The assistant message between a tool result and a user message, if the upstream requires one.
const TOOL_ACKNOWLEDGEMENT_TEXT: &str = "[tool results received]";

pub(super) struct SequenceEntry<'a> {
    pub item: Cow<'a, HistoryItem>,
    /// The position of the source message, and the index of this item within it.
    pub origin: (PromptPosition, usize),
}

impl SequenceEntry<'_> {
    pub fn from_owned(item: HistoryItem, origin: (PromptPosition, usize)) -> Self {
        Self { item: Cow::Owned(item), origin }
    }

    /// Creates a message that refrain inserts before `position`. Its origin matches no breakpoint.
    fn new_filler(dialect: Dialect, role: Role, text: &str, position: PromptPosition) -> Self {
        Self::from_owned(HistoryItem::new_message(dialect, role, text.into()), (position, usize::MAX))
    }
}

/// Finds the entry with `origin`. Entries are nearly sorted by origin, so the search expands from the expected
/// index.
pub(super) fn find_entry(entries: &[SequenceEntry], origin: (PromptPosition, usize)) -> Option<usize> {
    let expected = entries.partition_point(|entry| entry.origin.0 < origin.0);
    let mut candidates = (0..entries.len()).flat_map(|step| [expected + step, expected.wrapping_sub(step + 1)]);
    candidates.find(|&index| entries.get(index).is_some_and(|entry| entry.origin == origin))
}

struct SequenceBuilder<'a, 's> {
    context: &'s RenderContext<'s>,
    entries: Vec<SequenceEntry<'a>>,
    /// Entries that are waiting for a valid position.
    deferred: Vec<SequenceEntry<'a>>,
    /// The role of the last message that is not a system message.
    last_role: Option<Role>,
}

pub(super) fn arrange_entries<'a>(
    system_message: &'a RenderedMessage,
    messages: &'a [Arc<RenderedMessage>],
    context: &RenderContext,
) -> Vec<SequenceEntry<'a>> {
    let mut entries = Vec::with_capacity(system_message.items.len() + messages.len());
    for (index, item) in system_message.items.iter().enumerate() {
        let message_index = if system_message.preserves_indexes {
            system_message.start_indexes.partition_point(|&start| start <= index) - 1
        } else {
            0
        };
        entries.push(SequenceEntry {
            item: Cow::Borrowed(item),
            origin: (PromptPosition::System(message_index), index - system_message.start_indexes[message_index]),
        });
    }
    let mut sequence = SequenceBuilder { context, entries, deferred: Vec::new(), last_role: None };
    let mut pending_call_count = 0_usize;
    for (position, rendered) in messages.iter().enumerate() {
        pending_call_count = pending_call_count.saturating_sub(rendered.result_count);
        for (index, item) in rendered.items.iter().enumerate() {
            // For an update that precedes its message the index wraps around, and so matches no breakpoint.
            let origin = (PromptPosition::Message(position), index.wrapping_sub(rendered.first_item_index));
            let entry = SequenceEntry { item: Cow::Borrowed(item), origin };
            let interrupts_results = context.is_translated() && item.role == Role::User && pending_call_count > 0;
            if item.deferral.is_some() || interrupts_results {
                sequence.deferred.push(entry);
                continue;
            }
            if item.role == Role::Assistant {
                pending_call_count = rendered.call_count;
            }
            if item.role != Role::Tool {
                sequence.flush_deferred(item.role == Role::Assistant);
            }
            sequence.push(entry);
        }
    }
    sequence.flush_deferred(true);
    if sequence.last_role.is_none() {
        sequence.insert_opening_message();
    }
    sequence.entries
}

impl<'a> SequenceBuilder<'a, '_> {
    /// Appends the deferred entries that may go here. `is_assistant_next` is true at the end of the user's turn.
    fn flush_deferred(&mut self, is_assistant_next: bool) {
        if self.deferred.is_empty() {
            return;
        }
        let style = self.context.rules.late_system;
        let must_wait =
            |entry: &mut SequenceEntry| style == LateSystemSupport::BeforeAssistant && entry.item.role == Role::System;
        let mut deferred = std::mem::take(&mut self.deferred);
        let mut waiting: Vec<_> = deferred.extract_if(.., must_wait).collect();
        if is_assistant_next {
            deferred.append(&mut waiting);
        }
        self.deferred = waiting;
        for mut entry in deferred {
            let is_honoured = match style {
                LateSystemSupport::AfterUser => self.last_role == Some(Role::User),
                LateSystemSupport::BeforeAssistant => matches!(self.last_role, Some(Role::User | Role::Tool)),
                _ => true,
            };
            if let Cow::Borrowed(HistoryItem { deferral: Some(Deferral::ToSystemPosition(as_user)), .. }) = entry.item
                && !is_honoured
            {
                entry.item = Cow::Borrowed(as_user);
            }
            self.push(entry);
        }
    }

    fn push(&mut self, entry: SequenceEntry<'a>) {
        let (role, dialect) = (entry.item.role, self.context.dialect);
        match (self.last_role, role) {
            (None, Role::Assistant) => self.insert_opening_message(),
            (Some(Role::Tool), Role::User)
                if (self.context.rules.wire.assistant_after_tool
                    || self.context.requires(Requirement::AssistantAfterTool))
                    && dialect.spec().has_tool_role() =>
            {
                self.entries.push(SequenceEntry::new_filler(
                    dialect,
                    Role::Assistant,
                    TOOL_ACKNOWLEDGEMENT_TEXT,
                    entry.origin.0,
                ));
            }
            _ => {}
        }
        if role != Role::System {
            self.last_role = Some(role);
        }
        self.entries.push(entry);
    }

    fn insert_opening_message(&mut self) {
        if self.context.dialect.spec().requires_alternating_roles && self.context.is_translated() {
            self.entries.push(SequenceEntry::new_filler(
                self.context.dialect,
                Role::User,
                OPENING_TEXT,
                PromptPosition::Message(0),
            ));
        }
    }
}
