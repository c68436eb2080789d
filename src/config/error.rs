//! The error for invalid settings.

use crate::profile::ProfileError;

/// A message that names the invalid flag or key. It never contains a credential.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

impl From<ProfileError> for ConfigError {
    fn from(error: ProfileError) -> Self {
        Self(error.to_string())
    }
}
