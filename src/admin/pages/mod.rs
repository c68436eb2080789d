//! The admin pages. They are rendered on the server, and load no external resources. Their one script, `live.js`,
//! only fetches the current page again when its data has changed.

mod activity;
mod causes;
mod chart;
mod display;
mod messages;
mod overview;
mod search;
mod sessions;
mod timeline;

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::middleware::map_response;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};

use crate::server::App;
use crate::service::ServiceError;
use crate::session;
use crate::store::{StoreError, StoreErrorKind};

/// This policy also forbids inline styles, so bars are SVG elements that are sized by attributes.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub(super) fn build_router() -> Router<Arc<App>> {
    Router::new()
        .route("/", get(overview::render_page))
        .route("/sessions", get(sessions::render_page))
        .route("/sessions/", get(sessions::render_page))
        .route("/sessions/{name}", get(timeline::render_page))
        .route("/sessions/{name}/", get(timeline::render_page))
        .route("/sessions/{name}/messages", get(messages::render_page))
        .route("/sessions/{name}/search", get(search::render_page))
        .route("/causes/{cause}", get(causes::render_page))
        .route("/version", get(activity::serve_version))
        .method_not_allowed_fallback(async || ErrorPage::new(StatusCode::METHOD_NOT_ALLOWED, "the pages are read-only"))
        .layer(map_response(async |response: Response| add_security_headers(response)))
}

/// The static files. They need no token, so that the page which asks for the token has its style sheet.
pub(super) fn build_asset_router() -> Router<Arc<App>> {
    let serve_asset = |media_type: &'static str, text: &'static str| {
        get(async move || add_security_headers(([(CONTENT_TYPE, media_type)], text)))
    };
    Router::new()
        .route("/live.js", serve_asset("text/javascript; charset=utf-8", include_str!("live.js")))
        .route("/style.css", serve_asset("text/css; charset=utf-8", include_str!("style.css")))
        .route("/icon.svg", serve_asset("image/svg+xml", include_str!("icon.svg")))
}

fn add_security_headers(response: impl IntoResponse) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // The browser must not keep a copy of a conversation that is later deleted.
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, response).into_response()
}

type PageResult = Result<Html<String>, ErrorPage>;
/// The result of parsing the query string, so that a handler can answer a parse error with an [`ErrorPage`].
type QueryResult<T> = Result<axum::extract::Query<T>, QueryRejection>;
type PathResult<T> = Result<axum::extract::Path<T>, PathRejection>;

/// The order of a list.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum SortOrder {
    #[default]
    Newest,
    Loss,
}

fn encode_query_value(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

fn render_template(template: &impl Template) -> PageResult {
    template.render().map(Html).map_err(ErrorPage::internal)
}

/// Calls `render_page` on a blocking thread, because a long session takes milliseconds, which would delay the proxy.
async fn render_blocking(render_page: impl FnOnce() -> PageResult + Send + 'static) -> PageResult {
    tokio::task::spawn_blocking(render_page).await.map_err(ErrorPage::internal)?
}

/// The position of one page in a list.
#[derive(Clone, Copy)]
struct Pagination {
    /// The page number, starting at 1.
    page: usize,
    page_size: usize,
    item_count: usize,
    /// Whether this page shows the last `page_size` items, which may include some from the previous page.
    is_tail: bool,
}

impl Pagination {
    /// Clamps `page` to the valid range.
    fn new(page: usize, page_size: usize, item_count: usize) -> Self {
        let unbounded = Self { page, page_size, item_count, is_tail: false };
        Self { page: page.clamp(1, unbounded.page_count()), ..unbounded }
    }

    /// Returns the last page, filled with items from the previous one.
    fn tail(page_size: usize, item_count: usize) -> Self {
        Self { is_tail: true, ..Self::new(usize::MAX, page_size, item_count) }
    }

    fn page_count(&self) -> usize {
        self.item_count.div_ceil(self.page_size).max(1)
    }

    fn item_range(&self) -> std::ops::Range<usize> {
        if self.is_tail {
            return self.item_count.saturating_sub(self.page_size)..self.item_count;
        }
        (self.page - 1) * self.page_size..(self.page * self.page_size).min(self.item_count)
    }
}

#[derive(Template)]
#[template(path = "error.html")]
pub(super) struct ErrorPage {
    status: StatusCode,
    message: String,
}

impl ErrorPage {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    fn internal(error: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        add_security_headers((self.status, Html(self.render().unwrap_or_default())))
    }
}

impl From<StoreError> for ErrorPage {
    fn from(error: StoreError) -> Self {
        let is_not_found = matches!(error.kind, StoreErrorKind::NotFound | StoreErrorKind::Ambiguous);
        Self::new(if is_not_found { StatusCode::NOT_FOUND } else { StatusCode::SERVICE_UNAVAILABLE }, error)
    }
}

impl From<session::SessionError> for ErrorPage {
    fn from(error: session::SessionError) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }
}

impl From<ServiceError> for ErrorPage {
    fn from(error: ServiceError) -> Self {
        Self::new(super::api::get_error_status(&error), error)
    }
}

impl From<PathRejection> for ErrorPage {
    fn from(rejection: PathRejection) -> Self {
        Self::new(StatusCode::NOT_FOUND, rejection.body_text())
    }
}

impl From<QueryRejection> for ErrorPage {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(StatusCode::BAD_REQUEST, rejection.body_text())
    }
}
