//! Reads the messages of a Messages request.

use super::MessagesFormat;
use crate::dialect::read::RequestReader;
use crate::dialect::read::blocks::{BlockRef, get_array, read_content, read_standard_role};
use crate::dialect::read::message_hash::MessageHasher;
use crate::json::Node;
use crate::transcript::Role;

impl RequestReader for MessagesFormat {
    fn classify_role(&self, items: &[Node]) -> Role {
        let Some(message) = items.first() else { return Role::Assistant };
        let is_result = |block: &Node| *block.get_canonical_text("type") == *b"tool_result";
        match read_standard_role(message) {
            Role::User if get_array(message, "content").iter().any(is_result) => Role::Tool,
            role => role,
        }
    }

    fn read_blocks<'a>(&self, role: Role, message: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>) {
        read_content(role, message.get("content"), blocks);
    }

    fn hash_message(&self, items: &[Node], hasher: &mut MessageHasher) {
        for message in items {
            hasher.write_object(message, |hasher, key, value| match key {
                b"content" => hasher.write_content(value, true),
                _ => hasher.output.write_value(value),
            });
        }
    }
}
