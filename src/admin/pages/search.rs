//! The page that searches the messages of one session.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use serde::Deserialize;

use super::{PageResult, PathResult, QueryResult, display, render_template, sessions};
use crate::server::App;
use crate::service::{SearchParams, SearchResults, SessionEntry, SessionService};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SessionSearchParams {
    #[serde(rename = "q")]
    search: String,
}

#[derive(Template)]
#[template(path = "search.html")]
struct SearchPage<'a> {
    entry: SessionEntry,
    search: &'a str,
    results: SearchResults,
}

pub(super) async fn render_page(
    State(app): State<Arc<App>>,
    name: PathResult<String>,
    params: QueryResult<SessionSearchParams>,
) -> PageResult {
    let (name, params) = (name?.0, params?.0);
    let ((entry, _), search) = (sessions::load_session(&app.store, &name).await?, params.search.trim());
    let mut results = SearchResults::default();
    if !search.is_empty() {
        let params =
            SearchParams { query: search.into(), session: Some(entry.id.to_string()), ..SearchParams::default() };
        results = SessionService::new(app.store.clone()).search_messages(params).await?;
    }
    render_template(&SearchPage { entry, search, results })
}
