//! Builds the upstream request body from the transcript. No other module does.
//!
//! `render` translates each message to the upstream's dialect if necessary, applies the profile's rules, and caches
//! the result. Each request then only orders the rendered messages (`sequence`), adds cache breakpoints
//! (`breakpoints`) and serializes them (`body`).

mod body;
mod breakpoint_marker;
mod breakpoints;
mod call_ids;
mod context;
mod field_limits;
mod history;
mod item;
mod media;
mod message_keys;
mod omission;
mod pairing;
mod parameters;
mod pattern;
mod ping;
mod planned_breakpoints;
mod reasoning;
mod render;
mod schema;
mod schema_limits;
mod sequence;
#[cfg(test)]
mod tests;
mod tool_names;
mod tools;
mod updates;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use self::body::UpstreamPrompt;
pub use self::breakpoints::{MIN_BYTES_PER_TOKEN, is_client_managed};
use self::context::RenderContext;
use self::item::HistoryItem;
pub use self::omission::Omission;
pub use self::ping::supports_ping;
use self::sequence::SequenceEntry;
use crate::dialect::UnsupportedFeatureError;
use crate::profile::{LateToolSupport, Profile};
use crate::transcript::{
    ClientRequest, Issuer, LearnedConstraint, ProjectionOptions, PromptPosition, Repair, RequestFieldValue, Turn,
};

const TOOL_ADDITION_BETA: &str = "inline-tools-2026-09-15";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// The body as consecutive segments, which a retry shares.
    pub segments: Arc<[Bytes]>,
    /// Headers that the body requires, such as an affinity key. The client's own value takes precedence, except for
    /// `anthropic-beta`, where the values are merged.
    pub headers: Vec<(String, String)>,
    /// The kinds of omission or replacement that were made for the upstream.
    pub repairs: Vec<Repair>,
    /// The parts of the client's request that the body lacks.
    pub omissions: BTreeSet<Omission>,
}

/// Builds the request for `turn.target`. It is pure: the same input gives the same bytes in any process.
pub fn project_request(
    turn: &Turn,
    profile: &Profile,
    options: &ProjectionOptions,
) -> Result<Projection, UnsupportedFeatureError> {
    let rules = profile.resolve_rules(&turn.target.model, &options.constraints);
    let context = RenderContext::new(turn, &rules, &options.constraints);
    let plan = &turn.plan;

    let system_message = render::render_system(&plan.preamble, &context)?;
    let messages = render::render_messages(&plan.messages, &context)?;
    let all_rendered = || messages.iter().chain([&system_message]);
    let mut repairs: BTreeSet<_> = all_rendered().flat_map(|message| message.repairs.iter().copied()).collect();
    let mut omissions: BTreeSet<_> = all_rendered().flat_map(|message| message.omissions.iter().cloned()).collect();
    if repairs.contains(&Repair::ReasoningStripped) {
        omissions.insert(Omission::Reasoning);
    }
    if !turn.request.breakpoints.is_empty() && options.constraints.contains(&LearnedConstraint::RefusesBreakpoints) {
        omissions.insert(Omission::CacheBreakpoints);
    }

    let mut prompt = UpstreamPrompt {
        dialect: context.dialect,
        tools: tools::render_tools(&plan.preamble.tools, &context)?,
        is_system_top_level: system_message.is_system_top_level,
        has_string_history: !context.is_translated() && has_string_history(&turn.request),
        entries: sequence::arrange_entries(&system_message, &messages, &context),
    };
    let effort = messages.iter().rev().find_map(|rendered| rendered.effort.as_ref());
    let mut fields = parameters::build_fields(turn, &context, effort, &mut prompt, &mut omissions)?;
    if turn.lineage.issuer == Issuer::Ping {
        ping::apply_ping_rules(&mut fields, &context)?;
    }
    field_limits::adapt_fields(&mut fields, &turn.request, &prompt.tools, &context, &mut repairs, &mut omissions);
    breakpoints::place_breakpoints(turn, &context, &system_message, &messages, &mut prompt);

    let mut headers = Vec::new();
    if let Some((name, version)) = context.dialect.spec().http.version_header.filter(|_| context.is_translated()) {
        headers.push((name.into(), version.into()));
    }
    let uses_tool_addition =
        rules.late_tools == LateToolSupport::ToolAddition && rules.late_tools.supports_dialect(context.dialect);
    if uses_tool_addition && messages.iter().any(|rendered| rendered.adds_tools) {
        headers.push(("anthropic-beta".into(), TOOL_ADDITION_BETA.into()));
    }
    headers.extend(rules.affinity.header.clone().map(|name| (name, turn.lineage.affinity_key.to_string())));
    repairs.extend(omissions.iter().map(Omission::to_repair));
    Ok(Projection {
        omissions,
        segments: prompt.into_body(fields).into(),
        headers,
        repairs: repairs.into_iter().collect(),
    })
}

/// Rebuilds the client's original body, except for white space between messages and fields.
pub fn rebuild_client_body(request: &ClientRequest) -> Bytes {
    let preamble = &request.preamble;
    let system =
        preamble.system.iter().enumerate().map(|(index, wire_message)| (PromptPosition::System(index), wire_message));
    let messages = request
        .messages
        .iter()
        .enumerate()
        .map(|(index, message)| (PromptPosition::Message(index), &message.wire_message));
    let mut entries = Vec::new();
    for (position, wire_message) in system.chain(messages) {
        let items = HistoryItem::from_wire_message(wire_message).into_iter().enumerate();
        entries.extend(items.map(|(index, item)| SequenceEntry::from_owned(item, (position, index))));
    }
    let mut prompt = UpstreamPrompt {
        dialect: request.dialect,
        tools: preamble
            .tools
            .iter()
            .enumerate()
            .map(|(index, tool)| tools::UpstreamTool::from_original(index, tool))
            .collect(),
        is_system_top_level: preamble.is_system_top_level,
        has_string_history: has_string_history(request),
        entries,
    };
    for breakpoint in &request.breakpoints {
        breakpoints::restore_breakpoint(breakpoint, &mut prompt);
    }
    prompt.into_body(parameters::get_client_fields(request)).concat().into()
}

fn has_string_history(request: &ClientRequest) -> bool {
    request.fields.iter().any(|field| field.value == RequestFieldValue::Prompt)
}

impl Projection {
    pub fn to_vec(&self) -> Vec<u8> {
        self.segments.concat()
    }
}
