//! Computes a few small byte patches between two nearly equal byte strings.

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;

use super::affix::{common_prefix_length, common_suffix_length};

const MAX_PATCHES: usize = 16;
/// The maximum number of bytes that one patch removes or inserts.
const MAX_PATCH_BYTES: usize = 256;
/// A patch ends at an anchor: this many consecutive bytes that occur in both strings.
const ANCHOR_LENGTH: usize = 16;
/// The distance between the anchors that are tried.
const ANCHOR_STEP: usize = 4;
/// The number of matching anchors that are compared. In repetitive text the first may not be the nearest.
const MAX_ANCHOR_MATCHES: usize = 8;

/// Replaces the bytes in `range` of the old string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BytePatch {
    pub range: Range<usize>,
    pub replacement: Bytes,
}

/// Returns ascending, disjoint patches that turn `old` into `new`, or `None` if that would take
/// more than `MAX_PATCHES` patches or a patch over `MAX_PATCH_BYTES`.
pub fn compute_patches(old: &[u8], new: &[u8]) -> Option<Vec<BytePatch>> {
    let suffix_length = common_suffix_length(old, new);
    let (mut old, mut new) = (&old[..old.len() - suffix_length], &new[..new.len() - suffix_length]);
    let mut patches = Vec::new();
    let mut offset = 0;
    loop {
        let prefix_length = common_prefix_length(old, new);
        (old, new) = (&old[prefix_length..], &new[prefix_length..]);
        offset += prefix_length;
        if old.is_empty() && new.is_empty() {
            return Some(patches);
        }
        if patches.len() == MAX_PATCHES {
            return None;
        }
        let (removed_length, inserted_length) = find_nearest_anchor(old, new)?;
        let replacement = Bytes::copy_from_slice(&new[..inserted_length]);
        patches.push(BytePatch { range: offset..offset + removed_length, replacement });
        (old, new) = (&old[removed_length..], &new[inserted_length..]);
        offset += removed_length;
    }
}

/// Returns the offsets in `old` and `new` from which the two are equal again.
fn find_nearest_anchor(old: &[u8], new: &[u8]) -> Option<(usize, usize)> {
    if old.len().max(new.len()) <= MAX_PATCH_BYTES {
        return Some((old.len(), new.len()));
    }
    let search_window = &new[..new.len().min(MAX_PATCH_BYTES + ANCHOR_LENGTH)];
    let anchors = old.windows(ANCHOR_LENGTH).enumerate().take(MAX_PATCH_BYTES).step_by(ANCHOR_STEP);
    let matches = anchors.filter_map(|(old_offset, anchor)| Some((old_offset, memmem::find(search_window, anchor)?)));
    matches.take(MAX_ANCHOR_MATCHES).min_by_key(|(old_offset, new_offset)| old_offset + new_offset)
}
