//! Checks that a request still contains everything that stored reasoning may quote.

use std::collections::{HashMap, HashSet};
use std::slice;
use std::sync::Arc;

use super::metadata::{get_sent_reasoning, is_subset_of, requires_ciphertext};
use crate::ingest::{
    AlignedRequest, PreambleRef, RecordedConfig, compare_preambles, compare_system_text, compute_prefix_hashes,
};
use crate::planner::attempt::AttemptParams;
use crate::planner::prompt_fields::retains_prompt_fields;
use crate::text::{DifferenceKind, VolatilePatterns};
use crate::transcript::{
    Branch, ClientRequest, Digest, EventId, Message, MessageId, Mode, PlannedMessage, ReasoningSource, Transcript,
    Turn, WireMessage,
};

/// The maximum number of messages at the end of a request that are treated as reminders.
const MAX_TRAILING_REMINDERS: usize = 2;

/// Compares earlier turns with one request.
pub struct ReasoningValidator<'a> {
    transcript: &'a Transcript,
    request: &'a ClientRequest,
    /// Element `n` is the hash of the request's first `n` messages.
    prefix_hashes: &'a [Digest],
    preamble_version: EventId,
    /// The number of leading messages that came from the store and not from the client.
    stored_message_count: usize,
    volatile: &'a VolatilePatterns,
    /// The results of `retains_preamble`, by preamble version.
    retained_preambles: HashMap<EventId, bool>,
    /// The results of `retains_prompt_fields`, by turn id.
    retained_fields: HashMap<EventId, bool>,
}

/// Returns the ids of the replies in `branch` whose reasoning quotes nothing that was removed since.
pub fn find_replies_with_valid_reasoning(
    transcript: &Transcript,
    Branch { turn, messages }: &Branch,
) -> HashSet<MessageId> {
    let recorded_config = RecordedConfig::from_turn(transcript, turn);
    let mut validator = ReasoningValidator {
        transcript,
        request: &ClientRequest { messages: messages.clone(), ..turn.request.clone() },
        prefix_hashes: &compute_prefix_hashes(messages.iter().map(|message| &message.wire_message)),
        preamble_version: turn.lineage.preamble_version,
        stored_message_count: 0,
        volatile: recorded_config.as_config().volatile,
        retained_preambles: HashMap::new(),
        retained_fields: HashMap::new(),
    };
    let mut valid_ids = HashSet::new();
    for (index, message) in messages.iter().enumerate() {
        if validator.find_origin(message.id).is_some_and(|origin| validator.retains_prompt(origin, index)) {
            valid_ids.insert(message.id);
        }
    }
    valid_ids
}

impl<'a> ReasoningValidator<'a> {
    pub fn new(transcript: &'a Transcript, aligned: &'a AlignedRequest<'a>) -> Self {
        Self {
            transcript,
            request: &aligned.request,
            prefix_hashes: &aligned.prefix_hashes,
            preamble_version: aligned.lineage.preamble_version,
            stored_message_count: aligned.stored_message_count,
            volatile: aligned.config.volatile,
            retained_preambles: HashMap::new(),
            retained_fields: HashMap::new(),
        }
    }

    /// Whether `planned`, from the plan of `base`, may be sent with the same reasoning for the client's
    /// equivalent `message` at `index`.
    pub fn may_reuse_message(
        &mut self,
        base: &Turn,
        planned: &PlannedMessage,
        message: &Arc<Message>,
        index: usize,
        attempt: &AttemptParams,
    ) -> bool {
        if !attempt.sends_reasoning() || matches!(planned.reasoning, ReasoningSource::Withheld) {
            return true;
        }
        let requested_reasoning = message.wire_message.metadata.reasoning;
        let Some(sent_reasoning) = get_sent_reasoning(planned) else { return requested_reasoning.is_none() };
        if requested_reasoning == Some(sent_reasoning) {
            return index >= self.stored_message_count || self.fields_allow_reuse(base);
        }

        // The plan has reasoning that the client does not send.
        if !self.fields_allow_reuse(base) {
            return false;
        }
        // If the message is unchanged, `base` has already validated it. `economy` keeps sending a withdrawn
        // part of the preamble, so reasoning that quotes it reveals nothing.
        if Arc::ptr_eq(&planned.message, message)
            && (attempt.target.mode == Mode::Economy || self.retains_preamble(base))
            && !self.was_generated_after_reminder(planned, index)
        {
            return true;
        }
        requested_reasoning.is_none_or(|partial| is_subset_of(partial, sent_reasoning))
            && self.may_keep_dropped_reasoning(base, message, index, attempt)
    }

