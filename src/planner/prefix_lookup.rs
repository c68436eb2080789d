//! Estimates the cache use of a prompt from the session's earlier turns and from the prefix index.
//!
//! A prompt that extends a cached prompt of its own session is never looked up, and only its new messages are hashed.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::context::PlanningContext;
use crate::cache::{CachedPrompt, EntryAge, MeasuredPrompt, PrefixMatch, PromptBoundaries, PromptView};
use crate::transcript::{CacheEstimate, Digest, EventId, Issuer, Plan, PlannedMessage, Turn};

/// Identifies a plan by its preamble, its prefix hash and the allocation of its last message.
type PlanKey = (EventId, Digest, Option<*const PlannedMessage>);

/// The boundaries that have been computed during one attempt.
#[derive(Default)]
pub struct BoundaryCache {
    direct: OnceCell<PromptBoundaries>,
    projected: RefCell<Vec<(PlanKey, Rc<PromptBoundaries>)>>,
}

impl<'a> PlanningContext<'a> {
    pub fn view_plan<'p>(&self, plan: &'p Plan) -> PromptView<'p> {
        PromptView::from_plan(plan, self.attempt.sends_reasoning())
    }

    pub fn view_request(&self) -> PromptView<'a> {
        PromptView::from_request(&self.aligned.request, self.attempt.sends_reasoning())
    }

    /// Returns the parent turn, if the upstream accepted it into the cache that this attempt reaches.
    pub fn get_cached_parent(&self) -> Option<&'a Arc<Turn>> {
        self.prior_turns.cached.iter().copied().find(|turn| self.aligned.has_parent(turn))
    }

    pub fn get_plan_boundaries(&self, plan: &Plan) -> Rc<PromptBoundaries> {
        let key = (plan.preamble.id, plan.prefix_hash, plan.messages.last().map(Arc::as_ptr));
        let mut cached = self.boundary_cache.projected.borrow_mut();
        if let Some((_, boundaries)) = cached.iter().find(|(cached_key, _)| *cached_key == key) {
            return boundaries.clone();
        }
        let boundaries = Rc::new(PromptBoundaries::new(&self.view_plan(plan).measure_offsets()));
        cached.push((key, boundaries.clone()));
        boundaries
    }

    /// Returns the boundaries of the client's prompt. If only a clock or a volatile value changed in its preamble, they
    /// end with the preamble, since no earlier prompt has this history after that value. After any other change the
    /// client may have returned to a preamble that an earlier session used with this history.
    pub fn get_request_boundaries(&self) -> &PromptBoundaries {
        self.boundary_cache.direct.get_or_init(|| {
            let version = self.aligned.lineage.preamble_version;
            let is_same_version =
                self.aligned.parent.as_ref().is_some_and(|parent| parent.lineage.preamble_version == version);
            let message_count =
                if self.has_changed_preamble() && is_same_version { 0 } else { self.aligned.request.messages.len() };
            PromptBoundaries::from_leading_messages(&self.view_request().measure_offsets(), message_count)
        })
    }

    pub fn has_changed_preamble(&self) -> bool {
        self.aligned
            .parent
            .as_ref()
            .is_some_and(|parent| parent.request.preamble.id != self.aligned.request.preamble.id)
    }

    /// Returns the planned prompts in the index that share a prefix with `boundaries`, oldest first.
    pub fn find_projected_matches(&self, boundaries: &PromptBoundaries) -> Vec<PrefixMatch<'a>> {
        self.index.projected.find_matches(boundaries, self.attempt.target.get_cache_id()).collect()
    }

    /// Estimates the cache use of `plan`, on the assumption that its whole prompt is written to the cache.
    pub fn estimate_plan(&self, plan: &Plan) -> CacheEstimate {
        let prompt = self.view_plan(plan).measure_offsets();
        let to_cached = |turn: &&'a Arc<Turn>| CachedPrompt {
            prompt: self.view_plan(&turn.plan),
            age: EntryAge::with_pings(self.transcript, turn),
        };
        let cached_prompts: Vec<_> = self.prior_turns.cached.iter().map(to_cached).collect();
        let mut estimate = self.cache.estimate_usage(&prompt, &cached_prompts, true);
        if !self.extends_live_prompt(&prompt, &cached_prompts) {
            let boundaries = self.get_plan_boundaries(plan);
            self.cache.add_index_hits(&mut estimate, &prompt, &boundaries, self.find_projected_matches(&boundaries));
        }
        estimate
    }

    /// Estimates the cache use of the request if the client had sent all its requests without refrain.
    pub fn estimate_direct_request(&self) -> CacheEstimate {
        let (request, prompt) = (&self.aligned.request, self.view_request().measure_offsets());
        let client_turns = self.prior_turns.cached.iter().filter(|turn| turn.lineage.issuer == Issuer::Client);
        let cached_prompts: Vec<_> = client_turns
            .map(|turn| CachedPrompt {
                prompt: PromptView::from_request(&turn.request, self.attempt.sends_reasoning()),
                age: EntryAge::without_pings(turn),
            })
            .collect();
        let has_breakpoints = !request.breakpoints.is_empty() || request.get_field("cache_control").is_some();
        let mut estimate = self.cache.estimate_usage(&prompt, &cached_prompts, has_breakpoints);
        if self.has_changed_preamble() || !self.extends_live_prompt(&prompt, &cached_prompts) {
            let boundaries = self.get_request_boundaries();
            let matches = self.index.direct.find_matches(boundaries, self.attempt.target.get_cache_id());
            self.cache.add_index_hits(&mut estimate, &prompt, boundaries, matches);
        }
        estimate
    }

    fn extends_live_prompt(&self, prompt: &MeasuredPrompt, cached_prompts: &[CachedPrompt]) -> bool {
        let mut live_prompts = cached_prompts.iter().filter(|cached| !self.cache.has_expired(cached.age));
        live_prompts.any(|cached| prompt.prompt.find_divergence(&cached.prompt).is_extension)
    }
}
