//! Reads a stream event without parsing it. Most events differ from the previous one in only one or two strings.

use std::ops::Range;

use bytes::Bytes;

use super::buffers::TextBuffers;
use super::delta::PartId;
use crate::json::{Json, Object};

/// Top-level members that vary between events and are not recorded.
const IGNORED_KEYS: [&str; 4] = ["sequence_number", "obfuscation", "created", "p"];

/// An event that only appended strings, with a placeholder wherever the next event may differ.
pub struct EventTemplate {
    source: Bytes,
    placeholders: Vec<Placeholder>,
}

struct Placeholder {
    range: Range<usize>,
    /// The buffer that receives the value, or `None` if the value is ignored.
    part: Option<PartId>,
    /// The range of the value in the event that is being matched.
    matched_range: Range<usize>,
}

impl EventTemplate {
    /// `event` and the strings in `appended` are slices of `source`.
    pub fn new(source: Bytes, event: &Object, appended: &[(Json, PartId)]) -> Option<Self> {
        if appended.is_empty() {
            return None;
        }
        let strings = appended.iter().map(|(string, part)| (string, Some(*part)));
        let ignored = IGNORED_KEYS.iter().filter_map(|key| Some((event.get(key)?, None)));
        let placeholder = |(value, part): (&Json, _)| {
            let start = value.bytes().as_ptr().addr().checked_sub(source.as_ptr().addr())?;
            let range = start..start + value.bytes().len();
            (range.end <= source.len()).then_some(Placeholder { range, part, matched_range: 0..0 })
        };
        let mut placeholders = strings.chain(ignored).map(placeholder).collect::<Option<Vec<_>>>()?;
        placeholders.sort_by_key(|placeholder| placeholder.range.start);
        Some(Self { source, placeholders })
    }

    /// Appends the strings of `event` to `buffers` if it matches the template. Otherwise returns `None` and changes
    /// nothing.
    pub fn apply(&mut self, event: &[u8], buffers: &mut TextBuffers) -> Option<()> {
        let (mut rest, mut template_offset) = (event, 0);
        for placeholder in &mut self.placeholders {
            rest = rest.strip_prefix(self.source.get(template_offset..placeholder.range.start)?)?;
            let length = match placeholder.part {
                None if !rest.starts_with(b"\"") => {
                    rest.iter().position(|byte| !byte.is_ascii_digit()).filter(|length| *length > 0)?
                }
                _ => measure_string_length(rest)?,
            };
            let start = event.len() - rest.len();
            placeholder.matched_range = start..start + length;
            (rest, template_offset) = (&rest[length..], placeholder.range.end);
        }
        if *rest != self.source[template_offset..] {
            return None;
        }
        for placeholder in &self.placeholders {
            if let Some(part) = placeholder.part {
                buffers.extend(part, &event[placeholder.matched_range.start + 1..placeholder.matched_range.end - 1]);
            }
        }
        Some(())
    }
}

/// Returns the length, including quotes, of the valid JSON string at the start of `json`.
fn measure_string_length(json: &[u8]) -> Option<usize> {
    if !json.starts_with(b"\"") {
        return None;
    }
    let mut strings = serde_json::Deserializer::from_slice(json).into_iter::<serde::de::IgnoredAny>();
    strings.next()?.ok()?;
    let length = strings.byte_offset();
    std::str::from_utf8(&json[..length]).is_ok().then_some(length)
}
