//! Applies a compaction to a request's history, if its summary is still valid.
//!
//! A summary can quote anything in the prompt that it was generated for. It is therefore valid only while
//! the mode would still send all of that prompt.

use std::sync::Arc;

use crate::ingest::{AlignedRequest, PreambleRef, compare_preambles, is_redaction};
use crate::planner::attempt::AttemptParams;
use crate::planner::prompt_fields::retains_prompt_fields;
use crate::planner::repair_table::is_repairable;
use crate::transcript::{Compaction, Issuer, Message, Mode, PersistentList, PromptPosition, Role, Transcript, Turn};

/// The number of a session's most recent compactions that are considered for a request.
pub const MAX_RECENT_COMPACTIONS: usize = 8;

/// A message to send, with its index in the client's history.
#[derive(Clone, Copy)]
pub struct IndexedMessage<'a> {
    pub index: usize,
    pub message: &'a Arc<Message>,
}

/// The messages to send: the client's whole history, or a summary followed by the recent messages.
pub struct CompactedHistory<'a> {
    pub compaction: Option<&'a Arc<Compaction>>,
    /// The index of the first client message that the summary does not replace.
    pub tail_start: usize,
    /// The summary, followed by the system messages of the replaced span. Those are kept so that they do
    /// not lose their authority.
    head: Vec<IndexedMessage<'a>>,
    client_messages: &'a PersistentList<Message>,
    /// The attempt's `keep_recent` option.
    keep_recent: usize,
}

impl<'a> CompactedHistory<'a> {
    pub fn new(transcript: &'a Transcript, aligned: &'a AlignedRequest, attempt: &AttemptParams) -> Self {
        let (client_messages, keep_recent) = (&aligned.request.messages, attempt.options.keep_recent);
        let mut history = Self { compaction: None, tail_start: 0, head: Vec::new(), client_messages, keep_recent };
        if attempt.target.mode != Mode::Observe
            && let Some((compaction, span_end)) = find_valid_compaction(transcript, aligned, attempt.target.mode)
        {
            history.compaction = Some(compaction);
            history.tail_start =
                find_tail_start(client_messages, span_end, compaction.keep_recent.unwrap_or(keep_recent));
            history.head.push(IndexedMessage { index: 0, message: &compaction.summary });
            for (index, message) in client_messages.iter().enumerate().take(history.tail_start) {
                if message.wire_message.role() == Role::System {
                    history.head.push(IndexedMessage { index, message });
                }
            }
        }
        history
    }

    pub fn len(&self) -> usize {
        self.head.len() + self.client_messages.len() - self.tail_start
    }

    pub fn iter(&self) -> impl Iterator<Item = IndexedMessage<'a>> {
        let tail = (self.tail_start..).zip(self.client_messages.iter_from(self.tail_start));
        let tail = tail.map(|(index, message)| IndexedMessage { index, message: self.select_revision(message) });
        self.head.iter().copied().chain(tail)
    }

    /// Whether `turn` was planned with the same summary, or none, and the same `keep_recent` option.
    pub fn has_same_compaction_as(&self, turn: &Turn) -> bool {
        let get_id = |compaction: &Arc<Compaction>| compaction.id;
        turn.plan.compaction.as_ref().map(get_id) == self.compaction.map(get_id)
            && turn.options.keep_recent == self.keep_recent
    }

    /// Returns the compaction's truncated revision of `message`, unless the client's is already shorter.
    fn select_revision(&self, message: &'a Arc<Message>) -> &'a Arc<Message> {
        let mut revisions = self.compaction.into_iter().flat_map(|compaction| &compaction.truncated_results);
        let is_shorter_revision = |revision: &&Arc<Message>| {
            revision.id == message.id
                && revision.wire_message.metadata.prompt_bytes < message.wire_message.metadata.prompt_bytes
        };
        revisions.find(is_shorter_revision).unwrap_or(message)
    }
}

/// Returns the index from which to keep about `keep_count` of the messages before `end_index`.
///
/// The kept messages start with an assistant message, so that no tool result is separated from its call
/// and roles still alternate. An earlier start is preferred to a later one.
pub fn find_tail_start(messages: &PersistentList<Message>, end_index: usize, keep_count: usize) -> usize {
    let is_assistant =
        |&index: &usize| messages.get(index).is_some_and(|message| message.wire_message.role() == Role::Assistant);
    let target_index = end_index.saturating_sub(keep_count);
    (0..=target_index).rev().chain(target_index..end_index).find(is_assistant).unwrap_or(end_index)
}

