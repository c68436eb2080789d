//! Builds Anthropic Messages responses, as JSON and as event streams.

use serde_json::{Value, json};

use super::prompt::{ResponseContext, format_event, get_type, merge_fields};
use super::script::split_into_chunks;
use super::{Usage, as_array, as_str};

pub fn build_body(context: &ResponseContext) -> Value {
    let ResponseContext { reply, body, .. } = context;
    let mut content = Vec::new();
    content.extend(
        context
            .signed_reasoning
            .map(|(text, signature)| json!({"type": "thinking", "thinking": text, "signature": signature})),
    );
    content.extend((!reply.text.is_empty()).then(|| json!({"type": "text", "text": reply.text})));
    for call in &reply.calls {
        let input = serde_json::from_str(&call.arguments).unwrap_or(json!({}));
        content.push(json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input}));
    }
    let (content, stop_reason) = match reply.calls.len() {
        _ if body["max_tokens"] == 0 => (vec![], "max_tokens"),
        0 => (content, "end_turn"),
        _ => (content, "tool_use"),
    };
    let Usage { prompt, cached, written, written_one_hour, output } = context.usage;
    let mut message = json!({
        "id": format!("msg_{}", context.id), "type": "message", "role": "assistant", "model": body["model"],
        "content": content, "stop_reason": stop_reason, "stop_sequence": null,
        "usage": {
            "input_tokens": prompt - cached - written,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written - written_one_hour,
                "ephemeral_1h_input_tokens": written_one_hour,
            },
            "output_tokens": output,
        },
    });
    if !context.prompt.dropped.is_empty() {
        let build_transformation =
            |path| json!({"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"});
        message["input_transformations"] = context.prompt.dropped.iter().map(build_transformation).collect();
    }
    message
}

pub fn build_events(context: &ResponseContext) -> Vec<String> {
    let message = build_body(context);
    let mut initial_message = merge_fields(&message, json!({"content": [], "stop_reason": null}));
    initial_message["usage"]["output_tokens"] = json!(1);
    let mut events =
        vec![format_event("message_start", json!({"message": initial_message})), format_event("ping", json!({}))];
    for (index, block) in as_array(&message["content"]).iter().enumerate() {
        let (empty_fields, delta, field, full_text) = match get_type(block) {
            "thinking" => {
                let empty_fields = json!({"thinking": "", "signature": ""});
                (empty_fields, "thinking_delta", "thinking", as_str(&block["thinking"]).to_owned())
            }
            "text" => (json!({"text": ""}), "text_delta", "text", as_str(&block["text"]).to_owned()),
            _ => (json!({"input": {}}), "input_json_delta", "partial_json", block["input"].to_string()),
        };
        // A tool call without arguments is streamed as one empty chunk.
        let chunks = if block["input"] == json!({}) { vec![String::new()] } else { split_into_chunks(&full_text) };
        let signature =
            block.get("signature").map(|signature| json!({"type": "signature_delta", "signature": signature}));
        let deltas = chunks.iter().map(|chunk| json!({"type": delta, field: chunk})).chain(signature);
        events.push(format_event(
            "content_block_start",
            json!({"index": index, "content_block": merge_fields(block, empty_fields)}),
        ));
        events.extend(deltas.map(|delta| format_event("content_block_delta", json!({"index": index, "delta": delta}))));
        events.push(format_event("content_block_stop", json!({"index": index})));
    }
    let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": null});
    events
        .push(format_event("message_delta", json!({"delta": delta, "usage": {"output_tokens": context.usage.output}})));
    events.push(format_event("message_stop", json!({})));
    events
}
