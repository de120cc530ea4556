//! Kafka's compression codecs, with a limit on what a batch may expand to.

use std::io::{self, Read};

use bytes::Bytes;

use super::Malformed;
use super::decoder::Decoder;

pub const MAX_DECOMPRESSED_LEN: usize = 256 << 20;

/// Java clients frame snappy with this, then two version numbers, then length-prefixed blocks.
pub(super) const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn from_id(id: u16) -> Result<Self, Malformed> {
        let codec = Self::ALL.get(usize::from(id)).copied();
        codec.ok_or_else(|| Malformed::invalid(format_args!("it has unknown codec {id}")))
    }

    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    pub fn decompress(self, input: Bytes) -> Result<Bytes, Malformed> {
        self.decompress_within(input, MAX_DECOMPRESSED_LEN)
    }

    pub(super) fn decompress_within(self, input: Bytes, limit: usize) -> Result<Bytes, Malformed> {
        if self == Self::None {
            return Ok(input);
        }
        let mut output = Vec::new();
        let mut decoder = Decoder::with_limit(self, &input, limit)?;
        decoder.read_to_end(&mut output).map_err(|cause| self.broken(cause))?;
        Ok(output.into())
    }

    /// Turns an error from this codec into `Malformed`, or unwraps the `Malformed` that it carries.
    pub(super) fn broken(self, cause: impl Into<io::Error>) -> Malformed {
        cause.into().downcast().unwrap_or_else(|cause| {
            Malformed::invalid(format_args!("its {} data is broken: {cause}", self.name()))
        })
    }
}
