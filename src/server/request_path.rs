//! Parses a request's path into a route and an endpoint.

use std::sync::Arc;

use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;

use super::login::select_login_route;
use crate::config::{Route, Routes};
use crate::dialect::detect;
use crate::pipeline::ProxyError;
use crate::transcript::Dialect;
use crate::upstream::RelativePath;

/// The API's own resources. They are under its version even if the client's base URL has none.
const VERSIONED_RESOURCES: [&str; 6] = ["chat", "completions", "embeddings", "messages", "models", "responses"];

/// The endpoints that compute their response to a POST from the request alone.
const STATELESS_POST_PATHS: [&str; 11] = [
    "audio/speech",
    "audio/transcriptions",
    "audio/translations",
    "completions",
    "detokenize",
    "embeddings",
    "images/edits",
    "images/generations",
    "moderations",
    "rerank",
    "tokenize",
];
const STATELESS_GET_RESOURCES: [&str; 3] = ["models", "health", "props"];

#[derive(Clone, Debug)]
pub(super) struct RequestPath {
    /// The route that the path names, if it names one.
    pub route: Option<Arc<Route>>,
    pub relative: RelativePath,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PathKind {
    Conversation(Dialect),
    TokenCount(Dialect),
    Other,
}

impl RequestPath {
    pub fn parse(path: &str, headers: &HeaderMap, routes: &Routes) -> Result<Self, ProxyError> {
        if has_dot_segment(path) {
            return Err(ProxyError::BadRequest("the path may not have a `.` or `..` segment".into()));
        }
        let mut path = path.trim_start_matches('/');
        // A route that is named like a resource must not capture that resource's requests.
        let route = routes.find_by_name(get_first_segment(path)).filter(|_| detect::from_endpoint_path(path).is_none());
        if route.is_some() {
            path = skip_first_segment(path);
        }
        let route = route.map(|route| select_login_route(route.clone(), routes, headers));
        let fixed_route = route.as_ref().or(routes.default().filter(|_| !routes.has_model_routing()));
        let strip_base_path =
            |route: &Arc<Route>| path.strip_prefix(&route.get_repeatable_path()?[1..])?.strip_prefix('/');
        let path_under_base = fixed_route.and_then(strip_base_path);
        let mut is_versioned = path_under_base.is_some();
        path = path_under_base.unwrap_or(path);
        while get_first_segment(path).eq_ignore_ascii_case("v1") {
            (path, is_versioned) = (skip_first_segment(path), true);
        }
        is_versioned |= VERSIONED_RESOURCES.contains(&get_first_segment(path));
        if let Some(route) = fixed_route.filter(|route| route.profile.native_paths.matches(path)) {
            return Err(ProxyError::NotFound(format!(
                "this path belongs to the native API of {}, which refrain does not serve; use a client for Chat \
                 Completions, Responses or Messages",
                route.profile.name
            )));
        }
        Ok(Self { route, relative: RelativePath { path: path.into(), is_versioned } })
    }

    pub fn classify(&self, method: &Method) -> PathKind {
        let path = &self.relative.path;
        if method != Method::POST {
            return PathKind::Other;
        }
        if let Some(dialect) = detect::from_endpoint_path(path).or_else(|| detect::from_nested_path(path)) {
            return PathKind::Conversation(dialect);
        }
        detect::from_token_count_path(path).map_or(PathKind::Other, PathKind::TokenCount)
    }

    /// Whether the request reads or changes nothing that the provider stores for an account.
    pub fn is_stateless(&self, method: &Method) -> bool {
        let path = self.relative.path.trim_end_matches('/');
        let path = path.strip_prefix("deployments/").map_or(path, skip_first_segment);
        match *method {
            Method::GET | Method::HEAD => STATELESS_GET_RESOURCES.contains(&get_first_segment(path)),
            Method::POST => STATELESS_POST_PATHS.contains(&path),
            _ => false,
        }
    }

    /// Whether the request's body may name an earlier response. It is stateless only if it names none.
    pub fn may_reference_history(&self, method: &Method) -> bool {
        let path = self.relative.path.trim_end_matches('/');
        method == Method::POST && ["responses/compact", "responses/input_tokens"].contains(&path)
    }

    /// Returns the id in `DELETE responses/ID`. Azure's paths have a prefix before `responses`.
    pub fn parse_deleted_response_id(&self, method: &Method) -> Option<String> {
        let mut segments = self.relative.path.rsplit('/').filter(|segment| !segment.is_empty());
        let (response_id, resource) = (segments.next()?, segments.next()?);
        let is_stored_response =
            detect::from_endpoint_path(resource).is_some_and(|dialect| dialect.spec().stores_responses);
        (method == Method::DELETE && is_stored_response)
            .then(|| percent_decode_str(response_id).decode_utf8_lossy().into_owned())
    }

    /// Returns the id in `responses/ID`, which further segments may follow.
    pub fn parse_response_id(&self) -> Option<String> {
        let is_stored_response = |resource: &str| {
            detect::from_endpoint_path(resource).is_some_and(|dialect| dialect.spec().stores_responses)
        };
        let response_id = self.relative.path.split('/').skip_while(|segment| !is_stored_response(segment)).nth(1)?;
        Some(percent_decode_str(response_id).decode_utf8_lossy().into_owned())
    }

    pub fn is_model_list(&self, method: &Method) -> bool {
        method == Method::GET && self.relative.path.trim_end_matches('/') == "models"
    }

    /// Returns the name in `models/NAME`.
    pub fn parse_model_name(&self) -> Option<String> {
        Some(percent_decode_str(self.relative.path.strip_prefix("models/")?).decode_utf8_lossy().into_owned())
    }

    /// Whether the endpoint follows a prefix, as in `deployments/NAME/chat/completions`.
    pub fn is_nested_endpoint(&self) -> bool {
        detect::from_nested_path(&self.relative.path).is_some()
    }
}

fn get_first_segment(path: &str) -> &str {
    path.split_once('/').map_or(path, |(segment, _)| segment)
}

fn skip_first_segment(path: &str) -> &str {
    path.split_once('/').map_or("", |(_, rest)| rest.trim_start_matches('/'))
}

/// Whether an upstream could resolve `path` to something outside its base URL. Some servers decode
/// escapes first, treat a backslash as a slash, or ignore what follows a semicolon.
fn has_dot_segment(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    decoded.split(['/', '\\']).any(|segment| matches!(segment.split(';').next(), Some("." | "..")))
}
