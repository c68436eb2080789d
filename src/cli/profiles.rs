//! `refrain profiles`: lists the built-in profiles, shows a profile's rules for a model, validates a profile file,
//! and probes an upstream.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use clap::Subcommand;
use comfy_table::{Table, presets};
use serde::Serialize;

use super::probe::{self, ProbeArgs};
use crate::profile::{LoginRules, ModelRules, Profile, ProfileMetadata};

const EXAMPLES: &str = "\
Examples:
  refrain profiles list
  refrain profiles show anthropic --model claude-opus-4-7
  refrain profiles check gateway.toml
  refrain profiles probe http://localhost:8000 --model qwen3-32b --profile vllm";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ProfilesArgs {
    #[command(subcommand)]
    command: ProfilesCommand,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum ProfilesCommand {
    /// List the built-in profiles
    List,
    /// Print a profile's rules for a model, including inherited rules
    Show {
        /// The name of a built-in profile, or the path of a profile file
        #[arg(value_name = "NAME|FILE")]
        profile: String,
        /// The model [default: a model that the profile has no specific rules for]
        #[arg(long)]
        model: Option<String>,
    },
    /// Validate a profile file, and show any error with its line
    Check { file: PathBuf },
    /// Measure an upstream's rules with real requests, and print a profile for those that differ
    Probe(ProbeArgs),
}

pub async fn run(args: ProfilesArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    match args.command {
        ProfilesCommand::List => list_profiles(args.json, out),
        ProfilesCommand::Show { profile, model } => {
            show_profile(&*load_profile(&profile)?, model.as_deref(), args.json, out)
        }
        ProfilesCommand::Check { file } => check_profile(&file, args.json, out),
        ProfilesCommand::Probe(probe_args) => probe::run(probe_args, args.json, out).await,
    }
}

/// Loads the built-in profile `name`, or else the file `name`. A plain word that is neither is reported as an unknown name.
fn load_profile(name: &str) -> anyhow::Result<Arc<Profile>> {
    match Profile::require_builtin(name) {
        Err(_) if name.contains(['.', '/', '\\']) || Path::new(name).is_file() => {
            read_profile_file(name.as_ref()).map(Arc::new)
        }
        named => Ok(named?),
    }
}

fn read_profile_file(file: &Path) -> anyhow::Result<Profile> {
    let text = std::fs::read_to_string(file).with_context(|| format!("can't read {file:?}"))?;
    Ok(Profile::parse(&file.to_string_lossy(), &text)?)
}

#[derive(Serialize)]
struct ProfileSummary<'a> {
    name: &'a str,
    #[serde(flatten)]
    about: &'a ProfileMetadata,
    base_url: Option<&'a str>,
    key_header: Option<&'a str>,
    version: String,
}

impl<'a> From<&'a Profile> for ProfileSummary<'a> {
    fn from(profile: &'a Profile) -> Self {
        Self {
            name: &profile.name,
            about: &profile.metadata,
            base_url: profile.base_url.as_deref(),
            key_header: profile.key_header.as_deref(),
            version: profile.version.to_string(),
        }
    }
}

fn print_json(value: &impl Serialize, out: &mut dyn Write) -> anyhow::Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

fn list_profiles(json: bool, out: &mut dyn Write) -> anyhow::Result<()> {
    let profiles = Profile::list_builtins();
    if json {
        return print_json(&profiles.iter().map(|profile| ProfileSummary::from(&**profile)).collect::<Vec<_>>(), out);
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["NAME", "ROUTE", "FOR"]);
    for profile in &profiles {
        let route = profile.base_url.as_ref().map_or("-".into(), |_| format!("/{}/v1", profile.name));
        table.add_row([&profile.name, &route, &profile.metadata.description]);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 1));
    }
    Ok(writeln!(out, "{}", table.trim_fmt())?)
}

