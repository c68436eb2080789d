//! Reads one reply, streamed or not, and translates it if the client uses another dialect.

use bytes::Bytes;

use super::buffers::TextBuffers;
use super::client::TranslationTarget;
use super::decoder::{DecodedChoice, StreamDecoder, StreamStatus};
use super::delta::{StopReason, StreamDelta};
use super::error::{MAX_REPLY_BYTES, ProviderError};
use super::sse::{SseEvent, SseParser, has_stream_prefix, is_event_stream, may_be_unlabelled_stream};
use super::template::EventTemplate;
use super::translator::Translator;
use super::usage::UsageAccumulator;
use crate::dialect::read;
use crate::json::{Json, Object};
use crate::profile::UsageRules;
use crate::transcript::{Dialect, FinishStatus, Usage, WireMessage};

/// The data of the event that ends a Chat stream.
const DONE: &[u8] = b"[DONE]";

/// The content and usage of one upstream response.
#[derive(Debug, Default)]
pub struct DecodedResponse {
    /// One message per choice, in the upstream's dialect and in the form that a later request would contain.
    pub choices: Vec<(WireMessage, FinishStatus)>,
    pub usage: Usage,
    /// The response id that the client received, if its dialect can continue from one.
    pub response_id: Option<String>,
    /// The message of the error that ended the reply. It may quote the request.
    pub error_message: Option<String>,
}

/// Decodes a non-streamed `body`. Returns `None` if it contains neither a reply nor a count of prompt tokens.
pub fn decode_json_body(dialect: Dialect, body: &Bytes, usage: &UsageRules) -> Option<DecodedResponse> {
    decode_response_body(dialect, "application/json", body, usage)
}

/// Decodes a complete `body`, streamed or not according to `content_type`. Returns `None` if it contains neither
/// a reply nor a count of prompt tokens. The response to a keep-warm ping may have only the latter.
pub fn decode_response_body(
    dialect: Dialect,
    content_type: &str,
    body: &Bytes,
    usage: &UsageRules,
) -> Option<DecodedResponse> {
    let mut reader = ResponseReader::new(dialect, usage.clone(), None);
    reader.read_body(content_type, body);
    Some(reader.take_response())
        .filter(|response| !response.choices.is_empty() || response.usage.prompt_tokens.is_some())
}

pub struct ResponseReader {
    sse_parser: SseParser,
    assembler: ResponseAssembler,
}

struct ResponseAssembler {
    dialect: Dialect,
    decoder: Box<dyn StreamDecoder>,
    buffers: TextBuffers,
    template: Option<EventTemplate>,
    usage_accumulator: UsageAccumulator,
    /// The total size of the events that the decoder may still reference.
    retained_bytes: usize,
    /// The size of the reply's text at the latest count of output tokens that may be the final one.
    counted_bytes: Option<usize>,
    response_id: Option<String>,
    /// The choices of a reply that was not streamed.
    unstreamed_choices: Vec<(WireMessage, FinishStatus)>,
    /// Set when reading ends. Later input is ignored.
    outcome: Option<Result<StopReason, ProviderError>>,
}

impl ResponseReader {
    /// Creates a reader for a reply in `dialect`, which is translated for `client` if that is set.
    pub fn new(dialect: Dialect, usage: UsageRules, client: Option<TranslationTarget>) -> Self {
        let mut buffers = TextBuffers::default();
        let response_id =
            client.as_ref().filter(|client| client.dialect.spec().stores_responses).map(TranslationTarget::response_id);
        buffers.translator = client.map(Translator::new);
        let assembler = ResponseAssembler {
            dialect,
            decoder: dialect.format().new_decoder(),
            buffers,
            template: None,
            usage_accumulator: UsageAccumulator::new(dialect, usage),
            retained_bytes: 0,
            counted_bytes: None,
            response_id,
            unstreamed_choices: Vec::new(),
            outcome: None,
        };
        Self { sse_parser: SseParser::default(), assembler }
    }

