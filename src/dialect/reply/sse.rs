//! Parses server-sent events from input that may be split at any byte.

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn is_event_stream(content_type: &str) -> bool {
    content_type.split(';').next().is_some_and(|essence| essence.trim().eq_ignore_ascii_case("text/event-stream"))
}

/// Whether only the body can show if a reply with `content_type` is a stream.
pub fn may_be_unlabelled_stream(content_type: &str) -> bool {
    !is_event_stream(content_type) && !content_type.to_ascii_lowercase().contains("json")
}

/// Returns whether a body that begins with `start` is an event stream, or `None` if that needs more bytes.
pub fn has_stream_prefix(start: &[u8]) -> Option<bool> {
    const LINE_PREFIXES: [&[u8]; 5] = [b"data:", b"event:", b"id:", b"retry:", b":"];
    let start = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start();
    if LINE_PREFIXES.iter().any(|prefix| start.starts_with(prefix)) {
        return Some(true);
    }
    (!LINE_PREFIXES.iter().chain([&BYTE_ORDER_MARK]).any(|prefix| prefix.starts_with(start))).then_some(false)
}

#[derive(Debug, PartialEq)]
pub enum SseEvent<'a> {
    Data(&'a [u8]),
    /// The data of an event named `error`.
    Error(&'a [u8]),
    Comment,
}

#[derive(Default)]
pub struct SseParser {
    /// The buffered start of an unterminated line.
    line: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    /// `data` was returned by the previous call, and is cleared by the next.
    is_dispatched: bool,
    /// The previous input ended with CR, so a leading LF belongs to the same line ending.
    is_after_cr: bool,
}

impl SseParser {
    /// Consumes `input` up to the end of its next event, or all of it.
    pub fn next_event(&mut self, input: &mut &[u8]) -> Option<SseEvent<'_>> {
        if std::mem::take(&mut self.is_dispatched) {
            self.data.clear();
            self.is_error = false;
        }
        if !input.is_empty() && std::mem::take(&mut self.is_after_cr) {
            *input = input.strip_prefix(b"\n").unwrap_or(input);
        }
        while let Some(end) = memchr::memchr2(b'\n', b'\r', input) {
            let (mut line, rest) = input.split_at(end);
            self.is_after_cr = rest == b"\r";
            *input = rest.strip_prefix(b"\r\n").unwrap_or(&rest[1..]);
            if !self.line.is_empty() {
                self.line.extend_from_slice(line);
                line = &self.line;
            }
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            let (is_blank, is_comment) = (line.is_empty(), line.starts_with(b":"));
            if let Some(data) = line.strip_prefix(b"data:") {
                self.data.extend_from_slice(data);
                self.data.push(b'\n');
            } else if let Some(name) = line.strip_prefix(b"event:") {
                self.is_error = name.trim_ascii() == b"error";
            }
            self.line.clear();
            if is_comment {
                return Some(SseEvent::Comment);
            }
            if is_blank && !self.data.is_empty() {
                self.is_dispatched = true;
                let data = self.data.trim_ascii();
                return Some(if self.is_error { SseEvent::Error(data) } else { SseEvent::Data(data) });
            }
            self.is_error &= !is_blank;
        }
        self.line.extend_from_slice(std::mem::take(input));
        None
    }

    /// Returns the number of bytes buffered for an incomplete event.
    pub fn pending_bytes(&self) -> usize {
        self.line.len() + self.data.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_ending_and_every_split_give_the_same_events() {
        let stream =
            "\u{feff}data: 1\n\n: hm\nevent: error\n\ndata:[2,\nid: 7\ndata: 3]\n\n\nevent:error\ndata: é\n\ndata: 4";
        let expected =
            [SseEvent::Data(b"1"), SseEvent::Comment, SseEvent::Data(b"[2,\n 3]"), SseEvent::Error("é".as_bytes())];
        for line_ending in ["\n", "\r\n", "\r"] {
            let stream = stream.replace('\n', line_ending).into_bytes();
            for split_offset in 0..=stream.len() {
                let (mut parser, mut expected) = (SseParser::default(), expected.iter());
                for mut input in [&stream[..split_offset], &[], &stream[split_offset..]] {
                    while let Some(event) = parser.next_event(&mut input) {
                        assert_eq!(Some(&event), expected.next(), "{line_ending:?} split at {split_offset}");
                    }
                }
                assert_eq!(expected.next(), None);
            }
        }
    }
}
