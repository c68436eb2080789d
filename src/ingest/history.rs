//! Matches the messages of a request with those of its parent turn.
//!
//! A matched message keeps its id, and becomes a new revision if its bytes changed. Every difference
//! from the parent's history is classified as a [`Change`].

use std::ops::Range;
use std::sync::Arc;

use uuid::Uuid;

use super::alignment::{AlignmentOp, align_hashes};
use super::config::ChangeDetectionConfig;
use super::edits::{classify_edit, is_untagged_reminder_move};
use super::events;
use super::message_text::extract_text;
use super::query::ParentMatch;
use crate::text::TextDifference;
use crate::transcript::{
    Cause, Change, Event, IdGenerator, Message, PersistentList, PromptPosition, Reply, Role, Transcript, Turn,
    WireMessage,
};

/// The number of messages at the end of a request that are searched for a moved reminder.
const MAX_REMINDER_SEARCH_MESSAGES: usize = 4;
/// A sliding window may keep this many user messages, which state the task, at the start of the history.
const MAX_WINDOW_HEAD_MESSAGES: usize = 1;
/// A replacement counts as the client's own compaction if it shortens the history by this many messages.
const MIN_COMPACTED_MESSAGES: usize = 2;

/// The result of matching a request's messages with its parent's.
#[derive(Default)]
pub struct MatchedHistory {
    /// The number of leading messages that are identical to the parent's.
    pub shared_prefix_len: usize,
    /// The messages after that prefix.
    pub remaining_messages: Vec<Arc<Message>>,
    /// One event for each new message or revision.
    pub events: Vec<Event>,
    pub changes: Vec<Change>,
    /// The lines that changed in the tagged blocks and volatile values of earlier messages.
    pub differences: Vec<TextDifference>,
    /// The index of the first message that follows the parent's whole history, if the request has one.
    pub first_new_index: Option<usize>,
}

/// Builds a [`MatchedHistory`] by consuming the request's messages in order.
pub struct HistoryMatcher<'a, 'ids> {
    transcript: &'a Transcript,
    request_messages: &'a [Arc<WireMessage>],
    config: ChangeDetectionConfig<'a>,
    generate_id: IdGenerator<'ids>,
    /// The history of an earlier request with the same parent, such as a failed attempt. Its messages are
    /// reused up to the first one that differs.
    sibling_messages: Option<&'a PersistentList<Message>>,
    result: MatchedHistory,
}

/// Classifies the differences between two histories that are not linked as parent and child. Messages
/// after the last assistant message of `new` are ignored.
pub fn compare_histories(
    old: &PersistentList<Message>,
    new: &PersistentList<Message>,
    config: ChangeDetectionConfig,
) -> Vec<Change> {
    let messages: Vec<_> = new.iter().map(|message| message.wire_message.clone()).collect();
    let end = messages.iter().rposition(|message| message.role() == Role::Assistant).map_or(0, |index| index + 1);
    let (empty_transcript, mut generate_id) = (Transcript::default(), Uuid::nil);
    let mut matcher = HistoryMatcher::new(&empty_transcript, &messages, None, config, &mut generate_id);
    matcher.align_with(old, end);
    matcher.result.changes
}

impl<'a, 'ids> HistoryMatcher<'a, 'ids> {
    pub fn new(
        transcript: &'a Transcript,
        request_messages: &'a [Arc<WireMessage>],
        sibling_messages: Option<&'a PersistentList<Message>>,
        config: ChangeDetectionConfig<'a>,
        generate_id: IdGenerator<'ids>,
    ) -> Self {
        Self { transcript, request_messages, config, generate_id, sibling_messages, result: MatchedHistory::default() }
    }

