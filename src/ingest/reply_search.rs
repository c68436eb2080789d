//! Finds a request's parent turn through an assistant message that refrain relayed earlier as a reply.
//!
//! A match is *verified* if the reply can only belong to this conversation. Repairs copy content from
//! earlier requests, so they require a verified match. An unverified match only selects the session.

use std::collections::HashSet;
use std::sync::Arc;

use super::preamble::PreambleRef;
use super::query::{ParentMatch, SessionMatch, SessionQuery};
use super::relation::advances_conversation;
use crate::text::VolatilePatterns;
use crate::transcript::{
    Event, Issuer, LookupKey, MIN_DISTINCTIVE_BYTES, Reply, Role, SessionAction, Transcript, Turn,
};

/// The number of most recent replies that are examined for each lookup key in each session.
const MAX_REPLIES_PER_KEY: usize = 16;
/// In an edited history, one of this many messages before the reply must be unchanged.
const PRECEDING_MESSAGE_COUNT: usize = 2;
/// The number of earlier replies whose sizes are added to that of a short reply.
const MAX_COMBINED_REPLIES: usize = 8;
/// Several short replies are distinctive together if their total size reaches this.
const MIN_COMBINED_BYTES: u32 = 2 * MIN_DISTINCTIVE_BYTES;

/// A stored reply that may be the request's assistant message at `message_index`.
#[derive(Clone, Copy)]
struct ReplyCandidate<'a> {
    message_index: usize,
    /// The index of `transcript` among those searched.
    session_index: usize,
    transcript: &'a Transcript,
    turn: &'a Arc<Turn>,
    reply: &'a Arc<Reply>,
}

/// Returns the match for the newest assistant message that can be verified. If there is none, returns the
/// most likely unverified match.
pub fn find_by_reply(
    query: &SessionQuery,
    transcripts: &[&Transcript],
    volatile: &VolatilePatterns,
) -> Option<SessionMatch> {
    let mut unverified_match = None;
    for message_index in query.iter_assistant_indexes() {
        let candidates = find_candidates(query, message_index, transcripts);
        let has_duplicates = candidates.len() > 1;
        let unique = select_unique(&candidates);
        let distinctive = unique.filter(|candidate| candidate.is_distinctive(query));
        if let Some(candidate) = distinctive
            && candidate.is_unambiguous(query, has_duplicates, volatile)
        {
            let newest = candidate.advance_to_newest_reply(query);
            return Some(newest.to_session_match(Some(newest.reply.clone()), true));
        }
        if unverified_match.is_none() {
            let most_likely =
                select_most_likely(query, &candidates, volatile).or(distinctive.filter(|_| !has_duplicates));
            unverified_match = most_likely.map(|candidate| (candidate, unique.map(|_| candidate.reply.clone())));
        }
    }
    let (candidate, reply) = unverified_match?;
    Some(candidate.to_session_match(reply, false))
}

/// Returns the stored replies that the message at `message_index` may be, most likely first.
fn find_candidates<'a>(
    query: &SessionQuery,
    message_index: usize,
    transcripts: &[&'a Transcript],
) -> Vec<ReplyCandidate<'a>> {
    let mut lookups = query.iter_reply_keys(message_index).map(|key| find_by_key(key, message_index, transcripts));
    let mut candidates = lookups.find(|candidates| !candidates.is_empty()).unwrap_or_default();
    retain_if_any(&mut candidates, |candidate| candidate.has_same_history(query));
    retain_if_any(&mut candidates, |candidate| {
        query.client_session_hash.is_some() && candidate.turn.lineage.client_session_hash == query.client_session_hash
    });

    // A fork or a split session has a copy of its source's reply. Of such copies, keep the one in the
    // source, and among sources the one that has been continued.
    candidates.sort_by_key(|candidate| (is_fork_or_import(candidate.transcript), candidate.children().is_empty()));
    let mut seen_ids = HashSet::new();
    candidates.retain(|candidate| seen_ids.insert(candidate.reply.message.id));

    // Among different replies with equal content, prefer one that was already continued in the same way as
    // in this request, and then one that has not been continued.
    candidates.sort_by_key(|candidate| {
        let children = candidate.children();
        let has_matching_child = children.iter().any(|child| query.has_history_of(child, child.request.messages.len()));
        (!has_matching_child, !children.is_empty())
    });
    candidates
}

