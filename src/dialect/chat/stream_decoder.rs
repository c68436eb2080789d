//! Decodes Chat Completions chunks, including the variants in which upstreams send reasoning and tool calls.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::dialect::reply::buffers::{PartialObject, TextBuffers};
use crate::dialect::reply::decoder::{
    DecodedChoice, StreamDecoder, StreamStatus, get_elements, get_number, get_object, get_string,
};
use crate::dialect::reply::delta::{DeltaKind, PAUSE_REASON, PartId, StopReason, parse_arguments};
use crate::dialect::reply::{ProviderError, TranslationTarget};
use crate::json::{Json, Object};

/// The members of a delta that are accumulated. Any other member replaces the message's member of the same key.
const ACCUMULATED_KEYS: [&str; 9] = [
    "role",
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "content",
    "refusal",
    "annotations",
    "tool_calls",
    "function_call",
];

#[derive(Default)]
pub struct ChatDecoder {
    choices: BTreeMap<u64, PartialMessage>,
}

#[derive(Default)]
struct PartialMessage {
    partial: PartialObject,
    /// Only the first choice is translated.
    is_first: bool,
    /// The member whose reasoning is translated. Some upstreams send the same text in two.
    reasoning_key: Option<&'static str>,
    details: Vec<PartialObject>,
    content: Vec<ContentSegment>,
    annotations: Vec<Json>,
    calls: Vec<PartialCall>,
    /// The latest call under each `index`.
    call_positions: BTreeMap<u64, usize>,
    /// The first call with each id.
    first_call_indexes: HashMap<Json, usize>,
    /// The number of calls that have been passed to the translator. A call is passed once its name is complete.
    translated_call_count: usize,
    legacy_call: Option<PartialObject>,
    stop: Option<StopReason>,
}

enum ContentSegment {
    Text(PartId),
    Thinking(PartialObject, PartId),
    Other(Json),
}

struct PartialCall {
    outer: PartialObject,
    inner: PartialObject,
    /// The key that holds `inner`, and the key of the input within it.
    keys: (&'static str, &'static str),
    input: PartId,
    /// An earlier call with the same id. Translation waits until it is known whether this call only repeats that one.
    same_id_index: Option<usize>,
    is_duplicate: bool,
}

/// Parses the finish `reason` of `choice`. Returns `None` if it indicates that generation failed.
pub fn parse_stop_reason(reason: &str, choice: &Object) -> Option<StopReason> {
    // Gemini appends a detail, as in `content_filter: RECITATION`.
    let classify_reason =
        |reason: &str| match reason.split(':').next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "length" | "model_length" | "max_tokens" | "max_output_tokens" | "model_context_window_exceeded" => {
                Some(StopReason::Length)
            }
            "content_filter" | "function_call_filter" | "malformed_function_call" | "sensitive" => {
                Some(StopReason::Filter)
            }
            // Gateways forward the reasons of Anthropic, Gemini and Bedrock unchanged.
            "refusal"
            | "safety"
            | "recitation"
            | "blocklist"
            | "prohibited_content"
            | "spii"
            | "content_filtered"
            | "guardrail_intervened" => Some(StopReason::Filter),
            PAUSE_REASON => Some(StopReason::Paused),
            "error" | "abort" | "network_error" | "insufficient_system_resource" => None,
            _ => Some(StopReason::Finished),
        };
    // OpenRouter reports a truncated call as `tool_calls`, with the real cause in `native_finish_reason`.
    let native_reason = choice.get_text("native_finish_reason").filter(|_| reason == "tool_calls");
    classify_reason(native_reason.as_deref().unwrap_or(reason))
}

/// Removes the repeated calls of `message`, and adds an id to each call that lacks one, since the other dialects
/// require ids.
pub fn fill_call_ids(message: &Json, client: &TranslationTarget) -> Json {
    let message = message.to_object();
    let mut seen_calls = HashSet::new();
    let is_distinct = |call: &Json| {
        let call = call.to_object();
        let identity = get_string(&call, "id").cloned().zip(call.get("function").cloned());
        identity.is_none_or(|identity| seen_calls.insert(identity))
    };
    let calls =
        get_elements(&message, "tool_calls").into_iter().filter(is_distinct).enumerate().map(|(position, call)| {
            let mut call = call.to_object();
            ensure_id(&mut call, position, client);
            Json::from(call)
        });
    let calls = Some(Json::from_elements(calls)).filter(|calls| !calls.is_null_or_empty());
    message.with_optional("tool_calls", calls).into()
}

