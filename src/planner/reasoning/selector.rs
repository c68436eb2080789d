//! Selects the reasoning for the messages that a plan appends to its reused prefix.

use std::collections::{HashMap, HashSet};

use super::metadata::{has_restorable_content, has_signature, lacks_ciphertext, requires_ciphertext};
use super::validator::ReasoningValidator;
use crate::ingest::compare_system_text;
use crate::planner::context::PlanningContext;
use crate::planner::deferred_tools::has_same_tool_prefix;
use crate::text::DifferenceKind;
use crate::transcript::{
    Digest, EventId, FinishStatus, LearnedConstraint, Message, MessageId, PromptPreamble, ReasoningSource, Reply, Role,
    Turn, WireMessage,
};

pub struct ReasoningSelector<'a> {
    context: &'a PlanningContext<'a>,
    /// The preamble that the plan sends.
    preamble: &'a PromptPreamble,
    /// The plan defers the client's changes, so the model still reads the parent's whole prompt.
    defers_changes: bool,
    /// The messages whose reasoning the parent's plan withheld. It stays withheld, because sending it
    /// again would invalidate the signatures of later reasoning.
    withheld_ids: HashSet<MessageId>,
    validator: ReasoningValidator<'a>,
    /// The results of `is_same_preamble`, by preamble id.
    preamble_matches: HashMap<EventId, bool>,
}

impl<'a> ReasoningSelector<'a> {
    /// `reused_parent_count` is the number of leading messages that the plan reuses from the parent's.
    pub fn new(
        context: &'a PlanningContext<'a>,
        preamble: &'a PromptPreamble,
        reused_parent_count: usize,
        defers_changes: bool,
    ) -> Self {
        let mut withheld_ids = HashSet::new();
        if let Some(parent) = &context.aligned.parent
            && context.attempt.shares_account_with(parent)
        {
            let replanned = parent.plan.messages.iter_from(reused_parent_count);
            let withheld = replanned.filter(|planned| matches!(planned.reasoning, ReasoningSource::Withheld));
            withheld_ids.extend(withheld.map(|planned| planned.message.id));
        }
        let validator = ReasoningValidator::new(context.transcript, context.aligned);
        Self { context, preamble, defers_changes, withheld_ids, validator, preamble_matches: HashMap::new() }
    }

    /// Selects the reasoning for `message`, which is at `index` in the client's history. `prefix_hash` is
    /// the hash of the planned messages before it.
    pub fn select_source(&mut self, message: &Message, index: usize, prefix_hash: Digest) -> ReasoningSource {
        let PlanningContext { transcript, aligned, attempt, .. } = *self.context;
        let client_copy = &message.wire_message;
        if client_copy.role() != Role::Assistant {
            return ReasoningSource::AsSent;
        }
        if attempt.options.constraints.contains(&LearnedConstraint::StaleReasoning)
            || self.withheld_ids.contains(&message.id)
        {
            return ReasoningSource::Withheld;
        }
        let reply = transcript.find_reply_by_message(message.id);
        let origin = reply.and_then(|reply| transcript.get_turn(reply.turn_id)).map(|turn| &**turn);
        if index < aligned.stored_message_count && !self.may_send_stored_reasoning(client_copy, origin) {
            return ReasoningSource::Withheld;
        }
        let (Some(reply), Some(origin)) = (reply, origin) else { return ReasoningSource::AsSent };

        let (original, target) = (&reply.message.wire_message, &attempt.target);
        if origin.target.account_id != target.account_id || original.dialect != target.dialect {
            // Another upstream generated the reply. Only unsigned reasoning in a plain field is portable.
            let is_portable = target.dialect.spec().has_plain_reasoning && !has_signature(client_copy);
            let has_reasoning = client_copy.metadata.reasoning.is_some();
            return if has_reasoning && !is_portable { ReasoningSource::Withheld } else { ReasoningSource::AsSent };
        }
        if attempt.rules.reasoning.is_prefix_bound
            && has_signature(original)
            && !self.has_same_prefix(origin, prefix_hash)
        {
            return ReasoningSource::Withheld;
        }
        if self.can_restore(client_copy, reply, origin)
            && (original.metadata.reasoning.is_none() || self.should_restore(client_copy, origin, index, prefix_hash))
        {
            return ReasoningSource::Restored(reply.clone());
        }
        ReasoningSource::AsSent
    }

