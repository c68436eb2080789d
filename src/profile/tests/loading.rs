//! Inheritance, per-model rules, learned constraints, and errors in a user's profile file.

use proptest::prelude::*;

use super::*;
use crate::transcript::MediaType;

const GATEWAY_TOML: &str = r#"
extends = "anthropic"
base_url = "https://gateway.example/v1/"
checked = "2026-12-24"
unset = ["cache.marks"]
cache.minimum = 100

[[model]]
match = ["team/*", "solo-?"]
context_window = 1000
wire.efforts = { max = "high" }

[[model]]
match = ["*-big"]
context_window = 2000
wire = { efforts.minimal = "low", strip_parameters = ["seed"] }

[[refusal]]
means = "overflow"
status = [500]
patterns = ['room for (?<window>\d+)']
"#;

fn parse_gateway_profile() -> Profile {
    Profile::parse("conf/gateway.toml", GATEWAY_TOML).unwrap()
}

#[test]
fn file_overrides_inherited_rules() {
    let profile = parse_gateway_profile();
    assert_eq!((profile.name.as_str(), profile.base_url.as_deref()), ("gateway", Some("https://gateway.example/v1")));
    let rules = resolve_default_rules(&profile, "claude-opus-4-7");
    assert_eq!((rules.cache.min_tokens, &rules.cache.breakpoints, rules.cache.ttl_seconds), (100, &None, Some(300)));
    assert_eq!(rules.late_system, LateSystemSupport::Refused);
    assert_eq!(
        profile.classify_refusal(Dialect::Chat, 500, b"ROOM FOR 77"),
        Some(Refusal::Overflow { window: Some(77) })
    );
    assert!(profile.classify_refusal(Dialect::Chat, 400, b"prompt too long").is_some());
}

#[test]
fn base_url_is_not_inherited() {
    assert_eq!(Profile::parse("mine", "extends = 'openai'").unwrap().base_url, None);
}

#[test]
fn matching_model_tables_merge_in_order() {
    let profile = parse_gateway_profile();
    assert_eq!(resolve_default_rules(&profile, "Solo-1").context_window, Some(1000));
    assert_eq!(resolve_default_rules(&profile, "solo-12").context_window, None);
    let merged = resolve_default_rules(&profile, "TEAM/a/b-Big");
    // One effort is inherited.
    assert_eq!((merged.context_window, merged.wire.efforts.len()), (Some(2000), 3));
    assert_eq!(merged.wire.strip_parameters, ["seed"]);
}

#[test]
fn bom_and_crlf_are_ignored() {
    let windows_profile =
        Profile::parse("gateway.toml", &format!("\u{feff}{}", GATEWAY_TOML.replace('\n', "\r\n"))).unwrap();
    assert_eq!(windows_profile.version, parse_gateway_profile().version);
    assert_eq!(
        resolve_default_rules(&windows_profile, "team/x-big"),
        resolve_default_rules(&parse_gateway_profile(), "team/x-big")
    );
    assert_ne!(
        Profile::parse("gateway.toml", &GATEWAY_TOML.replace("100", "101")).unwrap().version,
        windows_profile.version
    );
}

