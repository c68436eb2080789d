//! Extracts a client's cache breakpoints from messages and tools.

use std::ops::Range;

use bytes::Bytes;

use super::blocks::is_function_output;
use super::fragment::FragmentKind;
use crate::json::{Json, Node};
use crate::transcript::{CacheBreakpoint, Dialect, PromptPosition};

/// The keys with which a client marks the end of a prefix to cache.
pub const BREAKPOINT_KEYS: [&str; 2] = ["cache_control", "prompt_cache_breakpoint"];

/// A breakpoint whose path is relative to its message, independent of the message's position.
#[derive(Clone, Debug)]
pub(super) struct RelativeBreakpoint {
    path: Vec<u32>,
    key: Json,
    value: Json,
}

impl RelativeBreakpoint {
    pub(super) fn with_position(&self, position: PromptPosition) -> CacheBreakpoint {
        CacheBreakpoint { position, path: self.path.clone(), key: self.key.clone(), value: self.value.clone() }
    }
}

pub(super) struct ExtractedBreakpoints {
    /// The source without breakpoints, as the client will send it once they have moved to later messages.
    pub stripped: Vec<u8>,
    pub breakpoints: Vec<RelativeBreakpoint>,
}

/// Removes the breakpoints from `nodes`, which were parsed from `source`. Returns `None` if there are none.
pub(super) fn extract_breakpoints(
    fragment_kind: FragmentKind,
    dialect: Dialect,
    source: &[u8],
    nodes: &[Node],
) -> Option<ExtractedBreakpoints> {
    let mut extractor = BreakpointExtractor { source, removed_ranges: Vec::new(), breakpoints: Vec::new() };
    for (node, index) in nodes.iter().zip(0..) {
        let item_path: &[u32] = if dialect.spec().uses_item_lists { &[index] } else { &[] };
        match fragment_kind {
            FragmentKind::Tool => extractor.visit_object(node, &[]),
            FragmentKind::System | FragmentKind::Prompt => extractor.visit_blocks(Some(node), item_path),
            FragmentKind::Message => {
                let is_result = dialect.spec().uses_item_lists && is_function_output(&node.get_canonical_text("type"));
                extractor.visit_blocks(node.get(if is_result { "output" } else { "content" }), item_path);
                extractor.visit_object(node, &[item_path]);
            }
        }
    }
    (!extractor.breakpoints.is_empty()).then(|| extractor.finish())
}

pub(super) fn is_breakpoint_key(member: &Node) -> bool {
    BREAKPOINT_KEYS.iter().any(|key| member.has_key(key))
}

struct BreakpointExtractor<'a> {
    source: &'a [u8],
    removed_ranges: Vec<Range<usize>>,
    breakpoints: Vec<RelativeBreakpoint>,
}

impl BreakpointExtractor<'_> {
    fn visit_blocks(&mut self, content: Option<&Node>, item_path: &[u32]) {
        for (block, index) in content.into_iter().flat_map(Node::elements).zip(0..) {
            if *block.get_canonical_text("type") == *b"tool_result" {
                for (nested, nested_index) in block.get("content").into_iter().flat_map(Node::elements).zip(0..) {
                    self.visit_object(nested, &[item_path, &[index, nested_index]]);
                }
            }
            self.visit_object(block, &[item_path, &[index]]);
        }
    }

    fn visit_object(&mut self, object: &Node, path: &[&[u32]]) {
        let members = object.members();
        let mut follows_kept_member = false;
        for (index, member) in members.iter().enumerate() {
            if !is_breakpoint_key(member) || member.is_null() {
                follows_kept_member = true;
                continue;
            }
            // Remove the member with the comma before it, or else with the comma after it.
            let (start, end) = (self.find_range(member.raw_key()).start, self.find_range(member.raw()).end);
            self.removed_ranges.push(match members.get(index + 1) {
                _ if follows_kept_member => self.find_range(members[index - 1].raw()).end..end,
                Some(next) => start..self.find_range(next.raw_key()).start,
                None => start..end,
            });
            let copy = |bytes| Json::from_validated(Bytes::copy_from_slice(bytes));
            self.breakpoints.push(RelativeBreakpoint {
                path: path.concat(),
                key: copy(member.raw_key()),
                value: copy(member.raw()),
            });
        }
    }

    fn find_range(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.source.as_ptr().addr();
        start..start + part.len()
    }

    fn finish(mut self) -> ExtractedBreakpoints {
        self.removed_ranges.sort_unstable_by_key(|removed| removed.start);
        let (mut stripped, mut copied_until) = (Vec::with_capacity(self.source.len()), 0);
        for removed in self.removed_ranges {
            stripped.extend_from_slice(&self.source[copied_until..removed.start]);
            copied_until = removed.end;
        }
        stripped.extend_from_slice(&self.source[copied_until..]);
        ExtractedBreakpoints { stripped, breakpoints: self.breakpoints }
    }
}
