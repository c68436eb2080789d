//! Decodes the `Content-Encoding` of a request or a response.

use std::io::{self, Read};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    /// Returns `None` for a body that is not compressed. The error is the name of an unknown encoding.
    pub fn from_headers(headers: &HeaderMap) -> Result<Option<Self>, String> {
        let Some(encoding) = headers.get(CONTENT_ENCODING) else { return Ok(None) };
        match String::from_utf8_lossy(encoding.as_bytes()).to_ascii_lowercase().as_str() {
            "" | "identity" => Ok(None),
            "gzip" | "x-gzip" => Ok(Some(Self::Gzip)),
            "zstd" => Ok(Some(Self::Zstd)),
            other => Err(other.into()),
        }
    }

    pub fn open_decoder(self, compressed: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
        })
    }
}

/// Decompresses `body`. Returns `None` if it is invalid, or would exceed `limit` bytes.
pub fn decode_body(headers: &HeaderMap, body: &Bytes, limit: usize) -> Option<Bytes> {
    let Some(codec) = Codec::from_headers(headers).ok()? else { return Some(body.clone()) };
    let mut decoded = Vec::new();
    codec.open_decoder(body).ok()?.take(limit as u64 + 1).read_to_end(&mut decoded).ok()?;
    (decoded.len() <= limit).then(|| decoded.into())
}
