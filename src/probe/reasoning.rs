//! Checks which reasoning the upstream requires, reads or refuses in a Chat history.

use serde_json::{Value, json};

use super::Probe;
use super::client::{ProbeFailure, ProbeResult, allow_refusal};
use super::request::{ProbeRequest, QUESTION, build_message, generate_text};
use crate::profile::{ReasoningPolicy, ReasoningRequirement};

const TOPIC: &str = "reasoning";
const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];
const REASONING_WORD_COUNT: usize = 40;
/// Nine letters and digits, which the strictest provider requires.
const CALL_ID: &str = "call12345";

impl Probe {
    pub(super) async fn check_reasoning(&mut self) {
        if !self.dialect.spec().has_plain_reasoning {
            return self.record_observation(TOPIC, "not measured (this dialect accepts only its own signed reasoning)");
        }
        let text = self.measure_reasoning().await.unwrap_or_else(|failure| format!("not measured ({failure})"));
        self.record_observation(TOPIC, text);
    }

    /// Sends a tool call without reasoning, and with it under each field name. Returns the observation.
    async fn measure_reasoning(&mut self) -> ProbeResult<String> {
        let control = match self.send_request(&self.build_tool_request(None, None)).await {
            Err(failure @ ProbeFailure::Inconclusive(_)) => return Err(failure),
            result => result,
        };
        let (mut accepted_fields, mut read_fields) = (Vec::new(), Vec::new());
        for field in REASONING_FIELDS {
            let Some(reply) = allow_refusal(self.send_request(&self.build_tool_request(Some(field), None)).await)?
            else {
                continue;
            };
            accepted_fields.push(field);
            let control_tokens = control.as_ref().ok().and_then(|control| control.usage.prompt_tokens);
            let growth =
                reply.usage.prompt_tokens.zip(control_tokens).map(|(tokens, base)| tokens.saturating_sub(base));
            if growth.is_some_and(|tokens| tokens > REASONING_WORD_COUNT as u64 / 2) {
                read_fields.push(field);
            }
        }

        let (required, text) = match (control, accepted_fields.first()) {
            (Err(failure), None) => return Err(failure),
            (Err(_), Some(field)) => {
                let request = self.build_tool_request(Some(field), Some(build_message("assistant", "OK.")));
                match allow_refusal(self.send_request(&request).await)? {
                    Some(_) => (ReasoningRequirement::ToolCalls, format!("required in `{field}` with each tool call")),
                    None => (ReasoningRequirement::Always, format!("required in `{field}` of each assistant message")),
                }
            }
            (Ok(_), None) => (ReasoningRequirement::Never, "refused".into()),
            (Ok(_), Some(_)) if read_fields.is_empty() => {
                (ReasoningRequirement::Never, "optional, and not counted in the prompt".into())
            }
            (Ok(_), Some(_)) => {
                (ReasoningRequirement::Never, format!("optional, and read from `{}`", read_fields.join("` or `")))
            }
        };
        let reasoning = &mut self.rules.reasoning;
        reasoning.required = required;
        if required != ReasoningRequirement::Never {
            reasoning.chat = ReasoningPolicy::Restore;
        } else if accepted_fields.is_empty() {
            // With `field` set, reasoning has a form that the probe did not send.
            if reasoning.field.as_deref().is_none_or(|field| REASONING_FIELDS.contains(&field)) {
                reasoning.chat = ReasoningPolicy::Strip;
            }
        } else if !read_fields.is_empty() && reasoning.chat == ReasoningPolicy::Strip {
            reasoning.chat = ReasoningPolicy::Pass;
        }
        if let [field] = if read_fields.is_empty() { accepted_fields } else { read_fields }[..] {
            reasoning.field = Some(field.into());
        }
        Ok(text)
    }

    /// Builds a history that ends with a tool's result. The call has reasoning under `reasoning_field`, and
    /// `earlier_reply` is an assistant message of an earlier turn.
    fn build_tool_request(&self, reasoning_field: Option<&str>, earlier_reply: Option<Value>) -> ProbeRequest {
        let call = json!({"id": CALL_ID, "type": "function", "function": {"name": "get_status", "arguments": "{}"}});
        let mut assistant = json!({"role": "assistant", "content": "I will check.", "tool_calls": [call]});
        if let Some(field) = reasoning_field {
            assistant[field] = generate_text(REASONING_WORD_COUNT).into();
        }
        let mut messages =
            Vec::from_iter(earlier_reply.into_iter().flat_map(|reply| [build_message("user", QUESTION), reply]));
        messages.extend([
            build_message("user", "What is the status?"),
            assistant,
            json!({"role": "tool", "tool_call_id": CALL_ID, "content": "OK"}),
        ]);
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": "get_status", "description": "Returns the status.", "parameters": parameters});
        let fields = json!({"tools": [{"type": "function", "function": function}]});
        ProbeRequest { fields, ..ProbeRequest::new(self.dialect, messages) }
    }
}
