//! How a learned constraint changes a model's rules, how long it lasts, and which parts of a request
//! no constraint or profile may remove.

use super::{LateSystemSupport, LateToolSupport, ModelRules, ReasoningPolicy, ReasoningRequirement};
use crate::transcript::{ClientRequest, Dialect, LearnedConstraint, Requirement, Role};

/// Top-level parameters, of any dialect, that define the requested answer. They are never
/// stripped: they are translated, or their refusal is relayed.
pub const CONTRACT_PARAMETERS: &[&str] = &[
    // The prompt.
    "model",
    "messages",
    "input",
    "system",
    "instructions",
    "prompt",
    "previous_response_id",
    "conversation",
    // Tools.
    "tools",
    "tool_choice",
    "functions",
    "function_call",
    // The response format.
    "stream",
    "response_format",
    "text",
    "output_config",
    "output_format",
    "modalities",
    "audio",
    "n",
    "logprobs",
    "top_logprobs",
    // Stop conditions and output limits.
    "stop",
    "stop_sequences",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
];

/// The keys of a Chat message that are never stripped.
pub(super) const MESSAGE_CONTRACT: &[&str] =
    &["role", "content", "tool_calls", "tool_call_id", "function_call", "partial", "prefix"];

/// Parameters that can't change the answer or its handling at an upstream that doesn't know them.
const HARMLESS_PARAMETERS: &[&str] = &[
    // Hints to a cache.
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    // Labels for the provider's logs.
    "user",
    "safety_identifier",
    "metadata",
    "client_metadata",
    // Asks only for a report of usage.
    "stream_options",
    // Refused by a model that has no reasoning to set.
    "reasoning_effort",
];

/// Parameters that refrain may add to a request, besides the profile's `affinity.field`.
const ADDED_PARAMETERS: &[&str] = &["prompt_cache_key", "stream_options"];

/// The keys of a Chat message that hold reasoning.
pub const REASONING_KEYS: &[&str] = &["reasoning_content", "reasoning", "reasoning_details", "extra_content"];
const BREAKPOINT_KEYS: &[&str] = &["cache_control", "prompt_cache_breakpoint"];
/// Chat's older and newer names for the limit on output tokens.
const OUTPUT_LIMITS: [&str; 2] = ["max_tokens", "max_completion_tokens"];

/// Returns the constraint that follows if the upstream refuses the top-level parameter `name`.
pub(super) fn classify_refused_parameter(name: &str, dialect: Dialect) -> LearnedConstraint {
    let [old, new] = OUTPUT_LIMITS;
    match name {
        _ if name == new && dialect == Dialect::Chat => {
            LearnedConstraint::RenamesParameter { from: new.into(), to: old.into() }
        }
        _ if BREAKPOINT_KEYS.contains(&name) => LearnedConstraint::RefusesBreakpoints,
        _ => LearnedConstraint::RefusesParameter(name.into()),
    }
}

/// Returns the constraint that follows if the upstream refuses the message key `name`.
pub(super) fn classify_refused_message_key(name: &str) -> LearnedConstraint {
    match name {
        _ if REASONING_KEYS.contains(&name) => LearnedConstraint::RefusesReasoning,
        _ if BREAKPOINT_KEYS.contains(&name) => LearnedConstraint::RefusesBreakpoints,
        _ => LearnedConstraint::RefusesMessageKey(name.into()),
    }
}

/// Whether the dotted `path` is inside one of the keys in `contract`.
pub(super) fn is_within_contract(contract: &[&str], path: &str) -> bool {
    // These share an object with the answer's format, and are only hints.
    let is_hint = ["text.verbosity", "output_config.effort"].contains(&path);
    !is_hint && path.split('.').next().is_some_and(|key| contract.contains(&key))
}

pub(super) fn preserves_contract(constraint: &LearnedConstraint) -> bool {
    match constraint {
        LearnedConstraint::RefusesParameter(name) => !is_within_contract(CONTRACT_PARAMETERS, name),
        LearnedConstraint::RefusesMessageKey(name) => !MESSAGE_CONTRACT.contains(&name.as_str()),
        LearnedConstraint::RenamesParameter { from, to } => {
            let names = [from.as_str(), to.as_str()];
            names.iter().all(|name| OUTPUT_LIMITS.contains(name))
                || !names.iter().any(|name| CONTRACT_PARAMETERS.contains(name))
        }
        _ => true,
    }
}

/// Returns the effort to try after `level` was refused: the next one toward `high`, which nearly every model accepts.
fn find_next_effort(level: &str) -> Option<&'static str> {
    match level {
        "none" | "minimal" => Some("low"),
        "low" => Some("medium"),
        "medium" | "xhigh" => Some("high"),
        "max" => Some("xhigh"),
        _ => None,
    }
}

impl LearnedConstraint {
    /// Returns the other constraint that the same error can mean. It applies if `self` leaves the request unchanged.
    pub fn get_fallback(&self) -> Option<Self> {
        match self {
            Self::RefusesLateSystem => Some(Self::Requires(Requirement::SingleSystemMessage)),
            Self::Requires(Requirement::NoUnicodeClasses) => Some(Self::Requires(Requirement::NoPatterns)),
            _ => None,
        }
    }
}

