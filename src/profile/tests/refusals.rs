//! Providers' error messages and the expected classification of each.

use Dialect::{Chat, Messages, Responses};
use serde_json::json;

use super::*;
use crate::transcript::{MediaType, Requirement};

fn build_error_body(message: &str) -> String {
    json!({ "error": { "message": message, "type": "invalid_request_error", "param": null } }).to_string()
}

fn classify_error(dialect: Dialect, status: u16, body: &str) -> Option<Refusal> {
    load_builtin(GENERIC_PROFILE).classify_refusal(dialect, status, body.as_bytes())
}

/// Asserts that each of `texts` is classified as `expected`: unchanged, with Go's escapes, and quoted by a gateway.
#[track_caller]
fn assert_all_classified(dialect: Dialect, expected: Option<Refusal>, texts: &[&str]) {
    for text in texts {
        let unquoted = if text.starts_with('{') { text.to_string() } else { build_error_body(text) };
        let quoted = json!({ "error": { "message": "Provider returned error", "metadata": { "raw": unquoted } } });
        for body in [&unquoted, &unquoted.replace('\'', "\\u0027").replace('>', "\\u003e"), &quoted.to_string()] {
            assert_eq!(classify_error(dialect, 400, body), expected, "{body}");
        }
    }
}

#[track_caller]
fn assert_all_yield_constraint(dialect: Dialect, constraint: LearnedConstraint, texts: &[&str]) {
    assert_all_classified(dialect, Some(Refusal::Constraint(constraint)), texts);
}

