//! The append-only record of a session: a tree of turns, with their messages, preambles and replies.

mod branch;
mod cache_plan;
mod constraints;
mod event;
mod failure;
mod ids;
mod keys;
mod lifetime;
mod list;
pub mod redaction;
mod relocation;
mod report;
mod requirement;
mod title;
mod turn;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

pub use branch::Branch;
pub use cache_plan::{
    BreakpointKind, BreakpointLayout, CachePlan, ExtensionHistory, PlannedBreakpoint, PrefixHash, PromptBoundary,
    WriteClass,
};
pub use constraints::RememberedConstraints;
pub use event::{
    Compaction, Event, FinishStatus, Message, PromptPreamble, Reply, SessionAction, SessionCommand, Usage,
};
pub use failure::TurnFailure;
pub use ids::{Digest, EventId, IdGenerator, LookupKey, MessageId, SessionId, TenantId};
pub use keys::MIN_DISTINCTIVE_BYTES;
pub use lifetime::{EntryLifetime, KeepWarmEstimate, LongLivedPrefix};
pub use list::PersistentList;
pub use relocation::{MovedSection, PromptSection, Relocation, SectionDestination, SectionKind};
pub use report::{
    CacheBreak, CacheEstimate, CacheWrite, Cause, Change, DeclaredPatterns, Prices, Repair, RepairObstacle, TurnReport,
};
pub use requirement::Requirement;
pub use title::extract_title;
pub use turn::{
    ClientRequest, Issuer, LearnedConstraint, Lineage, MediaType, Mode, Plan, PlannedMessage, ProjectionOptions,
    PromptUpdate, ReasoningSource, Relation, RenderCache, RequestField, RequestFieldValue, Turn, TurnKind,
    UpstreamTarget,
};
pub use wire::{
    BytePatch, CacheBreakpoint, Dialect, MessageMetadata, PromptPosition, ReasoningMetadata, ResponseFingerprint, Role,
    Serialization, Tool, WireMessage,
};

/// A session's events. Only [`append`](Self::append) mutates it. All fields but `events` are derived indexes.
#[derive(Debug, Default)]
pub struct Transcript {
    events: Vec<Event>,
    positions: HashMap<EventId, usize>,
    turns: Vec<Arc<Turn>>,
    children: HashMap<EventId, Vec<Arc<Turn>>>,
    pings_by_turn: HashMap<EventId, Vec<Arc<Turn>>>,
    replies_to: HashMap<EventId, Vec<Arc<Reply>>>,
    failures_by_turn: HashMap<EventId, Arc<TurnFailure>>,
    replies_by_message: HashMap<MessageId, Arc<Reply>>,
    event_ids_by_key: HashMap<Digest, Vec<EventId>>,
    compactions: Vec<Arc<Compaction>>,
    commands: Vec<Arc<SessionCommand>>,
}

impl Transcript {
    /// Appends `event`, unless its id is already present. Returns the lookup keys that the event adds.
    pub fn append(&mut self, event: Event) -> Vec<LookupKey> {
        if self.positions.contains_key(&event.id()) {
            return Vec::new();
        }
        let mut keys = Vec::new();
        match &event {
            Event::Turn(turn) if turn.lineage.issuer == Issuer::Ping => {
                if let Some(parent_id) = turn.parent_id {
                    self.pings_by_turn.entry(parent_id).or_default().push(turn.clone());
                }
            }
            // No client receives the reply to a ping, so no request can refer to it.
            Event::Reply(reply)
                if self.get_turn(reply.turn_id).is_some_and(|turn| turn.lineage.issuer == Issuer::Ping) =>
            {
                self.replies_to.entry(reply.turn_id).or_default().push(reply.clone());
            }
            Event::Turn(turn) => {
                keys = turn.keys();
                self.turns.push(turn.clone());
                if let Some(parent_id) = turn.parent_id {
                    self.children.entry(parent_id).or_default().push(turn.clone());
                }
            }
            Event::Reply(reply) => {
                keys = self.get_turn(reply.turn_id).map(|turn| reply.keys(turn)).unwrap_or_default();
                self.replies_to.entry(reply.turn_id).or_default().push(reply.clone());
                self.replies_by_message.insert(reply.message.id, reply.clone());
            }
            Event::Failure(failure) => {
                self.failures_by_turn.insert(failure.turn_id, failure.clone());
            }
            Event::Compaction(compaction) => self.compactions.push(compaction.clone()),
            Event::Command(command) => {
                if let SessionAction::Fork { source } = command.action {
                    keys.push(LookupKey::for_fork_source(source));
                }
                self.commands.push(command.clone());
            }
            Event::Message(_) | Event::Preamble(_) => {}
        }
        for key in &keys {
            self.event_ids_by_key.entry(key.digest).or_default().push(event.id());
        }
        self.positions.insert(event.id(), self.events.len());
        self.events.push(event);
        keys
    }

    /// Returns all events, in the order in which they were appended.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    pub fn get_event(&self, id: EventId) -> Option<&Event> {
        self.positions.get(&id).map(|&index| &self.events[index])
    }

    /// Whether the event `id` was appended after the event `other_id`.
    pub fn is_after(&self, id: EventId, other_id: EventId) -> bool {
        self.positions.get(&id) > self.positions.get(&other_id)
    }

    pub fn turns(&self) -> &[Arc<Turn>] {
        &self.turns
    }

    /// Returns the turns that were appended after the event `id`.
    pub fn turns_after(&self, id: EventId) -> &[Arc<Turn>] {
        &self.turns[self.turns.partition_point(|turn| !self.is_after(turn.id, id))..]
    }

    pub fn get_turn(&self, id: EventId) -> Option<&Arc<Turn>> {
        match self.get_event(id)? {
            Event::Turn(turn) => Some(turn),
            _ => None,
        }
    }

    /// Iterates over `turn` and its ancestors, nearest first.
    pub fn iter_ancestors<'a>(&'a self, turn: &'a Arc<Turn>) -> impl Iterator<Item = &'a Arc<Turn>> {
        std::iter::successors(Some(turn), |turn| self.get_turn(turn.parent_id?))
    }

    pub fn children(&self, turn_id: EventId) -> &[Arc<Turn>] {
        self.children.get(&turn_id).map_or(&[], Vec::as_slice)
    }

    /// Returns the replies to the turn `turn_id`, one for each choice.
    pub fn replies_to(&self, turn_id: EventId) -> &[Arc<Reply>] {
        self.replies_to.get(&turn_id).map_or(&[], Vec::as_slice)
    }

    /// Returns the reply that produced the message `message_id`, if refrain relayed it.
    pub fn find_reply_by_message(&self, message_id: MessageId) -> Option<&Arc<Reply>> {
        self.replies_by_message.get(&message_id)
    }

    /// Iterates over the events that are indexed under `key`, oldest first.
    pub fn find_events_by_key(&self, key: LookupKey) -> impl DoubleEndedIterator<Item = &Event> {
        self.event_ids_by_key.get(&key.digest).into_iter().flatten().filter_map(|&id| self.get_event(id))
    }

    pub fn compactions(&self) -> &[Arc<Compaction>] {
        &self.compactions
    }

    pub fn commands(&self) -> &[Arc<SessionCommand>] {
        &self.commands
    }
}
