//! The interface that writes a reply's blocks in a dialect, as a stream or as one body.

use super::client::TranslationTarget;
use super::delta::{StopReason, quote_escaped};
use super::error::ProviderError;
use crate::json::{Json, Object};
use crate::transcript::Usage;

pub const KEEP_ALIVE_COMMENT: &[u8] = b": keep-alive\n\n";

/// The part of the reply that has been translated so far.
pub struct TranslatedReply {
    pub client: TranslationTarget,
    pub model: Json,
    pub blocks: Vec<OutputBlock>,
}

pub struct OutputBlock {
    pub output_kind: OutputKind,
    /// The escaped content of a JSON string.
    pub text: Vec<u8>,
    /// A token limit or content filter ended the reply within this block.
    pub is_truncated: bool,
}

pub enum OutputKind {
    Text,
    Refusal,
    Reasoning,
    Call(OutputCall),
}

/// A call of a tool, named as the client declared it.
pub struct OutputCall {
    pub id: Json,
    pub name: Json,
    pub namespace: Option<Json>,
    pub free_form: bool,
}

/// `open_block`, `append_text` and `close_block` refer to the last block of `reply`.
pub trait ResponseEncoder: Send {
    fn start(&mut self, reply: &TranslatedReply, output: &mut Vec<u8>);
    fn open_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>);
    fn append_text(&mut self, text: &[u8], output: &mut Vec<u8>);
    fn close_block(&mut self, reply: &TranslatedReply, block: &OutputBlock, output: &mut Vec<u8>);
    fn end(&mut self, reply: &TranslatedReply, stop: StopReason, usage: &Usage, output: &mut Vec<u8>);
    fn fail(&mut self, reply: &TranslatedReply, failure: &ProviderError, output: &mut Vec<u8>);
    /// Writes the body for a client that did not request a stream.
    fn write_body(&self, reply: &TranslatedReply, stop: StopReason, usage: &Usage) -> Json;
    /// Returns the bytes that keep an idle stream open after it has started.
    fn ping(&self) -> &'static [u8];
}

impl TranslatedReply {
    pub fn last_index(&self) -> usize {
        self.blocks.len().saturating_sub(1)
    }

    pub fn has_calls(&self) -> bool {
        self.blocks.iter().any(OutputBlock::is_call)
    }
}

impl OutputBlock {
    pub fn is_call(&self) -> bool {
        matches!(self.output_kind, OutputKind::Call(_))
    }

    pub fn is_free_form(&self) -> bool {
        matches!(self.output_kind, OutputKind::Call(OutputCall { free_form: true, .. }))
    }

    pub fn to_string_json(&self) -> Json {
        quote_escaped(&self.text)
    }
}

/// The constant bytes around the text of a block's delta events, so that writing an event takes three copies.
#[derive(Default)]
pub struct DeltaTemplate {
    prefix: Vec<u8>,
    pub suffix: Vec<u8>,
}

impl DeltaTemplate {
    /// Marks the position of the text in the sample event. Valid JSON never contains a NUL byte.
    pub const PLACEHOLDER: Json = Json::from_static("\"\0\"");

    pub fn from_sample(write_event: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut event = Vec::new();
        write_event(&mut event);
        let mut halves = event.splitn(2, |byte| *byte == 0).map(<[u8]>::to_vec);
        Self { prefix: halves.next().unwrap_or_default(), suffix: halves.next().unwrap_or_default() }
    }

    pub fn write(&self, text: &[u8], output: &mut Vec<u8>) {
        for bytes in [&self.prefix, text, &self.suffix] {
            output.extend_from_slice(bytes);
        }
    }
}

pub fn write_data(json: impl Into<Json>, output: &mut Vec<u8>) {
    output.extend_from_slice(b"data: ");
    // Values copied from the request may be indented, and a line break would end the SSE data field.
    output.extend(json.into().bytes().iter().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    output.extend_from_slice(b"\n\n");
}

/// Writes an SSE event whose name is the `type` of `object`.
pub fn write_event(object: Object, output: &mut Vec<u8>) {
    output.extend_from_slice(b"event: ");
    output.extend_from_slice(object.get("type").map_or(&[], Json::inner_bytes));
    output.push(b'\n');
    write_data(object, output);
}
