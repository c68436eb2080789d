//! Builds the top-level fields of the upstream request.

use std::collections::BTreeSet;

use super::body::{SECTION_PLACEHOLDER, UpstreamPrompt};
use super::context::RenderContext;
use super::{Omission, tools};
use crate::dialect::CacheKeySupport;
use crate::dialect::UnsupportedFeatureError;
use crate::dialect::edit::THINKING_TYPES;
use crate::dialect::edit::{edit_object, has_type};
use crate::dialect::reply::{adds_usage_option, set_usage_option};
use crate::dialect::write::{ReasoningEffort, RequestSettings, ToolChoice};
use crate::json::{Json, Object};
use crate::profile::CONTRACT_PARAMETERS;
use crate::transcript::{ClientRequest, Issuer, LearnedConstraint, RequestFieldValue, Role, Turn};

const CACHE_KEY: &str = "prompt_cache_key";

pub(super) fn get_client_fields(request: &ClientRequest) -> Object {
    let value = |value: &RequestFieldValue| match value {
        RequestFieldValue::Json(json) => json.clone(),
        RequestFieldValue::Messages
        | RequestFieldValue::Prompt
        | RequestFieldValue::System
        | RequestFieldValue::Tools => SECTION_PLACEHOLDER,
    };
    request.fields.iter().map(|field| (field.key.clone(), value(&field.value))).collect()
}

/// Builds the top-level fields. `effort` is the reasoning effort that the history last selected.
pub(super) fn build_fields(
    turn: &Turn,
    context: &RenderContext,
    effort: Option<&Json>,
    prompt: &mut UpstreamPrompt,
    omissions: &mut BTreeSet<Omission>,
) -> Result<Object, UnsupportedFeatureError> {
    let mut fields = get_client_fields(&turn.request);
    if let Some(model) = &turn.target.fallback_model {
        fields.set("model", Json::from_value(model.as_str()));
    }
    let mut allowed = turn.plan.allowed_tools.clone();
    if context.is_translated() {
        refuse_prefill(turn, context, prompt)?;
        let settings = read_settings(turn, context, effort, &fields)?;
        fields = translate_fields(turn, context, &settings, prompt)?;
        omissions.extend(settings.list_omitted(&fields).into_iter().map(Omission::Parameter));
        allowed = settings.allowed.or(allowed);
    } else if prompt.tools.is_empty() && !turn.request.preamble.tools.is_empty() {
        fields.remove("tools");
    }
    if let Some(allowed) = allowed.filter(|_| !prompt.tools.is_empty()) {
        let updates = turn.plan.messages.iter().filter_map(|planned| planned.update.as_ref());
        let late_tools: Vec<_> = updates.flat_map(|update| update.added_tools.iter().cloned()).collect();
        tools::restrict_tools(
            &allowed,
            (&turn.plan.preamble.tools, &late_tools),
            context,
            &mut prompt.tools,
            &mut fields,
        )?;
    }
    rename_parameters(&mut fields, context);
    omissions.extend(strip_parameters(&mut fields, context));
    if tools::omits_strict(&turn.plan.preamble.tools, context) {
        omissions.insert(Omission::Parameter("tools.strict".into()));
    }
    if adds_usage_option(turn, context.rules) {
        set_usage_option(&mut fields);
    }
    add_affinity(&mut fields, turn, context);
    Ok(fields)
}

/// Rejects a trailing assistant message if the upstream refuses one, or if the client expects it to be continued.
fn refuse_prefill(
    turn: &Turn,
    context: &RenderContext,
    prompt: &UpstreamPrompt,
) -> Result<(), UnsupportedFeatureError> {
    let is_prefill = prompt.entries.last().is_some_and(|entry| entry.item.role == Role::Assistant);
    let is_unsupported = context.rules.wire.no_prefill || context.client.spec().continues_prefill;
    if is_prefill && is_unsupported && turn.lineage.issuer != Issuer::Import {
        return Err(UnsupportedFeatureError(
            "this upstream takes no prefill: the last message may not be the assistant's".into(),
        ));
    }
    Ok(())
}

fn read_settings(
    turn: &Turn,
    context: &RenderContext,
    effort: Option<&Json>,
    request: &Object,
) -> Result<RequestSettings, UnsupportedFeatureError> {
    let mut settings = RequestSettings::read(context.client, context.dialect, request)?;
    if let Some(level) = effort.and_then(Json::deserialize_as::<String>) {
        match &mut settings.effort {
            Some(effort) if effort.is_off() => {}
            Some(effort) => effort.level = level,
            None => settings.effort = Some(ReasoningEffort { level, is_readable: false }),
        }
    }
    if let Some(effort) = &mut settings.effort
        && let Some(name) = context.rules.wire.efforts.get(&effort.level)
    {
        effort.level.clone_from(name);
    }
    if context.rules.wire.no_forced_tool && settings.choice.as_ref().is_some_and(ToolChoice::is_forced) {
        return Err(UnsupportedFeatureError("this upstream's model refuses a `tool_choice` that forces a tool".into()));
    }
    if let Some(ToolChoice::Named(name)) = &mut settings.choice
        && let Some(upstream_name) = tools::find_upstream_name(&turn.request.preamble.tools, name)
    {
        *name = upstream_name;
    }
    Ok(settings)
}

