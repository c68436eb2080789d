//! The page that shows the messages of a branch or of a request. Only the messages on the requested page are decoded.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use serde::Deserialize;

use super::activity::ActivityView;
use super::{PageResult, Pagination, PathResult, QueryResult, display, render_blocking, render_template, sessions};
use crate::server::App;
use crate::service::SessionEntry;
use crate::session::{self, MessageSelection, MessageView, MessageViewBuilder, SelectionOrigin, SessionError};
use crate::transcript::{EventId, FinishStatus, Message, MessageId, Transcript};

const PAGE_SIZE: usize = 50;
/// The length at which a text is truncated, unless its message is selected.
const EXCERPT_BYTES: usize = 4000;

/// The first of `request`, `revision` and `end` that is set chooses the messages. The default is the current branch.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct MessagesParams {
    /// The number of a request.
    request: Option<usize>,
    /// The `revision` of a search match.
    revision: Option<EventId>,
    /// The last message of a branch.
    end: Option<MessageId>,
    /// The default is the page of the selected message, or else the newest messages.
    page: Option<usize>,
    /// The message to show in full. If it is not on the current branch, it is also the default for `end`.
    #[serde(rename = "at")]
    selected_id: Option<MessageId>,
}

#[derive(Template)]
#[template(path = "messages.html")]
struct MessagesPage {
    entry: SessionEntry,
    activity: ActivityView,
    selected_id: Option<MessageId>,
    origin: SelectionOrigin,
    /// The start of a query string that chooses these messages, to which another parameter can be appended.
    query_prefix: String,
    tools: Vec<String>,
    /// The leading system messages.
    system: Vec<MessageView>,
    messages: Vec<MessageView>,
    pagination: Pagination,
}

pub(super) async fn render_page(
    State(app): State<Arc<App>>,
    name: PathResult<String>,
    params: QueryResult<MessagesParams>,
) -> PageResult {
    let (name, params) = (name?.0, params?.0);
    let (entry, session) = sessions::load_session(&app.store, &name).await?;
    let activity = ActivityView::load(&app, Some(entry.id)).await;
    render_blocking(move || {
        render_template(&session.read(|transcript| MessagesPage::new(entry, activity, transcript, &params))?)
    })
    .await
}

impl MessagesParams {
    /// Returns the messages that the parameters choose, and the value for [`MessagesPage::query_prefix`].
    fn select_messages(
        &self,
        transcript: &Transcript,
        view_builder: &MessageViewBuilder,
    ) -> Result<(MessageSelection, String), SessionError> {
        if let Some(number) = self.request {
            return Ok((session::select_request(transcript, number)?, format!("?request={number}&")));
        }
        if let Some(id) = self.revision {
            return Ok((session::select_revision(transcript, id)?, format!("?revision={id}&")));
        }
        let branch = session::get_current_branch(transcript)?;
        let is_on_current_branch = |id| {
            branch.messages.iter().any(|message| message.id == id)
                || view_builder.build_system_views(&branch.turn).iter().any(|view| view.id == id)
        };
        let Some(end_id) = self.end.or(self.selected_id.filter(|&id| !is_on_current_branch(id))) else {
            return Ok((MessageSelection { branch, origin: SelectionOrigin::CurrentBranch }, "?".into()));
        };
        let branch = transcript
            .find_branch_ending_at(end_id)
            .ok_or_else(|| SessionError::NotFound("this session has no such message".into()))?;
        Ok((MessageSelection { branch, origin: SelectionOrigin::OtherBranch }, format!("?end={end_id}&")))
    }
}

impl MessagesPage {
    fn new(
        entry: SessionEntry,
        activity: ActivityView,
        transcript: &Transcript,
        params: &MessagesParams,
    ) -> Result<Self, SessionError> {
        let view_builder = MessageViewBuilder::new(transcript);
        let (MessageSelection { branch, origin }, query_prefix) = params.select_messages(transcript, &view_builder)?;
        let selected_index = branch.messages.iter().position(|message| Some(message.id) == params.selected_id);
        let pagination = match params.page.or(selected_index.map(|index| index / PAGE_SIZE + 1)) {
            Some(page) => Pagination::new(page, PAGE_SIZE, branch.messages.len()),
            None => Pagination::tail(PAGE_SIZE, branch.messages.len()),
        };
        let build_view = |message: &Arc<Message>| match origin {
            SelectionOrigin::Request(_) => view_builder.build_exact_view(message),
            _ => view_builder.build_view(message),
        };
        let preamble = Some(&branch.turn).filter(|_| origin != SelectionOrigin::Compaction);
        let tools = preamble.iter().flat_map(|turn| turn.request.preamble.tools.iter());
        Ok(Self {
            tools: tools.map(|tool| tool.name.clone()).collect(),
            system: preamble.map(|turn| view_builder.build_system_views(turn)).unwrap_or_default(),
            messages: branch
                .messages
                .iter_from(pagination.item_range().start)
                .take(PAGE_SIZE)
                .map(build_view)
                .collect(),
            selected_id: params.selected_id,
            entry,
            activity,
            origin,
            query_prefix,
            pagination,
        })
    }

    /// Returns the URL of another page of these messages, without the page number.
    fn build_page_link(&self) -> String {
        format!("{}page=", self.query_prefix)
    }

    /// Returns the URL that shows `message` in full, among the same messages.
    fn build_message_link(&self, message: &MessageView) -> String {
        format!("{0}at={1}#m-{1}", self.query_prefix, message.id)
    }

    /// Whether the page shows the end of the current branch, and so scrolls to each new message.
    fn is_following(&self) -> bool {
        self.origin == SelectionOrigin::CurrentBranch && self.pagination.is_tail && self.selected_id.is_none()
    }

    fn is_selected(&self, message: &MessageView) -> bool {
        self.selected_id == Some(message.id)
    }

    fn get_excerpt<'a>(&self, message: &MessageView, text: &'a str) -> &'a str {
        if self.is_selected(message) { text } else { &text[..text.floor_char_boundary(EXCERPT_BYTES)] }
    }
}

fn is_partial(message: &MessageView) -> bool {
    message.finish_status == Some(FinishStatus::Partial)
}