    /// Whether `client_copy` is an unedited copy of the complete `reply`, and the target accepts the original.
    fn can_restore(&self, client_copy: &WireMessage, reply: &Reply, origin: &Turn) -> bool {
        let original = &reply.message.wire_message;
        self.context.attempt.may_restore_reasoning()
            && self.context.aligned.lineage.is_parent_verified
            && reply.finish_status != FinishStatus::Partial
            && original.metadata.response_fingerprint == client_copy.metadata.response_fingerprint
            && has_restorable_content(original, client_copy)
            && self.is_readable_by_target(original, origin)
    }

    /// Whether the reasoning that `origin` generated is worth its tokens, and quotes nothing that is gone.
    fn should_restore(&mut self, client_copy: &WireMessage, origin: &Turn, index: usize, prefix_hash: Digest) -> bool {
        if !self.context.attempt.needs_reasoning(client_copy) && !self.is_cached_upstream(origin, prefix_hash) {
            return false;
        }
        if self.defers_changes && self.context.aligned.has_parent(origin) {
            return self.validator.retains_prompt_fields(origin);
        }
        self.validator.retains_prompt(origin, index)
    }

    /// Whether the reasoning in `message`, which a request by id took from the store, may be sent. An
    /// imported message has no `origin`, and is checked against the first turn of its conversation.
    fn may_send_stored_reasoning(&mut self, message: &WireMessage, origin: Option<&Turn>) -> bool {
        if origin.is_some_and(|origin| !self.is_readable_by_target(message, origin)) {
            return false;
        }
        if message.metadata.reasoning.is_none() {
            return true;
        }
        let root_turn = self.context.transcript.get_turn(self.context.aligned.lineage.root_turn_id).map(|turn| &**turn);
        origin.or(root_turn).is_none_or(|turn| self.validator.retains_preamble_and_fields(turn))
    }

    /// Whether the target can read the reasoning in `message`, which `origin` generated.
    ///
    /// Only the issuing model can verify a signature. A reasoning item without its ciphertext is only an
    /// id, which the upstream cannot resolve if either request has `store: false`.
    fn is_readable_by_target(&self, message: &WireMessage, origin: &Turn) -> bool {
        let target = &self.context.attempt.target;
        if has_signature(message) && origin.target.model != target.model {
            return false;
        }
        let is_stateless = requires_ciphertext(&self.context.aligned.request, target.dialect)
            || requires_ciphertext(&origin.request, target.dialect);
        !(is_stateless && lacks_ciphertext(message))
    }

    /// Whether the upstream's cache holds the reasoning that `origin` generated, directly after the prefix
    /// with `prefix_hash`.
    fn is_cached_upstream(&mut self, origin: &Turn, prefix_hash: Digest) -> bool {
        let PlanningContext { aligned, attempt, .. } = *self.context;
        attempt.rules.reasoning.cached
            && attempt.shares_cache_with(origin)
            && aligned.parent.as_ref().is_some_and(|parent| !self.context.has_expired(parent))
            && self.has_same_prefix(origin, prefix_hash)
    }

    /// Whether the plan, up to the message with `prefix_hash`, is the prompt that was sent for `origin`.
    fn has_same_prefix(&mut self, origin: &Turn, prefix_hash: Digest) -> bool {
        origin.plan.prefix_hash == prefix_hash && self.is_same_preamble(&origin.plan.preamble)
    }

    /// Whether the upstream renders `earlier` and the plan's preamble as the same prefix.
    fn is_same_preamble(&mut self, earlier: &PromptPreamble) -> bool {
        if earlier.id == self.preamble.id {
            return true;
        }
        *self.preamble_matches.entry(earlier.id).or_insert_with(|| {
            let diff =
                compare_system_text(&earlier.system, &self.preamble.system, self.context.aligned.config.volatile);
            // The upstream that a nonce is meant for removes it from the prompt.
            let is_same_text = diff.is_limited_to(DifferenceKind::Nonce)
                && (diff.differences.is_empty() || self.context.attempt.upstream_reads_nonces);
            is_same_text && has_same_tool_prefix(&earlier.tools, &self.preamble.tools)
        })
    }
}
