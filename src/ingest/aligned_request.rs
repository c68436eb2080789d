//! Aligns a request with its parent turn.

use std::sync::Arc;

use super::config::ChangeDetectionConfig;
use super::history::HistoryMatcher;
use super::preamble::{build_preamble, is_identical_preamble};
use super::preamble_diff::PreambleDiff;
use super::query::{ParentMatch, SessionQuery};
use super::relation::{classify_relation, find_closest_sibling};
use crate::text::TextDifference;
use crate::transcript::{
    Change, ClientRequest, Digest, Event, EventId, IdGenerator, Issuer, Lineage, PersistentList, Transcript, Turn,
};

/// A request whose messages have ids and whose changes are classified. It does not depend on the
/// upstream, so every attempt to send the request is planned from the same value.
#[derive(Debug)]
pub struct AlignedRequest<'a> {
    /// The events for the request's new preamble and messages. They must be appended before its first turn.
    pub pending_events: Vec<Event>,
    pub request: ClientRequest,
    pub parent: Option<Arc<Turn>>,
    pub lineage: Lineage,
    pub(crate) config: ChangeDetectionConfig<'a>,
    /// Element `n` is the hash of the first `n` messages.
    pub(crate) prefix_hashes: Vec<Digest>,
    /// The index of the first message that follows the parent's whole history, if the request has one.
    pub(crate) first_new_index: Option<usize>,
    /// The number of leading messages that came from the store, because the request named them by id.
    pub(crate) stored_message_count: usize,
    /// The differences from the parent's preamble.
    pub(crate) preamble_diff: PreambleDiff,
    /// All differences from the parent's request other than appended messages, in prompt order.
    pub(crate) changes: Vec<Change>,
    /// The lines that changed in the tagged blocks and volatile values of earlier messages.
    pub(crate) history_differences: Vec<TextDifference>,
    /// The id reserved for the first attempt's turn, which `lineage` may already refer to.
    pub(crate) first_turn_id: Option<EventId>,
}

impl<'a> AlignedRequest<'a> {
    pub fn new(
        transcript: &Transcript,
        parent_match: &ParentMatch,
        query: &SessionQuery,
        config: ChangeDetectionConfig<'a>,
        generate_id: IdGenerator,
    ) -> Self {
        let (request, parent) = (query.request, parent_match.parent());
        let sibling = match parent_match {
            ParentMatch::RepeatedRoot(turn) => Some(turn),
            _ => parent.and_then(|parent| find_closest_sibling(transcript, parent, &request.messages)),
        };
        let first_turn_id = EventId(generate_id());

        let mut pending_events = Vec::new();
        let mut stored_preambles = parent.into_iter().chain(sibling).map(|turn| &turn.request.preamble);
        let preamble = match stored_preambles.find(|preamble| is_identical_preamble(preamble, request)) {
            Some(preamble) => preamble.clone(),
            None => {
                let preamble = build_preamble(parent.map(|parent| &*parent.request.preamble), request, generate_id);
                pending_events.push(Event::Preamble(preamble.clone()));
                preamble
            }
        };
        let preamble_diff = match parent {
            Some(parent) if parent.request.preamble.id != preamble.id => {
                query.compare_preamble_with(parent, config.volatile)
            }
            _ => PreambleDiff::default(),
        };

        let sibling_messages = sibling.map(|turn| &turn.request.messages);
        let matcher = HistoryMatcher::new(transcript, &request.messages, sibling_messages, config, generate_id);
        let history = matcher.match_with_parent(parent_match);
        pending_events.extend(history.events);
        let mut changes = preamble_diff.to_changes();
        changes.extend(history.changes);
        let empty_history = PersistentList::default();
        let parent_messages = parent.map_or(&empty_history, |parent| &parent.request.messages);
        let prefix_hash = query.prefix_hashes.last().copied().unwrap_or_default();

        let lineage = Lineage {
            issuer: Issuer::Client,
            relation: classify_relation(transcript, query, parent_match, sibling, &preamble_diff),
            is_parent_verified: parent_match.is_verified(),
            root_turn_id: match parent_match {
                ParentMatch::RepeatedRoot(turn) => turn.lineage.root_turn_id,
                _ => parent.map_or(first_turn_id, |parent| parent.lineage.root_turn_id),
            },
            preamble_version: match parent {
                Some(parent) if preamble_diff.has_only_volatile_changes() => parent.lineage.preamble_version,
                _ => first_turn_id,
            },
            end_user_hash: query.end_user_hash,
            client_session_hash: query.client_session_hash,
            // The planner sets the key of a new conversation.
            affinity_key: parent.or(sibling).map(|turn| turn.lineage.affinity_key).unwrap_or_default(),
        };
        Self {
            pending_events,
            request: ClientRequest {
                dialect: request.dialect,
                fields: request.fields.clone(),
                preamble,
                messages: parent_messages.with_tail(history.shared_prefix_len, history.remaining_messages),
                prefix_hash,
                breakpoints: request.breakpoints.clone(),
            },
            parent: parent.cloned(),
            lineage,
            config,
            prefix_hashes: query.prefix_hashes.clone(),
            first_new_index: history.first_new_index,
            stored_message_count: match parent_match {
                ParentMatch::ById { message_count, .. } => *message_count,
                _ => 0,
            },
            preamble_diff,
            changes,
            history_differences: history.differences,
            first_turn_id: Some(first_turn_id),
        }
    }

    pub(crate) fn has_parent(&self, turn: &Turn) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.id == turn.id)
    }
}
