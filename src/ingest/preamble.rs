//! The preamble of a prompt: the system text and tool definitions that precede the messages.

use std::sync::Arc;

use crate::dialect::read::ParsedRequest;
use crate::text;
use crate::transcript::{EventId, IdGenerator, PromptPreamble, Serialization, Tool, WireMessage};

/// A borrowed preamble, from either a stored event or a parsed request.
#[derive(Clone, Copy)]
pub struct PreambleRef<'a> {
    pub system: &'a [Arc<WireMessage>],
    pub tools: &'a [Arc<Tool>],
}

impl<'a> PreambleRef<'a> {
    pub fn from_event(preamble: &'a PromptPreamble) -> Self {
        Self { system: &preamble.system, tools: &preamble.tools }
    }

    pub fn from_request(request: &'a ParsedRequest) -> Self {
        Self { system: &request.system, tools: &request.tools }
    }

    /// Whether the two preambles differ at most in their JSON serialization.
    pub fn is_equivalent_to(self, other: PreambleRef) -> bool {
        are_pairwise_equal(self.system, other.system, WireMessage::is_equivalent_to)
            && are_pairwise_equal(self.tools, other.tools, |left, right| left.canonical_hash == right.canonical_hash)
    }

    /// Whether the two preambles appear to belong to one agent: they have the same tool names, or they
    /// have no tools and the same system text.
    pub fn is_same_agent_as(self, other: PreambleRef) -> bool {
        match self.tools {
            [] => !self.system.is_empty() && self.is_equivalent_to(other),
            tools => are_pairwise_equal(tools, other.tools, |left, right| left.name == right.name),
        }
    }
}

/// Whether `left` and `right` have the same length, and `is_equal` holds at every index.
pub fn are_pairwise_equal<T>(left: &[Arc<T>], right: &[Arc<T>], is_equal: impl Fn(&T, &T) -> bool) -> bool {
    left.len() == right.len()
        && left.iter().zip(right).all(|(left, right)| Arc::ptr_eq(left, right) || is_equal(left, right))
}

/// Whether `preamble` is the preamble of `request`, byte for byte.
pub fn is_identical_preamble(preamble: &PromptPreamble, request: &ParsedRequest) -> bool {
    preamble.is_system_top_level == request.is_system_top_level
        && are_pairwise_equal(&preamble.system, &request.system, WireMessage::is_identical_to)
        && are_identical_tools(&preamble.tools, &request.tools)
}

/// Builds the preamble event for `request`. It shares unchanged parts with `previous` to save memory and
/// storage.
pub fn build_preamble(
    previous: Option<&PromptPreamble>,
    request: &ParsedRequest,
    generate_id: IdGenerator,
) -> Arc<PromptPreamble> {
    let system = request.system.iter().enumerate().map(|(index, new)| {
        match previous.and_then(|previous| previous.system.get(index)) {
            Some(old) if old.is_identical_to(new) => old.clone(),
            Some(old) => encode_as_patch(old, new).unwrap_or_else(|| new.clone()),
            None => new.clone(),
        }
    });
    let tools = match previous {
        Some(previous) if are_identical_tools(&previous.tools, &request.tools) => &previous.tools,
        _ => &request.tools,
    };
    Arc::new(PromptPreamble {
        id: EventId(generate_id()),
        system: system.collect(),
        is_system_top_level: request.is_system_top_level,
        tools: tools.clone(),
        render_cache: Default::default(),
    })
}

fn are_identical_tools(left: &[Arc<Tool>], right: &[Arc<Tool>]) -> bool {
    are_pairwise_equal(left, right, |left, right| left.json == right.json)
}

/// Represents `new` as byte patches against `old`, or against the base of `old` if that is itself a
/// patch. Returns `None` if the two differ too much.
pub fn encode_as_patch(old: &Arc<WireMessage>, new: &WireMessage) -> Option<Arc<WireMessage>> {
    let base = match &old.serialization {
        Serialization::Full(_) => old,
        Serialization::Patched { base, .. } => base,
    };
    let patches = text::compute_patches(base.to_json().bytes(), new.to_json().bytes())?;
    let serialization = Serialization::Patched { base: base.clone(), patches };
    Some(Arc::new(WireMessage { dialect: new.dialect, serialization, metadata: new.metadata.clone() }))
}
