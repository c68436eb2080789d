//! Validation of Anthropic Messages requests.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::prompt::{
    CacheTtl, PromptSegment, ProviderRequest, RenderedPrompt, chain_hash, get_type, render_content, strip_breakpoints,
};
use super::rules::{Rules, ValidationResult, Violation, is_unlisted};
use super::{as_array, as_str, get_keys, is_listed, tools};

const MAX_BREAKPOINTS: usize = 4;
const MIN_THINKING_BUDGET: u64 = 1024;
const BETA_PARAMETERS: &str = "billing_policy compaction context_management fallback_credit_token fallbacks \
    mcp_servers output_format resumption safeguards server_timeout_minutes thread";
const TOOL_KEYS: &str = "allowed_callers cache_control defer_loading description eager_input_streaming \
    input_examples input_schema name strict type";
/// Each block type, with the roles that may send it and its allowed keys.
const BLOCK_SCHEMAS: [(&str, &str, &str); 9] = [
    ("text", "system user assistant", "type cache_control text citations"),
    ("image", "user", "type cache_control source transformations"),
    ("document", "user", "type cache_control source citations context title"),
    ("tool_use", "assistant", "type cache_control id name input caller toolset_name"),
    ("tool_result", "user", "type cache_control tool_use_id content is_error status toolset_name"),
    ("thinking", "assistant", "type thinking signature"),
    ("redacted_thinking", "assistant", "type data"),
    ("tool_addition", "system", "type cache_control tool"),
    ("tool_removal", "system", "type cache_control tool"),
];

/// A content block of a message. String content counts as one text block.
struct ContentBlock<'a> {
    message: usize,
    role: &'a str,
    /// The block's path as it appears in error messages: `N.content.M`.
    path: String,
    value: Value,
}

pub fn parse_request(request: &ProviderRequest) -> ValidationResult<RenderedPrompt> {
    let ProviderRequest { body, rules, .. } = *request;
    rules.require(body["max_tokens"].is_u64(), "max_tokens: Field required")?;
    rules.require(body["max_tokens"] != 0 || body["stream"] != true, "max_tokens: 0 cannot be used with stream")?;
    if get_type(&body["thinking"]) == "enabled" {
        let budget = body["thinking"]["budget_tokens"].as_u64();
        rules.reject_if(true, Violation::ThinkingBudget, &[])?;
        rules.require(
            budget >= Some(MIN_THINKING_BUDGET),
            "thinking.enabled.budget_tokens: Input should be at least 1024",
        )?;
        rules.require(
            body["max_tokens"].as_u64() > budget,
            "`max_tokens` must be greater than `thinking.budget_tokens`",
        )?;
    }
    parse_prompt(request)
}

/// Validates and renders the prompt. The `max_tokens` checks are omitted, because `count_tokens` does not apply
/// them.
pub fn parse_prompt(request: &ProviderRequest) -> ValidationResult<RenderedPrompt> {
    let ProviderRequest { body, rules, .. } = *request;
    check_parameters(request)?;
    let requested = body["thinking"]["type"].as_str().map(|kind| kind != "disabled");
    let mut prompt = RenderedPrompt { thinking: rules.is_thinking(requested), ..RenderedPrompt::default() };
    read_preamble(request, &mut prompt)?;

    let messages = as_array(&body["messages"]);
    check_roles(request, messages)?;
    let mut blocks = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        for (block_index, value) in as_blocks(&message["content"]).into_iter().enumerate() {
            let block = ContentBlock {
                message: index,
                role: as_str(&message["role"]),
                path: format!("{index}.content.{block_index}"),
                value,
            };
            check_block(request, &format!("messages.{}", block.path), block.role, &block.value)?;
            blocks.push(block);
        }
    }
    check_calls(rules, &blocks)?;

    // These settings are rendered before the messages, so changing one invalidates the cache from this point.
    let choice = body["tool_choice"].get("type").filter(|kind| *kind != "auto");
    let settings = json!([choice, body["tool_choice"]["name"], requested, body["output_config"]["effort"]]);
    prompt.segments.push(PromptSegment { rendered: settings.to_string(), breakpoint: None, continues_run: true });
    let last_assistant_index = blocks.iter().rfind(|block| block.role == "assistant").map(|block| block.message);
    for (block_index, block) in blocks.iter().enumerate() {
        if get_type(&block.value).ends_with("thinking")
            && !verify_thinking(request, &mut prompt, block, last_assistant_index)?
        {
            continue;
        }
        let same_kind = block_index > 0 && get_type(&blocks[block_index - 1].value) == get_type(&block.value);
        append_block(
            &mut prompt,
            block.role,
            &block.value,
            same_kind && is_listed(get_type(&block.value), "tool_use tool_result"),
        );
    }
    let is_final_answer = |turn: &[ContentBlock]| {
        turn[0].role == "assistant" && turn.iter().all(|block| get_type(&block.value) != "tool_use")
    };
    for turn in blocks.chunk_by(|left, right| left.role == right.role) {
        if is_final_answer(turn) {
            prompt.results.clear();
        }
        let results = turn.iter().filter(|block| get_type(&block.value) == "tool_result");
        prompt.results.extend(results.map(|block| render_content(&block.value["content"])));
    }
    check_breakpoints(rules, body, &mut prompt)?;
    Ok(prompt)
}

