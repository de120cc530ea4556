//! Compression as a stream, in the framing that Kafka's Java clients write.

use std::io::{self, BufRead, BufReader, Write};

use bytes::BufMut;
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use zstd::zstd_safe::CParameter;

use super::codec::XERIAL_MAGIC;
use super::{Batch, Codec, Decoder, HEADER_LEN, Malformed};

/// A codec is fed in blocks of this size, so its output depends only on the bytes.
const BLOCK_LEN: usize = 64 << 10;
/// Higher levels get `ZSTD_LIMITS`, without which they would take up to 800 MiB.
const LAST_SMALL_ZSTD_LEVEL: i32 = 6;
const ZSTD_LIMITS: [CParameter; 3] =
    [CParameter::WindowLog(21), CParameter::HashLog(20), CParameter::ChainLog(20)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    pub codec: Codec,
    /// For gzip and zstd. `None` is the codec's default.
    pub level: Option<i32>,
}

impl From<Codec> for Compression {
    fn from(codec: Codec) -> Self {
        Self { codec, level: None }
    }
}

impl Compression {
    /// The peak memory that an encoder needs, beside its output.
    pub fn memory(self) -> usize {
        match (self.codec, self.level.unwrap_or(0)) {
            (Codec::None, _) => 0,
            (Codec::Zstd, ..=3) => 4 << 20,
            (Codec::Zstd, ..=LAST_SMALL_ZSTD_LEVEL) => 6 << 20,
            (Codec::Zstd, _) => 12 << 20,
            _ => 512 << 10,
        }
    }
}

enum CodecWriter {
    Plain(Vec<u8>),
    Gzip(Box<flate2::write::GzEncoder<Vec<u8>>>),
    Snappy(Box<snap::raw::Encoder>, Vec<u8>),
    Lz4(Box<FrameEncoder<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl CodecWriter {
    fn new(Compression { codec, level }: Compression) -> io::Result<Self> {
        Ok(match codec {
            Codec::None => Self::Plain(Vec::new()),
            Codec::Gzip => {
                let level = level.and_then(|level| u32::try_from(level).ok());
                let level = level.map(flate2::Compression::new).unwrap_or_default();
                Self::Gzip(Box::new(flate2::write::GzEncoder::new(Vec::new(), level)))
            }
            Codec::Snappy => {
                let versions = [0, 0, 0, 1, 0, 0, 0, 1];
                Self::Snappy(
                    Box::new(snap::raw::Encoder::new()),
                    [XERIAL_MAGIC, &versions].concat(),
                )
            }
            Codec::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                Self::Lz4(Box::new(FrameEncoder::with_frame_info(frame, Vec::new())))
            }
            Codec::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), level.unwrap_or(0))?;
                if level > Some(LAST_SMALL_ZSTD_LEVEL) {
                    ZSTD_LIMITS.into_iter().try_for_each(|limit| encoder.set_parameter(limit))?;
                }
                Self::Zstd(encoder)
            }
        })
    }

    fn write(&mut self, block: &[u8]) -> io::Result<()> {
        match self {
            _ if block.is_empty() => Ok(()),
            Self::Plain(output) => output.write_all(block),
            Self::Gzip(encoder) => encoder.write_all(block),
            Self::Snappy(encoder, output) => {
                let compressed = encoder.compress_vec(block)?;
                output.put_u32(compressed.len() as u32);
                output.write_all(&compressed)
            }
            Self::Lz4(encoder) => encoder.write_all(block),
            Self::Zstd(encoder) => encoder.write_all(block),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Plain(output) | Self::Snappy(_, output) => Ok(output),
            Self::Gzip(encoder) => encoder.finish(),
            Self::Lz4(encoder) => Ok(encoder.finish()?),
            Self::Zstd(encoder) => encoder.finish(),
        }
    }
}

/// Compresses bytes into a buffer in memory.
pub struct Encoder {
    codec: Codec,
    writer: CodecWriter,
    /// Input that does not fill a block yet.
    block: Vec<u8>,
}

impl Encoder {
    pub fn new(compression: Compression) -> Result<Self, Malformed> {
        let codec = compression.codec;
        let writer = CodecWriter::new(compression).map_err(|cause| codec.broken(cause))?;
        Ok(Self { codec, writer, block: Vec::new() })
    }

    /// The length of the output so far, without the bytes that are still buffered.
    pub fn len(&self) -> usize {
        match &self.writer {
            CodecWriter::Plain(output) | CodecWriter::Snappy(_, output) => output.len(),
            CodecWriter::Gzip(encoder) => encoder.get_ref().len(),
            CodecWriter::Lz4(encoder) => encoder.get_ref().len(),
            CodecWriter::Zstd(encoder) => encoder.get_ref().len(),
        }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Malformed> {
        if let CodecWriter::Plain(output) = &mut self.writer {
            output.extend_from_slice(bytes);
            return Ok(());
        }
        while let Some(part) = bytes.split_off(..BLOCK_LEN - self.block.len()) {
            self.block.extend_from_slice(part);
            self.writer.write(&self.block).map_err(|cause| self.codec.broken(cause))?;
            self.block.clear();
        }
        self.block.extend_from_slice(bytes);
        Ok(())
    }

    /// Writes the next buffer of `source`, and returns its length. Zero means that `source` has
    /// ended.
    pub fn write_from(&mut self, source: &mut impl BufRead) -> Result<usize, Malformed> {
        let ready = source.fill_buf().map_err(Malformed::invalid)?;
        let len = ready.len();
        self.write(ready)?;
        source.consume(len);
        Ok(len)
    }

    pub fn finish(self) -> Result<Vec<u8>, Malformed> {
        let Self { codec, mut writer, block } = self;
        writer.write(&block).and_then(|()| writer.finish()).map_err(|cause| codec.broken(cause))
    }
}

impl Batch {
    /// The same records under another codec, or `None` if the new batch would exceed `max_len`
    /// bytes.
    pub fn recompress(&self, to: Compression, max_len: usize) -> Result<Option<Self>, Malformed> {
        let decoder = Decoder::new(self.header.codec()?, &self.bytes[HEADER_LEN..])?;
        let mut decompressed = BufReader::with_capacity(BLOCK_LEN, decoder);
        let mut encoder = Encoder::new(to)?;
        while encoder.write_from(&mut decompressed)? > 0 {
            if HEADER_LEN + encoder.len() > max_len {
                return Ok(None);
            }
        }
        let batch = self.header.with_codec(to.codec).encode(&encoder.finish()?);
        Ok((batch.header.len <= max_len).then_some(batch))
    }
}
