//! Reads a client's own settings, and replaces some of them for one run. No file is written.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::child::{CommandLine, SpawnError};
use super::client::{Client, OverrideMethod};

/// The settings of a client, and its login file under `login`. They contain credentials, so there is no `Debug`.
pub(super) struct ClientSettings(Value);

impl ClientSettings {
    pub fn load(client: &Client, command_line: &CommandLine) -> anyhow::Result<Self> {
        let mut settings = json!({});
        // The client itself reports a file that is unreadable or invalid.
        for text in client.settings_files.iter().filter_map(|paths| read_first_path(paths)) {
            merge_values(&mut settings, toml::from_str(&text).unwrap_or(json!({})));
        }
        if !client.settings_arguments.is_empty() {
            merge_values(&mut settings, query_settings(command_line, &client.settings_arguments)?);
        }
        if let Some(OverrideMethod::Flags(flags)) = &client.overrides {
            for (_, assignment) in list_flag_values(&command_line.arguments, flags) {
                let Some((key, value)) = assignment.split_once('=') else { continue };
                // A value that is not TOML is a string.
                let parsed_value =
                    toml::from_str::<Value>(&format!("value = {value}")).map(|mut table| table["value"].take());
                merge_values(&mut settings, nest_value(key.trim(), parsed_value.unwrap_or(json!(value.trim()))));
            }
        }
        let login = read_first_path(&client.login_file).and_then(|text| serde_json::from_str(&text).ok());
        merge_values(&mut settings, nest_value("login", login.unwrap_or_default()));
        Ok(Self(settings))
    }

    pub fn get_value(&self, dotted_key: &str) -> &Value {
        dotted_key.split('.').fold(&self.0, |table, key| &table[key])
    }

    /// Whether `condition`, which is `$VARIABLE` or a dotted key, has a value.
    pub fn satisfies(&self, condition: &str) -> bool {
        match condition.strip_prefix('$') {
            Some(variable) => read_variable(variable).is_some(),
            None => !self.get_value(condition).is_null(),
        }
    }
}

impl OverrideMethod {
    /// Changes `command_line` so that the setting `dotted_key` is `value`.
    pub fn override_setting(
        &self,
        command_line: &mut CommandLine,
        dotted_key: &str,
        value: &str,
    ) -> anyhow::Result<()> {
        match self {
            Self::Flags(flags) => {
                // The flag follows the user's last one, because a subcommand's flags replace those before it.
                let index = list_flag_values(&command_line.arguments, flags).last().map_or(0, |(index, _)| index + 1);
                let assignment = format!("{dotted_key}={}", json!(value));
                command_line.arguments.splice(index..index, [flags[0].clone(), assignment].map(OsString::from));
            }
            Self::JsonVariable(variable) => {
                let text = command_line.variables.get(variable).cloned().or_else(|| read_variable(variable));
                let mut settings = serde_json::from_str(text.as_deref().unwrap_or("{}"))
                    .with_context(|| format!("{variable} must be JSON, without comments"))?;
                merge_values(&mut settings, nest_value(dotted_key, json!(value)));
                command_line.variables.insert(variable.clone(), settings.to_string());
            }
        }
        Ok(())
    }
}

/// Returns the value of an environment variable, unless it is blank.
pub(super) fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Returns the first file that matches one of `globs` and has `name` on a line that is not a comment.
pub(super) fn find_file_with_name(globs: &[String], name: &str) -> Option<PathBuf> {
    let has_name = |line: &str| line.contains(name) && !line.trim_start().starts_with('#');
    let candidates = globs.iter().flat_map(|glob| {
        let (directories, pattern) = split_base_directories(glob);
        directories
            .into_iter()
            .map(move |directory| Path::new(&glob::Pattern::escape(&directory.to_string_lossy())).join(pattern))
    });
    // A named pipe, as password managers create for `.env`, could block the read.
    candidates.flat_map(|pattern| glob::glob(&pattern.to_string_lossy())).flat_map(Iterator::flatten).find(|path| {
        path.is_file() && fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).lines().any(has_name))
    })
}

/// Reads the first of `paths` whose base directory is defined.
fn read_first_path(paths: &[String]) -> Option<String> {
    let resolve_path = |path: &String| {
        let (directories, relative_path) = split_base_directories(path);
        Some(directories.first()?.join(relative_path))
    };
    let text = fs::read_to_string(paths.iter().find_map(resolve_path)?).ok()?;
    Some(text.trim_start_matches('\u{feff}').into())
}

/// Splits a path of `clients.toml` into the directories that it is relative to, and the remainder.
fn split_base_directories(path: &str) -> (Vec<PathBuf>, &str) {
    match path.split_once('/') {
        Some(("", remainder)) => (vec!["/".into()], remainder),
        Some(("~", remainder)) => (Vec::from_iter(dirs::home_dir()), remainder),
        Some((variable, remainder)) if variable.starts_with('$') => {
            (Vec::from_iter(read_variable(&variable[1..]).map(PathBuf::from)), remainder)
        }
        _ => (env::current_dir().unwrap_or_default().ancestors().map(PathBuf::from).collect(), path),
    }
}

fn query_settings(command_line: &CommandLine, arguments: &[String]) -> anyhow::Result<Value> {
    let query = CommandLine { arguments: arguments.iter().map(OsString::from).collect(), ..command_line.clone() };
    let output = query.build_command().stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.map_err(|cause| SpawnError::new(&query, cause))?;
    let description = format!("`{} {}`", query.program.display(), arguments.join(" "));
    ensure!(output.status.success(), "{description} failed with {}", output.status);
    serde_json::from_slice(&output.stdout).with_context(|| format!("{description} did not print JSON"))
}

/// Lists the values of the flag with the spellings `flags`, each with the index of the argument that contains it.
fn list_flag_values<'a>(arguments: &'a [OsString], flags: &[String]) -> Vec<(usize, &'a str)> {
    let texts: Vec<_> = arguments
        .iter()
        .map(|argument| argument.to_str().unwrap_or_default())
        .take_while(|text| *text != "--")
        .collect();
    let find_value =
        |(index, text): (usize, &&'a str)| match flags.iter().find_map(|flag| text.strip_prefix(flag.as_str()))? {
            "" => Some((index + 1, *texts.get(index + 1)?)),
            attached_value => Some((index, attached_value.trim_start_matches('='))),
        };
    texts.iter().enumerate().filter_map(find_value).collect()
}

fn nest_value(dotted_key: &str, value: Value) -> Value {
    dotted_key.rsplit('.').fold(value, |value, key| json!({ key: value }))
}

/// Merges objects recursively. Any other value in `source` replaces the one in `target`.
fn merge_values(target: &mut Value, source: Value) {
    match (target, source) {
        (Value::Object(target), Value::Object(source)) => {
            for (key, value) in source {
                merge_values(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (target, source) => *target = source,
    }
}
