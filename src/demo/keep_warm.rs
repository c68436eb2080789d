//! The keep-warm scenario. Its pauses last minutes, so it is replayed on a simulated clock, and its figures come from
//! refrain's cache model.

use serde::Serialize;
use serde_json::{Value, json};

use super::agent::INSTRUCTIONS;
use super::workspace;
use crate::config::{ProjectionArgs, ServerSettings};
use crate::profile::Profile;
use crate::replay::{parse_trace, replay_trace};
use crate::transcript::Mode;

/// The seconds before each request. The entry's lifetime is 300 seconds.
const PAUSE_SECONDS: [u64; 12] = [0, 20, 15, 420, 25, 10, 30, 540, 20, 15, 380, 25];

#[derive(Debug, Serialize)]
pub struct KeepWarmResult {
    /// The number of pauses in which the entry expires without pings.
    pub long_pauses: usize,
    pub pings: usize,
    /// The input cost, pings included, as a multiple of the direct cost.
    pub relative_cost: f64,
}

pub async fn run_keep_warm_scenario() -> anyhow::Result<KeepWarmResult> {
    let trace = parse_trace(build_trace_text().as_bytes(), "the demo's trace", || {})?;
    let args = ProjectionArgs { keep_warm: Some(true), ..ProjectionArgs::default() };
    let settings = ServerSettings::for_simulation(Profile::require_builtin("anthropic")?, Mode::Faithful, args, None)?;
    let totals = replay_trace(&trace, settings, false, || {}).await?.explanation.totals;
    Ok(KeepWarmResult {
        long_pauses: PAUSE_SECONDS.iter().filter(|&&seconds| seconds > 300).count(),
        pings: totals.ping_count,
        relative_cost: totals.cost.tokens / totals.direct_cost.tokens,
    })
}

/// Builds one conversation whose client sets its own five-minute breakpoint.
fn build_trace_text() -> String {
    let files: String =
        (0..PAUSE_SECONDS.len()).map(|index| workspace::read_file(&workspace::get_path(index))).collect();
    let system = format!("{INSTRUCTIONS}\n{files}");
    let (mut text, mut messages, mut elapsed_seconds) = (String::new(), Vec::<Value>::new(), 0);
    for (index, pause_seconds) in PAUSE_SECONDS.into_iter().enumerate() {
        let path = workspace::get_path(index);
        messages.push(json!({"role": "user", "content": format!("Review {path}.")}));
        let body = json!({
            "model": "claude-sonnet-4-6",
            "max_tokens": 1024,
            "cache_control": {"type": "ephemeral"},
            "system": system,
            "messages": messages,
        });
        elapsed_seconds += pause_seconds;
        text += &format!("{}\n", json!({"t_ms": elapsed_seconds * 1000, "path": "/v1/messages", "body": body}));
        let reply = format!("{path} rounds its own part of the amount, and its callers round the sum again.");
        messages.push(json!({"role": "assistant", "content": reply}));
    }
    text
}