fn ensure_id(call: &mut Object, position: usize, client: &TranslationTarget) -> Json {
    let id = get_string(call, "id").cloned().unwrap_or_else(|| client.derive_id("call_", position));
    call.set("id", &id);
    id
}

impl StreamDecoder for ChatDecoder {
    fn decode_event(&mut self, event: &Object, buffers: &mut TextBuffers) -> Result<StreamStatus, ProviderError> {
        for choice in get_elements(event, "choices").iter().map(Json::to_object) {
            let index = get_number(&choice, "index").unwrap_or(0);
            let message = self.choices.entry(index).or_insert_with(|| {
                buffers.has_structural_change = true;
                let partial = PartialObject::new(Object::new().with("role", "assistant").with("content", Json::NULL));
                PartialMessage { partial, is_first: index == 0, ..PartialMessage::default() }
            });
            message.apply_delta(&get_object(&choice, "delta"), buffers);
            if let Some(error) = choice.get_non_empty("error") {
                return Err(ProviderError::parse(None, error.bytes()));
            }
            if let Some(reason) = get_string(&choice, "finish_reason").and_then(Json::to_text) {
                let failed =
                    || ProviderError::bad_gateway("upstream_failed", format!("the upstream stopped with `{reason}`"));
                message.stop = Some(parse_stop_reason(&reason, &choice).ok_or_else(failed)?);
            }
            if message.stop.is_some() {
                message.translate_calls(message.calls.len(), buffers);
            }
        }
        Ok(StreamStatus::InProgress)
    }

    fn stop_reason(&self) -> Option<StopReason> {
        self.choices.values().next()?.stop
    }

    fn infer_stop_reason(&mut self, default_stop: StopReason, buffers: &mut TextBuffers) {
        for message in self.choices.values_mut().filter(|message| message.stop.is_none()) {
            let is_truncated = |call: &PartialCall| {
                call.keys.1 == "arguments"
                    && !buffers.is_empty(call.input)
                    && parse_arguments(&buffers.to_string_json(call.input)).is_none()
            };
            message.stop = Some(if message.calls.iter().any(is_truncated) { StopReason::Length } else { default_stop });
            message.translate_calls(message.calls.len(), buffers);
        }
    }

    fn build_choices(&self, buffers: &TextBuffers) -> Vec<DecodedChoice> {
        self.choices
            .values()
            .map(|message| DecodedChoice { json: message.to_json(buffers), stop: message.stop })
            .collect()
    }
}

impl PartialMessage {
    fn apply_delta(&mut self, delta: &Object, buffers: &mut TextBuffers) {
        for key in ["reasoning_content", "reasoning"] {
            if let Some(text) = get_string(delta, key) {
                let kind = self.select_reasoning_kind(key);
                self.partial.append_member(key, text, kind, buffers);
            }
        }
        for detail in get_elements(delta, "reasoning_details") {
            self.append_detail(&detail.to_object(), buffers);
        }
        if let Some(text) = get_string(delta, "content") {
            self.append_text(text, buffers);
        }
        for part in get_elements(delta, "content") {
            self.append_content_part(part, buffers);
        }
        if let Some(text) = get_string(delta, "refusal") {
            self.partial.append_member("refusal", text, self.is_first.then_some(DeltaKind::Refusal), buffers);
        }
        for annotation in get_elements(delta, "annotations") {
            self.annotations.push(annotation);
            buffers.has_structural_change = true;
        }
        for call in get_elements(delta, "tool_calls") {
            self.append_call(&call.to_object(), buffers);
        }
        // Snowflake sends a `function_call` whose members are all empty.
        let has_content = |call: &Object| call.iter().any(|(_, value)| !value.is_null_or_empty());
        if let Some(call) = delta.get_non_empty("function_call").map(Json::to_object).filter(has_content) {
            let partial = self.legacy_call.get_or_insert_default();
            partial.merge(&call, &["arguments"], buffers);
            partial.append_member("arguments", call.get("arguments").unwrap_or(&Json::NULL), None, buffers);
        }
        self.partial.merge(delta, &ACCUMULATED_KEYS, buffers);
    }

