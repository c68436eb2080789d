//! Computes the metadata of a message, so that later stages need not parse it again.

use std::borrow::Cow;

use memchr::memmem;
use xxhash_rust::xxh3::xxh3_64;

use super::blocks::{self, BlockRef, CallInput, CallRef, ReasoningRef};
use super::canonical::{CanonicalWriter, NumberMode, trim_end, trim_start};
use super::message_hash::compute_canonical_hash;
use super::tools;
use crate::json::{Json, Node};
use crate::transcript::{
    Dialect, Digest, MessageMetadata, ReasoningMetadata, ResponseFingerprint, Role, Serialization, WireMessage,
};

/// The estimated size of the delimiters that a chat template adds to a message.
const MESSAGE_OVERHEAD_BYTES: usize = 12;
/// The estimated prompt size of an image or file.
const ATTACHMENT_BYTES: usize = 4000;
/// Spare capacity for the tool calls in a fingerprint.
const FINGERPRINT_CALL_CAPACITY: usize = 256;

/// A hexadecimal run of this length in a call id counts as random.
const MIN_RANDOM_HEX_LEN: usize = 16;
/// Any other run must have this length, and this many distinct characters.
const MIN_RANDOM_RUN_LEN: usize = 8;
const MIN_RANDOM_DISTINCT_CHARS: u32 = 5;
/// Keeps the search for each run of a call id in the tool's name from being quadratic.
const MAX_ID_RUNS: usize = 16;
const MIN_WORD_LEN: usize = 3;

/// Builds a wire message from `json`, which has no breakpoints. `items` are its parsed message objects.
pub(super) fn build_message(dialect: Dialect, json: Json, items: &[Node]) -> WireMessage {
    let role = dialect.format().classify_role(items);
    let blocks = blocks::read_blocks(dialect, role, items);
    let metadata = MessageMetadata {
        role,
        canonical_hash: compute_canonical_hash(dialect, role, items),
        response_fingerprint: (role == Role::Assistant).then(|| compute_fingerprint(&blocks)),
        reasoning: summarize_reasoning(&blocks),
        call_id_hashes: blocks.iter().filter_map(get_call_id).map(|id| xxh3_64(&id)).collect(),
        prompt_bytes: saturate_to_u32(MESSAGE_OVERHEAD_BYTES + estimate_prompt_bytes(&blocks)),
    };
    WireMessage { dialect, serialization: Serialization::Full(json), metadata }
}

fn saturate_to_u32(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}

fn get_escaped<'previous>(string: Option<&Node<'previous>>) -> Cow<'previous, [u8]> {
    string.map(Node::to_canonical_text).unwrap_or_default()
}

fn concatenate<'previous>(strings: impl Iterator<Item = &'previous Node<'previous>>) -> Cow<'previous, [u8]> {
    let mut strings = strings.map(Node::to_canonical_text);
    let mut joined = strings.next().unwrap_or_default();
    strings.for_each(|string| joined.to_mut().extend_from_slice(&string));
    joined
}

fn get_call_id<'previous>(block: &BlockRef<'previous>) -> Option<Cow<'previous, [u8]>> {
    match block {
        BlockRef::Call(call) => Some(get_escaped(call.id)),
        // A call of a built-in tool that the client runs, such as a shell.
        BlockRef::Foreign(item) if blocks::is_assistant_item(item) => {
            item.get_non_empty_string("call_id").map(Node::to_canonical_text)
        }
        _ => None,
    }
}

fn estimate_prompt_bytes(blocks: &[BlockRef]) -> usize {
    let estimate_block = |block: &BlockRef| match block {
        BlockRef::Text(text) | BlockRef::Refusal(text) => text.to_canonical_text().len(),
        BlockRef::Attachment(..) => ATTACHMENT_BYTES,
        BlockRef::Reasoning(_) => 0,
        BlockRef::Call(CallRef { namespace, name, input, .. }) => {
            let input = match *input {
                CallInput::None => 0,
                CallInput::Serialized(text) => get_escaped(Some(text)).len(),
                CallInput::FreeForm(text) => get_escaped(text).len(),
                CallInput::Value(value) => value.raw().len(),
            };
            get_escaped(*namespace).len() + get_escaped(*name).len() + input
        }
        BlockRef::Result { blocks, .. } => estimate_prompt_bytes(blocks),
        BlockRef::Foreign(json) => estimate_foreign_bytes(json),
    };
    blocks.iter().map(estimate_block).sum()
}

/// Sums the lengths of the keys and strings in `json`. Screenshots and generated images count as attachments.
fn estimate_foreign_bytes(json: &Node) -> usize {
    let text = json.to_canonical_text();
    if text.starts_with(b"data:") || *json.get_canonical_text("type") == *b"image_generation_call" {
        return ATTACHMENT_BYTES;
    }
    json.key().len()
        + text.len()
        + json.members().iter().chain(json.elements()).map(estimate_foreign_bytes).sum::<usize>()
}

