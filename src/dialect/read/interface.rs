//! The part of a dialect that reads the messages of a request.

use super::blocks::BlockRef;
use super::message_hash::MessageHasher;
use crate::json::Node;
use crate::transcript::Role;

/// These methods run once for each new message. Messages that match a cached request are never parsed.
pub trait RequestReader {
    /// Returns the role of the wire message that consists of `items`.
    fn classify_role(&self, items: &[Node]) -> Role;

    /// Appends the blocks of `item`, a JSON object, to `blocks`.
    fn read_blocks<'a>(&self, role: Role, item: &'a Node<'a>, blocks: &mut Vec<BlockRef<'a>>);

    /// Writes `items` to `hasher`, omitting whatever differs between equivalent serializations.
    fn hash_message(&self, items: &[Node], hasher: &mut MessageHasher);
}
