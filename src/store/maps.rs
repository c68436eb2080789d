//! Two maps that bound their own size.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use crate::transcript::{Digest, SessionId};

/// The maximum number of sessions that a lookup key resolves to.
pub const MAX_SESSIONS_PER_KEY: usize = 4;
/// The capacity of one generation, which is far more keys than the unindexed log entries can contain.
const KEYS_PER_GENERATION: usize = 50_000;
/// Keeps a small `WeakMap` from sweeping on every insertion.
const MIN_SWEEP_INTERVAL: usize = 64;

/// A map of weak references. An entry is found for as long as its value is referenced elsewhere.
pub struct WeakMap<K, V> {
    entries: HashMap<K, Weak<V>>,
    /// Entries whose value was dropped are removed when the map reaches this size.
    sweep_threshold: usize,
}

impl<K: Hash + Eq, V> WeakMap<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.entries.get(key)?.upgrade()
    }

    pub fn get_or_insert_with(&mut self, key: K, create_value: impl FnOnce() -> Arc<V>) -> Arc<V> {
        self.get(&key).unwrap_or_else(|| {
            if self.entries.len() >= self.sweep_threshold {
                self.entries.retain(|_, value| value.strong_count() > 0);
                self.sweep_threshold = 2 * self.entries.len() + MIN_SWEEP_INTERVAL;
            }
            let value = create_value();
            self.entries.insert(key, Arc::downgrade(&value));
            value
        })
    }

    pub fn remove(&mut self, key: &K) {
        self.entries.remove(key);
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.entries.values().filter_map(Weak::upgrade).collect()
    }
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), sweep_threshold: 0 }
    }
}

/// Maps recently inserted keys to their sessions. Unlike a cache with an eviction policy, it always retains the
/// newest keys, which the database may not have indexed yet.
#[derive(Default)]
pub struct RecentKeyIndex {
    current_generation: HashMap<Digest, Vec<SessionId>>,
    previous_generation: HashMap<Digest, Vec<SessionId>>,
}

impl RecentKeyIndex {
    /// Returns the sessions under `key`, latest first.
    pub fn get(&self, key: Digest) -> &[SessionId] {
        self.current_generation.get(&key).or_else(|| self.previous_generation.get(&key)).map_or(&[], Vec::as_slice)
    }

    pub fn insert(&mut self, key: Digest, session: SessionId) {
        if self.current_generation.len() >= KEYS_PER_GENERATION {
            std::mem::swap(&mut self.current_generation, &mut self.previous_generation);
            self.current_generation.clear();
        }
        let others = self.get(key).iter().copied().filter(|&other| other != session);
        let sessions = std::iter::once(session).chain(others).take(MAX_SESSIONS_PER_KEY).collect();
        self.current_generation.insert(key, sessions);
    }

    pub fn remove(&mut self, key: Digest, session: SessionId) {
        for sessions in [&mut self.current_generation, &mut self.previous_generation]
            .into_iter()
            .filter_map(|keys| keys.get_mut(&key))
        {
            sessions.retain(|&other| other != session);
        }
    }
}
