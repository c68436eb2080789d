//! Assembles replies, streams and errors for the transcript, and translates them for the client.
//!
//! ```text
//! bytes ─ sse ─ decoder ─┬─▶ DecodedResponse
//!                        └─▶ StreamDelta ─ translator ─ encoder ─▶ the client's bytes
//! ```
//!
//! Each dialect's directory implements the decoder and the encoder.

pub(super) mod buffers;
mod client;
mod codec;
pub(super) mod decoder;
pub(super) mod delta;
pub(super) mod encoder;
mod error;
mod reader;
mod rewriter;
mod sse;
mod stream_usage;
mod template;
mod translator;
pub(super) mod usage;

#[cfg(test)]
pub(crate) mod samples;
#[cfg(test)]
mod tests;

pub use client::TranslationTarget;
pub use codec::ReplyCodec;
pub use error::{MAX_REPLY_BYTES, ProviderError, build_error_body, extract_error_message};
pub use reader::{DecodedResponse, ResponseReader, decode_json_body, decode_response_body};
pub use rewriter::ReplyRewriter;
pub use sse::{has_stream_prefix, is_event_stream, may_be_unlabelled_stream};
pub use stream_usage::{adds_usage_option, set_usage_option};
