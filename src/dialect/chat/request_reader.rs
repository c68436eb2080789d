//! Reads the messages of a Chat Completions request.

use super::ChatFormat;
use crate::dialect::read::blocks::{
    BlockRef, CallInput, ReasoningRef, build_call, build_function_call, build_reasoning, build_result, get_array,
    push_distinct_reasoning, read_content, read_reasoning_detail, read_standard_role,
};
use crate::dialect::read::message_hash::MessageHasher;
use crate::dialect::read::{CHAT_REASONING_KEYS, RequestReader};
use crate::json::Node;
use crate::transcript::Role;

impl RequestReader for ChatFormat {
    fn classify_role(&self, items: &[Node]) -> Role {
        let Some(message) = items.first() else { return Role::Assistant };
        match read_standard_role(message) {
            Role::Other if matches!(&*message.get_canonical_text("role"), b"tool" | b"function") => Role::Tool,
            role => role,
        }
    }

    fn read_blocks<'a>(&self, role: Role, message: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>) {
        match role {
            Role::Tool => {
                // A legacy `function_call` has no id, so its name serves as one.
                let call_id =
                    message.get_non_empty_string("tool_call_id").or_else(|| message.get_non_empty_string("name"));
                blocks.push(build_result(call_id, message.get("content"), false));
            }
            Role::Assistant => {
                read_reasoning(message, blocks);
                read_content(role, message.get("content"), blocks);
                blocks.extend(message.get_non_empty_string("refusal").map(BlockRef::Refusal));
                blocks.extend(get_array(message, "tool_calls").iter().map(read_tool_call));
                blocks.extend(
                    message
                        .get_non_empty("function_call")
                        .filter(|call| call.get_non_empty("name").is_some())
                        .map(|call| build_function_call(call.get_non_empty_string("name"), call)),
                );
            }
            Role::System | Role::User | Role::Other => {
                read_content(role, message.get("content"), blocks);
                blocks.extend(message.get_non_empty("tools").map(BlockRef::Foreign));
            }
        }
    }

    fn hash_message(&self, items: &[Node], hasher: &mut MessageHasher) {
        let is_assistant = hasher.is_assistant;
        for message in items {
            hasher.write_object(message, |hasher, key, value| match key {
                b"content" => hasher.write_content(value, true),
                b"tool_calls" if is_assistant && value.is_array() => {
                    hasher.output.write_raw(b"[");
                    value.elements().iter().for_each(|call| hash_tool_call(call, hasher));
                    hasher.output.write_raw(b"]");
                }
                b"function_call" if is_assistant => hash_function(value, hasher),
                b"extra_content" if is_assistant => hash_extra_content(value, hasher),
                _ if is_assistant && CHAT_REASONING_KEYS.iter().any(|name| name.as_bytes() == key) => {}
                _ => hasher.output.write_value(value),
            });
        }
    }
}

fn read_tool_call<'a>(call: &'a Node<'a>) -> BlockRef<'a> {
    match (call.get_non_empty("function"), call.get_non_empty("custom")) {
        (Some(function), _) => build_function_call(call.get_non_empty_string("id"), function),
        (_, Some(custom)) => build_call(
            call.get_non_empty_string("id"),
            custom,
            CallInput::FreeForm(custom.get_non_empty_string("input")),
        ),
        _ => BlockRef::Foreign(call),
    }
}

fn read_reasoning<'a>(message: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>) {
    let [content_key, short_key, details_key, encrypted_key] = CHAT_REASONING_KEYS;
    let read_key = |key| match message.get_non_empty(key) {
        None => Vec::new(),
        Some(text) if text.is_string() => vec![ReasoningRef { text: Some(text), signature: None }],
        Some(details) if details.is_array() => details.elements().iter().map(read_reasoning_detail).collect(),
        Some(detail) => vec![read_reasoning_detail(detail)],
    };
    push_distinct_reasoning([details_key, content_key, short_key].map(read_key), blocks);

    let message_and_calls = std::iter::once(message).chain(get_array(message, "tool_calls"));
    let vendors = message_and_calls.filter_map(|object| object.get("extra_content")).flat_map(Node::members);
    let thought_signatures = vendors.filter_map(|vendor| vendor.get_non_empty("thought_signature"));
    for signature in message.get_non_empty(encrypted_key).into_iter().chain(thought_signatures) {
        blocks.extend(build_reasoning(None, Some(signature)));
    }
}

fn hash_tool_call(call: &Node, hasher: &mut MessageHasher) {
    hasher.write_object(call, |hasher, key, value| match key {
        b"index" => {}
        b"type" if *value.to_canonical_text() == *b"function" => {}
        b"function" => hash_function(value, hasher),
        b"extra_content" => hash_extra_content(value, hasher),
        _ => hasher.output.write_value(value),
    });
}

fn hash_function(function: &Node, hasher: &mut MessageHasher) {
    hasher.write_object(function, |hasher, key, value| match key {
        b"arguments" => hasher.write_arguments(value),
        _ => hasher.output.write_value(value),
    });
}

fn hash_extra_content(vendors: &Node, hasher: &mut MessageHasher) {
    hasher.write_object_unless_empty(vendors, |hasher, _, vendor| {
        hasher.write_object_unless_empty(vendor, |hasher, key, value| {
            if key != b"thought_signature" {
                hasher.output.write_value(value);
            }
        });
    });
}
