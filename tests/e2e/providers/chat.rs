//! Validation of Chat Completions requests.

use serde_json::Value;

use super::prompt::{ProviderRequest, RenderedPrompt, get_type, render_content, strip_breakpoints};
use super::rules::{ChatReasoning, Rules, ValidationResult, Violation, is_unlisted};
use super::{as_array, as_str, get_keys, is_listed, tools};

const MAX_CACHE_KEY_LENGTH: usize = 64;

pub fn parse_request(request: &ProviderRequest) -> ValidationResult<RenderedPrompt> {
    let ProviderRequest { body, rules, .. } = *request;
    let requested = (body["thinking"]["type"].as_str().map(|kind| kind != "disabled"))
        .or(body["enable_thinking"].as_bool())
        .or(body["reasoning"]["enabled"].as_bool())
        .or(body["reasoning_effort"].as_str().map(|effort| effort != "none"));
    let mut prompt = RenderedPrompt { thinking: rules.is_thinking(requested), ..RenderedPrompt::default() };
    check_parameters(rules, body, prompt.thinking)?;
    for (index, tool) in as_array(&body["tools"]).iter().enumerate() {
        rules.require(
            is_listed(get_type(tool), "function custom"),
            format_args!("Invalid value for 'tools[{index}].type'."),
        )?;
        prompt.tools.push(tools::validate_tool(rules, index, &tool[get_type(tool)], "parameters")?);
        prompt.push(strip_breakpoints(tool).to_string());
    }

    let messages = as_array(&body["messages"]);
    rules.require(!messages.is_empty(), "Missing required parameter: 'messages'.")?;
    for (index, message) in messages.iter().enumerate() {
        check_message(rules, index, message)?;
    }
    check_order(rules, messages)?;
    check_calls(rules, messages)?;
    check_reasoning(request, messages, &prompt)?;

    let (hoisted, rest): (Vec<_>, Vec<_>) =
        messages.iter().partition(|message| rules.hoists_system && is_system(message));
    for message in hoisted.into_iter().chain(rest) {
        let (role, content) = (as_str(&message["role"]), render_content(&message["content"]));
        let mut rendered = format!("<{role}>{}{content}", render_reasoning(rules, message));
        for function in as_array(&message["tool_calls"]).iter().map(|call| &call["function"]) {
            rendered += &format!("<call {}>{}", as_str(&function["name"]), as_str(&function["arguments"]));
        }
        prompt.push(rendered);
        match role {
            "tool" => prompt.results.push(content),
            "assistant" if as_array(&message["tool_calls"]).is_empty() => prompt.results.clear(),
            _ => {}
        }
    }
    Ok(prompt)
}

fn check_parameters(rules: &Rules, body: &Value, thinking: bool) -> ValidationResult {
    for key in get_keys(body) {
        let is_rejected =
            is_unlisted(&rules.parameters, key) || rules.refused_parameters.iter().any(|name| name == key);
        rules.reject_if(is_rejected, Violation::Parameter, &[&key])?;
    }
    check_shared_parameters(rules, body, thinking)?;
    let effort = as_str(&body["reasoning_effort"]);
    let is_rejected = rules.refused_efforts.iter().any(|name| name == effort);
    rules.reject_if(is_rejected, Violation::Effort, &[&effort, &effort.to_uppercase()])?;
    rules.reject_if(!body["max_tokens"].is_null(), Violation::MaxTokens, &[])?;
    rules.reject_if(body["temperature"] == 0.0, Violation::ZeroTemperature, &[])?;
    rules.reject_if(body["n"].as_u64() > Some(1), Violation::SeveralChoices, &[])?;
    let forced = body["tool_choice"] == "required" || get_type(&body["tool_choice"]) == "function";
    rules.reject_if(thinking && forced, Violation::ForcedTool, &[])?;
    let (reasons_with_tools, model) = (thinking && !as_array(&body["tools"]).is_empty(), as_str(&body["model"]));
    rules.reject_if(reasons_with_tools && !effort.is_empty(), Violation::ToolsWithEffort, &[&model])?;
    rules.reject_if(reasons_with_tools, Violation::ToolsOnChat, &[&model])
}

