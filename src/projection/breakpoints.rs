//! Restores the client's cache breakpoints, or places refrain's own if the client set none.

use std::sync::Arc;

use super::body::UpstreamPrompt;
use super::breakpoint_marker::{BreakpointMarker, BreakpointTarget};
use super::context::{RenderContext, RenderedMessage};
use super::planned_breakpoints::apply_layout;
use super::sequence::{SequenceEntry, find_entry};
use crate::profile::BreakpointRules;
use crate::transcript::{CacheBreakpoint, ClientRequest, Dialect, LearnedConstraint, PromptPosition, Role, Turn};

/// Low enough that every prompt which reaches the cache's minimum size gets a breakpoint. One below the minimum is
/// free.
pub const MIN_BYTES_PER_TOKEN: u64 = 2;

pub(super) fn place_breakpoints(
    turn: &Turn,
    context: &RenderContext,
    system_message: &RenderedMessage,
    messages: &[Arc<RenderedMessage>],
    prompt: &mut UpstreamPrompt,
) {
    if context.constraints.contains(&LearnedConstraint::RefusesBreakpoints) {
        return;
    }
    let (client_breakpoints, rules) = (&turn.plan.breakpoints, context.rules.cache.breakpoints.as_ref());
    if !context.is_translated() {
        for breakpoint in client_breakpoints {
            let preserves_indexes = match breakpoint.position {
                PromptPosition::Tool(_) => true,
                PromptPosition::System(_) => system_message.preserves_indexes,
                PromptPosition::Message(index) => {
                    messages.get(index).is_some_and(|rendered| rendered.preserves_indexes)
                }
            };
            if !(preserves_indexes && restore_breakpoint(breakpoint, prompt)) {
                let marker = BreakpointMarker::from_breakpoint(breakpoint);
                marker.apply_to(marker.find_client_target(breakpoint, system_message, prompt), prompt);
            }
        }
    }
    let Some(rules) = rules else { return };
    let marker = BreakpointMarker::for_style(rules.style);
    let has_automatic_field = has_automatic_field(&turn.request, context.dialect);
    if context.is_translated() {
        let available_count = rules.limit.saturating_sub(has_automatic_field.into());
        for breakpoint in &client_breakpoints[client_breakpoints.len().saturating_sub(available_count)..] {
            // The client's value is kept only within one style, since the other has no equivalent for its TTL.
            let same_style =
                breakpoint.key.equals_str(&marker.key).then(|| BreakpointMarker::from_breakpoint(breakpoint));
            let marker = same_style.as_ref().unwrap_or(&marker);
            marker.apply_to(marker.find_client_target(breakpoint, system_message, prompt), prompt);
        }
    }
    if is_client_managed(&turn.request, context.dialect) {
        return;
    }
    if let Some(layout) = &turn.plan.cache.layout {
        let value = marker.value.to_object().with_optional("ttl", layout.ttl.as_deref()).into();
        return apply_layout(layout, &BreakpointMarker { value, ..marker }, system_message, prompt);
    }
    // A turn without a layout was imported, or stored in format 1, and is rebuilt with the positions of that version.
    for target in marker.select_targets(turn.plan.reused_message_count, rules, context.rules.cache.min_tokens, prompt) {
        marker.apply_to(Some(target), prompt);
    }
}

/// Whether the client decides what an upstream that receives `dialect` caches, so that refrain adds no breakpoint.
pub fn is_client_managed(request: &ClientRequest, dialect: Dialect) -> bool {
    let mode = request.get_field("prompt_cache_options").and_then(|options| options.get_path("mode"));
    has_automatic_field(request, dialect)
        || !request.breakpoints.is_empty()
        || mode.is_some_and(|mode| mode.equals_str("explicit"))
}

fn has_automatic_field(request: &ClientRequest, dialect: Dialect) -> bool {
    request.get_field("cache_control").is_some_and(|breakpoint| !breakpoint.is_null())
        && (request.dialect == dialect || dialect.spec().breakpoints.is_automatic_by_field)
}

/// Restores a breakpoint at the client's original path. Returns false if that path no longer exists.
pub(super) fn restore_breakpoint(breakpoint: &CacheBreakpoint, prompt: &mut UpstreamPrompt) -> bool {
    let marker = BreakpointMarker::from_breakpoint(breakpoint);
    let path: Vec<_> = breakpoint.path.iter().map(|&index| index as usize).collect();
    if let PromptPosition::Tool(index) = breakpoint.position {
        let target = prompt.tools.iter().rposition(|tool| tool.source_index == index).map(BreakpointTarget::Tool);
        marker.apply_to(target, prompt);
        return target.is_some();
    }
    let (item, path) = match path.split_first() {
        Some((&item, rest)) if prompt.dialect.spec().uses_item_lists => (item, rest),
        _ => (0, &path[..]),
    };
    let entry = find_entry(&prompt.entries, (breakpoint.position, item));
    entry.is_some_and(|entry| marker.apply_to_entry(entry, path, prompt))
}

/// The positions for a turn without a layout.
impl BreakpointMarker {
    /// Finds the target before a final user message, which clients often rewrite in the next request.
    fn find_target_before_user_message(&self, prompt: &UpstreamPrompt) -> Option<BreakpointTarget> {
        let user_message = prompt.entries.last().filter(|entry| entry.item.role == Role::User)?;
        let PromptPosition::Message(index) = user_message.origin.0 else { return None };
        self.find_last_target(PromptPosition::Message(index.checked_sub(1)?), prompt)
    }

    /// Selects the targets for refrain's own breakpoints, most valuable first. All have the same TTL, so any order
    /// is valid.
    fn select_targets(
        &self,
        reused: usize,
        rules: &BreakpointRules,
        minimum: u64,
        prompt: &UpstreamPrompt,
    ) -> Vec<BreakpointTarget> {
        let end = self.find_last_target(PromptPosition::Message(usize::MAX), prompt).filter(|_| !rules.implicit);
        let previous_end =
            reused.checked_sub(1).and_then(|index| self.find_last_target(PromptPosition::Message(index), prompt));
        let beyond_look_back = previous_end.filter(|target| {
            let BreakpointTarget::Block { entry, .. } = *target else { return false };
            let blocks = |entry: &SequenceEntry| entry.item.to_content_blocks(prompt.dialect).len().max(1);
            prompt.entries[entry + 1..].iter().take(rules.look_back).map(blocks).sum::<usize>() >= rules.look_back
        });
        let system = self.find_last_target(PromptPosition::System(usize::MAX), prompt);
        let tools = self.find_tool_target(usize::MAX, prompt);
        let before_user_message = self.find_target_before_user_message(prompt).filter(|_| !rules.implicit);
        let mut targets = Vec::new();
        for target in [end, beyond_look_back, system, tools, before_user_message].into_iter().flatten() {
            if targets.len() < rules.limit && !targets.contains(&target) && reaches_minimum(target, minimum, prompt) {
                targets.push(target);
            }
        }
        targets
    }
}

/// Returns whether the prompt up to `target` may contain `minimum` tokens.
fn reaches_minimum(target: BreakpointTarget, minimum: u64, prompt: &UpstreamPrompt) -> bool {
    let entries = match target {
        BreakpointTarget::Tool(_) => &[][..],
        BreakpointTarget::Block { entry, .. } => &prompt.entries[..=entry],
    };
    let texts = prompt.tools.iter().map(|tool| &tool.json).chain(entries.iter().map(|entry| &entry.item.json));
    texts.map(|json| json.bytes().len() as u64).sum::<u64>() / MIN_BYTES_PER_TOKEN >= minimum
}
