//! Kafka's compression codecs, with a limit on what a batch may expand to.

use std::io::{Read, Write};

use bytes::{Buf, Bytes};

use super::Malformed;

pub const MAX_DECOMPRESSED_LEN: usize = 256 << 20;

/// Java clients frame snappy with this, then two version numbers, then length-prefixed blocks.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";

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

    pub fn compress(self, input: Vec<u8>) -> Result<Vec<u8>, Malformed> {
        let output = match self {
            Self::None => return Ok(input),
            Self::Snappy => snap::raw::Encoder::new().compress_vec(&input).map_err(Into::into),
            Self::Zstd => zstd::encode_all(&input[..], 0),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
                encoder.write_all(&input).and_then(|()| encoder.finish())
            }
            Self::Lz4 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
                encoder.write_all(&input).and_then(|()| Ok(encoder.finish()?))
            }
        };
        output.map_err(|cause| self.broken(cause))
    }

    pub fn decompress(self, input: Bytes) -> Result<Bytes, Malformed> {
        match self {
            Self::None => Ok(input),
            _ if input.is_empty() => Ok(input),
            Self::Gzip => self.drain(flate2::bufread::MultiGzDecoder::new(&input[..])),
            Self::Lz4 => self.drain(lz4_flex::frame::FrameDecoder::new(&input[..])),
            Self::Zstd => {
                self.drain(zstd::Decoder::with_buffer(&input[..]).map_err(|e| self.broken(e))?)
            }
            Self::Snappy => unsnap(&input),
        }
    }

    fn drain(self, decoder: impl Read) -> Result<Bytes, Malformed> {
        let mut out = Vec::new();
        let mut limited = decoder.take(MAX_DECOMPRESSED_LEN as u64);
        limited.read_to_end(&mut out).map_err(|cause| self.broken(cause))?;
        match limited.into_inner().read(&mut [0]).map_err(|cause| self.broken(cause))? {
            0 => Ok(out.into()),
            _ => Err(Malformed::TooLarge),
        }
    }

    fn broken(self, cause: impl std::fmt::Display) -> Malformed {
        Malformed::invalid(format_args!("its {} data is broken: {cause}", self.name()))
    }
}

fn unsnap(input: &[u8]) -> Result<Bytes, Malformed> {
    let mut out = Vec::new();
    if let Some(mut blocks) = input.strip_prefix(XERIAL_MAGIC) {
        blocks.try_get_u64()?;
        while !blocks.is_empty() {
            let len = blocks.try_get_u32()? as usize;
            unsnap_block(blocks.split_off(..len).ok_or(Malformed::Truncated)?, &mut out)?;
        }
    } else {
        unsnap_block(input, &mut out)?;
    }
    Ok(out.into())
}

fn unsnap_block(block: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let broken = |cause| Codec::Snappy.broken(cause);
    let (start, len) = (out.len(), snap::raw::decompress_len(block).map_err(broken)?);
    if len > MAX_DECOMPRESSED_LEN - start {
        return Err(Malformed::TooLarge);
    }
    // Snappy's densest element turns three bytes into 64, so a larger claim is false.
    if len / 22 > block.len() {
        return Err(Malformed::Truncated);
    }
    out.resize(start + len, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..]).map(drop).map_err(broken)
}
