//! Exports a branch as one JSON document, which `import` can read.

use super::{CheckpointStatus, CompactionView, SessionError, checkpoint, project, view, wire};
use crate::dialect::write::MessageWriter;
use crate::dialect::{ContentPart, read};
use crate::json::{Json, Object};
use crate::planner;
use crate::transcript::{
    Branch, ClientRequest, Dialect, RequestFieldValue, SessionId, Transcript, WireMessage, redaction,
};

/// Serializes `branch` with each message on its own line, so that an import error can identify it by line number.
pub fn export_branch(transcript: &Transcript, id: SessionId, branch: &Branch) -> Result<Vec<u8>, SessionError> {
    let (turn, plan) = (&branch.turn, project::plan(transcript, branch));
    let request = &turn.request;
    // An import treats reasoning as sent by the client and forwards it, so reasoning that may quote redacted text is
    // omitted.
    let valid_reasoning_ids = planner::find_replies_with_valid_reasoning(transcript, branch);
    let history = branch.messages.iter().map(|message| match valid_reasoning_ids.contains(&message.id) {
        true => (message.id, view::get_message_with_reasoning(transcript, message)),
        false => (message.id, &*message.wire_message),
    });
    let build_entry = |(id, wire_message): (_, &WireMessage)| {
        Ok(wire::build_entry(id, wire_message.role(), convert_to_items(wire_message, request.dialect)?))
    };
    let messages = view::list_system_messages(transcript, turn).into_iter().chain(history).map(build_entry);
    let checkpoints = checkpoint::list_checkpoints_for_plan(transcript, branch, &plan);
    let checkpoints = checkpoints.iter().filter(|checkpoint| checkpoint.status != CheckpointStatus::OtherBranch);
    let compactions = plan.compaction.iter().map(|compaction| CompactionView::new(compaction, branch, true));

    let members = [
        ("id", Json::from_value(&id)),
        ("dialect", Json::from_value(&request.dialect)),
        ("profile", Json::from_value(&turn.target.profile)),
        ("model", request.get_field("model").cloned().unwrap_or(Json::NULL)),
        ("parameters", build_parameters(request)),
        (
            "tools",
            format_array_lines(
                request.preamble.tools.iter().map(|tool| wire::minify_json(&redaction::redact_tool(tool))),
            ),
        ),
        ("messages", format_array_lines(messages.collect::<Result<Vec<_>, SessionError>>()?)),
        ("checkpoints", format_array_lines(checkpoints.map(Json::from_value))),
        ("compactions", format_array_lines(compactions.map(|compaction| Json::from_value(&compaction)))),
    ];
    let members = members.map(|(key, value)| [format!("  \"{key}\": ").as_bytes(), value.bytes()].concat());
    Ok([b"{\n", &members.join(&b",\n"[..])[..], b"\n}"].concat())
}

/// Returns the top-level fields of `request`, with `null` in place of its system prompt, messages and tools.
fn build_parameters(request: &ClientRequest) -> Json {
    let system = request.dialect.spec().system_key;
    let members = request.fields.iter().map(redaction::redact_field).filter_map(|field| match field.value {
        RequestFieldValue::Json(_) if system.is_some_and(|system| field.key.equals_str(system)) => None,
        RequestFieldValue::Json(value) => Some((field.key, value)),
        RequestFieldValue::Messages
        | RequestFieldValue::Prompt
        | RequestFieldValue::System
        | RequestFieldValue::Tools => Some((field.key, Json::NULL)),
    });
    wire::minify_json(&members.collect::<Object>().into())
}

fn format_array_lines(elements: impl IntoIterator<Item = Json>) -> Json {
    let lines: Vec<_> = elements.into_iter().map(|element| [b"\n    ", &element.bytes()[..]].concat()).collect();
    let close: &[u8] = if lines.is_empty() { b"]" } else { b"\n  ]" };
    Json::from_validated([b"[", &lines.join(&b',')[..], close].concat())
}

/// Converts `wire_message` to wire messages of the client's dialect `to`. A reply may have been recorded in another dialect.
fn convert_to_items(wire_message: &WireMessage, to: Dialect) -> Result<Vec<Json>, SessionError> {
    if wire_message.dialect == to {
        let redacted = redaction::redact_message(wire_message);
        return Ok(to.split_items(redacted.as_deref().unwrap_or(wire_message).to_json()));
    }
    let mut content = read::read_neutral_content(wire_message);
    // The translated response to the client did not contain these parts either.
    content.parts.retain(|part| !matches!(part, ContentPart::Foreign { .. }));
    let written = MessageWriter { from: wire_message.dialect, to, prefers_blocks: to.spec().prefers_content_blocks }
        .write_message(&content)?;
    let mut items: Vec<_> = written.into_iter().map(|(_, item)| item).collect();

    // The writer omits unsigned reasoning, which upstreams refuse but the client did receive.
    if let Some(text) = view::join_reasoning(&content.parts) {
        to.format().add_client_reasoning(&mut items, wire_message.role(), text);
    }
    if items.is_empty() {
        items.push(Object::new().with("role", Json::from_value(&wire_message.role())).with("content", "").into());
    }
    Ok(items)
}
