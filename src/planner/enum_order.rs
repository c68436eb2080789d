//! Decides whether the order of an `enum` in a tool's schema is significant.
//!
//! A client can rank the values of an `enum` on purpose, or build the list from an unordered set.
//! Only the second kind keeps changing, so only an order that keeps changing may be pinned.

use std::collections::HashMap;
use std::sync::Arc;

use crate::ingest::{AlignedRequest, are_pairwise_equal};
use crate::json::Node;
use crate::transcript::{Plan, Tool, Transcript};

/// The number of earlier requests whose orders are compared.
const MAX_COMPARED_TURNS: usize = 6;
/// An order that changed this often within `MAX_COMPARED_TURNS` requests is unstable. A shuffled short
/// list often repeats its order by chance, so the changes need not be consecutive.
const MIN_UNSTABLE_CHANGES: usize = 3;

/// Whether the request orders an `enum` differently from `plan`, and that order must be sent.
pub fn has_significant_enum_order(transcript: &Transcript, aligned: &AlignedRequest, plan: &Plan) -> bool {
    let (pinned_tools, requested_tools) = (&plan.preamble.tools, &aligned.request.preamble.tools);
    if are_pairwise_equal(pinned_tools, requested_tools, |pinned, requested| pinned.json == requested.json) {
        return false;
    }
    let late_tools =
        plan.messages.iter().filter_map(|planned| planned.update.as_ref()).flat_map(|update| &update.added_tools);
    let pinned_by_hash: HashMap<_, _> =
        pinned_tools.iter().chain(late_tools).map(|tool| (tool.canonical_hash, tool)).collect();
    requested_tools.iter().any(|tool| {
        let is_reordered =
            pinned_by_hash.get(&tool.canonical_hash).is_some_and(|pinned| differ_in_enum_order(pinned, tool));
        is_reordered && !is_order_unstable(transcript, aligned, tool)
    })
}

fn is_order_unstable(transcript: &Transcript, aligned: &AlignedRequest, tool: &Arc<Tool>) -> bool {
    let ancestors = aligned.parent.iter().flat_map(|parent| transcript.iter_ancestors(parent)).take(MAX_COMPARED_TURNS);
    let earlier_versions = ancestors.map_while(|turn| {
        turn.request.preamble.tools.iter().find(|earlier| earlier.canonical_hash == tool.canonical_hash)
    });
    let versions: Vec<_> = std::iter::once(tool).chain(earlier_versions).collect();
    // Whether each request changed the order, newest first.
    let changes: Vec<_> = versions.windows(2).map(|pair| differ_in_enum_order(pair[0], pair[1])).collect();
    match changes[..] {
        [true, true, ..] => true,
        [false, false, ..] => false,
        _ => changes.iter().filter(|&&is_changed| is_changed).count() >= MIN_UNSTABLE_CHANGES,
    }
}

fn differ_in_enum_order(left: &Tool, right: &Tool) -> bool {
    left.json != right.json && collect_enum_values(&left.json.to_node()) != collect_enum_values(&right.json.to_node())
}

/// Returns the values of every `enum` under `node`, in an order that does not depend on key order.
fn collect_enum_values<'a>(node: &Node<'a>) -> Vec<&'a [u8]> {
    let mut members: Vec<_> = node.members().iter().collect();
    members.sort_by_key(|member| member.key());
    let mut values = Vec::new();
    for child in members.into_iter().chain(node.elements()) {
        if child.has_key("enum") && child.is_array() {
            values.extend(child.elements().iter().map(Node::raw));
        } else {
            values.extend(collect_enum_values(child));
        }
    }
    values
}
