//! The store's error type.

use crate::transcript::SessionId;

/// A store failure. The message never contains a password or prompt text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub kind: StoreErrorKind,
    message: String,
    /// Retrying cannot fix the error, as with a wrong password or a read-only directory.
    is_permanent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// The database is full, locked or unreachable, and may recover.
    Unavailable,
    /// The database file is corrupt.
    Corrupt,
    /// A stored record or row cannot be decoded.
    Undecodable,
    /// The store or session does not exist, or was deleted.
    NotFound,
    /// An id prefix matches several sessions.
    Ambiguous,
    /// The settings are invalid, or the store's format or contents are incompatible with the operation.
    Incompatible,
}

pub(super) type StoreResult<T, E = StoreError> = std::result::Result<T, E>;

impl StoreErrorKind {
    pub(super) fn with_message(self, message: impl ToString) -> StoreError {
        StoreError { kind: self, message: message.to_string(), is_permanent: false }
    }
}

impl StoreError {
    pub(super) fn session_deleted(session: SessionId) -> Self {
        StoreErrorKind::NotFound
            .with_message(format!("session {session} was deleted, or an earlier write to it failed"))
    }

    /// Prefixes the message with `context`, which names the failed operation or its subject.
    pub(super) fn with_context(self, context: impl std::fmt::Display) -> Self {
        Self { message: format!("{context}: {self}"), ..self }
    }

    pub(super) fn permanent_if(self, is_permanent: bool) -> Self {
        Self { is_permanent, ..self }
    }

    /// Whether this is an outage that may end without a change of settings.
    pub(super) fn is_transient(&self) -> bool {
        self.is_outage() && !self.is_permanent
    }

    /// Whether the whole database is affected, so that the next call is likely to fail too.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self.kind, StoreErrorKind::Unavailable | StoreErrorKind::Corrupt)
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let is_full = matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge);
        StoreErrorKind::Unavailable.with_message(error).permanent_if(!is_full)
    }
}
