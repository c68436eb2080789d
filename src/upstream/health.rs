//! The health of one endpoint: ejection after failures, gradual recovery, and `Retry-After`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use http::HeaderMap;
use http::header::RETRY_AFTER;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use crate::planner::failover::EndpointFailure;

/// The number of consecutive server errors that eject an endpoint. One connection failure is enough.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;

/// The time between probes. The delay of the first one doubles with each ejection since the endpoint was
/// last healthy, up to [`MAX_PROBE_DELAY`].
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROBE_DELAY: Duration = Duration::from_secs(60);

/// A recovering endpoint's weight starts at this value. It rises by 1 over [`RECOVERY_DURATION`], and by
/// [`WEIGHT_PER_SUCCESS`] with each successful request.
const INITIAL_WEIGHT: f32 = 0.1;
const RECOVERY_DURATION: Duration = Duration::from_secs(30);
const WEIGHT_PER_SUCCESS: f32 = 0.02;

/// The cooldown after a 429 without `Retry-After`.
pub(super) const DEFAULT_COOLDOWN: Duration = Duration::from_secs(1);
const MAX_COOLDOWN: Duration = Duration::from_secs(600);
const MAX_COOLDOWN_SCOPES: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
enum HealthState {
    #[default]
    Healthy,
    Ejected {
        next_probe_at: Instant,
    },
    Recovering {
        since: Instant,
        success_count: u32,
    },
}

#[derive(Debug, Default)]
pub(super) struct Health {
    state: HealthState,
    consecutive_failures: u32,
    consecutive_ejections: u32,
    /// The end of each cooldown, by the hash of the requests that it applies to.
    cooldowns: HashMap<u64, Instant>,
}

impl Health {
    pub fn is_ejected(&self) -> bool {
        matches!(self.state, HealthState::Ejected { .. })
    }

    /// Returns the endpoint's share of a normal load once it is not ejected.
    pub fn get_weight(&self, now: Instant) -> f32 {
        let HealthState::Recovering { since, success_count } = self.state else { return 1.0 };
        let progress = now.saturating_duration_since(since).div_duration_f32(RECOVERY_DURATION);
        (INITIAL_WEIGHT + progress + WEIGHT_PER_SUCCESS * success_count as f32).min(1.0)
    }

    pub fn record_success(&mut self, now: Instant) {
        self.consecutive_failures = 0;
        if let HealthState::Recovering { success_count, .. } = &mut self.state {
            *success_count += 1;
            if self.get_weight(now) >= 1.0 {
                (self.state, self.consecutive_ejections) = (HealthState::Healthy, 0);
            }
        }
    }

    /// Returns whether `failure` ejected the endpoint.
    pub fn record_failure(&mut self, failure: EndpointFailure, now: Instant) -> bool {
        // A rate limit may apply to one client's key only.
        if failure == EndpointFailure::RateLimited || self.is_ejected() {
            return false;
        }
        // Only a success resets the count, so an endpoint that only answers probes is ejected again at once.
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        if failure != EndpointFailure::Unreachable && self.consecutive_failures < MAX_CONSECUTIVE_FAILURES {
            return false;
        }
        let delay = PROBE_INTERVAL.saturating_mul(2u32.saturating_pow(self.consecutive_ejections));
        self.state = HealthState::Ejected { next_probe_at: now + delay.min(MAX_PROBE_DELAY) };
        self.consecutive_ejections = self.consecutive_ejections.saturating_add(1);
        true
    }

    /// Ends an ejection. Returns whether there was one.
    pub fn start_recovery(&mut self, now: Instant) -> bool {
        let was_ejected = self.is_ejected();
        if was_ejected {
            self.state = HealthState::Recovering { since: now, success_count: 0 };
        }
        was_ejected
    }

    /// Returns whether a probe is due, and if so schedules the next one.
    pub fn take_due_probe(&mut self, now: Instant) -> bool {
        let is_due = matches!(self.state, HealthState::Ejected { next_probe_at } if next_probe_at <= now);
        if is_due {
            self.state = HealthState::Ejected { next_probe_at: now + PROBE_INTERVAL };
        }
        is_due
    }

    pub fn start_cooldown(&mut self, scope: u64, duration: Duration, now: Instant) {
        self.cooldowns.retain(|_, ends_at| *ends_at > now);
        if self.cooldowns.len() < MAX_COOLDOWN_SCOPES {
            let ends_at = self.cooldowns.entry(scope).or_insert(now);
            *ends_at = (now + duration.min(MAX_COOLDOWN)).max(*ends_at);
        }
    }

    pub fn is_cooling_down(&self, scope: u64, now: Instant) -> bool {
        self.cooldowns.get(&scope).is_some_and(|ends_at| *ends_at > now)
    }
}

/// Reads `Retry-After`, which is a number of seconds or an HTTP date (RFC 9110, section 10.2.3).
pub(super) fn parse_retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => DateTimeParser::new().parse_timestamp(value).ok()?.duration_since(now).try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::EndpointFailure::{Indeterminate, RateLimited, Unreachable};
    use super::*;

    #[test]
    fn only_consecutive_server_errors_eject() {
        let (mut health, now) = (Health::default(), Instant::now());
        assert!((0..20).all(|_| !health.record_failure(RateLimited, now)));
        for _ in 0..2 {
            health.record_success(now);
            assert!((1..MAX_CONSECUTIVE_FAILURES).all(|_| !health.record_failure(Indeterminate, now)));
        }
        assert!(health.record_failure(Indeterminate, now) && health.is_ejected());
    }

    #[test]
    fn probe_delay_doubles_until_the_endpoint_has_recovered() {
        let (mut health, mut now) = (Health::default(), Instant::now());
        for delay_seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
            assert!(health.record_failure(Unreachable, now));
            now += Duration::from_secs(delay_seconds);
            assert!(!health.take_due_probe(now - Duration::from_millis(1)));
            assert!(health.take_due_probe(now) && !health.take_due_probe(now) && health.start_recovery(now));
        }
        assert_eq!(health.get_weight(now), INITIAL_WEIGHT);
        assert!((0.55..0.65).contains(&health.get_weight(now + RECOVERY_DURATION / 2)));
        now += RECOVERY_DURATION;
        health.record_success(now);
        assert!(health.record_failure(Unreachable, now) && health.take_due_probe(now + PROBE_INTERVAL));
    }

    #[test]
    fn cooldown_applies_to_its_scope_until_it_ends() {
        let (mut health, now) = (Health::default(), Instant::now());
        health.start_cooldown(1, Duration::MAX, now);
        health.start_cooldown(1, DEFAULT_COOLDOWN, now);
        assert!(health.is_cooling_down(1, now + MAX_COOLDOWN / 2) && !health.is_cooling_down(2, now));
        assert!(!health.is_cooling_down(1, now + MAX_COOLDOWN));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let parse = |value: &str| {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]);
            parse_retry_after(&headers, "2027-01-09T07:00:00Z".parse().unwrap()).map(|delay| delay.as_millis())
        };
        assert_eq!([parse("3"), parse("0.5"), parse("Sat, 09 Jan 2027 07:01:00 GMT")], [3000, 500, 60_000].map(Some));
        assert_eq!(["-1", "NaN", "soon", "Sat, 09 Jan 2027 06:00:00 GMT"].map(parse), [None; 4]);
    }
}