fn get_betas<'a>(request: &ProviderRequest<'a>) -> impl Iterator<Item = &'a str> {
    let values = request.headers.get_all("anthropic-beta").into_iter();
    values.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(',')).map(str::trim)
}

fn has_beta(request: &ProviderRequest, name: &str) -> bool {
    get_betas(request).any(|beta| beta.starts_with(name))
}

fn check_parameters(request: &ProviderRequest) -> ValidationResult {
    let ProviderRequest { body, rules, headers, .. } = *request;
    let version = headers.get("anthropic-version").and_then(|value| value.to_str().ok()).unwrap_or_default();
    rules.require(is_listed(version, "2023-06-01 2026-10-21"), "anthropic-version: header is required")?;
    for key in get_keys(body) {
        let is_enabled_by_beta = is_listed(key, BETA_PARAMETERS) && get_betas(request).next().is_some();
        let sampling = is_listed(key, "temperature top_p top_k");
        let unknown =
            (is_unlisted(&rules.parameters, key) && !is_enabled_by_beta) || (sampling && version != "2023-06-01");
        rules.reject_if(unknown, Violation::Parameter, &[&key])?;
        rules.reject_if(sampling && body[key] != 1.0, Violation::Sampling, &[&key])?;
    }
    rules.check_keys(&body["metadata"], "metadata.", "user_id")?;
    let (thinking, choice) = (&body["thinking"], &body["tool_choice"]);
    rules.reject_if(get_type(thinking) == "adaptive", Violation::AdaptiveThinking, &[])?;
    rules.reject_if(get_type(thinking) == "disabled", Violation::ThinkingOff, &[])?;
    let lacks_beta = thinking["block_binding"].is_object() && !has_beta(request, "thinking-binding-controls");
    rules.reject_if(lacks_beta, Violation::Parameter, &[&"thinking.adaptive.block_binding"])?;
    let effort = body["output_config"]["effort"].as_str();
    rules.require(
        effort.is_none_or(|effort| is_listed(effort, "low medium high xhigh max")),
        "output_config.effort: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'",
    )?;
    rules.require(
        choice.is_null() || is_listed(get_type(choice), "auto any tool none"),
        "tool_choice: Input tag is invalid",
    )?;
    rules.check_keys(choice, "tool_choice.", "type name disable_parallel_tool_use")?;
    rules.reject_if(is_listed(get_type(choice), "any tool"), Violation::ForcedTool, &[])
}

/// Validates the tools and the system prompt, and appends them to `prompt`.
fn read_preamble(request: &ProviderRequest, prompt: &mut RenderedPrompt) -> ValidationResult {
    let ProviderRequest { body, rules, .. } = *request;
    for (index, tool) in as_array(&body["tools"]).iter().enumerate() {
        if tool.get("type").is_none_or(|kind| kind == "custom") {
            rules.check_keys(tool, &format!("tools.{index}.custom."), TOOL_KEYS)?;
            let typed = get_type(&tool["input_schema"]) == "object";
            rules.require(typed, format_args!("tools.{index}.custom.input_schema.type: Input should be 'object'"))?;
        }
        let name = tools::validate_tool(rules, index, tool, "input_schema")?;
        rules.require(!prompt.tools.contains(&name), "tools: Tool names must be unique.")?;
        prompt.tools.push(name);
        if tool["defer_loading"] != true {
            append_block(prompt, "tool", tool, false);
        }
    }
    for (index, block) in as_blocks(&body["system"]).iter().enumerate() {
        check_block(request, &format!("system.{index}"), "system", block)?;
        // Claude Code sends this block as API metadata, and the model does not read it.
        if !as_str(&block["text"]).starts_with("x-anthropic-billing-header") {
            append_block(prompt, "system", block, false);
        }
    }
    Ok(())
}

