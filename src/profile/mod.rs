//! Provider profiles: the rules of one upstream, loaded from TOML. No code selects behavior by provider name.

mod builtin;
mod constraints;
mod diagnostic;
mod file;
mod layer;
mod lifetimes;
mod login;
mod refusal;
mod rules;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub use constraints::{CONTRACT_PARAMETERS, REASONING_KEYS};
pub use diagnostic::{Diagnostic, ProfileError};
pub use file::generate_schema;
pub use layer::{GlobSet, PriceOverride};
pub use lifetimes::{NamedLifetime, PingRules};
pub use login::LoginRules;
use parking_lot::RwLock;
pub use refusal::Refusal;
pub use rules::*;
pub use wire::*;

use self::file::ProfileFile;
use self::layer::RuleLayer;
use self::refusal::RefusalRule;
use crate::json::Json;
use crate::transcript::{ClientRequest, Dialect, Digest, LearnedConstraint};

/// The name of the root profile, which every other profile extends directly or indirectly.
pub const GENERIC_PROFILE: &str = "generic";

/// The capacity of a profile's rules cache. Clients choose the model names, so it must be bounded.
const MAX_CACHED_RULES: usize = 512;

#[derive(Debug, Default)]
pub struct Profile {
    pub name: String,
    /// A hash of the text of this profile and of the profiles that it extends.
    pub version: Digest,
    /// Set for a hosted provider, which then gets a built-in route. Never inherited.
    pub base_url: Option<String>,
    /// The header that carries the API key, if it is not the dialect's default header.
    pub key_header: Option<String>,
    pub login: LoginRules,
    /// The paths of the provider's own API that are not under `base_url`.
    pub native_paths: GlobSet,
    pub metadata: ProfileMetadata,
    hosts: GlobSet,
    /// Applied in order: the parent's layers, then this profile's.
    layers: Vec<Arc<RuleLayer>>,
    /// Matched in order: this profile's patterns, then the parent's.
    refusals: Vec<Arc<RefusalRule>>,
    rules_cache: RwLock<HashMap<Digest, Arc<ModelRules>>>,
}

/// The descriptive fields of a profile, which do not affect requests.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct ProfileMetadata {
    pub description: String,
    pub extends: Option<String>,
    /// The URLs of the documentation that the rules are based on.
    pub source: Vec<String>,
    /// The date on which the rules were last checked against `source`.
    pub checked: Option<jiff::civil::Date>,
}

impl Profile {
    /// Returns the built-in profile called `name`, matched case-insensitively.
    pub fn find_builtin(name: &str) -> Option<Arc<Profile>> {
        builtin::get_builtin_profiles().get(&name.to_ascii_lowercase()).cloned()
    }

    /// Returns all built-in profiles, sorted by name.
    pub fn list_builtins() -> Vec<Arc<Profile>> {
        builtin::get_builtin_profiles().values().cloned().collect()
    }

    /// Returns the built-in profile called `name`, or an error that suggests the most similar name.
    pub fn require_builtin(name: &str) -> Result<Arc<Profile>, ProfileError> {
        Self::find_builtin(name)
            .ok_or_else(|| Diagnostic::unknown_name("profile", name, builtin::get_builtin_profiles().keys()).into())
    }

    /// Returns the built-in profile for the upstream `host`, which must not include a port.
    pub fn find_by_host(host: &str) -> Option<Arc<Profile>> {
        builtin::get_builtin_profiles()
            .values()
            .find(|profile| profile.hosts.matches(host.trim_end_matches('.')))
            .cloned()
    }

    /// Parses a user's profile. `file_name` appears in errors, and its stem becomes the profile's name.
    pub fn parse(file_name: &str, text: &str) -> Result<Profile, ProfileError> {
        let text = file::normalize_text(text);
        let name = std::path::Path::new(file_name).file_stem().and_then(|stem| stem.to_str()).unwrap_or(file_name);
        let parse_profile = || {
            let file = ProfileFile::parse(&text)?;
            file.refusals.iter().try_for_each(RefusalRule::validate)?;
            let parent_name = file.parent_name();
            let unknown_parent = || {
                Diagnostic::unknown_name("profile", parent_name, builtin::get_builtin_profiles().keys())
                    .with_span(file.extends_span())
            };
            let parent = Self::find_builtin(parent_name).ok_or_else(unknown_parent)?;
            Ok(parent.extend_with(name, file))
        };
        parse_profile().map_err(|diagnostic: Diagnostic| diagnostic.render(file_name, &text))
    }