fn build_extra_forbidden_error(locations: &[&str]) -> String {
    let detail = |location| {
        format!(r#"{{"type":"extra_forbidden","loc":["body",{location}],"msg":"Extra inputs are not permitted"}}"#)
    };
    let details: Vec<_> = locations.iter().map(detail).collect();
    format!(r#"{{"object":"error","message":{{"detail":[{}]}},"type":"invalid_request_error"}}"#, details.join(","))
}

#[test]
fn reasoning_errors_are_classified() {
    let needed = [
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
        "thinking is enabled but reasoning_content is missing in assistant tool call message at index 2",
        "Missing `reasoning_content` field in the assistant message at message index 2.",
        "Function call is missing a thought_signature in functionCall parts. This is required for tools to work correctly",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::NeedsReasoning, &needed);
    let refused = [
        "'messages.2' : for 'role:assistant' the following must be satisfied[('messages.2' : property 'reasoning_content' is unsupported)]",
        "'messages.2': property 'reasoning_content' is unsupported",
        "'messages.14': property 'reasoning_details' is unsupported",
        "property 'reasoning_content' is unsupported",
        "messages.2.assistant.reasoning_content: property 'messages.2.assistant.reasoning_content' is unsupported",
        "Unknown parameter: 'messages[2].reasoning_content'.",
        "Extra inputs are not permitted, field: 'messages[2].reasoning', value: 'hm'",
        &build_extra_forbidden_error(&[r#""messages",2,"assistant","reasoning_content""#]),
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesReasoning, &refused);
    let stale = [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "messages.3.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
        "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified.",
        "The encrypted content for item rs_1 could not be verified. Reason: Encrypted content could not be decrypted or parsed.",
        "Item 'rs_1' of type 'reasoning' was provided without its required following item.",
        "Item 'fc_1' of type 'function_call' was provided without its required 'reasoning' item: 'rs_1'.",
        "Corrupted thought signature.",
    ];
    for dialect in [Chat, Messages, Responses] {
        assert_all_yield_constraint(dialect, LearnedConstraint::StaleReasoning, &stale);
    }
}

#[test]
fn role_errors_are_classified() {
    let developer = [
        "Failed to deserialize the JSON body into the target type: messages[0].role: unknown variant `developer`, expected one of `system`, `user`",
        "developer is not one of ['system', 'assistant', 'user', 'tool', 'function'] - 'messages.[0].role'",
        "invalid params, invalid role: developer (2013)",
        "The parameter `messages.role` specified in the request are not valid: invalid value: `developer`",
        "Unsupported value: 'messages[0].role' does not support 'developer' with this model.",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesDeveloperRole, &developer);
    let late = [
        "messages.2: role 'system' must precede an 'assistant' message or end the array",
        "role 'system' must follow a 'user' message",
        "role 'system' is not supported on this model",
        "invalid params, chat content has invalid message role: system (2013)",
        "Unexpected role 'system' after role 'tool'",
        "System message must be at the beginning.",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesLateSystem, &late);
    let template = build_error_body("Error: Jinja Exception: System message must be at the beginning.");
    assert_eq!(classify_error(Chat, 500, &template), Some(Refusal::Constraint(LearnedConstraint::RefusesLateSystem)));
}

#[test]
fn parameter_and_message_key_errors_are_classified() {
    let store = [
        "Unknown parameter: 'store'.",
        "Unsupported parameter: 'store' is not supported with this model.",
        "Unsupported parameter: store",
        "Unrecognized request argument supplied: store",
        "store: Extra inputs are not permitted",
        "Invalid JSON payload received. Unknown name \"store\": Cannot find field.",
        "property 'store' is unsupported",
        "store: property 'store' is unsupported",
        "Argument not supported: store",
        &build_extra_forbidden_error(&[r#""store""#]),
        &build_extra_forbidden_error(&[r#""logprobs""#, r#""store""#]),
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesParameter("store".into()), &store);
    let temperature = [
        "Unsupported value: 'temperature' does not support 0.2 with this model. Only the default (1) value is supported.",
        "invalid temperature: only 1 is allowed for this model",
        "`temperature` is deprecated for this model.",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesParameter("temperature".into()), &temperature);

    let rename = |from: &str, to: &str| LearnedConstraint::RenamesParameter { from: from.into(), to: to.into() };
    let newer =
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.";
    assert_all_yield_constraint(Chat, rename("max_tokens", "max_completion_tokens"), &[newer]);
    assert_all_yield_constraint(
        Chat,
        rename("max_completion_tokens", "max_tokens"),
        &[&build_extra_forbidden_error(&[r#""max_completion_tokens""#])],
    );

    let key = [
        "'messages.3' : property 'agent' is unsupported",
        &build_extra_forbidden_error(&[r#""messages",3,"user","agent""#]),
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesMessageKey("agent".into()), &key);
}

#[test]
fn breakpoint_and_media_errors_are_classified() {
    let breakpoint_errors = [
        "prompt_cache_breakpoint is not supported on this model",
        "Unknown parameter: 'messages[0].content[0].cache_control'.",
        "'messages.0' : property 'cache_control' is unsupported",
        "messages.0.content.0.text.cache_control: Extra inputs are not permitted",
        &build_extra_forbidden_error(&[r#""messages",0,"user","content",0,"cache_control""#]),
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesBreakpoints, &breakpoint_errors);
    let images = [
        "Invalid content type. image_url is only supported by certain models.",
        "messages[1]: unknown variant `image_url`, expected `text`",
        "This model does not support image input.",
        "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
        "No endpoints found that support image input",
        "Image input is not enabled for this model",
        "small-7b is not a multimodal model",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesPart(MediaType::Image), &images);
    assert_all_yield_constraint(
        Chat,
        LearnedConstraint::RefusesPart(MediaType::Audio),
        &["audio input is not supported - hint: provide the mmproj"],
    );
    assert_all_yield_constraint(
        Chat,
        LearnedConstraint::RefusesPart(MediaType::Video),
        &["unknown variant `video_url`, expected `text`"],
    );
    assert_all_yield_constraint(
        Chat,
        LearnedConstraint::RefusesPart(MediaType::File),
        &["unknown variant `file`, expected `text` or `image_url`"],
    );
}

#[test]
fn dialect_errors_are_classified() {
    let tools = "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort to 'none'.";
    let only = "This model is only supported in v1/responses and not in v1/chat/completions.";
    assert_all_yield_constraint(Chat, LearnedConstraint::RequiresDialect(Responses), &[tools, only]);

    for (status, body) in [(404, r#"{"detail":"Not Found"}"#), (404, "404 page not found"), (405, ""), (501, "<html>")]
    {
        for dialect in [Messages, Responses] {
            assert_eq!(
                classify_error(dialect, status, body),
                Some(Refusal::Constraint(LearnedConstraint::RequiresDialect(Chat))),
                "{body}"
            );
        }
        assert_eq!(classify_error(Chat, status, body), None);
        assert_eq!(load_builtin("anthropic").classify_refusal(Messages, status, body.as_bytes()), None);
        assert_eq!(load_builtin("azure").classify_refusal(Responses, status, body.as_bytes()), None);
    }
    for missing in ["The model `m` does not exist.", "Previous response with id 'resp_1' not found."] {
        assert_eq!(classify_error(Responses, 404, &build_error_body(missing)), None);
    }
}

#[test]
fn context_overflows_are_classified() {
    let with_window_size = [
        "Input tokens exceed the configured limit of 8192 tokens. Your messages resulted in 9001 tokens.",
        "This model's maximum context length is 8192 tokens. However, you requested 100 output tokens and your prompt contains at least 9001 input tokens",
        "This endpoint's maximum context length is 8,192 tokens. However, you requested about 9001 tokens",
        "prompt is too long: 9001 tokens > 8192 maximum",
        "The input token count (9001) exceeds the maximum number of tokens allowed (8192).",
        "Your request exceeded model token limit: 8192 (requested: 9001)",
        "Range of input length should be [1, 8192]",
        "This model's maximum prompt length is 8192 but the request contains 9001 tokens",
        "Prompt contains 9001 tokens and 0 draft tokens, too large for model with 8192 maximum context length",
        "The input (9001 tokens) is longer than the model's context length (8192 tokens).",
        "request (9001 tokens) exceeds the available context size (8192 tokens), try increasing it",
        "Input length (9001 tokens) exceeds the maximum allowed length (8192 tokens).",
        "Input length 9001 exceeds the maximum allowed input length of 8192 tokens.",
        "prompt token count of 9001 exceeds the limit of 8192",
        "Prompt has 9001 tokens, but the configured context size is 8192 tokens",
    ];
    assert_all_classified(Chat, Some(Refusal::Overflow { window: Some(8192) }), &with_window_size);
    let errors_without_window = [
        "Your input exceeds the context window of this model.",
        "Please reduce the length of the messages or completion.",
        "Prompt too long",
        "the prompt is longer than the context length currently available to the model; shorten the prompt",
        "tokens to keep from the initial prompt is greater than the context length",
        "Prompt exceeds max length",
        "invalid params, context window exceeds limit",
        "prompt too long; exceeded max context length by 809 tokens",
        r#"{"error":{"code":"context_length_exceeded"}}"#,
    ];
    assert_all_classified(Responses, Some(Refusal::Overflow { window: None }), &errors_without_window);
    assert_eq!(load_builtin("cerebras").classify_refusal(Chat, 413, b""), Some(Refusal::Overflow { window: None }));
    assert_eq!(classify_error(Chat, 413, ""), None);
}

#[test]
fn other_errors_are_not_classified() {
    let texts = [
        // Contract parameters are never stripped.
        "Unsupported parameter: 'stop' is not supported with this model.",
        "Unknown parameter: 'response_format'.",
        "Unsupported parameter: 'response_format'. Use 'format' instead.",
        "'messages.2' : property 'tool_calls' is unsupported",
        &build_extra_forbidden_error(&[r#""max_tokens""#]),
        "tool_choice: type \"tool\" and \"any\" are not supported for this model.",
        // A nested key is not a top-level parameter.
        "Unknown parameter: 'reasoning.summary'.",
        "Unknown parameter: 'tools[0].function.strict'.",
        "thinking.block_binding: Extra inputs are not permitted",
        "Invalid JSON payload received. Unknown name \"const\" at 'tools[0].function_declarations[0]': Cannot find field.",
        &build_extra_forbidden_error(&[r#""tools",0,"function","strict""#]),
        // One invalid part or breakpoint does not mean that all are rejected.
        "image URLs are not currently supported, please use base64 encoded data instead",
        "You uploaded an unsupported image. Please make sure your image is valid.",
        "A maximum of 4 blocks with cache_control may be provided. Found 5.",
        "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with maximum length 40",
        "This model does not support assistant message prefill. The conversation must end with a user message.",
        "max_tokens is too large: 99999. This model supports at most 16384 completion tokens",
        "Request too large for model m on tokens per minute (TPM): Limit 6000. Please reduce the length of the messages.",
        "API key not valid. Please pass a valid API key.",
    ];
    for dialect in [Chat, Messages, Responses] {
        assert_all_classified(dialect, None, &texts);
    }
    for status in [200, 401, 403, 429, 500, 503] {
        assert_eq!(
            classify_error(Chat, status, &build_error_body("prompt too long. Unknown parameter: 'store'.")),
            None
        );
    }
    assert_eq!(load_builtin(GENERIC_PROFILE).classify_refusal(Chat, 400, b"\xff\\u00\\"), None);
}

#[test]
fn quoted_prompt_yields_no_constraint() {
    let quoted = r#"{"detail":[{"type":"missing","loc":["body","model"],"msg":"Field required","input":{"messages":[{"content":"Why 'prompt too long'?"}]}}]}"#;
    assert_all_classified(Chat, None, &[quoted]);
    let python = "1 validation error: {'type': 'missing', 'loc': ('body', 'model'), 'input': {'content': 'Unknown parameter: seed. Why?'}}";
    assert_all_classified(Chat, None, &[python]);
}

#[test]
fn quoted_prompt_does_not_hide_a_refusal() {
    let body = r#"{"detail":[{"type":"extra_forbidden","loc":["body","messages",2,"assistant","reasoning_content"],"input":"A rate limit? Or is the prompt too long?"}]}"#;
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesReasoning, &[body]);
}

#[test]
fn errors_name_their_requirement() {
    for (requirement, text) in [
        (Requirement::PairedCalls, "An assistant message with 'tool_calls' must be followed by tool messages."),
        (Requirement::PairedCalls, "No tool output found for tool call a."),
        (Requirement::JsonArguments, "Expecting ',' delimiter: line 1 column 9 (char 8)"),
        (
            Requirement::NoEmptyContent,
            "Invalid request: the message at position 0 with role 'system' must not be empty",
        ),
        (Requirement::NoThinkingWithForcedTool, "Thinking mode does not support this tool_choice"),
        (Requirement::PortableToolNames, "Invalid 'tools[0].function.name': string too long."),
        (Requirement::SchemaProperties, "tools.0.custom.input_schema.type: Field required"),
        (Requirement::SchemaItems, "tools[0].function_declarations[1].parameters.properties[a].items: missing field."),
        (Requirement::NoLookaround, "Invalid JSON schema: regex lookaround is not supported."),
        (Requirement::NoPatterns, "JSON schema conversion failed: Pattern must start with '^' and end with '$'"),
        (Requirement::GrammarSubset, "For 'integer' type, properties maximum, minimum are not supported"),
    ] {
        assert_all_yield_constraint(Chat, LearnedConstraint::Requires(requirement), &[text]);
    }
}

#[test]
fn errors_name_the_refused_effort() {
    let texts = [
        "This model does not support effort level 'xhigh'. Supported levels: high, low, max, medium.",
        "Thinking level XHIGH is not supported for this model.",
        "Unsupported value: 'reasoning_effort' does not support 'xhigh' with this model.",
    ];
    assert_all_yield_constraint(Chat, LearnedConstraint::RefusesEffort("xhigh".into()), &texts);
}
