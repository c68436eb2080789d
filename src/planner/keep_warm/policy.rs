//! Minimises the expected cost of a pause. All costs are per prompt token, as multiples of the input token price.

use jiff::Timestamp;

use crate::cache::{MAX_PAUSE_LIFETIMES, PauseClass, PauseSample, PauseStatistics, ReturnCurve};
use crate::profile::ModelRules;

/// The most pings in one pause, whatever the statistics are.
const MAX_PINGS_PER_PAUSE: u32 = 24;

/// A ping precedes the expiry by the lifetime divided by this, which is 10 seconds for a lifetime of 5 minutes.
const MARGIN_DIVISOR: f64 = 30.0;
/// For a short lifetime the margin is this many seconds, or a third of the lifetime if that is less.
const MIN_MARGIN_SECONDS: f64 = 1.0;

/// The assumed durations of the pauses that outlast the default lifetime: multiples of that lifetime, each with its
/// share. The remaining share never ends.
const LONG_PAUSE_PRIOR: [(f64, f64); 7] =
    [(1.3, 0.2), (1.8, 0.15), (2.5, 0.15), (3.5, 0.07), (5.0, 0.05), (7.0, 0.04), (10.5, 0.04)];
/// `LONG_PAUSE_PRIOR` counts as this many observed pauses.
const LONG_PAUSE_PRIOR_COUNT: f64 = 3.0;

/// The lifetime of breakpoints is chosen as if this many requests had had an immediate successor, and this many none.
const PRIOR_CONTINUED_COUNT: f64 = 2.6;
const PRIOR_ABANDONED_COUNT: f64 = 1.4;
/// A longer lifetime is chosen only if it costs less than this fraction of what the default lifetime costs.
const MAX_LONG_LIFETIME_COST_FRACTION: f64 = 0.95;

/// The lifetime and the prices of one cache entry.
#[derive(Clone, Copy)]
pub(super) struct EntryTerms {
    pub ttl_seconds: f64,
    pub read_price: f64,
    pub write_price: f64,
}

/// The lifetime of the breakpoints that refrain places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakpointLifetime<'a> {
    Default,
    /// A key of the profile's `cache.lifetimes`.
    Named(&'a str),
    /// No lifetime is expected to repay the cache write.
    Unprofitable,
}

/// The pauses of one class at one time.
#[derive(Clone, Copy)]
pub(super) struct PausePolicy<'a> {
    pub statistics: &'a PauseStatistics,
    pub class: PauseClass,
    pub default_ttl_seconds: f64,
    pub now: Timestamp,
}

impl<'a> BreakpointLifetime<'a> {
    pub fn get_name(self) -> Option<&'a str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

impl EntryTerms {
    /// Returns the seconds from one use of the entry to the ping that renews it.
    pub fn get_ping_interval(&self) -> f64 {
        let margin_seconds = (self.ttl_seconds / MARGIN_DIVISOR).max(MIN_MARGIN_SECONDS).min(self.ttl_seconds / 3.0);
        self.ttl_seconds - margin_seconds
    }

    /// Returns the seconds for which the entry stays cached if it gets `ping_count` pings.
    pub fn get_covered_seconds(&self, ping_count: u32) -> f64 {
        self.ttl_seconds + f64::from(ping_count) * self.get_ping_interval()
    }
}

impl PausePolicy<'_> {
    /// Returns the number of pings after which an idle conversation is left to expire. `ping_price` is the cost of
    /// one ping per cached token.
    pub fn select_ping_limit(&self, terms: EntryTerms, ping_price: f64) -> u32 {
        let abandoned_share = 1.0 - LONG_PAUSE_PRIOR.iter().map(|(_, share)| share).sum::<f64>();
        let prior = LONG_PAUSE_PRIOR.map(|(lifetime_count, share)| {
            PauseSample::ended(lifetime_count * self.default_ttl_seconds, share * LONG_PAUSE_PRIOR_COUNT)
        });
        let prior = prior.into_iter().chain([PauseSample::abandoned(abandoned_share * LONG_PAUSE_PRIOR_COUNT)]);
        self.optimize_pings(&self.statistics.estimate_curve(self.class, prior, self.now), terms, ping_price).0
    }

    /// Returns the lifetime with the lowest expected cost. `recent_pause_seconds` holds the conversation's own
    /// latest pauses, newest first. `sends_pings` says whether pings will renew the entry.
    pub fn select_lifetime<'r>(
        &self,
        rules: &'r ModelRules,
        recent_pause_seconds: &[f64],
        sends_pings: bool,
    ) -> BreakpointLifetime<'r> {
        let prior = [PauseSample::ended(0.0, PRIOR_CONTINUED_COUNT), PauseSample::abandoned(PRIOR_ABANDONED_COUNT)];
        let recent_pauses = recent_pause_seconds.iter().map(|&seconds| PauseSample::ended(seconds, 1.0));
        let curve = self.statistics.estimate_curve(self.class, prior.into_iter().chain(recent_pauses), self.now);
        let compute_cost = |ttl_seconds: f64, write_price: f64| {
            let terms = EntryTerms { ttl_seconds, read_price: rules.prices.read, write_price };
            let reused_fraction = curve.get_reused_fraction(ttl_seconds);
            let ping_saving = if sends_pings { self.optimize_pings(&curve, terms, terms.read_price).1 } else { 0.0 };
            reused_fraction * terms.read_price + (1.0 - reused_fraction) * write_price - ping_saving
        };

        let default_cost = compute_cost(self.default_ttl_seconds, rules.prices.write);
        let (mut best, mut best_cost) = (BreakpointLifetime::Default, default_cost);
        for (name, lifetime) in &rules.cache.lifetimes {
            let cost = compute_cost(lifetime.seconds as f64, lifetime.write.unwrap_or(rules.prices.write));
            if cost < best_cost.min(MAX_LONG_LIFETIME_COST_FRACTION * default_cost) {
                (best, best_cost) = (BreakpointLifetime::Named(name), cost);
            }
        }
        // Only a conversation whose own last pause was too long loses its breakpoints, whatever the tenant's others do.
        let has_paused = recent_pause_seconds.first().is_some_and(|&seconds| seconds > self.default_ttl_seconds);
        if best_cost > 1.0 && has_paused { BreakpointLifetime::Unprofitable } else { best }
    }

    /// Returns the ping limit with the highest expected net saving, and that saving.
    fn optimize_pings(&self, curve: &ReturnCurve, terms: EntryTerms, ping_price: f64) -> (u32, f64) {
        let reused_without_pings = curve.get_reused_fraction(terms.ttl_seconds);
        let (mut best, mut ping_cost) = ((0, 0.0), 0.0);
        for ping_count in 1..=MAX_PINGS_PER_PAUSE {
            let covered_seconds = terms.get_covered_seconds(ping_count);
            if covered_seconds > MAX_PAUSE_LIFETIMES * self.default_ttl_seconds {
                break;
            }
            ping_cost += ping_price * curve.get_idle_fraction(f64::from(ping_count) * terms.get_ping_interval());
            let gained_fraction = curve.get_reused_fraction(covered_seconds) - reused_without_pings;
            let net_saving = gained_fraction * (terms.write_price - terms.read_price) - ping_cost;
            if net_saving > best.1 {
                best = (ping_count, net_saving);
            }
        }
        best
    }
}