#[test]
fn error_names_its_line_and_a_fix() {
    let cases = [
        ("late_sistem = 'refused'", 1, "did you mean `late_system`?"),
        ("\nextend = 'kimi'", 2, "did you mean `extends`?"),
        ("\nextends = 'lama-cpp'", 2, "did you mean `llama-cpp`?"),
        ("[cache]\n\nminimun = 3", 3, "did you mean `minimum`?"),
        ("[reasoning]\nchat = 'Restore'", 2, "did you mean `restore`?"),
        ("dialects = [\n'chat',\n'response']", 3, "did you mean `responses`?"),
        ("[[model]]\nmatches = ['a']", 2, "did you mean `match`?"),
        ("[[model]]\nmatch = ['a']\n[model.wire]\nno_prefil = true", 4, "did you mean `no_prefill`?"),
        ("[[model]]\nmatch = ['a']\ncache.model = 'entry'", 3, "did you mean `entries`?"),
        ("[[model]]\nmatch = ['a']\nunset = ['cache.mark']", 3, "did you mean `cache.marks`?"),
        ("\n[[model]]\ncontext_window = 1", 2, "missing field `match`"),
        ("[[model]]\nmatch = []", 2, "at least one glob"),
        ("[[model]]\nmatch = ['a[']", 2, "invalid glob"),
        ("\n[model]\nmatch = ['a']", 2, "expected a sequence"),
        ("[[refusal]]\nmeans = 'overflows'\npatterns = []", 2, "did you mean `overflow`?"),
        ("[[refusal]]\nmeans = 'overflow'\npattern = ['a']", 3, "did you mean `patterns`?"),
        ("[[refusal]]\nmeans = 'overflow'\npatterns = ['a',\n'(']", 4, "unclosed group"),
        ("[[refusal]]\nmeans = 'refuses-parameter'\npatterns = ['a']", 3, "needs a group `name`"),
        ("[wire]\nstrip_parameters = ['seed',\n'tool_choice']", 3, "`tool_choice` can't be stripped"),
        ("[[model]]\nmatch = ['a']\nwire.strip_while_reasoning = ['logprobs']", 3, "`logprobs` can't be stripped"),
        ("wire.strip_parameters = ['text.verbosity',\n'text.format']", 2, "`text.format` can't be stripped"),
        ("wire.strip_message_keys = ['content']", 1, "`content` can't be stripped"),
        ("\ncache.block = 0", 2, "one or more"),
        ("\ncache.minimum = -1", 2, "invalid value"),
        ("\ncache = []", 2, "must be a table"),
        ("\ncache.marks.limit = 2", 2, "missing field `style`"),
        ("\nprices.read = nan", 2, "zero or more"),
        ("\ndialects = []", 2, "at least one dialect"),
        ("\naffinity.header = 'a b'", 2, "HTTP header"),
        ("\nbase_url = 'gateway.example/v1'", 2, "must be a URL"),
        ("\nchecked = 'soon'", 2, "must be a date"),
        ("\n[cache", 2, "unclosed table"),
    ];
    for (text, line, expected_text) in cases {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let error = Profile::parse("mine.toml", &text).unwrap_err().to_string();
            assert!(error.contains(&format!("mine.toml:{line}:")) && error.contains(expected_text), "{text}\n{error}");
        }
    }
}

#[test]
fn error_contains_no_terminal_escape() {
    for text in ["\"\\u001b[2J\" = 1", "late_system = \"\\u001b[2J\"", "cache.block = \"\\u001b[2J\"", "\u{1b}[2J"] {
        assert!(!Profile::parse("\u{1b}[2J.toml", text).unwrap_err().to_string().contains('\u{1b}'), "{text:?}");
    }
}

#[test]
fn prices_can_be_overridden_by_model() {
    let input = |dollars| PriceOverride { input: Some(dollars), ..PriceOverride::default() };
    let anthropic = load_builtin("anthropic");
    let profile = anthropic.with_prices([("*", input(1.0)), ("*OPUS*", input(9.0))]).unwrap();
    let profile_prices = &resolve_default_rules(&anthropic, "claude-opus-5").prices;
    assert_eq!(
        resolve_default_rules(&profile, "claude-opus-5").prices,
        PriceRules { input: Some(9.0), ..profile_prices.clone() }
    );
    assert_eq!(resolve_default_rules(&profile, "other").prices.input, Some(1.0));
    assert!(anthropic.with_prices([("*", input(f64::NAN))]).is_err());
    assert!(anthropic.with_prices([("[", input(1.0))]).is_err());
}

#[test]
fn rules_cache_is_bounded() {
    let profile = parse_gateway_profile();
    assert!(Arc::ptr_eq(&resolve_default_rules(&profile, "a"), &resolve_default_rules(&profile, "a")));
    let fingerprints: BTreeSet<_> = (0..MAX_CACHED_RULES + 9)
        .map(|index| resolve_default_rules(&profile, &index.to_string()).fingerprint)
        .collect();
    assert_eq!(fingerprints.len(), 1);
    assert!(profile.rules_cache.read().len() <= MAX_CACHED_RULES);
}

