//! The admin listener: health checks, metrics, the JSON API and the pages.

mod access;
mod api;
mod metrics;
mod pages;
mod token;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use http::StatusCode;

pub use token::GeneratedToken;

use crate::server::App;

pub fn build_router(app: Arc<App>, on_loopback: bool) -> Router {
    let access_state = access::AccessState { app: app.clone(), on_loopback };
    // Every route that can return conversation text must be in this router, which requires the admin token.
    let protected_routes = Router::new()
        .merge(api::build_router())
        .merge(pages::build_router())
        .fallback(async || pages::ErrorPage::new(StatusCode::NOT_FOUND, "there is no page at this address"));
    let public_routes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(check_readiness));
    let public_routes = public_routes.route("/metrics", get(metrics::serve_metrics)).merge(pages::build_asset_router());
    public_routes
        .merge(protected_routes.layer(from_fn_with_state(access_state.clone(), access::require_token)))
        .layer(from_fn_with_state(access_state, access::enforce_origin_policy))
        .with_state(app)
}

/// Readiness does not depend on the store, because the proxy forwards requests without it.
async fn check_readiness(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    if app.draining.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}
