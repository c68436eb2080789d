//! Renders tool definitions, and restricts which tools may be called.

use std::sync::Arc;

use bstr::ByteSlice;

use super::context::RenderContext;
use super::schema_limits::{self, SchemaChange, SchemaUse};
use super::{schema, tool_names};
use crate::dialect::edit::{edit_each, edit_list, edit_member, edit_object};
use crate::dialect::write::{self, ToolChoice};
use crate::dialect::{UnsupportedFeatureError, read};
use crate::json::{Json, Object};
use crate::profile::SchemaQuirk;
use crate::transcript::{Requirement, Tool};

/// One entry of the upstream's `tools`.
#[derive(Clone, Debug)]
pub(super) struct UpstreamTool {
    /// The index of the source tool. A namespace gives several entries with the same index.
    pub source_index: usize,
    pub json: Json,
    pub changes: ToolChanges,
}

/// What the upstream's requirements changed in a tool.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ToolChanges {
    pub is_renamed: bool,
    pub schema: SchemaChange,
}

impl UpstreamTool {
    pub fn from_original(index: usize, tool: &Tool) -> Self {
        Self { source_index: index, json: tool.json.clone(), changes: ToolChanges::default() }
    }
}

pub(super) fn render_tools(
    tools: &[Arc<Tool>],
    context: &RenderContext,
) -> Result<Vec<UpstreamTool>, UnsupportedFeatureError> {
    let quirks = &context.rules.wire.schema_quirks;
    let mut rendered = Vec::with_capacity(tools.len());
    for (index, tool) in tools.iter().enumerate() {
        if tool.dialect == context.dialect && quirks.is_empty() && context.rules.wire.requires.is_empty() {
            rendered.push(UpstreamTool::from_original(index, tool));
            continue;
        }
        let written = tool.render_cache.get_or_try_insert_with(context.cache_key, || {
            let mut written = match tool.dialect == context.dialect {
                true => vec![tool.json.clone()],
                false => {
                    let add_advice = |UnsupportedFeatureError(feature)| format!("{feature}; turn it off in the client");
                    let functions = read::list_functions(tool).map_err(|feature| {
                        UnsupportedFeatureError::for_dialect(context.dialect, &add_advice(feature))
                    })?;
                    functions.iter().map(|function| context.dialect.format().write_tool(function)).collect()
                }
            };
            let mut changes = ToolChanges::default();
            for json in &mut written {
                if context.requires(Requirement::PortableToolNames) {
                    changes.is_renamed |= edit_object(json, tool_names::shorten_names);
                }
                edit_object(json, |tool| apply_schema_requirements(tool, context, &mut changes.schema));
                adapt_tool(json, context, &mut changes.schema);
            }
            Ok((written, changes))
        })?;
        let (definitions, changes) = (&written.0, written.1);
        rendered.extend(definitions.iter().map(|json| UpstreamTool {
            source_index: index,
            json: json.clone(),
            changes,
        }));
    }
    Ok(rendered)
}

fn is_strict_tool(tool: &Object) -> bool {
    tool.get("strict").and_then(Json::deserialize_as) == Some(true)
}

fn apply_schema_requirements(tool: &mut Object, context: &RenderContext, change: &mut SchemaChange) {
    let is_strict = is_strict_tool(tool);
    let usage = SchemaUse { is_strict, is_enforced: is_strict };
    for key in ["parameters", "input_schema"] {
        *change = schema_limits::adapt_member(tool, key, usage, context).max(*change);
    }
    edit_member(tool, "function", |function| apply_schema_requirements(function, context, change));
    edit_each(tool, "tools", |member| apply_schema_requirements(member, context, change));
}

fn adapt_tool(tool: &mut Json, context: &RenderContext, change: &mut SchemaChange) {
    let quirks = &context.rules.wire.schema_quirks;
    edit_object(tool, |tool| {
        if quirks.contains(&SchemaQuirk::NoStrict) {
            tool.remove("strict");
        }
        // A flattened union no longer enforces its alternatives, which a strict tool guarantees.
        let should_flatten = quirks.contains(&SchemaQuirk::NoTopLevelUnion)
            && (!is_strict_tool(tool) || context.rules.wire.loosen_strict_schemas);
        for key in ["parameters", "input_schema"] {
            if let Some(mut parameters) = tool.get(key).cloned() {
                if should_flatten && edit_object(&mut parameters, schema::flatten_unions) {
                    *change = SchemaChange::Loosened;
                }
                tool.set(key, schema::adapt_schema(&parameters, quirks));
            }
        }
        if let Some(mut function) = tool.get("function").cloned() {
            adapt_tool(&mut function, context, change);
            tool.set("function", function);
        }
        edit_list(tool, "tools", |members| members.iter_mut().for_each(|member| adapt_tool(member, context, change)));
    });
}

/// Whether the profile removes `strict: true` from any of `tools`.
pub(super) fn omits_strict(tools: &[Arc<Tool>], context: &RenderContext) -> bool {
    let is_strict = |tool: &Arc<Tool>| {
        tool.json.bytes().contains_str(r#""strict""#)
            && ["strict", "function.strict"]
                .iter()
                .any(|path| tool.json.get_path(path).and_then(|entry| entry.deserialize_as()) == Some(true))
    };
    context.rules.wire.schema_quirks.contains(&SchemaQuirk::NoStrict) && tools.iter().any(is_strict)
}

/// Returns the name under which a translated request declares the client's tool `name`.
pub(super) fn find_upstream_name(tools: &[Arc<Tool>], name: &str) -> Option<String> {
    let same_name = tools.iter().filter(|tool| tool.name == name);
    let mut functions = same_name.chain(tools).flat_map(|tool| read::list_functions(tool).unwrap_or_default());
    functions.find(|function| function.declaration.name == name).map(|function| function.name)
}

/// Restricts calls to the tools named in `allowed`. `late_tools` are those that prompt updates added.
pub(super) fn restrict_tools(
    allowed: &[String],
    (tools, late_tools): (&[Arc<Tool>], &[Arc<Tool>]),
    context: &RenderContext,
    declarations: &mut Vec<UpstreamTool>,
    fields: &mut Object,
) -> Result<(), UnsupportedFeatureError> {
    let client_choice = fields.get_non_empty("tool_choice");
    let is_required = match client_choice.map_or(Some(ToolChoice::Auto), ToolChoice::read) {
        // The client's own choice is already more restrictive.
        _ if client_choice.and_then(ToolChoice::read_allowed_names).is_some() => return Ok(()),
        None | Some(ToolChoice::None | ToolChoice::Named(_)) => return Ok(()),
        Some(choice) => choice == ToolChoice::Required,
    };
    let is_allowed = |tools: &[Arc<Tool>], entry: &UpstreamTool| allowed.contains(&tools[entry.source_index].name);
    if allowed.is_empty() {
        fields.set("tool_choice", write::write_tool_choice(context.dialect, &ToolChoice::None));
        return Ok(());
    }
    if context.rules.allowed_tools {
        let added = render_tools(late_tools, context)?.into_iter().filter(|entry| is_allowed(late_tools, entry));
        let subset = declarations.iter().filter(|entry| is_allowed(tools, entry)).cloned().chain(added);
        if let Some(choice) = write::write_allowed_tools(context.dialect, is_required, subset.map(|entry| entry.json)) {
            fields.set("tool_choice", choice);
            return Ok(());
        }
    }
    declarations.retain(|entry| is_allowed(tools, entry));
    Ok(())
}