#[test]
fn each_constraint_changes_the_rules() {
    let resolve_with = |profile, model, constraint| {
        let amended = load_builtin(profile).resolve_rules(model, &BTreeSet::from([constraint]));
        assert_ne!(amended.fingerprint, resolve_default_rules(&load_builtin(profile), model).fingerprint);
        amended
    };
    let restoring = &resolve_with("generic", "m", LearnedConstraint::NeedsReasoning).reasoning;
    assert_eq!((restoring.chat, restoring.required), (ReasoningPolicy::Restore, ReasoningRequirement::Always));
    let stripping = &resolve_with("deepseek", "m", LearnedConstraint::RefusesReasoning).reasoning;
    assert_eq!((stripping.chat, stripping.required), (ReasoningPolicy::Strip, ReasoningRequirement::Never));
    assert_eq!(resolve_with("gemini", "m", LearnedConstraint::RefusesReasoning).reasoning.signature_filler, None);

    let without_cache_key = resolve_with("openai", "m", LearnedConstraint::RefusesParameter("prompt_cache_key".into()));
    assert!(
        without_cache_key.affinity.field.is_none() && without_cache_key.wire.strip_parameters == ["prompt_cache_key"]
    );
    let rename_to_max_tokens =
        LearnedConstraint::RenamesParameter { from: "max_completion_tokens".into(), to: "max_tokens".into() };
    let renames = &resolve_with("openai", "m", rename_to_max_tokens).wire.rename_parameters;
    assert_eq!(Vec::from_iter(renames.keys()), ["max_completion_tokens"]);

    assert_eq!(
        resolve_with("generic", "m", LearnedConstraint::RefusesMessageKey("name".into())).wire.strip_message_keys,
        ["name"]
    );
    assert_eq!(
        resolve_with("generic", "m", LearnedConstraint::RefusesPart(MediaType::Image)).wire.unsupported_parts,
        [MediaType::Image]
    );
    assert!(resolve_with("generic", "m", LearnedConstraint::RefusesDeveloperRole).wire.no_developer_role);
    let without_late_system = resolve_with("kimi", "m", LearnedConstraint::RefusesLateSystem);
    assert_eq!(
        (without_late_system.late_system, without_late_system.late_tools),
        (LateSystemSupport::Refused, LateToolSupport::None)
    );
    assert_eq!(resolve_with("litellm", "claude", LearnedConstraint::RefusesBreakpoints).cache.breakpoints, None);
    let chat = resolve_with("openai", "gpt-5.6", LearnedConstraint::RequiresDialect(Dialect::Chat));
    assert_eq!(chat.select_dialect(Dialect::Responses, true), Dialect::Chat);
}

#[test]
fn no_constraint_strips_a_contract_parameter() {
    let build_constraints = |name: &&str| {
        [
            LearnedConstraint::RefusesParameter(name.to_string()),
            LearnedConstraint::RenamesParameter { from: name.to_string(), to: "x".into() },
        ]
    };
    let constraints = CONTRACT_PARAMETERS
        .iter()
        .flat_map(build_constraints)
        .chain([LearnedConstraint::RefusesMessageKey("content".into())])
        .collect();
    assert_eq!(
        load_builtin(GENERIC_PROFILE).resolve_rules("m", &constraints),
        resolve_default_rules(&load_builtin(GENERIC_PROFILE), "m")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn corrupted_file_is_rejected_or_yields_rules(offset in 0..GATEWAY_TOML.len(), deleted_len in 0..12usize, inserted_text in "[\\[\\]{}=.\"\n1aé-]{0,3}") {
        let text = format!("{}{inserted_text}{}", &GATEWAY_TOML[..offset], &GATEWAY_TOML[GATEWAY_TOML.len().min(offset + deleted_len)..]);
        match Profile::parse("mine.toml", &text) {
            Ok(profile) => prop_assert!(!resolve_default_rules(&profile, "team/x-big").dialects.is_empty()),
            Err(error) => prop_assert!(error.to_string().contains("mine.toml:")),
        }
    }
}
