//! Orders deltas into consecutive blocks, which every dialect can express, and passes them to an encoder.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::client::TranslationTarget;
use super::delta::{DeltaKind, PartId, StopReason, StreamDelta, parse_arguments, quote_escaped};
use super::encoder::{KEEP_ALIVE_COMMENT, OutputBlock, OutputCall, OutputKind, ResponseEncoder, TranslatedReply};
use super::error::ProviderError;
use crate::json::Json;
use crate::transcript::Usage;

/// The arguments that Groq sends for a call that has none. They are translated as `{}`.
const NULL_ARGUMENTS: &[u8] = b"null";

pub struct Translator {
    reply: TranslatedReply,
    encoder: Box<dyn ResponseEncoder>,
    is_streaming: bool,
    has_started: bool,
    /// The part in the last block, while that block can still receive text.
    open: Option<OpenPart>,
    /// Parts that began while a call was unfinished.
    pending_parts: BTreeMap<PartId, (DeltaKind, Vec<u8>)>,
    closed_calls: BTreeSet<PartId>,
    output: Vec<u8>,
}

struct OpenPart {
    part: PartId,
    /// The number of bytes of the block's text that have been written.
    sent_bytes: usize,
    /// The upstream ended this call, but only what follows can show whether a limit truncated it.
    is_done: bool,
}

impl Translator {
    pub fn new(client: TranslationTarget) -> Self {
        let model = client.get_field("model").cloned().unwrap_or_else(|| "".into());
        Self {
            encoder: client.dialect.format().new_encoder(),
            is_streaming: client.is_streaming(),
            reply: TranslatedReply { client, model, blocks: Vec::new() },
            has_started: false,
            open: None,
            pending_parts: BTreeMap::new(),
            closed_calls: BTreeSet::new(),
            output: Vec::new(),
        }
    }

    pub fn client(&self) -> &TranslationTarget {
        &self.reply.client
    }

    pub fn push_delta(&mut self, delta: StreamDelta) {
        match delta {
            StreamDelta::Start(model) if !self.has_started && model.is_string() => {
                self.reply.model = model.to_unshared();
                self.ensure_started();
            }
            StreamDelta::Append { part, text, .. } if self.is_open(part) => self.append_to_block(text),
            StreamDelta::Append { part, kind, text } => self.switch_part(part, kind, text),
            StreamDelta::Done(part) if self.is_open(part) && self.may_be_truncated_call() => {
                self.closed_calls.insert(part);
                self.open.iter_mut().for_each(|open| open.is_done = true);
            }
            StreamDelta::Done(part) if self.is_open(part) => {
                self.close_open_block();
                self.open_next_block();
            }
            StreamDelta::Start(_) | StreamDelta::Done(_) => {}
        }
    }

    pub fn finish(&mut self, stop: StopReason, usage: &Usage) {
        self.ensure_started();
        while self.open.is_some() || !self.pending_parts.is_empty() {
            if let Some(block) = self.reply.blocks.last_mut().filter(|_| self.pending_parts.is_empty()) {
                block.is_truncated = matches!(stop, StopReason::Length | StopReason::Filter);
            }
            self.close_open_block();
            self.open_next_block();
        }
        if self.is_streaming {
            self.encoder.end(&self.reply, stop, usage, &mut self.output);
        } else {
            self.output = self.encoder.write_body(&self.reply, stop, usage).bytes().to_vec();
        }
    }

    /// Writes an error. The open block is not closed, because a client would then treat it as complete.
    pub fn fail(&mut self, failure: &ProviderError) {
        if self.is_streaming {
            self.ensure_started();
            self.encoder.fail(&self.reply, failure, &mut self.output);
        }
    }

    /// Writes a keep-alive if the latest upstream events produced no output.
    pub fn keep_alive(&mut self) {
        if self.is_streaming && self.output.is_empty() {
            self.output.extend_from_slice(if self.has_started { self.encoder.ping() } else { KEEP_ALIVE_COMMENT });
        }
    }

    pub fn take_output(&mut self) -> Bytes {
        std::mem::take(&mut self.output).into()
    }

    fn is_open(&self, part: PartId) -> bool {
        self.open.as_ref().is_some_and(|open| open.part == part && !open.is_done)
    }

    /// Whether the reply so far ends in a call that the stop reason may still show to be truncated. A streaming
    /// client gets the end of a call without delay if its arguments are a non-empty object.
    fn may_be_truncated_call(&self) -> bool {
        let call = self.reply.blocks.last().filter(|block| block.is_call() && self.pending_parts.is_empty());
        call.is_some_and(|call| {
            !self.is_streaming
                || parse_arguments(&call.to_string_json()).is_none_or(|arguments| arguments.is_null_or_empty())
        })
    }

    fn ensure_started(&mut self) {
        if !std::mem::replace(&mut self.has_started, true) && self.is_streaming {
            self.encoder.start(&self.reply, &mut self.output);
        }
    }

