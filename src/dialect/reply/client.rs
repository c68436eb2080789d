//! The parts of the client's request that translating a reply requires.

use std::sync::Arc;

use super::delta::StopReason;
use crate::dialect::write::OUTPUT_LIMIT_FIELDS;
use crate::dialect::{ToolDeclaration, read};
use crate::json::Json;
use crate::transcript::{Dialect, Digest, EventId, RequestField, Tool, Turn};

#[derive(Clone)]
pub struct TranslationTarget {
    pub dialect: Dialect,
    pub fields: Arc<[RequestField]>,
    pub tools: Arc<[Arc<Tool>]>,
    /// Seeds the ids that the translation generates.
    pub turn_id: EventId,
    /// The creation time, in Unix seconds.
    pub created_at: i64,
}

impl TranslationTarget {
    pub fn for_turn(turn: &Turn) -> Self {
        let request = &turn.request;
        let (fields, tools) = (request.fields.clone(), request.preamble.tools.clone());
        Self { dialect: request.dialect, fields, tools, turn_id: turn.id, created_at: turn.timestamp.as_second() }
    }

    pub fn is_streaming(&self) -> bool {
        read::requests_stream(&self.fields)
    }

    pub(in crate::dialect) fn get_field(&self, key: &str) -> Option<&Json> {
        RequestField::find_value(&self.fields, key).filter(|value| !value.is_null())
    }

    /// Returns the stop reason of a reply of `output_tokens` for which the upstream sent none.
    pub(in crate::dialect) fn infer_stop_reason(&self, output_tokens: u64) -> StopReason {
        let limit = OUTPUT_LIMIT_FIELDS.iter().find_map(|key| self.get_field(key)?.deserialize_as::<u64>());
        if limit.is_some_and(|limit| output_tokens >= limit) { StopReason::Length } else { StopReason::Finished }
    }

    /// Derives an id from `prefix` and `number`. It is a hash because clients send these ids back, and refrain's
    /// own ids must not reach an upstream.
    pub(in crate::dialect) fn derive_id(&self, prefix: &str, number: usize) -> Json {
        let digest =
            Digest::from_parts(&[self.turn_id.0.as_bytes(), prefix.as_bytes(), &(number as u64).to_le_bytes()]);
        Json::from_value(&format!("{prefix}{digest}"))
    }

    pub(in crate::dialect) fn response_id(&self) -> String {
        self.derive_id("resp_", 0).to_text().unwrap_or_default().into_owned()
    }

    /// Returns the client's declaration of the function that the upstream knows as `name`.
    pub(in crate::dialect) fn find_declaration(&self, name: &str) -> Option<ToolDeclaration> {
        // A tool with exactly this name nearly always matches, which avoids parsing the others.
        let (same_name, others): (Vec<_>, Vec<_>) = self.tools.iter().partition(|tool| tool.name == name);
        let mut functions = same_name.into_iter().chain(others).flat_map(|tool| read::list_functions(tool)).flatten();
        functions.find(|function| function.name == name).map(|function| function.declaration)
    }
}
