//! Decides which route serves each of a client's base URLs, and points the client at it.

use std::collections::HashSet;

use super::child::CommandLine;
use super::client::{Client, ClientEndpoint, PathStyle, ProviderTable};
use super::client_settings::{ClientSettings, find_file_with_name, read_variable};
use crate::config::{BaseUrl, Route, Routes, ServeOptions};
use crate::profile::Profile;

/// One base URL that the client uses in this run.
pub(super) struct Redirect {
    endpoint: ClientEndpoint,
    /// The URL that the client would use without refrain, unless it is the provider's default.
    inherited_url: Option<InheritedUrl>,
}

struct InheritedUrl {
    /// The variable or setting that has the URL.
    source: String,
    /// The URL may contain a key, so it is never printed.
    url: String,
}

/// Lists the base URLs of `client` whose conditions hold.
pub(super) fn list_redirects(client: &Client, settings: &ClientSettings) -> Vec<Redirect> {
    let provider_endpoints = client.providers.iter().flat_map(|table| list_provider_endpoints(table, settings));
    let satisfies_any = |conditions: &[String]| conditions.iter().any(|condition| settings.satisfies(condition));
    let mut used_settings = HashSet::new();
    (client.endpoints.iter().cloned().chain(provider_endpoints))
        .filter(|endpoint| endpoint.requires_any.is_empty() || satisfies_any(&endpoint.requires_any))
        .filter(|endpoint| !satisfies_any(&endpoint.unless_any))
        .filter(|endpoint| endpoint.setting.clone().is_none_or(|setting| used_settings.insert(setting)))
        .map(|endpoint| Redirect { inherited_url: find_inherited_url(&endpoint, settings), endpoint })
        .collect()
}

/// Lists an endpoint for each provider that has a URL in `settings`, and then for each hosted provider.
fn list_provider_endpoints(table: &ProviderTable, settings: &ClientSettings) -> Vec<ClientEndpoint> {
    let build_endpoint = |id: &str| ClientEndpoint {
        route: table.hosted.get(id).map_or(id, |provider| &provider.route).into(),
        setting: Some(table.setting.replace('*', id)),
        ..ClientEndpoint::default()
    };
    let table_key = table.setting.split(".*").next().unwrap_or_default();
    let configured_ids = settings.get_value(table_key).as_object().into_iter().flat_map(|providers| providers.keys());
    let configured = configured_ids.filter(|id| !table.excluded.contains(id)).map(|id| {
        let endpoint = build_endpoint(id);
        ClientEndpoint { requires_any: Vec::from_iter(endpoint.setting.clone()), ..endpoint }
    });
    let hosted = table.hosted.iter().map(|(id, provider)| {
        let expand = |conditions: &[String]| Vec::from_iter(conditions.iter().map(|key| key.replace('*', id)));
        let requires_any = [expand(&table.requires_any), vec![format!("${}", provider.key_variable)]].concat();
        ClientEndpoint { requires_any, unless_any: expand(&table.unless_any), ..build_endpoint(id) }
    });
    configured.chain(hosted).collect()
}

fn find_inherited_url(endpoint: &ClientEndpoint, settings: &ClientSettings) -> Option<InheritedUrl> {
    let from_setting = endpoint.setting.iter().map(|key| (key, settings.get_value(key).as_str().map(String::from)));
    let from_variables = endpoint.variables.iter().map(|variable| (variable, read_variable(variable)));
    from_setting
        .chain(from_variables)
        .find_map(|(source, url)| Some(InheritedUrl { source: source.clone(), url: url? }))
}

impl InheritedUrl {
    /// Returns the value for `--upstream` with which requests keep the path that they would have without refrain.
    fn format_upstream_url(&self, path_style: PathStyle) -> Option<String> {
        let base_url = BaseUrl::parse(&self.url).ok()?;
        // A provider's profile has the path of its API.
        if Profile::find_by_host(base_url.host()).is_some() {
            return Some(self.url.clone());
        }
        base_url.format_for_client(matches!(path_style, PathStyle::None)).ok()
    }

