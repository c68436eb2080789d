//! The wire formats: Chat Completions, Messages and Responses.
//!
//! Each has a directory that defines a [`DialectSpec`] and implements [`WireFormat`]. `read`, `write` and `reply` hold
//! the code that they share. Other modules reach a dialect only through `Dialect::spec` and `Dialect::format`.

mod chat;
mod content;
pub mod detect;
pub mod edit;
mod format;
mod messages;
pub mod read;
mod registry;
pub mod reply;
mod responses;
mod spec;
pub mod write;

pub use content::{
    Attachment, AttachmentSource, ContentPart, FunctionDefinition, MessageContent, ReasoningBlock, ToolCall,
    ToolDeclaration, ToolResult, UnsupportedFeatureError,
};
pub use edit::new_typed_object;
pub use format::WireFormat;
pub use spec::{BreakpointSupport, CacheKeySupport, CallIdLimits, DialectSpec, HttpConventions, ToolResultForm};
