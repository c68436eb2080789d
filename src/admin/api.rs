//! The JSON API. `docs/api.md` lists its routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::response::{IntoResponse, Json, Response};
use axum::routing::{any, get, post};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::pipeline::ProxyError;
use crate::profile::Profile;
use crate::server::App;
use crate::service::{
    BranchParams, CheckpointParams, CompactParams, ExplainParams, GrepParams, ImportOwner, ListParams, ProjectParams,
    SearchParams, ServiceError, SessionService,
};
use crate::session;
use crate::store::StoreErrorKind;

/// The header of an import request that holds the API key whose tenant will own the session.
const KEY_HEADER: &str = "x-refrain-key";
/// The `limit` of a list or search that specifies none, which bounds the memory that the response needs.
const DEFAULT_LIMIT: u16 = 1000;

type ApiResult<T = Response> = Result<T, ApiError>;

pub fn build_router() -> Router<Arc<App>> {
    Router::new()
        .route("/api/sessions", get(list_sessions).post(import_session))
        .route("/api/grep", get(grep_sessions))
        .route("/api/search", get(search_messages))
        .route("/api/sessions/{id}", get(show_session).delete(delete_session))
        .route("/api/sessions/{id}/tenant", axum::routing::delete(delete_tenant))
        .route("/api/sessions/{id}/explain", get(explain_session))
        .route("/api/sessions/{id}/export", get(export_session))
        .route("/api/sessions/{id}/project", get(project_session))
        .route("/api/sessions/{id}/compact", post(schedule_compaction))
        .route("/api/sessions/{id}/checkpoints", get(list_checkpoints).post(create_checkpoint))
        .route("/api/sessions/{id}/rewind", post(rewind_session))
        .route("/api/sessions/{id}/fork", post(fork_session))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not support the request's method")
        })
        .route("/api/{*rest}", any(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route")))
        .layer(axum::middleware::map_response(async |response: Response| {
            ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
        }))
}

async fn list_sessions(service: SessionService, QueryParams(mut params): QueryParams<ListParams>) -> ApiResult {
    params.limit.get_or_insert(DEFAULT_LIMIT.into());
    let list = service.list_sessions(params).await?;
    let headers = [("x-total-count", list.total_count), ("x-unreadable-count", list.unreadable_ids.len() as u64)];
    Ok((headers, Json(list.sessions)).into_response())
}

async fn grep_sessions(service: SessionService, QueryParams(mut params): QueryParams<GrepParams>) -> ApiResult {
    params.limit.get_or_insert(DEFAULT_LIMIT.into());
    Ok(Json(service.grep_sessions(params).await?).into_response())
}

async fn search_messages(service: SessionService, QueryParams(mut params): QueryParams<SearchParams>) -> ApiResult {
    params.limit = params.limit.map(|limit| limit.min(DEFAULT_LIMIT.into()));
    Ok(Json(service.search_messages(params).await?).into_response())
}

async fn show_session(service: SessionService, Path(id): Path<String>, params: QueryParams<BranchParams>) -> ApiResult {
    Ok(Json(service.show_session(&id, params.0).await?).into_response())
}

async fn explain_session(
    service: SessionService,
    Path(id): Path<String>,
    params: QueryParams<ExplainParams>,
) -> ApiResult {
    Ok(Json(service.explain_session(&id, params.0).await?).into_response())
}

async fn export_session(
    service: SessionService,
    Path(id): Path<String>,
    params: QueryParams<BranchParams>,
) -> ApiResult {
    Ok(build_json_response(service.export_session(&id, params.0).await?))
}

async fn project_session(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    params: QueryParams<ProjectParams>,
) -> ApiResult {
    // An API request can name only a route's profile or a built-in one, so that it cannot read files.
    let settings = app.settings.load_full();
    let find_profile = move |name: &str| {
        let mut routes = settings.routes.named().iter().chain(settings.routes.default());
        match routes.find(|route| route.profile.name == name) {
            Some(route) => Ok(route.profile.clone()),
            None => Profile::require_builtin(name).map_err(|error| error.to_string()),
        }
    };
    let service = SessionService::new(app.store.clone());
    Ok(build_json_response(service.project_session(&id, params.0, find_profile).await?.body))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ImportParams {
    tenant_of: Option<String>,
}

async fn import_session(
    service: SessionService,
    QueryParams(params): QueryParams<ImportParams>,
    headers: HeaderMap,
    LimitedBody(file): LimitedBody,
) -> ApiResult {
    let owner = match (headers.get(KEY_HEADER), &params.tenant_of) {
        (None, None) => ImportOwner::Unclaimed,
        (None, Some(name)) => ImportOwner::TenantOf(name),
        (Some(key), None) if !key.is_empty() => ImportOwner::Key(key.as_bytes()),
        _ => return Err(ApiError::bad_request(format!("specify either a key in {KEY_HEADER} or `tenant_of`"))),
    };
    Ok((StatusCode::CREATED, Json(service.import_session(file, owner).await?)).into_response())
}

async fn schedule_compaction(
    service: SessionService,
    Path(id): Path<String>,
    params: JsonParams<CompactParams>,
) -> ApiResult {
    Ok((StatusCode::ACCEPTED, Json(service.schedule_compaction(&id, params.0).await?)).into_response())
}

async fn list_checkpoints(service: SessionService, Path(id): Path<String>) -> ApiResult {
    Ok(Json(service.list_checkpoints(&id).await?).into_response())
}

async fn create_checkpoint(
    service: SessionService,
    Path(id): Path<String>,
    params: JsonParams<CheckpointParams>,
) -> ApiResult {
    Ok((StatusCode::CREATED, Json(service.create_checkpoint(&id, params.0).await?)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RewindParams {
    to: String,
}

async fn rewind_session(
    service: SessionService,
    Path(id): Path<String>,
    JsonParams(params): JsonParams<RewindParams>,
) -> ApiResult {
    Ok(Json(service.rewind_session(&id, params.to).await?).into_response())
}

async fn fork_session(service: SessionService, Path(id): Path<String>, params: JsonParams<BranchParams>) -> ApiResult {
    Ok((StatusCode::CREATED, Json(service.fork_session(&id, params.0).await?)).into_response())
}

async fn delete_session(service: SessionService, Path(id): Path<String>) -> ApiResult {
    Ok(Json(service.delete_sessions(&[id]).await?).into_response())
}

async fn delete_tenant(service: SessionService, Path(id): Path<String>) -> ApiResult {
    Ok(Json(service.delete_tenant_of(&id).await?).into_response())
}

fn build_json_response(json: Vec<u8>) -> Response {
    ([(CONTENT_TYPE, "application/json")], json).into_response()
}

/// An error response, in the same JSON format as the proxy's own errors.
struct ApiError {
    status: StatusCode,
    message: String,
}

impl ApiError {
    fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

pub(super) fn get_error_status(error: &ServiceError) -> StatusCode {
    match error {
        ServiceError::InvalidParameter(_) | ServiceError::Session(session::SessionError::InvalidImport { .. }) => {
            StatusCode::BAD_REQUEST
        }
        ServiceError::Session(session::SessionError::NotFound(_)) => StatusCode::NOT_FOUND,
        ServiceError::Session(session::SessionError::Ambiguous(_)) => StatusCode::CONFLICT,
        ServiceError::Session(session::SessionError::Refused(_)) => StatusCode::UNPROCESSABLE_ENTITY,
        ServiceError::Store(error) => match error.kind {
            StoreErrorKind::NotFound => StatusCode::NOT_FOUND,
            StoreErrorKind::Ambiguous => StatusCode::CONFLICT,
            StoreErrorKind::Incompatible => StatusCode::UNPROCESSABLE_ENTITY,
            StoreErrorKind::Unavailable | StoreErrorKind::Corrupt => StatusCode::SERVICE_UNAVAILABLE,
            StoreErrorKind::Undecodable => StatusCode::INTERNAL_SERVER_ERROR,
        },
        ServiceError::Panicked(_) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<ServiceError> for ApiError {
    fn from(error: ServiceError) -> Self {
        Self::new(get_error_status(&error), error)
    }
}

impl From<ProxyError> for ApiError {
    fn from(error: ProxyError) -> Self {
        Self::new(error.get_status(), error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        (self.status, Json(serde_json::json!({"error": {"message": self.message, "code": code}}))).into_response()
    }
}

impl FromRequestParts<Arc<App>> for SessionService {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(_: &mut Parts, app: &Arc<App>) -> Result<Self, Self::Rejection> {
        Ok(Self::new(app.store.clone()))
    }
}

/// Extracts parameters from the query string.
struct QueryParams<T>(T);

impl<T: DeserializeOwned> FromRequestParts<Arc<App>> for QueryParams<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &Arc<App>) -> ApiResult<Self> {
        let query = Query::try_from_uri(&head.uri).map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        Ok(Self(query.0))
    }
}

/// Extracts the request body, within the proxy's limits on size and time.
struct LimitedBody(Bytes);

impl FromRequest<Arc<App>> for LimitedBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> ApiResult<Self> {
        let limits = app.settings.load().limits;
        let collect_body = tokio::time::timeout(
            limits.body_timeout,
            Limited::new(request.into_body(), limits.max_body_bytes).collect(),
        );
        match collect_body.await.map_err(|_| ProxyError::BodyTimeout(limits.body_timeout))? {
            Ok(body) => Ok(Self(body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(ProxyError::BodyTooLarge(limits.max_body_bytes).into()),
            Err(error) => Err(ApiError::bad_request(format!("reading the request body failed: {error}"))),
        }
    }
}

/// Extracts parameters from a JSON body. An empty body is equivalent to `{}`.
struct JsonParams<T>(T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for JsonParams<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> ApiResult<Self> {
        // If `?at=…` were ignored, the operation would silently apply to the wrong message.
        if request.uri().query().is_some_and(|query| !query.is_empty()) {
            return Err(ApiError::bad_request("this route takes its parameters in a JSON body, not in the query"));
        }
        let LimitedBody(body) = LimitedBody::from_request(request, app).await?;
        let json: &[u8] = if body.trim_ascii().is_empty() { b"{}" } else { &body };
        serde_json::from_slice(json)
            .map(Self)
            .map_err(|error| ApiError::bad_request(format!("invalid request body: {error}")))
    }
}
