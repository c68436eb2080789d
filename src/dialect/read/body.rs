//! Scans a request body, skipping the bytes that an earlier request also contained.

use std::sync::Arc;

use bytes::Bytes;

use super::blocks;
use super::entries::{CachedEntryCursor, FromFragment, ParsedFragment, SourceEntry, skip_cached};
use super::fragment::FragmentKind;
use super::parsed::{CachedRequest, ParsedRequest, RequestParseError, SourceEntries};
use crate::json::{Cursor, Json, JsonSyntaxError, Node};
use crate::transcript::{CacheBreakpoint, Dialect, PromptPosition, RequestField, RequestFieldValue, Role, WireMessage};

/// The maximum number of unrecognized messages that are looked up with `find_cached`.
const MAX_CACHE_LOOKUPS: usize = 4;

/// The maximum number of a cached request's fields that are searched for a key. Real requests have far fewer.
const MAX_FIELDS_SEARCHED: usize = 64;

/// Restoring a breakpoint rewrites its whole message, so only this many of the latest are kept.
const MAX_BREAKPOINTS: usize = 128;

/// Bounds memory use, since even a very short tool takes hundreds of bytes once parsed.
const MAX_TOOLS: usize = 100_000;

/// Bounds memory use, since a two-byte JSON value takes about 200 bytes while it is parsed.
const MAX_VALUES: usize = 2_000_000;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Parses `body`, skipping whatever matches a cached request.
///
/// Comparison starts with `initial_candidate`. For an unrecognized message, `find_cached` is called with the
/// message's hash to look for a better match. Neither affects the result, except that matching messages share their
/// `Arc`s with the cached request.
pub fn parse_request(
    dialect: Dialect,
    body: &Bytes,
    max_messages: usize,
    initial_candidate: Option<Arc<CachedRequest>>,
    find_cached: &mut dyn FnMut(u64) -> Option<Arc<CachedRequest>>,
) -> Result<CachedRequest, RequestParseError> {
    let body = body.slice_ref(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body));
    let mut cursor = Cursor::new(&body).with_max_values(MAX_VALUES);
    if !cursor.peek_remaining().starts_with(b"{") {
        Json::parse(body.clone())?;
        return Err(RequestParseError::InvalidShape("the request body must be a JSON object".into()));
    }
    let mut parser = BodyParser {
        dialect,
        max_messages,
        find_cached,
        cached: initial_candidate.filter(|initial_candidate| initial_candidate.request.dialect == dialect),
        entry_cursor: CachedEntryCursor::default(),
        was_previous_cached: false,
        message_hashes: Vec::new(),
        fields: Vec::new(),
        sources: SourceEntries::default(),
    };
    cursor.parse_object(|key, cursor| parser.read_field(key, cursor))?;
    cursor.expect_end()?;
    parser.finish()
}

struct BodyParser<'r> {
    dialect: Dialect,
    max_messages: usize,
    find_cached: &'r mut dyn FnMut(u64) -> Option<Arc<CachedRequest>>,
    cached: Option<Arc<CachedRequest>>,
    /// The current position in the messages of `cached`.
    entry_cursor: CachedEntryCursor,
    /// The previous message was found in `cached` and is not a system message.
    was_previous_cached: bool,
    message_hashes: Vec<u64>,
    fields: Vec<RequestField>,
    sources: SourceEntries,
}

/// Returns the prompt section that `key` holds, provided that its value has the expected type.
fn find_section(dialect: Dialect, key: &Json) -> Option<RequestFieldValue> {
    let spec = dialect.spec();
    if key.equals_str(spec.history_key) {
        Some(RequestFieldValue::Messages)
    } else if key.equals_str("tools") {
        Some(RequestFieldValue::Tools)
    } else {
        spec.system_key.is_some_and(|system_key| key.equals_str(system_key)).then_some(RequestFieldValue::System)
    }
}

