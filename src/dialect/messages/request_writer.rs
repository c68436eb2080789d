//! Writes Messages requests.

use base64::Engine;

use super::MessagesFormat;
use crate::dialect::edit::{edit_each, edit_object, object_has_type, remove_thinking_blocks};
use crate::dialect::write::passthrough::{CHAT_CONSTRAINTS, ParameterAction, encode_user_id, is_set};
use crate::dialect::write::tools::{add_name_and_description, get_parameter_schema};
use crate::dialect::write::writer::{
    EMPTY_MESSAGE_TEXT, build_plain_message, prepend_speaker_name, to_argument_object,
};
use crate::dialect::write::{
    MessageWriter, ReasoningEffort, RequestSettings, RequestWriter, ResponseFormat, ToolChoice, build_text_block,
    to_blocks,
};
use crate::dialect::{
    Attachment, AttachmentSource, ContentPart, FunctionDefinition, MessageContent, ToolCall, ToolResult,
    UnsupportedFeatureError, new_typed_object,
};
use crate::json::{Json, Object};
use crate::profile::{ThinkingStyle, WireRules};
use crate::transcript::{Dialect, MediaType, Role};

/// The value of `max_tokens` if neither the client nor the profile sets one.
const DEFAULT_MAX_TOKENS: u64 = 8192;
const MIN_ANSWER_TOKENS: u64 = 4096;
const MIN_THINKING_BUDGET: u64 = 1024;

impl RequestWriter for MessagesFormat {
    fn write_message(
        &self,
        writer: MessageWriter,
        content: &MessageContent,
    ) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
        write_message(writer, content)
    }

    fn write_attachment(&self, attachment: &Attachment) -> Result<Json, UnsupportedFeatureError> {
        Ok(write_attachment(attachment))
    }

    fn build_message(&self, role: Role, content: Json) -> Object {
        build_plain_message(role, Json::from_elements(to_blocks(Dialect::Messages, role, &content)))
    }

    fn add_client_reasoning(&self, items: &mut Vec<Json>, role: Role, text: Json) {
        let message = items.pop().map_or_else(|| build_plain_message(role, ""), |message| message.to_object());
        let mut blocks = message.get("content").map(Json::to_elements).unwrap_or_default();
        blocks.insert(0, new_typed_object("thinking").with("thinking", text).with("signature", "").into());
        items.push(message.with("content", Json::from_elements(blocks)).into());
    }

    fn strip_reasoning(&self, item: &mut Json) -> bool {
        !edit_object(item, remove_thinking_blocks)
            || item.get_path("content").is_some_and(|blocks| !blocks.is_null_or_empty())
    }

    fn visit_call_ids(&self, item: &mut Object, visit: &mut dyn FnMut(&mut Object, &str)) {
        edit_each(item, "content", |block| {
            if object_has_type(block, &["tool_use"]) {
                visit(block, "id");
            } else if object_has_type(block, &["tool_result"]) {
                visit(block, "tool_use_id");
            }
        });
    }

    fn write_tool(&self, function: &FunctionDefinition) -> Json {
        let mut schema = get_parameter_schema(function);
        if schema.to_object().get("type").is_none() {
            schema = schema.to_object().with("type", "object").into();
        }
        add_name_and_description(Object::new(), function)
            .with("input_schema", schema)
            .with_optional("strict", (function.strict == Some(true)).then(|| Json::from_value(&true)))
            .into()
    }

    fn write_tool_choice(&self, choice: &ToolChoice) -> Json {
        build_tool_choice(choice).into()
    }

    fn write_allowed_tools(&self, _: &str, _: Json) -> Option<Json> {
        None
    }

    fn write_fields(&self, settings: &RequestSettings, wire: &WireRules) -> Result<Object, UnsupportedFeatureError> {
        write_fields(settings, wire)
    }

    fn classify_parameter(&self, from: Dialect, name: &str, value: &Json) -> ParameterAction {
        match name {
            _ if (name == "moderation" || CHAT_CONSTRAINTS.contains(&name)) && is_set(value) => ParameterAction::Refuse,
            "user" | "safety_identifier" => ParameterAction::UseAsUserId,
            "inference_geo" | "top_k" => ParameterAction::Forward,
            "speed" | "context_management" if from.spec().carries_extension_parameters => ParameterAction::Forward,
            // Messages refuses every unknown parameter, whereas Anthropic's Chat endpoint ignores them.
            _ => ParameterAction::Omit,
        }
    }

    /// Messages refuses an email address as the id.
    fn write_user_id(&self, fields: &mut Object, user_id: &str) {
        fields.set("metadata", Object::new().with("user_id", encode_user_id(user_id, user_id.contains('@'))));
    }
}

