//! Selects one linear message history from a session's tree of turns.

use std::collections::HashMap;
use std::sync::Arc;

use super::{
    EventId, FinishStatus, Issuer, Message, MessageId, PersistentList, Relation, SessionAction, Transcript, Turn,
};

/// A message history from the first message up to some message, as the client last sent it.
#[derive(Clone, Debug)]
pub struct Branch {
    /// The turn that supplies the branch's preamble and request fields.
    pub turn: Arc<Turn>,
    pub messages: PersistentList<Message>,
}

/// The properties of one conversation that decide whether it is the session's main conversation.
struct ConversationRank<'a> {
    has_tools: bool,
    turn_count: usize,
    latest_turn: &'a Arc<Turn>,
}

impl Transcript {
    /// Returns the main conversation's latest history, or the target of a rewind that no turn has followed yet.
    pub fn find_current_branch(&self) -> Option<Branch> {
        self.find_branch_among(|_| true)
    }

    /// Returns the current branch, ignoring failed requests, whose new messages the client will send again.
    pub fn find_resumable_branch(&self) -> Option<Branch> {
        self.find_branch_among(|turn| turn.lineage.issuer == Issuer::Import || self.has_complete_reply(turn))
    }

    /// Whether at least one reply to `turn` was received completely.
    pub fn has_complete_reply(&self, turn: &Turn) -> bool {
        self.replies_to(turn.id).iter().any(|reply| reply.finish_status != FinishStatus::Partial)
    }

    fn find_branch_among(&self, is_eligible: impl Fn(&Turn) -> bool) -> Option<Branch> {
        let last_rewind = self.commands.iter().rev().find_map(|command| match command.action {
            SessionAction::Rewind { to: target_id } => Some((command.id, target_id)),
            _ => None,
        });
        let Some((rewind_id, target_id)) = last_rewind else {
            return self.find_head_among(is_eligible).map(|head| self.build_branch_with_reply(head));
        };
        match self.find_head_among(|turn| is_eligible(turn) && self.is_after(turn.id, rewind_id)) {
            Some(head) => Some(self.build_branch_with_reply(head)),
            None => self.find_branch_ending_at(target_id),
        }
    }

    /// Returns the history of `turn`, followed by its first reply if that was received completely.
    pub fn build_branch_with_reply(&self, turn: &Arc<Turn>) -> Branch {
        let reply = self.replies_to(turn.id).first().filter(|reply| reply.finish_status != FinishStatus::Partial);
        let reply_message = reply.map(|reply| reply.message.clone());
        let messages = &turn.request.messages;
        Branch { turn: turn.clone(), messages: messages.with_tail(messages.len(), reply_message) }
    }

    /// Returns the history that ends at `message_id`, as it was when that message first appeared.
    pub fn find_branch_ending_at(&self, message_id: MessageId) -> Option<Branch> {
        if let Some(reply) = self.find_reply_by_message(message_id) {
            let turn = self.get_turn(reply.turn_id)?;
            let messages = turn.request.messages.with_tail(turn.request.messages.len(), [reply.message.clone()]);
            return Some(Branch { turn: turn.clone(), messages });
        }
        for turn in self.turns.iter().filter(|turn| turn.lineage.issuer != Issuer::Summary) {
            let messages = &turn.request.messages;
            let parent_turn = turn.parent_id.and_then(|parent_id| self.get_turn(parent_id));
            let shared_count =
                parent_turn.map_or(0, |parent_turn| parent_turn.request.messages.shared_prefix_len(messages));
            if let Some(offset) = messages.iter_from(shared_count).position(|message| message.id == message_id) {
                return Some(Branch {
                    turn: turn.clone(),
                    messages: messages.with_tail(shared_count + offset + 1, []),
                });
            }
        }
        None
    }

    /// Returns the latest turn of the session's main conversation.
    ///
    /// Conversations are ranked by these criteria, in order: not started by a tool call, has tools (a title request
    /// has none), most turns, most recent turn.
    pub fn find_head(&self) -> Option<&Arc<Turn>> {
        self.find_head_among(|_| true)
    }

    fn find_head_among(&self, is_eligible: impl Fn(&Turn) -> bool) -> Option<&Arc<Turn>> {
        let mut ranks_by_root = HashMap::<EventId, ConversationRank<'_>>::new();
        for turn in &self.turns {
            if is_eligible(turn) && turn.lineage.relation != Relation::Aside {
                let initial_rank = ConversationRank { has_tools: false, turn_count: 0, latest_turn: turn };
                let rank = ranks_by_root.entry(turn.lineage.root_turn_id).or_insert(initial_rank);
                rank.has_tools |= !turn.request.preamble.tools.is_empty();
                rank.turn_count += 1;
                rank.latest_turn = turn;
            }
        }
        let (_, main_rank) = ranks_by_root.into_iter().max_by_key(|(root_id, rank)| {
            let is_subagent = self.get_turn(*root_id).is_some_and(|root| root.lineage.relation == Relation::Subagent);
            (!is_subagent, rank.has_tools, rank.turn_count, self.positions.get(&rank.latest_turn.id))
        })?;
        Some(main_rank.latest_turn)
    }
}
