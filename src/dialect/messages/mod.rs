//! Anthropic Messages.

mod reply;
mod request_reader;
mod request_writer;
mod stream_decoder;
mod stream_encoder;

use super::detect::ShapeDetector;
use super::format::WireFormat;
use super::spec::{ANTHROPIC_HTTP, BreakpointSupport, CacheKeySupport, CallIdLimits, DialectSpec, ToolResultForm};
use crate::json::Node;
use crate::transcript::MediaType;

pub struct MessagesFormat;

impl WireFormat for MessagesFormat {}

pub const SPEC: DialectSpec = DialectSpec {
    http: &ANTHROPIC_HTTP,
    allows_nested_endpoint: false,
    token_count_path: Some("messages/count_tokens"),
    may_be_required_per_request: false,
    history_key: "messages",
    system_key: Some("system"),
    distinctive_keys: &["system", "stop_sequences", "anthropic_version"],
    uses_item_lists: false,
    has_plain_reasoning: false,
    has_message_phase: false,
    stores_responses: false,
    has_client_nonces: true,
    allows_string_history: false,
    requires_history: true,
    input_text_type: "text",
    output_text_type: "text",
    has_speaker_names: false,
    has_free_form_tools: false,
    has_deferred_tools: true,
    has_system_role: false,
    tool_result_form: ToolResultForm::ContentBlock,
    media_types: &[MediaType::Image, MediaType::File],
    requires_alternating_roles: true,
    continues_prefill: true,
    call_id_limits: Some(CallIdLimits { max_length: 64, punctuation: Some("_-") }),
    message_effort_path: Some("output_config.effort"),
    breakpoints: BreakpointSupport {
        is_automatic_by_field: true,
        on_assistant_messages: true,
        on_system_field: true,
        on_tools: true,
    },
    cache_key: CacheKeySupport::Unsupported,
    uses_profile_key_rules: false,
    has_usage_option: false,
    carries_extension_parameters: false,
    stop_key: "stop_sequences",
    reasoning_parameter: "thinking",
    reasoning_switch_key: Some("thinking"),
    hides_reasoning_by_default: false,
    always_enforces_schema: true,
    standard_service_tier: "standard_only",
    prefers_content_blocks: true,
};

impl ShapeDetector for MessagesFormat {
    fn is_distinctive_tool(&self, tool: &Node) -> bool {
        // A Responses function also has a top-level `name`.
        tool.get("input_schema").is_some()
            || (tool.get("name").is_some() && *tool.get_canonical_text("type") != *b"function")
    }

    fn is_distinctive_message(&self, _: &Node) -> bool {
        false
    }

    fn is_distinctive_part(&self, part: &Node) -> bool {
        match &*part.get_canonical_text("type") {
            b"tool_use" | b"tool_result" | b"redacted_thinking" | b"image" | b"document" => true,
            // Some Chat upstreams have a `thinking` part too, whose text is an array.
            b"thinking" => !part.get("thinking").is_some_and(Node::is_array),
            _ => part.get("signature").is_some(),
        }
    }
}
