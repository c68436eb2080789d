//! The validated settings of `serve`, with defaults applied.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::{GB, MB};
use http::HeaderName;

use super::error::ConfigError;
use super::file::read_config_file;
use super::keep_warm::KeepWarmSettings;
use super::options::ServeOptions;
use super::routes::Routes;
use super::sources::read_secret_from_env;
use super::store::StoreArgs;
use super::url::parse_allowed_host;
use super::values::{ByteCount, ListenAddress, LogFormat, PositiveDuration, TokenHash};
use crate::store;
use crate::text::VolatilePatterns;

const DEFAULT_PORT: u16 = 8484;
const DEFAULT_ADMIN_PORT: u16 = 8485;
const DEFAULT_MAX_BODY_BYTES: u64 = 64 * MB;
const DEFAULT_MAX_MESSAGES: usize = 100_000;
const DEFAULT_MAX_CONNECTIONS: usize = 10_000;
const DEFAULT_MAX_IN_FLIGHT_BYTES: u64 = GB;
const DEFAULT_HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_BODY_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub options: ServeOptions,
    #[command(flatten)]
    pub store: StoreArgs,
}

/// All settings of `serve`. A reload creates a new value, and a request keeps the value that it started with.
#[derive(Debug)]
pub struct ServerSettings {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub tls: Option<TlsFiles>,
    pub store: store::StoreSettings,
    /// Where a generated admin token is written, whichever store is used.
    pub data_directory: Option<PathBuf>,
    pub routes: Routes,
    pub access: AccessSettings,
    pub limits: Limits,
    /// `None` if keep-warm is off.
    pub keep_warm: Option<KeepWarmSettings>,
    pub volatile: VolatilePatterns,
    /// Texts that a client substitutes for a pruned tool result, in addition to the built-in ones.
    pub pruned_placeholders: Vec<String>,
    pub log_format: LogFormat,
    pub quiet: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Which clients may use the listeners, and how their tenant is identified.
#[derive(Debug)]
pub struct AccessSettings {
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
    pub tenant_header: Option<HeaderName>,
    /// `None` until `serve` has generated one, if `--admin-token` is not set.
    pub admin_token: Option<TokenHash>,
    pub users: Vec<UserCredential>,
    /// Whether `x-refrain-continue` is allowed. If `None`, it is allowed only for a tenant that is known to be one
    /// user.
    pub continue_by_id: Option<bool>,
}

#[derive(Debug)]
pub struct UserCredential {
    pub name: String,
    pub token: TokenHash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The maximum size of one body in bytes, before and after decompression.
    pub max_body_bytes: usize,
    pub max_messages: usize,
    pub max_connections: usize,
    /// The maximum total size in bytes of the request bodies in memory.
    pub max_in_flight_bytes: usize,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub drain_timeout: Duration,
}

impl ServeArgs {
    /// Returns `options`, with the config file's value for each one that is not set.
    pub fn merge_config_file(&self) -> Result<ServeOptions, ConfigError> {
        Ok(self.options.clone().merge(read_config_file(self.store.config.as_deref())?))
    }
}

impl ServerSettings {
    /// Builds the settings from `args`, and from the config file, profiles and keys that they refer to.
    pub fn load(args: &ServeArgs) -> Result<Self, ConfigError> {
        let options = args.merge_config_file()?;
        let resolve_address = |address: Option<ListenAddress>, default_port| {
            address.map_or((Ipv4Addr::LOCALHOST, default_port).into(), |address| address.0)
        };
        let tls = match (options.tls_cert.clone(), options.tls_key.clone()) {
            (Some(certificate), Some(key)) => Some(TlsFiles { certificate, key }),
            (None, None) => None,
            _ => return Err(ConfigError("TLS needs both --tls-cert and --tls-key".into())),
        };
        Ok(Self {
            listen: resolve_address(options.listen, DEFAULT_PORT),
            admin_listen: resolve_address(options.admin_listen, DEFAULT_ADMIN_PORT),
            tls,
            store: args.store.resolve_settings(&options)?,
            data_directory: args.store.resolve_data_directory(&options),
            routes: Routes::new(&options)?,
            access: AccessSettings::new(&options)?,
            limits: Limits::new(&options),
            keep_warm: KeepWarmSettings::from_options(&options),
            volatile: VolatilePatterns::new(&options.volatile, &options.volatile_tag)
                .map_err(|error| ConfigError(format!("--volatile: {error}")))?,
            pruned_placeholders: options.pruned_placeholder,
            log_format: options.log_format.unwrap_or_default(),
            quiet: options.quiet.unwrap_or(false),
        })
    }

