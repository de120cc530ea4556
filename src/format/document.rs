//! Frostline's own JSON files: `{"version": 1, "crc32c": ..., "body": ...}`. The checksum covers
//! the body's bytes, because one flipped digit would still be valid JSON.

use std::io::Read;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{FileKind, crc32c};
use crate::base::{Error, Result};

/// Far above any document that Frostline writes.
pub const MAX_LEN: u64 = 64 << 20;

/// The body of one kind of JSON file.
pub trait Document: Serialize + DeserializeOwned {
    const KIND: FileKind;

    /// The oldest version that can hold this value, so that earlier releases read what they can.
    fn version(&self) -> u32 {
        Self::KIND.newest
    }
}

#[derive(Deserialize)]
struct Envelope<'a> {
    version: u32,
    // Optional, so that a newer layout is refused for its version and not as damage.
    crc32c: Option<u32>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

pub fn encode(body: &impl Document) -> Result<Bytes> {
    let version = body.version();
    let body = serde_json::to_string(body).map_err(Error::refused)?;
    let crc = crc32c(body.as_bytes());
    Ok(format!("{{\"version\":{version},\"crc32c\":{crc},\"body\":{body}}}\n").into())
}

pub fn decode<T: Document>(bytes: &[u8]) -> Result<T> {
    let unreadable = |cause: serde_json::Error| {
        Error::damaged(format_args!("it is not a Frostline file: {cause}")).caused_by(cause)
    };
    let envelope: Envelope = serde_json::from_slice(bytes).map_err(unreadable)?;
    T::KIND.check(envelope.version)?;
    let body = envelope.body.map_or("", RawValue::get);
    if envelope.crc32c != Some(crc32c(body.as_bytes())) {
        return Err(Error::damaged("it fails its checksum"));
    }
    serde_json::from_str(body).map_err(unreadable)
}

/// Like `encode`, compressed with zstd.
pub fn encode_compressed(body: &impl Document) -> Result<Bytes> {
    zstd::bulk::compress(&encode(body)?, 1).map(Bytes::from).map_err(Error::unavailable)
}

pub fn decode_compressed<T: Document>(bytes: &[u8]) -> Result<T> {
    let mut text = Vec::new();
    let read = zstd::Decoder::new(bytes).and_then(|it| it.take(MAX_LEN).read_to_end(&mut text));
    read.map_err(Error::damaged)?;
    decode(&text)
}