/// Returns the newest compaction that is valid for the request, and the index after its summarized span.
pub fn find_valid_compaction<'a>(
    transcript: &'a Transcript,
    aligned: &'a AlignedRequest,
    mode: Mode,
) -> Option<(&'a Arc<Compaction>, usize)> {
    let parent_compaction = aligned.parent.as_ref().and_then(|parent| parent.plan.compaction.as_ref());
    let messages = &aligned.request.messages;
    for compaction in transcript.compactions().iter().rev().take(MAX_RECENT_COMPACTIONS).chain(parent_compaction) {
        // Without a verified parent, only a summary that was just generated for this request may be used.
        if !aligned.lineage.is_parent_verified && has_later_client_reply(transcript, compaction) {
            continue;
        }
        let Some(later_count) = messages.iter().rev().position(|message| message.id == compaction.last_message_id)
        else {
            continue;
        };
        let span_end = messages.len() - later_count;
        let is_span_unchanged = aligned.prefix_hashes.get(span_end) == Some(&compaction.prefix_hash);
        let is_used_by_parent = parent_compaction.is_some_and(|used| used.id == compaction.id);
        if (is_span_unchanged || (is_used_by_parent && are_changes_repairable(aligned, span_end, mode)))
            && retains_summarized_preamble(transcript, compaction, aligned, mode)
        {
            return Some((compaction, span_end));
        }
    }
    None
}

/// Yields the turns that were sent with the summary of `compaction`, oldest first.
pub fn iter_turns_using<'a>(
    transcript: &'a Transcript,
    compaction: &'a Compaction,
) -> impl Iterator<Item = &'a Arc<Turn>> {
    let later_turns = transcript.turns_after(compaction.id).iter();
    later_turns.filter(|turn| turn.plan.compaction.as_ref().is_some_and(|used| used.id == compaction.id))
}

/// Whether any request other than a summary request has been answered since `compaction`.
fn has_later_client_reply(transcript: &Transcript, compaction: &Compaction) -> bool {
    let mut later_turns = transcript.turns_after(compaction.id).iter();
    later_turns.any(|turn| turn.lineage.issuer != Issuer::Summary && transcript.has_complete_reply(turn))
}

/// Whether `mode` may defer all the changes to the messages before `span_end`.
fn are_changes_repairable(aligned: &AlignedRequest, span_end: usize, mode: Mode) -> bool {
    let span = PromptPosition::Message(0)..PromptPosition::Message(span_end);
    aligned
        .changes
        .iter()
        .filter(|change| span.contains(&change.position))
        .all(|change| is_repairable(change.cause, mode))
}

/// Whether the request still has the preamble and the prompt fields that the summary may quote. In
/// `economy` mode only a redaction counts as a change to the preamble.
fn retains_summarized_preamble(
    transcript: &Transcript,
    compaction: &Compaction,
    aligned: &AlignedRequest,
    mode: Mode,
) -> bool {
    let preceding_turn = transcript.turns().iter().nth_back(transcript.turns_after(compaction.id).len());
    let summary_turn = preceding_turn.filter(|turn| turn.lineage.issuer == Issuer::Summary);
    if summary_turn.is_some_and(|turn| !retains_prompt_fields(&turn.request, &aligned.request)) {
        return false;
    }
    let import_turn = preceding_turn.filter(|turn| turn.lineage.issuer == Issuer::Import);
    let Some(first_turn) = import_turn.or_else(|| iter_turns_using(transcript, compaction).next()) else { return true };
    if first_turn.lineage.preamble_version == aligned.lineage.preamble_version {
        return true;
    }
    let (old, new) =
        (PreambleRef::from_event(&first_turn.request.preamble), PreambleRef::from_event(&aligned.request.preamble));
    let diff = compare_preambles(old, new, aligned.config.volatile);
    match mode {
        Mode::Economy => !diff.system.differences.iter().any(is_redaction),
        Mode::Faithful | Mode::Observe => diff.is_additive(),
    }
}
