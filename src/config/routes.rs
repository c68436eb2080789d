//! The routes of the proxy: each has a path, one or more endpoints, and a profile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};

use super::endpoints::{Endpoint, build_endpoints};
use super::error::ConfigError;
use super::options::ServeOptions;
use super::sources::{load_profile, read_secret_from_env};
use super::tables::{Fallback, PriceEntry, RouteEntry};
use super::url::BaseUrl;
use super::values::Secret;
use crate::planner::CompactionPolicy;
use crate::profile::{GlobSet, Profile};
use crate::transcript::{Digest, Mode, UpstreamTarget};

/// The name of the route that `--upstream URL` creates.
const DEFAULT_ROUTE_NAME: &str = "default";
const DEFAULT_KEEP_RECENT: usize = 8;
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Debug)]
pub struct Route {
    pub name: String,
    /// Never empty.
    pub endpoints: Vec<Arc<Endpoint>>,
    pub fallbacks: Vec<Fallback>,
    pub profile: Arc<Profile>,
    pub mode: Mode,
    /// Identifies the provider account, which issues signatures and has learned constraints. It is the cache id of
    /// the route's only endpoint, or else `pool_account_id`. A reload keeps it.
    pub account_id: Digest,
    /// Whether the endpoints are a hosted provider's own API.
    pub is_provider_host: bool,
    pub may_relocate: bool,
    pub compaction: CompactionPolicy,
    /// The operator's key, which replaces the client's.
    pub key: Option<Secret>,
    /// The header in which the profile sends the key, if it differs from the dialect's default.
    pub key_header: Option<HeaderName>,
    /// Whether users of the operator's key may access everything that the provider stores under that key.
    pub share_account: bool,
    pub stall_timeout: Duration,
    /// Whether the route was added automatically for a hosted provider's profile.
    pub is_built_in: bool,
    /// Whether a caller needs a user's token once users are configured, even if the route adds no operator's key.
    pub requires_token: bool,
    /// The account id that the route has as a pool: a hash of its name, its profile's name and `key_env`.
    pool_account_id: Digest,
    pub(super) models: Option<GlobSet>,
    aliases: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Routes {
    /// The routes at `/NAME/v1`: the configured ones in their given order, and then the built-in ones.
    named: Vec<Arc<Route>>,
    /// The route at `/v1`, for a model that matches no route's `models`.
    default: Option<Arc<Route>>,
}

impl Routes {
    pub(super) fn new(options: &ServeOptions) -> Result<Self, ConfigError> {
        let upstreams = || options.upstream.iter().flat_map(|argument| &argument.0);
        let list_urls = |name: Option<&str>| -> Vec<Secret> {
            let name = name.map(str::to_ascii_lowercase);
            let named_alike = upstreams().filter(|other| other.name.as_deref().map(str::to_ascii_lowercase) == name);
            named_alike.map(|upstream| upstream.url.clone()).collect()
        };
        let unnamed_urls = list_urls(None);
        let selected_profile =
            options.profile.as_deref().map(load_profile).transpose()?.or(options.parsed_profile.clone());

        let mut entries = options.route.clone();
        for name in upstreams().filter_map(|upstream| upstream.name.clone()) {
            let url = list_urls(Some(&name));
            match entries.iter_mut().find(|entry| entry.name.eq_ignore_ascii_case(&name)) {
                Some(entry) => entry.url = url,
                None => entries.push(RouteEntry { name, url, ..RouteEntry::default() }),
            }
        }
        let mut named: Vec<Arc<Route>> = Vec::new();
        for entry in &entries {
            // `--profile` applies to the unnamed upstream if there is one, otherwise to the only route, and otherwise to
            // the routes that have no profile of their own.
            let profile = match (&entry.profile, selected_profile.clone().filter(|_| unnamed_urls.is_empty())) {
                (Some(route_profile), _) => Some(load_profile(route_profile)?),
                (None, Some(selected_profile)) if entries.len() == 1 => Some(selected_profile),
                (None, selected_profile) => Profile::find_builtin(&entry.name).or(selected_profile),
            };
            let route = Route::new(entry, profile, options)?;
            if named.iter().any(|other| other.name == route.name) {
                return Err(ConfigError(format!("two routes are named {:?}", route.name)));
            }
            named.push(route.into());
        }

        let has_only_profile = selected_profile.is_some() && entries.is_empty();
        let mut default = None;
        if !unnamed_urls.is_empty() || has_only_profile {
            let entry =
                RouteEntry { name: DEFAULT_ROUTE_NAME.into(), url: unnamed_urls.clone(), ..RouteEntry::default() };
            default = Some(Route::new(&entry, selected_profile, options)?);
        }

        if options.builtin_routes.unwrap_or(unnamed_urls.is_empty()) {
            for profile in Profile::list_builtins().into_iter().filter(|profile| profile.base_url.is_some()) {
                if named.iter().all(|route| route.name != profile.name) {
                    let entry = RouteEntry { name: profile.name.clone(), ..RouteEntry::default() };
                    named.push(Route { is_built_in: true, ..Route::new(&entry, Some(profile), options)? }.into());
                }
            }
        }
        if named.is_empty() && default.is_none() {
            return Err(ConfigError("there is no route to serve; name one with --upstream".into()));
        }
        let routes = Self { named, default: default.map(Arc::new) };
        routes.check_fallbacks()?;
        Ok(routes)
    }

