//! Computes a model's rules by merging layers, each of which sets some of the rules.

use glob::{MatchOptions, Pattern};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Diagnostic, ModelRules};

/// Glob patterns with `*`, `?` and `[a-z]`, matched case-insensitively.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct GlobSet(Vec<Pattern>);

impl GlobSet {
    pub fn matches(&self, name: &str) -> bool {
        let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        self.0.iter().any(|pattern| pattern.matches_with(name, options))
    }

    pub fn iter_patterns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(Pattern::as_str)
    }
}

impl TryFrom<Vec<String>> for GlobSet {
    type Error = String;

    fn try_from(globs: Vec<String>) -> Result<Self, String> {
        let compile =
            |glob: &String| Pattern::new(glob).map_err(|error| format!("invalid glob {glob:?}: {}", error.msg));
        globs.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }
}

/// Prices that override a profile's prices. A price that is `None` keeps the profile's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PriceOverride {
    /// The price of a cached token, as a multiple of the input token price.
    pub read: Option<f64>,
    /// The price of a token written to the cache, as a multiple of the input token price.
    pub write: Option<f64>,
    /// Dollars per million input tokens.
    pub input: Option<f64>,
    /// Dollars per million output tokens.
    pub output: Option<f64>,
}

/// The rules of one TOML table: a file's top level, or one `[[model]]` table.
#[derive(Debug)]
pub(super) struct RuleLayer {
    /// The models that the layer applies to. `None` matches every model.
    pub models: Option<GlobSet>,
    /// JSON pointers to the rules that are reset to their defaults before `values` is merged.
    pub unset_pointers: Vec<String>,
    /// The rules that the layer sets. This value, and any merge of such values, deserializes as `ModelRules`.
    pub values: Value,
}

impl RuleLayer {
    #[cfg(test)]
    pub fn from_rules(rules: &ModelRules) -> Self {
        Self { models: None, unset_pointers: Vec::new(), values: json!(rules) }
    }

    pub fn from_prices(glob: &str, prices: PriceOverride) -> Result<Self, Diagnostic> {
        let PriceOverride { read, write, input, output } = prices;
        let mut values = json!({ "prices": {} });
        for (key, price) in [("read", read), ("write", write), ("input", input), ("output", output)] {
            let Some(price) = price else { continue };
            if !is_valid_price(price) {
                return Err(Diagnostic::new(format!("the `{key}` price of {glob:?} must be zero or more")));
            }
            values["prices"][key] = price.into();
        }
        let models = GlobSet::try_from(vec![glob.to_owned()]).map_err(Diagnostic::new)?;
        Ok(Self { models: Some(models), unset_pointers: Vec::new(), values })
    }
}

pub(super) fn is_valid_price(price: f64) -> bool {
    price.is_finite() && price >= 0.0
}

/// Merges the `layers` that apply to `model`, in order, over the default rules.
pub(super) fn merge_layers<'a>(layers: impl Iterator<Item = &'a RuleLayer>, model: &str) -> ModelRules {
    let defaults = json!(ModelRules::default());
    let mut rules = defaults.clone();
    for layer in layers.filter(|layer| layer.models.as_ref().is_none_or(|globs| globs.matches(model))) {
        for pointer in &layer.unset_pointers {
            if let (Some(rule), Some(default)) = (rules.pointer_mut(pointer), defaults.pointer(pointer)) {
                rule.clone_from(default);
            }
        }
        merge_values(&mut rules, &layer.values);
    }
    serde_json::from_value(rules).expect("each layer was validated as rules when it was parsed")
}

/// Merges `overlay` into `base`. Tables merge by key; every other value, including an array, is replaced.
fn merge_values(base: &mut Value, overlay: &Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            overlay.iter().for_each(|(key, value)| merge_values(base.entry(key).or_insert(Value::Null), value));
        }
        (base, overlay) => base.clone_from(overlay),
    }
}