    pub fn match_with_parent(mut self, parent_match: &ParentMatch) -> MatchedHistory {
        match parent_match {
            ParentMatch::Root(_) | ParentMatch::RepeatedRoot(_) => {}
            ParentMatch::ClientSummary(_) => self.record_change(Some(0), Cause::ClientCompaction),
            ParentMatch::SharedPrefix(turn) | ParentMatch::ById { turn, reply: None, .. } => {
                self.match_common_prefix(turn)
            }
            ParentMatch::Reply { turn, index, reply, .. } => self.match_through_reply(turn, *index, reply.as_deref()),
            ParentMatch::ById { turn, message_count, reply: Some(reply) } => {
                self.match_through_reply(turn, message_count - 1, Some(reply));
            }
        }
        while self.next_index() < self.request_messages.len() {
            self.push_message(None);
        }
        self.result
    }

    /// The index of the next request message to match.
    fn next_index(&self) -> usize {
        self.result.shared_prefix_len + self.result.remaining_messages.len()
    }

    /// Matches the leading messages that are equivalent to those of `parent`.
    fn match_common_prefix(&mut self, parent: &Turn) {
        let old = &parent.request.messages;
        self.skip_identical_prefix(old, self.request_messages.len());
        for (old_message, new_message) in old.iter().zip(self.request_messages).skip(self.next_index()) {
            if !old_message.wire_message.is_equivalent_to(new_message) {
                break;
            }
            self.push_message(Some(old_message));
        }
        self.result.first_new_index = (self.next_index() == old.len()).then_some(old.len());
    }

    /// Matches the messages before `reply_index` with the history of `parent`, and the next with `reply`.
    fn match_through_reply(&mut self, parent: &Turn, reply_index: usize, reply: Option<&Reply>) {
        self.align_with(&parent.request.messages, reply_index);
        self.push_message(reply.map(|reply| &reply.message));
        self.result.first_new_index = Some(reply_index);
    }

    fn skip_identical_prefix(&mut self, old: &PersistentList<Message>, end: usize) {
        let pairs = old.iter().zip(&self.request_messages[..end]);
        self.result.shared_prefix_len = pairs.take_while(|(old, new)| old.wire_message.is_identical_to(new)).count();
    }

    /// Matches the request's first `end` messages with all of `old`.
    fn align_with(&mut self, old: &PersistentList<Message>, end: usize) {
        self.skip_identical_prefix(old, end);
        let start = self.next_index();
        let old_hashes: Vec<_> =
            old.iter_from(start).map(|message| message.wire_message.metadata.canonical_hash).collect();
        let new_hashes: Vec<_> =
            self.request_messages[start..end].iter().map(|message| message.metadata.canonical_hash).collect();
        for operation in align_hashes(&old_hashes, &new_hashes) {
            match operation {
                AlignmentOp::Equal { old: offset, .. } => self.match_equivalent(&old[start + offset], start + offset),
                AlignmentOp::Edit { old: offset, .. } => self.match_edited(&old[start + offset], start + offset),
                AlignmentOp::Replace { old: offsets, new } => {
                    self.match_replaced(old, start + offsets.start..start + offsets.end, new.len());
                }
            }
        }
    }

    /// Matches a message with the same canonical hash as `old`. Its reasoning and bytes may still differ.
    fn match_equivalent(&mut self, old: &Arc<Message>, old_index: usize) {
        let new = &self.request_messages[self.next_index()];
        if !old.wire_message.is_identical_to(new) {
            let cause = match (old.wire_message.metadata.reasoning, new.metadata.reasoning) {
                (Some(_), None) => Cause::ReasoningDropped,
                (old_reasoning, new_reasoning) if old_reasoning != new_reasoning => Cause::MessageEdited,
                _ => Cause::Respelled,
            };
            self.record_change(Some(old_index), cause);
        }
        self.push_message(Some(old));
    }

