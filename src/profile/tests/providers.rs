//! Checks the built-in profiles for models where a glob or a default could select the wrong rules.

use super::*;

#[test]
fn generic_profile_has_default_rules() {
    let rules = resolve_default_rules(&load_builtin(GENERIC_PROFILE), "any");
    let dialects = vec![Dialect::Chat, Dialect::Messages, Dialect::Responses];
    assert_eq!(
        *rules,
        ModelRules { dialects, usage: rules.usage.clone(), fingerprint: rules.fingerprint, ..ModelRules::default() }
    );
}

#[test]
fn unknown_model_keeps_its_dialect_and_images() {
    assert!(Profile::list_builtins().len() >= 20);
    for profile in Profile::list_builtins() {
        let rules = resolve_default_rules(&profile, "next-model");
        assert_eq!(rules.tools_dialect, None, "{}", profile.name);
        assert!(!rules.wire.unsupported_parts.contains(&crate::transcript::MediaType::Image), "{}", profile.name);
        assert_eq!((rules.context_window, rules.prices.input), (None, None), "{}", profile.name);
    }
}

#[test]
fn profile_is_found_by_host() {
    let find_name = |host: &str| Profile::find_by_host(host).map(|profile| profile.name.clone());
    for profile in Profile::list_builtins() {
        if let Some(url) = &profile.base_url {
            let url: http::Uri = url.parse().unwrap();
            assert_eq!((url.scheme_str(), find_name(url.host().unwrap())), (Some("https"), Some(profile.name.clone())));
        }
    }
    assert_eq!(find_name("Team.OpenAI.Azure.com.").as_deref(), Some("azure"));
    assert_eq!((find_name("api.openai.com.example"), find_name("localhost")), (None, None));
}

#[test]
fn tool_requests_use_responses_from_gpt_5_4() {
    for profile in ["openai", "azure"].map(load_builtin) {
        let select_dialect =
            |model, has_tools| resolve_default_rules(&profile, model).select_dialect(Dialect::Chat, has_tools);
        for model in ["gpt-5.4", "GPT-5.4-mini", "gpt-5.6-sol", "gpt-5.10", "gpt-6-astra", "gpt-7", "gpt-10.1"] {
            assert_eq!(
                (select_dialect(model, true), select_dialect(model, false)),
                (Dialect::Responses, Dialect::Chat),
                "{model}"
            );
        }
        for model in ["gpt-5", "gpt-5-2025-08-07", "gpt-5.2", "gpt-4o", "gpt-35-turbo", "gpt-oss-120b", "o3", "prod"] {
            assert_eq!(select_dialect(model, true), Dialect::Chat, "{model}");
        }
    }
}

#[test]
fn models_unavailable_in_chat_use_responses() {
    let select_dialect =
        |model| resolve_default_rules(&load_builtin("azure"), model).select_dialect(Dialect::Chat, false);
    assert_eq!(["gpt-5.5-pro", "gpt-5.3-codex", "o3-pro"].map(select_dialect), [Dialect::Responses; 3]);
    assert_eq!(["gpt-5.5", "deepseek-v4-pro", "gpt-5-prod"].map(select_dialect), [Dialect::Chat; 3]);
}

#[test]
fn effort_maps_to_the_nearest_supported_value() {
    for (profile, model, requested, expected) in [
        ("anthropic", "claude-sonnet-4-6", "xhigh", "high"),
        ("anthropic", "claude-opus-4-7", "xhigh", "xhigh"),
        ("cerebras", "gpt-oss-120b", "none", "low"),
        ("gemini", "gemini-3.5-flash", "minimal", "minimal"),
        ("gemini", "gemini-3.8-flash", "minimal", "low"),
        ("gemini", "gemini-4-hydrogen", "xhigh", "xhigh"),
        ("groq", "openai/gpt-oss-20b", "xhigh", "high"),
        ("groq", "qwen/qwen3.8-27b", "none", "none"),
        ("kimi", "kimi-k3", "none", "low"),
        ("mistral", "mistral-small-latest", "low", "high"),
        ("mistral", "mistral-large-latest", "low", "low"),
        ("mistral", "mistral-large-4", "minimal", "low"),
        ("openai", "gpt-5", "minimal", "minimal"),
        ("openai", "gpt-5.4", "minimal", "low"),
        ("openai", "gpt-6-sol", "none", "none"),
        ("openai", "gpt-6.1-sol", "none", "low"),
        ("xai", "grok-4.6", "none", "low"),
        ("zai", "glm-5.3", "medium", "high"),
    ] {
        let efforts = &resolve_default_rules(&load_builtin(profile), model).wire.efforts;
        assert_eq!(efforts.get(requested).map_or(requested, String::as_str), expected, "{model}");
    }
}