    /// Gives each route the account id that it has in `previous`, if it kept one of its endpoints. The
    /// routes must not be shared yet.
    pub fn inherit_account_ids(&mut self, previous: &Self) {
        for route in self.named.iter_mut().chain(&mut self.default).filter_map(Arc::get_mut) {
            let is_predecessor = |other: &&Arc<Route>| {
                other.name == route.name
                    && other.endpoints.iter().any(|endpoint| route.find_endpoint_index(endpoint.cache_id).is_some())
            };
            if let Some(predecessor) = previous.iter().find(is_predecessor) {
                route.account_id = predecessor.account_id;
            }
        }
    }

    /// Iterates over all routes, in the order in which their `models` are matched.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.named.iter().chain(&self.default)
    }

    /// Returns the route that a `fallback` names. The route at `/v1` is named `default`.
    pub fn find_fallback(&self, name: &str) -> Option<&Arc<Route>> {
        self.iter().find(|route| route.name.eq_ignore_ascii_case(name))
    }

    /// Whether any route falls back to `route`.
    pub fn is_fallback(&self, route: &Route) -> bool {
        let mut fallbacks = self.named.iter().flat_map(|other| &other.fallbacks);
        fallbacks.any(|fallback| fallback.route.eq_ignore_ascii_case(&route.name))
    }

    pub fn named(&self) -> &[Arc<Route>] {
        &self.named
    }

    pub fn find_by_name(&self, name: &str) -> Option<&Arc<Route>> {
        self.named.iter().find(|route| route.name.eq_ignore_ascii_case(name))
    }

    pub fn default(&self) -> Option<&Arc<Route>> {
        self.default.as_ref()
    }

    /// Returns the route for a request at `/v1` that names `model`.
    pub fn find_by_model(&self, model: &str) -> Option<&Arc<Route>> {
        let matches_model = |route: &&Arc<Route>| route.models.as_ref().is_some_and(|globs| globs.matches(model));
        self.named.iter().find(matches_model).or(self.default())
    }

    /// Whether the route at `/v1` depends on the model.
    pub fn has_model_routing(&self) -> bool {
        self.named.iter().any(|route| route.models.is_some())
    }

    /// Lists the non-default headers in which any route's upstream takes a key.
    pub fn key_headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.iter().filter_map(|route| route.key_header.as_ref())
    }
}

