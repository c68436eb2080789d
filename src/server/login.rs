//! Handles logins: selects the route that takes a login's token, and identifies the user of a token that is refreshed.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use serde::Deserialize;

use super::caller::{Caller, Identity};
use crate::config::{Route, Routes};
use crate::pipeline::RouteAccess;
use crate::upstream::credentials::strip_bearer_scheme;

#[derive(Deserialize)]
struct TokenClaims {
    iss: String,
    sub: String,
}

/// Returns the route whose profile takes the login in `headers` in place of `route`, or else `route`.
pub(super) fn select_login_route(route: Arc<Route>, routes: &Routes, headers: &HeaderMap) -> Arc<Route> {
    let takes_login = |other: &&Arc<Route>| {
        let login = &other.profile.login;
        login.replaces.as_ref() == Some(&route.profile.name)
            && login.account_header.as_ref().is_some_and(|name| headers.contains_key(name))
            // A gateway that the user configured may take the login itself.
            && (route.is_provider_host || !other.is_built_in)
    };
    routes.named().iter().find(takes_login).filter(|_| route.key.is_none()).cloned().unwrap_or(route)
}

/// Returns the identity in the claims of the caller's JSON web token, if the upstream accepts the request only after
/// verifying that token. The signature is not checked here: see `pipeline::logins`.
pub(super) fn identify_login(caller: &Caller, headers: &HeaderMap, routes: &RouteAccess) -> Option<Identity> {
    let default_route = routes.settings.routes.default().filter(|_| !routes.depends_on_model());
    let route = routes.named_route.as_ref().or(default_route)?;
    let login = &route.profile.login;
    // Another key or a fallback could get the request accepted without the token.
    if !login.verifies_jwt || route.operator_keys().next().is_some() || !route.fallbacks.is_empty() {
        return None;
    }
    let token = strip_bearer_scheme(headers.get(AUTHORIZATION)?);
    if caller.identity.as_bytes() != token {
        return None;
    }
    let [_header, payload, _signature] = token.split(|byte| *byte == b'.').collect::<Vec<_>>()[..] else { return None };
    let claims: TokenClaims = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    let account = login.account_header.as_ref().and_then(|name| headers.get(name)).map(HeaderValue::as_bytes);
    let parts = [route.name.as_bytes(), claims.iss.as_bytes(), claims.sub.as_bytes(), account.unwrap_or_default()];
    (!claims.sub.is_empty()).then(|| Identity::from_claims(&parts))
}