fn check_roles(request: &ProviderRequest, messages: &[Value]) -> ValidationResult {
    let rules = request.rules;
    rules.require(!messages.is_empty(), "messages: at least one message is required")?;
    let role_at = |index: Option<usize>| {
        index.and_then(|index| messages.get(index)).map_or("", |message| as_str(&message["role"]))
    };
    for (index, message) in messages.iter().enumerate() {
        let role = role_at(Some(index));
        rules.reject_if(!rules.roles.iter().any(|allowed| allowed == role), Violation::Role, &[&index])?;
        let allowed = if role == "system" { "role content output_config clear_at" } else { "role content" };
        rules.check_keys(message, &format!("messages.{index}."), allowed)?;
        let may_be_empty = message["output_config"].is_object() || (role == "assistant" && index + 1 == messages.len());
        rules.require(
            may_be_empty || !as_blocks(&message["content"]).is_empty(),
            format_args!("messages.{index}: all messages must have non-empty content except for the optional final assistant message"),
        )?;
        if role == "system" {
            rules.reject_if(true, Violation::LateSystem, &[&index])?;
            rules.reject_if(
                !is_listed(role_at(index.checked_sub(1)), "user system"),
                Violation::SystemAfterOther,
                &[&index],
            )?;
            rules.reject_if(role_at(Some(index + 1)) == "user", Violation::SystemBeforeUser, &[&index])?;
        }
    }
    rules.reject_if(role_at(messages.len().checked_sub(1)) == "assistant", Violation::Prefill, &[])
}

fn check_block(request: &ProviderRequest, path: &str, role: &str, block: &Value) -> ValidationResult {
    let (rules, kind) = (request.rules, get_type(block));
    let schema = BLOCK_SCHEMAS.iter().find(|(name, roles, _)| *name == kind && is_listed(role, roles));
    rules.require(
        schema.is_some(),
        format_args!("{path}: Input tag '{kind}' does not match any of the expected tags"),
    )?;
    rules.check_keys(block, &format!("{path}.{kind}."), schema.map_or("", |(_, _, keys)| keys))?;
    match kind {
        "text" => rules.reject_if(as_str(&block["text"]).trim().is_empty(), Violation::EmptyText, &[]),
        "tool_use" => {
            rules.require(block["input"].is_object(), format_args!("{path}.tool_use.input: Input should be an object"))
        }
        "image" | "document" => rules.require(
            is_listed(as_str(&block["source"]["type"]), "base64 url file text content"),
            format_args!("{path}.{kind}.source: Field required"),
        ),
        "tool_result" => {
            for inner in as_array(&block["content"]).iter().filter(|inner| inner["type"] != "tool_reference") {
                check_block(request, &format!("{path}.tool_result.content"), role, inner)?;
            }
            Ok(())
        }
        "tool_addition" | "tool_removal" => {
            let by_name =
                block["tool"]["type"] == "tool_reference" && has_beta(request, "mid-conversation-tool-changes");
            rules.require(
                by_name || has_beta(request, "inline-tools"),
                format_args!("{path}: '{kind}' needs a beta header"),
            )
        }
        _ => Ok(()),
    }
}

/// Checks that every tool call has a result at the start of the next turn. Consecutive messages with the same
/// role form one turn.
fn check_calls(rules: &Rules, blocks: &[ContentBlock]) -> ValidationResult {
    let valid = rules.call_id.validator();
    let (mut seen, mut pending_calls, mut call_message_index) = (HashSet::new(), Vec::new(), 0);
    for turn in blocks.chunk_by(|left, right| left.role == right.role) {
        let leading = turn.iter().take_while(|block| get_type(&block.value) == "tool_result");
        let result_ids: Vec<&str> = leading.map(|block| as_str(&block.value["tool_use_id"])).collect();
        let unanswered: Vec<&str> = pending_calls.iter().copied().filter(|id| !result_ids.contains(id)).collect();
        rules.reject_if(
            !unanswered.is_empty(),
            Violation::UnansweredCall,
            &[&call_message_index, &unanswered.join(", ")],
        )?;
        for ContentBlock { message, path, value, .. } in turn {
            if let Some(id) = value["tool_use_id"].as_str() {
                rules.reject_if(!pending_calls.contains(&id), Violation::OrphanResult, &[path, &id])?;
                pending_calls.retain(|call| *call != id);
            } else if get_type(value) == "tool_use" {
                let id = as_str(&value["id"]);
                rules.reject_if(!valid(id), Violation::CallId, &[path])?;
                rules.reject_if(!seen.insert(id), Violation::RepeatedCallId, &[path])?;
                pending_calls.push(id);
                call_message_index = *message;
            }
        }
    }
    rules.reject_if(
        !pending_calls.is_empty(),
        Violation::UnansweredCall,
        &[&call_message_index, &pending_calls.join(", ")],
    )
}

