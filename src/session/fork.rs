//! Copies one branch into a new session.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::{build_command_event, view};
use crate::transcript::{
    Branch, Compaction, Event, EventId, IdGenerator, Message, MessageId, SessionAction, SessionId, Transcript, Turn,
};

/// Returns the events of a new session whose current branch ends at `last_message`, or where that of `source` ends.
/// Returns no events if no branch ends there; [`validate_branch_end`](super::validate_branch_end) gives the reason.
///
/// The events are unmodified copies, so the fork's first request is planned as the source's next request would be: with
/// the same repairs, restored reasoning and summary, and therefore the same cached prefix.
pub fn fork_branch(
    transcript: &Transcript,
    source: SessionId,
    last_message: Option<MessageId>,
    now: Timestamp,
    generate_id: IdGenerator,
) -> Vec<Event> {
    let Some(branch) =
        last_message.map_or_else(|| transcript.find_current_branch(), |id| transcript.find_branch_ending_at(id))
    else {
        return Vec::new();
    };
    let dependencies = DependencyCollector::collect(transcript, &branch);
    let mut events: Vec<_> =
        transcript.events().iter().filter(|event| dependencies.contains(&event.id())).cloned().collect();
    let was_rewound = transcript.commands().iter().any(|command| {
        matches!(command.action, SessionAction::Rewind { .. }) && transcript.is_after(command.id, branch.turn.id)
    });
    if (last_message.is_some() || was_rewound)
        && let Some(branch_end) = branch.messages.last()
    {
        events.push(build_command_event(SessionAction::Rewind { to: branch_end.id }, now, generate_id));
    }
    // The fork command comes last, because it excludes the events before it from the new session's totals.
    events.push(build_command_event(SessionAction::Fork { source }, now, generate_id));
    events
}

/// Collects the ids of the events that a branch depends on.
struct DependencyCollector<'t> {
    transcript: &'t Transcript,
    event_ids: HashSet<EventId>,
    pending_turns: Vec<&'t Arc<Turn>>,
}

impl<'t> DependencyCollector<'t> {
    fn collect(transcript: &'t Transcript, branch: &'t Branch) -> HashSet<EventId> {
        let mut collector = Self { transcript, event_ids: HashSet::new(), pending_turns: vec![&branch.turn] };
        for message in view::list_imported_system_messages(transcript, &branch.turn) {
            collector.visit_message(message);
        }
        let branch_message_ids: HashSet<_> = branch.messages.iter().map(|message| message.id).collect();
        for compaction in transcript.compactions() {
            if branch_message_ids.contains(&compaction.last_message_id) {
                collector.visit_compaction(compaction);
            }
        }
        for command in transcript.commands() {
            if matches!(&command.action, SessionAction::Checkpoint { message, .. } if branch_message_ids.contains(message))
            {
                collector.event_ids.insert(command.id);
            }
        }
        while let Some(turn) = collector.pending_turns.pop() {
            if collector.event_ids.insert(turn.id) {
                collector.visit_turn(turn);
            }
        }
        collector.event_ids
    }

    /// Visits the messages that `turn` does not share with its parent, and queues the parent.
    fn visit_turn(&mut self, turn: &Turn) {
        let (request, plan) = (&turn.request, &turn.plan);
        let parent = turn.parent_id.and_then(|id| self.transcript.get_turn(id));
        self.pending_turns.extend(parent);
        self.event_ids.extend([request.preamble.id, plan.preamble.id]);
        let shared_request_count =
            parent.map_or(0, |parent| parent.request.messages.shared_prefix_len(&request.messages));
        for message in request.messages.iter_from(shared_request_count) {
            self.visit_message(message);
        }
        let shared_plan_count = parent.map_or(0, |parent| parent.plan.messages.shared_prefix_len(&plan.messages));
        for planned in plan.messages.iter_from(shared_plan_count) {
            self.visit_message(&planned.message);
            self.event_ids.extend(planned.update.as_ref().map(|update| update.effective_preamble.id));
        }
        if let Some(compaction) = &plan.compaction {
            self.visit_compaction(compaction);
        }
        for reply in self.transcript.replies_to(turn.id) {
            self.event_ids.extend([reply.id, reply.message.event_id]);
        }
    }

    /// Adds `message` and its first revision. If `message` is a reply, queues the turn that it answered.
    fn visit_message(&mut self, message: &Message) {
        if self.event_ids.insert(message.event_id) {
            self.event_ids.insert(EventId(message.id.0));
            let reply = self.transcript.find_reply_by_message(message.id);
            self.pending_turns.extend(reply.and_then(|reply| self.transcript.get_turn(reply.turn_id)));
        }
    }

    fn visit_compaction(&mut self, compaction: &Compaction) {
        if self.event_ids.insert(compaction.id) {
            for message in compaction.truncated_results.iter().chain([&compaction.summary]) {
                self.visit_message(message);
            }
        }
    }
}
