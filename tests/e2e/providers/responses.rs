//! Validation of OpenAI Responses requests. The mock stores no responses, as under zero data retention.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::prompt::{ProviderRequest, RenderedPrompt, get_type, render_content};
use super::rules::{Rules, ValidationResult, Violation};
use super::{as_array, as_str, chat, is_listed, tools};

const MAX_ID_LENGTH: usize = 64;
const PARAMETERS: &str = "access_programs background background_options client_metadata context_compression \
    context_management continuation_id conversation include input instructions max_output_tokens max_tool_calls \
    metadata model moderation parallel_tool_calls previous_response_id prompt prompt_cache_key prompt_cache_options \
    prompt_cache_retention reasoning routing_key safety_identifier service_tier storage_routing store stream \
    stream_options temperature text tool_choice tools top_logprobs top_p truncation user";
const FUNCTION_KEYS: &str = "type name description parameters strict allowed_callers defer_loading output_schema";
/// Keys that every item may have. The last one is not in the SDK's types, but OpenAI's Codex sends it.
const COMMON_KEYS: &str = "type id status internal_chat_message_metadata_passthrough";
/// Each item type, with its required keys and its optional keys.
const ITEM_SCHEMAS: [(&str, &str, &str); 8] = [
    ("message", "role content", "phase"),
    ("reasoning", "summary", "content encrypted_content"),
    ("function_call", "call_id name arguments", "namespace caller caller_id"),
    ("function_call_output", "call_id output", "name namespace caller caller_id"),
    ("custom_tool_call", "call_id name input", "namespace caller caller_id"),
    ("custom_tool_call_output", "call_id output", "name caller caller_id"),
    ("additional_tools", "role tools", ""),
    ("configuration_update", "reasoning", ""),
];

pub fn parse_request(request: &ProviderRequest) -> ValidationResult<RenderedPrompt> {
    let ProviderRequest { body, rules, .. } = *request;
    let requested = body["reasoning"]["effort"].as_str().map(|effort| effort != "none");
    let mut prompt = RenderedPrompt { thinking: rules.is_thinking(requested), ..RenderedPrompt::default() };
    rules.check_keys(body, "", PARAMETERS)?;
    chat::check_shared_parameters(rules, body, prompt.thinking)?;
    let previous = as_str(&body["previous_response_id"]);
    rules.require(previous.is_empty(), format_args!("Previous response with id '{previous}' not found."))?;
    let choice = &body["tool_choice"];
    rules.require(
        get_type(choice) != "function" || choice["name"].is_string(),
        "Missing required parameter: 'tool_choice.name'.",
    )?;

    prompt.push(json!([body["reasoning"]["effort"], body["text"], body["parallel_tool_calls"]]).to_string());
    read_tools(rules, &body["tools"], &mut prompt)?;
    as_array(&body["tools"]).iter().for_each(|tool| prompt.push(tool.to_string()));
    prompt.push(render_content(&body["instructions"]));

    let single_message = [json!({"role": "user", "content": body["input"].as_str()})];
    let items = if body["input"].is_string() { &single_message } else { as_array(&body["input"]) };
    rules.require(!items.is_empty(), "Missing required parameter: 'input'.")?;
    for (index, item) in items.iter().enumerate() {
        check_item(rules, index, item)?;
        read_tools(rules, &item["tools"], &mut prompt)?;
        let rendered_keys =
            ["role", "phase", "name", "arguments", "input", "content", "output", "encrypted_content", "tools"];
        prompt.push(format!(
            "<{}>{}",
            get_item_type(item),
            rendered_keys.map(|key| render_content(&item[key])).concat()
        ));
        if get_item_type(item).ends_with("_output") {
            prompt.results.push(render_content(&item["output"]));
        } else if item["role"] == "user" && ends_with_assistant_message(&items[..index]) {
            prompt.results.clear();
        }
    }
    check_reasoning(request, items)?;
    check_calls(rules, items)?;
    Ok(prompt)
}

fn ends_with_assistant_message(earlier: &[Value]) -> bool {
    let last = earlier.iter().rfind(|item| !is_listed(as_str(&item["role"]), "system developer"));
    last.is_some_and(|item| item["role"] == "assistant")
}

fn get_item_type(item: &Value) -> &str {
    item["type"].as_str().unwrap_or("message")
}

fn read_tools(rules: &Rules, definitions: &Value, prompt: &mut RenderedPrompt) -> ValidationResult {
    for (index, tool) in as_array(definitions).iter().enumerate() {
        match get_type(tool) {
            "function" | "custom" => prompt.tools.push(tools::validate_tool(rules, index, tool, "parameters")?),
            "namespace" => read_tools(rules, &tool["tools"], prompt)?,
            other => {
                rules.require(!other.is_empty(), format_args!("Missing required parameter: 'tools[{index}].type'."))?
            }
        }
        if get_type(tool) == "function" {
            rules.check_keys(tool, &format!("tools[{index}]."), FUNCTION_KEYS)?;
        }
    }
    Ok(())
}

