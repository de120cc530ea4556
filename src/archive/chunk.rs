//! Chunks: the runs of batches that a segment is stored, checked and downloaded in.

use std::ops::Range;

use super::codec::{Form, Piece};
use super::encryption::KeyId;
use crate::base::{Position, Timestamp};
use crate::format::Offset;

/// A chunk holds as many whole batches as fit in this, or one larger batch.
pub const CHUNK_LEN: u64 = 1 << 20;

/// One entry of a segment's index, which serves as a sparse index by offset and by time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// Where its batches begin in Kafka's file.
    pub position: Position,
    pub len: u64,
    pub next_offset: Offset,
    pub max_timestamp: Timestamp,
    /// Covers what the batch CRC leaves out: offsets, lengths and epochs.
    pub crc: u32,
    pub stored: StoredChunk,
}

/// Where and how a chunk lies in its segment's object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredChunk {
    pub form: Form,
    pub position: Position,
    pub len: u64,
}

impl StoredChunk {
    pub fn range(&self) -> Range<u64> {
        self.position.0..(self.position + self.len).0
    }
}

impl Chunk {
    /// The chunk's byte range in Kafka's file.
    pub fn range(&self) -> Range<u64> {
        self.position.0..(self.position + self.len).0
    }

    pub fn is_one_large_batch(&self) -> bool {
        self.len > CHUNK_LEN
    }

    pub fn memory_to_decode(&self) -> u64 {
        self.len + if self.stored.form == Form::Compressed { self.stored.len } else { 0 }
    }

    /// The piece that holds the chunk, in a segment that is encrypted under `key`.
    pub fn piece(&self, key: Option<KeyId>) -> Piece {
        let Self { position, len, crc, stored, .. } = *self;
        let StoredChunk { form, position: stored_position, len: stored_len } = stored;
        Piece { form, key, stored_position, stored_len, position, len, crc }
    }
}
