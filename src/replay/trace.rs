//! Reads a trace: one request on each line, as a bare body or as a record with a `body`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};

use super::missing_replies::fill_missing_replies;
use crate::dialect::read::ParsedRequest;
use crate::dialect::{detect, reply};
use crate::json::{Json, Object};
use crate::pipeline::{ParseCache, SESSION_ID_HEADERS};
use crate::profile::UsageRules;
use crate::transcript::{Dialect, Digest, EventId, FinishStatus, TenantId, WireMessage};

const PARSE_CACHE_BYTES: u64 = 256 << 20;
/// The time between requests that have no `t_ms`.
const DEFAULT_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

pub struct Trace {
    pub(super) records: Vec<TraceRecord>,
    /// The number of records whose request failed, or went to a path that is not a conversation's.
    pub skipped_count: usize,
}

pub(super) struct TraceRecord {
    /// Counted from 1.
    pub line: usize,
    pub request: ParsedRequest,
    pub tenant: TenantId,
    pub client_session_id: Option<HeaderValue>,
    pub sent_at: Timestamp,
    pub choices: Vec<(Arc<WireMessage>, FinishStatus)>,
    pub response_id: Option<String>,
}

impl Trace {
    pub fn count_requests(&self) -> usize {
        self.records.len()
    }
}

/// Reads the file at `path`, or standard input for `-`. `on_line` is called for each line that is not blank.
pub fn read_trace(path: &Path, on_line: impl Fn()) -> anyhow::Result<Trace> {
    let name = format!("{path:?}");
    parse_trace(BufReader::new(open_trace(path).with_context(|| format!("can't read {name}"))?), &name, on_line)
}

/// Parses the lines of `reader`. `name` identifies it in error messages.
pub fn parse_trace(reader: impl BufRead, name: &str, on_line: impl Fn()) -> anyhow::Result<Trace> {
    let describe_read_error = || format!("can't read {name}");
    let parse_cache = ParseCache::new(PARSE_CACHE_BYTES);
    let (mut records, mut skipped_count) = (Vec::<TraceRecord>::new(), 0);
    for (line_number, line) in (1..).zip(reader.split(b'\n')) {
        let line = Bytes::from(line.with_context(describe_read_error)?);
        let line = line.slice_ref(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii());
        if line.is_empty() {
            continue;
        }
        let previous_time = records.last().map(|record| record.sent_at);
        let record = parse_record(line, line_number, previous_time, &parse_cache);
        match record.with_context(|| format!("{name}, line {line_number}"))? {
            Some(record) => records.push(record),
            None => skipped_count += 1,
        }
        on_line();
    }
    if records.is_empty() {
        bail!("{name} holds no answered Chat, Messages or Responses request");
    }
    fill_missing_replies(&mut records);
    Ok(Trace { records, skipped_count })
}

fn open_trace(path: &Path) -> io::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    let file = BufReader::new(File::open(path)?);
    Ok(match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("xz") => Box::new(lzma_rust2::XzReader::new(file, true)),
        Some("gz") => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some("zst") => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}

/// Returns `None` for a request that failed, or that is not part of a conversation.
fn parse_record(
    line: Bytes,
    line_number: usize,
    previous_time: Option<Timestamp>,
    parse_cache: &ParseCache,
) -> anyhow::Result<Option<TraceRecord>> {
    str::from_utf8(&line).context("the text must be UTF-8, and compressed only in a .gz, .xz or .zst file")?;
    let line = Json::parse(line).context("each line must be one whole JSON object")?;
    let members = line.to_object();
    let is_bare_body = Dialect::ALL.iter().any(|dialect| members.get(dialect.spec().history_key).is_some());
    let (metadata, body) = match members.get("body").filter(|_| !is_bare_body) {
        Some(body) => (members.clone(), unquote_body(body)),
        None => (Object::new(), line.bytes().clone()),
    };
    if metadata.get("status").and_then(Json::deserialize_as::<u16>).is_some_and(|status| status >= 300) {
        return Ok(None);
    }
    let dialect = match metadata.get_text("path") {
        Some(path) => detect::from_path_suffix(&path),
        None if metadata.is_empty() => Some(detect_dialect(&members)?),
        None => Some(detect_dialect(&Json::parse(body.clone())?.to_object())?),
    };
    let Some(dialect) = dialect else { return Ok(None) };

    let tenant = TenantId(Digest::from_parts(&[metadata.get_text("key").unwrap_or_default().as_bytes()]));
    let parsed = parse_cache.parse_request(tenant, dialect, &body, usize::MAX)?;
    let request = parsed.get_request().clone();
    // No session is resolved yet, so the first message stands for the conversation.
    let first_message_hash =
        request.messages.first().map(|message| message.metadata.canonical_hash).unwrap_or_default();
    parse_cache.insert(tenant, EventId(uuid::Uuid::from_bytes(first_message_hash.0)), &parsed);

    let decoded = metadata.get_non_empty("response").and_then(|response| {
        let content_type = metadata.get_text("response_content_type").unwrap_or_default();
        reply::decode_response_body(dialect, &content_type, &unquote_body(response), &UsageRules::default())
    });
    let decoded = decoded.unwrap_or_default();
    let headers = metadata.get("headers").map(Json::to_object).unwrap_or_default();
    Ok(Some(TraceRecord {
        line: line_number,
        request,
        tenant,
        client_session_id: SESSION_ID_HEADERS.into_iter().find_map(|name| find_header(&headers, name)),
        sent_at: parse_time(metadata.get_non_empty("t_ms"), previous_time)?,
        choices: decoded
            .choices
            .into_iter()
            .map(|(message, finish_status)| (Arc::new(message), finish_status))
            .collect(),
        response_id: decoded.response_id,
    }))
}

fn detect_dialect(body: &Object) -> anyhow::Result<Dialect> {
    detect::from_body(body)
        .context("expected a request, with `messages` or `input`, or a record with one in its `body`")
}

fn find_header(headers: &Object, name: &str) -> Option<HeaderValue> {
    let (_, value) = headers.iter().find(|(key, _)| key.to_text().is_some_and(|key| key.eq_ignore_ascii_case(name)))?;
    HeaderValue::from_bytes(&value.to_text_bytes()?).ok()
}

/// A record may give a body as JSON, or as a string that holds it.
fn unquote_body(json: &Json) -> Bytes {
    json.to_text_bytes().map_or_else(|| json.bytes().clone(), |text| text.into_owned().into())
}

/// The result is never before `previous_time`, even where two recordings were joined.
fn parse_time(t_ms: Option<&Json>, previous_time: Option<Timestamp>) -> anyhow::Result<Timestamp> {
    let Some(t_ms) = t_ms else {
        return Ok(previous_time.map_or(Ok(Timestamp::UNIX_EPOCH), |time| time.checked_add(DEFAULT_INTERVAL))?);
    };
    let time = t_ms.deserialize_as::<f64>().and_then(|t_ms| Timestamp::from_millisecond(t_ms as i64).ok());
    Ok(time.context("`t_ms` must be a number of milliseconds")?.max(previous_time.unwrap_or(Timestamp::MIN)))
}
