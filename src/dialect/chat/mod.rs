//! OpenAI Chat Completions.

mod reply;
mod request_reader;
mod request_writer;
mod stream_decoder;
mod stream_encoder;

use super::detect::ShapeDetector;
use super::format::WireFormat;
use super::spec::{BreakpointSupport, CacheKeySupport, DialectSpec, OPENAI_HTTP, ToolResultForm};
use crate::json::Node;
use crate::transcript::MediaType;

pub struct ChatFormat;

impl WireFormat for ChatFormat {}

pub const SPEC: DialectSpec = DialectSpec {
    http: &OPENAI_HTTP,
    allows_nested_endpoint: true,
    token_count_path: None,
    may_be_required_per_request: false,
    history_key: "messages",
    system_key: None,
    distinctive_keys: &[],
    uses_item_lists: false,
    has_plain_reasoning: true,
    has_message_phase: false,
    stores_responses: false,
    has_client_nonces: false,
    allows_string_history: false,
    requires_history: true,
    input_text_type: "text",
    output_text_type: "text",
    has_speaker_names: true,
    has_free_form_tools: true,
    has_deferred_tools: false,
    has_system_role: true,
    tool_result_form: ToolResultForm::Message,
    media_types: &[MediaType::Image, MediaType::Audio, MediaType::Video, MediaType::File],
    requires_alternating_roles: false,
    continues_prefill: false,
    call_id_limits: None,
    message_effort_path: None,
    breakpoints: BreakpointSupport {
        is_automatic_by_field: false,
        on_assistant_messages: true,
        on_system_field: true,
        on_tools: false,
    },
    cache_key: CacheKeySupport::PerProfile,
    uses_profile_key_rules: true,
    has_usage_option: true,
    carries_extension_parameters: true,
    stop_key: "stop",
    reasoning_parameter: "reasoning_effort",
    reasoning_switch_key: None,
    hides_reasoning_by_default: false,
    always_enforces_schema: false,
    standard_service_tier: "default",
    prefers_content_blocks: false,
};

impl ShapeDetector for ChatFormat {
    fn is_distinctive_tool(&self, tool: &Node) -> bool {
        tool.get("function").is_some()
    }

    fn is_distinctive_message(&self, message: &Node) -> bool {
        message.get("tool_calls").is_some() || *message.get_canonical_text("role") == *b"tool"
    }

    fn is_distinctive_part(&self, part: &Node) -> bool {
        matches!(&*part.get_canonical_text("type"), b"image_url" | b"input_audio" | b"file")
    }
}
