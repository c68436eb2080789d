//! Prints sessions as text for a terminal. All text from a conversation must pass through [`escape_controls`].

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{Result, Write};

use comfy_table::{Table, presets};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::service::{SessionDetails, SessionGrepMatch, SessionList};
use crate::session::{
    BranchView, CheckpointStatus, CheckpointView, MessageField, MessageView, SessionOverview, ToolCallView,
};
use crate::transcript::{FinishStatus, MessageId, Usage};

const PREVIEW_CHARS: usize = 60;
/// The length at which the tool call in the heading of a search result is truncated.
const CALL_PREVIEW_CHARS: usize = 200;
const SHORT_ID_CHARS: usize = 8;

pub fn print_session_list(list: &SessionList, offset: u32, out: &mut dyn Write) -> Result<()> {
    if list.sessions.is_empty() {
        return writeln!(out, "No sessions.");
    }
    let rows = list.sessions.iter().map(|entry| {
        let (stats, totals) = (&entry.stats, &entry.stats.totals);
        [
            shorten_id(entry.id),
            format_time(stats.updated),
            escape_controls(&stats.model),
            stats.message_count.to_string(),
            totals.requests.to_string(),
            totals.reported_reuse().map_or("-".into(), |fraction| format!("{:.0}%", fraction * 100.0)),
            format_preview(&stats.title, PREVIEW_CHARS),
        ]
    });
    print_table(["ID", "UPDATED", "MODEL", "MESSAGES", "REQUESTS", "CACHED", "TITLE"], rows, out)?;
    match list.total_count.saturating_sub(u64::from(offset) + list.sessions.len() as u64) {
        0 => Ok(()),
        omitted_count => writeln!(out, "… and {omitted_count} more, which --limit or --search will show."),
    }
}

/// Prints the overview of a session. If `max_lines` is set, each text is truncated to that many lines.
pub fn print_session(
    SessionDetails { id, overview }: &SessionDetails,
    max_lines: Option<usize>,
    out: &mut dyn Write,
) -> Result<()> {
    let SessionOverview { dialect, route, profile, model, tools, messages, .. } = overview;
    writeln!(out, "Session {id}")?;
    let model = if model.is_empty() { "no model" } else { model };
    writeln!(out, "{}", escape_controls(&format!("{model}, {dialect} dialect, route {route}, profile {profile}")))?;
    if let Some(source) = overview.forked_from {
        writeln!(out, "Forked from {source}")?;
    }
    if !tools.is_empty() {
        writeln!(out, "Tools: {}", escape_controls(&tools.join(", ")))?;
    }

    let mut markers = HashMap::<MessageId, Vec<String>>::new();
    for checkpoint in &overview.checkpoints {
        let marker = format!("checkpoint {} {}", shorten_id(checkpoint.id), format_label(checkpoint));
        markers.entry(checkpoint.message).or_default().push(marker);
    }
    for compaction in &overview.compactions {
        markers.entry(compaction.last).or_default().push(format!("summarised to here ({})", shorten_id(compaction.id)));
    }
    for message in messages {
        print_message(message, max_lines, out)?;
        for marker in markers.get(&message.id).into_iter().flatten() {
            writeln!(out, "\n── {} ──", marker.trim_end())?;
        }
    }

    for compaction in &overview.compactions {
        let status = if compaction.is_active {
            format!("in force, keeping {}", compaction.keep_recent)
        } else {
            "not in force".into()
        };
        let span = format!("messages {} to {}", shorten_id(compaction.first), shorten_id(compaction.last));
        writeln!(
            out,
            "\nCompaction {}  {}  {span}  {status}",
            shorten_id(compaction.id),
            format_time(compaction.timestamp)
        )?;
        print_indented("  ", &compaction.summary, max_lines, out)?;
    }
    if overview.compaction_scheduled {
        writeln!(out, "\nA compaction is scheduled for the next request.")?;
    }
    if !overview.checkpoints.is_empty() {
        writeln!(out)?;
        print_checkpoints(&overview.checkpoints, out)?;
    }
    if !overview.branches.is_empty() {
        writeln!(out, "\nOther branches, which --at END shows:")?;
        print_table(
            ["END", "TIME", "KIND", "AFTER", "MESSAGES", "LAST WORDS"],
            overview.branches.iter().map(format_branch_row),
            out,
        )?;
    }
    Ok(())
}

fn print_message(message: &MessageView, max_lines: Option<usize>, out: &mut dyn Write) -> Result<()> {
    let mut heading = vec![shorten_id(message.id), message.role.to_string(), format_time(message.timestamp)];
    heading.extend(message.usage.and_then(format_usage));
    if let Some(status) = message.finish_status.filter(|&status| status != FinishStatus::Finished) {
        heading.push(format!("({status})"));
    }
    writeln!(out, "\n{}", heading.join("  "))?;
    print_indented("  ┊ ", message.reasoning.as_deref().unwrap_or_default(), max_lines, out)?;
    for result in &message.results {
        writeln!(out, "  ← {}{}", escape_controls(&result.call_id), if result.is_error { " (failed)" } else { "" })?;
        print_indented("    ", &result.text, max_lines, out)?;
    }
    print_indented("  ", &message.text, max_lines, out)?;
    for call in &message.calls {
        writeln!(out, "  → {}  {}", escape_controls(&call.name), escape_controls(&call.id))?;
        print_indented("    ", &call.arguments, max_lines, out)?;
    }
    Ok(())
}

