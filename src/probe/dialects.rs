//! Checks which dialects and roles the upstream accepts.

use anyhow::bail;

use super::Probe;
use super::client::{ProbeFailure, ProbeResult, allow_refusal};
use super::request::{ProbeRequest, QUESTION, build_message, generate_text};
use crate::profile::Refusal;
use crate::transcript::{Dialect, LearnedConstraint};

impl Probe {
    /// Removes the refused dialects from the rules, and selects the dialect of the other checks. Returns the accepted
    /// dialects that the rules lack.
    pub(super) async fn check_dialects(&mut self) -> anyhow::Result<Vec<Dialect>> {
        let mut accepted_dialects = Vec::new();
        for dialect in Dialect::ALL {
            let (topic, result) = (dialect.endpoint_path(), self.send_minimal_request(dialect).await);
            match result {
                Ok(_) => {
                    accepted_dialects.push(dialect);
                    self.record_observation(topic, "accepted");
                }
                Err(failure @ ProbeFailure::Refused { .. }) => {
                    self.rules.dialects.retain(|listed| *listed != dialect);
                    self.rules.tools_dialect.take_if(|listed| *listed == dialect);
                    self.record_observation(topic, format_args!("refused ({failure})"));
                }
                Err(failure) => self.record_observation(topic, format_args!("not measured ({failure})")),
            }
        }
        let preferred_dialects = [self.dialect].into_iter().chain(self.rules.dialects.clone());
        let Some(dialect) = preferred_dialects.chain(Dialect::ALL).find(|dialect| accepted_dialects.contains(dialect))
        else {
            bail!(
                "the upstream accepted no request; check the URL, --model and --key-env\n{}",
                self.observations.join("\n")
            );
        };
        self.dialect = dialect;
        if !self.rules.dialects.contains(&dialect) {
            self.rules.dialects.insert(0, dialect);
        }
        accepted_dialects.retain(|dialect| !self.rules.dialects.contains(dialect));
        Ok(accepted_dialects)
    }

    /// Sends one short message, and sends it again if the upstream refuses a parameter that the rules can change.
    async fn send_minimal_request(&mut self, dialect: Dialect) -> ProbeResult {
        let request = ProbeRequest::new(dialect, [build_message("user", QUESTION)]);
        let result = self.send_request(&request).await;
        let Err(ProbeFailure::Refused { refusal: Some(Refusal::Constraint(constraint)), .. }) = &result else {
            return result;
        };
        match constraint {
            LearnedConstraint::RenamesParameter { .. } => self.rules.apply_constraint(constraint),
            LearnedConstraint::RefusesParameter(name) if self.rules.affinity.field.as_ref() == Some(name) => {
                self.rules.apply_constraint(constraint);
            }
            _ => return result,
        }
        self.send_request(&request).await
    }

    /// Adds each of `dialects` to the rules, unless it lacks the cache hit that a prompt of `cached_word_count` words
    /// had in the main dialect. A profile omits such an endpoint on purpose.
    pub(super) async fn check_unlisted_dialects(&mut self, dialects: Vec<Dialect>, cached_word_count: Option<usize>) {
        for dialect in dialects {
            if let Some(word_count) = cached_word_count {
                let request = ProbeRequest::from_text(dialect, &generate_text(word_count));
                if !self.send_twice(&request).await.is_ok_and(|sample| sample.is_hit()) {
                    self.record_observation(dialect.endpoint_path(), "not used, because it reported no cache hit");
                    continue;
                }
            }
            self.rules.dialects.push(dialect);
        }
    }

    pub(super) async fn check_developer_role(&mut self) {
        const TOPIC: &str = "developer role";
        if !self.dialect.spec().has_system_role {
            return;
        }
        let messages = [build_message("developer", "Be brief."), build_message("user", QUESTION)];
        match allow_refusal(self.send_request(&ProbeRequest::new(self.dialect, messages)).await) {
            Ok(reply) => {
                self.rules.wire.no_developer_role = reply.is_none();
                self.record_observation(TOPIC, if reply.is_some() { "accepted" } else { "refused" });
            }
            Err(failure) => self.record_observation(TOPIC, format_args!("not measured ({failure})")),
        }
    }

    pub(super) async fn send_request(&mut self, request: &ProbeRequest) -> ProbeResult {
        self.client.send_request(request, &self.rules).await
    }
}
