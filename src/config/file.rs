//! Reads the config file.

use std::path::{Path, PathBuf};

use super::error::ConfigError;
use super::options::ServeOptions;
use super::sources::{is_profile_path, read_text_file};
use crate::profile::Diagnostic;

/// A key that contains one of these is assumed to have a secret value, even if the key is misspelled.
const SECRET_KEY_SUBSTRINGS: [&str; 4] = ["tok", "key", "pass", "secret"];

/// Parses the config file at `path` and resolves the relative paths in it. Returns empty options if `path` is `None`.
pub(super) fn read_config_file(path: Option<&Path>) -> Result<ServeOptions, ConfigError> {
    let Some(path) = path else { return Ok(ServeOptions::default()) };
    let text = read_text_file(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let mut options: ServeOptions = toml::from_str(text)
        .map_err(|error| Diagnostic::from(error).render(&path.to_string_lossy(), &mask_secrets(text)))?;

    let base_directory = path.parent().unwrap_or(Path::new(""));
    for path in [&mut options.data_dir, &mut options.tls_cert, &mut options.tls_key].into_iter().flatten() {
        *path = resolve_path(base_directory, path);
    }
    let profiles = options.route.iter_mut().map(|route| &mut route.profile).chain([&mut options.profile]);
    for profile in profiles.flatten().filter(|profile| is_profile_path(profile)) {
        *profile = resolve_path(base_directory, Path::new(profile)).to_string_lossy().into();
    }
    Ok(options)
}

/// Replaces each value that may be secret with asterisks, because a parse error quotes its line, also in the log. Byte
/// offsets are preserved, so the error's span stays valid.
fn mask_secrets(text: &str) -> String {
    text.split_inclusive('\n').map(mask_line).collect()
}

fn mask_line(line: &str) -> String {
    let Some((key, value)) = line.split_once('=') else { return line.into() };
    let has_secret_key = SECRET_KEY_SUBSTRINGS.iter().any(|substring| key.to_lowercase().contains(substring));
    let may_have_url_credentials = value.contains(['@', '?']);
    if !has_secret_key && !may_have_url_credentials {
        return line.into();
    }
    let masked_value = value.bytes().map(|byte| if byte.is_ascii_whitespace() { char::from(byte) } else { '*' });
    format!("{key}={}", masked_value.collect::<String>())
}

/// Resolves `path` against the home directory if it starts with `~`, and otherwise against `base_directory`.
fn resolve_path(base_directory: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(relative_path), Some(home_directory)) => home_directory.join(relative_path),
        _ => base_directory.join(path),
    }
}
