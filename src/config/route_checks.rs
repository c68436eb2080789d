//! Checks that involve several routes.

use super::error::ConfigError;
use super::routes::{Route, Routes};

impl Routes {
    pub(super) fn check_fallbacks(&self) -> Result<(), ConfigError> {
        for route in self.named() {
            for fallback in &route.fallbacks {
                let name = &fallback.route;
                let build_error =
                    |reason| Err(ConfigError(format!("the route {:?}: the fallback {name:?} {reason}", route.name)));
                let Some(target) = self.find_fallback(name) else { return build_error("is not a route") };
                if fallback.model.as_ref().is_some_and(|model| model.trim().is_empty()) {
                    return build_error("has an empty `model`");
                }
                if target.name == route.name && fallback.model.is_none() {
                    return build_error("is the route itself, so it needs another `model`");
                }
                let is_foreign = target.endpoints.iter().any(|endpoint| !route.has_same_url(endpoint));
                if is_foreign && target.is_provider_host && target.operator_keys().next().is_none() {
                    return build_error("needs `key_env`, because a client's key is never sent to another provider");
                }
            }
        }
        Ok(())
    }

    /// Describes each route that receives none of the requests at `/v1` that its `models` pattern asks for,
    /// because an earlier route matches them all.
    pub fn list_shadowed_routes(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for route in self.iter().filter(|route| !self.is_fallback(route)) {
            for pattern in self.list_model_patterns(route) {
                // A pattern that matches another's text, wildcards included, matches all of that one's models.
                if let Some(earlier) = self.find_by_model(pattern).filter(|selected| self.precedes(selected, route)) {
                    warnings.push(format!(
                        "the route {:?} shadows the route {:?} for the models {pattern:?}; put the more specific route \
                         first, or list replicas in one route's `url`",
                        earlier.name, route.name
                    ));
                }
            }
        }
        warnings
    }

    /// Lists the patterns of the models for which `route` asks at `/v1`.
    pub fn list_model_patterns<'a>(&self, route: &'a Route) -> Vec<&'a str> {
        match &route.models {
            Some(globs) => globs.iter_patterns().collect(),
            None if self.default().is_some_and(|default| std::ptr::eq(&**default, route)) => vec!["*"],
            None => Vec::new(),
        }
    }

    fn precedes(&self, first: &Route, second: &Route) -> bool {
        self.iter().take_while(|route| route.name != second.name).any(|route| route.name == first.name)
    }
}
