//! Determines why a change was not repaired, although some mode has a repair for its cause.

use super::amendment::accepts_system_message;
use super::context::PlanningContext;
use super::repair_table::is_repairable;
use crate::transcript::{Cause, Change, Mode, RepairObstacle, Role};

/// Returns the obstacle for each cause among the unrepaired `changes`.
pub fn list_obstacles(context: &PlanningContext, changes: &[Change]) -> Vec<(Cause, RepairObstacle)> {
    let mut obstacles: Vec<(Cause, RepairObstacle)> = Vec::new();
    for change in changes.iter().filter(|change| !change.is_repaired && is_repairable(change.cause, Mode::Economy)) {
        if obstacles.iter().all(|(cause, _)| *cause != change.cause) {
            obstacles.push((change.cause, find_obstacle(context, change.cause, changes)));
        }
    }
    obstacles
}

/// The checks are in order of precedence, so that a mode is suggested only if the upstream supports its repair.
fn find_obstacle(context: &PlanningContext, cause: Cause, changes: &[Change]) -> RepairObstacle {
    let (aligned, attempt) = (context.aligned, context.attempt);
    let (rules, mode) = (&attempt.rules, attempt.target.mode);
    let last_role = aligned.request.messages.last().map(|message| message.wire_message.role());
    let is_unsupported = match cause {
        Cause::SystemLineAdded => mode != Mode::Economy && !accepts_system_message(rules.late_system, last_role),
        Cause::ToolAdded => !rules.late_tools.supports_dialect(attempt.target.dialect),
        Cause::ToolWithdrawn => !rules.allowed_tools && !aligned.request.preamble.tools.is_empty(),
        Cause::ReasoningDropped => !attempt.sends_reasoning(),
        _ => false,
    };
    if attempt.skip_optional_repairs {
        RepairObstacle::RepairsRefused
    } else if is_unsupported {
        RepairObstacle::Unsupported
    } else if !is_repairable(cause, mode) {
        RepairObstacle::NeedsEconomy
    } else if !aligned.lineage.is_parent_verified {
        RepairObstacle::UnverifiedParent
    } else if context.get_cached_parent().is_none_or(|parent| context.has_expired(parent)) {
        RepairObstacle::ColdCache
    } else if changes.iter().any(|other| !other.is_repaired && !is_repairable(other.cause, mode)) {
        RepairObstacle::OtherBreak
    } else if last_role == Some(Role::Assistant) {
        RepairObstacle::TrailingAssistant
    } else {
        RepairObstacle::NoCheaperPlan
    }
}
