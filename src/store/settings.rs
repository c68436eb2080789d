//! The store's location, cache size and retention limits.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_CACHE_BYTES: u64 = 256 << 20;

#[derive(Clone, PartialEq, Eq)]
pub enum StoreLocation {
    /// The directory that contains the SQLite database.
    Directory(PathBuf),
    /// A `postgres://` URL, which may contain a password. `Display` and `Debug` omit the password.
    Postgres(String),
    Memory,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreSettings {
    pub location: StoreLocation,
    /// The maximum size of the session cache, in bytes.
    pub cache_bytes: u64,
    pub max_age: Option<Duration>,
    pub max_bytes: Option<u64>,
}

impl StoreSettings {
    /// Returns settings with the default cache size and no retention limits.
    pub fn with_location(location: StoreLocation) -> Self {
        Self { location, cache_bytes: DEFAULT_CACHE_BYTES, max_age: None, max_bytes: None }
    }
}

impl fmt::Display for StoreLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(directory) => directory.display().fmt(f),
            Self::Postgres(url) => f.write_str(&super::db::describe_url(url)),
            Self::Memory => f.write_str("memory"),
        }
    }
}

impl fmt::Debug for StoreLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