#[test]
fn openai_caches_by_entries_from_5_6() {
    let openai = load_builtin("openai");
    let cases =
        [("gpt-4o", false), ("gpt-5.1-codex", false), ("gpt-5.5", false), ("gpt-5.6", true), ("gpt-5.12", true)];
    for (model, uses_entries) in cases {
        let rules = resolve_default_rules(&openai, model);
        assert_eq!(
            (rules.cache.model == CacheModel::Entries, rules.prices.write > 1.0),
            (uses_entries, uses_entries),
            "{model}"
        );
        assert_eq!(rules.cache.breakpoints.is_some(), uses_entries, "{model}");
    }
}

#[test]
fn unknown_model_gets_the_providers_current_rules() {
    let accepts_sampling_parameters = |profile, model| {
        let wire = &resolve_default_rules(&load_builtin(profile), model).wire;
        wire.strip_while_reasoning.is_empty() || wire.reasons_on_request
    };
    let reasoning_models =
        [("next", false), ("o3", false), ("gpt-5", false), ("gpt-5.5", false), ("gpt-5.4-pro", false)];
    for (model, expected) in reasoning_models.into_iter().chain([("gpt-5.2", true), ("gpt-4o", true)]) {
        assert_eq!(accepts_sampling_parameters("openai", model), expected, "{model}");
    }
    assert_eq!(
        (accepts_sampling_parameters("azure", "prod"), accepts_sampling_parameters("azure", "gpt-6-sol")),
        (true, false)
    );

    let claude_cases = [
        ("claude-next", (true, true)),
        ("claude-mythos-preview", (false, true)),
        ("claude-opus-5", (false, true)),
        ("claude-haiku-4-5", (false, false)),
    ];
    for (model, expected) in claude_cases {
        let wire = &resolve_default_rules(&load_builtin("anthropic"), model).wire;
        assert_eq!((wire.no_forced_tool, wire.no_prefill), expected, "{model}");
    }
}

#[test]
fn claude_models_have_their_own_limits() {
    use LateSystemSupport::{BeforeAssistant, Ignored, Refused};
    use ThinkingStyle::{Adaptive, Budget};
    // Minimum cached tokens, late system support, prefix-bound reasoning, thinking style, accepts `temperature`.
    let cases = [
        ("claude-sonnet-4-20250514", (1024, Refused, false, Budget, true)),
        ("claude-opus-4-1-20250805", (1024, Refused, false, Budget, true)),
        ("claude-haiku-4-5-20251001", (4096, Refused, false, Budget, true)),
        ("claude-sonnet-4-5", (1024, Refused, false, Budget, true)),
        ("claude-sonnet-4-6", (1024, Refused, false, ThinkingStyle::AdaptiveOrBudget, true)),
        ("claude-opus-4-6", (4096, Refused, false, ThinkingStyle::AdaptiveOrBudget, true)),
        ("claude-opus-4-7", (2048, Refused, false, Adaptive, false)),
        ("claude-opus-4-8", (1024, BeforeAssistant, false, Adaptive, false)),
        ("claude-sonnet-5", (1024, Ignored, false, Adaptive, false)),
        ("claude-sonnet-5-20260630", (1024, Ignored, false, Adaptive, false)),
        ("claude-opus-5", (512, BeforeAssistant, false, Adaptive, false)),
        ("claude-sonnet-5-5", (512, BeforeAssistant, true, Adaptive, false)),
        ("claude-fable-5-2", (512, BeforeAssistant, true, Adaptive, false)),
        ("claude-opus-6", (512, BeforeAssistant, true, Adaptive, false)),
        ("claude-opus-6-4", (512, BeforeAssistant, true, Adaptive, false)),
    ];
    for (model, expected) in cases {
        let ModelRules { cache, late_system, reasoning, wire, .. } =
            &*resolve_default_rules(&load_builtin("anthropic"), model);
        let actual = (
            cache.min_tokens,
            *late_system,
            reasoning.is_prefix_bound,
            wire.thinking,
            wire.strip_parameters.is_empty(),
        );
        assert_eq!(actual, expected, "{model}");
    }
}

#[test]
fn gateways_add_breakpoints_only_for_claude() {
    for profile in ["litellm", "openrouter"].map(load_builtin) {
        assert!(resolve_default_rules(&profile, "bedrock/us.anthropic.claude-opus-5").cache.breakpoints.is_some());
        let other = resolve_default_rules(&profile, "openai/gpt-5.6");
        assert!(other.cache.breakpoints.is_none() && other.affinity.header.is_some());
    }
}