fn summarize_reasoning<'previous>(blocks: &[BlockRef<'previous>]) -> Option<ReasoningMetadata> {
    let reasoning_blocks = blocks.iter().filter_map(|block| match block {
        BlockRef::Reasoning(reasoning) => Some(*reasoning),
        _ => None,
    });
    reasoning_blocks.clone().next()?;
    let text = concatenate(reasoning_blocks.clone().filter_map(|ReasoningRef { text, .. }| text));
    let mut signatures = CanonicalWriter::new(NumberMode::AsWritten, 0);
    reasoning_blocks
        .filter_map(|ReasoningRef { signature, .. }| signature)
        .for_each(|signature| signatures.write_value(signature));
    Some(ReasoningMetadata {
        text_hash: (!text.is_empty()).then(|| Digest::from_parts(&[&text])),
        signature_hash: (signatures.len() > 0).then(|| signatures.digest()),
        // Encrypted content holds the full reasoning in base64, whereas the text is often only a summary.
        prompt_bytes: saturate_to_u32(text.len().max(signatures.len() / 4 * 3)),
    })
}

fn compute_fingerprint(blocks: &[BlockRef]) -> ResponseFingerprint {
    let text = concatenate(blocks.iter().filter_map(|block| match block {
        BlockRef::Text(text) | BlockRef::Refusal(text) => Some(*text),
        _ => None,
    }));
    let mut writer = CanonicalWriter::new(NumberMode::Normalized, text.len() + FINGERPRINT_CALL_CAPACITY);
    writer.write_string(strip_inline_reasoning(&text));
    let mut has_random_call_id = false;
    for block in blocks {
        let Some(id) = get_call_id(block) else { continue };
        writer.write_string(&id);
        let BlockRef::Call(call) = block else {
            has_random_call_id |= is_random_id(&id, b"");
            continue;
        };
        has_random_call_id |= is_random_id(&id, &get_escaped(call.name));
        writer.write_string(tools::get_flat_call_name(call).as_bytes());
        match call.input {
            CallInput::Serialized(source) if !matches!(trim_start(&source.to_canonical_text()), b"" | b"null") => {
                writer.write_arguments(source)
            }
            CallInput::Serialized(_) | CallInput::None => writer.write_object(&[]),
            CallInput::Value(value) => writer.write_value(value),
            CallInput::FreeForm(text) => {
                writer.write_raw(b"{");
                writer.write_string(tools::FREE_FORM_PARAMETER.as_bytes());
                writer.write_string(&get_escaped(text));
                writer.write_raw(b"}");
            }
        }
    }
    ResponseFingerprint { digest: writer.digest(), has_random_call_id }
}

/// Removes surrounding white space and a leading `<think>` block, both of which some clients strip from a reply.
fn strip_inline_reasoning(text: &[u8]) -> &[u8] {
    const END_TAG: &[u8] = b"</think>";
    let text = trim_start(text);
    let after_thinking =
        text.strip_prefix(b"<think>").and_then(|rest| rest.get(memmem::find(rest, END_TAG)? + END_TAG.len()..));
    trim_end(after_thinking.map_or(text, trim_start))
}

/// Returns whether `id` contains more than words, counters and `tool_name`.
fn is_random_id(id: &[u8], tool_name: &[u8]) -> bool {
    let is_random = |run: &[u8]| {
        let distinct = run.iter().fold(0u128, |seen, &byte| seen | 1 << byte).count_ones();
        (run.len() >= MIN_RANDOM_HEX_LEN && run.iter().all(u8::is_ascii_hexdigit))
            || (run.len() >= MIN_RANDOM_RUN_LEN && distinct >= MIN_RANDOM_DISTINCT_CHARS && !is_words(run))
    };
    let runs = id.split(|byte| !byte.is_ascii_alphanumeric()).take(MAX_ID_RUNS);
    runs.filter(|run| is_random(run)).any(|run| memmem::find(tool_name, run).is_none())
}

/// Returns whether `run` consists of words and numbers, like `readFile2`, `turn1call0` or `TOOLCALL7`.
fn is_words(run: &[u8]) -> bool {
    let has_lower_case = run.iter().any(u8::is_ascii_lowercase);
    let same_word = |previous: &u8, byte: &u8| {
        previous.is_ascii_digit() == byte.is_ascii_digit() && !(has_lower_case && byte.is_ascii_uppercase())
    };
    let is_vowel = |byte: &u8| b"aeiouy".contains(&byte.to_ascii_lowercase());
    run.chunk_by(same_word)
        .all(|word| word.iter().all(u8::is_ascii_digit) || (word.len() >= MIN_WORD_LEN && word.iter().any(is_vowel)))
}
