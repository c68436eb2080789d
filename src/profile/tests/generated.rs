//! Checks the files that are generated from the code and the profiles. `REFRAIN_BLESS=1 cargo test` rewrites them.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;

const TABLE_START: &str = "<!-- generated from profiles/: start -->\n";
const TABLE_END: &str = "<!-- generated from profiles/: end -->\n";

fn resolve_path(file: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(file)
}

fn read_project_file(file: &str) -> String {
    file::normalize_text(&std::fs::read_to_string(resolve_path(file)).unwrap())
}

fn assert_up_to_date(file: &str, expected: &str) {
    if std::env::var_os("REFRAIN_BLESS").is_some() {
        std::fs::write(resolve_path(file), expected).unwrap();
    }
    assert!(read_project_file(file) == expected, "{file} is stale: run `REFRAIN_BLESS=1 cargo test --lib profile`");
}

#[test]
fn schema_file_is_up_to_date() {
    assert_up_to_date("profiles/schema.json", &format!("{:#}\n", generate_schema()));
}

#[test]
fn provider_tables_are_up_to_date() {
    let document = read_project_file("docs/providers.md");
    let (before, rest) = document.split_once(TABLE_START).unwrap();
    let (_, after) = rest.split_once(TABLE_END).unwrap();
    assert_up_to_date(
        "docs/providers.md",
        &[before, TABLE_START, &format_provider_tables(), TABLE_END, after].concat(),
    );
}

#[test]
fn manual_documents_every_key_and_value() {
    fn collect_names(schema: &Value, names: &mut Vec<String>) {
        let keys = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        let values = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
        names.extend(keys.cloned());
        names.extend(values.filter_map(Value::as_str).map(String::from));
        let members = schema.as_object().into_iter().flat_map(|object| object.values());
        for child in members.chain(schema.as_array().into_iter().flatten()) {
            collect_names(child, names);
        }
    }
    let (document, mut missing) = (read_project_file("docs/profiles.md"), Vec::new());
    collect_names(&generate_schema(), &mut missing);
    assert!(missing.len() > 100);
    missing.retain(|name| {
        ![format!("`{name}`"), format!(".{name}`"), format!("[{name}]")].iter().any(|form| document.contains(form))
    });
    assert!(missing.is_empty(), "docs/profiles.md lacks {missing:?}");
}

#[test]
fn manual_examples_parse() {
    let document = read_project_file("docs/profiles.md");
    let examples: Vec<_> = document.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        Profile::parse("example.toml", example).unwrap_or_else(|error| panic!("{error}"));
    }
}

fn format_provider_tables() -> String {
    let mut source_table = String::from("\n| Profile | For | Upstream | Checked | Sources |\n|---|---|---|---|---|\n");
    let mut rule_table = String::from(
        "\n| Profile | Dialects | Cache | Read, write | Affinity | Reasoning in Chat | Late system |\n|---|---|---|---|---|---|---|\n",
    );
    for profile in Profile::list_builtins() {
        let (name, metadata) = (&profile.name, &profile.metadata);
        let sources: Vec<_> =
            metadata.source.iter().zip(1..).map(|(url, number)| format!("[{number}]({url})")).collect();
        source_table += &format_row([
            format!("[`{name}`](../profiles/{name}.toml)"),
            metadata.description.clone(),
            profile.base_url.as_ref().map_or("yours".into(), |url| format!("`{url}`")),
            metadata.checked.unwrap().to_string(),
            sources.join(" "),
        ]);
        let rules = resolve_default_rules(&profile, "");
        let affinity = rules.affinity.field.as_ref().or(rules.affinity.header.as_ref());
        rule_table += &format_row([
            format!("`{name}`"),
            rules.dialects.iter().map(serialize_variant).collect::<Vec<_>>().join(", "),
            format_cache_rules(&rules.cache),
            format!("{}, {}", rules.prices.read, rules.prices.write),
            affinity.map_or("-".into(), |name| format!("`{name}`")),
            if rules.dialects.contains(&Dialect::Chat) { serialize_variant(rules.reasoning.chat) } else { "-".into() },
            serialize_variant(rules.late_system),
        ]);
    }
    format!("{source_table}\n## Rules for a model that the profile doesn't know\n{rule_table}\n")
}

fn format_row<const N: usize>(cells: [String; N]) -> String {
    format!("| {} |\n", cells.join(" | "))
}

fn serialize_variant(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap().into()
}

fn format_cache_rules(cache: &CacheRules) -> String {
    let properties = [
        Some(serialize_variant(cache.model)),
        cache.breakpoints.as_ref().map(|rules| format!("{} marks", rules.limit)),
        (cache.min_tokens > 0).then(|| format!("from {} tokens", cache.min_tokens)),
        (cache.block_tokens > 1).then(|| format!("blocks of {}", cache.block_tokens)),
        cache.ttl_seconds.map(|seconds| format!("{} min", seconds / 60)),
    ];
    properties.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
