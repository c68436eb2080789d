//! Renders prompt updates and system messages that follow the start of the conversation.

use super::context::{RenderContext, RenderedMessage};
use super::item::{Deferral, HistoryItem};
use super::tools;
use crate::dialect::UnsupportedFeatureError;
use crate::dialect::edit::{TEXT_TYPES, edit_list, edit_object, get_content_key, has_type};
use crate::dialect::write::{self, BLANK_LINE};
use crate::dialect::{ToolResultForm, new_typed_object};
use crate::json::{Json, Object};
use crate::profile::{LateSystemSupport, LateToolSupport};
use crate::transcript::{Dialect, PromptUpdate, Role};

#[derive(Clone, Copy)]
enum InsertSide {
    Before,
    After,
}

/// Writes the inline text of `update` after the last tool result, or else before the user's text. No block changes
/// its index, so the client's cache breakpoints stay valid.
///
/// A result that is a JSON document stays valid JSON if the upstream has another position for the update. In Chat
/// Completions without late system messages there is none, because a new user message makes some chat templates
/// drop earlier reasoning.
pub(super) fn write_inline(items: &mut Vec<HistoryItem>, update: &PromptUpdate, context: &RenderContext) {
    let Some(text) = update.inline_text.as_deref() else { return };
    let dialect = context.dialect;
    // Text that comes from a user's message must not gain the authority of a system message.
    let allows_system_message = !update.amends_history
        && !context.rejects_late_system()
        && matches!(context.rules.late_system, LateSystemSupport::InPlace | LateSystemSupport::BeforeAssistant);
    let update = Json::from_value(text);
    if let Some(item) = items.iter_mut().rfind(|item| item.role == Role::Tool) {
        // The result of a hosted tool has a fixed shape, with no text to add to.
        let result_form = dialect.spec().tool_result_form;
        if result_form == ToolResultForm::Item
            && !has_type(&item.json, &["function_call_output", "custom_tool_call_output"])
        {
            return items
                .push(HistoryItem::new_message(dialect, Role::User, update).with_deferral(Deferral::AfterToolResults));
        }
        if ends_with_json_result(item, dialect) {
            match result_form {
                ToolResultForm::ContentBlock => {
                    let block = write::build_text_block(dialect, Role::User, update);
                    item.edit(|message| edit_list(message, "content", |blocks| blocks.push(block)));
                    return;
                }
                _ if allows_system_message => {
                    return items
                        .extend(render_late_system(HistoryItem::new_message(dialect, Role::System, update), context));
                }
                ToolResultForm::Item => {
                    return items.push(
                        HistoryItem::new_message(dialect, Role::User, update).with_deferral(Deferral::AfterToolResults),
                    );
                }
                ToolResultForm::Message => {}
            }
        }
        item.edit(|message| match result_form {
            ToolResultForm::ContentBlock => edit_list(message, "content", |blocks| {
                if let Some(result) = blocks.iter_mut().rfind(|block| has_type(block, &["tool_result"])) {
                    edit_object(result, |result| insert_text(result, &update, InsertSide::After, dialect));
                }
            }),
            ToolResultForm::Message | ToolResultForm::Item => insert_text(message, &update, InsertSide::After, dialect),
        });
    } else if let Some(item) = items.first_mut() {
        item.edit(|message| insert_text(message, &update, InsertSide::Before, dialect));
    }
}

/// Whether the last text of the last tool result in `item` is a JSON object, array or string.
fn ends_with_json_result(item: &HistoryItem, dialect: Dialect) -> bool {
    let nested_result = item.to_content_blocks(dialect).into_iter().rfind(|block| has_type(block, &["tool_result"]));
    let result = nested_result.as_ref().unwrap_or(&item.json).to_object();
    let Some(content) = result.get(get_content_key(&result)) else { return false };
    let last_text_block = content.to_elements().into_iter().rfind(|block| has_type(block, &TEXT_TYPES));
    let last_text = last_text_block.and_then(|block| block.get_path("text"));
    let is_json =
        |text: &[u8]| matches!(text.trim_ascii_start(), [b'{' | b'[' | b'"', ..]) && Json::parse(text.to_vec()).is_ok();
    content.is_object() || last_text.as_ref().unwrap_or(content).to_text_bytes().is_some_and(|text| is_json(&text))
}

