//! The parts of tool definitions and tool choices that several dialects write alike.

use super::settings::ToolChoice;
use crate::dialect::{FunctionDefinition, new_typed_object};
use crate::json::{Json, Object};
use crate::transcript::Dialect;

/// Appends the name and description of `function` to `object`.
pub fn add_name_and_description(object: Object, function: &FunctionDefinition) -> Object {
    object.with("name", function.name.as_str()).with_optional("description", function.description.as_ref())
}

/// Returns the parameter schema of `function`, or the schema of an empty object if it has none.
pub fn get_parameter_schema(function: &FunctionDefinition) -> Json {
    let parameters = function.parameters.clone().filter(|schema| !schema.is_null_or_empty());
    parameters.unwrap_or(Json::from_static(r#"{"type":"object","properties":{}}"#))
}

/// Writes `choice` in OpenAI's form. `write_named` builds the dialect's reference to one function.
pub fn write_openai_tool_choice(choice: &ToolChoice, write_named: impl FnOnce(&str) -> Object) -> Json {
    match choice {
        ToolChoice::Auto => "auto".into(),
        ToolChoice::None => "none".into(),
        ToolChoice::Required => "required".into(),
        ToolChoice::Named(name) => write_named(name).into(),
    }
}

/// Writes a `tool_choice` that allows only `tools`, which are definitions in `dialect`. Returns `None` if the dialect
/// cannot express that.
pub fn write_allowed_tools(dialect: Dialect, is_required: bool, tools: impl Iterator<Item = Json>) -> Option<Json> {
    let mode = if is_required { "required" } else { "auto" };
    dialect.format().write_allowed_tools(mode, Json::from_elements(tools.map(to_tool_reference)))
}

fn to_tool_reference(tool: Json) -> Json {
    let mut tool = tool.to_object();
    let tool_type = tool.get_text("type").unwrap_or_default().into_owned();
    match tool.get(&tool_type).and_then(|definition| definition.get_path("name")) {
        Some(name) => tool = new_typed_object(&tool_type).with(&tool_type, Object::new().with("name", name)),
        None => {
            tool.retain(|key, _| ["type", "name", "server_label"].iter().any(|allowed_key| key.equals_str(allowed_key)))
        }
    }
    tool.into()
}
