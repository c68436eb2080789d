//! Decides whether and when a turn gets its next ping, and builds the ping's events.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::observation::{build_pause, is_conversation_step, is_step_of_same_conversation};
use super::policy::{EntryTerms, PausePolicy};
use crate::accounting::PingOutcome;
use crate::cache::{EntryAge, PauseStatistics};
use crate::dialect::read;
use crate::profile::ModelRules;
use crate::projection::supports_ping;
use crate::transcript::{
    CacheEstimate, EventId, FinishStatus, IdGenerator, Issuer, Lineage, Mode, Relation, Reply, Role, SessionAction,
    Transcript, Turn, TurnReport, Usage, redaction,
};

/// A smaller prompt gets no ping, because it saves too little to justify a request and a key in memory.
pub(super) const MIN_PINGED_TOKENS: u64 = 1024;

/// Returns the time of the next ping for `turn`, or `None` if it gets no further ping. A time before `now` means
/// that the ping is due.
pub fn find_next_ping_time(
    transcript: &Transcript,
    turn: &Turn,
    rules: &ModelRules,
    statistics: &PauseStatistics,
    now: Timestamp,
) -> Option<Timestamp> {
    let terms = get_ping_terms(turn, rules).filter(|_| turn.target.mode != Mode::Observe)?;
    let pings = transcript.get_pings(turn.id);
    let has_renewed = |ping: &Arc<Turn>| {
        PingOutcome::from_usage(transcript.replies_to(ping.id).first().map(|reply| &reply.usage))
            == PingOutcome::Renewed
    };
    if !pings.iter().all(has_renewed) || is_superseded(transcript, turn) || is_finished_subagent(transcript, turn) {
        return None;
    }
    let class = statistics.resolve_class(&build_pause(turn));
    let policy = PausePolicy { statistics, class, default_ttl_seconds: rules.cache.ttl_seconds? as f64, now };
    let ping_limit = policy.select_ping_limit(terms, compute_ping_price(transcript, turn)?);
    let last_used_at = EntryAge::with_pings(transcript, turn).last_used_at;
    let has_expired = now.duration_since(last_used_at).as_secs_f64() >= terms.ttl_seconds;
    if has_expired || pings.len() >= ping_limit as usize {
        return None;
    }
    last_used_at.checked_add(SignedDuration::try_from_secs_f64(terms.get_ping_interval()).ok()?).ok()
}

/// Returns the terms of the cache entry of `turn`, or `None` if a request of its kind is never pinged.
pub(super) fn get_ping_terms(turn: &Turn, rules: &ModelRules) -> Option<EntryTerms> {
    let (request, report) = (&turn.request, &turn.report);
    let ttl_seconds = report.lifetime.ttl_seconds.or(rules.cache.ttl_seconds).filter(|&seconds| seconds > 0)?;
    let cached_tokens = report.projected.cached_tokens + report.projected.cache_write_tokens;
    let is_eligible = is_conversation_step(turn)
        && cached_tokens >= MIN_PINGED_TOKENS
        && supports_ping(request, turn.target.dialect, rules)
        // A ping would add to a history that the upstream stores.
        && !request.references_upstream_state()
        // The store redacts credentials, so a reloaded turn would give a different request.
        && !turn.plan.preamble.tools.iter().any(|tool| tool.has_credential)
        && request.fields.iter().all(|field| redaction::redact_field(field) == *field);
    is_eligible.then_some(EntryTerms {
        ttl_seconds: ttl_seconds as f64,
        read_price: report.prices.read,
        write_price: report.prices.write,
    })
}

/// Builds the ping for `turn`. It has the same plan, target and options, and so projects to the same prompt.
pub fn build_ping_turn(turn: &Turn, now: Timestamp, generate_id: IdGenerator) -> Turn {
    let TurnReport { projected, bytes_per_token, prices, lifetime, .. } = turn.report;
    let cached_tokens = projected.cached_tokens + projected.cache_write_tokens;
    let projected = CacheEstimate {
        prompt_tokens: projected.prompt_tokens,
        matched_tokens: projected.prompt_tokens,
        cacheable_tokens: cached_tokens,
        cached_tokens,
        cache_write_tokens: 0,
    };
    Turn {
        id: EventId(generate_id()),
        parent_id: Some(turn.id),
        timestamp: now,
        lineage: Lineage { issuer: Issuer::Ping, relation: Relation::Aside, ..turn.lineage },
        report: TurnReport {
            projected,
            bytes_per_token,
            prices,
            lifetime,
            user: turn.report.user.clone(),
            ..TurnReport::default()
        },
        ..turn.clone()
    }
}

/// Builds the reply to `ping`. It keeps the usage and discards any output, which no client has seen.
pub fn build_ping_reply(ping: &Turn, usage: Usage, now: Timestamp, generate_id: IdGenerator) -> Reply {
    let empty_message = read::build_text_message(ping.target.dialect, Role::Assistant, "");
    Reply {
        id: EventId(generate_id()),
        turn_id: ping.id,
        timestamp: now,
        message: crate::ingest::build_message(Arc::new(empty_message), None, generate_id),
        finish_status: FinishStatus::Limited,
        usage,
        response_id: None,
        quote_hashes: Vec::new(),
    }
}

/// Returns the cost of one ping per token that it keeps cached, or `None` if the upstream cached nothing. A ping
/// pays the full price for the tokens after the last breakpoint.
fn compute_ping_price(transcript: &Transcript, turn: &Turn) -> Option<f64> {
    let (estimate, read_price) = (turn.report.projected, turn.report.prices.read);
    let (prompt_tokens, cached_tokens) = match transcript.replies_to(turn.id).first().map(|reply| reply.usage) {
        Some(Usage {
            prompt_tokens: Some(prompt),
            cached_tokens: Some(read),
            cache_write_tokens: Some(written),
            ..
        }) => (prompt, read.saturating_add(written)),
        _ => (estimate.prompt_tokens, estimate.cached_tokens + estimate.cache_write_tokens),
    };
    (cached_tokens > 0).then(|| read_price + prompt_tokens.saturating_sub(cached_tokens) as f64 / cached_tokens as f64)
}

/// Whether the conversation of `turn` has a later answered step, or its session was rewound since.
///
/// Steps are ordered by time, length and id, not by their order in the transcript, which can differ between replicas. All
/// replicas therefore agree on the last step, and only the replica that served it has a ping for it.
fn is_superseded(transcript: &Transcript, turn: &Turn) -> bool {
    let get_order = |turn: &Turn| (turn.timestamp, turn.request.messages.len(), turn.id.0);
    let is_later_step = |other: &Arc<Turn>| {
        get_order(other) > get_order(turn)
            && is_step_of_same_conversation(other, turn)
            && !transcript.replies_to(other.id).is_empty()
    };
    let mut rewinds =
        transcript.commands().iter().filter(|command| matches!(command.action, SessionAction::Rewind { .. }));
    transcript.turns().iter().any(is_later_step) || rewinds.any(|command| command.timestamp > turn.timestamp)
}

/// Whether `turn` is the last step of a sub-agent, whose reply calls no tool.
fn is_finished_subagent(transcript: &Transcript, turn: &Turn) -> bool {
    let root = transcript.get_turn(turn.lineage.root_turn_id);
    let reply = transcript.replies_to(turn.id).first();
    root.is_some_and(|root| root.lineage.relation == Relation::Subagent)
        && reply.is_some_and(|reply| reply.message.wire_message.metadata.call_id_hashes.is_empty())
}