fn check_item(rules: &Rules, index: usize, item: &Value) -> ValidationResult {
    let require_valid = |valid, value: &str, field: &str| {
        rules.require(valid, format_args!("Invalid value: '{value}' for 'input[{index}].{field}'."))
    };
    let schema = ITEM_SCHEMAS.iter().find(|(name, ..)| *name == get_item_type(item));
    let Some((_, required, optional)) = schema else { return require_valid(false, get_item_type(item), "type") };
    rules.check_keys(item, &format!("input[{index}]."), &format!("{COMMON_KEYS} {required} {optional}"))?;
    for key in required.split(' ') {
        rules.require(!item[key].is_null(), format_args!("Missing required parameter: 'input[{index}].{key}'."))?;
    }
    for key in ["id", "call_id"] {
        let length = as_str(&item[key]).len();
        rules.reject_if(
            length > MAX_ID_LENGTH,
            Violation::TooLong,
            &[&format_args!("input[{index}].{key}"), &length],
        )?;
    }
    require_valid(item.get("arguments").is_none_or(Value::is_string), "object", "arguments")?;
    let (role, phase) = (as_str(&item["role"]), as_str(&item["phase"]));
    require_valid(role.is_empty() || is_listed(role, "system developer user assistant"), role, "role")?;
    require_valid(
        phase.is_empty() || (role == "assistant" && is_listed(phase, "commentary final_answer")),
        phase,
        "phase",
    )?;
    let parts = match role {
        "assistant" => "output_text refusal",
        _ if get_item_type(item) == "reasoning" => "reasoning_text",
        _ => "input_text input_image input_file input_audio",
    };
    for part in as_array(&item["content"]).iter().chain(as_array(&item["output"])) {
        require_valid(is_listed(get_type(part), parts), get_type(part), "content.type")?;
        require_valid(!part["image_url"].is_object(), "object", "content.image_url")?;
        let has_breakpoint = part["prompt_cache_breakpoint"].is_object();
        rules.reject_if(has_breakpoint, Violation::NewCacheField, &[&"prompt_cache_breakpoint"])?;
        let misplaced = (has_breakpoint && role == "assistant") || part["cache_control"].is_object();
        let field = if has_breakpoint { "prompt_cache_breakpoint" } else { "cache_control" };
        rules.reject_if(misplaced, Violation::Parameter, &[&format_args!("input[{index}].content.{field}")])?;
    }
    Ok(())
}

/// Checks that each reasoning item is unmodified and is followed by the output that it produced, and that each
/// item sent with its id is accompanied by its reasoning item.
fn check_reasoning(request: &ProviderRequest, items: &[Value]) -> ValidationResult {
    let ProviderRequest { rules, signatures, .. } = *request;
    let mut replies_with_reasoning = HashSet::new();
    for (index, item) in items.iter().enumerate() {
        let (id, kind) = (as_str(&item["id"]), get_item_type(item));
        // Item ids have the form `PREFIX_REPLYID_N`.
        let reply_id = id.split('_').nth(1).unwrap_or_default();
        if kind != "reasoning" {
            let lacks_reasoning = signatures.has_reasoning(reply_id) && !replies_with_reasoning.contains(reply_id);
            rules.reject_if(
                lacks_reasoning,
                Violation::MissingReasoningItem,
                &[&id, &kind, &format_args!("rs_{reply_id}")],
            )?;
            continue;
        }
        rules.reject_if(!item["encrypted_content"].is_string(), Violation::UnstoredItem, &[&id])?;
        let signed = signatures
            .get(as_str(&item["encrypted_content"]))
            .filter(|signed| id.is_empty() || signed.reply_id == reply_id);
        rules.reject_if(signed.is_none(), Violation::InvalidSignature, &[&id])?;
        replies_with_reasoning.extend(signed.map(|signed| signed.reply_id.as_str()));
        let is_followed_by_output = items
            .get(index + 1)
            .is_some_and(|next| next["role"] == "assistant" || get_item_type(next).ends_with("_call"));
        rules.reject_if(!is_followed_by_output, Violation::UnpairedReasoning, &[&id])?;
    }
    Ok(())
}

fn check_calls(rules: &Rules, items: &[Value]) -> ValidationResult {
    let mut pending_calls = Vec::new();
    for item in items {
        let id = as_str(&item["call_id"]);
        if get_item_type(item).ends_with("_call") {
            pending_calls.push(id);
        } else if get_item_type(item).ends_with("_output") {
            let answered =
                pending_calls.iter().position(|call| *call == id).map(|position| pending_calls.remove(position));
            rules.reject_if(answered.is_none(), Violation::OrphanItem, &[&id])?;
        }
    }
    pending_calls.first().map_or(Ok(()), |id| rules.reject_if(true, Violation::UnansweredItem, &[id]))
}
