//! Parses a file to import: detects its format and dialect, and reports errors with line numbers.

use std::collections::HashMap;
use std::fmt::Display;

use bytes::Bytes;

use crate::dialect::detect;
use crate::json::{Cursor, Json, JsonSyntaxError, Node, Object};
use crate::session::{SessionError, wire};
use crate::transcript::{Dialect, MessageId, Role};

/// The members of an exported document that are not request fields.
const METADATA_KEYS: [&str; 5] = ["id", "dialect", "profile", "checkpoints", "compactions"];

pub struct ImportFile {
    source: Bytes,
    pub dialect: Dialect,
    /// The request's top-level fields.
    pub body: Object,
    pub extras: Object,
    /// Slices of `source`, like the values of `extras`, so that their line numbers can be computed.
    messages: Vec<Json>,
}

/// One message: a wire message or, in Responses, consecutive items.
pub struct ImportEntry {
    pub id: Option<MessageId>,
    pub role: Role,
    pub items: Vec<Json>,
}

impl ImportFile {
    pub fn parse(bytes: Bytes) -> Result<Self, SessionError> {
        let source = bytes.slice_ref(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        let (body, extras) = Default::default();
        let mut file =
            Self { messages: parse_top_level_values(&source)?, source, dialect: Dialect::DEFAULT, body, extras };
        if let [document] = &file.messages[..] {
            let members = document.to_object();
            let is_message = ["role", "type"].iter().any(|key| members.get(key).is_some());
            if document.is_array() {
                file.messages = document.to_elements();
            } else if document.is_object() && !is_message {
                file.unpack_document(members)?;
            }
        }
        file.dialect = match file.extras.get("dialect") {
            Some(dialect_name) => dialect_name
                .deserialize_as()
                .ok_or_else(|| file.build_error(Some(dialect_name), "`dialect` is chat, messages or responses"))?,
            None => detect::from_messages(&file.body, &file.messages),
        };
        Ok(file)
    }

    /// Splits an exported document or a request body into `messages`, `body` and `extras`.
    fn unpack_document(&mut self, mut members: Object) -> Result<(), SessionError> {
        self.messages = match (members.get("messages"), members.get("input")) {
            (Some(list), _) | (None, Some(list)) if list.is_array() => list.to_elements(),
            (None, Some(prompt)) if prompt.is_string() => Vec::new(),
            (list, input) => return Err(self.build_error(list.or(input), "expected an array in `messages` or `input`")),
        };
        for key in METADATA_KEYS {
            self.extras = std::mem::take(&mut self.extras).with_optional(key, members.remove(key));
        }
        if self.extras.get("dialect").is_some() {
            self.body = members.remove("parameters").map(|fields| fields.to_object()).unwrap_or_default();
            members.remove("messages");
            // An empty `tools` is kept only if the original request had that key, because it differs from a missing one.
            members.retain(|key, value| {
                !value.is_null_or_empty() || self.body.iter().any(|(parameter_key, _)| parameter_key == key)
            });
        }
        for (key, value) in members.iter() {
            self.body.set(&key.to_text().unwrap_or_default(), value);
        }
        Ok(())
    }

    pub fn read_entries(&self) -> Result<Vec<ImportEntry>, SessionError> {
        let (mut entries, mut source_by_id) = (Vec::<ImportEntry>::new(), HashMap::new());
        for source in &self.messages {
            if !source.is_object() {
                return Err(self.build_error(Some(source), "a message must be a JSON object"));
            }
            let (id, items) = wire::split_entry(self.dialect, source);
            if let Some(id) = id
                && let Some(earlier) = source_by_id.insert(id, source)
            {
                let reason = format!("the id {id} was already used on line {}", self.find_line_number(earlier));
                return Err(self.build_error(Some(source), reason));
            }
            // In Responses all items form one message. In the other dialects each item is a message.
            let chunk_size = if self.dialect.spec().uses_item_lists { items.len().max(1) } else { 1 };
            for (index, items) in items.chunks(chunk_size).enumerate() {
                let (id, role) = (id.filter(|_| index == 0), super::parse_message(self.dialect, items.to_vec()).role());
                for item in items {
                    self.validate_message(role, &item.to_node())
                        .map_err(|reason| self.build_error(Some(source), reason))?;
                }
                let continues_reply = self.dialect.spec().uses_item_lists && role == Role::Assistant && id.is_none();
                match entries.last_mut().filter(|previous| continues_reply && previous.role == Role::Assistant) {
                    Some(previous) => previous.items.extend_from_slice(items),
                    None => entries.push(ImportEntry { id, role, items: items.to_vec() }),
                }
            }
        }
        Ok(entries)
    }

    fn validate_message(&self, role: Role, message: &Node) -> Result<(), &'static str> {
        if self.dialect.spec().uses_item_lists && !matches!(&*message.get_canonical_text("type"), b"" | b"message") {
            return Ok(());
        }
        let content = message.get("content").filter(|content| !content.is_null());
        let names_tool_call =
            message.get_non_empty_string("tool_call_id").or(message.get_non_empty_string("name")).is_some();
        let is_lowercase_role =
            message.get_canonical_text("role").iter().all(|&byte| byte.is_ascii_lowercase() || byte == b'_');
        match role {
            _ if message.get_non_empty_string("role").is_none() => Err("the message has no `role`"),
            _ if content.is_some_and(|content| !content.is_string() && !content.is_array()) => {
                Err("`content` must be text or an array")
            }
            // An exported document may have any role that an upstream accepted. A role such as `User` is a typing error.
            _ if self.extras.get("dialect").is_some() && is_lowercase_role => Ok(()),
            Role::Other => Err("`role` must be system, developer, user, assistant or, in Chat, tool"),
            Role::User if content.is_none() => Err("the message has no `content`"),
            Role::Tool if self.dialect.spec().has_tool_role() && !names_tool_call => {
                Err("the tool result has no `tool_call_id`")
            }
            _ => Ok(()),
        }
    }

