//! The part of a dialect that writes and edits requests.

use super::passthrough::ParameterAction;
use super::settings::{RequestSettings, ToolChoice};
use super::writer::MessageWriter;
use crate::dialect::{Attachment, FunctionDefinition, MessageContent, UnsupportedFeatureError};
use crate::json::{Json, Object};
use crate::profile::WireRules;
use crate::transcript::{Dialect, Role};

pub trait RequestWriter {
    /// Writes `content` as history elements, each with its role. Call [`MessageWriter::write_message`] instead, which
    /// first rejects unknown roles.
    fn write_message(
        &self,
        writer: MessageWriter,
        content: &MessageContent,
    ) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError>;

    fn write_attachment(&self, attachment: &Attachment) -> Result<Json, UnsupportedFeatureError>;

    /// Builds a history element from `role` and `content`, which is a string or a list of parts.
    fn build_message(&self, role: Role, content: Json) -> Object;

    /// Adds the unsigned reasoning `text` to the written `items` of a message from `role`, as a client receives it.
    fn add_client_reasoning(&self, items: &mut Vec<Json>, role: Role, text: Json);

    /// Removes the reasoning from the history element `item`. Returns false if the whole element must be dropped.
    fn strip_reasoning(&self, item: &mut Json) -> bool;

    /// Calls `visit` with each object in `item` that has a tool call id, and with the key of that id.
    fn visit_call_ids(&self, item: &mut Object, visit: &mut dyn FnMut(&mut Object, &str));

    fn write_tool(&self, function: &FunctionDefinition) -> Json;

    fn write_tool_choice(&self, choice: &ToolChoice) -> Json;

    /// Writes a `tool_choice` that allows only the tools in `references`. Returns `None` if the dialect has none.
    fn write_allowed_tools(&self, mode: &str, references: Json) -> Option<Json>;

    /// Writes the top-level fields of a request, with `null` for its system text, history and tools.
    fn write_fields(&self, settings: &RequestSettings, wire: &WireRules) -> Result<Object, UnsupportedFeatureError>;

    /// Decides what to do with a parameter from the dialect `from` that [`RequestSettings`] does not model.
    fn classify_parameter(&self, from: Dialect, name: &str, value: &Json) -> ParameterAction;

    /// Sets the end user's id in the top-level `fields`.
    fn write_user_id(&self, fields: &mut Object, user_id: &str);
}
