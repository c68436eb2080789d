//! One element of the upstream request's history.

use crate::dialect::edit::{edit_object, get_content_key};
use crate::dialect::write::to_blocks;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Role, WireMessage};

#[derive(Clone, Debug)]
pub(super) struct HistoryItem {
    pub role: Role,
    pub json: Json,
    /// The content as an array, with which the item can merge into a neighbour of the same role. It is set only if
    /// the dialect requires alternating roles and refrain is responsible for that.
    pub blocks: Option<Json>,
    /// Set if the item may be deferred to a later position that the upstream allows.
    pub deferral: Option<Deferral>,
}

#[derive(Clone, Debug)]
pub(super) enum Deferral {
    /// Defer until after the pending tool results, which must be contiguous.
    AfterToolResults,
    /// Defer a system message to a position where the upstream honours it. If there is none, send this user
    /// message.
    ToSystemPosition(Box<HistoryItem>),
}

impl HistoryItem {
    pub fn new(role: Role, json: impl Into<Json>) -> Self {
        Self { role, json: json.into(), blocks: None, deferral: None }
    }

    pub fn from_wire_message(wire_message: &WireMessage) -> Vec<Self> {
        let items = wire_message.dialect.split_items(wire_message.to_json());
        items.into_iter().map(|json| Self::new(wire_message.role(), json)).collect()
    }

    /// Creates a message that refrain adds to the history.
    pub fn new_message(dialect: Dialect, role: Role, content: Json) -> Self {
        Self::new(role, dialect.format().build_message(role, content)).into_mergeable(dialect)
    }

    pub fn into_mergeable(mut self, dialect: Dialect) -> Self {
        if dialect.spec().requires_alternating_roles && matches!(self.role, Role::User | Role::Tool | Role::Assistant) {
            self.blocks = Some(self.to_block_array(dialect));
        }
        self
    }

    pub fn with_deferral(self, deferral: Deferral) -> Self {
        Self { deferral: Some(deferral), ..self }
    }

    pub fn to_block_array(&self, dialect: Dialect) -> Json {
        match self.json.get_path("content").unwrap_or(Json::NULL) {
            content if content.is_array() => content,
            content => Json::from_elements(to_blocks(dialect, self.role, &content)),
        }
    }

    pub fn to_content_blocks(&self, dialect: Dialect) -> Vec<Json> {
        let object = self.json.to_object();
        object.get(get_content_key(&object)).map_or_else(Vec::new, |content| to_blocks(dialect, self.role, content))
    }

    /// Applies `change` to the item's members. Returns whether any changed. If none did, the bytes are unchanged.
    pub fn edit(&mut self, change: impl FnOnce(&mut Object)) -> bool {
        edit_object(&mut self.json, change)
    }
}
