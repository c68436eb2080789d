//! Aligns two lists of message hashes with the patience diff algorithm, in O(n log n) time.

use std::collections::HashMap;
use std::ops::Range;

use crate::transcript::Digest;

/// One step of an alignment. `old` and `new` are indexes into the two lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AlignmentOp {
    Equal {
        old: usize,
        new: usize,
    },
    /// One message was replaced by one different message.
    Edit {
        old: usize,
        new: usize,
    },
    /// A run of messages was replaced by a run of a different length. Either run may be empty.
    Replace {
        old: Range<usize>,
        new: Range<usize>,
    },
}

/// Returns the operations that turn `old` into `new`, in order.
///
/// Hashes that occur exactly once in each list are matched first. The gaps between those matches are
/// then aligned separately.
pub fn align_hashes(old: &[Digest], new: &[Digest]) -> Vec<AlignmentOp> {
    let mut operations = Vec::new();
    let (mut old_start, mut new_start) = (0, 0);
    for (old_index, new_index) in find_longest_ordered_subsequence(&find_unique_matches(old, new)) {
        align_gap(old, new, old_start..old_index, new_start..new_index, &mut operations);
        operations.push(AlignmentOp::Equal { old: old_index, new: new_index });
        (old_start, new_start) = (old_index + 1, new_index + 1);
    }
    align_gap(old, new, old_start..old.len(), new_start..new.len(), &mut operations);
    operations
}

/// Appends the operations for one gap. Gaps of equal length are paired index by index. Otherwise the
/// common suffix and prefix are paired, and the rest is one replacement.
fn align_gap(
    old: &[Digest],
    new: &[Digest],
    old_gap: Range<usize>,
    new_gap: Range<usize>,
    operations: &mut Vec<AlignmentOp>,
) {
    let is_equal = |&(old_index, new_index): &(usize, usize)| old[old_index] == new[new_index];
    let to_operation = |indexes @ (old, new)| match is_equal(&indexes) {
        true => AlignmentOp::Equal { old, new },
        false => AlignmentOp::Edit { old, new },
    };
    if old_gap.len() == new_gap.len() {
        operations.extend(old_gap.zip(new_gap).map(to_operation));
        return;
    }
    let suffix_len = old_gap.clone().rev().zip(new_gap.clone().rev()).take_while(is_equal).count();
    let (old_end, new_end) = (old_gap.end - suffix_len, new_gap.end - suffix_len);
    let prefix_len = (old_gap.start..old_end).zip(new_gap.start..new_end).take_while(is_equal).count();
    let (old_start, new_start) = (old_gap.start + prefix_len, new_gap.start + prefix_len);

    operations.extend((old_gap.start..old_start).zip(new_gap.start..new_start).map(to_operation));
    operations.push(AlignmentOp::Replace { old: old_start..old_end, new: new_start..new_end });
    operations.extend((old_end..old_gap.end).zip(new_end..new_gap.end).map(to_operation));
}

/// Returns the old and new index of each hash that occurs exactly once in both lists, in new order.
fn find_unique_matches(old: &[Digest], new: &[Digest]) -> Vec<(usize, usize)> {
    struct Occurrences {
        old_index: usize,
        old_count: u32,
        new_count: u32,
    }
    let mut by_hash = HashMap::with_capacity(old.len());
    for (old_index, hash) in old.iter().enumerate() {
        by_hash.entry(hash).or_insert(Occurrences { old_index, old_count: 0, new_count: 0 }).old_count += 1;
    }
    for hash in new {
        by_hash.entry(hash).and_modify(|occurrences| occurrences.new_count += 1);
    }
    let matches = new.iter().enumerate().filter_map(|(new_index, hash)| match by_hash.get(hash)? {
        Occurrences { old_index, old_count: 1, new_count: 1 } => Some((*old_index, new_index)),
        _ => None,
    });
    matches.collect()
}

/// Returns the longest subsequence of `matches` in which the old indexes increase.
fn find_longest_ordered_subsequence(matches: &[(usize, usize)]) -> Vec<(usize, usize)> {
    // `tails[n]` is the index of the match that ends the best subsequence of length `n + 1` so far.
    let mut tails = Vec::<usize>::new();
    let mut predecessors = Vec::with_capacity(matches.len());
    for (index, &(old_index, _)) in matches.iter().enumerate() {
        let length = tails.partition_point(|&tail| matches[tail].0 < old_index);
        predecessors.push(length.checked_sub(1).map(|shorter| tails[shorter]));
        match tails.get_mut(length) {
            Some(tail) => *tail = index,
            None => tails.push(index),
        }
    }
    let reversed_indexes = std::iter::successors(tails.last().copied(), |&index| predecessors[index]);
    let mut subsequence: Vec<_> = reversed_indexes.map(|index| matches[index]).collect();
    subsequence.reverse();
    subsequence
}

#[cfg(test)]
mod tests {
    use super::AlignmentOp::{Edit, Equal, Replace};
    use super::*;

    /// Aligns two lists in which each letter is one message, and returns the operations other than `Equal`.
    fn align_letters(old: &str, new: &str) -> Vec<AlignmentOp> {
        let to_hashes = |text: &str| text.bytes().map(|letter| Digest([letter; 16])).collect::<Vec<_>>();
        let mut operations = align_hashes(&to_hashes(old), &to_hashes(new));
        operations.retain(|operation| !matches!(operation, Equal { .. }));
        operations
    }

    #[test]
    fn edits_removals_and_moves_give_different_operations() {
        assert_eq!(align_letters("abcd", "aXcd"), [Edit { old: 1, new: 1 }]);
        assert_eq!(align_letters("abcd", "cd"), [Replace { old: 0..2, new: 0..0 }]);
        assert_eq!(align_letters("xaxaxb", "xaxb"), [Replace { old: 0..2, new: 0..0 }]);
        assert_eq!(align_letters("abcde", "Sde"), [Replace { old: 0..3, new: 0..1 }]);
        assert_eq!(align_letters("abcd", "dabc"), [Replace { old: 0..0, new: 0..1 }, Replace { old: 3..4, new: 4..4 }]);
    }
}
