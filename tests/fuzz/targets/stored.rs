//! Fuzzes import and the stored format. The input is a file to import, a `~`, and a list of byte mutations.
//! Imported events must survive an encode/decode round trip, and decoding a mutated batch with a valid checksum
//! must not panic.
#![no_main]

use bytes::Bytes;
use jiff::Timestamp;
use refrain::session::import_session;
use refrain::store::format::{BlobMap, decode_blob, decode_events, encode_events};
use refrain::transcript::{TenantId, Transcript};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |&byte| byte == b'~');
    let (file, mutations) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let mut ids = (1 << 100..).map(Uuid::from_u128);
    let imported = import_session(Bytes::copy_from_slice(file), Timestamp::UNIX_EPOCH, &mut || ids.next().unwrap());
    let Ok(events) = imported else { return };
    let mut written = Transcript::default();
    events.iter().for_each(|event| drop(written.append(event.clone())));
    let mut blobs = BlobMap::new();
    let stored = encode_events(&events, &written, TenantId::default(), &mut blobs);

    let mut read = Transcript::default();
    decode_events(&stored.data, &mut read, &blobs).unwrap();
    assert_eq!(encode_events(&events, &read, TenantId::default(), &mut BlobMap::new()).data, stored.data);
    assert_eq!(read.events().len(), written.events().len());

    // Decode into an empty transcript, and into one that has the events to which the batch can refer.
    for mut transcript in [Transcript::default(), read] {
        let _may_fail = decode_events(&mutate_record(&stored.data, mutations), &mut transcript, &blobs);
    }
    for (_, blob) in &stored.new_blobs {
        decode_blob(blob).unwrap();
        let _may_fail = decode_blob(&mutate_record(blob, mutations));
    }
});

/// Applies `mutations` to `record` and recomputes its checksum. Each three bytes of `mutations` are a
/// big-endian 16-bit index and the new value of the byte at that index.
fn mutate_record(record: &[u8], mutations: &[u8]) -> Vec<u8> {
    let mut bytes = record[..record.len() - size_of::<u64>()].to_vec();
    for &[high, low, value] in mutations.as_chunks().0 {
        let index = usize::from(u16::from_be_bytes([high, low])) % bytes.len();
        bytes[index] = value;
    }
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}
