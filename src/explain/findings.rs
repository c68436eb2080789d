//! Groups a request's changes by cause, and classifies the effect of each group.

use super::change_diff;
use super::diff::DiffLimits;
use super::model::{ChangeEffect, Finding};
use crate::ingest::are_harmless;
use crate::planner::is_repairable;
use crate::transcript::{CacheBreak, Change, Mode, RepairObstacle, Turn};

/// The differences between a request and the earlier request `old`.
pub struct RequestComparison<'a> {
    pub old: &'a Turn,
    pub changes: &'a [Change],
    pub cache_break: Option<CacheBreak>,
}

impl RequestComparison<'_> {
    /// Returns the findings for the request `new` in prompt order. `tokens_saved` is the gain from all of its repairs.
    pub fn build_findings(&self, new: &Turn, tokens_saved: u64, diff_limits: Option<DiffLimits>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for group in self.group_changes() {
            let Some(first_change) = group.first() else { continue };
            let effect = self.classify_effect(&group, new);
            findings.push(Finding {
                cause: first_change.cause,
                effect,
                position: first_change.position,
                change_count: group.len(),
                tokens_lost: 0,
                tokens_saved: 0,
                obstacle: find_obstacle(first_change, new).filter(|_| effect != ChangeEffect::Harmless),
                diff: diff_limits
                    .map(|limits| change_diff::diff_changes(&group, self.old, new, limits))
                    .unwrap_or_default(),
            });
        }
        findings.sort_by_key(|finding| finding.position);

        if let Some(cache_break) = self.cache_break {
            // Of the findings with the break's cause, prefer one that was not repaired.
            let candidates = findings.iter_mut().filter(|finding| finding.cause == cache_break.cause);
            if let Some(finding) = candidates.min_by_key(|finding| finding.effect == ChangeEffect::Repaired) {
                finding.tokens_lost = cache_break.tokens_lost;
            }
        }
        if let Some(finding) = findings.iter_mut().find(|finding| finding.effect == ChangeEffect::Repaired) {
            finding.tokens_saved = tokens_saved;
        }
        // All findings in the system prompt have the same diff, which only the first one keeps.
        for index in (1..findings.len()).rev() {
            if findings[index].diff == findings[index - 1].diff {
                findings[index].diff.clear();
            }
        }
        findings
    }

    /// Groups the changes by cause and by whether they were repaired. A cache break whose cause is not among the
    /// client's changes forms a group of its own.
    fn group_changes(&self) -> Vec<Vec<Change>> {
        let mut groups: Vec<Vec<Change>> = Vec::new();
        if let Some(cache_break) = self.cache_break
            && self.changes.iter().all(|change| change.cause != cache_break.cause)
        {
            groups.push(vec![Change {
                position: cache_break.position,
                previous_position: None,
                cause: cache_break.cause,
                is_repaired: false,
            }]);
        }
        for &change in self.changes {
            let is_same_kind = |other: &Change| (other.cause, other.is_repaired) == (change.cause, change.is_repaired);
            match groups.iter_mut().find(|group| group.first().is_some_and(is_same_kind)) {
                Some(group) => group.push(change),
                None => groups.push(vec![change]),
            }
        }
        groups
    }

    fn classify_effect(&self, group: &[Change], new: &Turn) -> ChangeEffect {
        let caused_break =
            self.cache_break.is_some_and(|cache_break| group.iter().any(|change| change.cause == cache_break.cause));
        if !caused_break && are_harmless(group, &self.old.request, &new.request) {
            return ChangeEffect::Harmless;
        }
        match group.iter().all(|change| change.is_repaired) {
            true if new.target.mode == Mode::Observe => ChangeEffect::Repairable,
            true => ChangeEffect::Repaired,
            false if self.cache_break.is_some() => ChangeEffect::Broke,
            false => ChangeEffect::Cold,
        }
    }
}

fn find_obstacle(change: &Change, turn: &Turn) -> Option<RepairObstacle> {
    if change.is_repaired {
        return None;
    }
    if turn.parent_id.is_none() {
        return is_repairable(change.cause, Mode::Economy).then_some(RepairObstacle::FirstRequest);
    }
    turn.report.obstacles.iter().find(|(cause, _)| *cause == change.cause).map(|&(_, obstacle)| obstacle)
}
