//! Validation of tool names and schemas, for all dialects.

use serde_json::Value;

use super::rules::{Rules, ValidationResult, Violation};
use super::{as_array, as_str, get_keys};

const MAX_TOOL_NAME_LENGTH: usize = 64;

/// Validates `function`, whose schema is at `schema_key`, and returns its name.
pub fn validate_tool(rules: &Rules, index: usize, function: &Value, schema_key: &str) -> ValidationResult<String> {
    let (name, schema) = (as_str(&function["name"]), &function[schema_key]);
    rules.require(!name.is_empty(), format_args!("Missing required parameter: 'tools[{index}].name'."))?;
    let reject_if = |present, violation, path: &str| rules.reject_if(present, violation, &[&index, &name, &path]);
    let is_valid_name =
        name.len() <= MAX_TOOL_NAME_LENGTH && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    reject_if(!is_valid_name, Violation::ToolName, "")?;
    reject_if(function.get("strict").is_some(), Violation::Strict, "")?;
    reject_if(has_any_keyword(schema, &["oneOf", "anyOf", "allOf"]), Violation::TopLevelUnion, "")?;

    let mut pending = vec![("root".to_owned(), schema)];
    while let Some((path, node)) = pending.pop() {
        reject_if(
            has_any_keyword(node, &["type"]) && has_any_keyword(node, &["$ref", "anyOf"]),
            Violation::TypeBesideRef,
            &path,
        )?;
        let is_closed = node["additionalProperties"] == false
            && get_keys(&node["properties"]).all(|key| as_array(&node["required"]).iter().any(|name| name == key));
        reject_if(
            function["strict"] == true && node["type"] == "object" && !is_closed,
            Violation::LooseStrictSchema,
            &path,
        )?;
        for group in ["properties", "$defs", "definitions"] {
            for key in get_keys(&node[group]) {
                let (path, child) = (format!("{path}.{group}.{key}"), &node[group][key]);
                reject_if(
                    !has_any_keyword(child, &["type", "$ref", "anyOf", "oneOf", "allOf"]),
                    Violation::UntypedProperty,
                    &path,
                )?;
                pending.push((path, child));
            }
        }
        for group in ["anyOf", "oneOf", "allOf"] {
            pending.extend(as_array(&node[group]).iter().map(|child| (format!("{path}.{group}"), child)));
        }
        pending.extend(node.get("items").map(|child| (format!("{path}.items"), child)));
    }
    Ok(name.to_owned())
}

fn has_any_keyword(node: &Value, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| node.get(keyword).is_some())
}
