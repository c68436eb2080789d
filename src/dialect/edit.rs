//! Builds and edits JSON objects. An edit that changes nothing leaves the original bytes intact.

use crate::json::{Json, Object};

/// The types of a text part in any dialect.
pub const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
/// The types of a content block that holds reasoning.
pub const THINKING_TYPES: [&str; 2] = ["thinking", "redacted_thinking"];

/// Creates an object whose first member is `type`, as blocks, items and events have in every dialect.
pub fn new_typed_object(type_name: &str) -> Object {
    Object::new().with("type", type_name)
}

/// Applies `change` to `json` if it is an object. Returns whether any member changed.
pub fn edit_object(json: &mut Json, change: impl FnOnce(&mut Object)) -> bool {
    if !json.is_object() {
        return false;
    }
    let before = json.to_object();
    let mut after = before.clone();
    change(&mut after);
    let has_changed = after != before;
    if has_changed {
        *json = after.into();
    }
    has_changed
}

/// Applies `change` to the object under `key`, if there is one.
pub fn edit_member(object: &mut Object, key: &str, change: impl FnOnce(&mut Object)) {
    if let Some(mut member) = object.get(key).cloned()
        && edit_object(&mut member, change)
    {
        object.set(key, member);
    }
}

/// Applies `change` to the array under `key`, if there is one.
pub fn edit_list(object: &mut Object, key: &str, change: impl FnOnce(&mut Vec<Json>)) {
    let Some(before) = object.get(key).filter(|list| list.is_array()).map(Json::to_elements) else { return };
    let mut after = before.clone();
    change(&mut after);
    if after != before {
        object.set(key, Json::from_elements(after));
    }
}

/// Applies `change` to each object in the array under `key`.
pub fn edit_each(object: &mut Object, key: &str, mut change: impl FnMut(&mut Object)) {
    edit_list(object, key, |list| {
        for element in list {
            edit_object(element, &mut change);
        }
    });
}

/// Removes the thinking blocks from the `content` of `message`.
pub fn remove_thinking_blocks(message: &mut Object) {
    edit_list(message, "content", |blocks| blocks.retain(|block| !has_type(block, &THINKING_TYPES)));
}

/// Returns the key under which a message, item or block stores its content.
pub fn get_content_key(object: &Object) -> &'static str {
    if object.get("output").is_some() { "output" } else { "content" }
}

pub fn has_type(block: &Json, types: &[&str]) -> bool {
    object_has_type(&block.to_object(), types)
}

pub fn object_has_type(block: &Object, types: &[&str]) -> bool {
    block.get("type").is_some_and(|actual| types.iter().any(|expected| actual.equals_str(expected)))
}
