//! The settings as the user gives them. Each field declares a flag, an environment variable and a config file key.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use serde::Deserialize;

use super::keep_warm::DollarAmount;
use super::tables::{PriceEntry, RouteEntry, UserEntry};
use super::upstream_arg::{UpstreamArg, UpstreamArgParser};
use super::values::{
    ByteCount, ListenAddress, LogFormat, PositiveDuration, Secret, TokenCount, deserialize_mode,
    deserialize_one_or_many, parse_mode,
};
use crate::transcript::Mode;

/// Declares `ServeOptions` with the fields of all three sections, in the order of `--help`, and `ProjectionArgs` with
/// those of the `projection` section. `ServeOptions` repeats those fields instead of flattening `ProjectionArgs`,
/// because `serde(flatten)` disables `deny_unknown_fields` and the line numbers in errors.
///
/// The structs have no doc comments, because clap would make them the summary of a command.
macro_rules! declare_options {
    (server { $($server:tt)* } projection { $($projection:tt)* } operation { $($operation:tt)* }) => {
        declare_options!(@options $($server)* $($projection)* $($operation)*);
        declare_options!(@projection $($projection)*);
    };
    (@options $($(#[$attribute:meta])* $visibility:vis $field:ident: $container:ident<$item:ty>,)*) => {
        #[derive(Clone, Debug, Default, clap::Args, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct ServeOptions { $($(#[$attribute])* $visibility $field: $container<$item>,)* }

        impl ServeOptions {
            /// Fills each field that is `None` or empty from `fallback`.
            pub(super) fn merge(self, fallback: Self) -> Self {
                Self { $($field: if self.$field.iter().len() > 0 { self.$field } else { fallback.$field },)* }
            }
        }
    };
    (@projection $($(#[$attribute:meta])* $visibility:vis $field:ident: $container:ident<$item:ty>,)*) => {
        #[derive(Clone, Debug, Default, clap::Args, Deserialize)]
        pub struct ProjectionArgs { $($(#[$attribute])* $visibility $field: $container<$item>,)* }

        impl From<ServeOptions> for ProjectionArgs {
            fn from(options: ServeOptions) -> Self {
                Self { $($field: options.$field,)* }
            }
        }

        impl From<ProjectionArgs> for ServeOptions {
            fn from(args: ProjectionArgs) -> Self {
                Self { $($field: args.$field,)* ..Self::default() }
            }
        }
    };
}

declare_options! {
    server {
        /// An upstream to serve: alone at /v1, or with a NAME at /NAME/v1 beside the built-in routes; repeat for a pool
        #[arg(long, env = "REFRAIN_UPSTREAM", help_heading = "Routes")]
        #[arg(value_name = "[NAME=]URL", value_parser = UpstreamArgParser, hide_env_values = true)]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub upstream: Vec<UpstreamArg>,
        /// The profile of the upstream's rules [default: chosen by route name or host, otherwise generic]
        #[arg(long, env = "REFRAIN_PROFILE", help_heading = "Routes", value_name = "NAME|FILE")]
        pub profile: Option<String>,
        /// How much to repair: observe, faithful or economy [default: faithful]
        #[arg(long, env = "REFRAIN_MODE", help_heading = "Routes", value_name = "MODE", value_parser = parse_mode)]
        #[serde(deserialize_with = "deserialize_mode")]
        pub mode: Option<Mode>,
        /// Serve each hosted provider at /NAME/v1 [default: true, unless --upstream has no NAME]
        #[arg(long, env = "REFRAIN_BUILTIN_ROUTES", help_heading = "Routes")]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub builtin_routes: Option<bool>,
        /// Once users are configured, require a token on routes that add no operator's key too [default: true]
        #[arg(long, env = "REFRAIN_REQUIRE_TOKEN", help_heading = "Routes")]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub require_token: Option<bool>,

        /// The address that agents connect to [default: 127.0.0.1:8484]
        #[arg(long, env = "REFRAIN_LISTEN", help_heading = "Listeners", value_name = "ADDR")]
        pub listen: Option<ListenAddress>,
        /// The address that serves metrics, health checks, the API and the pages [default: 127.0.0.1:8485]
        #[arg(long, env = "REFRAIN_ADMIN_LISTEN", help_heading = "Listeners", value_name = "ADDR")]
        pub admin_listen: Option<ListenAddress>,
        /// Serve TLS on both listeners, with this PEM certificate chain
        #[arg(long, env = "REFRAIN_TLS_CERT", help_heading = "Listeners", value_name = "FILE")]
        pub tls_cert: Option<PathBuf>,
        /// The certificate's PEM private key
        #[arg(long, env = "REFRAIN_TLS_KEY", help_heading = "Listeners", value_name = "FILE")]
        pub tls_key: Option<PathBuf>,

        /// Delete sessions that are unused for this many days; 0 means no limit [default: 14]
        #[arg(long, env = "REFRAIN_RETENTION_DAYS", help_heading = "Store", value_name = "DAYS")]
        pub retention_days: Option<u32>,
        /// Delete the oldest sessions when the store exceeds this size; 0 means no limit [default: 5GB]
        #[arg(long, env = "REFRAIN_RETENTION_SIZE", help_heading = "Store", value_name = "SIZE")]
        pub retention_size: Option<ByteCount>,
        /// The size of the in-memory cache of recent sessions [default: 256MB]
        #[arg(long, env = "REFRAIN_CACHE_SIZE", help_heading = "Store", value_name = "SIZE")]
        pub cache_size: Option<ByteCount>,
    }

    // The flags that change a projection, apart from `--profile` and `--mode`, whose defaults differ in `replay`.
    projection {
        /// A pattern for a value in the system prompt that changes without changing the instructions
        #[arg(long, env = "REFRAIN_VOLATILE", help_heading = "Repairs", value_name = "REGEX")]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub volatile: Vec<String>,
        /// A tag whose whole block is volatile, such as env for <env>…</env>
        #[arg(long, env = "REFRAIN_VOLATILE_TAG", help_heading = "Repairs")]
        #[arg(value_name = "NAME", value_delimiter = ',')]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub volatile_tag: Vec<String>,
        /// The text that your agent substitutes for a tool result that it prunes
        #[arg(long, env = "REFRAIN_PRUNED_PLACEHOLDER", help_heading = "Repairs", value_name = "TEXT")]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub pruned_placeholder: Vec<String>,
        /// Move data that varies between requests to the end of the system prompt [default: true]
        #[arg(long, env = "REFRAIN_RELOCATE", help_heading = "Repairs")]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub relocate: Option<bool>,
        /// Summarise the older part of a conversation that grows past this size
        #[arg(long, env = "REFRAIN_COMPACT_AT", help_heading = "Repairs", value_name = "TOKENS")]
        pub compact_at: Option<TokenCount>,
        /// Summarise when the upstream reports that the prompt is too long [implied by --compact-at]
        #[arg(long, env = "REFRAIN_COMPACT_ON_OVERFLOW", help_heading = "Repairs")]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub compact_on_overflow: Option<bool>,
        /// The number of recent messages that a compaction keeps unchanged [default: 8]
        #[arg(long, env = "REFRAIN_KEEP_RECENT", help_heading = "Repairs", value_name = "N")]
        pub keep_recent: Option<usize>,
        /// Renew an idle conversation's cache entry before it expires; this spends money, and holds the key in memory
        #[arg(long, env = "REFRAIN_KEEP_WARM", help_heading = "Keep-warm")]
        #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub keep_warm: Option<bool>,
        /// The most that keep-warm pings may cost in one UTC day, for all users together [default: 5]
        #[arg(long, env = "REFRAIN_KEEP_WARM_BUDGET", help_heading = "Keep-warm", value_name = "DOLLARS")]
        pub keep_warm_budget: Option<DollarAmount>,
    }

    operation {
        /// An additional host name that a loopback listener accepts
        #[arg(long, env = "REFRAIN_ALLOW_HOST", help_heading = "Access", value_name = "HOST", value_delimiter = ',')]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub allow_host: Vec<String>,
        /// A web origin whose pages may use the listeners
        #[arg(long, env = "REFRAIN_ALLOW_ORIGIN", help_heading = "Access")]
        #[arg(value_name = "ORIGIN", value_delimiter = ',')]
        #[serde(deserialize_with = "deserialize_one_or_many")]
        pub allow_origin: Vec<String>,
        /// A header that identifies the user, set by a gateway that you trust
        #[arg(long, env = "REFRAIN_TENANT_HEADER", help_heading = "Access", value_name = "HEADER")]
        pub tenant_header: Option<String>,
        /// The token for the admin pages and API [default: generated into DATA_DIR/admin-token]
        #[arg(long, env = "REFRAIN_ADMIN_TOKEN", help_heading = "Access")]
        #[arg(value_name = "TOKEN", hide_env_values = true)]
        pub admin_token: Option<Secret>,
        /// Let a request continue a stored session by its id [default: true on loopback, and for known users]
        #[arg(long, env = "REFRAIN_CONTINUE_BY_ID", help_heading = "Access")]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub continue_by_id: Option<bool>,

        /// The maximum size of a request body, before and after decompression [default: 64MB]
        #[arg(long, env = "REFRAIN_MAX_BODY", help_heading = "Limits", value_name = "SIZE")]
        pub max_body: Option<ByteCount>,
        /// The maximum number of messages in one request [default: 100000]
        #[arg(long, env = "REFRAIN_MAX_MESSAGES", help_heading = "Limits", value_name = "N")]
        pub max_messages: Option<NonZeroUsize>,
        /// The maximum number of open client connections [default: 10000]
        #[arg(long, env = "REFRAIN_MAX_CONNECTIONS", help_heading = "Limits", value_name = "N")]
        pub max_connections: Option<NonZeroUsize>,
        /// The maximum total size of the request bodies in memory [default: 1GB]
        #[arg(long, env = "REFRAIN_MAX_IN_FLIGHT", help_heading = "Limits", value_name = "SIZE")]
        pub max_in_flight: Option<ByteCount>,
        /// How long a connection may take to send a request's headers [default: 2m]
        #[arg(long, env = "REFRAIN_HEADER_TIMEOUT", help_heading = "Limits", value_name = "TIME")]
        pub header_timeout: Option<PositiveDuration>,
        /// How long a client may take to send a body, or leave a response unread [default: 5m]
        #[arg(long, env = "REFRAIN_BODY_TIMEOUT", help_heading = "Limits", value_name = "TIME")]
        pub body_timeout: Option<PositiveDuration>,
        /// How long an upstream may send no data [default: 30m]
        #[arg(long, env = "REFRAIN_STALL_TIMEOUT", help_heading = "Limits", value_name = "TIME")]
        pub stall_timeout: Option<PositiveDuration>,
        /// How long open requests may take to finish at shutdown [default: 2m]
        #[arg(long, env = "REFRAIN_DRAIN_TIMEOUT", help_heading = "Limits", value_name = "TIME")]
        pub drain_timeout: Option<PositiveDuration>,

        /// The format of the log, which is written to standard error [default: text]
        #[arg(long, env = "REFRAIN_LOG_FORMAT", help_heading = "Log", value_name = "FORMAT", ignore_case = true)]
        pub log_format: Option<LogFormat>,
        /// Log only warnings and errors
        #[arg(long, env = "REFRAIN_QUIET", help_heading = "Log", short)]
        #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new())]
        pub quiet: Option<bool>,

        // These keys exist only in the config file. `StoreArgs` has the flags for `data_dir` and `store`.
        #[arg(skip)]
        pub(super) data_dir: Option<PathBuf>,
        #[arg(skip)]
        pub(super) store: Option<Secret>,
        #[arg(skip)]
        pub(super) route: Vec<RouteEntry>,
        #[arg(skip)]
        pub(super) user: Vec<UserEntry>,
        #[arg(skip)]
        pub(super) price: Vec<PriceEntry>,

        /// An already parsed alternative to `profile`, for callers in this process.
        #[arg(skip)]
        #[serde(skip)]
        pub parsed_profile: Option<std::sync::Arc<crate::profile::Profile>>,
    }
}
