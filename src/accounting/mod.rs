//! What a request cost, and what it would have cost if the client had called the upstream directly.
//!
//! The log, the metrics, session totals, `explain`, `replay` and the pages all take their amounts from here.
//!
//! | File | Defines |
//! |---|---|
//! | `pricing` | The price of each kind of token: uncached, cache read, cache write and output |
//! | `format` | How an amount is written |
//! | `request` | Which tokens one request is billed for, and which requests refrain issued itself |
//! | `delivery` | How reported usage corrects the estimates, for the prompt that was sent and for its alternatives |
//! | `causes` | What each cause of a cache miss cost, and cache writes that were not read |
//! | `pings` | The outcome and the cost of a keep-warm ping |
//! | `tokens` | Which of a prompt's tokens hit the cache, and why the others missed it |
//! | `totals`, `session`, `groups` | The stored sums for an hour, for a session, and by route, model and user |
//! | `loss` | The amount by which sessions and requests are ranked |
//! | `savings` | The sums since the process started |

mod causes;
mod delivery;
mod format;
mod groups;
mod loss;
mod pings;
mod pricing;
mod request;
mod savings;
mod session;
mod tokens;
mod totals;

pub use causes::LossTotals;
pub use groups::UsageLabels;
pub use loss::Loss;
pub use pings::PingOutcome;
pub use pricing::Cost;
pub use request::RequestCost;
pub use savings::SavingsTotals;
pub use session::SessionStats;
pub use tokens::{CacheMisses, TokenBreakdown};
pub use totals::UsageTotals;
