//! The failover policy: which failures allow another endpoint, and which endpoints may be tried next.
//!
//! A request has a list of routes. Its own has the index 0, and its fallback routes follow in order.

use super::routing::{Availability, EndpointStatus};

/// The most times that one request is repeated within a route after a 429, 503 or 529.
const MAX_BUSY_RETRIES_PER_ROUTE: usize = 3;

/// A pool earns one retry for this many requests, and can save up [`MAX_SAVED_RETRIES`].
const REQUESTS_PER_RETRY: u32 = 5;
const MAX_SAVED_RETRIES: u32 = 100;

/// How an attempt failed for a reason other than its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointFailure {
    /// The endpoint did not receive the request.
    Unreachable,
    /// Status 429.
    RateLimited,
    /// Status 503 or 529.
    Overloaded,
    /// The endpoint may be generating a reply, so the request must not be repeated.
    Indeterminate,
}

impl EndpointFailure {
    pub fn from_status(status: u16) -> Option<Self> {
        match status {
            429 => Some(Self::RateLimited),
            503 | 529 => Some(Self::Overloaded),
            // 501 is about the request's path.
            500 | 502.. => Some(Self::Indeterminate),
            _ => None,
        }
    }
}

/// Limits a pool's retries to a share of its requests, so that they cannot multiply an overload.
#[derive(Debug, Default)]
pub struct RetryBudget {
    /// The number of requests that it takes to restore the whole budget.
    deficit: u32,
}

impl RetryBudget {
    pub fn record_request(&mut self) {
        self.deficit = self.deficit.saturating_sub(1);
    }

    /// Returns whether a retry is allowed, and if so counts it.
    pub fn try_withdraw(&mut self) -> bool {
        let is_allowed = self.deficit + REQUESTS_PER_RETRY <= MAX_SAVED_RETRIES * REQUESTS_PER_RETRY;
        self.deficit += if is_allowed { REQUESTS_PER_RETRY } else { 0 };
        is_allowed
    }
}

/// An endpoint among the routes of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointPosition {
    pub route_index: usize,
    pub endpoint_index: usize,
}

impl EndpointPosition {
    /// The first endpoint of the request's own route, which stores all state that has no known location.
    pub const FIRST: Self = Self { route_index: 0, endpoint_index: 0 };
}

/// The endpoints that one request may no longer use.
#[derive(Debug, Default)]
pub struct FailoverState {
    /// The only endpoint that the request may use, because the request names state that is stored there.
    pub pinned: Option<EndpointPosition>,
    failures: Vec<(EndpointPosition, EndpointFailure)>,
    excluded_routes: Vec<usize>,
}

impl FailoverState {
    /// Returns the index of the route for the next attempt, and the endpoints to select from.
    /// `get_statuses` lists the endpoints of a route. Before any failure there is always a result.
    ///
    /// Ejected endpoints are a last resort, since they may have recovered. One that is cooling down is
    /// used only if the request has no other way to get an upstream's response.
    pub fn list_candidates(
        &self,
        route_indexes: std::ops::Range<usize>,
        get_statuses: impl Fn(usize) -> Vec<EndpointStatus>,
    ) -> Option<(usize, Vec<EndpointStatus>)> {
        let has_response = self.failures.iter().any(|(_, failure)| *failure != EndpointFailure::Unreachable);
        let last_resort = (!has_response).then_some(Availability::CoolingDown);
        for availability in [Availability::Ready, Availability::Ejected].into_iter().chain(last_resort) {
            for route_index in route_indexes.clone().filter(|index| !self.excluded_routes.contains(index)) {
                let mut candidates = get_statuses(route_index);
                candidates.retain(|status| {
                    let position = EndpointPosition { route_index, endpoint_index: status.index };
                    status.availability == availability && self.is_allowed(position)
                });
                if !candidates.is_empty() {
                    return Some((route_index, candidates));
                }
            }
        }
        None
    }

    /// Records `failure`, and returns whether the request may be sent to another endpoint. `budget` is
    /// that of the failed route. It limits neither fallback routes nor attempts that were never
    /// received, because those add no load to the route.
    pub fn record_failure(
        &mut self,
        position: EndpointPosition,
        failure: EndpointFailure,
        budget: &mut RetryBudget,
    ) -> bool {
        if failure == EndpointFailure::Indeterminate {
            return false;
        }
        self.failures.push((position, failure));
        let busy_failures = self.failures.iter().filter(|(other, failure)| {
            other.route_index == position.route_index && *failure != EndpointFailure::Unreachable
        });
        if failure != EndpointFailure::Unreachable
            && (busy_failures.count() > MAX_BUSY_RETRIES_PER_ROUTE || !budget.try_withdraw())
        {
            self.exclude_route(position.route_index);
        }
        true
    }

