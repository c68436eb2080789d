//! Decides which reasoning is sent with each assistant message.
//!
//! Reasoning can quote anything in the prompt that it was generated for. refrain therefore supplies stored
//! reasoning only while the client still sends all of that prompt. In this module, the *origin* of a reply
//! is the turn that generated it.

mod metadata;
mod selector;
mod validator;

pub use metadata::{extend_prefix_hash, get_sent_reasoning};
pub use selector::ReasoningSelector;
pub use validator::{ReasoningValidator, find_replies_with_valid_reasoning};
