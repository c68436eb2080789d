//! Builds the prompt update that tells the model how the client's preamble differs from the pinned one.
//!
//! A *pinned* preamble is that of an earlier turn. It is sent again so that the cached prefix stays valid.

use std::collections::HashSet;
use std::sync::Arc;

use super::context::PlanningContext;
use super::repair_table::select_repair;
use crate::dialect::read;
use crate::ingest::{SystemDiff, classify_difference, compare_system_text, compare_tools, is_redaction};
use crate::profile::LateSystemSupport;
use crate::text::{self, DifferenceKind, TextDifference};
use crate::transcript::{Cause, Mode, PromptPreamble, PromptUpdate, Relocation, Repair, Role, Tool};

/// What a plan must add in order to keep its pinned preamble.
#[derive(Debug, Default)]
pub struct Amendment {
    pub update: Option<PromptUpdate>,
    /// The names of the tools that may be called, if the pinned preamble has some that were withdrawn.
    pub allowed_tools: Option<Vec<String>>,
    pub repairs: Vec<Repair>,
    /// Set if the preamble has sections moved. `update` may then hold some of them.
    pub relocation: Option<Relocation>,
}

/// The preamble as the model knows it after reading the reused part of a plan.
pub struct EffectivePreamble<'a> {
    /// The preamble that the last prompt update described, or the pinned one if there is no update.
    pub described: &'a PromptPreamble,
    /// The pinned tools, followed by those that prompt updates added.
    pub tools: &'a [Arc<Tool>],
}

/// The part of an amendment that concerns tools.
struct ToolAmendment {
    added_tools: Vec<Arc<Tool>>,
    allowed_tools: Option<Vec<String>>,
    repairs: Vec<Repair>,
}

/// Returns the amendment from `effective` to the client's preamble, or `None` if the cache must break.
///
/// `carrier_role` is the role of the new message that the update would be attached to, if there is one.
/// `history_differences` are the deferred changes to earlier messages, which the update must also describe.
pub fn build_amendment(
    context: &PlanningContext,
    effective: EffectivePreamble,
    carrier_role: Option<Role>,
    history_differences: &[TextDifference],
) -> Option<Amendment> {
    let aligned = context.aligned;
    let requested = &aligned.request.preamble;
    let ToolAmendment { added_tools, allowed_tools, mut repairs } = amend_tools(context, effective.tools)?;

    let is_diff_known =
        aligned.parent.as_ref().is_some_and(|parent| parent.request.preamble.id == effective.described.id);
    let system_diff = match is_diff_known {
        true => &aligned.preamble_diff.system,
        false => &compare_system_text(&effective.described.system, &requested.system, aligned.config.volatile),
    };
    repairs.extend(select_system_repairs(context, system_diff)?);

    // Values go inline in the carrier. Instructions need a system message to keep their authority.
    let (mut inline_differences, mut system_differences): (Vec<_>, Vec<_>) =
        system_diff.differences.iter().partition(|difference| !is_instruction_change(difference));
    if !system_differences.is_empty() && !accepts_system_message(context.attempt.rules.late_system, carrier_role) {
        // `economy` falls back to tagged text in a user message. A tool result has no authority at all.
        if context.attempt.target.mode != Mode::Economy || carrier_role != Some(Role::User) {
            return None;
        }
        inline_differences.append(&mut system_differences);
    }
    inline_differences.extend(history_differences);

    let (inline_text, system_text) =
        (text::format_prompt_update(inline_differences), text::format_prompt_update(system_differences));
    if inline_text.is_none() && system_text.is_none() && added_tools.is_empty() {
        return Some(Amendment { update: None, allowed_tools, repairs, relocation: None });
    }
    let update = PromptUpdate {
        inline_text,
        system_text,
        added_tools,
        effective_preamble: requested.clone(),
        amends_history: !history_differences.is_empty(),
    };
    carrier_role.is_some().then_some(Amendment { update: Some(update), allowed_tools, repairs, relocation: None })
}

/// Returns `None` if the mode or the upstream cannot convey the client's changes to `effective_tools`.
fn amend_tools(context: &PlanningContext, effective_tools: &[Arc<Tool>]) -> Option<ToolAmendment> {
    let (target, rules) = (&context.attempt.target, &context.attempt.rules);
    let requested_tools = &context.aligned.request.preamble.tools;
    let diff = compare_tools(effective_tools, requested_tools);
    // No upstream can redefine a tool later in the prompt.
    if !diff.changed.is_empty() {
        return None;
    }
    let mut repairs = Vec::new();

    let added_tools: Vec<_> = diff.added.iter().map(|&index| requested_tools[index].clone()).collect();
    if !added_tools.is_empty() {
        repairs.push(select_repair(Cause::ToolAdded, target.mode)?);
        let can_add_tools = rules.late_tools.supports_dialect(target.dialect) && !effective_tools.is_empty();
        if !can_add_tools || !are_plain_functions(&added_tools) {
            return None;
        }
    }

    let mut allowed_tools = None;
    if !diff.withdrawn.is_empty() {
        repairs.push(select_repair(Cause::ToolWithdrawn, target.mode)?);
        // Every upstream can forbid all tools. Allowing a subset needs `allowed_tools`.
        let can_restrict = requested_tools.is_empty() || (rules.allowed_tools && are_plain_functions(requested_tools));
        if !can_restrict {
            return None;
        }
        allowed_tools = Some(requested_tools.iter().map(|tool| tool.name.clone()).collect());
    }
    Some(ToolAmendment { added_tools, allowed_tools, repairs })
}

/// Returns the repair for each difference in `diff`, or `None` if any of them cannot be repaired.
fn select_system_repairs(context: &PlanningContext, diff: &SystemDiff) -> Option<Vec<Repair>> {
    if diff.has_non_text_change || diff.is_replacement {
        return None;
    }
    let mut repairs = Vec::new();
    for difference in &diff.differences {
        let must_be_sent_in_place = match difference.kind {
            DifferenceKind::Nonce => context.attempt.upstream_reads_nonces,
            _ => is_instruction_change(difference) && (difference.lacks_context || is_redaction(difference)),
        };
        if must_be_sent_in_place {
            return None;
        }
        repairs.push(select_repair(classify_difference(difference.kind), context.attempt.target.mode)?);
    }
    Some(repairs)
}

/// Whether `difference` changes instructions, as opposed to a nonce, a clock or a volatile value.
fn is_instruction_change(difference: &TextDifference) -> bool {
    difference.kind > DifferenceKind::Volatile
}

/// Whether the upstream honors a system message next to a new message with `carrier_role`.
pub fn accepts_system_message(support: LateSystemSupport, carrier_role: Option<Role>) -> bool {
    match support {
        LateSystemSupport::AfterUser => carrier_role == Some(Role::User),
        _ => support.is_honoured(),
    }
}

/// Whether every tool is a single function with a unique name, a JSON schema and no namespace or
/// credential. Only such tools can be added late or listed in `allowed_tools`.
fn are_plain_functions(tools: &[Arc<Tool>]) -> bool {
    let mut names = HashSet::new();
    tools.iter().all(|tool| {
        let functions = read::list_functions(tool).unwrap_or_default();
        let [function] = &functions[..] else { return false };
        let is_plain = function.declaration.namespace.is_none() && !function.declaration.is_free_form;
        is_plain && !tool.has_credential && names.insert(&tool.name)
    })
}