impl Route {
    fn new(entry: &RouteEntry, profile: Option<Arc<Profile>>, options: &ServeOptions) -> Result<Self, ConfigError> {
        let name = entry.name.trim_matches('/').to_ascii_lowercase();
        let owner = if name == DEFAULT_ROUTE_NAME { "the upstream".into() } else { format!("the route {name:?}") };
        let route_error = |reason: &str| ConfigError(format!("{owner}: {reason}"));
        let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !has_valid_characters || !name.starts_with(|first: char| first.is_ascii_alphanumeric()) || name == "v1" {
            return Err(route_error("`name` must consist of letters, digits, `-`, `_` and `.`, and not be `v1`"));
        }

        let configured_urls: Vec<_> =
            entry.url.iter().map(|url| BaseUrl::parse(url.expose())).collect::<Result<_, _>>().map_err(route_error)?;
        let infer_profile =
            || Profile::find_by_host(configured_urls.first().filter(|url| !url.is_messages_endpoint())?.host());
        let mut profile = match profile.or_else(infer_profile) {
            Some(profile) => profile,
            None => Profile::require_builtin("generic")?,
        };
        if !options.price.is_empty() {
            profile = profile.with_prices(options.price.iter().map(PriceEntry::as_override))?.into();
        }
        let key_env = entry.key_env.as_deref().unwrap_or("");
        let endpoints = build_endpoints(configured_urls, &profile, key_env).map_err(|reason| route_error(&reason))?;

        let key = entry.key_env.as_deref().map(|variable| read_secret_from_env(variable, &owner)).transpose()?;
        if key.as_ref().is_some_and(|key| HeaderValue::from_str(key.expose()).is_err()) {
            return Err(route_error("the key in `key_env` contains a character that is not valid in a header"));
        }
        if key.is_some() && entry.require_token == Some(false) {
            return Err(route_error("`require_token = false` would let anyone spend the key in `key_env`"));
        }
        let key_header = profile.key_header.as_deref().map(str::parse).transpose();
        let at = entry.compact_at.or(options.compact_at).map(|tokens| tokens.0);
        let pool_account_id = Digest::from_parts(&[name.as_bytes(), profile.name.as_bytes(), key_env.as_bytes()]);
        Ok(Self {
            account_id: if let [only] = &endpoints[..] { only.cache_id } else { pool_account_id },
            pool_account_id,
            is_provider_host: Profile::find_by_host(endpoints[0].base_url.host()).is_some(),
            fallbacks: entry.fallback.clone(),
            requires_token: entry.require_token.or(options.require_token).unwrap_or(true),
            mode: entry.mode.or(options.mode).unwrap_or_default(),
            may_relocate: entry.relocate.or(options.relocate).unwrap_or(true),
            compaction: CompactionPolicy {
                at,
                on_overflow: entry.compact_on_overflow.or(options.compact_on_overflow).unwrap_or(at.is_some()),
                keep_recent: entry.keep_recent.or(options.keep_recent).unwrap_or(DEFAULT_KEEP_RECENT),
            },
            key_header: key_header.map_err(|_| route_error("the profile's `key_header` is not a valid header name"))?,
            stall_timeout: options.stall_timeout.map_or(DEFAULT_STALL_TIMEOUT, |timeout| timeout.0),
            share_account: entry.share_account,
            is_built_in: false,
            models: entry.models.clone(),
            aliases: entry.aliases.clone(),
            name,
            endpoints,
            profile,
            key,
        })
    }

    /// Lists every credential that the route adds, in a header or in its URL.
    pub fn operator_keys(&self) -> impl Iterator<Item = &str> {
        let url_keys = self.endpoints.iter().flat_map(|endpoint| endpoint.base_url.credentials());
        self.key.iter().map(Secret::expose).chain(url_keys)
    }

    /// Whether a request that fails at one endpoint has another to go to.
    pub fn has_alternatives(&self) -> bool {
        self.endpoints.len() > 1 || !self.fallbacks.is_empty()
    }

    pub fn find_endpoint_index(&self, cache_id: Digest) -> Option<usize> {
        self.endpoints.iter().position(|endpoint| endpoint.cache_id == cache_id)
    }

    /// Whether one of the route's endpoints has the URL of `other`, whatever the key.
    pub fn has_same_url(&self, other: &Endpoint) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.label == other.label)
    }

    /// Whether `target` was on this route's account, with the present list of endpoints or an earlier one.
    pub fn has_served(&self, target: &UpstreamTarget) -> bool {
        [self.account_id, self.pool_account_id].contains(&target.account_id)
            || [target.get_cache_id(), target.account_id].iter().any(|id| self.find_endpoint_index(*id).is_some())
    }

    /// Returns the model whose rules apply to a request for `model`, which may be a deployment name.
    pub fn resolve_alias<'a>(&'a self, model: &'a str) -> &'a str {
        self.aliases
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(model))
            .map_or(model, |(_, target_model)| target_model)
    }
}
