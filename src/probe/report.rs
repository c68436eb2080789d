//! The result of a probe, and the profile that it prints.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Probe, ProbeOptions};
use crate::profile::{ModelRules, Profile};

/// This table has required keys, so it is set as a whole.
const BREAKPOINTS_KEY: &str = "cache.marks";

/// Displays as a profile file.
#[derive(Serialize)]
pub struct ProbeReport {
    url: String,
    model: String,
    /// The name of the profile that the upstream was compared with.
    profile: String,
    /// The built-in profile that the printed one extends. It is the parent of `profile` if that is a file.
    extends: String,
    requests: u64,
    input_tokens: u64,
    observations: Vec<String>,
    /// The measured value of each rule that differs, by its dotted name. `null` resets a rule.
    differences: Map<String, Value>,
}

impl ProbeReport {
    pub(super) fn new(options: &ProbeOptions, expected_rules: &ModelRules, probe: Probe) -> Self {
        let profile = &options.route.profile;
        let is_built_in =
            Profile::find_builtin(&profile.name).is_some_and(|built_in| built_in.version == profile.version);
        let mut differences = Map::new();
        collect_differences("", &json!(expected_rules), &json!(probe.rules), &mut differences);
        Self {
            url: options.route.endpoints[0].label.clone(),
            model: options.model.clone(),
            profile: profile.name.clone(),
            extends: profile.metadata.extends.clone().filter(|_| !is_built_in).unwrap_or(profile.name.clone()),
            requests: probe.client.request_count,
            input_tokens: probe.client.input_tokens,
            observations: probe.observations,
            differences,
        }
    }
}

fn collect_differences(key: &str, expected: &Value, measured: &Value, differences: &mut Map<String, Value>) {
    match (expected, measured) {
        _ if expected == measured => {}
        (Value::Object(expected), Value::Object(measured))
            if key != BREAKPOINTS_KEY && expected.keys().all(|name| measured.contains_key(name)) =>
        {
            for (name, value) in measured {
                let member_key = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
                collect_differences(&member_key, expected.get(name).unwrap_or(&Value::Null), value, differences);
            }
        }
        _ => drop(differences.insert(key.into(), measured.clone())),
    }
}

impl Display for ProbeReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { url, model, profile, extends, requests, input_tokens, .. } = self;
        let mut comments =
            vec![format!("{model} at {url}, measured with {requests} requests and {input_tokens} input tokens")];
        comments.extend(self.observations.iter().map(|observation| format!("  {observation}")));
        comments.push(match self.differences.len() {
            0 => format!("No measured rule differs from the profile {profile}."),
            _ if profile == extends => format!(
                "The rules below differ from the profile {profile}. Save this output, and pass it to --profile."
            ),
            _ => format!("The rules below differ from the profile {profile}. Append the [[model]] table to its file."),
        });
        for comment in comments {
            writeln!(f, "# {}", comment.replace(char::is_control, " "))?;
        }
        writeln!(f, "extends = {}", toml::Value::from(extends.as_str()))?;
        if self.differences.is_empty() {
            return Ok(());
        }
        writeln!(f, "\n[[model]]\nmatch = {}", toml::Value::from(vec![glob::Pattern::escape(model)]))?;
        // A table would be merged with the inherited one, so it is reset first.
        let reset_rules = self.differences.iter().filter(|(_, value)| value.is_null() || value.is_object());
        let reset_keys: Vec<_> = reset_rules.map(|(key, _)| key.as_str()).collect();
        if !reset_keys.is_empty() {
            writeln!(f, "unset = {}", toml::Value::from(reset_keys))?;
        }
        for (key, value) in &self.differences {
            // TOML has no null, so the conversion fails for a rule that is only reset.
            if let Ok(value) = toml::Value::try_from(value) {
                writeln!(f, "{key} = {value}")?;
            }
        }
        Ok(())
    }
}
