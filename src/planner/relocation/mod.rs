//! Decides which sections of data to move out of the shared part of a system prompt, and where to.
//!
//! A relocated prompt consists of this request's own lines only, so it needs no verified parent. Earlier requests
//! supply nothing but the knowledge of which lines vary.

mod system_text;

use std::sync::Arc;

use self::system_text::SystemText;
use super::amendment::accepts_system_message;
use super::candidate::find_update_carrier;
use super::context::PlanningContext;
use crate::cache::{LineStreaks, Templates};
use crate::ingest::{are_pairwise_equal, extract_attributes, extract_text};
use crate::profile::CacheModel;
use crate::text::{LineStability, VaryingSections, find_varying_sections};
use crate::transcript::{
    CacheBreakpoint, Event, Mode, MovedSection, PromptPosition, PromptPreamble, PromptSection, Relocation, Role,
    SectionDestination, Transcript, Turn, WireMessage,
};

/// Sections move to the end of the system prompt only if that adds at least this much to the shared prefix.
const MIN_GAINED_BYTES: usize = 512;

/// The client's system text with sections moved.
pub struct RelocatedPrompt {
    pub system: Vec<Arc<WireMessage>>,
    /// The text of the system message that goes next to the newest message.
    pub late_text: Option<String>,
    pub relocation: Relocation,
}

/// Returns the relocated form of the request's system text, or `None` if the client's order should be kept.
pub fn relocate_sections(context: &PlanningContext) -> Option<RelocatedPrompt> {
    let (attempt, preamble) = (context.attempt, &*context.aligned.request.preamble);
    if !attempt.may_relocate || attempt.rules.cache.model == CacheModel::None {
        return None;
    }
    // The layout of a system text is kept while it is cached, whatever has been learned since.
    let has_same_text =
        |earlier: &PromptPreamble| are_pairwise_equal(&earlier.system, &preamble.system, WireMessage::is_identical_to);
    let mut cached_turns = context.prior_turns.cached.iter().filter(|turn| !context.has_expired(turn));
    if let Some(turn) = cached_turns.find(|turn| has_same_text(&turn.request.preamble)) {
        let Relocation { message_range, sections, carrier_index, .. } = turn.report.relocation.as_ref()?;
        if get_source_preamble(context.transcript, turn).is_some_and(|source| has_same_text(source))
            && (carrier_index.is_none() || accepts_late_sections(context))
        {
            return build_prompt(context, &SystemText::read(preamble, message_range.clone())?, sections.clone());
        }
    }
    let template = context.index.templates.compute_streaks(preamble);
    relocate_for_conversation(context, template.as_ref()).or_else(|| relocate_for_template(context, &template?))
}

/// Moves the sections that vary between the variants of a template to the end of the system prompt.
fn relocate_for_template(context: &PlanningContext, template: &LineStreaks) -> Option<RelocatedPrompt> {
    let classify_line = |line: &str| template.classify_line(line);
    let system_text = read_varying_messages(&context.aligned.request.preamble, classify_line)?;
    let found = find_varying_sections(&system_text.text, classify_line);
    if !is_worth_appending(context, &system_text, &found) {
        return None;
    }
    let move_to_end = |section| MovedSection { section, destination: SectionDestination::SystemEnd };
    build_prompt(context, &system_text, found.sections.into_iter().map(move_to_end).collect())
}

/// Returns the preamble that `relocate_for_template` would send if it found the move worthwhile. It serves to
/// select an endpoint, which happens before there is a `PlanningContext`.
pub fn predict_relocated_preamble(templates: &Templates, preamble: &PromptPreamble) -> Option<PromptPreamble> {
    let template = templates.compute_streaks(preamble)?;
    let classify_line = |line: &str| template.classify_line(line);
    let system_text = read_varying_messages(preamble, classify_line)?;
    let move_to_end = |section| MovedSection { section, destination: SectionDestination::SystemEnd };
    let sections = find_varying_sections(&system_text.text, classify_line).sections;
    let rewritten = system_text.move_sections(&sections.into_iter().map(move_to_end).collect::<Vec<_>>())?;
    Some(PromptPreamble {
        system: rewritten.messages,
        tools: preamble.tools.clone(),
        render_cache: Default::default(),
        ..*preamble
    })
}

/// Moves the sections that keep changing within this conversation next to the newest message, if that leaves its
/// preamble constant. Sections that vary only between conversations go to the end of the system prompt.
fn relocate_for_conversation(context: &PlanningContext, template: Option<&LineStreaks>) -> Option<RelocatedPrompt> {
    if !accepts_late_sections(context) {
        return None;
    }
    let conversation = compute_conversation_streaks(context)?;
    let is_constant = |text: &str| {
        text.lines().all(|line| line.trim().is_empty() || conversation.classify_line(line) == LineStability::Stable)
    };
    // A template's varying line that cannot move hides the sections after it, so the search is repeated without it.
    template.into_iter().map(Some).chain([None]).find_map(|template| {
        let classify_line = |line: &str| {
            conversation
                .classify_line(line)
                .min(template.map_or(LineStability::Stable, |template| template.classify_line(line)))
        };
        let system_text = read_varying_messages(&context.aligned.request.preamble, classify_line)?;
        let found = find_varying_sections(&system_text.text, classify_line);
        let may_append = is_worth_appending(context, &system_text, &found);
        let assign_destination =
            |section: PromptSection| match is_constant(&system_text.text[section.byte_range.clone()]) {
                true => may_append.then_some(MovedSection { section, destination: SectionDestination::SystemEnd }),
                false => Some(MovedSection { section, destination: SectionDestination::NewestMessage }),
            };
        let prompt =
            build_prompt(context, &system_text, found.sections.into_iter().filter_map(assign_destination).collect())?;
        let is_preamble_constant = prompt.system.iter().all(|message| is_constant(&extract_text(message)));
        (prompt.late_text.is_some() && is_preamble_constant).then_some(prompt)
    })
}

