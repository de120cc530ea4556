//! Frostline's own JSON files: `{"version": 1, "crc32c": ..., "body": ...}`. The checksum covers
//! the body's bytes, because one flipped digit would still be valid JSON.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::crc32c;
use crate::error::{Error, ErrorKind, Result};

pub const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Envelope<'a> {
    version: u32,
    // Optional, so that a newer layout is refused for its version and not as damage.
    crc32c: Option<u32>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

pub fn encode(body: &impl Serialize) -> Result<Bytes> {
    let body = serde_json::to_string(body).map_err(Error::refused)?;
    let crc = crc32c(body.as_bytes());
    Ok(format!("{{\"version\":{VERSION},\"crc32c\":{crc},\"body\":{body}}}\n").into())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let unreadable = |cause| Error::damaged(format_args!("it is not a Frostline file: {cause}"));
    let envelope: Envelope = serde_json::from_slice(bytes).map_err(unreadable)?;
    check_version(envelope.version)?;
    let body = envelope.body.map_or("", RawValue::get);
    if envelope.crc32c != Some(crc32c(body.as_bytes())) {
        return Err(Error::damaged("it fails its checksum"));
    }
    serde_json::from_str(body).map_err(unreadable)
}

pub fn check_version(version: u32) -> Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let message = format_args!(
        "it has format version {version} and this release reads version {VERSION}; upgrade Frostline"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}
