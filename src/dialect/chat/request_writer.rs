//! Writes Chat Completions requests.

use super::ChatFormat;
use crate::dialect::edit::{edit_each, edit_object, remove_thinking_blocks};
use crate::dialect::read::CHAT_REASONING_KEYS;
use crate::dialect::write::passthrough::{ParameterAction, classify_for_openai, encode_user_id};
use crate::dialect::write::tools::{add_name_and_description, get_parameter_schema, write_openai_tool_choice};
use crate::dialect::write::writer::{build_plain_message, get_filename, to_url_or_id};
use crate::dialect::write::{BLANK_LINE, MessageWriter, ReasoningEffort, RequestSettings, RequestWriter, ToolChoice};
use crate::dialect::{
    Attachment, AttachmentSource, ContentPart, FunctionDefinition, MessageContent, ToolCall, UnsupportedFeatureError,
    new_typed_object,
};
use crate::json::{Json, Object};
use crate::profile::WireRules;
use crate::transcript::{Dialect, MediaType, Role};

impl RequestWriter for ChatFormat {
    fn write_message(
        &self,
        writer: MessageWriter,
        content: &MessageContent,
    ) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
        write_message(writer, content)
    }

    fn write_attachment(&self, attachment: &Attachment) -> Result<Json, UnsupportedFeatureError> {
        write_attachment(attachment)
    }

    fn build_message(&self, role: Role, content: Json) -> Object {
        build_plain_message(role, content)
    }

    /// `write_message` includes reasoning, but writes nothing for a message that has no other content.
    fn add_client_reasoning(&self, items: &mut Vec<Json>, role: Role, text: Json) {
        if items.is_empty() {
            items.push(build_plain_message(role, "").with("reasoning_content", text).into());
        }
    }

    fn strip_reasoning(&self, item: &mut Json) -> bool {
        edit_object(item, |message| {
            message.retain(|key, _| !CHAT_REASONING_KEYS.iter().any(|name| key.equals_str(name)));
            message.retain(|key, _| !key.equals_str("extra_content"));
            let had_content = message.get_non_empty("content").is_some();
            remove_thinking_blocks(message);
            if had_content && message.get_non_empty("content").is_none() {
                message.set("content", "");
            }
            edit_each(message, "tool_calls", |call| drop(call.remove("extra_content")));
        });
        true
    }

    fn visit_call_ids(&self, item: &mut Object, visit: &mut dyn FnMut(&mut Object, &str)) {
        visit(item, "tool_call_id");
        edit_each(item, "tool_calls", |call| visit(call, "id"));
    }

    fn write_tool(&self, function: &FunctionDefinition) -> Json {
        let definition = add_name_and_description(Object::new(), function)
            .with("parameters", get_parameter_schema(function))
            .with_optional("strict", (function.strict == Some(true)).then(|| Json::from_value(&true)));
        new_typed_object("function").with("function", definition).into()
    }

    fn write_tool_choice(&self, choice: &ToolChoice) -> Json {
        write_openai_tool_choice(choice, |name| {
            new_typed_object("function").with("function", Object::new().with("name", name))
        })
    }

    fn write_allowed_tools(&self, mode: &str, references: Json) -> Option<Json> {
        let selection = Object::new().with("mode", mode).with("tools", references);
        Some(new_typed_object("allowed_tools").with("allowed_tools", selection).into())
    }

    fn write_fields(&self, settings: &RequestSettings, wire: &WireRules) -> Result<Object, UnsupportedFeatureError> {
        Ok(write_fields(settings, wire))
    }

    fn classify_parameter(&self, _: Dialect, name: &str, value: &Json) -> ParameterAction {
        classify_for_openai(name, value)
    }

    fn write_user_id(&self, fields: &mut Object, user_id: &str) {
        fields.set("user", encode_user_id(user_id, false));
    }
}

