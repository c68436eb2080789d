//! Writes dialect-neutral content, tools and parameters as a request in some dialect.

mod interface;
pub(super) mod passthrough;
mod settings;
pub(super) mod tools;
pub(super) mod writer;

pub use interface::RequestWriter;
pub use settings::{OUTPUT_LIMIT_FIELDS, ReasoningEffort, RequestSettings, ResponseFormat, ToolChoice};
pub use tools::write_allowed_tools;
pub use writer::{
    BLANK_LINE, EMPTY_MESSAGE_TEXT, MessageWriter, TOOL_FAILURE_TEXT, build_text_block, to_argument_object, to_blocks,
};

use crate::json::Json;
use crate::transcript::Dialect;

/// Writes the value of `write_tool_choice` in `dialect`.
pub fn write_tool_choice(dialect: Dialect, choice: &ToolChoice) -> Json {
    dialect.format().write_tool_choice(choice)
}