fn insert_text(parent: &mut Object, update: &Json, side: InsertSide, dialect: Dialect) {
    let join_with = |text: Option<&Json>| match (text, side) {
        (None, _) => update.clone(),
        (Some(text), InsertSide::Before) => Json::join_strings([update, text], BLANK_LINE),
        (Some(text), InsertSide::After) => Json::join_strings([text, update], BLANK_LINE),
    };
    let key = get_content_key(parent);
    match parent.get_non_empty(key) {
        Some(content) if content.is_array() => edit_list(parent, key, |blocks| {
            let mut texts = blocks.iter_mut().filter(|block| has_type(block, &TEXT_TYPES));
            match if matches!(side, InsertSide::Before) { texts.next() } else { texts.next_back() } {
                Some(block) => {
                    _ = edit_object(block, |block| block.set("text", join_with(block.get_non_empty("text"))))
                }
                None => blocks.push(write::build_text_block(dialect, Role::User, update.clone())),
            }
        }),
        Some(content) if !content.is_string() => {
            parent.set(key, join_with(Some(&Json::from_value(&content.to_source()))))
        }
        content => parent.set(key, join_with(content)),
    }
}

/// Adds the messages for an update's system text and tools, next to the message whose role is `host_role`.
pub(super) fn add_messages(
    update: &PromptUpdate,
    host_role: Role,
    context: &RenderContext,
    output: &mut RenderedMessage,
) -> Result<(), UnsupportedFeatureError> {
    let rule =
        update.system_text.as_deref().map(|text| HistoryItem::new_message(context.dialect, Role::System, text.into()));
    let mut messages: Vec<_> = rule.and_then(|rule| render_late_system(rule, context)).into_iter().collect();
    if !update.added_tools.is_empty() {
        let tools = tools::render_tools(&update.added_tools, context)?.into_iter().map(|tool| tool.json);
        let message = HistoryItem::new(Role::System, build_tool_addition(tools, context)?);
        messages.push(message.clone().with_deferral(Deferral::ToSystemPosition(Box::new(message))));
        output.adds_tools = true;
    }
    if host_role == Role::User && context.rules.late_system == LateSystemSupport::InPlace {
        output.first_item_index = messages.len();
        output.items.splice(..0, messages);
    } else {
        output.items.extend(messages);
    }
    Ok(())
}

fn build_tool_addition(
    tools: impl Iterator<Item = Json>,
    context: &RenderContext,
) -> Result<Object, UnsupportedFeatureError> {
    let system = Object::new().with("role", "system");
    match Some(context.rules.late_tools).filter(|style| style.supports_dialect(context.dialect)) {
        Some(LateToolSupport::SystemMessage) => Ok(system.with("tools", Json::from_elements(tools))),
        Some(LateToolSupport::AdditionalTools) => {
            Ok(new_typed_object("additional_tools").with("role", "developer").with("tools", Json::from_elements(tools)))
        }
        Some(LateToolSupport::ToolAddition) => {
            let block = |tool| {
                new_typed_object("tool_addition")
                    .with("tool", new_typed_object("tool_definition").with("definition", tool))
            };
            Ok(system.with("content", Json::from_elements(tools.map(|tool| block(tool).into()))))
        }
        Some(LateToolSupport::None) | None => {
            Err(UnsupportedFeatureError("this upstream can't take a tool that is added in mid-conversation".into()))
        }
    }
}

/// Converts a late system message to a form that reaches the model: a deferrable system message, or tagged text in
/// a user message. Returns `None` if it is empty.
pub(super) fn render_late_system(item: HistoryItem, context: &RenderContext) -> Option<HistoryItem> {
    let blocks = item.to_content_blocks(context.dialect);
    let texts: Vec<_> = blocks.iter().filter_map(|block| block.to_object().get_non_empty("text").cloned()).collect();
    if texts.is_empty() {
        let has_other_content =
            item.json.get_path("tools").is_some() || blocks.iter().any(|block| !has_type(block, &TEXT_TYPES));
        return has_other_content.then_some(item);
    }
    let (open, close) = (Json::from_value("<system-message>"), Json::from_value("</system-message>"));
    let tagged = Json::join_strings([&open, &Json::join_strings(&texts, BLANK_LINE), &close], "\n");
    let tagged = match context.rules.cache.breakpoints {
        Some(_) => Json::from_elements([write::build_text_block(context.dialect, Role::User, tagged)]),
        None => tagged,
    };
    let as_user = HistoryItem::new_message(context.dialect, Role::User, tagged);
    Some(match context.rejects_late_system() {
        true => as_user.with_deferral(Deferral::AfterToolResults),
        false => item.with_deferral(Deferral::ToSystemPosition(Box::new(as_user))),
    })
}
