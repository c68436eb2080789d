//! Serves `GET /v1/models` when the route depends on the model, by merging the lists of all routes at `/v1`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::header::ACCEPT_ENCODING;
use http::request::Parts;
use http::{HeaderValue, Response};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::passthrough::Forwarder;
use super::response::build_json_response;
use crate::config::{Route, Routes};
use crate::pipeline::{ProxyError, RouteAccess};
use crate::upstream::{Body, collect_body};

/// The longest that one route can delay the merged list.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_COUNT: usize = 20;

type Model = Map<String, Value>;

#[derive(Deserialize)]
struct ModelPage {
    data: Vec<Model>,
    #[serde(default)]
    has_more: bool,
    last_id: Option<String>,
}

/// Why a route gave no list: its error response, or the reason that there was none.
type ListingError = Box<Result<Response<Body>, ProxyError>>;

/// Lists each model of the routes that the caller may use, if a request for it would go to that route.
/// A route that fails contributes the names that its `models` spells out. If that leaves nothing, the
/// first failure is returned.
pub(super) async fn list_models(forwarder: Forwarder<'_>, access: &RouteAccess) -> Result<Response<Body>, ProxyError> {
    let routes = &access.settings.routes;
    let served: Vec<_> = routes.iter().filter(|route| !routes.list_model_patterns(route).is_empty()).collect();
    let listings = join_all(served.iter().map(|&route| {
        // The client's key is for one provider: the only route, or the one that serves requests without a model.
        let is_foreign = served.len() > 1 && !routes.find_by_model("").is_some_and(|other| Arc::ptr_eq(other, route));
        async move {
            access.check_access(route).map_err(|error| Box::new(Err(error)))?;
            let listing = fetch_models(Forwarder { is_foreign, ..forwarder }, route);
            tokio::time::timeout(LISTING_TIMEOUT, listing).await.unwrap_or_else(|_| Ok(list_configured(routes, route)))
        }
    }))
    .await;

    let (mut models, mut seen_ids, mut first_error) = (Vec::new(), HashSet::new(), None);
    for (route, listing) in served.into_iter().zip(listings) {
        let listed = listing.unwrap_or_else(|error| {
            first_error.get_or_insert(error);
            if access.check_access(route).is_ok() { list_configured(routes, route) } else { Vec::new() }
        });
        for mut model in listed {
            let Some(id) = model.get("id").and_then(Value::as_str).map(String::from) else { continue };
            if routes.find_by_model(&id).is_some_and(|selected| Arc::ptr_eq(selected, route)) && seen_ids.insert(id) {
                add_required_fields(&mut model, route);
                models.push(model);
            }
        }
    }
    if let Some(error) = first_error.filter(|_| models.is_empty()) {
        return *error;
    }
    let [first_id, last_id] = [models.first(), models.last()].map(|model| model.map(|model| &model["id"]));
    let list = json!({"object": "list", "data": models, "has_more": false, "first_id": first_id, "last_id": last_id});
    Ok(build_json_response(list.to_string()))
}

async fn fetch_models(forwarder: Forwarder<'_>, route: &Arc<Route>) -> Result<Vec<Model>, ListingError> {
    let mut head: Parts = forwarder.head.clone();
    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let mut models = Vec::new();
    for _ in 0..MAX_PAGE_COUNT {
        let result = Forwarder { head: &head, ..forwarder }.send_request(route, "", None, Default::default()).await;
        let (response, peer) = match result {
            Ok((response, peer)) if response.status().is_success() => (response, peer),
            failure => return Err(Box::new(failure.map(|(response, _)| response))),
        };
        let body = collect_body(response.into_body(), &peer).await.map_err(|error| Box::new(Err(error.into())))?;
        let page: ModelPage = serde_json::from_slice(&body).map_err(|_| {
            Box::new(Err(ProxyError::Internal(format!("the route {:?} returned no list of models", route.name))))
        })?;
        models.extend(page.data);
        let Some(last_id) = page.last_id.filter(|_| page.has_more) else { break };
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("after_id", &last_id).finish();
        head.uri = format!("/?{query}").parse().unwrap_or_default();
    }
    Ok(models)
}

fn list_configured(routes: &Routes, route: &Route) -> Vec<Model> {
    let names = routes.list_model_patterns(route).into_iter().filter(|pattern| !pattern.contains(['*', '?', '[']));
    names.map(|name| Map::from_iter([("id".into(), name.into())])).collect()
}

/// Adds the fields that OpenAI's and Anthropic's SDKs require, since the route may speak the other API.
fn add_required_fields(model: &mut Model, route: &Route) {
    let defaults = [
        ("object", json!("model")),
        ("created", json!(0)),
        ("owned_by", json!(route.name)),
        ("type", json!("model")),
        ("display_name", model["id"].clone()),
        ("created_at", json!("1970-01-01T00:00:00Z")),
    ];
    for (key, value) in defaults {
        model.entry(key).or_insert(value);
    }
}