fn write_message(
    writer: MessageWriter,
    content: &MessageContent,
) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
    let role = if content.role == Role::Tool { Role::User } else { content.role };
    let (mut blocks, mut other_blocks) = (Vec::new(), Vec::new());
    for part in prepend_speaker_name(content).iter().filter(|part| !is_blank(part)) {
        match part {
            ContentPart::Result(result) => blocks.push(write_result(writer, result)?),
            ContentPart::Call(call) => other_blocks.push(write_call(call)),
            _ => other_blocks.extend(writer.write_content_block(role, part)?),
        }
    }
    blocks.append(&mut other_blocks);
    if blocks.is_empty() {
        if role != Role::User {
            return Ok(Vec::new());
        }
        // Omitting the message would turn the preceding assistant message into a prefill.
        blocks.push(build_text_block(Dialect::Messages, role, EMPTY_MESSAGE_TEXT.into()));
    }
    Ok(vec![(
        content.role,
        Object::new().with("role", Json::from_value(&role)).with("content", Json::from_elements(blocks)).into(),
    )])
}

/// Returns whether `part` is text of only white space, which the API refuses.
fn is_blank(part: &ContentPart) -> bool {
    matches!(part, ContentPart::Text(text) if text.to_text().is_none_or(|text| text.trim().is_empty()))
}

fn write_call(call: &ToolCall) -> Json {
    let input = to_argument_object(&call.arguments);
    new_typed_object("tool_use").with("id", &call.id).with("name", &call.name).with("input", input).into()
}

fn write_result(writer: MessageWriter, result: &ToolResult) -> Result<Json, UnsupportedFeatureError> {
    let parts: Vec<_> = result.parts.iter().filter(|part| !is_blank(part)).cloned().collect();
    // A breakpoint is placed on the result block, so its text can remain a string.
    let content = MessageWriter { prefers_blocks: false, ..writer }.write_string_or_blocks(Role::Tool, &parts)?;
    Ok(new_typed_object("tool_result")
        .with("tool_use_id", &result.call_id)
        .with("content", content)
        .with_optional("is_error", result.is_error.then(|| Json::from_value(&true)))
        .into())
}

fn write_attachment(attachment: &Attachment) -> Json {
    let source = match &attachment.source {
        AttachmentSource::Url(url) => new_typed_object("url").with("url", url),
        AttachmentSource::FileId(id) => new_typed_object("file").with("file_id", id),
        AttachmentSource::Base64 { media_type, data } => {
            match media_type.starts_with("text/").then(|| decode_base64_text(data)).flatten() {
                Some(text) => new_typed_object("text").with("media_type", "text/plain").with("data", text),
                None => new_typed_object("base64").with("media_type", media_type.as_str()).with("data", data),
            }
        }
    };
    match attachment.media {
        MediaType::Image => new_typed_object("image").with("source", source),
        _ => new_typed_object("document").with("source", source).with_optional("title", attachment.filename.as_ref()),
    }
    .into()
}

fn decode_base64_text(data: &Json) -> Option<Json> {
    let bytes = base64::engine::general_purpose::STANDARD.decode(data.to_text_bytes()?).ok()?;
    Some(Json::from_value(&String::from_utf8_lossy(&bytes)))
}

fn build_tool_choice(choice: &ToolChoice) -> Object {
    match choice {
        ToolChoice::Auto => new_typed_object("auto"),
        ToolChoice::None => new_typed_object("none"),
        ToolChoice::Required => new_typed_object("any"),
        ToolChoice::Named(name) => new_typed_object("tool").with("name", name.as_str()),
    }
}

