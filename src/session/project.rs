//! Builds the upstream request body for a branch, or rebuilds the body of a past request.

use std::sync::Arc;

use uuid::Uuid;

use super::SessionError;
use crate::dialect::read::ParsedRequest;
use crate::ingest::{AlignedRequest, RecordedConfig, SessionQuery, resume};
use crate::json::Json;
use crate::planner::retry::RetryState;
use crate::planner::{AttemptParams, plan_turn};
use crate::planner::{CompactionPolicy, Destination};
use crate::profile::Profile;
use crate::projection;
use crate::transcript::{
    Branch, ClientRequest, Compaction, Event, EventId, Issuer, Mode, Plan, PromptPosition, PromptPreamble, RenderCache,
    RequestField, RequestFieldValue, Tool, Transcript, Turn, redaction,
};

/// Settings that replace those of the branch's latest request.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub model: Option<String>,
    pub keep_recent: Option<usize>,
    pub mode: Option<Mode>,
}

/// Returns the body for `branch`, assuming that its upstream has `profile` and that the cache has not expired.
pub fn project(
    transcript: &Transcript,
    branch: &Branch,
    profile: &Profile,
    overrides: &Overrides,
) -> Result<Vec<u8>, SessionError> {
    let mut turn = plan_continuation(transcript, branch, profile, overrides);
    // A compaction's `keep_recent` takes precedence over the projection option. To apply `overrides.keep_recent`,
    // plan again with a copy of the compaction that has none.
    if let Some(compaction) =
        turn.plan.compaction.as_ref().filter(|compaction| compaction.keep_recent.and(overrides.keep_recent).is_some())
    {
        let (summary, truncated_results) = (compaction.summary.clone(), compaction.truncated_results.clone());
        let compaction_copy =
            Compaction { id: EventId(Uuid::max()), keep_recent: None, summary, truncated_results, ..**compaction };
        let mut scratch = Transcript::default();
        for event in transcript.events().iter().cloned().chain([Event::Compaction(compaction_copy.into())]) {
            scratch.append(event);
        }
        turn = plan_continuation(&scratch, branch, profile, overrides);
    }
    as_sent(&turn, profile)
}

/// Rebuilds the body that was sent for `turn` under `profile`, with its credentials redacted.
pub fn as_sent(turn: &Turn, profile: &Profile) -> Result<Vec<u8>, SessionError> {
    let fields = turn.request.fields.iter().map(redaction::redact_field).collect();
    let request = ClientRequest { fields, preamble: redact_preamble(&turn.request.preamble), ..turn.request.clone() };
    if turn.target.mode == Mode::Observe {
        return Ok(projection::rebuild_client_body(&request).into());
    }
    let plan = Plan { preamble: redact_preamble(&turn.plan.preamble), ..turn.plan.clone() };
    let (target, options, report) = (turn.target.clone(), turn.options.clone(), turn.report.clone());
    Ok(projection::project_request(&Turn { request, plan, target, options, report, ..*turn }, profile, &turn.options)?
        .to_vec())
}

/// Returns the plan for `branch`, which lists the messages that would be sent upstream.
pub(super) fn plan(transcript: &Transcript, branch: &Branch) -> Plan {
    let profile = Profile::find_builtin(&branch.turn.target.profile).unwrap_or_default();
    plan_continuation(transcript, branch, &profile, &Overrides::default()).plan
}

/// Plans the turn for a request that continues `branch` without adding a message.
fn plan_continuation(transcript: &Transcript, branch: &Branch, profile: &Profile, overrides: &Overrides) -> Turn {
    let latest = &branch.turn;
    let latest_request = &latest.request;
    let fields = overrides
        .model
        .as_ref()
        .map_or_else(|| latest_request.fields.clone(), |model| replace_model_field(&latest_request.fields, model));
    let empty = ParsedRequest::without_messages(latest_request.dialect, fields, latest_request.preamble.tools.clone());
    let (mut request, parent) = resume::expand_continued_request(transcript, branch, &empty);
    request.breakpoints.extend(
        latest_request
            .breakpoints
            .iter()
            .filter(|breakpoint| breakpoint.position < PromptPosition::Message(branch.messages.len()))
            .cloned(),
    );

    // Constraints learned from refusals apply only under the profile that they were learned with.
    let is_same_profile = profile.name == latest.target.profile;
    let constraints = if is_same_profile { latest.options.constraints.clone() } else { Default::default() };
    let keep_recent = overrides.keep_recent.unwrap_or(latest.options.keep_recent);
    let destination = Destination {
        route_name: &latest.target.route,
        account_id: latest.target.account_id,
        cache_id: latest.target.get_cache_id(),
        endpoint_label: None,
        fallback_model: latest.target.fallback_model.as_deref().filter(|_| overrides.model.is_none()),
        profile,
        model: overrides.model.as_ref().unwrap_or(&latest.target.model).clone(),
        mode: overrides.mode.unwrap_or(latest.target.mode),
        may_relocate: latest.report.relocation.is_some(),
        is_provider_host: false,
        compaction: CompactionPolicy { keep_recent, ..CompactionPolicy::default() },
    };
    let params =
        AttemptParams::new(&destination, latest_request, &RetryState::with_constraints(constraints), latest.timestamp);

    // The turn is not stored, so sequential ids are sufficient.
    let mut id_count = 0;
    let mut generate_id = || {
        id_count += 1;
        Uuid::from_u128(id_count)
    };
    let recorded_config = RecordedConfig::from_turn(transcript, &branch.turn);
    let config = recorded_config.as_config();
    let query = SessionQuery::new(&request, None);
    let mut aligned = AlignedRequest::new(transcript, &parent, &query, config, &mut generate_id);
    let mut turn = plan_turn(transcript, &mut aligned, &params, &mut generate_id).turn;
    // Like an imported turn, this turn is never sent, so a trailing assistant message must not be refused as a prefill.
    turn.lineage.issuer = Issuer::Import;
    turn
}

fn replace_model_field(fields: &[RequestField], model: &str) -> Arc<[RequestField]> {
    let model = RequestField { key: "model".into(), value: RequestFieldValue::Json(Json::from_value(model)) };
    let mut fields = fields.to_vec();
    match fields.iter_mut().rfind(|field| field.key.equals_str("model")) {
        Some(field) => *field = model,
        None => fields.insert(0, model),
    }
    fields.into()
}

/// Redacts the credentials in the tools of `preamble`. The store omits them, but a session in memory has them.
fn redact_preamble(preamble: &Arc<PromptPreamble>) -> Arc<PromptPreamble> {
    let redact_tool = |tool: &Arc<Tool>| {
        Arc::new(Tool {
            json: redaction::redact_tool(tool),
            name: tool.name.clone(),
            render_cache: RenderCache::default(),
            ..**tool
        })
    };
    let (system, tools) = (preamble.system.clone(), preamble.tools.iter().map(redact_tool).collect());
    Arc::new(PromptPreamble { system, tools, render_cache: RenderCache::default(), ..**preamble })
}
