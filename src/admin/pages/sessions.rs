//! The page that lists and searches sessions, and the lookup of the session that a URL names.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;

use super::activity::ActivityView;
use super::{
    ErrorPage, PageResult, Pagination, QueryResult, SortOrder, chart, display, encode_query_value, render_template,
};
use crate::server::{App, BaseUrlDescription};
use crate::service::{SearchParams, SearchResults, SessionEntry, SessionService};
use crate::store::{Session, SessionListQuery, SessionPage, Store, StoreError};

const PAGE_SIZE: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SessionsParams {
    #[serde(rename = "q")]
    search: String,
    sort: SortOrder,
    page: u32,
    /// Continues a search of message text.
    cursor: Option<String>,
}

#[derive(Template)]
#[template(path = "sessions.html")]
struct SessionsPage<'a> {
    search: &'a str,
    sort: SortOrder,
    pagination: Pagination,
    /// The sessions whose title, model, route, profile or id contains `search`.
    sessions: Vec<SessionEntry>,
    /// The sessions whose messages contain the words of `search`.
    results: SearchResults,
    activity: ActivityView,
    base_urls: Vec<BaseUrlDescription>,
}

pub(super) async fn render_page(State(app): State<Arc<App>>, params: QueryResult<SessionsParams>) -> PageResult {
    let SessionsParams { search, sort, page, cursor } = params?.0;
    let (search, page) = (search.trim(), page.max(1) as usize);
    let mut list = list_sessions(&app.store, search, sort, page).await?;
    let pagination = Pagination::new(page, PAGE_SIZE, list.total_count as usize);
    if pagination.page != page {
        list = list_sessions(&app.store, search, sort, pagination.page).await?;
    }
    // A page that continues a search of message text omits the list, and a later page of the list omits that search.
    let sessions = list.sessions.into_iter().filter(|_| cursor.is_none()).map(SessionEntry::from).collect();
    let mut results = SearchResults::default();
    if !search.is_empty() && pagination.page == 1 {
        let params = SearchParams { query: search.into(), cursor, ..SearchParams::default() };
        results = SessionService::new(app.store.clone()).search_messages(params).await?;
    }
    let (activity, base_urls) = (ActivityView::load(&app, None).await, app.list_base_urls());
    render_template(&SessionsPage { search, sort, pagination, sessions, results, activity, base_urls })
}

async fn list_sessions(store: &Store, search: &str, sort: SortOrder, page: usize) -> Result<SessionPage, StoreError> {
    let query =
        SessionListQuery { search: search.into(), tenant: None, limit: PAGE_SIZE, offset: (page - 1) * PAGE_SIZE };
    match sort {
        SortOrder::Newest => store.list_sessions(&query).await,
        SortOrder::Loss => store.rank_sessions_by_loss(&query, None, Timestamp::UNIX_EPOCH).await,
    }
}

impl SessionsPage<'_> {
    /// Returns the URL of this search, followed by `&` and `parameter`.
    fn build_link(&self, parameter: &str) -> String {
        format!("/sessions?q={}&{parameter}", encode_query_value(self.search))
    }

    /// Returns the URL of another page of this list, without the page number.
    fn build_page_link(&self) -> String {
        self.build_link(if self.sort == SortOrder::Loss { "sort=loss&page=" } else { "page=" })
    }
}

/// Loads the session `name`, which is an id, a unique prefix of one, or `last`.
pub(super) async fn load_session(store: &Store, name: &str) -> Result<(SessionEntry, Arc<Session>), ErrorPage> {
    let id = store.resolve_session_id(name).await?;
    match tokio::try_join!(store.get_listing(id), store.get_session(id))? {
        (Some(row), Some(session)) => Ok((row.into(), session)),
        _ => Err(ErrorPage::new(StatusCode::NOT_FOUND, "the session has just been deleted")),
    }
}
