//! Adapts the top-level fields to an upstream's requirements, and reports what was adapted in them and in the tools.

use std::collections::BTreeSet;

use super::context::RenderContext;
use super::omission::Omission;
use super::parameters::get_client_fields;
use super::schema_limits::{self, SchemaChange};
use super::tool_names;
use super::tools::UpstreamTool;
use crate::dialect::edit::edit_member;
use crate::dialect::new_typed_object;
use crate::dialect::write::{ReasoningEffort, ToolChoice};
use crate::json::Object;
use crate::transcript::{ClientRequest, LearnedConstraint, Repair, Requirement};

pub(super) fn adapt_fields(
    fields: &mut Object,
    request: &ClientRequest,
    tools: &[UpstreamTool],
    context: &RenderContext,
    repairs: &mut BTreeSet<Repair>,
    omissions: &mut BTreeSet<Omission>,
) {
    if context.requires(Requirement::PortableToolNames) {
        edit_member(fields, "tool_choice", tool_names::shorten_names);
    }
    repairs.extend(tools.iter().any(|tool| tool.changes.is_renamed).then_some(Repair::ToolRenamed));

    let format_change = schema_limits::adapt_response_format(fields, has_strict_format(request), context);
    match tools.iter().map(|tool| tool.changes.schema).fold(format_change, Ord::max) {
        SchemaChange::None => {}
        SchemaChange::Rewritten => _ = repairs.insert(Repair::SchemaAdapted),
        SchemaChange::Loosened => _ = omissions.insert(Omission::SchemaConstraints),
    }

    if context.requires(Requirement::NoThinkingWithForcedTool) && disable_default_thinking(fields, context) {
        omissions.insert(Omission::Parameter("thinking".into()));
    }
    let is_replaced_effort = |constraint: &LearnedConstraint| {
        let LearnedConstraint::RefusesEffort(level) = constraint else { return false };
        ReasoningEffort::read(request.dialect, &get_client_fields(request)).is_some_and(|effort| effort.level == *level)
    };
    repairs.extend(context.constraints.iter().any(is_replaced_effort).then_some(Repair::EffortReplaced));
}

fn has_strict_format(request: &ClientRequest) -> bool {
    let is_true =
        |(key, path)| request.get_field(key).and_then(|field| field.get_path(path)?.deserialize_as()) == Some(true);
    request.dialect.spec().always_enforces_schema
        || [("response_format", "json_schema.strict"), ("text", "format.strict")].into_iter().any(is_true)
}

/// Disables thinking for a forced tool call, unless the client asked for thinking. Returns whether it did.
fn disable_default_thinking(fields: &mut Object, context: &RenderContext) -> bool {
    let should_disable = context.dialect.spec().uses_profile_key_rules
        && fields.get("tool_choice").and_then(ToolChoice::read).is_some_and(|choice| choice.is_forced())
        && ReasoningEffort::read(context.dialect, fields).is_none();
    if should_disable {
        fields.set("thinking", new_typed_object("disabled"));
    }
    should_disable
}
