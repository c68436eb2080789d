//! Rewrites a reply that is relayed within one dialect. It restores the tool names that the projection shortened,
//! corrects the defects that the profile names, and removes a usage chunk that the client did not request. All other
//! bytes stay as they are.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use super::decoder::{get_number, get_object, get_string};
use super::stream_usage::UsageChunkFilter;
use super::{MAX_REPLY_BYTES, TranslationTarget};
use crate::dialect::edit::{edit_each, edit_member, edit_object};
use crate::dialect::read;
use crate::json::{Json, Object};
use crate::profile::{ReplyDefect, WireRules};
use crate::transcript::Requirement;

pub struct ReplyRewriter {
    /// Maps each shortened tool name to the client's name.
    client_names: HashMap<Vec<u8>, Json>,
    /// The calls of each choice. Set for [`ReplyDefect::CallsWithoutIndex`].
    choices: Option<BTreeMap<u64, CallNumbering>>,
    usage_filter: Option<UsageChunkFilter>,
    partial_line: Vec<u8>,
}

#[derive(Default)]
struct CallNumbering {
    call_count: usize,
    /// The assigned index and the id of the latest call under each of the upstream's indexes.
    latest_calls: BTreeMap<Option<u64>, (usize, Option<Json>)>,
}

impl ReplyRewriter {
    /// Returns `None` if the reply to `client` needs no rewriting.
    pub fn new(client: &TranslationTarget, wire: &WireRules, hides_usage: bool) -> Option<Self> {
        let mut client_names = HashMap::new();
        if wire.requires.contains(&Requirement::PortableToolNames) {
            let is_shortened = |name: &str| read::flatten_name(None, name) != name;
            let tools = client.tools.iter().filter(|tool| is_shortened(&tool.name) || tool.is_namespace());
            let names =
                tools.flat_map(|tool| read::list_functions(tool)).flatten().map(|function| function.declaration.name);
            for name in names.filter(|name| is_shortened(name)) {
                client_names.insert(read::flatten_name(None, &name).into_bytes(), Json::from_value(&name));
            }
        }
        let lacks_indexes = wire.reply_defects.contains(&ReplyDefect::CallsWithoutIndex)
            && client.is_streaming()
            && !client.tools.is_empty();
        let is_needed = lacks_indexes || hides_usage || !client_names.is_empty();
        is_needed.then(|| Self {
            client_names,
            choices: lacks_indexes.then(BTreeMap::new),
            usage_filter: hides_usage.then(UsageChunkFilter::default),
            partial_line: Vec::new(),
        })
    }

    /// Returns the rewritten form of every line that `bytes` completes.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(bytes.len());
        for segment in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            self.partial_line.extend_from_slice(segment);
            if matches!(segment, [.., b'\n' | b'\r']) || self.partial_line.len() > MAX_REPLY_BYTES {
                output.extend(self.finish_line());
            }
        }
        output
    }

    /// Returns the rewritten form of the buffered line. Call it at the end of the body.
    pub fn finish_line(&mut self) -> Vec<u8> {
        let line = std::mem::take(&mut self.partial_line);
        if self.usage_filter.as_mut().is_some_and(|filter| filter.should_remove(&line)) {
            return Vec::new();
        }
        let line = self.number_calls(&line).unwrap_or(line);
        if self.client_names.is_empty() { line } else { self.restore_names(&line).into_owned() }
    }

    fn restore_names<'a>(&self, line: &'a [u8]) -> Cow<'a, [u8]> {
        // Quotes inside a JSON string are escaped, so this matches only a member, and never a reply's text.
        static NAME_MEMBER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"(?-u)("(?:tool_)?name"\s*:\s*)"([\w-]+)""#).expect("the pattern is valid"));
        NAME_MEMBER.replace_all(line, |member: &Captures<'_>| match self.client_names.get(&member[2]) {
            Some(client_name) => [&member[1], &client_name.bytes()[..]].concat(),
            None => member[0].to_vec(),
        })
    }

    /// Returns the corrected `line` of a Chat stream, or `None` if it needs no correction.
    fn number_calls(&mut self, line: &[u8]) -> Option<Vec<u8>> {
        let choices = self.choices.as_mut()?;
        let content = line.trim_ascii_end();
        let mut chunk = Json::parse(content.strip_prefix(b"data:")?.to_vec()).ok()?;
        let has_changed = edit_object(&mut chunk, |chunk| {
            edit_each(chunk, "choices", |choice| {
                let numbering = choices.entry(get_number(choice, "index").unwrap_or(0)).or_default();
                edit_member(choice, "delta", |delta| edit_each(delta, "tool_calls", |call| numbering.set_index(call)));
                if numbering.call_count > 0 && choice.get_text("finish_reason").as_deref() == Some("stop") {
                    choice.set("finish_reason", "tool_calls");
                }
            });
        });
        has_changed.then(|| [b"data: ", &chunk.bytes()[..], &line[content.len()..]].concat())
    }
}

impl CallNumbering {
    /// A delta starts a call if it has a name, unless it repeats the id of the latest call.
    fn set_index(&mut self, delta: &mut Object) {
        let (upstream_index, id) = (get_number(delta, "index"), get_string(delta, "id").cloned());
        let has_name = get_string(&get_object(delta, "function"), "name").is_some();
        let index = match self.latest_calls.get(&upstream_index) {
            Some((index, latest_id)) if !has_name || (id.is_some() && id == *latest_id) => *index,
            _ => {
                self.latest_calls.insert(upstream_index, (self.call_count, id));
                self.call_count += 1;
                self.call_count - 1
            }
        };
        delta.set("index", Json::from_value(&index));
    }
}
