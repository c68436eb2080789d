//! Finds the session and the parent turn of a request from the request's content.

use jiff::{SignedDuration, Timestamp};

use super::preamble::PreambleRef;
use super::query::{ParentMatch, SearchStrategy, SessionMatch, SessionQuery};
use super::quotes::{quotes_call_prompt, quotes_summary};
use super::relation::advances_conversation;
use super::reply_search::find_by_reply;
use crate::text::VolatilePatterns;
use crate::transcript::{Event, FinishStatus, Relation, Reply, Transcript, Turn};

/// An identical first request that arrives after this interval starts a new session.
const MAX_REPEAT_INTERVAL: SignedDuration = SignedDuration::from_mins(30);
/// The number of most recent turns that are examined for each first-request key.
const MAX_TURNS_PER_KEY: usize = 4;
/// The number of most recent replies that are examined for each quote key.
const MAX_REPLIES_PER_QUOTE: usize = 2;
/// The number of most recent turns whose preamble may identify the agent that continues from a summary.
const MAX_AGENT_LOOKBACK_TURNS: usize = 4;

impl SessionQuery<'_> {
    /// Searches `transcripts`, which the store found under the lookup keys for `strategy`, newest first.
    pub fn find_session(
        &self,
        strategy: SearchStrategy,
        transcripts: &[&Transcript],
        volatile: &VolatilePatterns,
        now: Timestamp,
    ) -> Option<SessionMatch> {
        let find_first = |find_parent: &dyn Fn(&Transcript) -> Option<ParentMatch>| {
            let mut indexed = transcripts.iter().enumerate();
            indexed.find_map(|(index, transcript)| Some(SessionMatch::Existing(index, find_parent(transcript)?)))
        };
        match strategy {
            SearchStrategy::Reply => find_by_reply(self, transcripts, volatile),
            SearchStrategy::FirstRequest => {
                find_first(&|transcript| find_by_first_request(self, transcript, volatile, now))
            }
            SearchStrategy::Quote => find_first(&|transcript| find_by_quote(self, transcript)),
            SearchStrategy::SessionHeader => find_first(&|_| Some(ParentMatch::Root(Relation::Opening))),
        }
    }
}

/// Matches a request that repeats or extends the first request of a conversation from the same client.
fn find_by_first_request(
    query: &SessionQuery,
    transcript: &Transcript,
    volatile: &VolatilePatterns,
    now: Timestamp,
) -> Option<ParentMatch> {
    let keys = query.build_lookup_keys(SearchStrategy::FirstRequest);
    let events = keys.into_iter().flat_map(|key| transcript.find_events_by_key(key).rev().take(MAX_TURNS_PER_KEY));
    let mut turns = events.filter_map(|event| transcript.get_turn(event.id()));
    let turn = turns.find(|turn| query.is_same_client(turn, volatile))?;

    // Without an assistant message or a session header, the match may be an unrelated conversation.
    let has_identity = query.iter_assistant_indexes().next().is_some() || query.client_session_hash.is_some();
    let may_be_regeneration = now.duration_since(turn.timestamp) < MAX_REPEAT_INTERVAL
        && !transcript.turns().iter().any(|turn| advances_conversation(turn));
    if !has_identity && !may_be_regeneration {
        return None;
    }
    Some(match query.has_history_of(turn, query.request.messages.len()) {
        true => ParentMatch::RepeatedRoot(turn.clone()),
        false => ParentMatch::SharedPrefix(turn.clone()),
    })
}

/// Matches a request that quotes a complete reply of `transcript` in a user message.
fn find_by_quote(query: &SessionQuery, transcript: &Transcript) -> Option<ParentMatch> {
    let keys = query.build_lookup_keys(SearchStrategy::Quote);
    let mut events =
        keys.into_iter().flat_map(|key| transcript.find_events_by_key(key).rev().take(MAX_REPLIES_PER_QUOTE));
    events.find_map(|event| match event {
        Event::Reply(reply) if reply.finish_status != FinishStatus::Partial => {
            match_quoted_reply(query, transcript, reply)
        }
        _ => None,
    })
}

/// Matches a sub-agent that `reply` started, or a conversation that uses `reply` as its summary.
fn match_quoted_reply(query: &SessionQuery, transcript: &Transcript, reply: &Reply) -> Option<ParentMatch> {
    let turn = transcript.get_turn(reply.turn_id)?;
    let is_already_continued = transcript.children(turn.id).iter().any(|child| advances_conversation(child));
    if turn.lineage.end_user_hash != query.end_user_hash || is_already_continued {
        return None;
    }
    let (messages, reply_message) = (&query.request.messages, &reply.message.wire_message);
    if !reply_message.metadata.call_id_hashes.is_empty() {
        return quotes_call_prompt(messages, reply_message).then_some(ParentMatch::Root(Relation::Subagent));
    }

    // An agent that continues from its own summary keeps its tools or its system text. Another model that
    // is given the reply, such as an evaluator, keeps neither.
    let head = transcript.find_head()?;
    let preamble = PreambleRef::from_request(query.request);
    let is_same_agent = |turn: &Turn| PreambleRef::from_event(&turn.request.preamble).is_same_agent_as(preamble);
    let mut recent_turns = transcript.iter_ancestors(head).take(MAX_AGENT_LOOKBACK_TURNS);
    // Some clients request the summary in a separate conversation, in which case it replaces the head.
    let summarized_turn = if turn.lineage.root_turn_id == head.lineage.root_turn_id { turn } else { head };
    let is_summary = recent_turns.any(|turn| is_same_agent(turn))
        && summarized_turn.parent_id.is_some()
        && quotes_summary(messages, reply_message);
    is_summary.then(|| ParentMatch::ClientSummary(summarized_turn.clone()))
}
