//! The selection policy: which endpoint of a pool receives an attempt.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::transcript::Digest;

/// An endpoint is overloaded once its open requests reach this count plus [`OVERLOAD_FACTOR`] times
/// the mean of the other candidates.
const OVERLOAD_MARGIN: f32 = 8.0;
const OVERLOAD_FACTOR: f32 = 1.5;

/// A fully cached prompt outweighs this much load, plus [`CACHE_CREDIT_FRACTION`] of the endpoint's load.
const CACHE_CREDIT: f32 = 4.0;
const CACHE_CREDIT_FRACTION: f32 = 0.25;

/// An endpoint with less load than this is unused.
const MIN_USED_LOAD: f32 = 0.5;

/// A pool's placement counts decay by a factor of e over this many placements per endpoint.
const PLACEMENT_WINDOW: f32 = 64.0;

/// Whether an endpoint should receive requests. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    Ready,
    /// The endpoint has failed, and no probe has succeeded since.
    Ejected,
    /// The endpoint's `Retry-After` has not elapsed.
    CoolingDown,
}

/// The health and load of one endpoint at the time of a selection.
#[derive(Clone, Copy, Debug)]
pub struct EndpointStatus {
    /// The endpoint's index in its route.
    pub index: usize,
    pub cache_id: Digest,
    pub availability: Availability,
    /// The endpoint's share of a normal load: 1, or less while it recovers.
    pub weight: f32,
    pub in_flight_count: usize,
    /// The decayed count of conversations that were placed on the endpoint. It stands for the load that
    /// they will cause, which the open requests do not show while an agent runs its tools.
    pub recent_placements: f32,
}

impl EndpointStatus {
    fn get_load(&self) -> f32 {
        self.in_flight_count as f32 + self.recent_placements
    }
}

/// Returns the candidate with `cache_id`, which has the conversation cached, unless it is overloaded.
pub fn find_sticky_endpoint(candidates: &[EndpointStatus], cache_id: Digest) -> Option<&EndpointStatus> {
    let endpoint = candidates.iter().find(|candidate| candidate.cache_id == cache_id)?;
    (!build_overload_test(candidates)(endpoint)).then_some(endpoint)
}

/// Selects the endpoint for a conversation that has none, or has to leave its own. Returns `None` only
/// if `candidates` is empty.
///
/// `get_cached_fraction` returns the share of the prompt that a cache holds. Ties are broken by
/// rendezvous hashing of `request_hash`, so that processes with the same inputs select alike.
pub fn place_conversation(
    candidates: &[EndpointStatus],
    request_hash: Digest,
    get_cached_fraction: impl Fn(Digest) -> f32,
) -> Option<&EndpointStatus> {
    let is_overloaded = build_overload_test(candidates);
    // Sharing a prefix does not make up for an unused server, whose whole cache would be wasted.
    let has_unused_endpoint =
        candidates.iter().any(|endpoint| endpoint.weight >= 1.0 && endpoint.get_load() < MIN_USED_LOAD);
    let seed = xxh3_64_with_seed(&request_hash.0, 0);
    let scored = candidates.iter().filter(|endpoint| !is_overloaded(endpoint)).map(|endpoint| {
        let load = (endpoint.get_load() + 1.0) / endpoint.weight;
        let cached_fraction = if has_unused_endpoint { 0.0 } else { get_cached_fraction(endpoint.cache_id) };
        let cache_credit = cached_fraction * (CACHE_CREDIT + CACHE_CREDIT_FRACTION * load);
        (load - cache_credit, xxh3_64_with_seed(&endpoint.cache_id.0, seed), endpoint)
    });
    scored.min_by(|left, right| left.0.total_cmp(&right.0).then(left.1.cmp(&right.1))).map(|(.., endpoint)| endpoint)
}

/// Returns the factor by which each placement in a pool of `endpoint_count` scales all earlier ones.
pub fn get_placement_decay(endpoint_count: usize) -> f32 {
    1.0 - 1.0 / (PLACEMENT_WINDOW * endpoint_count as f32)
}

