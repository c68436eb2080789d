//! Determines the position of a request in its session's tree of turns.

use std::sync::Arc;

use super::preamble_diff::PreambleDiff;
use super::query::{ParentMatch, SessionQuery};
use crate::transcript::{Issuer, Relation, Role, Transcript, Turn, WireMessage};

/// The number of a parent's most recent children that are compared with a request.
const MAX_SIBLING_CANDIDATES: usize = 8;

/// Whether `turn` follows a reply as a step of the conversation, as opposed to a repeat or a side request.
pub fn advances_conversation(turn: &Turn) -> bool {
    matches!(turn.lineage.relation, Relation::Continuation | Relation::Branch)
}

/// Returns the child of `parent` that shares the longest prefix with `messages`. On a tie it prefers a
/// child whose whole history is shared, and then the newest.
pub fn find_closest_sibling<'a>(
    transcript: &'a Transcript,
    parent: &Turn,
    messages: &[Arc<WireMessage>],
) -> Option<&'a Arc<Turn>> {
    let children = transcript.children(parent.id);
    let recent_children = &children[children.len().saturating_sub(MAX_SIBLING_CANDIDATES)..];
    recent_children.iter().filter(|child| child.lineage.issuer != Issuer::Summary).max_by_key(|child| {
        let history = &child.request.messages;
        let shared_len =
            history.iter().zip(messages).take_while(|(old, new)| old.wire_message.is_equivalent_to(new)).count();
        (shared_len, shared_len == history.len())
    })
}

/// Returns the relation of the request in `query` to its parent. `preamble_diff` compares their preambles.
pub fn classify_relation(
    transcript: &Transcript,
    query: &SessionQuery,
    parent_match: &ParentMatch,
    sibling: Option<&Arc<Turn>>,
    preamble_diff: &PreambleDiff,
) -> Relation {
    // A request that names its history by id is always a step of that conversation.
    let may_be_side_request = !matches!(parent_match, ParentMatch::ById { .. });
    let compare_with = |earlier: &Turn| compare_with_earlier_turn(transcript, query, earlier, may_be_side_request);
    let relation = match parent_match {
        ParentMatch::Root(relation) => *relation,
        ParentMatch::RepeatedRoot(_) => Relation::Repeat,
        ParentMatch::ClientSummary(_) => Relation::Continuation,
        ParentMatch::Reply { .. } | ParentMatch::ById { reply: Some(_), .. } => match sibling {
            Some(sibling) => compare_with(sibling),
            None => Relation::Continuation,
        },
        ParentMatch::ById { turn, reply: None, .. } if transcript.has_complete_reply(turn) => Relation::Branch,
        ParentMatch::ById { turn, reply: None, .. } | ParentMatch::SharedPrefix(turn) => compare_with(turn),
    };
    match relation {
        Relation::Continuation if may_be_side_request && is_helper_preamble(preamble_diff) => Relation::Aside,
        _ => relation,
    }
}

/// Classifies the request by comparing its history with that of `earlier`, a turn that was sent from the
/// same point of the conversation.
fn compare_with_earlier_turn(
    transcript: &Transcript,
    query: &SessionQuery,
    earlier: &Turn,
    may_be_side_request: bool,
) -> Relation {
    let earlier_len = earlier.request.messages.len();
    let has_reply = transcript.has_complete_reply(earlier);
    let is_earlier_side_request = earlier.lineage.relation == Relation::Aside;
    if !query.has_history_of(earlier, earlier_len) {
        return if has_reply && !is_earlier_side_request { Relation::Branch } else { Relation::Continuation };
    }
    let side_relation = if may_be_side_request { Relation::Aside } else { Relation::Branch };
    match query.request.messages.get(earlier_len).map(|message| message.role()) {
        None if is_earlier_side_request => side_relation,
        None => Relation::Repeat,
        // The request omits the reply to `earlier` and asks something else, as a prompt suggestion does.
        Some(Role::User | Role::System) if has_reply => side_relation,
        Some(_) => Relation::Continuation,
    }
}

/// Whether the request shows the history to a helper model, such as one that extracts memories. A helper
/// has its own system prompt and fewer tools. An agent that takes over the conversation adds tools.
fn is_helper_preamble(PreambleDiff { tools, system }: &PreambleDiff) -> bool {
    !tools.withdrawn.is_empty() && tools.added.is_empty() && system.is_replacement
}