    /// Reads the next chunk of a stream. If reading ends within `bytes`, returns the offset of the last event.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        let (assembler, mut rest, mut has_read_event) = (&mut self.assembler, bytes, false);
        while assembler.outcome.is_none() {
            let start = bytes.len() - rest.len();
            let event = self.sse_parser.next_event(&mut rest);
            let is_input_consumed = event.is_none();
            match event {
                Some(SseEvent::Data(data)) => assembler.read_event(data),
                Some(SseEvent::Error(data)) => assembler.end(Err(ProviderError::parse(None, data))),
                Some(SseEvent::Comment) | None => {}
            }
            if self.sse_parser.pending_bytes() + assembler.retained_bytes + assembler.buffers.total_bytes
                > MAX_REPLY_BYTES
            {
                assembler.end(Err(ProviderError::too_large()));
            }
            if assembler.outcome.is_some() {
                return Some(start);
            }
            if is_input_consumed {
                break;
            }
            has_read_event = true;
        }
        if let Some(translator) = assembler.buffers.translator.as_mut().filter(|_| has_read_event) {
            translator.keep_alive();
        }
        None
    }

    /// Handles the end of the stream's body.
    pub fn finish(&mut self) {
        // The last event may lack its terminating blank line. If it is also truncated, it is ignored.
        let assembler = &mut self.assembler;
        match self.sse_parser.next_event(&mut &b"\n\n\n"[..]).filter(|_| assembler.outcome.is_none()) {
            Some(SseEvent::Data(data)) if data == DONE || Json::parse(data.to_vec()).is_ok() => {
                assembler.read_event(data)
            }
            Some(SseEvent::Error(data)) => assembler.end(Err(ProviderError::parse(None, data))),
            _ => {}
        }
        assembler.end_input();
    }

    /// Ends reading with `failure`, unless it has already ended.
    pub fn fail(&mut self, failure: ProviderError) {
        self.assembler.end(Err(failure));
    }

    /// Reads a complete body, streamed or not according to `content_type`.
    pub fn read_body(&mut self, content_type: &str, body: &Bytes) {
        let is_unlabelled_stream = may_be_unlabelled_stream(content_type) && has_stream_prefix(body) == Some(true);
        if is_event_stream(content_type) || is_unlabelled_stream {
            self.feed(body);
            self.finish();
        } else {
            let outcome = self.assembler.read_unstreamed(body);
            self.assembler.end(outcome);
        }
    }

    pub fn get_error(&self) -> Option<&ProviderError> {
        self.assembler.outcome.as_ref()?.as_ref().err()
    }

    /// Takes the translated bytes that are ready to send. Returns `None` if the reply is not translated.
    pub fn take_translation(&mut self) -> Option<Bytes> {
        self.assembler.buffers.translator.as_mut().map(Translator::take_output)
    }

    /// Takes the reply as decoded so far. A second call returns an incomplete result.
    pub fn take_response(&mut self) -> DecodedResponse {
        let error_message = self.get_error().map(|error| error.message.clone());
        let assembler = &mut self.assembler;
        let mut choices = std::mem::take(&mut assembler.unstreamed_choices);
        choices.extend(to_wire_messages(assembler.dialect, assembler.decoder.build_choices(&assembler.buffers)));
        DecodedResponse {
            choices,
            usage: assembler.usage_accumulator.to_usage(),
            response_id: assembler.response_id.take(),
            error_message,
        }
    }
}

impl ResponseAssembler {
    fn read_event(&mut self, data: &[u8]) {
        if data.is_empty()
            || self.template.as_mut().is_some_and(|template| template.apply(data, &mut self.buffers).is_some())
        {
            return;
        }
        if data.starts_with(DONE) {
            // A gateway may append `[DONE]` to a stream that was cut, but it then has no final token count.
            if self.counted_bytes == Some(self.buffers.total_bytes) {
                let client = self.buffers.translator.as_ref().map(Translator::client);
                let default_stop =
                    client.map_or(StopReason::Finished, |client| client.infer_stop_reason(self.get_output_tokens()));
                self.decoder.infer_stop_reason(default_stop, &mut self.buffers);
            }
            return self.end_input();
        }
        // Copy the event, so that retained slices do not keep a network buffer alive.
        let source = Bytes::copy_from_slice(data);
        let event = match Json::parse(source.clone()) {
            Ok(event) => event.to_object(),
            Err(cause) => return self.end(Err(build_unreadable_error(&cause.to_string()))),
        };
        if event.get_non_empty("error").is_some() || event.get("type").is_some_and(|kind| kind.equals_str("error")) {
            return self.end(Err(ProviderError::parse(None, data)));
        }
        // Messages and Responses events nest the top-level fields of the reply under one of these keys.
        let wrapped = ["message", "response"].iter().find_map(|key| event.get(key)).map(Json::to_object);
        self.read_metadata(wrapped.as_ref().unwrap_or(&event));

        self.buffers.appended.clear();
        self.buffers.has_structural_change = false;
        let progress = self.decoder.decode_event(&event, &mut self.buffers);
        // Gemini and vLLM can send a running count with each fragment. Such a count does not mark the end.
        let is_usage_event = self.buffers.appended.is_empty() && event.get_non_empty("usage").is_some();
        if (is_usage_event || self.counted_bytes.is_none()) && self.get_output_tokens() > 0 {
            self.counted_bytes = Some(self.buffers.total_bytes);
        }
        self.template = None;
        if self.buffers.has_structural_change {
            self.retained_bytes += data.len();
        } else {
            self.template = EventTemplate::new(source, &event, &self.buffers.appended);
        }
        match progress {
            Ok(StreamStatus::InProgress) => {}
            Ok(StreamStatus::Complete) => self.end_input(),
            Err(failure) => self.end(Err(failure)),
        }
    }