/// The candidate with the fewest open requests is never overloaded.
fn build_overload_test(candidates: &[EndpointStatus]) -> impl Fn(&EndpointStatus) -> bool {
    let total_count: usize = candidates.iter().map(|candidate| candidate.in_flight_count).sum();
    let other_count = candidates.len().saturating_sub(1);
    move |endpoint| {
        let mean_of_others = (total_count - endpoint.in_flight_count) as f32 / other_count.max(1) as f32;
        other_count > 0 && endpoint.in_flight_count as f32 >= OVERLOAD_MARGIN + OVERLOAD_FACTOR * mean_of_others
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Builds ready endpoints from pairs of open requests and recent placements.
    pub fn build_statuses(loads: &[(usize, f32)]) -> Vec<EndpointStatus> {
        let build_status = |(index, &(in_flight_count, recent_placements)): (usize, &(usize, f32))| EndpointStatus {
            index,
            cache_id: Digest::from_parts(&[&index.to_le_bytes()]),
            availability: Availability::Ready,
            weight: 1.0,
            in_flight_count,
            recent_placements,
        };
        loads.iter().enumerate().map(build_status).collect()
    }

    fn place_with_first_cached(statuses: &[EndpointStatus], fraction: f32) -> usize {
        let get_fraction = |cache_id| if cache_id == statuses[0].cache_id { fraction } else { 0.0 };
        place_conversation(statuses, Digest::default(), get_fraction).unwrap().index
    }

    #[test]
    fn conversation_stays_until_its_endpoint_is_overloaded() {
        for (loads, expected) in [([7, 0], true), ([8, 0], false), ([60, 50], true), ([90, 50], false)] {
            let statuses = build_statuses(&loads.map(|count| (count, 0.0)));
            assert_eq!(find_sticky_endpoint(&statuses, statuses[0].cache_id).is_some(), expected, "{loads:?}");
        }
        let only_endpoint = build_statuses(&[(1000, 0.0)]);
        assert!(find_sticky_endpoint(&only_endpoint, only_endpoint[0].cache_id).is_some());
    }

    #[test]
    fn cached_prefix_outweighs_a_proportional_imbalance() {
        let slightly_uneven = build_statuses(&[(1, 12.0), (0, 10.0)]);
        assert_eq!(place_with_first_cached(&slightly_uneven, 0.9), 0);
        assert_eq!(place_with_first_cached(&slightly_uneven, 0.1), 1);
        assert_eq!(place_with_first_cached(&build_statuses(&[(1, 30.0), (0, 10.0)]), 1.0), 1);
        assert_eq!(place_with_first_cached(&build_statuses(&[(9, 0.0), (0, 60.0)]), 1.0), 1);
    }

    #[test]
    fn unused_endpoint_outweighs_a_cached_prefix() {
        assert_eq!(place_with_first_cached(&build_statuses(&[(0, 1.0), (0, 0.0)]), 1.0), 1);
        assert_eq!(place_with_first_cached(&build_statuses(&[(0, 2.0), (0, 1.0)]), 1.0), 0);
    }

    #[test]
    fn recovering_endpoint_gets_a_share_that_follows_its_weight() {
        let mut statuses = build_statuses(&[(0, 0.0), (0, 0.0)]);
        statuses[0].weight = 0.25;
        for _ in 0..50 {
            let index = place_with_first_cached(&statuses, 0.0);
            statuses[index].recent_placements += 1.0;
        }
        assert_eq!(statuses[0].recent_placements, 10.0);
    }

    #[test]
    fn placement_always_succeeds_and_ignores_the_order_of_endpoints() {
        let mut random = fastrand::Rng::with_seed(16);
        for round in 0..500u32 {
            let loads: Vec<_> = (0..random.usize(1..9)).map(|_| (random.usize(..3) * 20, 0.0)).collect();
            let (mut statuses, key) = (build_statuses(&loads), Digest::from_parts(&[&round.to_le_bytes()]));
            let expected = place_conversation(&statuses, key, |_| 0.0).unwrap().cache_id;
            random.shuffle(&mut statuses);
            assert_eq!(place_conversation(&statuses, key, |_| 0.0).unwrap().cache_id, expected);
        }
    }
}
