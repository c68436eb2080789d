//! Parses and validates the TOML of one profile.

use std::collections::BTreeMap;
use std::ops::Range;

use http::{HeaderName, Uri};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::constraints::{self, CONTRACT_PARAMETERS, MESSAGE_CONTRACT};
use super::layer::{self, GlobSet, RuleLayer};
use super::refusal::RefusalRule;
use super::{Diagnostic, GENERIC_PROFILE, LoginRules, ModelRules, NamedLifetime, ProfileMetadata};
use crate::transcript::Digest;

/// One parsed profile file, before it is merged with the profile that it extends.
pub(super) struct ProfileFile {
    extends: Option<Spanned<String>>,
    pub digest: Digest,
    pub metadata: ProfileMetadata,
    pub base_url: Option<String>,
    pub key_header: Option<String>,
    pub login: Option<LoginRules>,
    pub native_paths: Option<GlobSet>,
    pub hosts: GlobSet,
    pub layers: Vec<RuleLayer>,
    pub refusals: Vec<RefusalRule>,
}

/// The top-level keys that are not rules.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct ProfileHeader {
    /// The built-in profile to start from. The default is `generic`.
    #[schemars(with = "Option<String>")]
    extends: Option<Spanned<String>>,
    /// A one-line description of the profile.
    description: String,
    /// The URLs of the documentation that the rules are based on.
    source: Vec<String>,
    /// The date on which the rules were last checked against `source`.
    #[schemars(with = "Option<String>")]
    checked: Option<Spanned<toml::Value>>,
    /// The base URL of a hosted provider, without the endpoint path.
    base_url: Option<String>,
    /// Globs of the upstream hosts for which this built-in profile is selected.
    #[schemars(with = "Vec<String>")]
    hosts: GlobSet,
    /// The header that carries the API key, if it is not the dialect's default header.
    key_header: Option<String>,
    /// How the upstream treats the token of a login. It replaces the inherited table.
    login: Option<LoginRules>,
    /// Globs of the paths of the provider's own API that are not under `base_url`. A request for one is refused.
    #[schemars(with = "Option<Vec<String>>")]
    native_paths: Option<GlobSet>,
    /// Dotted names of inherited rules to reset to their defaults.
    #[schemars(with = "Vec<String>")]
    unset: Vec<Spanned<String>>,
    /// Rules for specific models. Every table that matches the model applies, in order.
    #[schemars(with = "Vec<TableSchema<ModelHeader>>")]
    model: Vec<IgnoredAny>,
    /// Error responses that refrain can act on. They are matched in order, before the inherited ones.
    refusal: Vec<RefusalRule>,
}

const PROFILE_HEADER_KEYS: &[&str] = &[
    "extends",
    "description",
    "source",
    "checked",
    "base_url",
    "hosts",
    "key_header",
    "login",
    "native_paths",
    "unset",
    "model",
    "refusal",
];

/// The keys of a `[[model]]` table that are not rules.
#[derive(Deserialize, JsonSchema)]
struct ModelHeader {
    /// Globs of model names, matched case-insensitively.
    #[serde(rename = "match")]
    #[schemars(with = "Vec<String>")]
    models: GlobSet,
    /// Dotted names of rules to reset to their defaults.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    unset: Vec<Spanned<String>>,
}

const MODEL_HEADER_KEYS: &[&str] = &["match", "unset"];

/// Describes a table with the header keys `H` and rules. Parsing reads the two apart, because `flatten` loses spans.
#[derive(JsonSchema)]
#[schemars(deny_unknown_fields, rename = "Model", description = "")]
#[expect(dead_code, reason = "only its schema is used")]
struct TableSchema<H> {
    #[schemars(flatten)]
    header: H,
    #[schemars(flatten)]
    rules: ModelRules,
}

/// Returns the JSON Schema of a profile, for editors.
pub fn generate_schema() -> Value {
    let mut schema = schemars::generate::SchemaSettings::draft07()
        .into_generator()
        .into_root_schema_for::<TableSchema<ProfileHeader>>();
    schema.insert("title".into(), "refrain profile".into());
    schema.insert("description".into(), "One upstream's rules. See docs/profiles.md.".into());
    let mut schema = schema.to_value();
    remove_nulls(&mut schema);
    schema
}

