//! Decompression as a stream, and the memory that it will take.

use std::io::{self, Cursor, Read};

use bytes::Buf;
use zstd::zstd_safe;

use super::codec::{MAX_DECOMPRESSED_LEN, XERIAL_MAGIC};
use super::{Codec, Malformed};

/// A decoder's own state and buffers, beside its window or block.
const OVERHEAD: usize = 512 << 10;
const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
/// The block size of lz4's legacy frames, which is the largest.
const MAX_LZ4_BLOCK: usize = 8 << 20;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The zstd library refuses a larger window.
const MAX_ZSTD_WINDOW: usize = 128 << 20;

/// Decompresses a batch's records. Fails once its output passes a limit.
pub struct Decoder<'a> {
    inner: Box<dyn Read + 'a>,
    /// How many more bytes of output are allowed.
    remaining: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(codec: Codec, input: &'a [u8]) -> Result<Self, Malformed> {
        Self::with_limit(codec, input, MAX_DECOMPRESSED_LEN)
    }

    pub(super) fn with_limit(
        codec: Codec,
        input: &'a [u8],
        limit: usize,
    ) -> Result<Self, Malformed> {
        let inner: Box<dyn Read> = match codec {
            Codec::None => Box::new(input),
            _ if input.is_empty() => Box::new(input),
            Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Codec::Snappy => {
                Box::new(Snappy { blocks: SnappyBlocks::new(input)?, block: Cursor::default() })
            }
            Codec::Lz4 => Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(input))),
            Codec::Zstd => {
                Box::new(zstd::Decoder::with_buffer(input).map_err(|cause| codec.broken(cause))?)
            }
        };
        Ok(Self { inner, remaining: limit })
    }

    /// The peak memory that decoding `input` needs. It depends on the window or block size that the
    /// producer wrote in the codec's headers.
    pub fn memory(codec: Codec, input: &[u8]) -> usize {
        let window = match codec {
            Codec::None => return 0,
            Codec::Gzip => 0,
            Codec::Snappy => {
                let blocks = SnappyBlocks::new(input).into_iter().flatten();
                blocks.map_while(Result::ok).map(|(_, len)| len).max().unwrap_or(0)
            }
            // One compressed block, and two decompressed ones.
            Codec::Lz4 => 3 * lz4_block_len(input),
            Codec::Zstd => largest_zstd_window(input),
        };
        window + OVERHEAD
    }
}

impl Read for Decoder<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(into)?;
        let remaining = self.remaining.checked_sub(len);
        self.remaining = remaining.ok_or_else(|| io::Error::other(Malformed::TooLarge))?;
        Ok(len)
    }
}

fn lz4_block_len(input: &[u8]) -> usize {
    match input.strip_prefix(&LZ4_MAGIC) {
        Some([_flags, descriptor, ..]) => 256 << (2 * (descriptor >> 4 & 7)),
        _ => MAX_LZ4_BLOCK,
    }
}

fn largest_zstd_window(mut frames: &[u8]) -> usize {
    let mut largest = 0;
    while !frames.is_empty() {
        largest = largest.max(zstd_window(frames));
        // Stop at a broken frame, as the decoder will.
        let len = zstd_safe::find_frame_compressed_size(frames).ok().filter(|&len| len > 0);
        frames = len.and_then(|len| frames.get(len..)).unwrap_or_default();
    }
    largest
}

/// A frame's window size, by RFC 8878. The decoder uses no more of the window than the frame's
/// content size.
fn zstd_window(frame: &[u8]) -> usize {
    const SINGLE_SEGMENT: u8 = 1 << 5;
    let Some(&[flags, descriptor, ..]) = frame.strip_prefix(&ZSTD_MAGIC) else {
        return MAX_ZSTD_WINDOW;
    };
    let contents = zstd_safe::get_frame_content_size(frame).ok().flatten().unwrap_or(u64::MAX);
    let window = match flags & SINGLE_SEGMENT {
        0 => (128_u64 << (descriptor >> 3)) * u64::from(8 + (descriptor & 7)),
        _ => contents,
    };
    window.min(contents).min(MAX_ZSTD_WINDOW as u64) as usize
}

/// Decodes exactly one lz4 frame, which is all that Kafka reads.
struct Lz4<'a>(lz4_flex::frame::FrameDecoder<&'a [u8]>);

impl Read for Lz4<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.0.read(into)? {
            0 if !into.is_empty() && !self.0.get_ref().is_empty() => {
                Err(io::Error::other("stray bytes follow the frame"))
            }
            len => Ok(len),
        }
    }
}

/// Yields each compressed block and its decompressed length. Without Java's framing, the whole
/// input is one block.
struct SnappyBlocks<'a> {
    rest: &'a [u8],
    is_framed: bool,
}

impl<'a> SnappyBlocks<'a> {
    fn new(input: &'a [u8]) -> Result<Self, Malformed> {
        let Some(mut rest) = input.strip_prefix(XERIAL_MAGIC) else {
            return Ok(Self { rest: input, is_framed: false });
        };
        rest.try_get_u64()?;
        Ok(Self { rest, is_framed: true })
    }

    fn next_block(&mut self) -> Result<(&'a [u8], usize), Malformed> {
        let stored =
            if self.is_framed { self.rest.try_get_u32()? as usize } else { self.rest.len() };
        let block = self.rest.split_off(..stored).ok_or(Malformed::Truncated)?;
        match snap::raw::decompress_len(block).map_err(|cause| Codec::Snappy.broken(cause))? {
            len if len > MAX_DECOMPRESSED_LEN => Err(Malformed::TooLarge),
            // Snappy's densest element turns three bytes into 64, so a larger claim is false.
            len if len / 22 > block.len() => Err(Malformed::Truncated),
            len => Ok((block, len)),
        }
    }
}

impl<'a> Iterator for SnappyBlocks<'a> {
    type Item = Result<(&'a [u8], usize), Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.rest.is_empty()).then(|| self.next_block().inspect_err(|_| self.rest = &[]))
    }
}

struct Snappy<'a> {
    blocks: SnappyBlocks<'a>,
    block: Cursor<Vec<u8>>,
}

impl Read for Snappy<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while !self.block.has_remaining()
            && let Some(next) = self.blocks.next()
        {
            let (stored, len) = next.map_err(io::Error::other)?;
            // Free the previous block before allocating the next.
            self.block = Cursor::default();
            let mut block = vec![0; len];
            snap::raw::Decoder::new().decompress(stored, &mut block)?;
            self.block = Cursor::new(block);
        }
        self.block.read(into)
    }
}
