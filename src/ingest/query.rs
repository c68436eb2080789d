//! The input and the result of a search for a request's session.

use std::sync::Arc;

use super::preamble::PreambleRef;
use super::preamble_diff::{PreambleDiff, compare_preambles};
use super::quotes::build_quote_keys;
use crate::dialect::read::ParsedRequest;
use crate::text::VolatilePatterns;
use crate::transcript::{Digest, Event, LookupKey, Relation, Reply, Turn, WireMessage};

/// The number of assistant messages, counted from the end, that are looked up as replies.
const MAX_REPLY_LOOKUPS: usize = 8;
/// The number of prefixes, counted from the longest, that are looked up as a conversation's first request.
const MAX_FIRST_REQUEST_LOOKUPS: usize = 3;
/// The top-level fields that identify an end user, in order of precedence.
const END_USER_FIELDS: [&str; 3] = ["safety_identifier", "user", "user_id"];

/// A request, with the hashes that identify its conversation.
#[derive(Debug)]
pub struct SessionQuery<'a> {
    pub request: &'a ParsedRequest,
    /// Element `n` is the hash of the first `n` messages, so the last is the hash of the whole history.
    pub prefix_hashes: Vec<Digest>,
    /// A hash of the end-user id in the body.
    pub end_user_hash: Option<Digest>,
    /// A hash of the client's own session header.
    pub client_session_hash: Option<Digest>,
}

/// A way to find a request's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchStrategy {
    /// An assistant message of the request is a reply that refrain relayed.
    Reply,
    /// The request starts with the first request of a conversation.
    FirstRequest,
    /// A user message of the request quotes a reply.
    Quote,
    /// The request has the same session header as an earlier one.
    SessionHeader,
}

impl SearchStrategy {
    /// All strategies, in the order in which to try them.
    pub const ALL: [Self; 4] = [Self::Reply, Self::FirstRequest, Self::Quote, Self::SessionHeader];
}

/// How a request attaches to the turns of its session.
#[derive(Clone, Debug)]
pub enum ParentMatch {
    /// The request has no parent, and starts a new conversation in the session.
    Root(Relation),
    /// The request repeats this turn, the first of a conversation. It is either a regeneration or another
    /// conversation that starts identically.
    RepeatedRoot(Arc<Turn>),
    /// The request's message at `index` is a reply to `turn`. `reply` is `None` if several different
    /// replies match. Repairs may use content from `turn` only if `is_verified`.
    Reply { turn: Arc<Turn>, index: usize, reply: Option<Arc<Reply>>, is_verified: bool },
    /// The request starts with the history of this turn, but contains none of its replies.
    SharedPrefix(Arc<Turn>),
    /// The request names a stored branch by id, and its first `message_count` messages come from the
    /// store. `reply` is set if the last of those is a reply to `turn`.
    ById { turn: Arc<Turn>, message_count: usize, reply: Option<Arc<Reply>> },
    /// The client replaced the history of this turn with a summary.
    ClientSummary(Arc<Turn>),
}

impl ParentMatch {
    pub(super) fn parent(&self) -> Option<&Arc<Turn>> {
        match self {
            Self::Root(_) | Self::RepeatedRoot(_) => None,
            Self::Reply { turn, .. }
            | Self::ById { turn, .. }
            | Self::SharedPrefix(turn)
            | Self::ClientSummary(turn) => Some(turn),
        }
    }

    /// Whether the request provably belongs to the parent's conversation.
    pub(super) fn is_verified(&self) -> bool {
        match self {
            Self::Reply { is_verified, .. } => *is_verified,
            Self::ById { .. } => true,
            Self::Root(_) | Self::RepeatedRoot(_) | Self::SharedPrefix(_) | Self::ClientSummary(_) => false,
        }
    }
}

/// The session that a request belongs to.
#[derive(Debug)]
pub enum SessionMatch {
    /// The transcript at this index among those searched.
    Existing(usize, ParentMatch),
    /// A new session that starts with these events. Two conversations shared a session because their
    /// first requests were identical, and this request continues the second of them.
    Split(Vec<Event>, ParentMatch),
}

