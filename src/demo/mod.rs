//! The scenarios of `refrain demo`: a scripted agent calls a simulated provider, directly and through the proxy.

mod agent;
mod keep_warm;
mod provider;
mod workspace;

use std::collections::BTreeSet;

use anyhow::Context;
use serde::Serialize;

use self::agent::{AgentBehavior, ScriptedAgent};
pub use self::keep_warm::{KeepWarmResult, run_keep_warm_scenario};
pub use self::provider::{ProviderUsage, SimulatedProvider};
use crate::config::{ListenAddress, ServeArgs, ServerSettings};
use crate::explain::explain_session;
use crate::profile::Profile;
use crate::service::{CheckpointParams, CompactParams, SessionService};
use crate::transcript::{Cause, Repair};

/// The number of requests that the agent sends in each scenario, both directly and through the proxy.
pub const REQUESTS_PER_RUN: usize = 12;

/// For each scenario: the agent's behavior, its description in the table, and the task that becomes the session's
/// title.
const SCENARIOS: [(AgentBehavior, &str, &str); 7] = [
    (AgentBehavior::Clock, "has a moving clock", "Why is the cart's total sometimes off by a cent?"),
    (AgentBehavior::ShuffledTools, "shuffles its tools", "Find out where a refund's amount is rounded."),
    (AgentBehavior::RespelledHistory, "respells history", "Explain how a discount reaches the invoice."),
    (AgentBehavior::DroppedReasoning, "drops reasoning", "Shipping is charged twice on split orders. Find the cause."),
    (AgentBehavior::ManyUsers, "serves many users", "Which module computes the tax on an order?"),
    (AgentBehavior::WithdrawnRule, "withdraws a rule", "List the modules that do arithmetic on money."),
    (AgentBehavior::WellBehaved, "is well behaved", "Does the monthly report agree with the invoices?"),
];

/// The results of one scenario, directly and through refrain.
#[derive(Debug, Serialize)]
pub struct ScenarioResult {
    pub scenario: AgentBehavior,
    pub description: &'static str,
    pub direct: ProviderUsage,
    pub refrain: ProviderUsage,
    /// The input cost through refrain as a multiple of the direct cost. `None` if any request failed.
    pub relative_cost: Option<f64>,
    pub repairs: BTreeSet<Repair>,
    /// The causes of the cache breaks that refrain did not repair.
    pub breaks: BTreeSet<Cause>,
    /// The first prompt update that refrain added.
    pub note: Option<String>,
}

/// Builds the settings of a proxy in front of `provider`, with ephemeral ports and an in-memory store. It reads no
/// environment variable or file.
pub fn build_settings(provider: &SimulatedProvider) -> anyhow::Result<ServerSettings> {
    let mut args = ServeArgs::default();
    let ephemeral_port = Some(ListenAddress(([127, 0, 0, 1], 0).into()));
    (args.options.listen, args.options.admin_listen) = (ephemeral_port, ephemeral_port);
    args.options.upstream = vec![provider.url.parse().map_err(anyhow::Error::msg)?];
    args.options.parsed_profile = Some(Profile::parse("simulated", include_str!("profile.toml"))?.into());
    args.options.keep_recent = Some(4);
    args.store.store = Some("memory".parse().map_err(anyhow::Error::msg)?);
    // The demo writes no file, so its admin token stays in memory.
    Ok(ServerSettings { data_directory: None, ..ServerSettings::load(&args)? })
}

pub struct DemoRunner<'a> {
    pub provider: &'a SimulatedProvider,
    /// The proxy's base URL, including `/v1`.
    pub base_url: String,
    pub sessions: SessionService,
}

impl DemoRunner<'_> {
    pub async fn compare_scenarios(&self) -> anyhow::Result<Vec<ScenarioResult>> {
        let mut comparisons = Vec::new();
        for (scenario, description, task) in SCENARIOS {
            // Each run has its own key, and therefore its own cache at the provider.
            let keys = ["direct", "refrain"].map(|side| format!("{side}-{scenario:?}"));
            let mut direct_agent = ScriptedAgent::new(&self.provider.url, &keys[0], &[scenario], task);
            let mut proxied_agent = ScriptedAgent::new(&self.base_url, &keys[1], &[scenario], task);
            tokio::try_join!(
                direct_agent.send_requests(REQUESTS_PER_RUN),
                proxied_agent.send_requests(REQUESTS_PER_RUN)
            )?;

            let [direct, refrain] = keys.map(|key| self.provider.get_usage(&key));
            let session = self.sessions.load_session(&get_session_id(&proxied_agent)?).await?;
            let explanation = session.read(|transcript| explain_session(transcript, Vec::new(), ..));
            let requests = || explanation.requests.iter();
            let break_causes =
                explanation.causes.iter().filter(|totals| totals.tokens_lost > 0 && totals.cause.is_break());
            comparisons.push(ScenarioResult {
                scenario,
                description,
                direct,
                refrain,
                relative_cost: (direct.failed_requests + refrain.failed_requests == 0)
                    .then(|| refrain.input_cost() / direct.input_cost()),
                repairs: requests().flat_map(|request| request.repairs.iter().copied()).collect(),
                breaks: break_causes.map(|totals| totals.cause).collect(),
                note: requests().find_map(|request| request.notes.first().cloned()),
            });
        }
        Ok(comparisons)
    }

    /// Runs one longer session with every kind of event that the pages can show.
    pub async fn run_showcase_session(&self) -> anyhow::Result<()> {
        let task = "Trace the one-cent difference between orders and invoices, and propose a fix.";
        let mut agent =
            ScriptedAgent::new(&self.base_url, "tour", &[AgentBehavior::Clock, AgentBehavior::WithdrawnRule], task);
        agent.send_requests(4).await?;
        let id = get_session_id(&agent)?;
        self.sessions.create_checkpoint(&id, CheckpointParams { at: None, label: Some("cause found".into()) }).await?;
        agent.send_requests(8).await?;

        agent.send_side_request("Give this conversation a title.").await?;
        agent.undo_last_message();
        agent.add_user_message("Leave the callers for now. Is the stock module affected?");
        agent.send_requests(4).await?;

        self.sessions.schedule_compaction(&id, CompactParams::default()).await?;
        agent.send_requests(4).await
    }
}

fn get_session_id(agent: &ScriptedAgent) -> anyhow::Result<String> {
    Ok(agent.session.context("the proxy answered none of the agent's requests")?.to_string())
}
