//! Parses tool definitions, and converts them to plain functions.

use bstr::ByteSlice;

use super::blocks::CallRef;
use super::breakpoints::is_breakpoint_key;
use super::canonical::{CanonicalWriter, sort_members};
use crate::dialect::{FunctionDefinition, ToolDeclaration, UnsupportedFeatureError};
use crate::json::{Json, Node, Object};
use crate::transcript::{Dialect, Digest, RenderCache, Tool, redaction};

/// The only parameter of the function that represents a free-form tool.
pub(super) const FREE_FORM_PARAMETER: &str = "input";

const FREE_FORM_SCHEMA: Json = Json::from_static(
    r#"{"type":"object","properties":{"input":{"type":"string"}},"required":["input"],"additionalProperties":false}"#,
);

const MAX_NAME_LEN: usize = 64;

impl Tool {
    pub fn is_namespace(&self) -> bool {
        const TYPE: &str = "namespace";
        self.json.bytes().contains_str(TYPE) && self.json.get_path("type").is_some_and(|kind| kind.equals_str(TYPE))
    }

    /// Returns whether the tool has `defer_loading`, which keeps it out of the prefix until a message references it.
    pub fn is_deferred(&self) -> bool {
        const KEY: &str = "defer_loading";
        self.dialect.spec().has_deferred_tools
            && self.json.bytes().contains_str(KEY)
            && self.json.get_path(KEY).and_then(|flag| flag.deserialize_as()) == Some(true)
    }
}

/// Builds a tool from `json`, which has no breakpoints. `node` is its parsed form.
pub(super) fn build_tool(dialect: Dialect, json: Json, node: &Node) -> Tool {
    let mut writer = CanonicalWriter::for_schemas(node.raw().len());
    writer.write_raw(<&str>::from(dialect).as_bytes());
    if node.is_object() {
        // Breakpoint keys with a null value are not extracted, so they are filtered here.
        writer.write_object(
            &sort_members(node).into_iter().filter(|member| !is_breakpoint_key(member)).collect::<Vec<_>>(),
        );
    } else {
        writer.write_value(node);
    }
    let definition = node.get_non_empty("function").or_else(|| node.get_non_empty("custom")).unwrap_or(node);
    let name = decode_string(definition.get_non_empty_string("name").or_else(|| node.get_non_empty_string("type")));
    // A function definition is input for the model, but a hosted tool's is provider configuration and may hold
    // credentials.
    let is_function = matches!(&*node.get_canonical_text("type"), b"" | b"function" | b"custom");
    let has_auth_field = ["authorization", "authorization_token", "headers"].iter().any(|key| node.get(key).is_some());
    let has_credential = (!is_function || has_auth_field) && redaction::contains_credential(&json);
    Tool { dialect, json, name, canonical_hash: writer.digest(), has_credential, render_cache: RenderCache::default() }
}

fn decode_string(string: Option<&Node>) -> String {
    String::from_utf8_lossy(&string.and_then(Node::to_text_bytes).unwrap_or_default()).into_owned()
}

pub(super) fn get_flat_call_name(call: &CallRef) -> String {
    flatten_name(call.namespace.map(|namespace| decode_string(Some(namespace))).as_deref(), &decode_string(call.name))
}

/// Returns a name that is valid in every dialect: up to 64 letters, digits, `_` and `-`. A name that had to be
/// changed ends in a hash, which keeps it unique.
pub fn flatten_name(namespace: Option<&str>, name: &str) -> String {
    let full = namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}__{name}"));
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '-');
    if (1..=MAX_NAME_LEN).contains(&full.len()) && full.chars().all(is_allowed) {
        return full;
    }
    let hash = format!("_{:.8}", Digest::from_parts(&[full.as_bytes()]).to_string());
    let sanitized = full
        .chars()
        .take(MAX_NAME_LEN - hash.len())
        .map(|character| if is_allowed(character) { character } else { '_' });
    sanitized.chain(hash.chars()).collect()
}

/// Converts `tool` to one function, or to several if it is a namespace.
pub fn list_functions(tool: &Tool) -> Result<Vec<FunctionDefinition>, UnsupportedFeatureError> {
    let entry = tool.json.to_object();
    if entry.get_text("type").as_deref() != Some("namespace") {
        return Ok(vec![convert_function(tool.dialect, None, &entry)?]);
    }
    let members = entry.get("tools").map(Json::to_elements).unwrap_or_default();
    let members = members.iter().map(|member| convert_function(tool.dialect, Some(&tool.name), &member.to_object()));
    let mut functions = members.collect::<Result<Vec<_>, _>>()?;
    // Functions have no field for the namespace's description, so it is added to the first one.
    if let Some(first) = functions.first_mut() {
        first.description = join_paragraphs([entry.get_non_empty("description").cloned(), first.description.take()]);
    }
    Ok(functions)
}

fn convert_function(
    dialect: Dialect,
    namespace: Option<&str>,
    entry: &Object,
) -> Result<FunctionDefinition, UnsupportedFeatureError> {
    let kind = entry.get_text("type").unwrap_or("function".into());
    let nested = entry.get_non_empty(&kind).map(Json::to_object);
    let definition = nested.as_ref().unwrap_or(entry);
    let name = match (&*kind, definition.get_text("name")) {
        ("function" | "custom", Some(name)) => name.into_owned(),
        ("function" | "custom", None) => return Err(UnsupportedFeatureError("a tool without a name".into())),
        (_, Some(name)) => return Err(UnsupportedFeatureError(format!("the built-in tool `{name}` (`{kind}`)"))),
        (_, None) => return Err(UnsupportedFeatureError(format!("the built-in tool `{kind}`"))),
    };
    let is_free_form = kind == "custom" && dialect.spec().has_free_form_tools;
    let schema =
        || definition.get("parameters").or(definition.get("input_schema")).filter(|schema| !schema.is_null()).cloned();
    Ok(FunctionDefinition {
        name: flatten_name(namespace, &name),
        description: join_paragraphs([
            definition.get_non_empty("description").cloned(),
            describe_grammar(definition).filter(|_| is_free_form),
        ]),
        parameters: if is_free_form { Some(FREE_FORM_SCHEMA) } else { schema() },
        strict: definition.get("strict").and_then(Json::deserialize_as),
        declaration: ToolDeclaration { namespace: namespace.map(str::to_owned), name, is_free_form },
    })
}

/// Describes a free-form tool's grammar as text for the model.
fn describe_grammar(definition: &Object) -> Option<Json> {
    let format = definition.get("format")?.to_object();
    let grammar = format.get("grammar").map_or(format.clone(), Json::to_object);
    let syntax = grammar.get_text("syntax").map(|syntax| format!("{syntax} ")).unwrap_or_default();
    let introduction = Json::from_value(&format!("`{FREE_FORM_PARAMETER}` must follow this {syntax}grammar:"));
    Some(Json::join_strings([&introduction, grammar.get_non_empty("definition")?], "\n"))
}

fn join_paragraphs(texts: [Option<Json>; 2]) -> Option<Json> {
    texts.into_iter().flatten().reduce(|first, second| Json::join_strings([&first, &second], "\n\n"))
}