fn write_message(
    writer: MessageWriter,
    content: &MessageContent,
) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
    let (mut messages, mut calls, mut reasoning_texts) = (Vec::new(), Vec::new(), Vec::new());
    for part in &content.parts {
        match part {
            ContentPart::Result(result) => {
                let message = Object::new().with("role", "tool").with("tool_call_id", &result.call_id);
                messages.push((Role::Tool, message.with("content", writer.write_result_content(result)?).into()));
            }
            ContentPart::Call(call) => calls.push(write_call(call)),
            ContentPart::Reasoning(reasoning) => {
                reasoning_texts.extend(reasoning.text.iter().filter(|text| !text.is_null_or_empty()))
            }
            _ => {}
        }
    }
    let role = if content.role == Role::Tool { Role::User } else { content.role };
    let body = writer.write_string_or_blocks(role, &content.parts)?;
    if !body.is_null_or_empty() || !calls.is_empty() || content.role == Role::User {
        let body = if body.is_null_or_empty() && !calls.is_empty() { Json::NULL } else { body };
        let message = Object::new()
            .with("role", Json::from_value(&role))
            .with("content", body)
            .with_optional(
                "reasoning_content",
                (!reasoning_texts.is_empty()).then(|| Json::join_strings(reasoning_texts, BLANK_LINE)),
            )
            .with_optional("tool_calls", (!calls.is_empty()).then(|| Json::from_elements(calls)));
        messages.push((role, message.into()));
    }
    Ok(messages)
}

fn write_call(call: &ToolCall) -> Json {
    let function = Object::new().with("name", &call.name).with("arguments", &call.arguments);
    Object::new().with("id", &call.id).with("type", "function").with("function", function).into()
}

fn write_attachment(attachment: &Attachment) -> Result<Json, UnsupportedFeatureError> {
    let unsupported = |feature: &str| UnsupportedFeatureError::for_dialect(Dialect::Chat, feature);
    let (source, details) = (&attachment.source, Object::new());
    let (part_type, details) = match (attachment.media, source) {
        (MediaType::File, AttachmentSource::FileId(id)) => ("file", details.with("file_id", id)),
        (media, AttachmentSource::FileId(_)) => return Err(unsupported(&format!("a `file_id` for {media} input"))),
        (MediaType::Image, _) => {
            ("image_url", details.with("url", to_url_or_id(source)).with_optional("detail", attachment.detail.as_ref()))
        }
        (MediaType::Video, _) => ("video_url", details.with("url", to_url_or_id(source))),
        (media, AttachmentSource::Url(_)) => return Err(unsupported(&format!("a URL for {media} input"))),
        (MediaType::File, _) => {
            ("file", details.with("filename", get_filename(attachment)).with("file_data", to_url_or_id(source)))
        }
        (MediaType::Audio, AttachmentSource::Base64 { media_type, data }) => {
            let format = media_type.trim_start_matches("audio/");
            ("input_audio", details.with("data", data).with("format", if format == "mpeg" { "mp3" } else { format }))
        }
    };
    Ok(new_typed_object(part_type).with(part_type, details).into())
}

fn write_fields(settings: &RequestSettings, wire: &WireRules) -> Object {
    let format = settings.format.as_ref().map(|format| match format.add_schema_members(Object::new()) {
        Some(schema) => new_typed_object("json_schema").with("json_schema", schema),
        None => new_typed_object("json_object"),
    });
    let usage = settings.is_streaming().then_some(Json::from_static(r#"{"include_usage":true}"#));
    let effort = settings.get_portable_effort();
    let is_forced = settings.choice.as_ref().is_some_and(ToolChoice::is_forced);
    let disables_thinking =
        wire.thinking_switch && (is_forced || settings.effort.as_ref().is_some_and(ReasoningEffort::is_off));
    let fields = Object::new()
        .with_optional("model", settings.model.as_ref())
        .with("messages", Json::NULL)
        .with("tools", Json::NULL)
        .with_optional("tool_choice", settings.choice.as_ref().map(|choice| ChatFormat.write_tool_choice(choice)))
        .with_optional("parallel_tool_calls", settings.forbids_parallel_calls.then(|| Json::from_value(&false)))
        .with_optional("max_tokens", settings.max_tokens.as_ref())
        .with_optional("temperature", settings.temperature.as_ref())
        .with_optional("top_p", settings.top_p.as_ref())
        .with_optional("stop", settings.stop.as_ref())
        .with_optional("response_format", format)
        .with_optional("verbosity", settings.verbosity.as_ref())
        .with_optional("reasoning_effort", effort.filter(|_| !disables_thinking).map(|effort| effort.level.as_str()))
        .with_optional("thinking", disables_thinking.then(|| new_typed_object("disabled")))
        .with_optional("stream", settings.stream.as_ref())
        .with_optional("stream_options", usage);
    settings.add_forwarded(fields)
}