    /// Whether the plan of `base` may keep the reasoning that the client dropped from `message` at `index`.
    pub fn may_keep_dropped_reasoning(
        &mut self,
        base: &Turn,
        message: &Message,
        index: usize,
        attempt: &AttemptParams,
    ) -> bool {
        let is_worth_sending = attempt.needs_reasoning(&message.wire_message) || attempt.rules.reasoning.cached;
        if !attempt.may_restore_reasoning() || !is_worth_sending {
            return false;
        }
        let Some(origin) = self.find_origin(message.id) else { return false };
        if self.retains_prompt(origin, index) {
            return true;
        }
        // The client changed the origin's prompt, but the model still reads it if `base` deferred that change.
        let is_prompt_still_sent = origin.plan.preamble.id == base.plan.preamble.id
            && origin.plan.messages.shared_prefix_len(&base.plan.messages) == origin.plan.messages.len();
        is_prompt_still_sent && self.retains_prompt_fields(origin)
    }

    /// Whether the request's top-level fields allow reuse of the stored reasoning in the plan of `base`.
    pub fn fields_allow_reuse(&mut self, base: &Turn) -> bool {
        let dialect = base.target.dialect;
        let has_become_stateless =
            requires_ciphertext(self.request, dialect) && !requires_ciphertext(&base.request, dialect);
        !has_become_stateless && self.retains_prompt_fields(base)
    }

    /// Whether the request, up to the reply at `reply_index`, contains the whole prompt of `origin`.
    pub fn retains_prompt(&mut self, origin: &Turn, reply_index: usize) -> bool {
        let Some(&prefix_hash) = self.prefix_hashes.get(reply_index) else { return false };
        let retains_history = prefix_hash == origin.request.prefix_hash
            || self.has_only_moved_reminders(origin, reply_index, prefix_hash);
        retains_history && self.retains_preamble_and_fields(origin)
    }

    pub fn retains_preamble_and_fields(&mut self, turn: &Turn) -> bool {
        self.retains_preamble(turn) && self.retains_prompt_fields(turn)
    }

    /// Whether the request has all the top-level prompt fields of `turn`, unchanged.
    pub fn retains_prompt_fields(&mut self, turn: &Turn) -> bool {
        *self.retained_fields.entry(turn.id).or_insert_with(|| retains_prompt_fields(&turn.request, self.request))
    }

    /// Whether the request has all the instructions and tools of `turn`.
    fn retains_preamble(&mut self, turn: &Turn) -> bool {
        if turn.lineage.preamble_version == self.preamble_version {
            return true;
        }
        *self.retained_preambles.entry(turn.lineage.preamble_version).or_insert_with(|| {
            compare_preambles(
                PreambleRef::from_event(&turn.request.preamble),
                PreambleRef::from_event(&self.request.preamble),
                self.volatile,
            )
            .is_additive()
        })
    }

    /// Whether the history of `origin` is the request's first `reply_index` messages, followed only by
    /// reminders that now end the request. Some clients append a reminder or the time to every request,
    /// and do not keep it in their history.
    fn has_only_moved_reminders(&self, origin: &Turn, reply_index: usize, prefix_hash: Digest) -> bool {
        let reminder_count = origin.request.messages.len().saturating_sub(reply_index);
        if !(1..=MAX_TRAILING_REMINDERS).contains(&reminder_count) {
            return false;
        }
        let mut hash = prefix_hash;
        for reminder in origin.request.messages.iter_from(reply_index) {
            hash = hash.chain_with(reminder.wire_message.metadata.canonical_hash);
        }
        hash == origin.request.prefix_hash
            && origin
                .request
                .messages
                .iter_from(reply_index)
                .all(|reminder| self.ends_with_reminder(&reminder.wire_message))
    }

    /// Whether one of the request's last messages is `reminder`, apart from clocks and volatile values.
    fn ends_with_reminder(&self, reminder: &Arc<WireMessage>) -> bool {
        self.request.messages.iter().rev().take(MAX_TRAILING_REMINDERS).any(|message| {
            let diff =
                compare_system_text(slice::from_ref(reminder), slice::from_ref(&message.wire_message), self.volatile);
            diff.is_limited_to(DifferenceKind::Volatile)
        })
    }

    /// Whether the restored reasoning in `planned` was generated after more than `index` messages. The
    /// extra messages were trailing reminders, which the client can withdraw without changing the history.
    fn was_generated_after_reminder(&self, planned: &PlannedMessage, index: usize) -> bool {
        let ReasoningSource::Restored(reply) = &planned.reasoning else { return false };
        self.transcript.get_turn(reply.turn_id).is_some_and(|origin| origin.request.messages.len() > index)
    }

    fn find_origin(&self, message_id: MessageId) -> Option<&'a Arc<Turn>> {
        self.transcript.get_turn(self.transcript.find_reply_by_message(message_id)?.turn_id)
    }
}
