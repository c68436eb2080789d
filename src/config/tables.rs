//! The tables of the config file, which have no equivalent flags.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};

use super::values::{PriceValue, Secret, TokenCount, deserialize_mode, deserialize_one_or_many};
use crate::profile::{GlobSet, PriceOverride};
use crate::transcript::Mode;

/// A `[[route]]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteEntry {
    pub name: String,
    #[serde(default, deserialize_with = "deserialize_one_or_many")]
    pub url: Vec<Secret>,
    #[serde(default, deserialize_with = "deserialize_fallbacks")]
    pub fallback: Vec<Fallback>,
    pub require_token: Option<bool>,
    pub profile: Option<String>,
    #[serde(default, deserialize_with = "deserialize_mode")]
    pub mode: Option<Mode>,
    pub key_env: Option<String>,
    #[serde(default)]
    pub share_account: bool,
    #[serde(default, deserialize_with = "deserialize_globs")]
    pub models: Option<GlobSet>,
    #[serde(default)]
    pub aliases: BTreeMap<String, String>,
    pub relocate: Option<bool>,
    pub compact_at: Option<TokenCount>,
    pub compact_on_overflow: Option<bool>,
    pub keep_recent: Option<usize>,
}

/// A route to try when no endpoint of another route can take a request.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fallback {
    pub route: String,
    /// The model to request there. If `None`, it is the client's.
    pub model: Option<String>,
}

/// A `[[user]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UserEntry {
    pub name: String,
    pub token_env: String,
}

/// A `[[price]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PriceEntry {
    model: String,
    input: Option<PriceValue>,
    output: Option<PriceValue>,
    read: Option<PriceValue>,
    write: Option<PriceValue>,
}

impl PriceEntry {
    /// Returns the model pattern and the prices that replace the profile's for it.
    pub fn as_override(&self) -> (&str, PriceOverride) {
        let [input, output, read, write] = [self.input, self.output, self.read, self.write].map(|price| Some(price?.0));
        (&self.model, PriceOverride { read, write, input, output })
    }
}

fn deserialize_globs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<GlobSet>, D::Error> {
    let patterns: Vec<String> = deserialize_one_or_many(deserializer)?;
    GlobSet::try_from(patterns).map(Some).map_err(de::Error::custom)
}

/// Accepts a route's name as a short form of `{ route = NAME }`.
fn deserialize_fallbacks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Fallback>, D::Error> {
    let parse_fallback = |value: toml::Value| match value {
        toml::Value::String(route) => Ok(Fallback { route, model: None }),
        table => table.try_into().map_err(|error: toml::de::Error| de::Error::custom(error.message())),
    };
    deserialize_one_or_many(deserializer)?.into_iter().map(parse_fallback).collect()
}
