//! The source bytes of each message and tool, and the search for them in a later request.

use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::breakpoints::{ExtractedBreakpoints, RelativeBreakpoint, extract_breakpoints};
use super::fragment::FragmentKind;
use super::{blocks, metadata, tools};
use crate::json::{Cursor, Json, Node};
use crate::transcript::{Dialect, Tool, WireMessage};

/// Most requests have few new messages, so this many linear searches run before an index is built.
const SEARCHES_WITHOUT_INDEX: usize = 8;

/// A value that is built from a body fragment: a wire message or a tool.
pub(super) trait FromFragment {
    fn new(dialect: Dialect, json: Json, nodes: &[Node]) -> Self;
}

impl FromFragment for WireMessage {
    fn new(dialect: Dialect, json: Json, nodes: &[Node]) -> Self {
        metadata::build_message(dialect, json, nodes)
    }
}

impl FromFragment for Tool {
    fn new(dialect: Dialect, json: Json, nodes: &[Node]) -> Self {
        tools::build_tool(dialect, json, nodes.first().unwrap_or(&Node::default()))
    }
}

#[derive(Debug)]
pub(super) struct SourceEntry<T> {
    pub item: Arc<T>,
    pub breakpoints: Vec<RelativeBreakpoint>,
    /// The fragment exactly as received.
    raw: Bytes,
    /// The fragment without breakpoints, as a slice of the item's JSON.
    stripped: Bytes,
    /// The hash of `stripped`.
    hash: u64,
}

impl<T> SourceEntry<T> {
    /// Advances `cursor` past this entry if it is next in the input.
    pub(super) fn skip(&self, cursor: &mut Cursor) -> bool {
        skip_cached(cursor, &self.raw)
    }

    pub(super) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + size_of::<T>()
            + self.stripped.len()
            + if self.breakpoints.is_empty() { 0 } else { self.raw.len() }
    }
}

/// Advances `cursor` past `cached` if it is next. A number is never skipped, since the body's could have more
/// digits.
pub(super) fn skip_cached(cursor: &mut Cursor, cached: &[u8]) -> bool {
    matches!(cached.last(), Some(b'}' | b']' | b'"')) && cursor.skip_known_bytes(cached)
}

/// A fragment that had to be parsed. It may still match a cached entry at another position.
pub(super) struct ParsedFragment<'a> {
    fragment_kind: FragmentKind,
    dialect: Dialect,
    raw: &'a [u8],
    nodes: &'a [Node<'a>],
    extracted: Option<ExtractedBreakpoints>,
    pub hash: u64,
}

