//! What the commands and the dispatcher ask of routes, besides selecting one.

use super::options::ServeOptions;
use super::routes::Route;

impl ServeOptions {
    /// Whether a URL is given for the route `name`, or for the route at `/v1`.
    pub fn has_upstream_for(&self, name: &str) -> bool {
        let mut upstreams = self.upstream.iter().flat_map(|argument| &argument.0);
        upstreams.any(|upstream| upstream.name.as_ref().is_none_or(|other| other.eq_ignore_ascii_case(name)))
            || self.route.iter().any(|entry| entry.name.eq_ignore_ascii_case(name) && !entry.url.is_empty())
    }
}

impl Route {
    /// Returns the path of the upstream's base URL, if a client may repeat it after the route's name. A path of one
    /// segment could be the name of a resource.
    pub fn get_repeatable_path(&self) -> Option<&str> {
        Some(self.endpoints[0].base_url.path()).filter(|path| path.matches('/').count() > 1)
    }
}
