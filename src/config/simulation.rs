//! Settings for running the pipeline without a listener or an upstream, as `replay` does.

use std::path::Path;
use std::sync::Arc;

use super::error::ConfigError;
use super::file::read_config_file;
use super::options::{ProjectionArgs, ServeOptions};
use super::settings::{ServeArgs, ServerSettings};
use super::store::StoreArgs;
use crate::profile::Profile;
use crate::transcript::Mode;

/// The URL of a route whose profile has none. The `invalid` domain never resolves, and nothing is sent to it.
const PLACEHOLDER_URL: &str = "http://upstream.invalid/v1";

impl ServerSettings {
    /// Builds settings with one route, at `/v1`, and a store in memory. Of the config file at
    /// `config_path`, only the prices and the keys of [`ProjectionArgs`] are used.
    pub fn for_simulation(
        profile: Arc<Profile>,
        mode: Mode,
        projection: ProjectionArgs,
        config_path: Option<&Path>,
    ) -> Result<Self, ConfigError> {
        let mut configured = ServeOptions::from(projection).merge(read_config_file(config_path)?);
        let url = profile.base_url.as_deref().unwrap_or(PLACEHOLDER_URL);
        let mut options = ServeOptions {
            upstream: vec![url.parse().map_err(|error| ConfigError(format!("the profile's `base_url`: {error}")))?],
            mode: Some(mode),
            price: std::mem::take(&mut configured.price),
            ..ServeOptions::from(ProjectionArgs::from(configured))
        };
        options.parsed_profile = Some(profile);
        options.store = Some("memory".parse().map_err(|error| ConfigError(format!("invalid store: {error}")))?);
        Self::load(&ServeArgs { options, store: StoreArgs::default() })
    }
}
