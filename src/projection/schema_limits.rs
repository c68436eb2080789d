//! Adapts tool schemas and response schemas to an upstream's requirements.
//!
//! A schema that the client marked as strict is a guarantee, so it gets only the rewrites that keep its meaning.
//! In any other schema, a constraint that the upstream refuses moves to the description, where the model reads it.

use super::context::RenderContext;
use super::pattern;
use crate::dialect::edit::{edit_each, edit_member, edit_object};
use crate::dialect::write::BLANK_LINE;
use crate::json::{Json, Object};
use crate::transcript::Requirement;

const SCHEMA_REQUIREMENTS: [Requirement; 6] = [
    Requirement::SchemaProperties,
    Requirement::SchemaItems,
    Requirement::NoUnicodeClasses,
    Requirement::NoLookaround,
    Requirement::NoPatterns,
    Requirement::GrammarSubset,
];

/// The keywords that [`Requirement::GrammarSubset`] excludes, whatever their value.
const NON_GRAMMAR_KEYWORDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength \
    pattern maxItems uniqueItems prefixItems contains minContains maxContains unevaluatedItems minProperties \
    maxProperties propertyNames unevaluatedProperties dependentRequired dependentSchemas not if then else";
const GRAMMAR_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];

/// The keywords whose value is a schema or a list of schemas.
const SUBSCHEMA_KEYWORDS: &str =
    "items prefixItems contains additionalProperties propertyNames anyOf oneOf allOf not if then else";

/// What an adaptation did to a schema. A later variant includes the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SchemaChange {
    #[default]
    None,
    Rewritten,
    /// A constraint is now only described, and no longer enforced.
    Loosened,
}

#[derive(Clone, Copy)]
pub(super) struct SchemaUse {
    /// The client asked for output that is guaranteed to match.
    pub is_strict: bool,
    /// The upstream compiles the schema to a grammar.
    pub is_enforced: bool,
}

struct SchemaAdapter<'a> {
    context: &'a RenderContext<'a>,
    may_loosen: bool,
    needs_grammar_subset: bool,
    may_close_objects: bool,
    is_loosened: bool,
    /// Some object's properties are declared in several schemas, which would contradict each other if closed.
    has_split_object: bool,
}

/// Adapts the schema under `key` in `parent`, if there is one.
pub(super) fn adapt_member(parent: &mut Object, key: &str, usage: SchemaUse, context: &RenderContext) -> SchemaChange {
    let has_requirements = SCHEMA_REQUIREMENTS.into_iter().any(|requirement| context.requires(requirement));
    let Some(original) = parent.get(key).filter(|_| has_requirements) else { return SchemaChange::None };
    let mut adapter = SchemaAdapter {
        context,
        may_loosen: !usage.is_strict || context.rules.wire.loosen_strict_schemas,
        needs_grammar_subset: context.has_learned(Requirement::GrammarSubset)
            || (usage.is_enforced && context.requires(Requirement::GrammarSubset)),
        may_close_objects: true,
        is_loosened: false,
        has_split_object: false,
    };
    let mut schema = adapter.adapt_root(original);
    if adapter.has_split_object {
        // A `$ref` can name any schema as a part of that object, so none is closed.
        adapter = SchemaAdapter { may_close_objects: false, is_loosened: false, ..adapter };
        schema = adapter.adapt_root(original);
    }
    let has_changed = schema != *original;
    parent.set(key, schema);
    match (has_changed, adapter.is_loosened) {
        (false, _) => SchemaChange::None,
        (true, false) => SchemaChange::Rewritten,
        (true, true) => SchemaChange::Loosened,
    }
}

impl SchemaAdapter<'_> {
    fn adapt_root(&mut self, original: &Json) -> Json {
        let mut schema = original.clone();
        edit_object(&mut schema, |root| {
            if self.context.has_learned(Requirement::SchemaProperties) && root.get("type").is_none() {
                root.set("type", "object");
            }
            self.adapt_recursively(root);
        });
        schema
    }

    fn adapt_recursively(&mut self, schema: &mut Object) {
        for (requirement, type_name, key) in
            [(Requirement::SchemaProperties, "object", "properties"), (Requirement::SchemaItems, "array", "items")]
        {
            let is_missing = schema.get(key).is_none_or(Json::is_null);
            if is_missing && self.context.requires(requirement) && allows_type(schema, type_name) {
                schema.set(key, Object::new());
            }
        }
        let mut removed = Object::new();
        self.adapt_pattern(schema, &mut removed);
        if self.needs_grammar_subset && self.may_loosen {
            self.has_split_object |= is_split_object(schema);
            self.is_loosened |= relax_one_of(schema);
            reduce_to_grammar_subset(schema, &mut removed);
            if self.may_close_objects {
                close_object(schema, &mut removed);
            }
        }
        for key in SUBSCHEMA_KEYWORDS.split(' ') {
            self.adapt_subschemas(schema, key, &mut removed);
        }
        if !removed.is_empty() {
            self.is_loosened = true;
            let constraints = Json::from_value(&Json::from(removed).to_source());
            let texts = schema.get_non_empty("description").into_iter().chain([&constraints]);
            schema.set("description", Json::join_strings(texts, BLANK_LINE));
        }
        for key in ["properties", "patternProperties", "$defs", "definitions"] {
            edit_member(schema, key, |named| {
                let adapt_entry = |(name, subschema): (&Json, &Json)| {
                    let mut subschema = subschema.clone();
                    edit_object(&mut subschema, |subschema| self.adapt_recursively(subschema));
                    (name.clone(), subschema)
                };
                *named = named.iter().map(adapt_entry).collect();
            });
        }
    }

    /// Adapts the schema or schemas under `key`. Under `not`, `if` and `oneOf`, a looser subschema would make `schema`
    /// reject valid values, so that keyword is loosened too.
    fn adapt_subschemas(&mut self, schema: &mut Object, key: &str, removed: &mut Object) {
        let Some(original) = schema.get(key).cloned() else { return };
        let was_loosened = std::mem::take(&mut self.is_loosened);
        edit_member(schema, key, |subschema| self.adapt_recursively(subschema));
        edit_each(schema, key, |subschema| self.adapt_recursively(subschema));
        if self.is_loosened && (matches!(key, "not" | "if") || (key == "oneOf" && !relax_one_of(schema))) {
            schema.set(key, original);
            move_keyword(schema, key, removed);
            if key == "if" {
                move_keyword(schema, "then", removed);
                move_keyword(schema, "else", removed);
            }
        }
        self.is_loosened |= was_loosened;
    }

    fn adapt_pattern(&self, schema: &mut Object, removed: &mut Object) {
        let Some(source) = schema.get_text("pattern").map(String::from) else { return };
        let is_refused = self.context.requires(Requirement::NoPatterns)
            || (self.context.requires(Requirement::NoLookaround) && pattern::has_lookaround(&source));
        let replacement = match is_refused {
            true => None,
            false if self.context.requires(Requirement::NoUnicodeClasses) => pattern::expand_unicode_classes(&source),
            false => return,
        };
        match replacement {
            Some(replacement) if replacement != source => schema.set("pattern", replacement.as_str()),
            None if self.may_loosen => move_keyword(schema, "pattern", removed),
            _ => {}
        }
    }
}