    pub fn exclude_route(&mut self, route_index: usize) {
        self.excluded_routes.push(route_index);
    }

    fn is_allowed(&self, position: EndpointPosition) -> bool {
        self.pinned.is_none_or(|pinned| pinned == position) && self.failures.iter().all(|(other, _)| *other != position)
    }
}

#[cfg(test)]
mod tests {
    use super::Availability::{CoolingDown, Ejected, Ready};
    use super::EndpointFailure::{Indeterminate, Overloaded, RateLimited, Unreachable};
    use super::*;
    use crate::planner::routing::tests::build_statuses;

    /// Returns the route and endpoint index of each attempt, if every attempt ends in `failure`.
    fn list_attempts(
        mut state: FailoverState,
        routes: &[&[Availability]],
        failure: EndpointFailure,
        budget: &mut RetryBudget,
    ) -> Vec<(usize, usize)> {
        let get_statuses = |route_index: usize| {
            let statuses = build_statuses(&vec![(0, 0.0); routes[route_index].len()]).into_iter();
            statuses
                .map(|status| EndpointStatus { availability: routes[route_index][status.index], ..status })
                .collect()
        };
        let mut attempts = Vec::new();
        while let Some((route_index, candidates)) = state.list_candidates(0..routes.len(), get_statuses) {
            let endpoint_index = candidates[0].index;
            attempts.push((route_index, endpoint_index));
            if !state.record_failure(EndpointPosition { route_index, endpoint_index }, failure, budget) {
                break;
            }
        }
        attempts
    }

    fn list_default_attempts(routes: &[&[Availability]], failure: EndpointFailure) -> Vec<(usize, usize)> {
        list_attempts(FailoverState::default(), routes, failure, &mut RetryBudget::default())
    }

    #[test]
    fn ready_fallback_precedes_an_ejected_endpoint() {
        let routes: [&[_]; 2] = [&[CoolingDown, Ejected, Ready], &[Ready]];
        assert_eq!(list_default_attempts(&routes, Unreachable), [(0, 2), (1, 0), (0, 1), (0, 0)]);
        assert_eq!(list_default_attempts(&routes, RateLimited), [(0, 2), (1, 0), (0, 1)]);
        assert_eq!(list_default_attempts(&routes, Indeterminate), [(0, 2)]);
        assert_eq!(list_default_attempts(&[&[CoolingDown, CoolingDown]], RateLimited), [(0, 0)]);
    }

    #[test]
    fn only_received_attempts_count_toward_the_limit() {
        assert_eq!(list_default_attempts(&[&[Ready; 9]], Unreachable).len(), 9);
        assert_eq!(list_default_attempts(&[&[Ready; 9]], Overloaded).len(), 1 + MAX_BUSY_RETRIES_PER_ROUTE);
    }

    #[test]
    fn exhausted_budget_leaves_only_fallback_routes() {
        let mut budget = RetryBudget::default();
        assert_eq!(std::iter::from_fn(|| budget.try_withdraw().then_some(())).count(), MAX_SAVED_RETRIES as usize);
        let routes: [&[_]; 2] = [&[Ready; 3], &[Ready]];
        assert_eq!(list_attempts(FailoverState::default(), &routes, Overloaded, &mut budget), [(0, 0), (1, 0)]);
        (0..REQUESTS_PER_RETRY).for_each(|_| budget.record_request());
        assert_eq!(list_attempts(FailoverState::default(), &routes, Overloaded, &mut budget), [(0, 0), (0, 1), (1, 0)]);
    }

    #[test]
    fn pinned_request_uses_only_its_endpoint() {
        let pinned = Some(EndpointPosition { route_index: 0, endpoint_index: 1 });
        let state = FailoverState { pinned, ..FailoverState::default() };
        let routes: [&[_]; 2] = [&[Ready, Ejected], &[Ready]];
        assert_eq!(list_attempts(state, &routes, Unreachable, &mut RetryBudget::default()), [(0, 1)]);
    }
}
