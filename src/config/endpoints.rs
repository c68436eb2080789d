//! The endpoints of a route. Those of one route are replicas: they serve the same models for one account.

use std::sync::Arc;

use super::url::BaseUrl;
use crate::profile::Profile;
use crate::transcript::Digest;

#[derive(Debug)]
pub struct Endpoint {
    pub base_url: BaseUrl,
    /// The base URL without its query string, which names the endpoint in logs, metrics and transcripts.
    pub label: String,
    /// Identifies the endpoint's prefix cache: a hash of `label` and of the route's `key_env`.
    pub cache_id: Digest,
}

/// Builds the endpoints for `configured_urls`, or for the URL of `profile` if there are none. The result is not empty.
pub(super) fn build_endpoints(
    configured_urls: Vec<BaseUrl>,
    profile: &Profile,
    key_env: &str,
) -> Result<Vec<Arc<Endpoint>>, String> {
    let urls = match profile.base_url.as_deref().map(BaseUrl::parse).transpose()? {
        Some(profile_url) if configured_urls.is_empty() => vec![profile_url.mark_complete()],
        Some(profile_url) => configured_urls.into_iter().map(|url| url.complete_path_from(&profile_url)).collect(),
        None if configured_urls.is_empty() => {
            return Err(format!("the profile {:?} has no URL; give one with --upstream or `url`", profile.name));
        }
        None => configured_urls,
    };
    let find_provider = |url: &BaseUrl| Profile::find_by_host(url.host()).map(|profile| profile.name.clone());
    let mut endpoints: Vec<Arc<Endpoint>> = Vec::new();
    for base_url in &urls {
        let label = base_url.to_string();
        if find_provider(base_url) != find_provider(&urls[0]) {
            return Err(format!(
                "{} and {label} are different providers, and each would receive the other's keys; \
                 give each its own route, and name one in the other's `fallback`",
                urls[0]
            ));
        }
        match endpoints.iter().find(|endpoint| endpoint.label == label) {
            Some(duplicate) if duplicate.base_url.query() == base_url.query() => {}
            Some(_) => {
                return Err(format!(
                    "{label} is listed twice, with different query strings; endpoints must differ in host, port or path"
                ));
            }
            None => {
                let cache_id = Digest::from_parts(&[label.as_bytes(), key_env.as_bytes()]);
                endpoints.push(Endpoint { base_url: base_url.clone(), label, cache_id }.into());
            }
        }
    }
    Ok(endpoints)
}
