//! Decides how a request is sent: its repairs, its compaction and its retries.
//!
//! [`plan_turn`] builds several candidate plans for an attempt, and records the cheapest as a turn:
//!
//! - The *unrepaired* plan is the client's own request.
//! - An *extended* plan reuses an earlier turn's plan, up to the first message that the client changed.
//! - A *relocated* plan is the client's own request, with sections of varying data moved behind the shared text.
//! - A *deferred* plan reuses all of the parent's plan, and postpones the client's changes to it.
//!
//! `repair_table` defines which changes each mode may repair. The `projection` module turns the selected
//! plan into a request body.

mod amendment;
mod attempt;
mod breakpoints;
mod cache_key;
mod candidate;
pub mod compaction;
mod context;
mod deferred_tools;
mod enum_order;
pub mod failover;
mod first_request;
pub mod keep_warm;
mod observation;
mod obstacles;
pub mod prefix_affinity;
mod prefix_evidence;
mod prefix_lookup;
mod prior_turns;
mod prompt_fields;
mod reasoning;
mod relocation;
mod repair_table;
mod report;
pub mod retry;
pub mod routing;
mod selection;
mod turn;
pub mod upstream_state;
mod write_policy;

pub use self::repair_table::is_repairable;
pub use attempt::{AttemptParams, CompactionPolicy, Destination};
pub use reasoning::find_replies_with_valid_reasoning;
pub use turn::{PlannedTurn, plan_turn};