    /// Builds an error at the line of `value`, which must be a slice of the file, or at line 1 if `value` is `None`.
    pub fn build_error(&self, value: Option<&Json>, reason: impl Display) -> SessionError {
        SessionError::InvalidImport {
            line: value.map_or(1, |value| self.find_line_number(value)),
            reason: reason.to_string(),
        }
    }

    fn find_line_number(&self, value: &Json) -> usize {
        get_line_number(&self.source, value.bytes().as_ptr().addr().saturating_sub(self.source.as_ptr().addr()))
    }
}

/// Parses a single JSON value, or JSON Lines.
fn parse_top_level_values(source: &Bytes) -> Result<Vec<Json>, SessionError> {
    let invalid_import_error =
        |offset, reason: String| SessionError::InvalidImport { line: get_line_number(source, offset), reason };
    simdutf8::compat::from_utf8(source)
        .map_err(|error| invalid_import_error(error.valid_up_to(), "the text is not UTF-8".into()))?;
    let (mut cursor, mut values) = (Cursor::new(source), Vec::new());
    while !cursor.peek_remaining().is_empty() {
        let start = cursor.offset();
        values.push(cursor.parse_value().map_err(|error| match error {
            JsonSyntaxError::Syntax { offset, expected } => {
                // In JSON Lines, the parser detects a truncated value only on a later line, so report where it starts.
                let (first, rest) = source[start..].split_at(memchr::memchr(b'\n', &source[start..]).unwrap_or(0));
                let is_json_lines = !values.is_empty() || (first.starts_with(b"{\"") && rest.starts_with(b"\n{"));
                let offset = if is_json_lines { start } else { offset.min(source.trim_ascii_end().len()) };
                invalid_import_error(offset, format!("invalid JSON: expected {expected}"))
            }
            other => invalid_import_error(cursor.offset(), other.to_string()),
        })?);
    }
    Ok(values)
}

fn get_line_number(source: &[u8], offset: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &source[..offset.min(source.len())]).count()
}
