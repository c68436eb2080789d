//! Checks what the upstream does with a system message in the middle of a conversation.

use super::Probe;
use super::client::{ProbeResult, allow_refusal};
use super::request::{ProbeRequest, QUESTION, build_message, generate_text};
use crate::profile::LateSystemSupport;

const SYSTEM_WORD_COUNT: usize = 120;
/// Less than `SYSTEM_WORD_COUNT`, so that the prompt shrinks if the late message replaces the system prompt.
const LATE_WORD_COUNT: usize = 60;
/// The least size of the first user message. A hit on it is distinct from a hit on the system prompt alone.
const MIN_USER_WORD_COUNT: usize = 480;
/// A smaller change in the token count is the template's separators, and not the message.
const TOLERANCE_TOKENS: u64 = 15;

impl Probe {
    /// `cached_word_count` is the size of a prompt that the upstream caches.
    pub(super) async fn check_late_system(&mut self, cached_word_count: Option<usize>) {
        use LateSystemSupport::*;
        let expected = self.rules.late_system;
        let (support, text) = match self.measure_late_system(cached_word_count).await {
            Err(failure) => (expected, format!("not measured ({failure})")),
            // A model can be trained to disregard the earlier system text, which token counts do not show.
            Ok(InPlace) if expected == Replaces => {
                (expected, "kept in place; whether it replaces the system prompt was not measured".into())
            }
            Ok(InPlace) => (InPlace, "kept in place".into()),
            Ok(support @ (AfterUser | BeforeAssistant)) => {
                let support = if matches!(expected, AfterUser | BeforeAssistant) { expected } else { support };
                (support, "accepted after a user message, and refused after an assistant message".into())
            }
            Ok(Hoisted) => (Hoisted, "moved to the start of the prompt".into()),
            Ok(Refused) => (Refused, "refused".into()),
            Ok(Ignored) => (Ignored, "dropped from the prompt".into()),
            Ok(Replaces) => (Replaces, "replaces the system prompt".into()),
            Ok(Unknown) => {
                let support = if expected == Refused { Unknown } else { expected };
                (support, "accepted; its position was not measured, which needs a cache hit".into())
            }
        };
        self.rules.late_system = support;
        self.record_observation("late system message", text);
    }

    /// Compares a conversation with and without the late message. The prompt's size shows whether the message is in
    /// it, and a cache hit on the earlier messages shows that it is after them.
    async fn measure_late_system(&mut self, cached_word_count: Option<usize>) -> ProbeResult<LateSystemSupport> {
        let user_word_count = cached_word_count.map_or(0, |count| count.max(MIN_USER_WORD_COUNT));
        let opening = [
            build_message("system", &generate_text(SYSTEM_WORD_COUNT)),
            build_message("user", &format!("{}\n{QUESTION}", generate_text(user_word_count))),
        ];
        let (assistant, user) = (build_message("assistant", "OK."), build_message("user", QUESTION));
        let (late, dialect) = (build_message("system", &generate_text(LATE_WORD_COUNT)), self.dialect);
        let build_request = |continuation: &[&serde_json::Value]| {
            let messages: Vec<_> = opening.iter().chain(continuation.iter().copied()).cloned().collect();
            ProbeRequest { breakpoint_index: Some(1), ..ProbeRequest::new(dialect, messages) }
        };
        if cached_word_count.is_some() {
            self.send_twice(&build_request(&[])).await?;
        }
        let control = self.send_request(&build_request(&[&assistant, &user])).await?;
        let mut support = LateSystemSupport::InPlace;
        let mut reply = allow_refusal(self.send_request(&build_request(&[&assistant, &late, &user])).await)?;
        if reply.is_none() {
            support = LateSystemSupport::BeforeAssistant;
            reply = allow_refusal(self.send_request(&build_request(&[&assistant, &user, &late])).await)?;
        }
        let Some(reply) = reply else { return Ok(LateSystemSupport::Refused) };

        if let Some((tokens, control_tokens)) = reply.usage.prompt_tokens.zip(control.usage.prompt_tokens) {
            if tokens.abs_diff(control_tokens) <= TOLERANCE_TOKENS {
                return Ok(LateSystemSupport::Ignored);
            }
            if tokens < control_tokens {
                return Ok(LateSystemSupport::Replaces);
            }
        }
        let min_hit_tokens = 2 * SYSTEM_WORD_COUNT as u64;
        Ok(match [control, reply].map(|reply| reply.get_cached_tokens() > min_hit_tokens) {
            [_, true] => support,
            [true, false] => LateSystemSupport::Hoisted,
            [false, false] => LateSystemSupport::Unknown,
        })
    }
}