/// Verifies the signature of a thinking `block`, and returns whether the block stays in the prompt.
fn verify_thinking(
    request: &ProviderRequest,
    prompt: &mut RenderedPrompt,
    block: &ContentBlock,
    last_assistant_index: Option<usize>,
) -> ValidationResult<bool> {
    let ProviderRequest { body, rules, signatures, .. } = *request;
    let signature = block.value["signature"].as_str().unwrap_or(as_str(&block.value["data"]));
    let Some(signed) = signatures.get(signature) else {
        return rules.reject_if(true, Violation::InvalidSignature, &[&block.path]).map(|()| false);
    };
    let edited = Some(signed.reasoning.as_str()) != block.value["thinking"].as_str();
    let violation = if Some(block.message) == last_assistant_index {
        Violation::EditedThinking
    } else {
        Violation::InvalidSignature
    };
    rules.reject_if(edited, violation, &[&block.path])?;
    let is_prefix_changed = !prompt.dropped.is_empty() || !signed.binding.is_valid_under(&prompt.binding);
    if let Err(refusal) = rules.reject_if(is_prefix_changed, Violation::ReboundThinking, &[&block.path]) {
        if body["thinking"]["block_binding"]["prefix_mismatch_behavior"] != "drop_block" {
            return Err(refusal);
        }
        prompt.dropped.push(format!("messages.{}", block.path));
        return Ok(false);
    }
    prompt.binding.signature_hashes.push(chain_hash(0, signature));
    Ok(true)
}

fn check_breakpoints(rules: &Rules, body: &Value, prompt: &mut RenderedPrompt) -> ValidationResult {
    let mut breakpoints: Vec<CacheTtl> = prompt.segments.iter().filter_map(|segment| segment.breakpoint).collect();
    if let Some((automatic, last)) = get_cache_ttl(body).zip(prompt.segments.last_mut()) {
        breakpoints.push(automatic);
        last.breakpoint = Some(automatic);
    }
    rules.reject_if(breakpoints.len() > MAX_BREAKPOINTS, Violation::BreakpointCount, &[&breakpoints.len()])?;
    rules.reject_if(!breakpoints.iter().rev().is_sorted(), Violation::BreakpointOrder, &[])
}

/// Appends a tool or content `block` to `prompt`. Key order affects the cache, but not the prefix binding of
/// thinking blocks.
fn append_block(prompt: &mut RenderedPrompt, role: &str, block: &Value, continues_run: bool) {
    let mut normalized = strip_breakpoints(block);
    if get_type(block) == "tool_result" {
        normalized["content"] = json!(render_content(&block["content"]));
    }
    let body = match get_type(block) {
        "text" | "thinking" => render_content(&block[get_type(block)]),
        "tool_result" => format!("{}{}", as_str(&block["tool_use_id"]), as_str(&normalized["content"])),
        "tool_use" => format!("{}{}{}", as_str(&block["id"]), as_str(&block["name"]), block["input"]),
        _ => normalized.to_string(),
    };
    let breakpoint = get_cache_ttl(block).or_else(|| as_array(&block["content"]).iter().find_map(get_cache_ttl));
    prompt.segments.push(PromptSegment { rendered: format!("<{role}>{body}"), breakpoint, continues_run });
    if get_type(block) != "thinking" {
        normalized.sort_all_objects();
        prompt.binding.prefix = chain_hash(prompt.binding.prefix, format!("{role}{normalized}"));
    }
}

fn get_cache_ttl(holder: &Value) -> Option<CacheTtl> {
    let breakpoint = &holder["cache_control"];
    breakpoint.is_object().then(|| if breakpoint["ttl"] == "1h" { CacheTtl::OneHour } else { CacheTtl::FiveMinutes })
}

fn as_blocks(content: &Value) -> Vec<Value> {
    match content.as_str() {
        Some(text) if !text.is_empty() => vec![json!({"type": "text", "text": text})],
        _ => as_array(content).to_vec(),
    }
}
