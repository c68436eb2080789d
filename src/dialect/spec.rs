//! The properties of a dialect that are plain data.
//!
//! Code outside a dialect's own directory reads these fields instead of comparing `Dialect` variants. No field has a
//! default, so a new dialect does not compile until it sets all of them.

use crate::transcript::{MediaType, Role};

/// The constant properties of one dialect.
#[derive(Debug)]
pub struct DialectSpec {
    pub http: &'static HttpConventions,
    /// The endpoint path may follow a prefix, as in `deployments/NAME/chat/completions`. This is false if the path is
    /// too common a suffix to identify the endpoint, as in `threads/ID/messages`.
    pub allows_nested_endpoint: bool,
    /// The path of the endpoint that counts a request's tokens, if refrain serves it for this dialect.
    pub token_count_path: Option<&'static str>,
    /// An upstream may require this dialect for some requests to a model and accept another for the rest.
    pub may_be_required_per_request: bool,

    /// The top-level key of the message history.
    pub history_key: &'static str,
    /// The top-level key of the system text, if the dialect has one.
    pub system_key: Option<&'static str>,
    /// Top-level keys that no other dialect has.
    pub distinctive_keys: &'static [&'static str],
    /// The history is a list of items, and consecutive assistant items form one message. The JSON of a wire message
    /// is then an array of items instead of one object.
    pub uses_item_lists: bool,
    /// Reasoning is a field of the assistant message that needs no signature, and the profile's `reasoning.chat`
    /// policy applies to it. Otherwise an upstream accepts only the reasoning that it issued.
    pub has_plain_reasoning: bool,
    /// Assistant messages have a `phase`, which is lost in translation to another dialect.
    pub has_message_phase: bool,
    /// The upstream stores a response under an id that a later request can continue from, and may go on generating
    /// it after the client disconnects.
    pub stores_responses: bool,
    /// Clients put a per-request nonce in the system text, which the vendor's own API reads.
    pub has_client_nonces: bool,
    /// A string may replace the history, and stands for one user message.
    pub allows_string_history: bool,
    /// A request without the history key is invalid.
    pub requires_history: bool,
    /// The `type` of a text part in any message but the assistant's.
    pub input_text_type: &'static str,
    /// The `type` of a text part in an assistant message.
    pub output_text_type: &'static str,
    /// A message can identify its author in `name`.
    pub has_speaker_names: bool,
    /// A tool of type `custom` takes free-form text instead of JSON arguments.
    pub has_free_form_tools: bool,
    /// The upstream honours `defer_loading` on a tool.
    pub has_deferred_tools: bool,
    /// `system` is a standard message role. Otherwise the leading system text must be in `system_key`, and a later
    /// system message reaches the model only if the profile says so.
    pub has_system_role: bool,
    pub tool_result_form: ToolResultForm,
    /// The media types for which the dialect has a content part.
    pub media_types: &'static [MediaType],
    /// The history must start with a user message, and user and assistant messages must alternate.
    pub requires_alternating_roles: bool,
    /// The model continues a trailing assistant message instead of responding after it.
    pub continues_prefill: bool,
    /// If set, tool call ids must be unique, non-empty and within these limits.
    pub call_id_limits: Option<CallIdLimits>,
    /// The path, within a system message, of a reasoning effort that applies from that message on.
    pub message_effort_path: Option<&'static str>,
    /// Content is conventionally a list of blocks, even where a string would be valid.
    pub prefers_content_blocks: bool,

    pub breakpoints: BreakpointSupport,
    pub cache_key: CacheKeySupport,
    /// The profile's rules that rename parameters and remove message keys apply to this dialect.
    pub uses_profile_key_rules: bool,
    /// A request can ask for the usage of a stream, with `stream_options.include_usage`.
    pub has_usage_option: bool,
    /// Clients add other APIs' parameters to a request, expecting them to reach an upstream that has them.
    pub carries_extension_parameters: bool,
    /// The top-level key of the stop sequences, for error messages.
    pub stop_key: &'static str,
    /// The parameter that configures reasoning, for reporting that it was omitted.
    pub reasoning_parameter: &'static str,
    /// The top-level key without which the model does not reason. Clients routinely set it to `disabled`.
    pub reasoning_switch_key: Option<&'static str>,
    /// Reasoning text is returned only if `reasoning.summary` requests it. Otherwise it is returned unless
    /// `thinking.display` is `omitted`.
    pub hides_reasoning_by_default: bool,
    /// A response schema is enforced without `strict`.
    pub always_enforces_schema: bool,
    /// The value of `service_tier` that selects the standard tier.
    pub standard_service_tier: &'static str,
}

/// How a tool result appears in the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolResultForm {
    /// A message with the role `tool` and a `tool_call_id`. It may not hold media.
    Message,
    /// A `tool_result` block in a user message, which other blocks may follow.
    ContentBlock,
    /// An item with a `call_id`. Only the result of a function or free-form tool has text.
    Item,
}

#[derive(Clone, Copy, Debug)]
pub struct CallIdLimits {
    pub max_length: usize,
    /// The characters allowed besides ASCII letters and digits, or `None` if all are allowed.
    pub punctuation: Option<&'static str>,
}

/// Where a request may have cache breakpoints, besides user messages and tool results.
#[derive(Debug)]
pub struct BreakpointSupport {
    /// A top-level `cache_control` field makes the upstream place a breakpoint itself.
    pub is_automatic_by_field: bool,
    pub on_assistant_messages: bool,
    pub on_system_field: bool,
    pub on_tools: bool,
}

/// Whether upstreams accept `prompt_cache_key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKeySupport {
    Standard,
    /// Only those whose profile names it as the affinity field.
    PerProfile,
    Unsupported,
}

impl DialectSpec {
    /// Returns whether a tool result is a message with the role `tool`.
    pub fn has_tool_role(&self) -> bool {
        self.tool_result_form == ToolResultForm::Message
    }

    /// Returns the `type` of a text part in a message from `role`.
    pub fn get_text_type(&self, role: Role) -> &'static str {
        if role == Role::Assistant { self.output_text_type } else { self.input_text_type }
    }
}

/// The HTTP conventions that all dialects of one vendor share.
#[derive(Debug)]
pub struct HttpConventions {
    pub vendor: &'static str,
    /// The lowercase name of the header that carries the API key.
    pub key_header: &'static str,
    /// The name and default value of the API version header, if the vendor requires one.
    pub version_header: Option<(&'static str, &'static str)>,
    /// Returns whether a lowercase header name selects one of this vendor's API versions or betas.
    pub is_feature_header: fn(&str) -> bool,
    /// By convention a base URL does not include `/v1`.
    pub base_url_omits_version: bool,
}

pub(super) const OPENAI_HTTP: HttpConventions = HttpConventions {
    vendor: "openai",
    key_header: "authorization",
    version_header: None,
    is_feature_header: |name| name == "openai-beta",
    base_url_omits_version: false,
};

pub(super) const ANTHROPIC_HTTP: HttpConventions = HttpConventions {
    vendor: "anthropic",
    key_header: "x-api-key",
    version_header: Some(("anthropic-version", "2023-06-01")),
    is_feature_header: |name| name.starts_with("anthropic-"),
    base_url_omits_version: true,
};