fn find_by_key<'a>(key: LookupKey, message_index: usize, transcripts: &[&'a Transcript]) -> Vec<ReplyCandidate<'a>> {
    let mut candidates = Vec::new();
    for (session_index, &transcript) in transcripts.iter().enumerate() {
        for event in transcript.find_events_by_key(key).rev().take(MAX_REPLIES_PER_KEY) {
            if let Event::Reply(reply) = event
                && let Some(turn) = transcript.get_turn(reply.turn_id)
                && turn.lineage.issuer != Issuer::Summary
            {
                candidates.push(ReplyCandidate { message_index, session_index, transcript, turn, reply });
            }
        }
    }
    candidates
}

fn is_fork_or_import(transcript: &Transcript) -> bool {
    transcript
        .commands()
        .iter()
        .any(|command| matches!(command.action, SessionAction::Fork { .. } | SessionAction::Import))
}

/// Keeps only the candidates that satisfy `predicate`, unless none does.
fn retain_if_any(candidates: &mut Vec<ReplyCandidate>, predicate: impl Fn(&ReplyCandidate) -> bool) {
    if candidates.iter().any(&predicate) {
        candidates.retain(predicate);
    }
}

/// Returns the first candidate if all the others are interchangeable with it.
fn select_unique<'a>(candidates: &[ReplyCandidate<'a>]) -> Option<ReplyCandidate<'a>> {
    let (first, others) = candidates.split_first()?;
    others.iter().all(|other| first.is_interchangeable_with(other)).then_some(*first)
}

/// Selects an unverified match. It prefers a turn from the same client with a history of the same length,
/// then any turn from the same client, then a reply with a random tool call id.
fn select_most_likely<'a>(
    query: &SessionQuery,
    candidates: &[ReplyCandidate<'a>],
    volatile: &VolatilePatterns,
) -> Option<ReplyCandidate<'a>> {
    let is_same_client = |candidate: &&ReplyCandidate| query.is_same_client(candidate.turn, volatile);
    let has_same_length =
        |candidate: &&ReplyCandidate| candidate.turn.request.messages.len() == candidate.message_index;
    (candidates.iter().filter(has_same_length).find(is_same_client))
        .or_else(|| candidates.iter().find(is_same_client))
        .or_else(|| candidates.iter().find(|candidate| candidate.has_random_call_id()))
        .copied()
}

