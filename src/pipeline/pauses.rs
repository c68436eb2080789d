//! Passes a tenant's pause statistics from the store to the planner, and each accepted request back.

use super::conversation::Conversation;
use super::{Pipeline, RequestContext};
use crate::config::Route;
use crate::planner::AttemptParams;
use crate::planner::keep_warm::{KeepWarmParams, KeepWarmStatus, build_pause_observation, get_pause_scope};
use crate::profile::ModelRules;
use crate::transcript::{TenantId, Turn};
use crate::upstream::subscription::is_subscription_token;

impl Pipeline {
    pub(super) async fn load_pause_statistics(&self, tenant: TenantId, rules: &ModelRules) {
        if let Some(scope) = get_pause_scope(rules) {
            self.store.load_pause_statistics(tenant, scope).await;
        }
    }

    pub(super) fn get_keep_warm_params(
        &self,
        context: &RequestContext,
        route: &Route,
        attempt: &AttemptParams,
    ) -> Option<KeepWarmParams> {
        let statistics = self.store.get_pause_statistics(context.tenant, get_pause_scope(&attempt.rules)?);
        let status = get_keep_warm_status(context, route);
        let has_recent_ping_failure = status == KeepWarmStatus::On
            && self.ping_failures.has_recent_failure((context.tenant, attempt.target.get_cache_id()), attempt.now);
        Some(KeepWarmParams { statistics, status, has_recent_ping_failure })
    }

    /// Adds the accepted `turn` to the pause statistics of `tenant`.
    pub(super) fn record_pause(&self, tenant: TenantId, conversation: &Conversation, turn: &Turn, rules: &ModelRules) {
        if let Some(scope) = get_pause_scope(rules).filter(|_| conversation.get_session().is_some())
            && let Some(observation) =
                conversation.read_transcript(|transcript| build_pause_observation(transcript, turn, rules))
        {
            self.store.record_pause(tenant, scope, observation);
        }
    }
}

pub(super) fn get_keep_warm_status(context: &RequestContext, route: &Route) -> KeepWarmStatus {
    if context.has_subscription_token || route.operator_keys().any(|key| is_subscription_token(key.as_bytes())) {
        return KeepWarmStatus::Forbidden;
    }
    if context.routes.settings.keep_warm.is_some() { KeepWarmStatus::On } else { KeepWarmStatus::Off }
}
