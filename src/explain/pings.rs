//! Adds keep-warm pings to the request whose cache entry they renewed.

use jiff::Timestamp;
use serde::Serialize;

use super::Explainer;
use crate::accounting::{Cost, PingOutcome, RequestCost};
use crate::transcript::{EventId, Transcript, Turn, Usage};

#[derive(Clone, Debug, Serialize)]
pub struct PingExplanation {
    pub turn: EventId,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    pub outcome: PingOutcome,
    #[serde(rename = "reported")]
    pub usage: Usage,
    pub cost: Cost,
}

impl Explainer {
    /// Adds `ping` to the totals, and to its request, which must have been added before.
    pub fn add_ping(&mut self, transcript: &Transcript, ping: &Turn) {
        let usage = transcript.replies_to(ping.id).first().map(|reply| reply.usage);
        let cost = usage.map(|usage| RequestCost::new(ping, &usage).total()).unwrap_or_default();
        let totals = &mut self.explanation.totals;
        totals.ping_count += 1;
        totals.ping_cost += cost;
        totals.cost += cost;

        let number = ping.parent_id.and_then(|turn_id| self.number_by_turn.get(&turn_id));
        let requests = &mut self.explanation.requests;
        if let Some(Ok(index)) = number.map(|number| requests.binary_search_by_key(number, |request| request.number)) {
            requests[index].pings.push(PingExplanation {
                turn: ping.id,
                timestamp: ping.timestamp,
                outcome: PingOutcome::from_usage(usage.as_ref()),
                usage: usage.unwrap_or_default(),
                cost,
            });
        }
    }
}

impl super::RequestExplanation {
    /// Describes the pings that followed this request, or returns `None` if there were none.
    pub fn describe_pings(&self) -> Option<String> {
        let ending = match self.pings.last()?.outcome {
            PingOutcome::Renewed => "",
            PingOutcome::Missed => ", stopped by a cache miss",
            PingOutcome::Failed => ", stopped by an error",
        };
        let plural_suffix = if self.pings.len() == 1 { "" } else { "s" };
        Some(format!("{} keep-warm ping{plural_suffix}{ending}", self.pings.len()))
    }

    pub fn sum_ping_cost(&self) -> Cost {
        self.pings.iter().fold(Cost::default(), |sum, ping| sum + ping.cost)
    }
}
