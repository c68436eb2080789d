//! The part of a dialect that reads and writes replies.

use std::sync::Arc;

use super::client::TranslationTarget;
use super::decoder::{DecodedChoice, StreamDecoder};
use super::encoder::ResponseEncoder;
use super::error::ProviderError;
use super::usage::UsageFormat;
use crate::json::Object;
use crate::transcript::Reply;

pub trait ReplyCodec {
    fn new_decoder(&self) -> Box<dyn StreamDecoder>;

    fn new_encoder(&self) -> Box<dyn ResponseEncoder>;

    fn usage_format(&self) -> &'static UsageFormat;

    /// Reads the choices of a non-streamed `body`, or returns `None` if it is not a reply in this dialect. `client` is
    /// set if the reply will be translated.
    fn read_choices(&self, body: &Object, client: Option<&TranslationTarget>) -> Option<Vec<DecodedChoice>>;

    /// Writes a minimal non-streamed body from the stored `replies` to one request. Returns `None` if there are none.
    fn write_stored_replies(&self, replies: &[Arc<Reply>]) -> Option<Object>;

    /// Writes the body of an error response.
    fn write_error(&self, error: &ProviderError) -> Object;
}
