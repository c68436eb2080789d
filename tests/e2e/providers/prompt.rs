//! An accepted request in the form that the model reads, and the data from which its response is built.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::rules::Rules;
use super::signatures::{PrefixBinding, SignatureRegistry};
use super::{ModelReply, Usage, as_array, as_str};

/// The input to each dialect's request validation.
pub struct ProviderRequest<'a> {
    pub body: &'a Value,
    pub headers: &'a http::HeaderMap,
    pub rules: &'a Rules,
    pub signatures: &'a SignatureRegistry,
}

#[derive(Default)]
pub struct RenderedPrompt {
    pub segments: Vec<PromptSegment>,
    pub tools: Vec<String>,
    pub results: Vec<String>,
    pub thinking: bool,
    /// The prefix to which newly generated reasoning is bound.
    pub binding: PrefixBinding,
    /// The paths of the thinking blocks that were dropped because the request set `drop_block`.
    pub dropped: Vec<String>,
}

/// One tool, content block or message of the rendered prompt.
#[derive(Default)]
pub struct PromptSegment {
    pub rendered: String,
    pub breakpoint: Option<CacheTtl>,
    /// Whether this segment shares its lookback position with the previous segment.
    pub continues_run: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum CacheTtl {
    FiveMinutes,
    OneHour,
}

/// The input to each dialect's response builder.
pub struct ResponseContext<'a> {
    pub body: &'a Value,
    pub rules: &'a Rules,
    pub prompt: &'a RenderedPrompt,
    pub reply: &'a ModelReply,
    pub usage: Usage,
    /// The reasoning text and its signature.
    pub signed_reasoning: Option<(&'a str, &'a str)>,
    /// A random string that is part of every id in the response.
    pub id: &'a str,
}

impl RenderedPrompt {
    pub fn push(&mut self, rendered: String) {
        self.segments.push(PromptSegment { rendered, ..PromptSegment::default() });
    }

    pub fn token_count(&self) -> usize {
        self.segments.iter().map(|segment| segment.rendered.len()).sum::<usize>() / super::cache::BYTES_PER_TOKEN
    }
}

pub fn chain_hash(seed: u64, bytes: impl AsRef<[u8]>) -> u64 {
    xxh3_64_with_seed(bytes.as_ref(), seed)
}

/// Renders `content`, a string or a list of parts, as the model reads it: text verbatim, and other parts as
/// JSON without cache breakpoints.
pub fn render_content(content: &Value) -> String {
    if let Some(text) = content.as_str() {
        return text.to_owned();
    }
    let render_part = |part: &Value| match part["text"].as_str() {
        Some(text) => text.to_owned(),
        None => strip_breakpoints(part).to_string(),
    };
    as_array(content).iter().map(render_part).collect()
}

pub fn strip_breakpoints(value: &Value) -> Value {
    let mut value = value.clone();
    if let Some(object) = value.as_object_mut() {
        object.shift_remove("cache_control");
        object.shift_remove("prompt_cache_breakpoint");
    }
    value
}

/// Returns a copy of `object` with the members of `fields` added or replaced.
pub fn merge_fields(object: &Value, fields: Value) -> Value {
    let mut object = object.clone();
    super::get_keys(&fields).for_each(|key| object[key] = fields[key].clone());
    object
}

/// Formats a server-sent event whose name and `type` field are both `kind`.
pub fn format_event(kind: &str, fields: Value) -> String {
    format!("event: {kind}\ndata: {}\n\n", merge_fields(&json!({"type": kind}), fields))
}

pub fn get_type(value: &Value) -> &str {
    as_str(&value["type"])
}