    fn select_reasoning_kind(&mut self, key: &'static str) -> Option<DeltaKind> {
        (*self.reasoning_key.get_or_insert(key) == key && self.is_first).then_some(DeltaKind::Reasoning)
    }

    /// Merges one element of `reasoning_details`. Text arrives in fragments followed by its signature, and
    /// encrypted data arrives complete.
    fn append_detail(&mut self, detail: &Object, buffers: &mut TextBuffers) {
        let continues_last = self.details.last().is_some_and(|last| {
            let is_consistent =
                |key| detail.get_non_empty(key).zip(last.members.get(key)).is_none_or(|(new, old)| new == old);
            ["type", "index", "id", "signature"].into_iter().all(is_consistent) && last.members.get("data").is_none()
        });
        if !continues_last {
            self.details.push(PartialObject::default());
            buffers.has_structural_change = true;
        }
        let position = self.details.len() - 1;
        self.details[position].merge(detail, &["text", "summary"], buffers);
        for key in ["text", "summary"] {
            if let Some(text) = detail.get(key).filter(|text| text.is_string()) {
                let kind = self.select_reasoning_kind("reasoning_details");
                self.details[position].append_member(key, text, kind, buffers);
            }
        }
    }

    fn append_text(&mut self, text: &Json, buffers: &mut TextBuffers) {
        if !matches!(self.content.last(), Some(ContentSegment::Text(_))) {
            self.content.push(ContentSegment::Text(buffers.create(self.is_first.then_some(DeltaKind::Text))));
        }
        if let Some(ContentSegment::Text(part)) = self.content.last() {
            buffers.append(*part, text);
        }
    }

    fn append_content_part(&mut self, json: Json, buffers: &mut TextBuffers) {
        let part = json.to_object();
        match (part.get_text("type").as_deref(), part.get("text"), part.get("thinking")) {
            (Some("text"), Some(text), _) => self.append_text(text, buffers),
            (Some("thinking"), _, Some(thinking)) => {
                if !matches!(self.content.last(), Some(ContentSegment::Thinking(..))) {
                    let kind = self.select_reasoning_kind("content");
                    self.content.push(ContentSegment::Thinking(PartialObject::default(), buffers.create(kind)));
                }
                if let Some(ContentSegment::Thinking(partial, text)) = self.content.last_mut() {
                    partial.merge(&part, &["thinking"], buffers);
                    buffers.append(*text, thinking);
                    for fragment in thinking.to_elements().iter().filter_map(|inner| inner.get_path("text")) {
                        buffers.append(*text, &fragment);
                    }
                }
            }
            _ => {
                self.content.push(ContentSegment::Other(json));
                buffers.has_structural_change = true;
            }
        }
    }

    fn append_call(&mut self, delta: &Object, buffers: &mut TextBuffers) {
        let keys =
            if delta.get_non_empty("custom").is_some() { ("custom", "input") } else { ("function", "arguments") };
        let inner = get_object(delta, keys.0);
        let (index, name) = (get_number(delta, "index"), get_string(&inner, "name"));
        let latest = index.map_or(self.calls.len().checked_sub(1), |index| self.call_positions.get(&index).copied());
        // Some upstreams send no index, or the same index for every call. A name then marks the start of a new
        // call.
        let is_different_call = |call: &PartialCall| match get_string(delta, "id").zip(call.outer.members.get("id")) {
            Some((new, old)) => new != old,
            None => index.is_none() && !buffers.is_empty(call.input),
        };
        let continued = latest.filter(|latest| name.is_none() || !is_different_call(&self.calls[*latest]));
        let position = continued.unwrap_or_else(|| {
            let outer =
                PartialObject::new(Object::new().with_optional("id", get_string(delta, "id")).with("type", keys.0));
            let new_index = self.calls.len();
            let first_index =
                get_string(delta, "id").map(|id| *self.first_call_indexes.entry(id.to_unshared()).or_insert(new_index));
            let same_id_index = first_index.filter(|first_index| *first_index != new_index);
            let (inner, input) = (PartialObject::default(), buffers.create(None));
            self.calls.push(PartialCall { outer, inner, keys, input, same_id_index, is_duplicate: false });
            self.calls.len() - 1
        });
        self.call_positions.extend(index.map(|index| (index, position)));

        let call = &mut self.calls[position];
        let has_id = call.outer.members.get("id").is_some();
        call.outer.merge(delta, &["index", keys.0, if has_id { "id" } else { "index" }], buffers);
        call.inner.merge(&inner, &["name", keys.1], buffers);
        // A name is either repeated on every fragment, or sent in fragments itself.
        if let Some(name) = name.filter(|name| call.inner.members.get("name") != Some(name)) {
            let joined = Json::join_strings(call.inner.members.get("name").into_iter().chain([name]), "");
            call.inner.members.set("name", joined);
            buffers.has_structural_change = true;
        }
        let Some(input) = inner.get_non_empty(keys.1) else { return };
        if input.is_string() {
            buffers.append(call.input, input);
        } else {
            buffers.extend(call.input, Json::from_value(&input.to_source()).inner_bytes());
            buffers.has_structural_change = true;
        }
        if call.inner.members.get("name").is_some() {
            self.translate_calls(position + 1, buffers);
        }
    }

