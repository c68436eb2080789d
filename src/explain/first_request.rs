//! Compares the first request of a conversation with the most similar earlier request. A system prompt that differs
//! between sessions causes a cache miss just as a change within a session does.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use crate::cache::{self, CacheEstimator, EntryAge, PromptView};
use crate::ingest::{PreambleRef, RecordedConfig, compare_histories, compare_preambles};
use crate::profile::Profile;
use crate::transcript::{
    CacheBreak, Cause, Change, MIN_DISTINCTIVE_BYTES, PromptPosition, PromptPreamble, Relation, Role, SessionId,
    Transcript, Turn, WireMessage,
};

/// The number of consecutive words in a shingle, which is the unit for comparing system prompts.
const SHINGLE_WORDS: usize = 3;
/// The rotation that mixes the word hashes of a shingle, so that their order matters.
const SHINGLE_ROTATION_BITS: u32 = 21;

/// A request that precedes the first request of a conversation.
#[derive(Clone, Debug)]
pub struct EarlierRequest {
    /// `None` if the request is part of the same explanation.
    pub session: Option<SessionId>,
    pub turn: Arc<Turn>,
}

impl EarlierRequest {
    /// Whether `turn` replaces this request as a candidate. Only the first and the latest request of each conversation
    /// are candidates.
    pub fn is_superseded_by(&self, turn: &Turn) -> bool {
        self.turn.lineage.root_turn_id == turn.lineage.root_turn_id
            && self.turn.parent_id.is_none() == turn.parent_id.is_none()
    }
}

/// The result of comparing a first request with the most similar earlier request.
pub struct NearestMatch<'a> {
    pub nearest: &'a EarlierRequest,
    pub matched_tokens: u64,
    pub changes: Vec<Change>,
    pub cache_break: Option<CacheBreak>,
}

impl NearestMatch<'_> {
    /// Replaces the estimate of a miss in the preamble by what the planner recorded for `turn`, which the metrics also
    /// count. A turn in format 1 has no such record.
    pub fn with_recorded_break(mut self, turn: &Turn) -> Self {
        let is_in_preamble = |change: &Change| change.position < PromptPosition::Message(0);
        if turn.plan.cache.projected_hash.is_none() || !self.changes.iter().all(is_in_preamble) {
            return self;
        }
        // The planner records a generic cause if the earlier request was not in memory.
        let first_change = self.changes.iter().find(|change| change.cause != Cause::Respelled);
        self.cache_break = turn.report.cache_break.map(|recorded| match first_change {
            Some(change) => CacheBreak { position: change.position, cause: change.cause, ..recorded },
            None => recorded,
        });
        if turn.report.relocation.is_some() && self.cache_break.is_none() {
            let is_in_system = |change: &&mut Change| matches!(change.position, PromptPosition::System(_));
            self.changes.iter_mut().filter(is_in_system).for_each(|change| change.is_repaired = true);
        }
        self
    }
}

/// Compares `turn` with the request in `earlier` that appears to come from the same agent and shares the longest prefix
/// of tools and system prompt. The latest request wins a tie.
pub fn compare_with_nearest<'a>(
    transcript: &Transcript,
    turn: &Turn,
    earlier: &'a [EarlierRequest],
) -> Option<NearestMatch<'a>> {
    let prompt = PromptView::from_request(&turn.request, false).measure_offsets();
    let count_shared_bytes = |other: &EarlierRequest| {
        prompt.count_matched_bytes(prompt.prompt.find_divergence(&PromptView::from_request(&other.turn.request, false)))
    };
    let preamble_bytes = prompt.get_start_offset(PromptPosition::Message(0));
    let mut candidates: Vec<_> = earlier.iter().filter(|other| can_share_cache(&other.turn, turn)).collect();
    candidates.sort_by_cached_key(|other| count_shared_bytes(other).min(preamble_bytes));
    let nearest = candidates.into_iter().rfind(|other| {
        let is_same_session = transcript.get_turn(other.turn.id).is_some();
        is_same_agent(turn, &other.turn, is_same_session) || shares_assistant_message(turn, &other.turn)
    })?;

    let rules = Profile::find_builtin(&turn.target.profile)
        .map(|profile| profile.resolve_rules(&turn.target.model, &BTreeSet::new()));
    let rules = rules.unwrap_or_default();
    let cache = CacheEstimator {
        rules: &rules.cache,
        now: turn.timestamp,
        bytes_per_token: turn.report.bytes_per_token.max(1.0),
    };
    let (old, new) =
        (PreambleRef::from_event(&nearest.turn.request.preamble), PreambleRef::from_event(&turn.request.preamble));
    let recorded_config = RecordedConfig::from_turn(transcript, turn);
    let config = recorded_config.as_config();
    let mut changes = compare_preambles(old, new, config.volatile).to_changes();
    let min_preamble_bytes = preamble_bytes.min(
        PromptView::from_request(&nearest.turn.request, false)
            .measure_offsets()
            .get_start_offset(PromptPosition::Message(0)),
    );
    let mut lost_bytes = min_preamble_bytes.saturating_sub(count_shared_bytes(nearest));
    if let Some((index, repeated_bytes)) = find_edit_before_repeated_messages(turn, &nearest.turn) {
        changes.extend(compare_histories(&nearest.turn.request.messages, &turn.request.messages, config));
        lost_bytes =
            prompt.get_start_offset(PromptPosition::Message(index)).saturating_sub(count_shared_bytes(nearest))
                + repeated_bytes;
    }

    let sent_estimate = cache::get_sent_estimate(turn);
    let was_warm = !cache.has_expired(EntryAge::without_pings(&nearest.turn))
        && sent_estimate.cached_tokens + sent_estimate.cache_write_tokens > 0;
    let first_change = changes.iter().find(|change| change.cause != Cause::Respelled).filter(|_| was_warm);
    let cache_break = first_change.map(|change| CacheBreak {
        position: change.position,
        cause: change.cause,
        tokens_lost: cache.estimate_tokens(lost_bytes),
    });
    Some(NearestMatch {
        nearest,
        matched_tokens: cache.estimate_tokens(count_shared_bytes(nearest)),
        changes,
        cache_break,
    })
}

