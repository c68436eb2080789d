//! Redacts credentials in a request's top-level fields and tool definitions before they are stored or displayed.

use std::sync::Arc;

use super::{Digest, MessageMetadata, RequestField, RequestFieldValue, Serialization, Tool, WireMessage};
use crate::json::{Json, Object};

const REDACTED: Json = Json::from_static(r#""[redacted]""#);

/// Suffixes of the member names that hold credentials, in lower case and without punctuation.
const CREDENTIAL_SUFFIXES: &[&str] = &[
    "accesskeyid",
    "apikeys",
    "auth",
    "authentication",
    "authorization",
    "bearer",
    "connectionstring",
    "cookie",
    "credential",
    "credentials",
    "headers",
    "jwt",
    "key",
    "passphrase",
    "passwd",
    "password",
    "pwd",
    "secret",
    "secrets",
    "token",
];

/// Suffixes of ordinary settings that would otherwise match `CREDENTIAL_SUFFIXES`.
const NON_CREDENTIAL_SUFFIXES: &[&str] = &[
    "cachekey",
    "idempotencykey",
    "bostoken",
    "eostoken",
    "padtoken",
    "septoken",
    "stoptoken",
    "endtoken",
    "starttoken",
];

/// Suffixes of the member names under which requests put a JSON Schema. They also name other values,
/// such as `data_sources[].parameters`, so the value's shape is checked too.
const SCHEMA_SUFFIXES: &[&str] = &["schema", "parameters", "guidedjson", "format"];

const SCHEMA_TYPES: &[&str] = &["object", "array", "string", "number", "integer", "boolean", "null"];

/// Schema keywords whose value maps property or definition names to subschemas.
const SCHEMA_MAP_KEYWORDS: &[&str] = &["properties", "patternProperties", "$defs", "definitions"];

/// Other keywords that identify an object as a schema.
const SCHEMA_KEYWORDS: &[&str] = &["$schema", "$ref", "anyOf", "oneOf", "allOf"];

const URL_SUFFIXES: &[&str] = &["url", "uri", "dsn", "apibase", "endpoint"];

/// Hosted MCP servers put the credential in a URL path segment. A segment of this length or more is treated as one.
const MIN_PATH_TOKEN_BYTES: usize = 20;

/// The number of `/`-separated parts before the path in `scheme://authority/path`.
const URL_PARTS_BEFORE_PATH: usize = 3;

/// Returns `field` with its credentials redacted.
pub fn redact_field(field: &RequestField) -> RequestField {
    match &field.value {
        RequestFieldValue::Json(value) => RequestField {
            key: field.key.clone(),
            value: RequestFieldValue::Json(redact_member(&field.key, value).unwrap_or_else(|| value.clone())),
        },
        _ => field.clone(),
    }
}

pub fn contains_credential(json: &Json) -> bool {
    redact_value(json).is_some()
}

/// Returns the JSON of `tool` with its credentials redacted.
pub fn redact_tool(tool: &Tool) -> Json {
    let redacted = if tool.has_credential { redact_value(&tool.json) } else { None };
    redacted.unwrap_or_else(|| tool.json.clone())
}

/// Returns a copy of `message` without the credentials of the hosted tools that it declares, or `None` if it has
/// none. The copy has another canonical hash, so that no repair sends it in place of the client's message.
pub fn redact_message(message: &WireMessage) -> Option<Arc<WireMessage>> {
    let json = redact_items(&message.to_json())?;
    let canonical_hash = message.metadata.canonical_hash.chain_with(Digest::from_parts(&[REDACTED.bytes()]));
    let metadata = MessageMetadata { canonical_hash, ..message.metadata.clone() };
    Some(Arc::new(WireMessage { dialect: message.dialect, serialization: Serialization::Full(json), metadata }))
}

/// Whether `message` is a redacted copy, which no longer has the credentials that the upstream needs.
pub fn is_redacted_message(message: &WireMessage) -> bool {
    redact_message(message).is_some_and(|redacted| redacted.to_json() == message.to_json())
}

/// Redacts the hosted tools in the input items of a request `body`. A body without credentials keeps its bytes.
pub fn redact_input_items(body: Vec<u8>) -> Vec<u8> {
    let mut fields = Json::from_validated(body.clone()).to_object();
    let Some(items) = fields.get("input").and_then(redact_items) else { return body };
    fields.set("input", items);
    Json::from(fields).bytes().to_vec()
}

/// Redacts the hosted tools in an array of input items, such as `additional_tools` and `tool_search_output`. Returns
/// `None` if they have no credential.
fn redact_items(items: &Json) -> Option<Json> {
    // Quotes inside a string are escaped, so this skips nearly every other item without parsing it.
    memchr::memmem::find(items.bytes(), br#""tools""#)?;
    let redact_hosted_tool = |tool: &Json| {
        let tool_type = tool.get_path("type")?;
        if tool_type.equals_str("function") || tool_type.equals_str("custom") { None } else { redact_value(tool) }
    };
    redact_elements(items, |item| {
        let mut members = item.to_object();
        let tools = redact_elements(members.get("tools")?, redact_hosted_tool)?;
        members.set("tools", tools);
        Some(members.into())
    })
}

/// Applies `redact` to each element of `array`. Returns `None` if it returns `None` for all of them.
fn redact_elements(array: &Json, redact: impl Fn(&Json) -> Option<Json>) -> Option<Json> {
    let elements = array.to_elements();
    let redacted: Vec<_> = elements.iter().map(redact).collect();
    let is_changed = redacted.iter().any(Option::is_some);
    let merged = redacted.into_iter().zip(elements).map(|(redacted, original)| redacted.unwrap_or(original));
    is_changed.then(|| Json::from_elements(merged))
}

/// Whether `name` ends in one of `suffixes`, ignoring case, punctuation and a trailing number as in `API_KEY_2`.
fn has_name_suffix(name: &Json, suffixes: &[&str]) -> bool {
    let name = name.to_text().unwrap_or_default().replace(|c: char| !c.is_ascii_alphanumeric(), "").to_lowercase();
    let name = name.trim_end_matches(|c: char| c.is_ascii_digit());
    suffixes.iter().any(|suffix| name.ends_with(suffix))
}

fn is_credential_name(name: &Json) -> bool {
    has_name_suffix(name, CREDENTIAL_SUFFIXES) && !has_name_suffix(name, NON_CREDENTIAL_SUFFIXES)
}

/// Whether the string `value` is a URL with a password, as in `scheme://user:password@host`.
fn has_url_password(value: &Json) -> bool {
    let text = value.inner_bytes();
    memchr::memchr(b'@', text).is_some()
        && value.to_text().is_some_and(|text| {
            let Some((scheme, rest)) = text.split_once("://") else { return false };
            let authority = rest.split(['/', ' ']).next().unwrap_or_default();
            !scheme.contains(char::is_whitespace)
                && authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
        })
}

/// Returns the redacted `value` of the object member `key`, or `None` if it contains no credential.
fn redact_member(key: &Json, value: &Json) -> Option<Json> {
    let has_suffix = |suffixes: &[&str]| has_name_suffix(key, suffixes);
    if is_credential_name(key) {
        let can_contain_text = value.is_string() || value.is_object() || value.is_array();
        return (can_contain_text && !value.is_null_or_empty()).then_some(REDACTED);
    }
    if has_suffix(URL_SUFFIXES) && value.is_string() {
        let url = value.inner_bytes();
        let mut path_segments = url.split(|&byte| byte == b'/').skip(URL_PARTS_BEFORE_PATH);
        let has_token = path_segments.any(|segment| segment.len() >= MIN_PATH_TOKEN_BYTES);
        return (has_token || url.iter().any(|byte| matches!(byte, b'@' | b'?'))).then_some(REDACTED);
    }
    // In a schema, `password` is the name of a property, and its value is not a credential.
    let is_exempt = (has_suffix(SCHEMA_SUFFIXES) && is_json_schema(value))
        || (key.equals_str("properties") && is_schema_map(value));
    if is_exempt { None } else { redact_value(value) }
}

fn is_json_schema(value: &Json) -> bool {
    let is_type_name = |name: &Json| name.to_text().is_some_and(|name| SCHEMA_TYPES.contains(&&*name.to_lowercase()));
    let members = value.to_object();
    // No schema keyword is named like a credential.
    !members.iter().any(|(keyword, _)| is_credential_name(keyword))
        && members.iter().any(|(keyword, argument)| {
            let is_one_of = |keywords: &[&str]| keywords.iter().any(|name| keyword.equals_str(name));
            if keyword.equals_str("type") {
                is_type_name(argument) || argument.to_elements().iter().any(is_type_name)
            } else {
                is_one_of(SCHEMA_KEYWORDS) || (is_one_of(SCHEMA_MAP_KEYWORDS) && is_schema_map(argument))
            }
        })
}

/// Whether `value` is a non-empty object whose members are all schemas.
fn is_schema_map(value: &Json) -> bool {
    let members = value.to_object();
    members.iter().next().is_some() && members.iter().all(|(_, member)| is_json_schema(member))
}

/// Returns `value` with its credentials redacted, or `None` if it has none, so that it keeps its original bytes.
fn redact_value(value: &Json) -> Option<Json> {
    if value.is_string() {
        return has_url_password(value).then_some(REDACTED);
    }
    if value.is_array() {
        return redact_elements(value, redact_value);
    }
    let members = value.to_object();
    // In a search filter or a list of headers, `key` or `name` is the name of `value`.
    let is_pair = members.get("value").is_some() || members.get("match").is_some();
    let value_name = members.get("key").or(members.get("name")).filter(|name| is_credential_name(name));
    let mut is_changed = false;
    let redacted_members = members.iter().map(|(name, member)| {
        let redacted = match value_name {
            _ if is_pair && name.equals_str("key") => None,
            Some(value_name) if name.equals_str("value") => redact_member(value_name, member),
            _ => redact_member(name, member),
        };
        is_changed |= redacted.is_some();
        (name.clone(), redacted.unwrap_or_else(|| member.clone()))
    });
    let result: Json = redacted_members.collect::<Object>().into();
    is_changed.then_some(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redact_body(body: &'static str) -> Option<String> {
        redact_value(&Json::from_static(body)).map(|json| json.to_source().into_owned())
    }

    #[test]
    fn credentials_are_redacted_at_any_depth_and_in_any_spelling() {
        for body in [
            r#"{"api_key":"hush"}"#,
            r#"{"apiKey":"hush"}"#,
            r#"{"\u0061ws_secret_access_key":"hush"}"#,
            r#"{"extra_headers":{"X-Anything":"hush"}}"#,
            r#"{"mcp_servers":[{"name":"wiki","authorization_token":"hush"}]}"#,
            r#"{"type":"mcp","server_url":"https://wiki.example/mcp?key=hush"}"#,
            r#"{"extra_body":{"vertex_credentials":{"private":"hush"}}}"#,
            r#"{"metadata":{"github_token":"hush","litellm_key":"hush"}}"#,
            r#"{"environment":{"network_policy":{"domain_secrets":[{"value":"hush"}]}}}"#,
            r#"{"server_url":"https://wiki.example/s/hush0123456789abcdefgh/mcp"}"#,
            r#"{"data_sources":[{"parameters":{"authentication":{"type":"api_key","key":"hush"}}}]}"#,
            r#"{"dataSources":[{"parameters":{"indexName":"docs","key":"hush","embeddingKey":"hush"}}]}"#,
            r#"{"data_sources":[{"parameters":{"connection_string":"mongodb://app:hush@db.example"}}]}"#,
            r#"{"plugins":[{"properties":{"password":"hush"},"schema":{"api_key":"hush"}}]}"#,
            r#"{"parameters":{"type":"search","properties":{"login":{"token":"hush"}}}}"#,
            r#"{"vector_store":{"uri":"postgres://app:hush@db.example/docs"}}"#,
            r#"{"plugin":{"auth":"hush","jwt":"hush","bearer":"hush","pwd":"hush","OPENAI_API_KEY_2":"hush"}}"#,
            r#"{"webhooks":["https://app:hush@hooks.example/done"]}"#,
            r#"{"extra":[{"name":"Authorization","value":"Bearer hush"},{"key":"x-api-key","value":"hush"}]}"#,
            r#"{"parameters":{"type":"object","api_key":"hush"}}"#,
        ] {
            assert!(!redact_body(body).expect(body).contains("hush"), "{body}");
        }
    }

    #[test]
    fn values_that_only_resemble_credentials_are_kept() {
        let body = r#"{"max_tokens": 5, "eos_token": "</s>", "prompt_cache_key": "a", "api_key": null,
            "response_format": {"json_schema": {"schema": {"properties": {"password": {"type": "string"}}}}}}"#;
        assert_eq!(redact_body(body), None);
        for schema_field in [
            r#"{"functions":[{"parameters":{"type":"object","properties":{"token":{"description":"A token."}}}}]}"#,
            r##"{"text":{"format":{"schema":{"$ref":"#/$defs/secret","$defs":{"secret":{"enum":["a"]}}}}}}"##,
            r#"{"structured_outputs":{"json":{"properties":{"api_key":{"type":["string","null"]}}}}}"#,
            r#"{"filters":{"type":"eq","key":"region","value":"north"}}"#,
            r#"{"documents":[{"text":"See https://wiki.example or write to: ann@example.com"}]}"#,
        ] {
            assert_eq!(redact_body(schema_field), None, "{schema_field}");
        }
    }
}