    /// Handles text for a part other than the open one.
    fn switch_part(&mut self, part: PartId, kind: &DeltaKind, text: &[u8]) {
        if (text.is_empty() && !matches!(kind, DeltaKind::Call { .. })) || self.closed_calls.contains(&part) {
            return;
        }
        let is_first_pending = self.pending_parts.is_empty();
        self.pending_parts.entry(part).or_insert_with(|| (kind.clone(), Vec::new())).1.extend_from_slice(text);
        // Chat has no event that ends a call, so a call counts as finished once its arguments parse.
        let is_unfinished =
            |block: &OutputBlock| block.is_call() && parse_arguments(&quote_escaped(&block.text)).is_none();
        if self.open.as_ref().is_none_or(|open| open.is_done)
            || (is_first_pending && !self.reply.blocks.last().is_some_and(is_unfinished))
        {
            self.close_open_block();
            self.open_next_block();
        }
    }

    /// Opens a block for the first pending part.
    fn open_next_block(&mut self) {
        let Some((part, (kind, text))) = self.pending_parts.pop_first() else { return };
        self.ensure_started();
        let output_kind = match kind {
            DeltaKind::Text => OutputKind::Text,
            DeltaKind::Refusal => OutputKind::Refusal,
            DeltaKind::Reasoning => OutputKind::Reasoning,
            DeltaKind::Call { id, name } => self.resolve_call(id, name),
        };
        self.reply.blocks.push(OutputBlock { output_kind, text: Vec::new(), is_truncated: false });
        self.open = Some(OpenPart { part, sent_bytes: 0, is_done: false });
        self.encode_if_streaming(|encoder, reply, block, output| encoder.open_block(reply, block, output));
        self.append_to_block(&text);
    }

    fn resolve_call(&self, id: Json, name: Json) -> OutputKind {
        let Some(declared) = name.to_text().and_then(|name| self.reply.client.find_declaration(&name)) else {
            return OutputKind::Call(OutputCall { id, name, namespace: None, free_form: false });
        };
        let namespace = declared.namespace.as_deref().map(Json::from_value);
        OutputKind::Call(OutputCall {
            id,
            name: Json::from_value(&declared.name),
            namespace,
            free_form: declared.is_free_form,
        })
    }

    fn append_to_block(&mut self, text: &[u8]) {
        let Some(block) = self.reply.blocks.last_mut() else { return };
        block.text.extend_from_slice(text);
        // Free-form input and null arguments can be converted only when they are complete.
        let may_be_null = block.is_call() && NULL_ARGUMENTS.starts_with(&block.text);
        if !block.is_free_form() && !may_be_null {
            let ready_bytes = block.text.len() - count_trailing_surrogate_bytes(&block.text);
            self.flush_text(ready_bytes);
        }
    }

    fn flush_text(&mut self, end_offset: usize) {
        let Some(open) = self.open.as_mut().filter(|open| open.sent_bytes < end_offset) else { return };
        let unsent = std::mem::replace(&mut open.sent_bytes, end_offset)..end_offset;
        self.encode_if_streaming(|encoder, _, block, output| encoder.append_text(&block.text[unsent], output));
    }

    fn close_open_block(&mut self) {
        let (Some(open), Some(block)) = (&self.open, self.reply.blocks.last_mut()) else { return };
        if block.is_free_form() {
            let input = parse_arguments(&quote_escaped(&block.text)).and_then(|arguments| arguments.get_path("input"));
            if let Some(input) = input.filter(Json::is_string) {
                block.text = input.inner_bytes().to_vec();
            }
        } else if block.is_call() && (block.text == NULL_ARGUMENTS || (block.text.is_empty() && !block.is_truncated)) {
            block.text = b"{}".to_vec();
        }
        if block.is_call() {
            self.closed_calls.insert(open.part);
        }
        let length = block.text.len();
        self.flush_text(length);
        self.encode_if_streaming(|encoder, reply, block, output| encoder.close_block(reply, block, output));
        self.open = None;
    }

    /// Calls `write` with the last block, if the client requested a stream.
    fn encode_if_streaming(
        &mut self,
        write: impl FnOnce(&mut dyn ResponseEncoder, &TranslatedReply, &OutputBlock, &mut Vec<u8>),
    ) {
        if let Some(block) = self.reply.blocks.last().filter(|_| self.is_streaming) {
            write(&mut *self.encoder, &self.reply, block, &mut self.output);
        }
    }
}

/// Returns the length of an escaped high surrogate at the end of `text`, or 0. Strict clients reject an event that
/// contains half of a surrogate pair.
fn count_trailing_surrogate_bytes(text: &[u8]) -> usize {
    match text {
        [before @ .., b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _]
            if before.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 0 =>
        {
            r"\ud83d".len()
        }
        _ => 0,
    }
}