    /// Lists the settings that differ in `new` and that are read only at startup.
    pub fn list_changes_needing_restart(&self, new: &Self) -> Vec<&'static str> {
        let changes = [
            ("listen", self.listen != new.listen),
            ("admin_listen", self.admin_listen != new.admin_listen),
            ("TLS on or off", self.tls.is_some() != new.tls.is_some()),
            ("the store's settings", self.store != new.store),
            ("max_connections", self.limits.max_connections != new.limits.max_connections),
            ("max_in_flight", self.limits.max_in_flight_bytes != new.limits.max_in_flight_bytes),
            ("the log's settings", (self.log_format, self.quiet) != (new.log_format, new.quiet)),
        ];
        changes.into_iter().filter_map(|(name, changed)| changed.then_some(name)).collect()
    }
}

impl AccessSettings {
    fn new(options: &ServeOptions) -> Result<Self, ConfigError> {
        let mut users: Vec<UserCredential> = Vec::new();
        for entry in &options.user {
            let secret = read_secret_from_env(&entry.token_env, &format!("the user {:?}", entry.name))?;
            let token = TokenHash::from_token(secret.expose());
            if let Some(other) = users.iter().find(|other| other.token == token) {
                return Err(ConfigError(format!(
                    "users {:?} and {:?} have the same token; set `token_env` to a different value for each `[[user]]`",
                    other.name, entry.name
                )));
            }
            users.push(UserCredential { name: entry.name.clone(), token });
        }
        let tenant_header = options.tenant_header.as_deref().map(|name| {
            let error = |_| ConfigError(format!("--tenant-header: {name:?} is not a valid header name"));
            name.trim().parse().map_err(error)
        });
        Ok(Self {
            allowed_hosts: options.allow_host.iter().map(|host| parse_allowed_host(host)).collect::<Result<_, _>>()?,
            allowed_origins: options
                .allow_origin
                .iter()
                .map(|origin| origin.trim().trim_end_matches('/').into())
                .collect(),
            tenant_header: tenant_header.transpose()?,
            admin_token: options.admin_token.as_ref().map(|token| TokenHash::from_token(token.expose())),
            users,
            continue_by_id: options.continue_by_id,
        })
    }
}

impl Limits {
    fn new(options: &ServeOptions) -> Self {
        let resolve_bytes =
            |size: Option<ByteCount>, default| size.map_or(default, |size| size.0).min(isize::MAX as u64) as usize;
        let resolve_timeout = |timeout: Option<PositiveDuration>, default| timeout.map_or(default, |timeout| timeout.0);
        Self {
            max_body_bytes: resolve_bytes(options.max_body, DEFAULT_MAX_BODY_BYTES),
            max_messages: options.max_messages.map_or(DEFAULT_MAX_MESSAGES, |count| count.get()),
            max_connections: options.max_connections.map_or(DEFAULT_MAX_CONNECTIONS, |count| count.get()),
            max_in_flight_bytes: resolve_bytes(options.max_in_flight, DEFAULT_MAX_IN_FLIGHT_BYTES),
            header_timeout: resolve_timeout(options.header_timeout, DEFAULT_HEADER_TIMEOUT),
            body_timeout: resolve_timeout(options.body_timeout, DEFAULT_BODY_TIMEOUT),
            drain_timeout: resolve_timeout(options.drain_timeout, DEFAULT_DRAIN_TIMEOUT),
        }
    }
}
