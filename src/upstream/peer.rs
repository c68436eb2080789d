//! The address of one upstream request.

use std::sync::Arc;

use crate::config::{Endpoint, Route};
use crate::transcript::Digest;

/// One endpoint of a route.
#[derive(Clone, Debug)]
pub struct Peer {
    pub route: Arc<Route>,
    pub endpoint: Arc<Endpoint>,
    /// The client did not address this upstream, so its credentials and private headers are not sent.
    pub is_foreign: bool,
}

impl Peer {
    pub fn new(route: &Arc<Route>, endpoint_index: usize) -> Self {
        Self { route: route.clone(), endpoint: route.endpoints[endpoint_index].clone(), is_foreign: false }
    }

    /// Returns the endpoint of `route` that has the cache `cache_id`.
    pub fn find(route: &Arc<Route>, cache_id: Digest) -> Option<Self> {
        route.find_endpoint_index(cache_id).map(|index| Self::new(route, index))
    }
}
