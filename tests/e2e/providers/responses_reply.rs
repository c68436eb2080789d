//! Builds OpenAI Responses responses, as JSON and as event streams.

use serde_json::{Value, json};

use super::cache::BYTES_PER_TOKEN;
use super::prompt::{ResponseContext, format_event, get_type, merge_fields};
use super::script::split_into_chunks;
use super::{Usage, as_array, as_str};

pub fn build_body(context: &ResponseContext) -> Value {
    let ResponseContext { reply, body, id, .. } = context;
    let mut output = Vec::new();
    if let Some((reasoning, signature)) = context.signed_reasoning {
        let summary =
            body["reasoning"]["summary"].is_string().then(|| json!({"type": "summary_text", "text": reasoning}));
        output.push(json!({
            "type": "reasoning", "id": format!("rs_{id}"), "summary": summary.as_slice(),
            "encrypted_content": signature,
        }));
    }
    if !reply.text.is_empty() {
        output.push(json!({
            "type": "message", "id": format!("msg_{id}"), "status": "completed", "role": "assistant",
            "phase": if reply.calls.is_empty() { "final_answer" } else { "commentary" },
            "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
        }));
    }
    for (index, call) in reply.calls.iter().enumerate() {
        let free_form =
            as_array(&body["tools"]).iter().any(|tool| tool["name"] == call.name && get_type(tool) == "custom");
        let (kind, prefix, field) =
            if free_form { ("custom_tool_call", "ctc", "input") } else { ("function_call", "fc", "arguments") };
        output.push(json!({
            "type": kind, "id": format!("{prefix}_{id}_{index}"), "status": "completed",
            "call_id": call.id, "name": call.name, field: call.arguments,
        }));
    }
    let Usage { prompt, cached, written, output: output_tokens, .. } = context.usage;
    let reasoning_tokens = context.signed_reasoning.map_or(0, |(reasoning, _)| reasoning.len() / BYTES_PER_TOKEN);
    json!({
        "id": format!("resp_{id}"), "object": "response", "created_at": 1, "status": "completed",
        "model": body["model"], "error": null, "incomplete_details": null, "output": output,
        "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": prompt + output_tokens,
        },
    })
}

pub fn build_events(context: &ResponseContext) -> Vec<String> {
    let response = build_body(context);
    let initial_response = merge_fields(&response, json!({"status": "in_progress", "output": [], "usage": null}));
    let mut events = EventWriter::default();
    events.push("created", json!({"response": initial_response}));
    events.push("in_progress", json!({"response": initial_response}));
    for (index, item) in as_array(&response["output"]).iter().enumerate() {
        let location = json!({"item_id": item["id"], "output_index": index});
        let empty_fields = match get_type(item) {
            // As in the real API, only the completed item has the full encrypted content.
            "reasoning" => json!({"summary": [], "encrypted_content": &as_str(&item["encrypted_content"])[..8]}),
            "message" => json!({"status": "in_progress", "content": []}),
            "function_call" => json!({"status": "in_progress", "arguments": ""}),
            _ => json!({"status": "in_progress", "input": ""}),
        };
        events.push("output_item.added", json!({"output_index": index, "item": merge_fields(item, empty_fields)}));
        for part in as_array(&item["summary"]) {
            events.push_part(
                "reasoning_summary_part",
                "reasoning_summary_text",
                &merge_fields(&location, json!({"summary_index": 0})),
                part,
            );
        }
        for part in as_array(&item["content"]) {
            events.push_part(
                "content_part",
                "output_text",
                &merge_fields(&location, json!({"content_index": 0, "logprobs": []})),
                part,
            );
        }
        match get_type(item) {
            "function_call" => events.push_text("function_call_arguments", &location, item, "arguments"),
            "custom_tool_call" => events.push_text("custom_tool_call_input", &location, item, "input"),
            _ => {}
        }
        events.push("output_item.done", json!({"output_index": index, "item": item}));
    }
    events.push("completed", json!({"response": response}));
    events.0
}

#[derive(Default)]
struct EventWriter(Vec<String>);

impl EventWriter {
    fn push(&mut self, name: &str, fields: Value) {
        let numbered = merge_fields(&fields, json!({"sequence_number": self.0.len()}));
        self.0.push(format_event(&format!("response.{name}"), numbered));
    }

    fn push_part(&mut self, name: &str, text_name: &str, location: &Value, part: &Value) {
        self.push(
            &format!("{name}.added"),
            merge_fields(location, json!({"part": merge_fields(part, json!({"text": ""}))})),
        );
        self.push_text(text_name, location, part, "text");
        self.push(&format!("{name}.done"), merge_fields(location, json!({"part": part})));
    }

    fn push_text(&mut self, name: &str, location: &Value, holder: &Value, field: &str) {
        for chunk in split_into_chunks(as_str(&holder[field])) {
            self.push(&format!("{name}.delta"), merge_fields(location, json!({"delta": chunk})));
        }
        self.push(&format!("{name}.done"), merge_fields(location, json!({field: holder[field]})));
    }
}
