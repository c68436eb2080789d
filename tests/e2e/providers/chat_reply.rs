//! Builds Chat Completions responses, as JSON and as event streams.

use serde_json::{Value, json};

use super::Usage;
use super::prompt::{ResponseContext, merge_fields};
use super::rules::{ChatReasoning, ChatUsage};
use super::script::split_into_chunks;

pub fn build_body(context: &ResponseContext) -> Value {
    let text = build_content(context);
    let mut message = json!({"role": "assistant", "content": (!text.is_empty()).then_some(&text)});
    if let Some((reasoning, signature)) = context.signed_reasoning {
        message = merge_fields(&message, build_reasoning_fields(context, reasoning));
        if let Some(parts) = message["content"].as_array_mut().filter(|_| !text.is_empty()) {
            parts.push(json!({"type": "text", "text": text}));
        }
        if let Some(detail) = message.pointer_mut("/reasoning_details/0") {
            detail["signature"] = json!(signature);
        }
    }
    match build_tool_calls(context) {
        calls if calls.is_empty() => message = merge_fields(&message, build_signature_fields(context)),
        calls => message["tool_calls"] = json!(calls),
    }
    let choice = json!({"index": 0, "message": message, "finish_reason": get_finish_reason(context)});
    merge_fields(
        &build_envelope(context, "chat.completion"),
        json!({"choices": [choice], "usage": build_usage(context)}),
    )
}

pub fn build_events(context: &ResponseContext) -> Vec<String> {
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    if let Some((reasoning, signature)) = context.signed_reasoning {
        let reasoning_deltas =
            split_into_chunks(reasoning).into_iter().map(|text| build_reasoning_fields(context, &text));
        deltas.extend(reasoning_deltas.filter(|delta| *delta != json!({})));
        if context.rules.reasoning == ChatReasoning::ReasoningDetails {
            let detail = merge_fields(&build_reasoning_detail(""), json!({"signature": signature}));
            deltas.push(json!({"reasoning_details": [detail]}));
        }
    }
    deltas.extend(split_into_chunks(&build_content(context)).iter().map(|text| json!({"content": text})));
    for (index, (mut first_delta, call)) in build_tool_calls(context).into_iter().zip(&context.reply.calls).enumerate()
    {
        first_delta["function"]["arguments"] = json!("");
        let argument_deltas =
            split_into_chunks(&call.arguments).into_iter().map(|text| json!({"function": {"arguments": text}}));
        let call_deltas = [first_delta].into_iter().chain(argument_deltas);
        deltas.extend(call_deltas.map(|delta| json!({"tool_calls": [merge_fields(&json!({"index": index}), delta)]})));
    }

    let envelope = build_envelope(context, "chat.completion.chunk");
    let chunk = |delta: Value, finish_reason: Option<&str>| {
        merge_fields(&envelope, json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}))
    };
    let mut chunks: Vec<Value> = deltas.into_iter().map(|delta| chunk(delta, None)).collect();
    let last = if context.reply.calls.is_empty() { build_signature_fields(context) } else { json!({}) };
    chunks.push(chunk(last, Some(get_finish_reason(context))));
    // A provider that does not accept `stream_options` always reports usage.
    if context.body["stream_options"]["include_usage"] == true
        || super::rules::is_unlisted(&context.rules.parameters, "stream_options")
    {
        chunks.push(merge_fields(&envelope, json!({"choices": [], "usage": build_usage(context)})));
    }
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).chain(["data: [DONE]\n\n".to_owned()]).collect()
}

fn build_envelope(context: &ResponseContext, object: &str) -> Value {
    json!({"id": format!("chatcmpl-{}", context.id), "object": object, "created": 1, "model": context.body["model"]})
}

fn build_content(context: &ResponseContext) -> String {
    match (context.rules.reasoning, context.signed_reasoning) {
        (ChatReasoning::ThinkTags, Some((reasoning, _))) => {
            format!("<think>{reasoning}</think>\n\n{}", context.reply.text)
        }
        _ => context.reply.text.clone(),
    }
}

/// Returns the message fields in which this provider sends the reasoning text `reasoning`.
fn build_reasoning_fields(context: &ResponseContext, reasoning: &str) -> Value {
    match context.rules.reasoning {
        ChatReasoning::ReasoningContent => json!({"reasoning_content": reasoning}),
        ChatReasoning::Reasoning => json!({"reasoning": reasoning}),
        ChatReasoning::ReasoningDetails => {
            json!({"reasoning": reasoning, "reasoning_details": [build_reasoning_detail(reasoning)]})
        }
        ChatReasoning::ThinkingPart => {
            json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}]})
        }
        ChatReasoning::Hidden | ChatReasoning::ThoughtSignature | ChatReasoning::ThinkTags => json!({}),
    }
}

fn build_reasoning_detail(reasoning: &str) -> Value {
    json!({"type": "reasoning.text", "text": reasoning, "format": "anthropic-claude-v1", "index": 0})
}

/// Returns the fields for a thought signature. They go on the first tool call, or on the message if it has
/// none.
fn build_signature_fields(context: &ResponseContext) -> Value {
    match (context.rules.reasoning, context.signed_reasoning) {
        (ChatReasoning::ThoughtSignature, Some((_, signature))) => {
            json!({"extra_content": {"google": {"thought_signature": signature}}})
        }
        _ => json!({}),
    }
}

fn build_tool_calls(context: &ResponseContext) -> Vec<Value> {
    let build_call = |call: &super::ToolCall| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": call.id, "type": "function", "function": function})
    };
    let mut calls: Vec<Value> = context.reply.calls.iter().map(build_call).collect();
    if let Some(first) = calls.first_mut() {
        *first = merge_fields(first, build_signature_fields(context));
    }
    calls
}

fn get_finish_reason(context: &ResponseContext) -> &'static str {
    if context.reply.calls.is_empty() { "stop" } else { "tool_calls" }
}

fn build_usage(context: &ResponseContext) -> Value {
    let Usage { prompt, cached, written, output, .. } = context.usage;
    let cache = match context.rules.cache.usage {
        ChatUsage::None => json!({}),
        ChatUsage::OnHit if cached == 0 => json!({}),
        ChatUsage::Standard | ChatUsage::OnHit => json!({"prompt_tokens_details": {"cached_tokens": cached}}),
        ChatUsage::WithWrites => {
            json!({"prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written}})
        }
        ChatUsage::HitAndMiss => {
            json!({"prompt_cache_hit_tokens": cached, "prompt_cache_miss_tokens": prompt - cached})
        }
    };
    merge_fields(&json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}), cache)
}
