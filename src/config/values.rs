//! The value types of settings. Each has the same syntax in a flag and in the config file.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, de};

use super::upstream_arg::UpstreamArg;
use crate::transcript::Mode;

pub const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
/// Longer durations are clamped, so that adding one to an `Instant` cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * SECONDS_PER_DAY);

pub fn parse_mode(text: &str) -> Result<Mode, &'static str> {
    text.trim().parse().map_err(|_| "expected `observe`, `faithful` or `economy`")
}

pub(super) fn deserialize_mode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Mode>, D::Error> {
    parse_mode(&String::deserialize(deserializer)?).map(Some).map_err(de::Error::custom)
}

/// Deserializes a TOML array, or a single value as an array of one.
pub(super) fn deserialize_one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let values = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => values,
        value => vec![value],
    };
    Vec::deserialize(values.into_deserializer()).map_err(|error: toml::de::Error| de::Error::custom(error.message()))
}

/// Deserializes a TOML string or number with the parser of the corresponding flag.
fn deserialize_from_str<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse().map_err(de::Error::custom)
}

macro_rules! impl_deserialize_from_str {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_from_str(deserializer)
            }
        }
    )*};
}

impl_deserialize_from_str!(
    ByteCount,
    PositiveDuration,
    TokenCount,
    ListenAddress,
    LogFormat,
    Secret,
    UpstreamArg,
    PriceValue
);

/// A number of bytes, such as `64MB` or `1 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteCount(pub u64);

impl FromStr for ByteCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse().map(|size: bytesize::ByteSize| Self(size.0)).map_err(|_| "expected a size, such as 64MB")
    }
}

/// A duration above zero, such as `90` (seconds), `500ms` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PositiveDuration(pub Duration);

impl FromStr for PositiveDuration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
        match format!("{text}{unit}").parse::<jiff::SignedDuration>() {
            Ok(duration) if duration.is_positive() => Ok(Self(duration.unsigned_abs().min(MAX_DURATION))),
            _ => Err("expected a time above zero, such as 90s or 30m"),
        }
    }
}

/// A number of tokens, as in `120000`, `120,000` or `120k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount(pub u64);

impl FromStr for TokenCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().replace([',', '_'], "");
        let strip_unit = |suffix: [char; 2], scale| Some((text.strip_suffix(suffix)?, scale));
        let (digits, scale) = strip_unit(['k', 'K'], 1_000).or(strip_unit(['m', 'M'], 1_000_000)).unwrap_or((&text, 1));
        let count = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(scale));
        count.filter(|&count| count > 0).map(Self).ok_or("expected a whole number of tokens, such as 120k")
    }
}

/// A price in dollars, or a multiple of the input price.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PriceValue(pub f64);

impl FromStr for PriceValue {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = text.parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0);
        amount.map(Self).ok_or("expected a number, zero or more")
    }
}

/// An address to listen on. A port without a host means the IPv4 loopback address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Ok(port) = text.trim_start_matches(':').parse() {
            return Ok(Self((Ipv4Addr::LOCALHOST, port).into()));
        }
        let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        address.map(Self).ok_or("expected an address and port, such as 127.0.0.1:8484")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        clap::ValueEnum::from_str(text, true).map_err(|_| "expected `text` or `json`")
    }
}

/// A string that `Debug` redacts.
#[derive(Clone, Debug)]
pub struct Secret(SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    /// Trims whitespace, because a secret that was read from a file often ends in a newline.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("the value is empty"),
            secret => Ok(Self(secret.into())),
        }
    }
}

/// The hash of an access token. Equality is tested in constant time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TokenHash(blake3::Hash);

impl TokenHash {
    pub fn from_token(token: impl AsRef<[u8]>) -> Self {
        Self(blake3::hash(token.as_ref()))
    }
}

impl fmt::Debug for TokenHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_common_notations() {
        assert_eq!("5 gb".parse(), Ok(ByteCount(5_000_000_000)));
        assert_eq!("1MiB".parse(), Ok(ByteCount(1 << 20)));
        assert_eq!("90".parse(), Ok(PositiveDuration(Duration::from_secs(90))));
        assert_eq!("1H 30m".parse(), Ok(PositiveDuration(Duration::from_secs(5400))));
        assert_eq!("120K".parse(), Ok(TokenCount(120_000)));
        assert_eq!("120,000".parse(), Ok(TokenCount(120_000)));
        for address in ["9000", ":9000", "127.0.0.1:9000", "localhost:9000"] {
            assert_eq!(address.parse(), Ok(ListenAddress(([127, 0, 0, 1], 9000).into())), "{address}");
        }
    }

    #[test]
    fn rejects_invalid_values() {
        assert!("-5s".parse::<PositiveDuration>().is_err() && "0".parse::<PositiveDuration>().is_err());
        assert!("1.5k".parse::<TokenCount>().is_err() && "1k5".parse::<TokenCount>().is_err());
        assert!("lots".parse::<ByteCount>().is_err() && "nan".parse::<PriceValue>().is_err());
    }
}