/// Validates the parameters that Chat and Responses have in common.
pub fn check_shared_parameters(rules: &Rules, body: &Value, thinking: bool) -> ValidationResult {
    for key in ["temperature", "top_p", "logprobs"] {
        let default = body[key].is_null() || body[key] == 1.0 || body[key] == false;
        rules.reject_if(thinking && !default, Violation::Sampling, &[&key])?;
    }
    rules.reject_if(
        body["stream_options"].is_object() && body["stream"] != true,
        Violation::UnusedStreamOptions,
        &[],
    )?;
    let options = body["prompt_cache_options"].is_object();
    rules.reject_if(options, Violation::NewCacheField, &[&"prompt_cache_options"])?;
    rules.reject_if(options && body["prompt_cache_retention"].is_string(), Violation::ConflictingCacheTtl, &[])?;
    let length = as_str(&body["prompt_cache_key"]).len();
    rules.reject_if(length > MAX_CACHE_KEY_LENGTH, Violation::TooLong, &[&"prompt_cache_key", &length])
}

fn check_message(rules: &Rules, index: usize, message: &Value) -> ValidationResult {
    let (role, content) = (as_str(&message["role"]), &message["content"]);
    rules.reject_if(!rules.roles.iter().any(|known| known == role), Violation::Role, &[&index, &role])?;
    for key in get_keys(message) {
        rules.reject_if(is_unlisted(&rules.message_keys, key), Violation::MessageKey, &[&index, &role, &key])?;
    }
    let has_calls_or_tools = message["tool_calls"].is_array() || message["tools"].is_array();
    let has_content = content.is_string() || content.is_array() || (content.is_null() && has_calls_or_tools);
    rules.require(has_content, format_args!("Invalid value for 'messages[{index}].content': expected a string."))?;
    rules.reject_if(
        role == "system" && !has_calls_or_tools && render_content(content).is_empty(),
        Violation::EmptySystem,
        &[&index],
    )?;
    for part in as_array(content) {
        rules.reject_if(is_unlisted(&rules.parts, get_type(part)), Violation::Part, &[&index, &get_type(part)])?;
        rules.reject_if(role == "tool" && get_type(part) != "text", Violation::MediaInResult, &[&index])?;
        rules.reject_if(as_str(&part["image_url"]["url"]).starts_with("http"), Violation::LinkedImage, &[&index])?;
        rules.reject_if(
            part["prompt_cache_breakpoint"].is_object(),
            Violation::NewCacheField,
            &[&"prompt_cache_breakpoint"],
        )?;
    }
    Ok(())
}

fn check_order(rules: &Rules, messages: &[Value]) -> ValidationResult {
    for (index, (previous, message)) in (1..).zip(messages.iter().zip(&messages[1..])) {
        let previous_role = as_str(&previous["role"]);
        rules.reject_if(is_system(message) && !is_system(previous), Violation::LateSystem, &[&index])?;
        let misplaced = is_system(message) && is_listed(previous_role, "assistant tool");
        rules.reject_if(misplaced, Violation::SystemAfterOther, &[&index, &previous_role])?;
        rules.reject_if(message["role"] == "user" && previous_role == "tool", Violation::UserAfterResult, &[&index])?;
    }
    let prefill = messages.last().is_some_and(|last| last["role"] == "assistant" && last["prefix"] != true);
    rules.reject_if(prefill, Violation::Prefill, &[])
}

