//! Random identifiers, content digests and session lookup keys.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! define_uuid_types {
    ($(#[$doc:meta] $name:ident),* $(,)?) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    )*};
}

define_uuid_types! {
    /// Identifies a session.
    SessionId,
    /// Identifies a message across all its revisions.
    MessageId,
    /// Identifies an event. Events refer to each other by id, not by index, so concurrent writers never conflict.
    EventId,
}

/// Generates new UUIDs. The caller supplies it, so that the core contains no randomness.
pub type IdGenerator<'a> = &'a mut dyn FnMut() -> Uuid;

/// The first 128 bits of a BLAKE3 hash.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    /// Hashes `parts` together with their lengths, so that moving a boundary between parts changes the digest.
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(part).update(&(part.len() as u64).to_le_bytes());
        }
        hasher.finalize().into()
    }

    /// Returns the hash chain `self` extended by `next`.
    ///
    /// Chains are rebuilt on every request, so this uses a fast non-cryptographic hash of the two digests.
    pub fn chain_with(self, next: Digest) -> Self {
        let mut pair = [0; 32];
        pair[..16].copy_from_slice(&self.0);
        pair[16..].copy_from_slice(&next.0);
        Self(xxhash_rust::xxh3::xxh3_128(&pair).to_le_bytes())
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A keyed hash of a credential. No data is shared between tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TenantId(pub Digest);

/// An index key by which a later request of the same tenant finds a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LookupKey {
    pub digest: Digest,
    /// Whether the key derives from a random id, so that a lookup can stop at the first matching session.
    pub is_unique: bool,
}
