//! The schema of `clients.toml`, which describes where each agent reads its base URLs.
//!
//! A file path starts with `$VARIABLE/`, with `~/` or with `/`. Any other is looked up in the working directory and in
//! each of its ancestors. A condition is `$VARIABLE` or a dotted key of the settings, and holds if that has a value.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClientTable {
    client: Vec<Client>,
    fallback: Client,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Client {
    /// The names of its executables, without an extension.
    programs: Vec<String>,
    /// Its TOML settings files, in ascending order of precedence. Each is a list of alternative paths.
    pub settings_files: Vec<Vec<String>>,
    /// The arguments with which it prints its settings as JSON.
    pub settings_arguments: Vec<String>,
    /// The alternative paths of a JSON file, which conditions can test under the key `login`.
    pub login_file: Vec<String>,
    /// Globs of other files in which the user may have set a base URL. If one names an endpoint's variable or setting,
    /// the built-in route is not used, because the user's key may be for another host.
    pub conflict_files: Vec<String>,
    pub overrides: Option<OverrideMethod>,
    /// If several have the same `setting`, the first whose conditions hold applies.
    #[serde(rename = "endpoint")]
    pub endpoints: Vec<ClientEndpoint>,
    pub providers: Option<ProviderTable>,
}

/// How a setting is replaced for one run.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OverrideMethod {
    /// The spellings of a flag that takes `KEY=VALUE`.
    Flags(Vec<String>),
    /// An environment variable that holds settings as a JSON object.
    JsonVariable(String),
}

/// One base URL of a client.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ClientEndpoint {
    /// The route, and the profile, of the provider that the client uses by default.
    pub route: String,
    /// The dotted key of the setting with the URL. It takes precedence over `variables`.
    pub setting: Option<String>,
    /// The environment variables with the URL, in descending order of precedence. The first is always set.
    pub variables: Vec<String>,
    pub path: PathStyle,
    /// Whether the built-in route is never used.
    pub needs_url: bool,
    pub requires_any: Vec<String>,
    pub unless_any: Vec<String>,
    /// Variables to set if the upstream is that provider's own API. `{url}` stands for the proxy's base URL.
    pub provider_variables: BTreeMap<String, String>,
}

/// What follows the route's name in a base URL.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PathStyle {
    #[default]
    Version,
    None,
    /// The path of the upstream's base URL.
    Upstream,
}

/// A table in the client's settings with an entry for each provider. `*` stands for a provider's id.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ProviderTable {
    pub setting: String,
    pub excluded: Vec<String>,
    /// The providers that have a default URL, by id.
    pub hosted: BTreeMap<String, HostedProvider>,
    /// The conditions for a provider in `hosted` that has no URL in the settings.
    pub requires_any: Vec<String>,
    pub unless_any: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HostedProvider {
    pub route: String,
    /// A further alternative of `requires_any`.
    pub key_variable: String,
}

impl Client {
    /// Returns the client whose executable is `program`, or else the one that stands for the SDKs.
    pub fn find_by_program(program: &OsStr) -> Self {
        let ClientTable { client: clients, fallback } = parse_client_table();
        let name = Path::new(program).file_stem().unwrap_or_default();
        let has_name = |client: &Self| client.programs.iter().any(|known| name.eq_ignore_ascii_case(known));
        clients.into_iter().find(has_name).unwrap_or(fallback)
    }
}

fn parse_client_table() -> ClientTable {
    toml::from_str(include_str!("clients.toml")).expect("clients.toml matches its schema")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;

    #[test]
    fn every_route_is_built_in_and_every_setting_can_be_overridden() {
        let ClientTable { client: clients, fallback } = parse_client_table();
        for client in clients.iter().chain([&fallback]) {
            let hosted_routes = client.providers.iter().flat_map(|table| table.hosted.values()).map(|host| &host.route);
            for route in client.endpoints.iter().map(|endpoint| &endpoint.route).chain(hosted_routes) {
                assert!(Profile::find_builtin(route).is_some_and(|profile| profile.base_url.is_some()), "{route}");
            }
            let has_settings =
                client.providers.is_some() || client.endpoints.iter().any(|endpoint| endpoint.setting.is_some());
            assert_eq!(client.overrides.is_some(), has_settings, "{:?}", client.programs);
        }
    }
}
