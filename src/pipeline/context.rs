//! What the pipeline knows of a request besides its body.

use std::sync::Arc;

use http::HeaderValue;

use super::ProxyError;
use crate::config::{Route, ServerSettings};
use crate::dialect::read::ParsedRequest;
use crate::ingest::{ChangeDetectionConfig, SessionQuery};
use crate::transcript::{Dialect, TenantId};

/// The request header that names a stored session to continue.
pub const CONTINUE_HEADER: &str = "x-refrain-continue";

/// The headers in which clients name their own session. The one for a sub-agent's parent comes first,
/// so that the sub-agent is stored in its parent's session.
pub const SESSION_ID_HEADERS: [&str; 6] = [
    "x-parent-session-id",
    "x-session-id",
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-conversation-id",
];

/// The most characters of a client's value that an error message quotes.
const MAX_QUOTED_CHARACTERS: usize = 100;

#[derive(Clone)]
pub struct RequestContext {
    pub dialect: Dialect,
    pub tenant: TenantId,
    /// A keyed hash of the request's JSON web token, if `tenant` is derived from that token's claims.
    pub login_token_id: Option<TenantId>,
    /// The value of the first of [`SESSION_ID_HEADERS`] that the request has.
    pub client_session_id: Option<HeaderValue>,
    /// The value of [`CONTINUE_HEADER`].
    pub continued_session_id: Option<HeaderValue>,
    /// Whether an id is enough to continue a stored session. It is not where several people may share a tenant.
    pub may_continue_by_id: bool,
    /// The request has the credential of a subscription, which is never kept for pings.
    pub has_subscription_token: bool,
    /// The name of the configured user whose token the request has.
    pub user: Option<String>,
    pub routes: RouteAccess,
}

/// The settings as they were when a request arrived, and the routes that the request may use.
#[derive(Clone)]
pub struct RouteAccess {
    pub settings: Arc<ServerSettings>,
    /// The route that the request's path names.
    pub named_route: Option<Arc<Route>>,
    /// The request carries the token of a configured user.
    pub has_token: bool,
    /// The listener that received the request is bound to a loopback address.
    pub is_loopback: bool,
}

impl RequestContext {
    /// The context of a local request that has no headers, and names no route.
    pub fn local(settings: Arc<ServerSettings>, dialect: Dialect, tenant: TenantId) -> Self {
        let routes = RouteAccess { settings, named_route: None, has_token: false, is_loopback: true };
        Self {
            dialect,
            tenant,
            login_token_id: None,
            client_session_id: None,
            continued_session_id: None,
            may_continue_by_id: true,
            has_subscription_token: false,
            user: None,
            routes,
        }
    }

    /// Identifies the credential that an upstream accepts or rejects.
    pub(super) fn get_credential_id(&self) -> TenantId {
        self.login_token_id.unwrap_or(self.tenant)
    }

    pub(super) fn build_session_query<'r>(&self, request: &'r ParsedRequest) -> SessionQuery<'r> {
        SessionQuery::new(request, self.client_session_id.as_ref().map(HeaderValue::as_bytes))
    }

    pub(super) fn get_change_detection_config(&self) -> ChangeDetectionConfig<'_> {
        let settings = &self.routes.settings;
        ChangeDetectionConfig { volatile: &settings.volatile, pruned_placeholders: &settings.pruned_placeholders }
    }
}

impl RouteAccess {
    /// Returns the route for `model`, or an error if there is none or the caller may not use it.
    pub fn select_route(&self, model: &str) -> Result<Arc<Route>, ProxyError> {
        let route = self.named_route.as_ref().or_else(|| self.settings.routes.find_by_model(model));
        let route = route.ok_or_else(|| self.build_no_route_error(model))?;
        self.check_access(route)?;
        Ok(route.clone())
    }

    /// Lists the fallbacks of `route` that the caller may use, each with the model to request instead of `model`.
    pub fn iter_fallbacks<'a>(
        &'a self,
        route: &'a Route,
        model: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<Route>, &'a str)> {
        route.fallbacks.iter().filter_map(move |fallback| {
            let target = self.settings.routes.find_fallback(&fallback.route)?;
            self.check_access(target).ok().map(|()| (target, fallback.model.as_deref().unwrap_or(model)))
        })
    }

    /// Returns an error if the caller may not use `route`.
    pub fn check_access(&self, route: &Route) -> Result<(), ProxyError> {
        if self.has_token {
            return Ok(());
        }
        let has_users = !self.settings.access.users.is_empty();
        if (has_users || !self.is_loopback) && route.operator_keys().next().is_some() {
            let remedy = if has_users { "send yours as the API key" } else { "the config file has no [[user]] yet" };
            let name = &route.name;
            return Err(ProxyError::Unauthorized(format!(
                "the route {name:?} adds the operator's key, so it needs a user's token; {remedy}"
            )));
        }
        if has_users && route.requires_token {
            return Err(ProxyError::Unauthorized(format!(
                "the route {:?} needs a user's token; send yours as the API key, or in x-refrain-token beside \
                 your own key",
                route.name
            )));
        }
        Ok(())
    }

    /// Whether several people use the operator's account on `route`, and must not reach what the
    /// provider stores for the others.
    pub fn is_shared_account(&self, route: &Route) -> bool {
        let access = &self.settings.access;
        let is_team = !access.users.is_empty() || access.tenant_header.is_some();
        is_team && !route.share_account && route.operator_keys().next().is_some()
    }

    /// Whether the route depends on the body's `model`, so that the body must be read first.
    pub fn depends_on_model(&self) -> bool {
        self.named_route.is_none() && self.settings.routes.has_model_routing()
    }

    fn build_no_route_error(&self, model: &str) -> ProxyError {
        let names: Vec<_> = self.settings.routes.named().iter().map(|route| route.name.as_str()).collect();
        let subject = match model {
            "" => "this path".into(),
            model => format!("the model {:?}", truncate_for_error(model)),
        };
        ProxyError::NotFound(format!(
            "no route serves {subject}; use a base URL that ends in /NAME/v1, where NAME is one of: {}",
            names.join(", ")
        ))
    }
}

/// Shortens a client's value, which may have any length, for use in an error message.
pub fn truncate_for_error(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARACTERS).collect()
}