fn allows_type(schema: &Object, type_name: &str) -> bool {
    let is_match = |declared: &Json| declared.equals_str(type_name);
    schema.get("type").is_some_and(|declared| is_match(declared) || declared.to_elements().iter().any(is_match))
}

fn move_keyword(schema: &mut Object, key: &str, removed: &mut Object) {
    if let Some(value) = schema.remove(key) {
        removed.set(key, value);
    }
}

/// Renames `oneOf` to `anyOf`, unless `schema` has both. Returns whether it did.
fn relax_one_of(schema: &mut Object) -> bool {
    let can_rename = schema.get("oneOf").is_some() && schema.get("anyOf").is_none();
    if can_rename {
        schema.rename("oneOf", "anyOf");
    }
    can_rename
}

fn reduce_to_grammar_subset(schema: &mut Object, removed: &mut Object) {
    // Without `prefixItems`, `items` would apply to the leading elements too.
    if schema.get("prefixItems").is_some() && schema.get_non_empty("items").is_some() {
        move_keyword(schema, "items", removed);
    }
    for key in NON_GRAMMAR_KEYWORDS.split(' ') {
        move_keyword(schema, key, removed);
    }
    if schema.get_text("format").is_some_and(|format| !GRAMMAR_FORMATS.contains(&&*format)) {
        move_keyword(schema, "format", removed);
    }
    if schema.get("minItems").and_then(Json::deserialize_as::<f64>).is_some_and(|count| count > 1.0) {
        move_keyword(schema, "minItems", removed);
    }
}

/// Whether more than one of the schemas that apply together with `schema` can declare properties.
fn is_split_object(schema: &Object) -> bool {
    let may_declare_properties = |branch: &&Json| {
        let branch = branch.to_object();
        ["properties", "$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| branch.get_non_empty(key).is_some())
    };
    let count_branches = |key: &str| {
        schema.get(key).map(Json::to_elements).unwrap_or_default().iter().filter(may_declare_properties).count()
    };
    let own_count = ["properties", "$ref"].iter().filter(|key| schema.get_non_empty(key).is_some()).count();
    let conditional_count =
        ["then", "else"].iter().filter_map(|key| schema.get(key)).filter(may_declare_properties).count();
    let alternative_counts = [count_branches("anyOf"), count_branches("oneOf"), conditional_count];
    own_count + count_branches("allOf") + alternative_counts.iter().filter(|count| **count > 0).count() > 1
}

/// Sets `additionalProperties: false`, unless `schema` asks for keys that it does not declare. Such an object stays
/// open, and the upstream's refusal is relayed.
fn close_object(schema: &mut Object, removed: &mut Object) {
    let Some(properties) = schema.get_non_empty("properties").map(Json::to_object) else { return };
    let is_undeclared = |name: &Json| name.to_text().is_some_and(|name| properties.get(&name).is_none());
    let has_undeclared_keys = schema.get_non_empty("patternProperties").is_some()
        || schema.get_non_empty("additionalProperties").is_some_and(Json::is_object)
        || schema.get("required").is_some_and(|names| names.to_elements().iter().any(is_undeclared));
    let is_closed = schema.get("additionalProperties").and_then(Json::deserialize_as) == Some(false);
    if !has_undeclared_keys && !is_closed {
        move_keyword(schema, "additionalProperties", removed);
        schema.set("additionalProperties", Json::from_value(&false));
    }
}

/// Adapts the response schema in the upstream request's `fields`. `is_strict` is the client's setting.
pub(super) fn adapt_response_format(fields: &mut Object, is_strict: bool, context: &RenderContext) -> SchemaChange {
    let mut change = SchemaChange::None;
    let mut adapt_format = |format: &mut Object| {
        change = change.max(adapt_member(format, "schema", SchemaUse { is_strict, is_enforced: true }, context));
    };
    for (outer_key, key) in [("response_format", "json_schema"), ("text", "format"), ("output_config", "format")] {
        edit_member(fields, outer_key, |outer| edit_member(outer, key, &mut adapt_format));
    }
    edit_member(fields, "output_format", adapt_format);
    change
}
