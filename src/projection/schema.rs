//! Rewrites a tool's parameter schema for an upstream that supports only a subset of JSON Schema. Key order is
//! preserved, because it affects generation. The result accepts every value that the original accepts.

use crate::dialect::edit::{edit_each, edit_member, edit_object};
use crate::json::{Json, Object};
use crate::profile::SchemaQuirk;

const UNION_KEYWORDS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
const ALL_TYPES: [&str; 6] = ["string", "number", "boolean", "object", "array", "null"];

pub(super) fn adapt_schema(schema: &Json, quirks: &[SchemaQuirk]) -> Json {
    let mut schema = schema.clone();
    edit_object(&mut schema, |schema| {
        if quirks.iter().any(|quirk| matches!(quirk, SchemaQuirk::TypeRequired | SchemaQuirk::NoTypeBesideRef)) {
            adapt_recursively(schema, quirks);
        }
    });
    schema
}

fn adapt_recursively(schema: &mut Object, quirks: &[SchemaQuirk]) {
    if quirks.contains(&SchemaQuirk::NoTypeBesideRef)
        && (schema.get("$ref").is_some() || schema.get("anyOf").is_some())
        && let Some(declared_type) = schema.remove("type")
    {
        edit_each(schema, "anyOf", |branch| {
            if is_untyped(branch) {
                branch.set("type", &declared_type);
            }
        });
    }
    let adapt_nested = |schema: &mut Object| {
        if quirks.contains(&SchemaQuirk::TypeRequired) && is_untyped(schema) {
            add_type(schema);
        }
        adapt_recursively(schema, quirks);
    };
    for key in UNION_KEYWORDS.into_iter().chain(["prefixItems"]) {
        edit_each(schema, key, |branch| adapt_recursively(branch, quirks));
    }
    edit_member(schema, "items", adapt_nested);
    edit_member(schema, "additionalProperties", |value_schema| adapt_recursively(value_schema, quirks));
    for key in ["properties", "$defs", "definitions"] {
        edit_member(schema, key, |definitions| {
            let adapt_property = |(name, schema): (&Json, &Json)| {
                let mut schema = schema.clone();
                edit_object(&mut schema, adapt_nested);
                (name.clone(), schema)
            };
            *definitions = definitions.iter().map(adapt_property).collect();
        });
    }
}

fn is_untyped(schema: &Object) -> bool {
    UNION_KEYWORDS.iter().chain(&["type", "$ref"]).all(|key| schema.get(key).is_none())
}

/// Declares the types that `schema` allows. Only `enum` and `const` restrict them: `default`, `properties`
/// and `minimum` do not.
fn add_type(schema: &mut Object) {
    let values = schema.get("enum").map(Json::to_elements).or_else(|| Some(vec![schema.get("const")?.clone()]));
    let values = values.unwrap_or_default();
    let types: Vec<_> =
        ALL_TYPES.into_iter().filter(|name| values.iter().any(|value| get_type(value) == *name)).collect();
    // Beside `enum`, Kimi accepts a list of types only if it is one type and null. It accepts any other list only
    // in a schema whose other keys are annotations.
    match types[..] {
        [single_type] => schema.set("type", single_type),
        [_, "null"] => schema.set("type", Json::from_value(&types)),
        _ if schema.iter().all(|(key, _)| key.equals_str("description") || key.equals_str("title")) => {
            schema.set("type", Json::from_value(&ALL_TYPES));
        }
        _ => {
            let types = if types.is_empty() { &ALL_TYPES[..] } else { &types[..] };
            schema.set("anyOf", Json::from_elements(types.iter().map(|name| Object::new().with("type", *name).into())));
        }
    }
}

fn get_type(value: &Json) -> &'static str {
    match value.bytes().first() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// Merges the branches of each top-level union into one object schema. The union's source is appended to
/// `description`, so that the model still reads it.
pub(super) fn flatten_unions(schema: &mut Object) {
    for key in UNION_KEYWORDS {
        let Some(union) = schema.remove(key) else { continue };
        let mut properties = schema.get("properties").map(Json::to_object).unwrap_or_default();
        let branches = union.to_elements();
        let declared: Vec<_> =
            branches.iter().map(|value| value.get_path("properties").unwrap_or(Json::NULL).to_object()).collect();
        let is_open: Vec<_> = branches.iter().map(allows_undeclared_properties).collect();
        for (name, _) in declared.iter().flat_map(Object::iter) {
            let name = name.to_text().unwrap_or_default();
            if properties.get(&name).is_some() {
                continue;
            }
            let mut variants = Vec::new();
            for (branch, &is_open) in declared.iter().zip(&is_open) {
                // An alternative that leaves the property undeclared allows any value for it.
                let variant =
                    branch.get(&name).cloned().or((is_open && key != "allOf").then_some(Json::from_static("{}")));
                variants.extend(variant.filter(|variant| !variants.contains(variant)));
            }
            match &variants[..] {
                [single_variant] => properties.set(&name, single_variant),
                _ => properties.set(&name, Object::new().with("anyOf", Json::from_elements(variants))),
            }
        }
        // `unevaluatedProperties` would reject the properties that only a branch's `$ref` or nested union declares.
        schema.remove("unevaluatedProperties");
        let union_description = Json::from_value(&format!("The input must match {key}: {}", union.to_source()));
        schema.set("type", "object");
        schema.set("properties", properties);
        schema.set(
            "description",
            Json::join_strings(schema.get_non_empty("description").into_iter().chain([&union_description]), "\n"),
        );
    }
}

fn allows_undeclared_properties(schema: &Json) -> bool {
    schema.get_path("additionalProperties").and_then(|value| value.deserialize_as()) != Some(false)
        || schema.get_path("patternProperties").is_some()
}