impl BodyParser<'_> {
    fn read_field(&mut self, key: Json, cursor: &mut Cursor) -> Result<(), RequestParseError> {
        let section = find_section(self.dialect, &key);
        let is_consumed = match section {
            Some(RequestFieldValue::Messages) => self.read_history(cursor)?,
            Some(RequestFieldValue::Tools) => self.read_tools(cursor)?,
            Some(_) => self.read_system(cursor)?,
            None => false,
        };
        let known_fields = self.cached.as_ref().map_or(&[][..], |cached| &cached.request.fields[..]);
        let cached = known_fields.iter().take(MAX_FIELDS_SEARCHED).find(|field| field.key == key);
        let value = match (section, cached.map(|field| &field.value)) {
            (Some(RequestFieldValue::Messages), _) if !self.sources.prompt.is_empty() => RequestFieldValue::Prompt,
            (Some(section), _) if is_consumed => section,
            (_, Some(RequestFieldValue::Json(cached))) if skip_cached(cursor, cached.bytes()) => {
                RequestFieldValue::Json(cached.clone())
            }
            _ => RequestFieldValue::Json(cursor.parse_value()?.to_unshared()),
        };
        self.fields
            .push(RequestField { key: cached.map_or_else(|| key.to_unshared(), |field| field.key.clone()), value });
        Ok(())
    }

    /// Reads the history. Like `read_tools` and `read_system`, it returns false without consuming a value of an
    /// unexpected type.
    fn read_history(&mut self, cursor: &mut Cursor) -> Result<bool, RequestParseError> {
        (self.sources.messages, self.sources.prompt) = (Vec::new(), Vec::new());
        match cursor.peek_remaining().first() {
            Some(b'[') => cursor.parse_array(|cursor| self.read_message(cursor))?,
            Some(b'"') if self.dialect.spec().allows_string_history => {
                let cached = get_cached_entries(&self.cached, |sources| &sources.prompt);
                self.sources.prompt = vec![read_entry(
                    FragmentKind::Prompt,
                    self.dialect,
                    cached,
                    &mut CachedEntryCursor::default(),
                    cursor,
                )?];
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn read_tools(&mut self, cursor: &mut Cursor) -> Result<bool, RequestParseError> {
        self.sources.tools.clear();
        if !cursor.peek_remaining().starts_with(b"[") {
            return Ok(false);
        }
        let (cached, mut entry_cursor) =
            (get_cached_entries(&self.cached, |sources| &sources.tools), CachedEntryCursor::default());
        cursor.parse_array(|cursor| {
            if self.sources.tools.len() == MAX_TOOLS {
                return Err(RequestParseError::InvalidShape(format!(
                    "the request has more than the limit of {MAX_TOOLS} tools"
                )));
            }
            self.sources.tools.push(read_entry(FragmentKind::Tool, self.dialect, cached, &mut entry_cursor, cursor)?);
            Ok(())
        })?;
        Ok(true)
    }

    fn read_system(&mut self, cursor: &mut Cursor) -> Result<bool, JsonSyntaxError> {
        self.sources.system.clear();
        let is_non_empty = match cursor.peek_remaining() {
            [b'"', rest @ ..] => !rest.starts_with(b"\""),
            [b'[', rest @ ..] => !rest.trim_ascii_start().starts_with(b"]"),
            _ => false,
        };
        if is_non_empty {
            let cached = get_cached_entries(&self.cached, |sources| &sources.system);
            self.sources.system.push(read_entry(
                FragmentKind::System,
                self.dialect,
                cached,
                &mut CachedEntryCursor::default(),
                cursor,
            )?);
        }
        Ok(is_non_empty)
    }

    /// Reads one message. A run of assistant items ends only at the next item, so that item is read as well.
    fn read_message(&mut self, cursor: &mut Cursor) -> Result<(), RequestParseError> {
        let uses_item_lists = self.dialect.spec().uses_item_lists;
        let cached = get_cached_entries(&self.cached, |sources| &sources.messages);
        let expected = self.entry_cursor.advance_if(cached, |entry, following| {
            let mut after = cursor.clone();
            let is_assistant_run = uses_item_lists && entry.item.role() == Role::Assistant;
            let is_next =
                entry.skip(&mut after) && !(is_assistant_run && has_next_assistant_item(after.clone(), following));
            if is_next {
                *cursor = after;
            }
            is_next
        });
        if let Some(entry) = expected.cloned() {
            self.was_previous_cached = entry.item.role() != Role::System;
            return self.push(entry);
        }

        let (rest, start) = (cursor.peek_remaining(), cursor.offset());
        let mut assistant_items = Vec::new();
        let (mut end, mut node) = (start, cursor.parse_node()?);
        while uses_item_lists && blocks::is_assistant_item(&node) {
            assistant_items.push(node);
            end = cursor.offset();
            if !cursor.consume_comma() {
                return self.push_parsed(&rest[..end - start], &assistant_items);
            }
            node = cursor.parse_node()?;
        }
        if !assistant_items.is_empty() {
            self.push_parsed(&rest[..end - start], &assistant_items)?;
        }
        self.push_parsed(node.raw(), std::slice::from_ref(&node))
    }

    fn push_parsed(&mut self, raw: &[u8], nodes: &[Node]) -> Result<(), RequestParseError> {
        let parsed = ParsedFragment::new(FragmentKind::Message, self.dialect, raw, nodes);
        let is_system = self.dialect.format().classify_role(nodes) == Role::System;
        let mut equivalent =
            self.entry_cursor.seek(get_cached_entries(&self.cached, |sources| &sources.messages), &parsed).cloned();
        if equivalent.is_none() && !is_system && self.message_hashes.len() < MAX_CACHE_LOOKUPS {
            self.message_hashes.push(parsed.hash);
            equivalent = self.switch_cached_request(&parsed);
        }
        self.was_previous_cached = equivalent.is_some() && !is_system;
        self.push(parsed.into_entry(equivalent.as_ref()))
    }

    /// Switches to a cached request that contains `parsed`, unless that request lacks the previously matched
    /// message and so shares only a common phrase with this one.
    fn switch_cached_request(&mut self, parsed: &ParsedFragment) -> Option<Arc<SourceEntry<WireMessage>>> {
        let layout = (self.find_cached)(parsed.hash).filter(|layout| layout.request.dialect == self.dialect)?;
        let (cached_sources, mut entry_cursor) = (&layout.sources, CachedEntryCursor::default());
        let equivalent = entry_cursor.seek(&cached_sources.messages, parsed)?.clone();
        let last = self.sources.messages.last().filter(|_| self.was_previous_cached);
        if last.is_some_and(|last| !entry_cursor.contains(&cached_sources.messages, last)) {
            return None;
        }
        CachedEntryCursor::share_items(&cached_sources.system, &mut self.sources.system);
        CachedEntryCursor::share_items(&cached_sources.tools, &mut self.sources.tools);
        CachedEntryCursor::share_items(&cached_sources.messages, &mut self.sources.messages);
        (self.cached, self.entry_cursor) = (Some(layout), entry_cursor);
        Some(equivalent)
    }

    fn push(&mut self, message: Arc<SourceEntry<WireMessage>>) -> Result<(), RequestParseError> {
        if self.sources.messages.len() >= self.max_messages {
            return Err(RequestParseError::TooManyMessages(self.max_messages));
        }
        self.sources.messages.push(message);
        Ok(())
    }

    fn finish(self) -> Result<CachedRequest, RequestParseError> {
        let Self { dialect, cached, message_hashes, mut fields, sources, .. } = self;
        drop_overridden_sections(dialect, &mut fields);
        if dialect.spec().requires_history && !fields.iter().any(|field| field.value == RequestFieldValue::Messages) {
            let key = dialect.spec().history_key;
            let problem =
                if RequestField::find_value(&fields, key).is_some() { "must be an array" } else { "is missing" };
            return Err(RequestParseError::InvalidShape(format!("`{key}` {problem}")));
        }

        let leading = sources.messages.iter().take_while(|entry| entry.item.role() == Role::System).count();
        let (leading, history) = sources.messages.split_at(leading);
        let mut breakpoints = Vec::new();
        let tools = collect_items(sources.tools.iter(), PromptPosition::Tool, &mut breakpoints);
        let system = collect_items(sources.system.iter().chain(leading), PromptPosition::System, &mut breakpoints);
        let messages = collect_items(sources.prompt.iter().chain(history), PromptPosition::Message, &mut breakpoints);
        breakpoints.drain(..breakpoints.len().saturating_sub(MAX_BREAKPOINTS));

        let cached = cached.as_ref().map(|cached| &cached.request);
        let same_fields = cached.filter(|cached| *cached.fields == *fields);
        let same_tools = cached.filter(|cached| cached.tools.iter().map(Arc::as_ptr).eq(tools.iter().map(Arc::as_ptr)));
        let fields = same_fields.map_or_else(|| fields.into(), |cached| cached.fields.clone());
        let tools = same_tools.map_or_else(|| tools.into(), |cached| cached.tools.clone());
        let request = ParsedRequest {
            system,
            is_system_top_level: !sources.system.is_empty(),
            messages,
            breakpoints,
            ..ParsedRequest::without_messages(dialect, fields, tools)
        };
        Ok(CachedRequest { request, message_hashes, sources })
    }
}

fn get_cached_entries<T>(
    cached: &Option<Arc<CachedRequest>>,
    list: fn(&SourceEntries) -> &Vec<Arc<SourceEntry<T>>>,
) -> &[Arc<SourceEntry<T>>] {
    cached.as_ref().map_or(&[], |cached| list(&cached.sources))
}

/// Reads one value as an entry.
fn read_entry<T: FromFragment>(
    fragment_kind: FragmentKind,
    dialect: Dialect,
    cached: &[Arc<SourceEntry<T>>],
    entry_cursor: &mut CachedEntryCursor,
    cursor: &mut Cursor,
) -> Result<Arc<SourceEntry<T>>, JsonSyntaxError> {
    if let Some(entry) = entry_cursor.advance_if(cached, |entry, _| entry.skip(cursor)) {
        return Ok(entry.clone());
    }
    let node = [cursor.parse_node()?];
    let parsed = ParsedFragment::new(fragment_kind, dialect, node[0].raw(), &node);
    let equivalent = entry_cursor.seek(cached, &parsed);
    Ok(parsed.into_entry(equivalent))
}

/// Returns whether another assistant item follows. `following` is the entry that ended the run in the cached
/// request.
fn has_next_assistant_item(mut cursor: Cursor, following: Option<&SourceEntry<WireMessage>>) -> bool {
    cursor.consume_comma()
        && !following.is_some_and(|following| following.skip(&mut cursor))
        && cursor.parse_node().is_ok_and(|item| blocks::is_assistant_item(&item))
}

/// Keeps only the last occurrence of each section key, since only its entries were retained.
fn drop_overridden_sections(dialect: Dialect, fields: &mut Vec<RequestField>) {
    let mut seen = Vec::new();
    fields.reverse();
    fields.retain(|field| match find_section(dialect, &field.key) {
        Some(section) if seen.contains(&section) => false,
        section => {
            seen.extend(section);
            true
        }
    });
    fields.reverse();
}

/// Returns the items of `entries`, and appends their cache breakpoints to `breakpoints`.
fn collect_items<'e, T: 'e>(
    entries: impl Iterator<Item = &'e Arc<SourceEntry<T>>>,
    to_position: fn(usize) -> PromptPosition,
    breakpoints: &mut Vec<CacheBreakpoint>,
) -> Vec<Arc<T>> {
    let mut items = Vec::with_capacity(entries.size_hint().0);
    for (index, entry) in entries.enumerate() {
        breakpoints.extend(entry.breakpoints.iter().map(|breakpoint| breakpoint.with_position(to_position(index))));
        items.push(entry.item.clone());
    }
    items
}