impl<'a> SessionQuery<'a> {
    /// `session_header` is the value of the client's own session header, such as `x-session-id`.
    pub fn new(request: &'a ParsedRequest, session_header: Option<&[u8]>) -> Self {
        let top_level_id =
            END_USER_FIELDS.iter().find_map(|key| request.get_field(key).filter(|id| !id.is_null_or_empty()));
        let end_user_id = top_level_id.cloned().or_else(|| request.get_field("metadata")?.get_path("user_id"));
        Self {
            request,
            prefix_hashes: compute_prefix_hashes(&request.messages),
            end_user_hash: end_user_id.map(|id| Digest::from_parts(&[id.bytes()])),
            client_session_hash: session_header.map(|value| Digest::from_parts(&[value])),
        }
    }

    /// Returns the keys under which the store indexes the candidate sessions for `strategy`, best first.
    pub fn build_lookup_keys(&self, strategy: SearchStrategy) -> Vec<LookupKey> {
        match strategy {
            SearchStrategy::Reply => {
                self.iter_assistant_indexes().flat_map(|index| self.iter_reply_keys(index)).collect()
            }
            SearchStrategy::FirstRequest => {
                let longest_prefixes = self.prefix_hashes[1..].iter().rev().take(MAX_FIRST_REQUEST_LOOKUPS);
                longest_prefixes.map(|&hash| LookupKey::for_first_request(hash)).collect()
            }
            SearchStrategy::Quote => build_quote_keys(&self.request.messages),
            SearchStrategy::SessionHeader => {
                self.client_session_hash.map(LookupKey::for_client_session).into_iter().collect()
            }
        }
    }

    /// Yields the indexes of the last `MAX_REPLY_LOOKUPS` assistant messages, newest first.
    pub(super) fn iter_assistant_indexes(&self) -> impl Iterator<Item = usize> {
        let messages = &self.request.messages;
        (0..messages.len())
            .rev()
            .filter(|&index| messages[index].metadata.response_fingerprint.is_some())
            .take(MAX_REPLY_LOOKUPS)
    }

    /// Yields the lookup keys of the assistant message at `index`, most specific first.
    pub(super) fn iter_reply_keys(&self, index: usize) -> impl Iterator<Item = LookupKey> {
        LookupKey::for_assistant_message(&self.request.messages[index], self.prefix_hashes[index])
    }

    /// Whether the request's first `message_count` messages are the whole history of `turn`.
    pub(super) fn has_history_of(&self, turn: &Turn, message_count: usize) -> bool {
        self.prefix_hashes.get(message_count) == Some(&turn.request.prefix_hash)
    }

    /// Compares the preamble of `turn`, as the old one, with that of the request.
    pub(super) fn compare_preamble_with(&self, turn: &Turn, volatile: &VolatilePatterns) -> PreambleDiff {
        compare_preambles(
            PreambleRef::from_event(&turn.request.preamble),
            PreambleRef::from_request(self.request),
            volatile,
        )
    }

    /// Whether `turn` has the same end user, session header and preamble, apart from volatile changes.
    pub(super) fn is_same_client(&self, turn: &Turn, volatile: &VolatilePatterns) -> bool {
        turn.lineage.end_user_hash == self.end_user_hash
            && turn.lineage.client_session_hash == self.client_session_hash
            && self.compare_preamble_with(turn, volatile).has_only_volatile_changes()
    }
}

/// Returns the hash of every prefix of `messages`, from the empty prefix to the whole list.
pub fn compute_prefix_hashes<'a>(messages: impl IntoIterator<Item = &'a Arc<WireMessage>>) -> Vec<Digest> {
    let messages = messages.into_iter();
    let mut hashes = Vec::with_capacity(messages.size_hint().0 + 1);
    let mut hash = Digest::default();
    hashes.push(hash);
    for message in messages {
        hash = hash.chain_with(message.metadata.canonical_hash);
        hashes.push(hash);
    }
    hashes
}