fn translate_fields(
    turn: &Turn,
    context: &RenderContext,
    settings: &RequestSettings,
    prompt: &UpstreamPrompt,
) -> Result<Object, UnsupportedFeatureError> {
    let mut fields = context.dialect.format().write_fields(settings, &context.rules.wire)?;
    let spec = context.dialect.spec();
    for key in [spec.history_key, "tools"].into_iter().chain(spec.system_key) {
        if fields.get(key).is_some() {
            fields.set(key, SECTION_PLACEHOLDER);
        }
    }
    if prompt.tools.is_empty() {
        fields.remove("tools");
        fields.remove("parallel_tool_calls");
        if !settings.choice.as_ref().is_some_and(ToolChoice::is_forced) {
            fields.remove("tool_choice");
        }
    }
    if let Some(key) = spec.reasoning_switch_key {
        let has_budget = fields.get(key).is_some_and(|thinking| has_type(thinking, &["enabled"]));
        if has_budget && loop_began_without_thinking(prompt) {
            fields.remove(key);
        }
    }
    let automatic = turn.request.get_field("cache_control").filter(|_| spec.breakpoints.is_automatic_by_field);
    Ok(fields.with_optional("cache_control", automatic.filter(|_| context.rules.cache.breakpoints.is_some())))
}

/// Returns whether the current tool loop started without thinking. Budgeted thinking cannot be enabled mid-loop.
fn loop_began_without_thinking(prompt: &UpstreamPrompt) -> bool {
    let turn = prompt.entries.iter().rev().map(|entry| &entry.item).take_while(|item| item.role != Role::User);
    let first_step = turn.filter(|item| item.role == Role::Assistant).last();
    first_step
        .is_some_and(|step| !step.json.get_path("content.0").is_some_and(|block| has_type(&block, &THINKING_TYPES)))
}

fn rename_parameters(fields: &mut Object, context: &RenderContext) {
    let wire = &context.rules.wire;
    let rename_effort = |parent: &mut Object, key: &str| {
        if let Some(name) = parent.get_text(key).and_then(|effort| wire.efforts.get(&*effort)) {
            parent.set(key, name.as_str());
        }
    };
    if !wire.efforts.is_empty() && !context.is_translated() {
        rename_effort(fields, "reasoning_effort");
        for key in ["reasoning", "output_config"] {
            if let Some(mut parent) = fields.get(key).cloned() {
                edit_object(&mut parent, |parent| rename_effort(parent, "effort"));
                fields.set(key, parent);
            }
        }
    }
    for (from, to) in wire.rename_parameters.iter().filter(|_| context.dialect.spec().uses_profile_key_rules) {
        if from != to && fields.get(from).is_some() {
            fields.remove(if fields.get_non_empty(to).is_some() { from } else { to });
            fields.rename(from, to);
        }
    }
}

/// Removes the parameters that the upstream refuses, and returns those that were present.
fn strip_parameters(fields: &mut Object, context: &RenderContext) -> Vec<Omission> {
    let wire = &context.rules.wire;
    let thinking = !wire.strip_while_reasoning.is_empty() && is_reasoning_enabled(fields, context);
    let paths = wire.strip_parameters.iter().chain(wire.strip_while_reasoning.iter().filter(|_| thinking));
    // Without `store: false` the upstream would store the conversation.
    let is_storage_opt_out = |path: &str| {
        context.dialect.spec().stores_responses
            && path == "store"
            && !context.constraints.contains(&LearnedConstraint::RefusesParameter(path.into()))
    };
    let mut stripped = Vec::new();
    for path in
        paths.map(String::as_str).filter(|path| !CONTRACT_PARAMETERS.contains(path) && !is_storage_opt_out(path))
    {
        if remove_at(fields, path) {
            stripped.push(Omission::Parameter(path.into()));
        }
    }
    stripped
}

fn remove_at(object: &mut Object, path: &str) -> bool {
    let Some((key, rest)) = path.split_once('.') else { return object.remove(path).is_some() };
    let Some(mut inner) = object.get(key).cloned().filter(|_| rest != "format") else { return false };
    let removed = edit_object(&mut inner, |inner| _ = remove_at(inner, rest));
    object.set(key, inner);
    removed
}

fn is_reasoning_enabled(fields: &Object, context: &RenderContext) -> bool {
    let has_value = |key, path: Option<&str>, value: &str| {
        let found = fields.get(key).and_then(|found| path.map_or(Some(found.clone()), |path| found.get_path(path)));
        found.is_some_and(|found| found.equals_str(value) || found.bytes() == value)
    };
    let is_disabled = has_value("reasoning_effort", None, "none")
        || has_value("reasoning", Some("effort"), "none")
        || has_value("reasoning", Some("enabled"), "false")
        || has_value("enable_thinking", None, "false")
        || has_value("thinking", Some("type"), "disabled")
        || context.dialect.spec().reasoning_switch_key.is_some_and(|key| fields.get_non_empty(key).is_none())
        || (context.rules.wire.reasons_on_request && ReasoningEffort::read(context.dialect, fields).is_none());
    !is_disabled
}

fn add_affinity(fields: &mut Object, turn: &Turn, context: &RenderContext) {
    let client_key = turn.request.get_field(CACHE_KEY).filter(|key| !key.is_null_or_empty());
    let standard =
        (context.dialect.spec().cache_key == CacheKeySupport::Standard && client_key.is_some()).then_some(CACHE_KEY);
    let Some(field) = context.rules.affinity.field.as_deref().or(standard) else { return };
    let refused = context.rules.wire.strip_parameters.iter().any(|refused| refused == field)
        || (context.dialect.spec().cache_key == CacheKeySupport::Unsupported && field == CACHE_KEY);
    if !refused && fields.get_non_empty(field).is_none() {
        let client_key = turn.request.get_field(field).filter(|key| !key.is_null_or_empty()).or(client_key);
        fields.set(
            field,
            client_key.cloned().unwrap_or_else(|| Json::from_value(&turn.lineage.affinity_key.to_string())),
        );
    }
}
