//! The handler of `/metrics`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;

use crate::server::App;

pub(super) async fn serve_metrics(State(app): State<Arc<App>>) -> Response {
    let endpoints = app.sample_endpoints();
    // Encoding thousands of series takes milliseconds, which would delay the streams on a runtime thread.
    match tokio::task::spawn_blocking(move || app.telemetry.encode_metrics(&app.store.get_health(), &endpoints)).await {
        Ok(Ok(text)) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "can't gather the metrics\n").into_response(),
    }
}
