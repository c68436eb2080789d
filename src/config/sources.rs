//! Reads the files and environment variables that settings refer to.

use std::path::Path;
use std::sync::Arc;

use super::error::ConfigError;
use super::values::Secret;
use crate::profile::Profile;

pub(super) fn read_text_file(path: &Path) -> Result<String, ConfigError> {
    std::fs::read_to_string(path).map_err(|error| ConfigError(format!("can't read {}: {error}", path.display())))
}

/// Whether `name_or_path` has a path separator or the extension `.toml`.
pub(super) fn is_profile_path(name_or_path: &str) -> bool {
    let extension = Path::new(name_or_path).extension();
    name_or_path.contains(['/', '\\']) || extension.is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

/// Loads the built-in profile named `name_or_path` or, if there is none, the profile file at that path.
pub fn load_profile(name_or_path: &str) -> Result<Arc<Profile>, ConfigError> {
    let path = Path::new(name_or_path);
    match Profile::require_builtin(name_or_path.trim()) {
        Err(_) if is_profile_path(name_or_path) || path.is_file() => {
            Ok(Profile::parse(name_or_path, &read_text_file(path)?)?.into())
        }
        built_in => Ok(built_in?),
    }
}

/// Reads the environment variable named `variable`. `owner` describes the setting that needs it, for the error message.
///
/// The error includes `variable` only if it looks like a variable name, because users sometimes put the key itself in
/// `key_env`.
pub fn read_secret_from_env(variable: &str, owner: &str) -> Result<Secret, ConfigError> {
    if let Ok(value) = std::env::var(variable)
        && let Ok(secret) = value.parse()
    {
        return Ok(secret);
    }
    let is_name = variable.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_');
    let variable = if is_name { variable } else { "that it names" };
    Err(ConfigError(format!("{owner} needs the environment variable {variable}, which is unset or empty")))
}