    /// Returns a profile that has `rules` for every model, and the refusal patterns of the generic profile.
    #[cfg(test)]
    pub fn with_rules(name: &str, rules: ModelRules) -> Profile {
        Self {
            name: name.into(),
            layers: vec![Arc::new(RuleLayer::from_rules(&rules))],
            refusals: Self::find_builtin(GENERIC_PROFILE).map(|generic| generic.refusals.clone()).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Returns a copy with the prices overridden for the models that match each glob. Later overrides take precedence.
    pub fn with_prices<G: AsRef<str>>(
        &self,
        overrides: impl IntoIterator<Item = (G, PriceOverride)>,
    ) -> Result<Profile, ProfileError> {
        let mut layers = self.layers.clone();
        for (glob, prices) in overrides {
            layers.push(Arc::new(RuleLayer::from_prices(glob.as_ref(), prices)?));
        }
        Ok(Self {
            name: self.name.clone(),
            version: self.version,
            base_url: self.base_url.clone(),
            key_header: self.key_header.clone(),
            login: self.login.clone(),
            native_paths: self.native_paths.clone(),
            metadata: self.metadata.clone(),
            hosts: self.hosts.clone(),
            layers,
            refusals: self.refusals.clone(),
            rules_cache: RwLock::default(),
        })
    }

    /// Returns the rules for `model` with the learned `constraints` applied. The result is cached.
    pub fn resolve_rules(&self, model: &str, constraints: &BTreeSet<LearnedConstraint>) -> Arc<ModelRules> {
        let key = Digest::from_parts(&[model.as_bytes(), &postcard::to_stdvec(constraints).unwrap_or_default()]);
        if let Some(rules) = self.rules_cache.read().get(&key) {
            return rules.clone();
        }
        let mut rules = layer::merge_layers(self.layers.iter().map(Arc::as_ref), model);
        constraints.iter().for_each(|constraint| rules.apply_constraint(constraint));
        rules.fingerprint = xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(&rules).unwrap_or_default());
        let mut cache = self.rules_cache.write();
        if cache.len() >= MAX_CACHED_RULES {
            cache.clear();
        }
        cache.entry(key).or_insert(Arc::new(rules)).clone()
    }

    /// Classifies an error response to a request in `dialect`, by matching `body` against the refusal patterns.
    pub fn classify_refusal(&self, dialect: Dialect, status: u16, body: &[u8]) -> Option<Refusal> {
        refusal::classify_error(&self.refusals, dialect, status, body)
    }

    fn extend_with(&self, name: &str, file: ProfileFile) -> Profile {
        Self {
            name: name.into(),
            version: self.version.chain_with(file.digest),
            base_url: file.base_url,
            key_header: file.key_header.or_else(|| self.key_header.clone()),
            login: file.login.unwrap_or_else(|| self.login.clone()),
            native_paths: file.native_paths.unwrap_or_else(|| self.native_paths.clone()),
            metadata: ProfileMetadata { extends: (!self.name.is_empty()).then(|| self.name.clone()), ..file.metadata },
            hosts: file.hosts,
            layers: self.layers.iter().cloned().chain(file.layers.into_iter().map(Arc::new)).collect(),
            refusals: file.refusals.into_iter().map(Arc::new).chain(self.refusals.iter().cloned()).collect(),
            rules_cache: RwLock::default(),
        }
    }
}

/// The types of Responses input items that Chat can express.
const TRANSLATABLE_ITEM_TYPES: &[&str] =
    &["message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"];

impl ModelRules {
    /// Returns the dialect in which to send `request`. The client's dialect is kept if the upstream accepts it.
    pub fn select_upstream_dialect(&self, request: &ClientRequest) -> Dialect {
        if self.needs_chat_for_tools(request) {
            return Dialect::Chat;
        }
        let effort = request.get_field("reasoning_effort").and_then(|effort| effort.to_text());
        let effort = effort.as_deref().map(|effort| self.wire.efforts.get(effort).map_or(effort, String::as_str));
        let accepts_tools = self.dialects.contains(&request.dialect)
            && effort.map_or(self.tools_dialect_needs_effort, |effort| effort == "none");
        self.select_dialect(request.dialect, !request.preamble.tools.is_empty() && !accepts_tools)
    }

    /// Whether `request` has tools that the upstream's Responses would lose, and none that Chat can't express.
    fn needs_chat_for_tools(&self, request: &ClientRequest) -> bool {
        if !self.wire.function_tools_only || request.dialect != Dialect::Responses {
            return false;
        }
        let has_type = |json: &Json, names: &[&str]| {
            json.get_path("type").is_some_and(|type_name| names.iter().any(|name| type_name.equals_str(name)))
        };
        let tools = &request.preamble.tools;
        let has_unsupported_tool = if tools.is_empty() {
            // A request for a summary declares no tools, but its history still has their calls.
            let iter_messages = || request.messages.iter().map(|message| &message.wire_message);
            let list_items = |json: Json| if json.is_array() { json.to_elements() } else { vec![json] };
            let is_unsupported_call = |item: Json| {
                has_type(&item, &["custom_tool_call"])
                    || item.get_path("namespace").is_some_and(|namespace| !namespace.is_null_or_empty())
            };
            let is_translatable =
                |item: Json| item.get_path("type").is_none() || has_type(&item, TRANSLATABLE_ITEM_TYPES);
            iter_messages()
                .filter(|message| !message.metadata.call_id_hashes.is_empty())
                .flat_map(|message| list_items(message.to_json()))
                .any(is_unsupported_call)
                && iter_messages().flat_map(|message| list_items(message.to_json())).all(is_translatable)
        } else {
            tools.iter().any(|tool| has_type(&tool.json, &["namespace", "custom"]))
                && tools.iter().all(|tool| has_type(&tool.json, &["namespace", "custom", "function"]))
        };
        has_unsupported_tool && self.dialects.contains(&Dialect::Chat) && !request.references_upstream_state()
    }

    /// Returns the upstream dialect for `client_dialect`. `needs_tools_dialect` is whether the request's tools require
    /// `tools_dialect`.
    pub fn select_dialect(&self, client_dialect: Dialect, needs_tools_dialect: bool) -> Dialect {
        match self.tools_dialect {
            Some(dialect) if needs_tools_dialect => dialect,
            _ if self.dialects.contains(&client_dialect) => client_dialect,
            _ => self.dialects.first().copied().unwrap_or(Dialect::Chat),
        }
    }
}