impl<'a> ReplyCandidate<'a> {
    fn children(&self) -> &'a [Arc<Turn>] {
        self.transcript.children(self.turn.id)
    }

    fn has_random_call_id(&self) -> bool {
        self.reply
            .message
            .wire_message
            .metadata
            .response_fingerprint
            .is_some_and(|fingerprint| fingerprint.has_random_call_id)
    }

    /// Whether the request's messages before the reply are exactly those that the reply was generated for.
    fn has_same_history(&self, query: &SessionQuery) -> bool {
        query.has_history_of(self.turn, self.message_index)
    }

    /// Whether a repair would copy the same content from either candidate.
    fn is_interchangeable_with(&self, other: &Self) -> bool {
        let (request, other_request) = (&self.turn.request, &other.turn.request);
        self.reply.message.id == other.reply.message.id
            || (request.prefix_hash == other_request.prefix_hash
                && self.turn.lineage.end_user_hash == other.turn.lineage.end_user_hash
                && PreambleRef::from_event(&request.preamble)
                    .is_equivalent_to(PreambleRef::from_event(&other_request.preamble))
                && self.reply.message.wire_message.metadata.reasoning
                    == other.reply.message.wire_message.metadata.reasoning)
    }

    /// Whether the reply, with the history before it, is too specific to occur in another conversation.
    fn is_distinctive(&self, query: &SessionQuery) -> bool {
        let (turn, metadata) = (self.turn, &self.reply.message.wire_message.metadata);
        if turn.lineage.end_user_hash != query.end_user_hash {
            return false;
        }
        if self.has_random_call_id() {
            // If the client changed the reply's text or arguments, the call ids alone are not sufficient.
            return metadata.response_fingerprint
                == query.request.messages[self.message_index].metadata.response_fingerprint
                || self.has_same_history(query);
        }
        if turn
            .lineage
            .client_session_hash
            .zip(query.client_session_hash)
            .is_some_and(|(stored, requested)| stored != requested)
        {
            return false;
        }
        if !self.has_same_history(query) {
            // Only a long reply is indexed without its history. It could still be a fixed answer, so one
            // of the messages directly before it must match too.
            let requested = query.request.messages[..self.message_index].iter().rev();
            let mut preceding = requested.zip(turn.request.messages.iter().rev()).take(PRECEDING_MESSAGE_COUNT);
            return preceding.any(|(requested, stored)| stored.wire_message.is_equivalent_to(requested));
        }
        turn.lineage.is_parent_verified
            || !metadata.call_id_hashes.is_empty()
            || metadata.prompt_bytes >= MIN_DISTINCTIVE_BYTES
            || metadata.prompt_bytes + self.sum_earlier_reply_bytes() >= MIN_COMBINED_BYTES
    }

    fn sum_earlier_reply_bytes(&self) -> u32 {
        let newest_first = self.turn.request.messages.iter().rev();
        let replies = newest_first.filter(|message| self.transcript.find_reply_by_message(message.id).is_some());
        replies.take(MAX_COMBINED_REPLIES).map(|message| message.wire_message.metadata.prompt_bytes).sum()
    }

    /// Whether the request's preamble rules out a different conversation that received the same reply.
    ///
    /// Such a duplicate is not always among the candidates: it may be beyond `MAX_REPLIES_PER_KEY`, or the
    /// client may have served the reply from its own cache. `has_duplicates` says that one was found.
    fn is_unambiguous(&self, query: &SessionQuery, has_duplicates: bool, volatile: &VolatilePatterns) -> bool {
        let has_same_history = self.has_same_history(query);
        if self.has_random_call_id() || (has_same_history && self.turn.lineage.is_parent_verified && !has_duplicates) {
            return true;
        }
        let diff = query.compare_preamble_with(self.turn, volatile);
        // A client can serve the first reply from its own cache, as a greeting for every user.
        let is_first_reply =
            self.turn.request.messages.iter().all(|message| message.wire_message.role() != Role::Assistant);
        if is_first_reply && diff.system.differences.iter().any(|difference| difference.may_be_user_data) {
            return false;
        }
        if has_duplicates { has_same_history && diff.has_only_volatile_changes() } else { diff.is_additive() }
    }

    /// Follows verified child turns to the newest reply that the request contains. In an edited history,
    /// those later replies may be too short to be found by key.
    fn advance_to_newest_reply(mut self, query: &SessionQuery) -> Self {
        while let Some(next) = self.find_next_reply(query) {
            self = next;
        }
        self
    }

    fn find_next_reply(&self, query: &SessionQuery) -> Option<Self> {
        let messages = &query.request.messages;
        let message_index =
            (self.message_index + 1..messages.len()).find(|&index| messages[index].role() == Role::Assistant)?;
        let mut candidates = Vec::new();
        for turn in self.children().iter().filter(|child| child.lineage.is_parent_verified) {
            if !turn
                .request
                .messages
                .last()
                .is_some_and(|last| last.wire_message.is_equivalent_to(&messages[message_index - 1]))
            {
                continue;
            }
            for reply in self.transcript.replies_to(turn.id) {
                if reply.message.wire_message.metadata.response_fingerprint
                    == messages[message_index].metadata.response_fingerprint
                {
                    candidates.push(Self { message_index, turn, reply, ..*self });
                }
            }
        }
        select_unique(&candidates)
    }

    fn to_session_match(self, reply: Option<Arc<Reply>>, is_verified: bool) -> SessionMatch {
        let parent_match =
            ParentMatch::Reply { turn: self.turn.clone(), index: self.message_index, reply, is_verified };
        match self.needs_own_session() {
            true => SessionMatch::Split(self.copy_turn_events(), parent_match),
            false => SessionMatch::Existing(self.session_index, parent_match),
        }
    }

    /// Identical first requests share a session, because they may be regenerations. If one of them has
    /// been continued and the request now continues another, they were separate conversations.
    fn needs_own_session(&self) -> bool {
        let (transcript, turn) = (self.transcript, self.turn);
        let is_continued =
            |event: &Event| transcript.children(event.id()).iter().any(|child| advances_conversation(child));
        turn.parent_id.is_none()
            && turn.lineage.client_session_hash.is_none()
            && turn.plan.compaction.is_none()
            && self.children().is_empty()
            && transcript.find_events_by_key(LookupKey::for_first_request(turn.request.prefix_hash)).any(is_continued)
    }

    /// Returns the events that recreate the turn and its replies in a new session.
    fn copy_turn_events(&self) -> Vec<Event> {
        let mut events = vec![Event::Preamble(self.turn.request.preamble.clone())];
        events.extend(self.turn.request.messages.iter().cloned().map(Event::Message));
        events.push(Event::Turn(self.turn.clone()));
        for reply in self.transcript.replies_to(self.turn.id) {
            events.extend([Event::Message(reply.message.clone()), Event::Reply(reply.clone())]);
        }
        events
    }
}
