//! Fuzzes upstream response parsing. A stream must decode identically for every chunk size, and both the
//! recorded response and its translation must be valid JSON.
#![no_main]

use std::sync::Arc;

use bytes::Bytes;
use refrain::dialect::reply::{ProviderError, ResponseReader, TranslationTarget};
use refrain::json::Json;
use refrain::transcript::{Dialect, EventId, RequestField, RequestFieldValue};
use serde_json::value::RawValue;

const MAX_CHUNK_SIZE: usize = 61;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // The target dialect and chunk size derive from `data.len()`, so that the fuzzer can vary them.
    let (to, chunk_size) = (Dialect::ALL[data.len() % Dialect::ALL.len()], 1 + data.len() % MAX_CHUNK_SIZE);
    for from in Dialect::ALL {
        let decode_stream = |size: usize| {
            let mut reader = create_reader(from, to, true);
            data.chunks(size).for_each(|chunk| _ = reader.feed(chunk));
            reader.finish();
            (reader.take_translation(), extract_recorded_response(reader))
        };
        let (translation, response) = decode_stream(usize::MAX);
        assert_eq!(response, decode_stream(chunk_size).1);
        let translation = translation.unwrap_or_default();
        for line in translation.split(|&byte| byte == b'\n') {
            if let Some(event) = line.strip_prefix(b"data: ")
                && event != b"[DONE]"
            {
                assert_json(event);
            }
        }

        let mut reader = create_reader(from, to, false);
        reader.read_body("application/json", &Bytes::copy_from_slice(data));
        if let Some(body) = reader.take_translation()
            && reader.get_error().is_none()
        {
            assert_json(&body);
        }
        extract_recorded_response(reader);
    }
    assert_json(&ProviderError::parse(Some(400), &Bytes::copy_from_slice(data)).to_body(to));
});

fn create_reader(from: Dialect, to: Dialect, stream: bool) -> ResponseReader {
    let fields =
        Arc::new([RequestField { key: "stream".into(), value: RequestFieldValue::Json(Json::from_value(&stream)) }]);
    let client = TranslationTarget {
        dialect: to,
        fields,
        tools: Arc::new([]),
        turn_id: EventId(uuid::Uuid::nil()),
        created_at: 0,
    };
    ResponseReader::new(from, Default::default(), (from != to).then_some(client))
}

fn extract_recorded_response(mut reader: ResponseReader) -> impl PartialEq + std::fmt::Debug {
    let response = reader.take_response();
    let choices: Vec<_> =
        response.choices.iter().map(|(message, finish_status)| (message.to_json(), *finish_status)).collect();
    choices.iter().for_each(|(json, _)| assert_json(json.bytes()));
    (choices, response.usage, response.response_id)
}

#[track_caller]
fn assert_json(bytes: &[u8]) {
    assert!(serde_json::from_slice::<&RawValue>(bytes).is_ok(), "{}", bytes.escape_ascii());
}
