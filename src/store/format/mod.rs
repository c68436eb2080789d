//! Encodes events to their stored format and decodes them.

mod decode;
mod delta;
mod encode;
mod record;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

pub use decode::{decode_blob, decode_events};
pub use encode::encode_events;
pub use record::{LogEntryHeader, ObservationRecord};

use super::error::{StoreError, StoreErrorKind, StoreResult};
use crate::transcript::{Digest, Tool, WireMessage};

/// The first byte of every stored value. Format 2 only appends to the records of format 1, so they share it.
const FORMAT_VERSION: u8 = 1;

/// Content that many sessions repeat, and that is therefore stored once per tenant.
#[derive(Clone)]
pub enum Blob {
    Message(Arc<WireMessage>),
    Tool(Arc<Tool>),
}

/// The blobs that a session uses, by id.
pub type BlobMap = HashMap<Digest, Blob>;

/// Serialises `record`, preceded by the format version and followed by a checksum. Decoded text is sent upstream
/// without being parsed, so corruption has to be detected here.
pub fn encode_record(record: &impl Serialize) -> Bytes {
    let size = postcard::serialize_with_flavor(record, postcard::ser_flavors::Size::default()).unwrap_or(0);
    let mut buffer = Vec::with_capacity(size_of_val(&FORMAT_VERSION) + size + size_of::<u64>());
    buffer.push(FORMAT_VERSION);
    postcard::to_io(record, &mut buffer)
        .expect("every sequence in a record has a known length, and writing to a Vec can't fail");
    buffer.extend_from_slice(&xxh3_64(&buffer).to_le_bytes());
    buffer.into()
}

pub fn decode_record<T: DeserializeOwned>(stored: &[u8]) -> StoreResult<T> {
    postcard::from_bytes(verify_record(stored)?).map_err(build_decode_error)
}

pub fn encode_header(header: &LogEntryHeader, observations: &[ObservationRecord]) -> Bytes {
    encode_record(&(header, observations))
}

/// Decodes a log entry's header with the observations that follow it, if there are any.
pub fn decode_header(stored: &[u8]) -> StoreResult<(LogEntryHeader, Vec<ObservationRecord>)> {
    match postcard::take_from_bytes(verify_record(stored)?).map_err(build_decode_error)? {
        (header, []) => Ok((header, Vec::new())),
        (header, remainder) => Ok((header, postcard::from_bytes(remainder).map_err(build_decode_error)?)),
    }
}

/// Returns the serialised record in `stored`, after checking its format version and checksum.
fn verify_record(stored: &[u8]) -> StoreResult<&[u8]> {
    let verified = stored.split_last_chunk().filter(|(body, checksum)| xxh3_64(body) == u64::from_le_bytes(**checksum));
    match verified {
        Some(([FORMAT_VERSION, record @ ..], _)) => Ok(record),
        Some(_) => Err(build_decode_error("it was written by a newer refrain")),
        None => Err(build_decode_error("its checksum is wrong")),
    }
}

/// Serialises `value` as JSON, which allows its type to gain fields and variants without a new format.
pub fn to_json(value: &impl Serialize) -> Bytes {
    crate::json::Json::from_value(value).bytes().clone()
}

pub fn from_json<T: DeserializeOwned>(stored: &[u8]) -> StoreResult<T> {
    // serde's error message is discarded, because it could quote the value.
    serde_json::from_slice(stored)
        .map_err(|_| build_decode_error(format!("its JSON is not a valid {}", std::any::type_name::<T>())))
}

pub fn build_decode_error(reason: impl std::fmt::Display) -> StoreError {
    StoreErrorKind::Undecodable.with_message(format!("a stored record can't be read: {reason}"))
}