impl<'a> ParsedFragment<'a> {
    pub(super) fn new(fragment_kind: FragmentKind, dialect: Dialect, raw: &'a [u8], nodes: &'a [Node<'a>]) -> Self {
        let extracted = extract_breakpoints(fragment_kind, dialect, raw, nodes);
        let hash = xxh3_64(extracted.as_ref().map_or(raw, |extracted| &extracted.stripped));
        Self { fragment_kind, dialect, raw, nodes, extracted, hash }
    }

    fn stripped(&self) -> &[u8] {
        self.extracted.as_ref().map_or(self.raw, |extracted| &extracted.stripped)
    }

    /// Converts the fragment to an entry. `equivalent` is a cached entry that differs at most in its breakpoints.
    pub(super) fn into_entry<T: FromFragment>(self, equivalent: Option<&Arc<SourceEntry<T>>>) -> Arc<SourceEntry<T>> {
        let (item, stripped) = match equivalent {
            Some(equivalent) if equivalent.raw == self.raw => return equivalent.clone(),
            Some(equivalent) => (equivalent.item.clone(), equivalent.stripped.clone()),
            None => self.build_item(),
        };
        let (raw, breakpoints) = match self.extracted {
            Some(extracted) => (Bytes::copy_from_slice(self.raw), extracted.breakpoints),
            None => (stripped.clone(), Vec::new()),
        };
        Arc::new(SourceEntry { item, breakpoints, raw, stripped, hash: self.hash })
    }

    fn build_item<T: FromFragment>(&self) -> (Arc<T>, Bytes) {
        let (prefix, suffix) = self.fragment_kind.get_affixes(self.dialect);
        let json = Json::from_validated([prefix.as_bytes(), self.stripped(), suffix.as_bytes()].concat());
        let stripped = json.bytes().slice(prefix.len()..prefix.len() + self.stripped().len());
        let item = match self.fragment_kind {
            FragmentKind::Message | FragmentKind::Tool if self.extracted.is_none() => {
                T::new(self.dialect, json, self.nodes)
            }
            FragmentKind::Tool => T::new(self.dialect, json.clone(), &[json.to_node()]),
            _ => T::new(self.dialect, json.clone(), blocks::get_items(self.dialect, &json.to_node())),
        };
        (Arc::new(item), stripped)
    }
}

/// A position in a cached list of entries, which advances as the new list is read.
#[derive(Default)]
pub(super) struct CachedEntryCursor {
    /// The index of the cached entry that is expected next.
    next_index: usize,
    /// The previous entry was not in the list. It may have replaced the entry at `next_index`, or been inserted
    /// before it.
    has_diverged: bool,
    search_count: usize,
    /// Sorted pairs of entry hash and index.
    hash_index: Vec<(u64, usize)>,
}

impl CachedEntryCursor {
    /// Advances past the next expected entry if `is_next` accepts it. `is_next` also receives the entry that
    /// follows.
    pub(super) fn advance_if<'k, T>(
        &mut self,
        cached: &'k [Arc<SourceEntry<T>>],
        mut is_next: impl FnMut(&SourceEntry<T>, Option<&SourceEntry<T>>) -> bool,
    ) -> Option<&'k Arc<SourceEntry<T>>> {
        let last_candidate = self.next_index + usize::from(self.has_diverged);
        let index = (self.next_index..=last_candidate).find(|&candidate| {
            let following = cached.get(candidate + 1).map(Arc::as_ref);
            cached.get(candidate).is_some_and(|entry| is_next(entry, following))
        })?;
        (self.next_index, self.has_diverged) = (index + 1, false);
        cached.get(index)
    }

    /// Advances past the entry that equals `parsed` apart from breakpoints, at any position.
    pub(super) fn seek<'k, T>(
        &mut self,
        cached: &'k [Arc<SourceEntry<T>>],
        parsed: &ParsedFragment,
    ) -> Option<&'k Arc<SourceEntry<T>>> {
        let index = self.find_index(cached, parsed.hash, parsed.stripped());
        self.has_diverged = index.is_none();
        self.next_index = index? + 1;
        cached.get(index?)
    }

    pub(super) fn contains<T>(&mut self, cached: &[Arc<SourceEntry<T>>], entry: &SourceEntry<T>) -> bool {
        self.find_index(cached, entry.hash, &entry.stripped).is_some()
    }

    /// Replaces each of `entries` with its equivalent in `cached`, so that both lists share their items.
    pub(super) fn share_items<T>(cached: &[Arc<SourceEntry<T>>], entries: &mut [Arc<SourceEntry<T>>]) {
        let mut entry_cursor = Self::default();
        for entry in entries {
            let Some(index) = entry_cursor.find_index(cached, entry.hash, &entry.stripped) else { continue };
            entry_cursor.next_index = index + 1;
            let equivalent = &cached[index];
            *entry = if equivalent.raw == entry.raw {
                equivalent.clone()
            } else {
                let (breakpoints, raw) = (entry.breakpoints.clone(), entry.raw.clone());
                Arc::new(SourceEntry {
                    item: equivalent.item.clone(),
                    breakpoints,
                    raw,
                    stripped: equivalent.stripped.clone(),
                    hash: equivalent.hash,
                })
            };
        }
    }

    /// Returns the index of the entry with this content. Among equal entries, it prefers the first at or after
    /// `next_index`.
    fn find_index<T>(&mut self, cached: &[Arc<SourceEntry<T>>], hash: u64, stripped: &[u8]) -> Option<usize> {
        self.search_count += 1;
        let index = if self.search_count <= SEARCHES_WITHOUT_INDEX {
            (self.next_index..cached.len()).chain(0..self.next_index).find(|&candidate| cached[candidate].hash == hash)
        } else {
            if self.hash_index.is_empty() {
                self.hash_index = cached.iter().map(|entry| entry.hash).zip(0..).collect();
                self.hash_index.sort_unstable();
            }
            let ahead = self.hash_index.partition_point(|&indexed| indexed < (hash, self.next_index));
            let mut nearest =
                [ahead, ahead.saturating_sub(1)].into_iter().filter_map(|candidate| self.hash_index.get(candidate));
            nearest.find(|indexed| indexed.0 == hash).map(|indexed| indexed.1)
        };
        index.filter(|&candidate| cached[candidate].stripped == stripped)
    }
}
