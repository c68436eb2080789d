//! The parameters of one attempt at a request.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::keep_warm::KeepWarmParams;
use super::retry::RetryState;
use crate::cache::PrefixIndex;
use crate::profile::{ModelRules, Profile, ReasoningPolicy, ReasoningRequirement};
use crate::transcript::{ClientRequest, Dialect, Digest, Mode, ProjectionOptions, Turn, UpstreamTarget, WireMessage};

/// Where a request goes, and the settings of that route which affect its plan.
#[derive(Clone, Debug)]
pub struct Destination<'a> {
    pub route_name: &'a str,
    /// Identifies the provider account, which issues signatures and has learned constraints.
    pub account_id: Digest,
    /// Identifies the prefix cache that the request reaches.
    pub cache_id: Digest,
    /// The endpoint's URL, if the request could go to several.
    pub endpoint_label: Option<&'a str>,
    /// The model name to send, if the route is a fallback.
    pub fallback_model: Option<&'a str>,
    pub profile: &'a Profile,
    /// The model whose rules apply: the request's, or the one that its alias stands for.
    pub model: String,
    pub mode: Mode,
    /// The upstream is a hosted provider's own API, and not a gateway or a local server.
    pub is_provider_host: bool,
    /// Whether sections of data may be moved within the prompt.
    pub may_relocate: bool,
    pub compaction: CompactionPolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompactionPolicy {
    /// The size of a prompt, in tokens, above which its history is summarised.
    pub at: Option<u64>,
    /// Summarise when the upstream reports that a prompt is too long.
    pub on_overflow: bool,
    /// How many of the summarised messages are still sent after the summary.
    pub keep_recent: usize,
}

impl Destination<'_> {
    /// Identifies this account and model in the store, which keeps their learned constraints and prefix index.
    pub fn get_constraint_key(&self) -> Digest {
        Digest::from_parts(&[&self.account_id.0, self.model.as_bytes()])
    }

    /// The profile's rules for the model, without any learned constraint.
    pub fn get_profile_rules(&self) -> Arc<ModelRules> {
        self.profile.resolve_rules(&self.model, &BTreeSet::new())
    }
}

/// The parameters of one attempt to send a request.
#[derive(Clone, Debug)]
pub struct AttemptParams {
    pub target: UpstreamTarget,
    /// The profile's rules for the model, with the learned constraints applied.
    pub rules: Arc<ModelRules>,
    pub options: ProjectionOptions,
    pub now: Timestamp,
    /// What the tenant has sent to this account and model. It is empty unless the caller sets it.
    pub index: Arc<PrefixIndex>,
    /// Send the client's own history: reuse no earlier plan and restore no reasoning. The projection
    /// still adds the fillers that the profile requires.
    pub skip_optional_repairs: bool,
    /// The upstream reads the nonces in the client's system text, so they must never be pinned.
    pub upstream_reads_nonces: bool,
    /// `None` if no decision for this upstream depends on the tenant's pauses.
    pub keep_warm: Option<KeepWarmParams>,
    pub may_relocate: bool,
}

impl AttemptParams {
    /// Builds the parameters of one attempt at `request`. Nothing else builds them.
    pub fn new(destination: &Destination, request: &ClientRequest, retry_state: &RetryState, now: Timestamp) -> Self {
        let Destination { profile, mode, .. } = *destination;
        let rules = profile.resolve_rules(&destination.model, &retry_state.constraints);
        let dialect = if mode == Mode::Observe { request.dialect } else { rules.select_upstream_dialect(request) };
        Self {
            target: UpstreamTarget {
                route: destination.route_name.into(),
                account_id: destination.account_id,
                cache_id: Some(destination.cache_id).filter(|&cache_id| cache_id != destination.account_id),
                endpoint: destination.endpoint_label.map(String::from),
                fallback_model: destination.fallback_model.map(String::from),
                profile: profile.name.clone(),
                profile_version: profile.version,
                model: destination.model.clone(),
                dialect,
                mode,
            },
            rules,
            options: ProjectionOptions {
                constraints: retry_state.constraints.clone(),
                keep_recent: destination.compaction.keep_recent,
            },
            now,
            index: Arc::default(),
            skip_optional_repairs: retry_state.skip_optional_repairs,
            may_relocate: destination.may_relocate && !retry_state.skip_optional_repairs,
            upstream_reads_nonces: dialect.spec().has_client_nonces && destination.is_provider_host,
            keep_warm: None,
        }
    }

    pub fn sends_reasoning(&self) -> bool {
        sends_reasoning(&self.rules, self.target.dialect)
    }

    /// Whether this attempt may add any reasoning that the client did not send.
    pub(super) fn may_restore_reasoning(&self) -> bool {
        let follows_policy = self.target.dialect.spec().has_plain_reasoning;
        !self.skip_optional_repairs && (!follows_policy || self.rules.reasoning.chat == ReasoningPolicy::Restore)
    }

    /// Whether the reasoning of the client's `message` is worth its tokens even if the upstream has not
    /// cached it: the profile requires it, the message has tool calls, or the client sent a part of it.
    pub(super) fn needs_reasoning(&self, message: &WireMessage) -> bool {
        self.rules.reasoning.required == ReasoningRequirement::Always
            || !message.metadata.call_id_hashes.is_empty()
            || message.metadata.reasoning.is_some()
    }

    /// Whether `turn` was sent to the same account, with the same model and dialect.
    pub(super) fn shares_account_with(&self, turn: &Turn) -> bool {
        let (current, earlier) = (&self.target, &turn.target);
        current.account_id == earlier.account_id && current.model == earlier.model && current.dialect == earlier.dialect
    }

    /// Whether `turn` was sent to the same cache, with the same model and dialect.
    pub(super) fn shares_cache_with(&self, turn: &Turn) -> bool {
        let (current, earlier) = (&self.target, &turn.target);
        current.get_cache_id() == earlier.get_cache_id()
            && current.model == earlier.model
            && current.dialect == earlier.dialect
    }
}

/// Whether reasoning is part of the prompt that an upstream with `rules` receives in `dialect`.
fn sends_reasoning(rules: &ModelRules, dialect: Dialect) -> bool {
    !dialect.spec().has_plain_reasoning || rules.reasoning.chat != ReasoningPolicy::Strip
}
