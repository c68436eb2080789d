//! Delta encoding of a list against an earlier list.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{StoreResult, build_decode_error};
use crate::transcript::PersistentList;

/// A list encoded as the first `prefix_len` elements of the old list, followed by the output of `steps`.
#[derive(Serialize, Deserialize)]
pub struct ListDelta<R> {
    prefix_len: usize,
    steps: Vec<DeltaStep<R>>,
}

#[derive(Serialize, Deserialize)]
enum DeltaStep<R> {
    Copy { start: usize, len: usize },
    Add(R),
}

impl<R> ListDelta<R> {
    /// Encodes `new` against `old`. An element whose `get_key` occurs in `old` is copied, and any other is passed
    /// to `encode`.
    pub fn from_lists<'a, T, K: Hash + Eq>(
        old: Option<&'a PersistentList<T>>,
        new: &'a PersistentList<T>,
        get_key: impl Fn(&'a Arc<T>) -> K,
        encode: impl FnMut(&'a Arc<T>) -> R,
    ) -> Self {
        let shared_len = old.map_or(0, |old| old.shared_prefix_len(new));
        Self::from_suffixes(
            shared_len,
            old.into_iter().flat_map(|old| old.iter_from(shared_len)),
            new.iter_from(shared_len),
            get_key,
            encode,
        )
    }

    pub fn from_slices<'a, T, K: Hash + Eq>(
        old: Option<&'a [T]>,
        new: &'a [T],
        get_key: impl Fn(&'a T) -> K,
        encode: impl FnMut(&'a T) -> R,
    ) -> Self {
        Self::from_suffixes(0, old.into_iter().flatten(), new.iter(), get_key, encode)
    }

    /// Encodes a delta from the elements of both lists that follow their first `shared_len` common elements.
    fn from_suffixes<'a, T: 'a, K: Hash + Eq>(
        shared_len: usize,
        old: impl Iterator<Item = &'a T>,
        new: impl Iterator<Item = &'a T>,
        get_key: impl Fn(&'a T) -> K,
        mut encode: impl FnMut(&'a T) -> R,
    ) -> Self {
        let (mut old, mut new) = (old.map(&get_key).peekable(), new.peekable());
        let mut prefix_len = shared_len;
        while let Some(&element) = new.peek()
            && old.next_if_eq(&get_key(element)).is_some()
        {
            new.next();
            prefix_len += 1;
        }
        let old_indexes: HashMap<K, usize> = old.zip(prefix_len..).collect();
        let mut steps = Vec::new();
        for element in new {
            match (old_indexes.get(&get_key(element)), steps.last_mut()) {
                (Some(&index), Some(DeltaStep::Copy { start, len })) if *start + *len == index => *len += 1,
                (Some(&start), _) => steps.push(DeltaStep::Copy { start, len: 1 }),
                (None, _) => steps.push(DeltaStep::Add(encode(element))),
            }
        }
        Self { prefix_len, steps }
    }

    /// Rebuilds the new list, which shares the memory of its prefix with `old`.
    pub fn apply_to_list<T>(
        self,
        old: Option<&PersistentList<T>>,
        decode: impl FnMut(R) -> StoreResult<Arc<T>>,
    ) -> StoreResult<PersistentList<T>> {
        let empty = PersistentList::default();
        let old = old.unwrap_or(&empty);
        Ok(old.with_tail(self.prefix_len, self.build_tail(|index| old.get(index).cloned(), decode)?))
    }

    pub fn apply_to_slice<T: Clone>(
        self,
        old: Option<&Arc<[T]>>,
        decode: impl FnMut(R) -> StoreResult<T>,
    ) -> StoreResult<Arc<[T]>> {
        if let Some(old) = old.filter(|old| old.len() == self.prefix_len && self.steps.is_empty()) {
            return Ok(old.clone());
        }
        let old = old.map_or(&[][..], |old| old);
        let prefix = old.iter().take(self.prefix_len).cloned();
        Ok(prefix.chain(self.build_tail(|index| old.get(index).cloned(), decode)?).collect())
    }

    fn build_tail<T>(
        self,
        old: impl Fn(usize) -> Option<T>,
        mut decode: impl FnMut(R) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        let old = |index| {
            old(index).ok_or_else(|| build_decode_error("a delta refers to an index past the end of its base list"))
        };
        if let Some(last_prefix_index) = self.prefix_len.checked_sub(1) {
            // Fails if the old list is shorter than the prefix.
            old(last_prefix_index)?;
        }
        let mut tail = Vec::with_capacity(self.steps.len());
        for step in self.steps {
            match step {
                DeltaStep::Add(record) => tail.push(decode(record)?),
                DeltaStep::Copy { start, len } => {
                    for index in (start..).take(len) {
                        tail.push(old(index)?);
                    }
                }
            }
        }
        Ok(tail)
    }
}
