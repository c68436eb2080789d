//! Measures the common prefix and the common suffix of two byte strings at the speed of `memcmp`.

/// Comparing large chunks first finds the region of a difference, and smaller chunks find its byte.
const CHUNK_SIZES: [usize; 3] = [1024, 32, 1];

pub fn common_prefix_length(left: &[u8], right: &[u8]) -> usize {
    let mut length = 0;
    for chunk_size in CHUNK_SIZES {
        let chunk_pairs = left[length..].chunks_exact(chunk_size).zip(right[length..].chunks_exact(chunk_size));
        length += chunk_size * chunk_pairs.take_while(|(left, right)| left == right).count();
    }
    length
}

pub(super) fn common_suffix_length(left: &[u8], right: &[u8]) -> usize {
    let mut length = 0;
    for chunk_size in CHUNK_SIZES {
        let left_chunks = left[..left.len() - length].rchunks_exact(chunk_size);
        let right_chunks = right[..right.len() - length].rchunks_exact(chunk_size);
        length += chunk_size * left_chunks.zip(right_chunks).take_while(|(left, right)| left == right).count();
    }
    length
}

/// Returns the byte lengths of the common prefix of two texts and of the common suffix of the
/// remainder. Both consist of whole characters.
pub fn common_affix_lengths(left: &str, right: &str) -> (usize, usize) {
    let prefix_length = left.floor_char_boundary(common_prefix_length(left.as_bytes(), right.as_bytes()));
    let suffix_length = common_suffix_length(&left.as_bytes()[prefix_length..], &right.as_bytes()[prefix_length..]);
    let suffix_start = left.ceil_char_boundary(left.len() - suffix_length);
    (prefix_length, left.len() - suffix_start)
}
