//! Parses request bodies into wire messages, and wire messages into dialect-neutral content.
//!
//! `body` scans a request and skips the `entries` that an earlier request also had. Each new message has its
//! `breakpoints` extracted, is classified into `blocks`, and is summarized by `metadata` and `message_hash`.
//! `neutral_content` and `tools` provide the form from which another dialect is written.

pub(super) mod blocks;
mod body;
mod breakpoints;
mod canonical;
mod entries;
mod fragment;
mod interface;
pub(super) mod message_hash;
mod metadata;
mod neutral_content;
mod parsed;
#[cfg(test)]
mod tests;
mod tools;

pub use blocks::CHAT_REASONING_KEYS;
pub use body::parse_request;
pub use breakpoints::BREAKPOINT_KEYS;
pub use interface::RequestReader;
pub use neutral_content::read_neutral_content;
pub use parsed::{CachedRequest, ParsedRequest, RequestParseError, requests_stream};
pub use tools::{flatten_name, list_functions};

use self::breakpoints::extract_breakpoints;
use self::fragment::FragmentKind;
use crate::json::{Json, Object};
use crate::transcript::{Dialect, Role, Tool, WireMessage};

/// Parses `json`, which has the form that [`WireMessage`] describes. Cache breakpoints are dropped.
pub fn parse_message(dialect: Dialect, json: Json) -> WireMessage {
    let node = json.to_node();
    let items = blocks::get_items(dialect, &node);
    match extract_breakpoints(FragmentKind::Message, dialect, json.bytes(), items) {
        Some(extracted) => parse_message(dialect, Json::from_validated(extracted.stripped)),
        None => metadata::build_message(dialect, json.clone(), items),
    }
}

/// Builds a wire message that has only `role` and `text`.
pub fn build_text_message(dialect: Dialect, role: Role, text: &str) -> WireMessage {
    parse_message(
        dialect,
        dialect.wrap_item(Object::new().with("role", Json::from_value(&role)).with("content", text).into()),
    )
}

/// Parses one element of a request's `tools`. Cache breakpoints are dropped.
pub fn parse_tool(dialect: Dialect, json: Json) -> Tool {
    let node = json.to_node();
    match extract_breakpoints(FragmentKind::Tool, dialect, json.bytes(), std::slice::from_ref(&node)) {
        Some(extracted) => parse_tool(dialect, Json::from_validated(extracted.stripped)),
        None => tools::build_tool(dialect, json.clone(), &node),
    }
}
