//! An immutable list that shares its prefix with the list that it was derived from.

use std::ops::Index;
use std::sync::Arc;

const CHUNK_LEN: usize = 32;

/// A list stored in shared chunks. Every turn holds its whole history, and sharing avoids a copy for each turn.
#[derive(Debug)]
pub struct PersistentList<T> {
    /// Every chunk except the last has `CHUNK_LEN` elements.
    chunks: Vec<Arc<[Arc<T>]>>,
}

impl<T> PersistentList<T> {
    pub fn len(&self) -> usize {
        self.chunks.last().map_or(0, |last| (self.chunks.len() - 1) * CHUNK_LEN + last.len())
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&Arc<T>> {
        self.chunks.get(index / CHUNK_LEN)?.get(index % CHUNK_LEN)
    }

    pub fn last(&self) -> Option<&Arc<T>> {
        self.chunks.last()?.last()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<T>> + Clone {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    /// Iterates over the elements from index `start`.
    pub fn iter_from(&self, start: usize) -> impl Iterator<Item = &Arc<T>> + Clone {
        self.chunks.iter().skip(start / CHUNK_LEN).flat_map(|chunk| chunk.iter()).skip(start % CHUNK_LEN)
    }

    /// Returns a list of the first `prefix_len` elements, followed by `tail`.
    pub fn with_tail(&self, prefix_len: usize, tail: impl IntoIterator<Item = Arc<T>>) -> Self {
        let prefix_len = prefix_len.min(self.len());
        let shared_chunk_count = prefix_len / CHUNK_LEN;
        let partial_chunk = self.iter_from(shared_chunk_count * CHUNK_LEN).take(prefix_len % CHUNK_LEN);
        let unshared_elements: Vec<_> = partial_chunk.cloned().chain(tail).collect();
        let shared_chunks = self.chunks[..shared_chunk_count].iter().cloned();
        Self { chunks: shared_chunks.chain(unshared_elements.chunks(CHUNK_LEN).map(Arc::from)).collect() }
    }

    /// Returns the number of leading elements that are the same allocation in `self` and `other`.
    pub fn shared_prefix_len(&self, other: &Self) -> usize {
        let chunk_pairs = self.chunks.iter().zip(&other.chunks);
        let shared_chunks = chunk_pairs.take_while(|(left, right)| left.len() == CHUNK_LEN && Arc::ptr_eq(left, right));
        let start = shared_chunks.count() * CHUNK_LEN;
        let element_pairs = self.iter_from(start).zip(other.iter_from(start));
        start + element_pairs.take_while(|(left, right)| Arc::ptr_eq(left, right)).count()
    }
}

impl<T> Default for PersistentList<T> {
    fn default() -> Self {
        Self { chunks: Vec::new() }
    }
}

impl<T> Clone for PersistentList<T> {
    fn clone(&self) -> Self {
        Self { chunks: self.chunks.clone() }
    }
}

impl<T> FromIterator<Arc<T>> for PersistentList<T> {
    fn from_iter<I: IntoIterator<Item = Arc<T>>>(elements: I) -> Self {
        Self::default().with_tail(0, elements)
    }
}

impl<T> Index<usize> for PersistentList<T> {
    type Output = Arc<T>;

    fn index(&self, index: usize) -> &Arc<T> {
        &self.chunks[index / CHUNK_LEN][index % CHUNK_LEN]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_tail_matches_a_vector_for_every_prefix_length() {
        let list: PersistentList<usize> = (0..100).map(Arc::new).collect();
        for prefix_len in 0..=100 {
            let derived = list.with_tail(prefix_len, [Arc::new(777)]);
            let values: Vec<_> = derived.iter().map(|value| **value).collect();
            assert_eq!(values, (0..prefix_len).chain([777]).collect::<Vec<_>>());
            assert_eq!((derived.len(), derived.shared_prefix_len(&list)), (prefix_len + 1, prefix_len));
        }
    }
}
