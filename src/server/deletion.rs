//! Serves `DELETE /responses/ID`, which also has to remove the response from refrain's store.

use http::Response;

use super::response::build_json_response;
use crate::pipeline::{ProxyError, RouteAccess, delete_response, is_local_response};
use crate::store::Store;
use crate::transcript::TenantId;
use crate::upstream::Body;

/// Awaits `forward_request` unless only refrain stores the response, and deletes the stored copy on success.
pub(super) async fn serve_response_deletion(
    store: &Store,
    routes: &RouteAccess,
    tenant: TenantId,
    response_id: &str,
    forward_request: impl Future<Output = Result<Response<Body>, ProxyError>>,
) -> Result<Response<Body>, ProxyError> {
    let is_upstream_stateless = routes
        .select_route("")
        .is_ok_and(|route| route.profile.resolve_rules("", &Default::default()).wire.stores_responses == Some(false));
    // While the store is unavailable this fails before the upstream deletes anything, so a retry works.
    let response = if is_local_response(store, tenant, response_id, is_upstream_stateless).await? {
        build_json_response(serde_json::json!({"id": response_id, "object": "response", "deleted": true}).to_string())
    } else {
        forward_request.await?
    };
    if response.status().is_success() {
        delete_response(store, tenant, response_id).await?;
    }
    Ok(response)
}
