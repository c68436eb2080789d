//! Handles tools with `defer_loading`, which the upstream leaves out of the prompt until they are referenced.

use std::collections::HashSet;
use std::sync::Arc;

use crate::ingest::{are_pairwise_equal, compare_tools};
use crate::transcript::{Dialect, Tool};

/// Whether `current` differs from `earlier` at most by added deferred tools, which leave the prefix intact.
pub fn has_same_tool_prefix(earlier: &[Arc<Tool>], current: &[Arc<Tool>]) -> bool {
    let is_equivalent = |left: &Tool, right: &Tool| left.canonical_hash == right.canonical_hash;
    if are_pairwise_equal(earlier, current, is_equivalent) {
        return true;
    }
    let current_hashes: HashSet<_> = current.iter().map(|tool| tool.canonical_hash).collect();
    earlier.iter().all(|tool| current_hashes.contains(&tool.canonical_hash))
        && are_pairwise_equal(&list_loaded_tools(earlier), &list_loaded_tools(current), is_equivalent)
}

fn list_loaded_tools(tools: &[Arc<Tool>]) -> Vec<Arc<Tool>> {
    tools.iter().filter(|tool| !tool.is_deferred()).cloned().collect()
}

/// Returns the `pinned` tools and the deferred tools that `requested` adds, or `None` if it adds none.
///
/// A deferred tool has to be in `tools`, because the history may reference it before any position that a
/// prompt update can take.
pub fn add_deferred_tools(
    pinned: &[Arc<Tool>],
    requested: &Arc<[Arc<Tool>]>,
    upstream_dialect: Dialect,
) -> Option<Arc<[Arc<Tool>]>> {
    let added = compare_tools(pinned, requested).added.into_iter().map(|index| &requested[index]);
    // A translated tool loses `defer_loading`.
    let deferred: Vec<_> = added.filter(|tool| tool.dialect == upstream_dialect && tool.is_deferred()).collect();
    if deferred.is_empty() {
        return None;
    }
    let is_requested_order =
        pinned.len() + deferred.len() == requested.len() && has_same_tool_prefix(pinned, requested);
    Some(if is_requested_order { requested.clone() } else { pinned.iter().chain(deferred).cloned().collect() })
}