impl ModelRules {
    /// Whether `request` may be sent again, in `dialect`, under a `constraint` that its refusal revealed.
    /// A parameter is left out only if that can't change the answer or its handling.
    pub fn permits_retry(&self, constraint: &LearnedConstraint, request: &ClientRequest, dialect: Dialect) -> bool {
        let LearnedConstraint::RefusesParameter(name) = constraint else { return true };
        let is_default = match (name.as_str(), request.get_field(name)) {
            (_, Some(value)) if value.is_null() => true,
            ("parallel_tool_calls", Some(value)) => value.bytes() == "true",
            ("store", Some(value)) => value.bytes() == "false" && dialect == Dialect::Chat,
            // refrain added it in translation.
            ("store", None) => true,
            _ => false,
        };
        is_default || HARMLESS_PARAMETERS.contains(&name.as_str()) || self.affinity.field.as_ref() == Some(name)
    }

    /// Whether `constraint` changes only what refrain adds to `request`, its reasoning fields, or a name.
    /// Only such a constraint is remembered, and a remembered one is applied only to such a request.
    pub fn preserves_content(&self, constraint: &LearnedConstraint, request: &ClientRequest) -> bool {
        match constraint {
            LearnedConstraint::NeedsReasoning
            | LearnedConstraint::RefusesReasoning
            | LearnedConstraint::RenamesParameter { .. }
            | LearnedConstraint::RefusesEffort(_)
            | LearnedConstraint::Requires(Requirement::AssistantAfterTool)
            | LearnedConstraint::RefusesDeveloperRole => true,
            LearnedConstraint::RefusesParameter(name) => {
                let is_added = ADDED_PARAMETERS.contains(&name.as_str()) || self.affinity.field.as_ref() == Some(name);
                is_added && request.get_field(name).is_none()
            }
            LearnedConstraint::RefusesBreakpoints => {
                request.breakpoints.is_empty() && BREAKPOINT_KEYS.iter().all(|key| request.get_field(key).is_none())
            }
            LearnedConstraint::RefusesLateSystem => {
                request.messages.iter().all(|message| message.wire_message.role() != Role::System)
            }
            LearnedConstraint::StaleReasoning
            | LearnedConstraint::RefusesMessageKey(_)
            | LearnedConstraint::RefusesPart(_)
            | LearnedConstraint::Requires(_)
            | LearnedConstraint::RequiresDialect(_) => false,
        }
    }

    pub fn apply_constraint(&mut self, constraint: &LearnedConstraint) {
        if !preserves_contract(constraint) {
            return;
        }
        match constraint {
            LearnedConstraint::NeedsReasoning => {
                self.reasoning.chat = ReasoningPolicy::Restore;
                self.reasoning.required = ReasoningRequirement::Always;
                self.reasoning.field.get_or_insert_with(|| "reasoning_content".into());
            }
            LearnedConstraint::RefusesReasoning => {
                self.reasoning.chat = ReasoningPolicy::Strip;
                self.reasoning.required = ReasoningRequirement::Never;
                self.reasoning.signature_filler = None;
            }
            // The planner applies it, by withholding the reasoning of this history.
            LearnedConstraint::StaleReasoning => {}
            LearnedConstraint::RefusesParameter(name) => {
                self.affinity.field.take_if(|field| field == name);
                push_unique(&mut self.wire.strip_parameters, name.clone());
            }
            LearnedConstraint::RenamesParameter { from, to } => {
                // The profile may have the reverse renaming, from `to` to `from`.
                self.wire.rename_parameters.remove(to);
                self.wire.rename_parameters.insert(from.clone(), to.clone());
            }
            LearnedConstraint::RefusesMessageKey(key) => push_unique(&mut self.wire.strip_message_keys, key.clone()),
            LearnedConstraint::RefusesPart(media) => push_unique(&mut self.wire.unsupported_parts, *media),
            LearnedConstraint::RefusesDeveloperRole => self.wire.no_developer_role = true,
            LearnedConstraint::RefusesLateSystem => {
                self.late_system = LateSystemSupport::Refused;
                // Every way to add a tool late uses a system or developer message.
                self.late_tools = LateToolSupport::None;
            }
            LearnedConstraint::RefusesBreakpoints => {
                self.cache.breakpoints = None;
                for key in BREAKPOINT_KEYS {
                    push_unique(&mut self.wire.strip_parameters, key.to_string());
                    push_unique(&mut self.wire.strip_message_keys, key.to_string());
                }
            }
            LearnedConstraint::Requires(requirement) => push_unique(&mut self.wire.requires, *requirement),
            LearnedConstraint::RefusesEffort(level) => {
                let (efforts, Some(next_level)) = (&mut self.wire.efforts, find_next_effort(level)) else { return };
                let replacement = efforts.get(next_level).map_or(next_level, String::as_str).to_owned();
                efforts.values_mut().filter(|name| *name == level).for_each(|name| name.clone_from(&replacement));
                efforts.insert(level.clone(), replacement);
            }
            LearnedConstraint::RequiresDialect(dialect) => {
                self.dialects = vec![*dialect];
                self.tools_dialect = None;
            }
        }
    }
}

fn push_unique<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
