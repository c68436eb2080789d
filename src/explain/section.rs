//! Names the part of a prompt in which a change occurred. The names quote the client's text.

use super::model::Finding;
use crate::ingest::{RecordedConfig, classify_difference, compare_system_text, compare_tools, extract_text};
use crate::text::{TextDifference, VolatilePatterns, compare_texts};
use crate::transcript::{Cause, PromptPosition, Transcript, Turn};

const MAX_QUOTED_CHARACTERS: usize = 60;

/// Returns a noun phrase for the position of `finding`, which compares the requests `old` and `new`. Returns `None` for a
/// cause that is not in the client's prompt.
pub fn name_section(transcript: &Transcript, finding: &Finding, old: &Turn, new: &Turn) -> Option<String> {
    let recorded_config = RecordedConfig::from_turn(transcript, new);
    let volatile = recorded_config.as_config().volatile;
    match (finding.cause, finding.position) {
        (Cause::ModelChanged | Cause::EndpointChanged | Cause::Compaction | Cause::Scheduled | Cause::Refusal, _) => {
            None
        }
        (cause, PromptPosition::Tool(_)) => Some(name_tool(cause, old, new).unwrap_or("the list of tools".into())),
        (cause, PromptPosition::System(_)) => {
            Some(name_system_section(cause, old, new, volatile).unwrap_or("the system prompt".into()))
        }
        (Cause::BlockRewritten | Cause::ReminderMoved, position @ PromptPosition::Message(index)) => {
            let [old_text, new_text] = [old, new].map(|turn| {
                turn.request.messages.get(index).map(|message| extract_text(&message.wire_message)).unwrap_or_default()
            });
            let tag = compare_texts(&old_text, &new_text, volatile).into_iter().find_map(|difference| difference.tag);
            Some(tag.map_or(position.to_string(), |tag| format!("the <{tag}> block of {position}")))
        }
        (_, position) => Some(position.to_string()),
    }
}

fn name_tool(cause: Cause, old: &Turn, new: &Turn) -> Option<String> {
    let (old_tools, new_tools) = (&old.request.preamble.tools, &new.request.preamble.tools);
    let diff = compare_tools(old_tools, new_tools);
    let tool = match cause {
        Cause::ToolAdded => new_tools.get(*diff.added.first()?),
        Cause::ToolWithdrawn => old_tools.get(*diff.withdrawn.first()?),
        Cause::ToolChanged => new_tools.get(diff.changed.first()?.1),
        _ => None,
    };
    Some(format!("the tool {}", quote_text(&tool?.name)))
}

fn name_system_section(cause: Cause, old: &Turn, new: &Turn, volatile: &VolatilePatterns) -> Option<String> {
    let differences =
        compare_system_text(&old.request.preamble.system, &new.request.preamble.system, volatile).differences;
    let has_cause = |difference: &&TextDifference| classify_difference(difference.kind) == cause;
    let difference = differences.iter().find(has_cause).or(differences.first())?;
    if let Some(tag) = &difference.tag {
        return Some(format!("the <{tag}> block of the system prompt"));
    }
    let (turn, excerpt) = match difference.new_excerpt.trim() {
        "" => (old, difference.old_excerpt.trim()),
        excerpt => (new, excerpt),
    };
    // An excerpt may start with a heading or a lead-in that did not change.
    let line = excerpt.lines().next_back()?.trim();
    let heading = turn.request.preamble.system.iter().find_map(|message| {
        let text = extract_text(message);
        text[..text.find(line)?].lines().rfind(|earlier_line| earlier_line.starts_with('#')).map(quote_text)
    });
    let location = heading.map(|heading| format!(" under {heading}")).unwrap_or_default();
    Some(format!("the line {}{location} in the system prompt", quote_text(line)))
}

fn quote_text(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARACTERS) {
        Some((end, _)) => format!("“{}…”", &text[..end]),
        None => format!("“{text}”"),
    }
}
