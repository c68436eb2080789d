//! Decodes Responses events. An item is recorded from its `output_item.done` event. Its deltas are used for
//! translation, and for recording a reply that is interrupted.

use std::collections::BTreeMap;

use crate::dialect::read;
use crate::dialect::reply::ProviderError;
use crate::dialect::reply::buffers::TextBuffers;
use crate::dialect::reply::decoder::{
    DecodedChoice, StreamDecoder, StreamStatus, get_elements, get_number, get_object, get_string,
};
use crate::dialect::reply::delta::{DeltaKind, PAUSE_REASON, PartId, StopReason, StreamDelta};
use crate::json::{Json, Object};
use crate::transcript::Dialect;

#[derive(Default)]
pub struct ResponsesDecoder {
    items: BTreeMap<u64, PartialItem>,
    stop: Option<StopReason>,
}

#[derive(Default)]
struct PartialItem {
    added: Object,
    /// The item's buffers, keyed by field and by index within that field.
    texts: BTreeMap<(StreamedField, u64), PartId>,
    done: Option<Json>,
}

/// The strings of an item that come in fragments.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StreamedField {
    Summary,
    Reasoning,
    Text,
    Refusal,
    Arguments,
    Input,
}

/// Returns `None` if `response` failed or is still running.
pub fn parse_stop_reason(response: &Object) -> Option<StopReason> {
    let reason = get_object(response, "incomplete_details");
    match (response.get_text("status").as_deref(), reason.get_text("reason").as_deref()) {
        (None | Some("completed"), None) | (Some("completed"), _) => Some(StopReason::Finished),
        (None | Some("incomplete"), Some("content_filter")) => Some(StopReason::Filter),
        (None | Some("incomplete"), Some(PAUSE_REASON)) => Some(StopReason::Paused),
        (None | Some("incomplete"), _) => Some(StopReason::Length),
        _ => None,
    }
}

impl StreamDecoder for ResponsesDecoder {
    fn decode_event(&mut self, event: &Object, buffers: &mut TextBuffers) -> Result<StreamStatus, ProviderError> {
        let kind = event.get_text("type").unwrap_or_default();
        match kind.strip_prefix("response.").unwrap_or_default() {
            "output_item.added" => self.get_item(event).begin(get_object(event, "item"), buffers),
            "output_item.done" => self.get_item(event).finish(event.get("item"), buffers),
            "reasoning_summary_text.delta" => self.get_item(event).apply_delta(StreamedField::Summary, event, buffers),
            "reasoning_text.delta" => self.get_item(event).apply_delta(StreamedField::Reasoning, event, buffers),
            "output_text.delta" => self.get_item(event).apply_delta(StreamedField::Text, event, buffers),
            "refusal.delta" => self.get_item(event).apply_delta(StreamedField::Refusal, event, buffers),
            "function_call_arguments.delta" => {
                self.get_item(event).apply_delta(StreamedField::Arguments, event, buffers)
            }
            "custom_tool_call_input.delta" => self.get_item(event).apply_delta(StreamedField::Input, event, buffers),
            "completed" | "incomplete" => {
                let response = get_object(event, "response");
                // The final `output` list replaces any missing `done` events.
                if self.items.values().all(|item| item.done.is_none()) || self.lacks_items(&response) {
                    for (index, item) in (0..).zip(get_elements(&response, "output")) {
                        self.items.entry(index).or_default().finish(Some(&item), buffers);
                    }
                }
                self.stop = parse_stop_reason(&response);
                return Ok(StreamStatus::Complete);
            }
            "failed" => {
                let error = get_object(event, "response").get_non_empty("error").cloned();
                return Err(
                    error.map_or_else(ProviderError::unfinished, |error| ProviderError::parse(None, error.bytes()))
                );
            }
            _ => {}
        }
        Ok(StreamStatus::InProgress)
    }

    fn stop_reason(&self) -> Option<StopReason> {
        self.stop
    }

    fn build_choices(&self, buffers: &TextBuffers) -> Vec<DecodedChoice> {
        let items = self.items.values().map(|item| item.done.clone().unwrap_or_else(|| item.to_partial_json(buffers)));
        vec![DecodedChoice {
            json: Json::from_elements(items.filter(|item| !item.is_null_or_empty())),
            stop: self.stop,
        }]
    }
}

