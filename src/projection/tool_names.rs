//! Shortens tool names within one dialect, for [`Requirement::PortableToolNames`](crate::transcript::Requirement).
//! A translation uses the same names. `dialect::reply::ReplyRewriter` restores them in the reply.

use crate::dialect::edit::{edit_each, edit_member, object_has_type};
use crate::dialect::read::flatten_name;
use crate::json::Object;

/// The types, in any dialect, of the definitions, calls, results and choices whose `name` is a client's tool.
const NAMED_TYPES: [&str; 8] = [
    "function",
    "custom",
    "tool",
    "tool_use",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "tool_reference",
];

/// Shortens every tool name in `object`, which is a tool definition, a history item or a `tool_choice`.
pub(super) fn shorten_names(object: &mut Object) {
    let is_tool_message = object.get("role").is_some_and(|role| role.equals_str("tool"));
    if is_tool_message || object_has_type(object, &NAMED_TYPES) || object.get("input_schema").is_some() {
        shorten_own_name(object);
    }
    for key in ["function", "custom"] {
        edit_member(object, key, shorten_own_name);
    }
    for key in ["allowed_tools", "tool", "definition"] {
        edit_member(object, key, shorten_names);
    }
    for key in ["tools", "tool_calls", "content", "tool_references"] {
        edit_each(object, key, shorten_names);
    }
}

fn shorten_own_name(object: &mut Object) {
    for key in ["name", "tool_name"] {
        let Some(name) = object.get_text(key).filter(|name| !name.is_empty()) else { continue };
        let short_name = flatten_name(None, &name);
        if short_name != name {
            object.set(key, short_name.as_str());
        }
    }
}
