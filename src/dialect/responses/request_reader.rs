//! Reads the input items of a Responses request.

use super::ResponsesFormat;
use crate::dialect::read::RequestReader;
use crate::dialect::read::blocks::{
    BlockRef, CallInput, build_call, build_function_call, build_reasoning, build_result, get_array, is_assistant_item,
    is_function_output, push_distinct_reasoning, read_content, read_reasoning_detail, read_standard_role,
};
use crate::dialect::read::message_hash::MessageHasher;
use crate::json::Node;
use crate::transcript::Role;

impl RequestReader for ResponsesFormat {
    fn classify_role(&self, items: &[Node]) -> Role {
        if items.is_empty() || items.iter().any(is_assistant_item) {
            return Role::Assistant;
        }
        match &*items[0].get_canonical_text("type") {
            b"" | b"message" => read_standard_role(&items[0]),
            b"additional_tools" => Role::System,
            item_type if item_type.ends_with(b"_output") => Role::Tool,
            _ => Role::Other,
        }
    }

    fn read_blocks<'a>(&self, role: Role, item: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>) {
        let call_id = item.get_non_empty_string("call_id");
        match &*item.get_canonical_text("type") {
            b"" | b"message" if item.get("role").is_some() => read_content(role, item.get("content"), blocks),
            b"function_call" => blocks.push(build_function_call(call_id, item)),
            b"custom_tool_call" => {
                blocks.push(build_call(call_id, item, CallInput::FreeForm(item.get_non_empty_string("input"))))
            }
            b"reasoning" => read_reasoning(item, blocks),
            item_type if is_function_output(item_type) => blocks.push(build_result(call_id, item.get("output"), false)),
            _ => blocks.push(BlockRef::Foreign(item)),
        }
    }

    fn hash_message(&self, items: &[Node], hasher: &mut MessageHasher) {
        let hashed_items = items.iter().filter(|item| *item.get_canonical_text("type") != *b"reasoning");
        let last_with_text = hashed_items.clone().rfind(|item| item.get("content").or(item.get("output")).is_some());
        for item in hashed_items {
            hash_item(item, last_with_text.is_some_and(|last| std::ptr::eq(last, item)), hasher);
        }
    }
}

fn read_reasoning<'a>(item: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>) {
    let start = blocks.len();
    let read_key = |key| get_array(item, key).iter().map(read_reasoning_detail).collect();
    push_distinct_reasoning(["content", "summary"].map(read_key), blocks);
    let signature = item.get_non_empty_string("encrypted_content");
    match blocks[start..].last_mut() {
        Some(BlockRef::Reasoning(last)) => last.signature = signature,
        _ => blocks.extend(build_reasoning(None, signature)),
    }
}

fn hash_item(item: &Node, is_last_text: bool, hasher: &mut MessageHasher) {
    let item_type = item.get_canonical_text("type");
    let is_message = matches!(&*item_type, b"" | b"message") && item.get("role").is_some();
    let is_result = is_function_output(&item_type);
    let is_call = matches!(&*item_type, b"function_call" | b"custom_tool_call");
    // In other items `id` or `status` can be the whole content, such as a reference's id or a patch's failure.
    let ignores_id_and_status = is_message || is_result || is_call;
    hasher.write_object(item, |hasher, key, value| match key {
        b"content" if is_message => hasher.write_content(value, is_last_text),
        b"output" if is_result => hasher.write_content(value, is_last_text),
        b"arguments" if is_call => hasher.write_arguments(value),
        b"type" if *item_type == *b"message" => {}
        b"id" | b"status" if ignores_id_and_status => {}
        b"id" if item.get_non_empty("call_id").is_some() => {}
        _ => hasher.output.write_value(value),
    });
}
