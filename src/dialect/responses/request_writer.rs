//! Writes stateless Responses requests.

use super::ResponsesFormat;
use crate::dialect::edit::{edit_object, has_type};
use crate::dialect::write::passthrough::{
    CHAT_CONSTRAINTS, CHAT_SAMPLING, ParameterAction, classify_for_openai, encode_user_id, is_set,
};
use crate::dialect::write::tools::{add_name_and_description, get_parameter_schema, write_openai_tool_choice};
use crate::dialect::write::writer::{get_filename, prepend_speaker_name, to_url_or_id};
use crate::dialect::write::{
    BLANK_LINE, MessageWriter, ReasoningEffort, RequestSettings, RequestWriter, ToolChoice, to_blocks,
};
use crate::dialect::{
    Attachment, AttachmentSource, ContentPart, FunctionDefinition, MessageContent, UnsupportedFeatureError,
    new_typed_object,
};
use crate::json::{Json, Object};
use crate::profile::WireRules;
use crate::transcript::{Dialect, MediaType, Role};

impl RequestWriter for ResponsesFormat {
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
        let content = match role {
            Role::Assistant => content,
            _ => Json::from_elements(to_blocks(Dialect::Responses, role, &content)),
        };
        new_typed_object("message").with("role", Json::from_value(&role)).with("content", content)
    }

    fn add_client_reasoning(&self, items: &mut Vec<Json>, _: Role, text: Json) {
        let summary = Json::from_elements([new_typed_object("summary_text").with("text", text).into()]);
        items.insert(0, new_typed_object("reasoning").with("summary", summary).into());
    }

    fn strip_reasoning(&self, item: &mut Json) -> bool {
        // An item's id makes the upstream look for the reasoning that came with it. Hosted calls require their ids.
        if has_type(item, &["message", "function_call", "custom_tool_call"]) {
            edit_object(item, |item| drop(item.remove("id")));
        }
        !has_type(item, &["reasoning"])
    }

    fn visit_call_ids(&self, item: &mut Object, visit: &mut dyn FnMut(&mut Object, &str)) {
        visit(item, "call_id");
    }

    /// Always writes `strict`, because it defaults to true in this dialect only.
    fn write_tool(&self, function: &FunctionDefinition) -> Json {
        add_name_and_description(new_typed_object("function"), function)
            .with("parameters", get_parameter_schema(function))
            .with("strict", Json::from_value(&function.strict.unwrap_or(false)))
            .into()
    }

    fn write_tool_choice(&self, choice: &ToolChoice) -> Json {
        write_openai_tool_choice(choice, |name| new_typed_object("function").with("name", name))
    }

    fn write_allowed_tools(&self, mode: &str, references: Json) -> Option<Json> {
        Some(new_typed_object("allowed_tools").with("mode", mode).with("tools", references).into())
    }

    fn write_fields(&self, settings: &RequestSettings, _: &WireRules) -> Result<Object, UnsupportedFeatureError> {
        write_fields(settings)
    }

    fn classify_parameter(&self, from: Dialect, name: &str, value: &Json) -> ParameterAction {
        match name {
            "context_management" | "max_tool_calls" | "truncation" if from.spec().carries_extension_parameters => {
                ParameterAction::Forward
            }
            _ if CHAT_CONSTRAINTS.contains(&name) && is_set(value) => ParameterAction::Refuse,
            _ if CHAT_CONSTRAINTS.contains(&name) || CHAT_SAMPLING.contains(&name) => ParameterAction::Omit,
            _ => classify_for_openai(name, value),
        }
    }

    fn write_user_id(&self, fields: &mut Object, user_id: &str) {
        fields.set("user", encode_user_id(user_id, false));
    }
}

