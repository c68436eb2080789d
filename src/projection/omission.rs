//! What a projection left out of the client's request.

use std::fmt;

use crate::profile::REASONING_KEYS;
use crate::transcript::{MediaType, Repair};

/// The longest name that is displayed. A message key is the client's text, of any length.
const MAX_NAME_LENGTH: usize = 64;

/// Its `Display` form is an item of the `x-refrain-omitted` reply header.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    /// A placeholder stands for a part of this type.
    Part(MediaType),
    Parameter(String),
    MessageKey(String),
    Reasoning,
    CacheBreakpoints,
    /// Blank text, an empty message or an empty list of tool calls.
    EmptyContent,
    /// A schema's constraints moved to its description.
    SchemaConstraints,
}

impl Omission {
    pub(super) fn for_message_key(name: &str) -> Self {
        if REASONING_KEYS.contains(&name) { Self::Reasoning } else { Self::MessageKey(name.into()) }
    }

    /// The repair under which the turn's report counts this omission.
    pub(super) fn to_repair(&self) -> Repair {
        match self {
            Self::EmptyContent => Repair::EmptyContentRemoved,
            Self::SchemaConstraints => Repair::SchemaAdapted,
            Self::Part(_) => Repair::PartReplaced,
            Self::Reasoning => Repair::ReasoningStripped,
            Self::Parameter(_) | Self::MessageKey(_) | Self::CacheBreakpoints => Repair::ParameterStripped,
        }
    }
}

impl fmt::Display for Omission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let encode = |name: &str| {
            let name: String = name.chars().take(MAX_NAME_LENGTH).collect();
            form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>()
        };
        match self {
            Self::Part(media) => write!(formatter, "{media}"),
            Self::Parameter(name) => write!(formatter, "parameter={}", encode(name)),
            Self::MessageKey(name) => write!(formatter, "message-key={}", encode(name)),
            Self::Reasoning => formatter.write_str("reasoning"),
            Self::CacheBreakpoints => formatter.write_str("cache-marks"),
            Self::EmptyContent => formatter.write_str("empty-content"),
            Self::SchemaConstraints => formatter.write_str("schema-constraints"),
        }
    }
}
