//! The table that maps each cause of a change to its repair in each mode.
//!
//! The table only permits a repair. The planner makes it if the upstream supports it and it costs less
//! than a cache break. `docs/repairs.md` presents the same table to users.

use crate::transcript::{Cause, Mode, Repair};

enum RepairRule {
    /// The change does not alter the meaning of the prompt. Every mode repairs it, and a cache break is
    /// attributed to it only if there is no other cause.
    Incidental(Repair),
    /// The change is intended, and every mode can convey it without changing the prefix.
    AllModes(Repair),
    /// The repair keeps sending something that the client removed, so only `economy` makes it.
    EconomyOnly(Repair),
    /// The change is always sent as it is, and breaks the cache.
    Never,
}

/// This match has no wildcard, so a new cause does not compile until it has a rule.
fn get_rule(cause: Cause) -> RepairRule {
    use RepairRule::{AllModes, EconomyOnly, Incidental, Never};
    match cause {
        Cause::Respelled => Incidental(Repair::Spelling),
        Cause::ToolsReordered => Incidental(Repair::ToolOrder),
        Cause::Clock => Incidental(Repair::Clock),
        Cause::VolatileValue => Incidental(Repair::VolatileValue),

        Cause::ReasoningDropped => AllModes(Repair::ReasoningRestored),
        Cause::SystemLineAdded => AllModes(Repair::AddedLines),
        Cause::ToolAdded => AllModes(Repair::AddedTools),

        Cause::SystemLineWithdrawn | Cause::SystemRewritten => EconomyOnly(Repair::RewrittenLines),
        Cause::BlockRewritten => EconomyOnly(Repair::RewrittenBlock),
        Cause::ToolWithdrawn => EconomyOnly(Repair::RestrictedTools),
        Cause::ResultPruned | Cause::WindowSlid | Cause::ReminderMoved => EconomyOnly(Repair::HeldBack),

        Cause::ModelChanged
        | Cause::ToolChanged
        | Cause::MessageEdited
        | Cause::MessageRemoved
        | Cause::MessageInserted
        | Cause::ClientCompaction => Never,
        // refrain itself causes these breaks.
        Cause::Compaction | Cause::Scheduled | Cause::Refusal | Cause::EndpointChanged => Never,
        // These are not changes.
        Cause::BetweenConversations | Cause::Expired | Cause::ProviderMiss | Cause::UnreadWrite => Never,
    }
}

/// Returns the repair that `mode` permits for `cause`, or `None` if the change must break the cache.
/// `observe` plans like `faithful`, in order to report what that mode would save.
pub fn select_repair(cause: Cause, mode: Mode) -> Option<Repair> {
    match (get_rule(cause), mode) {
        (RepairRule::Incidental(repair) | RepairRule::AllModes(repair), _) => Some(repair),
        (RepairRule::EconomyOnly(repair), Mode::Economy) => Some(repair),
        (RepairRule::EconomyOnly(_), Mode::Faithful | Mode::Observe) | (RepairRule::Never, _) => None,
    }
}

pub fn is_repairable(cause: Cause, mode: Mode) -> bool {
    select_repair(cause, mode).is_some()
}

/// Whether a change with this `cause` leaves the meaning of the prompt as it was.
pub fn is_incidental(cause: Cause) -> bool {
    matches!(get_rule(cause), RepairRule::Incidental(_))
}
