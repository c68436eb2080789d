//! The values of `--upstream`.

use std::ffi::OsStr;
use std::str::FromStr;

use clap::builder::TypedValueParser;
use clap::parser::ValueSource;

use super::values::Secret;

/// One value of the flag or config key, or the comma-separated list in its environment variable.
#[derive(Clone, Debug)]
pub struct UpstreamArg(pub(super) Vec<NamedUrl>);

/// `[NAME=]URL`. `BaseUrl::parse` validates the URL later, because clap's errors would print any key in it.
#[derive(Clone, Debug)]
pub(super) struct NamedUrl {
    pub name: Option<String>,
    pub url: Secret,
}

impl UpstreamArg {
    fn parse_list(text: &str) -> Result<Self, &'static str> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for UpstreamArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(vec![text.parse()?]))
    }
}

impl FromStr for NamedUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, url) = match text.split_once('=') {
            Some((name, url)) if !name.contains(['/', '?', ':']) => (Some(name.trim().into()), url),
            _ => (None, text),
        };
        Ok(Self { name, url: url.parse().map_err(|_| "the URL is missing")? })
    }
}

/// Splits the environment variable at commas, because it cannot be repeated. A flag is split only if each
/// part has a name: in `NAME=URL,URL`, the second URL would otherwise become another route.
#[derive(Clone)]
pub(super) struct UpstreamArgParser;

impl TypedValueParser for UpstreamArgParser {
    type Value = UpstreamArg;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<UpstreamArg, clap::Error> {
        let parse_flag = |text: &str| match UpstreamArg::parse_list(text) {
            Ok(list) if list.0.iter().all(|part| part.name.is_some()) => Ok(list),
            _ => text.parse(),
        };
        parse_flag.parse_ref(command, arg, value)
    }

    fn parse_ref_(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
        source: ValueSource,
    ) -> Result<UpstreamArg, clap::Error> {
        match source {
            ValueSource::EnvVariable => UpstreamArg::parse_list.parse_ref(command, arg, value),
            _ => self.parse_ref(command, arg, value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equals_sign_in_a_query_is_not_a_name_separator() {
        assert_eq!("https://host.example/v1?api-version=1".parse::<NamedUrl>().unwrap().name, None);
        assert_eq!("a=https://host.example/v1?b=1".parse::<NamedUrl>().unwrap().name.unwrap(), "a");
    }
}