fn format_usage(usage: Usage) -> Option<String> {
    let counts = [
        (usage.prompt_tokens, "in"),
        (usage.cached_tokens, "cached"),
        (usage.cache_write_tokens, "written"),
        (usage.output_tokens, "out"),
        (usage.reasoning_tokens, "reasoning"),
    ];
    let parts: Vec<_> = counts.iter().filter_map(|(tokens, kind)| Some(format!("{} {kind}", (*tokens)?))).collect();
    (!parts.is_empty()).then(|| format!("tokens: {}", parts.join(", ")))
}

fn format_branch_row(branch: &BranchView) -> [String; 6] {
    let message = &branch.last_message;
    let call_names = message.calls.iter().map(|call| &call.name);
    let result_texts = message.results.iter().map(|result| &result.text);
    let first_text = [&message.text].into_iter().chain(call_names).chain(result_texts).find(|text| !text.is_empty());
    [
        shorten_id(message.id),
        format_time(message.timestamp),
        branch.relation.to_string(),
        branch.last_shared_message.map_or("-".into(), shorten_id),
        branch.message_count.to_string(),
        format_preview(first_text.map_or("", String::as_str), PREVIEW_CHARS),
    ]
}

pub fn print_checkpoints(checkpoints: &[CheckpointView], out: &mut dyn Write) -> Result<()> {
    if checkpoints.is_empty() {
        return writeln!(out, "No checkpoints.");
    }
    let rows = checkpoints.iter().map(|checkpoint| {
        let position = match (checkpoint.position, checkpoint.status) {
            (Some(position), _) => position.to_string(),
            (None, CheckpointStatus::Summarised) => "none: summarised away".into(),
            (None, _) => "none: on another branch".into(),
        };
        let (id, message_id) = (shorten_id(checkpoint.id), shorten_id(checkpoint.message));
        [id, format_time(checkpoint.timestamp), message_id, position, format_label(checkpoint)]
    });
    print_table(["CHECKPOINT", "TIME", "MESSAGE", "POSITION", "LABEL"], rows, out)
}

fn format_label(checkpoint: &CheckpointView) -> String {
    escape_controls(checkpoint.label.as_deref().unwrap_or_default())
}

pub fn print_matches(matches: &[SessionGrepMatch], out: &mut dyn Write) -> Result<()> {
    for (index, SessionGrepMatch { session, grep_match }) in matches.iter().enumerate() {
        let description = match (grep_match.field, &grep_match.call) {
            (MessageField::Result, Some(ToolCallView { name, arguments, .. })) => {
                format!("result of {}", format_preview(&format!("{name} {arguments}"), CALL_PREVIEW_CHARS))
            }
            (field, _) => format!("{} {field}", grep_match.role),
        };
        let separator = if index > 0 { "\n" } else { "" };
        let (message_id, time) = (shorten_id(grep_match.message), format_time(grep_match.timestamp));
        writeln!(out, "{separator}{}  {message_id}  {time}  {description}", shorten_id(session))?;
        for line in &grep_match.lines {
            writeln!(
                out,
                "{:>5}{} {}",
                line.number,
                if line.is_match { ':' } else { '-' },
                escape_controls(&line.text)
            )?;
        }
    }
    Ok(())
}

/// Prints each line of `text` after `indent`, so that conversation text cannot imitate the heading of a message.
fn print_indented(indent: &str, text: &str, max_lines: Option<usize>, out: &mut dyn Write) -> Result<()> {
    let mut lines = text.lines();
    for line in lines.by_ref().take(max_lines.unwrap_or(usize::MAX)) {
        writeln!(out, "{indent}{}", escape_controls(line))?;
    }
    match lines.count() {
        0 => Ok(()),
        omitted_count => writeln!(out, "{indent}… {}", format_quantity(omitted_count, "more line")),
    }
}

pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    out: &mut dyn Write,
) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 1));
    }
    writeln!(out, "{}", table.trim_fmt())
}

/// Escapes the characters that could control a terminal, end the line or reorder its text.
pub fn escape_controls(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        let is_reordering = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_reordering || (character.is_control() && character != '\t') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Truncates `text` to `max_chars`, collapses its whitespace and escapes it.
fn format_preview(text: &str, max_chars: usize) -> String {
    let end = text.char_indices().nth(max_chars).map_or(text.len(), |(end, _)| end);
    let words: Vec<_> = text[..end].split_whitespace().collect();
    escape_controls(&words.join(" ")) + if end < text.len() { "…" } else { "" }
}

/// Formats `number` followed by the singular or plural of `noun`.
pub fn format_quantity(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn shorten_id(id: impl Display) -> String {
    format!("{:.SHORT_ID_CHARS$}", id.to_string())
}

fn format_time(timestamp: Timestamp) -> String {
    static SYSTEM_TIME_ZONE: std::sync::LazyLock<TimeZone> = std::sync::LazyLock::new(TimeZone::system);
    SYSTEM_TIME_ZONE.to_datetime(timestamp).strftime("%Y-%m-%d %H:%M:%S").to_string()
}
