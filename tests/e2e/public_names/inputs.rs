//! The names that users write: commands, flags, environment variables, config keys, profile keys and API parameters.

use http::Method;
use regex::Regex;
use serde_json::Value;

use super::{assert_names, parse_expected_names};
use crate::support::{MockUpstream, Proxy, RequestBuilder, refrain_command, run_command};

const ADMIN_TOKEN: &str = "admin-token-for-public-names";

/// Adds the subcommands, flags and environment variables in the help of `command`, recursively.
fn collect_command_names(command: &[&str], names: &mut Vec<String>) {
    let help = run_command(refrain_command().args(command).arg("--help")).assert_success();
    let prefix = [&["refrain"], command].concat().join(" ");
    let flag_pattern = Regex::new(r"(?m)^ {2,6}(?:(-\w), )?(--[\w-]+)").unwrap();
    for flag in flag_pattern.captures_iter(&help) {
        names.push(format!("{prefix} {}", &flag[2]));
        names.extend(flag.get(1).map(|short| format!("{prefix} {} {}", &flag[2], short.as_str())));
    }
    let variable_pattern = Regex::new(r"\[env:\s+(\w+)").unwrap();
    names.extend(variable_pattern.captures_iter(&help).map(|variable| format!("${}", &variable[1])));

    let Some((_, after_heading)) = help.split_once("\nCommands:\n") else { return };
    let command_list = after_heading.split("\n\n").next().unwrap();
    for subcommand in Regex::new(r"(?m)^  ([\w-]+)").unwrap().captures_iter(command_list) {
        if &subcommand[1] != "help" {
            collect_command_names(&[command, &[&subcommand[1]]].concat(), names);
        }
    }
}

#[test]
fn commands_flags_and_environment_variables() {
    let mut names = Vec::new();
    collect_command_names(&[], &mut names);
    assert_names("command_line", names);
}

#[test]
fn config_keys() {
    let tables = [("", ""), ("route.", "[[route]]"), ("user.", "[[user]]"), ("price.", "[[price]]")];
    let mut names = Vec::new();
    for (prefix, header) in tables {
        let error = toml::from_str::<refrain::config::ServeOptions>(&format!("{header}\nunknown = 1")).unwrap_err();
        names.extend(parse_expected_names(prefix, error.message()));
    }
    assert_names("config_keys", names);
}

/// Adds the dotted keys and the enum values that `schema` allows at `path`. `root` resolves references.
fn collect_schema_names(root: &Value, schema: &Value, path: &str, names: &mut Vec<String>) {
    if let Some(reference) = schema["$ref"].as_str() {
        collect_schema_names(root, root.pointer(reference.trim_start_matches('#')).unwrap(), path, names);
    }
    let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    names.extend(values.map(|value| format!("{path} = {value}")));
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let key_path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        // A `[[model]]` table repeats the top-level rules.
        if path != "model" || root["properties"].get(key).is_none() {
            collect_schema_names(root, property, &key_path, names);
            names.push(key_path);
        }
    }
    let alternatives = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    for subschema in alternatives.chain(schema.get("items")) {
        collect_schema_names(root, subschema, path, names);
    }
}

#[test]
fn profile_keys_and_values() {
    let schema = refrain::profile::generate_schema();
    let mut names = Vec::new();
    collect_schema_names(&schema, &schema, "", &mut names);
    assert_names("profile_keys", names);
}

#[test]
fn api_parameters() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--admin-token", ADMIN_TOKEN]).start();
    let mut names = Vec::new();
    for (method, path) in [
        (Method::GET, "/api/grep"),
        (Method::GET, "/api/search"),
        (Method::GET, "/api/sessions"),
        (Method::GET, "/api/sessions/last"),
        (Method::GET, "/api/sessions/last/explain"),
        (Method::GET, "/api/sessions/last/export"),
        (Method::GET, "/api/sessions/last/project"),
        (Method::POST, "/api/sessions"),
        (Method::POST, "/api/sessions/last/checkpoints"),
        (Method::POST, "/api/sessions/last/compact"),
        (Method::POST, "/api/sessions/last/fork"),
        (Method::POST, "/api/sessions/last/rewind"),
    ] {
        let has_json_body = method == Method::POST && path != "/api/sessions";
        let url = format!("{}{path}{}", proxy.admin_url, if has_json_body { "" } else { "?unknown=1" });
        let error =
            RequestBuilder::new(method.clone(), &url).bearer_token(ADMIN_TOKEN).json(r#"{"unknown":1}"#).send().json();
        names.extend(parse_expected_names(&format!("{method} {path} "), error["error"]["message"].as_str().unwrap()));
    }
    assert_names("api_parameters", names);
}
