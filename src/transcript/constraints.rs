//! The constraints that are remembered for one tenant, account and model, with their expiry times.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::LearnedConstraint;

/// How long a constraint is remembered. Learning it again costs one refused attempt.
const CONSTRAINT_TTL: SignedDuration = SignedDuration::from_hours(6);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<StoredConstraint>", into = "Vec<StoredConstraint>")]
pub struct RememberedConstraints(BTreeMap<LearnedConstraint, Timestamp>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredConstraint {
    Expiring {
        constraint: LearnedConstraint,
        expires_at: Timestamp,
    },
    /// Format 1 stored no time, so these count as expired.
    Undated(LearnedConstraint),
}

impl RememberedConstraints {
    /// The constraints that have not expired at `now`.
    pub fn iter_active(&self, now: Timestamp) -> impl Iterator<Item = &LearnedConstraint> {
        self.0.iter().filter(move |(_, expires_at)| now < **expires_at).map(|(constraint, _)| constraint)
    }

    /// Remembers `constraint` from `now`, and drops the entries that it contradicts or that have expired.
    pub fn insert(&mut self, constraint: LearnedConstraint, now: Timestamp) {
        self.0.retain(|known, expires_at| now < *expires_at && !known.contradicts(&constraint));
        self.0.insert(constraint, now.checked_add(CONSTRAINT_TTL).unwrap_or(Timestamp::MAX));
    }
}

impl LearnedConstraint {
    /// Whether `self` and `other` can't both hold for one upstream and model.
    pub fn contradicts(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::NeedsReasoning, Self::RefusesReasoning) | (Self::RefusesReasoning, Self::NeedsReasoning) => true,
            (Self::RequiresDialect(first), Self::RequiresDialect(second)) => first != second,
            (Self::RenamesParameter { from, to }, Self::RenamesParameter { from: other_from, to: other_to }) => {
                from == other_to && to == other_from
            }
            _ => false,
        }
    }
}

impl From<Vec<StoredConstraint>> for RememberedConstraints {
    fn from(stored: Vec<StoredConstraint>) -> Self {
        let entries = stored.into_iter().map(|entry| match entry {
            StoredConstraint::Expiring { constraint, expires_at } => (constraint, expires_at),
            StoredConstraint::Undated(constraint) => (constraint, Timestamp::UNIX_EPOCH),
        });
        Self(entries.collect())
    }
}

impl From<RememberedConstraints> for Vec<StoredConstraint> {
    fn from(remembered: RememberedConstraints) -> Self {
        let entries = remembered.0.into_iter();
        entries.map(|(constraint, expires_at)| StoredConstraint::Expiring { constraint, expires_at }).collect()
    }
}

#[cfg(test)]
impl<const N: usize> From<[LearnedConstraint; N]> for RememberedConstraints {
    fn from(constraints: [LearnedConstraint; N]) -> Self {
        Self(constraints.into_iter().map(|constraint| (constraint, Timestamp::MAX)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constraint_expires_and_replaces_the_one_that_it_contradicts() {
        let now: Timestamp = "2027-03-08T10:00:00Z".parse().unwrap();
        let mut remembered = RememberedConstraints::from([LearnedConstraint::RefusesReasoning]);
        remembered.insert(LearnedConstraint::NeedsReasoning, now);
        let stored: RememberedConstraints = serde_json::from_value(serde_json::to_value(remembered).unwrap()).unwrap();
        assert!(stored.iter_active(now + CONSTRAINT_TTL / 2).eq([&LearnedConstraint::NeedsReasoning]));
        assert_eq!(stored.iter_active(now + CONSTRAINT_TTL).count(), 0);
    }

    #[test]
    fn constraints_of_format_1_are_expired() {
        let json = r#"["refuses-marks",{"refuses-part":"image"},{"renames-parameter":{"from":"a","to":"b"}}]"#;
        let stored: RememberedConstraints = serde_json::from_str(json).unwrap();
        assert_eq!((stored.0.len(), stored.iter_active(Timestamp::UNIX_EPOCH).count()), (3, 0));
    }
}