    /// The name is no built-in profile's, so the URL's host or `--profile` selects the profile.
    fn format_route_name(&self) -> String {
        self.source.to_ascii_lowercase().replace(|character: char| !character.is_ascii_alphanumeric(), "-")
    }
}

impl Redirect {
    /// Adds a route for the inherited URL to `options`, unless they give this endpoint an upstream.
    pub fn add_inherited_route(&self, options: &mut ServeOptions) {
        if let Some(inherited) = &self.inherited_url
            && !options.has_upstream_for(&self.endpoint.route)
            && let Some(url) = inherited.format_upstream_url(self.endpoint.path)
        {
            options.upstream.extend(format!("{}={url}", inherited.format_route_name()).parse());
        }
    }

    /// Returns the route that serves this endpoint, and the path under which it is served. The error explains why the
    /// client must keep its URL.
    pub fn select_route<'a>(
        &self,
        client: &Client,
        options: &ServeOptions,
        routes: &'a Routes,
    ) -> Result<Option<(&'a Route, String)>, String> {
        let ClientEndpoint { route: provider, setting, variables, needs_url, .. } = &self.endpoint;
        let find_named = |name: &str| routes.find_by_name(name).map(|route| (&**route, format!("/{}", route.name)));
        if let Some(inherited) = self.inherited_url.as_ref().filter(|_| !options.has_upstream_for(provider)) {
            BaseUrl::parse(&inherited.url).map_err(|reason| format!("{}: {reason}", inherited.source))?;
            return Ok(find_named(&inherited.format_route_name()));
        }
        let named_route = find_named(provider);
        let default_route = routes.default().map(|route| (&**route, String::new()));
        if let Some(selected) = named_route.clone().filter(|(route, _)| !route.is_built_in).or(default_route) {
            return Ok(Some(selected));
        }
        for name in setting.iter().chain(variables) {
            if *needs_url {
                return Err(format!("{name} is not set, and no --upstream is given"));
            }
            if let Some(path) = find_file_with_name(&client.conflict_files, name) {
                return Err(format!("{name} is set in {}; move its URL from that file to --upstream", path.display()));
            }
        }
        Ok(named_route)
    }

    /// Changes `command_line` so that the client uses `route`, which is served at `route_url`.
    pub fn apply(
        &self,
        client: &Client,
        route: &Route,
        route_url: &str,
        command_line: &mut CommandLine,
    ) -> anyhow::Result<()> {
        let endpoint = &self.endpoint;
        let path = match endpoint.path {
            PathStyle::None => "",
            PathStyle::Version => "/v1",
            PathStyle::Upstream => route.get_repeatable_path().unwrap_or("/v1"),
        };
        let url = format!("{route_url}{path}");
        if let (Some(setting), Some(method)) = (&endpoint.setting, &client.overrides) {
            method.override_setting(command_line, setting, &url)?;
        }
        for (index, variable) in endpoint.variables.iter().enumerate() {
            let inherited_url = self.inherited_url.as_ref().map(|inherited| &inherited.url);
            if index == 0 || inherited_url.is_some() && read_variable(variable).as_ref() == inherited_url {
                command_line.variables.insert(variable.clone(), url.clone());
            }
        }
        if route.is_provider_host && route.profile.name == endpoint.route {
            for (variable, value) in
                endpoint.provider_variables.iter().filter(|(name, _)| read_variable(name).is_none())
            {
                command_line.variables.insert(variable.clone(), value.replace("{url}", &url));
            }
        }
        Ok(())
    }
}

/// Excludes `host` from the HTTP proxy that the environment names, if it names one.
pub(super) fn bypass_http_proxy(host: &str, command_line: &mut CommandLine) {
    let read_either_case = |name: &str| read_variable(name).or_else(|| read_variable(&name.to_ascii_uppercase()));
    if ["http_proxy", "https_proxy", "all_proxy"].into_iter().all(|name| read_either_case(name).is_none()) {
        return;
    }
    let hosts = match read_either_case("no_proxy") {
        // `*` is a wildcard only if it is the whole list.
        Some(hosts) if hosts.trim() == "*" => return,
        Some(hosts) => format!("{hosts},{host}"),
        None => host.into(),
    };
    command_line.variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), hosts.clone())));
}
