//! Chunks, and the one decoder between a segment's stored bytes and its batches.
//!
//! A `.log` object is its chunks, one after another. Each chunk is Kafka's batches as they are, and
//! the segment's index has its CRC. Nothing outside this file relies on that: whoever reads stored
//! bytes calls one of the three `decode` functions.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use crate::base::{Position, ReadAt, Timestamp};
use crate::format::index::SparseIndexes;
use crate::format::{BatchHeader, HEADER_LEN, Malformed, Offset, crc32c};
use crate::log::RecordBytes;

/// A file is checked this much at a time: little enough to stay in the CPU's cache between the read
/// and the CRC.
const WINDOW_LEN: usize = 128 << 10;

thread_local! {
    static WINDOW: RefCell<Vec<u8>> = RefCell::new(vec![0; WINDOW_LEN]);
}

/// A chunk holds as many whole batches as fit in this, or one larger batch.
pub const CHUNK_LEN: u64 = 1 << 20;

/// The unit of download and checksum, and one entry of the sparse offset and time indexes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub position: Position,
    pub len: u64,
    pub next_offset: Offset,
    pub max_timestamp: Timestamp,
    /// Covers what the batch CRC leaves out: offsets, lengths and epochs.
    pub crc: u32,
}

impl Chunk {
    /// The chunk's byte range in its `.log` object.
    pub fn range(&self) -> Range<u64> {
        self.position.0..(self.position + self.len).0
    }

    pub fn is_one_large_batch(&self) -> bool {
        self.len > CHUNK_LEN
    }

    /// Returns the batches in this chunk's stored bytes. Fails if the bytes are damaged.
    pub fn decode(&self, stored: Bytes) -> Result<Bytes, Malformed> {
        if crc32c(&stored) == self.crc { Ok(stored) } else { Err(Malformed::Checksum) }
    }

    /// Like `decode`, for a chunk in a local file, which can then be sent from there without a
    /// copy. Returns an index of its batches.
    pub fn decode_in_place(&self, stored: &RecordBytes) -> io::Result<SparseIndexes> {
        WINDOW.with_borrow_mut(|window| check_and_index(stored, self.crc, window))
    }
}

/// A `.log` object, or a run of its chunks, as a Kafka segment file. This is for `dump` and
/// `repair`, which have no index, and must check each batch against its own CRC.
pub fn decode_without_index(stored: Arc<dyn ReadAt>) -> Arc<dyn ReadAt> {
    stored
}

/// Checks `stored` against `crc` one window at a time, and indexes its batches on the way.
fn check_and_index(stored: &RecordBytes, crc: u32, window: &mut [u8]) -> io::Result<SparseIndexes> {
    let mut index = SparseIndexes::new(Offset::ZERO);
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    let len = stored.len() as usize;
    let mut start = 0;
    let mut next_batch_position = 0;
    while start < len {
        let mut end = len.min(start + window.len());
        stored.read_into(start as u64, &mut window[..end - start])?;
        while next_batch_position < end {
            if next_batch_position + HEADER_LEN > end && end < len {
                // The next window begins with this header.
                end = next_batch_position;
                break;
            }
            let header = BatchHeader::parse(&window[next_batch_position - start..end - start]);
            let header = header.map_err(io::Error::other)?;
            index.append(&header);
            next_batch_position += header.len;
        }
        digest.update(&window[..end - start]);
        start = end;
    }
    if digest.finalize() != u64::from(crc) {
        return Err(io::Error::other(Malformed::Checksum));
    }
    if next_batch_position == len { Ok(index) } else { Err(io::Error::other(Malformed::Truncated)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::CachedChunk;
    use crate::testing::batches::sized;

    #[test]
    fn any_window_gives_the_same_index_and_notices_any_flipped_or_missing_byte() {
        let each = (0..9).map(|offset| sized(offset, [1, 5000, 70][offset as usize % 3]).bytes);
        let bytes = each.collect::<Vec<_>>().concat();
        let crc = crc32c(&bytes);
        let whole = CachedChunk::new(bytes.clone().into()).unwrap();
        let run = |bytes: &[u8], crc, window| {
            check_and_index(&RecordBytes::Memory(bytes.to_vec().into()), crc, &mut vec![0; window])
        };
        let positions = |index: &SparseIndexes| {
            (0..9).map(|offset| index.position_of(Offset(offset))).collect::<Vec<_>>()
        };
        for window in (HEADER_LEN..300).chain([WINDOW_LEN]) {
            assert_eq!(positions(&run(&bytes, crc, window).unwrap()), positions(&whole.index));
        }
        for at in (0..200).chain([bytes.len() - 1]) {
            let short = &bytes[..bytes.len() - 1 - at % 100];
            let mut flipped = bytes.clone();
            flipped[at] ^= 0x40;
            assert!(run(&flipped, crc, 100).is_err(), "byte {at}");
            assert!(run(short, crc32c(short), 100).is_err(), "{} bytes", short.len());
        }
    }
}
