//! The parameters of the operations. Each field declares both a flag and an HTTP parameter.

use std::num::NonZeroUsize;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use regex::RegexBuilder;
use serde::Deserialize;

use super::ServiceError;
use crate::session::{GrepQuery, Overrides};
use crate::transcript::Mode;

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct ListParams {
    /// List only sessions that have this text in their title, model, route, profile or id
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,
    /// The maximum number of sessions to list [default: 50, or all as JSON]
    #[arg(long, short = 'n', value_name = "N")]
    pub limit: Option<u32>,
    /// The number of sessions to skip
    #[arg(long, value_name = "N")]
    pub offset: Option<u32>,
}

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct BranchParams {
    /// A message id, checkpoint id or checkpoint label [default: the end of the current branch]
    #[arg(long, value_name = "MESSAGE")]
    pub at: Option<String>,
}

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct CheckpointParams {
    /// The message [default: the end of the current branch]
    #[arg(long, value_name = "MESSAGE")]
    pub at: Option<String>,
    /// Any text, such as a commit hash, which `rewind` prints
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
}

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct CompactParams {
    /// The number of recent messages to keep unchanged [default: the proxy's --keep-recent]
    #[arg(long, value_name = "N")]
    pub keep_recent: Option<usize>,
}

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct ProjectParams {
    /// The profile of the upstream's rules [default: the session's]
    #[arg(long, value_name = "NAME|FILE")]
    pub profile: Option<String>,
    /// The model [default: the session's]
    #[arg(long)]
    pub model: Option<String>,
    /// The number of summarised messages that are still sent after a summary
    #[arg(long, value_name = "N")]
    pub keep_recent: Option<usize>,
    /// observe, faithful or economy [default: the session's]
    #[arg(long, value_parser = crate::config::parse_mode)]
    pub mode: Option<Mode>,
    /// Rebuild what the session's Nth request sent, counted from 1
    #[arg(long, value_name = "N")]
    pub turn: Option<NonZeroUsize>,
}

#[derive(Clone, Debug, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
#[group(skip)]
pub struct GrepParams {
    /// A regular expression, matched against each line
    pub pattern: String,
    /// The session to search [default: all]
    #[arg(value_name = "ID")]
    pub session: Option<String>,
    /// Ignore letter case
    #[arg(long, short)]
    #[serde(default)]
    pub ignore_case: bool,
    /// Treat the pattern as literal text
    #[arg(long, short = 'F')]
    #[serde(default)]
    pub fixed_strings: bool,
    /// Search only messages of a recent period, such as 2h or 3d, or since a time such as 2027-01-04T09:00Z
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Lines to show around a match
    #[arg(long, short = 'C', value_name = "N")]
    pub context: Option<usize>,
    /// Lines to show before a match
    #[arg(long, short = 'B', value_name = "N")]
    pub before_context: Option<usize>,
    /// Lines to show after a match
    #[arg(long, short = 'A', value_name = "N")]
    pub after_context: Option<usize>,
    /// Stop after this many matching texts
    #[arg(long, short = 'm', value_name = "N")]
    pub limit: Option<usize>,
}

impl ProjectParams {
    pub(super) fn to_overrides(&self) -> Result<Overrides, ServiceError> {
        if self.turn.is_some() && (self.model.is_some() || self.keep_recent.is_some() || self.mode.is_some()) {
            let message = "a past turn is rebuilt as it was sent, so turn excludes model, mode and keep-recent";
            return Err(ServiceError::InvalidParameter(message.into()));
        }
        Ok(Overrides { model: self.model.clone(), keep_recent: self.keep_recent, mode: self.mode })
    }
}

impl GrepParams {
    pub(super) fn compile_query(&self, now: Timestamp) -> Result<GrepQuery, ServiceError> {
        let source = if self.fixed_strings { &regex::escape(&self.pattern) } else { &self.pattern };
        let regex = RegexBuilder::new(source).case_insensitive(self.ignore_case).build();
        Ok(GrepQuery {
            regex: regex.map_err(|error| ServiceError::InvalidParameter(error.to_string()))?,
            since: self.since.as_deref().map(|text| parse_since(text.trim(), now)).transpose()?,
            lines_before: self.before_context.or(self.context).unwrap_or(0),
            lines_after: self.after_context.or(self.context).unwrap_or(0),
        })
    }
}

/// Parses `text` as a timestamp, as a date and time in the system time zone, or as a span before `now`.
pub(super) fn parse_since(text: &str, now: Timestamp) -> Result<Timestamp, ServiceError> {
    if let Ok(timestamp) = text.parse() {
        return Ok(timestamp);
    }
    if let Ok(local_time) = text.parse::<DateTime>()
        && let Ok(zoned_time) = local_time.to_zoned_datetime(TimeZone::system())
    {
        return Ok(zoned_time.timestamp());
    }
    if let Ok(span) = text.to_lowercase().parse::<Span>() {
        return Ok(now.to_zoned_datetime(TimeZone::UTC).saturating_sub(span.abs()).timestamp());
    }
    let message = format!("{text:?} is neither a span such as 2h or 3d, nor a time such as 2027-01-04T09:00Z");
    Err(ServiceError::InvalidParameter(message))
}

/// The tenant that owns an imported session.
pub enum ImportOwner<'a> {
    /// No tenant. `x-refrain-continue` can copy the session, on a loopback listener only.
    Unclaimed,
    /// The tenant of this API key.
    Key(&'a [u8]),
    /// The tenant that owns the session with this name.
    TenantOf(&'a str),
}

/// The numbers of the first and last request whose explanation includes diffs. By default, all do.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExplainParams {
    pub from: Option<usize>,
    pub to: Option<usize>,
}