    fn get_output_tokens(&self) -> u64 {
        self.usage_accumulator.to_usage().output_tokens.unwrap_or(0)
    }

    fn read_metadata(&mut self, metadata: &Object) {
        self.usage_accumulator.read_counts(metadata);
        if let Some(model) = metadata.get_non_empty("model") {
            self.buffers.emit(StreamDelta::Start(model));
        }
        if self.dialect.spec().stores_responses && self.buffers.translator.is_none() && self.response_id.is_none() {
            self.response_id = metadata.get_text("id").filter(|_| metadata.get("type").is_none()).map(String::from);
        }
    }

    fn read_unstreamed(&mut self, body: &Bytes) -> Result<StopReason, ProviderError> {
        let reply = Json::parse(body.clone()).map_err(|cause| build_unreadable_error(&cause.to_string()))?.to_object();
        self.read_metadata(&reply);
        if reply.get_non_empty("error").is_some() {
            return Err(ProviderError::parse(None, body));
        }
        let client = self.buffers.translator.as_ref().map(Translator::client);
        let choices = self.dialect.format().read_choices(&reply, client).unwrap_or_default();
        if choices.is_empty() {
            return Err(build_unreadable_error(&format!("it is not a {} reply", self.dialect)));
        }
        let stop = choices[0].stop;
        self.unstreamed_choices = to_wire_messages(self.dialect, choices).collect();
        if let Some((message, _)) = self.unstreamed_choices.first() {
            self.buffers.translate_message(message);
        }
        stop.ok_or_else(ProviderError::unfinished)
    }

    /// Ends reading at the end of input. This is an error unless the upstream has sent a stop reason.
    fn end_input(&mut self) {
        self.end(self.decoder.stop_reason().ok_or_else(ProviderError::unfinished));
    }

    fn end(&mut self, outcome: Result<StopReason, ProviderError>) {
        if self.outcome.is_some() {
            return;
        }
        if let Some(translator) = &mut self.buffers.translator {
            match &outcome {
                Ok(stop) => translator.finish(*stop, &self.usage_accumulator.to_usage()),
                Err(failure) => translator.fail(failure),
            }
        }
        self.outcome = Some(outcome);
    }
}

fn to_wire_messages(
    dialect: Dialect,
    choices: Vec<DecodedChoice>,
) -> impl Iterator<Item = (WireMessage, FinishStatus)> {
    let non_empty = choices.into_iter().filter(|choice| !choice.json.is_null_or_empty());
    non_empty.map(move |choice| (read::parse_message(dialect, choice.json), StopReason::to_finish_status(choice.stop)))
}

fn build_unreadable_error(cause: &str) -> ProviderError {
    ProviderError::bad_gateway("upstream_unreadable", format!("the upstream's reply can't be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_matches_the_template_is_not_parsed() {
        let chat = r#"{"created":9,"choices":[{"delta":{"content":"TEXT"}}],"obfuscation":"TEXT"}"#;
        let call = r#"{"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":"TEXT"}}]}}]}"#;
        let messages = r#"{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"TEXT"}}"#;
        let responses = r#"{"type":"response.output_text.delta","sequence_number":9,"delta":"TEXT"}"#;
        let start = r#"{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}"#;
        for (dialect, event) in [
            (Dialect::Chat, chat),
            (Dialect::Chat, call),
            (Dialect::Messages, messages),
            (Dialect::Responses, responses),
        ] {
            let mut assembler = ResponseReader::new(dialect, UsageRules::default(), None).assembler;
            for data in [start, event, event] {
                assembler.read_event(data.as_bytes());
            }
            let mut template = assembler.template.unwrap();
            let mut matches_template = |text| {
                let next = event.replace("TEXT", text).replace('9', "10");
                template.apply(next.as_bytes(), &mut assembler.buffers).is_some()
            };
            assert!(matches_template(r#"é \"quoted\" \\"#), "{event}");
            assert!(
                !matches_template(r#"a","more":"b"#) && !matches_template(r"\x") && !matches_template("\t"),
                "{event}"
            );
        }
    }
}