/// Whether the mode and the upstream allow a system message next to the request's newest message.
fn accepts_late_sections(context: &PlanningContext) -> bool {
    let (request, attempt) = (&context.aligned.request, context.attempt);
    attempt.target.mode == Mode::Economy
        // An upstream that stores the history would keep the message after the client has replaced its text.
        && !request.references_upstream_state()
        && find_carrier(context).is_some_and(|(_, role)| accepts_system_message(attempt.rules.late_system, Some(role)))
}

/// Returns the planned index and the role of the message that late sections are attached to.
fn find_carrier(context: &PlanningContext) -> Option<(usize, Role)> {
    let messages: Vec<_> = context.history.iter().collect();
    find_update_carrier(&messages).map(|index| (index, messages[index].message.wire_message.role()))
}

/// Returns the streaks over the last three versions of this conversation's preamble, if it has had that many.
fn compute_conversation_streaks(context: &PlanningContext) -> Option<LineStreaks> {
    let (transcript, aligned) = (context.transcript, context.aligned);
    let find_previous_version = |version| transcript.get_turn(transcript.get_turn(version)?.parent_id?);
    let parent = aligned.parent.as_ref()?;
    let previous = match parent.lineage.preamble_version == aligned.lineage.preamble_version {
        true => find_previous_version(parent.lineage.preamble_version)?,
        false => parent,
    };
    let oldest = find_previous_version(previous.lineage.preamble_version)?;
    LineStreaks::from_series([&oldest.request, &previous.request, &aligned.request].map(|request| &*request.preamble))
}

/// Returns the first run of system messages with one role and name that has a varying line. A section never leaves
/// its run, so that it keeps its role.
fn read_varying_messages(
    preamble: &PromptPreamble,
    classify_line: impl Fn(&str) -> LineStability,
) -> Option<SystemText<'_>> {
    let mut start = 0;
    for run in preamble.system.chunk_by(|left, right| extract_attributes(left) == extract_attributes(right)) {
        let system_text = SystemText::read(preamble, start..start + run.len())?;
        if system_text.text.lines().any(|line| !line.trim().is_empty() && classify_line(line) != LineStability::Stable)
        {
            return Some(system_text);
        }
        start += run.len();
    }
    None
}

/// Whether moving `found` to the end of `system_text` is safe, and lengthens a prefix that the upstream would cache.
fn is_worth_appending(context: &PlanningContext, system_text: &SystemText, found: &VaryingSections) -> bool {
    let preamble = &context.aligned.request.preamble;
    let tool_bytes = preamble.tools.iter().map(|tool| tool.json.bytes().len());
    let earlier_messages = &preamble.system[..system_text.message_range.start];
    let earlier_bytes: usize =
        tool_bytes.chain(earlier_messages.iter().map(|message| message.metadata.prompt_bytes as usize)).sum();
    let shared_tokens = context.cache.estimate_tokens((earlier_bytes + found.shared_bytes) as u64);
    found.can_append
        && found.gained_bytes >= MIN_GAINED_BYTES
        && shared_tokens >= context.attempt.rules.cache.min_tokens
}

fn build_prompt(
    context: &PlanningContext,
    system_text: &SystemText,
    sections: Vec<MovedSection>,
) -> Option<RelocatedPrompt> {
    let request = &context.aligned.request;
    let rewritten = system_text.move_sections(&sections)?;
    let has_late_text = rewritten.late_text.is_some();
    let relocation = Relocation {
        source_preamble_id: request.preamble.id,
        message_range: system_text.message_range.clone(),
        sections,
        carrier_index: find_carrier(context).map(|(index, _)| index).filter(|_| has_late_text),
        removed_messages: rewritten.removed_messages,
        removed_blocks: rewritten.removed_blocks,
    };
    let keeps_breakpoints =
        request.breakpoints.iter().all(|breakpoint| reindex_system_breakpoint(&relocation, breakpoint).is_some());
    keeps_breakpoints.then_some(RelocatedPrompt {
        system: rewritten.messages,
        late_text: rewritten.late_text,
        relocation,
    })
}

/// Returns the preamble, in the client's order, whose content the plan of `turn` starts with.
pub fn get_source_preamble<'a>(transcript: &'a Transcript, turn: &'a Turn) -> Option<&'a Arc<PromptPreamble>> {
    let Some(relocation) = &turn.report.relocation else { return Some(&turn.plan.preamble) };
    match transcript.get_event(relocation.source_preamble_id)? {
        Event::Preamble(preamble) => Some(preamble),
        _ => None,
    }
}

/// Returns the client's `breakpoint` at its position after `relocation`, or `None` if its block was removed.
pub fn reindex_system_breakpoint(relocation: &Relocation, breakpoint: &CacheBreakpoint) -> Option<CacheBreakpoint> {
    let mut reindexed = breakpoint.clone();
    let PromptPosition::System(message_index) = breakpoint.position else { return Some(reindexed) };
    if relocation.removed_messages.contains(&message_index) {
        return None;
    }
    if let Some(block_index) = reindexed.path.last_mut() {
        let block = (message_index, *block_index as usize);
        if relocation.removed_blocks.contains(&block) {
            return None;
        }
        *block_index -=
            relocation.removed_blocks.iter().filter(|&&removed| removed.0 == message_index && removed < block).count()
                as u32;
    }
    let removed_count = relocation.removed_messages.iter().filter(|&&removed| removed < message_index).count();
    reindexed.position = PromptPosition::System(message_index - removed_count);
    Some(reindexed)
}