/// Removes null members recursively. TOML has no null, so an editor must not offer it as a default.
fn remove_nulls(value: &mut Value) {
    if let Value::Object(table) = value {
        table.retain(|_, value| !value.is_null());
        table.values_mut().for_each(remove_nulls);
    }
}

/// Returns `text` without a BOM and with Unix line endings.
pub(super) fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

type TomlNode<'a> = Spanned<DeValue<'a>>;

impl ProfileFile {
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let table = DeTable::parse(text)?;
        let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
        let top_level_rules = parse_rules(&root, PROFILE_HEADER_KEYS)?;
        let header: ProfileHeader = deserialize_node(root.clone())?;
        validate_value(&root, "key_header", is_header_name, HEADER_NAME_REQUIREMENT)?;
        validate_value(&root, "login.account_header", is_header_name, HEADER_NAME_REQUIREMENT)?;
        validate_value(&root, "base_url", is_http_url, "must be a URL that starts with http:// or https://")?;

        let mut layers =
            vec![RuleLayer { models: None, unset_pointers: to_json_pointers(&header.unset)?, values: top_level_rules }];
        for table in iter_array_items(&root, "model") {
            let model_rules = parse_rules(table, MODEL_HEADER_KEYS)?;
            let ModelHeader { models, unset } = deserialize_node(table.clone())?;
            validate_value(table, "match", is_non_empty, "needs at least one glob")?;
            layers.push(RuleLayer {
                models: Some(models),
                unset_pointers: to_json_pointers(&unset)?,
                values: model_rules,
            });
        }
        let checked = header.checked.as_ref().map(parse_date).transpose()?;
        Ok(Self {
            extends: header.extends,
            digest: Digest::from_parts(&[text.as_bytes()]),
            metadata: ProfileMetadata {
                description: header.description,
                extends: None,
                source: header.source,
                checked,
            },
            base_url: header.base_url.map(|url| url.trim_end_matches('/').into()),
            key_header: header.key_header.map(|name| name.to_ascii_lowercase()),
            login: header.login,
            native_paths: header.native_paths,
            hosts: header.hosts,
            layers,
            refusals: header.refusal,
        })
    }

    /// Returns the name of the profile that this file extends.
    pub fn parent_name(&self) -> &str {
        self.extends.as_ref().map_or(GENERIC_PROFILE, |name| name.get_ref())
    }

    pub fn extends_span(&self) -> Range<usize> {
        self.extends.as_ref().map(Spanned::span).unwrap_or_default()
    }
}

fn deserialize_node<T: DeserializeOwned>(node: TomlNode<'_>) -> Result<T, Diagnostic> {
    Ok(T::deserialize(ValueDeserializer::from(node))?)
}

const HEADER_NAME_REQUIREMENT: &str = "must be the name of an HTTP header";

