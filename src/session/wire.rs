//! Converts between wire messages and the entries of an exported document, which also carry refrain's message id.

use crate::json::{Json, Node, Object};
use crate::transcript::{Dialect, MessageId, Role};

/// The key that holds a wire message's own `id` in an entry, where `id` is refrain's.
const WIRE_ID_KEY: &str = "wire_id";
/// The key that holds the items of an entry that consists of several wire messages or items.
pub const ITEMS_KEY: &str = "items";

pub fn build_entry(id: MessageId, role: Role, items: Vec<Json>) -> Json {
    let mut members = match &items[..] {
        [item] if item.is_object() => item.to_object(),
        _ => Object::new().with("role", Json::from_value(&role)).with(ITEMS_KEY, Json::from_elements(items)),
    };
    members.rename("id", WIRE_ID_KEY);
    let id = ("id".into(), Json::from_value(&id));
    let members = members.iter().map(|(key, value)| (key.clone(), value.clone()));
    minify_json(&std::iter::once(id).chain(members).collect::<Object>().into())
}

/// Returns refrain's message id, if `entry` has one, and the wire messages or items of `entry`.
pub fn split_entry(dialect: Dialect, entry: &Json) -> (Option<MessageId>, Vec<Json>) {
    let mut members = minify_json(entry).to_object();
    let id = members.get("id").and_then(Json::deserialize_as);
    // An id that another program gave a message is not valid upstream, but the id of a Responses item is.
    if id.is_some() || !dialect.spec().uses_item_lists {
        members.remove("id");
    }
    members.rename(WIRE_ID_KEY, "id");
    match members.get(ITEMS_KEY).filter(|items| items.is_array() && id.is_some() && members.get("content").is_none()) {
        Some(items) => (id, items.to_elements()),
        None => (id, vec![members.into()]),
    }
}

/// Removes the whitespace between tokens, so that an editor's indentation and line endings are not recorded.
pub fn minify_json(json: &Json) -> Json {
    fn write_node(node: &Node, out: &mut Vec<u8>) {
        let (children, [open, close]) = match node {
            _ if node.is_object() => (node.members(), *b"{}"),
            _ if node.is_array() => (node.elements(), *b"[]"),
            _ => return out.extend_from_slice(node.raw()),
        };
        out.push(open);
        for (index, child) in children.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            out.extend_from_slice(child.raw_key());
            out.extend(node.is_object().then_some(b':'));
            write_node(child, out);
        }
        out.push(close);
    }
    let mut out = Vec::with_capacity(json.bytes().len());
    write_node(&json.to_node(), &mut out);
    Json::from_validated(out)
}
