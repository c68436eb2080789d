//! OpenAI Responses.

mod reply;
mod request_reader;
mod request_writer;
mod stream_decoder;
mod stream_encoder;

use super::detect::ShapeDetector;
use super::format::WireFormat;
use super::spec::{BreakpointSupport, CacheKeySupport, CallIdLimits, DialectSpec, OPENAI_HTTP, ToolResultForm};
use crate::json::Node;
use crate::transcript::MediaType;

pub struct ResponsesFormat;

impl WireFormat for ResponsesFormat {}

pub const SPEC: DialectSpec = DialectSpec {
    http: &OPENAI_HTTP,
    allows_nested_endpoint: false,
    token_count_path: None,
    may_be_required_per_request: true,
    history_key: "input",
    system_key: Some("instructions"),
    distinctive_keys: &["input"],
    uses_item_lists: true,
    has_plain_reasoning: false,
    has_message_phase: true,
    stores_responses: true,
    has_client_nonces: false,
    allows_string_history: true,
    requires_history: false,
    input_text_type: "input_text",
    output_text_type: "output_text",
    has_speaker_names: false,
    has_free_form_tools: true,
    has_deferred_tools: true,
    has_system_role: true,
    tool_result_form: ToolResultForm::Item,
    media_types: &[MediaType::Image, MediaType::File],
    requires_alternating_roles: false,
    continues_prefill: false,
    call_id_limits: Some(CallIdLimits { max_length: 64, punctuation: None }),
    message_effort_path: None,
    breakpoints: BreakpointSupport {
        is_automatic_by_field: false,
        on_assistant_messages: false,
        on_system_field: false,
        on_tools: false,
    },
    cache_key: CacheKeySupport::Standard,
    uses_profile_key_rules: false,
    has_usage_option: false,
    carries_extension_parameters: false,
    stop_key: "stop",
    reasoning_parameter: "reasoning.effort",
    reasoning_switch_key: None,
    hides_reasoning_by_default: true,
    always_enforces_schema: false,
    standard_service_tier: "default",
    prefers_content_blocks: false,
};

impl ShapeDetector for ResponsesFormat {
    fn is_distinctive_tool(&self, _: &Node) -> bool {
        false
    }

    fn is_distinctive_message(&self, message: &Node) -> bool {
        // An exported session groups the items of one message under `items`.
        message.get("items").is_some()
            || (message.get("role").is_none() && message.get_non_empty_string("type").is_some())
    }

    fn is_distinctive_part(&self, part: &Node) -> bool {
        matches!(&*part.get_canonical_text("type"), b"input_text" | b"output_text" | b"input_image" | b"input_file")
    }
}
