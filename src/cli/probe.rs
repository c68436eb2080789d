//! `refrain profiles probe`: states the cost of a probe, runs it, and prints the resulting profile.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};

use crate::accounting::Cost;
use crate::config::{PositiveDuration, Secret, ServeArgs, ServerSettings, read_secret_from_env};
use crate::probe::{MAX_INPUT_TOKENS, MAX_REQUEST_COUNT, OUTPUT_TOKEN_LIMIT, ProbeOptions, probe_upstream};
use crate::profile::{PriceRules, Profile};
use crate::telemetry::text::GroupedDigits;
use crate::transcript::{CacheEstimate, Prices};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Args)]
pub struct ProbeArgs {
    /// The upstream's base URL
    url: Secret,
    /// The model to send requests to
    #[arg(long)]
    model: String,
    /// The profile to compare with [default: chosen by the URL's host, otherwise generic]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<String>,
    /// The environment variable with the API key [default: NAME_API_KEY at the host of the provider NAME]
    #[arg(long, value_name = "VARIABLE")]
    key_env: Option<String>,
    /// How long to wait before repeating a request that missed the cache
    #[arg(long, value_name = "TIME", default_value = "2s")]
    cache_delay: PositiveDuration,
    /// Do not ask for confirmation in a terminal
    #[arg(long, short)]
    yes: bool,
}

pub(super) async fn run(args: ProbeArgs, json: bool, out: &mut dyn Write) -> anyhow::Result<()> {
    let options = build_options(&args)?;
    writeln!(io::stderr(), "{}", describe_cost(&options.resolve_rules().prices))?;
    if !args.yes && io::stdin().is_terminal() {
        write!(io::stderr(), "Continue? [y/N] ")?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "cancelled; no request was sent");
    }
    let report = probe_upstream(&options).await?;
    let text = if json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    Ok(out.write_all(text.as_bytes())?)
}

fn build_options(args: &ProbeArgs) -> anyhow::Result<ProbeOptions> {
    let mut serve_args = ServeArgs::default();
    serve_args.options.upstream = vec![args.url.expose().parse().map_err(|reason: &str| anyhow!(reason))?];
    serve_args.options.profile = args.profile.clone();
    serve_args.options.stall_timeout = Some(PositiveDuration(RESPONSE_TIMEOUT));
    let route = ServerSettings::load(&serve_args)?.routes.default().context("URL must not have a name")?.clone();
    // A key that the user did not name is sent only to its own provider.
    let provider = Profile::find_by_host(route.endpoints[0].base_url.host());
    let default_variable = provider.map(|profile| format!("{}_API_KEY", profile.name.to_ascii_uppercase()));
    let variable = args.key_env.clone().or(default_variable);
    let key = variable.map(|variable| read_secret_from_env(&variable, "the probe (--key-env)")).transpose()?;
    Ok(ProbeOptions { route, model: args.model.clone(), key, cache_delay: args.cache_delay.0 })
}

fn describe_cost(prices: &PriceRules) -> String {
    let output_tokens = MAX_REQUEST_COUNT * OUTPUT_TOKEN_LIMIT;
    let prices = Prices { read: prices.read, write: prices.write.max(1.0), input: prices.input, output: prices.output };
    let prompt =
        CacheEstimate { prompt_tokens: MAX_INPUT_TOKENS, cache_write_tokens: MAX_INPUT_TOKENS, ..Default::default() };
    let cost = Cost::from_prompt(&prompt, &prices) + Cost::from_output(output_tokens, &prices);
    let price = match prices.input {
        Some(_) => format!("That costs at most ${:.2}", (cost.dollars * 100.0).ceil() / 100.0),
        None => "The profile has no price for this model, so the cost in dollars is unknown".into(),
    };
    format!(
        "The probe sends up to {MAX_REQUEST_COUNT} requests of generated text, with up to {} input and {} output tokens. {price}.",
        GroupedDigits(MAX_INPUT_TOKENS),
        GroupedDigits(output_tokens),
    )
}