fn check_calls(rules: &Rules, messages: &[Value]) -> ValidationResult {
    let valid = rules.call_id.validator();
    let mut pending_calls: Vec<&str> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        if message["role"] == "tool" {
            let id = as_str(&message["tool_call_id"]);
            let answered =
                pending_calls.iter().position(|call| *call == id).map(|position| pending_calls.remove(position));
            rules.reject_if(answered.is_none(), Violation::OrphanResult, &[&index, &id])?;
            continue;
        }
        rules.reject_if(!pending_calls.is_empty(), Violation::UnansweredCall, &[&index, &pending_calls.join(", ")])?;
        rules.reject_if(message["tool_calls"].as_array().is_some_and(Vec::is_empty), Violation::NoCalls, &[&index])?;
        for call in as_array(&message["tool_calls"]) {
            let id = as_str(&call["id"]);
            rules.reject_if(!valid(id), Violation::CallId, &[&index, &id, &id.len()])?;
            rules.reject_if(get_type(call).is_empty(), Violation::UntypedCall, &[&index])?;
            let has_arguments = call["function"]["arguments"].is_string() || call["custom"]["input"].is_string();
            rules.require(
                has_arguments,
                format_args!("Invalid type for 'messages[{index}].tool_calls.function.arguments'."),
            )?;
            pending_calls.push(id);
        }
    }
    rules.reject_if(!pending_calls.is_empty(), Violation::UnansweredCall, &[&messages.len(), &pending_calls.join(", ")])
}

fn check_reasoning(request: &ProviderRequest, messages: &[Value], prompt: &RenderedPrompt) -> ValidationResult {
    let ProviderRequest { rules, signatures, .. } = *request;
    let last_user = messages.iter().rposition(|message| message["role"] == "user");
    for (index, message) in messages.iter().enumerate().filter(|(_, message)| message["role"] == "assistant") {
        let calls = as_array(&message["tool_calls"]);
        let missing = prompt.thinking && !message["reasoning_content"].is_string();
        rules.reject_if(missing && !prompt.tools.is_empty(), Violation::TurnWithoutReasoning, &[&index])?;
        rules.reject_if(missing && !calls.is_empty(), Violation::CallWithoutReasoning, &[&index])?;
        match rules.reasoning {
            ChatReasoning::ThoughtSignature => {
                if let Some(first) = calls.first().filter(|_| prompt.thinking && Some(index) > last_user) {
                    let name = as_str(&first["function"]["name"]);
                    rules.reject_if(
                        get_thought_signature(first).is_none(),
                        Violation::MissingSignature,
                        &[&index, &name],
                    )?;
                }
                for signature in calls.iter().chain([message]).filter_map(get_thought_signature) {
                    let known = signature == "skip_thought_signature_validator" || signatures.get(signature).is_some();
                    rules.reject_if(!known, Violation::InvalidSignature, &[&index])?;
                }
            }
            ChatReasoning::ReasoningDetails => {
                // A streamed detail arrives in chunks, which the client may send back joined or separately.
                let mut reasoning = String::new();
                for detail in as_array(&message["reasoning_details"]) {
                    reasoning += as_str(&detail["text"]);
                    if let Some(signature) = detail["signature"].as_str().or(detail["data"].as_str()) {
                        let intact = signatures.get(signature).is_some_and(|signed| signed.reasoning == reasoning);
                        rules.reject_if(!intact, Violation::InvalidSignature, &[&index])?;
                        reasoning.clear();
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn get_thought_signature(holder: &Value) -> Option<&str> {
    holder["extra_content"]["google"]["thought_signature"].as_str()
}

/// Returns the reasoning text that the provider reads from `message` in addition to its content.
fn render_reasoning(rules: &Rules, message: &Value) -> String {
    match rules.reasoning {
        ChatReasoning::ReasoningContent => render_content(&message["reasoning_content"]),
        ChatReasoning::Reasoning => render_content(&message["reasoning"]),
        ChatReasoning::ReasoningDetails => {
            as_array(&message["reasoning_details"]).iter().map(|detail| as_str(&detail["text"])).collect()
        }
        _ => String::new(),
    }
}

fn is_system(message: &Value) -> bool {
    is_listed(as_str(&message["role"]), "system developer")
}