fn write_message(
    writer: MessageWriter,
    content: &MessageContent,
) -> Result<Vec<(Role, Json)>, UnsupportedFeatureError> {
    let role = if content.role == Role::Tool { Role::User } else { content.role };
    let is_separate_item = |part: &ContentPart| matches!(part, ContentPart::Call(_) | ContentPart::Result(_));
    let mut items = Vec::new();
    for run in
        prepend_speaker_name(content).chunk_by(|first, second| !is_separate_item(first) && !is_separate_item(second))
    {
        let (role, item) = match run {
            [ContentPart::Call(call)] => {
                let item = new_typed_object("function_call").with("call_id", &call.id).with("name", &call.name);
                (Role::Assistant, item.with("arguments", &call.arguments))
            }
            [ContentPart::Result(result)] => {
                let item = new_typed_object("function_call_output").with("call_id", &result.call_id);
                (Role::Tool, item.with("output", writer.write_result_content(result)?))
            }
            parts => match writer.write_content_blocks(role, parts)? {
                blocks if blocks.is_empty() => continue,
                blocks => (role, write_message_item(role, blocks)),
            },
        };
        items.push((role, item.into()));
    }
    if items.is_empty() && role == Role::User {
        items.push((role, new_typed_object("message").with("role", "user").with("content", "").into()));
    }
    Ok(items)
}

fn write_message_item(role: Role, blocks: Vec<Json>) -> Object {
    // Assistant content is written as a string, since a list of blocks would require an item id and a status.
    let content = match role {
        Role::Assistant => Json::join_strings(
            &blocks.iter().filter_map(|block| block.get_path("text")).collect::<Vec<_>>(),
            BLANK_LINE,
        ),
        _ => Json::from_elements(blocks),
    };
    new_typed_object("message").with("role", Json::from_value(&role)).with("content", content)
}

fn write_attachment(attachment: &Attachment) -> Json {
    let reference = to_url_or_id(&attachment.source);
    let detail = || attachment.detail.clone().unwrap_or_else(|| "auto".into());
    match (attachment.media, &attachment.source) {
        (MediaType::Image, AttachmentSource::FileId(_)) => {
            new_typed_object("input_image").with("file_id", reference).with("detail", detail())
        }
        (MediaType::Image, _) => new_typed_object("input_image").with("image_url", reference).with("detail", detail()),
        (_, AttachmentSource::FileId(_)) => new_typed_object("input_file").with("file_id", reference),
        (_, AttachmentSource::Url(_)) => new_typed_object("input_file").with("file_url", reference),
        _ => new_typed_object("input_file").with("filename", get_filename(attachment)).with("file_data", reference),
    }
    .into()
}

fn write_fields(settings: &RequestSettings) -> Result<Object, UnsupportedFeatureError> {
    if settings.stop.is_some() {
        return Err(UnsupportedFeatureError::for_dialect(
            Dialect::Responses,
            &format!("`{}`", settings.from.spec().stop_key),
        ));
    }
    let format = settings.format.as_ref().map(|format| format.add_schema_members(new_typed_object("json_schema")));
    let text = Object::new()
        .with_optional("format", format.map(|format| format.unwrap_or_else(|| new_typed_object("json_object"))))
        .with_optional("verbosity", settings.verbosity.as_ref());
    let effort = settings.get_portable_effort();
    let summary = settings.summary.as_ref().filter(|_| !settings.effort.as_ref().is_some_and(ReasoningEffort::is_off));
    let reasoning = Object::new()
        .with_optional("effort", effort.map(|effort| effort.level.as_str()))
        .with_optional("summary", summary);
    let fields = Object::new()
        .with_optional("model", settings.model.as_ref())
        .with("input", Json::NULL)
        .with("tools", Json::NULL)
        .with_optional("tool_choice", settings.choice.as_ref().map(|choice| ResponsesFormat.write_tool_choice(choice)))
        .with_optional("parallel_tool_calls", settings.forbids_parallel_calls.then(|| Json::from_value(&false)))
        .with_optional("max_output_tokens", settings.max_tokens.as_ref())
        .with_optional("temperature", settings.temperature.as_ref())
        .with_optional("top_p", settings.top_p.as_ref())
        .with_optional("text", (!text.is_empty()).then_some(text))
        .with_optional("reasoning", (!reasoning.is_empty()).then_some(reasoning))
        .with("store", Json::from_value(&false))
        .with("include", Json::from_static(r#"["reasoning.encrypted_content"]"#))
        .with_optional("stream", settings.stream.as_ref());
    Ok(settings.add_forwarded(fields))
}
