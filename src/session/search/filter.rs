//! A blocked Bloom filter of every prefix of every word in a session.
//!
//! All bits of a key are in one block, so a lookup reads one block and not the whole filter. The filter holds no text.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::words::{fold_case, iter_words};

pub const FILTER_BLOCK_BYTES: usize = 32;
/// This size gives about one false positive in a thousand lookups.
const BYTES_PER_KEY: usize = 2;
/// A session with more keys gets a filter that passes every query, which bounds the memory for building one.
const MAX_KEYS: usize = 1 << 20;
/// A filter is at most this many times smaller than its text, unless it is within [`MIN_SIZE_LIMIT_BYTES`]. Only text
/// such as Base64 reaches the limit, and then has more false positives.
const MIN_TEXT_TO_FILTER_RATIO: usize = 4;
const MIN_SIZE_LIMIT_BYTES: usize = 16 << 10;

/// The hash of a case-folded word prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FilterKey(u64);

impl FilterKey {
    pub(super) fn from_folded(prefix: &str) -> Self {
        Self(xxh3_64(prefix.as_bytes()))
    }

    /// This number modulo the filter's block count is the index of the key's block.
    pub fn block_selector(self) -> usize {
        (self.0 >> 33) as usize
    }

    /// Whether the key may have been added to `block`.
    pub fn is_in_block(self, block: &[u8]) -> bool {
        self.list_bits().into_iter().all(|(index, mask)| block.get(index).is_none_or(|byte| byte & mask != 0))
    }

    /// Returns the byte index and the mask of each of the key's bits in a block.
    fn list_bits(self) -> [(usize, u8); 8] {
        xxh3_64(&self.0.to_le_bytes()).to_le_bytes().map(|bit| (usize::from(bit / 8), 1 << (bit % 8)))
    }
}

/// Returns a filter of at least one block.
pub(super) fn build_filter(texts: impl IntoIterator<Item = String>) -> Vec<u8> {
    let (mut keys, mut prefix, mut text_bytes) = (HashSet::new(), String::new(), 0);
    for text in texts {
        text_bytes += text.len();
        for word in iter_words(&text) {
            prefix.clear();
            prefix.extend(word.chars().map(fold_case));
            // If a prefix is in the set, all shorter ones are too.
            while !prefix.is_empty() && keys.insert(FilterKey::from_folded(&prefix)) {
                prefix.pop();
            }
            if keys.len() > MAX_KEYS {
                return vec![u8::MAX; FILTER_BLOCK_BYTES];
            }
        }
    }
    let max_bytes = (text_bytes / MIN_TEXT_TO_FILTER_RATIO).max(MIN_SIZE_LIMIT_BYTES);
    let block_count = (keys.len() * BYTES_PER_KEY).clamp(1, max_bytes).div_ceil(FILTER_BLOCK_BYTES);
    let mut filter = vec![0; block_count * FILTER_BLOCK_BYTES];
    for key in keys {
        let block_start = key.block_selector() % block_count * FILTER_BLOCK_BYTES;
        for (index, mask) in key.list_bits() {
            filter[block_start + index] |= mask;
        }
    }
    filter
}
