//! The base URLs that an agent can use, for the startup message and the admin pages.

use serde::Serialize;

use super::App;
use crate::config::Route;

#[derive(Serialize)]
pub struct BaseUrlDescription {
    pub url: String,
    /// Where requests to `url` go.
    #[serde(rename = "to")]
    pub destination: String,
}

impl App {
    pub fn list_base_urls(&self) -> Vec<BaseUrlDescription> {
        let settings = self.settings.load();
        let (url, routes) = (&self.proxy_url, &settings.routes);
        let (built_in_routes, configured_routes): (Vec<_>, Vec<_>) =
            routes.named().iter().partition(|route| route.is_built_in);

        let mut base_urls = Vec::new();
        if routes.has_model_routing() {
            base_urls.push((format!("{url}/v1"), "by the model's name".to_owned()));
        }
        base_urls.extend(routes.default().map(|route| (format!("{url}/v1"), describe_route(route))));
        base_urls
            .extend(configured_routes.iter().map(|route| (format!("{url}/{}/v1", route.name), describe_route(route))));
        if let Some(first) = built_in_routes.first() {
            let names: Vec<_> = built_in_routes.iter().map(|route| route.name.as_str()).collect();
            base_urls
                .push((format!("{url}/NAME/v1"), format!("a hosted provider ({}): {}", first.mode, names.join(", "))));
        }
        base_urls.into_iter().map(|(url, destination)| BaseUrlDescription { url, destination }).collect()
    }
}

fn describe_route(route: &Route) -> String {
    let key = if route.key.is_some() { ", with the operator's key" } else { "" };
    let urls: Vec<_> = route.endpoints.iter().map(|endpoint| endpoint.label.as_str()).collect();
    let fallbacks: String = route.fallbacks.iter().map(|fallback| format!(", then {}", fallback.route)).collect();
    format!("{} (profile {}, {}{key}){fallbacks}", urls.join(", "), route.profile.name.escape_debug(), route.mode)
}
