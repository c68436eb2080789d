//! The cache lifetimes that a request can select, and the requests that renew a cache entry.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{BreakpointStyle, CacheModel, CacheRules};
use crate::json::Json;
use crate::transcript::Dialect;

/// A lifetime other than the default, which a request selects by name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NamedLifetime {
    /// The seconds for which an unused entry stays cached.
    pub seconds: u64,
    /// The price of a token written with this lifetime, as a multiple of the input token price. If unset,
    /// `prices.write` applies.
    pub write: Option<f64>,
}

/// How to turn a request into a ping, which reads the same cache entry and generates as little as possible.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PingRules {
    /// The upstream dialect to which these rules apply.
    pub dialect: Dialect,
    /// The parameters to set. A table is merged into the request's object of the same name.
    pub set: Map<String, Value>,
    /// The top-level parameters to remove.
    #[serde(default)]
    pub remove: Vec<String>,
    /// The rules do not apply to a request that matches any of these conditions. A condition is a dotted path that
    /// must be present, or `path=text`.
    #[serde(default)]
    pub unless: Vec<String>,
}

impl CacheRules {
    /// Whether the upstream caches a prompt only at `cache_control` breakpoints.
    pub fn requires_breakpoints(&self) -> bool {
        self.model == CacheModel::Entries
            && self.breakpoints.as_ref().is_some_and(|breakpoints| breakpoints.style == BreakpointStyle::CacheControl)
    }

    /// Returns the longest lifetime that a request can select, in seconds, or `None` if entries do not expire.
    pub fn get_longest_ttl(&self) -> Option<u64> {
        Some(self.lifetimes.values().map(|lifetime| lifetime.seconds).fold(self.ttl_seconds?, u64::max))
    }

    /// Returns the lifetime that a request's parameters select. `get_field` returns a top-level field.
    pub fn find_parameter_lifetime<'a>(&self, get_field: impl Fn(&str) -> Option<&'a Json>) -> Option<NamedLifetime> {
        self.lifetime_parameters.iter().find_map(|path| self.find_lifetime(&find_parameter(path, &get_field)?))
    }

    /// Returns the lifetime whose name is the JSON string `name`.
    pub fn find_lifetime(&self, name: &Json) -> Option<NamedLifetime> {
        self.lifetimes.get(&*name.to_text()?).copied()
    }

    /// Returns the first ping rules that apply to a request in `dialect`. `get_field` returns a top-level field.
    pub fn select_ping<'a>(
        &self,
        dialect: Dialect,
        get_field: impl Fn(&str) -> Option<&'a Json>,
    ) -> Option<&PingRules> {
        let matches_condition = |condition: &String| match condition.split_once('=') {
            Some((path, text)) => find_parameter(path, &get_field).is_some_and(|value| value.equals_str(text)),
            None => find_parameter(condition, &get_field).is_some_and(|value| !value.is_null_or_empty()),
        };
        self.pings.iter().find(|ping| ping.dialect == dialect && !ping.unless.iter().any(matches_condition))
    }
}

fn find_parameter<'a>(path: &str, get_field: impl Fn(&str) -> Option<&'a Json>) -> Option<Json> {
    match path.split_once('.') {
        Some((key, rest)) => get_field(key)?.get_path(rest),
        None => get_field(path).cloned(),
    }
}