    fn translate_calls(&mut self, count: usize, buffers: &mut TextBuffers) {
        while self.is_first && self.translated_call_count < count {
            let next_call = &self.calls[self.translated_call_count];
            if let Some(earlier_index) = next_call.same_id_index.filter(|_| buffers.translator.is_some()) {
                if self.stop.is_none() {
                    return;
                }
                let get_content =
                    |call: &PartialCall| (call.inner.members.get("name").cloned(), buffers.to_string_json(call.input));
                if get_content(next_call) == get_content(&self.calls[earlier_index]) {
                    self.calls[self.translated_call_count].is_duplicate = true;
                    self.translated_call_count += 1;
                    continue;
                }
            }
            let (Some(translator), call) = (&buffers.translator, &mut self.calls[self.translated_call_count]) else {
                return;
            };
            let id = ensure_id(&mut call.outer.members, self.translated_call_count, translator.client());
            let name = call.inner.members.get("name").cloned().unwrap_or_else(|| "".into());
            buffers.start_translating(call.input, DeltaKind::Call { id, name });
            self.translated_call_count += 1;
        }
    }

    fn to_json(&self, buffers: &TextBuffers) -> Json {
        let to_array = |elements: Vec<Json>| (!elements.is_empty()).then(|| Json::from_elements(elements));
        let content = match &self.content[..] {
            [] if self.calls.is_empty() && self.legacy_call.is_none() => Some("".into()),
            [ContentSegment::Text(text)] => Some(buffers.to_string_json(*text)),
            segments => to_array(segments.iter().map(|segment| segment.to_json(buffers)).collect()),
        };
        self.partial
            .to_object(buffers)
            .with_optional("content", content)
            .with_optional(
                "reasoning_details",
                to_array(self.details.iter().map(|detail| detail.to_object(buffers).into()).collect()),
            )
            .with_optional("annotations", to_array(self.annotations.clone()))
            .with_optional(
                "tool_calls",
                to_array(
                    self.calls.iter().filter(|call| !call.is_duplicate).map(|call| call.to_json(buffers)).collect(),
                ),
            )
            .with_optional("function_call", self.legacy_call.as_ref().map(|call| call.to_object(buffers)))
            .into()
    }
}

impl ContentSegment {
    fn to_json(&self, buffers: &TextBuffers) -> Json {
        let text =
            |part: &PartId| Object::new().with("type", "text").with("text", buffers.to_string_json(*part)).into();
        match self {
            Self::Text(part) => text(part),
            Self::Thinking(partial, part) => {
                partial.to_object(buffers).with("thinking", Json::from_elements([text(part)])).into()
            }
            Self::Other(json) => json.clone(),
        }
    }
}

impl PartialCall {
    fn to_json(&self, buffers: &TextBuffers) -> Json {
        let inner = self.inner.to_object(buffers).with(self.keys.1, buffers.to_string_json(self.input));
        self.outer.to_object(buffers).with(self.keys.0, inner).into()
    }
}