fn write_fields(settings: &RequestSettings, wire: &WireRules) -> Result<Object, UnsupportedFeatureError> {
    let format = match &settings.format {
        Some(ResponseFormat::Object) => {
            return Err(UnsupportedFeatureError::for_dialect(Dialect::Messages, "a `json_object` response format"));
        }
        Some(ResponseFormat::Schema { schema, .. }) => {
            Some(new_typed_object("json_schema").with_optional("schema", schema.as_ref()))
        }
        None => None,
    };
    let choice = match (&settings.choice, settings.forbids_parallel_calls) {
        (Some(ToolChoice::None), _) | (_, false) => settings.choice.as_ref().map(build_tool_choice),
        (choice, true) => Some(
            build_tool_choice(choice.as_ref().unwrap_or(&ToolChoice::Auto))
                .with("disable_parallel_tool_use", Json::from_value(&true)),
        ),
    };
    let client_budget = settings.thinking_budget.filter(|_| wire.thinking != ThinkingStyle::Adaptive);
    let default_limit = || {
        let limit = wire.default_max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        // The budget counts toward the limit, so a default limit must exceed it.
        Json::from_value(&client_budget.map_or(limit, |budget| limit.max(budget.saturating_add(MIN_ANSWER_TOKENS))))
    };
    let max_tokens = settings.max_tokens.clone().unwrap_or_else(default_limit);

    // The API refuses thinking together with a forced tool call, and `tool_choice` takes precedence.
    let effort = settings.effort.as_ref().filter(|effort| !effort.is_off());
    let thinking = effort.filter(|_| !settings.choice.as_ref().is_some_and(ToolChoice::is_forced)).and_then(|effort| {
        match client_budget {
            Some(budget) => Some(new_typed_object("enabled").with("budget_tokens", Json::from_value(&budget))),
            None => write_thinking(effort, wire.thinking, max_tokens.deserialize_as()?),
        }
    });
    let accepts_level = wire.thinking != ThinkingStyle::Budget && client_budget.is_none();
    let level = effort.filter(|_| accepts_level).map(|effort| match effort.level.as_str() {
        "minimal" => "low",
        level => level,
    });
    let output = Object::new().with_optional("effort", level).with_optional("format", format);

    // With thinking, the API refuses sampling parameters. Without, it accepts either `top_p` or a `temperature` up
    // to 1.
    let clamp_temperature = |value: &Json| {
        if value.deserialize_as::<f64>().is_some_and(|number| number > 1.0) {
            Json::from_value(&1)
        } else {
            value.clone()
        }
    };
    let temperature = settings.temperature.as_ref().filter(|_| thinking.is_none()).map(clamp_temperature);
    let top_p = settings.top_p.as_ref().filter(|_| thinking.is_none() && temperature.is_none());
    let disabled_thinking =
        settings.effort.as_ref().filter(|effort| effort.is_off()).map(|_| new_typed_object("disabled"));
    let is_thinking = thinking.is_some();
    let fields = Object::new()
        .with_optional("model", settings.model.as_ref())
        .with("max_tokens", max_tokens)
        .with("system", Json::NULL)
        .with("messages", Json::NULL)
        .with("tools", Json::NULL)
        .with_optional("tool_choice", choice)
        .with_optional("temperature", temperature)
        .with_optional("top_p", top_p)
        .with_optional("stop_sequences", settings.stop.as_ref())
        .with_optional("thinking", thinking.or(disabled_thinking))
        .with_optional("output_config", (!output.is_empty()).then_some(output))
        .with_optional("stream", settings.stream.as_ref());
    let mut fields = settings.add_forwarded(fields);
    if is_thinking {
        fields.remove("top_k");
    }
    Ok(fields)
}

fn write_thinking(effort: &ReasoningEffort, style: ThinkingStyle, max_tokens: u64) -> Option<Object> {
    match style {
        ThinkingStyle::Adaptive | ThinkingStyle::AdaptiveOrBudget => {
            Some(new_typed_object("adaptive").with_optional("display", effort.is_readable.then_some("summarized")))
        }
        // The budget counts toward the limit, and must leave room for an answer.
        ThinkingStyle::Budget => (max_tokens > MIN_THINKING_BUDGET).then(|| {
            let budget = effort.to_budget().min(max_tokens / 4 * 3).max(MIN_THINKING_BUDGET);
            new_typed_object("enabled").with("budget_tokens", Json::from_value(&budget))
        }),
    }
}
