//! Settings from flags, environment variables and the config file, in that order of precedence.
//!
//! `options` declares the settings as the user gives them. `settings`, `routes` and `store` validate them and apply the
//! defaults.

mod endpoints;
mod error;
mod file;
mod keep_warm;
mod options;
mod route_checks;
mod route_queries;
mod routes;
mod settings;
mod simulation;
mod sources;
mod store;
mod tables;
#[cfg(test)]
pub(crate) mod tests;
mod upstream_arg;
mod url;
mod values;

pub use endpoints::Endpoint;
pub use error::ConfigError;
pub use keep_warm::{DollarAmount, KeepWarmSettings};
pub use options::{ProjectionArgs, ServeOptions};
pub use routes::{Route, Routes};
pub use settings::{AccessSettings, Limits, ServeArgs, ServerSettings, TlsFiles, UserCredential};
pub use sources::{load_profile, read_secret_from_env};
pub use store::{StoreArgs, StorePrecedence, parse_store_location};
pub use tables::Fallback;
pub use upstream_arg::UpstreamArg;
pub use url::BaseUrl;
pub use values::{
    ByteCount, ListenAddress, LogFormat, PositiveDuration, SECONDS_PER_DAY, Secret, TokenCount, TokenHash, parse_mode,
};
