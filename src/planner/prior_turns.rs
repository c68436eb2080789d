//! Selects the earlier turns that affect the plan for a request.

use std::collections::HashSet;
use std::sync::Arc;

use super::attempt::AttemptParams;
use super::enum_order::has_significant_enum_order;
use crate::ingest::AlignedRequest;
use crate::transcript::{LearnedConstraint, Transcript, Turn};

/// The number of ancestors that are searched for a plan to return to.
const MAX_ANCESTOR_LOOKBACK: usize = 512;
/// The maximum number of ancestors, each with a different preamble, whose plans are tried.
const MAX_PREAMBLE_VERSIONS: usize = 5;
/// The number of the parent's most recent children whose prompts count as cached.
const MAX_CACHED_SIBLINGS: usize = 2;
/// The number of the session's most recent turns whose prompts count as cached.
const MAX_CACHED_RECENT_TURNS: usize = 4;

pub struct PriorTurns<'a> {
    /// The turns whose prompts the upstream may have cached.
    pub cached: Vec<&'a Arc<Turn>>,
    /// The turns whose plans may be reused, newest first.
    pub bases: Vec<&'a Arc<Turn>>,
}

impl<'a> PriorTurns<'a> {
    pub fn find(transcript: &'a Transcript, aligned: &'a AlignedRequest, attempt: &AttemptParams) -> Self {
        let ancestors = find_latest_ancestor_per_preamble(transcript, aligned, attempt);
        let mut cached = ancestors.clone();
        if let Some(parent) = &aligned.parent {
            cached.extend(transcript.children(parent.id).iter().rev().take(MAX_CACHED_SIBLINGS));
        }
        // Other conversations of the session matter only to a first request or one with a changed preamble.
        if aligned.parent.is_none() || ancestors.len() > 1 {
            cached.extend(transcript.turns().iter().rev().take(MAX_CACHED_RECENT_TURNS));
        }
        let mut seen_ids = HashSet::new();
        cached.retain(|turn| {
            attempt.shares_cache_with(turn) && !transcript.replies_to(turn.id).is_empty() && seen_ids.insert(turn.id)
        });

        let mut bases =
            if aligned.lineage.is_parent_verified && !attempt.skip_optional_repairs { ancestors } else { Vec::new() };
        bases.retain(|base| {
            has_same_settings(base, attempt)
                && is_path_verified(transcript, aligned, base)
                && !has_significant_enum_order(transcript, aligned, &base.plan)
        });
        Self { cached, bases }
    }
}

/// Returns the parent if it has the request's preamble and cache. Otherwise returns the latest ancestor
/// with each preamble version on this cache, since the client may have switched back to one of them.
fn find_latest_ancestor_per_preamble<'a>(
    transcript: &'a Transcript,
    aligned: &'a AlignedRequest,
    attempt: &AttemptParams,
) -> Vec<&'a Arc<Turn>> {
    let Some(parent) = &aligned.parent else { return Vec::new() };
    if parent.lineage.preamble_version == aligned.lineage.preamble_version && attempt.shares_cache_with(parent) {
        return vec![parent];
    }
    let mut seen_versions = HashSet::new();
    let ancestors = transcript.iter_ancestors(parent).take(MAX_ANCESTOR_LOOKBACK);
    let latest =
        ancestors.filter(|turn| attempt.shares_cache_with(turn) && seen_versions.insert(turn.lineage.preamble_version));
    latest.take(MAX_PREAMBLE_VERSIONS).collect()
}

/// Whether `base` was planned with the mode, profile and learned constraints of `attempt`.
fn has_same_settings(base: &Turn, attempt: &AttemptParams) -> bool {
    // `StaleReasoning` applies to one request, and its effect is already recorded in the plan.
    let constraints =
        base.options.constraints.iter().filter(|&constraint| *constraint != LearnedConstraint::StaleReasoning);
    base.target.mode == attempt.target.mode
        && base.target.profile == attempt.target.profile
        && constraints.eq(&attempt.options.constraints)
}

/// Whether every link from the request's parent up to `base` is verified. An unverified link may join two
/// conversations, so no content is taken from beyond one.
fn is_path_verified(transcript: &Transcript, aligned: &AlignedRequest, base: &Turn) -> bool {
    let ancestors = aligned.parent.iter().flat_map(|parent| transcript.iter_ancestors(parent));
    ancestors.take_while(|turn| turn.id != base.id).all(|turn| turn.lineage.is_parent_verified)
}
