//! Finds `<tag>…</tag>` blocks in text that is not XML, where most `<` characters start no tag.

use std::collections::BTreeMap;
use std::ops::Range;

/// The name of a tag, and the byte range of its block including the opening and closing tags.
pub(super) type TaggedBlock<'a> = (&'a str, Range<usize>);

/// Returns the outermost blocks of `text` in order, as a tag name and a byte range that includes both tags.
pub fn find_tagged_blocks(text: &str) -> Vec<(&str, Range<usize>)> {
    select_outermost(&find_all_blocks(text))
}

/// If `text` starts with an opening tag, returns the text up to the first matching closing tag and
/// the text after that closing tag.
pub fn split_leading_block(text: &str) -> Option<(&str, &str)> {
    let tag = Tag::parse(text).filter(|tag| !tag.is_closing)?;
    text[tag.length..].split_once(&format!("</{}>", tag.name))
}

/// Returns the blocks that no other block contains. `blocks` must be ordered by start offset.
pub(super) fn select_outermost<'a: 'b, 'b>(
    blocks: impl IntoIterator<Item = &'b TaggedBlock<'a>>,
) -> Vec<TaggedBlock<'a>> {
    let mut outermost: Vec<TaggedBlock> = Vec::new();
    for (name, range) in blocks {
        if outermost.last().is_none_or(|(_, previous)| previous.end <= range.start) {
            outermost.push((name, range.clone()));
        }
    }
    outermost
}

/// Returns all blocks of `text`, ordered by start offset. A closing tag matches the nearest open tag
/// of the same name, so a tag that prose only mentions starts no block.
pub(super) fn find_all_blocks(text: &str) -> Vec<TaggedBlock<'_>> {
    let mut blocks = Vec::new();
    let mut open_tags: Vec<(&str, usize)> = Vec::new();
    let mut open_counts: BTreeMap<&str, usize> = BTreeMap::new();
    for offset in memchr::memchr_iter(b'<', text.as_bytes()) {
        let Some(tag) = Tag::parse(&text[offset..]) else { continue };
        if !tag.is_closing {
            open_tags.push((tag.name, offset));
            *open_counts.entry(tag.name).or_default() += 1;
        } else if open_counts.get(tag.name).is_some_and(|&count| count > 0) {
            while let Some((name, start)) = open_tags.pop() {
                open_counts.entry(name).and_modify(|count| *count -= 1);
                if name == tag.name {
                    blocks.push((name, start..offset + tag.length));
                    break;
                }
            }
        }
    }
    blocks.sort_unstable_by_key(|(_, range)| range.start);
    blocks
}

/// Returns the blocks that overlap `range`. `blocks` must be ordered and disjoint.
pub(super) fn find_overlapping<'a, 'b>(blocks: &'b [TaggedBlock<'a>], range: &Range<usize>) -> &'b [TaggedBlock<'a>] {
    let start = blocks.partition_point(|(_, block)| block.end <= range.start);
    let count = blocks[start..].partition_point(|(_, block)| block.start < range.end);
    &blocks[start..start + count]
}

/// One opening or closing tag.
pub(super) struct Tag<'a> {
    pub name: &'a str,
    pub is_closing: bool,
    /// The length in bytes, including the angle brackets.
    pub length: usize,
}

impl<'a> Tag<'a> {
    /// Parses the tag that `text` starts with. Returns `None` for a self-closing tag.
    pub fn parse(text: &'a str) -> Option<Self> {
        let content = text.strip_prefix('<')?;
        let is_closing = content.starts_with('/');
        let content = &content[usize::from(is_closing)..];
        let name_length = content.find(|c: char| !c.is_alphanumeric() && !"_-:.".contains(c))?;
        let (name, rest) = content.split_at(name_length);
        let attributes = &rest[..memchr::memchr2(b'<', b'>', rest.as_bytes())?];
        let is_well_formed = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && rest[attributes.len()..].starts_with('>')
            && attributes.chars().next().is_none_or(char::is_whitespace)
            && !attributes.ends_with('/');
        is_well_formed.then(|| Self { name, is_closing, length: text.len() - rest.len() + attributes.len() + 1 })
    }
}