/// Validates and returns the rules that `table` sets, which are all its keys except `header_keys`.
fn parse_rules(table: &TomlNode<'_>, header_keys: &[&str]) -> Result<Value, Diagnostic> {
    let mut rules = table.clone();
    let DeValue::Table(entries) = rules.get_mut() else {
        return Err(Diagnostic::new("expected a table").with_span(table.span()));
    };
    for key in header_keys {
        entries.remove(*key);
    }
    let key_spans: Vec<_> = entries.keys().map(Spanned::span).collect();
    deserialize_node::<ModelRules>(rules.clone())
        .map_err(|diagnostic| diagnostic.with_additional_names(header_keys, key_spans.into_iter()))?;

    validate_value(table, "dialects", is_non_empty, "needs at least one dialect")?;
    validate_value(table, "affinity.header", is_header_name, HEADER_NAME_REQUIREMENT)?;
    for path in
        ["context_window", "cache.block", "cache.marks.limit", "cache.marks.look_back", "wire.call_ids.max_length"]
    {
        validate_value(table, path, |count: u64| count > 0, "must be one or more")?;
    }
    for path in ["prices.read", "prices.write", "prices.input", "prices.output"] {
        validate_value(table, path, layer::is_valid_price, "must be zero or more")?;
    }
    let is_valid_lifetime = |lifetimes: BTreeMap<String, NamedLifetime>| {
        lifetimes.values().all(|lifetime| lifetime.seconds > 0 && lifetime.write.is_none_or(layer::is_valid_price))
    };
    let lifetime_requirement = "needs `seconds` of one or more, and a `write` price of zero or more";
    validate_value(table, "cache.lifetimes", is_valid_lifetime, lifetime_requirement)?;
    let strip_lists = [
        ("wire.strip_parameters", CONTRACT_PARAMETERS),
        ("wire.strip_while_reasoning", CONTRACT_PARAMETERS),
        ("wire.strip_message_keys", MESSAGE_CONTRACT),
    ];
    for (path, required_keys) in strip_lists {
        for item in iter_array_items(table, path) {
            if let Some(name) =
                item.get_ref().as_str().filter(|name| constraints::is_within_contract(required_keys, name))
            {
                let message = format!("`{name}` can't be stripped: removing it would change the model's response");
                return Err(Diagnostic::new(message).with_span(item.span()));
            }
        }
    }
    for name in ["cache", "prices", "reasoning", "affinity", "usage", "wire", "wire.call_ids", "cache.marks"] {
        // serde also accepts an array as a struct's fields in order, but layers cannot merge arrays.
        validate_value(table, name, |value: Value| value.is_object(), "must be a table")?;
    }
    deserialize_node(rules)
}

fn find_node<'a, 'i>(table: &'a TomlNode<'i>, path: &str) -> Option<&'a TomlNode<'i>> {
    path.split('.').try_fold(table, |node, key| node.get_ref().get(key))
}

fn iter_array_items<'a, 'i>(
    table: &'a TomlNode<'i>,
    path: &str,
) -> impl Iterator<Item = &'a TomlNode<'i>> + use<'a, 'i> {
    find_node(table, path).and_then(|node| node.get_ref().as_array()).into_iter().flatten()
}

/// Returns an error that states `requirement` if the dotted `path` has a value that fails `is_valid`.
fn validate_value<T: DeserializeOwned>(
    table: &TomlNode<'_>,
    path: &str,
    is_valid: fn(T) -> bool,
    requirement: &str,
) -> Result<(), Diagnostic> {
    let Some(node) = find_node(table, path) else { return Ok(()) };
    if is_valid(deserialize_node(node.clone())?) {
        return Ok(());
    }
    Err(Diagnostic::new(format!("`{path}` {requirement}")).with_span(node.span()))
}

fn is_non_empty(list: Vec<IgnoredAny>) -> bool {
    !list.is_empty()
}

fn is_header_name(name: String) -> bool {
    HeaderName::try_from(name).is_ok()
}

fn is_http_url(url: String) -> bool {
    url.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
}

/// Parses a TOML date, or a string that contains a date.
fn parse_date(value: &Spanned<toml::Value>) -> Result<jiff::civil::Date, Diagnostic> {
    let date = match value.get_ref() {
        toml::Value::String(text) => text.parse().ok(),
        toml::Value::Datetime(date) => date.to_string().parse().ok(),
        _ => None,
    };
    date.ok_or_else(|| Diagnostic::new("`checked` must be a date, such as 2027-01-31").with_span(value.span()))
}

/// Converts dotted rule `names` to JSON pointers, and rejects unknown names.
fn to_json_pointers(names: &[Spanned<String>]) -> Result<Vec<String>, Diagnostic> {
    let to_pointer = |name: &Spanned<String>| {
        let valid_names = list_key_paths(&json!(ModelRules::default()));
        match valid_names.contains(name.get_ref()) {
            true => Ok(format!("/{}", name.get_ref().replace('.', "/"))),
            false => Err(Diagnostic::unknown_name("rule", name.get_ref(), valid_names).with_span(name.span())),
        }
    };
    names.iter().map(to_pointer).collect()
}

/// Returns the dotted path of every key in `table`, recursively.
fn list_key_paths(table: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for (key, value) in table.as_object().into_iter().flatten() {
        names.push(key.clone());
        names.extend(list_key_paths(value).iter().map(|inner| format!("{key}.{inner}")));
    }
    names
}