fn show_profile(profile: &Profile, model: Option<&str>, json: bool, out: &mut dyn Write) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct ProfileDetails<'a> {
        #[serde(flatten)]
        summary: ProfileSummary<'a>,
        model: Option<&'a str>,
        rules: &'a ModelRules,
    }

    let rules = profile.resolve_rules(model.unwrap_or_default(), &BTreeSet::new());
    if json {
        return print_json(&ProfileDetails { summary: profile.into(), model, rules: &rules }, out);
    }
    let ProfileMetadata { description, source, checked, .. } = &profile.metadata;
    let mut comments = vec![format!("{}: {description}", profile.name)];
    comments.extend(profile.base_url.iter().map(|url| format!("Base URL: {url}")));
    comments.extend(checked.iter().map(|date| format!("Checked: {date}")));
    comments.extend(source.iter().map(|url| format!("Source: {url}")));
    comments.push(match model {
        Some(model) => format!("The rules for {model}:"),
        None => "The rules for a model that it doesn't know (--model shows another's):".into(),
    });
    // The metadata is printed as TOML comments, so that the output is a valid profile file.
    for comment in comments {
        writeln!(out, "# {}", comment.replace(char::is_control, " "))?;
    }
    writeln!(out)?;
    if let Some(header) = &profile.key_header {
        writeln!(out, "key_header = {header:?}")?;
    }
    if profile.login != LoginRules::default() {
        writeln!(out, "login = {}", toml::Value::try_from(&profile.login)?)?;
    }
    Ok(write!(out, "{}", toml::to_string(&*rules)?)?)
}

fn check_profile(file: &Path, json: bool, out: &mut dyn Write) -> anyhow::Result<()> {
    match (read_profile_file(file), json) {
        (Ok(profile), false) => {
            let parent = profile.metadata.extends.unwrap_or_default();
            Ok(writeln!(out, "{file:?} is a valid profile that extends {parent}")?)
        }
        (Ok(profile), true) => {
            print_json(&serde_json::json!({ "valid": true, "profile": ProfileSummary::from(&profile) }), out)
        }
        (Err(error), false) => Err(error),
        (Err(error), true) => {
            print_json(&serde_json::json!({ "valid": false, "error": format!("{error:#}") }), out)?;
            Err(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use futures_util::FutureExt;
    use serde_json::Value;

    use super::*;

    #[derive(Parser)]
    struct TestCli {
        #[command(flatten)]
        args: ProfilesArgs,
    }

    fn run_profiles(arguments: &[&str]) -> (String, Result<(), String>) {
        let mut out = Vec::new();
        let result =
            run(TestCli::parse_from(["profiles"].iter().chain(arguments)).args, &mut out).now_or_never().unwrap();
        (String::from_utf8(out).unwrap(), result.map_err(|error| format!("{error:#}")))
    }

    fn run_and_parse_json(arguments: &[&str]) -> Value {
        serde_json::from_str(&run_profiles(arguments).0).unwrap()
    }

    #[test]
    fn list_has_every_built_in() {
        let (text, entries) = (run_profiles(&["list"]).0, run_and_parse_json(&["list", "--json"]));
        for (index, profile) in Profile::list_builtins().iter().enumerate() {
            assert!(text.lines().nth(index + 1).unwrap().starts_with(&format!("{} ", profile.name)), "{text}");
            assert_eq!(entries[index]["name"], profile.name);
        }
    }

    #[test]
    fn show_prints_the_rules_for_a_model() {
        let output = run_and_parse_json(&["show", "Anthropic", "--model", "claude-opus-4-7", "--json"]);
        assert_eq!(output["rules"]["cache"]["minimum"], 2048);
        assert!(run_profiles(&["show", "deepsek"]).1.unwrap_err().contains("did you mean `deepseek`?"));
    }

    #[test]
    fn output_of_show_parses_to_the_same_rules() {
        let model = "claude-opus-5-5\nlate_system = 1";
        for profile in Profile::list_builtins() {
            let copy =
                Profile::parse("copy.toml", &run_profiles(&["show", &profile.name, "--model", model]).0).unwrap();
            assert_eq!(copy.resolve_rules("any", &BTreeSet::new()), profile.resolve_rules(model, &BTreeSet::new()));
            assert_eq!((&copy.key_header, &copy.login), (&profile.key_header, &profile.login));
        }
    }

    #[test]
    fn check_accepts_a_valid_file_and_locates_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("mine.toml");
        let file = path.to_str().unwrap();
        assert!(run_profiles(&["check", file]).1.unwrap_err().contains("can't read"));

        std::fs::write(file, "\u{feff}extends = 'VLLM'\r\ncontext_window = 8192\r\n").unwrap();
        assert!(run_profiles(&["check", file]).0.ends_with("is a valid profile that extends vllm\n"));
        assert_eq!(run_and_parse_json(&["show", file, "--json"])["rules"]["context_window"], 8192);

        std::fs::write(file, "extends = 'vllm'\ncontext_widow = 8192\n").unwrap();
        assert!(run_profiles(&["check", file]).1.unwrap_err().contains("mine.toml:2:1"));
        assert_eq!(run_and_parse_json(&["check", file, "--json"])["valid"], false);
    }
}
