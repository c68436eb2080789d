//! The flags that select a store, and the store settings that result from them.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::{GB, MB};
use clap::{ArgMatches, Command};

use super::error::ConfigError;
use super::file::read_config_file;
use super::options::ServeOptions;
use super::values::{SECONDS_PER_DAY, Secret};
use crate::store::{self, StoreLocation};

const DEFAULT_RETENTION_DAYS: u32 = 14;
const DEFAULT_RETENTION_BYTES: u64 = 5 * GB;
const DEFAULT_CACHE_BYTES: u64 = 256 * MB;

// This is not a doc comment, because clap would make it the summary of every command that flattens the struct.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct StoreArgs {
    // This field comes first, because parsing the others removes their value sources from the matches.
    #[command(flatten)]
    pub precedence: StorePrecedence,
    /// The directory of the SQLite store and the admin token [default: refrain, in the platform's data directory]
    #[arg(long, global = true, env = "REFRAIN_DATA_DIR", help_heading = "Store", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A store other than SQLite: a postgres:// URL, or `memory` to write no conversation to disk
    #[arg(long, global = true, env = "REFRAIN_STORE", help_heading = "Store", value_name = "URL")]
    #[arg(hide_env_values = true)]
    pub store: Option<Secret>,
    /// A TOML file of settings, which flags and environment variables override
    #[arg(long, global = true, env = "REFRAIN_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// Which of `--store` and `--data-dir` applies if both are set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StorePrecedence {
    #[default]
    Store,
    /// `--data-dir` is on the command line, and the store comes from the environment.
    DataDir,
}

impl clap::FromArgMatches for StorePrecedence {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // `ValueSource` orders the command line above the environment.
        let prefers_data_dir = matches.value_source("data_dir") > matches.value_source("store");
        Ok(if prefers_data_dir { Self::DataDir } else { Self::Store })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// Declares no arguments: the value derives from those of [`StoreArgs`].
impl clap::Args for StorePrecedence {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl StoreArgs {
    /// Returns the settings of the store that `serve` would open with the same flags.
    pub fn load_settings(&self) -> Result<store::StoreSettings, ConfigError> {
        self.resolve_settings(&read_config_file(self.config.as_deref())?)
    }

    pub(super) fn resolve_settings(&self, options: &ServeOptions) -> Result<store::StoreSettings, ConfigError> {
        let retention_days = options.retention_days.unwrap_or(DEFAULT_RETENTION_DAYS);
        let retention_bytes = options.retention_size.map_or(DEFAULT_RETENTION_BYTES, |size| size.0);
        Ok(store::StoreSettings {
            location: self.resolve_location(options)?,
            cache_bytes: options.cache_size.map_or(DEFAULT_CACHE_BYTES, |size| size.0),
            max_age: (retention_days > 0).then(|| Duration::from_secs(u64::from(retention_days) * SECONDS_PER_DAY)),
            max_bytes: (retention_bytes > 0).then_some(retention_bytes),
        })
    }

    fn resolve_location(&self, options: &ServeOptions) -> Result<StoreLocation, ConfigError> {
        let store_arg = if self.precedence == StorePrecedence::Store { self.store.as_ref() } else { None };
        for (store, data_dir) in [(store_arg, &self.data_dir), (options.store.as_ref(), &options.data_dir)] {
            if let Some(store) = store {
                return parse_store_location(store);
            }
            if let Some(directory) = data_dir {
                return Ok(StoreLocation::Directory(directory.clone()));
            }
        }
        self.resolve_data_directory(options)
            .map(StoreLocation::Directory)
            .ok_or_else(|| ConfigError("this user account has no data directory; set one with --data-dir".into()))
    }

    /// Returns `--data-dir`, or else the platform's default, which some user accounts lack.
    pub(super) fn resolve_data_directory(&self, options: &ServeOptions) -> Option<PathBuf> {
        let configured_directory = self.data_dir.as_ref().or(options.data_dir.as_ref());
        configured_directory.cloned().or_else(|| Some(dirs::data_local_dir()?.join("refrain")))
    }
}

/// Parses the value of `--store`.
pub fn parse_store_location(store: &Secret) -> Result<StoreLocation, ConfigError> {
    let text = store.expose();
    match text.split_once("://").map(|(scheme, remainder)| (scheme.to_ascii_lowercase(), remainder)) {
        Some((scheme, remainder)) if scheme == "postgres" || scheme == "postgresql" => {
            Ok(StoreLocation::Postgres(format!("{scheme}://{remainder}")))
        }
        None if text.eq_ignore_ascii_case("memory") => Ok(StoreLocation::Memory),
        _ => Err(ConfigError("--store takes `memory` or a postgres:// URL; for a directory, use --data-dir".into())),
    }
}
