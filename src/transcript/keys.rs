//! Derives the keys under which a session is indexed and by which a request looks it up.
//!
//! The keys are stored, so the namespace strings and the hashing must not change.

use super::{Digest, LookupKey, Reply, ResponseFingerprint, SessionId, Turn, WireMessage};

/// A message with fewer prompt bytes (40 bytes of text) may be a greeting that occurs in unrelated conversations.
pub const MIN_DISTINCTIVE_BYTES: u32 = 52;

impl LookupKey {
    fn in_namespace(namespace: &str, value: &[u8]) -> Self {
        Self { digest: Digest::from_parts(&[namespace.as_bytes(), value]), is_unique: false }
    }

    /// Returns the keys of the assistant `message` that follows the history with `prefix_hash`.
    ///
    /// - Without a random call id the message may be a canned response, so one key includes `prefix_hash`.
    /// - A distinctive message has a key without `prefix_hash`, which still matches after the history is edited.
    /// - Random call ids form a key by themselves, because some clients add default arguments to a call.
    pub fn for_assistant_message(message: &WireMessage, prefix_hash: Digest) -> impl Iterator<Item = LookupKey> {
        let keys = match message.metadata.response_fingerprint {
            None => [None, None],
            Some(ResponseFingerprint { digest, has_random_call_id: true }) => {
                let call_ids: Vec<_> =
                    message.metadata.call_id_hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect();
                let call_id_key = LookupKey { is_unique: true, ..Self::in_namespace("calls", &call_ids) };
                [Some(LookupKey { digest, is_unique: true }), Some(call_id_key)]
            }
            Some(ResponseFingerprint { digest, has_random_call_id: false }) => {
                let history_key = LookupKey { digest: prefix_hash.chain_with(digest), is_unique: false };
                let is_distinctive = message.metadata.prompt_bytes >= MIN_DISTINCTIVE_BYTES;
                [Some(history_key), is_distinctive.then_some(LookupKey { digest, is_unique: false })]
            }
        };
        keys.into_iter().flatten()
    }

    /// Returns the key of a request that echoes no reply, and whose messages hash to `prefix_hash`.
    pub fn for_first_request(prefix_hash: Digest) -> Self {
        Self { digest: prefix_hash, is_unique: false }
    }

    /// Returns the key for the hash of a client's session header.
    pub fn for_client_session(client_session_hash: Digest) -> Self {
        Self::in_namespace("thread", &client_session_hash.0)
    }

    /// Returns the key under which the forks of the session `source` are indexed.
    pub fn for_fork_source(source: SessionId) -> Self {
        Self::in_namespace("source", source.0.as_bytes())
    }

    /// Returns the key for a `previous_response_id`.
    pub fn for_response_id(response_id: &str) -> Self {
        Self::in_namespace("response", response_id.as_bytes())
    }
}

impl Turn {
    pub(super) fn keys(&self) -> Vec<LookupKey> {
        if self.parent_id.is_some() {
            return Vec::new();
        }
        let mut keys = vec![LookupKey::for_first_request(self.request.prefix_hash)];
        keys.extend(self.lineage.client_session_hash.map(LookupKey::for_client_session));
        keys
    }
}

impl Reply {
    pub(super) fn keys(&self, turn: &Turn) -> Vec<LookupKey> {
        let response_key = self.response_id.as_deref().map(LookupKey::for_response_id);
        let quote_keys = self.quote_hashes.iter().map(|&digest| LookupKey { digest, is_unique: false });
        LookupKey::for_assistant_message(&self.message.wire_message, turn.request.prefix_hash)
            .chain(response_key)
            .chain(quote_keys)
            .collect()
    }
}