impl ResponsesDecoder {
    /// Returns the item that `event` refers to. Without an index, that is the open item or else a new one.
    fn get_item(&mut self, event: &Object) -> &mut PartialItem {
        let last = self.items.last_key_value();
        let implied_index = last.map_or(0, |(index, item)| index.saturating_add(item.done.is_some().into()));
        self.items.entry(get_number(event, "output_index").unwrap_or(implied_index)).or_default()
    }

    fn lacks_items(&self, response: &Object) -> bool {
        get_elements(response, "output").len() > self.items.values().filter(|item| item.done.is_some()).count()
    }
}

impl PartialItem {
    fn begin(&mut self, added: Object, buffers: &mut TextBuffers) {
        buffers.has_structural_change = true;
        let is_call = added.get("type").is_some_and(|kind| kind.equals_str("function_call"));
        if let Some((id, name)) = get_string(&added, "call_id").zip(added.get_text("name")).filter(|_| is_call) {
            let namespace = added.get_non_empty("namespace").and_then(Json::to_text);
            let call = DeltaKind::Call {
                id: id.clone(),
                name: Json::from_value(&read::flatten_name(namespace.as_deref(), &name)),
            };
            self.texts.insert((StreamedField::Arguments, 0), buffers.create(Some(call)));
        }
        self.added = added;
    }

    fn apply_delta(&mut self, field: StreamedField, event: &Object, buffers: &mut TextBuffers) {
        let Some(fragment) = get_string(event, "delta") else { return };
        let kind = match field {
            StreamedField::Summary | StreamedField::Reasoning => Some(DeltaKind::Reasoning),
            StreamedField::Text => Some(DeltaKind::Text),
            StreamedField::Refusal => Some(DeltaKind::Refusal),
            // A call without an `output_item.added` event is translated when it is done.
            StreamedField::Arguments if self.texts.is_empty() => return,
            StreamedField::Arguments | StreamedField::Input => None,
        };
        let index = get_number(event, "summary_index").or_else(|| get_number(event, "content_index"));
        let index = index.filter(|_| kind.is_some()).unwrap_or(0);
        let part = *self.texts.entry((field, index)).or_insert_with(|| buffers.create(kind));
        buffers.append(part, fragment);
    }

    fn finish(&mut self, item: Option<&Json>, buffers: &mut TextBuffers) {
        let Some(item) = item.filter(|item| item.is_object() && self.done.is_none()) else { return };
        buffers.has_structural_change = true;
        if let Some(&arguments) = self.texts.get(&(StreamedField::Arguments, 0)) {
            if let Some(complete_arguments) =
                get_string(&item.to_object(), "arguments").filter(|_| buffers.is_empty(arguments))
            {
                buffers.extend(arguments, complete_arguments.inner_bytes());
            }
            buffers.emit(StreamDelta::Done(arguments));
        } else if buffers.translator.is_some() && self.texts.keys().all(|(field, _)| *field == StreamedField::Input) {
            buffers.translate_message(&read::parse_message(Dialect::Responses, Json::from_elements([item.clone()])));
        }
        self.done = Some(item.clone());
    }

    fn to_partial_json(&self, buffers: &TextBuffers) -> Json {
        let (mut item, mut summary, mut content) = (self.added.clone(), Vec::new(), Vec::new());
        for (&(field, _), &part) in &self.texts {
            let text = buffers.to_string_json(part);
            let build_part = |kind: &str, key| Json::from(Object::new().with("type", kind).with(key, &text));
            match field {
                StreamedField::Summary => summary.push(build_part("summary_text", "text")),
                StreamedField::Reasoning => content.push(build_part("reasoning_text", "text")),
                StreamedField::Text => content.push(build_part("output_text", "text")),
                StreamedField::Refusal => content.push(build_part("refusal", "refusal")),
                StreamedField::Arguments => item.set("arguments", text),
                StreamedField::Input => item.set("input", text),
            }
        }
        if item.is_empty() && !content.is_empty() {
            item = item.with("type", "message").with("role", "assistant");
        }
        // The encrypted content may be incomplete until the item is done.
        item.remove("encrypted_content");
        let to_array = |elements: Vec<Json>| (!elements.is_empty()).then(|| Json::from_elements(elements));
        item.with_optional("summary", to_array(summary)).with_optional("content", to_array(content)).into()
    }
}
