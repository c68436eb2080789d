//! The labels by which `refrain stats` groups usage.

use serde::{Deserialize, Serialize};

use crate::transcript::Turn;

/// A client can send any model name, and the labels are a key of the store.
const MAX_MODEL_BYTES: usize = 200;

/// The serialized form is stored as a key. A label is empty if it is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UsageLabels {
    pub route: String,
    pub model: String,
    pub user: String,
}

impl UsageLabels {
    pub(super) fn new(route: &str, model: &str, user: &str) -> Self {
        let model = &model[..model.floor_char_boundary(MAX_MODEL_BYTES)];
        Self { route: route.into(), model: model.into(), user: user.into() }
    }

    pub(super) fn from_turn(turn: &Turn) -> Self {
        Self::new(&turn.target.route, &turn.target.model, turn.report.user.as_deref().unwrap_or_default())
    }
}