fn can_share_cache(earlier: &Turn, turn: &Turn) -> bool {
    earlier.timestamp <= turn.timestamp
        && earlier.target.get_cache_id() == turn.target.get_cache_id()
        && earlier.target.model == turn.target.model
}

/// Whether both requests appear to come from one agent. A sub-agent or a title request has different instructions or
/// tools by design.
fn is_same_agent(turn: &Turn, other: &Turn, is_same_session: bool) -> bool {
    let (preamble, other_preamble) = (&turn.request.preamble, &other.request.preamble);
    let (tools, other_tools) = (collect_tool_names(preamble), collect_tool_names(other_preamble));
    let may_be_subagent =
        is_same_session || [turn, other].iter().any(|turn| turn.lineage.relation == Relation::Subagent);
    let tools_match = tools == other_tools || (!may_be_subagent && is_mostly_shared(&tools, &other_tools));
    tools_match
        && (preamble.id == other_preamble.id
            || is_mostly_shared(&collect_shingles(preamble), &collect_shingles(other_preamble)))
}

/// Whether both histories contain the same assistant message, as when a client reloads a conversation.
fn shares_assistant_message(turn: &Turn, other: &Turn) -> bool {
    iter_repeated_messages(turn, other, 0).any(|wire_message| wire_message.role() == Role::Assistant)
}

/// If the histories share an assistant message, returns the index of their first difference and the size in bytes of
/// the shared messages after it.
fn find_edit_before_repeated_messages(turn: &Turn, other: &Turn) -> Option<(usize, u64)> {
    let mut pairs = turn.request.messages.iter().zip(other.request.messages.iter());
    let index = pairs
        .position(|(message, other_message)| !message.wire_message.is_equivalent_to(&other_message.wire_message))?;
    let repeated_bytes = iter_repeated_messages(turn, other, index)
        .map(|wire_message| u64::from(wire_message.metadata.prompt_bytes))
        .sum();
    (repeated_bytes > 0 && shares_assistant_message(turn, other)).then_some((index, repeated_bytes))
}

/// Iterates over the messages of `turn` from index `start` that `other` also has, except short ones such as greetings.
fn iter_repeated_messages<'a>(turn: &'a Turn, other: &Turn, start: usize) -> impl Iterator<Item = &'a WireMessage> {
    let other_hashes: HashSet<_> =
        other.request.messages.iter_from(start).map(|message| message.wire_message.metadata.canonical_hash).collect();
    let wire_messages = turn.request.messages.iter_from(start).map(|message| &*message.wire_message);
    wire_messages.filter(move |wire_message| {
        wire_message.metadata.prompt_bytes >= MIN_DISTINCTIVE_BYTES
            && other_hashes.contains(&wire_message.metadata.canonical_hash)
    })
}

fn collect_tool_names(context: &PromptPreamble) -> HashSet<&str> {
    context.tools.iter().map(|tool| tool.name.as_str()).collect()
}

/// Returns the hash of each sequence of [`SHINGLE_WORDS`] words in the system prompt.
fn collect_shingles(preamble: &PromptPreamble) -> HashSet<u64> {
    let hash_shingle =
        |words: &[u64]| words.iter().fold(0, |hash: u64, word| hash.rotate_left(SHINGLE_ROTATION_BITS) ^ word);
    let mut shingles = HashSet::new();
    for json in preamble.system.iter().map(|message| message.to_json()) {
        let word_hashes: Vec<_> =
            json.bytes().split(|byte| b" \\\"".contains(byte)).map(xxhash_rust::xxh3::xxh3_64).collect();
        shingles.extend(word_hashes.windows(SHINGLE_WORDS).map(hash_shingle));
    }
    shingles
}

/// Whether the intersection has at least two thirds of the elements of the larger set.
fn is_mostly_shared<T: Eq + std::hash::Hash>(left: &HashSet<T>, right: &HashSet<T>) -> bool {
    3 * left.intersection(right).count() >= 2 * left.len().max(right.len())
}
