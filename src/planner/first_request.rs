//! Detects a cache miss between conversations: a first request whose preamble diverges early from a cached one that
//! has mostly the same text.

use super::context::PlanningContext;
use crate::cache::{PreambleSample, PreambleSegments, PrefixMatch};
use crate::ingest::{AlignedRequest, PreambleRef, compare_preambles};
use crate::profile::CacheModel;
use crate::transcript::{CacheBreak, Cause, EventId, Mode, Plan, PromptPosition, Relation, SessionId, Turn};

/// A loss below the preamble's size divided by this is within the sampling error, and is not reported.
const MIN_LOSS_DIVISOR: u64 = 10;

#[derive(Clone, Copy)]
pub struct FirstRequestMiss {
    /// The index holds no text, so the cause says only whether the tools or the system prompt differ.
    pub cache_break: CacheBreak,
    /// The earlier request with the similar preamble.
    pub session_id: SessionId,
    pub turn_id: EventId,
}

/// Returns the sample of the preamble that is sent for `plan`, unless the parent turn sent the same preamble, and the
/// miss if the request starts a conversation.
pub fn compare_sent_preamble(
    context: &PlanningContext,
    plan: &Plan,
) -> (Option<PreambleSample>, Option<FirstRequestMiss>) {
    let (aligned, is_observing) = (context.aligned, context.attempt.target.mode == Mode::Observe);
    let preamble = if is_observing { &aligned.request.preamble } else { &plan.preamble };
    let is_unchanged = context.get_cached_parent().is_some_and(|parent| {
        preamble.id == if is_observing { parent.request.preamble.id } else { parent.plan.preamble.id }
    });
    if is_unchanged || context.cache.rules.model == CacheModel::None {
        return (None, None);
    }
    let segments = PreambleSegments::new(preamble);
    let miss = aligned.parent.is_none().then(|| find_miss(context, plan, &segments));
    (segments.take_sample(), miss.flatten())
}

fn find_miss(context: &PlanningContext, plan: &Plan, segments: &PreambleSegments) -> Option<FirstRequestMiss> {
    let cache_id = context.attempt.target.get_cache_id();
    let (earlier, common_bytes) = (context.index.preambles.find_similar(segments))
        .filter(|(entry, _)| entry.cache_id == cache_id && !context.cache.has_expired(entry.age))
        .max_by_key(|&(_, common_bytes)| common_bytes)?;

    let (prompt, matches): (_, Vec<PrefixMatch>) = match context.attempt.target.mode {
        Mode::Observe => {
            let matches = context.index.direct.find_matches(context.get_request_boundaries(), cache_id);
            (context.view_request(), matches.collect())
        }
        _ => (context.view_plan(plan), context.find_projected_matches(&context.get_plan_boundaries(plan))),
    };
    // A match that has expired counts as an expiry, not as a break.
    let shared_bytes = matches.iter().map(|found| found.boundary.offset).max().unwrap_or(0);
    let lost_bytes = common_bytes.saturating_sub(shared_bytes);
    if lost_bytes * MIN_LOSS_DIVISOR < segments.get_total_bytes()
        || context.cache.estimate_entry_tokens(common_bytes) == 0
    {
        return None;
    }
    let are_tools_shared = shared_bytes >= prompt.measure_offsets().get_start_offset(PromptPosition::System(0));
    // A sub-agent has other tools than its parent by design.
    let may_be_subagent = context.aligned.lineage.relation == Relation::Subagent
        || context.transcript.get_turn(earlier.turn_id).is_some();
    let (position, cause) = match are_tools_shared {
        true => (PromptPosition::System(0), Cause::SystemRewritten),
        false if may_be_subagent => return None,
        false => (PromptPosition::Tool(0), Cause::ToolChanged),
    };
    let cache_break = CacheBreak { position, cause, tokens_lost: context.cache.estimate_tokens(lost_bytes) };
    Some(FirstRequestMiss { cache_break, session_id: earlier.session_id, turn_id: earlier.turn_id })
}

impl FirstRequestMiss {
    /// Returns the break with the cause that a comparison of the two requests gives, if `earlier` is available.
    pub fn attribute_cause(self, aligned: &AlignedRequest, earlier: Option<&Turn>) -> CacheBreak {
        let changes = earlier.map(|earlier| {
            let [old, new] =
                [&earlier.request, &aligned.request].map(|request| PreambleRef::from_event(&request.preamble));
            compare_preambles(old, new, aligned.config.volatile).to_changes()
        });
        match changes.into_iter().flatten().find(|change| change.cause != Cause::Respelled) {
            Some(change) => CacheBreak { position: change.position, cause: change.cause, ..self.cache_break },
            None => self.cache_break,
        }
    }
}