    fn match_edited(&mut self, old: &Arc<Message>, old_index: usize) {
        let new = &self.request_messages[self.next_index()];
        let (mut cause, mut differences) = classify_edit(&old.wire_message, new, self.config);
        // The messages after the last assistant message, newest first.
        let newest_messages =
            self.request_messages.iter().rev().take_while(|message| message.role() != Role::Assistant);
        if cause == Cause::MessageEdited
            && newest_messages
                .clone()
                .next()
                .is_some_and(|newest| is_untagged_reminder_move(&old.wire_message, new, newest))
        {
            cause = Cause::ReminderMoved;
        }
        if cause == Cause::ReminderMoved {
            // A reminder that the newest messages repeat needs no prompt update.
            let newest_texts: Vec<_> =
                newest_messages.take(MAX_REMINDER_SEARCH_MESSAGES).map(|message| extract_text(message)).collect();
            differences
                .retain(|difference| !newest_texts.iter().any(|text| text.contains(difference.old_excerpt.trim())));
        }
        self.record_change(Some(old_index), cause);
        self.result.differences.extend(differences);
        self.push_message((old.wire_message.role() == new.role()).then_some(old));
    }

    /// Matches `new_count` messages that replace `old_range` of `old`.
    fn match_replaced(&mut self, old: &PersistentList<Message>, old_range: Range<usize>, new_count: usize) {
        let follows_task = old_range.start <= MAX_WINDOW_HEAD_MESSAGES
            && old.iter().take(old_range.start).all(|message| message.wire_message.role() == Role::User);
        let removes_replies = old_range.clone().any(|index| old[index].wire_message.role() == Role::Assistant);
        let cause = match (old_range.len(), new_count) {
            (0, _) => Cause::MessageInserted,
            (_, 0) if old_range.start == 0 || (follows_task && removes_replies) => Cause::WindowSlid,
            (_, 0) => Cause::MessageRemoved,
            (old_count, _) if removes_replies && old_count >= new_count + MIN_COMPACTED_MESSAGES => {
                Cause::ClientCompaction
            }
            _ => Cause::MessageEdited,
        };
        self.record_change((!old_range.is_empty()).then_some(old_range.start), cause);
        for _ in 0..new_count {
            self.push_message(None);
        }
    }

    /// Records a change at the next message. `old_index` is its index in the parent's history.
    fn record_change(&mut self, old_index: Option<usize>, cause: Cause) {
        let position = PromptPosition::Message(self.next_index());
        self.result.changes.push(Change {
            position,
            previous_position: old_index.map(PromptPosition::Message),
            cause,
            is_repaired: false,
        });
    }

    /// Consumes the next request message. If it is identical to `matched` or to the sibling's message,
    /// that message is reused. Otherwise it becomes a revision of one of them, or a new message.
    fn push_message(&mut self, matched: Option<&Arc<Message>>) {
        let wire_message = &self.request_messages[self.next_index()];
        let sibling_message = self.match_sibling_message(matched);
        let identical =
            matched.into_iter().chain(sibling_message).find(|known| known.wire_message.is_identical_to(wire_message));
        let message = identical.cloned().unwrap_or_else(|| {
            let existing_id = matched.or(sibling_message).map(|known| known.id);
            let message = events::build_message(wire_message.clone(), existing_id, self.generate_id);
            self.result.events.push(Event::Message(message.clone()));
            message
        });
        self.result.remaining_messages.push(message);
    }

    /// Returns the sibling's message at the next index, if the next request message may share its id.
    fn match_sibling_message(&mut self, matched: Option<&Arc<Message>>) -> Option<&'a Arc<Message>> {
        let index = self.next_index();
        let wire_message = &self.request_messages[index];
        let Some(message) =
            self.sibling_messages?.get(index).filter(|message| message.wire_message.is_equivalent_to(wire_message))
        else {
            // After the first difference, equal content no longer implies the same message.
            self.sibling_messages = None;
            return None;
        };
        // The id of a reply gives access to its reasoning, so equal content alone must not confer that id.
        let may_share_id = match matched {
            _ if wire_message.role() != Role::Assistant => true,
            Some(matched) => matched.id == message.id,
            None => self.transcript.find_reply_by_message(message.id).is_none(),
        };
        may_share_id.then_some(message)
    }
}
