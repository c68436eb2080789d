//! Decides how to avoid paying for expired cache entries. `docs/keep-warm.md` describes the method.
//!
//! | File | Decides |
//! |---|---|
//! | `observation` | What a request adds to the tenant's pause statistics |
//! | `policy` | From those statistics, the number of pings in a pause and the lifetime of refrain's breakpoints |
//! | `lifetime` | The lifetime and the write price of one request's cache entry |
//! | `ping` | Whether and when a turn gets its next ping, and what that ping is |
//! | `estimate` | What pings would have saved, if they are off |
//! | `schedule` | The order in which pending pings are sent |

mod estimate;
mod lifetime;
mod observation;
mod ping;
mod policy;
mod schedule;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(super) use self::estimate::estimate_keep_warm;
pub(super) use self::lifetime::{get_client_write_price, record_lifetime, select_own_lifetimes};
pub use self::observation::{build_pause_observation, get_pause_scope};
pub use self::ping::{build_ping_reply, build_ping_turn, find_next_ping_time};
pub(super) use self::policy::BreakpointLifetime;
pub use self::schedule::PingSchedule;
use crate::cache::PauseStatistics;

/// The inputs of the keep-warm policy for one attempt.
#[derive(Clone, Debug)]
pub struct KeepWarmParams {
    pub statistics: Arc<PauseStatistics>,
    pub status: KeepWarmStatus,
    /// A recent ping of this tenant failed, missed the cache or exceeded the budget, so no lifetime may rely on pings.
    pub has_recent_ping_failure: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepWarmStatus {
    On,
    Off,
    /// The request's credential may not be used for pings, whatever the settings are.
    Forbidden,
}
